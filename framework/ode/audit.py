"""Noticing when the derivative of the steps is far from the derivative of the solution.

Step control sees only the state. Near rest it takes steps that are far too long for a perturbation, and their
derivative can be wrong by any factor. So a solve notes whether any step failed to resolve a component's own motion.
If one did, the derivative is taken a second time, with a little of each step's error estimate added to the step. The
difference is the sum of the local errors of the derivative, each carried to where it matters.

That little weight, or 0, travels as the tangent or cotangent of a scalar ``probe`` that is otherwise unused. Both
passes are thus trips of one loop, and compile to one copy of the code.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad import cond, while_loop
from flatgrad.ad.core import Flags, Value, or_zeros, state, type_of
from flatgrad.ad.core.dual import Tangents, jvp_flat
from flatgrad.ad.core.errors import TraceError, user_frame
from flatgrad.ad.core.graph import Graph, flows, select, spread, stage
from flatgrad.ad.core.tape import Cotangents, vjp_flat
from flatgrad.ad.numpy.boundary import Flat, to_user, to_value
from flatgrad.ad.numpy.handle import unwrap, wrap
from flatgrad.ad.primitives.control.calls import Values
from flatgrad.ad.primitives.elementwise import scale
from flatgrad.ad.transforms import debug
from flatgrad.ode.dense import Array, TimeStep
from flatgrad.ode.rules import Pullback, with_rules

_UNRESOLVED = 0.002  # a step is doubtful if its error estimate is this part of a component's own motion
_WRONG = 0.01  # the estimated relative error of a derivative that gets a warning; the true one can be far larger
_NEGLIGIBLE = 0.01  # the part of the state by which a derivative may misjudge the effect of doubling an input
_WEIGHT = 2e-3  # small enough that the errors add up and do not compound, and large enough for float32
_MESSAGE = (
    "the derivative of this solve is inaccurate: its steps are sized for the state and are too long for a "
    "perturbation of it, as happens near rest. Set dtmax well below the fastest time scale of f, or take gradients "
    "with adjoint=ode.InterpolatingAdjoint()"
)

Warn = Callable[[Value], None]


class Audit(NamedTuple):
    probe: Array
    doubtful: Array

    def observe(self, step: TimeStep, estimate: Array) -> tuple[TimeStep, "Audit"]:
        """The same step, and its own audit. If it is doubtful, the probe adds the error estimate to its derivative."""
        motion = np.abs(step.slope) + np.abs(step.bends[0])
        doubtful = np.any(np.abs(estimate) >= _UNRESOLVED * motion) & (step.h > 0)
        operands = [to_value(x) for x in (step.slope, np.where(doubtful, estimate, 0), self.probe)]
        identity = stage(lambda slope, _, probe: [slope, probe], [type_of(x) for x in operands])
        slope, probe = map(to_user, with_rules(identity, operands, _probe_vjp, _probe_jvp))
        return step._replace(slope=slope), Audit(probe, doubtful)

    def followed_by(self, new: Any, accepted: Array) -> "Audit":
        return Audit(np.where(accepted, new.probe, self.probe), self.doubtful | (accepted & new.doubtful))


def _probe_jvp(graph: Graph, args: Values, tangents: Tangents) -> Any:
    slope, estimate, probe = tangents
    if estimate is not None and probe is not None:
        slope = or_zeros(slope, estimate) + scale(probe, estimate)
    return graph(*args), [slope, probe]


def _probe_vjp(graph: Graph, args: Values, active: Flags) -> tuple[list[Value], Pullback]:
    def pullback(cotangents: Cotangents) -> Cotangents:
        slope, probe = cotangents
        return [slope, None if slope is None or probe is None else scale(probe, slope), probe]

    return graph(*args), pullback


def audited(run: Callable[[Audit | None], tuple[Any, Audit | None]], atol: Array, reverse: bool) -> Any:
    """The first result of ``run``: a tree whose first three leaves are the rows, the last state and its time. Its
    forward derivative is audited, and with ``reverse`` its gradient too."""
    outputs: list[Flat] = []

    def flat(probe: Value, _: Value) -> list[Value]:
        result, audit = run(Audit(to_user(probe), np.False_))
        outputs.append(Flat(result))
        return [*outputs[0].values, *Flat(audit).values]

    args = [atol.dtype.type(0), to_value(np.max(atol))]
    try:
        closure = stage(flat, [type_of(x) for x in args], "ode.solve")
    except TraceError:
        if not all(trace.concrete for trace in state.traces):
            raise
        closure = None
    if closure is None:
        return run(None)[0]  # it branches on values in Python, which only an unrecorded solve can follow
    vjp = functools.partial(_vjp, _warning()) if reverse else vjp_flat
    values = with_rules(closure, args, vjp, functools.partial(_jvp, _warning()))
    return outputs[0].rebuild(values[:-2])


def _both_passes(derivative: Callable[[Value], tuple[Values, Value]], like: Values, dtype: Any) -> tuple[Any, Any]:
    """``derivative(0)``, and the same with weight. That is computed only if the first says it is doubtful."""

    def trip(carry: Any) -> Any:
        _, second, first, _ = unwrap(carry)
        values, doubtful = derivative(_WEIGHT * second.astype(dtype))
        first = [np.where(second, old, new) for old, new in zip(first, values, strict=True)]
        return wrap((doubtful & ~second, np.True_, first, list(values)))

    blank = wrap([or_zeros(None, x) for x in like])
    return unwrap(while_loop(lambda carry: carry[0], trip, (np.True_, np.False_, blank, blank))[2:])


def _largest(x: Value) -> Value:
    return np.max(np.abs(x), initial=0, where=x == x)


def _reach(x: Value) -> Value:
    """How far an input may be expected to move: by its own size, or by 1 if it is about zero."""
    return np.where(_largest(x) > 1e-4, _largest(x), 1)


def _allowance(u: Value, atol: Value) -> Value:
    return _NEGLIGIBLE * np.where(u == u, np.abs(u), 0) + 100 * atol


def _warning() -> Warn:
    """A function that warns, if told to, about the user's present line."""
    frame = user_frame()
    place = (frame.f_code.co_filename, frame.f_lineno)
    registry = frame.f_globals.setdefault("__warningregistry__", {})
    warn = functools.partial(warnings.warn_explicit, _MESSAGE, RuntimeWarning, *place, registry=registry)
    return lambda wrong: cond(to_user(wrong), lambda: debug.callback(warn), lambda: None)


