"""The solution inside one step, and the rows that are saved from it."""

from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad import fori_loop
from flatgrad.ad.core import is_concrete, state
from flatgrad.ad.numpy.boundary import to_value

Array = Any


class TimeStep(NamedTuple):
    """u(t + θh) = u + θh (slope + (1 - θ) Σ_j bends[j] θ^j).

    This form meets both ends exactly, and keeps its derivative with respect to the times when h is 0.
    """

    t: Array
    h: Array
    u: Array
    slope: Array
    bends: tuple[Array, ...]

    def fraction(self, t: Array) -> Array:
        return ((t - self.t) / np.where(self.h == 0, 1.0, self.h)).astype(self.u.dtype)

    def at(self, t: Array) -> Array:
        theta, bend = self.fraction(t), self.bends[-1]
        for lower in self.bends[-2::-1]:
            bend = lower + theta * bend
        return self.u + (t - self.t).astype(self.u.dtype) * (self.slope + (1 - theta) * bend)

    def rate(self, theta: Array) -> Array:
        """du/dt at the fraction ``theta`` of the step."""
        terms = (theta**j * (j + 1 - (j + 2) * theta) * bend for j, bend in enumerate(self.bends))
        return sum(terms, self.slope)


class Saved(NamedTuple):
    """A row for each save time, of which the first ``filled`` have been written."""

    rows: Array
    filled: Array

    def extended(self, times: Array, step: TimeStep, end: Array, accepted: Array) -> "Saved":
        """With the rows whose times an accepted step has reached."""

        def write(i: Array, rows: Array) -> Array:
            rows[i] = step.at(times[i])
            return rows

        filled = np.where(accepted, np.searchsorted(times, end, side="right"), self.filled)
        if state.stage is None and is_concrete(to_value(filled)):  # where fori_loop would copy all the rows
            for i in range(self.filled, filled):
                write(i, self.rows)
            return Saved(self.rows, filled)
        return Saved(fori_loop(self.filled, filled, write, self.rows), filled)
