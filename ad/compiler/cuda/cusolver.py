"""Factorisations and eigenvectors by cuSOLVER, and triangular solves by cuBLAS.

Both are column-major, so they see the transposes of C-order arrays.
"""

import ctypes
import math
import weakref
from collections.abc import Sequence
from ctypes import byref, c_int64, c_size_t, c_void_p

from flatgrad.ad.compiler.cuda import libraries, self_tests
from flatgrad.ad.compiler.cuda.libraries import Handles, PrimitiveCall, Stacks, call, duplicate, launch, letter, number
from flatgrad.ad.compiler.kernels.program import CallStep, View

_LOWER, _UPPER = 0, 1
_RIGHT = 1
_MOST_AT_ONCE = 2048  # matrices per eigenvector call, since the workspace grows with their number
_MOST_BYTES = 2**31 - 1  # bytes of matrices per call, since cuSOLVER uses 32-bit sizes
_DATA_TYPES = {"f": 0, "d": 1, "F": 4, "D": 5}  # cudaDataType
_PLAIN, _TRANSPOSED, _ADJOINT = 0, 1, 2


def _copy(to: int, source: int, view: View) -> None:
    duplicate(to, source, view.size * view.dtype.itemsize)


class _SquareMatrixCall(PrimitiveCall):
    """A call whose first operand is a stack of ``count`` square matrices of ``n`` rows."""

    self_test = self_tests.FACTORS

    def __init__(self, step: CallStep) -> None:
        super().__init__(step)
        a = step.operands[0]
        self.count, self.n = math.prod(a.shape[:-2]), a.shape[-1]
        self.letter, self.words = letter(a.dtype), a.dtype.itemsize // 4

    def reserve_work(self, function: str, *sizes: int) -> tuple[int, int]:
        """Reserve the workspace that cuSOLVER asks for. Returns its offset and its length in elements."""
        length = ctypes.c_int()
        Handles.here().solver(f"{self.letter}{function}_bufferSize", *sizes, None, self.n, byref(length))
        return self.reserve(4 * self.words * length.value), length.value


class CholeskyFactor(_SquareMatrixCall):
    """A single matrix is transposed first, since cuSOLVER is three times as fast on its lower triangle."""

    libraries = ("cusolver",)

    def __init__(self, step: CallStep) -> None:
        super().__init__(step)
        self._failed, self._work = self.reserve(4 * self.count), self.reserve_work("potrf", _LOWER, self.n)
        self._stacks = Stacks(self, self.views[1:]) if self.count > 1 else None
        self._transposed = 0 if self._stacks else self.reserve(4 * self.words * self.n**2)

    def start(self, handles: Handles, scratch: int, *addresses: int) -> None:
        (a, factor), n, failed = addresses, self.n, scratch + self._failed
        if self._stacks:
            _copy(factor, a, self.views[0])
            (factors,) = self._stacks.lists(scratch, factor)
            handles.solver(f"{self.letter}potrfBatched", _UPPER, n, factors, n, c_void_p(failed), self.count)
        else:
            transposed, work = scratch + self._transposed, c_void_p(scratch + self._work[0])
            launch("fg_transpose", n * n, transposed, a, 1, n, self.words)
            handles.solver(
                f"{self.letter}potrf", _LOWER, n, c_void_p(transposed), n, work, self._work[1], c_void_p(failed)
            )
            launch("fg_transpose", n * n, factor, transposed, 1, n, self.words)
        launch("fg_keep_lower", self.count * n * n, factor, failed, self.count, n, self.words)


class PivotedFactors(_SquareMatrixCall):
    libraries = ("cusolver", "cublas")

    def __init__(self, step: CallStep) -> None:
        super().__init__(step)
        rows = self.count * self.n
        self._places = [self.reserve(4 * length) for length in (rows * self.n * self.words, rows, self.count)]
        self._work = self.reserve_work("getrf", self.n, self.n)[0]
        self._stacks = Stacks(self, self.views[1:2]) if self.count > 1 else None

    def start(self, handles: Handles, scratch: int, *addresses: int) -> None:
        (a, lu, order), count, n = addresses, self.count, self.n
        transposed, pivots, failed = (scratch + place for place in self._places)
        outputs = c_void_p(pivots), c_void_p(failed)
        launch("fg_transpose", count * n * n, transposed, a, count, n, self.words)
        if self._stacks:
            handles.blas(f"{self.letter}getrfBatched", n, *self._stacks.lists(scratch, transposed), n, *outputs, count)
        else:
            handles.solver(
                f"{self.letter}getrf", n, n, c_void_p(transposed), n, c_void_p(scratch + self._work), *outputs
            )
        launch("fg_transpose", count * n * n, lu, transposed, count, n, self.words)
        launch("fg_order", count * n, order, pivots, count, n)


