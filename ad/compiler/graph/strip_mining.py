"""Strip mining, for a loop whose trip count is known only at run time, as in a triangular nest or over ragged data.

If its iterations only add to sums and call costly functions, whole vectors of them run as array operations. The few
that are left over run one by one, so a loop that turns out to be short loses nothing.
"""

import functools
import sys

import numpy as np

from flatgrad.ad.compiler.graph import vectorise
from flatgrad.ad.compiler.graph.dependence import CountedLoop, is_plain
from flatgrad.ad.compiler.graph.fission import Fission, gains
from flatgrad.ad.compiler.graph.privatise import privatised
from flatgrad.ad.compiler.graph.rewriting import Rewriter, UnsuitedError
from flatgrad.ad.core.graph import Node, variables
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives import cost
from flatgrad.ad.primitives.control.loop import TRUE, Iteration, counter, run_loop
from flatgrad.ad.primitives.effects import Miss
from flatgrad.ad.primitives.indexing import scatter

_LANES = 8


def may_pay(node: Node) -> bool:
    """Whether a loop has no early exit, may be long, and is straight-line code on scalars with a costly function."""
    (graph,), most = node.graphs, node.params["most"]
    going = [node.inputs[1], graph.outputs[0]]
    if not is_plain(node) or variables(going) or not all(going) or (most or sys.maxsize) < 2 * _LANES:
        return False
    return vectorise.is_straight(graph) and cost.widest(graph) < _LANES and any(map(gains, graph.nodes))


def strip_mined(node: Node, args: Values, miss: Miss | None) -> list[Value]:
    """The results of such a loop."""
    (graph,), p, most = node.graphs, node.params["sizes"].operands(args), node.params["most"]

    def body(i: Value, *carry: Value) -> list[Value]:
        return Rewriter().run(graph, [*p.constants, i, *carry])[1:]

    whole = CountedLoop.recorded(most or sys.maxsize, body, p.carry)
    if any(whole.step(k) for k in range(len(p.carry))):  # privatisation would count it from each strip's start
        raise UnsuitedError

    def strip(k: Value, carry: Values, _: Values) -> Iteration:
        parts = Fission(privatised(CountedLoop(whole.count, whole.body, carry), False))
        # The adjoint of a write would have to find out which of the traced indices are equal.
        writes = (own for nodes in parts.sinks.values() for own in nodes if own.primitive is scatter)
        if not parts.is_complete or not all(own.params["add"] for own in writes):
            raise UnsuitedError
        at_once = functools.partial(vectorise.as_arrays, miss=miss)
        return TRUE, parts.at_once(at_once, k * counter(_LANES) + np.arange(_LANES)), []

    count = np.maximum(p.limit, counter(0))
    first = (strips := count // counter(_LANES)) * counter(_LANES)
    carry = run_loop(strip, strips, p.carry, most=most and most // _LANES).carry
    rest = run_loop(lambda i, own, _: (TRUE, body(first + i, *own), []), count - first, carry, most=_LANES - 1)
    return [count, *rest.carry]
