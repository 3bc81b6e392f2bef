"""Roots and fixed points of functions on trees."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flatgrad.ad.core import type_of
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.graph import Closure, stage
from flatgrad.ad.core.types import Shape, Tree, Value
from flatgrad.ad.numpy.boundary import to_user
from flatgrad.ad.primitives.control.implicit import ConvergenceError, LinearSolver, frozen, solution_of
from flatgrad.ad.primitives.effects import in_batch, require
from flatgrad.ad.primitives.elementwise import stop_gradient
from flatgrad.solving import linear
from flatgrad.solving.iterations import Iterate, Tolerance, anderson, newton
from flatgrad.solving.vectors import Unknowns, largest


def require_converged(name: str, converged: Value, steps: Value, residual: Value) -> None:
    line = user_line()

    def error(batch_index: Shape, taken: int, size: float) -> Exception:
        return ConvergenceError(
            f"{line}: {name} did not converge{in_batch(batch_index)}: after {taken} steps the largest residual is "
            f"{size:.3g}. Start nearer, raise max_steps or loosen rtol; throw=False gives a flag instead"
        )

    require(converged, error, steps, largest(residual))


def _result(unknowns: Unknowns, function: Closure, end: Iterate, solver: LinearSolver, throw: bool) -> Any:
    if throw:
        require_converged(unknowns.name, end.converged, end.steps, end.residual)
    x = unknowns.tree(solution_of(function, end.x, end.converged, solver, unknowns.name))
    return x if throw else (x, to_user(end.converged))


def root(
    f: Callable[..., Tree],
    x0: Tree,
    *args: object,
    rtol: float | None = None,
    atol: float = 0.0,
    max_steps: int = 100,
    linear_solver: linear.Kind = "auto",
    throw: bool = True,
) -> Any:
    """The tree ``x``, like ``x0``, with ``f(x, *args) == 0``, by Newton's method with a line search.

    ``f`` returns any tree with as many numbers. The last step is within ``atol + rtol * abs(x)``; ``rtol`` defaults
    to the root of the machine's precision, which leaves a simple root accurate to rounding. Derivatives, by ``args``
    and by what ``f`` closes over, are implicit. A failure raises ConvergenceError, or with ``throw=False`` the result
    is ``(x, converged)``.

    >>> from flatgrad import grad
    >>> grad(lambda a: root(lambda x: x**2 - a, 1.0))(4.0)
    np.float64(0.25)
    """
    unknowns = Unknowns(x0, "root")
    function = unknowns.record(f, args)
    if (equations := function.graph.outputs[0].shape[0]) != len(unknowns.start):
        raise ValueError(
            f"{user_line()}: root has {len(unknowns.start)} real unknowns, but the function gives {equations} real "
            "equations; for other numbers of them there is least_squares"
        )
    solver = linear.chosen(function, linear_solver)
    tolerance = Tolerance(unknowns.epsilon**0.5 if rtol is None else rtol, atol, unknowns.epsilon, max_steps)
    with np.errstate(all="ignore"):
        steps = linear.inexact if solver is linear.krylov else solver
        end = newton(frozen(function), stop_gradient(unknowns.start), steps, tolerance)
    return _result(unknowns, function, end, solver, throw)


def fixed_point(
    f: Callable[..., Tree],
    x0: Tree,
    *args: object,
    rtol: float | None = None,
    atol: float = 0.0,
    max_steps: int = 1000,
    linear_solver: linear.Kind = "auto",
    throw: bool = True,
) -> Any:
    """The tree ``x``, like ``x0``, with ``f(x, *args) == x``, by Anderson's acceleration of ``x = f(x, *args)``.

    It stops when ``f`` moves ``x`` by at most ``atol + rtol * abs(x)``; ``rtol`` defaults to 2e-12 in float64 and 6e-6
    in float32. ``linear_solver`` serves only the derivatives. The rest is as for ``root``.

    >>> fixed_point(np.cos, 1.0).round(10)
    np.float64(0.7390851332)
    """
    unknowns = Unknowns(x0, "fixed_point")
    image = unknowns.record(f, args, lambda result: unknowns.alike(result, "the result of f"))
    function = stage(lambda x: [image(x)[0] - x], [type_of(unknowns.start)])
    solver = linear.chosen(function, linear_solver)
    tolerance = Tolerance(unknowns.epsilon**0.75 if rtol is None else rtol, atol, unknowns.epsilon, max_steps)
    with np.errstate(all="ignore"):
        end = anderson(frozen(function), stop_gradient(unknowns.start), tolerance)
    return _result(unknowns, function, end, solver, throw)
