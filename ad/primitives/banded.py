"""Banded linear solves, and IIR filters, which are solves with a triangular band matrix."""

import math

import numpy as np

from flatgrad.ad.core import ArrayType, Primitive, Routine, zeros
from flatgrad.ad.core.elementwise import add_values
from flatgrad.ad.core.shapes import reshaped, transposed
from flatgrad.ad.core.types import (
    Cotangents,
    Flags,
    JvpResult,
    JvpResults,
    Tangents,
    Value,
    Values,
    VjpResult,
    VjpResults,
)
from flatgrad.ad.primitives.convolution import convolution


def _padded(x: Value, before: int, after: int) -> Value:
    ends = [zeros(ArrayType((count, *x.shape[1:]), x.dtype)) for count in (before, after)]
    return np.concatenate([ends[0], x, ends[1]])


def _shifted(x: Value, by: int) -> Value:
    """Shift along axis 0: ``out[i] = x[i + by]``, and zero where that is out of range."""
    count = min(abs(by), len(x))
    return _padded(x[count:], 0, count) if by > 0 else _padded(x[: len(x) - count], count, 0) if by else x


def band_adjoint(band: Value, upper: int) -> Value:
    """The conjugate transpose of a band matrix. Its numbers of lower and upper diagonals are swapped."""
    return np.stack([_shifted(band[row], upper - row) for row in reversed(range(len(band)))]).conj()


class BandedSolve(Primitive):
    """``(band, b) -> [x, singular]`` for ``b`` of shape ``(n, k)``. Entry ``(i, j)`` of the matrix is
    ``band[upper + i - j, j]``."""

    name = "banded_solve"
    multiple = total = True

    def evaluate(self, band: np.ndarray, b: np.ndarray, upper: int) -> list[Value | np.generic]:
        from scipy.linalg import get_lapack_funcs

        lower = len(band) - 1 - upper
        if not b.size:
            return [b, np.int64(0)]
        *_, x, info = get_lapack_funcs("gbsv", dtype=b.dtype)(lower, upper, _padded(band, lower, 0), b)
        return [np.full_like(b, np.nan) if info else x, np.int64(info != 0)]

    def infer(self, band: ArrayType, b: ArrayType, upper: int) -> list[ArrayType]:
        return [b, ArrayType((), np.dtype(np.int64))]

    def jvp(self, args: Values, tangents: Tangents, upper: int) -> JvpResults:
        (band, _), (moved, db) = args, tangents
        x, singular = self(*args, upper=upper)
        if moved is not None:
            for row in range(len(band)):
                db = add_values(db, -_shifted(moved[row][:, None] * x, upper - row))
        return [x, singular], [None if db is None else self(band, db, upper=upper)[0], None]

    def vjp(self, args: Values, active: Flags, upper: int) -> VjpResults:
        band = args[0]
        x, singular = self(*args, upper=upper)

        def pullback(g: Cotangents) -> Cotangents:
            assert g[0] is not None
            y = self(band_adjoint(band, upper), g[0], upper=len(band) - 1 - upper)[0]
            if not active[0]:
                return [None, y]
            return [-np.stack([np.sum(_shifted(y, row - upper) * x.conj(), 1) for row in range(len(band))]), y]

        return [x, singular], pullback

    def batch(self, args: Values, batched: Flags, upper: int) -> Values:
        if batched[0]:
            return NotImplemented
        size, n, k = args[1].shape
        x, singular = self(args[0], reshaped(transposed(args[1], (1, 0, 2)), (n, size * k)), upper=upper)
        return [transposed(reshaped(x, (n, size, k)), (1, 0, 2)), np.broadcast_to(singular, (size,))]

    def routine(self, band: ArrayType, b: ArrayType, upper: int) -> Routine | None:
        (rows, n), lower = band.shape, band.shape[0] - 1 - upper
        if b.dtype.kind != "f" or rows > 64:  # for wider bands, calling back to LAPACK is faster
            return None
        scratch = n * (rows + lower) * b.dtype.itemsize
        return Routine("recurrences.h", self.name, b.dtype, (*b.shape, lower, upper), scratch)


def convolve_rows(x: Value, taps: Value) -> Value:
    """The full convolution of each row of ``x`` with one vector."""
    length = x.shape[-1] + len(taps) - 1
    flat = reshaped(_spaced(x, len(taps) - 1), (math.prod(x.shape[:-1]) * length,))
    whole = convolution(flat, taps, start=0, length=len(flat))
    return reshaped(whole, (*x.shape[:-1], length))


def _spaced(x: Value, gap: int) -> Value:
    return np.concatenate([x, zeros(ArrayType((*x.shape[:-1], gap), x.dtype))], -1)


class Feedback(Primitive):
    """``(a, x) -> y`` with ``y[i] + a[0] y[i - 1] + a[1] y[i - 2] + ... = x[i]`` along the last axis: an all-pole
    filter with zero initial state."""

    name = "feedback"
    total = True

    def evaluate(self, a: np.ndarray, x: np.ndarray) -> Value:
        import scipy.signal

        one = np.ones(1, a.dtype)
        return scipy.signal.lfilter(one, np.concatenate([one, a]), x) if x.size else x

    def infer(self, a: ArrayType, x: ArrayType) -> ArrayType:
        return x

    def jvp(self, args: Values, tangents: Tangents) -> JvpResult:
        y, (da, dx) = self(*args), tangents
        if da is not None:
            dx = add_values(dx, -convolve_rows(y, _padded(da, 1, 0))[..., : y.shape[-1]])
        return y, None if dx is None else self(args[0], dx)

    def vjp(self, args: Values, active: Flags) -> VjpResult:
        a, y = args[0], self(*args)

        def pullback(g: Value) -> Cotangents:
            gx = self(a.conj(), g[..., ::-1])[..., ::-1]
            if not active[0]:
                return [None, gx]
            padded_gx, padded_y = (_spaced(part, len(a)).ravel() for part in (gx, y))
            lags = convolution(
                _padded(padded_gx, 0, len(a)), padded_y[::-1].conj(), start=len(padded_y) - 1, length=len(a) + 1
            )
            return [-lags[1:], gx]

        return y, pullback

    def batch(self, args: Values, batched: Flags) -> Value:
        return NotImplemented if batched[0] else self(*args)

    def routine(self, a: ArrayType, x: ArrayType) -> Routine | None:
        if x.dtype not in (np.float32, np.float64):
            return None
        return Routine("recurrences.h", self.name, x.dtype, (math.prod(x.shape[:-1]), x.shape[-1], a.size))


banded_solve, feedback = BandedSolve(), Feedback()
