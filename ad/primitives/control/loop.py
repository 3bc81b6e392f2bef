"""The loop primitive, and its rules.

    loop(limit, go, *constants, *carry, *xs) -> (trips, *carry, *ys)
    body(*constants, i, *carry, *x) -> (go, *carry, *y)

It runs while ``go`` holds, at most ``limit`` times. Trip i reads element i of each sequence in ``xs`` and gives
element i of each in ``ys``. With ``reverse``, i counts down from ``limit - 1`` and ``go`` must stay true. So the
backward pass of a loop is another loop, and every order of derivative needs nothing more.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad.core import ArrayType, Flags, Value, or_zeros, type_of
from flatgrad.ad.core.batch import batch_flat
from flatgrad.ad.core.dual import Tangents, jvp_flat
from flatgrad.ad.core.graph import (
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
)
from flatgrad.ad.core.shapes import add_values, batch_size, with_batch
from flatgrad.ad.core.tape import Cotangents
from flatgrad.ad.primitives.control.pullback import Pullback
from flatgrad.ad.primitives.control.sequences import Sequences, sequence_type

INDEX = ArrayType((), np.dtype(np.int64))
Values = Sequence[Value]
Body = Callable[[Value, Values, Values], tuple[Value, Values, Values]]
Reversal = Callable[..., tuple[list[Value], list[Value]]]


class Results(NamedTuple):
    trips: Value
    carry: list[Value]
    ys: list[Value]

    def flat(self) -> list[Value]:
        return [self.trips, *self.carry, *self.ys]


def run_loop(
    body: Body,
    limit: Value,
    carry: Values,
    xs: Values = (),
    go: Value = np.True_,
    reverse: bool = False,
    reversal: Reversal | None = None,
) -> Results:
    """Record ``body(i, carry, x) -> (go, carry, y)`` and loop over it, with its invariant work moved out.

    ``reversal`` replaces the backward pass that saves every trip; see policies.py.
    """
    count = len(carry)

    def flat(i: Value, *rest: Value) -> list[Value]:
        again, new, y = body(i, list(rest[:count]), list(rest[count:]))
        return [again, *new, *y]

    closure = stage(flat, [INDEX, *map(type_of, carry), *(x.dtype.element for x in xs)])
    graph, constants = hoist(closure, lambda primitive: primitive.total)
    sizes = Sizes(len(constants), count)
    out = loop(limit, go, *constants, *carry, *xs, graphs=(graph,), sizes=sizes, reverse=reverse, reversal=reversal)
    return Results(*sizes.results(out))


class Operands(NamedTuple):
    limit: Any
    go: Any
    constants: list[Any]
    carry: list[Any]
    xs: list[Any]


class Sizes(NamedTuple):
    """How a loop's flat lists divide."""

    constants: int
    carry: int

    def operands(self, items: Sequence[Any]) -> Operands:
        limit, go, *rest = items
        end = self.constants + self.carry
        return Operands(limit, go, rest[: self.constants], rest[self.constants : end], rest[end:])

    def inputs(self, items: Sequence[Any]) -> tuple[list[Any], Any, list[Any], list[Any]]:
        """The body's constants, counter, carry and elements."""
        counter, *rest = items[self.constants :]
        return list(items[: self.constants]), counter, rest[: self.carry], rest[self.carry :]

    def results(self, items: Sequence[Any]) -> tuple[Any, list[Any], list[Any]]:
        """The outputs of the loop or of its body."""
        return items[0], list(items[1 : 1 + self.carry]), list(items[1 + self.carry :])


def _settle(graph: Graph, sizes: Sizes, flags: Operands, derivative: bool) -> tuple[bool, list[bool], list[bool]]:
    """Which of the body's outputs depend on the flagged operands, after any number of trips."""
    carry = flags.carry
    while True:
        go, new, ys = sizes.results(flows(graph, [*flags.constants, False, *carry, *flags.xs], derivative))
        new = [a or b for a, b in zip(carry, new, strict=True)]
        if new == carry:
            return go, carry, ys
        carry = new


