"""Stochastic differential equations, solved with fixed steps along the Brownian path that a random key defines."""

from flatgrad import exports
from flatgrad.sde.neural import NeuralSDE
from flatgrad.sde.solution import solve
from flatgrad.sde.solvers import EulerMaruyama, Heun, Milstein

__all__ = ["EulerMaruyama", "Heun", "Milstein", "NeuralSDE", "solve"]

exports.publish(__name__)
