"""What the interpolators share: reading samples, and finding the interval of a point."""

from typing import Any, TypeAlias

import numpy as np

from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.shapes import moveaxis
from flatgrad.ad.core.types import ArrayLike, Value
from flatgrad.ad.numpy.boundary import to_value
from flatgrad.ad.primitives.sorting import seamless
from flatgrad.ad.python.attributes import attribute
from flatgrad.scipy.operands import check, doubles

Interpolant: TypeAlias = Any  # SciPy's object, or the Proxy that stands for it


def held(spline: Interpolant, name: str) -> Value:
    """Read an array attribute of a spline, bypassing SciPy's property, which would convert it."""
    return doubles(attribute(spline, name))


def samples(x: ArrayLike, y: ArrayLike, axis: int) -> tuple[Value, Value, int]:
    """The points, the values with a row for each point, and the axis that those rows came from."""
    points, values = doubles(x), doubles(y)
    if points.ndim != 1 or points.dtype.kind == "c":
        raise ValueError(f"{user_line()}: `x` must be 1-dimensional and real.")
    axis = np.lib.array_utils.normalize_axis_index(axis, values.ndim)
    if len(points) != values.shape[axis]:
        raise ValueError(f"{user_line()}: The length of `y` along `axis`={axis} doesn't match the length of `x`")
    return points, moveaxis(values, axis, 0), axis


def coordinates(xi: ArrayLike | tuple[ArrayLike, ...], count: int | None = None) -> list[Value]:
    """Points in ``count`` dimensions, given as rows or as a tuple with an array for each dimension."""
    if isinstance(xi, tuple) and len(xi) == 1:
        return coordinates(xi[0], count)
    if isinstance(xi, tuple):
        columns: list[Value] = list(np.broadcast_arrays(*map(doubles, xi)))
    else:
        rows = doubles(xi)
        columns = list(moveaxis(rows.reshape(-1, count or 1) if rows.ndim == 1 else rows, -1, 0))
    if count not in (None, len(columns)):
        raise ValueError(f"{user_line()}: the sample points xi have dimension {len(columns)}, but the data has {count}")
    return columns


def require_increasing(x: Value) -> None:
    check(np.diff(x) > 0, "`x` must be strictly increasing sequence.")


def interval(knots: Value, x: Value, is_continuous: bool = True) -> Value:
    """The number of the interval that holds each point. Points outside get the first or the last."""
    inner, at = (seamless(knots[1:-1]), seamless(x)) if is_continuous else (knots[1:-1], x)
    return to_value(np.searchsorted(inner, at, "right"))


def placed(y: Value, count: int, axis: int) -> Value:
    """Move the first ``count`` axes, which are those of the points, to where the samples' axis was."""
    return moveaxis(y, range(count), range(axis, axis + count)) if axis else y
