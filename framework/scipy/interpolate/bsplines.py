"""B-splines, and FITPACK's interpolating splines."""

import operator
from collections.abc import Sequence

import numpy as np
import scipy.interpolate as si

from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.shapes import moveaxis
from flatgrad.ad.core.types import Array, ArrayLike, Value
from flatgrad.ad.numpy.boundary import to_public, to_value
from flatgrad.ad.python.attributes import attribute
from flatgrad.ad.python.methods import resolved
from flatgrad.ad.scipy.sparse.plans import add_up
from flatgrad.scipy.dispatch import Proxy, overrides, overrides_method, refuse_option
from flatgrad.scipy.interpolate.samples import Interpolant, held, interval, placed, require_increasing, samples
from flatgrad.scipy.linalg.solves import solve_banded
from flatgrad.scipy.operands import check, doubles, pick, trailing

Conditions = str | Sequence[tuple[int, ArrayLike]] | None
_NAMED = {"clamped": [(1, 0.0)], "natural": [(2, 0.0)], "not-a-knot": []}
_OUTSIDE = {"extrapolate": 0, "zeros": 1, "raise": 2, "const": 3}


def basis(t: Value, k: int, x: Value, nu: int = 0) -> tuple[Value, list[Value]]:
    """The index of the first nonzero B-spline at each point, and the ``nu``-th derivatives of it and of the next ``k``,
    by de Boor's recurrence."""
    first = interval(t[k : len(t) - k], x, is_continuous=k > nu)
    near = {offset: pick(t, first + (k + offset)) for offset in range(1 - k, k + 1)}
    values: list[Value] = [np.ones(x.shape)]
    for degree in range(1, k + 1):
        raised: list[Value] = [np.zeros(())]
        for r, value in enumerate(values):
            low, high = near[r + 1 - degree], near[r + 1]
            share = np.where(high == low, 0, value / np.where(high == low, 1, high - low))
            down, up = (-degree, degree) if degree > k - nu else (high - x, x - low)
            raised[-1:] = [raised[-1] + down * share, up * share]
        values = raised
    return first, values if nu <= k else [np.zeros(x.shape)] * (k + 1)


def evaluate(t: Value, c: Value, k: int, x: Value, nu: int = 0, extrapolate: bool | str = True) -> Value:
    low, high = t[k], t[len(t) - k - 1]
    x = low + (x - low) % (high - low) if extrapolate == "periodic" else x
    first, weights = basis(t, k, x, operator.index(nu))
    terms = [trailing(weight, c.ndim - 1) * pick(c, first + r) for r, weight in enumerate(weights)]
    y = sum(terms[1:], terms[0])
    return y if extrapolate else np.where(trailing((x >= low) & (x <= high), c.ndim - 1), y, np.nan)


def default_knots(x: Value, k: int, has_conditions: bool = False) -> Value:
    if k == 0:
        return np.concatenate([x, x[-1:]])
    sites = x if k % 2 or has_conditions else (x[1:] + x[:-1]) / 2
    skipped = 1 if has_conditions else (k + 1) // 2  # "not-a-knot" leaves out those next to the ends
    inner = sites[skipped:-skipped]
    return np.concatenate([np.repeat(x[:1], k + 1), inner, np.repeat(x[-1:], k + 1)])


def coefficients(
    t: Value,
    k: int,
    x: Value,
    y: Value,
    left: Sequence[tuple[int, ArrayLike]] = (),
    right: Sequence[tuple[int, ArrayLike]] = (),
) -> Value:
    """The coefficients of the interpolating spline, with the given ``(order, value)`` derivatives at its ends."""
    n = len(t) - k - 1
    if k == 0:
        return y
    if n != len(x) + len(left) + len(right) or len(x) < 2 or n <= k:
        raise ValueError(
            f"{user_line()}: The number of derivatives at boundaries does not match: "
            f"expected {max(n, k + 1) - len(x)}, got {len(left)}+{len(right)}"
        )
    rows = [*((x[:1], nu) for nu, _ in left), (x, 0), *((x[-1:], nu) for nu, _ in right)]
    found = [basis(t, k, points, nu) for points, nu in rows]
    columns = np.concatenate([first for first, _ in found])[:, None] + np.arange(k + 1)
    entries = np.concatenate([np.stack(weights, 1) for _, weights in found])
    diagonals = k + np.arange(n)[:, None] - columns
    check((diagonals >= 0) & (diagonals <= 2 * k), "Colocation matrix is singular.", np.linalg.LinAlgError)
    band = add_up(entries.ravel(), (np.clip(diagonals, 0, 2 * k) * n + columns).ravel(), (2 * k + 1) * n)
    before, after = ([np.broadcast_to(doubles(value), (1, *y.shape[1:])) for _, value in end] for end in (left, right))
    side = np.concatenate([*before, y, *after])
    return solve_banded((k, k), band.reshape(2 * k + 1, n), side.reshape(n, -1)).reshape(side.shape)


