"""The SDE methods. Each ``step`` returns the state after a step of length h with the Brownian increment dw."""

import functools
from dataclasses import dataclass

from flatgrad.ad import jvp
from flatgrad.ad.extension import Array
from flatgrad.sde.equations import StochasticSystem


@dataclass(frozen=True)
class StochasticSolver:
    def step(self, system: StochasticSystem, t: Array, u: Array, h: Array, dw: Array) -> Array:
        raise NotImplementedError


def _euler(system: StochasticSystem, t: Array, u: Array, h: Array, dw: Array) -> Array:
    return h.astype(u.dtype) * system.f(t, u) + system.times(system.g(t, u), dw)


class EulerMaruyama(StochasticSolver):
    """The Euler-Maruyama method for Itô equations: u += f h + g ΔW.

    It has strong order 1/2, or 1 with additive noise, and weak order 1. It takes any kind of noise.

    Examples:
        >>> options = {"key": fg.random.key(0), "dt": 0.5, "solver": fg.sde.EulerMaruyama()}
        >>> float(fg.sde.solve(lambda t, u, p: -u, lambda t, u, p: 0.0, 1.0, (0, 1), **options).u_end)
        0.25
    """

    def step(self, system: StochasticSystem, t: Array, u: Array, h: Array, dw: Array) -> Array:
        return u + _euler(system, t, u, h, dw)


class Milstein(StochasticSolver):
    """Milstein's method for Itô equations: u += f h + g ΔW + g g' (ΔW² - h) / 2.

    It has strong and weak order 1, and finds g' by forward mode. The noise must be scalar or diagonal. If an element of
    a diagonal g depends on other elements of the state, the strong order falls to 1/2.

    Examples:
        >>> options = {"key": fg.random.key(0), "dt": 0.25, "solver": fg.sde.Milstein()}
        >>> fg.sde.solve(lambda t, u, p: -u, lambda t, u, p: 0.3 * u, np.ones(3), (0, 1), **options).u_end.shape
        (3,)
    """

    def step(self, system: StochasticSystem, t: Array, u: Array, h: Array, dw: Array) -> Array:
        g, length = functools.partial(system.g, t), h.astype(u.dtype)
        correction = jvp(g, (u,), (system.times(g(u), (dw * dw - length) / 2),))[1]
        return u + _euler(system, t, u, h, dw) + correction


class Heun(StochasticSolver):
    """The stochastic Heun method for Stratonovich equations: the mean of the Euler increments at both ends of a step.

    It has weak order 1. Its strong order is 1 if the noise commutes, and otherwise 1/2.

    Examples:
        >>> options = {"key": fg.random.key(0), "dt": 0.5, "solver": fg.sde.Heun()}
        >>> float(fg.sde.solve(lambda t, u, p: -u, lambda t, u, p: 0.0, 1.0, (0, 1), **options).u_end)
        0.390625
    """

    def step(self, system: StochasticSystem, t: Array, u: Array, h: Array, dw: Array) -> Array:
        change = _euler(system, t, u, h, dw)
        return u + (change + _euler(system, t + h, u + change, h, dw)) / 2
