"""Fourier transforms, by NumPy's, and the discrete cosine and sine transforms."""

import functools
from collections.abc import Sequence

import numpy as np
import scipy.fft as sf

from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.shapes import moveaxis
from flatgrad.ad.core.types import ArrayLike, Value
from flatgrad.ad.primitives import fourier
from flatgrad.ad.primitives.fourier import INVERSE_TYPE, OPPOSITE_NORM
from flatgrad.scipy.operands import inexact, overrides_values

Axes = int | Sequence[int] | None
_HINTS = "overwrite_x workers"
# The end elements of the input and of the output that the orthogonal form scales by √2.
_WEIGHED = {("dct", 1): ([0, -1], [0, -1]), ("dct", 2): ([], [0]), ("dct", 3): ([0], [])}
_WEIGHED |= {("dst", 2): ([], [-1]), ("dst", 3): ([-1], [])}


def _several(x: Axes) -> list[int] | None:
    return None if x is None else np.atleast_1d(x).tolist()


def _override_fourier(name: str) -> None:
    one = getattr(np.fft, name)
    overrides_values(getattr(sf, name), ignores=_HINTS)(
        lambda x, n=None, axis=-1, norm=None: one(inexact(x), n, axis, norm)
    )
    if "hfft" not in name:

        def many(x: ArrayLike, s: Axes = None, axes: Axes = None, norm: str | None = None) -> Value:
            lengths, chosen = _several(s), _several(axes)
            chosen = list(range(-len(lengths), 0)) if chosen is None and lengths else chosen
            return getattr(np.fft, f"{name}n")(inexact(x), lengths, chosen, norm)

        overrides_values(getattr(sf, f"{name}n"), ignores=_HINTS)(many)
        overrides_values(getattr(sf, f"{name}2"), ignores=_HINTS)(functools.partial(many, axes=(-2, -1)))


def _trigonometric(
    name: str,
    x: ArrayLike,
    type: int = 2,
    n: int | None = None,
    axis: int = -1,
    norm: str | None = None,
    orthogonalize: bool | None = None,
) -> Value:
    signal, kind = moveaxis(inexact(x), axis, -1), name.removeprefix("i")
    if signal.dtype.kind == "c":
        real, imaginary = (
            _trigonometric(name, part, type, n, -1, norm, orthogonalize) for part in (signal.real, signal.imag)
        )
        return moveaxis(real + 1j * imaginary, -1, axis)
    n, norm = signal.shape[-1] if n is None else n, norm or "backward"
    if type not in INVERSE_TYPE or norm not in OPPOSITE_NORM or n < 1 + ((kind, type) == ("dct", 1)):
        raise ValueError(f"{user_line()}: there is no {name} of type {type} with norm={norm!r} on {n} points")
    type, norm = (type, norm) if name == kind else (INVERSE_TYPE[type], OPPOSITE_NORM[norm])
    signal = np.pad(signal[..., :n], [(0, 0)] * (signal.ndim - 1) + [(0, max(n - signal.shape[-1], 0))])
    before, after = np.ones((2, n), signal.dtype)
    if not (norm == "ortho" if orthogonalize is None else orthogonalize):
        first, last = _WEIGHED.get((kind, type), ([], []))
        before[first], after[last] = 2**-0.5, 2**0.5
    period = 2 * (n if type > 1 else n - 1 if kind == "dct" else n + 1)
    after = after * period ** {"backward": 0.5, "ortho": 0, "forward": -0.5}[norm]
    return moveaxis(getattr(fourier, kind)(signal * before, type=type) * after, -1, axis)


def _along_axes(
    name: str,
    x: ArrayLike,
    type: int = 2,
    s: Axes = None,
    axes: Axes = None,
    norm: str | None = None,
    orthogonalize: bool | None = None,
) -> Value:
    y, lengths = inexact(x), _several(s)
    chosen = _several(axes) or range(-len(lengths or y.shape), 0)
    for axis, n in zip(chosen, lengths or [-1] * len(chosen), strict=True):
        y = _trigonometric(name, y, type, None if n == -1 else n, axis, norm, orthogonalize)
    return y


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    _override_fourier(_name)
for _name in ("dct", "idct", "dst", "idst"):
    overrides_values(getattr(sf, _name), ignores=_HINTS)(functools.partial(_trigonometric, _name))
    overrides_values(getattr(sf, f"{_name}n"), ignores=_HINTS)(functools.partial(_along_axes, _name))
overrides_values(sf.fftshift)(lambda x, axes=None: np.fft.fftshift(x, axes))
overrides_values(sf.ifftshift)(lambda x, axes=None: np.fft.ifftshift(x, axes))
overrides_values(sf.fftfreq)(lambda n, d=1.0: np.fft.fftfreq(n) / d)
overrides_values(sf.rfftfreq)(lambda n, d=1.0: np.fft.rfftfreq(n) / d)
