"""Filippov sliding modes.

Where f points at a switching surface from both sides, the solution stays on it, and follows the convex combination of
the two sides that is tangent to it. It leaves as soon as one side points away. One surface is followed at a time.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from flatgrad.ad import cond, grad, stop_gradient
from flatgrad.ad.extension import Array, Reading, Switches
from flatgrad.ode.dense import FALSE, ZERO, scalar, some

Read = Callable[[Array, Array, Array], Reading]  # takes a time, a state and the modes
_NEAR = 1e-6  # a switch is on the surface if it would be reached within this fraction of t - t0


class Sides(NamedTuple):
    """f on the current side of a surface and on the other side. ``push`` and ``other_push`` are the rates at which each
    moves the state towards the opposite side."""

    f: Array
    other_f: Array
    push: Array
    other_push: Array

    @property
    def holds(self) -> Array:
        return (self.push > 0) & (self.other_push > 0)

    @property
    def exit_residual(self) -> Array:
        """The residual of a slide: a smooth function that vanishes where the solution leaves the surface."""
        return self.push * self.other_push

    def blend(self) -> Array:
        """Filippov's vector field."""
        return self.f + (self.push / (self.push + self.other_push)).astype(self.f.dtype) * (self.other_f - self.f)


class Slide(NamedTuple):
    """The sliding state. ``surface`` masks the switches of the surface that the solution is on or has last left, and
    ``other`` has their modes on its other side. The residual of switch ``first``, times ``sign``, grows towards that
    side."""

    surface: Array
    other: Array
    first: Array = ZERO
    sign: Array = scalar(1.0)
    is_on: Array = FALSE

    @classmethod
    def nowhere(cls, values: Array) -> "Slide":
        return cls(np.zeros(values.shape, bool), values)

    def sides(self, read: Read, values: Array, t: Array, u: Array, f: Array | None = None) -> Sides:
        by_time, by_state = grad(lambda t, u: read(t, u, values).residuals[self.first], (0, 1))(t, u)
        own = read(t, u, values).result if f is None else f
        other = read(t, u, np.where(self.surface, self.other, values)).result
        return Sides(own, other, self.sign * (by_time + by_state @ own), -self.sign * (by_time + by_state @ other))

    def requested(self, found: Array, values: Array, sides: Sides) -> Array:
        """The modes to take, given those ``found`` from the operands. The state drifts off the surface by the local
        error, so its side is ignored while it slides and while it moves away from the surface."""
        stays = np.where(self.is_on, sides.holds, (found == self.other) & (sides.push <= 0))
        return np.where(self.surface, np.where(stays, values, np.where(self.is_on, self.other, found)), found)

    def settled(
        self, read: Read, values: Array, before: Reading, t: Array, u: Array, must_leave: Array
    ) -> tuple[Array, "Slide"]:
        """The modes and the slide after an event, which may have moved the surface or the state, or ended the slide."""

        def anew() -> tuple[Array, Slide]:
            now, sides = read(t, u, values), self.sides(read, values, t, u)
            is_apart = now.residuals[self.first] != before.residuals[self.first]
            is_on = self.is_on & sides.holds & ~must_leave & ~is_apart
            crosses = self.is_on & ~is_on & (sides.push > sides.other_push)
            own, other = np.where(crosses, self.other, values), np.where(crosses, values, self.other)
            slide = Slide(self.surface & ~is_apart, other, self.first, np.where(crosses, -self.sign, self.sign), is_on)
            return np.where(self.surface, np.where(is_apart, now.modes, own), values), slide

        return cond(self.surface.any(), anew, lambda: (values, self))

    def after_flip(
        self, read: Read, old: Array, new: Array, flips: Array, t: Array, u: Array, elapsed: Array
    ) -> "Slide":
        """Begin a slide if the new modes push the state back, and all the switches that changed are on this surface."""
        found = Slide(old != new, old, cast(Array, np.argmax(flips)))
        sides = found.sides(read, new, t, u)
        distances = np.abs(read(t, u, old).residuals) + np.abs(read(t, u, new).residuals)
        near = _NEAR * elapsed * np.abs(sides.push + sides.other_push)
        begins = (
            flips.any() & ~self.is_on & (sides.exit_residual > 0) & ~some(found.surface & ~flips & (distances > near))
        )
        past = self._replace(surface=self.surface & ~some(self.surface & flips))
        found = found._replace(sign=np.sign(sides.push), is_on=begins)
        return Slide._make(np.where(begins, a, b) for a, b in zip(found, past, strict=True))


def on_one_side(switches: Switches, values: Array, t: Array, u: Array) -> Array:
    """The initial modes. A state may start exactly on a surface, as where ``sign`` is 0. If both sides push towards the
    surface, it is put on one side and so begins to slide, as any perturbation of it would."""
    limits = np.finfo(u.dtype)
    nudge = (16 * limits.eps * np.abs(u) + np.sqrt(limits.tiny)) * np.linspace(1, 2, u.size, dtype=u.dtype)
    above, below = (stop_gradient(switches.free(t, u + sign * nudge)) for sign in (1, -1))
    differs = switches.initially_active & (above.modes != below.modes)

    def read(t: Array, u: Array, modes: Array) -> Reading:
        return switches.read(t, u, modes, switches.initially_active)

    def chosen() -> Array:
        first, distances = cast(Array, np.argmax(differs)), np.maximum(abs(above.residuals), abs(below.residuals))
        surface = differs & (distances == distances[first])
        slide = Slide(surface, below.modes, first, np.sign(below.residuals[first] - above.residuals[first]))
        own = np.where(surface, above.modes, values)
        return np.where(slide.sides(read, own, t, u).holds, own, values)

    return cond(differs.any(), chosen, lambda: values)
