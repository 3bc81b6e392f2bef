"""What a solve gives."""

from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad import asarray, stop_gradient, vmap
from flatgrad.ad.extension import Array, ArrayLike, check, on_any_device
from flatgrad.ode.dense import KeptSteps
from flatgrad.ode.layout import StateLayout
from flatgrad.ode.problem import as_real, rounding


class Solution(NamedTuple):
    """The states ``u``, of shape ``(saves, *state)``, at the float64 times ``t``; a row that was not reached is NaN.

    ``t_end`` and ``u_end`` are where the solve ended, after every callback. ``ok`` is false if it failed there.
    ``stats`` counts the ``"accepted"`` and ``"rejected"`` steps and the ``"events"``.
    """

    t: Array
    u: Any
    t_end: Array
    u_end: Any
    ok: Array
    stats: dict[str, Array]

    def __call__(self, t: ArrayLike) -> Any:
        raise TypeError("this solution holds only its saved rows; solve an ODE with dense=True to call it")


class Interpolant(NamedTuple):
    """The steps, over the solver's times from ``t0`` to ``t1``, which are the user's times ``direction``.
    ``continuous`` is None if the state may jump between two of them."""

    pieces: KeptSteps
    direction: Array
    t0: Array
    t1: Array
    reached: Array
    continuous: Array | None = None


class DenseSolution(NamedTuple):
    """A Solution that can be called: ``solution(t)`` is the state at any times in the span, with their axes first.

    >>> from flatgrad import ode
    >>> solution = ode.solve(lambda t, u, p: -u, 1.0, (0, 2), dense=True)
    >>> solution([1.5, 0.5]).round(3)
    array([0.223, 0.607])
    """

    t: Array
    u: Any
    t_end: Array
    u_end: Any
    ok: Array
    stats: dict[str, Array]
    interpolant: Interpolant

    def __call__(self, t: ArrayLike) -> Any:
        if self.t_end.shape:
            raise ValueError("this is a batch of solutions; call each, as in vmap(lambda one: one(t))(solutions)")
        return StateLayout(self.u_end).restore(_interpolate(self.interpolant, t))


@on_any_device
def _interpolate(interpolant: Interpolant, t: ArrayLike) -> Array:
    pieces, direction, t0, t1, reached, continuous = interpolant
    given = as_real(t, "t")
    times = direction * given.astype(np.float64)
    slack = 4 * rounding(given) * np.abs(stop_gradient(times))
    inside = (times >= t0 - slack) & (times <= t1 + slack)
    check(
        inside,
        "the solution is called at {}, which is outside its span ({}, {})",
        given,
        direction * t0,
        direction * t1,
    )

    def at(time: Array) -> Array:
        return KeptSteps._make(map(asarray, pieces)).at(time, continuous is not None)

    states = vmap(at)(times.reshape(-1)).reshape(*times.shape, pieces.vectors.shape[-1]) if times.shape else at(times)
    return np.where((stop_gradient(times) <= reached + slack)[..., None], states, np.nan)
