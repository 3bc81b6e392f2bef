"""Constructors with SciPy's signatures. With no traced argument, they call SciPy's."""

import operator
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from flatgrad.ad.core import Shape, tree
from flatgrad.ad.core.dispatch import is_sparse
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import Array, ArrayLike, DTypeLike, Tree, Value
from flatgrad.ad.numpy.boundary import fresh, is_array, to_public, to_value
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.scipy.sparse.array import MatrixLike, SparseArray, build, constant, lift
from flatgrad.ad.scipy.sparse.matrix import as_array
from flatgrad.ad.scipy.sparse.pattern import Pattern, intern


def is_plain(x: object) -> bool:
    """Whether the tree holds nothing traced, so that SciPy itself can take it."""
    if is_sparse(x):
        return not isinstance(x, SparseArray) and type(getattr(x, "data", None)) is not TracedArray
    if tree.kind_of(type(x)):
        return all(map(is_plain, tree.leaves(x, is_sparse)))
    return not is_array(x) or (isinstance(x, np.ndarray | np.generic) and x.dtype != object)


def _indices(given: ArrayLike) -> np.ndarray:
    indices = np.asarray(constant(given))
    if indices.dtype.kind == "f" and np.all(np.isfinite(indices) & (np.trunc(indices) == indices)):
        indices = indices.astype(np.int64)  # indices from np.zeros or np.loadtxt are floats
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise ValueError(
            f"{user_line()}: the indices of a sparse array are vectors of integers, "
            f"not {indices.dtype} of shape {indices.shape}"
        )
    return indices


def _extent(indices: np.ndarray) -> int:
    if not indices.size:
        raise ValueError(f"{user_line()}: a sparse array with no stored values needs shape=")
    return int(indices.max()) + 1


def _given_pattern(format: str, parts: tuple[Any, ...], shape: Shape | None) -> Pattern:
    if len(parts) == 1:
        coords = [_indices(axis) for axis in parts[0]]
        if shape is not None and len(shape) != len(coords):
            raise ValueError(f"{user_line()}: shape {shape} needs {len(shape)} index arrays, not {len(coords)}")
        return intern("coo", [_extent(axis) for axis in coords] if shape is None else shape, coords, keep=True)
    if len(parts) != 2 or format == "coo":
        compressed = "" if format == "coo" else ", (data, indices, indptr)"
        raise TypeError(f"{user_line()}: {format}_array takes (data, (rows, columns)){compressed} or an array")
    indices, indptr = map(_indices, parts)
    if shape is None:
        shape = (len(indptr) - 1, _extent(indices))[:: 1 if format == "csr" else -1]
    return intern(format, shape, (indices, indptr), keep=True)


def _traced(data: ArrayLike) -> Array:
    return cast(Array, data) if type(data) is TracedArray else to_public(to_value(data))


def from_dense(x: object) -> SparseArray:
    """A dense array as COO with every entry stored: its zeros are unknown while tracing, and have derivatives too."""
    value = to_value(as_array(x))
    pattern = intern("coo", value.shape, [axis.ravel() for axis in np.indices(value.shape)])
    return SparseArray(pattern, to_public(value.reshape(-1)))


def _construct(format: str, arg1: Any, shape: Sequence[int] | None, dtype: DTypeLike | None, copy: bool) -> SparseArray:
    if is_plain(arg1):
        import scipy.sparse

        return getattr(scipy.sparse, f"{format}_array")(arg1, shape=shape, dtype=dtype, copy=copy)
    shape = None if shape is None else tuple(map(operator.index, shape))
    if isinstance(arg1, tuple):
        pattern, data = _given_pattern(format, arg1[1:], shape), _traced(arg1[0])
        if data.shape != (pattern.nnz,):
            raise ValueError(f"{user_line()}: there are {pattern.nnz} indices, but the data has shape {data.shape}")
    else:
        source = lift(arg1) if is_sparse(arg1) else from_dense(arg1)
        pattern, data = source.pattern, source.data
        if shape not in (None, pattern.shape):
            raise ValueError(f"{user_line()}: shape={shape}, but the array has shape {pattern.shape}")
    data = data if dtype is None else data.astype(dtype, copy=False)
    return build(pattern, fresh(data) if copy else data).asformat(format)


def coo_array(
    arg1: MatrixLike | tuple[Tree, ...],
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    copy: bool = False,
) -> SparseArray:
    """A sparse array in coordinate format, whose stored values may be traced.

    The indices are constants. Values at the same position add up.

    Args:
        arg1: ``(data, (rows, columns))``, three vectors of shape (nnz,); or a sparse or dense array. A traced dense
            array has all its entries stored, zeros included.
        shape: The shape, with one or two axes. By default, the smallest that holds the indices.
        dtype: The dtype of the values. By default, that of ``data``.
        copy: Whether to copy the values.

    Returns:
        SciPy's ``coo_array`` if nothing is traced, and otherwise a traced array with its interface.

    Raises:
        ValueError: If an index is out of range, or the lengths of the vectors differ.
        TraceError: If the indices are traced by ``jit`` or ``vmap``.

    Examples:
        >>> def loss(v):
        ...     return fg.sparse.coo_array((v, ([0, 0, 1], [1, 1, 0]))).power(2).sum()
        >>> fg.grad(loss)(np.array([1.0, 2.0, 4.0]))
        array([6., 6., 8.])
    """
    return _construct("coo", arg1, shape, dtype, copy)


