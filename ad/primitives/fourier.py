"""The discrete Fourier transforms, along the last axis unless their name says otherwise."""

import functools
import math
import re

import numpy as np

from flatgrad.ad.core import ArrayType, Routine
from flatgrad.ad.core.shapes import Linear
from flatgrad.ad.core.types import Flags, Value, Values
from flatgrad.ad.primitives.products import swap
from flatgrad.ad.primitives.ufunc_loops import has_loops

# The normalisation under which the inverse transform is the adjoint.
OPPOSITE_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
_MANY = 6  # the least number of signals for which SIMD across signals pays
# Signal lengths: below the first, splitting does not pay; up to the second, one signal per SIMD lane fits in the cache;
# beyond the third, NumPy's transform is used.
_SHORT, _LONGEST_IN_LANES, _LONGEST = 128, 1024, 2**20


def _is_known(ufunc: np.ufunc) -> bool:
    """Whether the ufunc maps rows to rows."""
    return has_loops(ufunc) and bool(re.fullmatch(r"\(\w\),\(\)->\(\w\)", ufunc.signature or ""))


@functools.cache
def numpys_loops() -> list[np.ufunc]:
    """The private ufuncs behind ``np.fft``, in the order of fourier.h.

    The list is empty if this NumPy's differ from what is expected, and transforms then call back to Python.
    """
    module = getattr(np.fft, "_pocketfft_umath", None)
    found = [getattr(module, name, None) for name in ("fft", "ifft", "rfft_n_even", "rfft_n_odd", "irfft")]
    pairs = zip(found, ["Ff->F", "Ff->F", "ff->F", "ff->F", "Ff->f"], strict=True)
    loops = [u for u, types in pairs if isinstance(u, np.ufunc) and types in u.types]
    return loops if len(loops) == len(found) and all(map(_is_known, loops)) else []


def is_smooth(n: int) -> bool:
    """Whether n has no prime factor above 7, which our own transforms need."""
    return pow(2 * 3 * 5 * 7, n.bit_length(), n) == 0


def _lanes_bytes(n: int) -> int:
    """The scratch size: two buffers of complex SIMD vectors of up to 64 bytes, padding to align them, and twiddle
    factors."""
    return (2 * 128 + 16) * (n + 2)


def _in_lanes(name: str, real: np.dtype, integers: tuple[int, ...], n: int) -> Routine:
    cost = min(n * n.bit_length(), 2**13)  # so that a thread's share of the rows fills the lanes
    return Routine("fourier.h", name, real, integers, _lanes_bytes(n), cost)