class Loop(HigherOrder):
    name = "loop"
    accumulates = True

    def evaluate(self, *args: Any, graphs: tuple[Graph], sizes: Sizes, reverse: bool, reversal: Any) -> list[Any]:
        (graph,), (limit, go, constants, carry, xs) = graphs, sizes.operands(args)
        rows, trips = [], 0
        for i in reversed(range(limit)) if reverse else range(limit):
            if not go:
                break
            go, carry, row = sizes.results(graph(*constants, np.int64(i), *carry, *[x.element(i) for x in xs]))
            trips += 1
            if row:
                rows.append(row)
        rows = rows[::-1] if reverse else rows
        elements = sizes.results(graph.outputs)[2]
        ys = [Sequences.of(sequence_type(e).dtype, [row[k] for row in rows]) for k, e in enumerate(elements)]
        return [np.int64(trips), *carry, *ys]

    def infer(self, *types: ArrayType, graphs: tuple[Graph], sizes: Sizes, **_: Any) -> list[ArrayType]:
        _, carry, ys = sizes.results(graphs[0].outputs)
        return [INDEX, *map(type_of, carry), *map(sequence_type, ys)]

    def flows(self, flags: Flags, derivative: bool, graphs: tuple[Graph], sizes: Sizes, **_: Any) -> list[bool]:
        marked = sizes.operands(flags)
        go, carry, ys = _settle(graphs[0], sizes, marked, derivative)
        if not derivative and (marked.limit or marked.go or go or any(marked.xs) or any(ys)):
            return [True] * (1 + len(carry) + len(ys))  # it becomes a map
        return [False, *carry, *ys]

    def prune(self, node: Node, used: Flags) -> Node:
        (graph,), sizes = node.graphs, node.params["sizes"]
        _, carry, ys = sizes.results(used)
        while True:
            body, read = prune(graph, [True, *carry, *ys])
            constants, _, needed, xs = sizes.inputs(read)
            if not any(need and not kept for need, kept in zip(needed, carry, strict=True)):
                break
            carry = [a or b for a, b in zip(carry, needed, strict=True)]
        body = with_inputs(body, [*constants, True, *carry, *xs])
        params = {**node.params, "graphs": (body,), "sizes": Sizes(sum(constants), sum(carry))}
        inputs = select(node.inputs, [True, True, *constants, *carry, *xs])
        return Node(self, inputs, params, select(node.outputs, [True, *carry, *ys]))

    def jvp(self, args: Values, tangents: Tangents, graphs: tuple[Graph], sizes: Sizes, **options: Any) -> Any:
        (graph,), p, t = graphs, sizes.operands(args), sizes.operands(tangents)
        active = sizes.operands([tangent is not None for tangent in tangents])
        _, moving, moving_ys = _settle(graph, sizes, active, True)
        n, n_xs = sizes.carry, len(p.xs)

        def body(i: Value, carry: Values, x: Values) -> Any:
            dots = [*t.constants, None, *spread(carry[n:], moving), *spread(x[n_xs:], active.xs)]
            outs, out_dots = jvp_flat(graph, [*p.constants, i, *carry[:n], *x[:n_xs]], dots)
            go, new, y = sizes.results(outs)
            _, new_dots, y_dots = sizes.results(out_dots)
            return go, new + _filled(new_dots, new, moving), y + _filled(y_dots, y, moving_ys)

        start = p.carry + _filled(t.carry, p.carry, moving)
        trips, carry, ys = run_loop(body, p.limit, start, p.xs + select(t.xs, active.xs), p.go, **options)
        m = len(moving_ys)
        return [trips, *carry[:n], *ys[:m]], [None, *spread(carry[n:], moving), *spread(ys[m:], moving_ys)]

    def vjp(self, args: Values, active: Flags, graphs: tuple[Graph], sizes: Sizes, **options: Any) -> Any:
        (graph,), p, marked = graphs, sizes.operands(args), sizes.operands(active)
        _, moving, moving_ys = _settle(graph, sizes, marked, True)
        marked = marked._replace(carry=moving)
        results, backward = (_without_saving if options["reversal"] else _saving)(
            graph, sizes, p, marked, moving_ys, **options
        )

        def pullback(cotangents: Cotangents, sums: Cotangents) -> list[Value | None]:
            _, g_carry, g_ys = sizes.results(cotangents)
            total = sizes.operands(sums)
            g_constants, g_carry, g_xs = backward(
                _filled(total.constants, p.constants, marked.constants),
                _filled(g_carry, results.carry, moving),
                _filled(g_ys, results.ys, moving_ys),
            )
            rest = [*spread(g_carry, moving), *spread(g_xs, marked.xs)]
            return [None, None, *spread(g_constants, marked.constants), *map(add_values, total.carry + total.xs, rest)]

        return results.flat(), pullback, [False, *moving, *moving_ys]

    def batch(self, args: Values, batched: Flags, graphs: tuple[Graph], sizes: Sizes, **options: Any) -> Any:
        varying = self.flows(batched, False, graphs, sizes)
        if varying[0]:
            return NotImplemented
        p, marked, size = sizes.operands(args), sizes.operands(batched), batch_size(args, batched)
        stacked = sizes.results(varying)[1]

        def body(i: Value, carry: Values, x: Values) -> Any:
            flags = [*marked.constants, False, *stacked, *marked.xs]
            return sizes.results(batch_flat(graphs[0], [*p.constants, i, *carry, *x], flags, varying, size)[0])

        start = [with_batch(c, has, size) if s else c for c, has, s in zip(p.carry, marked.carry, stacked, strict=True)]
        return run_loop(body, p.limit, start, p.xs, p.go, **options).flat(), varying