def csr_array(
    arg1: MatrixLike | tuple[Tree, ...],
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    copy: bool = False,
) -> SparseArray:
    """A sparse array in compressed sparse row format, whose stored values may be traced.

    Row ``i`` holds ``data[indptr[i]:indptr[i + 1]]``, in the columns given by the same slice of ``indices``.

    Args:
        arg1: ``(data, indices, indptr)``, of shapes (nnz,), (nnz,) and (rows + 1,); or anything that ``coo_array``
            takes. The indices are constants.
        shape: The shape, with one or two axes. By default, the smallest that holds the indices.
        dtype: The dtype of the values. By default, that of ``data``.
        copy: Whether to copy the values.

    Returns:
        SciPy's ``csr_array`` if nothing is traced, and otherwise a traced array with its interface.

    Raises:
        ValueError: If an index is out of range, or ``indptr`` does not rise from 0 to nnz.
        TraceError: If the indices are traced by ``jit`` or ``vmap``.

    Examples:
        >>> def total(v):
        ...     return (fg.sparse.csr_array((v, [0, 1, 1], [0, 2, 3])) @ np.array([2.0, 3.0])).sum()
        >>> fg.grad(total)(np.ones(3))
        array([2., 3., 3.])
    """
    return _construct("csr", arg1, shape, dtype, copy)


def csc_array(
    arg1: MatrixLike | tuple[Tree, ...],
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    copy: bool = False,
) -> SparseArray:
    """A sparse array in compressed sparse column format, whose stored values may be traced.

    Column ``j`` holds ``data[indptr[j]:indptr[j + 1]]``, in the rows given by the same slice of ``indices``.

    Args:
        arg1: ``(data, indices, indptr)``, of shapes (nnz,), (nnz,) and (columns + 1,); or anything that ``coo_array``
            takes. The indices are constants.
        shape: The shape, (rows, columns). By default, the smallest that holds the indices.
        dtype: The dtype of the values. By default, that of ``data``.
        copy: Whether to copy the values.

    Returns:
        SciPy's ``csc_array`` if nothing is traced, and otherwise a traced array with its interface.

    Raises:
        ValueError: If an index is out of range, or ``indptr`` does not rise from 0 to nnz.
        TraceError: If the indices are traced by ``jit`` or ``vmap``.

    Examples:
        >>> fg.grad(lambda v: fg.sparse.csc_array((v, [0, 1, 1], [0, 2, 3]))[1, 0])(np.ones(3))
        array([0., 1., 0.])
    """
    return _construct("csc", arg1, shape, dtype, copy)


def _diagonal(values: Value, offset: int, shape: Shape) -> tuple[Value, np.ndarray, np.ndarray]:
    length = min(shape[0] + offset, shape[1] - offset, *shape)
    if length < 0:
        raise ValueError(f"{user_line()}: offset {offset} is out of range for shape {shape}")
    if values.ndim != 1 or (len(values) < length and len(values) != 1):
        raise ValueError(f"{user_line()}: diagonal {offset} of shape {shape} has {length} entries, not {values.shape}")
    steps = np.arange(length)
    return np.broadcast_to(values[:length], (length,)), steps + max(-offset, 0), steps + max(offset, 0)


def diags_array(
    diagonals: Sequence[ArrayLike] | Array,
    /,
    *,
    offsets: ArrayLike = 0,
    shape: Sequence[int] | None = None,
    format: str | None = None,
    dtype: DTypeLike | None = None,
) -> SparseArray:
    """A sparse array from its diagonals, which may be traced.

    Args:
        diagonals: One vector or scalar for each offset; a scalar is repeated along its diagonal. With a single integer
            as ``offsets``, just that diagonal.
        offsets: Distinct integers. 0 is the main diagonal, and positive offsets lie above it.
        shape: The shape, (rows, columns). By default, the square that the first diagonal fills.
        format: ``"csr"``, ``"csc"``, ``"coo"`` or ``"lil"``. The default is CSR for traced diagonals, and SciPy's
            default otherwise.
        dtype: The dtype of the values. By default, the common dtype of traced diagonals.

    Returns:
        SciPy's array if nothing is traced, and otherwise a traced array with its interface.

    Raises:
        ValueError: If an offset is repeated or out of range, or a diagonal is too short.

    Examples:
        >>> def total(k):
        ...     return fg.sparse.diags_array([-k, 2 * k], offsets=[1, 0], shape=(3, 3)).sum()
        >>> float(fg.grad(total)(1.0))
        4.0
    """
    offsets = constant(offsets)
    if is_plain(diagonals):
        import scipy.sparse

        return scipy.sparse.diags_array(diagonals, offsets=offsets, shape=shape, format=format, dtype=dtype)
    vectors = [to_value(d) for d in ([diagonals] if np.ndim(offsets) == 0 else diagonals)]
    vectors = [v if v.shape else v.reshape(1) for v in vectors]
    offsets = [operator.index(offset) for offset in np.atleast_1d(offsets)]
    if len(vectors) != len(offsets) or len(set(offsets)) < len(offsets):
        raise ValueError(f"{user_line()}: {len(vectors)} diagonals need as many different offsets, not {offsets}")
    shape = (len(vectors[0]) + abs(offsets[0]),) * 2 if shape is None else tuple(shape)
    parts = [_diagonal(v, offset, shape) for v, offset in zip(vectors, offsets, strict=True)]
    data, rows, columns = (np.concatenate(part) for part in zip(*parts, strict=True))
    return coo_array((to_public(data), (rows, columns)), shape, dtype).asformat(format or "csr")
