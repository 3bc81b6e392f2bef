"""Events that the state sets off: finding them inside a step, and differentiating their times."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad import asarray, fori_loop, grad, stop_gradient, while_loop
from flatgrad.ad.numpy.handle import on_values
from flatgrad.ad.primitives.elementwise import scale
from flatgrad.ode.dense import Array, TimeStep
from flatgrad.ode.solvers import RK4, Field

_SAMPLES = 8  # per step, so that a condition that changes sign and changes back is seldom missed
_BISECTIONS = 64


@dataclass(frozen=True)
class ContinuousCallback:
    """An event where the real scalar ``condition(t, u, p)`` changes sign, in either direction.

    ``affect(t, u, p)`` returns the new state or edits ``u`` in place. With ``terminate`` the solve ends there. The
    time of the event has derivatives.

    >>> from flatgrad import ode
    >>> landing = ode.ContinuousCallback(lambda t, u, p: u[0], terminate=True)
    >>> fall = ode.solve(lambda t, u, p: [u[1], -4.0], [8.0, 0.0], (0, 10), callbacks=[landing])
    >>> round(float(fall.t_end), 9)
    2.0
    """

    condition: Callable[..., Any]
    affect: Callable[..., Any] | None = None
    terminate: bool = False

    def __post_init__(self) -> None:
        if not callable(self.condition) or not (self.affect is None or callable(self.affect)):
            raise TypeError("ContinuousCallback takes the functions condition(t, u, p) and affect(t, u, p)")


class Crossing(NamedTuple):
    """Which conditions have just changed sign, and the last point before they did."""

    fired: Array
    t: Array
    u: Array


class _Bracket(NamedTuple):
    trips: Array
    left: Array
    right: Array
    sides: Array  # the sign of each condition at the left
    fired: Array  # by the right


def blind_fraction(dtype: Any) -> float:
    """The part of a step after which a condition that was at its root has left the rounding errors behind."""
    return float(np.finfo(dtype).eps) ** 0.5


@dataclass(frozen=True)
class Watch:
    """The conditions. Each is ignored until its ``quiet`` time, so that it does not fire where it restarts."""

    conditions: Sequence[Field]
    quiet: Array

    def cut(self, step: TimeStep, end: Array, u_end: Array, accepted: Array) -> tuple[Crossing, Array, Array]:
        """The first crossing in an accepted step, and the time and state at which the step now ends: just past the
        root. That time is a constant until ``land`` gives it its derivative."""
        frozen, last, u_last = stop_gradient((step, end, u_end))

        def signs(t: Array) -> Array:
            times = np.minimum(np.maximum(self.quiet, t), last)
            pairs = zip(self.conditions, times, strict=True)
            values = np.stack([g(s, np.where(s == last, u_last, frozen.at(s))) for g, s in pairs])
            return np.sign(stop_gradient(values))

        found = _bisect(signs, self._scan(signs, frozen, last, accepted))
        crossed, inside = found.fired.any(), found.fired.any() & (found.right < last)
        crossing = Crossing(found.fired, found.left, frozen.at(found.left))
        u_cut = step.at(found.right)
        u_cut = u_cut + np.where(inside, 0, stop_gradient(u_end - u_cut))  # the very state whose sign was seen
        return crossing, np.where(crossed, found.right, end), np.where(crossed, u_cut, u_end)

    def _scan(self, signs: Callable[[Array], Array], step: TimeStep, end: Array, accepted: Array) -> _Bracket:
        fractions = asarray(np.array([0, blind_fraction(step.u.dtype), *np.linspace(0, 1, _SAMPLES + 1)[1:]]))

        def sample(old: _Bracket) -> _Bracket:
            t = np.where(old.trips == len(fractions) - 1, end, step.t + fractions[old.trips] * step.h)
            new = signs(t)
            fired = _changed(old.sides, new)
            return _Bracket(old.trips + 1, old.right, t, np.where(fired.any(), old.sides, new), fired)

        n = len(self.conditions)
        start = _Bracket(np.int64(0), step.t, step.t, np.zeros(n), np.zeros(n, bool))
        return while_loop(lambda b: accepted & ~b.fired.any() & (b.trips < len(fractions)), sample, start)


def _changed(old: Array, new: Array) -> Array:
    return (old != 0) & (old * new <= 0)


def _bisect(signs: Callable[[Array], Array], start: _Bracket) -> _Bracket:
    def middle(b: _Bracket) -> Array:
        return b.left + (b.right - b.left) / 2

    def halve(b: _Bracket) -> _Bracket:
        t = middle(b)
        fired = _changed(b.sides, signs(t))
        past = fired.any()
        left, right = np.where(past, b.left, t), np.where(past, t, b.right)
        return _Bracket(b.trips + 1, left, right, b.sides, np.where(past, fired, b.fired))

    def wide(b: _Bracket) -> Array:
        return b.fired.any() & (b.trips < _BISECTIONS) & (b.left < middle(b)) & (middle(b) < b.right)

    return while_loop(wide, halve, start._replace(trips=np.int64(0)))


def land(f: Field, conditions: Sequence[Field], crossing: Crossing, t: Array, u: Array) -> tuple[Array, Array]:
    """The same time and state, but moving with the root when the trajectory moves.

    By the implicit function theorem, a change dg of the condition moves the root by -dg / (dg/dt). Each such
    correction, along a step of length zero, makes one more order of derivative exact, up to that of the step. The
    step starts before the root, because f may jump there.
    """
    solver, start = RK4(), crossing.u + (u - stop_gradient(u))

    def condition(delay: Array, moved: Array) -> Array:
        return np.stack([g(crossing.t + delay, start + moved) for g in conditions])[np.argmax(crossing.fired)]

    def along(slope: Array, delay: Array) -> Array:
        return condition(delay, delay.astype(u.dtype) * slope)

    def correct(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        delay = state[0]
        slope = solver.step(f, crossing.t, start, delay, start, np.True_, u.size)[0].slope
        rate = stop_gradient(grad(functools.partial(along, slope))(np.float64(0)))
        residual = along(slope, delay)
        return delay - on_values(scale)(residual - stop_gradient(residual), 1 / rate), delay.astype(u.dtype) * slope

    delay, moved = fori_loop(0, solver.order + 1, correct, (np.float64(0), np.zeros_like(u)))
    return t + delay, u + moved
