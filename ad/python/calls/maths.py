"""Python's numbers and the ``math`` module, on traced values. The results promote as Python's numbers do."""

import cmath
import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from flatgrad.ad.core import concrete, is_concrete, is_weak, with_weak
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import Array, Operand, Scalar, Shape, UserArray, Value
from flatgrad.ad.numpy.boundary import to_user, to_value
from flatgrad.ad.numpy.integers import LARGEST, Fact, Integer, fact_of, with_fact
from flatgrad.ad.primitives.effects import Guard, require
from flatgrad.ad.primitives.elementwise import Elementwise, as_rounding, converted, length, make_complex, stop_gradient
from flatgrad.ad.primitives.exact import product_error, rounded_log
from flatgrad.ad.python.calls.table import Function, replaces
from flatgrad.ad.python.control.branches import split
from flatgrad.ad.python.memory.exposure import current
from flatgrad.ad.python.memory.keys import derived
from flatgrad.ad.python.memory.promotion import is_traced_array, is_unknown_array
from flatgrad.ad.python.memory.standins import Digest, TaggedUnion
from flatgrad.ad.python.memory.unhooked import PURE, is_users, unhooked
from flatgrad.ad.python.memory.views import is_subclass, plain_view
from flatgrad.ad.python.methods import resolved, special
from flatgrad.ad.python.operators import SIMPLE

_EXACT_TENS = 22  # the largest power of ten that float64 holds


def as_python(x: object, dtype: type | None = None) -> UserArray:
    """Convert a one-element array to a traced Python number."""
    value = to_value(x)
    if value.size != 1:
        raise TypeError(
            f"{user_line()}: only an array of one element is a Python number, not one of shape {value.shape}"
        )
    if value.dtype.kind == "c" and dtype is float:
        raise TypeError(f"{user_line()}: a complex number is not a real one; take .real or abs")
    dtype = dtype or {"b": bool, "f": float, "c": complex}.get(value.dtype.kind, int)
    scalar = value.reshape(()) if value.shape else value
    if dtype is int and scalar.dtype == np.uint64:
        error = OverflowError(f"{user_line()}: a uint64 from 2**63 on does not fit in a traced Python integer")
        require(scalar < 2**63, Guard(lambda batch_index: error))
    result = converted(scalar, np.dtype(dtype))
    if dtype is int:
        fact = fact_of(scalar) if scalar.dtype.kind in "iu" else Fact.between(-math.inf, math.inf)
        result = with_fact(result, fact._replace(checked=True))
    return to_user(with_weak(result, False), weak=True)


def _on_numbers(*originals: Callable[..., object], method: str = "") -> Callable[[Function], Function]:
    """A decorator that replaces ``originals`` for calls with a traced argument. ``method`` is their special method."""

    def register(function: Function) -> Function:
        def call(original: Callable[..., object], *args: object, **kwargs: object) -> object:
            for k, arg in enumerate(args):
                if type(arg) is TaggedUnion:
                    return split(arg, lambda option, k=k: call(original, *args[:k], option, *args[k + 1 :], **kwargs))  # type: ignore[misc]
            if original is int and args and type(args[0]) is Digest:
                return derived(int, *args, **kwargs)
            if method and args and (own := special(args[0], method)):
                return own(*args, *kwargs.values())
            if not method and original.__module__ == "math":  # ``math`` accepts anything with ``__float__``
                args = tuple(resolved(float)(x) if is_users(getattr(type(x), "__float__", None)) else x for x in args)
            args = tuple(plain_view(x) if is_subclass(x) and not special(x, "__float__") else x for x in args)
            args, kwargs = tuple(map(current, args)), {key: current(value) for key, value in kwargs.items()}
            if any(map(is_traced_array, (*args, *kwargs.values()))):
                return function(*args, **kwargs)
            if all(type(x) in SIMPLE for x in args) and not kwargs:
                return original(*args)
            return unhooked(original, args, kwargs, PURE)

        for original in originals:
            replaces(original)(functools.partial(call, original))
        return function

    return register


def _number(x: object, dtype: type = float) -> Value:
    """Convert an argument as Python does to get a C number."""
    return to_value(as_python(float(x) if type(x) is int else x, dtype))


@_on_numbers(float, method="__float__")
def _float(x: UserArray) -> UserArray:
    return as_python(x, float)


@_on_numbers(complex, method="__complex__")
def _complex(real: Operand = 0, imag: Operand | None = None) -> UserArray:
    if imag is None:
        return as_python(real, complex)
    first, second = to_value(real), to_value(imag)
    re, im = _number(first.real), _number(second.real)
    re = re - _number(second.imag) if second.dtype.kind == "c" else re
    im = im + _number(first.imag) if first.dtype.kind == "c" else im
    return as_python(make_complex(re, im))


