"""Ordinary differential equations: adaptive solvers with events, dense output and derivatives.

The solvers are ordinary flatgrad code around ``while_loop``. ``solve`` checks its input (problem.py) and integrates
from event to event (segments.py). Each segment is a loop of steps (stepping.py), which a solver proposes (solvers.py)
and the controller accepts or rejects (control.py). Events come from a list of times (schedule.py), from conditions on
the state (crossings.py) and from the switches in f (switching.py).
"""

from flatgrad import exports
from flatgrad.ode.adjoints import DiscreteAdjoint, InterpolatingAdjoint
from flatgrad.ode.crossings import ContinuousCallback
from flatgrad.ode.errors import SolveError
from flatgrad.ode.neural import NeuralODE
from flatgrad.ode.results import DenseSolution, Solution
from flatgrad.ode.schedule import PresetTimeCallback
from flatgrad.ode.solution import solve
from flatgrad.ode.solvers import RK4, Dop853, Rodas4, Tsit5
from flatgrad.ode.steady import steady_state

__all__ = [
    "RK4",
    "ContinuousCallback",
    "DenseSolution",
    "DiscreteAdjoint",
    "Dop853",
    "InterpolatingAdjoint",
    "NeuralODE",
    "PresetTimeCallback",
    "Rodas4",
    "Solution",
    "SolveError",
    "Tsit5",
    "solve",
    "steady_state",
]

exports.publish(__name__)
