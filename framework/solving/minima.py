"""Levenberg-Marquardt on flat vectors, and the optimality conditions and covariance that all minimisers share."""

from typing import NamedTuple

import numpy as np

from flatgrad.ad.core import or_zeros, type_of
from flatgrad.ad.core.graph import Closure, stage
from flatgrad.ad.core.tape import vjp_flat
from flatgrad.ad.core.types import FlatFunction, Value, Values
from flatgrad.ad.primitives.elementwise import stop_gradient
from flatgrad.ad.primitives.solves import diagonal, lu, lu_solve
from flatgrad.ad.primitives.special_points.limits import Derivative
from flatgrad.ad.transforms.special_points import with_limits
from flatgrad.solving.failures import nan_on_failure
from flatgrad.solving.iterations import Tolerance
from flatgrad.solving.linear import columns, quiet
from flatgrad.solving.vectors import count, iterate, largest

_FIRST_DAMPING = 1e-2
_MOST_DAMPING = 1e20


class Limits(NamedTuple):
    lower: Value
    upper: Value

    def frozen(self) -> "Limits":
        return Limits(stop_gradient(self.lower), stop_gradient(self.upper))

    def nearest(self, x: Value) -> Value:
        return np.minimum(np.maximum(x, self.lower), self.upper)


def gradient_of(cost: Closure) -> Closure:
    def gradient(x: Value) -> list[Value]:
        (value,), pullback = vjp_flat(quiet(cost), [x], [True])
        return [or_zeros(pullback([np.ones(value.shape, value.dtype)[()]])[0], x)]

    return stage(gradient, [type_of(cost.graph.inputs[-1])])


def half_square(residuals: Closure) -> Closure:
    return stage(lambda x: [np.sum(residuals(x)[0] ** 2, 0) / 2], [type_of(residuals.graph.inputs[-1])])


def optimality(cost: Closure, x: Value, box: Limits | None, reach: Value | float) -> Closure:
    """The optimality conditions at the minimum ``x``: an element with an active bound equals that bound, and the
    gradient of the others is zero. A bound is active if it is within ``reach`` and the element's own Newton step would
    cross it."""
    gradient = gradient_of(cost)
    if box is None:
        return gradient
    x = stop_gradient(x)
    slope, curvature = stop_gradient(gradient(x)[0]), stop_gradient(diagonal(columns(gradient, x)))
    with np.errstate(invalid="ignore"):
        below, above = x - box.frozen().lower, box.frozen().upper - x
        on_lower = (slope > 0) & (below <= reach) & ~(below * curvature > slope)
        on_upper = (slope < 0) & (above <= reach) & ~(above * curvature > -slope)
    held, bound = on_lower | on_upper, np.where(on_lower, box.lower, box.upper)
    return stage(lambda y: [np.where(held, y - bound, gradient(y)[0])], [type_of(x)])


def _jacobian(residuals: Closure, x: Value) -> Value:
    """The transposed Jacobian, with limits taken at special points. A fit often starts exactly at one, such as a zero
    for which the function has a separate branch."""

    def derive(f: FlatFunction, point: Values) -> Derivative:
        return Derivative(quiet(residuals)(*point), [columns(f, *point)])

    return with_limits(derive, quiet(residuals), [x])[0]


def _solved(matrix: Value, b: Value) -> Value:
    return lu_solve(matrix, b, *lu(matrix), adjoint=False)


def covariance(residuals: Closure, x: Value, absolute: bool) -> Value:
    """The inverse of JᵀJ, times the variance of the residuals unless they are ``absolute``. It is infinite if the data
    do not determine every parameter. One step of iterative refinement recovers the digits that forming JᵀJ loses."""
    (r,), transposed = quiet(residuals)(x), _jacobian(residuals, x)
    (n, m), identity = transposed.shape, np.eye(len(x), dtype=x.dtype)
    with np.errstate(all="ignore"):
        sizes = stop_gradient(np.sqrt(np.sum(transposed**2, 1)))[:, None]
        unit = transposed / sizes
        inverse = _solved(unit @ unit.T, identity)
        inverse = inverse + inverse @ (identity - unit @ (unit.T @ inverse))
        known = (largest(inverse.reshape(-1)) < 0.25 / np.finfo(x.dtype).eps) & np.all(diagonal(inverse) > 0)
        variance = 1 if absolute else np.sum(r**2) / max(m - n, 1)
        result = (inverse + inverse.T) / 2 / sizes / sizes.T * variance
    return np.where(known & (absolute or m > n), result, np.inf)