def _to_integer(rounding: Callable[[Any], Array], x: Any) -> int | UserArray:
    if x.dtype.kind == "c":
        raise TypeError(f"{user_line()}: a complex number cannot be made an integer; take .real or abs")
    if dtype_kind(x.dtype) != "f":
        return as_python(x, int) if is_unknown_array(x) else int(x)
    if not is_unknown_array(x):
        return int(rounding(concrete(x.value).item()))
    value, line = to_value(as_python(x, float)), user_line()

    def error(batch_index: Shape, found: float) -> Exception:
        kind = ValueError if math.isnan(found) else OverflowError
        return kind(f"{line}: cannot convert {found} to an integer of 64 bits")

    require(np.abs(value) < LARGEST, Guard(error), value)
    return as_python(to_user(rounding(value)), int)


_on_numbers(int, method="__int__")(functools.partial(_to_integer, np.trunc))
_on_numbers(math.trunc, method="__trunc__")(functools.partial(_to_integer, np.trunc))
_on_numbers(math.floor, method="__floor__")(functools.partial(_to_integer, np.floor))
_on_numbers(math.ceil, method="__ceil__")(functools.partial(_to_integer, np.ceil))
_on_numbers(operator.index, method="__index__")(
    lambda x: as_python(x) if x.dtype.kind in "iu" and not x.ndim else operator.index(x)
)


@_on_numbers(round, method="__round__")
def _round(number: Any, ndigits: int | None = None) -> Scalar | UserArray:
    if ndigits is None:
        return _to_integer(np.rint, number)
    digits = operator.index(ndigits)
    if not is_traced_array(number):
        return round(number, digits)
    if not is_weak(number.value):
        return np.round(number, digits)
    if number.dtype.kind in "biu":
        return _round_integer(as_python(number, int), digits)
    with np.errstate(all="ignore"):
        return as_python(as_rounding(_round_float(x := _number(number), digits), x, digits))


def _round_integer(number: UserArray, digits: int) -> UserArray:
    if digits >= 0 or digits < -19:
        return number if digits >= 0 else number * 0
    if digits == -19:  # the unit itself has more than 64 bits
        error = OverflowError(f"{user_line()}: the rounded integer does not fit in 64 bits")
        require(to_value(abs(cast(Array, number)) <= 5 * 10**18), Guard(lambda batch_index: error))
        return number * 0
    unit = 10**-digits
    below, rest = divmod(number, unit)
    return (below + (2 * rest + below % 2 > unit)) * unit


def _round_float(x: Value, digits: int) -> Value:
    """The float nearest to the decimal that is nearest to ``x``. Scaling by a power of ten may round onto a tie, and
    then its exact error tells on which side the number lies."""
    if abs(digits) > _EXACT_TENS:
        return _round_on_host(np.float64(np.clip(digits, -400, 400)), x)
    if not digits:
        return np.rint(x)
    unit, fixed = np.float64(10 ** abs(digits)), stop_gradient(x)
    moving = x * unit if digits > 0 else x / unit  # ode.solve detects jumps by following this value into rint
    scaled = stop_gradient(moving)
    error = product_error(fixed, unit) if digits > 0 else (fixed - scaled * unit) - product_error(scaled, unit)
    is_false_tie = (np.abs(scaled - np.rint(scaled)) == 0.5) & (error != 0)
    last_place = np.copysign(scaled * (1.125 * 2.0**-53), error)  # adding it rounds to the next float
    whole = np.rint(moving - np.where(is_false_tie, -last_place, 0))
    return np.where(np.abs(scaled) < 2.0**53, whole / unit if digits > 0 else whole * unit, fixed)


_round_on_host = Elementwise(
    np.vectorize(lambda digits, x: round(float(x), int(digits)), [float]), name="round to more than 22 digits"
)


def _real(name: str, function: Callable[..., Value], accepts: Callable[..., Value] | None = None) -> None:
    """Replace a function of ``math``.

    ``accepts(result, *arguments)`` is false where the original raises. The original is then called to get its error.
    """
    original = getattr(math, name)

    @_on_numbers(original)
    def call(*args: Scalar) -> UserArray:
        values = list(map(_number, args))
        if is_known := all(map(is_concrete, values)):
            original(*(concrete(value).item() for value in values))
        with np.errstate(all="ignore"):
            result = function(*values)
            if accepts and not is_known:
                require(accepts(result, *values), functools.partial(_error_of, original, user_line()), *values)
        return as_python(result)


