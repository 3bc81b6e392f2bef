"""Sparse arithmetic on immutable values. Results have the formats that SciPy gives them."""

import math
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from flatgrad.ad.core import Shape
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.shapes import reshaped
from flatgrad.ad.core.types import Index, Value
from flatgrad.ad.numpy.functions.ufuncs import promoted
from flatgrad.ad.scipy.sparse import plans
from flatgrad.ad.scipy.sparse.pattern import Pattern, SciPyMatrix, as_grid, pattern_of
from flatgrad.ad.scipy.sparse.plans import add_up, take
from flatgrad.ad.scipy.sparse.products import product


class Sparse(NamedTuple):
    """A sparsity pattern and the vector of its stored values."""

    pattern: Pattern
    data: Value

    @property
    def shape(self) -> Shape:
        return self.pattern.shape

    @property
    def T(self) -> "Sparse":
        return Sparse(plans.transposed(self.pattern), self.data) if len(self.shape) == 2 else self


def _assembled(assembly: plans.Assembly, data: Value) -> Sparse:
    return Sparse(assembly.pattern, add_up(data, assembly.target, assembly.pattern.nnz))


def _paired(pairing: plans.Pairing, a: Value, b: Value) -> Sparse:
    return _assembled(pairing.result, take(a, pairing.left) * take(b, pairing.right))


def _result_format(a: Sparse) -> str:
    return "csc" if a.pattern.format == "csc" else "csr"


def canonical(a: Sparse, format: str | None = None) -> Sparse:
    """``a`` with its indices sorted and its duplicates added, in another format if one is given."""
    return _assembled(plans.canonical(a.pattern, format or a.pattern.format), a.data)


def dense(a: Sparse) -> Value:
    return reshaped(add_up(a.data, plans.positions(a.pattern, a.pattern.grid), math.prod(a.shape)), a.shape)


def diagonal(a: Sparse, k: int) -> Value:
    if len(a.shape) != 2:
        raise ValueError("diagonal requires two dimensions")
    length = max(min(a.shape[0] + min(k, 0), a.shape[1] - max(k, 0)), 0)
    return add_up(a.data, plans.on_diagonal(a.pattern, k), length + 1)[1:]


def rearranged(a: Sparse, operation: Callable[[SciPyMatrix], SciPyMatrix], legacy: bool = False) -> Sparse | Value:
    """Apply a SciPy operation that only selects or moves values. The result is sparse or dense, as SciPy's is."""
    a = canonical(a)
    numbers = operation(plans.numbered(a.pattern.fixed(), legacy))
    if hasattr(numbers, "nnz"):
        return Sparse(pattern_of(numbers), take(a.data, numbers.data - 1))
    flat = np.asarray(numbers).ravel()
    found = np.flatnonzero(flat)
    target = None if len(found) == len(flat) else found
    return reshaped(add_up(take(a.data, flat[found] - 1), target, len(flat)), np.shape(numbers))


def places(pattern: Pattern, index: Index) -> np.ndarray | None:
    """The positions in ``data`` of the entries that ``index`` selects. None unless each is stored exactly once."""
    if plans.canonical(pattern.fixed(), pattern.format).pattern.nnz != pattern.nnz:
        return None
    numbers = plans.numbered(pattern.fixed(), False)[index]
    if hasattr(numbers, "nnz"):
        return numbers.toarray() - 1 if numbers.nnz == math.prod(numbers.shape) else None
    return np.asarray(numbers) - 1 if np.all(numbers) else None


def add(a: Sparse, b: Sparse) -> Sparse:
    if a.shape != b.shape:
        raise ValueError(f"{user_line()}: cannot add sparse arrays of the shapes {a.shape} and {b.shape}")
    if a.pattern == b.pattern:
        return canonical(Sparse(a.pattern, a.data + b.data), _result_format(a))
    return _assembled(plans.union(a.pattern, b.pattern, _result_format(a)), np.concatenate([a.data, b.data]))


