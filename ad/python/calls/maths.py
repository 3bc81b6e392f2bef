"""Python's numbers and the ``math`` module, on traced values. The results promote as Python's numbers do."""

import cmath
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from flatgrad.ad.core import concrete, with_weak
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import Array, Operand, Scalar, Shape
from flatgrad.ad.numpy.boundary import to_user, to_value
from flatgrad.ad.numpy.integers import LARGEST, Fact, Integer, fact_of, with_fact
from flatgrad.ad.primitives.effects import Doubt, require
from flatgrad.ad.primitives.elementwise import converted
from flatgrad.ad.python.calls.table import Function, replaces
from flatgrad.ad.python.control.branches import split
from flatgrad.ad.python.memory.exposure import current
from flatgrad.ad.python.memory.promotion import is_traced_array, is_unknown_array
from flatgrad.ad.python.memory.standins import Choice
from flatgrad.ad.python.methods import special


def as_python(x: object, dtype: type | None = None) -> Array:
    """The one element of an array as a Python number would be."""
    value = to_value(x)
    if value.size != 1:
        raise TypeError(
            f"{user_line()}: only an array of one element is a Python number, not one of shape {value.shape}"
        )
    if value.dtype.kind == "c" and dtype is float:
        raise TypeError(f"{user_line()}: a complex number is not a real one; take .real or abs")
    dtype = dtype or {"b": bool, "f": float, "c": complex}.get(value.dtype.kind, int)
    scalar = value.reshape(()) if value.shape else value
    result = converted(scalar, np.dtype(dtype))
    if dtype is int:
        fact = fact_of(scalar) if scalar.dtype.kind in "iu" else Fact.between(-math.inf, math.inf)
        result = with_fact(result, fact._replace(checked=True))
    return to_user(with_weak(result, False), weak=True)


def _on_numbers(*originals: Callable[..., object], method: str = "") -> Callable[[Function], Function]:
    """The function runs if an argument is traced, and else Python's own."""

    def register(function: Function) -> Function:
        def call(original: Callable[..., object], *args: object, **kwargs: object) -> object:
            for k, arg in enumerate(args):
                if type(arg) is Choice:
                    return split(arg, lambda option, k=k: call(original, *args[:k], option, *args[k + 1 :], **kwargs))  # type: ignore[misc]
            if method and args and (own := special(args[0], method)):
                return own(*args)
            args = tuple(map(current, args))
            return (function if any(map(is_traced_array, args)) else original)(*args, **kwargs)

        for original in originals:
            replaces(original)(functools.partial(call, original))
        return function

    return register


@_on_numbers(float, method="__float__")
def _float(x: Array) -> Array:
    return as_python(x, float)


@_on_numbers(complex, method="__complex__")
def _complex(real: Operand = 0, imag: Operand | None = None) -> Array:
    return as_python(real, complex) if imag is None else as_python(real, complex) + 1j * as_python(imag, complex)


def _to_integer(rounding: Callable[[Any], Array], x: Any) -> Integer:
    if x.dtype.kind != "f":
        return as_python(x, int) if is_unknown_array(x) else int(x)
    if not is_unknown_array(x):
        return int(rounding(concrete(x.value).item()))
    value, line = to_value(as_python(x, float)), user_line()

    def error(member: Shape, found: float) -> Exception:
        kind = ValueError if math.isnan(found) else OverflowError
        return kind(f"{line}: cannot convert {found} to an integer of 64 bits")

    require(np.abs(value) < LARGEST, Doubt(error), value)
    return as_python(to_user(rounding(value)), int)


_on_numbers(int, math.trunc, method="__int__")(functools.partial(_to_integer, np.trunc))
_on_numbers(math.floor, method="__floor__")(functools.partial(_to_integer, np.floor))
_on_numbers(math.ceil, method="__ceil__")(functools.partial(_to_integer, np.ceil))
_on_numbers(operator.index, method="__index__")(lambda x: as_python(x) if x.dtype.kind in "iu" else operator.index(x))


@_on_numbers(round, method="__round__")
def _round(number: Any, ndigits: int | None = None) -> Scalar:
    if ndigits is None:
        return _to_integer(np.rint, number)
    rounded = np.round(number, ndigits)
    return as_python(rounded) if getattr(number.value, "weak", False) else rounded


def _real(name: str, function: Callable[..., Array], fails: str = "") -> None:
    """``fails`` says when the original raises: on an ``infinite`` argument, or on a finite one with no ``finite``
    result. The original itself then gives the error."""
    original = getattr(math, name)

    @_on_numbers(original)
    def call(*args: Scalar) -> Array:
        numbers = [to_user(to_value(as_python(arg, float))) for arg in args]
        if not any(map(is_unknown_array, numbers)):
            original(*(concrete(to_value(number)).item() for number in numbers))
        with np.errstate(all="ignore"):
            result = function(*numbers)
        if fails and any(map(is_unknown_array, numbers)):
            values, outcome = list(map(to_value, numbers)), to_value(result)
            ok = functools.reduce(operator.or_, [np.isnan(value) for value in values], np.isfinite(outcome))
            if fails == "finite":
                ok = functools.reduce(operator.or_, [np.isinf(value) & ~np.isnan(outcome) for value in values], ok)
            require(ok, functools.partial(_error_of, original, user_line()), *values)
        return as_python(result)


def _error_of(original: Callable[..., float], line: str, member: Shape, *found: float) -> Exception:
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


for _name in ("tanh", "atan", "atan2", "asinh", "fabs", "degrees", "radians", "copysign", "cbrt", "isnan", "isinf"):
    _real(_name, getattr(np, _name))
for _name in ("sqrt", "exp", "exp2", "expm1", "log2", "log10", "log1p", "sinh", "cosh", "asin", "acos", "acosh"):
    _real(_name, getattr(np, _name), "finite")
for _name in ("atanh", "pow", "fmod"):
    _real(_name, getattr(np, _name), "finite")
for _name in ("sin", "cos", "tan"):
    _real(_name, getattr(np, _name), "infinite")
_real("isfinite", np.isfinite)
_real("log", lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base), "finite")
_real("hypot", lambda *xs: functools.reduce(np.hypot, xs[1:], np.abs(xs[0])))
_real("remainder", lambda x, y: x - y * np.rint(x / y), "finite")
_real("erf", _special("erf"))
_real("erfc", _special("erfc"))
_real("gamma", _special("gamma"), "finite")
_real("lgamma", _special("gammaln"), "finite")
_on_numbers(math.modf)(lambda x: (as_python(x - np.trunc(x), float), as_python(np.trunc(x), float)))
_on_numbers(math.ldexp)(lambda x, i: as_python(x * np.exp2(i * 1.0), float))


@_on_numbers(math.isclose)
def _is_close(a: Scalar, b: Scalar, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> Array:
    gap, room = np.abs(a - b), np.maximum(rel_tol * np.maximum(np.abs(a), np.abs(b)), abs_tol)
    return as_python((a == b) | ((gap <= room) & np.isfinite(gap)))


def _of_complex(function: Callable[[Array], Operand], z: Operand) -> Array:
    return as_python(function(to_user(to_value(as_python(z, complex)))))


for _name in ("sqrt", "exp", "log", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan"):
    _on_numbers(getattr(cmath, _name))(functools.partial(_of_complex, getattr(np, _name)))
_on_numbers(cmath.phase)(functools.partial(_of_complex, np.angle))
_on_numbers(cmath.polar)(lambda z: (_of_complex(np.abs, z), _of_complex(np.angle, z)))
_on_numbers(cmath.rect)(lambda r, phi: as_python(r * np.exp(1j * phi), complex))
