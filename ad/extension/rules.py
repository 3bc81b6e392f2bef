"""A call whose derivative rules are Python functions.

Unlike ``custom_vjp`` it keeps forward mode, sees the values that the function closes over, and is told which
operands are being differentiated.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from flatgrad.ad.core import ArrayType, state, type_of
from flatgrad.ad.core.dual import jvp_flat
from flatgrad.ad.core.elementwise import add_values
from flatgrad.ad.core.graph import Closure, Graph, Node, Var, flows
from flatgrad.ad.core.history import Differentiating
from flatgrad.ad.core.tape import vjp_flat
from flatgrad.ad.core.types import (
    Cotangents,
    Flags,
    JvpResults,
    NestedBatchResults,
    NestedVjpResults,
    Tangents,
    Value,
    Values,
    VjpResults,
)
from flatgrad.ad.primitives.control.calls import Call

JvpRule = Callable[[Graph, Values, Tangents], JvpResults]
VjpRule = Callable[[Graph, Values, Flags], VjpResults]


class CallRules(NamedTuple):
    """The rules of one call. By default they differentiate its graph. ``probe`` replaces ``jvp`` while the probe of
    probing.py is computed. ``reach`` maps active operands to active results, where the graph does not show that."""

    vjp: VjpRule = vjp_flat
    jvp: JvpRule = jvp_flat
    probe: JvpRule | None = None
    reach: Callable[[Flags], list[bool]] | None = None
    batch: Callable[[Graph, Values, Flags], list[Value]] | None = None


@contextlib.contextmanager
def ignoring_ties() -> Iterator[None]:
    """Turn off the detection of ties. A solver meets exact ties on purpose, as at a root or in a step of zero length,
    and handles their derivatives itself."""
    watches = [(trace, trace.watch) for trace in state.traces if isinstance(trace, Differentiating)]
    for trace, _ in watches:
        trace.watch = None
    try:
        yield
    finally:
        for trace, watch in watches:
            trace.watch = watch


class WithRules(Call):
    """A call with CallRules. They refer to operands by position, so the node is never pruned. Under ``vmap`` it runs
    once for each batch element, unless it is the identity or has a ``batch`` rule."""

    name = "with_rules"

    def evaluate(self, *args: np.ndarray, graphs: tuple[Graph], **_: object) -> list[Value]:
        return super().evaluate(*args, graphs=graphs)

    def infer(self, *types: ArrayType, graphs: tuple[Graph], **_: object) -> list[ArrayType]:
        return super().infer(*types, graphs=graphs)

    def flows(self, flags: Flags, derivative: bool, graphs: tuple[Graph], **params: CallRules) -> list[bool]:
        if derivative and (reach := params["rules"].reach):
            return reach(flags)
        if derivative or _is_identity(graphs[0]):
            return flows(graphs[0], flags, derivative)
        return [True] * len(graphs[0].outputs)

    def prune(self, node: Node, used: Flags) -> Node:
        return node

    def batch(self, args: Values, batched: Flags, graphs: tuple[Graph], **params: CallRules) -> NestedBatchResults:
        if rule := params["rules"].batch:
            return rule(graphs[0], args, batched), [True] * len(graphs[0].outputs)
        if not _is_identity(graphs[0]):
            return NotImplemented
        return self(*args, graphs=(_identity(args),), **params), batched

    @ignoring_ties()
    def jvp(self, args: Values, tangents: Tangents, graphs: tuple[Graph], **params: CallRules) -> JvpResults:
        return params["rules"].jvp(graphs[0], args, tangents)

    @ignoring_ties()
    def vjp(self, args: Values, active: Flags, graphs: tuple[Graph], **params: CallRules) -> NestedVjpResults:
        outs, pullback = params["rules"].vjp(graphs[0], args, active)

        @ignoring_ties()
        def accumulate(cotangents: Cotangents, sums: Cotangents) -> list[Value | None]:
            parts = zip(sums, pullback(cotangents), active, strict=True)
            return [add_values(total, part) if flag else None for total, part, flag in parts]

        return outs, accumulate, self.flows(active, True, graphs, **params)


ruled = WithRules()


def with_rules(closure: Closure, rules: CallRules, extra: Values = ()) -> list[Value]:
    """``closure()``. The rules get the operands ``(*extra, *captured)``."""
    graph = closure.graph
    graph = Graph([*(Var(type_of(value)) for value in extra), *graph.inputs], graph.nodes, graph.outputs)
    return ruled(*extra, *closure.captured, graphs=(graph,), rules=rules)


def identity(values: Values, rules: CallRules) -> list[Value]:
    """The identity function on ``values``, with these rules."""
    return ruled(*values, graphs=(_identity(values),), rules=rules)


def _identity(values: Values) -> Graph:
    inputs = [Var(type_of(value)) for value in values]
    return Graph(inputs, [], inputs)


def _is_identity(graph: Graph) -> bool:
    return graph.outputs is graph.inputs
