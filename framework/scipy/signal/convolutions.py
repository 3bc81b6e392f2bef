"""Convolutions and correlations in any number of dimensions."""

import math
from collections.abc import Sequence

import numpy as np
import scipy.fft
import scipy.signal as ss

from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import ArrayLike, Operand, Value
from flatgrad.ad.numpy.functions.ufuncs import promoted
from flatgrad.scipy.operands import alike, covers_values
from flatgrad.scipy.windows import extended, window_sums

_BOUNDARIES = {"fill": "constant", "pad": "constant", "wrap": "wrap", "circular": "wrap", "symm": "reflect"}
_BOUNDARIES["symmetric"] = "reflect"


def _kept(a: Value, b: Value, mode: str, axes: Sequence[int]) -> list[slice]:
    """The part of the full convolution that a mode keeps."""
    if a.ndim != b.ndim or mode not in ("full", "same", "valid"):
        raise ValueError(f"{user_line()}: the inputs need as many axes, and a mode of 'valid', 'same' or 'full'")
    if mode == "valid" and {np.sign(a.shape[axis] - b.shape[axis]) for axis in axes} >= {-1, 1}:
        raise ValueError(
            f"{user_line()}: For 'valid' mode, one must be at least as large as the other in every dimension"
        )
    parts = [slice(None)] * a.ndim
    for axis in axes:
        n, m = a.shape[axis], b.shape[axis]
        start, length = {"full": (0, n + m - 1), "same": ((m - 1) // 2, n), "valid": (min(n, m) - 1, abs(n - m) + 1)}[
            mode
        ]
        parts[axis] = slice(start, start + length)
    return parts


def _direct(a: Value, b: Value, parts: Sequence[slice], boundary: str = "constant", fill: Operand = 0.0) -> Value:
    """Those parts of the full convolution, with ``a`` continued past its edges."""
    widths = [(m - 1 - part.start, part.stop - n) for part, n, m in zip(parts, a.shape, b.shape, strict=True)]
    padded = extended(a, [(max(before, 0), max(after, 0)) for before, after in widths], boundary, fill)
    inner = [slice(max(-before, 0), min(after, 0) or None) for before, after in widths]
    return window_sums(padded[tuple(inner)], np.flip(b))


@covers_values(ss.fftconvolve, ss.oaconvolve)
def fftconvolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: int | Sequence[int] | None = None) -> Value:
    a, b = alike(in1, in2)
    chosen = np.lib.array_utils.normalize_axis_tuple(range(a.ndim) if axes is None else axes, a.ndim)
    parts, is_real = _kept(a, b, mode, chosen), a.dtype.kind != "c"
    if not chosen:
        return a * b
    lengths = [scipy.fft.next_fast_len(a.shape[axis] + b.shape[axis] - 1, is_real) for axis in chosen]
    forward, back = (np.fft.rfftn, np.fft.irfftn) if is_real else (np.fft.fftn, np.fft.ifftn)
    return back(forward(a, lengths, chosen) * forward(b, lengths, chosen), lengths, chosen)[tuple(parts)]


@covers_values(ss.convolve)
def convolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto") -> Value:
    a, b = promoted(in1, in2)
    parts = _kept(a, b, mode, range(a.ndim))
    if method not in ("auto", "direct", "fft"):
        raise ValueError(f"{user_line()}: Acceptable method flags are 'auto', 'direct', or 'fft'.")
    whole = math.prod(n + m - 1 for n, m in zip(a.shape, b.shape, strict=True))
    work = math.prod(part.stop - part.start for part in parts) * min(a.size, b.size)
    if a.dtype.kind in "fc" and (method == "fft" or (method == "auto" and work > 30 * whole * math.log2(whole + 1))):
        return fftconvolve(a, b, mode)
    return _direct(*((a, b) if a.size >= b.size else (b, a)), parts, fill=False)


@covers_values(ss.correlate)
def correlate(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto") -> Value:
    a, b = promoted(in1, in2)
    return convolve(a, np.flip(b).conj(), mode, method)


def _plane(in1: ArrayLike, in2: ArrayLike, mode: str, boundary: str, fill: Operand, correlates: bool) -> Value:
    a, b = promoted(in1, in2)
    if a.ndim != 2 or boundary not in _BOUNDARIES:
        raise ValueError(f"{user_line()}: the inputs must be 2-D arrays, and the boundary 'fill', 'wrap' or 'symm'")
    b, parts = np.flip(b).conj() if correlates else b, _kept(a, b, mode, (0, 1))
    if mode == "same" and correlates:  # SciPy centres an even window the other way here
        parts = [slice(m // 2, m // 2 + n) for n, m in zip(a.shape, b.shape, strict=True)]
    a, b = (b, a) if mode == "valid" and b.size > a.size else (a, b)
    return _direct(a, b, parts, _BOUNDARIES[boundary], fill)


covers_values(ss.convolve2d)(
    lambda in1, in2, mode="full", boundary="fill", fillvalue=0: _plane(in1, in2, mode, boundary, fillvalue, False)
)
covers_values(ss.correlate2d)(
    lambda in1, in2, mode="full", boundary="fill", fillvalue=0: _plane(in1, in2, mode, boundary, fillvalue, True)
)
