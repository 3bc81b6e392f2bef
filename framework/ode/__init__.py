"""Ordinary differential equations, as ordinary flatgrad code around ``while_loop``.

``solve`` checks its input (problem) and integrates from event to event (segments). A stretch between events is a
loop of steps (stepping), each made by a solver (solvers) and judged by the controller (control).
"""

from flatgrad.ode.adjoints import DiscreteAdjoint, InterpolatingAdjoint
from flatgrad.ode.crossings import ContinuousCallback
from flatgrad.ode.errors import SolveError
from flatgrad.ode.neural import NeuralODE
from flatgrad.ode.schedule import PresetTimeCallback
from flatgrad.ode.solution import Solution, solve
from flatgrad.ode.solvers import RK4, Rodas4, Tsit5

__all__ = [
    "RK4",
    "ContinuousCallback",
    "DiscreteAdjoint",
    "InterpolatingAdjoint",
    "NeuralODE",
    "PresetTimeCallback",
    "Rodas4",
    "Solution",
    "SolveError",
    "Tsit5",
    "solve",
]
