"""Nonlinear least squares on a tree of parameters."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.graph import Closure, select, spread
from flatgrad.ad.core.types import Array, Scalar, Tree, Value
from flatgrad.ad.numpy.boundary import is_numeric, to_public, to_value
from flatgrad.ad.primitives.control.implicit import frozen, solution_of
from flatgrad.ad.primitives.effects import require
from flatgrad.ad.primitives.elementwise import stop_gradient
from flatgrad.ad.primitives.solves import diagonal
from flatgrad.ad.python import as_written
from flatgrad.ad.transforms.jacobians import without_row_names
from flatgrad.parameters.axes import Slot
from flatgrad.parameters.packing import is_flat, read
from flatgrad.parameters.support import Support
from flatgrad.solving import linear, minima
from flatgrad.solving.iterations import Tolerance
from flatgrad.solving.roots import require_converged
from flatgrad.solving.vectors import Unknowns, joined


class LeastSquaresFit(NamedTuple):
    """The result of ``least_squares``: a named tuple, and so a tree.

    Attributes:
        params: The tree at the minimum.
        standard_errors: A tree like ``params``, with the square roots of the diagonal of the covariance.
        covariance: The covariance of the parameters, as a tree of trees laid out like the result of ``hessian``. It is
            infinite if the data do not determine them.
        cost: Half the sum of the squared residuals.
        residuals: The residuals at the minimum, as one vector.
        steps: The number of iterations.
        converged: Whether the tolerance was met.

    Examples:
        >>> fit = fg.least_squares(lambda mean: mean - np.array([1.0, 3.0]), 0.0)
        >>> round(float(fit.params), 6), round(float(fit.standard_errors), 6), round(float(fit.cost), 6)
        (2.0, 1.0, 1.0)
    """

    params: Any
    standard_errors: Any
    covariance: Any
    cost: Scalar
    residuals: Array
    steps: int
    converged: bool


def _bound(unknowns: Unknowns, support: Support, given: Tree, default: float) -> Value:
    """One side of the bounds, as a vector in the order of the unknowns. For a ComponentArray that is the order of its
    components, with each tied one once."""
    limits = iter(support.limits(given, "bounds"))

    def filled(leaf: Any) -> Any:
        limit = default if (own := next(limits)) is None else own
        return np.broadcast_to(to_value(limit), np.shape(leaf)) if is_numeric(leaf) else leaf

    def of_node(node: Any) -> Any:
        if not is_flat(node):
            return filled(node)
        parts = {place: filled(read(node.data, place)) for place in node.axes.places}
        rows = [np.reshape(part, (*node.shape[:-1], -1)) for place, part in parts.items() if type(place) is Slot]
        return np.concatenate(rows, -1)

    leaves = list(map(of_node, tree.leaves(unknowns.tree(unknowns.start), is_flat)))
    return joined(select(leaves, unknowns.flat.traced), unknowns.dtype)


def _box(unknowns: Unknowns, support: Support, bounds: tuple[Tree, Tree]) -> minima.Limits:
    line = user_line()
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise TypeError(f"{line}: bounds is a pair (lower, upper), each a number, None or a tree like the parameters")
    box = minima.Limits(_bound(unknowns, support, bounds[0], -np.inf), _bound(unknowns, support, bounds[1], np.inf))
    require(box.lower <= box.upper, lambda _: ValueError(f"{line}: a lower bound is above its upper bound"))
    return box


def _by_name(unknowns: Unknowns, matrix: Value) -> Tree:
    """A matrix over the unknowns as a tree of trees of blocks, laid out like a Hessian."""
    flat, rows = unknowns.flat, []
    leaves = [(slice(*ends), own) for ends, own in zip(itertools.pairwise(unknowns.edges), unknowns.types, strict=True)]
    for row, first in leaves:
        blocks = [to_public(matrix[row, column].reshape(first.shape + second.shape)[()]) for column, second in leaves]
        rows.append(flat.structure.unflatten(spread(blocks, flat.traced)))
    return without_row_names(flat.structure).unflatten(spread(rows, flat.traced))


def _propagated(constrain: Closure, x: Value, covariance: Value) -> tuple[Value, Value]:
    """The constrained values, and their covariance by the delta method."""
    transposed, is_known = linear.columns(constrain, x), np.all(np.isfinite(covariance))
    carried = transposed.T @ np.where(is_known, covariance, 0) @ transposed
    return constrain(x)[0], np.where(is_known, carried, np.inf)


def least_squares(
    residuals: Callable[..., Tree],
    params: Tree,
    *args: Tree,
    bounds: tuple[Tree, Tree] | None = None,
    support: Tree = None,
    absolute_sigma: bool = False,
    rtol: float | None = None,
    atol: float = 0.0,
    max_steps: int = 1000,
    throw: bool = True,
) -> LeastSquaresFit:
    """Minimise the sum of squares of ``residuals(params, *args)`` by the Levenberg-Marquardt method.

    The covariance is s² (JᵀJ)⁻¹, where J is the Jacobian of the m residuals r with respect to the n parameters, and s²
    = rᵀr / (m - n). It works under ``jit`` and ``vmap``. Derivatives with respect to ``args``, and to whatever the
    function closes over, come from the implicit function theorem.

    Args:
        residuals: ``residuals(params, *args)``, which returns any tree of numbers.
        params: The initial guess: a tree of real numbers and arrays. Integers become floats.
        *args: Further arguments of ``residuals``.
        bounds: The pair ``(lower, upper)``. Each is a number, None, or a tree like ``params`` whose dicts may leave
            names out.
        support: Constraints from ``flatgrad.constraints``, by the name of the leaf. The function and the result see the
            constrained values.
        absolute_sigma: Whether the residuals are already divided by their standard deviations, so that s² = 1.
        rtol: The relative tolerance. The fit has converged when an undamped step is within ``atol + rtol *
            abs(params)``. The default is the square root of the machine epsilon.
        atol: The absolute tolerance.
        max_steps: The limit on iterations.
        throw: Whether a failure raises an error. Otherwise it makes the result's ``converged`` false.

    Returns:
        A ``LeastSquaresFit``.

    Raises:
        ConvergenceError: If the fit does not converge and ``throw`` is true, or if a failed fit is differentiated.

    Examples:
        >>> t, y = np.array([0.0, 1.0, 2.0]), np.array([1.0, 3.1, 4.9])
        >>> fit = fg.least_squares(lambda p: p["a"] + p["b"] * t - y, {"a": 0.0, "b": 0.0})
        >>> print(f"{fit.params['b']:.3f} +- {fit.standard_errors['b']:.3f}")
        1.950 +- 0.087
    """
    if support is not None:  # convert integers to floats before the constraints see them
        params = (given := Unknowns(params, "least_squares")).tree(given.start)
    sets = Support(params, support)
    unknowns = Unknowns(sets.free(sets.params), "least_squares")
    if any(own.dtype.kind == "c" for own in unknowns.types):
        raise TypeError(f"{user_line()}: least_squares needs real parameters; fit the two parts of a complex one")
    function = unknowns.record(lambda free, *own: as_written(residuals)(sets.constrained(free), *own), args)
    if not function.graph.outputs[0].shape[0]:
        raise ValueError(f"{user_line()}: least_squares got no residuals from the function")
    box = None if bounds is None else _box(unknowns, sets, bounds)
    tolerance = Tolerance(unknowns.epsilon**0.5 if rtol is None else rtol, atol, unknowns.epsilon, max_steps)
    with np.errstate(all="ignore"):
        end = minima.levenberg_marquardt(
            frozen(function), stop_gradient(unknowns.start), box and box.frozen(), tolerance
        )
    if throw:
        require_converged(unknowns.name, end.converged, end.steps, end.residual)
    with np.errstate(all="ignore"):  # the graph does not record an np.errstate inside the user's function
        equations = minima.optimality(minima.half_square(function), end.x, box, 0.0)
        x = solution_of(equations, end.x, end.converged, linear.dense, unknowns.name)
        (r,), covariance = linear.quiet(function)(x), minima.covariance(function, x, absolute_sigma)
    named = Unknowns(sets.params, "least_squares") if sets else unknowns
    if sets:
        x, covariance = _propagated(unknowns.record(sets.constrained, ()), x, covariance)
    return LeastSquaresFit(
        named.tree(x),
        named.tree(np.sqrt(diagonal(covariance))),
        _by_name(named, covariance),
        to_public(r @ r / 2),
        to_public(r),
        cast(int, to_public(end.steps, weak=True)),
        cast(bool, to_public(end.converged)),
    )
