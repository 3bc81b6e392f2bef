"""Gamma draws, by rejection, and their derivative with respect to the shape parameter.

By implicit reparameterisation (Figurnov et al., 2018), a draw x changes with a so that its cumulative probability P(a,
x) stays the same:

    dx/da = -(∂P/∂a) / density = -∫ (log t - ψ(a)) t^(a-1) e^-t dt / (x^(a-1) e^-x),  over 0 < t < x.
"""

from collections.abc import Callable

import numpy as np

from flatgrad.ad import asarray, custom_jvp, scan, stop_gradient, while_loop
from flatgrad.ad.core.types import Array, ArrayLike, DTypeLike, Key, ShapeLike
from flatgrad.ad.numpy import random
from flatgrad.ad.numpy.boundary import on_any_device
from flatgrad.ad.numpy.functions.shapes import as_shape

_SERIES_BELOW, _TERMS = 2.0, 24  # 2**24 / 24! is 3e-17
_NODES, _DEPTH = 40, 42.0  # of the quadrature, which ends where the integrand has fallen to exp(-_DEPTH)


def until_accepted(key: Key, attempt: Callable[[Key], tuple[Array, Array]], like: Array) -> Array:
    """Rejection sampling: the first accepted draw of each element. ``attempt(key)`` returns a draw for every element,
    and a mask of those that it accepts."""

    def again(carry: tuple[int, Array, Array]) -> tuple[int, Array, Array]:
        count, found, pending = carry
        drawn, accepted = attempt(random.fold_in(key, count))
        return count + 1, np.where(pending & accepted, drawn, found), pending & ~accepted

    return while_loop(lambda carry: np.any(carry[2]), again, (0, np.zeros_like(like), np.ones_like(like, bool)))[1]


def _marsaglia_tsang(key: Key, a: Array) -> Array:
    """Marsaglia and Tsang's method (2000) for a ≥ 1, which accepts over 95% of its draws."""
    d = a - 1 / 3

    def attempt(key: Key) -> tuple[Array, Array]:
        first, second = random.split(key)
        z, u = random.normal(first, a.shape), random.uniform(second, a.shape)
        step = z / np.sqrt(9 * d)
        inside = step > -1
        step = np.where(inside, step, 0)
        growth = step * (3 + step * (3 + step))  # (1 + step)³ - 1
        return d * (1 + step) ** 3, inside & (np.log1p(-u) < z * z / 2 + d * (3 * np.log1p(step) - growth))

    return until_accepted(key, attempt, a)


def _draw(key: Key, a: Array) -> Array:
    """Gamma draws for any ``a``. For a < 1, a draw for a + 1 is multiplied by u^(1/a), with u uniform."""
    regular = (a > 0) & np.isfinite(a)
    own = np.where(regular, a, 1)
    first, second = random.split(key)
    x = _marsaglia_tsang(first, np.where(own < 1, own + 1, own))
    x = x * np.where(own < 1, np.exp(np.log1p(-random.uniform(second, a.shape)) / own), 1)
    return np.where(regular, x, np.where(a < 0, np.nan, a))


def _by_series(a: Array, x: Array, psi: Array) -> Array:
    """dx/da for a small x: -x Σ x^n / (a (a + 1) ... (a + n)) (log x - ψ(a + n + 1))."""

    def add(carry: tuple[Array, Array, Array], n: Array) -> tuple[tuple[Array, Array, Array], None]:
        total, term, gap = carry
        term, gap = term * x / (a + n), gap - 1 / (a + n)
        return (total - term * gap, term, gap), None

    start = np.zeros_like(x), np.ones_like(x), np.log(x) - psi
    return scan(add, start, np.arange(float(_TERMS)))[0][0]


def _by_quadrature(a: Array, x: Array, psi: Array) -> Array:
    """dx/da by Gauss-Legendre quadrature in v, where t = x e^(±v). The integral over all t is zero, so this integrates
    on the side of x where the integrand has one sign."""
    gap = np.log(x) - psi
    side = np.where(gap < 0, -1.0, 1.0)

    def exponent(v: Array) -> Array:
        return side * a * v - x * np.expm1(side * v)

    end = np.log1p(np.sqrt(2 * _DEPTH / x) + _DEPTH / x)
    for _ in range(4):  # Newton's method, on a concave function
        end = end - (exponent(end) + _DEPTH) / (side * (a - x * np.exp(side * end)))
    end = stop_gradient(end)

    def add(total: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
        v = end * (row[0] + 1) / 2
        return total + row[1] * (side * gap + v) * np.exp(exponent(v)), None

    return x * end / 2 * scan(add, np.zeros_like(x), np.polynomial.legendre.leggauss(_NODES))[0]


def slope(a: Array, x: Array) -> Array:
    """dx/da at a fixed quantile. It is zero where the draw has underflowed."""
    import scipy.special

    small, vanished = x < _SERIES_BELOW, x == 0
    a = np.where(vanished, 1, a)
    psi = scipy.special.psi(a)
    near = _by_series(a, np.where(small & ~vanished, x, 1), psi)
    far = _by_quadrature(a, np.where(small, _SERIES_BELOW, x), psi)
    return np.where(vanished, 0, np.where(small, near, far))


@custom_jvp
def _reparameterised(a: Array, x: Array) -> Array:
    return x.copy()


@_reparameterised.defjvp
def _reparameterised_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    x = _reparameterised(*primals)
    return x, slope(primals[0], x) * tangents[0]


@on_any_device
def gamma(key: Key, a: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = float) -> Array:
    """Draw from the gamma distribution of scale 1, whose density is ``x**(a - 1) * exp(-x) / Γ(a)``.

    It uses Marsaglia and Tsang's rejection method (2000), with implicit reparameterisation for the derivative (Figurnov
    et al., 2018).

    Args:
        key: A random key.
        a: The shape parameter. A negative one gives NaN.
        shape: The shape of the result, to which ``a`` must broadcast. By default it is that of ``a``.
        dtype: A floating-point dtype.

    Returns:
        An array of draws, differentiable with respect to ``a``.

    Examples:
        >>> fg.random.gamma(fg.random.key(0), 2.5, (2, 3)).shape
        (2, 3)
    """
    given = asarray(a).astype(np.float64)
    shape, dtype = given.shape if shape is None else as_shape(shape), random.float_dtype(dtype)
    random.require_fits("a", given, shape)
    every = np.broadcast_to(given, shape).reshape(-1)
    x = _reparameterised(every, _draw(key, stop_gradient(every)))
    return x.reshape(shape).astype(dtype)[()]
