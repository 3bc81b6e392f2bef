"""LU factorisation, and LU and triangular solves. A singular matrix gives infinities or NaN, never an error.

The operands are stacks of matrices, all with the same leading shape and dtype.
"""

import math

import numpy as np

from flatgrad.ad.core import ArrayType, Primitive, Routine
from flatgrad.ad.core.elementwise import add_values
from flatgrad.ad.core.shapes import batch_size, reshaped, transposed, with_batch
from flatgrad.ad.core.types import Cotangents, Flags, JvpResult, Value, Values, VjpResult
from flatgrad.ad.primitives.products import adjoint as hermitian
from flatgrad.ad.primitives.products import matmul, swap


def diagonal(a: Value) -> Value:
    """The diagonal of each matrix."""
    rows, columns = a.shape[-2:]
    return reshaped(a, (*a.shape[:-2], rows * columns))[..., : min(rows, columns) * (columns + 1) : columns + 1]


def triangle(a: Value, lower: bool, strict: bool = False) -> Value:
    """Each matrix with zeros outside one triangle."""
    below = np.tri(a.shape[-2], a.shape[-1], -1 if lower == strict else 0, bool)
    return np.where(below if lower else ~below, a, 0)


def small_routine(name: str, a: ArrayType, *integers: int, most: float = 64, scratch: int = 0) -> Routine | None:
    """The routine of linalg.h for a stack of square matrices, if they are real and have at most ``most`` rows.
    Beyond that, LAPACK is quicker."""
    n = a.shape[-1]
    if a.dtype.kind != "f" or n > most:
        return None
    return Routine(
        "linalg.h", name, a.dtype, (math.prod(a.shape[:-2]), n, *map(int, integers)), scratch, n * n * (n + 32)
    )


def lapack_routine(name: str, a: ArrayType, *integers: int, scratch: int = 0) -> Routine | None:
    """The routine of lapack.h for a stack of square matrices."""
    if a.dtype.char not in "fdFD" or not a.size:
        return None
    sizes = (math.prod(a.shape[:-2]), a.shape[-1], *map(int, integers))
    return Routine("lapack.h", f"lapack_{name}", a.dtype, sizes, scratch)


class Stacked(Primitive):
    """A primitive that treats the leading axes of its operands as a stack."""

    def batch(self, args: Values, batched: Flags, **params: object) -> Value:
        size = batch_size(args, batched)
        return self(*[with_batch(a, flag, size) for a, flag in zip(args, batched, strict=True)], **params)


def _suits_lapack(a: Value) -> bool:
    """Whether one LAPACK call per matrix is faster than one NumPy operation per row across the whole stack."""
    return bool(a.size) and (a.shape[-1] > 16 or math.prod(a.shape[:-2]) <= 4 * a.shape[-1])


def _eliminate(a: np.ndarray) -> list[Value]:
    """Gaussian elimination with partial pivoting, on all matrices at once."""
    count, n = math.prod(a.shape[:-2]), a.shape[-1]
    lu, order, each = a.reshape(count, n, n).copy(), np.tile(np.arange(n), (count, 1)), np.arange(count)
    for k in range(n - 1):
        best = k + np.abs(lu[:, k:, k]).argmax(-1)
        for rows in (lu, order):
            rows[each, k], rows[each, best] = rows[each, best], rows[each, k]
        pivot = lu[:, k, k, None]
        lu[:, k + 1 :, k] /= np.where(pivot == 0, 1, pivot)
        lu[:, k + 1 :, k + 1 :] -= lu[:, k + 1 :, k, None] * lu[:, k, None, k + 1 :]
    return [lu.reshape(a.shape), order.reshape(a.shape[:-1])]


def _substitute(a: np.ndarray, b: np.ndarray, adjoint: bool, lower: bool, unit: bool) -> np.ndarray:
    x, n = b.copy(), a.shape[-1]
    if b.size and _suits_lapack(a):
        from scipy.linalg import get_blas_funcs

        trsm = get_blas_funcs("trsm", dtype=a.dtype)
        for m in np.ndindex(a.shape[:-2]):  # BLAS sees the transposes of arrays in C order, and solves from the right
            x[m] = trsm(1, a[m].T, x[m].T, 1, not lower, 2 * adjoint, unit, True).T
        return x
    matrix, lower = hermitian(a) if adjoint else a, lower != adjoint
    with np.errstate(all="ignore"):
        for i in range(n) if lower else reversed(range(n)):
            rest = slice(i + 1, None) if lower else slice(i)
            x[..., i, :] /= 1 if unit else matrix[..., i, i, None]
            x[..., rest, :] -= matrix[..., rest, i, None] * x[..., i, None, :]
    return x


