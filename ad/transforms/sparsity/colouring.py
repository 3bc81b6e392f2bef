"""Computing a sparse Jacobian from a few matrix-vector products, by column colouring (Curtis, Powell and Reid).

Columns that share no row get the same colour, and one product yields all their entries. A dense row would force a
separate colour on every column, so dense rows are computed by transposed products instead.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flatgrad.ad.core import or_zeros, type_of
from flatgrad.ad.core.dual import jvp_flat
from flatgrad.ad.core.graph import Closure, stage, without_effects
from flatgrad.ad.core.tape import vjp_flat
from flatgrad.ad.core.types import Value
from flatgrad.ad.primitives.control.batching import batch_flat
from flatgrad.ad.primitives.indexing import gather
from flatgrad.ad.scipy.sparse.algebra import Sparse
from flatgrad.ad.scipy.sparse.pattern import Pattern, intern, pattern_of
from flatgrad.ad.transforms.custom import ForwardModeError
from flatgrad.ad.transforms.sparsity.dependence import pattern_of_linear


class Compression(NamedTuple):
    """The seed vectors for products from the right and from the left, and the position of each entry in the results."""

    right: np.ndarray
    left: np.ndarray
    places: np.ndarray


def _greedy(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Greedy colouring: each column gets the lowest colour unused in its rows.

    A row's colours are kept as a bit set.
    """
    by_column = rows[np.argsort(columns, kind="stable")].tolist()
    ends = np.cumsum(np.bincount(columns, minlength=shape[1])).tolist()
    taken, colours = [0] * shape[0], []
    for start, stop in itertools.pairwise([0, *ends]):
        own, forbidden = by_column[start:stop], 0
        for row in own:
            forbidden |= taken[row]
        free = ~forbidden & (forbidden + 1)
        for row in own:
            taken[row] |= free
        colours.append(free.bit_length() - 1)
    return np.array(colours, np.int64)


def _dense_rows(lengths: np.ndarray) -> np.ndarray:
    """Choose the dense rows, by minimising a cost of two products for each plus the length of the longest other row."""
    order = np.argsort(-lengths, kind="stable")
    costs = 2 * np.arange(len(order) + 1) + np.append(lengths[order], 0)
    return order[: np.argmin(costs)]


@functools.lru_cache(8)
def compression(pattern: Pattern) -> Compression:
    (m, n), (rows, columns) = pattern.shape, pattern.coords
    full = _dense_rows(np.bincount(rows, minlength=m))
    rank = np.full(m, -1)
    rank[full] = np.arange(len(full))
    short = rank[rows] < 0
    colours = _greedy(rows[short], columns[short], (m, n))
    count = int(colours.max(initial=0)) + 1
    places = np.where(short, colours[columns] * m + rows, count * m + rank[rows] * n + columns)
    return Compression(colours == np.arange(count)[:, None], full[:, None] == np.arange(m), places)


def _entries(pattern: Pattern, linear: Callable[[Value], list[Value]], source: np.dtype, target: np.dtype) -> Value:
    right, left, places = compression(pattern)
    products = batch_flat(linear, [right.astype(source)], [True])[0][0].reshape(-1)
    if len(left):
        origin = np.zeros(pattern.shape[1], source)
        pullback = vjp_flat(linear, [origin], [True])[1]
        (rows,), _ = batch_flat(lambda g: [or_zeros(pullback([g])[0], origin)], [left.astype(target)], [True])
        products = np.concatenate([products, rows.reshape(-1)])
    return gather(products, places, axes=(0,))


@functools.lru_cache(8)
def _transposed(pattern: Pattern) -> tuple[Pattern, np.ndarray]:
    turned = pattern.to_scipy(np.arange(pattern.nnz)).T.tocsr()
    return pattern_of(turned), turned.data


class ColouredJacobian:
    """The sparse Jacobian of the first result of a recorded function, from a real vector to a real vector.

    The pattern is read from the graph of the derivative, so it respects custom rules and is valid at every point.
    """

    def __init__(self, function: Closure, mode: str = "auto", limit: float = math.inf) -> None:
        graph = function.graph
        self._function = Closure(without_effects(graph), function.captured)
        self._x, self._y = type_of(graph.inputs[-1]), type_of(graph.outputs[0])
        self._reverse = mode == "reverse"
        try:
            self._linear = self._record()
        except ForwardModeError:
            if mode != "auto":
                raise
            self._reverse = True
            self._linear = self._record()
        found = pattern_of_linear(self._linear, limit)
        self._own = intern("csr", found.shape, (found.indices, found.indptr))
        self.pattern = _transposed(self._own)[0] if self._reverse else self._own

    def _record(self) -> Closure:
        def first(x: Value) -> list[Value]:
            return self._function(x)[:1]

        def push(x: Value, tangent: Value) -> list[Value]:
            return [or_zeros(jvp_flat(first, [x], [tangent])[1][0], self._y)]

        def pull(x: Value, cotangent: Value) -> list[Value]:
            return [or_zeros(vjp_flat(first, [x], [True])[1]([cotangent])[0], self._x)]

        return stage(pull, [self._x, self._y]) if self._reverse else stage(push, [self._x, self._x])

    def __call__(self, x: Value) -> Sparse:
        source, target = (self._y, self._x) if self._reverse else (self._x, self._y)
        data = _entries(self._own, lambda v: self._linear(x, v), source.dtype, target.dtype)
        return Sparse(self.pattern, gather(data, _transposed(self._own)[1], axes=(0,)) if self._reverse else data)