def _vjp(warn_if: Warn, graph: Graph, args: Values, active: Flags) -> tuple[list[Value], Pullback]:
    outs, pullback = vjp_flat(graph, args, [*active[:-2], True, False])
    inputs, atol = select(args, active), args[-1]

    def checked(cotangents: Cotangents) -> Cotangents:
        def gradient(weight: Value) -> tuple[Values, Value]:
            return list(map(or_zeros, select(pullback([*cotangents[:-2], weight, None]), active), inputs)), outs[-1]

        first, second = _both_passes(gradient, inputs, atol.dtype)

        def differ() -> Value:
            states = [(g, u) for g, u in zip(cotangents[:3], outs, strict=False) if g is not None]
            allowed = sum(np.sum(np.abs(g) * _allowance(u, atol)) for g, u in states)
            gaps = [
                (_largest(a - b) / _WEIGHT, _largest(a), _reach(x))
                for a, b, x in zip(first, second, inputs, strict=True)
            ]
            return to_user(np.stack([(gap > _WRONG * g) & (gap * reach > allowed) for gap, g, reach in gaps]).any())

        warn_if(to_value(cond(to_user(outs[-1]), differ, lambda: np.False_)))
        return spread(first, active)

    return outs, checked


def _jvp(warn_if: Warn, graph: Graph, args: Values, tangents: Tangents) -> Any:
    active, atol, n = [t is not None for t in tangents], args[-1], len(graph.outputs)
    moving = flows(graph, active, True)

    def pushed(weight: Value) -> tuple[Values, Value]:
        outs, dots = jvp_flat(graph, args, [*tangents[:-2], weight, None])
        return [*outs, *map(or_zeros, select(dots, moving), select(outs, moving))], outs[-1]

    first, second = _both_passes(pushed, [*graph.outputs, *select(graph.outputs, moving)], atol.dtype)
    outs, dots, others = first[:n], spread(first[n:], moving), spread(second[n:], moving)
    size = functools.reduce(
        np.maximum, [_largest(t) / _reach(x) for t, x in select([*zip(tangents, args, strict=True)], active)]
    )
    wrong = np.False_
    for u, a, b in select([*zip(outs, dots, others, strict=True)][:3], moving[:3]):
        gap = _largest(a - b) / _WEIGHT  # type: ignore[operator]
        wrong = wrong | ((gap > _WRONG * _largest(a)) & (gap > size * _largest(_allowance(u, atol))))
    warn_if(wrong)
    return outs, dots
