"""Treats the switches in f (see ad/extension/kinds.py) as events.

Within a segment f runs with its switches locked, so every step sees a smooth function. A step is cut where the operands
of a switch give another mode, and the switch then *flips*. The state does not jump there, but its derivative does: a
trajectory that reaches the switch later has followed the old f for longer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flatgrad.ad import asarray, cond, fori_loop, stop_gradient, while_loop
from flatgrad.ad.extension import UNREACHED, Array, Reading, Switches
from flatgrad.ode.control import Controller, smallest_step
from flatgrad.ode.crossings import EventBracket, Read, cut_at, locate
from flatgrad.ode.dense import FALSE, TimeStep, some
from flatgrad.ode.jump_detection import JumpDetector
from flatgrad.ode.schedule import TimeWindow
from flatgrad.ode.sliding import Sides, Slide, on_one_side

_NODES = (1 - np.cos(np.pi * np.arange(5) / 4)) / 2  # Chebyshev nodes; _WEIGHTS gives the coefficient of T_4
_WEIGHTS = np.array([1, -2, 2, -2, 1]) / 8
_RESOLVED = 0.003  # the limit on that coefficient, relative to the residual; about 2 radians of a sine
_CHATTER_GAP = 1e-6  # two flips of one switch are chatter if this close, relative to t - t0
_MOST_CHATTER, _DORMANT, _UNLOCKED = 6, 7, 8  # the last two are states, stored in place of the count
_SAME_SURFACE = 1e-4


class Modes(NamedTuple):
    """For each switch: its mode, the time of its last flip, and its number of consecutive chattering flips. ``slide``
    is None in a solve that does not follow sliding modes."""

    values: Array
    flipped_at: Array
    chatter: Array
    slide: Slide | None

    @property
    def active(self) -> Array:
        """The switches that are locked and treated as events."""
        return self.chatter < _MOST_CHATTER

    @property
    def released(self) -> Array:
        """The switches that have chattered, and are left to step control for the rest of the solve."""
        return self.chatter == _MOST_CHATTER

    @property
    def dormant(self) -> Array:
        """The switches that are left to step control until a jump of f is detected at one of them."""
        return self.chatter == _DORMANT


class Flip(NamedTuple):
    """The modes that the operands give where a step was cut, and the last point before the cut."""

    is_due: Array
    requested: Array
    t: Array
    u: Array


def first_modes(switches: Switches, t: Array, u: Array, may_slide: bool) -> Modes:
    values = switches.free(t, u).modes
    if may_slide:
        values = on_one_side(switches, values, t, u)
    chatter = np.where(switches.initially_active, 0, np.where(switches.lockable, _DORMANT, _UNLOCKED))
    return Modes(values, np.full(switches.size, -np.inf), chatter, Slide.nowhere(values) if may_slide else None)


@dataclass(frozen=True)
class JumpMonitor:
    """Checks each step of one segment for jumps at the switches that are not events. A jump counts if it could change
    the state by a tenth of the tolerance over the ``span``."""

    switches: Switches
    modes: Modes
    window: TimeWindow
    controller: Controller
    span: Array
    make_error: Callable[..., Exception]
    direction: Array

    def inspect(self, step: TimeStep, end: Array, accepted: Array) -> tuple[Array, Array | None]:
        """A mask of the switches with a jump that cannot become an event, and whether the step must be retried because
        a dormant switch has jumped."""
        switches, control = self.switches, self.controller
        step, end, span = stop_gradient((step, end, self.span))

        def point(fraction: Array) -> tuple[Array, Array]:
            t = step.t + fraction * (end - step.t)
            return self.window.confine(t), step.at(t)

        floor = (control.atol + control.rtol * np.abs(step.u)) * (0.1 / span).astype(step.u.dtype)
        detector = JumpDetector(switches, self.modes.values, self.modes.active, 0.1 * np.min(control.rtol))
        missed = detector.missed(point, accepted, np.tile(floor, 1 + switches.has_kinks))
        if not (switches.lockable & ~switches.initially_active).any():
            return missed, None
        must_retry = some(missed & self.modes.dormant)
        return missed & ~must_retry, must_retry

    def guard_derivative(self, t: Array, u: Array, missed: Array) -> Array:
        return self.switches.guard_derivative(self.direction * t, u, missed, self.make_error)


@dataclass(frozen=True)
class Locks:
    """The locked switches during one segment."""

    switches: Switches
    modes: Modes
    window: TimeWindow

    def field(self, t: Array, u: Array, is_unlocked: Array = FALSE) -> Array:
        """f with the locks. A locked branch may be undefined past its switch, as a square root is, so a step that meets
        NaN is retried with ``is_unlocked``."""
        f = self.switches(self.window.confine(t), u, self.modes.values, self.modes.active & ~is_unlocked)
        if (slide := self.modes.slide) is None:
            return f
        return cond(slide.is_on, lambda: self._sides(t, u, f).blend(), lambda: f)

    def _read(self, t: Array, u: Array, values: Array | None = None) -> Reading:
        values = self.modes.values if values is None else values
        return self.switches.read(self.window.confine(t), u, values, self.modes.active)

    def _sides(self, t: Array, u: Array, f: Array | None = None) -> Sides:
        assert self.modes.slide
        return self.modes.slide.sides(self._read, self.modes.values, t, u, f)

    def residuals(self, t: Array, u: Array) -> Array:
        """The residual of each switch. During a slide, that of the surface vanishes where the solution leaves it."""
        found = self._read(t, u).residuals
        if (slide := self.modes.slide) is None:
            return found
        return cond(slide.is_on, lambda: np.where(slide.surface, self._sides(t, u).exit_residual, found), lambda: found)

    def requested(self, t: Array, u: Array) -> Array:
        """The modes that the switches would take at this point without their locks."""
        found, values = self._read(t, u).modes, self.modes.values
        if (slide := self.modes.slide) is None:
            return found
        return cond(slide.surface.any(), lambda: slide.requested(found, values, self._sides(t, u)), lambda: found)

    def differs(self, requested: Array) -> Array:
        """A mask of the active switches whose requested mode is not their locked one."""
        values = self.modes.values
        is_reached = (requested != UNREACHED) & np.isfinite(requested) & (values != UNREACHED)
        return self.modes.active & (np.abs(requested - values) > UNREACHED) & is_reached

    def roughness(self, step: TimeStep) -> Array:
        """An error norm that exceeds 1 if the step is too long to resolve a residual, whose roots could then fall
        between the samples. The locks hide this from the solver's own error estimate."""
        step = stop_gradient(step)

        def sample(i: int, found: tuple[Array, Array]) -> tuple[Array, Array]:
            t = step.t + asarray(_NODES)[i] * step.h
            residuals = stop_gradient(self.residuals(t, step.at(t)))
            return found[0] + asarray(_WEIGHTS)[i] * residuals, np.maximum(found[1], np.abs(residuals))

        zeros = np.zeros(self.switches.size)
        coefficient, largest = fori_loop(0, len(_NODES) * self.modes.active.any(), sample, (zeros, zeros))
        noise = 100 * np.finfo(step.u.dtype).eps * (np.max(np.abs(step.u)) + np.abs(step.t))
        ratio = np.abs(coefficient) / (_RESOLVED * largest + noise)
        return np.max(np.where(self.modes.active & (ratio == ratio), ratio, 0.0))

    def cut(self, step: TimeStep, end: Array, u_end: Array, accepted: Array) -> tuple[Flip, Array, Array]:
        """The first flip in an accepted step, and the time and state at which the step now ends."""
        frozen, last, u_last = stop_gradient((step, end, u_end))

        def state(t: Array) -> Array:
            return np.where(t == last, u_last, frozen.at(t))

        def changed(_: Array, requested: Array) -> Array:
            return self.differs(requested)

        def residual(t: Array) -> Array:
            return stop_gradient(self.residuals(t, state(t))[np.argmax(found.fired)])

        is_due = accepted & self.modes.active.any()
        found = locate(lambda t: self.requested(t, state(t)), changed, self.modes.values, frozen, last, is_due)
        left, right = _off_the_surface(residual, found, frozen.t, last)
        requested = self.requested(right, state(right))
        holds = self.differs(requested)[np.argmax(found.fired)]
        found = found._replace(right=np.where(holds, right, found.right), after=np.where(holds, requested, found.after))
        flip = Flip(some(found.fired), found.after, left, frozen.at(left))
        return flip, *cut_at(step, found, end, u_end)

    def activated(self, t: Array, u: Array) -> Modes:
        """The modes with every dormant switch made an event."""
        modes = self.modes
        values = np.where(modes.dormant, self._read(t, u).modes, modes.values)
        return modes._replace(values=values, chatter=np.where(modes.dormant, 0, modes.chatter))

    def after_effect(self, t: Array, old: Array, new: Array) -> Modes:
        """The modes after an effect has changed the state from ``old`` to ``new``. A pending flip stays pending."""
        before = self._read(t, old)
        modes = self.modes._replace(values=self._following(self.modes.values, before.modes, t, new))
        return self._settled(modes, before, t, new, FALSE) if modes.slide else modes

    def after_flip(self, flip: Flip, t: Array, u: Array, rate: Array, elapsed: Array) -> Modes:
        """The modes after a flip. The first switch that differs flips, together with those on the same surface. Any
        others get events of their own."""
        modes, fired = self.modes, self.differs(flip.requested)
        first = np.argmax(fired)
        flips = np.arange(fired.size) == first
        if fired.size > 1:
            surfaces = self.switches.surfaces(self.window.confine(flip.t), flip.u, rate, modes.values, modes.active)
            flips = flips | (fired & (np.abs(surfaces - surfaces[first]) <= _SAME_SURFACE * np.abs(surfaces)))
        leaves = modes.slide.is_on & modes.slide.surface[first] if modes.slide else FALSE
        before, flips = self._read(t, u), flips & ~leaves
        if modes.slide:
            flips = flips & ~(modes.slide.is_on & modes.slide.surface)
        values = self._following(np.where(flips, flip.requested, modes.values), before.modes, t, u)
        at_once = t - modes.flipped_at <= _CHATTER_GAP * elapsed
        chatter = np.where(flips, np.where(at_once, modes.chatter + 1, 0), modes.chatter)
        new = Modes(values, np.where(flips, t, modes.flipped_at), chatter, modes.slide)
        if modes.slide is None:
            return new
        new = self._settled(new, before, t, u, leaves)
        assert new.slide
        slide = new.slide.after_flip(self._read, modes.values, new.values, flips, t, u, elapsed)
        return new._replace(slide=slide)

    def _settled(self, modes: Modes, before: Reading, t: Array, u: Array, must_leave: Array) -> Modes:
        assert modes.slide
        values, slide = stop_gradient(modes.slide.settled(self._read, modes.values, before, t, u, must_leave))
        return modes._replace(values=values, slide=slide)

    def _following(self, values: Array, seen: Array, t: Array, u: Array) -> Array:
        """``values``, updated for the switches whose operands have jumped, so that their mode is no longer ``seen``."""
        requested = self.switches.read(self.window.confine(t), u, values, self.modes.active, seen).modes
        return np.where(requested == seen, values, requested)


def _off_the_surface(residual: Read, found: EventBracket, start: Array, end: Array) -> Array:
    """The ends of the bracket, each moved outwards within the step until the residual is off its root. Bisection tends
    to hit the root exactly, where neither ``u < 1`` nor ``u > 1`` holds, and ``u == 1`` may select a third branch of
    f."""
    least = np.maximum(found.right - found.left, smallest_step(end) / 4)

    def move(side: int, ends: Array) -> Array:
        t, sign = ends[side], 2.0 * side - 1
        at_root = residual(t)

        def is_inside(gap: Array) -> Array:
            # Jumps lie at integer residuals.
            return (at_root % 1 == 0) & (start < t + sign * gap) & (t + sign * gap < end)

        def is_short(gap: Array) -> Array:
            return is_inside(gap) & (residual(np.clip(t + sign * gap, start, end)) == at_root)

        gap = while_loop(is_short, lambda gap: 4 * gap, least)
        ends[side] = np.where(is_inside(gap), t + sign * gap, t)
        return ends

    return fori_loop(0, 2 * found.fired.any(), move, np.stack([found.left, found.right]))