class LUFactors(Stacked):
    """``a -> (lu, order)`` with ``a[order] = L @ U``. The factors only feed LUSolve, which has the derivative."""

    name = "lu"
    multiple = total = True
    differentiable = False

    def evaluate(self, a: np.ndarray) -> list[Value]:
        if not _suits_lapack(a):
            with np.errstate(all="ignore"):
                return _eliminate(a)
        from scipy.linalg import get_lapack_funcs

        getrf = get_lapack_funcs("getrf", dtype=a.dtype)
        lu, order = np.empty(a.shape, a.dtype), np.empty(a.shape[:-1], np.int64)
        for i in np.ndindex(a.shape[:-2]):
            lu[i], swaps, _ = getrf(a[i])
            rows = list(range(len(swaps)))
            for k, other in enumerate(swaps.tolist()):
                rows[k], rows[other] = rows[other], rows[k]
            order[i] = rows
        return [lu, order]

    def infer(self, a: ArrayType) -> list[ArrayType]:
        return [a, ArrayType(a.shape[:-1], np.dtype(np.int64))]

    def routine(self, a: ArrayType) -> Routine | None:
        return small_routine("lu", a, most=128) or lapack_routine("lu", a, scratch=8 * a.shape[-1])


class _DenseSolve(Stacked):
    """``(a, b, *factors)``: the x of shape ``(..., n, k)`` with ``a @ x = b``, or ``aᴴ @ x = b`` if ``adjoint``."""

    total = True

    def read(self, a: Value, **form: bool) -> Value:
        """The matrix with zeros in the entries that the solve ignores."""
        return a

    def infer(self, a: ArrayType, b: ArrayType, *factors: ArrayType, **params: object) -> ArrayType:
        return b

    def jvp(self, args: Values, tangents: Values, adjoint: bool, **form: bool) -> JvpResult:
        (a, _, *factors), (da, db, *_) = args, tangents
        x = self(*args, adjoint=adjoint, **form)
        if da is not None:
            da = self.read(da, **form)
            db = add_values(db, -matmul(hermitian(da) if adjoint else da, x))
        return x, None if db is None else self(a, db, *factors, adjoint=adjoint, **form)

    def vjp(self, args: Values, active: Flags, adjoint: bool, **form: bool) -> VjpResult:
        a, _, *factors = args
        x = self(*args, adjoint=adjoint, **form)

        def pullback(g: Value) -> Cotangents:
            gb, ga = self(a, g, *factors, adjoint=not adjoint, **form), None
            if active[0]:
                ga = self.read(matmul(-x, hermitian(gb)) if adjoint else matmul(-gb, hermitian(x)), **form)
            return [ga, gb, *[None] * len(factors)]

        return x, pullback

    def batch(self, args: Values, batched: Flags, **params: object) -> Value:
        a, b, *factors = args
        if batched[0] or any(batched[2:]):
            return super().batch(args, batched, **params)
        # The batch shares the matrix, so its elements are just more right-hand sides.
        columns = transposed(b, [*range(1, b.ndim), 0])
        x = self(a, reshaped(columns, (*b.shape[1:-1], b.shape[-1] * b.shape[0])), *factors, **params)
        return transposed(reshaped(x, columns.shape), [b.ndim - 1, *range(b.ndim - 1)])

    def routine(self, a: ArrayType, b: ArrayType, *factors: ArrayType, **params: bool) -> Routine | None:
        flags = [params[name] for name in ("adjoint", "lower", "unit") if name in params]
        k = b.shape[-1]
        if small := small_routine(self.name, a, k, *flags, most=512 / math.sqrt(max(k, 1))):
            return small
        scratch = a.shape[-1] * k * b.dtype.itemsize if factors else 0
        return lapack_routine(self.name, a, k, *flags, scratch=scratch) if k else None


class TriangularSolve(_DenseSolve):
    name = "triangular_solve"

    def evaluate(self, a: np.ndarray, b: np.ndarray, adjoint: bool, lower: bool, unit: bool) -> Value:
        return _substitute(a, b, adjoint, lower, unit)

    def read(self, a: Value, **form: bool) -> Value:
        return triangle(a, form["lower"], strict=form["unit"])


class LUSolve(_DenseSolve):
    name = "lu_solve"

    def evaluate(self, a: np.ndarray, b: np.ndarray, lu: np.ndarray, order: np.ndarray, adjoint: bool) -> Value:
        x = b if adjoint else np.take_along_axis(b, order[..., None], -2)
        for lower in (not adjoint, adjoint):
            x = _substitute(lu, x, adjoint, lower, unit=lower)
        return np.take_along_axis(x, order.argsort()[..., None], -2) if adjoint else x


def divide_left(a: Value, b: Value, lower: bool) -> Value:
    """``inv(a) @ b`` for a triangular ``a``."""
    return triangular_solve(a, b, adjoint=False, lower=lower, unit=False)


def divide_right(b: Value, a: Value, lower: bool) -> Value:
    """``b @ inv(a)`` for a triangular ``a``."""
    return hermitian(triangular_solve(a, hermitian(b), adjoint=True, lower=lower, unit=False))


def inverse_transpose(a: Value) -> Value:
    identity = np.broadcast_to(np.eye(a.shape[-1], dtype=a.dtype), a.shape)
    return swap(lu_solve(a, identity, *lu(a), adjoint=False))


lu, lu_solve, triangular_solve = LUFactors(), LUSolve(), TriangularSolve()
