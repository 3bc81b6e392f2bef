"""The loop primitive, and its rules.

    loop(limit, go, *constants, *carry, *xs) -> (iterations, *carry, *ys)
    body(*constants, i, *carry, *x) -> (go, *carry, *y)

It runs while ``go`` holds, at most ``limit`` times. Iteration i reads element i of each tape in ``xs`` and gives
element i of each in ``ys``. With ``reverse``, i counts down from ``limit - 1`` and ``go`` must stay true. So the
backward pass of a loop is another loop, and every order of derivative needs nothing more.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from flatgrad.ad.core import ArrayType, Tracer, or_zeros, type_of, zeros
from flatgrad.ad.core.dual import jvp_flat
from flatgrad.ad.core.elementwise import add_values
from flatgrad.ad.core.graph import (
    Closure,
    Graph,
    HigherOrder,
    Node,
    Repeated,
    flows,
    hoist,
    prune,
    select,
    spread,
    with_inputs,
    within_rule,
)
from flatgrad.ad.core.shapes import batch_size, broadcasted, with_batch
from flatgrad.ad.core.tape import vjp_flat
from flatgrad.ad.core.types import (
    Cotangents,
    Flags,
    JvpResults,
    NestedBatchResults,
    NestedVjpResults,
    Shape,
    Shaped,
    Tangents,
    Value,
    Values,
)
from flatgrad.ad.primitives.control.batching import batch_flat
from flatgrad.ad.primitives.control.mapping import run_map
from flatgrad.ad.primitives.control.pullback import Pullback
from flatgrad.ad.primitives.control.tapes import TapeArray, element_type, empty, length
from flatgrad.ad.primitives.effects import require
from flatgrad.ad.primitives.indexing import gather

INDEX = ArrayType((), np.dtype(np.int64))
TRUE: Value = np.array(True)[()]
_BOUNDLESS = 2**40
T = TypeVar("T")
Iteration = tuple[Value, Values, Values]  # whether to go on, the carry, and an element for each of the ys
Body = Callable[[Value, Values, Values], Iteration]
Reversal = Callable[..., tuple[list[Value], list[Value]]]
# From the constants' cotangents so far and those of the carry and the ys, those of the constants, carry and xs.
_Backward = Callable[[Values, Values, Values], tuple[Values, Values, Values]]


def counter(n: int) -> np.ndarray:
    """An int64 value for a trip count or a loop index."""
    return INDEX.dtype.type(n)


@dataclass(frozen=True)
class TapeDType:
    """The dtype of a tape. Its sums arise when a loop's pullback is differentiated, and are loops themselves."""

    element: ArrayType
    itemsize = 24  # in compiled code: an address, a stride and a length

    @property
    def kind(self) -> str:
        return self.element.dtype.kind

    @property
    def scalar(self) -> ArrayType:
        """The type of one tape. To the type checker this dtype passes for NumPy's."""
        return ArrayType((), self)  # type: ignore[arg-type]

    def zeros(self, shape: Shape) -> Value:
        return broadcasted(empty(dtype=self), shape)

    def add(self, a: Value, b: Value) -> Value:
        if a.shape:
            return run_map(lambda x, y: [self.add(x, y)], [a, b], len(a))[0]
        iterations = np.maximum(length(a), length(b))
        return run_loop(lambda i, _, pair: (TRUE, [], [add_values(*pair)]), iterations, [], [a, b]).ys[0]

    def sum(self, a: Value) -> Value:
        """The sum over axis 0."""

        def body(i: Value, total: Values, _: Values) -> Iteration:
            return TRUE, [self.add(total[0], gather(a, i, axes=(0,)))], []

        return run_loop(body, counter(a.shape[0]), [zeros(ArrayType(a.shape[1:], a.dtype))]).carry[0]

    def __str__(self) -> str:
        return f"tape of {self.element}"


def tape_type(element: Shaped) -> ArrayType:
    return TapeDType(type_of(element)).scalar


class Results(NamedTuple):
    iterations: Value
    carry: list[Value]
    ys: list[Value]

    def flat(self) -> list[Value]:
        return [self.iterations, *self.carry, *self.ys]


