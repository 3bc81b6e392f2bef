"""The switches in f, as events.

Between two of them f runs with its switches locked, so every step sees a smooth function. A step is cut where a
switch calls for another mode. The state does not jump there, but its derivative does: a trajectory that reaches the
switch later has followed the old f for longer.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flatgrad.ad import asarray, fori_loop, stop_gradient, while_loop
from flatgrad.ad.extension import UNREACHED, Array, Switches
from flatgrad.ode.control import smallest_step
from flatgrad.ode.crossings import Bracket, Read, cut_at, locate
from flatgrad.ode.dense import FALSE, TimeStep, some
from flatgrad.ode.schedule import TimeWindow

_NODES = (1 - np.cos(np.pi * np.arange(5) / 4)) / 2  # Chebyshev's, and the weights that give the coefficient of T_4
_WEIGHTS = np.array([1, -2, 2, -2, 1]) / 8
_RESOLVED = 0.003  # the part of a residual that this coefficient may be; about 2 radians of a sine
_CROWDED = 1e-6  # flips of one switch chatter if they are this close, relative to the time since t0
_MOST_CHATTER = 6
_SAME_SURFACE = 1e-4


class Modes(NamedTuple):
    """For each switch: its mode, when it last flipped, and how many times in a row it did so at once."""

    values: Array
    flipped_at: Array
    chatter: Array

    @property
    def watched(self) -> Array:
        """A switch that chatters, as in a sliding mode, is let go for the rest of the solve."""
        return self.chatter < _MOST_CHATTER


class Flip(NamedTuple):
    """The modes that were called for where a step was cut, and the last point before that."""

    is_due: Array
    called: Array
    t: Array
    u: Array


def first_modes(switches: Switches, t: Array, u: Array) -> Modes:
    n = switches.size
    values = switches.read(t, u, np.zeros(n), np.zeros(n, bool)).modes
    return Modes(values, np.full(n, -np.inf), np.zeros(n, np.int64))


@dataclass(frozen=True)
class Locks:
    """The switches during one stretch."""

    switches: Switches
    modes: Modes
    window: TimeWindow

    def field(self, t: Array, u: Array, is_loose: Array = FALSE) -> Array:
        """f. A locked branch may be undefined past its jump, as a square root is; steps there are taken loose."""
        return self.switches(self.window.confine(t), u, self.modes.values, self.modes.watched & ~is_loose)

    def residuals(self, t: Array, u: Array) -> Array:
        return self.switches.read(self.window.confine(t), u, self.modes.values, self.modes.watched).residuals

    def called(self, t: Array, u: Array) -> Array:
        return self.switches.read(self.window.confine(t), u, self.modes.values, self.modes.watched).modes

    def differs(self, called: Array) -> Array:
        values = self.modes.values
        return self.modes.watched & (np.abs(called - values) > UNREACHED) & (called % 1 == 0) & (values != UNREACHED)

    def roughness(self, step: TimeStep) -> Array:
        """Above 1 if the step is too long for a residual, whose jumps could then fall between the samples. The locks
        hide those from the solver's own estimate."""
        step = stop_gradient(step)

        def sample(i: int, found: tuple[Array, Array]) -> tuple[Array, Array]:
            t = step.t + asarray(_NODES)[i] * step.h
            residuals = stop_gradient(self.residuals(t, step.at(t)))
            return found[0] + asarray(_WEIGHTS)[i] * residuals, np.maximum(found[1], np.abs(residuals))

        zeros = np.zeros(self.switches.size)
        coefficient, largest = fori_loop(0, len(_NODES), sample, (zeros, zeros))
        noise = 100 * np.finfo(step.u.dtype).eps * (np.max(np.abs(step.u)) + np.abs(step.t))
        ratio = np.abs(coefficient) / (_RESOLVED * largest + noise)
        return np.max(np.where(self.modes.watched & (ratio == ratio), ratio, 0.0))

    def cut(self, step: TimeStep, end: Array, u_end: Array, accepted: Array) -> tuple[Flip, Array, Array]:
        """The first flip in an accepted step, and the time and state at which the step now ends."""
        frozen, last, u_last = stop_gradient((step, end, u_end))

        def state(t: Array) -> Array:
            return np.where(t == last, u_last, frozen.at(t))

        def changed(_: Array, called: Array) -> Array:
            return self.differs(called)

        def residual(t: Array) -> Array:
            return stop_gradient(self.residuals(t, state(t))[np.argmax(found.fired)])

        found = locate(lambda t: self.called(t, state(t)), changed, self.modes.values, frozen, last, accepted)
        right = _past_the_surface(residual, found, last)
        called = self.called(right, state(right))
        holds = self.differs(called)[np.argmax(found.fired)]
        found = found._replace(right=np.where(holds, right, found.right), after=np.where(holds, called, found.after))
        flip = Flip(some(found.fired), found.after, found.left, frozen.at(found.left))
        return flip, *cut_at(step, found, end, u_end)

    def after_effect(self, t: Array, old: Array, new: Array) -> Modes:
        """The modes once an effect has changed the state. A flip that was already due stays so."""
        return self.modes._replace(values=self._following(self.modes.values, self.called(t, old), t, new))

    def after_flip(self, flip: Flip, t: Array, u: Array, rate: Array, elapsed: Array) -> Modes:
        """The first switch that differs flips, with those on the same surface. Any others get events of their own."""
        modes, fired = self.modes, self.differs(flip.called)
        first = np.argmax(fired)
        flips = np.arange(fired.size) == first
        if fired.size > 1:
            surfaces = self.switches.surfaces(self.window.confine(flip.t), flip.u, rate, modes.values, modes.watched)
            flips = flips | (fired & (np.abs(surfaces - surfaces[first]) <= _SAME_SURFACE * np.abs(surfaces)))
        values = self._following(np.where(flips, flip.called, modes.values), self.called(t, u), t, u)
        at_once = t - modes.flipped_at <= _CROWDED * elapsed
        chatter = np.where(flips, np.where(at_once, modes.chatter + 1, 0), modes.chatter)
        return Modes(values, np.where(flips, t, modes.flipped_at), chatter)

    def _following(self, values: Array, seen: Array, t: Array, u: Array) -> Array:
        """The values, except for the switches that no longer call for what was seen, as their operands have jumped."""
        called = self.switches.read(self.window.confine(t), u, values, self.modes.watched, seen).modes
        return np.where(called == seen, values, called)


def _past_the_surface(residual: Read, found: Bracket, end: Array) -> Array:
    """A time at which the residual has moved on from the root. Bisection tends to hit the root exactly, where neither
    ``u < 1`` nor ``u > 1`` holds, and a state that is locked like that might never leave."""
    at_root = residual(found.right)
    is_exact = found.fired.any() & (at_root % 1 == 0)  # a residual jumps at a whole number

    def is_short(gap: Array) -> Array:
        t = found.right + gap
        return is_exact & (t < end) & (residual(np.minimum(t, end)) == at_root)

    gap = while_loop(is_short, lambda gap: 4 * gap, np.maximum(found.right - found.left, smallest_step(end) / 4))
    return np.where(is_exact & (found.right + gap < end), found.right + gap, found.right)
