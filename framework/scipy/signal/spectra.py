"""The short-time Fourier transform behind the spectral densities, without SciPy's loop over the segments."""

from typing import Any

import numpy as np
from scipy.signal import ShortTimeFFT

from flatgrad.ad.core.shapes import moveaxis
from flatgrad.ad.core.types import Array
from flatgrad.ad.numpy.boundary import to_public, to_value
from flatgrad.ad.python.methods import resolved
from flatgrad.scipy.dispatch import overrides_method
from flatgrad.scipy.operands import pick

_PADDINGS: dict[str, Any] = {"zeros": {}, "edge": {"mode": "edge"}, "even": {"mode": "reflect"}}
_PADDINGS["odd"] = {"mode": "reflect", "reflect_type": "odd"}


def _is_given(self: ShortTimeFFT, n: int, p0: int | None = None, p1: int | None = None) -> bool:
    return p0 is not None and p1 is not None


@overrides_method(ShortTimeFFT, "p_range", when=_is_given)
def p_range(self: ShortTimeFFT, n: int, p0: int, p1: int) -> tuple[int, int]:
    """Use a window of ones: SciPy checks the range against the zeros at the window's ends, which tracing hides."""
    return ShortTimeFFT(np.ones(self.m_num), self.hop, 1.0).p_range(n, p0, p1)


def _has_segments(
    self: ShortTimeFFT, x: Array, detr: object, p0: int | None = None, p1: int | None = None, **options: Any
) -> bool:
    """Whether the segments can be batched. A user's detrending function expects one segment at a time."""
    is_usual = not callable(detr) and options.get("padding", "zeros") in _PADDINGS
    return is_usual and bool(x.size) and (p0, p1) != (0, 1) and x.shape[options.get("axis", -1)] >= self.m_num


@overrides_method(ShortTimeFFT, "stft_detrend", when=_has_segments)
def stft_detrend(
    self: ShortTimeFFT,
    x: Array,
    detr: str | None,
    p0: int | None = None,
    p1: int | None = None,
    k_offset: int = 0,
    padding: str = "zeros",
    axis: int = -1,
) -> Array:
    """Pass all the segments to SciPy at once, as a batch of signals of one segment each."""
    signal, (first, last) = moveaxis(to_value(x), axis, 0), resolved(self.p_range)(x.shape[axis], p0, p1)
    start = first * self.hop - self.m_num_mid + k_offset
    stop = start + (last - first) * self.hop + self.m_num
    widths = [(max(-start, 0), max(stop - len(signal), 0))] + [(0, 0)] * (x.ndim - 1)
    padded = np.pad(signal[max(start, 0) : stop], widths, **_PADDINGS[padding])
    segments = moveaxis(pick(padded, self.hop * np.arange(last - first)[:, None] + np.arange(self.m_num)), 1, -1)
    rows = to_public(segments.reshape(-1, self.m_num))
    spectra = resolved(self.stft_detrend)(rows, detr, 0, 1, k_offset=self.m_num_mid)
    spectra = moveaxis(to_value(spectra).reshape(*segments.shape[:-1], -1), 0, -1)
    return to_public(moveaxis(spectra, -2, axis % x.ndim))
