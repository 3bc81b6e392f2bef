"""Elementwise functions that are compositions of others, and comparisons of whole arrays."""

import math
import operator

import numpy as np

from flatgrad.ad.core import concrete
from flatgrad.ad.core.dispatch import implements
from flatgrad.ad.core.types import ArrayLike, UserArray, Value
from flatgrad.ad.numpy.functions.shapes import derived
from flatgrad.ad.numpy.functions.ufuncs import power, ufunc
from flatgrad.ad.numpy.handle import TracedArray, unwrap
from flatgrad.ad.numpy.values import asoperand, asvalue
from flatgrad.ad.primitives.elementwise import Elementwise, as_rounding, converted, make_complex, stop_gradient

ufunc(np.fabs)(np.absolute)
ufunc(np.float_power)(power)
ufunc(np.fmax)(lambda x, y: np.where(np.isnan(y), x, np.where(np.isnan(x), y, np.maximum(x, y))))
ufunc(np.fmin)(lambda x, y: np.where(np.isnan(y), x, np.where(np.isnan(x), y, np.minimum(x, y))))
ufunc(np.heaviside)(lambda x, y: np.where(x == 0, y, np.maximum(np.sign(x), 0)))
ufunc(np.modf)(lambda x: (np.where(np.isinf(x), np.copysign(0, x), np.fmod(x, 1)), np.trunc(x)))
ufunc(np.deg2rad)(ufunc(np.radians)(lambda x: x * (math.pi / 180)))
ufunc(np.rad2deg)(ufunc(np.degrees)(lambda x: x * (180 / math.pi)))

# x * 2**n, where n is a whole number stored in the dtype of x.
_scaled: Elementwise = Elementwise(
    lambda x, n: np.ldexp(x, n.astype(np.intc)),
    lambda _, x, n: _scaled(x.dtype.type(1), n),
    None,
    name="times_power_of_two",
    cost=4,
    f="fg_ldexp_{t}({0}, {1})",
)


@ufunc(np.ldexp)
def ldexp(x: Value, n: Value) -> Value:
    most = 4 * np.finfo(x.dtype).maxexp  # beyond this, the result has overflowed or underflowed anyway
    return _scaled(x, converted(np.clip(n, -most, most), x.dtype))


# These have no C form, so compiled code calls back to NumPy for them.
_exponent = Elementwise(lambda x: np.frexp(x)[1], name="exponent", result=lambda _: np.intc)
ufunc(np.frexp)(lambda x: (ldexp(x, -_exponent(x)), _exponent(x)))
ufunc(np.spacing)(Elementwise(np.spacing))
ufunc(np.gcd)(Elementwise(np.gcd))
ufunc(np.lcm)(Elementwise(np.lcm))
ufunc(np.bitwise_count)(Elementwise(np.bitwise_count, result=lambda _: np.uint8))

implements(np.fix)(lambda x: np.trunc(x))
implements(np.isposinf)(lambda x: np.isinf(x) & ~np.signbit(x))
implements(np.isneginf)(lambda x: np.isinf(x) & np.signbit(x))
implements(np.isreal)(lambda x: x.imag == 0)
implements(np.iscomplex)(lambda x: x.imag != 0)


@implements(np.round, np.around)
def round_(a: ArrayLike, decimals: int = 0) -> Value:
    a, decimals = asvalue(a), operator.index(decimals)
    if a.dtype.kind == "c":
        return make_complex(round_(a.real, decimals), round_(a.imag, decimals))
    if decimals < 0:
        return converted(np.rint(a / 10.0**-decimals) * 10.0**-decimals, a.dtype)
    if a.dtype.kind in "iu" or not decimals:
        return a if a.dtype.kind in "iu" else np.rint(a)
    return as_rounding(np.rint(a * 10.0**decimals) / 10.0**decimals, a, decimals)


@implements(np.angle)
def angle(z: Value, deg: bool = False) -> Value:
    radians = np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real)
    return np.degrees(radians) if deg else radians


@implements(np.sinc)
def sinc(x: Value) -> Value:
    """Use the Taylor series near 0, where the derivatives of sin(y) / y suffer from cancellation."""
    y = np.pi * x
    near, series = np.abs(stop_gradient(y)) < 0.5, y.dtype.type(1)
    small, large = np.square(np.where(near, y, 0)), np.where(near, 1, y)
    for k in range(16, 0, -2):
        series = 1 - small / (k * (k + 1)) * series
    return np.where(near, series, np.sin(large) / large)


def _finite(x: Value, nan: ArrayLike, posinf: ArrayLike | None, neginf: ArrayLike | None) -> Value:
    if x.dtype.kind == "c":
        return make_complex(_finite(x.real, nan, posinf, neginf), _finite(x.imag, nan, posinf, neginf))
    if x.dtype.kind != "f":
        return x
    largest = np.finfo(x.dtype).max
    stand_ins = nan, largest if posinf is None else posinf, -largest if neginf is None else neginf
    for found, stand_in in zip((np.isnan(x), x == np.inf, x == -np.inf), stand_ins, strict=True):
        x = np.where(found, converted(asvalue(unwrap(stand_in)), x.dtype), x)
    return x


@implements(np.nan_to_num, role="handles")
def nan_to_num(
    x: UserArray,
    copy: bool = True,
    nan: ArrayLike = 0.0,
    posinf: ArrayLike | None = None,
    neginf: ArrayLike | None = None,
) -> UserArray:
    result = derived(x, lambda value: _finite(value, nan, posinf, neginf))
    if copy or type(x) is not TracedArray or x.scalar:
        return result
    x[...] = result
    return x


@implements(np.real_if_close, role="handles")
def real_if_close(a: UserArray, tol: float = 100) -> UserArray:
    if a.dtype.kind != "c":
        return a
    limit = tol * np.finfo(a.dtype).eps if tol > 1 else tol
    return a.real if (np.abs(concrete(asvalue(a)).imag) < limit).all() else a


@implements(np.isclose)
def isclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8, equal_nan: bool = False
) -> Value:
    a, b, rtol, atol = map(asoperand, (a, b, rtol, atol))
    b = b if np.iscomplexobj(b) else b * 1.0
    with np.errstate(invalid="ignore"):
        close = ((np.abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@implements(np.allclose)
def allclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8, equal_nan: bool = False
) -> Value | np.bool_:
    return np.all(isclose(a, b, rtol, atol, equal_nan))


@implements(np.array_equal)
def array_equal(a1: ArrayLike, a2: ArrayLike, equal_nan: bool = False) -> Value | np.bool_ | bool:
    a, b = asvalue(a1), asvalue(a2)
    return a.shape == b.shape and np.all((a == b) | (np.isnan(a) & np.isnan(b)) if equal_nan else a == b)


@implements(np.array_equiv)
def array_equiv(a1: ArrayLike, a2: ArrayLike) -> Value | np.bool_ | bool:
    a, b = asvalue(a1), asvalue(a2)
    return all(m == n or 1 in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False)) and np.all(a == b)


@implements(np.common_type)
def common_type(*arrays: Value) -> type:
    return np.common_type(*(np.empty(0, a.dtype) for a in arrays))
