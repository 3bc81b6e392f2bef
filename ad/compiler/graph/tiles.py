"""Tiling: a run of operations that treat rows independently is applied to one tile of rows at a time.

The intermediates then stay in the cache, and the tiles become a map, which threads share. Each tile computes a partial
result of a sum, of a product over the rows, or of a scatter-add.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

from flatgrad.ad.compiler.graph import chains
from flatgrad.ad.compiler.graph.rewriting import Rewriter, values_of
from flatgrad.ad.compiler.graph.simplify import COMBINERS
from flatgrad.ad.compiler.graph.tiling_rules import Length, RowTiles, TileAxes, along, shrunk, tile_axes, tile_params
from flatgrad.ad.core import shapes, state, type_of, zeros
from flatgrad.ad.core.graph import Atom, Closure, Graph, Node, Var, variables
from flatgrad.ad.core.shapes import reduce_sum, reshaped, transposed
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives import cost
from flatgrad.ad.primitives.control.mapping import run_map
from flatgrad.ad.primitives.elementwise import Elementwise, accumulate
from flatgrad.ad.primitives.indexing import gather, scatter, slice_
from flatgrad.ad.primitives.products import matmul
from flatgrad.ad.primitives.windows import unfold

_LARGE = 2**19  # bytes from which an array is worth tiling
_TILE = 2**16  # bytes of the largest array in a tile
_FEWEST, _MOST = 4, 256  # tiles
_UNEVEN = 3  # the factor by which the tile count may miss its ideal, in order to divide the rows evenly
_THIN = 16  # an operand is thin if it is this many times smaller than the product
_DEEPEST = 6  # the longest chain of cheap operations that is recomputed


def _choose_tiles(graph: Graph) -> RowTiles | None:
    """Choose the tiling from the largest array that is computed or scattered. None if nothing is large."""
    computed = [node.outputs[0] for node in graph.nodes if isinstance(node.primitive, Elementwise)]
    scattered = [node.inputs[1] for node in graph.nodes if node.primitive is scatter]
    largest = max([*(x for x in computed if len(x.shape) > 1), *scattered], key=cost.nbytes, default=None)
    if largest is None or cost.nbytes(largest) < _LARGE:
        return None
    length, best = largest.shape[0], min(cost.nbytes(largest) // _TILE, _MOST)
    counts = [n for n in range(_FEWEST, _MOST + 1) if length % n == 0]
    count = min(counts, key=lambda n: abs(math.log(n / best)), default=0)
    if best / _UNEVEN <= count <= best * _UNEVEN or length < 32 * best:
        return RowTiles(count) if count else None
    return RowTiles(length // RowTiles(best, length).each(length), length)


def _is_cheap(node: Node) -> bool:
    return (node.primitive.cheap and cost.of_operator(node.primitive) <= 2) or node.primitive is shapes.concatenate


def _rows(value: Value, axis: int, rows: range) -> Value:
    region = tuple(rows if k == axis else range(n) for k, n in enumerate(value.shape))
    return value if len(rows) == value.shape[axis] else slice_(value, region=region)


class _Rounds:
    """Orders the graph in rounds. Each has nodes that run on whole arrays, followed by nodes that run tile by tile."""

    def __init__(self, graph: Graph, tiles: RowTiles) -> None:
        self.graph, self.tiles, self.uses = graph, tiles, chains.uses_in(graph)
        self.cuts: dict[Var, TileAxes] = {}
        self.rounds: dict[Var, int] = {}
        self.whole: dict[int, list[Node]] = defaultdict(list)
        self.tiled_nodes: dict[int, list[Node]] = defaultdict(list)
        last_effect = 0
        for node in graph.nodes:
            cut = self._chosen(node)
            axes = cut.operands if cut else [None] * len(node.inputs)
            ready = [self._ready(a, axis) for a, axis in zip(node.inputs, axes, strict=True)]
            if cut and self._goes_on(node):
                ready[0] -= 1
            at = max(ready, default=0)
            if node.has_effect or not (cut or node.primitive.total):  # checks guard what follows them
                at = max(at, last_effect)
                last_effect = at if node.has_effect else last_effect
            (self.tiled_nodes if cut else self.whole)[at].append(node)
            self.rounds.update(dict.fromkeys(node.outputs, at))
            self.cuts.update({node.outputs[0]: cut} if cut else {})

    def _goes_on(self, node: Node) -> bool:
        """Whether a scatter-add can accumulate into the tiles' partial results of an earlier one."""
        total = node.inputs[0] if node.primitive is scatter else None
        is_tiled = type(total) is Var and total in self.cuts and self.graph.makers[total].primitive is scatter
        return is_tiled and len(self.uses[total]) == 1  # type: ignore[index]

    def _ready(self, atom: Atom, axis: int | None) -> int:
        if type(atom) is not Var:
            return 0
        is_joined = atom in self.cuts and (axis is None or self.cuts[atom].result != axis)
        return self.rounds.get(atom, 0) + is_joined

    def _chosen(self, node: Node) -> TileAxes | None:
        first = int(node.primitive in (gather, scatter))
        own = [(a, k) for k, a in enumerate(node.inputs) if k >= first and type(a) is Var and a in self.cuts]
        if node.primitive is matmul:  # a thin operand must not make a large result be tiled by columns
            own = [(a, k) for a, k in own if k == 0 or _THIN * cost.nbytes(a) > cost.nbytes(node.outputs[0])]
        for atom, position in sorted(own, key=lambda pair: -cost.nbytes(pair[0])):
            if (axis := self.cuts[atom].result) is not None:
                return tile_axes(node, position, axis, self.tiles)
        is_move = (node.primitive.view and node.primitive is not unfold) or node.primitive is shapes.concatenate
        if is_move or len(node.outputs) != 1:
            return None
        largest = max([*node.inputs[first:], *node.outputs], key=cost.nbytes)
        if cost.nbytes(largest) < _LARGE // 4 or not self.tiles.fit(largest.shape[0]):
            return None
        if isinstance(node.primitive, Elementwise):
            return along(node, 0) if node.outputs[0].shape[:1] == largest.shape[:1] else None
        is_along = len(node.inputs) > first and node.inputs[first].shape[:1] == largest.shape[:1]
        return tile_axes(node, first, 0, self.tiles) if is_along else None

    def _given(self, nodes: Sequence[Node]) -> list[tuple[Var, int | None]]:
        """The inputs of these nodes, each with the axis along which it is tiled."""
        made = {(node.outputs[0], self.cuts[node.outputs[0]].result) for node in nodes}
        reads = (pair for node in nodes for pair in zip(node.inputs, self.cuts[node.outputs[0]].operands, strict=True))
        return list(dict.fromkeys((a, axis) for a, axis in reads if type(a) is Var and (a, axis) not in made))

    def _results(self, at: int) -> list[Var]:
        """The results of a round that later nodes need. Views are recomputed outside the map."""
        needed = {var for own, nodes in self.tiled_nodes.items() if own > at for var, _ in self._given(nodes)}
        needed.update(
            var for own, nodes in self.whole.items() if own > at for n in nodes for var in variables(n.inputs)
        )
        needed.update(variables(self.graph.outputs))
        for node in reversed(self.tiled_nodes[at]):
            needed.update(variables(node.inputs) if node.primitive.view and node.outputs[0] in needed else ())
        return [node.outputs[0] for node in self.tiled_nodes[at] if node.outputs[0] in needed]

    def _cheap_way(self, atom: Atom, axis: int | None, depth: int = 0) -> tuple[list[Node], set[Var]]:
        """The cheap nodes that compute a tile of this atom, and the tiled arrays that they start from."""
        if type(atom) is not Var or axis is None:
            return [], set()
        node = self.graph.makers.get(atom)
        if (
            not node
            or not _is_cheap(node)
            or depth == _DEEPEST
            or atom not in self.cuts
            or self.cuts[atom].result != axis
        ):
            return [], {atom}
        ways = [self._cheap_way(*pair, depth + 1) for pair in zip(node.inputs, self.cuts[atom].operands, strict=True)]
        return [*(own for nodes, _ in ways for own in nodes), node], set().union(*(starts for _, starts in ways))

    def _recompute(self, at: int) -> None:
        """Recompute cheap values of earlier rounds in this one, where that reads no more memory than keeping them."""
        nodes = self.tiled_nodes[at]
        ways = {var: self._cheap_way(var, axis) for var, axis in self._given(nodes) if axis is not None}
        kept, again = {var for var, (way, _) in ways.items() if not way}, list[Node]()
        for var, (way, starts) in sorted(ways.items(), key=lambda item: sum(map(cost.nbytes, item[1][1]))):
            if is_less := sum(map(cost.nbytes, starts - kept)) <= cost.nbytes(var):
                again += way
            kept |= starts if is_less else {var}
        self.tiled_nodes[at] = list({id(node): node for node in [*again, *nodes]}.values())

    def run(self, rewriter: Rewriter, args: Values) -> list[Value]:
        values, rounds = (
            dict(zip(self.graph.inputs, args, strict=True)),
            range(max([*self.whole, *self.tiled_nodes]) + 1),
        )
        chosen = [at for at in rounds if self._gains(self.tiled_nodes[at], self._results(at))]
        for at in chosen:
            self._recompute(at)
        for at in rounds:
            for node in self.whole[at]:
                values.update(zip(node.outputs, rewriter.visit(self.graph, node, values), strict=True))
            nodes = self.tiled_nodes[at]
            if at in chosen:
                makers = [self.graph.makers[var] for var in self._results(at) if var not in values]
                results = [node.outputs[0] for node in makers if not node.primitive.view]
                values.update(zip(results, self._by_tiles(nodes, results, values), strict=True))
                nodes = [node for node in makers if node.primitive.view]
            for node in nodes:
                values.update(zip(node.outputs, node.applied(values), strict=True))
        return values_of(self.graph.outputs, values)

    def _gains(self, nodes: Sequence[Node], results: Sequence[Var]) -> bool:
        """Whether tiling a round pays: without it, reductions, products or scatters would stop fusion, and large
        intermediates would go through memory."""
        read = set(variables([a for node in nodes for a in node.inputs]))
        ends = (n.outputs[0] for n in nodes if n.primitive in (*COMBINERS, matmul))
        is_apart = any(out in read and self.cuts[out].result is not None for out in ends)
        made = sum(cost.nbytes(node.outputs[0]) for node in nodes if not node.primitive.view)
        kept = sum(cost.nbytes(var) for var in results if not self.graph.makers[var].primitive.view)
        # An untiled scatter would have been fused with the computation of its terms.
        kept += sum(
            cost.nbytes(var) for var in results for use, at in self.uses[var] if self._is_whole_scatter(use) and at == 1
        )
        if any(node.primitive is scatter and cost.nbytes(node.inputs[1]) >= _LARGE for node in nodes):
            return True
        if any(self._is_windows(a) for node in nodes if node.primitive is matmul for a in node.inputs):
            return True
        return is_apart and made >= max(2 * kept, 2 * _LARGE)

    def _is_whole_scatter(self, node: Node | None) -> bool:
        return node is not None and node.primitive is scatter and node.outputs[0] not in self.cuts

    def _is_windows(self, atom: Atom) -> bool:
        """Whether it is a view of sliding windows, which a product needs a copy of."""
        node = self.graph.makers[atom] if type(atom) is Var and atom in self.cuts else None
        return (
            node is not None and node.primitive.view and (node.primitive is unfold or self._is_windows(node.inputs[0]))
        )

    def _by_tiles(self, nodes: Sequence[Node], results: Sequence[Var], values: dict[Var, Value]) -> list[Value]:
        # Only a scatter-add among these nodes leaves a part of a total. Any other total is added once, at the end.
        partial, tiles = {node.outputs[0] for node in nodes if node.primitive is scatter}, self.tiles
        stacked = [(var, axis) for var, axis in self._given(nodes) if axis is not None]

        def tile(length: Length, *parts: Value) -> list[Value]:
            known: dict[tuple[Atom, int | None], Value] = dict(zip(stacked, parts, strict=True))
            for node in nodes:
                (out,), cut, state.line = node.outputs, self.cuts[node.outputs[0]], node.line or state.line
                operands = [
                    a if type(a) is not Var else known[a, axis] if (a, axis) in known else values[a]
                    for a, axis in zip(node.inputs, cut.operands, strict=True)
                ]
                if node.primitive is scatter and node.inputs[0] not in partial:
                    operands[0] = zeros(type_of(out))
                known[out, cut.result] = node.primitive(*operands, **tile_params(node, cut, length))
            return [known[var, self.cuts[var].result] for var in results]

        stacks = [self._stack(values[var], axis) for var, axis in stacked]
        found = list(map(self._joined, run_map(functools.partial(tile, tiles.each), stacks, tiles.number), results))
        if tiles.only and tiles.rest(tiles.only):
            rows = range(tiles.only - tiles.rest(tiles.only), tiles.only)
            rests = tile(tiles.rest, *(_rows(values[var], axis, rows) for var, axis in stacked))
            found = list(map(self._with_rest, found, rests, results))
        for k, var in enumerate(results):
            while var in partial:
                var = self.graph.makers[var].inputs[0]
            found[k] = found[k] if var is results[k] else accumulate(*values_of([var], values), found[k])
        return found

    def _stack(self, value: Value, axis: int) -> Value:
        shape, count = shrunk(value.shape, axis, self.tiles.each), self.tiles.number
        parted = reshaped(_rows(value, axis, range(count * shape[axis])), (*shape[:axis], count, *shape[axis:]))
        return transposed(parted, [axis, *range(axis), *range(axis + 1, parted.ndim)])

    def _joined(self, stack: Value, var: Var) -> Value:
        if (axis := self.cuts[var].result) is None:
            primitive = self.graph.makers[var].primitive
            return (primitive if primitive in COMBINERS else reduce_sum)(stack, axes=(0,))
        shape = shrunk(stack.shape[1:], axis, lambda n: n * self.tiles.number)
        return reshaped(transposed(stack, [*range(1, axis + 1), 0, *range(axis + 1, stack.ndim)]), shape)

    def _with_rest(self, most: Value, rest: Value, var: Var) -> Value:
        if (axis := self.cuts[var].result) is None:
            return COMBINERS.get(self.graph.makers[var].primitive, accumulate)(most, rest)
        return shapes.concatenate(most, rest, axis=axis)


class _Tiler(Rewriter):
    def run(self, graph: Graph, args: Values) -> list[Value]:
        return _Rounds(graph, tiles).run(self, args) if (tiles := _choose_tiles(graph)) else super().run(graph, args)

    def node(self, node: Node, args: Values) -> Values:
        return super().node(node, args) if any(map(_has_tiles, node.graphs)) else Rewriter.apply(node, args)


def _has_tiles(graph: Graph) -> bool:
    return bool(_choose_tiles(graph)) or any(_has_tiles(inner) for node in graph.nodes for inner in node.graphs)


def tiled(closure: Closure) -> Closure:
    """Tile a closure whose calls have been inlined."""
    if not _has_tiles(closure.graph):
        return closure
    return closure.rewritten(lambda *args: _Tiler().run(closure.graph, args))
