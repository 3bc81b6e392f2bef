"""Loop collapsing, for a GPU: a nest of independent loops becomes one map over all its innermost iterations."""

from flatgrad.ad.compiler.graph import divergence, vectorise
from flatgrad.ad.compiler.graph.rewriting import Rewriter, UnsuitedError
from flatgrad.ad.core import type_of
from flatgrad.ad.core.graph import Graph, Node, select, stage
from flatgrad.ad.core.shapes import broadcasted, reshaped, with_batch
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives import cost
from flatgrad.ad.primitives.control.batching import Batch
from flatgrad.ad.primitives.control.loop import loop
from flatgrad.ad.primitives.control.mapping import mapped
from flatgrad.ad.primitives.effects import Miss

_CAPACITY = 2**24  # elements that the map may hold in all, with each iteration's part of the adjoints of shared arrays
_REPEATED = 64  # elements of an outer iteration's array, of which each inner one may get a copy


class _Merging(vectorise.Masked):
    def __init__(self, miss: Miss | None, trace: Batch, count: int) -> None:
        super().__init__(miss)
        self.trace, self.count = trace, count

    def node(self, node: Node, args: Values) -> Values:
        values, batched = self.trace.split(args)
        if node.primitive is not mapped or not any(batched):
            return super().node(node, args)
        (graph,), shared, both = node.graphs, node.params["constants"], (self.count, node.params["size"])
        if any(x.size > _REPEATED for x in select(args[:shared], batched[:shared])):
            raise UnsuitedError
        differs = [flag or k >= shared for k, flag in enumerate(batched)]
        same = [not flag for flag in differs]

        def stack(k: int) -> Value:
            lengths, shape = (both[0] if batched[k] else 1, both[1] if k >= shared else 1), graph.inputs[k].shape
            return reshaped(broadcasted(reshaped(values[k], lengths + shape), both + shape), (size, *shape))

        size = both[0] * both[1]
        held = [x for x, flag in zip(graph.inputs, differs, strict=True) if flag or x.dtype.kind in "fc"]
        if size * sum(map(cost.size, [*held, *graph.outputs])) > _CAPACITY:
            raise UnsuitedError
        body = Graph([*select(graph.inputs, same), *select(graph.inputs, differs)], graph.nodes, graph.outputs)
        stacks = [stack(k) for k, flag in enumerate(differs) if flag]
        found = zip(*vectorise.as_map(body, select(values, same), stacks, self.miss), graph.outputs, strict=True)
        results = [reshaped(with_batch(x, flag, size), both + out.shape) for x, flag, out in found]
        return self.trace.wrap(results, [True] * len(results))


def _is_straight_but_for(graph: Graph, kind: object) -> bool:
    rest = [node for node in graph.nodes if node.primitive is not kind]
    return len(rest) < len(graph.nodes) and vectorise.is_straight(Graph(graph.inputs, rest, graph.outputs))


def collapsed(
    graph: Graph, constants: Values, stacks: Values, miss: Miss | None, inner: Rewriter
) -> tuple[list[Value], list[bool]]:
    """As ``vectorise.as_map``, for a graph whose own loops ``inner`` turns into maps."""
    if not _is_straight_but_for(graph, loop):
        raise UnsuitedError
    body = stage(lambda *args: inner.run(graph, args), list(map(type_of, graph.inputs)))
    if not _is_straight_but_for(body.graph, mapped):
        raise UnsuitedError
    varies = [False] * (len(body.captured) + len(constants)) + [True] * len(stacks)
    if len(stacks[0]) * divergence.widest_varying(body.graph, varies) > _CAPACITY:
        raise UnsuitedError
    with Batch() as trace:
        args = [*body.captured, *constants, *trace.wrap(stacks, [True] * len(stacks))]
        return trace.split(_Merging(miss, trace, len(stacks[0])).run(body.graph, args))
