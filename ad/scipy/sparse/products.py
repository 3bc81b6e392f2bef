"""Two primitives, each the other's transpose: sparse times dense, and a dense product sampled on a pattern.

The pattern is CSR. Its index arrays are operands, so they are never embedded in generated source.
"""

from collections.abc import Sequence

import numpy as np

from flatgrad.ad.core import ArrayType, Flags, Primitive, Routine, zeros
from flatgrad.ad.core.elementwise import add_values
from flatgrad.ad.core.shapes import reshaped, transposed
from flatgrad.ad.core.types import JvpResult, Tangents, Value, VjpResult
from flatgrad.ad.primitives.indexing import gather, scatter
from flatgrad.ad.scipy.sparse.pattern import SciPyMatrix

_SAMPLE_BLOCK = 1 << 16  # elements gathered at a time, which keeps the memory independent of the width


def csr(data: Value, indices: Value, indptr: Value, columns: int) -> SciPyMatrix:
    """A SciPy CSR array on these operands, without copying them."""
    import scipy.sparse

    return scipy.sparse.csr_array((data, indices, indptr), shape=(len(indptr) - 1, columns))


def _routine(name: str, dtype: np.dtype, indices: ArrayType, *integers: int) -> Routine | None:
    native = dtype in (np.float32, np.float64) and indices.dtype == np.int32
    return Routine("sparse.h", name, dtype, integers) if native else None


def _coordinates(indices: Value, indptr: Value) -> tuple[Value, Value]:
    """The row and column of each stored value. Its row is the number of rows that end at or before it."""
    ends, blank = indptr[1:].astype(np.int64), zeros(ArrayType((indices.size + 1,), np.dtype(np.int64)))
    counts = scatter(blank, np.broadcast_to(np.int64(1), ends.shape), ends, axes=(0,), add=True)
    return np.cumsum(counts)[:-1], indices.astype(np.int64)


def as_columns(stack: Value) -> Value:
    """A batch of matrices side by side."""
    size, n, k = stack.shape
    return reshaped(transposed(stack, (1, 0, 2)), (n, size * k))


def from_columns(wide: Value, size: int, k: int) -> Value:
    return transposed(reshaped(wide, (len(wide), size, k)), (1, 0, 2))


class _Bilinear(Primitive):
    """``(a, b, indices, indptr)``, linear in each of the first two, which have one dtype."""

    total = True

    def is_better_in_parallel(self, *types: ArrayType) -> bool:
        return True

    def jvp(self, args: Sequence[Value], tangents: Tangents, **params: object) -> JvpResult:
        (a, b, *pattern), (ta, tb, *_) = args, tangents
        first = None if ta is None else self(ta, b, *pattern, **params)
        return self(*args, **params), add_values(first, None if tb is None else self(a, tb, *pattern, **params))


class SparseProduct(_Bilinear):
    """``(data, x, ...)``: ``A @ x``, or ``A.T @ x`` with ``transpose``, for a matrix ``x``."""

    name = "sparse_product"

    def evaluate(
        self, data: np.ndarray, x: np.ndarray, indices: np.ndarray, indptr: np.ndarray, columns: int, transpose: bool
    ) -> Value:
        matrix = csr(data, indices, indptr, columns)
        return (matrix.T if transpose else matrix) @ x

    def infer(self, *types: ArrayType, columns: int, transpose: bool) -> ArrayType:
        _, x, _, indptr = types
        return ArrayType((columns if transpose else indptr.size - 1, x.shape[1]), x.dtype)

    def vjp(self, args: Sequence[Value], active: Flags, columns: int, transpose: bool) -> VjpResult:
        data, x, *pattern = args

        def pullback(g: Value) -> list[Value | None]:
            return [
                sampled(*((x.conj(), g) if transpose else (g, x.conj())), *pattern) if active[0] else None,
                self(data.conj(), g, *pattern, columns=columns, transpose=not transpose) if active[1] else None,
                None,
                None,
            ]

        return self(*args, columns=columns, transpose=transpose), pullback

    def batch(self, args: Sequence[Value], batched: Flags, **params: object) -> Value:
        data, x, *pattern = args
        if sum(batched) > batched[1]:
            return NotImplemented
        return from_columns(self(data, as_columns(x), *pattern, **params), x.shape[0], x.shape[2])

    def in_parallel(self, data: Value, x: Value, indices: Value, indptr: Value, columns: int, transpose: bool) -> Value:
        source, target = _coordinates(indices, indptr)[:: 1 if transpose else -1]
        blank = zeros(ArrayType((columns if transpose else indptr.size - 1, x.shape[1]), x.dtype))
        return scatter(blank, data[:, None] * gather(x, source, axes=(0,)), target, axes=(0,), add=True)

    def routine(self, *types: ArrayType, columns: int, transpose: bool) -> Routine | None:
        _, x, indices, indptr = types
        if transpose:
            return _routine("csr_transposed_product", x.dtype, indices, indptr.size - 1, columns, x.shape[1])
        return _routine("csr_product", x.dtype, indices, indptr.size - 1, x.shape[1])


class SampledProduct(_Bilinear):
    """``(u, v, ...)``: the entries of ``u @ v.T`` at the stored positions."""

    name = "sampled_product"

    def evaluate(self, u: np.ndarray, v: np.ndarray, indices: np.ndarray, indptr: np.ndarray) -> Value:
        rows = np.repeat(np.arange(len(u)), np.diff(indptr))
        step = _SAMPLE_BLOCK // max(u.shape[1], 1) + 1
        blocks = [slice(start, start + step) for start in range(0, max(len(indices), 1), step)]
        return np.concatenate([np.einsum("pk,pk->p", u.take(rows[b], 0), v.take(indices[b], 0)) for b in blocks])

    def infer(self, u: ArrayType, v: ArrayType, indices: ArrayType, indptr: ArrayType) -> ArrayType:
        return ArrayType(indices.shape, u.dtype)

    def vjp(self, args: Sequence[Value], active: Flags) -> VjpResult:
        u, v, *pattern = args

        def pullback(g: Value) -> list[Value | None]:
            return [
                product(g, v.conj(), *pattern, columns=len(v), transpose=False) if active[0] else None,
                product(g, u.conj(), *pattern, columns=len(v), transpose=True) if active[1] else None,
                None,
                None,
            ]

        return self(*args), pullback

    def in_parallel(self, u: Value, v: Value, indices: Value, indptr: Value) -> Value:
        rows, columns = _coordinates(indices, indptr)
        return np.sum(gather(u, rows, axes=(0,)) * gather(v, columns, axes=(0,)), axis=1, dtype=u.dtype)

    def routine(self, u: ArrayType, v: ArrayType, indices: ArrayType, indptr: ArrayType) -> Routine | None:
        return _routine("csr_sampled_product", u.dtype, indices, *u.shape)


product, sampled = SparseProduct(), SampledProduct()
