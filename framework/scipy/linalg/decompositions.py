"""QR, singular values and eigenvalues."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import numpy as np
import scipy.linalg as sl

from flatgrad.ad.core import type_of
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.graph import Closure, stage
from flatgrad.ad.core.types import ArrayLike, Value
from flatgrad.ad.numpy.functions import linalg
from flatgrad.ad.numpy.functions.spectral import stays_real
from flatgrad.ad.primitives import eigen, spectra
from flatgrad.ad.primitives.control.implicit import solution_of
from flatgrad.ad.primitives.decompositions import mirrored
from flatgrad.ad.primitives.effects import host_call
from flatgrad.ad.primitives.elementwise import stop_gradient
from flatgrad.ad.primitives.products import adjoint
from flatgrad.ad.primitives.solves import divide_left, divide_right
from flatgrad.scipy.dispatch import refuse_option
from flatgrad.scipy.linalg.checks import overrides_checked
from flatgrad.scipy.operands import alike, assume, inexact
from flatgrad.solving import linear

Span = Sequence[int] | None
_DENSE = 48  # the largest Schur form whose equations' Jacobian is factorised densely

overrides_checked(sl.svdvals)(lambda a: linalg.svd(inexact(a), compute_uv=False))


@overrides_checked(sl.svd)
def svd(a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True) -> Value | tuple[Value, ...]:
    result = linalg.svd(inexact(a), full_matrices, compute_uv)
    return tuple(result) if compute_uv else result


@overrides_checked(sl.qr)
def qr(a: ArrayLike, mode: str = "full") -> tuple[Value, ...]:
    if mode not in ("full", "economic", "r"):
        refuse_option("linalg.qr", f"mode={mode!r}")
    q, r = linalg.qr(inexact(a), "reduced" if mode == "economic" else "complete")
    return (r,) if mode == "r" else (q, r)


def _span(subset: Span, n: int) -> slice:
    first, last = (0, n - 1) if subset is None else map(int, subset)
    if not 0 <= first <= last < n:
        raise ValueError(f"{user_line()}: Requested eigenvalue indices are not valid. Valid range is [0, {n - 1}]")
    return slice(first, last + 1)


def _standard(a: ArrayLike, b: ArrayLike | None, lower: bool, type: int) -> tuple[Value, Callable[[Value], Value]]:
    """Reduce a generalised problem to a standard one.

    Returns its matrix, and a function that maps its eigenvectors back.
    """
    if b is None:
        return linalg.matrices(inexact(a), square=True), lambda v: v
    matrix, weight = (mirrored(linalg.matrices(x, square=True), lower) for x in alike(a, b))
    matrix, weight = np.broadcast_arrays(matrix, weight) if matrix.shape[-1] == weight.shape[-1] else (matrix, weight)
    if matrix.shape != weight.shape or type not in (1, 2, 3):
        raise ValueError(f"{user_line()}: eigh needs a and b of one shape, and a type of 1, 2 or 3")
    low = linalg.cholesky(weight)
    up = adjoint(low)
    reduced = divide_right(divide_left(low, matrix, True), up, False) if type == 1 else up @ matrix @ low
    return reduced, lambda v: low @ v if type == 3 else divide_left(up, v, False)


def _vectors_of(solver: Callable[..., tuple[np.ndarray, np.ndarray]], *arrays: np.ndarray) -> list[np.ndarray]:
    return [solver(*arrays)[1]]


def _signed_like(v: Value, solver: Callable[..., tuple[np.ndarray, np.ndarray]], *operands: Value) -> Value:
    """``v`` with the signs or phases that this call of SciPy gives, which differ between LAPACK drivers."""
    function = functools.partial(_vectors_of, solver)
    (theirs,) = host_call(*map(stop_gradient, operands), function=function, types=(type_of(v),))
    overlap = np.sum(stop_gradient(v).conj() * theirs, -2, keepdims=True)
    return v * np.where(overlap == 0, 1, np.sign(overlap))


@overrides_checked(sl.eigvalsh, ignores="driver")
def eigvalsh(
    a: ArrayLike, b: ArrayLike | None = None, lower: bool = True, type: int = 1, subset_by_index: Span = None
) -> Value:
    matrix = _standard(a, b, lower, type)[0]
    return spectra.eigvalsh(matrix, lower=bool(lower))[..., _span(subset_by_index, matrix.shape[-1])]


@overrides_checked(sl.eigh)
def eigh(
    a: ArrayLike,
    b: ArrayLike | None = None,
    lower: bool = True,
    eigvals_only: bool = False,
    type: int = 1,
    subset_by_index: Span = None,
    driver: str | None = None,
) -> Value | tuple[Value, Value]:
    if eigvals_only:
        return eigvalsh(a, b, lower, type, subset_by_index)
    matrix, restore = _standard(a, b, lower, type)
    w, v = spectra.eigh(matrix, lower=bool(lower))
    span = _span(subset_by_index, matrix.shape[-1])
    solver = functools.partial(sl.eigh, lower=lower, type=type, subset_by_index=subset_by_index, driver=driver)
    return w[..., span], _signed_like(restore(v[..., span]), solver, *alike(*([a] if b is None else [a, b])))


def _tridiagonal(d: ArrayLike, e: ArrayLike, select: str, select_range: Span) -> tuple[Value, slice]:
    if select not in ("a", "i", "all", "index"):
        refuse_option("linalg.eigh_tridiagonal", f"select={select!r}")
    main, off = alike(d, e)
    if main.ndim > 1 or off.ndim > 1:
        refuse_option("linalg.eigh_tridiagonal", "a stack of matrices (use vmap)")
    if main.ndim != 1 or off.shape != (len(main) - 1,):
        raise ValueError(f"{user_line()}: d {main.shape} must have one more element than e {off.shape}")
    return np.diag(main) + np.diag(off, -1), _span(select_range if select[0] == "i" else None, len(main))


@overrides_checked(sl.eigvalsh_tridiagonal, ignores="tol lapack_driver")
def eigvalsh_tridiagonal(d: ArrayLike, e: ArrayLike, select: str = "a", select_range: Span = None) -> Value:
    matrix, span = _tridiagonal(d, e, select, select_range)
    return spectra.eigvalsh(matrix, lower=True)[span]


@overrides_checked(sl.eigh_tridiagonal, ignores="tol")
def eigh_tridiagonal(
    d: ArrayLike, e: ArrayLike, eigvals_only: bool = False, select: str = "a", select_range: Span = None
) -> Value | tuple[Value, Value]:
    if eigvals_only:
        return eigvalsh_tridiagonal(d, e, select, select_range)
    matrix, span = _tridiagonal(d, e, select, select_range)
    w, v = spectra.eigh(matrix, lower=True)
    solver = functools.partial(sl.eigh_tridiagonal, select=select, select_range=select_range)
    return w[span], _signed_like(v[:, span], solver, *alike(d, e))


def _general_values(a: np.ndarray, b: np.ndarray, w: np.ndarray) -> list[np.ndarray]:
    """For each value in SciPy's order, its place in ``w``."""
    from scipy.optimize import linear_sum_assignment

    return [linear_sum_assignment(np.abs(sl.eigvals(a, b)[:, None] - w))[1]]


