"""Fuses a map with the map of its backward pass, where each element's cotangent depends on that element alone.

That holds for a loss that is a sum over the elements. Each element's residuals are then used while they are in the
cache, and freed at once, and both passes are known to make the same numbers of iterations.
"""

from collections.abc import Sequence

from flatgrad.ad.compiler.graph.simplify import inlined
from flatgrad.ad.compiler.graph.tiling_rules import RowTiles, TileAxes, tile_axes, tile_params
from flatgrad.ad.core import state, type_of
from flatgrad.ad.core.graph import Atom, Graph, Node, Var, backward_slice, stage, variables
from flatgrad.ad.core.scoping import setting
from flatgrad.ad.core.shapes import reduce_sum, reshaped
from flatgrad.ad.core.types import Shape, Value
from flatgrad.ad.primitives import cost
from flatgrad.ad.primitives.control.calls import checkpointed
from flatgrad.ad.primitives.control.mapping import mapped, run_map

_GROWTH = 4  # how many times larger than the forward map's results the arrays between the two maps may be


class _Fusion:
    """``rows`` has the variables whose leading axis is known element by element inside the forward map, and ``cuts``
    the nodes that compute them, or sum them. ``blocked`` has the other variables that depend on that map."""

    def __init__(self, graph: Graph, position: int) -> None:
        self.graph, self.forward, self.later = graph, graph.nodes[position], graph.nodes[position + 1 :]
        self.earlier, self.size = graph.nodes[:position], self.forward.params["size"]
        self._largest = _GROWTH * max(map(cost.size, self.forward.outputs), default=0)
        self.rows, self.blocked, self.cuts = set(self.forward.outputs), set[Var](), dict[int, TileAxes]()
        for node in self.later:
            own = variables(node.inputs)
            if self.rows.isdisjoint(own) and self.blocked.isdisjoint(own):
                continue
            if (cut := self._cut(node)) is not None:
                self.cuts[id(node)] = cut
            (self.rows if cut and cut.result == 0 else self.blocked).update(node.outputs)

    def _cut(self, node: Node) -> TileAxes | None:
        if not node.primitive.total or not self.blocked.isdisjoint(variables(node.inputs)):
            return None
        known = [k for k, atom in enumerate(node.inputs) if type(atom) is Var and atom in self.rows]
        if any(cost.size(atom) > self._largest for atom in [*node.inputs, *node.outputs]):
            return None  # outside a map, fusion keeps such an array out of memory
        cut = tile_axes(node, known[0], 0, RowTiles(self.size))
        if cut is None or any(cut.operands[k] != 0 for k in known) or not {0, None}.issuperset(cut.operands):
            return None
        is_sum = cut.result is None and node.primitive is reduce_sum and node.outputs[0].dtype.kind in "fc"
        return cut if cut.result == 0 or is_sum else None

    def _is_sum(self, node: Node) -> bool:
        return id(node) in self.cuts and self.cuts[id(node)].result is None

    def _is_backward(self, node: Node) -> bool:
        """Whether this is a map that could run on each element of the forward map right after it."""
        if node.primitive is not mapped or node.params["size"] != self.size or node.has_effect:
            return False
        shared, stacks = (set(variables(own)) for own in _operands(node))
        is_free = self.blocked.isdisjoint(shared | stacks) and self.rows.isdisjoint(shared)
        return is_free and node.is_backward and not stacks.isdisjoint(self.forward.outputs)

    def result(self) -> Graph | None:
        if (backward := next(filter(self._is_backward, self.later), None)) is None:
            return None
        sums = list(filter(self._is_sum, self.later))
        for ends in ([*sums, backward], [backward]):
            needed = backward_slice(self.later, [atom for node in ends for atom in node.inputs])
            hoisted = [node for node in needed if id(node) not in self.cuts]
            if all(node.primitive.total for node in hoisted):
                return self._spliced(hoisted, [node for node in needed if id(node) in self.cuts] + ends)
        return None

    def _spliced(self, hoisted: list[Node], between: list[Node]) -> Graph | None:
        inside = [self.forward, *between]
        moved = set(map(id, [*hoisted, *between]))
        rest = [node for node in self.later if id(node) not in moved]
        made = {var for node in inside for var in node.outputs}
        read = variables([*(atom for node in rest for atom in node.inputs), *self.graph.outputs])
        results = [var for var in dict.fromkeys(read) if var in made]
        given = [
            var for var in dict.fromkeys(variables([a for node in inside for a in node.inputs])) if var not in made
        ]
        state.line = self.forward.line
        fused = stage(
            lambda *args: self._run(inside, dict(zip(given, args, strict=True)), results), [*map(type_of, given)]
        )
        if fused.captured or not results:
            return None
        call = Node(checkpointed, given, {"graphs": (fused.graph,)}, results)
        return Graph(self.graph.inputs, [*self.earlier, *hoisted, call, *rest], self.graph.outputs)

    def _axes(self, node: Node) -> Sequence[int | None]:
        if node.primitive is not mapped:
            return self.cuts[id(node)].operands
        return [None if k < node.params["constants"] else 0 for k in range(len(node.inputs))]

    def _run(self, nodes: list[Node], values: dict[Var, Value], results: list[Var]) -> list[Value]:
        reads = (pair for node in nodes for pair in zip(node.inputs, self._axes(node), strict=True))
        stacked = list(dict.fromkeys(a for a, axis in reads if axis == 0 and type(a) is Var and a in values))

        def element(*own: Value) -> list[Value]:
            rows = dict(zip(stacked, own, strict=True))
            for node in nodes:
                state.line, is_map = node.line or state.line, node.primitive is mapped
                args = [
                    a if type(a) is not Var else values[a] if axis is None else reshaped(rows[a], self._row(a, is_map))
                    for a, axis in zip(node.inputs, self._axes(node), strict=True)
                ]
                if is_map:
                    rows.update(zip(node.outputs, node.graphs[0](*args), strict=True))
                else:
                    params = tile_params(node, self.cuts[id(node)], lambda length: length // self.size)
                    rows[node.outputs[0]] = node.primitive(*args, **params)
            return [rows[var] if var in is_sum else reshaped(rows[var], self._row(var, True)) for var in results]

        is_sum = {node.outputs[0] for node in nodes if self._is_sum(node)}
        stacks = [reshaped(values[var], (self.size, *self._row(var, True))) for var in stacked]
        found = zip(run_map(element, stacks, self.size), results, strict=True)
        return [reduce_sum(x, axes=(0,)) if var in is_sum else reshaped(x, var.shape) for x, var in found]

    def _row(self, var: Var, may_drop_axis: bool) -> Shape:
        """The shape of one element's part of an array."""
        length = var.shape[0] // self.size
        return var.shape[1:] if may_drop_axis and length == 1 else (length, *var.shape[1:])


def _operands(node: Node) -> tuple[Sequence[Atom], Sequence[Atom]]:
    """The shared and the stacked operands of a map."""
    return node.inputs[: node.params["constants"]], node.inputs[node.params["constants"] :]


def _fused(graph: Graph) -> Graph:
    nodes = [node if node.primitive is mapped else node.with_graphs(_fused) for node in graph.nodes]
    graph = Graph(graph.inputs, nodes, graph.outputs)
    for position in reversed(range(len(nodes))):  # a fusion moves only what follows its forward map
        node = graph.nodes[position]
        if node.primitive is mapped and node.params["size"] > 1 and not node.is_backward:
            graph = _Fusion(graph, position).result() or graph
    return graph


def with_fused_maps(graph: Graph) -> Graph:
    """For a graph whose calls have been inlined."""
    if not any(node.primitive is mapped and node.is_backward for node in graph.walk()):
        return graph
    with setting(state, "line", None):
        return inlined(_fused(graph))
