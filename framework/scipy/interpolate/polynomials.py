"""Overrides for the C parts of ``PPoly``. Subclasses such as ``CubicSpline`` compute their coefficients in Python."""

import math
import operator

import numpy as np
import scipy.interpolate as si

from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import Array, ArrayLike, Value
from flatgrad.ad.numpy.boundary import to_public
from flatgrad.ad.python.methods import resolved
from flatgrad.scipy.dispatch import overrides_method
from flatgrad.scipy.interpolate.samples import Interpolant, held, interval, placed
from flatgrad.scipy.operands import doubles, overrides_values, pick, trailing

Extrapolate = bool | str | None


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


@overrides_method(si.PPoly, "__call__")
def call(self: Interpolant, x: ArrayLike, nu: int = 0, extrapolate: Extrapolate = None) -> Array:
    if operator.index(nu) < 0:
        raise ValueError(f"{user_line()}: Order of derivative cannot be negative")
    t, c = doubles(x), _differentiated(held(self, "c"), nu)
    least = 2 if isinstance(self, si.CubicSpline) else 3 if isinstance(self, si.CubicHermiteSpline) else math.inf
    y = _evaluate(c, held(self, "x"), t, self.extrapolate if extrapolate is None else extrapolate, len(c) >= least)
    return to_public(placed(y, t.ndim, self.axis))


def _integrated(c: Value, knots: Value) -> Value:
    raised = c / trailing(np.arange(len(c), 0, -1.0), c.ndim - 1)
    zero = np.zeros((1, *c.shape[2:]), c.dtype)
    areas = _horner([*raised, zero], np.diff(knots))
    return np.concatenate([raised, np.concatenate([zero, np.cumsum(areas[:-1], 0)])[None]])


def _derived(self: Interpolant, nu: int = 1) -> Interpolant:
    c, knots = _differentiated(held(self, "c"), max(nu, 0)), held(self, "x")
    for _ in range(-nu):
        c = _integrated(c, knots)
    extrapolate = False if nu < 0 and self.extrapolate == "periodic" else self.extrapolate
    return resolved(self.construct_fast)(to_public(c), to_public(knots), extrapolate, self.axis)


overrides_method(si.PPoly, "derivative")(_derived)
overrides_method(si.PPoly, "antiderivative")(lambda self, nu=1: _derived(self, -nu))


@overrides_method(si.PPoly, "integrate")
def integrate(self: Interpolant, a: ArrayLike, b: ArrayLike, extrapolate: Extrapolate = None) -> Array:
    knots, ends = held(self, "x"), np.stack([doubles(a), doubles(b)])
    c, extrapolate = _integrated(held(self, "c"), knots), self.extrapolate if extrapolate is None else extrapolate
    areas = _evaluate(c, knots, ends, extrapolate)
    if extrapolate == "periodic":
        turns = (ends - knots[0]) // (knots[-1] - knots[0])
        areas = areas + trailing(turns, areas.ndim - 1) * _evaluate(c, knots, knots[-1], True)
    return to_public(areas[1] - areas[0])


def _monotone_end(h: Value, m: Value) -> Value:
    """The slope at one end: a three-point estimate from the first two intervals, limited to preserve monotonicity."""
    slope = ((2 * h[0] + h[1]) * m[0] - h[0] * m[1]) / (h[0] + h[1])
    overshoots = (np.sign(m[0]) != np.sign(m[1])) & (np.abs(slope) > 3 * np.abs(m[0]))
    return np.where(np.sign(slope) != np.sign(m[0]), 0, np.where(overshoots, 3 * m[0], slope))[None]


@overrides_values(si.PchipInterpolator._find_derivatives)
def _monotone_slopes(x: Value, y: Value, /, **_: object) -> Value:
    """A weighted harmonic mean of the secants (Fritsch and Butland, 1984). SciPy's masks do not compile."""
    h = np.diff(x, axis=0)
    m = np.diff(y, axis=0) / h
    if len(m) == 1:
        return np.concatenate([m, m])
    steady = np.sign(m[:-1]) * np.sign(m[1:]) > 0
    left, right = np.where(steady, m[:-1], 1), np.where(steady, m[1:], 1)
    inner = 3 * (h[:-1] + h[1:]) / ((2 * h[1:] + h[:-1]) / left + (h[1:] + 2 * h[:-1]) / right)
    return np.concatenate([_monotone_end(h, m), np.where(steady, inner, 0), _monotone_end(h[::-1], m[::-1])])
