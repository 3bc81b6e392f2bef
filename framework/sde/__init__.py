"""Stochastic differential equations, by steps of a fixed size along the Brownian path that a key stands for."""

from flatgrad import exports
from flatgrad.sde.neural import NeuralSDE
from flatgrad.sde.solution import solve
from flatgrad.sde.solvers import EulerMaruyama, Heun, Milstein

__all__ = ["EulerMaruyama", "Heun", "Milstein", "NeuralSDE", "solve"]

exports.publish(__name__)
