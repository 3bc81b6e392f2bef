"""``interp1d``."""

import numpy as np
import scipy.interpolate as si

from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.shapes import moveaxis
from flatgrad.ad.core.types import Array, ArrayLike, Value
from flatgrad.ad.numpy.boundary import to_public
from flatgrad.ad.primitives.elementwise import converted
from flatgrad.scipy.dispatch import Proxy, overrides, overrides_method
from flatgrad.scipy.interpolate import bsplines
from flatgrad.scipy.interpolate.samples import Interpolant, interval, placed, samples
from flatgrad.scipy.operands import check, doubles, inexact, pick, trailing

_DEGREES = {"zero": 0, "slinear": 1, "quadratic": 2, "cubic": 3}
_STEPS = ("nearest", "nearest-up", "previous", "next")


@overrides(si.interp1d, ignores="copy")
def interp1d(
    x: ArrayLike,
    y: ArrayLike,
    kind: str | int = "linear",
    axis: int = -1,
    bounds_error: bool | None = None,
    fill_value: ArrayLike = np.nan,
    assume_sorted: bool = False,
) -> Proxy:
    points, values, axis = samples(x, y, axis)
    if not assume_sorted:
        order = np.argsort(points, stable=True)
        points, values = pick(points, order), pick(values, order)
    extrapolates, spline = isinstance(fill_value, str) and fill_value == "extrapolate", None
    if extrapolates and bounds_error:
        raise ValueError(f"{user_line()}: Cannot extrapolate and raise at the same time.")
    if isinstance(kind, int) or kind in _DEGREES:
        degree = kind if isinstance(kind, int) else _DEGREES[kind]
        kind, spline = "spline", bsplines.make_interp_spline(points, values.reshape(len(points), -1), degree)
    elif kind != "linear" and kind not in _STEPS:
        raise NotImplementedError(f"{user_line()}: {kind} is unsupported: Use fitpack routines for other types.")
    return Proxy(
        si.interp1d,
        x=to_public(converted(points, inexact(x).dtype)),
        y=to_public(converted(moveaxis(values, 0, axis), inexact(y).dtype)),
        axis=axis,
        bounds_error=not extrapolates if bounds_error is None else bounds_error,
        fill_value=fill_value,
        _kind=kind,
        _spline=spline,
    )


def _stepped(kind: str, x: Value, y: Value, at: Value) -> Value:
    if kind.startswith("nearest"):
        return pick(y, np.searchsorted(x[:-1] / 2 + x[1:] / 2, at, "left" if kind == "nearest" else "right"))
    i = np.searchsorted(x, at, "right") - 1 if kind == "previous" else np.searchsorted(x, at, "left")
    exists = (i >= 0) & (i < len(x))
    return np.where(trailing(exists, y.ndim - 1), pick(y, np.clip(i, 0, len(x) - 1)), np.nan)


@overrides_method(si.interp1d, "__call__")
def call(self: Interpolant, x: ArrayLike) -> Array:
    points, values, axis = samples(self.x, self.y, self.axis)
    at, rest, fill = doubles(x), values.ndim - 1, self.fill_value
    if self._kind == "linear" and len(points) == 1:
        y = values[0] + trailing(np.where(at == at, 0, np.nan), rest)
    elif self._kind == "linear":
        i = interval(points, at)
        start, level = pick(points, i), pick(values, i)
        slope = (pick(values, i + 1) - level) / trailing(pick(points, i + 1) - start, rest)
        y = level + slope * trailing(at - start, rest)
    elif self._kind in _STEPS:
        y = _stepped(self._kind, points, values, at)
    else:
        t, c, k = bsplines.parts(self._spline)
        y = bsplines.evaluate(doubles(t), doubles(c), k, at).reshape(at.shape + values.shape[1:])
    below, above = trailing(at < points[0], rest), trailing(at > points[-1], rest)
    if self.bounds_error:
        check(~(below | above), "A value in x_new is outside the interpolation range.")
    elif not isinstance(fill, str):
        low, high = fill if isinstance(fill, tuple) and len(fill) == 2 else (fill, fill)
        y = np.where(below, doubles(low), np.where(above, doubles(high), y))
    if self._kind != "spline":
        operands = [self.y, self.x, x] if self._kind == "linear" else [self.y]
        y = converted(y, np.result_type(*(inexact(own).dtype for own in operands)))
    return to_public(placed(y, at.ndim, axis))