@overrides_checked(sl.eigvals)
def eigvals(a: ArrayLike, b: ArrayLike | None = None) -> Value:
    if b is None:
        return eigen.eigvals(linalg.matrices(inexact(a), square=True))
    matrix, weight = alike(a, b)
    if matrix.ndim != 2:
        refuse_option("linalg.eigvals", "b and a stack of matrices (use vmap)")
    assume(np.linalg.slogdet(stop_gradient(weight))[0] != 0, "gives scipy.linalg.eigvals a singular b")
    w = eigen.eigvals(linalg.solve(weight, matrix))
    places = type_of(w)._replace(dtype=np.dtype(np.int64))
    (order,) = host_call(*map(stop_gradient, (matrix, weight, w)), function=_general_values, types=(places,))
    return np.take_along_axis(w, order, 0)


@overrides_checked(sl.eig)
def eig(a: ArrayLike, b: ArrayLike | None = None, right: bool = True) -> Value | tuple[Value, Value]:
    if not right:
        return eigvals(a, b)
    if b is not None:
        refuse_option("linalg.eig", "b and vectors (eigvals and eigh take b)")
    matrix = linalg.matrices(inexact(a), square=True)
    w, v, *_ = eigen.eig(matrix)
    return w, v.real if stays_real(matrix, w) else v


def _eigenbasis(t: np.ndarray) -> list[np.ndarray]:
    """For a real Schur form: its eigenvalues in diagonal order, its eigenvectors, their inverse, and whether that is
    accurate."""
    upper, rotation = sl.rsf2csf(t, np.eye(len(t), dtype=t.dtype))
    w, v = np.diagonal(upper).copy(), np.eye(len(t), dtype=upper.dtype)
    with contextlib.suppress(np.linalg.LinAlgError, ValueError), np.errstate(all="ignore"):
        for k in range(1, len(t)):
            v[:k, k] = sl.solve_triangular(upper[:k, :k] - w[k] * np.eye(k), -upper[:k, k])
        v = rotation @ (v / np.linalg.norm(v, axis=0))
        if np.linalg.cond(v) < np.finfo(t.dtype).eps ** -0.4:
            return [w, v, np.linalg.inv(v), np.array(True)]
    return [np.arange(len(t), dtype=w.dtype), rotation, rotation, np.array(False)]


