"""Partial evaluation of a nested graph's reverse mode: the forward part, the residuals, and the backward part."""

import math

from flatgrad.ad.core import or_zeros, state, type_of
from flatgrad.ad.core.graph import Graph, Node, Repeated, Stage, Staged, Var, select, spread, stage, variables
from flatgrad.ad.core.tape import vjp_flat
from flatgrad.ad.core.types import Cotangents, Flags, Value, Values
from flatgrad.ad.primitives import cost
from flatgrad.ad.primitives.control import min_cut
from flatgrad.ad.primitives.elementwise import is_by_products, power
from flatgrad.ad.primitives.indexing import gather, slice_

_DEEPEST = 48  # the longest chain of cheap operations that is recomputed. A random number's is longer
_ONE_INSTRUCTION = {
    "add",
    "subtract",
    "multiply",
    "negative",
    "square",
    "absolute",
    "maximum",
    "minimum",
    "where",
    "cast",
}
_ONE_INSTRUCTION |= {
    "less",
    "less_equal",
    "greater",
    "greater_equal",
    "equal",
    "not_equal",
    "bitwise_and",
    "bitwise_or",
}
_ONE_INSTRUCTION |= {"invert", "accumulate", "strong_multiply", "shared_extremum", "stop_gradient", "untied"}


class Pullback:
    """Runs ``graph`` on ``args`` inside the graph being recorded, and records its backward pass separately.

    The enclosing primitive must hand the residuals, ``saved``, to the backward pass. They exclude values from outside
    the graph being recorded, those in ``given`` (which the backward pass has anyway), and whatever is cheap to
    recompute from these. The cotangents of ``seeded`` inputs are added in place to sums that the caller passes.
    """

    def __init__(
        self, graph: Graph, args: Values, active: Flags, active_outputs: Flags, seeded: Flags, given: Values = ()
    ) -> None:
        assert isinstance(state.stage, Stage)
        self._trace, state.stage.saves = state.stage, True
        self.outputs, pullback = vjp_flat(graph, args, active)
        count = sum(active_outputs)

        def backward(*values: Value) -> list[Value]:
            cotangents = pullback(spread(values[:count], active_outputs), spread(values[count:], seeded))
            return list(map(or_zeros, select(cotangents, active), select(args, active)))

        types = [type_of(value) for value in select(self.outputs, active_outputs) + select(args, seeded)]
        self._backward = stage(backward, types)
        self._plan_reads([self._trace.atom(value) for value in given])

    def _plan_reads(self, given: list[Var]) -> None:
        trace = self._trace
        reads = [trace.atom(value) for value in self._backward.captured]
        free = {*given, *trace.captured}
        costly = {var for var, value in trace.captured.items() if _is_costly(value)}
        depths: dict[Var, int] = {}
        for node in trace.nodes:
            inputs = variables(node.inputs)
            depth = 1 + max((depths.get(var, 0) for var in inputs), default=0)
            is_part = node.primitive in (gather, slice_) and not costly.isdisjoint(variables(node.inputs[:1]))
            if _is_cheap(node) and free.issuperset(inputs) and not is_part and depth <= _DEEPEST:
                free.update(node.outputs)
                depths.update(dict.fromkeys(node.outputs, depth))
                costly.update(() if costly.isdisjoint(inputs) else node.outputs)
        sources = {
            node.outputs[0]: [var for var in variables(node.inputs) if var not in free]
            for node in trace.nodes
            if len(node.outputs) == 1 and _may_redo(node, free, costly)
        }
        again = free | min_cut.recomputed(
            [var for var in variables(reads) if var not in free], sources.get, cost.nbytes
        )
        needed, redone = dict.fromkeys(variables(reads)), []
        for node in reversed(trace.nodes):
            if (
                len(node.outputs) == 1
                and node.outputs[0] in needed
                and (node.outputs[0] in again or _is_move(node, free, costly))
            ):
                del needed[node.outputs[0]]
                needed.update(dict.fromkeys(variables(node.inputs)))
                redone.append(node)
        saved = [var for var in needed if var not in free]
        outer = [var for var in needed if var in trace.captured]
        self.saved: list[Value] = [Staged(trace, var) for var in saved]
        self._outer = [trace.captured[var] for var in outer]
        self._recover = Graph([*saved, *given, *outer], redone[::-1], reads)

    def __call__(self, saved: Values, cotangents: Cotangents, sums: Cotangents = (), given: Values = ()) -> list[Value]:
        """The cotangent of each active input, from one per active output and one sum per seeded input."""
        graph = self._backward.graph
        reads = self._recover(*saved, *given, *self._outer)
        return graph(*reads, *map(or_zeros, [*cotangents, *sums], graph.inputs[len(reads) :]))


def _is_cheap(node: Node) -> bool:
    """Whether to recompute a node. A general power is slow, and its last bit may differ between scalar and SIMD
    code."""
    if node.primitive.name == power.name and node.outputs[0].dtype.kind == "f":
        return is_by_products(node.inputs[1])
    return node.primitive.cheap


def _is_costly(value: Value) -> bool:
    """Whether recomputing a read of this array would make an enclosing loop save the whole array on each iteration,
    although the inner loops read little of it. Their bounds may be loose."""
    if not isinstance(value, Staged) or not value.owner.saves:
        return False
    between = [own.most or 1 for own in state.traces if type(own) is Repeated and own.level > value.owner.level]
    return 8 * value.size > math.prod(between)


def _may_redo(node: Node, free: set[Var], costly: set[Var]) -> bool:
    """Whether repeating a node costs next to nothing beside the loading of a residual."""
    is_quick = node.primitive.name in _ONE_INSTRUCTION or node.primitive is slice_
    return (is_quick and costly.isdisjoint(variables(node.inputs))) or _is_move(node, free, costly)


def _is_move(node: Node, free: set[Var], costly: set[Var]) -> bool:
    """Whether a node only rearranges its operand, or reads an array that the backward pass has anyway."""
    if node.primitive.view and node.primitive is not slice_:
        return True
    return node.primitive is gather and all(x in free and x not in costly for x in variables(node.inputs[:1]))
