"""The methods: each is a table of coefficients, and a way to compute the stages k_i of one step."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from flatgrad.ad import asarray, cond, fori_loop
from flatgrad.ad.extension import Array, is_worth_unrolling
from flatgrad.ode import dop853
from flatgrad.ode.dense import TimeStep
from flatgrad.ode.system import System

_DEFECT_AT = 0.4  # the fraction of a Rosenbrock step at which its dense output is tested


def _lower_triangle(*rows: Sequence[float]) -> np.ndarray:
    """The square table that has these rows below a first row of zeros."""
    return np.array([[*row, *[0] * (len(rows) + 1 - len(row))] for row in ((), *rows)], np.float64)


def _interpolation_weights(weights: np.ndarray, *polynomials: Sequence[float]) -> np.ndarray:
    """The stage weights of TimeStep's coefficients, from the form u(t + θh) = u + h Σ r_i(θ) k_i. Each polynomial lists
    the coefficients of θ, θ², ... in one r_i."""
    return np.cumsum(polynomials, axis=1).T[:-1] - weights


class Proposal(NamedTuple):
    """A step, estimates of the error of its slope, and the first stage of the step after it."""

    step: TimeStep
    errors: tuple[Array, ...]
    first: Array


@dataclass(frozen=True)
class Solver:
    """A Butcher tableau. Stage i is evaluated at t + c_i h and u + h Σ_j a_ij k_j. ``slope``, ``interpolation`` and
    ``error`` are the stage weights of the mean slope, the interpolation coefficients and the error estimates."""

    order: ClassVar[int]
    c: ClassVar[np.ndarray]
    a: ClassVar[np.ndarray]
    slope: ClassVar[np.ndarray]
    interpolation: ClassVar[np.ndarray]
    error: ClassVar[np.ndarray | None] = None  # a row for each estimate; None for a fixed-step method
    last: ClassVar[int] = -1  # the stage at the end of the step

    def step(self, system: System, t: Array, u: Array, h: Array, first: Array, stale: Array) -> Proposal:
        """Propose a step of size ``h``. ``first`` is its first stage, left by the previous step, unless ``stale``."""
        raise NotImplementedError

    @staticmethod
    def combine(norms: Sequence[Array]) -> Array:
        """One norm of the error, from that of each estimate."""
        return functools.reduce(np.maximum, norms)

    def _evaluate(self, system: System, t: Array, u: Array, h: Array, i: int, k: Array) -> Array:
        n = system.driving
        return system.f(
            t + asarray(self.c)[i] * h, u[:n] + h.astype(u.dtype) * (asarray(self.a, u.dtype)[i] @ k[:, :n])
        )

    def _proposal(self, t: Array, u: Array, h: Array, k: Array) -> Proposal:
        weights = np.vstack([self.slope, 0 * self.slope if self.error is None else self.error])
        slope, *errors = weights.astype(u.dtype) @ k
        return Proposal(
            TimeStep(t, h, u, slope, tuple(self.interpolation.astype(u.dtype) @ k)), tuple(errors), k[self.last]
        )


class RungeKutta(Solver):
    """An explicit first-same-as-last method: f at the end of a step is also the first stage of the next."""

    def step(self, system: System, t: Array, u: Array, h: Array, first: Array, stale: Array) -> Proposal:
        def stage(i: int, k: Array) -> Array:
            k[i] = cond(
                (i > 0) | stale, lambda: system.detach_probe(self._evaluate(system, t, u, h, i, k)), lambda: first
            )
            return k

        if is_worth_unrolling(lambda: system.f(t, u[: system.driving]), len(self.c), u.size):
            return self._unrolled(system, t, u, h, first, stale)
        k = np.zeros_like(asarray(u), shape=(len(self.c), u.size))
        return self._proposal(t, u, h, fori_loop(0, len(self.c), stage, k))

    def _unrolled(self, system: System, t: Array, u: Array, h: Array, first: Array, stale: Array) -> Proposal:
        """``step`` with the stage loop unrolled, which keeps the stages in registers and skips zero weights."""
        n, length = system.driving, h.astype(u.dtype)
        k = [cond(stale, lambda: system.detach_probe(system.f(t, u[:n])), lambda: first)]

        def weighted(weights: np.ndarray) -> Array:
            terms = [u.dtype.type(weight) * stage for weight, stage in zip(weights, k, strict=False) if weight]
            return sum(terms[1:], terms[0]) if terms else np.zeros_like(u)

        for c, weights in zip(self.c[1:], self.a[1:], strict=True):
            k.append(system.detach_probe(system.f(t + c * h, (u + length * weighted(weights))[:n])))
        errors = np.atleast_2d(0 * self.slope if self.error is None else self.error)
        step = TimeStep(t, h, u, weighted(self.slope), tuple(map(weighted, self.interpolation)))
        return Proposal(step, tuple(map(weighted, errors)), k[self.last])


class Tsit5(RungeKutta):
    """Tsitouras's explicit Runge-Kutta pair of orders 5 and 4 (2011), with dense output of order 4.

    It is the default solver, and suits problems that are not stiff.

    Examples:
        >>> solution = fg.ode.solve(lambda t, u, p: -u, 1.0, (0, 1), solver=fg.ode.Tsit5())
        >>> round(float(solution.u_end), 3)
        0.368
    """

    order = 5
    c = np.array([0.0, 0.161, 0.327, 0.9, 0.9800255409045097, 1.0, 1.0])
    # fmt: off
    a = _lower_triangle(
        [0.161],
        [-0.008480655492356989, 0.335480655492357],
        [2.8971530571054935, -6.359448489975075, 4.3622954328695815],
        [5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525],
        [5.86145544294642, -12.92096931784711, 8.159367898576159, -0.071584973281401, -0.028269050394068383],
        [0.09646076681806523, 0.01, 0.4798896504144996, 1.379008574103742, -3.290069515436081, 2.324710524099774],
    )
    slope = a[-1]
    error = np.array([-0.001780011052225777, -0.0008164344596567469, 0.007880878010261995, -0.1447110071732629,
                      0.5823571654525552, -0.45808210592918697, 0.015151515151515152])
    # fmt: on
    interpolation = _interpolation_weights(
        slope,
        [1.0, -2.763706197274826, 2.9132554618219126, -1.0530884977290216],
        [0.0, 0.13169999999999998, -0.2234, 0.1017],
        [0.0, 3.9302962368947516, -5.941033872131505, 2.490627285651253],
        [0.0, -12.411077166933676, 30.33818863028232, -16.548102889244902],
        [0.0, 37.50931341651104, -88.1789048947664, 47.37952196281928],
        [0.0, -27.896526289197286, 65.09189467479366, -34.87065786149661],
        [0.0, 1.5, -4.0, 2.5],
    )


class Dop853(RungeKutta):
    """Dormand and Prince's explicit Runge-Kutta method of order 8, with dense output of order 7.

    It suits problems that are not stiff, at tolerances from about 1e-8 down. See Hairer, Nørsett and Wanner, "Solving
    Ordinary Differential Equations I" (1993).

    Examples:
        >>> solution = fg.ode.solve(lambda t, u, p: u, 1.0, (0, 1), solver=fg.ode.Dop853(), rtol=1e-13, atol=0)
        >>> round(float(solution.u_end), 12)
        2.718281828459
    """

    order, last = 8, 12
    c = np.array(dop853.C)
    a = _lower_triangle(*dop853.A)
    slope = a[last]
    error = np.array([dop853.ERROR_5, slope - dop853.ORDER_3])
    interpolation = dop853.interpolation_weights(slope, last)

    @staticmethod
    def combine(norms: Sequence[Array]) -> Array:
        """The estimates of orders 5 and 3 together behave like one of order 7."""
        fifth, third = norms
        return fifth * (fifth / (np.hypot(fifth, 0.1 * third) + np.finfo(np.float64).tiny))


class RK4(RungeKutta):
    """The classical Runge-Kutta method of order 4, with fixed steps and cubic Hermite dense output.

    ``dt0`` gives the step size. There is no error control, so it refuses ``rtol`` and ``atol``.

    Examples:
        >>> int(fg.ode.solve(lambda t, u, p: -u, 1.0, (0, 1), solver=fg.ode.RK4(), dt0=0.1).stats["accepted"])
        10
    """

    order = 4
    c = np.array([0, 1 / 2, 1 / 2, 1, 1])
    a = _lower_triangle([1 / 2], [0, 1 / 2], [0, 0, 1], [1 / 6, 1 / 3, 1 / 3, 1 / 6])
    slope = a[-1]
    interpolation = _interpolation_weights(
        slope, [1, -3 / 2, 2 / 3], [0, 1, -2 / 3], [0, 1, -2 / 3], [0, 1 / 2, -1 / 3], [0, -1, 1]
    )


@dataclass(frozen=True)
class Rosenbrock(Solver):
    """A linearly implicit method: (M/γ - h df/du) k_i = f_i + h d_i df/dt + M Σ_j coupling_ij k_j.

    A very stiff component is accurate at the end of a step of any length, but its dense output is not. So the defect of
    the dense output, filtered through the same linear solve, is a second error estimate.
    """

    gamma: ClassVar[float]
    d: ClassVar[np.ndarray]
    coupling: ClassVar[np.ndarray]
    sparse: bool = True

    def step(self, system: System, t: Array, u: Array, h: Array, first: Array, stale: Array) -> Proposal:
        n, dtype = system.driving, u.dtype
        linear, length = system.linearized(t, u), h.astype(dtype)
        by_time, solve_square = (h * linear.by_time).astype(dtype), linear.shifted(self.gamma, length)

        def solve(right: Array) -> Array:
            x = solve_square(right[:n])
            return x if n == u.size else np.concatenate([x, self.gamma * (right[n:] + length * linear.below(x))])

        def stage(i: int, k: Array) -> Array:
            right = self._evaluate(system, t, u, h, i, k) + asarray(self.d, dtype)[i] * by_time
            k[i] = system.detach_probe(solve(right + system.times_mass(asarray(self.coupling, dtype)[i] @ k)))
            return k

        k = fori_loop(0, len(self.c), stage, np.zeros_like(asarray(u), shape=(len(self.c), u.size)))
        step, errors, last = self._proposal(t, u, h, k)
        inside = t + _DEFECT_AT * h
        defect = system.f(inside, step.at(inside)[:n]) - system.times_mass(step.rate(_DEFECT_AT))
        return Proposal(step, (*errors, solve(defect)), last)


class Rodas4(Rosenbrock):
    """Hairer and Wanner's Rosenbrock method of order 4, for stiff problems and DAEs of index 1.

    Each step differentiates ``f`` for its Jacobian, and factors one matrix. The dense output has order 3. See "Solving
    Ordinary Differential Equations II" (1996).

    Args:
        sparse: Whether to find the Jacobian's sparsity pattern in a system of 48 or more states, and use sparse factors
            if it has few entries.

    Examples:
        >>> stiff = fg.ode.solve(lambda t, u, p: 1e6 * (np.cos(t) - u), 1.0, (0, 1), solver=fg.ode.Rodas4())
        >>> round(float(stiff.u_end), 3), bool(stiff.stats["accepted"] < 50)
        (0.54, True)
    """

    order, gamma = 4, 0.25
    c = np.array([0.0, 0.386, 0.21, 0.63, 1.0, 1.0])
    d = np.array([0.25, -0.1043, 0.1035, -0.0362, 0.0, 0.0])
    a = _lower_triangle(
        [1.544],
        [0.9466785280815826, 0.2557011698983284],
        [3.314825187068521, 2.896124015972201, 0.9986419139977817],
        [1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895],
        [1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895, 1.0],
    )
    coupling = _lower_triangle(
        [-5.6688],
        [-2.430093356833875, -0.2063599157091915],
        [-0.1073529058151375, -9.594562251023355, -20.47028614809616],
        [7.496443313967647, -10.24680431464352, -33.99990352819905, 11.7089089320616],
        [8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136, -6.058818238834054],
    )
    error = np.eye(6)[-1]
    slope = a[-1] + error
    interpolation = np.array(
        [
            [10.12623508344586, -7.487995877610167, -34.80091861555747, -7.992771707568823, 1.025137723295662, 0.0],
            [-0.6762803392801253, 6.087714651680015, 16.43084320892478, 24.76722511418386, -6.594389125716872, 0.0],
        ]
    )
