"""The methods. Each gives the state after a step of length h, over which the Brownian path moves by dw."""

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
    """For Itô equations, of strong order 1/2 and weak order 1. With additive noise its strong order is 1.

    >>> EulerMaruyama()
    EulerMaruyama()
    """

    def step(self, system: StochasticSystem, t: Array, u: Array, h: Array, dw: Array) -> Array:
        return u + _euler(system, t, u, h, dw)


class Milstein(StochasticSolver):
    """For Itô equations, of strong and weak order 1. It adds g g' (dW² - h) / 2, and finds g' by forward mode.

    The noise is scalar, or diagonal. If there an element of g depends on other elements of the state than its own,
    the strong order falls to 1/2.

    >>> Milstein()
    Milstein()
    """

    def step(self, system: StochasticSystem, t: Array, u: Array, h: Array, dw: Array) -> Array:
        g, length = functools.partial(system.g, t), h.astype(u.dtype)
        correction = jvp(g, (u,), (system.times(g(u), (dw * dw - length) / 2),))[1]
        return u + _euler(system, t, u, h, dw) + correction


class Heun(StochasticSolver):
    """For Stratonovich equations, of weak order 1. Its strong order is 1 if the noise commutes, and otherwise 1/2.

    >>> Heun()
    Heun()
    """

    def step(self, system: StochasticSystem, t: Array, u: Array, h: Array, dw: Array) -> Array:
        change = _euler(system, t, u, h, dw)
        return u + (change + _euler(system, t + h, u + change, h, dw)) / 2
