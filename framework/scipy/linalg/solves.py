"""Linear systems, and the factors that solve them."""

import numpy as np
import scipy.linalg as sl

from flatgrad.ad.core import type_of, with_weak
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import ArrayLike, AxisLike, Value
from flatgrad.ad.numpy import factors
from flatgrad.ad.numpy.boundary import to_value
from flatgrad.ad.numpy.functions import linalg
from flatgrad.ad.primitives import decompositions
from flatgrad.ad.primitives.banded import band_adjoint, banded_solve
from flatgrad.ad.primitives.effects import host_call
from flatgrad.ad.primitives.elementwise import converted, stop_gradient
from flatgrad.ad.primitives.solves import triangle, triangular_solve
from flatgrad.scipy.dispatch import refuse_option
from flatgrad.scipy.linalg.checks import overrides_checked
from flatgrad.scipy.operands import alike, check, doubles, inexact

overrides_checked(sl.det)(lambda a: converted(d := np.linalg.det(inexact(a)), np.promote_types(d.dtype, np.float64)))


@overrides_checked(sl.solve_triangular)
def solve_triangular(
    a: ArrayLike, b: ArrayLike, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False
) -> Value:
    return to_value(factors.solve_triangular(a, b, trans, lower, unit_diagonal))


@overrides_checked(sl.cho_solve)
def cho_solve(c_and_lower: tuple[ArrayLike, bool], b: ArrayLike) -> Value:
    factor, (lower, *others) = c_and_lower[0], np.unique(c_and_lower[1])
    if others:
        refuse_option("linalg.cho_solve", "a stack of both lower and upper factors")
    return to_value(factors.cho_solve((factor, bool(lower)), b))


@overrides_checked(sl.norm)
def norm(a: ArrayLike, ord: float | None = None, axis: AxisLike = None, keepdims: bool = False) -> Value:
    x = inexact(a)
    if x.ndim == 1 and ord in (None, 2) and axis is None and not keepdims:  # BLAS gives a Python float
        return with_weak(np.linalg.norm(doubles(x)), True)
    if (
        x.ndim == 2 and x.dtype == to_value(a).dtype and ord in (1, np.inf) and axis is None and not keepdims
    ):  # and so does LAPACK
        return with_weak(doubles(np.linalg.norm(x, ord)), True)
    return np.linalg.norm(x, ord, axis, keepdims)  # type: ignore[arg-type]


def _as_assumed(name: str, a: Value, assume_a: str | None, lower: bool) -> Value:
    """The matrix that SciPy reads from ``a``."""
    offsets = np.arange(a.shape[-1]) - np.arange(a.shape[-1])[:, None]
    match assume_a:
        case None | "gen" | "general" | "banded":
            return a
        case "sym" | "symmetric":
            return triangle(a, lower) + triangle(a, lower, strict=True).mT
        case "her" | "hermitian" | "pos" | "positive definite":
            return decompositions.mirrored(a, lower)
        case "upper triangular" | "lower triangular":
            return triangle(a, assume_a.startswith("lower"))
        case "diagonal" | "tridiagonal":
            return np.where(np.abs(offsets) <= (assume_a == "tridiagonal"), a, 0)
    refuse_option(f"linalg.{name}", f"assume_a={assume_a!r}")


@overrides_checked(sl.solve)
def solve(
    a: ArrayLike, b: ArrayLike, lower: bool = False, assume_a: str | None = None, transposed: bool = False
) -> Value:
    matrix, side = alike(a, b)
    matrix = _as_assumed("solve", linalg.matrices(np.atleast_2d(matrix), square=True), assume_a, lower)
    matrix, side = matrix.mT if transposed else matrix, np.atleast_1d(side)
    if assume_a in ("pos", "positive definite"):
        return cho_solve((cholesky(matrix, lower=True), True), side)
    return linalg.solve(matrix, side)


@overrides_checked(sl.inv)
def inv(a: ArrayLike, assume_a: str | None = None, lower: bool = False) -> Value:
    matrix = linalg.matrices(inexact(a), square=True)
    return solve(matrix, np.eye(matrix.shape[-1], dtype=matrix.dtype), lower, assume_a)


@overrides_checked(sl.cholesky)
def cholesky(a: ArrayLike, lower: bool = False) -> Value:
    return linalg.cholesky(np.atleast_2d(inexact(a)), upper=not lower)


@overrides_checked(sl.cho_factor)
def cho_factor(a: ArrayLike, lower: bool = False) -> tuple[Value, object]:
    """The unused triangle's contents and the flag's shape vary between SciPy versions, so a small sample is
    consulted."""
    matrix = np.atleast_2d(inexact(a))
    sample, flag = sl.cho_factor(np.broadcast_to(1 + np.eye(2), (*matrix.shape[:-2], 2, 2)), lower)
    factor = cholesky(matrix, lower)
    return factor + triangle(matrix, not lower, strict=True) if sample.all() else factor, flag


def _swaps(order: np.ndarray) -> list[np.ndarray]:
    """Convert a row permutation to LAPACK's pivot indices."""
    swaps = np.empty_like(order)
    for index in np.ndindex(order.shape[:-1]):
        rows, places = list(range(order.shape[-1])), list(range(order.shape[-1]))
        for k, wanted in enumerate(order[index].tolist()):
            swaps[(*index, k)] = other = places[wanted]
            rows[other], places[rows[k]] = rows[k], other
    return [swaps]


def _order(swaps: np.ndarray) -> list[np.ndarray]:
    order = np.empty_like(swaps)
    for index in np.ndindex(swaps.shape[:-1]):
        rows = list(range(swaps.shape[-1]))
        for k, other in enumerate(swaps[index].tolist()):
            rows[k], rows[other] = rows[other], rows[k]
        order[index] = rows
    return [order]


