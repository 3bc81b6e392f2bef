"""Blocks of steps as sequential C. A target adds its headers, and its forms of products, maps and host calls."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from flatgrad.ad.compiler.kernels import Body, Nest
from flatgrad.ad.compiler.memory import Plan
from flatgrad.ad.compiler.program import (
    Block,
    BranchStep,
    Buffer,
    CallStep,
    Kernel,
    LoopStep,
    MapStep,
    ProductStep,
    Step,
    View,
    walk,
)
from flatgrad.ad.compiler.text import Source, braced, c_literal, c_type
from flatgrad.ad.core.graph import Node

TASK = ("fg_context *context", "char **parameters", "char *arena", "i64 member")
_INLINED = 32  # elements up to which a kernel is inlined, so that its operands can stay in registers
_MOST_INLINED = 2000  # steps in a function, past which the C compiler would take too long


class Emitter:
    """Writes functions into ``source``, and numbers the checks that they may report."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.checks: list[Node] = []
        self._names: dict[Buffer, str] = {}
        self._plan = Plan()
        self._inlines = False

    def task(self, block: Block, plan: Plan, parameters: Sequence[Buffer], owner: MapStep | None = None) -> list[str]:
        """The body of a function with the parameters in TASK. For a map, it runs one member."""
        outer, self._names, self._plan = (self._names, self._plan, self._inlines), {}, plan
        steps = list(walk(block.steps))
        repeats = (owner is not None and owner.size > 1) or any(isinstance(step, LoopStep) for step in steps)
        self._inlines = repeats and len(steps) <= _MOST_INLINED
        lines = [self.point(buffer, f"parameters[{i}]") for i, buffer in enumerate(parameters)]
        for element, whole in owner.parts if owner else ():
            lines.append(self.point(element.buffer, f"{self.address(whole)} + member * {whole.strides[0]}"))
        lines += self.repeated(owner) if owner else self.block(block)
        self._names, self._plan, self._inlines = outer
        return [*lines, "return 0;"]

    def name(self, buffer: Buffer) -> str:
        return self._names.setdefault(buffer, f"v{len(self._names)}")

    def point(self, buffer: Buffer, address: str) -> str:
        return f"{c_type(buffer.dtype)} *{self.name(buffer)} = ({c_type(buffer.dtype)} *)({address});"

    def address(self, view: View) -> str:
        return self.name(view.buffer) + (f" + {view.offset}" if view.offset else "")

    def scalar(self, view: View) -> str:
        literal = view.buffer.literal
        return f"{self.name(view.buffer)}[{view.offset}]" if literal is None else c_literal(literal)

    def block(self, block: Block) -> list[str]:
        lines = []
        for buffer in block.buffers:
            if buffer.home is not None:
                lines.append(self.point(buffer, self.name(buffer.home)))
            elif buffer in self._plan.locals:
                aligned = "FG_ALIGNED " * (buffer.nbytes >= 32)
                lines.append(f"{aligned}{c_type(buffer.dtype)} {self.name(buffer)}[{max(buffer.size, 1)}];")
            elif buffer in self._plan.offsets:
                lines.append(self.point(buffer, f"arena + {self._plan.offsets[buffer]}"))
        return lines + [line for step in block.steps for line in self.step(step)]

    def repeated(self, owner: LoopStep | MapStep) -> list[str]:
        """One trip or member."""
        work = sum(step.work for step in walk(owner.body.steps) if not step.blocks) + 10
        lines = [*self.block(owner.body), f"FG_POLL({min(work, 2**30)});"]
        return ["fg_mark mark = FG_MARK();", *lines, "FG_RELEASE(mark);"] if owner.frees_tapes else lines

    def step(self, step: Step) -> list[str]:
        match step:
            case Kernel():
                return self.kernel(step)
            case ProductStep():
                return self.product(step)
            case CallStep():
                return self.host(step) if step.routine is None else self.routine(step)
            case LoopStep():
                return self.loop(step)
            case BranchStep():
                first, second = map(self.block, step.blocks)
                return braced(f"if ({self.scalar(step.predicate)})", first) + braced("else", second)
            case MapStep():
                return self.map(step)
        return []

    def body(self, kernel: Kernel) -> Body:
        ops = list(kernel.ops)
        for i, op in enumerate(ops):
            if op.kind == "check":
                ops[i] = replace(op, detail=len(self.checks))
                self.checks.append(op.detail)
        return Body(Kernel(kernel.shape, ops), self.source)

    def arguments(self, body: Body) -> list[str]:
        return [self.address(View(buffer, (), (), offset)) for buffer, offset in body.pointers.items()]

    def kernel(self, kernel: Kernel) -> list[str]:
        body = self.body(kernel)
        qualifier = "FG_INLINE" if self._inlines and kernel.size <= _INLINED else "FG_VECTORISED"
        lines, arguments = Nest(body).lines(), self.arguments(body)
        if any(op.kind == "check" for op in kernel.ops):
            name = self.source.function(
                f"{qualifier} int", "kernel", [TASK[0], *body.parameters()], [*lines, "return 0;"]
            )
            return [f"FG_TRY({name}({', '.join(['context', *arguments])}));"]
        return [
            f"{self.source.function(f'{qualifier} void', 'kernel', body.parameters(), lines)}({', '.join(arguments)});"
        ]

    def routine(self, call: CallStep) -> list[str]:
        assert call.routine is not None
        header, name, dtype, integers, scratch = call.routine
        arrays = [self.address(view) for view in call.operands + call.results]
        if scratch:
            arrays[-1] = f"fg_scratch({arrays[-1]})"
        return [f"fg_{name}_{self.source.include(header, dtype)}({', '.join([*arrays, *map(str, integers)])});"]

    def loop(self, loop: LoopStep) -> list[str]:
        tag = self.name(loop.counter.buffer)
        i, trips, limit, tape = (f"{word}_{tag}" for word in ("i", "trips", "limit", "tape"))
        offsets, record = loop.record()
        before = [f"i64 {trips} = 0, {limit} = {self.scalar(loop.limit)};"]
        trip = [f"i64 {i} = {tag}[0] = {f'{limit} - 1 - {trips}' if loop.reverse else trips};"]
        after = [f"{self.scalar(loop.trips)} = {trips};"]
        for element, whole in loop.xs:
            x = f"x_{self.name(element.buffer)}"
            before.append(f"sequence {x} = {self.scalar(whole)};")
            blank = f"(char *){self.address(loop.blank)}"
            trip.append(self.point(element.buffer, f"{i} < {x}.length ? {x}.start + {i} * {x}.stride : {blank}"))
        if loop.ys:
            before.append(f"fg_tape {tape} = {{0, 0, -1}};")
            trip.append(f"if ({i} >= {tape}.capacity) FG_GROW({tape}, {record}, {i} + 1, {limit});")
        for element, whole in loop.ys:
            start = f"{tape}.start + {offsets[element.buffer]}"
            trip.append(self.point(element.buffer, f"{start} + {i} * {record}"))
            after.append(f"{self.scalar(whole)} = fg_sequence({trips} ? {start} : 0, {record}, {trips});")
        trip += self.repeated(loop)
        header = f"for (; {trips} < {limit} && {self.scalar(loop.go)}; {trips}++)"
        return braced("", [*before, *braced(header, trip), *after])

    def member_function(self, step: MapStep) -> tuple[str, list[Buffer]]:
        """The function that runs one member of a map, and its parameters."""
        lines = self.task(step.body, self._plan.members[step], step.buffers, step)
        return self.source.function("FG_KERNEL int", "member", TASK, lines), step.buffers

    def table(self, addresses: Iterable[str]) -> str:
        return f"char *table[] = {{{', '.join(f'(char *)({address})' for address in addresses) or 0}}};"

    def stacked(self, product: ProductStep, qualifier: str, lines: list[str], context: bool = False) -> list[str]:
        """Run the statements of one product on each matrix of the stack."""
        t, views = c_type(product.c.dtype), (product.a, product.b, product.c)
        parameters = [TASK[0]] * context + [f"const {t} *a", f"const {t} *b", f"{t} *restrict c"]
        name = self.source.function(f"{qualifier} void", "product", parameters, lines)
        stack = list(enumerate(product.c.shape[:-2]))
        arrays = [self.address(v) + "".join(f" + s{axis} * {v.strides[axis]}" for axis, _ in stack) for v in views]
        loops = "".join(f"for (i64 s{axis} = 0; s{axis} < {n}; s{axis}++) " for axis, n in stack)
        return [f"{loops}{name}({', '.join(['context'] * context + arrays)});"]

    def product(self, product: ProductStep) -> list[str]:
        raise NotImplementedError

    def map(self, step: MapStep) -> list[str]:
        raise NotImplementedError

    def host(self, call: CallStep) -> list[str]:
        raise NotImplementedError