def run_loop(
    body: Body,
    limit: Value,
    carry: Values,
    xs: Values = (),
    go: Value = TRUE,
    reverse: bool = False,
    reversal: Reversal | None = None,
    most: int | None = None,
) -> Results:
    """Record ``body(i, carry, x) -> (go, carry, y)`` and loop over it, with its invariant work moved out.

    ``reversal`` replaces the backward pass that saves every iteration; see policies.py. ``most`` bounds the limit.
    """
    high = getattr(getattr(limit, "fact", None), "high", most) if isinstance(limit, Tracer) else limit
    most = max(int(high), 0) if high is not None and high < _BOUNDLESS else most
    return bind_loop(record_body(body, carry, xs, most), limit, carry, xs, go, reverse, reversal, most)


def record_body(body: Body, carry: Values, xs: Values, most: int | None) -> Closure:
    def flat(i: Value, *rest: Value) -> list[Value]:
        again, new, y = body(i, list(rest[: len(carry)]), list(rest[len(carry) :]))
        return [again, *new, *y]

    return Repeated(most).record(flat, [INDEX, *map(type_of, carry), *map(element_type, xs)])


def bind_loop(
    body: Closure,
    limit: Value,
    carry: Values,
    xs: Values = (),
    go: Value = TRUE,
    reverse: bool = False,
    reversal: Reversal | None = None,
    most: int | None = None,
) -> Results:
    graph, constants = hoist(body, lambda primitive: primitive.total)
    sizes = Sizes(len(constants), len(carry))
    options = {"sizes": sizes, "reverse": reverse, "reversal": reversal, "most": most}
    out = loop(limit, go, *constants, *carry, *xs, graphs=(graph,), **options)
    return Results(*sizes.results(out))


class LoopOperands(NamedTuple, Generic[T]):
    """A loop's operands by role. The items may be values, tangents or flags."""

    limit: T
    go: T
    constants: list[T]
    carry: list[T]
    xs: list[T]


class Sizes(NamedTuple):
    """The numbers of constants and carries, which split a loop's flat lists by role."""

    constants: int
    carry: int

    def operands(self, items: Sequence[T]) -> LoopOperands[T]:
        limit, go, *rest = items
        end = self.constants + self.carry
        return LoopOperands(limit, go, rest[: self.constants], rest[self.constants : end], rest[end:])

    def inputs(self, items: Sequence[T]) -> tuple[list[T], T, list[T], list[T]]:
        """The body's constants, counter, carry and elements."""
        constants = list(items[: self.constants])
        i, *rest = items[self.constants :]
        return constants, i, rest[: self.carry], rest[self.carry :]

    def results(self, items: Sequence[T]) -> tuple[T, list[T], list[T]]:
        """The outputs of the loop or of its body."""
        first, *rest = items
        return first, rest[: self.carry], rest[self.carry :]


def settled(
    graph: Graph, sizes: Sizes, flags: LoopOperands[bool], derivative: bool
) -> tuple[bool, list[bool], list[bool]]:
    """Which of the body's outputs depend on the flagged operands, after any number of iterations."""
    carry = flags.carry
    while True:
        reached = flows(graph, [*flags.constants, False, *carry, *flags.xs], derivative)
        go, new, ys = sizes.results(reached)
        new = [a or b for a, b in zip(carry, new, strict=True)]
        if new == carry:
            return go, carry, ys
        carry = new


