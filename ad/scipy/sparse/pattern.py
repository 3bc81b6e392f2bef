"""Sparsity patterns, and the cache of plans that each one has."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from flatgrad.ad.core import Shape
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.locks import cached_property

T = TypeVar("T")
SciPyMatrix: TypeAlias = Any  # one of SciPy's own sparse arrays, which have no types to name
FORMATS = ("coo", "csr", "csc")
_PLANS_KEPT = 24  # per pattern


class Pattern:
    """A format, a shape of one or two axes, and read-only index arrays: COO's coordinates, or ``(indices, indptr)``.

    Make one with ``intern``, so that equal patterns are the same object and compare in constant time.
    """

    def __init__(self, format: str, shape: Shape, arrays: Sequence[np.ndarray]) -> None:
        self.format, self.shape, self.arrays = format, shape, tuple(arrays)
        self.nnz = len(arrays[0])
        self._hash = hash((format, shape, self.nnz, *(tuple(a[:: len(a) // 32 + 1].tolist()) for a in arrays)))
        self._plans: dict[Hashable, Any] = {}

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Pattern)
            and (self.format, self.shape) == (other.format, other.shape)
            and all(map(np.array_equal, self.arrays, other.arrays))
        )

    def __reduce__(self) -> tuple[object, ...]:
        return intern, (self.format, self.shape, self.arrays)

    def __repr__(self) -> str:
        first = ", ".join(f"({i}, {j})" for i, j in zip(*(axis[:4] for axis in self.coords), strict=True))
        return f"{self.format} of shape {self.shape} with {self.nnz} stored values [{first}{', ...' * (self.nnz > 4)}]"

    @property
    def grid(self) -> tuple[int, int]:
        """The shape with two axes: a vector counts as one row."""
        return as_grid(self.shape)

    @cached_property
    def coords(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and column of each stored value in ``grid``, as int64."""
        if self.format == "coo":
            *rows, columns = (a.astype(np.int64) for a in self.arrays)
            return rows[0] if rows else np.zeros_like(columns), columns
        indices, indptr = self.arrays
        major, minor = np.repeat(np.arange(len(indptr) - 1), np.diff(indptr)), indices.astype(np.int64)
        return (major, minor) if self.format == "csr" else (minor, major)

    def fixed(self) -> "Pattern":
        """The pattern, for code that reads its indices while a function is traced; see dynamic.py."""
        return self

    def plan(self, work: Callable[..., T], args: tuple[Hashable, ...]) -> T:
        """``work(*args)``, cached on the pattern, which keeps the most recently used plans."""
        plans, key = self._plans, (work, *args[1:])
        plan = plans.pop(key, None)
        plans[key] = plan = work(*args) if plan is None else plan
        for oldest in list(plans)[:-_PLANS_KEPT]:
            plans.pop(oldest, None)
        return plan

    def to_scipy(self, data: np.ndarray, legacy: bool = False) -> SciPyMatrix:
        """SciPy's array, or with ``legacy`` its matrix. It shares ``data``, and has a copy of the indices."""
        import scipy.sparse

        cls = getattr(scipy.sparse, f"{self.format}_{'matrix' if legacy else 'array'}")
        own = tuple(a.copy() for a in self.arrays)
        matrix = cls((data, own) if self.format == "coo" else (data, *own), shape=self.shape)
        matrix.data = data  # SciPy copies a view of a much longer vector, such as a ComponentArray's
        return matrix


def as_grid(shape: Shape) -> tuple[int, int]:
    return (1, *shape)[-2], shape[-1]


def planned(work: Callable[..., T]) -> Callable[..., T]:
    """Cache the results of ``work(pattern, *hashable)``.

    If any pattern among the arguments is dynamic, so is the plan.
    """

    @functools.wraps(work)
    def cached(pattern: Pattern, *args: Hashable) -> T:
        dynamic = [arg for arg in (pattern, *args) if isinstance(arg, Pattern) and type(arg) is not Pattern]
        return dynamic[0].plan(cached, (pattern, *args)) if dynamic else pattern.plan(work, (pattern, *args))

    return cached


_known: weakref.WeakKeyDictionary[Pattern, weakref.ref[Pattern]] = weakref.WeakKeyDictionary()
_in_use: dict[int, tuple[weakref.ref[np.ndarray], Pattern]] = {}


def intern(format: str, shape: Sequence[int], arrays: Sequence[np.ndarray], keep: bool = False) -> Pattern:
    """The unique pattern for the current contents of these arrays.

    They are compared in full, and copied the first time. With ``keep`` they belong to the user, and the pattern lives
    as long as they do, so that later calls reuse its plans.
    """
    shape = tuple(map(int, shape))
    if len(shape) not in (1, 2):
        raise TraceError(f"{user_line()}: a traced sparse array has one or two axes, not shape {shape}")
    reference = _known.get(given := Pattern(format, shape, arrays))
    pattern = reference() if reference else None
    if pattern is None:
        _validate(given)
        dtype = np.int32 if max(*shape, given.nnz) < 2**31 else np.int64
        pattern = Pattern(format, shape, [a.astype(dtype) for a in arrays])
        for array in pattern.arrays:
            array.flags.writeable = False
        _known[pattern] = weakref.ref(pattern)
    source = arrays[0].base if isinstance(arrays[0].base, np.ndarray) else arrays[0]
    if keep and source.flags.writeable:  # a pattern's own read-only array would keep it alive for ever
        _in_use[id(source)] = weakref.ref(source, functools.partial(_in_use.pop, id(source))), pattern
    return pattern


def _validate(pattern: Pattern) -> None:
    """Compiled products trust a pattern, so every index is checked here."""
    names, lengths, arrays = ["row", "column"][-len(pattern.shape) :], list(pattern.shape), pattern.arrays
    if pattern.format != "coo":
        minor = -1 if pattern.format == "csr" else 0
        indptr, count = arrays[1], pattern.grid[minor + 1]
        if len(indptr) != count + 1 or indptr[0] or indptr[-1] != pattern.nnz or (indptr[1:] < indptr[:-1]).any():
            raise ValueError(f"{user_line()}: indptr must have {count + 1} entries that rise from 0 to {pattern.nnz}")
        names, lengths, arrays = [names[minor]], [lengths[minor]], arrays[:1]
    for name, length, index in zip(names, lengths, arrays, strict=True):
        if len(index) != pattern.nnz:
            raise ValueError(f"{user_line()}: there are {pattern.nnz} row indices but {len(index)} column indices")
        outside = index[(index < 0) | (index >= length)]
        if outside.size:
            raise ValueError(f"{user_line()}: {name} index {outside[0]} is out of range for shape {pattern.shape}")


def pattern_of(matrix: SciPyMatrix, keep: bool = False) -> Pattern:
    """The pattern of one of SciPy's COO, CSR or CSC arrays."""
    arrays = matrix.coords if matrix.format == "coo" else (matrix.indices, matrix.indptr)
    return intern(matrix.format, matrix.shape, arrays, keep)
