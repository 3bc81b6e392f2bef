"""Sparse arrays made from traced values and from each other. Formats other than COO, CSR and CSC become CSR."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import scipy.sparse as ss

from flatgrad.ad.core.dispatch import is_sparse
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import Array, ArrayLike, DTypeLike, Shape, Value
from flatgrad.ad.numpy.boundary import to_public, to_value
from flatgrad.ad.scipy.sparse import algebra, constructors, plans
from flatgrad.ad.scipy.sparse.array import MatrixLike, SparseArray, constant, lift
from flatgrad.ad.scipy.sparse.constructors import from_dense, is_plain
from flatgrad.ad.scipy.sparse.pattern import FORMATS, SciPyMatrix
from flatgrad.scipy.dispatch import overrides, overrides_method, refuse_option

Blocks = Sequence[Sequence[MatrixLike | None]]


def _finished(
    matrix: MatrixLike, legacy: bool, format: str | None = None, dtype: DTypeLike | None = None
) -> SparseArray:
    own = lift(matrix)
    own = SparseArray(own.pattern, own.data if dtype is None else own.data.astype(dtype), legacy)
    return own.asformat(format if format in (None, "lil", *FORMATS) else "csr")


def _override_class(format: str, legacy: bool) -> None:
    @overrides(getattr(ss, f"{format}_{'matrix' if legacy else 'array'}"), ignores="maxprint")
    def construct(
        arg1: object, shape: Shape | None = None, dtype: DTypeLike | None = None, copy: bool = False
    ) -> SparseArray:
        if format == "dia" and isinstance(arg1, tuple):
            return _finished(_by_diagonals(arg1[0], arg1[1], shape), legacy, "csr", dtype)
        if legacy and not isinstance(arg1, tuple) and not is_sparse(arg1):
            arg1 = np.atleast_2d(to_public(to_value(arg1)))
        make = getattr(constructors, f"{format if format in FORMATS else 'csr'}_array")
        return _finished(make(arg1, shape, dtype, copy), legacy, "lil" if format == "lil" else None)


for _format in (*FORMATS, "dia", "lil"):
    _override_class(_format, False)
    _override_class(_format, True)


def _diagonals(
    legacy: bool,
    diagonals: Sequence[ArrayLike] | Array,
    offsets: ArrayLike = 0,
    shape: Shape | None = None,
    format: str | None = None,
    dtype: DTypeLike | None = None,
) -> SparseArray:
    return _finished(constructors.diags_array(diagonals, offsets=offsets, shape=shape), legacy, format, dtype)


overrides(ss.diags)(functools.partial(_diagonals, True))
overrides(ss.diags_array)(functools.partial(_diagonals, False))


def _selected(numbers: SciPyMatrix, data: Value) -> SparseArray:
    """The array that has ``data[k - 1]`` where SciPy's has the number ``k``."""
    numbers = numbers if numbers.format in FORMATS else numbers.tocsr()
    numbers.eliminate_zeros()
    own = lift(numbers)
    return SparseArray(own.pattern, to_public(plans.take(data, own.data.astype(np.int64) - 1)), own.legacy)


def _by_diagonals(data: ArrayLike, offsets: ArrayLike, shape: Shape | None) -> SparseArray:
    rows = np.atleast_2d(to_value(data))
    numbers = np.arange(1, rows.size + 1).reshape(rows.shape)
    return _selected(ss.dia_array((numbers, constant(offsets)), shape=shape), rows.ravel())


@overrides(ss.spdiags)
def spdiags(
    data: ArrayLike, diags: ArrayLike, m: int | Shape | None = None, n: int | None = None, format: str | None = None
) -> SparseArray:
    size = to_value(data).shape[-1] if m is None else m
    shape = size if isinstance(size, tuple) else (size, size if n is None else n)
    return _finished(_by_diagonals(data, diags, shape), True, format)