def _product_shape(a: Shape, b: Shape) -> Shape:
    if len(b) > 2:
        raise TraceError(f"{user_line()}: a traced sparse array has one or two axes, so it cannot broadcast to {b}")
    if any(m != n and 1 not in (m, n) for m, n in zip(as_grid(a), as_grid(b), strict=True)):
        raise ValueError(f"{user_line()}: cannot multiply a sparse array of shape {a} elementwise by shape {b}")
    return np.broadcast_shapes(a, b)


def _reshaped(a: Sparse, shape: Shape) -> Sparse:
    return a if a.shape == shape else cast(Sparse, rearranged(a, lambda numbers: numbers.reshape(shape)))


def _broadcast(a: Sparse, shape: Shape) -> Sparse:
    if a.shape == shape:
        return a
    grid = a.pattern.grid
    rows, columns = (np.arange(want) * (have != 1) for want, have in zip(as_grid(shape), grid, strict=True))
    return cast(Sparse, rearranged(a, lambda numbers: numbers.reshape(grid).tocsr()[rows][:, columns].reshape(shape)))


def multiply(a: Sparse, b: Sparse) -> Sparse:
    """The elementwise product, whose pattern is the intersection of the two."""
    shape, format = _product_shape(a.shape, b.shape), _result_format(a)
    if a.shape != shape and (b.shape == shape or a.pattern.grid[1] == 1):
        a, b = b, a
    if a.pattern.grid[0] == 1 == b.pattern.grid[1] and len(shape) == 2:  # a row times a column
        return canonical(cast(Sparse, matmul(_reshaped(b, b.pattern.grid), _reshaped(a, a.pattern.grid))), format)
    a, b = _broadcast(a, shape), canonical(b)
    return _paired(plans.intersection(a.pattern, b.pattern, format), a.data, b.data)


def sample(x: Value, pattern: Pattern) -> Value:
    """The entries of a dense array, broadcast, at the stored positions."""
    return take(reshaped(x, (x.size,)), plans.positions(pattern, as_grid(x.shape)))


def multiply_dense(a: Sparse, x: Value) -> Sparse:
    a = _broadcast(a, _product_shape(a.shape, x.shape))
    return Sparse(a.pattern if x.size == 1 else plans.listed(a.pattern), a.data * sample(x, a.pattern))


def restricted(a: Sparse, pattern: Pattern) -> Value:
    """The entries of ``a`` at the stored positions of another pattern."""
    a = canonical(a)
    found, places = plans.overlap(pattern, a.pattern)
    return add_up(take(a.data, places), found, pattern.nnz)


def matmul(a: Sparse | Value, b: Sparse | Value) -> Sparse | Value:
    """``a @ b``, of which at least one is sparse."""
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-2:][0]:
        raise ValueError(f"{user_line()}: matmul cannot multiply the shapes {a.shape} and {b.shape}")
    if max(len(a.shape), len(b.shape)) > 2:
        raise TraceError(f"{user_line()}: a sparse product takes vectors and matrices; use vmap for a stack of them")
    shape = a.shape[:-1] + b.shape[1:]
    if not isinstance(a, Sparse):
        return reshaped(_times_dense(cast(Sparse, b).T, a.T).T, shape)
    if not isinstance(b, Sparse):
        return reshaped(_times_dense(a, b), shape)
    format = _result_format(a)
    a, b = _reshaped(a, a.pattern.grid), canonical(_reshaped(b, (*b.shape, 1)[:2]), "csr")
    result = _paired(plans.contraction(a.pattern, b.pattern, format), a.data, b.data)
    return _reshaped(result, shape) if shape else result.data.sum(dtype=result.data.dtype)


def _times_dense(a: Sparse, x: Value) -> Value:
    """``a @ x`` as a matrix. CSC needs no conversion: it is the transpose of a CSR matrix on the same arrays."""
    a = canonical(a, "csr") if a.pattern.format == "coo" else a
    transpose = a.pattern.format == "csc"
    data, x = promoted(a.data, reshaped(x, (*x.shape, 1)[:2]))
    return product(data, x, *plans.operands(a.pattern), columns=a.pattern.grid[not transpose], transpose=transpose)
