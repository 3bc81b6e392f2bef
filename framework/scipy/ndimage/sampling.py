"""Overrides for the C functions that interpolate an image, by B-splines with a knot at each pixel."""

import functools
from collections.abc import Sequence

import numpy as np
import scipy.ndimage as sn
from scipy.ndimage import _nd_image

from flatgrad.ad.core.shapes import moveaxis
from flatgrad.ad.core.types import Array, ArrayLike, Operand, Value
from flatgrad.ad.numpy.boundary import to_value
from flatgrad.ad.primitives.sorting import seamless
from flatgrad.scipy.dispatch import overrides, refuse_option
from flatgrad.scipy.interpolate.grids import Taps, weighted_sum
from flatgrad.scipy.ndimage.filters import MODES, along, deliver
from flatgrad.scipy.operands import doubles, trailing
from flatgrad.scipy.windows import extended, folded

_SPLINE_MODES = {"constant": "mirror", "wrap": "mirror", "grid-constant": "mirror", "nearest": "reflect"}
_SHORT = 32  # up to this length an axis is filtered by a matrix, since SciPy's "reflect" is not exact there


@functools.cache
def _prefilter(order: int) -> np.ndarray:
    """The impulse response that turns samples into spline coefficients, cut off where it falls below rounding."""
    response = sn.spline_filter1d(np.eye(1, 201, 100)[0], order)
    return response[np.abs(response) > 1e-17]


@overrides(_nd_image.spline_filter1d)
def spline_filter1d(input: ArrayLike, order: int, axis: int, output: Array, code: int, /) -> None:
    x, mode = doubles(input), MODES[code]
    if x.shape[axis] > _SHORT:
        deliver(output, along(x, _prefilter(order), axis, _SPLINE_MODES.get(mode, mode)))
    else:
        matrix = sn.spline_filter1d(np.eye(x.shape[axis]), order, mode=mode)
        deliver(output, moveaxis(moveaxis(x, axis, -1) @ matrix, -1, axis))


def _weights(t: Value, order: int) -> list[Value]:
    """The uniform B-splines that are not zero at ``t``, between 0 and 1."""
    values: list[Value] = [np.ones(t.shape)]
    for degree in range(1, order + 1):
        raised: list[Value] = [np.zeros(())]
        for r, value in enumerate(values):
            raised[-1:] = [raised[-1] + (r + 1 - t) * value / degree, (t + (degree - r - 1)) * value / degree]
        values = raised
    return values


def _taps(at: Value, n: int, order: int, mode: str) -> Taps:
    """The indices and weights along one axis. Under "grid-constant", the index ``n`` means outside the image."""
    if mode == "wrap":
        at = np.where(at < 0, n - 1 - (-at) % max(n - 1, 1), np.where(at > n - 1, at % max(n - 1, 1), at))
    at = np.where(np.isfinite(at), at, 0) + (order % 2 == 0) / 2
    whole = np.floor(seamless(at) if order else at)
    indices: list[Value] = [whole.astype(np.int64) + (r - order // 2) for r in range(order + 1)]
    if mode == "grid-constant":
        indices = [np.where((index < 0) | (index >= n), n, index) for index in indices]
    else:
        indices = [folded(index, n, "mirror" if mode in ("constant", "wrap") else mode) for index in indices]
    return list(zip(indices, _weights(at - whole, order), strict=True))


def _sampled(output: Array, input: ArrayLike, points: Sequence[Value], order: int, code: int, cval: Operand) -> None:
    table, mode, outside = doubles(input), MODES[code], to_value(cval)
    if not output.size:
        return
    taps = [_taps(at, n, order, mode) for at, n in zip(points, table.shape, strict=True)]
    y = weighted_sum(extended(table, [(0, int(mode == "grid-constant"))] * table.ndim, mode, outside), taps)
    for at, n in zip(points, table.shape, strict=True):
        y = (
            np.where((at >= 0) & (at <= n - 1), y, outside)
            if mode == "constant"
            else np.where(np.isfinite(at), y, np.nan)
        )
    deliver(output, y)


def _places(output: Array) -> list[Value]:
    return [trailing(np.arange(float(n)), output.ndim - 1 - axis) for axis, n in enumerate(output.shape)]


@overrides(_nd_image.geometric_transform)
def geometric_transform(
    input: ArrayLike,
    mapping: object,
    coordinates: ArrayLike | None,
    matrix: ArrayLike | None,
    offset: ArrayLike | None,
    output: Array,
    order: int,
    code: int,
    cval: Operand,
    margin: int,
    /,
    *_: object,
) -> None:
    """``margin`` is how far the image has been padded."""
    if mapping is not None:
        refuse_option("ndimage.geometric_transform", "a mapping (use map_coordinates)")
    if coordinates is None:
        rows = zip(doubles(matrix), doubles(offset), strict=True)
        points = [sum((row[j] * place for j, place in enumerate(_places(output))), start) for row, start in rows]
    else:
        points = list(doubles(coordinates))
    _sampled(output, input, [at + margin for at in points], order, code, cval)


@overrides(_nd_image.zoom_shift)
def zoom_shift(
    input: ArrayLike,
    zooms: ArrayLike | None,
    shifts: ArrayLike | None,
    output: Array,
    order: int,
    code: int,
    cval: Operand,
    margin: int,
    grid_mode: bool,
    /,
) -> None:
    points, half = _places(output), 0.5 * grid_mode
    if shifts is not None:
        points = [at + shift for at, shift in zip(points, doubles(shifts), strict=True)]
    if zooms is not None:
        points = [(at + half) * zoom - half for at, zoom in zip(points, doubles(zooms), strict=True)]
    _sampled(output, input, [at + margin for at in points], order, code, cval)