class Loop(HigherOrder):
    name = "loop"
    accumulates = True

    def evaluate(
        self, *args: Any, graphs: tuple[Graph], sizes: Sizes, reverse: bool, **_: object
    ) -> list[Value | TapeArray]:
        (graph,) = graphs
        limit, go, constants, carry, xs = sizes.operands(args)
        rows = []
        iterations = 0
        for i in reversed(range(limit)) if reverse else range(limit):
            if not go:
                break
            x = [tape.element(i) for tape in xs]
            go, carry, row = sizes.results(graph(*constants, counter(i), *carry, *x))
            iterations += 1
            if row:
                rows.append(row)
        if reverse:
            rows.reverse()
        elements = sizes.results(graph.outputs)[2]
        ys = [TapeArray.of(TapeDType(type_of(e)), [row[k] for row in rows]) for k, e in enumerate(elements)]
        return [counter(iterations), *carry, *ys]

    def infer(self, *types: ArrayType, graphs: tuple[Graph], sizes: Sizes, **_: object) -> list[ArrayType]:
        carry, ys = sizes.results(graphs[0].outputs)[1:]
        return [INDEX, *map(type_of, carry), *map(tape_type, ys)]

    def flows(self, flags: Flags, derivative: bool, graphs: tuple[Graph], sizes: Sizes, **_: object) -> list[bool]:
        marked = sizes.operands(flags)
        go, carry, ys = settled(graphs[0], sizes, marked, derivative)
        if not derivative and (marked.limit or marked.go or go or any(marked.xs) or any(ys)):
            return [True] * (1 + len(carry) + len(ys))  # it becomes a map
        return [False, *carry, *ys]

    def prune(self, node: Node, used: Flags) -> Node:
        (graph,) = node.graphs
        sizes: Sizes = node.params["sizes"]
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
        outputs = select(node.outputs, [True, *carry, *ys])
        return Node(self, inputs, params, outputs)

    def jvp(self, args: Values, tangents: Tangents, graphs: tuple[Graph], sizes: Sizes, **options: Any) -> JvpResults:
        """A loop whose carry, xs and ys are each followed by the tangents of those that have one."""
        (graph,) = graphs
        p = sizes.operands(args)
        t = sizes.operands(tangents)
        active = sizes.operands([tangent is not None for tangent in tangents])
        _, moving, moving_ys = settled(graph, sizes, active, True)

        def body(i: Value, carry: Values, x: Values) -> Iteration:
            carry, carry_dots = _halves(carry, moving)
            x, x_dots = _halves(x, active.xs)
            outs, out_dots = jvp_flat(graph, [*p.constants, i, *carry, *x], [*t.constants, None, *carry_dots, *x_dots])
            go, new, y = sizes.results(outs)
            _, new_dots, y_dots = sizes.results(out_dots)
            return go, new + _filled(new_dots, new, moving), y + _filled(y_dots, y, moving_ys)

        start = p.carry + _filled(t.carry, p.carry, moving)
        xs = p.xs + _filled(t.xs, p.xs, active.xs)
        results = run_loop(body, p.limit, start, xs, p.go, **options)
        carry, carry_dots = _halves(results.carry, moving)
        ys, ys_dots = _halves(results.ys, moving_ys)
        return [results.iterations, *carry, *ys], [None, *carry_dots, *ys_dots]

    def vjp(
        self,
        args: Values,
        active: Flags,
        graphs: tuple[Graph],
        sizes: Sizes,
        reverse: bool,
        reversal: Reversal | None,
        most: int | None,
    ) -> NestedVjpResults:
        from flatgrad.ad.primitives.control.checkpoints import checkpointing  # imported late, as it builds loops itself

        (graph,) = graphs
        p = sizes.operands(args)
        marked = sizes.operands(active)
        _, moving, moving_ys = settled(graph, sizes, marked, True)
        marked = marked._replace(carry=moving)
        if reversal:
            results, backward = _without_saving(graph, sizes, p, marked, reversal)
        else:
            forward, step = _saving(graph, sizes, p, marked, moving_ys, most)
            plan = None if reverse or p.xs or moving_ys else checkpointing(forward.graph, p, most)
            if callable(plan):
                outs, pull = vjp_flat(lambda *own: plan(graph, sizes.operands(own)), args, active)
                return outs, pull, [False, *moving]
            limit = p.limit if plan is None else np.minimum(p.limit, plan.iterations)
            results = bind_loop(forward, limit, p.carry, p.xs, p.go, reverse, most=most)
            if plan is not None:
                require(results.iterations < plan.iterations, plan.guard)
            results, saved = results._replace(ys=results.ys[: len(moving_ys)]), results.ys[len(moving_ys) :]
            backward = functools.partial(_backward, step, results.iterations, saved, p.xs, not reverse, most)

        def pullback(cotangents: Cotangents, sums: Cotangents) -> list[Value | None]:
            _, g_end, g_ys = sizes.results(cotangents)
            total = sizes.operands(sums)
            g_constants, g_carry, g_xs = backward(
                _filled(total.constants, p.constants, marked.constants),
                _filled(g_end, results.carry, moving),
                _filled(g_ys, results.ys, moving_ys),
            )
            rest = [*spread(g_carry, moving), *spread(g_xs, marked.xs)]
            rest = [add_values(so_far, g) for so_far, g in zip(total.carry + total.xs, rest, strict=True)]
            return [None, None, *spread(g_constants, marked.constants), *rest]

        return results.flat(), pullback, [False, *moving, *moving_ys]

    def batch(
        self, args: Values, batched: Flags, graphs: tuple[Graph], sizes: Sizes, **options: Any
    ) -> NestedBatchResults:
        varying = self.flows(batched, False, graphs, sizes)
        if varying[0]:
            return NotImplemented
        p = sizes.operands(args)
        marked = sizes.operands(batched)
        size = batch_size(args, batched)
        _, stacked, _ = sizes.results(varying)

        def body(i: Value, carry: Values, x: Values) -> Iteration:
            flags = [*marked.constants, False, *stacked, *marked.xs]
            outs, _ = batch_flat(graphs[0], [*p.constants, i, *carry, *x], flags, varying, size)
            return sizes.results(outs)

        start = [
            with_batch(value, is_batched, size) if will_be else value
            for value, is_batched, will_be in zip(p.carry, marked.carry, stacked, strict=True)
        ]
        return run_loop(body, p.limit, start, p.xs, p.go, **options).flat(), varying


