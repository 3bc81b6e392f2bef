"""Primitives that run their graph once, and differ in how they are differentiated."""

from collections.abc import Callable

import numpy as np

from flatgrad.ad.core import ArrayType, or_zeros, type_of
from flatgrad.ad.core.dual import jvp_flat
from flatgrad.ad.core.graph import (
    Closure,
    Graph,
    HigherOrder,
    Node,
    flows,
    hoist,
    prune,
    select,
    spread,
    stage,
    with_inputs,
    within_rule,
    without_effects,
)
from flatgrad.ad.core.tape import vjp_flat
from flatgrad.ad.core.types import Cotangents, Flags, JvpResults, NestedBatchResults, NestedVjpResults, Tangents, Value
from flatgrad.ad.core.types import Values as Values
from flatgrad.ad.primitives.control.batching import batch_flat
from flatgrad.ad.primitives.control.branch import run_cond
from flatgrad.ad.primitives.control.pullback import Pullback
from flatgrad.ad.primitives.effects import barrier
from flatgrad.ad.primitives.elementwise import where


class Call(HigherOrder):
    """The compiler replaces such a node by its graph."""

    accumulates = True

    def run(self, thunk: Callable[[], Values]) -> list[Value]:
        return self.bind(stage(thunk, []))

    def bind(self, closure: Closure) -> list[Value]:
        return self(*closure.captured, graphs=(closure.graph,))

    def evaluate(self, *args: np.ndarray, graphs: tuple[Graph]) -> list[Value]:
        return graphs[0](*args)

    def infer(self, *types: ArrayType, graphs: tuple[Graph]) -> list[ArrayType]:
        return [type_of(out) for out in graphs[0].outputs]

    def flows(self, flags: Flags, derivative: bool, graphs: tuple[Graph]) -> list[bool]:
        return flows(graphs[0], flags, derivative)

    def prune(self, node: Node, used: Flags) -> Node:
        graph, read = prune(node.graphs[0], used)
        return Node(
            self, select(node.inputs, read), {"graphs": (with_inputs(graph, read),)}, select(node.outputs, used)
        )

    def jvp(self, args: Values, tangents: Tangents, graphs: tuple[Graph]) -> JvpResults:
        moving = flows(graphs[0], [t is not None for t in tangents], True)

        def both() -> list[Value]:
            outs, dots = jvp_flat(graphs[0], args, tangents)
            return [*outs, *map(or_zeros, select(dots, moving), select(outs, moving))]

        results = self.run(both)
        return results[: len(moving)], spread(results[len(moving) :], moving)

    def batch(self, args: Values, batched: Flags, graphs: tuple[Graph]) -> NestedBatchResults:
        varying = flows(graphs[0], batched, False)
        return self.run(lambda: batch_flat(graphs[0], args, batched, varying)[0]), varying


class Checkpoint(Call):
    """Saves only its operands, and runs again in the backward pass."""

    name = "checkpoint"

    def vjp(self, args: Values, active: Flags, graphs: tuple[Graph]) -> NestedVjpResults:
        graphs = (within_rule(graphs[0]),)

        def pullback(cotangents: Cotangents, sums: Cotangents) -> list[Value | None]:
            def again() -> list[Value]:
                token = object()
                hidden = [barrier(a, token=token) for a in args]
                g = vjp_flat(without_effects(graphs[0]), hidden, active)[1](cotangents, sums)
                return list(map(or_zeros, select(g, active), select(args, active)))

            return spread(again(), active)

        return self(*args, graphs=graphs), pullback, flows(graphs[0], active, True)


class Attempt(Call):
    """A call whose first result says whether it succeeded. After a failure the other results have zero derivatives,
    even if they are NaN."""

    name = "attempt"

    def bind(self, closure: Closure) -> list[Value]:
        return super().bind(hoist(closure, lambda primitive: primitive.view))

    def flows(self, flags: Flags, derivative: bool, graphs: tuple[Graph]) -> list[bool]:
        reached = flows(graphs[0], flags, derivative)
        return [True] * len(reached) if reached[0] else reached

    def prune(self, node: Node, used: Flags) -> Node:
        return super().prune(node, [True, *used[1:]])

    def jvp(self, args: Values, tangents: Tangents, graphs: tuple[Graph]) -> JvpResults:
        outs, dots = super().jvp(args, tangents, graphs)
        return outs, [
            t if t is None or not isinstance(t.dtype, np.dtype) else where(outs[0], t, t.dtype.type(0)) for t in dots
        ]

    def vjp(self, args: Values, active: Flags, graphs: tuple[Graph]) -> NestedVjpResults:
        moving, pullbacks = flows(graphs[0], active, True), []

        def forward() -> list[Value]:
            pullbacks.append(Pullback(graphs[0], args, active, moving, active))
            return pullbacks[0].outputs + pullbacks[0].saved

        results = self.run(forward)

        def pullback(cotangents: Cotangents, sums: Cotangents) -> list[Value | None]:
            totals = list(map(or_zeros, select(sums, active), select(args, active)))
            saved, g = results[len(moving) :], select(cotangents, moving)
            return spread(run_cond(results[0], lambda: pullbacks[0](saved, g, totals), lambda: totals), active)

        return results[: len(moving)], pullback, moving

    def batch(self, args: Values, batched: Flags, graphs: tuple[Graph]) -> NestedBatchResults:
        return NotImplemented if flows(graphs[0], batched, False)[0] else super().batch(args, batched, graphs)


checkpointed, attempted = Checkpoint(), Attempt()