def _is_finite(result: Value, *values: Value) -> Value:
    """Whether the result is finite, or an argument is NaN, which propagates without an error."""
    return functools.reduce(operator.or_, map(np.isnan, values), np.isfinite(result))


def _is_defined(result: Value, *values: Value) -> Value:
    """Like ``_is_finite``, but an infinite argument may give an infinite result."""
    passed_on = [np.isinf(value) & ~np.isnan(result) for value in values]
    return functools.reduce(operator.or_, passed_on, _is_finite(result, *values))


def _error_of(original: Callable[..., object], line: str, batch_index: Shape, *found: float) -> Exception:
    try:
        original(*found)
    except (ArithmeticError, ValueError) as error:
        return type(error)(f"{error} ({line})")
    return ValueError(f"math domain error ({line})")


def _special(name: str) -> Callable[[Array], Array]:
    def call(x: Array) -> Array:
        import scipy.special

        return getattr(scipy.special, name)(x)

    return call


def _log(x: Value, base: Value | None = None) -> Value:
    return rounded_log(x) if base is None else rounded_log(x) / rounded_log(base)


def _has_log(result: Value, x: Value, base: Value | None = None) -> Value:
    return ~(x <= 0) if base is None else ~((x <= 0) | (base <= 0) | (base == 1))


def _pow(x: Value, y: Value) -> Value:
    """``math.pow``. NumPy uses a square root for a constant exponent of 1/2, which differs at -0 and -inf."""
    is_root = isinstance(y, np.generic) and y == 0.5
    return np.sqrt(np.where(x == -np.inf, np.inf, x) + 0.0) if is_root else np.power(x, y)


def _hypot(*sides: Value) -> Value:
    """One square root for all sides, so that an integer length is exact. Scaling by a power of two avoids overflow."""
    if len(sides) < 3:
        return np.hypot(*sides) if len(sides) == 2 else np.abs(sides[0])
    sizes = [np.abs(stop_gradient(side)) for side in sides]
    total = functools.reduce(np.add, sizes)
    scale = np.where(total > 2.0**400, 2.0**-600, np.where(total < 2.0**-400, 2.0**600, 1.0))
    found = length(functools.reduce(np.add, [np.square(side * scale) for side in sides])) / scale
    return np.where(functools.reduce(operator.or_, map(np.isinf, sizes)), np.inf, found)


def _remainder(x: Value, y: Value) -> Value:
    """``x`` less the nearest multiple of ``y``, the even one at a tie. Every step is exact."""
    sign, size = np.copysign(1.0, x), np.abs(y)
    rest = sign * np.fmod(x, 2 * size)
    less = rest - size
    return sign * np.where(2 * rest > size, np.where(2 * less >= size, less - size, less), rest)


def _fma(x: Value, y: Value, z: Value) -> Value:
    """``x * y + z``. The product's rounding error is added last, so that it survives a cancellation."""
    lost = product_error(stop_gradient(x), stop_gradient(y))
    return np.where(np.isfinite(lost) & (lost != 0), (x * y + z) + lost, x * y + z)


for _name in ("tanh", "atan", "atan2", "asinh", "fabs", "degrees", "radians", "copysign", "cbrt", "isnan", "isinf"):
    _real(_name, getattr(np, _name))
for _name in ("exp", "exp2", "expm1"):
    _real(_name, getattr(np, _name), lambda result, x: (result != np.inf) | (x == np.inf))
for _name in ("log2", "log10", "log1p", "sinh", "cosh", "asin", "acos", "acosh"):
    _real(_name, getattr(np, _name), _is_defined)
for _name in ("sin", "cos", "tan", "atanh", "fmod"):
    _real(_name, getattr(np, _name), _is_finite)
_real("isfinite", np.isfinite)
_real("sqrt", np.sqrt, lambda _, x: ~(x < 0))
_real("pow", _pow, _is_defined)
_real("log", _log, _has_log)
_real("hypot", _hypot)
_real("remainder", _remainder, _is_finite)
_real("erf", _special("erf"))
_real("erfc", _special("erfc"))
_real("gamma", _special("gamma"), lambda result, x: _is_defined(result, x) & (x != -np.inf))
_real("lgamma", lambda x: np.where(np.isinf(x), np.inf, _special("gammaln")(x)), _is_defined)
if sys.version_info >= (3, 13):
    _real("fma", _fma, _is_defined)
if sys.version_info >= (3, 15):
    for _name in ("fmax", "fmin", "signbit"):
        _real(_name, getattr(np, _name))
    _real("isnormal", lambda x: np.isfinite(x) & (np.abs(x) >= sys.float_info.min))
    _real("issubnormal", lambda x: (x != 0) & (np.abs(x) < sys.float_info.min))