def _factors(name: str, a: ArrayLike) -> list[Value]:
    matrix = linalg.matrices(inexact(a))
    if matrix.shape[-1] != matrix.shape[-2]:
        refuse_option(f"linalg.{name}", "a matrix that is not square")
    return decompositions.pivoted_lu(matrix)


@overrides_checked(sl.lu_factor)
def lu_factor(a: ArrayLike) -> tuple[Value, Value]:
    packed, order = _factors("lu_factor", a)
    return packed, host_call(order, function=_swaps, types=(type_of(order),))[0].astype(np.int32)


@overrides_checked(sl.lu_solve)
def lu_solve(lu_and_piv: tuple[ArrayLike, ArrayLike], b: ArrayLike, trans: int = 0) -> Value:
    (packed, side), swaps = alike(lu_and_piv[0], b), to_value(lu_and_piv[1]).astype(np.int64)
    if packed.shape[-1] != side.shape[-2:][0]:
        raise ValueError(f"{user_line()}: Shapes of lu {packed.shape} and b {side.shape} are incompatible")
    (order,) = host_call(swaps, function=_order, types=(type_of(swaps),))
    x = side[:, None] if side.ndim == 1 else side
    x = np.broadcast_to(x, np.broadcast_shapes(x.shape[:-2], packed.shape[:-2]) + x.shape[-2:])

    def permuted(x: Value, order: Value) -> Value:
        return np.take_along_axis(x, np.broadcast_to(order[..., None], (*x.shape[:-1], 1)), -2)

    packed, x = packed.conj() if trans == 1 else packed, x if trans else permuted(x, order)
    for lower in (not trans, bool(trans)):
        x = linalg.solved(triangular_solve, packed, x, adjoint=bool(trans), lower=lower, unit=lower)
    x = permuted(x, np.argsort(order)) if trans else x
    return x[..., 0] if side.ndim == 1 else x


@overrides_checked(sl.lu)
def lu(a: ArrayLike, permute_l: bool = False, p_indices: bool = False) -> tuple[Value, ...]:
    packed, order = _factors("lu", a)
    n, places = packed.shape[-1], np.argsort(order)
    low, up = triangle(packed, True, strict=True) + np.eye(n, dtype=packed.dtype), triangle(packed, False)
    if permute_l:
        return np.take_along_axis(low, places[..., None], -2), up
    permutation = (places[..., None] == np.arange(n)).astype(np.finfo(packed.dtype).dtype)
    return places.astype(np.int32) if p_indices else permutation, low, up


@overrides_checked(sl.solve_banded)
def solve_banded(l_and_u: tuple[int, int], ab: ArrayLike, b: ArrayLike) -> Value:
    band, side = alike(ab, b)
    if band.ndim != 2 or side.ndim > 2 or any(map(np.ndim, l_and_u)):
        refuse_option("linalg.solve_banded", "a stack of systems (use vmap)")
    lower, upper = map(int, l_and_u)
    if band.shape[-1:] != side.shape[:1]:
        raise ValueError(f"{user_line()}: shapes of ab and b are not compatible.")
    if lower + upper + 1 != len(band):
        raise ValueError(f"{user_line()}: l+u+1 ({lower + upper + 1}) does not equal ab.shape[0] ({len(band)})")
    x, singular = banded_solve(band, side[:, None] if side.ndim == 1 else side, upper=upper)
    check(singular == 0, "singular matrix", np.linalg.LinAlgError)
    return x.reshape(side.shape)


@overrides_checked(sl.solveh_banded)
def solveh_banded(ab: ArrayLike, b: ArrayLike, lower: bool = False) -> Value:
    half = inexact(ab)
    width = len(half) - 1
    other = band_adjoint(half, 0 if lower else width)
    above, below = (other, half) if lower else (half, other)
    return solve_banded((width, width), np.concatenate([above[:-1], below[:1].real, below[1:]]), b)


@overrides_checked(sl.lstsq)
def lstsq(a: ArrayLike, b: ArrayLike, cond: float | None = None) -> tuple[Value, ...]:
    matrix, side = alike(a, b)
    if matrix.ndim > 2 or side.ndim > 2:
        refuse_option("linalg.lstsq", "a stack of systems (use vmap)")
    x, residues, rank, s = linalg.lstsq(matrix, side, float(np.finfo(matrix.dtype).eps) if cond is None else cond)
    if not residues.size:
        residues = sl.lstsq(np.ones((1, 1), x.dtype), np.ones((1,) * side.ndim, x.dtype))[1].ravel()[
            :0
        ]  # for its dtype
    return x, residues[0] if side.ndim == 1 and residues.size else residues, rank.astype(np.int64), s


@overrides_checked(sl.pinv)
def pinv(
    a: ArrayLike, atol: float | None = None, rtol: float | None = None, return_rank: bool = False
) -> Value | tuple[Value, Value]:
    matrix = linalg.matrices(inexact(a))
    cutoff = to_value(max(matrix.shape[-2:]) * np.finfo(matrix.dtype).eps if rtol is None else rtol)
    if atol:
        cutoff = cutoff + atol / np.linalg.svdvals(stop_gradient(matrix))[..., 0]
    inverse, rank = linalg.pseudo_inverse(matrix, cutoff)
    return (inverse, rank) if return_rank else inverse


@overrides_checked(sl.pinvh)
def pinvh(
    a: ArrayLike, atol: float | None = None, rtol: float | None = None, lower: bool = True, return_rank: bool = False
) -> Value | tuple[Value, Value]:
    return pinv(decompositions.mirrored(linalg.matrices(inexact(a), square=True), lower), atol, rtol, return_rank)