class Descent(NamedTuple):
    steps: Value
    x: Value
    residual: Value
    converged: Value
    damping: Value
    scale: Value  # the greatest length so far of each column of the Jacobian
    gain: Value  # the decrease that the last undamped step predicted


class _Damped(NamedTuple):
    damping: Value
    x: Value
    residual: Value
    accepted: Value


def levenberg_marquardt(function: Closure, start: Value, box: Limits | None, tolerance: Tolerance) -> Descent:
    """Minimise with Moré's scaling and Nielsen's damping update. Elements at an active bound are frozen for a step.

    Convergence is judged by the undamped step, since a heavily damped one is small anywhere. Near the minimum, rounding
    hides the decrease of the cost, so steps are accepted without that test for as long as they shrink.
    """
    dtype, epsilon = start.dtype, tolerance.epsilon
    identity = np.eye(len(start), dtype=dtype)
    ridge = float(np.finfo(dtype).eps) * 4

    def step(s: Descent) -> tuple[Value, Descent]:
        transposed = _jacobian(function, s.x)
        gram, slope, square = transposed @ transposed.T, transposed @ s.residual, s.residual @ s.residual
        lengths = np.sqrt(diagonal(gram))
        scale, free = np.maximum(s.scale, lengths), lengths > 0
        if box is not None:
            free = free & ~(((s.x <= box.lower) & (slope > 0)) | ((s.x >= box.upper) & (slope < 0)))
        weights = np.where(free, 1 / scale, 0)
        matrix, pull = gram * weights * weights[:, None], -slope * weights
        units = np.where(free, 1 / lengths, 0)
        undamped = _solved(gram * units * units[:, None] + ridge * identity, (slope * units)[:, None])[:, 0]
        gain, size = np.abs((slope * units) @ undamped), largest(lengths * s.x)
        noise = 16 * epsilon * (square + np.sqrt(square) * size)

        def attempt(a: _Damped) -> tuple[Value, _Damped]:
            x = s.x + weights * _solved(matrix + a.damping * identity, pull[:, None])[:, 0]
            x = x if box is None else box.nearest(x)
            (residual,), move = nan_on_failure(function)(x), x - s.x
            predicted, decrease = -move @ (2 * slope + gram @ move), square - residual @ residual
            trusted = (gain <= noise) & (decrease >= -noise)
            accepted = trusted | ((predicted > 0) & (decrease > 1e-4 * predicted))
            factor = np.where(trusted, 0.1, np.maximum(0.1, 1 - (2 * decrease / predicted - 1) ** 3))
            damping = np.maximum(a.damping * np.where(accepted, factor, 4), ridge**2)
            return ~accepted & (damping < _MOST_DAMPING), _Damped(damping, x, residual, accepted)

        end = iterate(attempt, _Damped(s.damping, s.x, s.residual, s.converged))
        small = np.all(
            np.abs(undamped) <= lengths * (tolerance.rtol * np.abs(s.x) + tolerance.atol) + 4 * epsilon * size
        )
        settled = (gain <= noise) & (gain >= 0.8 * s.gain)
        flat = ~end.accepted & (largest(pull) <= epsilon ** (1 / 3) * np.sqrt(square))
        converged = (small | settled | flat) & np.isfinite(square) & np.isfinite(largest(scale))
        x, residual = np.where(end.accepted, end.x, s.x), np.where(end.accepted, end.residual, s.residual)
        new = Descent(s.steps + 1, x, residual, converged, end.damping, scale, gain)
        return end.accepted & ~converged & (new.steps < tolerance.max_steps), new

    start = start if box is None else box.nearest(start)
    no, blank = np.array(False)[()], np.zeros(start.shape, dtype)
    first = Descent(count(0), start, function(start)[0], no, dtype.type(_FIRST_DAMPING), blank, dtype.type(np.inf))
    return iterate(step, first, np.array(tolerance.max_steps > 0)[()])
