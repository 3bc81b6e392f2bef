"""A stretch of operations that treat the rows of large arrays apart runs on one block of rows at a time.

What it computes on the way then stays in the cache, and the blocks are members of a map, which threads share.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from flatgrad.ad.compiler.graph.simplify import COMBINERS
from flatgrad.ad.core import Shape, shapes, state
from flatgrad.ad.core.graph import Atom, Closure, Graph, Node, Var, variables
from flatgrad.ad.core.shapes import reduce_sum, reshaped, transposed
from flatgrad.ad.core.types import Params, Value
from flatgrad.ad.primitives.control.mapping import run_map
from flatgrad.ad.primitives.elementwise import Elementwise
from flatgrad.ad.primitives.indexing import slice_, update
from flatgrad.ad.primitives.products import matmul

_LARGE = 2**19  # bytes from which an array is worth it
_BLOCK = 2**16  # bytes of the largest array in a block
_FEWEST, _MOST = 4, 256  # blocks
_SHARED_MATRIX = 2**14  # elements up to which a matrix may be read, or added to, by every block
_FEWEST_ROWS = 16  # of a block in a product


class _Division(NamedTuple):
    """The axis along which each operand of a node is divided, and its result. Without one, an operand is shared,
    and the result is the block's part of a reduction."""

    operands: Sequence[int | None]
    result: int | None


def _bytes(atom: Atom) -> int:
    return math.prod(atom.shape) * atom.dtype.itemsize


def _along(node: Node, axis: int) -> _Division:
    """For operands that broadcast to the result."""
    back = axis - len(node.outputs[0].shape)
    return _Division(
        [len(a.shape) + back if a.shape[back:][:1] > (1,) and len(a.shape) >= -back else None for a in node.inputs],
        axis,
    )


def _cut(node: Node, position: int, axis: int, count: int) -> _Division | None:
    """How a node goes on from an operand that is divided along this axis."""
    if len(node.outputs) != 1:
        return None
    primitive, params, x, (out,) = node.primitive, node.params, node.inputs[position], node.outputs
    if isinstance(primitive, Elementwise) or primitive is shapes.broadcast:
        return _along(node, axis + len(out.shape) - len(x.shape))
    if primitive in COMBINERS:
        return _Division([axis], None if axis in params["axes"] else axis - sum(a < axis for a in params["axes"]))
    if primitive is shapes.transpose:
        return _Division([axis], params["axes"].index(axis))
    if primitive is shapes.reshape:
        before = math.prod(x.shape[:axis])
        fits = (k for k, n in enumerate(out.shape) if math.prod(out.shape[:k]) == before and n % count == 0)
        return next((_Division([axis], k) for k in fits), None)
    if primitive is slice_ and params["region"][axis] == range(x.shape[axis]):
        return _Division([axis], sum(isinstance(part, range) for part in params["region"][:axis]))
    if primitive is update:
        region = params["region"]
        kept = [k for k, part in enumerate(region) if isinstance(part, range)]
        own = kept[axis] if position else axis
        return _Division([own, kept.index(own)], own) if region[own] == range(out.shape[own]) else None
    if primitive is shapes.concatenate and axis != params["axis"]:
        return _Division([axis] * len(node.inputs), axis)
    return _of_product(node, position, axis, count) if primitive is matmul else None


def _of_product(node: Node, position: int, axis: int, count: int) -> _Division | None:
    (a, b), rank = node.inputs, len(node.outputs[0].shape)
    if axis < rank - 2:
        return _Division([axis, axis], axis)
    is_last = axis == rank - 1
    if is_last != bool(position):
        cut, shared = _Division([rank - 1, rank - 2], None), node.outputs[0]
    else:
        cut, shared = (_Division([None, axis], axis), a) if position else (_Division([axis, None], axis), b)
    is_quick = math.prod(shared.shape) <= _SHARED_MATRIX and node.inputs[position].shape[axis] >= _FEWEST_ROWS * count
    return cut if is_quick else None


def _count(graph: Graph) -> int:
    """The number of blocks, from the largest array that is computed. 0 if there is none to divide."""
    computed = [node.outputs[0] for node in graph.nodes if isinstance(node.primitive, Elementwise)]
    largest = max(computed, key=_bytes, default=None)
    if largest is None or _bytes(largest) < _LARGE or len(largest.shape) < 2:
        return 0
    counts = [n for n in range(_FEWEST, _MOST + 1) if largest.shape[0] % n == 0]
    return min(counts, key=lambda n: abs(math.log(_bytes(largest) / n / _BLOCK)), default=0)


