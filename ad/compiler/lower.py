"""Graph to program: a small kernel per node, views for what only rearranges, and writes in place where possible."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.compiler import operations
from flatgrad.ad.compiler.operations import has_arithmetic
from flatgrad.ad.compiler.program import (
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
from flatgrad.ad.compiler.simplify import COMBINERS
from flatgrad.ad.core import ArrayType, shapes, type_of
from flatgrad.ad.core.graph import Atom, Graph, Node, Var, variables
from flatgrad.ad.primitives.control import sequences
from flatgrad.ad.primitives.control.branch import branch
from flatgrad.ad.primitives.control.loop import INDEX, loop
from flatgrad.ad.primitives.control.mapping import mapped
from flatgrad.ad.primitives.effects import barrier, check
from flatgrad.ad.primitives.elementwise import Elementwise
from flatgrad.ad.primitives.indexing import gather, scatter, slice_, update
from flatgrad.ad.primitives.products import matmul

_REGISTERS = 64  # bytes up to which a copy of a result is cheaper than keeping it out of registers


def lower(graph: Graph, captured: Sequence[Any], donations: dict[int, int]) -> Program:
    """``captured`` gives the graph's first inputs, and the others are the program's. ``donations`` maps an output
    to the program's input, of the same type, whose memory it takes."""
    views = [View.new(type_of(var)) for var in graph.inputs]
    inputs = views[len(captured) :]
    outputs = [inputs[donations[i]] if i in donations else View.new(type_of(a)) for i, a in enumerate(graph.outputs)]
    constants = {view.buffer: array for view, array in zip(views, captured, strict=False)}
    body = _Lowering(graph, constants).run(views, outputs, [inputs[i] for i in donations.values()])
    return Program(inputs, outputs, constants, body)


