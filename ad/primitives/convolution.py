"""The convolution of two vectors, in memory linear in their lengths."""

import numpy as np

from flatgrad.ad.core import ArrayType, Primitive, Routine
from flatgrad.ad.core.elementwise import add_values
from flatgrad.ad.core.types import Cotangents, Flags, JvpResult, Value, Values, VjpResult

_CALL = 4000  # the overhead of one NumPy call, in multiplications


class Convolution(Primitive):
    """``length`` terms of the full convolution, from ``start``. They must include all the terms of ``mode="valid"``.

    The pullback is two more such convolutions.
    """

    name = "convolution"
    total = True

    def evaluate(self, a: np.ndarray, v: np.ndarray, start: int, length: int) -> Value:
        if length == abs(len(a) - len(v)) + 1:
            return np.convolve(a, v, "valid")
        if 2 * length * (min(len(a), len(v)) + _CALL) > len(a) * len(v):
            return np.convolve(a, v)[start : start + length]
        # A few terms of two long vectors, as in the pullback to a short filter.
        terms, backwards = np.zeros(length, a.dtype), v[::-1].copy()
        for k in range(start, start + length):
            first = k + 1 - len(v)
            overlap = a[max(first, 0) : k + 1]
            terms[k - start] = overlap @ backwards[max(-first, 0) :][: len(overlap)]
        return terms

    def infer(self, a: ArrayType, v: ArrayType, start: int, length: int) -> ArrayType:
        return ArrayType((length,), a.dtype)

    def jvp(self, args: Values, tangents: Values, **part: int) -> JvpResult:
        terms = [None if t is None else self(t, other, **part) for t, other in zip(tangents, args[::-1], strict=True)]
        return self(*args, **part), add_values(*terms)

    def vjp(self, args: Values, active: Flags, start: int, length: int) -> VjpResult:
        def pullback(g: Value) -> Cotangents:
            return [
                self(g, other[::-1].conj(), start=len(other) - 1 - start, length=len(own)) if flag else None
                for own, other, flag in zip(args, args[::-1], active, strict=True)
            ]

        return self(*args, start=start, length=length), pullback

    def routine(self, a: ArrayType, v: ArrayType, start: int, length: int) -> Routine | None:
        if a.dtype not in (np.float32, np.float64):
            return None
        return Routine("convolution.h", "convolution", a.dtype, (a.size, v.size, start, length))


convolution = Convolution()