class _Rounds:
    """Round after round: the nodes that run whole, then those that run by blocks."""

    def __init__(self, graph: Graph, count: int) -> None:
        self.graph, self.count = graph, count
        self.cuts: dict[Var, _Division] = {}
        self.rounds: dict[Var, int] = {}
        self.whole: dict[int, list[Node]] = defaultdict(list)
        self.divided: dict[int, list[Node]] = defaultdict(list)
        last_effect = 0
        for node in graph.nodes:
            cut = self._chosen(node)
            axes = cut.operands if cut else [None] * len(node.inputs)
            at = max((self._ready(a, axis) for a, axis in zip(node.inputs, axes, strict=True)), default=0)
            if node.has_effect or not (cut or node.primitive.total):  # checks guard what follows them
                at = max(at, last_effect)
                last_effect = at if node.has_effect else last_effect
            (self.divided if cut else self.whole)[at].append(node)
            self.rounds.update(dict.fromkeys(node.outputs, at))
            self.cuts.update({node.outputs[0]: cut} if cut else {})

    def _ready(self, atom: Atom, axis: int | None) -> int:
        if type(atom) is not Var:
            return 0
        is_joined = atom in self.cuts and (axis is None or self.cuts[atom].result != axis)
        return self.rounds.get(atom, 0) + is_joined

    def _chosen(self, node: Node) -> _Division | None:
        own = [(a, k) for k, a in enumerate(node.inputs) if type(a) is Var and a in self.cuts]
        for atom, position in sorted(own, key=lambda pair: -_bytes(pair[0])):
            if (axis := self.cuts[atom].result) is not None:
                return _cut(node, position, axis, self.count)
        if node.primitive.view or node.primitive is shapes.concatenate or len(node.outputs) != 1:
            return None
        largest = max([*node.inputs, *node.outputs], key=_bytes)
        if _bytes(largest) < _LARGE // 4 or len(largest.shape) < 2 or largest.shape[0] % self.count:
            return None
        if isinstance(node.primitive, Elementwise):
            return _along(node, 0) if node.outputs[0].shape[:1] == largest.shape[:1] else None
        return _cut(node, 0, 0, self.count) if node.inputs and node.inputs[0].shape[:1] == largest.shape[:1] else None

    def run(self, *args: Value) -> list[Value]:
        values = dict(zip(self.graph.inputs, args, strict=True))
        readers: dict[Var, set[int | None]] = defaultdict(set)
        for at, nodes in [*self.divided.items(), *((None, nodes) for nodes in self.whole.values())]:
            for var in (var for node in nodes for var in variables(node.inputs)):
                readers[var].add(at)
        for var in variables(self.graph.outputs):
            readers[var].add(None)
        for at in range(max([*self.whole, *self.divided]) + 1):
            _apply(self.whole[at], values)
            nodes = self.divided[at]
            results = [node.outputs[0] for node in nodes if readers[node.outputs[0]] - {at}]
            if self._gains(nodes, results):
                values.update(zip(results, self._by_blocks(nodes, results, values), strict=True))
            else:
                _apply(nodes, values)
        return [values[atom] if type(atom) is Var else atom for atom in self.graph.outputs]

    def _gains(self, nodes: Sequence[Node], results: Sequence[Var]) -> bool:
        """Whether large arrays would go through memory between kernels, which reductions and products keep apart."""
        ends = [n for n in nodes if n.primitive in (*COMBINERS, matmul) and self.cuts[n.outputs[0]].result is not None]
        is_read_on = not set(variables([a for node in nodes for a in node.inputs])).isdisjoint(
            n.outputs[0] for n in ends
        )
        made = sum(_bytes(node.outputs[0]) for node in nodes if not node.primitive.view)
        return is_read_on and made >= max(2 * sum(map(_bytes, results)), 2 * _LARGE)

    def _by_blocks(self, nodes: Sequence[Node], results: Sequence[Var], values: dict[Var, Value]) -> list[Value]:
        own = {node.outputs[0] for node in nodes}
        reads = (pair for node in nodes for pair in zip(node.inputs, self.cuts[node.outputs[0]].operands, strict=True))
        stacked = list(dict.fromkeys((a, axis) for a, axis in reads if axis is not None and a not in own))

        def block(*parts: Value) -> list[Value]:
            known: dict[tuple[Atom, int | None], Value] = dict(zip(stacked, parts, strict=True))
            for node in nodes:
                (out,), cut, state.line = node.outputs, self.cuts[node.outputs[0]], node.line or state.line
                operands = [
                    known[a, axis] if axis is not None else values[a] if type(a) is Var else a
                    for a, axis in zip(node.inputs, cut.operands, strict=True)
                ]
                known[out, cut.result] = node.primitive(*operands, **self._params(node, cut))
            return [known[var, self.cuts[var].result] for var in results]

        stacks = run_map(block, [self._stack(values[var], axis) for var, axis in stacked], self.count)
        return list(map(self._joined, stacks, results))

    def _shrunk(self, shape: Shape, axis: int | None) -> Shape:
        return tuple(n // self.count if k == axis else n for k, n in enumerate(shape))

    def _params(self, node: Node, cut: _Division) -> Params:
        if "shape" in node.params:
            return {"shape": self._shrunk(node.params["shape"], cut.result)}
        if node.primitive in (slice_, update):
            parts = enumerate(node.params["region"])
            region = tuple(range(len(p) // self.count) if k == cut.operands[0] else p for k, p in parts)
            return {**node.params, "region": region}
        return node.params

    def _stack(self, value: Value, axis: int) -> Value:
        shape = self._shrunk(value.shape, axis)
        parted = reshaped(value, (*shape[:axis], self.count, *shape[axis:]))
        return transposed(parted, [axis, *range(axis), *range(axis + 1, parted.ndim)])

    def _joined(self, stack: Value, var: Var) -> Value:
        if (axis := self.cuts[var].result) is None:
            primitive = self.graph.makers[var].primitive
            return (reduce_sum if primitive is matmul else primitive)(stack, axes=(0,))
        return reshaped(transposed(stack, [*range(1, axis + 1), 0, *range(axis + 1, stack.ndim)]), var.shape)


def _apply(nodes: Sequence[Node], values: dict[Var, Value]) -> None:
    for node in nodes:
        values.update(zip(node.outputs, node.applied(values), strict=True))


def has_large_rows(graph: Graph) -> bool:
    return any(_bytes(var) >= _LARGE and len(var.shape) > 1 for node in graph.walk() for var in node.outputs)


def by_blocks(closure: Closure) -> Closure:
    """The closure's graph has no calls left in it."""
    if not (count := _count(closure.graph)):
        return closure
    return closure.rewritten(_Rounds(closure.graph, count).run)
