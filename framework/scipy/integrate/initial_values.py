"""Initial value problems, by flatgrad's own solvers of the same kinds as SciPy's."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import scipy.integrate
from scipy.optimize import OptimizeResult

from flatgrad import ode
from flatgrad.ad import asarray
from flatgrad.ad.core.types import Params
from flatgrad.ad.extension import Array, ArrayLike, as_written, selected
from flatgrad.ode.layout import StateLayout
from flatgrad.ode.problem import Span, UserFunction
from flatgrad.ode.solvers import Rosenbrock, Solver
from flatgrad.scipy.dispatch import overrides, refuse_option

_SOLVERS: dict[str, Solver] = {
    **dict.fromkeys(["RK23", "RK45"], ode.Tsit5()),
    "DOP853": ode.Dop853(),
    **dict.fromkeys(["Radau", "BDF", "LSODA"], ode.Rodas4()),
}
_MOST_STEPS = 10**7  # SciPy has no limit
_ODEINT_TOLERANCE = 1.49012e-8


class IvpInterpolant(NamedTuple):
    """The traced counterpart of SciPy's ``OdeSolution``."""

    solution: ode.DenseSolution
    t_min: Array
    t_max: Array

    def __call__(self, t: ArrayLike) -> Array:
        return self.solution(t).T


def _vector(y0: ArrayLike, least: int) -> Array:
    start = asarray(y0)
    if not least <= start.ndim <= 1:
        raise ValueError("`y0` must be 1-dimensional.")
    return start.astype(np.complex128 if start.dtype.kind == "c" else np.float64).reshape(-1)


def _slope(result: ArrayLike, y: Array) -> Array:
    slope = asarray(result)
    return np.broadcast_to(slope.reshape(-1), y.shape)


class _Event(ode.ContinuousCallback):
    fires_at_start = True


def _callback(event: UserFunction, args: Sequence[object]) -> ode.ContinuousCallback:
    terminal, direction = getattr(event, "terminal", False), getattr(event, "direction", 0)
    if terminal not in (None, False, True):
        refuse_option("integrate.solve_ivp", f"an event whose terminal is {terminal!r}")

    def condition(t: Array, y: Array, _: None) -> Array:
        return 1.0 * asarray(as_written(event)(t, y, *args))

    return _Event(condition, terminate=bool(terminal), direction=int(np.sign(direction)))


@overrides(scipy.integrate.solve_ivp, ignores="jac jac_sparsity lband uband min_step")
def solve_ivp(
    fun: UserFunction,
    t_span: Span,
    y0: ArrayLike,
    method: str | type = "RK45",
    t_eval: ArrayLike | None = None,
    dense_output: bool = False,
    events: UserFunction | Sequence[UserFunction] | None = None,
    vectorized: bool = False,
    args: Sequence[object] | None = None,
    rtol: ArrayLike = 1e-3,
    atol: ArrayLike = 1e-6,
    first_step: ArrayLike | None = None,
    max_step: ArrayLike | None = None,
) -> OptimizeResult:
    """Fields whose length depends on the steps or the events are arrays of run-time length."""
    solver = _SOLVERS.get(method if isinstance(method, str) else method.__name__)
    if solver is None:
        refuse_option("integrate.solve_ivp", f"method={method!r}")
    extra = () if args is None else tuple(args)
    callbacks = [_callback(event, extra) for event in ([events] if callable(events) else events or [])]

    def f(t: Array, y: Array, _: None) -> Array:
        return _slope(as_written(fun)(t, y[:, None] if vectorized else y, *extra), y)

    keeps_steps = bool(dense_output or callbacks or t_eval is None)
    options: Params = {"rtol": rtol, "atol": atol, "dt0": first_step, "dtmax": max_step, "dense": keeps_steps}
    solution = ode.solve(
        f, _vector(y0, 1), t_span, solver=solver, saveat=t_eval, callbacks=callbacks, max_steps=_MOST_STEPS, **options
    )
    result = OptimizeResult(t=solution.t, y=solution.u.T, sol=None, t_events=None, y_events=None, success=True)
    result.update(_counts(solver, solution.stats), status=0, message="The solver reached the end of the interval.")
    if isinstance(solution, ode.DenseSolution):
        result.update(_from_steps(solution, callbacks, t_eval is None, events is not None))
        ends = [asarray(t_span[0], np.float64), solution.t_end]
        result.sol = IvpInterpolant(solution, np.minimum(*ends), np.maximum(*ends)) if dense_output else None
    return result


