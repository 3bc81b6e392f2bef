"""The methods: each is a table of coefficients, and a way to compute the stages k_i of one step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from flatgrad.ad import asarray, fori_loop, jacobian
from flatgrad.ad.scipy.linalg import lu_factor, lu_solve
from flatgrad.ode.dense import Array, TimeStep

Field = Callable[[Array, Array], Array]  # (float64 time, real vector) -> real vector


def _lower_triangle(*rows: Sequence[float]) -> np.ndarray:
    """The square table that has these rows below a first row of zeros."""
    return np.array([[*row, *[0] * (len(rows) + 1 - len(row))] for row in ((), *rows)], np.float64)


def _bends(weights: np.ndarray, *polynomials: Sequence[float]) -> np.ndarray:
    """The weights of a step's bends, from u(t + θh) = u + h Σ r_i(θ) k_i with each r_i's coefficients of θ, θ², ..."""
    return np.cumsum(polynomials, axis=1).T[:-1] - weights


@dataclass(frozen=True)
class Solver:
    """Stage i is taken at t + c_i h and u + h Σ_j a_ij k_j. The other tables weigh the stages."""

    order: ClassVar[int]
    c: ClassVar[np.ndarray]
    a: ClassVar[np.ndarray]
    slope: ClassVar[np.ndarray]
    bends: ClassVar[np.ndarray]
    error: ClassVar[np.ndarray | None] = None  # None: the steps have a fixed size

    def step(
        self, f: Field, t: Array, u: Array, h: Array, first: Array, stale: Array, driving: int
    ) -> tuple[TimeStep, Array, Array]:
        """The step, the error estimate of its slope, and its last stage.

        Unless it is ``stale``, ``first`` is the last stage of the step before. ``f`` gets only the first
        ``driving`` components of the state; the others are integrals of those.
        """
        k = self.stages(f, t, u, h, first, stale, driving)
        slope, error = np.array([self.slope, 0 * self.slope if self.error is None else self.error], u.dtype) @ k
        return TimeStep(t, h, u, slope, tuple(self.bends.astype(u.dtype) @ k)), error, k[-1]

    def stages(self, f: Field, t: Array, u: Array, h: Array, first: Array, stale: Array, driving: int) -> Array:
        raise NotImplementedError

    def _evaluate(self, f: Field, t: Array, u: Array, h: Array, i: Array, k: Array) -> Array:
        return f(t + asarray(self.c)[i] * h, u + h.astype(u.dtype) * (asarray(self.a, u.dtype)[i] @ k[:, : u.size]))


class RungeKutta(Solver):
    """An explicit method whose last stage is f at the end of the step, and so the first stage of the next."""

    def stages(self, f: Field, t: Array, u: Array, h: Array, first: Array, stale: Array, driving: int) -> Array:
        def stage(i: Array, k: Array) -> Array:
            k[i] = self._evaluate(f, t, u[:driving], h, i, k)
            return k

        k = np.zeros_like(asarray(u), shape=(len(self.c), u.size))
        k[0] = np.where(stale, 0, first)
        return fori_loop(np.where(stale, 0, 1), len(self.c), stage, k)


class Tsit5(RungeKutta):
    """Tsitouras's explicit pair of orders 5 and 4 (2011), with dense output of order 4. It is the default.

    >>> Tsit5().order
    5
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
    bends = _bends(
        slope,
        [1.0, -2.763706197274826, 2.9132554618219126, -1.0530884977290216],
        [0.0, 0.13169999999999998, -0.2234, 0.1017],
        [0.0, 3.9302962368947516, -5.941033872131505, 2.490627285651253],
        [0.0, -12.411077166933676, 30.33818863028232, -16.548102889244902],
        [0.0, 37.50931341651104, -88.1789048947664, 47.37952196281928],
        [0.0, -27.896526289197286, 65.09189467479366, -34.87065786149661],
        [0.0, 1.5, -4.0, 2.5],
    )


class RK4(RungeKutta):
    """The classical method of order 4, with steps of the fixed size ``dt0`` and cubic Hermite dense output.

    >>> from flatgrad import ode
    >>> int(ode.solve(lambda t, u, p: -u, 1.0, (0, 1), solver=ode.RK4(), dt0=0.1).stats["accepted"])
    10
    """

    order = 4
    c = np.array([0, 1 / 2, 1 / 2, 1, 1])
    a = _lower_triangle([1 / 2], [0, 1 / 2], [0, 0, 1], [1 / 6, 1 / 3, 1 / 3, 1 / 6])
    slope = a[-1]
    bends = _bends(slope, [1, -3 / 2, 2 / 3], [0, 1, -2 / 3], [0, 1, -2 / 3], [0, 1 / 2, -1 / 3], [0, -1, 1])


class Rosenbrock(Solver):
    """A linearly implicit method: (I/γ - h df/du) k_i = f_i + h d_i df/dt + Σ_j coupling_ij k_j."""

    gamma: ClassVar[float]
    d: ClassVar[np.ndarray]
    coupling: ClassVar[np.ndarray]

    def stages(self, f: Field, t: Array, u: Array, h: Array, first: Array, stale: Array, driving: int) -> Array:
        n, dtype = driving, u.dtype
        by_time, by_state = jacobian(f, (0, 1))(t, u[:n])
        by_time, by_state = (h * by_time).astype(dtype), h.astype(dtype) * by_state
        factors = lu_factor(np.eye(n, dtype=dtype) / self.gamma - by_state[:n])

        def stage(i: Array, k: Array) -> Array:
            right = self._evaluate(f, t, u[:n], h, i, k) + asarray(self.d, dtype)[i] * by_time
            right = right + asarray(self.coupling, dtype)[i] @ k
            x = lu_solve(factors, right[:n])
            k[i] = x if n == u.size else np.concatenate([x, self.gamma * (right[n:] + by_state[n:] @ x)])
            return k

        return fori_loop(0, len(self.c), stage, np.zeros_like(asarray(u), shape=(len(self.c), u.size)))


class Rodas4(Rosenbrock):
    """Hairer and Wanner's Rosenbrock method of order 4, for stiff problems.

    Each step differentiates ``f`` for its Jacobian, and factors one dense matrix.

    >>> from flatgrad import ode
    >>> stiff = ode.solve(lambda t, u, p: 1e6 * (np.cos(t) - u), 1.0, (0, 1), solver=ode.Rodas4())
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
    bends = np.array(
        [
            [10.12623508344586, -7.487995877610167, -34.80091861555747, -7.992771707568823, 1.025137723295662, 0.0],
            [-0.6762803392801253, 6.087714651680015, 16.43084320892478, 24.76722511418386, -6.594389125716872, 0.0],
        ]
    )