def _filled(derivatives: Tangents, values: Values, flags: Flags) -> list[Value]:
    """The flagged derivatives, with zeros in place of None."""
    return list(map(or_zeros, select(derivatives, flags), select(values, flags)))


def _halves(values: Values, flags: Flags) -> tuple[Values, Tangents]:
    """Split a list of values followed by the tangents of the flagged ones into the values and a tangent or None for
    each."""
    return values[: len(flags)], spread(values[len(flags) :], flags)


def _saving(
    graph: Graph, sizes: Sizes, p: LoopOperands[Value], active: LoopOperands[bool], active_ys: Flags, most: int | None
) -> tuple[Closure, Pullback]:
    """The forward body, with extra ys that save one iteration's residuals, and the pullback that reads those."""
    pullbacks = []

    def forward(i: Value, carry: Values, x: Values) -> Iteration:
        inputs = [*active.constants, False, *active.carry, *active.xs]
        outputs = [False, *active.carry, *active_ys]
        seeded = active.constants + [False] * (1 + len(carry) + len(x))
        pullback = Pullback(graph, [*p.constants, i, *carry, *x], inputs, outputs, seeded, given=[i, *x])
        pullbacks.append(pullback)
        go, new, y = sizes.results(pullback.outputs)
        return go, new, y + pullback.saved

    return record_body(forward, p.carry, p.xs, most), pullbacks[0]


def _backward(
    step: Pullback,
    iterations: Value,
    saved: Values,
    xs: Values,
    reverse: bool,
    most: int | None,
    sums: Values,
    g_carry: Values,
    g_ys: Values,
) -> tuple[Values, Values, Values]:
    sums_end = len(sums)  # in the backward loop's carry, where g_carry follows
    saved_end = len(saved)  # in its xs, where the loop's own xs follow, and then g_ys
    xs_end = saved_end + len(xs)

    def body(i: Value, carry: Values, x: Values) -> Iteration:
        g = step(x[:saved_end], [*carry[sums_end:], *x[xs_end:]], carry[:sums_end], [i, *x[saved_end:xs_end]])
        return TRUE, g[: len(carry)], g[len(carry) :]

    out = run_loop(body, iterations, [*sums, *g_carry], [*saved, *xs, *g_ys], reverse=reverse, most=most)
    return out.carry[:sums_end], out.carry[sums_end:], out.ys


def _without_saving(
    graph: Graph, sizes: Sizes, p: LoopOperands[Value], active: LoopOperands[bool], reversal: Reversal
) -> tuple[Results, _Backward]:
    """Run a loop without saving residuals, and leave its backward pass to ``reversal``."""
    graph = within_rule(graph)

    def body(i: Value, carry: Values, x: Values) -> Iteration:
        return sizes.results(graph(*p.constants, i, *carry))

    results = run_loop(body, p.limit, p.carry, go=p.go, reversal=reversal)

    def backward(sums: Values, g_carry: Values, g_ys: Values) -> tuple[Values, Values, Values]:
        g_constants, g_start = reversal(graph, p, active, results.iterations, sums, g_carry)
        return g_constants, g_start, []

    return results, backward


loop = Loop()