class Eigenvectors(_SquareMatrixCall):
    """``eigh``, or ``eigvalsh`` if there is one result. cuSOLVER synchronises as it iterates, which a CUDA graph does
    not allow."""

    libraries, self_test, fits_graph = ("cusolver",), self_tests.SPECTRA, False

    def __init__(self, step: CallStep) -> None:
        super().__init__(step)
        self._name, self._options = "XsyevBatched" if self.count > 1 else "Xsyevd", c_void_p()
        self._at_once = max(min(_MOST_AT_ONCE, _MOST_BYTES // (4 * self.words * self.n**2)), 1)
        call("cusolver", "CreateParams", byref(self._options))
        weakref.finalize(self, libraries.load("cusolver").cusolverDnDestroyParams, self._options).atexit = False
        self._sizes = on_device, on_host = c_size_t(), c_size_t()
        Handles.here().solver(
            f"{self._name}_bufferSize", *self._problem(0, 0), byref(on_device), byref(on_host), *self._batch(0)
        )
        self._on_host = ctypes.create_string_buffer(on_host.value)
        self._places = list(map(self.reserve, (4 * self.words * self.views[0].size, on_device.value, 4 * self.count)))

    def _problem(self, matrices: int, values: int) -> Sequence[object]:
        (own, real), n = (_DATA_TYPES[view.dtype.char] for view in self.views[:2]), c_int64(self.n)
        triangle, has_vectors = _LOWER if self.params["lower"] else _UPPER, int(len(self.views) > 2)
        return self._options, has_vectors, triangle, n, own, c_void_p(matrices), n, real, c_void_p(values), own

    def _batch(self, first: int) -> list[c_int64]:
        return [c_int64(min(self.count - first, self._at_once))] * (self.count > 1)

    def start(self, handles: Handles, scratch: int, *addresses: int) -> None:
        (a, values, vectors), count, n = (*addresses, 0)[:3], self.count, self.n
        (transposed, work, failed), real = (scratch + place for place in self._places), self.views[1].dtype.itemsize
        launch("fg_transpose", count * n * n, transposed, a, count, n, self.words)
        workspaces = c_void_p(work), self._sizes[0], self._on_host, self._sizes[1]
        for first in range(0, count, self._at_once):
            duplicate(work, 0, self._sizes[0].value)  # the cuSOLVER of CUDA 12.6 is reported to need zeros there
            problem = self._problem(transposed + 4 * self.words * n * n * first, values + real * n * first)
            handles.solver(self._name, *problem, *workspaces, c_void_p(failed + 4 * first), *self._batch(first))
        form = real // 4, self.letter in ("C", "Z"), 0 if self.params["lower"] else n - 1
        launch("fg_eigenvectors", count * n * n, vectors, values, transposed, failed, count, n, *form)


class Substitution(_SquareMatrixCall):
    """A triangular solve."""

    def __init__(self, step: CallStep) -> None:
        super().__init__(step)
        self.k, self._one = self.views[1].shape[-1], number(1, self.views[0].dtype)
        self._stacks = Stacks(self, self.views[:2]) if self.count > 1 else None

    def substitute(self, handles: Handles, scratch: int, places: Sequence[int], lower: bool, unit: bool) -> None:
        """``places`` are the addresses of the triangle and of the right-hand sides, which the solution overwrites."""
        n, k, adjoint, triangle = self.n, self.k, self.params["adjoint"], _UPPER if lower else _LOWER
        a, x = self._stacks.lists(scratch, *places) if self._stacks else map(c_void_p, places)
        arguments = _RIGHT, triangle, _ADJOINT if adjoint else _PLAIN, int(unit), k, n, self._one, a, n, x, k
        if self._stacks:
            handles.blas(f"{self.letter}trsmBatched", *arguments, self.count)
        elif k == 1 and self.letter in ("S", "D"):
            form = _PLAIN if adjoint else _TRANSPOSED
            handles.blas(f"{self.letter}trsv_v2", triangle, form, int(unit), n, a, n, x, 1)
        else:
            handles.blas(f"{self.letter}trsm_v2", *arguments)

    def start(self, handles: Handles, scratch: int, *addresses: int) -> None:
        a, b, x = addresses
        _copy(x, b, self.views[1])
        self.substitute(handles, scratch, (a, x), self.params["lower"], self.params["unit"])


class PivotedSubstitution(Substitution):
    """A solve with LU factors."""

    def __init__(self, step: CallStep) -> None:
        super().__init__(step)
        self._unordered = self.reserve(4 * self.words * self.views[1].size * self.params["adjoint"])

    def start(self, handles: Handles, scratch: int, *addresses: int) -> None:
        (_, b, lu, order, x), adjoint = addresses, self.params["adjoint"]
        rows, threads = (order, self.count, self.n, self.k * self.words, adjoint), self.views[1].size * self.words
        solved = scratch + self._unordered if adjoint else x
        if adjoint:
            _copy(solved, b, self.views[1])
        else:
            launch("fg_permute", threads, solved, b, *rows)
        for lower in (not adjoint, adjoint):
            self.substitute(handles, scratch, (lu, solved), lower, unit=lower)
        if adjoint:
            launch("fg_permute", threads, x, solved, *rows)