def spline(t: Value, c: Value, k: int, extrapolate: bool | str = True, axis: int = 0) -> Interpolant:
    return resolved(si.BSpline.construct_fast)(to_public(t), to_public(c), k, extrapolate, axis)


def parts(spline: Interpolant) -> tuple[Array, Array, int]:
    return attribute(spline, "tck")


@overrides(si.BSpline)
def bspline(t: ArrayLike, c: ArrayLike, k: int, extrapolate: bool | str = True, axis: int = 0) -> Interpolant:
    knots, weights, k = doubles(t), moveaxis(doubles(c), axis, 0), operator.index(k)
    if knots.ndim != 1 or not 0 <= k < len(knots) - k - 1 <= len(weights):
        raise ValueError(f"{user_line()}: Knots, coefficients and degree are inconsistent.")
    check(np.diff(knots) >= 0, "Knots must be in a non-decreasing order.")
    return spline(knots, weights, k, extrapolate, axis % weights.ndim)


@overrides(si.make_interp_spline, ignores="check_finite")
def make_interp_spline(
    x: ArrayLike,
    y: ArrayLike,
    k: int = 3,
    t: ArrayLike | None = None,
    bc_type: str | tuple[Conditions, Conditions] | None = None,
    axis: int = 0,
) -> Interpolant:
    points, values, axis = samples(x, y, axis)
    require_increasing(points)
    ends = (bc_type, bc_type) if bc_type is None or isinstance(bc_type, str) else bc_type
    if any(isinstance(end, str) and end not in _NAMED for end in ends):
        refuse_option("interpolate.make_interp_spline", f"bc_type={bc_type!r} (CubicSpline can be periodic)")
    left, right = (_NAMED[end] if isinstance(end, str) else end or [] for end in ends)
    k = operator.index(k)
    knots = default_knots(points, k, bool(left or right)) if t is None else doubles(t)
    is_polygon = k == 1 and t is None and not left and not right
    return spline(knots, values if is_polygon else coefficients(knots, k, points, values, left, right), k, axis=axis)


@overrides_method(si.BSpline, "__call__")
def call(self: Interpolant, x: ArrayLike, nu: int = 0, extrapolate: bool | str | None = None) -> Array:
    at, extrapolate = doubles(x), self.extrapolate if extrapolate is None else extrapolate
    return to_public(
        placed(evaluate(held(self, "t"), held(self, "c"), self.k, at, nu, extrapolate), at.ndim, self.axis)
    )


def _derived(t: Value, c: Value, k: int, nu: int) -> tuple[Value, Value, int]:
    """The ``nu``-th derivative, or antiderivative if negative.

    As in FITPACK, ``c`` is padded to the length of ``t``.
    """
    if nu > k:
        raise ValueError(f"{user_line()}: Order of derivative (n = {nu}) must be <= order of spline (k = {k})")
    c, zero = c[: len(t) - k - 1], np.zeros((1, *c.shape[1:]))
    for _ in range(nu):
        widths = t[k + 1 : -1] - t[1 : -k - 1]
        check(widths != 0, "The spline has internal repeated knots and is not differentiable so often")
        t, c, k = t[1:-1], np.diff(c, axis=0) * k / trailing(widths, c.ndim - 1), k - 1
    for _ in range(-nu):
        areas = np.cumsum(c * trailing(t[k + 1 :] - t[: -k - 1], c.ndim - 1), 0) / (k + 1)
        t, c, k = np.concatenate([t[:1], t, t[-1:]]), np.concatenate([zero, areas]), k + 1
    return t, np.concatenate([c, *[c[-1:] if nu < 0 else zero] * (k + 1)]), k


