"""Graph to program: a small kernel per node, views for what only rearranges, and writes in place where possible."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.compiler.graph import half, stencils
from flatgrad.ad.compiler.graph.simplify import COMBINERS
from flatgrad.ad.compiler.ir.nodes import Builtin
from flatgrad.ad.compiler.kernels import concatenations, operations, rotations
from flatgrad.ad.compiler.kernels.concatenations import Concatenation
from flatgrad.ad.compiler.kernels.program import (
    MOST_REPEATED,
    Block,
    BranchStep,
    Buffer,
    CallStep,
    LoopStep,
    MapStep,
    Part,
    ProductStep,
    Program,
    Step,
    View,
)
from flatgrad.ad.compiler.kernels.stacks import RowsOfLoop, stacks_of
from flatgrad.ad.compiler.target import SMALL_IN_LOOP
from flatgrad.ad.core import ArrayType, shapes, type_of
from flatgrad.ad.core.errors import SourceLine
from flatgrad.ad.core.graph import Atom, Graph, Node, Var, variables
from flatgrad.ad.primitives.control import tapes
from flatgrad.ad.primitives.control.branch import branch
from flatgrad.ad.primitives.control.loop import INDEX, loop
from flatgrad.ad.primitives.control.mapping import mapped
from flatgrad.ad.primitives.draws import draw
from flatgrad.ad.primitives.effects import barrier, check
from flatgrad.ad.primitives.elementwise import Elementwise, accumulate, cast, has_arithmetic
from flatgrad.ad.primitives.indexing import gather, scatter, slice_, update
from flatgrad.ad.primitives.products import matmul
from flatgrad.ad.primitives.windows import unfold

_REGISTERS = 64  # bytes up to which a copy of a result is cheaper than keeping it out of registers


def lower(graph: Graph, captured: Sequence[Any], donations: dict[int, int], for_cpu: bool = False) -> Program:
    """``captured`` gives the graph's first inputs, and the others are the program's. ``donations`` maps an output
    to the program's input, of the same type, whose memory it takes."""
    views = [View.new(type_of(var)) for var in graph.inputs]
    inputs = views[len(captured) :]
    outputs = [inputs[donations[i]] if i in donations else View.new(type_of(a)) for i, a in enumerate(graph.outputs)]
    constants = {view.buffer: array for view, array in zip(views, captured, strict=False)}
    body = _Lowering(graph, constants, for_cpu).run(views, outputs, [inputs[i] for i in donations.values()])
    return Program(inputs, outputs, constants, body)


