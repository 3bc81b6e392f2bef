"""Dense output: the interpolant of one step, and the two ways to store it, as saved rows or as whole steps."""

from typing import NamedTuple, cast

import numpy as np

from flatgrad.ad import cond, fori_loop
from flatgrad.ad.extension import Array, is_known, seamless


def scalar(number: float) -> Array:
    """A NumPy scalar of the number's kind, which unlike a Python number keeps its dtype in a loop."""
    return np.array(number)[()]


def some(flags: Array) -> Array:
    """``flags.any()``, typed as an Array for the type checker."""
    return cast(Array, flags.any())


TRUE, FALSE, ZERO = scalar(True), scalar(False), scalar(0)


class TimeStep(NamedTuple):
    """The interpolant of one step: u(t + θh) = u + θh (slope + (1 - θ) Σ_j coefficients[j] θ^j).

    This form is exact at both ends, and keeps its derivative with respect to the times when h is 0.
    """

    t: Array
    h: Array
    u: Array
    slope: Array
    coefficients: tuple[Array, ...]

    def fraction(self, t: Array) -> Array:
        return ((t - self.t) / np.where(self.h == 0, 1.0, self.h)).astype(self.u.dtype)

    def at(self, t: Array) -> Array:
        theta, coefficient = self.fraction(t), self.coefficients[-1]
        for lower in self.coefficients[-2::-1]:
            coefficient = lower + theta * coefficient
        return self.u + (t - self.t).astype(self.u.dtype) * (self.slope + (1 - theta) * coefficient)

    def rate(self, theta: Array | float) -> Array:
        """du/dt at the fraction ``theta`` of the step."""
        terms = (theta**j * (j + 1 - (j + 2) * theta) * coefficient for j, coefficient in enumerate(self.coefficients))
        return sum(terms, self.slope)


class Saved(NamedTuple):
    """A row for each save time, of which the first ``filled`` have been written."""

    rows: Array
    filled: Array

    def extended(self, times: Array, step: TimeStep, end: Array, accepted: Array) -> "Saved":
        """Write the rows whose save times the step has reached, if it was accepted."""

        def write(i: int, rows: Array) -> Array:
            rows[i] = step.at(times[i])
            return rows

        filled = np.where(accepted, np.searchsorted(times, end, side="right"), self.filled)
        if is_known(filled):  # in plain Python, because fori_loop would copy all the rows
            for i in range(self.filled, filled):
                write(i, self.rows)
            return Saved(self.rows, filled)
        if len(times) == 1:
            return Saved(cond(filled > self.filled, lambda rows: write(0, rows), lambda rows: rows, self.rows), filled)
        return Saved(fori_loop(self.filled, filled, write, self.rows), filled)


class KeptSteps(NamedTuple):
    """Buffers that hold the first ``taken`` accepted steps. For each step, ``times`` has t and h, ``ends`` the time up
    to which it is valid, ``vectors`` u, the slope and the interpolation coefficients, and ``fired`` a flag for each
    ContinuousCallback that ended it."""

    times: Array
    ends: Array
    vectors: Array
    fired: Array
    taken: Array

    @classmethod
    def empty(cls, capacity: int, coefficients: int, callbacks: int, u: Array) -> "KeptSteps":
        vectors = np.zeros_like(u, shape=(capacity, 2 + coefficients, u.size))
        times = np.zeros_like(u, np.float64, shape=(capacity, 2))
        fired = np.zeros_like(u, bool, shape=(capacity, callbacks))
        return cls(times, np.full_like(times, np.inf, shape=capacity), vectors, fired, ZERO)

    def extended(self, step: TimeStep, end: Array, fired: Array | None, accepted: Array) -> "KeptSteps":
        """Append the step, if it was accepted. ``taken`` keeps counting past the capacity."""

        def write(i: int, pieces: KeptSteps) -> KeptSteps:
            pieces.times[i] = np.stack([step.t, step.h])
            pieces.ends[i] = end
            pieces.vectors[i] = np.stack([step.u, step.slope, *step.coefficients])
            if fired is not None:
                pieces.fired[i] = fired
            return pieces

        taken = self.taken + accepted
        written = np.minimum(taken, len(self.ends))
        if is_known(taken):
            for i in range(self.taken, written):
                write(i, self)
            return self._replace(taken=taken)
        return fori_loop(self.taken, written, write, self)._replace(taken=taken)

    def at(self, t: Array, is_continuous: bool) -> Array:
        """The state at one time. At the time of an event, it is the state before the effect."""
        ends, place = (seamless(self.ends), seamless(t)) if is_continuous else (self.ends, t)
        i = np.clip(np.searchsorted(ends, place), 0, np.clip(self.taken, 1, len(self.ends)) - 1)
        start, h = self.times[i]
        u, slope, *coefficients = self.vectors[i]
        return TimeStep(start, h, u, slope, tuple(coefficients)).at(t)
