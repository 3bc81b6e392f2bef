"""``np.linalg`` on traced arrays, apart from the norms."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import SupportsIndex, cast

import numpy as np

from flatgrad.ad.core import Primitive, Shape
from flatgrad.ad.core.dispatch import implements
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.shapes import broadcasted, moveaxis, reshaped, transposed
from flatgrad.ad.core.types import ArrayLike, Scalar, Value
from flatgrad.ad.numpy.functions import norms
from flatgrad.ad.numpy.functions.shapes import implements_or_keeps
from flatgrad.ad.numpy.observing import observed
from flatgrad.ad.numpy.values import asvalue
from flatgrad.ad.primitives import decompositions, determinants, solves, spectra
from flatgrad.ad.primitives.effects import in_batch, require
from flatgrad.ad.primitives.elementwise import converted, stop_gradient
from flatgrad.ad.primitives.products import adjoint
from flatgrad.ad.primitives.solves import diagonal

_RESULTS = np.linalg._linalg  # NumPy does not export its result types
_DEFAULT_RTOL = 1e-15


def common_dtype(*values: Value) -> np.dtype:
    """The dtype of the results of ``np.linalg``, which counts every integer as float64."""
    dtypes = [v.dtype if v.dtype.kind in "fc" else np.dtype(np.float64) for v in values]
    for dtype in dtypes:
        if dtype.char not in "fdFD":
            raise TypeError(f"array type {dtype} is unsupported in linalg")
    return np.result_type(*dtypes)


def matrices(a: ArrayLike, square: bool = False) -> Value:
    """``a`` as a stack of floating-point or complex matrices."""
    a = asvalue(a)
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        raise np.linalg.LinAlgError(
            f"{user_line()}: expected a {'square ' * square}matrix or a stack of them, found shape {a.shape}"
        )
    return converted(a, common_dtype(a))


def double(a: Value, *others: Value) -> Value:
    """``a`` in double precision, in which NumPy factorises whatever dtype it is given."""
    return converted(a, np.promote_types(common_dtype(a, *others), np.float64))


def require_pivots(factor: Value, message: str) -> None:
    """Raise LinAlgError for a zero on the diagonal."""
    require(
        diagonal(stop_gradient(factor)) != 0, lambda batch_index: np.linalg.LinAlgError(message + in_batch(batch_index))
    )


def solved(primitive: Primitive, a: Value, b: Value, factors: Sequence[Value] = (), **params: bool) -> Value:
    """Apply a solve to one vector ``b``, or to matrices whose stack broadcasts against that of ``a``."""
    n, columns = a.shape[-1], reshaped(b, (*b.shape, 1)) if b.ndim == 1 else b
    if not b.ndim or columns.shape[-2] != n:
        raise ValueError(f"{user_line()}: cannot solve a system of shape {a.shape} for a right side of shape {b.shape}")
    columns = converted(columns, a.dtype)
    if a.ndim == 2 and b.ndim > 2:  # one matrix, with the whole stack as its right-hand sides
        side = transposed(columns, [b.ndim - 2, *range(b.ndim - 2), b.ndim - 1])
        x = primitive(a, reshaped(side, (n, math.prod(side.shape[1:]))), *factors, **params)
        return moveaxis(reshaped(x, side.shape), 0, -2)
    stack: Shape = np.broadcast_shapes(a.shape[:-2], columns.shape[:-2])
    a, *factors = (broadcasted(part, stack + part.shape[a.ndim - 2 :]) for part in (a, *factors))
    x = primitive(a, broadcasted(columns, stack + columns.shape[-2:]), *factors, **params)
    return reshaped(x, x.shape[:-1]) if b.ndim == 1 else x


@implements(np.linalg.solve)
def solve(a: ArrayLike, b: ArrayLike) -> Value:
    a, b = matrices(a, square=True), asvalue(b)
    wide = double(a, b)
    factors = solves.lu(wide)
    require_pivots(factors[0], "Singular matrix")
    return converted(solved(solves.lu_solve, wide, b, factors, adjoint=False), common_dtype(a, b))


@implements(np.linalg.inv)
def inv(a: ArrayLike) -> Value:
    a = matrices(a, square=True)
    return solve(a, np.eye(a.shape[-1], dtype=a.dtype))


@implements(np.linalg.tensorsolve)
def tensorsolve(a: ArrayLike, b: ArrayLike, axes: Sequence[int] | None = None) -> Value:
    a, b = asvalue(a), asvalue(b)
    a = moveaxis(a, axes, range(-len(axes), 0)) if axes else a
    shape = a.shape[b.ndim :]
    return solve(a.reshape(b.size, math.prod(shape)), b.ravel()).reshape(shape)


@implements(np.linalg.tensorinv)
def tensorinv(a: Value, ind: int = 2) -> Value:
    if ind <= 0:
        raise ValueError("Invalid ind argument.")
    return inv(a.reshape(math.prod(a.shape[:ind]), math.prod(a.shape[ind:]))).reshape(a.shape[ind:] + a.shape[:ind])


@implements(np.linalg.det)
def det(a: ArrayLike) -> Value:
    a = matrices(a, square=True)
    return converted(determinants.det(double(a)), a.dtype)


@implements(np.linalg.slogdet)
def slogdet(a: ArrayLike) -> tuple[Value, Value]:
    a = matrices(a, square=True)
    sign, size = determinants.slogdet(double(a))
    return _RESULTS.SlogdetResult(converted(sign, a.dtype), converted(size, np.finfo(a.dtype).dtype))


@implements(np.linalg.cholesky)
def cholesky(a: ArrayLike, *, upper: bool = False) -> Value:
    a = matrices(a, square=True)
    (factor,) = decompositions.cholesky(double(adjoint(a) if upper else a))
    require_pivots(factor, "Matrix is not positive definite")
    return converted(adjoint(factor) if upper else factor, a.dtype)


@implements(np.linalg.qr)
def qr(a: ArrayLike, mode: str = "reduced") -> Value | tuple[Value, ...]:
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(
            f"{user_line()}: qr of a traced array has the modes 'reduced', 'complete' and 'r', not {mode!r}"
        )
    q, r = decompositions.qr(matrices(a), complete=mode == "complete")
    return r if mode == "r" else _RESULTS.QRResult(q, r)


def _is_lower(triangle: str) -> bool:
    if triangle.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    return triangle.upper() == "L"


@implements(np.linalg.eigh)
def eigh(a: ArrayLike, UPLO: str = "L") -> tuple[Value, Value]:
    return _RESULTS.EighResult(*spectra.eigh(matrices(a, square=True), lower=_is_lower(UPLO)))


@implements(np.linalg.eigvalsh)
def eigvalsh(a: ArrayLike, UPLO: str = "L") -> Value:
    return spectra.eigvalsh(matrices(a, square=True), lower=_is_lower(UPLO))


@implements(np.linalg.svd)
def svd(
    a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Value | tuple[Value, ...]:
    if not compute_uv:
        return np.sort(np.abs(eigvalsh(a)))[..., ::-1] if hermitian else spectra.svdvals(matrices(a))
    if not hermitian:
        return _RESULTS.SVDResult(*spectra.svd(matrices(a), full=bool(full_matrices)))
    w, v = eigh(a)
    order = np.argsort(np.abs(w), stable=True)[..., ::-1]
    w, v = np.take_along_axis(w, order, -1), np.take_along_axis(v, order[..., None, :], -1)
    return _RESULTS.SVDResult(v, np.abs(w), cast(np.ndarray, adjoint(np.where(w[..., None, :] < 0, -v, v))))


implements(np.linalg.svdvals)(lambda x: svd(x, compute_uv=False))


@implements(np.linalg.matrix_rank)
def matrix_rank(
    A: ArrayLike, tol: ArrayLike | None = None, hermitian: bool = False, *, rtol: ArrayLike | None = None
) -> Value | np.int64:
    if tol is not None and rtol is not None:
        raise ValueError("`tol` and `rtol` can't be both set.")
    if (a := asvalue(A)).ndim < 2:
        return np.any(a != 0).astype(np.int64)
    s = np.linalg.svd(a, compute_uv=False, hermitian=hermitian)
    rtol = max(a.shape[-2:]) * np.finfo(s.dtype).eps if rtol is None else asvalue(rtol)
    return np.sum(s > (np.max(s, -1, initial=0) * rtol if tol is None else asvalue(tol))[..., None], -1)


def pseudo_inverse(a: Value, cutoff: ArrayLike) -> tuple[Value, Value]:
    """The pseudo-inverse and the rank."""
    wide = a.shape[-2] < a.shape[-1]
    cutoff = np.broadcast_to(converted(asvalue(cutoff), np.dtype(np.float64)), a.shape[:-2])
    inverse, rank, _ = decompositions.pseudo_inverse(adjoint(a) if wide else a, cutoff)
    return adjoint(inverse) if wide else inverse, rank


@implements(np.linalg.pinv)
def pinv(
    a: ArrayLike, rcond: ArrayLike | None = None, hermitian: bool = False, *, rtol: ArrayLike = _DEFAULT_RTOL
) -> Value:
    if rcond is not None and rtol is not _DEFAULT_RTOL:
        raise ValueError("`rtol` and `rcond` can't be both set.")
    a = matrices(a, square=hermitian)
    rtol = max(a.shape[-2:]) * np.finfo(a.dtype).eps if rtol is None else rtol
    return pseudo_inverse(decompositions.mirrored(a, True) if hermitian else a, rtol if rcond is None else rcond)[0]


@implements(np.linalg.lstsq)
def lstsq(a: ArrayLike, b: ArrayLike, rcond: Scalar | None = None) -> tuple[Value, ...]:
    """NumPy returns empty residuals for a rank-deficient matrix.

    Under vmap shapes cannot vary, so they are always given.
    """
    a, b = matrices(a), asvalue(b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise np.linalg.LinAlgError(f"{user_line()}: lstsq cannot fit the shape {b.shape} with the shape {a.shape}")
    (m, n), dtype, eps = a.shape, common_dtype(a, b), np.finfo(np.float64).eps
    a, real = double(a, b), np.finfo(dtype).dtype
    inverse, rank = pseudo_inverse(a, eps * max(m, n) if rcond is None else np.where(rcond < 0, eps / 2, rcond))
    x = inverse @ b
    for _ in range(2):  # a product with an inverse leaves a residual of eps * cond, and these steps remove it
        x = x + stop_gradient(inverse @ (b - a @ x))
    if m > n and observed(rank == n, general=True):
        residuals = np.sum(norms.squared(b - a @ x), 0).reshape(b.shape[1:] or 1)
    else:
        residuals = np.zeros(0)
    return converted(x, dtype), converted(residuals, real), rank.astype(np.int32), converted(spectra.svdvals(a), real)


@implements(np.linalg.cond)
def cond(x: ArrayLike, p: norms.Order = None) -> Value:
    a = matrices(x, square=p not in (None, 2, -2))
    if 0 in a.shape[-2:]:
        raise np.linalg.LinAlgError("cond is not defined on empty arrays")
    with np.errstate(all="ignore"):
        if p in (None, 2, -2):
            s = spectra.svdvals(a)
            ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
        else:
            inverse = converted(solves.inverse_transpose(double(a)), a.dtype).mT
            ratio = norms.matrix_norm(a, ord=p) * norms.matrix_norm(inverse, ord=p)
    return np.where(np.isnan(ratio) & np.logical_not(np.any(np.isnan(a), (-2, -1))), np.inf, ratio)


@implements_or_keeps(np.linalg.matrix_power, lambda a, n: n == 1)
def matrix_power(a: Value, n: SupportsIndex) -> Value:
    n, checked = operator.index(n), matrices(a, square=True)
    base, result = inv(checked) if n < 0 else a, None
    for position, bit in enumerate(reversed(f"{abs(n):b}")):
        base = base @ base if position else base
        if bit == "1":
            result = base if result is None else result @ base
    return np.broadcast_to(np.eye(a.shape[-1], dtype=a.dtype), a.shape) if result is None else result


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Sequence[ArrayLike]) -> Value:
    parts = [asvalue(a) for a in arrays]
    if len(parts) < 2:
        raise ValueError("Expecting at least two arrays.")
    if len(parts) == 2:
        return np.dot(parts[0], parts[1])
    if any(p.ndim != 2 for p in parts[1:-1]) or not {parts[0].ndim, parts[-1].ndim} <= {1, 2}:
        raise np.linalg.LinAlgError(f"{user_line()}: multi_dot cannot multiply the shapes {[p.shape for p in parts]}")
    sides = [math.prod(parts[0].shape[:-1]), *map(len, parts[1:]), math.prod(parts[-1].shape[1:])]

    @functools.cache
    def cheapest(i: int, j: int) -> tuple[int, int]:
        """The least number of multiplications for ``parts[i:j]``, and the split point of its final product."""
        costs = ((cheapest(i, k)[0] + cheapest(k, j)[0] + sides[i] * sides[k] * sides[j], k) for k in range(i + 1, j))
        return min(costs, default=(0, i))

    def product(i: int, j: int) -> Value:
        return parts[i] if j == i + 1 else product(i, k := cheapest(i, j)[1]) @ product(k, j)

    return product(0, len(parts))


# The array API's spellings, which work on the last axes.
implements(np.linalg.matmul)(lambda x1, x2: np.matmul(x1, x2))
implements(np.linalg.vecdot)(lambda x1, x2, *, axis=-1: np.vecdot(x1, x2, axis=axis))  # type: ignore[call-overload]
implements(np.linalg.tensordot)(lambda x1, x2, *, axes=2: np.tensordot(x1, x2, axes))
implements(np.linalg.trace)(lambda x, *, offset=0, dtype=None: np.trace(x, offset, -2, -1, dtype))
implements(np.linalg.diagonal, role="handles")(lambda x, *, offset=0: np.diagonal(x, offset, -2, -1))
implements(np.linalg.matrix_transpose, role="handles")(lambda x: x.mT)


@implements(np.linalg.outer)
def outer(x1: ArrayLike, x2: ArrayLike) -> Value:
    x1, x2 = asvalue(x1), asvalue(x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise ValueError(f"{user_line()}: np.linalg.outer takes vectors, not the shapes {x1.shape} and {x2.shape}")
    return x1[:, None] * x2


@implements(np.linalg.cross)
def cross(x1: ArrayLike, x2: ArrayLike, *, axis: int = -1) -> Value:
    x1, x2 = asvalue(x1), asvalue(x2)
    if x1.shape[axis] != 3 or x2.shape[axis] != 3:
        raise ValueError(f"{user_line()}: np.linalg.cross takes 3-vectors, not the shapes {x1.shape} and {x2.shape}")
    return np.cross(x1, x2, axis=axis)
