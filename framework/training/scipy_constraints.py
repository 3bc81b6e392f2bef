"""``constraints=`` of ``minimize``: SciPy's equality and inequality constraints, on a tree and with our derivatives."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.core.types import Array, Tree
from flatgrad.ad.numpy.boundary import is_numeric, is_weak_leaf
from flatgrad.parameters.constraints import Constraint
from flatgrad.parameters.flattening import destructure
from flatgrad.parameters.packing import as_array, joined
from flatgrad.solving.failures import is_numerical

OfVectors = Callable[..., np.ndarray]
Functions = tuple[OfVectors, OfVectors, OfVectors]  # the values, the Jacobian, and the Hessian of a weighted sum
FEASIBILITY = 1e-6  # the distance within which a constraint counts as met, or as active


class _Inequality(NamedTuple):
    """``low <= values(x) <= high``."""

    values: OfVectors
    jacobian: OfVectors
    hessian: OfVectors
    low: np.ndarray
    high: np.ndarray
    keep_feasible: Any


def listed(constraints: Any) -> list[Any]:
    if any(isinstance(leaf, Constraint) for leaf in tree.leaves(constraints)):
        raise TypeError("constraints= takes SciPy's equations and inequalities; pass flatgrad.constraints as support=")
    return [] if constraints is None else list(constraints) if isinstance(constraints, list | tuple) else [constraints]


def one_vector(result: Tree) -> Array:
    """Check the result of a constraint function, and flatten it to a vector."""
    leaves = tree.leaves(result)
    if not leaves or not all(is_numeric(leaf) and as_array(leaf).dtype.kind not in "bc" for leaf in leaves):
        raise TypeError(
            "a constraint must return real numbers, which are 0 for an 'eq' and not negative for an 'ineq' that is "
            "met; write x - 1 for x >= 1"
        )
    return joined(map(as_array, leaves), np.dtype(float))


def _linear(params: Tree, matrix: Any) -> Array:
    x = destructure(tree.map(lambda x: np.add(x, np.float64(0)) if _is_float(x) else x, params))[0]
    if matrix.shape[1] != len(x):
        raise ValueError(f"a LinearConstraint has {matrix.shape[1]} columns, but the parameters have {len(x)} numbers")
    return matrix @ x


def _is_float(leaf: object) -> bool:
    return is_weak_leaf(leaf) and as_array(leaf).dtype.kind == "f"


def _parts(given: Any, name: str) -> tuple[Callable[..., object], Sequence[Tree], Tree, Tree]:
    """The function, the extra arguments and the lower and upper limits of a constraint in any of SciPy's forms."""
    import scipy.optimize

    if isinstance(given, scipy.optimize.NonlinearConstraint):
        return given.fun, (), given.lb, given.ub
    if isinstance(given, scipy.optimize.LinearConstraint):
        return _linear, (given.A.toarray() if hasattr(given.A, "toarray") else given.A,), given.lb, given.ub
    if not isinstance(given, Mapping):
        raise TypeError(f"{name}: expected a dict, a NonlinearConstraint or a LinearConstraint, found {given!r}")
    kind, args = str(given.get("type")).lower(), given.get("args", ())
    if kind not in ("eq", "ineq") or not callable(given.get("fun")) or given.keys() - {"type", "fun", "jac", "args"}:
        raise ValueError(f"{name}: expected 'type' ('eq' or 'ineq'), a function 'fun' and perhaps 'args', not {given}")
    return given["fun"], tuple(args) if isinstance(args, tuple | list) else (args,), 0, 0 if kind == "eq" else np.inf


def _or_else(function: OfVectors, stand_in: np.ndarray) -> OfVectors:
    """Wrap ``function`` to return ``stand_in`` where it fails or is not finite. For the value of a constraint that is a
    large violation, from which the search backs off."""

    def evaluate(x: np.ndarray) -> np.ndarray:
        try:
            with np.errstate(all="ignore"):
                found = function(x)
        except Exception as error:
            if not is_numerical(error):
                raise
            return stand_in.copy()
        return np.where(np.isfinite(found), found, stand_in)

    return evaluate


def _constraint(given: Any, name: str, derivatives: Callable[..., Functions], start: np.ndarray) -> _Inequality:
    function, args, *limits = _parts(given, name)
    values, jacobian, hessian = derivatives(function, args)
    with np.errstate(all="ignore"):
        first = values(start)
    if not np.isfinite(first).all():
        raise ValueError(f"{name} is not finite at the starting point")
    low, high = (one_vector(limit) for limit in limits)
    if {low.size, high.size} - {1, first.size}:
        raise ValueError(f"{name} gives {first.size} values, but has {low.size} lower and {high.size} upper limits")
    if not np.all(low <= high):
        raise ValueError(f"{name} has a lower limit above its upper one, or a NaN: {low} and {high}")
    low, high, far = np.broadcast_to(low, first.shape), np.broadcast_to(high, first.shape), 1e3 * (1 + np.abs(first))
    values = _or_else(values, np.where(np.isfinite(low), low - far, np.where(np.isfinite(high), high + far, 0)))
    jacobian = _or_else(jacobian, np.zeros((first.size, start.size)))
    return _Inequality(values, jacobian, hessian, low, high, getattr(given, "keep_feasible", False))


class ScipyConstraints:
    """All the constraints, as functions of the flat coordinates. ``limits`` are the bounds on those coordinates."""

    def __init__(
        self,
        given: Sequence[Any],
        derivatives: Callable[..., Functions],
        start: np.ndarray,
        limits: tuple[np.ndarray, np.ndarray],
    ) -> None:
        self.limits = limits
        self.all = [_constraint(own, f"constraints[{k}]", derivatives, start) for k, own in enumerate(given)]

    def for_scipy(self, method: str) -> list[Any]:
        import scipy.optimize

        def converted(own: _Inequality) -> Any:
            extras = (own.hessian, own.keep_feasible) if method == "trust-constr" else (None, np.any(own.keep_feasible))
            return scipy.optimize.NonlinearConstraint(own.values, own.low, own.high, own.jacobian, *extras)

        return list(map(converted, self.all))

    def violation(self, x: np.ndarray) -> float:
        """The largest violation of a constraint, but at least ``FEASIBILITY``, so that all feasible points tie."""
        gaps = [np.maximum(own.low - (values := own.values(x)), values - own.high) for own in self.all]
        return float(np.max(np.concatenate(gaps), initial=FEASIBILITY))

    def kkt_residual(self, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The part of the gradient that the multipliers of the active constraints and bounds cannot cancel. It is 0 at
        a minimum."""
        import scipy.optimize

        if not self.all:
            return gradient
        sides = [(x, np.eye(len(x)), *self.limits)] + [(c.values(x), c.jacobian(x), c.low, c.high) for c in self.all]
        normals = [
            row
            for at, rows, low, high in sides
            for row in (*rows[at <= low + FEASIBILITY], *-rows[at >= high - FEASIBILITY])
        ]
        if not normals:
            return gradient
        return gradient - np.transpose(normals) @ scipy.optimize.nnls(np.transpose(normals), gradient)[0]
