"""Fourier transforms by cuFFT."""

import ctypes
import math
import weakref
from ctypes import c_void_p

from flatgrad.ad.compiler.cuda import libraries, self_tests
from flatgrad.ad.compiler.cuda.libraries import Handles, PrimitiveCall, launch
from flatgrad.ad.compiler.kernels.program import CallStep

# cuFFT's name and code for each transform type, keyed by the dtypes of the operand and the result.
_KINDS = {
    "fF": ("R2C", 0x2A), "Ff": ("C2R", 0x2C), "FF": ("C2C", 0x29),
    "dD": ("D2Z", 0x6A), "Dd": ("Z2D", 0x6C), "DD": ("Z2Z", 0x69),
}  # fmt: skip


class Transform(PrimitiveCall):
    libraries = ("cufft",)
    self_test = self_tests.TRANSFORMS

    def __init__(self, step: CallStep) -> None:
        super().__init__(step)
        (x, y), name, n, norm = self.views, step.node.primitive.name, self.params["n"], self.params["norm"]
        self._function, kind = _KINDS[x.dtype.char + y.dtype.char]
        self._direction = {"fft": [-1], "ifft": [1]}.get(name, [])
        is_scaled = norm != ("forward" if name.startswith("i") else "backward")
        self._real = x.dtype.itemsize // (1 + (x.dtype.kind == "c"))  # bytes
        self._scaling = n if is_scaled else 1, norm == "ortho", 2 * x.shape[-1] * (name == "irfft"), n % 2 == 0
        self._needs_copy = is_scaled or name == "irfft"  # irfft overwrites its operand
        self._copies = [self.reserve(view.size * view.dtype.itemsize) for view in self.views]
        self._plan, length, rows = ctypes.c_int(), ctypes.byref(ctypes.c_int(n)), math.prod(x.shape[:-1])
        libraries.call("cufft", "PlanMany", ctypes.byref(self._plan), 1, length, None, 1, 0, None, 1, 0, kind, rows)
        weakref.finalize(self, libraries.load("cufft").cufftDestroy, self._plan).atexit = False

    def start(self, handles: Handles, scratch: int, *addresses: int) -> None:
        """cuFFT needs even real arrays to be aligned like complex ones, so a misaligned array is copied."""
        (x, y), (x_bytes, y_bytes) = addresses, (view.size * view.dtype.itemsize for view in self.views)
        source = scratch + self._copies[0] if self._needs_copy or x % (2 * self._real) else x
        target = scratch + self._copies[1] if y % (2 * self._real) else y
        if source != x:
            launch("fg_scale", x_bytes // self._real, source, x, x_bytes // self._real, self._real // 4, *self._scaling)
        libraries.call("cufft", "SetStream", self._plan, libraries.current_stream())
        libraries.call(
            "cufft", f"Exec{self._function}", self._plan, c_void_p(source), c_void_p(target), *self._direction
        )
        if target != y:
            libraries.duplicate(y, target, y_bytes)
