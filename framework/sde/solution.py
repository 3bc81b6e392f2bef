"""``solve``: from the user's arguments to a Solution."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import numpy as np

from flatgrad.ad import TraceError, asarray, cond, fori_loop, scan, stop_gradient
from flatgrad.ad.extension import (
    Array,
    ArrayLike,
    Policy,
    RecordedField,
    Shape,
    Switches,
    Tree,
    by_order,
    check_with,
    in_batch,
    is_tracing,
    on_any_device,
    on_derivative,
    user_line,
    without_decisions,
)
from flatgrad.ad.extension import check as require
from flatgrad.ode.dense import TRUE, ZERO
from flatgrad.ode.errors import SolveError, missed_jump
from flatgrad.ode.jump_detection import JumpDetector
from flatgrad.ode.problem import Problem, Span, UserFunction, as_positive
from flatgrad.ode.results import Solution
from flatgrad.sde.brownian import LEVELS, brownian
from flatgrad.sde.equations import Noise, StochasticSystem
from flatgrad.sde.solvers import EulerMaruyama, Milstein, StochasticSolver

_ROUNDING = 1e-9  # a time within this fraction of a step from a grid point counts as on it
_NEGLIGIBLE = 1e-4  # a relative jump of this size is far below the error of the steps
_MOST_STEPS = 2 ** (LEVELS - 6)  # so that truncating the Brownian path removes under 1% of a step's variance


class _PathState(NamedTuple):
    """The state after ``steps`` steps, the Brownian path there, and the last time at which the state was finite."""

    steps: Array
    u: Array
    w: Array
    reached: Array


@dataclass(frozen=True)
class _Grid:
    """The times t0 + k dt, of which the last is t1."""

    t0: Array
    t1: Array
    dt: Array
    slack: Array  # in steps

    def steps_to(self, t: Array) -> Array:
        steps = np.floor((t - self.t0) / self.dt + self.slack)
        return np.where(t >= self.t1, np.ceil((self.t1 - self.t0) / self.dt - self.slack), steps).astype(np.int64)

    def time(self, steps: Array) -> Array:
        t = self.t0 + steps * self.dt
        return np.where(t < self.t1 - self.slack * self.dt, t, self.t1)

    def fraction(self, t: Array) -> Array:
        return (t - self.t0) / np.where(self.t1 > self.t0, self.t1 - self.t0, 1.0)


@on_any_device
def solve(
    drift: UserFunction,
    diffusion: UserFunction,
    u0: Tree,
    tspan: Span,
    p: Tree = None,
    *,
    key: Array,
    dt: ArrayLike,
    solver: StochasticSolver = EulerMaruyama(),  # noqa: B008
    noise: Noise = "diagonal",
    saveat: ArrayLike | None = None,
    checkpoint: Policy | None = None,
    throw: bool = True,
    check: bool = True,
) -> Solution:
    """Solve du = ``drift(t, u, p)`` dt + ``diffusion(t, u, p)`` dW along one Brownian path, with fixed steps.

    A key and a span define the path, whatever ``dt``, ``saveat`` and the solver are. Pathwise derivatives reach ``u0``,
    ``p`` and whatever the functions close over. For many paths, ``vmap`` over keys.

    Args:
        drift: ``drift(t, u, p)``, which returns a tree like ``u``.
        diffusion: ``diffusion(t, u, p)``, which returns a tree like ``u`` or a scalar. With general noise, each array
            has one more axis, last, for the Brownian motions.
        u0: The initial state: an array or any tree of arrays, real or complex.
        tspan: The pair ``(t0, t1)``, finite and increasing.
        p: Any object, which is passed on to both functions.
        key: A key from ``flatgrad.random``.
        dt: The step size. The last step ends at ``t1``.
        solver: ``EulerMaruyama()`` or ``Milstein()`` for an Itô equation, or ``Heun()`` for a Stratonovich one.
        noise: ``"diagonal"`` for a Brownian motion per element of the state, ``"scalar"`` for one that all share, or
            ``"general"`` for a diffusion matrix.
        saveat: The sorted times to save, of shape ``(saves,)``. By default only the end is saved.
        checkpoint: A checkpoint policy, ``Periodic(every)`` or ``Binomial(states)``, for the steps between two saves.
        throw: Whether a state that is not finite raises an error. Otherwise it makes the result's ``ok`` false.
        check: Whether a derivative raises an error if the path crosses a jump that moves with the inputs.

    Returns:
        An ``ode.Solution``.

    Raises:
        SolveError: If the state is not finite and ``throw`` is true, or if a derivative would miss a jump.
        TraceError: If the solve is differentiated with respect to ``tspan``, ``dt`` or ``saveat``.

    Examples:
        >>> def end(dt):
        ...     key = fg.random.key(0)
        ...     return fg.sde.solve(lambda t, u, p: 0.0, lambda t, u, p: 1.0, 0.0, (0, 1), key=key, dt=dt).u_end
        >>> bool(np.isclose(end(0.5), end(0.1)))  # the same path
        True
    """
    if not isinstance(solver, StochasticSolver):
        raise TypeError(f"solver: expected sde.EulerMaruyama(), sde.Milstein() or sde.Heun(), found {solver!r}")
    if isinstance(solver, Milstein) and noise == "general":
        raise ValueError("Milstein needs Lévy areas for general noise; use sde.EulerMaruyama() or sde.Heun()")
    with np.errstate(all="ignore"):
        problem, line = Problem(drift, u0, tspan, p, "sde.solve"), user_line()
        require((problem.direction > 0) & np.isfinite(problem.t1), "an SDE runs forwards in time, to a finite t1")
        asked = problem.asked_times(saveat)
        times = (problem.t0, problem.t1, as_positive(dt, "dt"), problem.save_times(asked), asked)
        t0, t1, step, saves, asked = on_derivative(times, functools.partial(_refuse_times, line))
        require(t1 - t0 <= _MOST_STEPS * step, f"dt is {{}}, which makes more than {_MOST_STEPS} steps", step)
        precision = max(problem.rounding, np.finfo(np.result_type(asarray(dt).dtype, 1.0)).eps)
        grid = _Grid(t0, t1, step, np.clip(4 * precision * (t1 - t0) / step, _ROUNDING, 0.1))
        system = StochasticSystem(problem, diffusion, noise)
        field = system.record() if check and is_tracing() else None
        solver_step: Callable[..., Array] = solver.step
        if isinstance(field, Exception):
            solver_step = without_decisions(solver.step, functools.partial(_refuse_opaque, line, str(field)))

        @functools.cache
        def integrator(switches: Switches | None) -> Callable[[], tuple[_PathState, Array]]:
            return functools.partial(_integrate, system, solver_step, grid, key, saves, checkpoint, switches)

        orders = [field.switches(order) if order and isinstance(field, RecordedField) else None for order in range(3)]
        end, rows = by_order([integrator(own if own and own.movable.any() else None) for own in orders])
        ok = np.isfinite(end.u).all()
        if throw:
            check_with(ok, functools.partial(_failure, line), end.reached)
        rows, u_end = rows[: len(asked)], end.u
        stats = {"accepted": end.steps[()], "rejected": ZERO, "events": ZERO}
        restore = problem.layout.restore
        return Solution(asked.astype(np.float64), restore(rows), end.reached, restore(u_end), asarray(ok)[()], stats)


def _integrate(
    system: StochasticSystem,
    step: Callable[..., Array],
    grid: _Grid,
    key: Array,
    saves: Array,
    policy: Policy | None,
    switches: Switches | None,
) -> tuple[_PathState, Array]:
    """The final state, and a row for each save time. A save between two grid points takes a separate partial step,
    which does not affect the later steps."""
    u0 = system.problem.u0

    def step_to(t: Array, now: _PathState) -> _PathState:
        start = grid.time(now.steps)
        w = np.sqrt(grid.t1 - grid.t0).astype(u0.dtype) * brownian(key, grid.fraction(t), system.size, u0.dtype)
        u = step(system, start, now.u, t - start, w - now.w)
        u = _guard_jumps(switches, start, now.u, t, u) if switches else u
        return _PathState(now.steps + 1, u, w, np.where(np.isfinite(u).all(), t, now.reached))

    def save(now: _PathState, t: Array) -> tuple[_PathState, Array]:
        now = fori_loop(now.steps, grid.steps_to(t), lambda k, now: step_to(grid.time(k + 1), now), now, policy)
        is_between = t - grid.time(now.steps) > _ROUNDING * grid.dt
        return now, cond(is_between, lambda: step_to(t, now).u, lambda: now.u)

    start = _PathState(ZERO, u0, np.zeros_like(u0, shape=system.size), grid.t0)
    return scan(save, start, np.concatenate([saves, grid.t1[None]]))


def _refuse_times(line: str) -> NoReturn:
    raise TraceError(
        f"{line} differentiates an SDE by its span, dt or saveat, but a Brownian path has no derivative in time. "
        "Solve over a fixed span, and put a time scale s into the equation as s * drift and sqrt(s) * diffusion"
    )


def _failure(line: str, batch_index: Shape, t: float) -> SolveError:
    return SolveError(
        f"{line}: the state of the SDE is NaN or infinite after t = {t:.7g}{in_batch(batch_index)}. Take a smaller "
        "dt, and keep the functions inside their domains, as in sqrt(maximum(u, 0)). With throw=False this only "
        "clears ok",
        t,
        batch_index,
    )


def _refuse_opaque(line: str, reason: str) -> NoReturn:
    raise TraceError(
        f"{line} differentiates an SDE whose functions cannot be recorded, so that their jumps cannot be found: "
        f"{reason}. If they have none, pass check=False"
    )


def _guard_jumps(switches: Switches, start: Array, old: Array, end: Array, new: Array) -> Array:
    """The state ``new`` after a step. If the step crossed a jump, a derivative with respect to anything that moves the
    jump raises an error."""
    t0, u0, t1, u1 = stop_gradient((start, old, end, new))

    def point(fraction: Array) -> tuple[Array, Array]:
        return t0 + fraction * (t1 - t0), u0 + fraction.astype(u0.dtype) * (u1 - u0)

    detector = JumpDetector(switches, np.zeros(switches.size), np.zeros(switches.size, bool), _NEGLIGIBLE)
    what = "the drift, the diffusion or a slope of theirs" if switches.has_kinks else "the drift or the diffusion"
    make_error = functools.partial(missed_jump, what, "An SDE has no events", "check=False")
    return switches.guard_derivative(end, new, detector.missed(point, TRUE), make_error)