@overrides_method(si.BSpline, "derivative")
def derivative(self: Interpolant, nu: int = 1) -> Interpolant:
    extrapolate = False if nu < 0 and self.extrapolate == "periodic" else self.extrapolate
    return spline(*_derived(held(self, "t"), held(self, "c"), self.k, nu), extrapolate, self.axis)


overrides_method(si.BSpline, "antiderivative")(lambda self, nu=1: derivative(self, -nu))


@overrides_method(si.BSpline, "integrate")
def integrate(self: Interpolant, a: ArrayLike, b: ArrayLike, extrapolate: bool | str | None = None) -> Array:
    t, c, k = _derived(held(self, "t"), held(self, "c"), self.k, -1)
    ends, span = np.stack([doubles(a), doubles(b)]), np.stack([t[k], t[-k - 1]])
    extrapolate = self.extrapolate if extrapolate is None else extrapolate
    areas = evaluate(t, c, k, ends if extrapolate else np.clip(ends, *span), 0, extrapolate or True)
    if extrapolate == "periodic":
        turns = (ends - span[0]) // (span[1] - span[0])
        areas = areas + trailing(turns, areas.ndim - 1) * np.diff(evaluate(t, c, k, span), axis=0)
    return to_public(areas[1] - areas[0])


@overrides(si.splrep, ignores="quiet")
def splrep(x: ArrayLike, y: ArrayLike, k: int = 3, s: float | None = None) -> tuple[Array, Array, int]:
    if s is not None and not (isinstance(s, int | float) and s == 0):
        refuse_option("interpolate.splrep", "smoothing (s other than 0)")
    t, c, _ = parts(make_interp_spline(x, y, k))
    return t, to_public(np.concatenate([to_value(c), np.zeros(k + 1)])), k


@overrides(si.splev)
def splev(x: ArrayLike, tck: Interpolant, der: int = 0, ext: int | str = 0) -> Array | list[Array]:
    if isinstance(tck, si.BSpline) and held(tck, "c").ndim > 1:
        raise ValueError(f"{user_line()}: Calling splev() with BSpline objects with c.ndim > 1 is not allowed.")
    knots, weights, k = parts(tck) if isinstance(tck, si.BSpline) else tck
    t, c, at, outside = doubles(knots), doubles(weights), doubles(x), _OUTSIDE.get(str(ext), ext)
    if c.ndim > 1:  # a curve
        return [splev(x, (knots, row, k), der, ext) for row in weights]  # type: ignore[misc]
    inside = (at >= t[k]) & (at <= t[-k - 1])
    if outside == 2:
        check(inside, "Found x value not in the domain")
    y = evaluate(t, c, k, np.clip(at, t[k], t[-k - 1]) if outside == 3 and not der else at, der)
    return to_public(np.where(inside, y, 0) if outside == 1 else y)


def _univariate(tck: tuple[Array, Array, int], ext: int | str) -> Proxy:
    return Proxy(si.InterpolatedUnivariateSpline, _eval_args=tck, ext=_OUTSIDE.get(str(ext), ext))


@overrides(si.UnivariateSpline, ignores="check_finite")
def univariate(x: ArrayLike, y: ArrayLike, k: int = 3, s: float | None = None, ext: int | str = 0) -> Proxy:
    if not (isinstance(s, int | float) and s == 0):
        refuse_option("interpolate.UnivariateSpline", "smoothing (s other than 0)")
    return _univariate(splrep(x, y, k), ext)


@overrides_method(si.UnivariateSpline, "derivative")
def univariate_derivative(self: Interpolant, n: int = 1) -> Proxy:
    return _univariate(parts(derivative(bspline(*self._eval_args), n)), 1 if self.ext == 3 and n > 0 else self.ext)


overrides(si.InterpolatedUnivariateSpline, ignores="check_finite")(lambda x, y, k=3, ext=0: univariate(x, y, k, 0, ext))
overrides_method(si.UnivariateSpline, "antiderivative")(lambda self, n=1: univariate_derivative(self, -n))
overrides_method(si.UnivariateSpline, "integral")(lambda self, a, b: integrate(bspline(*self._eval_args), a, b, False))
overrides_method(si.UnivariateSpline, "__call__")(
    lambda self, x, nu=0, ext=None: splev(x, self._eval_args, nu, self.ext if ext is None else ext)
)
