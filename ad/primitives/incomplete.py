"""Derivatives of the regularised incomplete gamma and beta functions with respect to their parameters, of any order.

Each function integrates a density, so its derivative integrates the derivative of the density. That integral is zero
over the whole domain, so either tail can be used. The tail away from the mode decays monotonically in u = log t or u =
logit t, and exp-sinh quadrature evaluates it to about 13 digits (Takahasi and Mori, 1974).
"""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives.elementwise import Elementwise

Orders = tuple[int, ...]  # how often each parameter is differentiated
Polygamma = Callable[[int, Value], Value]

_STEP = 1 / 40
_GRID = _STEP * np.arange(-160, 81)
_NODES = np.exp(np.pi / 2 * np.sinh(_GRID))
_WEIGHTS = _STEP * np.pi / 2 * np.cosh(_GRID) * _NODES
_BLOCK = 1024  # elements integrated at a time


def _factor(orders: Orders, logs: Values, parameters: list[Value], polygamma: Polygamma) -> Value:
    """The derivative of the density divided by the density. ``logs`` are log t and, for beta, log(1 - t)."""

    @functools.cache
    def of_logarithm(orders: Orders) -> Value:
        degree, first = sum(orders), next(i for i, order in enumerate(orders) if order)
        total = polygamma(degree - 1, parameters[0] + parameters[1]) if len(orders) == 2 else 0
        total = total - polygamma(degree - 1, parameters[first]) if orders[first] == degree else total
        return total + logs[first] if degree == 1 else total  # type: ignore[return-value]

    @functools.cache
    def of_density(orders: Orders) -> Value | int:
        """Leibniz's rule on f' = f (log f)'."""
        if not any(orders):
            return 1
        first = next(i for i, order in enumerate(orders) if order)
        rest = [order - (i == first) for i, order in enumerate(orders)]
        return sum(
            math.prod(map(math.comb, rest, part))
            * of_logarithm(tuple(k + (i == first) for i, k in enumerate(part)))
            * of_density(tuple(n - k for n, k in zip(rest, part, strict=True)))
            for part in itertools.product(*(range(n + 1) for n in rest))
        )

    return of_density(orders)  # type: ignore[return-value]


def _tail(orders: Orders, *operands: Value) -> Value:
    """The derivative at operands of shape (n, 1)."""
    import scipy.special as sp

    *parameters, x = operands
    a, b = parameters[0], parameters[-1]
    if len(orders) == 1:
        start, mode = np.log(x), np.log(np.maximum(a, 1))
        slope, curvature = a - x, x
    else:
        start, mode = sp.logit(x), np.log(np.maximum(a, 1) / np.maximum(b, 1))
        slope, curvature = a - (a + b) * x, (a + b) * x * (1 - x)
    side = np.where(start > mode, 1, -1)
    width = 1 / (np.abs(slope) + np.sqrt(curvature) * np.minimum(np.where(side > 0, b, a), 1))
    if len(orders) == 1:
        width = np.where(side > 0, np.minimum(width, 1), width)
    u = start + side * width * _NODES
    if len(orders) == 1:
        logs, log_density = [u], a * u - np.exp(u) - sp.gammaln(a)
    else:
        logs = [sp.log_expit(u), sp.log_expit(-u)]
        log_density = a * logs[0] + b * logs[1] - sp.betaln(a, b)
    terms = np.exp(log_density) * _factor(orders, logs, parameters, sp.polygamma)
    return np.where(np.isinf(start), 0, -side * width * (terms @ _WEIGHTS)[:, None])


def _evaluate(orders: Orders, *operands: Value) -> Value:
    spread = np.broadcast_arrays(*operands)
    columns = [x.astype(np.float64).reshape(-1, 1) for x in spread]
    with np.errstate(all="ignore"):
        starts = range(0, max(spread[0].size, 1), _BLOCK)
        blocks = [_tail(orders, *(x[start : start + _BLOCK] for x in columns)) for start in starts]
    return np.concatenate(blocks).reshape(spread[0].shape).astype(spread[0].dtype)[()]


@functools.cache
def derivative(orders: Orders, density: Callable[..., Value], polygamma: Polygamma) -> Elementwise:
    """The primitive ``(*parameters, x)`` for gammainc, given one order, or for betainc, given two."""

    def in_parameter(position: int, _: Value, *operands: Value) -> Value:
        higher = tuple(order + (i == position) for i, order in enumerate(orders))
        return derivative(higher, density, polygamma)(*operands)

    def in_x(_: Value, *operands: Value) -> Value:
        *parameters, x = operands
        logs = [np.log(x), np.log1p(-x)] if len(orders) == 2 else [np.log(x)]
        own = density(*operands)
        return np.where(own == 0, 0, own * _factor(orders, logs, parameters, polygamma))

    partials = [functools.partial(in_parameter, position) for position in range(len(orders))]
    name = f"{'gammainc' if len(orders) == 1 else 'betainc'}_derivative_{'_'.join(map(str, orders))}"
    return Elementwise(functools.partial(_evaluate, orders), *partials, in_x, name=name)
