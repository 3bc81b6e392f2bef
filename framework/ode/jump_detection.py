"""Detects jumps of f at the switches that are not treated as events.

Where such a switch changes its mode within a step, the interval is halved until f is linear on it to within a
tolerance. At a kink that soon happens. A difference that remains at the resolution of the time is a jump.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flatgrad.ad import asarray, fori_loop, stop_gradient, while_loop
from flatgrad.ad.extension import Array, Switches
from flatgrad.ode.dense import ZERO, scalar, some

Point = Callable[[Array], tuple[Array, Array]]  # maps a fraction of a step to the time and the state
_INNER = 0.382  # the inner sample is off centre, so that equal jumps on its two sides do not cancel
# A jump is compared with the change of f over this many rounding errors on each side, to tell it from a steep slope..
_NEIGHBOURS = 1000
_MOST_ITERATIONS = 100_000


class _Sweep(NamedTuple):
    """The carry of the search. The step is still to be checked from the fraction ``left`` on, next over ``width``.
    ``size`` is the largest magnitude of f so far."""

    left: Array
    width: Array
    size: Array
    missed: Array
    iterations: Array = ZERO


@dataclass(frozen=True)
class JumpDetector:
    """A jump counts if it exceeds ``rtol`` times f. The ``held`` switches stay locked in ``modes``."""

    switches: Switches
    modes: Array
    held: Array
    rtol: Array | float

    def missed(self, point: Point, is_due: Array, floor: Array | float = 0.0) -> Array:
        """A mask of the switches at which f jumps by more than ``floor`` along a step. The search ends at the first one
        that depends on the state, since that affects every derivative."""
        unlocked = self.switches.movable & ~self.held
        (t0, u0), (t1, u1) = stop_gradient((point(scalar(0.0)), point(scalar(1.0))))
        eps, nothing = np.finfo(u0.dtype).eps, np.zeros(self.switches.size, bool)
        of_state = np.where(some(u1 != u0), np.max(np.abs(u0)) / np.max(np.abs(u1 - u0)), 0)
        rounding = np.fmin(eps * (1 + of_state + np.abs(t1) / (t1 - t0)), 1 / _NEIGHBOURS)  # as a fraction of the step

        def read(fraction: Array) -> tuple[Array, Array]:
            return self.switches.frozen(*point(fraction), self.modes, self.held)[:2]

        def look(now: _Sweep) -> _Sweep:
            width, is_finest = np.minimum(now.width, 1 - now.left), now.width <= rounding
            near = _NEIGHBOURS * rounding
            fractions = asarray(now.left + np.stack([0 * width, _INNER * width, width, -near, width + near]))

            def sample(i: int, rows: tuple[Array, Array]) -> tuple[Array, Array]:
                rows[0][i], rows[1][i] = read(fractions[i])
                return rows

            blank = np.zeros_like(now.size, shape=(5, now.size.size)), np.zeros_like(width, shape=(5, nothing.size))
            f, modes = fori_loop(0, np.where(is_finest, 5, 3), sample, blank)
            size = np.fmax(now.size, np.fmax(np.abs(f[0]), np.abs(f[2])))
            limit = (self.rtol + eps**0.4) * size + 100 * eps * np.max(size) + floor
            changed = unlocked & ((modes[0] != modes[1]) | (modes[1] != modes[2]))
            is_nonlinear = some(~(np.abs(f[1] - f[0] - _INNER * (f[2] - f[0])) <= _INNER * limit))
            narrow, wide = np.abs(f[2] - f[0]), np.abs(f[4] - f[3])
            narrow = np.where(np.isnan(narrow), wide, narrow)  # x / abs(x) is NaN exactly at the switch
            jumps = is_finest & some(narrow > np.fmax(limit, wide / 4))
            halves = changed.any() & is_nonlinear & ~is_finest
            missed = now.missed | (changed & (jumps | (now.iterations >= _MOST_ITERATIONS)))
            left = np.where(halves, now.left, now.left + width)
            return _Sweep(left, np.where(halves, width / 2, 2 * now.width), size, missed, now.iterations + 1)

        def goes_on(now: _Sweep) -> Array:
            return (now.left < 1) & ~some(now.missed & self.switches.on_state)

        (f0, before), after = read(scalar(0.0)), read(scalar(1.0))[1]
        left = np.where(is_due & some(unlocked & (before != after)) & np.isfinite(u1).all(), 0.0, 1.0)
        return while_loop(goes_on, look, _Sweep(left, scalar(1.0), np.zeros_like(f0), nothing)).missed
