"""Turns blocks of steps into IR statements for one thread. Each target adds its own large kernels and host calls."""

from collections.abc import Sequence

from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir import walks
from flatgrad.ad.compiler.ir.nodes import Body, Builtin, Expr, Handle, LoopKind, Pointer, Scalar, Statement, Style
from flatgrad.ad.compiler.kernels.buffers import Plan
from flatgrad.ad.compiler.kernels.program import (
    Block,
    BranchStep,
    Buffer,
    CallStep,
    Kernel,
    LoopStep,
    MapStep,
    Part,
    ProductStep,
    Step,
    View,
    walk,
)
from flatgrad.ad.compiler.schedule.elements import Elements, constant
from flatgrad.ad.compiler.schedule.nests import Nest
from flatgrad.ad.core.graph import Node
from flatgrad.ad.primitives import cost
from flatgrad.ad.primitives.elementwise import TABLE, where

_INLINED = 32  # elements up to which a kernel is inlined, so that its operands can stay in registers
_INLINED_IN_LANES = 128  # the same in a vectorised function; elsewhere, inlined selects would not be vectorised
_MOST_INLINED = 2000  # steps in a function, past which the C compiler would take too long
_MOST_SCALARS, _LONG_RUN = 1500, 100
_BETWEEN_POLLS = 10**8  # operations that a loop may take without a look for Ctrl-C
ZERO = ir.integer(0)


def builtin(name: Builtin, dtype: ir.Type, *args: Expr | int) -> Expr:
    return ir.Apply(name, [ir.integer(arg) if isinstance(arg, int) else arg for arg in args], dtype)


def runtime(name: Builtin, *args: Expr | int) -> Statement:
    return ir.Invoke(name, [ir.integer(arg) if isinstance(arg, int) else arg for arg in args])


