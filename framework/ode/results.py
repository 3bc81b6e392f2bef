"""The results of a solve."""

from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad import asarray, stop_gradient, vmap
from flatgrad.ad.extension import Array, ArrayLike, check, on_any_device
from flatgrad.ode.dense import KeptSteps
from flatgrad.ode.layout import StateLayout
from flatgrad.ode.problem import as_real, rounding


class Solution(NamedTuple):
    """The result of ``ode.solve`` or ``sde.solve``: a named tuple, and so a tree.

    Attributes:
        t: The saved times, float64 of shape ``(saves,)``.
        u: The saved states: a tree like ``u0`` whose arrays have the shape ``(saves, ...)``. A row that the solve did
            not reach is NaN.
        t_end: The time at which the solve ended.
        u_end: The state at ``t_end``, after every callback.
        ok: False if the solve failed at ``t_end``, which only ``throw=False`` allows.
        stats: A dict with the numbers of ``"accepted"`` and ``"rejected"`` steps and of ``"events"``.

    Examples:
        >>> solution = fg.ode.solve(lambda t, u, p: -u, [1.0, 2.0], (0, 1), saveat=[0, 0.5, 1])
        >>> solution.u.shape, float(solution.t_end), bool(solution.ok)
        ((3, 2), 1.0, True)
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
    """The stored steps of a solve. ``t0``, ``t1`` and ``reached`` are in the solver's time, which is the user's time
    multiplied by ``direction``. ``continuous`` is None if the state may jump between two steps."""

    pieces: KeptSteps
    direction: Array
    t0: Array
    t1: Array
    reached: Array
    continuous: Array | None = None


class DenseSolution(NamedTuple):
    """The result of ``solve(..., dense=True)``: the fields of a ``Solution``, and callable at any time in the span.

    Attributes:
        t: The saved times, float64 of shape ``(saves,)``.
        u: The saved states, with time first.
        t_end: The time at which the solve ended.
        u_end: The state at ``t_end``, after every callback.
        ok: False if the solve failed at ``t_end``.
        stats: A dict with the numbers of ``"accepted"`` and ``"rejected"`` steps and of ``"events"``.
        interpolant: The stored steps. Their layout is private.

    Examples:
        >>> solution = fg.ode.solve(lambda t, u, p: -u, 1.0, (0, 2), dense=True)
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
        """Interpolate the solution, with derivatives with respect to ``t`` too.

        Args:
            t: Times inside the span, of any shape and in any order.

        Returns:
            A tree like ``u0`` whose arrays have the shape ``(*t.shape, ...)``. A time that the solve did not reach
            gives NaN.

        Raises:
            ValueError: If a time is outside the span, or if this is a batch of solutions from ``vmap``.
        """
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
