"""State-dependent events: locating them inside a step, and differentiating their times."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from flatgrad.ad import asarray, fori_loop, grad, stop_gradient, while_loop
from flatgrad.ad.extension import UNREACHED, Array, Switches, ignoring_ties, strong_product
from flatgrad.ode.dense import TRUE, ZERO, TimeStep, scalar
from flatgrad.ode.problem import UserFunction
from flatgrad.ode.solvers import RK4
from flatgrad.ode.system import Field, System

_SAMPLES = 8  # per step, so that a condition that changes sign and changes back is seldom missed
_BISECTIONS = 64


@dataclass(frozen=True)
class ContinuousCallback:
    """An event that fires where a function of the time and the state changes sign.

    The condition is sampled at eighths of each step, and its root is found by bisection. The time of the event is
    differentiated by the implicit function theorem.

    Args:
        condition: ``condition(t, u, p)``, which returns a real scalar.
        affect: ``affect(t, u, p)``, which returns the new state or edits ``u`` in place. None leaves the state alone.
        terminate: Whether the solve ends at the event.
        direction: 1 to fire only where the condition rises through zero as the solve proceeds, -1 only where it falls,
            and 0 for both.

    Examples:
        >>> landing = fg.ode.ContinuousCallback(lambda t, u, p: u[0], terminate=True)
        >>> fall = fg.ode.solve(lambda t, u, p: [u[1], -4.0], [8.0, 0.0], (0, 10), callbacks=[landing])
        >>> round(float(fall.t_end), 9)
        2.0
    """

    condition: UserFunction
    affect: UserFunction | None = None
    terminate: bool = False
    direction: int = 0
    fires_at_start: ClassVar[bool] = False  # whether a zero at t0 fires if the condition leaves it in ``direction``

    def __post_init__(self) -> None:
        if not callable(self.condition) or not (self.affect is None or callable(self.affect)):
            raise TypeError("ContinuousCallback takes the functions condition(t, u, p) and affect(t, u, p)")
        if self.direction not in (-1, 0, 1):
            raise ValueError(f"direction must be 1 (rising), -1 (falling) or 0 (either), not {self.direction!r}")


class Crossing(NamedTuple):
    """Which conditions have just changed sign, and the last point before they did."""

    fired: Array
    t: Array
    u: Array


class EventBracket(NamedTuple):
    """Two times, and the readings ``before`` and ``after`` at them. If any has ``fired``, the times enclose the first
    change."""

    left: Array
    right: Array
    before: Array
    after: Array
    fired: Array
    iterations: Array = ZERO


Read = Callable[[Array], Array]  # the readings at a time: signs of conditions, or modes of switches
Changed = Callable[[Array, Array], Array]  # which entries have fired between two readings


def blind_fraction(dtype: np.dtype) -> float:
    """The fraction of a step after which a condition that starts at its root is clear of rounding error."""
    return float(np.finfo(dtype).eps) ** 0.5


def locate(read: Read, changed: Changed, start: Array, step: TimeStep, end: Array, accepted: Array) -> EventBracket:
    """Bracket the first change of the readings from ``start`` in an accepted step, by sampling and then bisection, to
    the rounding error of the time."""
    fractions = asarray(np.array([0, blind_fraction(step.u.dtype), *np.linspace(0, 1, _SAMPLES + 1)[1:]]))

    def sample(old: EventBracket) -> EventBracket:
        t = np.where(
            old.iterations == len(fractions) - 1, end, np.minimum(step.t + fractions[old.iterations] * step.h, end)
        )
        new = read(t)
        return EventBracket(old.right, t, old.after, new, changed(old.after, new), old.iterations + 1)

    def middle(b: EventBracket) -> Array:
        return b.left + (b.right - b.left) / 2

    def halve(b: EventBracket) -> EventBracket:
        t = middle(b)
        new = read(t)
        fired = changed(b.before, new)
        past = fired.any()
        left, right = np.where(past, b.left, t), np.where(past, t, b.right)
        return EventBracket(
            left, right, b.before, np.where(past, new, b.after), np.where(past, fired, b.fired), b.iterations + 1
        )

    def wide(b: EventBracket) -> Array:
        return b.fired.any() & (b.iterations < _BISECTIONS) & (b.left < middle(b)) & (middle(b) < b.right)

    first = EventBracket(step.t, step.t, start, start, np.zeros(len(start), bool))
    found = while_loop(lambda b: accepted & ~b.fired.any() & (b.iterations < len(fractions)), sample, first)
    return while_loop(wide, halve, found._replace(iterations=ZERO))


def cut_at(step: TimeStep, found: EventBracket, end: Array, u_end: Array) -> tuple[Array, Array]:
    """The time and state at which the step ends: just past the root, if anything has fired. That time is a constant
    until ``approach`` gives it a derivative."""
    crossed = found.fired.any()
    u_cut = step.at(found.right)
    u_cut = u_cut + np.where(found.right < end, 0, stop_gradient(u_end - u_cut))  # exactly the state that was read
    return np.where(crossed, found.right, end), np.where(crossed, u_cut, u_end)


@dataclass(frozen=True)
class CrossingFinder:
    """The conditions of the ContinuousCallbacks. Each is ignored before its time in ``ignored_until``, so that it does
    not fire again at the root where the solve restarts."""

    conditions: Sequence[Field]
    directions: Array
    ignored_until: Array
    fire_at_start: np.ndarray

    def cut(self, step: TimeStep, end: Array, u_end: Array, accepted: Array) -> tuple[Crossing, Array, Array]:
        """The first crossing in an accepted step, and the time and state at which the step now ends."""
        frozen, last, u_last = stop_gradient((step, end, u_end))

        def signs(t: Array) -> Array:
            times = np.minimum(np.maximum(self.ignored_until, t), last)
            pairs = zip(self.conditions, times, strict=True)
            values = np.stack([g(s, np.where(s == last, u_last, frozen.at(s))) for g, s in pairs])
            return np.sign(stop_gradient(values))

        def changed(old: Array, new: Array) -> Array:
            return (old != 0) & (old * new <= 0) & (old * self.directions <= 0)

        start = np.zeros(len(self.conditions))
        if self.fire_at_start.any():
            is_on_root, after = (
                self.fire_at_start & (self.ignored_until == -np.inf) & (signs(frozen.t) == 0),
                signs(last),
            )
            start = np.where(is_on_root, -np.where(after == 0, np.where(self.directions < 0, -1, 1), after), start)
        found = locate(signs, changed, start, frozen, last, accepted)
        return Crossing(found.fired, found.left, frozen.at(found.left)), *cut_at(step, found, end, u_end)


def through_switches(condition: Field, switches: Switches, before: Crossing, t: Array, u: Array) -> tuple[Field, Array]:
    """Handle a condition that jumps across zero at one of its own switches.

    Returns the function whose root defines the event, which is then the residual of that switch, and a mask of the
    switches that have changed but have no residual.
    """
    old, new = (switches.free(*stop_gradient(point)).modes for point in ((before.t, before.u), (t, u)))
    changed = (old != new) & (old != UNREACHED) & (new != UNREACHED)
    flipped = changed & switches.lockable

    def surface(t: Array, u: Array) -> Array:
        residuals = switches.read(t, u, old, switches.lockable).residuals
        return np.where(flipped.any(), residuals[np.argmax(flipped)], condition(t, u))

    return surface, changed & ~flipped.any()


def mean_rate(rate: Field, t: Array, u: Array, delay: Array) -> Array:
    """The mean du/dt over an RK4 step whose length ``delay`` is zero, or nearly, but has derivatives."""
    return RK4().step(System(rate, u.size), t, u, delay, u, TRUE).step.slope


def approach(rate: Field, condition: Field, t: Array, u: Array) -> tuple[Array, Array]:
    """The delay from a point just before a root until that root, and the mean du/dt on the way.

    The value of the delay is zero; its derivatives are those of the root's time. By the implicit function theorem, a
    change dg of the condition moves the root by -dg / (dg/dt). Each such Newton correction, along a step of length
    zero, makes one more order of derivative exact, up to the order of the step. The step starts before the root,
    because f may jump there.
    """

    @ignoring_ties()
    def along(slope: Array, delay: Array) -> Array:
        return condition(t + delay, u + delay.astype(u.dtype) * slope)

    def correct(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        delay = state[0]
        slope = mean_rate(rate, t, u, delay)
        speed = stop_gradient(grad(functools.partial(along, slope))(scalar(0.0)))
        residual = along(slope, delay)
        return delay - strong_product(residual - stop_gradient(residual), 1 / speed), slope

    return fori_loop(0, RK4.order, correct, (scalar(0.0), np.zeros_like(u)))


def moving_with(point: Array, u: Array) -> Array:
    """The value of ``point`` with the derivatives of the nearby state ``u``."""
    return point + (u - stop_gradient(u))
