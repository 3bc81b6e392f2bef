"""Linear solves with the Jacobian of a recorded function: by dense LU, by sparse LU, or by GMRES."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from flatgrad.ad.core import or_zeros, type_of
from flatgrad.ad.core.dual import jvp_flat
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.graph import Closure, stage, within_rule, without_effects
from flatgrad.ad.core.tape import vjp_flat
from flatgrad.ad.core.types import FlatFunction, Value
from flatgrad.ad.primitives.control.batching import batch_flat
from flatgrad.ad.primitives.control.implicit import ConvergenceError, LinearSolver, frozen, solution_of
from flatgrad.ad.primitives.effects import ErrorMaker, in_batch, require
from flatgrad.ad.primitives.elementwise import stop_gradient
from flatgrad.ad.primitives.indexing import gather, scatter
from flatgrad.ad.primitives.solves import lu, lu_solve, triangular_solve
from flatgrad.ad.scipy.sparse import solvers
from flatgrad.ad.transforms.sparsity.colouring import ColouredJacobian
from flatgrad.ad.transforms.sparsity.reach import TooDenseError
from flatgrad.solving.vectors import count, iterate, length

Kind = Literal["auto", "dense", "sparse", "krylov"]

_ALWAYS_DENSE = 128  # up to this many unknowns, "auto" does not look for sparsity
_EVER_DENSE = 3000  # above this many, it uses GMRES for a Jacobian that is not sparse
_RESTART = 50  # the dimension of a Krylov space
_RESTARTS = 200


def quiet(function: Closure) -> Closure:
    """The function prepared for differentiation: its effects are removed, and ``custom_vjp`` works in both modes."""
    return Closure(within_rule(without_effects(function.graph)), function.captured)


def pushed(function: FlatFunction, x: Value, tangent: Value) -> Value:
    """The Jacobian-vector product at ``x``."""
    (value,), (moved,) = jvp_flat(function, [x], [tangent])
    return or_zeros(moved, value)


def columns(function: FlatFunction, x: Value) -> Value:
    """The transposed Jacobian."""
    return batch_flat(lambda unit: [pushed(function, x, unit)], [np.eye(len(x), dtype=x.dtype)], [True])[0][0]


def dense(function: Closure, x: Value, b: Value, transpose: bool) -> Value:
    if x.size == 1:
        return b / pushed(function, x, np.ones(x.shape, x.dtype))
    matrix = columns(function, x).T
    return lu_solve(matrix, b[:, None], *lu(matrix), adjoint=transpose)[:, 0]


def sparse(function: Closure, x: Value, b: Value, transpose: bool) -> Value:
    pattern, data = ColouredJacobian(function)(x)
    method = solvers.Direct(None)
    return solvers.solve(data, b[:, None], *pattern.arrays, method=method, adjoint=transpose, derived=True)[0][:, 0]


class _Arnoldi(NamedTuple):
    size: Value
    basis: Value  # by rows
    rotation: Value  # the product of the Givens rotations so far
    triangle: Value  # by columns


def _row(matrix: Value, i: Value) -> Value:
    return gather(matrix, i, axes=(0,))


def _with_row(matrix: Value, i: Value, row: Value) -> Value:
    return scatter(matrix, row, i, axes=(0,), add=False)


def _cycle(apply: Callable[[Value], Value], unit: Value, goal: Value) -> Value:
    """One cycle of GMRES: the vector of a Krylov space that minimises the residual for the right-hand side ``unit``.
    The space grows until that residual is below ``goal``."""
    most, dtype = min(len(unit), _RESTART), unit.dtype
    positions = np.arange(most + 1)

    def grow(s: _Arnoldi) -> tuple[Value, _Arnoldi]:
        k, w = s.size, apply(_row(s.basis, s.size))
        h: Value = np.zeros(most + 1, dtype)
        for _ in range(2):  # Gram-Schmidt loses orthogonality in one pass
            overlap = s.basis @ w
            w, h = w - overlap @ s.basis, h + overlap
        rest, h = length(w), s.rotation @ h
        pivot = np.hypot(_row(h, k), rest)
        cos, sin, upper, lower = _row(h, k) / pivot, rest / pivot, _row(s.rotation, k), _row(s.rotation, k + 1)
        lower, upper = cos * lower - sin * upper, cos * upper + sin * lower
        new = _Arnoldi(
            k + 1,
            _with_row(s.basis, k + 1, w / np.where(rest > 0, rest, 1)),
            _with_row(_with_row(s.rotation, k, upper), k + 1, lower),
            _with_row(s.triangle, k, np.where(positions == k, pivot, h)[:most]),
        )
        return (k + 1 < most) & (np.abs(lower[0]) > goal), new

    basis = np.concatenate([unit[None], np.zeros((most, len(unit)), dtype)])
    end = iterate(grow, _Arnoldi(count(0), basis, np.eye(most + 1, dtype=dtype), np.eye(most, dtype=dtype)))
    target = np.where(positions < end.size, end.rotation[:, 0], 0)[:most, None]
    return triangular_solve(end.triangle, target, adjoint=True, lower=True, unit=False)[:, 0] @ end.basis[:most]


class _Restart(NamedTuple):
    cycles: Value
    y: Value
    residual: Value


def gmres(apply: Callable[[Value], Value], b: Value, rtol: float) -> tuple[Value, Value]:
    """A solution of ``apply(y) = b``, and its relative residual. It stops at ``rtol``, or when it stalls."""
    size = length(b)
    unit = b / np.where(size > 0, size, 1)

    def restart(s: _Restart) -> tuple[Value, _Restart]:
        before = length(s.residual)
        y = s.y + before * _cycle(apply, s.residual / before, rtol / before)
        residual = unit - apply(y)
        after = length(residual)
        return (after > rtol) & (after < 0.99 * before) & (s.cycles < _RESTARTS), _Restart(s.cycles + 1, y, residual)

    end = iterate(restart, _Restart(count(0), np.zeros(b.shape, b.dtype), unit), size > 0)
    return size * end.y, length(end.residual)


def product_with(function: Closure, x: Value, transpose: bool) -> Callable[[Value], Value]:
    """The function that multiplies a vector by the Jacobian at ``x``, or by its transpose."""
    if not transpose:
        return lambda v: pushed(function, x, v)
    return lambda v: or_zeros(vjp_flat(function, [x], [True])[1]([v])[0], x)


def krylov(function: Closure, x: Value, b: Value, transpose: bool) -> Value:
    """Solve by GMRES. The linear system is itself an implicit equation, which gives the solve its derivatives."""
    epsilon = float(np.finfo(b.dtype).eps)
    y, error = gmres(product_with(frozen(function), stop_gradient(x), transpose), stop_gradient(b), epsilon**0.75)
    equation = stage(lambda v: [product_with(function, x, transpose)(v) - b], [type_of(b)])
    ok = error <= epsilon**0.5
    require(ok, _stalled(user_line()), error)
    return solution_of(equation, y, ok, krylov, "GMRES")


def _stalled(line: str) -> ErrorMaker:
    return lambda batch_index, error: ConvergenceError(
        f"{line}: GMRES stalled at a relative residual of {error:.3g}{in_batch(batch_index)}, so the derivative is not "
        "known; choose linear_solver='sparse' or 'dense', or precondition the equations"
    )


def inexact(function: Closure, x: Value, b: Value, transpose: bool) -> Value:
    """GMRES to the loose tolerance that a Newton step needs. If it stalls, the result is its last iterate."""
    return gmres(product_with(function, x, transpose), b, 1e-4)[0]


def chosen(function: Closure, kind: Kind) -> LinearSolver:
    """The linear solver that ``linear_solver=`` names, or for ``"auto"`` one that suits the Jacobian's size and
    sparsity."""
    by_name: dict[str, LinearSolver] = {"dense": dense, "sparse": sparse, "krylov": krylov}
    if kind != "auto":
        if kind not in by_name:
            raise ValueError(f"linear_solver must be 'auto', 'dense', 'sparse' or 'krylov', not {kind!r}")
        return by_name[kind]
    (n,) = function.graph.inputs[-1].shape
    if n <= _ALWAYS_DENSE:
        return dense
    try:
        ColouredJacobian(quiet(function), limit=n * min(n / 8, 200))
    except TooDenseError:
        return dense if n <= _EVER_DENSE else krylov
    return sparse