@_on_numbers(math.modf)
def _modf(x: Scalar) -> tuple[UserArray, UserArray]:
    value = _number(x)
    sign, whole = np.copysign(1.0, stop_gradient(value)), np.trunc(value)  # a zero fraction has the sign too
    with np.errstate(invalid="ignore"):
        return as_python(sign * np.where(np.isinf(value), 0, sign * value - sign * whole)), as_python(whole)


@_on_numbers(math.frexp)
def _frexp(x: Scalar) -> tuple[UserArray, ...]:
    return tuple(map(as_python, np.frexp(_number(x))))


@_on_numbers(math.ldexp)
def _ldexp(x: Scalar, i: Integer) -> UserArray:
    value, count = _number(x), to_value(max(-(2**31), min(i, 2**31)) if type(i) is int else i)
    if count.dtype.kind not in "biu":
        raise TypeError(f"{user_line()}: Expected an int as second argument to ldexp.")
    with np.errstate(all="ignore"):
        result = np.ldexp(value, _number(count, int))
    error = OverflowError(f"math range error ({user_line()})")
    require(np.isfinite(result) | ~np.isfinite(value), lambda batch_index: error)
    return as_python(result)


def _is_close(dtype: type, a: Scalar, b: Scalar, *, rel_tol: Scalar = 1e-9, abs_tol: Scalar = 0.0) -> UserArray:
    x, y, relative, absolute = _number(a, dtype), _number(b, dtype), _number(rel_tol), _number(abs_tol)
    error = ValueError(f"{user_line()}: tolerances must be non-negative")
    require(~((relative < 0) | (absolute < 0)), lambda batch_index: error)
    with np.errstate(all="ignore"):
        gap = np.abs(x - y)
        is_near = (gap <= relative * np.abs(x)) | (gap <= relative * np.abs(y)) | (gap <= absolute)
    return as_python((x == y) | (is_near & ~np.isinf(x) & ~np.isinf(y)))


_on_numbers(math.isclose)(functools.partial(_is_close, float))
_on_numbers(cmath.isclose)(functools.partial(_is_close, complex))


def _of_complex(name: str, function: Callable[..., Any], dtype: type = complex) -> None:
    """Replace a function of ``cmath``.

    A guard leaves non-finite cases to Python, which has its own errors and special values. Only a NaN argument with no
    infinite part propagates in compiled code.
    """
    original = getattr(cmath, name)

    @_on_numbers(original)
    def call(*args: Operand) -> object:
        values, line = [_number(arg, dtype) for arg in args], user_line()
        is_known = all(map(is_concrete, values))
        expected = original(*(concrete(value).item() for value in values)) if is_known else 0
        if not np.isfinite(expected).all():
            return expected
        with np.errstate(all="ignore"):
            found = function(*values)
        results = found if type(found) is tuple else (found,)

        def error(batch_index: Shape, *parts: float) -> Exception:
            numbers = map(complex, parts[::2], parts[1::2]) if dtype is complex else parts
            return _error_of(lambda: original(*numbers), line, batch_index)

        if not is_known:
            is_infinite = functools.reduce(operator.or_, map(np.isinf, values))
            ok = functools.reduce(operator.and_, [_is_finite(result, *values) for result in results], ~is_infinite)
            parts = [part for z in values for part in (z.real, z.imag)] if dtype is complex else values
            require(ok, Guard(error), *parts)
        return tuple(map(as_python, results)) if results is found else as_python(found)


def _complex_log(z: Value, base: Value | None = None) -> Value:
    return np.log(z) if base is None else np.where(base == 0, np.nan, np.log(z) / np.log(base))


def _rect(r: Value, phi: Value) -> Value:
    phi = np.where((r == 0) & ~np.isfinite(phi), 0, phi)
    return make_complex(r * np.cos(phi), r * np.sin(phi))


for _name in ("sqrt", "exp", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan"):
    _of_complex(_name, getattr(np, _name))
for _name in ("asinh", "acosh", "atanh"):
    _of_complex(_name, getattr(np, _name))
_of_complex("log", _complex_log)
_of_complex("polar", lambda z: (np.abs(z), np.angle(z)))
_of_complex("rect", _rect, float)
for _name, _function in {"phase": np.angle, "isnan": np.isnan, "isinf": np.isinf, "isfinite": np.isfinite}.items():
    _on_numbers(getattr(cmath, _name))(lambda z, function=_function: as_python(function(_number(z, complex))))