def _newton_step(t: Value, z: Value) -> tuple[Callable[[Value], Value], Value]:
    """The inverse of the Jacobian of the equations in ``schur``, as a function, and whether it is accurate.

    The step is z (S / 2 + K), with S symmetric and K skew. Below the diagonal blocks the equations fix t K - K t, which
    in the eigenvector basis is solved by dividing by the eigenvalue gaps. Within a 2 by 2 block, K is the rotation that
    makes its diagonal elements equal again.
    """
    square = type_of(t)._replace(dtype=np.result_type(t.dtype, np.complex64))
    types = square._replace(shape=t.shape[:1]), square, square, type_of(np.True_)
    w, v, inverse, is_accurate = host_call(t, function=_eigenbasis, types=types)
    is_below = np.tri(len(t), k=-1, dtype=bool)
    is_pair, is_zero = is_below & (t != 0), is_below & (t == 0)
    gaps, turns = np.where(is_zero, w[:, None] - w, 1), np.where(is_pair & (t + t.T != 0), 2 * (t + t.T), 1)

    def step(b: Value) -> Value:
        half = (np.triu(b) + np.triu(b, 1).T) / 2
        rest = inverse @ np.where(is_zero, b - half @ t - t @ half, 0) @ v
        low = np.where(is_zero, (v @ np.where(is_zero, rest / gaps, 0) @ inverse).real, 0)
        first = half + low - low.T
        moved = np.diagonal(first.T @ t + t @ first)
        turn = np.where(is_pair, (b - moved + moved[:, None]) / turns, 0)
        return z @ (first + turn - turn.T)

    return step, is_accurate


@overrides_checked(sl.schur)
def schur(a: ArrayLike, output: str = "real", sort: str | None = None) -> tuple[Value, ...]:
    """The orthogonal factor is differentiated implicitly, from the equations that define the real form.

    Those are zeros below the diagonal, except in the block of a complex pair, whose diagonal elements are equal. A
    complex form is refused, because its phases are arbitrary.
    """
    matrix = linalg.matrices(inexact(a), square=True)
    if matrix.dtype.kind == "c" or output[0] != "r" or matrix.ndim != 2 or callable(sort):
        refuse_option("linalg.schur", "a complex form, a stack of matrices or a function to sort by")

    def solve(matrix: np.ndarray) -> list[np.ndarray]:
        t, z, *count = sl.schur(matrix, sort=sort)
        w = sl.eigvals(t)
        gap = np.min(np.abs(w - w[:, None]), initial=np.inf, where=~np.eye(len(w), dtype=bool))
        return [t, z, np.array(sum(count)), np.array(gap > np.finfo(t.dtype).eps ** 0.5 * np.max(np.abs(t)))]

    types = type_of(matrix), type_of(matrix), type_of(np.int64(0)), type_of(np.True_)
    form, z, count, is_simple = host_call(stop_gradient(matrix), function=solve, types=types)
    n, is_below = len(matrix), np.tri(len(matrix), k=-1, dtype=bool)
    step: Callable[[Value], Value] = np.positive
    if n > _DENSE:  # with this preconditioner, the Jacobian is the identity up to rounding
        step, is_accurate = _newton_step(form, z)
        is_simple = is_simple & is_accurate

    def equations(flat: Value) -> list[Value]:
        t = (z := flat.reshape(n, n)).T @ matrix @ z
        below = np.where(form != 0, np.diagonal(t) - np.diagonal(t)[:, None], t)
        return [step(np.where(is_below, below, z.T @ z - np.eye(n, dtype=z.dtype))).reshape(-1)]

    def solver(function: Closure, x: Value, b: Value, transpose: bool) -> Value:
        return (linear.dense if n <= _DENSE else linear.krylov)(function, x, b, transpose)

    name = "the Schur form of a matrix with a repeated eigenvalue, or nearly so,"
    z = solution_of(stage(equations, [type_of(z.reshape(-1))]), z.reshape(-1), is_simple, solver, name).reshape(n, n)
    t = z.T @ matrix @ z
    t = np.where(is_below & (form == 0), 0, t)
    return (t, z) if sort is None else (t, z, count)
