"""``solve``: from the user's arguments to a Solution."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad import asarray, stop_gradient
from flatgrad.ad.core import state
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.numpy.boundary import on_any_device
from flatgrad.ad.transforms import debug
from flatgrad.ode import interpolating
from flatgrad.ode.adjoints import DiscreteAdjoint, InterpolatingAdjoint
from flatgrad.ode.audit import Audit, audited
from flatgrad.ode.control import Controller, FixedSteps, Pace
from flatgrad.ode.crossings import ContinuousCallback
from flatgrad.ode.dense import Array, Saved
from flatgrad.ode.errors import RUNNING, failure
from flatgrad.ode.problem import Problem, as_scalar, as_times
from flatgrad.ode.schedule import PresetTimeCallback, Schedule
from flatgrad.ode.segments import Segments
from flatgrad.ode.solvers import Solver, Tsit5
from flatgrad.ode.stepping import Progress, Stepper

Callback = PresetTimeCallback | ContinuousCallback
Adjoint = DiscreteAdjoint | InterpolatingAdjoint
_RTOL, _ATOL = 1e-3, 1e-6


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


@on_any_device
def solve(
    f: Callable[[Any, Any, Any], Any],
    u0: Any,
    tspan: Any,
    p: Any = None,
    *,
    solver: Solver = Tsit5(),  # noqa: B008
    saveat: Any = None,
    rtol: Any = _RTOL,
    atol: Any = _ATOL,
    dt0: Any = None,
    dtmax: Any = None,
    tstops: Any = (),
    max_steps: Any = 100_000,
    callbacks: Callback | Sequence[Callback] = (),
    adjoint: Adjoint = DiscreteAdjoint(),  # noqa: B008
    throw: bool = True,
) -> Solution:
    """Solve du/dt = ``f(t, u, p)`` from ``u0``, an array or ComponentArray, over ``tspan = (t0, t1)``.

    ``saveat`` lists the times to save, in the direction of the solve; by default only the end is saved. Each step's
    error is held below ``atol + rtol * abs(u)``. ``dt0`` is the size of the first step and ``dtmax`` the largest.
    Steps end at ``tstops``, where ``f`` may jump. A failure raises SolveError, or with ``throw=False`` clears ``ok``.
    Derivatives reach ``u0``, ``p``, every time, and whatever ``f`` and the callbacks close over.

    >>> solve(lambda t, u, rate: -rate * u, [1.0, 2.0], (0, 1), 0.5, saveat=[0.5, 1]).u.round(4)
    array([[0.7788, 1.5576],
           [0.6065, 1.2131]])
    """
    presets, watched = _sorted_callbacks(callbacks)
    _require_instances(solver, adjoint)
    with np.errstate(all="ignore"):  # a trial step may leave the domain of f, and is then tried again
        problem = Problem(f, u0, tspan, p)
        if not any(callback.terminate for callback in watched):
            debug.check(np.isfinite(problem.t1), "t1 is infinite, but no ContinuousCallback has terminate=True")
        controller = _controller(problem, solver, rtol, atol, dt0, dtmax)
        asked = _asked_times(problem, saveat)
        limit = _positive(max_steps, "max_steps")
        stepper = Stepper(problem.field, solver, controller, limit, problem.u0.size, _save_times(problem, asked))
        report = functools.partial(_report, f"{user_line()}: the", throw)
        segments = Segments(
            problem, stepper, _advance(problem, adjoint, report), Schedule(problem, presets, tstops), watched
        )
        run = functools.partial(_run, segments, dt0, saveat is None)
        discrete = isinstance(adjoint, DiscreteAdjoint)
        if state.traces and solver.error is not None and getattr(adjoint, "check", True):
            rows, u, t, status, stats = audited(run, controller.atol, reverse=discrete)
        else:
            rows, u, t, status, stats = run(None)[0]
        t_end, ok = problem.direction * t, status == RUNNING
        report("solve", status, t_end)
        times = np.where(ok, t_end, asked) if saveat is None else asked.astype(np.float64)
        return Solution(times, problem.restore(rows[: len(times)]), t_end, problem.restore(u), ok, stats)


def _sorted_callbacks(callbacks: Any) -> tuple[list[PresetTimeCallback], list[ContinuousCallback]]:
    given = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
    for callback in given:
        if not isinstance(callback, Callback):
            raise TypeError(f"callbacks: expected a PresetTimeCallback or ContinuousCallback, found {callback!r}")
    return [c for c in given if isinstance(c, PresetTimeCallback)], [
        c for c in given if isinstance(c, ContinuousCallback)
    ]


def _require_instances(solver: Any, adjoint: Any) -> None:
    if not isinstance(solver, Solver):
        raise TypeError(f"solver: expected ode.Tsit5(), ode.RK4() or ode.Rodas4(), found {solver!r}")
    if not isinstance(adjoint, Adjoint):
        raise TypeError(f"adjoint: expected ode.DiscreteAdjoint() or ode.InterpolatingAdjoint(), found {adjoint!r}")


def _positive(given: Any, name: str) -> Array:
    value = stop_gradient(as_scalar(given, name))
    debug.check(value > 0, f"{name} must be positive, whichever way time runs, not {{}}", value)
    return value


def _controller(problem: Problem, solver: Solver, rtol: Any, atol: Any, dt0: Any, dtmax: Any) -> Controller:
    if solver.error is None and dt0 is None:
        raise ValueError(f"{solver} takes steps of a fixed size; give that size as dt0")
    if solver.error is None and (rtol is not _RTOL or atol is not _ATOL):
        raise ValueError(f"{solver} has no error control, so it cannot honour rtol or atol; dt0 sets its accuracy")
    relative, absolute = problem.tolerance(rtol, "rtol"), problem.tolerance(atol, "atol")
    debug.check(relative + absolute > 0, "rtol and atol cannot both be zero")
    largest = np.float64(np.inf) if dtmax is None else _positive(dtmax, "dtmax")
    return (FixedSteps if solver.error is None else Controller)(solver.order, relative, absolute, largest)


def _asked_times(problem: Problem, saveat: Any) -> Array:
    if saveat is None:
        return (problem.direction * problem.t1)[None]
    if not asarray(saveat).shape:
        raise ValueError("saveat: expected a vector of times, found one number; write [t], or np.arange for a grid")
    return as_times(saveat, "saveat")


def _save_times(problem: Problem, asked: Array) -> Array:
    times = problem.snapped(asked)
    span = (problem.direction * problem.t0, problem.direction * problem.t1)
    inside = (times >= problem.t0) & (times <= problem.t1)
    padding = "; to pad a batch, repeat the span's end and mask those rows"
    debug.check(inside, "saveat holds {}, which is outside the span ({}, {})" + padding, asked, *span)
    message = "saveat must be sorted in the direction of the solve, but {} comes after {}" + padding
    debug.check(times[1:] >= times[:-1], message, asked[1:], asked[:-1])
    return asarray(times if times.size else problem.t1[None])


def _report(prefix: str, throw: bool, what: str, status: Array, t: Array) -> None:
    if throw:
        debug.check_with(status == RUNNING, functools.partial(failure, f"{prefix} {what}"), status, t)


def _advance(problem: Problem, adjoint: Adjoint, report: Callable[..., None]) -> Callable[..., Progress]:
    trip = None
    if isinstance(adjoint, InterpolatingAdjoint):
        trip = functools.partial(interpolating.trip, problem.direction, functools.partial(report, "adjoint solve"))
    return functools.partial(Stepper.advance, trip=trip, policy=adjoint.checkpoint)


def _run(segments: Segments, dt0: Any, only_end: bool, audit: Audit | None) -> tuple[Any, Audit | None]:
    problem, stepper = segments.problem, segments.stepper
    t0, u0, controller = problem.t0, problem.u0, stepper.controller
    dt = controller.first_step(stepper.f, t0, u0, problem.t1 - t0) if dt0 is None else _positive(dt0, "dt0")
    assert stepper.save_times is not None
    saved = Saved(np.full_like(u0, np.nan, shape=(len(stepper.save_times), u0.size)), np.int64(0))
    start = Progress(t0, u0, Pace(np.minimum(dt, controller.dtmax)), np.zeros_like(u0), saved=saved, audit=audit)
    course = segments.run(start)
    end = course.progress
    assert end.saved
    rows = np.where(course.terminated, course.before, end.saved.rows) if only_end else end.saved.rows
    stats = {"accepted": end.accepted[()], "rejected": end.rejected[()], "events": course.events[()]}
    audit = end.audit and end.audit._replace(doubtful=end.audit.doubtful & (end.status == RUNNING))
    return (rows, end.u, end.t, end.status, stats), audit
