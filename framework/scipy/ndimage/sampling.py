"""Reading an image between its pixels, by B-splines with a knot at each."""

import functools
from collections.abc import Sequence

import numpy as np
import scipy.ndimage as sn

from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import ArrayLike, Operand, Value
from flatgrad.ad.primitives.elementwise import converted, stop_gradient
from flatgrad.scipy.interpolate.grids import Taps, weighted_sum
from flatgrad.scipy.ndimage.filters import correlate, image
from flatgrad.scipy.operands import covers_values, doubles, trailing
from flatgrad.scipy.windows import extended, folded

_MARGIN = 12  # what SciPy adds around an image for the modes that its spline filter lacks
_SPLINE_MODES = {"constant": "mirror", "wrap": "mirror", "grid-constant": "mirror", "nearest": "reflect"}


@functools.cache
def _prefilter(order: int) -> np.ndarray:
    """The filter that turns samples into coefficients, as far as it is above rounding."""
    response = sn.spline_filter1d(np.eye(1, 201, 100)[0], order)
    return response[np.abs(response) > 1e-17]


def _weights(t: Value, order: int) -> list[Value]:
    """The uniform B-splines that are not zero at ``t``, between 0 and 1."""
    values = [np.ones(t.shape)]
    for degree in range(1, order + 1):
        raised = [np.zeros(())]
        for r, value in enumerate(values):
            raised[-1:] = [raised[-1] + (r + 1 - t) * value / degree, (t + (degree - r - 1)) * value / degree]
        values = raised
    return values


def _taps(at: Value, n: int, order: int, mode: str) -> Taps:
    """Under "grid-constant", the index ``n`` stands for all that is outside."""
    if mode == "wrap":
        at = np.where(at < 0, n - 1 - (-at) % max(n - 1, 1), np.where(at > n - 1, at % max(n - 1, 1), at))
    at = np.where(np.isfinite(at), at, 0) + (order % 2 == 0) / 2
    whole = np.floor(stop_gradient(at) if order else at)
    indices = [whole.astype(np.int64) + (r - order // 2) for r in range(order + 1)]
    if mode == "grid-constant":
        indices = [np.where((index < 0) | (index >= n), n, index) for index in indices]
    else:
        indices = [folded(index, n, "mirror" if mode in ("constant", "wrap") else mode) for index in indices]
    return list(zip(indices, _weights(at - whole, order), strict=True))


def _sampled(x: Value, points: Sequence[Value], order: int, mode: str, cval: Operand, prefilter: bool) -> Value:
    if not 0 <= order <= 5:
        raise RuntimeError(f"{user_line()}: spline order not supported")
    table, margin = doubles(x), _MARGIN * (prefilter and order > 1 and mode in ("nearest", "grid-constant"))
    table = extended(table, [(margin, margin)] * x.ndim, mode, cval)
    for axis in range(x.ndim * (prefilter and order > 1)):
        table = correlate(table, _prefilter(order), _SPLINE_MODES.get(mode, mode), axes=axis)
    taps = [_taps(at + margin, n, order, mode) for at, n in zip(points, table.shape, strict=True)]
    y = weighted_sum(extended(table, [(0, int(mode == "grid-constant"))] * x.ndim, mode, cval), taps)
    for at, n in zip(points, x.shape, strict=True):
        y = np.where((at >= 0) & (at <= n - 1), y, cval) if mode == "constant" else np.where(np.isfinite(at), y, np.nan)
    return converted(y, x.dtype)


@covers_values(sn.map_coordinates)
def map_coordinates(
    input: ArrayLike,
    coordinates: ArrayLike,
    order: int = 3,
    mode: str = "constant",
    cval: Operand = 0.0,
    prefilter: bool = True,
) -> Value:
    x, points = image(input), doubles(coordinates)
    if points.ndim < 2 or len(points) != x.ndim:
        raise RuntimeError(f"{user_line()}: invalid shape for coordinate array")
    return _sampled(x, list(points), order, mode, cval, prefilter)


@covers_values(sn.shift)
def shift(
    input: ArrayLike,
    shift: ArrayLike,
    order: int = 3,
    mode: str = "constant",
    cval: Operand = 0.0,
    prefilter: bool = True,
) -> Value:
    x = image(input)
    steps = np.broadcast_to(doubles(shift), x.ndim)
    points = [trailing(np.arange(n) - steps[axis], x.ndim - 1 - axis) for axis, n in enumerate(x.shape)]
    return _sampled(x, points, order, mode, cval, prefilter)


@covers_values(sn.affine_transform)
def affine_transform(
    input: ArrayLike,
    matrix: ArrayLike,
    offset: ArrayLike = 0.0,
    output_shape: Sequence[int] | None = None,
    order: int = 3,
    mode: str = "constant",
    cval: Operand = 0.0,
    prefilter: bool = True,
) -> Value:
    x, linear = image(input), doubles(matrix)
    linear = np.diag(linear) if linear.ndim == 1 else linear
    start = linear[: x.ndim, -1] if linear.shape[1] > x.ndim else np.broadcast_to(doubles(offset), x.ndim)
    shape = x.shape if output_shape is None else output_shape
    places = [trailing(np.arange(n), len(shape) - 1 - axis) for axis, n in enumerate(shape)]
    points = [sum(linear[i, j] * places[j] for j in range(x.ndim)) + start[i] for i in range(x.ndim)]
    return _sampled(x, points, order, mode, cval, prefilter)
