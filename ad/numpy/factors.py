"""LU, triangular and Cholesky solves, and the matrix exponential, for plain and traced arrays."""

import math
from typing import NamedTuple

import numpy as np

from flatgrad.ad.core.types import ArrayLike, Value
from flatgrad.ad.numpy.boundary import to_value
from flatgrad.ad.numpy.flow import fori_loop
from flatgrad.ad.numpy.functions.linalg import common_dtype, double, matrices, require_pivots, solved
from flatgrad.ad.numpy.handle import on_values, wrap
from flatgrad.ad.numpy.values import asvalue
from flatgrad.ad.primitives import solves
from flatgrad.ad.primitives.elementwise import converted, stop_gradient


class LU(NamedTuple):
    """A square matrix with its factors: ``matrix[order] = L @ U``, both stored in ``factors``."""

    matrix: Value
    factors: Value
    order: Value


@on_values
def lu_factor(a: ArrayLike) -> LU:
    """Factorise ``a`` of shape ``(..., n, n)`` once, in its own precision, for many calls of ``lu_solve``."""
    a = matrices(a, square=True)
    return LU(a, *solves.lu(a))


@on_values
def lu_solve(lu: LU, b: ArrayLike) -> Value:
    """The solution of ``a @ x = b``, differentiable in both, for ``b`` of shape ``(n,)`` or ``(..., n, k)``.
    A singular matrix gives infinities or NaN.

    >>> lu_solve(lu_factor(np.array([[0.0, 2.0], [4.0, 0.0]])), np.array([2.0, 2.0]))
    array([0.5, 1. ])
    """
    (a, factors, order), b = lu, asvalue(b)
    dtype = common_dtype(a, b)
    return solved(solves.lu_solve, converted(a, dtype), b, [converted(factors, dtype), order], adjoint=False)


def _triangular(a: ArrayLike, b: ArrayLike, adjoint: bool, lower: bool, unit: bool) -> Value:
    a, b = matrices(a, square=True), asvalue(b)
    if not unit:
        require_pivots(a, "Singular matrix: the triangle has a zero on its diagonal")
    a = converted(a, common_dtype(a, b))
    return solved(solves.triangular_solve, a, b, adjoint=adjoint, lower=bool(lower), unit=bool(unit))


@on_values
def solve_triangular(
    a: ArrayLike, b: ArrayLike, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False
) -> Value:
    """Solve ``a @ x = b`` for a triangular matrix ``a``.

    Args:
        a: A matrix or a stack of them, of shape ``(..., n, n)``. Only one triangle is read.
        b: The right-hand side, of shape ``(n,)`` or ``(..., n, k)``. Its leading axes broadcast with those of ``a``.
        trans: 0 or ``"N"`` to solve with ``a``, 1 or ``"T"`` with its transpose, and 2 or ``"C"`` with its conjugate
            transpose.
        lower: Whether to read the lower triangle instead of the upper.
        unit_diagonal: Whether to take the diagonal to be 1, without reading it.

    Returns:
        ``x``, of shape ``(..., n)`` or ``(..., n, k)``. It is differentiable in ``a`` and ``b``.

    Raises:
        numpy.linalg.LinAlgError: If ``a`` is not square, or has a zero on its diagonal.

    Examples:
        >>> fg.linalg.solve_triangular(np.array([[2.0, 0.0], [1.0, 1.0]]), np.array([4.0, 5.0]), lower=True)
        array([2., 3.])
    """
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    a = asvalue(a).conj() if trans in (1, "T") else a
    return _triangular(a, b, trans not in (0, "N"), lower, unit_diagonal)