def _counts(solver: Solver, stats: dict[str, Array]) -> dict[str, Array]:
    steps, is_implicit = stats["accepted"] + stats["rejected"], isinstance(solver, Rosenbrock)
    factored = steps * int(is_implicit)
    return {"nfev": steps * (len(solver.c) + (1 if is_implicit else -1)), "njev": factored, "nlu": factored}


def _from_steps(
    solution: ode.DenseSolution, callbacks: Sequence[ode.ContinuousCallback], all_steps: bool, has_events: bool
) -> dict[str, object]:
    """The result's fields that come from the step boundaries. An event lies at the end of its step."""
    steps, direction = solution.interpolant.pieces, solution.interpolant.direction
    count, capacity = steps.taken, len(steps.ends)
    is_start = np.arange(capacity + 1) < count
    t = np.where(is_start, direction * np.concatenate([steps.times[:, 0], [0]]), solution.t_end)
    starts = StateLayout(solution.u_end).restore(np.concatenate([steps.vectors[:, 0], steps.vectors[:1, 0]]))
    y = np.where(is_start[:, None], asarray(cast(Array, starts)), solution.u_end)
    fired = [steps.fired[:, j] for j in range(len(callbacks))]
    found: dict[str, object] = {}
    if has_events:
        found.update(t_events=[selected(t[1:], own) for own in fired], y_events=[selected(y[1:], own) for own in fired])
    terminal = [own.any() for own, callback in zip(fired, callbacks, strict=True) if callback.terminate]
    if terminal:
        status = functools.reduce(np.logical_or, terminal).astype(np.int64)
        found.update(status=status, message="The solver reached the end of the interval or a terminal event.")
    if all_steps:
        found.update(_first(count + 1, t, y))
    elif terminal:
        saved = np.sum(direction * solution.t <= direction * solution.t_end)
        found.update(_first(saved, solution.t, solution.u))
    return found


def _first(count: Array, t: Array, y: Array) -> dict[str, Array]:
    return {"t": selected(t, slice(count)), "y": selected(y.T, (slice(None), slice(count)))}


@overrides(scipy.integrate.odeint, ignores="Dfun col_deriv ml mu hmin ixpr mxstep mxhnil mxordn mxords printmessg")
def odeint(
    func: UserFunction,
    y0: ArrayLike,
    t: ArrayLike,
    args: Sequence[object] = (),
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    tcrit: ArrayLike | None = None,
    h0: float = 0.0,
    hmax: float = 0.0,
    tfirst: bool = False,
) -> Array:
    """LSODA handles stiff problems automatically, so this always uses the stiff solver."""

    def f(time: Array, y: Array, _: None) -> Array:
        slope = asarray(as_written(func)(*((time, y) if tfirst else (y, time)), *args))
        if slope.size != y.size:
            raise RuntimeError(f"func returns {slope.size} values, but y0 has {y.size}")
        return slope.reshape(-1)

    times, start = asarray(t, np.float64), _vector(y0, 0)
    if not times.size:
        return np.zeros((0, len(start)))
    options: Params = {
        "rtol": _ODEINT_TOLERANCE if rtol is None else rtol,
        "atol": _ODEINT_TOLERANCE if atol is None else atol,
        "tstops": () if tcrit is None else tcrit,
        "dt0": abs(h0) or None,
        "dtmax": hmax or None,
    }
    span = (times[0], times[-1])
    return ode.solve(f, start, span, solver=ode.Rodas4(), saveat=times, max_steps=_MOST_STEPS, **options).u
