"""The branch primitive: ``branch(pred, *operands)`` runs the first of its graphs if ``pred``, else the second."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import ArrayType, Tracer, or_zeros, type_of, zeros
from flatgrad.ad.core.dual import jvp_flat
from flatgrad.ad.core.graph import (
    Closure,
    Graph,
    HigherOrder,
    Node,
    Var,
    flows,
    hoist,
    prune,
    select,
    spread,
    stage,
    with_inputs,
)
from flatgrad.ad.core.shapes import batch_size
from flatgrad.ad.core.types import (
    Cotangents,
    Flags,
    JvpResults,
    NestedBatchResults,
    NestedVjpResults,
    Tangents,
    Value,
    Values,
)
from flatgrad.ad.primitives.control.batching import batch_flat
from flatgrad.ad.primitives.control.pullback import Pullback

Thunk = Callable[[], Values]


def run_cond(pred: Value, if_true: Thunk, if_false: Thunk) -> list[Value]:
    """Record both functions, which must give values of the same types, and run one."""
    closures = [hoist(stage(thunk, []), lambda primitive: primitive.view) for thunk in (if_true, if_false)]
    operands = {id(value): value for closure in closures for value in closure.captured}
    graphs = tuple(_taking(closure, operands) for closure in closures)
    return branch(pred, *operands.values(), graphs=graphs)


def _taking(closure: Closure, operands: dict[int, Value]) -> Graph:
    """The closure's graph, with one input for each of the operands."""
    if len({id(value) for value in closure.captured}) < len(closure.captured):
        closure = stage(closure, [])
    own = {id(value): var for value, var in zip(closure.captured, closure.graph.inputs, strict=True)}
    inputs = [own.get(key) or Var(type_of(value)) for key, value in operands.items()]
    return Graph(inputs, closure.graph.nodes, closure.graph.outputs)


def _either(graphs: Sequence[Graph], flags: Flags, derivative: bool) -> list[bool]:
    return [a or b for a, b in zip(*(flows(graph, flags, derivative) for graph in graphs), strict=True)]


def _slots(saved: Values) -> list[tuple[ArrayType, int]]:
    """Assign each residual a slot by its type, so that both sides share result slots. Otherwise every level of an
    ``elif`` chain would pass on the residuals of all later levels."""
    counters = defaultdict[ArrayType, Iterator[int]](itertools.count)
    return [(own, next(counters[own])) for own in map(type_of, saved)]


class Branch(HigherOrder):
    name = "cond"
    accumulates = True

    def __call__(self, *args: Any, **params: Any) -> Any:
        """A known condition is decided at once. Recording the other side would compute on constants that it guards."""
        return super().__call__(*args, **params) if isinstance(args[0], Tracer) else self.evaluate(*args, **params)

    def evaluate(self, pred: np.ndarray, *args: np.ndarray, graphs: Sequence[Graph]) -> list[Value]:
        return graphs[0 if pred else 1](*args)

    def infer(self, *types: ArrayType, graphs: Sequence[Graph]) -> list[ArrayType]:
        return [type_of(out) for out in graphs[0].outputs]

    def flows(self, flags: Flags, derivative: bool, graphs: Sequence[Graph]) -> list[bool]:
        return [flags[0] or flag for flag in _either(graphs, flags[1:], derivative)]

    def prune(self, node: Node, used: Flags) -> Node:
        (first, first_reads), (second, second_reads) = (prune(graph, used) for graph in node.graphs)
        read = [a or b for a, b in zip(first_reads, second_reads, strict=True)]
        graphs = (with_inputs(first, read), with_inputs(second, read))
        return Node(self, select(node.inputs, [True, *read]), {"graphs": graphs}, select(node.outputs, used))

    def jvp(self, args: Values, tangents: Tangents, graphs: Sequence[Graph]) -> JvpResults:
        moving = _either(graphs, [t is not None for t in tangents[1:]], True)

        def both(graph: Graph) -> list[Value]:
            outs, dots = jvp_flat(graph, args[1:], tangents[1:])
            return [*outs, *map(or_zeros, select(dots, moving), select(outs, moving))]

        results = run_cond(args[0], lambda: both(graphs[0]), lambda: both(graphs[1]))
        return results[: len(moving)], spread(results[len(moving) :], moving)

    def vjp(self, args: Values, active: Flags, graphs: Sequence[Graph]) -> NestedVjpResults:
        (pred, *operands), active = args, active[1:]
        moving, pullbacks = _either(graphs, active, True), []

        def forward(graph: Graph) -> Closure:
            def thunk() -> list[Value]:
                pullbacks.append(Pullback(graph, operands, active, moving, active))
                return pullbacks[-1].outputs + pullbacks[-1].saved

            return stage(thunk, [])

        sides, count = list(map(forward, graphs)), len(moving)
        slots = [_slots(own.saved) for own in pullbacks]
        shared = dict.fromkeys(slots[0] + slots[1])

        def padded(side: int) -> list[Value]:
            outs = sides[side]()
            saved = dict(zip(slots[side], outs[count:], strict=True))
            return outs[:count] + [saved[slot] if slot in saved else zeros(slot[0]) for slot in shared]

        results = run_cond(pred, lambda: padded(0), lambda: padded(1))
        kept = dict(zip(shared, results[count:], strict=True))

        def pullback(cotangents: Cotangents, sums: Cotangents) -> list[Value | None]:
            g, totals = select(cotangents, moving), select(sums[1:], active)
            first, second = ([kept[slot] for slot in own] for own in slots)
            pulled = run_cond(pred, lambda: pullbacks[0](first, g, totals), lambda: pullbacks[1](second, g, totals))
            return [None, *spread(pulled, active)]

        return results[:count], pullback, moving

    def batch(self, args: Values, batched: Flags, graphs: Sequence[Graph]) -> NestedBatchResults:
        if batched[0]:
            return NotImplemented
        varying, size = _either(graphs, batched[1:], False), batch_size(args, batched)

        def side(graph: Graph) -> Thunk:
            return lambda: batch_flat(graph, args[1:], batched[1:], varying, size)[0]

        return run_cond(args[0], *map(side, graphs)), varying


branch = Branch()
