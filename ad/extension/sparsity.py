"""Sparse Jacobians, and a sparse LU factorisation that runs inside compiled code."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flatgrad.ad.core import state, type_of
from flatgrad.ad.core.errors import TraceError
from flatgrad.ad.core.graph import stage
from flatgrad.ad.core.types import Array
from flatgrad.ad.numpy.boundary import to_public, to_value
from flatgrad.ad.primitives.frontal import frontal_factors, frontal_solve
from flatgrad.ad.primitives.fronts import frontal_plan
from flatgrad.ad.transforms.sparsity.colouring import ColouredJacobian
from flatgrad.ad.transforms.sparsity.reach import TooDenseError


class Entries(NamedTuple):
    """A sparse matrix in coordinate form. The indices are plain arrays, and duplicate entries add up."""

    rows: np.ndarray
    columns: np.ndarray
    values: Array


def sparse_jacobian(f: Callable[[Array], Array], x: Array, limit: float) -> Entries | None:
    """The Jacobian of ``f`` at ``x``. None if it has more than ``limit`` entries, or if ``f`` cannot be recorded."""
    value = to_value(x)
    try:
        closure = stage(lambda y: [to_value(f(to_public(y)))], [type_of(value)], "ode.solve")
        jacobian = ColouredJacobian(closure, limit=limit)
    except TooDenseError:
        return None
    except TraceError:
        if all(trace.concrete for trace in state.traces):
            return None
        raise
    return Entries(*jacobian.pattern.coords, to_public(jacobian(value).data))


def sparse_solver(matrix: Entries, n: int) -> Callable[[Array], Array]:
    """Factor a real n by n matrix with diagonal pivots, and return a differentiable function that solves for a
    vector."""
    plan, entries = frontal_plan(matrix.rows, matrix.columns, n), to_value(matrix.values)
    factors = frontal_factors(entries, plan.assembly, plan=plan)
    return lambda b: to_public(frontal_solve(entries, to_value(b), factors, plan.sweep, plan=plan, adjoint=False))