def _filled(derivatives: Tangents, values: Values, flags: Flags) -> list[Value]:
    """The flagged derivatives, with zeros in place of None."""
    return list(map(or_zeros, select(derivatives, flags), select(values, flags)))


def _saving(
    graph: Graph, sizes: Sizes, p: Operands, active: Operands, active_ys: Flags, reverse: bool, reversal: None
) -> tuple[Results, Callable[..., Any]]:
    """Run the loop and save, per trip, what its backward pass reads."""
    pullbacks = []

    def forward(i: Value, carry: Values, x: Values) -> Any:
        inputs = [*active.constants, False, *active.carry, *active.xs]
        seeded = active.constants + [False] * (1 + len(carry) + len(x))
        pullback = Pullback(
            graph, [*p.constants, i, *carry, *x], inputs, [False, *active.carry, *active_ys], seeded, [i, *x]
        )
        pullbacks.append(pullback)
        go, new, y = sizes.results(pullback.outputs)
        return go, new, y + pullback.saved

    trips, carry, ys = run_loop(forward, p.limit, p.carry, p.xs, p.go, reverse)
    ys, saved = ys[: len(active_ys)], ys[len(active_ys) :]

    def backward(sums: Values, g_carry: Values, g_ys: Values) -> Any:
        a, b = len(sums), len(sums) + len(g_carry)
        c, d = len(saved), len(saved) + len(p.xs)

        def body(i: Value, carry: Values, x: Values) -> Any:
            g = pullbacks[0](x[:c], [*carry[a:], *x[d:]], carry[:a], [i, *x[c:d]])
            return np.True_, g[:b], g[b:]

        out = run_loop(body, trips, [*sums, *g_carry], [*saved, *p.xs, *g_ys], reverse=not reverse)
        return out.carry[:a], out.carry[a:], out.ys

    return Results(trips, carry, ys), backward


def _without_saving(
    graph: Graph, sizes: Sizes, p: Operands, active: Operands, active_ys: Flags, reverse: bool, reversal: Reversal
) -> tuple[Results, Callable[..., Any]]:
    """Run a loop that has no sequences as it is, and leave its backward pass to ``reversal``."""
    graph = within_rule(graph)

    def body(i: Value, carry: Values, x: Values) -> Any:
        return sizes.results(graph(*p.constants, i, *carry))

    results = run_loop(body, p.limit, p.carry, go=p.go, reversal=reversal)
    return results, lambda sums, g_carry, _: (*reversal(graph, p, active, results.trips, sums, g_carry), [])


loop = Loop()
