"""Chooses between saving a loop's residuals and recomputing them.

A loop whose residuals would exceed a budget gets a checkpoint policy. One that would spend longer storing and loading
them than computing them reruns each iteration in the backward pass.

With a known trip count this is decided at once. Otherwise the loop saves everything, up to as many iterations as fit
the budget. A call that needs more fails a guard, and jit traces it again with checkpoints.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from flatgrad.ad.core import Tracer, or_zeros, state
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.graph import Graph, Repeated, Var, flows, prune, select, spread, stage
from flatgrad.ad.core.types import Cotangents, Flags, NestedVjpResults, Shaped, Value, Values
from flatgrad.ad.primitives import cost
from flatgrad.ad.primitives.control.calls import Checkpoint, checkpointed
from flatgrad.ad.primitives.control.loop import Iteration, LoopOperands, counter, loop, run_loop
from flatgrad.ad.primitives.control.mapping import mapped
from flatgrad.ad.primitives.control.policies import Binomial, Periodic, Policy
from flatgrad.ad.primitives.control.pullback import Pullback
from flatgrad.ad.primitives.effects import Guard, attempt, can_retrace

BUDGET = 2**30  # bytes
_INNER = 8  # iterations that are assumed of an inner loop without a bound
_LONGER = 64  # a loop of unknown length that has exceeded the budget is assumed to need this multiple of it
_CACHE = 2**25  # bytes
_PER_BYTE = 4  # SIMD operations that take as long as storing and loading one byte
_VECTOR = 64  # elements
_FEWEST_STATES = 20


class Capped(NamedTuple):
    """The loop saves everything, and ``guard`` fails if it gets as far as ``iterations``."""

    iterations: Value
    guard: Guard


def bytes_of(values: Sequence[Shaped]) -> int:
    return sum(math.prod(value.shape) * value.dtype.itemsize for value in values)


def _saved_inside(graph: Graph) -> int:
    """The bytes that the graph's loops save, estimated from the bounds on their trip counts."""
    total = 0
    for node in graph.nodes:
        inner = max(map(_saved_inside, node.graphs), default=0)
        if node.primitive is loop:
            ys = node.params["sizes"].results(node.graphs[0].outputs)[2]
            inner = (node.params["most"] or _INNER) * (inner + bytes_of(ys)) if ys else 0
        total += inner * (node.params["size"] if node.primitive is mapped else 1)
    return total


def _policy(count: int, saved: int, carry: int) -> Policy | None:
    """The policy with the least recomputation that fits the budget, or None if no policy saves much."""
    every = max(math.isqrt(count * carry // saved), 1)
    if (needed := count // every * carry + every * saved) <= BUDGET:
        return Periodic(every)
    states = max(BUDGET // max(carry, 1), _FEWEST_STATES)
    if 2 * (states * carry + saved) < min(needed, count * saved):
        return Binomial(states)
    return Periodic(every) if 2 * needed < count * saved else None


def _run(policy: Policy, graph: Graph, p: LoopOperands[Value]) -> list[Value]:
    def body(i: Value, carry: Values, _: Values) -> Iteration:
        go, *new = graph(*p.constants, i, *carry[1:])
        return go, [carry[0] + counter(1), *new], []

    return policy.run(body, p.limit, [counter(0), *p.carry], p.go)


def _is_quicker_again(forward: Graph, saved: int, carry: int, most: int) -> bool:
    is_straight = not any(node.graphs for node in forward.nodes) and type(forward.outputs[0]) is not Var
    is_less = 2 * carry <= saved and most * carry <= BUDGET and cost.widest(forward) >= _VECTOR
    return is_straight and is_less and cost.work(forward.nodes) <= _PER_BYTE * (saved - carry)


def _recomputing(graph: Graph, p: LoopOperands[Value]) -> list[Value]:
    def body(i: Value, carry: Values, _: Values) -> Iteration:
        return graph.outputs[0], checkpointed.run(lambda: graph(*p.constants, i, *carry)[1:]), []

    return run_loop(body, p.limit, p.carry, go=p.go).flat()


def checkpointing(forward: Graph, p: LoopOperands[Value], most: int | None) -> Callable[..., Values] | Capped | None:
    """Decide for a loop whose body with residuals is ``forward``. Returns a function that runs it another way, a cap on
    its iterations, or None to leave it as it is."""
    saved = bytes_of(forward.outputs[1 + len(p.carry) :]) + _saved_inside(forward)
    if most and most * saved > _CACHE and _is_quicker_again(forward, saved, bytes_of(p.carry), most):
        return _recomputing
    if not saved or (most is not None and most * saved <= BUDGET):
        return None
    fitting = max(BUDGET // saved, 1)
    is_exact = most is not None and not isinstance(p.limit, Tracer) and type(forward.outputs[0]) is not Var
    count = min(most or math.inf, math.inf if is_exact else _LONGER * fitting)
    if (policy := _policy(int(count), saved, bytes_of(p.carry))) is None:
        return None
    if not is_exact and any(type(trace) is Repeated for trace in state.traces):  # the outer loop's decision covers it
        return None
    if not is_exact and (miss := attempt(f"saves {saved} bytes")):
        message = f"{user_line()} has a loop that saves more than {BUDGET} bytes for its derivative"
        return Capped(counter(fitting), Guard(lambda batch_index: TraceError(message), miss))
    return functools.partial(_run, policy) if is_exact or can_retrace() else None


class _Iteration(Checkpoint):
    """The body of a parallel loop. It is rerun for its adjoint if the residuals of all iterations would not fit in the
    cache."""

    def vjp(self, args: Values, active: Flags, graphs: tuple[Graph]) -> NestedVjpResults:
        moving, pullbacks = flows(graphs[0], active, True), []

        def forward() -> list[Value]:
            pullbacks.append(Pullback(graphs[0], args, active, moving, active))
            return pullbacks[0].outputs + pullbacks[0].saved

        closure = stage(forward, [])
        count = math.prod(trace.most or 1 for trace in state.traces if type(trace) is Repeated)
        if count * (bytes_of(pullbacks[0].saved) + _saved_inside(prune(closure.graph)[0])) > _CACHE // 2:
            return super().vjp(args, active, graphs)
        results = closure()

        def pullback(cotangents: Cotangents, sums: Cotangents) -> list[Value | None]:
            totals = list(map(or_zeros, select(sums, active), select(args, active)))
            return spread(pullbacks[0](results[len(moving) :], select(cotangents, moving), totals), active)

        return results[: len(moving)], pullback, moving


may_run_again = _Iteration()
