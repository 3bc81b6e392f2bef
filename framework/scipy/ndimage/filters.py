"""Linear filters of images."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import scipy.ndimage as sn

from flatgrad.ad.core import is_concrete
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.tracing import concrete
from flatgrad.ad.core.types import ArrayLike, Operand, Value
from flatgrad.ad.numpy.boundary import to_value
from flatgrad.ad.primitives.elementwise import converted, stop_gradient
from flatgrad.scipy.operands import covers_values, doubles
from flatgrad.scipy.twins import refuse_option
from flatgrad.scipy.windows import extended, window_sums

T = TypeVar("T")
Axes = int | Sequence[int] | None
Modes = str | Sequence[str]
Counts = int | Sequence[int]


def image(input: ArrayLike) -> Value:
    x = to_value(input)
    if x.dtype.kind not in "fc":
        refuse_option("ndimage", f"an input of dtype {x.dtype}, to which it would round the result")
    return x


def _per_axis(given: T | Sequence[T], count: int) -> list[T]:
    is_several = isinstance(given, list | tuple) or bool(getattr(given, "shape", ()))
    items: list[T] = list(given) if is_several else [given] * count  # type: ignore[arg-type, list-item]
    if len(items) != count:
        raise RuntimeError(f"{user_line()}: sequence argument must have length equal to input rank")
    return items


def _modes(mode: Modes, count: int) -> list[str]:
    return _per_axis([mode] * count if isinstance(mode, str) else mode, count)


def _axes(axes: Axes, x: Value) -> tuple[int, ...]:
    return np.lib.array_utils.normalize_axis_tuple(range(x.ndim) if axes is None else axes, x.ndim)


@covers_values(sn.correlate)
def correlate(
    input: ArrayLike,
    weights: ArrayLike,
    mode: str = "reflect",
    cval: Operand = 0.0,
    origin: Counts = 0,
    axes: Axes = None,
) -> Value:
    x, window = image(input), doubles(weights).conj()
    chosen = _axes(axes, x)
    if window.ndim != len(chosen):
        raise RuntimeError(f"{user_line()}: the weights have {window.ndim} axes, but {len(chosen)} are filtered")
    shape, widths = [1] * x.ndim, [(0, 0)] * x.ndim
    for axis, m, shift in zip(sorted(chosen), window.shape, _per_axis(origin, len(chosen)), strict=True):
        shape[axis], widths[axis] = m, (m // 2 + shift, (m - 1) // 2 - shift)
        if min(widths[axis]) < 0:
            raise ValueError(f"{user_line()}: Invalid origin; it must lie within the weights")
    y = window_sums(extended(x, widths, mode, cval), window.reshape(shape))
    return converted(y, np.result_type(x.dtype, 1j) if y.dtype.kind == "c" else x.dtype)


@covers_values(sn.convolve)
def convolve(
    input: ArrayLike,
    weights: ArrayLike,
    mode: str = "reflect",
    cval: Operand = 0.0,
    origin: Counts = 0,
    axes: Axes = None,
) -> Value:
    window = doubles(weights)
    shifts = [-shift - (m % 2 == 0) for shift, m in zip(_per_axis(origin, window.ndim), window.shape, strict=True)]
    return correlate(input, np.flip(window).conj(), mode, cval, shifts, axes)


covers_values(sn.correlate1d)(
    lambda input, weights, axis=-1, mode="reflect", cval=0.0, origin=0: correlate(
        input, weights, mode, cval, origin, axis
    )
)
covers_values(sn.convolve1d)(
    lambda input, weights, axis=-1, mode="reflect", cval=0.0, origin=0: convolve(
        input, weights, mode, cval, origin, axis
    )
)


def _known_width(sigma: Value) -> float:
    width = to_value(stop_gradient(sigma))
    if not is_concrete(width):
        raise TraceError(
            f"{user_line()} gives a Gaussian filter a sigma that is traced by jit or vmap, but the size of its "
            "window cannot wait until run time; pass radius= as well"
        )
    return float(concrete(width))


def _bell(sigma: Value, order: int, radius: int) -> Value:
    """The sampled Gaussian of sum 1, times the Hermite polynomial that makes it its derivative of this order."""
    u = np.arange(-radius, radius + 1) / sigma
    weights, before, factor = np.exp(-u * u / 2), np.zeros(()), np.ones(())
    for k in range(order):
        before, factor = factor, u * factor - k * before
    return weights / np.sum(weights) * factor / (-sigma) ** order


@covers_values(sn.gaussian_filter)
def gaussian_filter(
    input: ArrayLike,
    sigma: ArrayLike,
    order: Counts = 0,
    mode: Modes = "reflect",
    cval: Operand = 0.0,
    truncate: float = 4.0,
    radius: Counts | None = None,
    axes: Axes = None,
) -> Value:
    y = image(input)
    chosen = _axes(axes, y)
    widths = np.broadcast_to(doubles(sigma), len(chosen))
    orders, modes = _per_axis(order, len(chosen)), _modes(mode, len(chosen))
    radii: list[int | None] = _per_axis(radius, len(chosen))
    for axis, width, times, edge, reach in zip(chosen, widths, orders, modes, radii, strict=True):
        if not is_concrete(width) or width > 1e-15:
            reach = int(truncate * _known_width(width) + 0.5) if reach is None else reach
            y = convolve(y, _bell(np.maximum(width, 1e-15), times, reach), edge, cval, 0, axis)
    return y


@covers_values(sn.gaussian_filter1d)
def gaussian_filter1d(
    input: ArrayLike,
    sigma: ArrayLike,
    axis: int = -1,
    order: int = 0,
    mode: str = "reflect",
    cval: Operand = 0.0,
    truncate: float = 4.0,
    radius: int | None = None,
) -> Value:
    return gaussian_filter(input, sigma, order, mode, cval, truncate, radius, axis)


@covers_values(sn.uniform_filter)
def uniform_filter(
    input: ArrayLike,
    size: Counts = 3,
    mode: Modes = "reflect",
    cval: Operand = 0.0,
    origin: Counts = 0,
    axes: Axes = None,
) -> Value:
    y = image(input)
    chosen = _axes(axes, y)
    sizes, modes, shifts = _per_axis(size, len(chosen)), _modes(mode, len(chosen)), _per_axis(origin, len(chosen))
    for axis, count, edge, shift in zip(chosen, sizes, modes, shifts, strict=True):
        y = correlate(y, np.full(int(count), 1 / int(count)), edge, cval, shift, axis) if count > 1 else y
    return y


covers_values(sn.uniform_filter1d)(
    lambda input, size, axis=-1, mode="reflect", cval=0.0, origin=0: uniform_filter(
        input, size, mode, cval, origin, axis
    )
)


@covers_values(sn.laplace)
def laplace(input: ArrayLike, mode: Modes = "reflect", cval: Operand = 0.0, axes: Axes = None) -> Value:
    chosen = _axes(axes, image(input))
    pairs = zip(chosen, _modes(mode, len(chosen)), strict=True)
    terms = [correlate(input, [1, -2, 1], edge, cval, 0, axis) for axis, edge in pairs]
    return sum(terms[1:], terms[0])


def _cover_edges(original: object, across: Sequence[int]) -> None:
    @covers_values(original)
    def edges(input: ArrayLike, axis: int = -1, mode: Modes = "reflect", cval: Operand = 0.0) -> Value:
        y = image(input)
        (axis,), modes = _axes(axis, y), _modes(mode, y.ndim)
        for own in sorted(range(y.ndim), key=lambda other: other != axis):
            y = correlate(y, [-1, 0, 1] if own == axis else across, modes[own], cval, 0, own)
        return y


_cover_edges(sn.sobel, [1, 2, 1])
_cover_edges(sn.prewitt, [1, 1, 1])
