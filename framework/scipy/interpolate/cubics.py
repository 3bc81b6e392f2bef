"""Piecewise polynomials: ``PPoly``, and the cubics that differ only in their slopes at the knots."""

import math
import operator

import numpy as np
import scipy.interpolate as si

from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import Array, ArrayLike, Value
from flatgrad.ad.numpy.boundary import to_user
from flatgrad.scipy.interpolate.samples import Interpolant, interval, placed, require_increasing, samples
from flatgrad.scipy.linalg.solves import solve_banded
from flatgrad.scipy.operands import check, doubles, pick, trailing
from flatgrad.scipy.twins import Likeness, covers, covers_method

Extrapolate = bool | str | None
End = str | tuple[int, ArrayLike]


def _piecewise(cls: type, c: Value, x: Value, axis: int, extrapolate: Extrapolate) -> Likeness:
    """``c[m, i]`` multiplies ``(t - x[i])`` to the power ``len(c) - 1 - m``."""
    extrapolate = True if extrapolate is None else extrapolate
    return Likeness(cls, c=to_user(c), x=to_user(x), axis=axis, extrapolate=extrapolate)


@covers(si.PPoly)
def ppoly(c: ArrayLike, x: ArrayLike, extrapolate: Extrapolate = None, axis: int = 0) -> Likeness:
    table, knots = np.moveaxis(doubles(c), (axis, axis + 1), (0, 1)), doubles(x)
    if knots.shape != (table.shape[1] + 1,):
        raise ValueError(f"{user_line()}: number of coefficients != len(x)-1")
    return _piecewise(si.PPoly, table, knots, axis, extrapolate)


def _differentiated(c: Value, nu: int) -> Value:
    if nu >= len(c):
        return np.zeros((1, *c.shape[1:]), c.dtype)
    factors = np.array([math.perm(power, nu) for power in range(len(c) - 1, nu - 1, -1)], float)
    return c[: len(c) - nu] * trailing(factors, c.ndim - 1) if nu else c


def _horner(c: list[Value], step: Value) -> Value:
    total = c[0]
    for coefficient in c[1:]:
        total = total * trailing(step, total.ndim - step.ndim) + coefficient
    return total


def _evaluate(c: Value, knots: Value, t: Value, extrapolate: Extrapolate, is_continuous: bool = True) -> Value:
    if extrapolate == "periodic":
        t = knots[0] + (t - knots[0]) % (knots[-1] - knots[0])
    direction = np.sign(knots[-1] - knots[0])
    i = interval(knots * direction, t * direction, is_continuous)
    y = _horner([pick(row, i) for row in c], t - pick(knots, i))
    valid = t == t if extrapolate else ((t - knots[0]) * direction >= 0) & ((t - knots[-1]) * direction <= 0)
    return y if extrapolate and len(c) > 1 else np.where(trailing(valid, y.ndim - t.ndim), y, np.nan)


@covers_method(si.PPoly, "__call__")
def call(self: Interpolant, x: ArrayLike, nu: int = 0, extrapolate: Extrapolate = None) -> Array:
    if operator.index(nu) < 0:
        raise ValueError(f"{user_line()}: Order of derivative cannot be negative")
    t, c = doubles(x), _differentiated(doubles(self.c), nu)
    least = 2 if isinstance(self, si.CubicSpline) else 3 if isinstance(self, si.CubicHermiteSpline) else math.inf
    y = _evaluate(c, doubles(self.x), t, self.extrapolate if extrapolate is None else extrapolate, len(c) >= least)
    return to_user(placed(y, t.ndim, self.axis))


def _integrated(c: Value, knots: Value) -> Value:
    raised = c / trailing(np.arange(len(c), 0, -1.0), c.ndim - 1)
    zero = np.zeros((1, *c.shape[2:]), c.dtype)
    areas = _horner([*raised, zero], np.diff(knots))
    return np.concatenate([raised, np.concatenate([zero, np.cumsum(areas[:-1], 0)])[None]])