class Sequencer:
    """``checks`` and ``calls`` number the checks that the statements may report, and their calls of the host."""

    is_outlined = is_in_lanes = False
    masks = 0  # see Nest

    def __init__(self) -> None:
        self.checks: list[Node] = []
        self.calls: list[CallStep] = []
        self.pointers: dict[Buffer, Pointer] = {}
        self.scalars = 0  # scalar operations emitted inline so far
        self.plan, self.arena, self.inlines = Plan(), Pointer(Handle.BYTE), False

    def task(self, block: Block, plan: Plan, arena: Pointer, repeats: bool) -> list[Statement]:
        """A block that has a plan of its own."""
        steps = list(walk(block.steps))
        saved, self.plan, self.arena = (self.plan, self.arena, self.inlines), plan, arena
        self.inlines = (repeats or any(isinstance(step, LoopStep) for step in steps)) and len(steps) <= _MOST_INLINED
        body = self.block(block)
        self.plan, self.arena, self.inlines = saved
        return body

    def pointer(self, buffer: Buffer) -> Pointer:
        return self.pointers[buffer]

    def new(self, buffer: Buffer) -> Pointer:
        self.pointers[buffer] = Pointer(ir.type_in_ir(buffer.dtype))
        return self.pointers[buffer]

    def address(self, view: View, *terms: tuple[Expr, int]) -> ir.Address:
        return ir.Address(self.pointer(view.buffer), ir.affine(*terms, offset=view.offset))

    def scalar(self, view: View) -> Expr:
        if view.buffer.literal is not None:
            return constant(view.buffer)
        return ir.Load(self.pointer(view.buffer), ir.integer(view.offset))

    def put(self, view: View, value: Expr) -> Statement:
        return ir.Store(self.pointer(view.buffer), ir.integer(view.offset), value)

    def block(self, block: Block) -> list[Statement]:
        body: list[Statement] = []
        for buffer in block.buffers:
            if buffer.home is not None:
                body.append(ir.Point(self.new(buffer), ir.Address(self.pointer(buffer.home), ZERO)))
            elif buffer in self.plan.locals:
                body.append(ir.Alloc(self.new(buffer), max(buffer.size, 1)))
            elif buffer in self.plan.offsets:
                body.append(ir.Point(self.new(buffer), ir.Address(self.arena, ir.integer(self.plan.offsets[buffer]))))
        for step in block.steps:
            for statement in self.step(step):
                statement.line = statement.line or step.line
                body.append(statement)
        return body

    def step(self, step: Step) -> list[Statement]:
        match step:
            case Kernel() if self._stands_in_place(step):
                elements = Elements(step, self.checks, self.pointer)
                return list(map(elements.statement, step.ops))
            case Kernel():
                return self.kernel(step)
            case ProductStep():
                return self.product(step)
            case CallStep(routine=None):
                self.calls.append(step)
                return [self.host(step, len(self.calls) - 1)]
            case CallStep() if step.routine:
                return [
                    ir.Invoke(ir.Library(step.routine.name, step), [*map(self.address, step.operands + step.results)])
                ]
            case LoopStep():
                return self.loop(step)
            case BranchStep():
                return [ir.If(self.scalar(step.predicate), *map(self.block, step.blocks))]
            case MapStep():
                return [self.map(step)]
        return []

    def _stands_in_place(self, kernel: Kernel) -> bool:
        """Whether a scalar kernel is emitted inline. C compilers take superlinear time on one function, so long runs of
        scalars are limited unless the function will be outlined."""
        if kernel.size != 1 or any(op.kind == "reduce" for op in kernel.ops):
            return False
        self.scalars += len(kernel.ops)
        return self.is_outlined or self.scalars <= _MOST_SCALARS or len(kernel.ops) < _LONG_RUN

    def kernel(self, kernel: Kernel) -> list[Statement]:
        elements = Elements(kernel, self.checks)
        has_choices = kernel.size >= 16 and any(op.dtype == ir.BOOL for op in kernel.ops)
        has_functions = kernel.size >= 8 and any(cost.of_operator(op.operator) >= cost.IN_VECTORS for op in kernel.ops)
        most = _INLINED_IN_LANES if self.is_in_lanes else 0 if has_choices or has_functions else _INLINED
        is_small = kernel.size <= most and not (kernel.size == 1 and len(kernel.ops) >= _LONG_RUN)
        style = Style.INLINE if self.inlines and is_small else Style.KERNEL
        return [ir.Invoke(Nest(elements, masks=self.masks).function(style), elements.arguments(self.pointer))]

    def product(self, product: ProductStep) -> list[Statement]:
        """One call for each matrix of the stack."""
        counters = [Scalar(ir.INT) for _ in product.c.shape[:-2]]
        views = (product.a, product.b, product.c)
        arrays = [self.address(view, *zip(counters, view.strides, strict=False)) for view in views]
        statement: Statement = ir.Invoke(ir.Library(self.product_kind(product), product), arrays, line=product.line)
        for counter, length in reversed(list(zip(counters, product.c.shape, strict=False))):
            statement = ir.For(counter, ZERO, ir.integer(length), [statement])
        return [statement]

    def product_kind(self, product: ProductStep) -> str:
        return "product"

    def host(self, call: CallStep, number: int) -> Statement:
        raise NotImplementedError

    def _repeated(self, owner: LoopStep | MapStep, body: Body) -> list[Statement]:
        """The body of a loop or a map, followed by the release of the tapes that are dead by then."""
        mark = Scalar(Handle.MARK)
        start, end = ir.Let(mark, builtin(Builtin.MARK, Handle.MARK)), runtime(Builtin.RELEASE, mark)
        return [start, *body, end] if owner.frees_tapes else list(body)

    def _pointing(self, parts: Sequence[Part], i: Scalar) -> list[Statement]:
        return [ir.Point(self.new(row.buffer), self.address(whole, (i, whole.strides[0]))) for row, whole in parts]

    def map(self, step: MapStep, offset: int | None = None) -> ir.For:
        batch_element, arena, plan = Scalar(ir.INT), Pointer(Handle.BYTE), self.plan.maps[step]
        body = self._pointing(step.parts, batch_element)
        body += self._repeated(step, self.task(step.body, plan, arena, step.size > 1))
        body.append(runtime(Builtin.POLL, _work_per_iteration(step)))
        start = ir.Address(self.arena, ir.integer(self.plan.offsets[step] if offset is None else offset))
        scratch = ir.Scratch(arena, start, plan.size)
        return ir.For(batch_element, ZERO, ir.integer(step.size), body, LoopKind.BATCH, scratch=scratch, line=step.line)

    def loop(self, loop: LoopStep) -> list[Statement]:
        limit, i = Scalar(ir.INT), Scalar(ir.INT)
        iterations = Scalar(ir.INT, mutable=not loop.is_counted)
        most = self.scalar(loop.limit)
        if loop.is_counted and not loop.go.buffer.literal:
            most = ir.Apply(where, [self.scalar(loop.go), most, ZERO], ir.INT)
        before: list[Statement] = [ir.Let(limit, most)]
        iteration: list[Statement] = [
            ir.Let(i, ir.affine((limit, 1), (iterations, -1), offset=-1) if loop.reverse else iterations),
            ir.Alloc(self.new(loop.counter.buffer), 1),
            self.put(loop.counter, i),
        ]
        iteration += self._pointing(loop.parts, i)
        for element, whole in loop.xs:
            before.append(ir.Let(tape_view := Scalar(Handle.TAPE_VIEW), self.scalar(whole)))
            place = builtin(Builtin.ELEMENT, Handle.BYTE, tape_view, i, self.address(loop.blank))
            iteration.append(ir.Point(self.new(element.buffer), place))
            iteration += self.prefetch(loop, element, tape_view)
        made = Scalar(ir.INT) if loop.is_counted else iterations
        after: list[Statement] = [ir.Let(made, ir.Apply(TABLE["maximum"], [limit, ZERO], ir.INT))] * loop.is_counted
        after.append(self.put(loop.iterations, made))
        if loop.ys:
            self._add_tape(loop, limit, i, made, (before, iteration, after))
        for cycle in loop.rotations:
            pointers = [self.pointer(buffer) for buffer in cycle]
            homes = [Pointer(pointer.dtype) for pointer in pointers]
            before += [ir.Point(home, ir.Address(pointer, ZERO)) for home, pointer in zip(homes, pointers, strict=True)]
            after.append(ir.Restore(pointers, homes, cycle[0].size))
        iteration += self._repeated(loop, self.block(loop.body))
        iteration += [ir.Rotate([self.pointer(buffer) for buffer in cycle]) for cycle in loop.rotations]
        work, is_innermost = (
            _work_per_iteration(loop),
            not any(isinstance(s, ir.For | ir.While) for s in walks.statements(iteration)),
        )
        if is_innermost and loop.most is not None and loop.most * work <= _BETWEEN_POLLS:
            after.append(runtime(Builtin.POLL, ir.affine((made, work))))
        else:
            iteration.append(runtime(Builtin.POLL, work))
        if loop.is_counted:
            return [*before, *self.counted(loop, iterations, limit, iteration), *after]
        has_iterations = ir.Apply(TABLE["less"], [iterations, limit], ir.BOOL)
        condition = ir.Apply(TABLE["bitwise_and"], [has_iterations, self.scalar(loop.go)], ir.BOOL)
        iteration.append(ir.Assign(iterations, ir.affine((iterations, 1), offset=1)))
        return [*before, ir.Let(iterations, ZERO), ir.While(condition, iteration), *after]

    def prefetch(self, loop: LoopStep, element: View, tape: Scalar) -> list[Statement]:
        return []

    def counted(self, loop: LoopStep, counter: Scalar, limit: Scalar, iteration: Body) -> Body:
        return [ir.For(counter, ZERO, limit, iteration, most=loop.most)]

    def _add_tape(self, loop: LoopStep, limit: Expr, i: Expr, made: Expr, parts: Sequence[list[Statement]]) -> None:
        """Add the statements that allocate the loop's tape: at once for a counted loop, and by growing it for any
        other."""
        (before, iteration, after), (offsets, size) = parts, loop.record()
        tape = Scalar(Handle.TAPE, mutable=True)
        before.append(ir.Let(tape, builtin(Builtin.NEW_TAPE, Handle.TAPE)))
        least = limit if loop.is_counted else ir.affine((i, 1), offset=1)
        (before if loop.is_counted else iteration).append(runtime(Builtin.GROW, tape, size, least, limit))
        for element, whole in loop.ys:
            offset = offsets[element.buffer]
            place = builtin(Builtin.RECORD, Handle.BYTE, tape, ir.affine((i, size), offset=offset))
            iteration.append(ir.Point(self.new(element.buffer), place))
            after.append(self.put(whole, builtin(Builtin.TAPE_VIEW, Handle.TAPE_VIEW, tape, offset, size, made)))


def _work_per_iteration(owner: LoopStep | MapStep) -> int:
    return min(sum(step.work for step in walk(owner.body.steps) if not step.blocks) + 10, 2**30)
