"""Assignments that change a pattern. Each costs only what it writes, and the stored values are assembled once."""

import bisect

import numpy as np

from flatgrad.ad.core import Tracer, state
from flatgrad.ad.core.shapes import reshaped
from flatgrad.ad.core.types import Index, Value
from flatgrad.ad.primitives.elementwise import converted
from flatgrad.ad.scipy.sparse import algebra, plans
from flatgrad.ad.scipy.sparse.algebra import Sparse
from flatgrad.ad.scipy.sparse.pattern import SciPyMatrix, pattern_of

_FEW = 16


class Draft:
    """A sparse array under construction.

    ``numbers`` is a SciPy ``lil`` array that holds, for each entry, an index into the concatenation of all the values
    ever written. Index 0 is the value zero.
    """

    def __init__(self, start: Sparse, legacy: bool) -> None:
        pattern, data = algebra.canonical(start)
        self.format, self.dtype = pattern.format, data.dtype
        self.numbers = plans.numbered(pattern.fixed(), legacy).tolil()
        self._parts: list[Value] = [np.zeros((), self.dtype), data]
        self._starts = [0, 1, 1 + data.size]
        self._last: tuple[object, Sparse] | None = None  # the cached result, after the stage that recorded it

    def write(self, index: Index, new: Value) -> None:
        """As in SciPy, a constant zero is not stored."""
        numbers = self._starts[-1] + np.arange(new.size).reshape(new.shape)
        self.numbers[index] = numbers if isinstance(new, Tracer) else numbers * (new != 0)
        self._last = None
        self._parts.append(converted(new, self.dtype))
        self._starts.append(self._starts[-1] + new.size)

    def _one(self, number: int) -> Value:
        which = bisect.bisect_right(self._starts, number) - 1
        part = self._parts[which]
        return part[np.unravel_index(number - self._starts[which], part.shape)] if part.ndim else part

    def _run(self, numbers: np.ndarray) -> Value:
        """The values at these indices, which all lie in one part."""
        which = bisect.bisect_right(self._starts, numbers[0]) - 1
        part = reshaped(self._parts[which], (self._parts[which].size,))
        return part if part.size == 1 else plans.take(part, numbers - self._starts[which])

    def _values(self, numbers: np.ndarray) -> Value:
        if 0 < numbers.size <= _FEW:  # a few scalar reads compile to less code than a gather
            return reshaped(np.stack([self._one(number) for number in numbers.flat]), numbers.shape)
        used, places = np.unique(numbers.ravel(), return_inverse=True)
        if not used.size:
            return np.zeros(numbers.shape, self.dtype)
        owners = np.searchsorted(self._starts, used, "right")
        runs = [self._run(run) for run in np.split(used, np.flatnonzero(np.diff(owners)) + 1)]
        return reshaped(plans.take(np.concatenate(runs), places), numbers.shape)

    def _sparse(self, numbers: SciPyMatrix) -> Sparse:
        return Sparse(pattern_of(numbers), self._values(numbers.data))

    def read(self, index: Index) -> Sparse | Value:
        found = self.numbers[index]
        return self._sparse(found.tocsr()) if hasattr(found, "nnz") else self._values(np.asarray(found))

    def finished(self) -> Sparse:
        if self._last is None or self._last[0] is not state.stage:
            self._last = state.stage, self._sparse(self.numbers.asformat(self.format))
        return self._last[1]
