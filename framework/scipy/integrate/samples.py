"""Integrals of sampled values."""

import numpy as np
import scipy.integrate as si

from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import ArrayLike, Value
from flatgrad.scipy.operands import covers_values, inexact


def _along(y: ArrayLike, x: ArrayLike | None, dx: ArrayLike, axis: int) -> tuple[Value, Value]:
    """The samples and the widths of their intervals, along the last axis."""
    values = np.moveaxis(inexact(y), axis, -1)
    if x is None:
        step = inexact(dx).astype(np.finfo(values.dtype).dtype) if np.ndim(dx) == 0 else inexact(dx)
        return values, np.broadcast_to(step, (*step.shape[:-1], max(values.shape[-1] - 1, 0)))
    points = inexact(x)
    points = points if points.ndim == 1 else np.moveaxis(points, axis, -1)
    if points.shape[-1] != values.shape[-1]:
        raise ValueError(f"{user_line()}: If given, length of x along axis must be the same as y.")
    return values, np.diff(points)


def _trapezoids(y: Value, h: Value) -> Value:
    return h * (y[..., 1:] + y[..., :-1]) / 2


@covers_values(si.trapezoid)
def trapezoid(y: ArrayLike, x: ArrayLike | None = None, dx: ArrayLike = 1.0, axis: int = -1) -> Value:
    return np.sum(_trapezoids(*_along(y, x, dx, axis)), -1)


@covers_values(si.cumulative_trapezoid)
def cumulative_trapezoid(
    y: ArrayLike, x: ArrayLike | None = None, dx: ArrayLike = 1.0, axis: int = -1, initial: float | None = None
) -> Value:
    if initial is not None and not (np.isscalar(initial) and initial == 0):
        raise ValueError(f"{user_line()}: `initial` must be `None` or `0`.")
    sums = np.cumsum(_trapezoids(*_along(y, x, dx, axis)), -1)
    start = np.zeros((*sums.shape[:-1], int(initial is not None)), sums.dtype)
    return np.moveaxis(np.concatenate([start, sums], -1), -1, axis)


def _ratio(a: Value, b: Value) -> Value:
    return np.where(b == 0, 0, a / np.where(b == 0, 1, b))


@covers_values(si.simpson)
def simpson(y: ArrayLike, x: ArrayLike | None = None, dx: ArrayLike = 1.0, axis: int = -1) -> Value:
    """A parabola over each pair of intervals. One that is left over gets its share of the last three points'."""
    values, h = _along(y, x, dx, axis)
    count = h.shape[-1]
    if count < 2:
        return np.sum(_trapezoids(values, h), -1)
    end = count - count % 2
    a, b = h[..., 0:end:2], h[..., 1:end:2]
    left, middle, right = values[..., 0:end:2], values[..., 1:end:2], values[..., 2 : end + 1 : 2]
    weighted = left * (2 - _ratio(b, a)) + middle * _ratio((a + b) ** 2, a * b) + right * (2 - _ratio(a, b))
    total = np.sum((a + b) / 6 * weighted, -1)
    if count % 2:
        a, b = h[..., -2], h[..., -1]
        weights = (
            -_ratio(b**3, 6 * a * (a + b)),
            _ratio(b * (b + 3 * a), 6 * a),
            _ratio(b * (2 * b + 3 * a), 6 * (a + b)),
        )
        total = total + sum(weight * values[..., k - 3] for k, weight in enumerate(weights))
    return total
