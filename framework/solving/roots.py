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
    *args: Tree,
    rtol: float | None = None,
    atol: float = 0.0,
    max_steps: int = 100,
    linear_solver: linear.Kind = "auto",
    throw: bool = True,
) -> Any:
    """Solve ``f(x, *args) == 0`` for ``x`` by Newton's method with a line search.

    It works under ``jit`` and ``vmap``. Derivatives with respect to ``args``, and to whatever ``f`` closes over, come
    from the implicit function theorem: dx = -(∂f/∂x)⁻¹ (∂f/∂p) dp.

    Args:
        f: ``f(x, *args)``, which returns any tree with as many real numbers as ``x`` has. A complex number counts as
            two.
        x0: The initial guess: a tree of numbers and arrays. Integers become floats.
        *args: Further arguments of ``f``.
        rtol: The relative tolerance. The last step is within ``atol + rtol * abs(x)``. The default is the square root
            of the machine epsilon, which leaves a simple root accurate to rounding.
        atol: The absolute tolerance.
        max_steps: The limit on Newton steps.
        linear_solver: ``"dense"``, ``"sparse"``, ``"krylov"`` (GMRES), or ``"auto"`` to choose by the size and the
            sparsity of the Jacobian.
        throw: Whether a failure raises an error. Otherwise the result has a flag.

    Returns:
        The root, a tree like ``x0``, or with ``throw=False`` the pair ``(x, converged)``.

    Raises:
        ConvergenceError: If no root is found and ``throw`` is true, or if a failed solve is differentiated.

    Examples:
        >>> def square_root(a):
        ...     return fg.root(lambda x: x**2 - a, 1.0)
        >>> [round(float(y), 9) for y in fg.value_and_grad(square_root)(4.0)]
        [2.0, 0.25]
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
    *args: Tree,
    rtol: float | None = None,
    atol: float = 0.0,
    max_steps: int = 1000,
    linear_solver: linear.Kind = "auto",
    throw: bool = True,
) -> Any:
    """Solve ``f(x, *args) == x`` for ``x`` by fixed-point iteration with Anderson acceleration.

    It works under ``jit`` and ``vmap``, and has implicit derivatives as ``root`` does.

    Args:
        f: ``f(x, *args)``, which returns a tree like ``x``.
        x0: The initial guess: a tree of numbers and arrays. Integers become floats.
        *args: Further arguments of ``f``.
        rtol: The relative tolerance. The iteration stops when ``f`` moves ``x`` by at most ``atol + rtol * abs(x)``.
            The default is 2e-12 in float64 and 6e-6 in float32.
        atol: The absolute tolerance.
        max_steps: The limit on iterations.
        linear_solver: As for ``root``. Only the derivatives use it.
        throw: Whether a failure raises an error. Otherwise the result has a flag.

    Returns:
        The fixed point, a tree like ``x0``, or with ``throw=False`` the pair ``(x, converged)``.

    Raises:
        ConvergenceError: If the iteration fails and ``throw`` is true, or if a failed solve is differentiated.

    Examples:
        >>> round(float(fg.fixed_point(np.cos, 1.0)), 10)
        0.7390851332
    """
    unknowns = Unknowns(x0, "fixed_point")
    image = unknowns.record(f, args, lambda result: unknowns.alike(result, "the result of f"))
    function = stage(lambda x: [image(x)[0] - x], [type_of(unknowns.start)])
    solver = linear.chosen(function, linear_solver)
    tolerance = Tolerance(unknowns.epsilon**0.75 if rtol is None else rtol, atol, unknowns.epsilon, max_steps)
    with np.errstate(all="ignore"):
        end = anderson(frozen(function), stop_gradient(unknowns.start), tolerance)
    return _result(unknowns, function, end, solver, throw)