class _Lowering:
    """Lowers one graph to one block."""

    def __init__(self, graph: Graph, constants: dict[Buffer, np.ndarray], for_cpu: bool) -> None:
        self.graph, self.constants, self.for_cpu, self.block = graph, constants, for_cpu, Block()
        self.lazy, self.unjoined = stencils.never_joined(graph), dict[Var, Concatenation]()
        # In a loop's body: cycles of buffers that swap in place of a copy.
        self.rotations: list[list[Buffer]] | None = None
        self.is_repeated = False  # whether this is a loop's body that a GPU will probably launch once per iteration
        self.views: dict[Var, View] = {}
        self.destinations: dict[Var, View] = {}  # the results of an outer branch, which an inner one writes itself
        self.holders: dict[Buffer, list[Var]] = {}
        self.owned: set[Buffer] = set()  # what this block may overwrite, once nothing needs it
        self.last_use = {var: i for i, node in enumerate(graph.nodes) for var in variables(node.inputs)}
        self.last_use.update(dict.fromkeys(variables(graph.outputs), len(graph.nodes)))
        self.position = 0
        self.line: SourceLine | None = None

    def run(self, inputs: Sequence[View], results: Sequence[View], reused: Iterable[View] = ()) -> Block:
        """Compute the graph's outputs into ``results``. Those that are ``reused`` start out as inputs."""
        shared = {view.buffer for view in reused}
        self.owned |= shared
        self.bind(self.graph.inputs, inputs)
        for self.position, node in enumerate(self.graph.nodes):  # noqa: B020
            self.line = node.line or self.line
            if not self.patch(node):
                self.bind(node.outputs, self.node(node))
        self.deliver([self.view(atom) for atom in self.graph.outputs], results, shared)
        return self.block

    def bind(self, names: Sequence[Var], views: Sequence[View]) -> None:
        for var, view in zip(names, views, strict=True):
            self.views[var] = view
            self.holders.setdefault(view.buffer, []).append(var)

    def view(self, atom: Atom) -> View:
        if type(atom) is Var:
            if atom in self.unjoined:
                self.bind([atom], [whole := self.new(atom)])
                self.add(operations.apply(None, [self.unjoined.pop(atom)], whole))
            return self.views[atom]
        if has_arithmetic(atom.dtype):
            return View.of_literal(atom)
        return self.constant(np.array(atom))

    def lazily(self, atom: Atom) -> View | Concatenation:
        return self.unjoined[atom] if type(atom) is Var and atom in self.unjoined else self.view(atom)

    def patch(self, node: Node) -> bool:
        """Keep a concatenation, or a slice of one, lazy if nothing needs it materialised. Returns whether it did."""
        if not node.outputs or node.outputs[0] not in self.lazy:
            return False
        (out,), parts = node.outputs, list(map(self.lazily, node.inputs))
        if node.primitive is shapes.concatenate:
            axis = node.params["axis"]
            found = concatenations.joined(parts, [atom.shape[axis] for atom in node.inputs], axis, out.shape)
        elif isinstance(parts[0], Concatenation):
            found = parts[0].slice(node.params["region"]) if node.primitive is slice_ else parts[0].as_row()
        else:
            found = None
        if found is not None:
            self.unjoined[out] = found
            for _, view in found.patches:
                self.holders.setdefault(view.buffer, []).append(out)
        return found is not None

    def constant(self, array: np.ndarray) -> View:
        view = View.new(type_of(array))
        self.constants[view.buffer] = array
        return view

    def new(self, like: Any) -> View:
        view = View.new(type_of(like))
        self.block.buffers.append(view.buffer)
        self.owned.add(view.buffer)
        return view

    def add(self, step: Step) -> None:
        if getattr(step, "size", 1):
            step.line = self.line
            self.block.steps.append(step)

    def copied(self, view: View) -> View:
        copy = self.new(view)
        self.add(operations.copy(view, copy))
        return copy

    def contiguous(self, view: View) -> View:
        return view if view.is_contiguous else self.copied(view)

    def claim(self, node: Node, operand: int, whole: bool) -> View:
        """A view that holds this operand and that the node may overwrite. If other views of its buffer are still live,
        either they or the operand are copied out, whichever is smaller."""
        atom = node.inputs[operand]
        view = self.view(atom)
        if view.buffer not in self.owned or view.may_repeat or (whole and not view.is_whole):
            return self.copied(view)
        if self.last_use[atom] > self.position or sum(a is atom for a in node.inputs) > 1:
            return self.copied(view)
        others = [v for v in self.holders[view.buffer] if v is not atom and self.last_use.get(v, -1) >= self.position]
        others = [var for var in dict.fromkeys(others) if self.view(var).buffer is view.buffer]
        if others and sum(self.views[var].size for var in others) >= view.size:
            return self.copied(view)
        self.bind(others, [self.copied(self.views[var]) for var in others])
        self.holders[view.buffer] = [atom]
        return view

    def deliver(self, values: Sequence[View], results: Sequence[View], shared: set[Buffer]) -> None:
        """A parallel move of the values into the results, although a value may lie in another's result."""
        moves = [(v, r) for v, r in zip(values, results, strict=True) if not operations.same_elements(v, r)]
        if self.rotations is not None:
            self.rotations += rotations.cycles(moves, shared, self.block)
            turning = {buffer for cycle in self.rotations for buffer in cycle}
            moves = [move for move in moves if move[1].buffer not in turning]
            self.block.buffers = [buffer for buffer in self.block.buffers if buffer not in turning]
        overwritten, own = {result.buffer for _, result in moves}, set(self.block.buffers)
        for value, result in [(self.copied(v) if v.buffer in overwritten else v, r) for v, r in moves]:
            buffer = value.buffer
            movable = buffer in own and not buffer.home and buffer.nbytes > _REGISTERS and value.is_whole
            if movable and result.buffer not in shared:
                buffer.home = result.buffer
                self.add(Step([value], [result]))
            else:
                self.add(operations.copy(value, result))

    def node(self, node: Node) -> Sequence[View]:
        primitive = node.primitive
        if node.graphs:
            nested: dict[Any, Any] = {loop: self.loop, branch: self.branch, mapped: self.map}
            return nested[primitive](node)
        if primitive is update and self.is_stencil(node):
            return [self.written_apart(node)]
        if primitive is accumulate and (total := self.total_of_products(node)) is not None:
            target, term = self.claim(node, total, whole=True), self.view(node.inputs[1 - total])
            self.add(operations.apply(accumulate, [target, term], target))
            return [target]
        if isinstance(primitive, Elementwise) and not self.unjoined.keys().isdisjoint(variables(node.inputs)):
            dtypes = [atom.dtype for atom in [*node.inputs, *node.outputs]]
            if all(map(has_arithmetic, dtypes)) and operations.has_code(primitive, dtypes[:-1], **node.params):
                self.add(
                    operations.apply(
                        primitive, list(map(self.lazily, node.inputs)), result := self.new(node.outputs[0])
                    )
                )
                return [result]
        if primitive is shapes.concatenate:
            return [self.concatenated(node)]
        if primitive is update and not node.params["add"] and node.inputs[1] in self.unjoined:
            target = self.claim(node, 0, whole=False)
            for copy in operations.copies(self.lazily(node.inputs[1]), target.slice(node.params["region"])):
                self.add(copy)
            return [target]
        if primitive in (update, scatter) and (not node.params["add"] or has_arithmetic(node.outputs[0].dtype)):
            target = self.claim(node, 0, whole=False)
            self.add(operations.write(target, *map(self.view, node.inputs[1:]), **node.params))
            return [target]
        if primitive is draw and self.for_cpu and draw.routine(*map(type_of, node.inputs), **node.params):
            words, sample = self.claim(node, 0, whole=True), self.new(node.outputs[1])
            self.call(node, [words, *map(self.view, node.inputs[1:])], [words, sample])
            return [words, sample]
        operands = [self.view(atom) for atom in node.inputs]
        if (view := self.rearranged(node, operands)) is not None:
            return [view]
        results = [self.new(var) for var in node.outputs]
        for step in (steps := self.steps(node, operands, results) or ()):
            self.add(step)
        if not steps:
            self.call(node, operands, results)
        return results

    def concatenated(self, node: Node) -> View:
        axis, result = node.params["axis"], self.new(node.outputs[0])
        if not self.for_cpu and (at_once := operations.windows(list(map(self.view, node.inputs)), result, axis)):
            self.add(at_once)
            return result
        lengths = [atom.shape[axis] for atom in node.inputs]
        for step in operations.concatenate(list(map(self.lazily, node.inputs)), lengths, result, axis):
            self.add(step)
        return result

    def total_of_products(self, node: Node) -> int | None:
        """The operand of a sum to which a matrix product, the other, can be added in place."""
        for position, (total, term) in enumerate((node.inputs, node.inputs[::-1])):
            if (
                type(total) is not Var
                or type(term) is not Var
                or total not in self.views
                or term not in self.graph.makers
            ):
                continue
            view = self.views[total]
            is_free = view.buffer in self.owned and view.is_whole and self.last_use[total] == self.position
            if is_free and total.shape == term.shape and self.graph.makers[term].primitive is matmul:
                return position
        return None

    def is_stencil(self, node: Node) -> bool:
        result = type_of(node.outputs[0])
        may_swap = self.for_cpu or (self.is_repeated and result.size > SMALL_IN_LOOP)
        is_large = may_swap and stencils.is_most_of(node.params["region"], result.shape)
        return is_large and not node.params["add"] and stencils.reads_shifted(self.graph, node)

    def written_apart(self, node: Node) -> View:
        """Compute a stencil update into a new array. In place it would need a temporary."""
        (old, part), result, region = map(self.view, node.inputs), self.new(node.outputs[0]), node.params["region"]
        self.add(operations.copy(part, result.slice(region)))
        for edge in concatenations.around(region, result.shape):
            self.add(operations.copy(old.slice(edge), result.slice(edge)))
        return result

    def rearranged(self, node: Node, operands: list[View]) -> View | None:
        primitive, params = node.primitive, node.params
        if primitive is shapes.reshape:
            return operands[0].reshape(params["shape"]) or self.copied(operands[0]).reshape(params["shape"])
        if primitive is shapes.transpose:
            return operands[0].select(params["axes"])
        if primitive is shapes.broadcast:
            return operands[0].broadcast(params["shape"])
        if primitive is slice_:
            return operands[0].slice(params["region"])
        if primitive is unfold:
            return operands[0].unfold(**params)
        if primitive is tapes.empty:
            return View(Buffer(params["dtype"], 1, literal=()), (), ())
        return operands[0] if primitive is barrier else None

    def steps(self, node: Node, operands: list[View], results: list[View]) -> Sequence[Step] | None:
        """The kernels or the product that compute a node, if it has such a form."""
        primitive, params = node.primitive, node.params
        if primitive is gather:
            return [operations.gather(results[0], *operands, **params)]
        if primitive is tapes.length:
            return [operations.apply(Builtin.LENGTH, operands, results[0])]
        if not all(has_arithmetic(view.dtype) for view in operands + results) and not half.is_conversion(node):
            return None
        if isinstance(primitive, Elementwise):
            has_code = operations.has_code(primitive, [view.dtype for view in operands], **params)
            return [operations.apply(primitive, operands, results[0])] if has_code else None
        if primitive in COMBINERS:
            return operations.reduce(COMBINERS[primitive], operands[0], results[0], **params)
        if primitive is matmul and results[0].dtype.kind == "f":
            if not operands[0].shape[-1]:
                return [operations.copy(View.of_literal(results[0].dtype.type(0)), results[0])]
            a, b = (view if view.buffer.literal is None else self.copied(view) for view in operands)
            return [ProductStep(a, b, results[0]) if results[0].size else Step()]
        return [operations.check(node, operands)] if primitive is check else None

    def call(self, node: Node, operands: list[View], results: list[View]) -> None:
        """Add a call of the node's C routine or, if it has none for this target, of the host."""
        routine = node.primitive.routine(*map(type_of, operands), **node.params)
        if routine is None or not has_arithmetic(routine.dtype) or (routine.is_foreign and not self.for_cpu):
            return self.add(CallStep(node, None, list(map(self.contiguous, operands)), results))
        if isinstance(node.primitive, Elementwise):
            operands = [view.broadcast(results[0].shape) for view in operands]

        def widened(view: View) -> View:
            dtype = np.promote_types(view.dtype, np.float64) if routine.is_widened else view.dtype
            return view if dtype == view.dtype else self.new(ArrayType(view.shape, dtype))

        def convert(sources: list[View], targets: list[View]) -> None:
            for source, target in zip(sources, targets, strict=True):
                if source is not target:
                    self.add(operations.apply(cast, [source], target))

        given, made = list(map(widened, operands)), list(map(widened, results))
        flags = [self.new(ArrayType(routine.integers[:1], np.dtype(bool)))] if routine.failure else []
        scratch = [self.new(ArrayType((-(-routine.scratch // 8),), INDEX.dtype))] if routine.scratch else []
        convert(operands, given)
        self.add(CallStep(node, routine, list(map(self.contiguous, given)), [*made, *flags, *scratch]))
        for ok in flags:
            params = {"error": lambda batch_index: np.linalg.LinAlgError(routine.failure), "batch_axes": 0}
            self.add(operations.check(Node(check, [Var(type_of(ok))], params, []), [ok]))
        convert(made, results)

    def untransposed(self, constants: Sequence[View], body: Graph) -> list[View]:
        """Copy transposed matrices once, before a body whose products would otherwise transpose them in every
        iteration."""
        multiplies = any(node.primitive is matmul for node in body.walk())
        return [
            self.copied(c) if multiplies and len(c.shape) == 2 and c.strides[0] == 1 < c.strides[1] else c
            for c in constants
        ]

    def loop(self, node: Node) -> list[View]:
        sizes = node.params["sizes"]
        graph, read, filled = stacks_of(node) if self.for_cpu else RowsOfLoop(node.graphs[0], [], [])
        starts = enumerate(sizes.operands(range(len(node.inputs))).carry)
        wholes = [self.new(node.inputs[i]) if k in filled else self.claim(node, i, whole=True) for k, i in starts]
        carry = [view.batch_element() if k in filled else view for k, view in enumerate(wholes)]
        limit, go, constants, _, xs = sizes.operands([self.view(atom) for atom in node.inputs])
        constants = self.untransposed(constants, graph)
        rows = [Part(constants[k].batch_element(), constants[k]) for k in read]
        is_counted = type(graph.outputs[0]) is not Var and bool(graph.outputs[0])
        go, counter, iterations = go if is_counted else self.copied(go), self.new(INDEX), self.new(INDEX)
        reads = [Part(View.new(x.dtype.element), self.contiguous(x)) for x in xs]
        saves = [Part(View.new(y.dtype.element), self.new(y)) for y in sizes.results(node.outputs)[2]]
        inner = _Lowering(Graph(graph.inputs, graph.nodes, graph.outputs[is_counted:]), self.constants, self.for_cpu)
        inner.rotations, changing = [] if self.for_cpu else None, carry if is_counted else [go, *carry]
        known = limit.buffer.literal if is_counted else None
        inner.is_repeated = (
            known is not None and known <= MOST_REPEATED // 2
        )  # a stencil and its edges in each iteration
        inputs = [*constants, counter, *carry, *(x.element for x in reads + rows)]
        reused = [view for view in changing if not view.buffer.is_batch_element]
        body = inner.run(inputs, [*changing, *(y.element for y in saves)], reused)
        turning = [View(buffer, (buffer.size,), (1,)) for cycle in inner.rotations or () for buffer in cycle]
        body.steps += [Step(turning, turning)] if turning else []
        self.block.buffers += [view.buffer for view in turning if not any(view.buffer is c.buffer for c in carry)]
        words = (x.size if x.dtype == bool else x.buffer.nbytes // 8 for x, _ in reads)  # a flag may become a word
        blank = self.constant(np.zeros(max(words) + 1)) if reads else counter
        step = LoopStep([limit, go, counter, iterations], body, reads, saves, node.params["reverse"], blank)
        step.add_rows([x for x in rows if x.whole.buffer.literal is None], [Part(carry[k], wholes[k]) for k in filled])
        step.rotations, step.most, step.is_counted = inner.rotations or (), node.params["most"], is_counted
        self.add(step)
        return [iterations, *wholes, *(y.whole for y in saves)]

    def branch(self, node: Node) -> list[View]:
        claimed: dict[int, View] = {}
        results = []
        for position, var in enumerate(node.outputs):
            operand = _edited_operand(node, position)
            if operand is None or operand in claimed or type_of(node.inputs[operand]) != type_of(var):
                results.append(self.destinations.get(var) or self.new(var))
            else:
                results.append(claimed.setdefault(operand, self.claim(node, operand, whole=True)))
        predicate, *operands = [claimed.get(i) or self.view(atom) for i, atom in enumerate(node.inputs)]
        blocks, reused = [], {view.buffer for view in claimed.values()}
        for graph in node.graphs:
            inner, pairs = _Lowering(graph, self.constants, self.for_cpu), zip(graph.outputs, results, strict=True)
            inner.destinations = {x: view for x, view in pairs if type(x) is Var and view.buffer not in reused}
            blocks.append(inner.run(operands, results, claimed.values()))
        self.add(BranchStep(predicate, blocks))
        return results

    def map(self, node: Node) -> list[View]:
        count, operands = node.params["constants"], [self.view(atom) for atom in node.inputs]
        results = [self.new(var) for var in node.outputs]
        stacks, rows = ([Part(view.batch_element(), view) for view in views] for views in (operands[count:], results))
        constants = self.untransposed(operands[:count], node.graphs[0]) if self.for_cpu else operands[:count]
        inputs = [*constants, *(stack.element for stack in stacks)]
        body = _Lowering(node.graphs[0], self.constants, self.for_cpu).run(inputs, [row.element for row in rows])
        self.add(MapStep(node.params["size"], body, [s for s in stacks if s.whole.buffer.literal is None], rows))
        return results


def _edited_operand(node: Node, result: int) -> int | None:
    """The operand of which this result of a node is an edited version, so that they may share memory."""
    if node.primitive in (update, scatter, shapes.reshape, shapes.transpose) or (node.primitive is draw and not result):
        return 0
    if node.primitive is loop:
        sizes = node.params["sizes"]
        return 1 + sizes.constants + result if 1 <= result <= sizes.carry else None
    for graph in node.graphs if node.primitive is branch else ():
        atom: Atom = graph.outputs[result]
        while type(atom) is Var and atom in graph.makers:
            maker = graph.makers[atom]
            operand = _edited_operand(maker, maker.outputs.index(atom))
            atom = None if operand is None else maker.inputs[operand]
        if type(atom) is Var:
            return 1 + graph.inputs.index(atom)
    return None
