"""Plans, the index arithmetic of sparse operations: the pattern of a result, and where each stored value goes."""

from typing import NamedTuple

import numpy as np

from flatgrad.ad.core import ArrayType, Shape, zeros
from flatgrad.ad.core.types import Value
from flatgrad.ad.primitives.indexing import gather, scatter
from flatgrad.ad.scipy.sparse.pattern import Pattern, SciPyMatrix, as_grid, intern, planned

Coords = tuple[np.ndarray, np.ndarray]
Places = np.ndarray | None  # int64 positions in a vector; None is the identity


def take(data: Value, source: Places) -> Value:
    return data if source is None else gather(data, source, axes=(0,))


def add_up(data: Value, target: Places, size: int) -> Value:
    """A vector of this size, with each value added at its target."""
    if target is None:
        return data
    return scatter(zeros(ArrayType((size,), data.dtype)), data, target, axes=(0,), add=True)


def keys(format: str, grid: tuple[int, int], coords: Coords) -> np.ndarray:
    """Each position as one integer, which increases in the format's storage order."""
    rows, columns = coords
    return columns * grid[0] + rows if format == "csc" else rows * grid[1] + columns


class Assembly(NamedTuple):
    """A sorted pattern without duplicates, and the position in it of each input value."""

    pattern: Pattern
    target: Places


def assemble(format: str, shape: Shape, coords: Coords) -> Assembly:
    grid = as_grid(shape)
    if grid[0] * grid[1] >= 2**63:
        raise ValueError(f"a traced sparse array has fewer than 2**63 positions, not shape {shape}")
    unique, target = keys(format, grid, coords), None
    if (unique[1:] <= unique[:-1]).any():
        unique, target = np.unique(unique, return_inverse=True)
    count, length = grid[::-1] if format == "csc" else grid
    major, minor = np.divmod(unique, length)
    arrays = (major, minor)[-len(shape) :] if format == "coo" else (minor, major.searchsorted(np.arange(count + 1)))
    return Assembly(intern(format, shape, arrays), target)


@planned
def canonical(pattern: Pattern, format: str) -> Assembly:
    return assemble(format, pattern.shape, pattern.coords)


@planned
def union(a: Pattern, b: Pattern, format: str) -> Assembly:
    """The pattern of a sum, and the places of the values of ``a`` followed by those of ``b``."""
    rows, columns = (np.concatenate(pair) for pair in zip(a.coords, b.coords, strict=True))
    return assemble(format, a.shape, (rows, columns))


def broadcast_coords(pattern: Pattern, grid: tuple[int, int]) -> Coords:
    """Where each stored position of ``pattern`` reads an operand of shape ``grid`` that is broadcast to it."""
    rows, columns = (axis * (length != 1) for axis, length in zip(pattern.coords, grid, strict=True))
    return rows, columns


@planned
def operands(pattern: Pattern) -> tuple[np.ndarray, ...]:
    """The index arrays, to be handed to a primitive."""
    return pattern.arrays


@planned
def positions(pattern: Pattern, grid: tuple[int, int]) -> np.ndarray:
    """Where each stored value lies in a flattened dense array of shape ``grid`` that is broadcast to the pattern."""
    return keys("csr", grid, broadcast_coords(pattern, grid))


@planned
def along(pattern: Pattern, axis: int) -> np.ndarray:
    """The row or the column of each stored value."""
    return pattern.coords[axis]


@planned
def on_diagonal(pattern: Pattern, k: int) -> np.ndarray:
    """The place of each stored value on diagonal ``k``, plus one; 0 if it lies elsewhere."""
    rows, columns = pattern.coords
    return np.where(columns - rows == k, np.minimum(rows, columns) + 1, 0)


@planned
def overlap(a: Pattern, b: Pattern) -> tuple[np.ndarray, np.ndarray]:
    """The stored values of ``a`` whose position the canonical ``b`` stores too, and their places in ``b``."""
    stored, wanted = keys(b.format, b.grid, b.coords), keys(b.format, b.grid, broadcast_coords(a, b.grid))
    places = stored.searchsorted(wanted)
    found = np.flatnonzero(np.append(stored, -1)[places] == wanted)
    return found, places[found]


class Pairing(NamedTuple):
    """A result whose values are sums of ``a[left] * b[right]``."""

    left: Places
    right: Places
    result: Assembly


@planned
def intersection(a: Pattern, b: Pattern, format: str) -> Pairing:
    """The elementwise product, for a canonical ``b``."""
    left, right = overlap(a, b)
    return Pairing(left, right, assemble(format, a.shape, (a.coords[0][left], a.coords[1][left])))


@planned
def contraction(a: Pattern, b: Pattern, format: str) -> Pairing:
    """The matrix product, for ``b`` in CSR: each entry (i, k) of ``a`` is paired with row k of ``b``."""
    (rows, inner), indptr = a.coords, b.arrays[1].astype(np.int64)
    counts = np.diff(indptr)[inner]
    left = np.repeat(np.arange(a.nnz), counts)
    right = np.arange(len(left)) + (indptr[inner] - (counts.cumsum() - counts))[left]
    return Pairing(left, right, assemble(format, (a.shape[0], b.shape[1]), (rows[left], b.coords[1][right])))


@planned
def kronecker(a: Pattern, b: Pattern) -> Assembly:
    """The Kronecker product, and the place in it of each value of ``a`` times each of ``b``."""
    rows, columns = ((i[:, None] * n + j).ravel() for i, j, n in zip(a.coords, b.coords, b.shape, strict=True))
    return assemble("csr", (a.shape[0] * b.shape[0], a.shape[1] * b.shape[1]), (rows, columns))


@planned
def transposed(pattern: Pattern) -> Pattern:
    """The pattern of the transpose, which keeps the values in their order."""
    arrays = pattern.arrays[::-1] if pattern.format == "coo" else pattern.arrays
    return intern({"csr": "csc", "csc": "csr", "coo": "coo"}[pattern.format], pattern.shape[::-1], arrays)


@planned
def listed(pattern: Pattern) -> Pattern:
    """The pattern in COO, which keeps the values in their order."""
    return intern("coo", pattern.shape, pattern.coords[-len(pattern.shape) :])


@planned
def numbered(pattern: Pattern, legacy: bool) -> SciPyMatrix:
    """A SciPy array whose values are 1, 2, 3, ..., so that an operation on it shows where each stored value goes."""
    return pattern.to_scipy(np.arange(1, pattern.nnz + 1), legacy)
