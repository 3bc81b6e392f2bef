"""The constant matrix M of M du/dt = f. Where it is singular, f has an algebraic part, which must stay zero."""

from dataclasses import dataclass, replace

import numpy as np

from flatgrad.ad import asarray
from flatgrad.ad.extension import Array, Tree, check, known_numbers, unprobed
from flatgrad.ode.layout import StateLayout
from flatgrad.ode.problem import as_real


@dataclass(frozen=True)
class SparseMass:
    """A mass matrix in coordinate form, without duplicates. Its zero rows are the algebraic equations, and ``empty`` is
    1 for them. ``unpivoted`` lists the rows whose diagonal entry may be zero."""

    rows: Array
    columns: Array
    values: Array
    empty: Array
    unpivoted: Array

    @classmethod
    def diagonal(cls, values: Array) -> "SparseMass":
        places = np.arange(values.size)
        return cls(places, places, values, (values == 0).astype(values.dtype), places[_may_be_zero(values)])

    def times(self, x: Array) -> Array:
        if self.rows is self.columns:
            return self.values * x
        total = np.zeros_like(asarray(x))
        np.add.at(total, self.rows, self.values * x[self.columns])
        return total

    def algebraic(self, x: Array) -> Array:
        """The algebraic part of a vector, or of each column of a matrix."""
        return (self.empty * x.T).T

    def dense(self) -> Array:
        matrix = np.zeros_like(asarray(self.values), shape=(self.empty.size, self.empty.size))
        matrix[self.rows, self.columns] = self.values
        return matrix

    def unprobed(self) -> "SparseMass":
        return replace(self, values=unprobed(self.values))


@dataclass(frozen=True)
class DenseMass:
    """A dense mass matrix. ``projector`` projects onto the orthogonal complement of its range: the algebraic part."""

    matrix: Array
    projector: Array

    def times(self, x: Array) -> Array:
        return self.matrix @ x

    def algebraic(self, x: Array) -> Array:
        return self.projector @ x

    def dense(self) -> Array:
        return self.matrix

    def unprobed(self) -> "DenseMass":
        return DenseMass(*unprobed((self.matrix, self.projector)))


Mass = SparseMass | DenseMass


def as_mass(given: Tree, layout: StateLayout) -> Mass:
    """Read ``mass=``: a dense or sparse matrix over the flattened state, or a diagonal in the form of the state."""
    n = layout.size
    is_sparse = hasattr(given, "tocoo")
    if not is_sparse and not _is_matrix(given, layout):
        return SparseMass.diagonal(_finite(layout.weights(given, "mass")))
    if layout.is_complex:
        raise TypeError("mass: a complex state takes only a real diagonal, given in the form of the state")
    matrix = given.tocsr().tocoo() if is_sparse else as_real(given, "mass")  # type: ignore[attr-defined]
    if matrix.shape != (n, n):
        raise ValueError(f"mass: expected a matrix of shape {(n, n)} or a diagonal like u0, found shape {matrix.shape}")
    if is_sparse:
        rows, columns = np.asarray(matrix.row, np.int64), np.asarray(matrix.col, np.int64)  # type: ignore[union-attr]
        values = _finite(as_real(matrix.data, "mass").astype(layout.dtype))
        weights = np.zeros_like(values, shape=n)
        np.add.at(weights, rows, np.abs(values))
        unpivoted = np.setdiff1d(np.arange(n), rows[(rows == columns) & ~_may_be_zero(values)])
        return SparseMass(rows, columns, values, (weights == 0).astype(layout.dtype), unpivoted)
    if type(given) is np.ndarray and np.count_nonzero(given) == np.count_nonzero(np.diag(given)):
        return SparseMass.diagonal(_finite(np.diag(given).astype(layout.dtype)))
    matrix = _finite(matrix)
    projector = np.eye(n) - matrix @ np.linalg.pinv(matrix, n * np.finfo(matrix.dtype).eps)
    is_singular = np.trace(projector) > 0.5  # otherwise it holds only rounding errors
    return DenseMass(matrix.astype(layout.dtype), np.where(is_singular, projector, 0).astype(layout.dtype))


def _is_matrix(given: Tree, layout: StateLayout) -> bool:
    is_nested = isinstance(given, list) and all(isinstance(row, list) for row in given)
    shape = asarray(given).shape if is_nested else getattr(given, "shape", ())
    return len(shape) == 2 and [shape] != [part.shape for part in layout.parts]


def _may_be_zero(values: Array) -> Array:
    numbers = known_numbers(values)
    return np.ones(values.shape, bool) if numbers is None else numbers == 0


def _finite(values: Array) -> Array:
    check(np.isfinite(values), "mass must be finite, but holds {}", values)
    return values