class _Numbering:
    """Replaces stored values by their 1-based indices, so that SciPy's result shows where each value goes."""

    def __init__(self) -> None:
        self.parts: list[Value] = []

    def __call__(self, block: MatrixLike | None) -> SciPyMatrix:
        if block is None:
            return None
        start = 1 + sum(part.size for part in self.parts)
        if not is_sparse(block):
            dense = to_value(block)
            kept = dense != 0 if is_plain(block) else True
            self.parts.append(dense.ravel())
            return np.atleast_2d((start + np.arange(dense.size).reshape(dense.shape)) * kept)
        own = lift(block)
        pattern, data = algebra.canonical(own.value)
        self.parts.append(data)
        return pattern.to_scipy(start + np.arange(pattern.nnz), own.legacy)

    def result(self, numbers: SciPyMatrix, dtype: DTypeLike | None = None) -> SparseArray:
        data = np.concatenate(self.parts)
        return _selected(numbers, data if dtype is None else data.astype(dtype))


def _override_grid(original: Callable[..., SciPyMatrix]) -> None:
    @overrides(original)
    def join(blocks: Blocks, format: str | None = None, dtype: DTypeLike | None = None) -> SparseArray:
        number = _Numbering()
        return number.result(original([list(map(number, row)) for row in blocks], format=format), dtype)


def _in_line(
    original: Callable[..., SciPyMatrix],
    blocks: Sequence[MatrixLike],
    format: str | None = None,
    dtype: DTypeLike | None = None,
) -> SparseArray:
    number = _Numbering()
    return number.result(original(list(map(number, blocks)), format), dtype)


def triangle(original: Callable[..., SciPyMatrix], A: MatrixLike, k: int = 0, format: str | None = None) -> SparseArray:
    number = _Numbering()
    return number.result(original(number(A), k, format))


_override_grid(ss.bmat)
_override_grid(ss.block_array)
overrides(ss.hstack)(functools.partial(_in_line, ss.hstack))
overrides(ss.vstack)(functools.partial(_in_line, ss.vstack))
overrides(ss.block_diag)(lambda mats, format=None, dtype=None: _in_line(ss.block_diag, mats, format, dtype))
overrides(ss.tril)(functools.partial(triangle, ss.tril))
overrides(ss.triu)(functools.partial(triangle, ss.triu))


def _factor(x: MatrixLike) -> SparseArray:
    own = lift(x) if is_sparse(x) else lift(ss.coo_array(x)) if is_plain(x) else from_dense(x)
    if own.ndim != 2:
        refuse_option("sparse.kron", f"a factor of shape {own.shape}")
    return own


def _is_legacy(*operands: MatrixLike) -> bool:
    return all(lift(x).legacy for x in operands if is_sparse(x))


@overrides(ss.kron)
def kron(A: MatrixLike, B: MatrixLike, format: str | None = None) -> SparseArray:
    a, b = _factor(A).value, _factor(B).value
    assembly = plans.kronecker(a.pattern, b.pattern)
    data = plans.add_up((a.data[:, None] * b.data).ravel(), assembly.target, assembly.pattern.nnz)
    return _finished(SparseArray(assembly.pattern, to_public(data)), _is_legacy(A, B), format)


@overrides(ss.kronsum)
def kronsum(A: MatrixLike, B: MatrixLike, format: str | None = None) -> SparseArray:
    a, b = _factor(A), _factor(B)
    if a.shape[0] != a.shape[1] or b.shape[0] != b.shape[1]:
        raise ValueError(f"{user_line()}: kronsum takes square matrices, not the shapes {a.shape} and {b.shape}")
    total = kron(ss.eye_array(b.shape[0], dtype=a.dtype), a) + kron(b, ss.eye_array(a.shape[0], dtype=b.dtype))
    return _finished(total, _is_legacy(A, B), format)


def _is_matrix(x: object, format: str | None = None) -> bool:
    return isinstance(x, SparseArray) and x.legacy and format in (None, x.format)


overrides(ss.issparse)(lambda x: is_sparse(x))
overrides(ss.isspmatrix)(lambda x: _is_matrix(x))
for _format in (*FORMATS, "dia", "bsr", "lil", "dok"):
    overrides(getattr(ss, f"isspmatrix_{_format}"))(lambda x, format=_format: _is_matrix(x, format))
for _cls in (ss.sparray, ss.spmatrix):
    overrides_method(_cls, "multiply")(lambda self, other: lift(self).multiply(other))
    overrides_method(_cls, "__matmul__")(lambda self, other: lift(self) @ other)
    overrides_method(_cls, "dot")(lambda self, other: lift(self).dot(other))