@covers_method(si.PPoly, "derivative")
def derivative(self: Interpolant, nu: int = 1) -> Likeness:
    c, knots = _differentiated(doubles(self.c), max(nu, 0)), doubles(self.x)
    for _ in range(-nu):
        c = _integrated(c, knots)
    extrapolate = False if nu < 0 and self.extrapolate == "periodic" else self.extrapolate
    return _piecewise(self.__class__, c, knots, self.axis, extrapolate)


covers_method(si.PPoly, "antiderivative")(lambda self, nu=1: derivative(self, -nu))


@covers_method(si.PPoly, "integrate")
def integrate(self: Interpolant, a: ArrayLike, b: ArrayLike, extrapolate: Extrapolate = None) -> Array:
    knots, ends = doubles(self.x), np.stack([doubles(a), doubles(b)])
    c, extrapolate = _integrated(doubles(self.c), knots), self.extrapolate if extrapolate is None else extrapolate
    areas = _evaluate(c, knots, ends, extrapolate)
    if extrapolate == "periodic":
        turns = (ends - knots[0]) // (knots[-1] - knots[0])
        areas = areas + trailing(turns, areas.ndim - 1) * _evaluate(c, knots, knots[-1], True)
    return to_user(areas[1] - areas[0])


def _secants(x: ArrayLike, y: ArrayLike, axis: int) -> tuple[Value, Value, int, Value, Value]:
    """The samples, then the width and the mean slope of each interval."""
    knots, values, axis = samples(x, y, axis)
    if len(knots) < 2:
        raise ValueError(f"{user_line()}: `x` must contain at least 2 elements.")
    require_increasing(knots)
    check(np.all(np.isfinite(values)), "`y` must contain only finite values.")
    h = trailing(np.diff(knots), values.ndim - 1)
    return knots, values, axis, h, np.diff(values, axis=0) / h


def _cubics(y: Value, h: Value, m: Value, slopes: Value) -> Value:
    bend = (slopes[:-1] + slopes[1:] - 2 * m) / h
    return np.stack([bend / h, (m - slopes[:-1]) / h - bend, slopes[:-1], y[:-1]])


@covers(si.CubicHermiteSpline)
def hermite(x: ArrayLike, y: ArrayLike, dydx: ArrayLike, axis: int = 0, extrapolate: Extrapolate = None) -> Likeness:
    knots, values, axis, h, m = _secants(x, y, axis)
    slopes = samples(x, dydx, axis)[1]
    if slopes.shape != values.shape:
        raise ValueError(f"{user_line()}: The shapes of `y` and `dydx` must be identical.")
    return _piecewise(si.CubicHermiteSpline, _cubics(values, h, m, slopes), knots, axis, extrapolate)


def _monotone_end(h: Value, m: Value) -> Value:
    """From the first two intervals, by a parabola, limited so that it keeps the data's shape."""
    slope = ((2 * h[0] + h[1]) * m[0] - h[0] * m[1]) / (h[0] + h[1])
    overshoots = (np.sign(m[0]) != np.sign(m[1])) & (np.abs(slope) > 3 * np.abs(m[0]))
    return np.where(np.sign(slope) != np.sign(m[0]), 0, np.where(overshoots, 3 * m[0], slope))[None]


@covers(si.PchipInterpolator)
def pchip(x: ArrayLike, y: ArrayLike, axis: int = 0, extrapolate: Extrapolate = None) -> Likeness:
    """Inner slopes are a weighted harmonic mean of the secants (Fritsch and Butland, 1984)."""
    knots, values, axis, h, m = _secants(x, y, axis)
    slopes = np.concatenate([m, m])
    if len(m) > 1:
        steady = np.sign(m[:-1]) * np.sign(m[1:]) > 0
        left, right = np.where(steady, m[:-1], 1), np.where(steady, m[1:], 1)
        inner = 3 * (h[:-1] + h[1:]) / ((2 * h[1:] + h[:-1]) / left + (h[1:] + 2 * h[:-1]) / right)
        slopes = np.concatenate([_monotone_end(h, m), np.where(steady, inner, 0), _monotone_end(h[::-1], m[::-1])])
    return _piecewise(si.PchipInterpolator, _cubics(values, h, m, slopes), knots, axis, extrapolate)


