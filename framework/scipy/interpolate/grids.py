"""Interpolation on a rectilinear grid, as a product of one B-spline basis for each axis."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np
import scipy.interpolate as si

from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.shapes import moveaxis
from flatgrad.ad.core.types import Array, ArrayLike, Value
from flatgrad.ad.numpy.boundary import is_array, to_public
from flatgrad.scipy.dispatch import Proxy, overrides, overrides_method, refuse_option
from flatgrad.scipy.interpolate.bsplines import basis, coefficients, default_knots
from flatgrad.scipy.interpolate.samples import Interpolant, coordinates, interval
from flatgrad.scipy.operands import check, doubles, pick, trailing

_DEGREES = {"nearest": 0, "linear": 1, "slinear": 1, "cubic": 3, "quintic": 5}
Taps = Sequence[tuple[Value, Value]]  # along one axis: indices, and their weights


def weighted_sum(table: Value, taps: Sequence[Taps]) -> Value:
    """The sum over every choice of one tap for each of the first axes of ``table``."""
    rest = table.ndim - len(taps)
    if math.prod(map(len, taps)) <= 16:
        choices = (zip(*choice, strict=True) for choice in itertools.product(*taps))
        terms = [
            pick(table, *indices) * trailing(functools.reduce(operator.mul, weights), rest)
            for indices, weights in choices
        ]
        return sum(terms[1:], terms[0])
    places, products, count = [], np.ones(()), len(taps)
    rank = max(own[0][0].ndim for own in taps)
    for axis, own in enumerate(taps):
        indices, weights = (np.stack(part) for part in zip(*own, strict=True))
        shape = (
            *(len(own) if i == axis else 1 for i in range(count)),
            *(1,) * (rank + 1 - indices.ndim),
            *indices.shape[1:],
        )
        places.append(indices.reshape(shape))
        products = products * weights.reshape(shape)
    return np.sum(pick(table, *places) * trailing(products, rest), tuple(range(count)))


def _spline_taps(t: Value, k: int, x: Value, nu: int) -> Taps:
    first, weights = basis(t, k, x, nu)
    return [(first + r, weight) for r, weight in enumerate(weights)]


def _fitted(grid: Sequence[Value], table: Value, degrees: Sequence[int]) -> tuple[list[Value], Value]:
    """The knots of each axis, and the coefficients of the spline through the table."""
    knots = [default_knots(x, k) for x, k in zip(grid, degrees, strict=True)]
    for axis, (x, t, k) in enumerate(zip(grid, knots, degrees, strict=True)):
        if k > 1:
            table = moveaxis(coefficients(t, k, x, moveaxis(table, axis, 0)), 0, axis)
    return knots, table


@overrides(si.RegularGridInterpolator, ignores="solver solver_args")
def regular_grid(
    points: Sequence[ArrayLike],
    values: ArrayLike,
    method: str = "linear",
    bounds_error: bool = True,
    fill_value: ArrayLike | None = np.nan,
) -> Proxy:
    if not isinstance(values, list | tuple) and not is_array(values):
        refuse_option("interpolate.RegularGridInterpolator", f"values of type {type(values).__name__}")
    table, grid = doubles(values), [doubles(x) for x in points]
    if [x.shape for x in grid] != [(n,) for n in table.shape[: len(grid)]]:
        raise ValueError(
            f"{user_line()}: the points of shapes {[x.shape for x in grid]} do not fit {table.shape} values"
        )
    for axis, x in enumerate(grid):
        falls = x[-1] < x[0]
        grid[axis], table = np.where(falls, x[::-1], x), np.where(falls, np.flip(table, axis), table)
        check(np.diff(grid[axis]) > 0, f"The points in dimension {axis} must be strictly ascending or descending")
    options = {"method": method, "bounds_error": bounds_error, "fill_value": fill_value}
    return Proxy(si.RegularGridInterpolator, grid=tuple(map(to_public, grid)), values=to_public(table), **options)


def _nearest(x: Value, at: Value) -> Value:
    if len(x) == 1:
        return np.zeros(at.shape, np.int64)
    i = interval(x, at, is_continuous=False)
    return i + ((at - pick(x, i)) / (pick(x, i + 1) - pick(x, i)) > 0.5)


@overrides_method(si.RegularGridInterpolator, "__call__")
def call(self: Interpolant, xi: ArrayLike, method: str | None = None, nu: Sequence[int] | None = None) -> Array:
    method, grid, table = method or self.method, [doubles(x) for x in self.grid], doubles(self.values)
    if method not in _DEGREES:
        refuse_option("interpolate.RegularGridInterpolator", f"method={method!r}")
    k, columns = _DEGREES[method], coordinates(xi, len(grid))
    inside = functools.reduce(
        operator.and_, [(at >= x[0]) & (at <= x[-1]) for x, at in zip(grid, columns, strict=True)]
    )
    if k == 0:
        y = pick(table, *map(_nearest, grid, columns))
    else:
        knots, table = _fitted(grid, table, [k] * len(grid))
        orders = [0] * len(grid) if nu is None else nu
        if np.shape(orders) != (len(grid),):
            raise ValueError(f"{user_line()}: nu must hold one order for each of the {len(grid)} axes, not {nu}")
        taps = [_spline_taps(t, k, at, n) for t, at, n in zip(knots, columns, orders, strict=True)]
        only = [(np.zeros(inside.shape, np.int64), np.ones(inside.shape))]
        y = weighted_sum(table, [own if len(x) > 1 else only for own, x in zip(taps, grid, strict=True)])
    if self.bounds_error:
        check(inside, "One of the requested xi is out of bounds")
        return to_public(y)
    rest = table.ndim - len(grid)
    y = y if self.fill_value is None else np.where(trailing(inside, rest), y, doubles(self.fill_value))
    return to_public(np.where(trailing(functools.reduce(operator.or_, map(np.isnan, columns)), rest), np.nan, y))


@overrides(si.interpn)
def interpn(
    points: Sequence[ArrayLike],
    values: ArrayLike,
    xi: ArrayLike,
    method: str = "linear",
    bounds_error: bool = True,
    fill_value: ArrayLike | None = np.nan,
) -> Array:
    return call(regular_grid(points, values, method, bounds_error, fill_value), xi)


@overrides(si.RectBivariateSpline, ignores="maxit")
def rect_bivariate(x: ArrayLike, y: ArrayLike, z: ArrayLike, kx: int = 3, ky: int = 3) -> Proxy:
    grid, table = [doubles(x).ravel(), doubles(y).ravel()], doubles(z)
    if table.shape != tuple(map(len, grid)):
        raise ValueError(
            f"{user_line()}: z has shape {table.shape}, but x and y have {len(grid[0])} and {len(grid[1])}"
        )
    check(np.concatenate([np.diff(points) for points in grid]) > 0, "x and y must be strictly increasing")
    knots, table = _fitted(grid, table, (kx, ky))
    return Proxy(si.RectBivariateSpline, tck=(*map(to_public, knots), to_public(table.ravel())), degrees=(kx, ky))


@overrides_method(si.BivariateSpline, "__call__")
def surface(self: Interpolant, x: ArrayLike, y: ArrayLike, dx: int = 0, dy: int = 0, grid: bool = True) -> Array:
    """As in FITPACK, a point outside the grid is clamped to its edge."""
    *knots, c = map(doubles, self.tck)
    at = np.broadcast_arrays(*((doubles(x).reshape(-1, 1), doubles(y).ravel()) if grid else (doubles(x), doubles(y))))
    axes = list(zip(knots, self.degrees, at, (dx, dy), strict=True))
    taps = [_spline_taps(t, k, np.where(p < t[k], t[k], np.where(p > t[-1], t[-1], p)), nu) for t, k, p, nu in axes]
    return to_public(weighted_sum(c.reshape([len(t) - k - 1 for t, k, _, _ in axes]), taps))


overrides_method(si.BivariateSpline, "ev")(lambda self, xi, yi, dx=0, dy=0: surface(self, xi, yi, dx, dy, False))