class _Lowering:
    """Lowers one graph to one block."""

    def __init__(self, graph: Graph, constants: dict[Buffer, np.ndarray]) -> None:
        self.graph, self.constants, self.block = graph, constants, Block()
        self.views: dict[Var, View] = {}
        self.holders: dict[Buffer, list[Var]] = {}
        self.owned: set[Buffer] = set()  # what this block may overwrite, once nothing needs it
        self.last_use = {var: i for i, node in enumerate(graph.nodes) for var in variables(node.inputs)}
        self.last_use.update(dict.fromkeys(variables(graph.outputs), len(graph.nodes)))
        self.position = 0

    def run(self, inputs: Sequence[View], results: Sequence[View], reused: Iterable[View] = ()) -> Block:
        """Compute the graph's outputs into ``results``. Those that are ``reused`` start out as inputs."""
        shared = {view.buffer for view in reused}
        self.owned |= shared
        self.bind(self.graph.inputs, inputs)
        for self.position, node in enumerate(self.graph.nodes):  # noqa: B020
            self.bind(node.outputs, self.node(node))
        self.deliver([self.view(atom) for atom in self.graph.outputs], results, shared)
        return self.block

    def bind(self, names: Sequence[Var], views: Sequence[View]) -> None:
        for var, view in zip(names, views, strict=True):
            self.views[var] = view
            self.holders.setdefault(view.buffer, []).append(var)

    def view(self, atom: Atom) -> View:
        if type(atom) is Var:
            return self.views[atom]
        if has_arithmetic(atom.dtype):
            return operations.literal(atom)
        return self.constant(np.array(atom))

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
            self.block.steps.append(step)

    def copied(self, view: View) -> View:
        copy = self.new(view)
        self.add(operations.copy(view, copy))
        return copy

    def contiguous(self, view: View) -> View:
        return view if view.is_contiguous else self.copied(view)

    def claim(self, node: Node, operand: int, whole: bool) -> View:
        """Memory that holds this operand, and that the node may overwrite. If other views of its buffer are still
        needed, either they or the operand move out, whichever is smaller."""
        atom = node.inputs[operand]
        view = self.view(atom)
        repeats = any(n > 1 and not stride for n, stride in zip(view.shape, view.strides, strict=True))
        if view.buffer not in self.owned or repeats or (whole and not view.is_whole):
            return self.copied(view)
        if self.last_use[atom] > self.position or sum(a is atom for a in node.inputs) > 1:
            return self.copied(view)
        others = [v for v in self.holders[view.buffer] if v is not atom and self.last_use.get(v, -1) >= self.position]
        if others and sum(self.views[var].size for var in others) >= view.size:
            return self.copied(view)
        self.bind(others, [self.copied(self.views[var]) for var in others])
        self.holders[view.buffer] = [atom]
        return view

    def deliver(self, values: Sequence[View], results: Sequence[View], shared: set[Buffer]) -> None:
        """Assign all the values at once, although some may still lie in another's result."""
        moves = [(v, r) for v, r in zip(values, results, strict=True) if not operations.same_elements(v, r)]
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
        if primitive in (update, scatter) and (not node.params["add"] or has_arithmetic(node.outputs[0].dtype)):
            target = self.claim(node, 0, whole=False)
            self.add(operations.write(target, *map(self.view, node.inputs[1:]), **node.params))
            return [target]
        operands = [self.view(atom) for atom in node.inputs]
        if (view := self.rearranged(node, operands)) is not None:
            return [view]
        results = [self.new(var) for var in node.outputs]
        for step in self.steps(node, operands, results) or [self.call(node, operands, results)]:
            self.add(step)
        return results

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
        if primitive is sequences.empty:
            return View(Buffer(params["dtype"], 1, literal=()), (), ())
        return operands[0] if primitive is barrier else None

    def steps(self, node: Node, operands: list[View], results: list[View]) -> Sequence[Step] | None:
        """The kernels or the product that compute a node, if it has such a form."""
        primitive, params = node.primitive, node.params
        if primitive is shapes.concatenate:
            return operations.concatenate(operands, results[0], **params)
        if primitive is gather:
            return [operations.gather(results[0], *operands, **params)]
        if primitive is sequences.length:
            return [operations.apply("{0}.length", operands, results[0])]
        if not all(has_arithmetic(view.dtype) for view in operands + results):
            return None
        if isinstance(primitive, Elementwise):
            code = operations.code(primitive, [view.dtype for view in operands], **params)
            return None if code is None else [operations.apply(code, operands, results[0])]
        if primitive in COMBINERS:
            return operations.reduce(COMBINERS[primitive], operands[0], results[0], **params)
        if primitive is matmul and results[0].dtype.kind == "f":
            if not operands[0].shape[-1]:
                return [operations.copy(operations.literal(results[0].dtype.type(0)), results[0])]
            a, b = (view if view.buffer.literal is None else self.copied(view) for view in operands)
            return [ProductStep(a, b, results[0]) if results[0].size else Step()]
        return [operations.check(node, operands)] if primitive is check else None

    def call(self, node: Node, operands: list[View], results: list[View]) -> CallStep:
        routine = node.primitive.routine(*map(type_of, operands), **node.params)
        if routine is not None and not has_arithmetic(routine.dtype):
            routine = None
        scratch = [self.new(ArrayType((-(-routine.scratch // 8),), INDEX.dtype))] if routine and routine.scratch else []
        return CallStep(node, routine, [self.contiguous(view) for view in operands], results + scratch)

    def loop(self, node: Node) -> list[View]:
        (graph,), sizes = node.graphs, node.params["sizes"]
        carry = [self.claim(node, i, whole=True) for i in sizes.operands(range(len(node.inputs))).carry]
        limit, go, constants, _, xs = sizes.operands([self.view(atom) for atom in node.inputs])
        if any(inner.primitive is matmul for inner in graph.walk()):  # transpose a matrix once, not on every trip
            constants = [
                self.copied(c) if len(c.shape) == 2 and c.strides[0] == 1 < c.strides[1] else c for c in constants
            ]
        go, counter, trips = self.copied(go), self.new(INDEX), self.new(INDEX)
        reads = [Part(View.new(x.dtype.element), self.contiguous(x)) for x in xs]
        saves = [Part(View.new(y.dtype.element), self.new(y)) for y in sizes.results(node.outputs)[2]]
        body = _Lowering(graph, self.constants).run(
            [*constants, counter, *carry, *(x.element for x in reads)],
            [go, *carry, *(y.element for y in saves)],
            [go, *carry],
        )
        widest = max((x.element.buffer.nbytes for x in reads), default=0)
        blank = self.constant(np.zeros(widest // 8 + 1)) if reads else counter
        self.add(step := LoopStep([limit, go, counter, trips], body, reads, saves, node.params["reverse"], blank))
        step.is_counted = type(graph.outputs[0]) is not Var and bool(graph.outputs[0])
        return [trips, *carry, *(y.whole for y in saves)]

    def branch(self, node: Node) -> list[View]:
        claimed: dict[int, View] = {}
        results = []
        for position, var in enumerate(node.outputs):
            operand = _edited_operand(node, position)
            if operand is None or operand in claimed or type_of(node.inputs[operand]) != type_of(var):
                results.append(self.new(var))
            else:
                results.append(claimed.setdefault(operand, self.claim(node, operand, whole=True)))
        predicate, *operands = [claimed.get(i) or self.view(atom) for i, atom in enumerate(node.inputs)]
        blocks = [_Lowering(graph, self.constants).run(operands, results, claimed.values()) for graph in node.graphs]
        self.add(BranchStep(predicate, blocks))
        return results

    def map(self, node: Node) -> list[View]:
        count, operands = node.params["constants"], [self.view(atom) for atom in node.inputs]
        results = [self.new(var) for var in node.outputs]
        stacks, rows = ([Part(view.member(), view) for view in views] for views in (operands[count:], results))
        inputs = [*operands[:count], *(stack.element for stack in stacks)]
        body = _Lowering(node.graphs[0], self.constants).run(inputs, [row.element for row in rows])
        self.add(MapStep(node.params["size"], body, [s for s in stacks if s.whole.buffer.literal is None], rows))
        return results


def _edited_operand(node: Node, result: int) -> int | None:
    """The operand of which this result of a node is an edited version, so that they may share memory."""
    if node.primitive in (update, scatter, shapes.reshape, shapes.transpose):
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
