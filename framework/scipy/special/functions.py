"""The functions of ``scipy.special`` that are not ufuncs."""

import math
import operator

import numpy as np
import scipy.special as sp

from flatgrad.ad.core.types import ArrayLike, Value
from flatgrad.ad.numpy.boundary import to_value
from flatgrad.ad.numpy.functions.ufuncs import loop_operands
from flatgrad.ad.numpy.handle import on_values
from flatgrad.ad.primitives import special
from flatgrad.ad.primitives.elementwise import converted
from flatgrad.scipy.dispatch import overrides_method, refuse_option
from flatgrad.scipy.operands import alike, check, doubles, inexact, overrides_values

overrides_values(sp.softplus)(lambda x: np.logaddexp(0, inexact(x)))


@overrides_values(sp.zeta)
def zeta(x: ArrayLike, q: ArrayLike | None = None) -> Value:
    if q is None:
        refuse_option("special.zeta", "a traced x")
    return special.zeta(*loop_operands(sp._ufuncs._zeta, [x, q]))


@overrides_values(sp.polygamma)
def polygamma(n: ArrayLike, x: ArrayLike) -> Value:
    order, at = doubles(n), doubles(x)
    with np.errstate(all="ignore"):
        higher = (-1.0) ** (order + 1) * sp.gamma(order + 1) * special.zeta(np.maximum(order, 1) + 1, at)
    return np.where(order == 0, sp.psi(at), higher)


@overrides_values(sp.multigammaln)
def multigammaln(a: ArrayLike, d: int) -> Value:
    at, count = inexact(a), operator.index(d)
    check(np.logical_not(at <= (count - 1) / 2), "condition a > 0.5 * (d-1) not met")
    return sum((sp.gammaln(at - j / 2) + j / 2 * math.log(math.pi) for j in range(count)), np.zeros((), at.dtype))


@overrides_values(sp.factorial)
def factorial(n: ArrayLike) -> Value:
    at = doubles(n)
    return np.where(at < 0, 0, sp.gamma(at + 1))


@overrides_values(sp.comb)
def comb(N: ArrayLike, k: ArrayLike) -> Value:
    whole, part = doubles(N), doubles(k)
    return np.where((part <= whole) & (whole >= 0) & (part >= 0), sp.binom(whole, part), 0)


@overrides_values(sp.lambertw)
def lambertw(z: ArrayLike, k: ArrayLike = 0, tol: ArrayLike = 0.0) -> Value:
    w = special.lambertw(converted(to_value(k), np.dtype(np.int64)), converted(doubles(z), np.dtype(np.complex128)))
    return np.broadcast_to(w, np.broadcast_shapes(w.shape, np.shape(tol)))


def _spherical(kind: str, n: ArrayLike, z: ArrayLike, derivative: bool) -> Value:
    order, at = doubles(n), doubles(z)
    if derivative:  # by the recurrence that does not divide by z
        below, above = (_spherical(kind, np.abs(order + step), at, False) for step in (-1, 1))
        return (order * below - (order + 1) * above) / (2 * order + 1)
    if at.dtype.kind == "c":
        refuse_option(f"special.spherical_{kind}n", "a complex z")
    return special.SPHERICAL[kind](order, at)


overrides_values(sp.spherical_jn)(lambda n, z, derivative=False: _spherical("j", n, z, derivative))
overrides_values(sp.spherical_yn)(lambda n, z, derivative=False: _spherical("y", n, z, derivative))


def _is_polar(self: object, *args: ArrayLike, diff_n: int = 0) -> bool:
    return not diff_n and (self is sp.sph_harm_y or self is sp.sph_legendre_p)


@overrides_method(type(sp.sph_harm_y), "__call__", when=_is_polar)
@on_values
def spherical_harmonic(self: object, n: ArrayLike, m: ArrayLike, *angles: ArrayLike, diff_n: int = 0) -> Value:
    theta, *phi = alike(*angles)
    degree, order = (converted(to_value(x), theta.dtype) for x in (n, m))
    polar = special.sph_legendre_p(degree, order, theta)
    return polar * np.exp(1j * order * phi[0]) if phi else polar[None]
