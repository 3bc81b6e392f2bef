"""Sets of input indices, represented as the nodes of a graph of unions.

An array of sets is an array of node numbers, so NumPy's indexing moves them. Only the sets that reach an output are
ever enumerated.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from flatgrad.ad.core.types import Shape

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Sets = np.ndarray  # of int64: 0 is the empty set, 1 to n are the inputs, and the rest are unions


class TooDenseError(Exception):
    """The sparsity pattern has more entries than the caller's limit."""


class Unions:
    def __init__(self, inputs: int) -> None:
        self.inputs, self.count = inputs, inputs + 1
        self._wholes: list[Sets] = [np.zeros(0, np.int64)]
        self._parts: list[Sets] = [np.zeros(0, np.int64)]

    def new(self, shape: Shape) -> Sets:
        """Sets that are empty until something is included in them."""
        start, self.count = self.count, self.count + math.prod(shape)
        return np.arange(start, self.count).reshape(shape)

    def include(self, wholes: Sets, parts: Sets) -> None:
        wholes, parts = np.broadcast_arrays(wholes, parts)
        some = parts != 0
        self._wholes.append(wholes[some])
        self._parts.append(parts[some])

    def union(self, a: Sets, b: Sets) -> Sets:
        result = np.array(np.maximum(a, b))
        lesser = np.minimum(a, b)
        mixed = (lesser != 0) & (lesser != result)
        if mixed.any():
            new = self.new((int(np.count_nonzero(mixed)),))
            self._wholes += [new, new]
            self._parts += [result[mixed], np.asarray(lesser)[mixed]]
            result[mixed] = new
        return result

    def along(self, sets: Sets, axes: Shape) -> Sets:
        """The unions along these axes, which are kept with length 1."""
        result = self.new(tuple(1 if i in axes else n for i, n in enumerate(sets.shape)))
        self.include(result, sets)
        return result

    def everything(self, arrays: list[Sets]) -> Sets:
        result = self.new(())
        for sets in arrays:
            self.include(result, sets)
        return result

    def to_matrix(self, sets: Sets, limit: float) -> "csr_array":
        """Enumerate the sets, as a boolean matrix with one row per set and one column per input."""
        from scipy.sparse import csr_array

        def matrix(rows: np.ndarray, columns: np.ndarray, height: int) -> "csr_array":
            return csr_array((np.ones(len(rows), bool), (rows, columns)), shape=(height, self.count))

        edges = matrix(np.concatenate(self._wholes), np.concatenate(self._parts), self.count)
        cyclic = bool(np.any(edges.indices >= np.repeat(np.arange(self.count), np.diff(edges.indptr))))
        front = matrix(np.arange(sets.size), sets.ravel(), sets.size)
        found, seen, sizes = csr_array((sets.size, self.inputs), dtype=bool), front, np.diff(edges.indptr)
        while front.nnz:
            found = found + front[:, 1 : self.inputs + 1]
            if found.nnz > limit or sizes[front.indices].sum() > 16 * limit:
                raise TooDenseError
            front = front @ edges
            if cyclic:
                front = front > seen
                seen = seen + front
        found.sort_indices()
        return found