class Fourier(Linear):
    """``np.fft``'s function of this name, on a signal of length ``n`` or its spectrum, without padding."""

    def __init__(self, name: str) -> None:
        self.name, self.is_inverse = name, name.startswith("i")

    def evaluate(self, x: np.ndarray, n: int, norm: str) -> Value:
        return getattr(np.fft, self.name)(x, n, norm=norm)

    def infer(self, x: ArrayType, n: int, norm: str) -> ArrayType:
        dtype = np.finfo(x.dtype).dtype if self is irfft else np.result_type(x.dtype, 1j)
        return ArrayType((*x.shape[:-1], n // 2 + 1 if self is rfft else n), dtype)

    def _scaling(self, n: int, norm: str) -> tuple[int, int]:
        """The divisor of the result, and whether to take its square root."""
        return 1 if norm == ("forward" if self.is_inverse else "backward") else n, int(norm == "ortho")

    def routine(self, x: ArrayType, n: int, norm: str) -> Routine | None:
        if x.dtype.char not in "fdFD" or not x.size or not numpys_loops():
            return None
        rows, real, is_real = x.size // x.shape[-1], np.finfo(x.dtype).dtype, self in (rfft, irfft)
        form = (int(is_real), int(self.is_inverse), *self._scaling(n, norm))
        suits_lanes = n < _SHORT or (rows >= _MANY and n <= _LONGEST_IN_LANES * (1 + is_real))
        is_ours = is_smooth(n) and n <= _LONGEST and not (is_real and n % 2)
        if is_ours and suits_lanes:
            return _in_lanes("transform_rows", real, (rows, n, *form), n)
        cost = 4 * n * n.bit_length()
        if is_ours:
            length = n // 2 if is_real else n
            height = next(k for k in range(math.isqrt(length), 0, -1) if length % k == 0)
            scratch = 6 * n * real.itemsize + _lanes_bytes(length // height)
            return Routine("fourier.h", "transform_long", real, (rows, n, height, *form), scratch, cost // 4)
        y, kind = self.infer(x, n, norm), {"fft": 0, "ifft": 1, "rfft": 2 + n % 2, "irfft": 4}[self.name]
        integers = (rows, x.shape[-1], x.dtype.itemsize, y.shape[-1], y.dtype.itemsize, kind, *form[2:])
        return Routine("fourier.h", "transform", real, integers, cost_of_item=cost)

    def transpose(self, g: Value, x: ArrayType, n: int, norm: str) -> Value:
        if self in (fft, ifft):
            return (ifft if self is fft else fft)(g, n=n, norm=OPPOSITE_NORM[norm])
        # In a half spectrum, every frequency except zero and Nyquist also stands for its conjugate.
        count = np.where(2 * np.arange(n // 2 + 1) % n == 0, 1, 2).astype(np.finfo(x.dtype).dtype)
        if self is rfft:
            return irfft(g * (1 / count), n=n, norm=OPPOSITE_NORM[norm])
        return rfft(g, n=n, norm=OPPOSITE_NORM[norm]) * count

    def batch(self, args: Values, batched: Flags, n: int, norm: str) -> Value:
        return self(*args, n=n, norm=norm)


fft, ifft, rfft, irfft = map(Fourier, ("fft", "ifft", "rfft", "irfft"))


class FourierOfColumns(Fourier):
    """A complex transform along the second last axis. Adjacent columns map directly onto SIMD lanes."""

    def __init__(self, of_rows: Fourier) -> None:
        super().__init__(f"{of_rows.name}_of_columns")
        self.of_rows = of_rows

    @staticmethod
    def suits(n: int, columns: int, dtype: np.dtype) -> bool:
        return is_smooth(n) and n <= 8 * _LONGEST_IN_LANES and columns >= _MANY and dtype.char in "FD"

    def evaluate(self, x: np.ndarray, n: int, norm: str) -> Value:
        return getattr(np.fft, self.of_rows.name)(x, n, -2, norm=norm)

    def infer(self, x: ArrayType, n: int, norm: str) -> ArrayType:
        return x

    def routine(self, x: ArrayType, n: int, norm: str) -> Routine | None:
        if not x.size or not numpys_loops():
            return None
        integers = (math.prod(x.shape[:-2]), n, x.shape[-1], int(self.is_inverse), *self._scaling(n, norm))
        routine = _in_lanes("transform_columns", np.finfo(x.dtype).dtype, integers, n)
        return routine._replace(cost_of_item=routine.cost_of_item * x.shape[-1])

    def is_better_in_parallel(self, *types: ArrayType) -> bool:
        return True

    def in_parallel(self, x: Value, n: int, norm: str) -> Value:
        return swap(self.of_rows(swap(x), n=n, norm=norm))

    def transpose(self, g: Value, x: ArrayType, n: int, norm: str) -> Value:
        return OF_COLUMNS[fft if self.is_inverse else ifft](g, n=n, norm=OPPOSITE_NORM[norm])


OF_COLUMNS = {kind: FourierOfColumns(kind) for kind in (fft, ifft)}


class Trigonometric(Linear):
    """``scipy.fft``'s dct or dst of real values, in the scaling that makes it orthogonal."""

    def __init__(self, name: str) -> None:
        self.name = name

    def evaluate(self, x: np.ndarray, type: int) -> Value:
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