def _end_row(end: End, h: Value, m: Value, sign: int, is_parabola: bool) -> tuple[Value, Value, Value]:
    """``own * s[0] + next * s[1] = side`` at the end where ``h`` and ``m`` start. ``sign`` is -1 at the left."""
    one = np.ones(())
    if end == "not-a-knot":
        if len(m) == 1 or is_parabola:
            return (one, 0 * one, m[0]) if len(m) == 1 else (one, one, 2 * m[0])
        both = h[0] + h[1]
        return h[1], both, ((h[0] + 2 * both) * h[1] * m[0] + h[0] ** 2 * m[1]) / both
    order, given = {"clamped": (1, 0.0), "natural": (2, 0.0)}.get(end, (0, 0.0)) if isinstance(end, str) else end
    if order not in (1, 2):
        raise ValueError(f"{user_line()}: bc_type={end!r} is not allowed.")
    value = np.broadcast_to(doubles(given), m.shape[1:])
    return (one, 0 * one, value) if order == 1 else (2 * one, one, 3 * m[0] + sign * value * h[0] / 2)


def _spline_slopes(h: Value, m: Value, first: tuple[Value, ...], last: tuple[Value, ...], inner: Value) -> Value:
    """The slopes for which the second derivative is continuous, given the rows of the two ends."""
    parts = [(np.zeros(1), first[1][None], h[:-1]), (first[0][None], 2 * (h[:-1] + h[1:]), last[0][None])]
    band = np.stack([np.concatenate(row) for row in (*parts, (h[1:], last[1][None], np.zeros(1)))])
    side = np.concatenate([first[2][None], inner, last[2][None]])
    return solve_banded((1, 1), band, side.reshape(len(side), -1)).reshape(side.shape)


def _periodic_slopes(h: Value, m: Value, inner: Value) -> Value:
    """The slopes for a slope of 0 at both ends, plus the multiple of those for 1 that makes the ends join."""
    one, rest = np.ones(()), np.zeros(m.shape[1:])
    flat = _spline_slopes(h, m, (one, 0 * one, rest), (one, 0 * one, rest), inner)
    unit = _spline_slopes(h, h, (one, 0 * one, one), (one, 0 * one, one), np.zeros(len(inner)))
    lack = 3 * (h[0] * m[-1] + h[-1] * m[0]) - h[0] * flat[-2] - h[-1] * flat[1]
    return flat + trailing(unit, m.ndim - 1) * lack / (h[0] * (unit[-2] + 2) + h[-1] * (unit[1] + 2))


@covers(si.CubicSpline)
def cubic_spline(
    x: ArrayLike,
    y: ArrayLike,
    axis: int = 0,
    bc_type: str | tuple[End, End] = "not-a-knot",
    extrapolate: Extrapolate = None,
) -> Likeness:
    knots, values, axis, h, m = _secants(x, y, axis)
    widths, inner = h.ravel(), 3 * (h[1:] * m[:-1] + h[:-1] * m[1:])
    left, right = (bc_type, bc_type) if isinstance(bc_type, str) else bc_type
    if bc_type == "periodic":
        ends_meet = np.isclose(values[0], values[-1], rtol=1e-15, atol=1e-15)
        check(ends_meet, "The first and last `y` point must be identical when bc_type='periodic'.")
        slopes = _periodic_slopes(widths, m, inner)
        extrapolate = "periodic" if extrapolate is None else extrapolate
    else:
        is_parabola = len(knots) == 3 and all(isinstance(end, str) and end == "not-a-knot" for end in (left, right))
        first, last = _end_row(left, widths, m, -1, is_parabola), _end_row(right, widths[::-1], m[::-1], 1, is_parabola)
        slopes = _spline_slopes(widths, m, first, last, inner)
    return _piecewise(si.CubicSpline, _cubics(values, h, m, slopes), knots, axis, extrapolate)
