"""``solve``: from the user's arguments to a Solution."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn, TypedDict, Unpack, overload

import numpy as np

from flatgrad.ad import TraceError, stop_gradient
from flatgrad.ad.extension import (
    Array,
    ArrayLike,
    RecordedField,
    Shape,
    Switches,
    Tree,
    by_order,
    check,
    check_with,
    is_tracing,
    on_any_device,
    probed,
    record_field,
    user_line,
    without_decisions,
)
from flatgrad.ode import interpolating
from flatgrad.ode.adjoints import DiscreteAdjoint, InterpolatingAdjoint
from flatgrad.ode.control import Controller, ControllerState, FixedSteps
from flatgrad.ode.crossings import ContinuousCallback
from flatgrad.ode.dense import TRUE, ZERO, KeptSteps, Saved, scalar
from flatgrad.ode.errors import NOT_FINITE, RUNNING, SINGULAR, UNDERFLOW, Warner, failure, missed_jump
from flatgrad.ode.mass import as_mass
from flatgrad.ode.problem import Problem, Span, UserFunction, as_positive
from flatgrad.ode.results import DenseSolution, Interpolant
from flatgrad.ode.results import Solution as Solution
from flatgrad.ode.schedule import PresetTimeCallback, Schedule
from flatgrad.ode.segments import Segments
from flatgrad.ode.solvers import Rosenbrock, Solver, Tsit5
from flatgrad.ode.stepping import Progress, Stepper
from flatgrad.ode.system import Field, System

Callback = PresetTimeCallback | ContinuousCallback
Adjoint = DiscreteAdjoint | InterpolatingAdjoint
_RTOL, _ATOL = 1e-3, 1e-6
_MAX_CAPACITY, _MIN_CAPACITY, _DENSE_NUMBERS = 4096, 256, 2**22  # for the default capacity of a dense output
_NO_EVENT = (
    "It cannot be an event: the solution slides along it in a way that is not supported, or it lies in a custom rule, "
    "a solver or a loop of unknown length"
)
_CHATTERS = (
    "{} switches back and forth without end, so from there on it is left to step control, and the steps are short. "
    "Smooth the jump, as with tanh"
)


class _Outcome(NamedTuple):
    """What ``solve`` needs from a finished integration. ``released`` says for each source line whether a switch there
    has chattered."""

    rows: Array
    u: Array
    t: Array
    status: Array
    stats: dict[str, Array]
    pieces: KeptSteps | None
    released: dict[str, Array]


class _SolveOptions(TypedDict, total=False):
    solver: Solver
    saveat: ArrayLike | None
    rtol: Tree
    atol: Tree
    dt0: ArrayLike | None
    dtmax: ArrayLike | None
    tstops: ArrayLike
    max_steps: ArrayLike
    callbacks: Callback | Sequence[Callback]
    adjoint: Adjoint
    throw: bool
    mass: Tree


@overload
def solve(f: UserFunction, u0: Tree, tspan: Span, p: Tree = None, **options: Unpack[_SolveOptions]) -> Solution: ...
@overload
def solve(
    f: UserFunction, u0: Tree, tspan: Span, p: Tree = None, *, dense: bool | int, **options: Unpack[_SolveOptions]
) -> Solution | DenseSolution: ...
@on_any_device
def solve(
    f: UserFunction,
    u0: Tree,
    tspan: Span,
    p: Tree = None,
    *,
    solver: Solver = Tsit5(),  # noqa: B008
    saveat: ArrayLike | None = None,
    rtol: Tree = _RTOL,
    atol: Tree = _ATOL,
    dt0: ArrayLike | None = None,
    dtmax: ArrayLike | None = None,
    tstops: ArrayLike = (),
    max_steps: ArrayLike = 100_000,
    callbacks: Callback | Sequence[Callback] = (),
    adjoint: Adjoint = DiscreteAdjoint(),  # noqa: B008
    throw: bool = True,
    dense: bool | int = False,
    mass: Tree = None,
) -> Solution | DenseSolution:
    """Solve the initial value problem du/dt = ``f(t, u, p)``, or M du/dt = ``f(t, u, p)`` with a mass matrix.

    It works under ``jit``, ``vmap`` and both modes of differentiation. Derivatives reach ``u0``, ``p``, every time, and
    whatever ``f`` and the callbacks close over. Jumps in ``f`` are found in its graph and treated as events.

    Args:
        f: The right-hand side ``f(t, u, p)``, which returns a tree like ``u``.
        u0: The initial state: an array or any tree of arrays, real or complex.
        tspan: The pair ``(t0, t1)``. Time may run backwards, and ``t1`` may be infinite if a callback terminates.
        p: Any object, which is passed on to ``f`` and the callbacks.
        solver: ``Tsit5()``, ``Dop853()``, ``RK4()`` or, for stiff problems, ``Rodas4()``.
        saveat: The times to save, of shape ``(saves,)``, sorted in the direction of the solve. By default only the end
            is saved.
        rtol: The relative tolerance, a scalar or a tree like ``u0``. In each step, the root mean square of ``error /
            (atol + rtol * abs(u))`` is at most 1.
        atol: The absolute tolerance, in the same forms.
        dt0: The size of the first step, which by default is estimated. For ``RK4`` it is the size of every step.
        dtmax: The largest step size. Like ``dt0`` it is positive, whichever way time runs.
        tstops: Times at which a step must end. ``f`` may jump there.
        max_steps: The limit on accepted and rejected steps together.
        callbacks: A ``PresetTimeCallback``, a ``ContinuousCallback``, or a list of them.
        adjoint: How gradients are computed: a ``DiscreteAdjoint`` or an ``InterpolatingAdjoint``.
        throw: Whether a failure raises an error. Otherwise it makes the result's ``ok`` false.
        dense: Whether the result can be called at any time. An integer gives the capacity in steps; True reserves
            4,096, or for a large state as few as 256.
        mass: The constant matrix M, for ``Rodas4``. It is a dense or sparse matrix over the flattened state, or a
            diagonal in the form of ``u0``. A singular M makes a DAE, whose index must be 1.

    Returns:
        A ``Solution``, or with ``dense`` a ``DenseSolution``.

    Raises:
        SolveError: If the solve fails and ``throw`` is true, or if a derivative would miss a jump of ``f``.
        TraceError: If the solve is differentiated with ``adjoint.check``, but its functions cannot be recorded.

    Examples:
        >>> fg.ode.solve(lambda t, u, rate: -rate * u, [1.0, 2.0], (0, 1), 0.5, saveat=[0.5, 1]).u.round(4)
        array([[0.7788, 1.5576],
               [0.6065, 1.2131]])
    """
    presets, continuous = _split_callbacks(callbacks)
    _require_compatible(solver, adjoint, dense, mass)
    with np.errstate(all="ignore"):  # a trial step may leave the domain of f, and is then tried again
        problem, warner = Problem(f, u0, tspan, p), Warner()
        if not any(callback.terminate for callback in continuous):
            check(np.isfinite(problem.t1), "t1 is infinite, but no ContinuousCallback has terminate=True")
        controller = _controller(problem, solver, rtol, atol, dt0, dtmax)
        asked = problem.asked_times(saveat)
        matrix = None if mass is None else as_mass(mass, problem.layout)
        line, is_checked = user_line(), is_tracing() and adjoint.check
        field = record_field(problem.field, problem.t0, problem.u0)
        slope: Field = problem.field
        if is_checked:
            slope, adjoint = _checkable(problem, field, solver, adjoint, bool(dense))
        system = System(slope, problem.u0.size, matrix, getattr(solver, "sparse", False))
        stepper = Stepper(system, solver, controller, _setting(max_steps, "max_steps"), problem.save_times(asked))
        report = functools.partial(report_failure, f"{line}: the", throw)
        schedule, advance = Schedule(problem, presets, tstops), _advance(problem, adjoint, report)
        segments = Segments(problem, stepper, advance, schedule, continuous)
        has_effects = bool(presets) or any(callback.affect for callback in continuous)
        if is_checked:
            segments = _checking(segments, adjoint)
        elif has_effects and not is_tracing():  # an effect may change Python state that f reads
            segments = dataclasses.replace(segments, find_again=functools.partial(_plain_switches, problem))
        capacity = _dense_capacity(dense, solver, problem.u0.size)

        @functools.cache
        def integrator(switches: Switches | None) -> Callable[[], _Outcome]:
            run = functools.partial(
                _run, dataclasses.replace(segments, switches=switches), dt0, saveat is None, capacity
            )
            if not is_checked or solver.error is None:
                return functools.partial(run, False)
            refuse = functools.partial(_refuse, line, "its steps can be sized only for the state")
            return functools.partial(probed, run, refuse, reverse=isinstance(adjoint, DiscreteAdjoint))

        end = by_order([integrator(_switches_of(field, order * is_checked)) for order in range(3)])
        for place, is_released in end.released.items():
            warner.when(is_released, _CHATTERS.format(place))
        report("solve", end.status, problem.direction * end.t)
        return _solution(problem, end, asked, saveat is None, not has_effects and mass is None)


def _split_callbacks(given: object) -> tuple[list[PresetTimeCallback], list[ContinuousCallback]]:
    callbacks = list(given) if isinstance(given, list | tuple) else [given]
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise TypeError(f"callbacks: expected a PresetTimeCallback or ContinuousCallback, found {callback!r}")
    presets = [callback for callback in callbacks if isinstance(callback, PresetTimeCallback)]
    return presets, [callback for callback in callbacks if isinstance(callback, ContinuousCallback)]


def _require_compatible(solver: object, adjoint: object, dense: object, mass: Tree) -> None:
    if not isinstance(solver, Solver):
        raise TypeError(f"solver: expected ode.Tsit5(), ode.Dop853(), ode.RK4() or ode.Rodas4(), found {solver!r}")
    if not isinstance(adjoint, Adjoint):
        raise TypeError(f"adjoint: expected ode.DiscreteAdjoint() or ode.InterpolatingAdjoint(), found {adjoint!r}")
    if mass is not None and not isinstance(solver, Rosenbrock):
        raise ValueError(f"{solver} is explicit, so it cannot take a mass matrix; use solver=ode.Rodas4()")
    if not isinstance(dense, int | np.integer) or dense < 0:
        raise TypeError(f"dense: expected True, False or a fixed number of steps, found {dense!r}")
    if dense and isinstance(adjoint, InterpolatingAdjoint):
        raise ValueError(
            "InterpolatingAdjoint must know beforehand at which times the solution is read, so it cannot take "
            "dense=True; list them in saveat, or use DiscreteAdjoint"
        )


def _setting(given: Tree, name: str) -> Array:
    return stop_gradient(as_positive(given, name))


def _controller(problem: Problem, solver: Solver, rtol: Tree, atol: Tree, dt0: Tree, dtmax: Tree) -> Controller:
    if solver.error is None and dt0 is None:
        raise ValueError(f"{solver} takes steps of a fixed size; give that size as dt0")
    if solver.error is None and (rtol is not _RTOL or atol is not _ATOL):
        raise ValueError(f"{solver} has no error control, so it cannot honour rtol or atol; dt0 sets its accuracy")
    relative, absolute = problem.tolerance(rtol, "rtol"), problem.tolerance(atol, "atol")
    check(relative + absolute > 0, "rtol and atol cannot both be zero")
    largest = scalar(np.inf) if dtmax is None else _setting(dtmax, "dtmax")
    kind = FixedSteps if solver.error is None else Controller
    return kind(solver.order, solver.combine, relative, absolute, largest)


def _dense_capacity(dense: bool | int, solver: Solver, size: int) -> int:
    if dense is not True:
        return int(dense)
    return int(np.clip(_DENSE_NUMBERS // (size * (2 + len(solver.interpolation))), _MIN_CAPACITY, _MAX_CAPACITY))


def _switches_of(field: RecordedField | Exception, order: int) -> Switches | None:
    return field.switches(order) if isinstance(field, RecordedField) else None


def _plain_switches(problem: Problem, t: Array, u: Array) -> Switches | None:
    return _switches_of(record_field(problem.field, t, u), 0)


def _refuse(line: str, consequence: str, reason: str) -> NoReturn:
    raise TraceError(
        f"{line} differentiates a solve whose functions cannot be recorded, so that {consequence}: {reason}. If f does "
        "not jump and the steps are well below its time scales, pass adjoint=ode.DiscreteAdjoint(check=False)"
    )


def _checkable(
    problem: Problem, field: RecordedField | Exception, solver: Solver, adjoint: Adjoint, is_dense: bool
) -> tuple[Field, Adjoint]:
    """The right-hand side and the adjoint to use, so that the error of a derivative is controlled. If a custom rule in
    f has no forward mode, the probe cannot run, and only the interpolating adjoint controls that error."""
    if not isinstance(field, RecordedField):
        refuse = functools.partial(_refuse, user_line(), "their jumps cannot be found", str(field))
        return without_decisions(problem.field, refuse), adjoint
    needs_no_probe = solver.error is None or isinstance(adjoint, InterpolatingAdjoint)
    return field, adjoint if needs_no_probe or is_dense or field.has_forward_mode() else InterpolatingAdjoint()


def _checking(segments: Segments, adjoint: Adjoint) -> Segments:
    """The segments with jump detection turned on, in f and in the conditions of the callbacks."""
    problem = segments.problem

    def make_error(line: str, batch_index: Shape, t: float) -> Exception:
        option = f"adjoint=ode.{type(adjoint).__name__}(check=False)"
        return missed_jump("f, its slope or a condition", _NO_EVENT, option, line, batch_index, t)

    conditions = (functools.partial(problem.condition, callback.condition) for callback in segments.continuous)
    found = (record_field(condition, problem.t0, problem.u0) for condition in conditions)
    recorded = {i: condition for i, condition in enumerate(found) if isinstance(condition, RecordedField)}
    return dataclasses.replace(segments, make_error=make_error, recorded=recorded)


def report_failure(prefix: str, throw: bool, what: str, status: Array, t: Array) -> None:
    if throw:
        check_with(status == RUNNING, functools.partial(failure, f"{prefix} {what}"), status, t)


def _advance(problem: Problem, adjoint: Adjoint, report: Callable[..., None]) -> Callable[..., Progress]:
    iteration = None
    if isinstance(adjoint, InterpolatingAdjoint):
        iteration = functools.partial(
            interpolating.iteration, problem.direction, functools.partial(report, "adjoint solve")
        )
    return functools.partial(Stepper.advance, iteration=iteration, policy=adjoint.checkpoint)


def _start(segments: Segments, dt0: Tree, capacity: int) -> Progress:
    problem, stepper = segments.problem, segments.stepper
    t0, system, control = problem.t0, stepper.system, stepper.controller
    u0, status = system.consistent(t0, problem.u0, control.rtol, control.atol)
    dt = control.first_step(system.rough_rate, t0, u0, problem.t1 - t0) if dt0 is None else _setting(dt0, "dt0")
    saved = Saved(np.full_like(u0, np.nan, shape=(len(stepper.save_times), u0.size)), ZERO)
    pieces = (
        KeptSteps.empty(capacity, len(stepper.solver.interpolation), len(segments.continuous), u0) if capacity else None
    )
    controller_state = ControllerState(np.minimum(dt, control.dtmax))
    return Progress(t0, u0, controller_state, np.zeros_like(u0), status=status, saved=saved, pieces=pieces)


def _run(segments: Segments, dt0: Tree, only_end: bool, capacity: int, is_probed: bool) -> _Outcome:
    system = segments.stepper.system.probed() if is_probed else segments.stepper.system
    stepper = dataclasses.replace(segments.stepper, system=system, has_fixed_times=segments.has_fixed_times)
    segments = dataclasses.replace(segments, stepper=stepper)
    state, released = segments.run(_start(segments, dt0, capacity))
    end, status = state.progress, state.progress.status
    assert end.saved
    if system.mass is not None:
        is_stuck = (status == UNDERFLOW) | (status == NOT_FINITE)
        status = np.where(is_stuck & np.isfinite(system.f(end.t, end.u)).all(), SINGULAR, status)
    rows = np.where(state.terminated, state.before, end.saved.rows) if only_end else end.saved.rows
    stats = {"accepted": end.accepted[()], "rejected": end.rejected[()], "events": state.events[()]}
    return _Outcome(rows, end.u, end.t, status, stats, end.pieces, released)


def _solution(
    problem: Problem, end: _Outcome, asked: Array, only_end: bool, is_continuous: bool
) -> Solution | DenseSolution:
    t_end, ok, restore = problem.direction * end.t, end.status == RUNNING, problem.layout.restore
    times = np.where(ok, t_end, asked) if only_end else asked.astype(np.float64)
    solution = Solution(times, restore(end.rows[: len(times)]), t_end, restore(end.u), ok, end.stats)
    if end.pieces is None:
        return solution
    span = (problem.direction, problem.t0, problem.t1, end.t)
    return DenseSolution(*solution, Interpolant(end.pieces, *span, TRUE if is_continuous else None))
