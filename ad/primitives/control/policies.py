"""Checkpoint policies: ways to run a loop backwards that save less and recompute more."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flatgrad.ad.core import ArrayType, or_zeros, zeros
from flatgrad.ad.core.graph import Graph, select, spread, without_effects
from flatgrad.ad.core.tape import vjp_flat
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives.control.calls import checkpointed
from flatgrad.ad.primitives.control.loop import TRUE, Body, Iteration, LoopOperands, counter, run_loop
from flatgrad.ad.primitives.indexing import gather, scatter, update

UNBOUNDED = counter(2**62)


def _require_positive(name: str, count: int) -> None:
    if operator.index(count) < 1:
        raise ValueError(f"{name} must be at least 1, not {count}")


@dataclass(frozen=True)
class Periodic:
    """A checkpoint policy for a loop that keeps the carry of every ``every``-th iteration.

    The backward pass recomputes one segment at a time, which costs one extra forward pass in all. For n iterations it
    stores ``n / every`` carries and the residuals of ``every`` iterations, so ``every`` near ``sqrt(n)`` needs the
    least memory. Pass it as ``checkpoint=`` to ``fori_loop``, ``while_loop`` or ``scan``. The gradient is unchanged.

    Args:
        every: The number of iterations between checkpoints, at least 1.

    Examples:
        >>> def halved(x):
        ...     return fg.fori_loop(0, 4, lambda i, y: y / 2, x, checkpoint=fg.Periodic(2))
        >>> fg.grad(halved)(1.0)
        np.float64(0.0625)
    """

    every: int

    def __post_init__(self) -> None:
        _require_positive("every", self.every)

    def run(self, body: Body, limit: Value, carry: Values, go: Value) -> list[Value]:
        def stretch(k: Value, start: Values, _: Values) -> Iteration:
            def iteration(i: Value, state: Values, _: Values) -> Iteration:
                again, new, _ = body(k * self.every + i, state[1:], [])
                return again, [again, *new], []

            length = np.minimum(self.every, limit - k * self.every)
            again, *end = checkpointed.run(lambda: run_loop(iteration, length, [TRUE, *start], most=self.every).carry)
            return again, end, []

        return run_loop(stretch, (limit + (self.every - 1)) // self.every, carry, go=go).carry


@dataclass(frozen=True)
class Binomial:
    """A checkpoint policy for a loop that keeps at most ``states`` carries, however long the loop is.

    The backward pass places the checkpoints as in Griewank and Walther's "Revolve" (2000). It recomputes each iteration
    at most r times, for the least r at which ``comb(states + r, r)`` reaches the number of iterations: 5 times for 20
    states and 50,000 iterations. Pass it as ``checkpoint=`` to ``fori_loop``, ``while_loop`` or ``scan``. The gradient
    is unchanged.

    Args:
        states: The number of carries to keep, at least 1.

    Examples:
        >>> def halved(x):
        ...     return fg.fori_loop(0, 4, lambda i, y: y / 2, x, checkpoint=fg.Binomial(2))
        >>> fg.grad(halved)(1.0)
        np.float64(0.0625)
    """

    states: int

    def __post_init__(self) -> None:
        _require_positive("states", self.states)

    def run(self, body: Body, limit: Value, carry: Values, go: Value) -> list[Value]:
        return run_loop(body, limit, carry, go=go, reversal=self.reverse).carry

    def reverse(
        self,
        graph: Graph,
        p: LoopOperands[Value],
        active: LoopOperands[bool],
        iterations: Value,
        sums: Values,
        g_carry: Values,
    ) -> tuple[list[Value], list[Value]]:
        """The backward pass. A stack holds the kept carries, each followed by the iteration that it starts."""
        graph, n, a = without_effects(graph), len(p.carry), len(sums)
        b = a + len(g_carry)

        def seek(target: Value, top: Value, stacks: Values) -> tuple[Value, Values, Values]:
            """Get the carry at the start of iteration ``target`` from the last one kept, keeping some on the way."""

            def advance(_: Value, state: Values, __: Values) -> Iteration:
                top, at, carry, stacks = state[0], state[1], state[2 : 2 + n], state[2 + n :]
                count = _stride(target + 1 - at, self.states - top)
                carry = run_loop(lambda i, c, _: (TRUE, graph(*p.constants, at + i, *c)[1:], []), count, carry).carry
                at = at + count
                keep = at < target
                # A write that may not happen is a loop of no iteration or one, which leaves the stack in place.
                stacks = run_loop(
                    lambda _, s, __: (TRUE, _put(s, [*carry, at], top + 1), []), counter(1), stacks, go=keep
                ).carry
                return keep, [top + keep, at, *carry, *stacks], []

            top = top - (gather(stacks[-1], top, axes=(0,)) > target)
            *carry, at = [gather(stack, top, axes=(0,)) for stack in stacks]
            state = run_loop(advance, UNBOUNDED, [top, at, *carry, *stacks], go=at < target).carry
            return state[0], state[2 : 2 + n], state[2 + n :]

        def iteration(i: Value, state: Values, _: Values) -> Iteration:
            top, carry, stacks = seek(i, state[b], state[b + 1 :])
            args, flags = [*p.constants, i, *carry], [*active.constants, False, *active.carry]
            g = vjp_flat(graph, args, flags)[1](
                [None, *spread(state[a:b], active.carry)], spread(state[:a], active.constants)
            )
            return TRUE, [*map(or_zeros, select(g, flags), select(args, flags)), top, *stacks], []

        stacks = [
            update(zeros(ArrayType((self.states, *c.shape), c.dtype)), c, region=(0, *map(range, c.shape)), add=False)
            for c in [*p.carry, counter(0)]
        ]
        out = run_loop(iteration, iterations, [*sums, *g_carry, counter(0), *stacks], reverse=True).carry
        return out[:a], out[a:b]


def _put(stacks: Values, values: Sequence[Value], slot: Value) -> list[Value]:
    return [scatter(stack, value, slot, axes=(0,), add=False) for stack, value in zip(stacks, values, strict=True)]


def _stride(length: Value, slots: Value) -> Value:
    """How far to go before keeping a carry, to reverse ``length`` iterations with ``slots``, the current one included.

    With β(s, r) = comb(s + r, r) and the least r for which β(slots, r) >= length, the best stride is
    min(β(slots, r - 1), length - β(slots - 1, r - 1)). With one slot there is nowhere to stop.
    """

    def grow(r: Value, state: Values, _: Values) -> Iteration:
        reach, lesser = state[2], state[3]
        further = reach * (slots + r + 1) // (r + 1)
        return further < length, [reach, lesser, further, lesser * (slots + r) // (r + 1)], []

    one = counter(1)
    reach, lesser, _, _ = run_loop(grow, UNBOUNDED, [one] * 4, go=slots > 1).carry
    return np.where(slots > 1, np.minimum(reach, length - lesser), length - 1)


Policy = Periodic | Binomial
