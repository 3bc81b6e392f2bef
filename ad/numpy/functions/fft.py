"""``np.fft`` on traced arrays: one transform along one axis at a time."""

import math
import operator
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from flatgrad.ad.core import ArrayType, zeros
from flatgrad.ad.core.dispatch import implements
from flatgrad.ad.core.shapes import moveaxis
from flatgrad.ad.core.types import ArrayLike, AxisLike, Value
from flatgrad.ad.numpy.functions.shapes import implements_or_keeps
from flatgrad.ad.numpy.values import asvalue
from flatgrad.ad.primitives.elementwise import converted
from flatgrad.ad.primitives.fourier import OF_COLUMNS, OPPOSITE_NORM, Fourier, FourierOfColumns, fft, ifft, irfft, rfft

Axes = Sequence[int] | None


def _norm(norm: str | None) -> str:
    if norm is not None and norm not in OPPOSITE_NORM:
        raise ValueError(f'Invalid norm value {norm}; should be "backward", "ortho" or "forward".')
    return norm or "backward"


def _transform(kind: Fourier, a: ArrayLike, n: int | None, axis: int, norm: str | None) -> Value:
    a = asvalue(a)
    if kind is rfft and a.dtype.kind == "c":
        raise TypeError("rfft takes real values; use fft for complex ones")
    x = moveaxis(a, normalize_axis_index(axis, a.ndim), -1)
    have = x.shape[-1]
    n = (2 * (have - 1) if kind is irfft else have) if n is None else operator.index(n)
    if n < 1:
        raise ValueError(f"Invalid number of FFT data points ({n}) specified.")
    spectrum, need = np.result_type(x.dtype, 1j), n // 2 + 1 if kind is irfft else n
    x = converted(x[..., :need], np.finfo(spectrum).dtype if kind is rfft else spectrum)
    if have < need:
        x = np.concatenate([x, zeros(ArrayType((*x.shape[:-1], need - have), x.dtype))], -1)
    axis %= a.ndim
    stack, columns = x.shape[:axis], x.shape[axis:-1]
    if kind in OF_COLUMNS and FourierOfColumns.suits(n, math.prod(columns), spectrum):
        matrices = moveaxis(x, -1, axis).reshape(*stack, n, math.prod(columns))
        return OF_COLUMNS[kind](matrices, n=n, norm=_norm(norm)).reshape(*stack, n, *columns)
    y = moveaxis(kind(x, n=n, norm=_norm(norm)), -1, axis)
    return converted(y, a.dtype) if kind is irfft and a.dtype == np.float16 else y


def _transform_axes(kind: Fourier, a: ArrayLike, s: Axes, axes: Axes, norm: str | None) -> Value:
    """The last of the axes gets ``kind``, and the others the complex transform in the same direction."""
    a = asvalue(a)
    axes = range(-(a.ndim if s is None else len(s)), 0) if axes is None else axes
    lengths = [None] * len(axes) if s is None else s
    if len(lengths) != len(axes):
        raise ValueError("Shape and axes have different lengths.")
    steps = [(axis, a.shape[axis] if n == -1 else n) for axis, n in zip(axes, lengths, strict=True)]
    kinds = [fft if kind in (fft, rfft) else ifft] * (len(steps) - 1) + [kind]
    for own, (axis, n) in list(zip(kinds, steps, strict=False))[:: 1 if kind is irfft else -1]:
        a = _transform(own, a, n, axis, norm)
    return a


def _has_no_axes(a: ArrayLike, s: Axes, axes: Axes, norm: str | None) -> bool:
    return any(given is not None and not len(given) for given in (s, axes))


def _register(kind: Fourier) -> None:
    one, two, many = (getattr(np.fft, kind.name + suffix) for suffix in ("", "2", "n"))
    implements(one)(lambda a, n=None, axis=-1, norm=None: _transform(kind, a, n, axis, norm))
    for target, default in ((two, (-2, -1)), (many, None)):
        implements_or_keeps(target, _has_no_axes)(
            lambda a, s=None, axes=default, norm=None: _transform_axes(kind, a, s, axes, norm)
        )


for _kind in (fft, ifft, rfft, irfft):
    _register(_kind)


@implements(np.fft.hfft)
def hfft(a: Value, n: int | None = None, axis: int = -1, norm: str | None = None) -> Value:
    return _transform(irfft, a.conj(), n, axis, OPPOSITE_NORM[_norm(norm)])


@implements(np.fft.ihfft)
def ihfft(a: Value, n: int | None = None, axis: int = -1, norm: str | None = None) -> Value:
    return _transform(rfft, a, n, axis, OPPOSITE_NORM[_norm(norm)]).conj()


def _shifted(x: Value, axes: AxisLike, direction: int) -> Value:
    axes = tuple(range(x.ndim)) if axes is None else tuple(np.atleast_1d(axes).tolist())
    return np.roll(x, [direction * (x.shape[axis] // 2) for axis in axes], axes) if axes else x


implements(np.fft.fftshift)(lambda x, axes=None: _shifted(x, axes, 1))
implements(np.fft.ifftshift)(lambda x, axes=None: _shifted(x, axes, -1))