@on_values
def cho_solve(c_and_lower: tuple[ArrayLike, bool], b: ArrayLike) -> Value:
    """Solve ``a @ x = b``, given the Cholesky factor of ``a``.

    Args:
        c_and_lower: A pair of the factor, of shape ``(..., n, n)``, and whether it is lower triangular, as that of
            ``np.linalg.cholesky`` is.
        b: The right-hand side, of shape ``(n,)`` or ``(..., n, k)``. Its leading axes broadcast with the factor's.

    Returns:
        ``x``, of shape ``(..., n)`` or ``(..., n, k)``. It is differentiable in the factor and in ``b``.

    Raises:
        TypeError: If ``c_and_lower`` is not such a pair.
        numpy.linalg.LinAlgError: If the factor is not square, or has a zero on its diagonal.

    Examples:
        >>> factor = np.linalg.cholesky(np.array([[4.0, 2.0], [2.0, 2.0]]))
        >>> fg.linalg.cho_solve((factor, True), np.array([6.0, 4.0]))
        array([1., 1.])
    """
    if not isinstance(c_and_lower, tuple | list) or not isinstance(c_and_lower[-1], int | np.bool_):
        raise TypeError("cho_solve takes a pair first, as in cho_solve((np.linalg.cholesky(a), True), b)")
    (c, lower), b = c_and_lower, asvalue(b)
    half = _triangular(c, b[:, None] if b.ndim == 1 else b, not lower, lower, False)
    x = _triangular(c, half, bool(lower), lower, False)
    return x[..., 0] if b.ndim == 1 else x


# The coefficients of the [13/13] Padé approximant of exp, and the norm up to which it is exact in float64
# (Higham, "The scaling and squaring method for the matrix exponential revisited", 2005).
_PADE = [math.comb(13, k) / math.perm(26, k) for k in range(14)]
_PADE_MAX_NORM = 5.37


def _pade(a: Value) -> Value:
    identity, a2 = np.eye(a.shape[-1]), a @ a
    a4 = a2 @ a2
    a6 = a4 @ a2

    def polynomial(c: list[float]) -> Value:
        return a6 @ (c[6] * a6 + c[5] * a4 + c[4] * a2) + c[3] * a6 + c[2] * a4 + c[1] * a2 + c[0] * identity

    even, odd = polynomial(_PADE[::2]), a @ polynomial(_PADE[1::2])
    return solves.lu_solve(even - odd, even + odd, *solves.lu(even - odd), adjoint=False)


def _scaling_exponent(a: Value) -> Value:
    """The scaling exponent: how many times to halve each matrix.

    The growth of the powers of ``abs(a)`` bounds the error as the norm does. Unlike the norm it is not inflated by a
    large off-diagonal entry, for which more halvings would only lose digits.
    """
    size = np.abs(stop_gradient(a))
    sums = np.sum(size, -2, keepdims=True)
    norm = np.max(sums, -1, keepdims=True, initial=1)
    size, sums, growth = size / norm, sums / norm, []
    for power in range(2, 7):
        sums = sums @ size
        growth.append(np.max(sums, -1, keepdims=True, initial=0) ** (1 / power))
    halvings = np.ceil(np.log2(np.maximum(norm * np.maximum(*growth[-2:]) / _PADE_MAX_NORM, 1)))
    return np.where(np.isfinite(halvings), halvings, 0)


@on_values
def expm(A: ArrayLike) -> Value:
    """Compute the matrix exponential, ``I + A + A²/2! + ...``.

    It uses scaling and squaring with a [13/13] Padé approximant (Higham, 2005), in double precision. The number of
    squarings adapts to the norm of each matrix, in compiled code too.

    Args:
        A: A real or complex matrix or a stack of them, of shape ``(..., n, n)``.

    Returns:
        The exponential of each matrix, with the shape and dtype of ``A``. Integers give float64.

    Raises:
        numpy.linalg.LinAlgError: If ``A`` is not square.

    Examples:
        >>> fg.linalg.expm(np.array([[0.0, 3.0], [0.0, 0.0]]))
        array([[1., 3.],
               [0., 1.]])
    """
    a = matrices(A, square=True)
    with np.errstate(invalid="ignore"):
        halvings = _scaling_exponent(double(a))
        start = _pade(double(a) * np.exp2(-halvings))

    def square(i: ArrayLike, x: ArrayLike) -> Value:
        due = i < wrap(halvings)
        kept = np.where(due, x, 0)  # so that a finished matrix does not overflow
        return np.where(due, kept @ kept, x)

    count = np.max(halvings, initial=0).astype(np.int64)
    return converted(to_value(fori_loop(0, wrap(count), square, wrap(start))), a.dtype)
