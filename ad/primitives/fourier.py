"""The discrete Fourier transforms along the last axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import ArrayType, Flags, Value
from flatgrad.ad.core.shapes import Linear

# The normalisation under which the inverse transform is the adjoint.
OPPOSITE_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


class Fourier(Linear):
    """``np.fft``'s function of this name, on a signal of length ``n`` or its spectrum, without padding."""

    def __init__(self, name: str) -> None:
        self.name = name

    def evaluate(self, x: Any, n: int, norm: str) -> Any:
        return getattr(np.fft, self.name)(x, n, norm=norm)

    def infer(self, x: ArrayType, n: int, norm: str) -> ArrayType:
        dtype = np.finfo(x.dtype).dtype if self is irfft else np.result_type(x.dtype, 1j)
        return ArrayType((*x.shape[:-1], n // 2 + 1 if self is rfft else n), dtype)

    def transpose(self, g: Value, x: ArrayType, n: int, norm: str) -> Value:
        if self in (fft, ifft):
            return (ifft if self is fft else fft)(g, n=n, norm=OPPOSITE_NORM[norm])
        # In half a spectrum, each frequency but zero and Nyquist's stands for two.
        count = np.where(2 * np.arange(n // 2 + 1) % n == 0, 1, 2).astype(np.finfo(x.dtype).dtype)
        if self is rfft:
            return irfft(g / count, n=n, norm=OPPOSITE_NORM[norm])
        return rfft(g, n=n, norm=OPPOSITE_NORM[norm]) * count

    def batch(self, args: Sequence[Value], batched: Flags, n: int, norm: str) -> Value:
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

    def batch(self, args: Sequence[Value], batched: Flags, type: int) -> Value:
        return self(*args, type=type)


INVERSE_TYPE = {1: 1, 2: 3, 3: 2, 4: 4}
dct, dst = Trigonometric("dct"), Trigonometric("dst")
