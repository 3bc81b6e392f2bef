"""Partial evaluation of a recorded loop. The part that depends on nothing traced runs now, so constants stay
constant."""

from collections.abc import Sequence

import numpy as np

from flatgrad.ad.compiler.pipeline import Compiled
from flatgrad.ad.core import untraced
from flatgrad.ad.core.graph import (
    Closure,
    Graph,
    HigherOrder,
    Node,
    Var,
    flows,
    prune,
    select,
    with_inputs,
    without_effects,
)
from flatgrad.ad.core.types import Flags, Value
from flatgrad.ad.primitives.control.branch import branch
from flatgrad.ad.primitives.control.loop import counter, loop
from flatgrad.ad.primitives.effects import Guard, check
from flatgrad.ad.python.memory.lists import CapacityExceeded

_INTERPRETED = 10_000  # the most operations to interpret; for more, compiling is faster


def _inner(node: Node, marks: Flags, results: Flags) -> tuple[Graph, ...]:
    if node.primitive is branch and not marks[0]:
        return tuple(_with_known_checks(graph, marks[1:]) for graph in node.graphs)
    if node.primitive is loop and not results[0]:
        operands, carry = node.params["sizes"].operands(marks), node.params["sizes"].results(results)[1]
        return (_with_known_checks(node.graphs[0], [*operands.constants, False, *carry, *operands.xs]),)
    return tuple(map(without_effects, node.graphs))


def _with_known_checks(graph: Graph, unknown: Flags) -> Graph:
    """The graph without its effects, except the checks that do not depend on the ``unknown`` inputs."""
    reached, nodes = set(select(graph.inputs, unknown)), []
    for node in graph.nodes:
        marks = [type(atom) is Var and atom in reached for atom in node.inputs]
        results: Flags = [any(marks)] * len(node.outputs)
        if isinstance(node.primitive, HigherOrder):
            results = node.primitive.flows(marks, False, **node.params) if any(marks) else results
            node = node._replace(params={**node.params, "graphs": _inner(node, marks, results)})
        reached.update(select(node.outputs, results))
        if not node.primitive.effect or (node.primitive is check and not any(marks) and not _is_about_capacity(node)):
            nodes.append(node)
    return Graph(graph.inputs, nodes, graph.outputs)


def _is_about_capacity(node: Node) -> bool:
    error = node.params["error"]
    return isinstance(error.error if isinstance(error, Guard) else error, CapacityExceeded)


def evaluate(whole: Closure, unknown: Flags, wanted: Flags, limit: int) -> Sequence[Value | None]:
    """Compute the ``wanted`` outputs that do not depend on the ``unknown`` captured values, with None for the others.

    ``whole`` takes the iteration limit, and its first output is the number of iterations. This raises if Python would
    behave differently from the graph, as when an integer overflows.
    """
    flags = [*unknown, False]
    hidden = flows(whole.graph, flags, False)
    chosen = [want and not flag for want, flag in zip(wanted, hidden, strict=True)]
    graph = _with_known_checks(whole.graph, flags)
    has_guards = any(isinstance(node.params.get("error"), Guard) for node in graph.walk())
    if hidden[0] or not (any(chosen) or has_guards):
        return [None] * len(chosen)
    chosen[0] = True
    graph, read = prune(graph, chosen)
    closure = Closure(with_inputs(graph, [*read[:-1], True]), select(whole.captured, read[:-1]))
    nodes = list(graph.walk())
    few = _INTERPRETED // len(nodes) if sum(node.primitive is loop for node in nodes) == 1 else 0
    with untraced(), np.errstate(all="ignore"):
        found = closure(counter(min(limit, few))) if limit <= few or (few and wanted[0]) else None
        if found is None or found[0] == few < limit:
            found = [array[()] for array in Compiled(closure, [False], {})(counter(limit))]
    remaining = iter(found)
    return [next(remaining) if flag else None for flag in chosen]
