"""Sparse factorisation without pivoting, for a pattern that is factored many times.

With diagonal pivots, the ordering and the fill-in depend only on the pattern, so they are computed once. A symmetric
matrix takes half the work. Such factors may be unstable, so every solve checks its residual, and returns None if the
caller should use pivoting instead.
"""

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from flatgrad.ad.compiler.cpu.runtime import toolchain
from flatgrad.ad.compiler.render.text import Source
from flatgrad.ad.primitives.fronts import frontal_plan

Solver = Callable[[np.ndarray, bool], np.ndarray | None]  # (columns, adjoint)
_LEAST_SYMMETRY = 0.7  # the least structural symmetry, since the factors store every entry's transpose


@functools.cache
def _library(dtype: np.dtype, compiler: tuple[str, ...]) -> ctypes.CDLL:
    source = Source("cpu.h", "base.h")
    source.include("frontal.h", dtype)
    source.include("unpivoted.h", dtype)
    library = toolchain.load(str(source), list(compiler))
    library.fg_factor.argtypes = [ctypes.c_void_p] * 4
    library.fg_solve.argtypes = [ctypes.c_void_p] * 6 + [ctypes.c_int64] * 3
    library.fg_factor.restype = library.fg_solve.restype = ctypes.c_int64
    return library


def _addresses(*arrays: np.ndarray) -> list[int]:
    return [array.ctypes.data for array in arrays]


class Analysis:
    """The symbolic factorisation of a CSR pattern with a full diagonal.

    ``mirror`` gives the position of each entry's transpose, if they all have one.
    """

    def __init__(
        self, library: ctypes.CDLL, rows: np.ndarray, indices: np.ndarray, indptr: np.ndarray, mirror: np.ndarray | None
    ) -> None:
        self._library, n = library, len(indptr) - 1
        self._plan = plan = frontal_plan(rows, indices, n)
        self._arrays = indices, indptr, plan.assembly, plan.sweep, np.flatnonzero(rows == indices), mirror
        pointers = [0 if array is None else array.ctypes.data for array in self._arrays]
        self._struct = np.array([n, plan.count, plan.stack, *pointers], np.uint64)

    def factor(self, data: np.ndarray) -> Solver | None:
        """A solver, or None if a pivot is too small.

        ``data`` must be contiguous, and unchanged while the solver is used.
        """
        plan = self._plan
        factors, work = np.empty(plan.size, data.dtype), np.empty(plan.stack + plan.widest**2, data.dtype)
        symmetric = self._library.fg_factor(*_addresses(self._struct, data, factors, work))

        def solve(b: np.ndarray, adjoint: bool) -> np.ndarray | None:
            sides = np.ascontiguousarray(b.T, data.dtype)
            x, scratch = np.empty_like(sides), np.empty(3 * plan.n, data.dtype)
            arrays = _addresses(self._struct, data, factors, sides, x, scratch)
            return x.T if self._library.fg_solve(*arrays, len(x), adjoint, symmetric) else None

        return solve if symmetric >= 0 else None


def analyse(indices: np.ndarray, indptr: np.ndarray, dtype: np.dtype) -> Analysis | None:
    """Analyse a pattern.

    None unless the dtype is real and the pattern is sorted, free of duplicates and nearly symmetric, with a full
    diagonal.
    """
    n, compiler = len(indptr) - 1, toolchain.find_compiler()
    if dtype not in (np.float32, np.float64) or indices.dtype != np.int32 or indptr.dtype != np.int32 or not compiler:
        return None
    rows, columns = np.repeat(np.arange(n), np.diff(indptr)), indices.astype(np.int64)
    stored, wanted = rows * n + columns, columns * n + rows
    if not n or np.count_nonzero(rows == columns) != n or (stored[1:] <= stored[:-1]).any():
        return None
    mirror = stored.searchsorted(wanted)  # the last entry is the diagonal's, so none lies beyond
    mirrored = np.count_nonzero(stored[mirror] == wanted)
    if mirrored - n < _LEAST_SYMMETRY * (len(rows) - n):
        return None
    return Analysis(_library(dtype, tuple(compiler)), rows, indices, indptr, mirror if mirrored == len(rows) else None)
