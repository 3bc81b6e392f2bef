"""The discrete Fourier transforms along the last axis."""

import ctypes
import functools
import re
from ctypes import POINTER, c_char, c_int, c_void_p

import numpy as np

from flatgrad.ad.core import ArrayType, Routine
from flatgrad.ad.core.shapes import Linear
from flatgrad.ad.core.types import Flags, Value, Values

# The normalisation under which the inverse transform is the adjoint.
OPPOSITE_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


class UfuncObject(ctypes.Structure):
    """The start of NumPy's PyUFuncObject."""

    _fields_ = (
        ("header", c_char * object.__basicsize__),
        ("counts", c_int * 3),
        ("identity", c_int),
        ("functions", POINTER(c_void_p)),
        ("data", POINTER(c_void_p)),
        ("ntypes", c_int),
    )


def _is_known(ufunc: np.ufunc) -> bool:
    """Whether it works on rows, and the fields on both sides of the pointers to its loops are where we expect them."""
    fields = UfuncObject.from_address(id(ufunc))
    is_laid_out = (*fields.counts, fields.ntypes) == (ufunc.nin, ufunc.nout, ufunc.nargs, ufunc.ntypes)
    return is_laid_out and bool(fields.functions) and bool(re.fullmatch(r"\(\w\),\(\)->\(\w\)", ufunc.signature or ""))


@functools.cache
def numpys_loops() -> list[np.ufunc]:
    """The ufuncs behind ``np.fft``, in the order of fourier.h. They are private, so a NumPy in which they look
    otherwise gets none, and is called through Python."""
    module = getattr(np.fft, "_pocketfft_umath", None)
    found = [getattr(module, name, None) for name in ("fft", "ifft", "rfft_n_even", "rfft_n_odd", "irfft")]
    pairs = zip(found, ["Ff->F", "Ff->F", "ff->F", "ff->F", "Ff->f"], strict=True)
    loops = [u for u, types in pairs if isinstance(u, np.ufunc) and types in u.types]
    return loops if len(loops) == len(found) and all(map(_is_known, loops)) else []


class Fourier(Linear):
    """``np.fft``'s function of this name, on a signal of length ``n`` or its spectrum, without padding."""

    def __init__(self, name: str) -> None:
        self.name = name

    def evaluate(self, x: Value, n: int, norm: str) -> Value:
        return getattr(np.fft, self.name)(x, n, norm=norm)

    def infer(self, x: ArrayType, n: int, norm: str) -> ArrayType:
        dtype = np.finfo(x.dtype).dtype if self is irfft else np.result_type(x.dtype, 1j)
        return ArrayType((*x.shape[:-1], n // 2 + 1 if self is rfft else n), dtype)

    def routine(self, x: ArrayType, n: int, norm: str) -> Routine | None:
        if x.dtype.char not in "fdFD" or not x.size or not numpys_loops():
            return None
        y, kind = self.infer(x, n, norm), {"fft": 0, "ifft": 1, "rfft": 2 + n % 2, "irfft": 4}[self.name]
        divisor = 1 if norm == ("forward" if self in (ifft, irfft) else "backward") else n
        rows = x.size // x.shape[-1], x.shape[-1], x.dtype.itemsize, y.shape[-1], y.dtype.itemsize
        integers = (*rows, kind, divisor, int(norm == "ortho"))
        return Routine("fourier.h", "transform", np.finfo(x.dtype).dtype, integers, cost_of_item=4 * n * n.bit_length())

    def transpose(self, g: Value, x: ArrayType, n: int, norm: str) -> Value:
        if self in (fft, ifft):
            return (ifft if self is fft else fft)(g, n=n, norm=OPPOSITE_NORM[norm])
        # In half a spectrum, each frequency but zero and Nyquist's stands for two.
        count = np.where(2 * np.arange(n // 2 + 1) % n == 0, 1, 2).astype(np.finfo(x.dtype).dtype)
        if self is rfft:
            return irfft(g * (1 / count), n=n, norm=OPPOSITE_NORM[norm])
        return rfft(g, n=n, norm=OPPOSITE_NORM[norm]) * count

    def batch(self, args: Values, batched: Flags, n: int, norm: str) -> Value:
        return self(*args, n=n, norm=norm)


fft, ifft, rfft, irfft = map(Fourier, ("fft", "ifft", "rfft", "irfft"))


class Trigonometric(Linear):
    """``scipy.fft``'s dct or dst of real values, in the scaling that makes it orthogonal."""

    def __init__(self, name: str) -> None:
        self.name = name

    def evaluate(self, x: Value, type: int) -> Value:
        import scipy.fft

        return getattr(scipy.fft, self.name)(x, type, norm="ortho")

    def infer(self, x: ArrayType, type: int) -> ArrayType:
        return x

    def transpose(self, g: Value, x: ArrayType, type: int) -> Value:
        return self(g, type=INVERSE_TYPE[type])

    def batch(self, args: Values, batched: Flags, type: int) -> Value:
        return self(*args, type=type)


INVERSE_TYPE = {1: 1, 2: 3, 3: 2, 4: 4}
dct, dst = Trigonometric("dct"), Trigonometric("dst")
