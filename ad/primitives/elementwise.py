"""Elementwise primitives: one table row each, with the NumPy function, the partial derivatives and the C expression.

Operands broadcast as in NumPy, but have already been promoted to the dtypes of the ufunc's loop.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import Tracer
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.elementwise import TABLE as TABLE
from flatgrad.ad.core.elementwise import Elementwise as Elementwise
from flatgrad.ad.core.elementwise import Partial as Partial
from flatgrad.ad.core.elementwise import accumulate as accumulate
from flatgrad.ad.core.elementwise import c_suffix as c_suffix
from flatgrad.ad.core.elementwise import cast as cast
from flatgrad.ad.core.elementwise import conjugate as conjugate
from flatgrad.ad.core.elementwise import converted as converted
from flatgrad.ad.core.elementwise import multiply as multiply
from flatgrad.ad.core.elementwise import real as real
from flatgrad.ad.core.elementwise import real_dtype
from flatgrad.ad.core.elementwise import scale as scale
from flatgrad.ad.core.elementwise import strong_multiply as strong_multiply
from flatgrad.ad.core.history import Numbered
from flatgrad.ad.core.shapes import broadcasted, sum_to
from flatgrad.ad.core.types import Cotangents, Flags, JvpResult, Value, Values, VjpResult

_FINE = 6  # rounding to this many decimals or more is taken to remove noise only


class _Where(Elementwise):
    def code(self, operands: Sequence[str], dtypes: Sequence[np.dtype], **params: object) -> str:
        is_logic = dtypes[-1] == np.bool_  # GCC does not vectorise a select between booleans
        return ("({0} & {1}) | (!{0} & {2})" if is_logic else "{} ? {} : {}").format(*operands)

    def _residuals(self, out: Value, args: Values) -> Values:
        return (args[0], args[0])  # only the condition is kept

    def _times(self, g: Value, position: int, operands: Values, reverse: bool) -> Value:
        zero = g.dtype.type(0)
        return self(operands[1], g, zero) if position == 1 else self(operands[1], zero, g)


class _Shared(Elementwise):
    """``(*candidates, best) -> best``, whose derivative is the mean of those of the candidates that equal it."""

    def code(self, operands: Sequence[str], dtypes: Sequence[np.dtype], **params: object) -> str:
        return operands[-1]

    def _sharing(self, args: Values) -> Callable[[Value, int], Value]:
        *candidates, best = map(stop_gradient, args)
        hits = [(x == best) | ((x != x) & (best != best)) for x in candidates]
        if len(hits) == 2:
            return lambda g, k: np.where(hits[k], np.where(hits[1 - k], g / 2, g), 0)
        count = functools.reduce(add, [converted(hit, best.dtype) for hit in hits])
        return lambda g, k: np.where(hits[k], g / np.maximum(count, 1), 0)

    def jvp(self, args: Values, tangents: Values, **params: object) -> JvpResult:
        out, share = self(*args), self._sharing(args)
        parts = [broadcasted(share(t, k), out.shape) for k, t in enumerate(tangents[:-1]) if t is not None]
        return out, functools.reduce(accumulate, parts) if parts else None

    def vjp(self, args: Values, active: Flags, **params: object) -> VjpResult:
        share, shapes = self._sharing(args), [x.shape if flag else None for x, flag in zip(args, active, strict=True)]

        def pullback(g: Value) -> Cotangents:
            return [*(None if own is None else sum_to(share(g, k), own) for k, own in enumerate(shapes[:-1])), None]

        return self(*args), pullback


class _PowerBelow(Elementwise):
    """``(x, y, above) -> x ** y``, given ``above = x ** (y + 1)``.

    Compiled code computes ``above / x`` if ``above`` has full precision. Derivatives and graph analyses treat it as an
    ordinary power.
    """

    def __init__(self) -> None:
        code = "fg_power_below_{t}({0}, {1}, {2})"
        super().__init__(
            lambda x, y, _: np.power(x, y), *power.partials, name="power_below", cost=2, f=code, scalar="f"
        )
        self.name = power.name

    def __call__(self, *args: Any, **params: Any) -> Any:
        is_plain = not isinstance(args[2], Tracer) or any(isinstance(x, Numbered) for x in args)
        return power(*args[:2]) if is_plain else super().__call__(*args)


def as_rounding(rounded: Value, x: Value, digits: int) -> Value:
    """Return ``rounded``, which is ``x`` rounded to ``digits`` decimals, marked as ``denoised`` if the rounding is
    fine."""
    return denoised(rounded, x) if digits >= _FINE and isinstance(x, Tracer) and x.dtype == rounded.dtype else rounded


def has_arithmetic(dtype: Any) -> bool:
    """Whether C computes with this dtype. Half precision, long double and tapes are only copied."""
    return isinstance(dtype, np.dtype) and dtype.char not in "eEgG"


def identity(ufunc: Any, dtype: np.dtype) -> Any:
    """The identity element of a reduction. For the maximum and the minimum it is the dtype's extreme value."""
    if ufunc.identity is not None:
        return np.array(ufunc.identity).astype(dtype)[()]
    bounds: Any = (-np.inf, np.inf) if dtype_kind(dtype) == "f" else (False, True)
    if dtype.kind in "iu":
        bounds = (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return dtype.type(bounds[ufunc is np.minimum])


def _complex(re: Value, im: Value) -> Value:
    """``re + 1j * im``, in which an infinite part does not turn the other into NaN."""
    re, im = np.broadcast_arrays(re, im)
    z = re.astype(np.result_type(re.dtype, 1j))
    z.imag = im
    return z


def _share(x: Value, y: Value, wins: Value) -> Value:
    """The derivative of a maximum or minimum with respect to ``x``: ties share equally."""
    return np.where(x == y, x.dtype.type(0.5), converted(wins, x.dtype))


def _unit(x: Value, length: Value) -> Value:
    """``x / length``, and 0 at the origin."""
    return x / np.where(length == 0, 1, length)


def _softmax_weight(x: Value, y: Value, out: Value, exp: Callable[..., Value]) -> Value:
    return np.where(np.isinf(out), _share(x, y, x > y), exp(x - out))


def is_by_products(exponent: object, more: int = 0) -> bool:
    """Whether ``exponent + more`` is a constant for which compiled code uses products and roots instead of ``pow``."""
    return isinstance(exponent, np.floating) and exponent + more in (-2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4)


def _slope_of_power(out: Value, x: Value, y: Value) -> Value:
    if is_by_products(y, -1) or out.dtype.char not in "fd" or not isinstance(out, Tracer) or isinstance(out, Numbered):
        return scale(y, x ** (y - 1))
    return scale(y, power_below(x, y - 1, out))


def _boolean(dtype: np.dtype) -> np.dtype:
    return np.dtype(bool)


def _other_side(x: Value, function: np.ufunc, angle: Value) -> Value:
    """sqrt(1 - x²). For complex x it is computed from the angle, which selects the right root on a branch cut."""
    return function(angle) if x.dtype.kind == "c" else np.sqrt((1 - x) * (1 + x))


def _libm(ufunc: np.ufunc, *partials: Partial, **c: str) -> Elementwise:
    operands = ", ".join(f"{{{i}}}" for i in range(ufunc.nin))
    code = {"f": f"{ufunc.__name__}{{f}}({operands})", **c}
    return Elementwise(ufunc, *partials, name=None, cost=8, **code)  # type: ignore[arg-type]


def _own(ufunc: np.ufunc, kinds: str, *partials: Partial, **c: str) -> Elementwise:
    """A table row whose C, for these dtype kinds, calls the function of the same name in flatgrad's headers."""
    operands = ", ".join(f"{{{i}}}" for i in range(ufunc.nin))
    cost = 1 if kinds == "c" else 8
    return Elementwise(ufunc, *partials, name=None, cost=cost, **{kinds: f"fg_{ufunc.__name__}_{{t}}({operands})", **c})  # type: ignore[arg-type]


def _comparison(ufunc: np.ufunc, symbol: str, **c: str) -> Elementwise:
    return Elementwise(ufunc, name=None, result=_boolean, fiub=f"{{0}} {symbol} {{1}}", **c)  # type: ignore[arg-type]


LN2, LN10 = math.log(2), math.log(10)

# fmt: off
where = _Where(np.where, None, 1, 1)
imag = Elementwise(np.imag, -1j, result=real_dtype, c="{0}.im")
make_complex = Elementwise(_complex, 1, 1j, name="complex", result=lambda dtype: np.result_type(dtype, 1j),
                           f="fg_complex_{t}({0}, {1})")
shared = _Shared(lambda *args: np.broadcast_arrays(*args)[-1][()], 1, 1, None, name="shared_extremum", f="{0}")
stop_gradient = Elementwise(lambda x: x, name="stop_gradient", fiubc="{0}")
untied = Elementwise(lambda x: x, 1, name="untied", fiubc="{0}")  # marks a compared operand whose ties are ignored
# (rounded, x) -> rounded. Its derivative is zero, but the rounding only hides noise, so a tie with it moves when x
# does.
denoised = Elementwise(lambda rounded, x: rounded, 1, lambda out, *_: out.dtype.type(0), name="denoised", f="{0}")

add = _own(np.add, "c", 1, 1, fiu="{0} + {1}", b="{0} | {1}")
subtract = _own(np.subtract, "c", 1, -1, fiu="{0} - {1}")
divide = _own(np.divide, "c", lambda _, x, y: 1 / y, lambda out, x, y: -out / y, f="{0} / {1}")
negative = Elementwise(np.negative, -1, fiu="-{0}", c="fg_{t}(-{0}.re, -{0}.im)")
square = Elementwise(np.square, lambda _, x: 2 * x, fiu="{0} * {0}", c="fg_multiply_{t}({0}, {0})")
sqrt = _libm(np.sqrt, lambda out, x: 0.5 / out, c="fg_sqrt_{t}({0})")
# The square root of a sum of squares. Like abs, it has the derivative 0 at 0.
length = Elementwise(lambda x: np.sqrt(x), lambda out, x: np.where(out == 0, 0, 0.5 / out), name="length_from_square",
                     f="sqrt{f}({0})")
power = _own(np.power, "fiuc", _slope_of_power, lambda out, x, y: scale(out, np.log(x)), scalar="f")
power_below = _PowerBelow()
absolute = Elementwise(np.absolute, lambda out, x: _unit(x.conj(), out) if x.dtype.kind == "c" else np.sign(x),
                       result=real_dtype, f="fabs{f}({0})", i="{0} < 0 ? -{0} : {0}", ub="{0}",
                       c="fg_absolute_{t}({0})")
maximum = Elementwise(np.maximum, lambda _, x, y: _share(x, y, x > y), lambda _, x, y: _share(y, x, y > x),
                      fiub="({0} > {1}) | ({0} != {0}) ? {0} : {1}")
minimum = Elementwise(np.minimum, lambda _, x, y: _share(x, y, x < y), lambda _, x, y: _share(y, x, y < x),
                      fiub="({0} < {1}) | ({0} != {0}) ? {0} : {1}")
Elementwise(np.positive, 1, fiuc="{0}")
with np.errstate(all="ignore"):  # what a complex 0 gives depends on NumPy's version
    Elementwise(np.reciprocal, lambda out, x: -out * out, f="1 / {0}",
                c="fg_divide_{t}(fg_{t}(1, 0), {0})" if np.isinf(np.reciprocal(0j)) else "fg_reciprocal_{t}({0})")
Elementwise(np.sign, f="{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}", iu="({0} > 0) - ({0} < 0)")
_own(np.floor_divide, "fiu")
_own(np.remainder, "fiu", 1, lambda _, x, y: -np.floor_divide(x, y))
_own(np.fmod, "fiu", 1, lambda out, x, y: np.rint((out - x) / y))
_libm(np.copysign, lambda out, x, y: np.sign(x) * np.sign(out), None)
_libm(np.nextafter, 1, None)
_own(np.hypot, "f", lambda out, x, y: _unit(x, out), lambda out, x, y: _unit(y, out))
_own(np.cbrt, "f", lambda out, x: 1 / (3 * out * out))
_libm(np.floor, iub="{0}")
_libm(np.ceil, iub="{0}")
_libm(np.trunc, iub="{0}")
_libm(np.rint)

_own(np.exp, "fc", lambda out, x: out, scalar="f")
_own(np.log, "fc", lambda _, x: 1 / x, scalar="f")
_own(np.tanh, "fc", lambda out, x: 1 - out * out)
_own(np.sin, "fc", lambda _, x: np.cos(x))
_own(np.cos, "fc", lambda _, x: -np.sin(x))
_own(np.exp2, "f", lambda out, x: LN2 * out)
_own(np.expm1, "f", lambda _, x: np.exp(x))
_own(np.log2, "f", lambda _, x: 1 / (LN2 * x))
_own(np.log10, "f", lambda _, x: (1 / LN10) / x)
_own(np.log1p, "f", lambda _, x: 1 / (1 + x))
_own(np.logaddexp, "f", lambda out, x, y: _softmax_weight(x, y, out, np.exp),
     lambda out, x, y: _softmax_weight(y, x, out, np.exp))
_own(np.logaddexp2, "f", lambda out, x, y: _softmax_weight(x, y, out, np.exp2),
     lambda out, x, y: _softmax_weight(y, x, out, np.exp2))
_own(np.tan, "f", lambda out, x: 1 + out * out)
_own(np.sinh, "fc", lambda _, x: np.cosh(x))
_own(np.cosh, "fc", lambda _, x: np.sinh(x))
_own(np.arcsin, "f", lambda out, x: 1 / _other_side(x, np.cos, out))
_own(np.arccos, "f", lambda out, x: -1 / _other_side(x, np.sin, out))
_own(np.arctan, "f", lambda _, x: 1 / (1 + x * x))
_own(np.arctan2, "f", lambda _, y, x: x / np.hypot(x, y) / np.hypot(x, y),
     lambda _, y, x: -y / np.hypot(x, y) / np.hypot(x, y))
_own(np.arcsinh, "f", lambda out, x: 1 / np.cosh(out))
_own(np.arccosh, "f", lambda _, x: 1 / (np.sqrt(x - 1) * np.sqrt(x + 1)))
_own(np.arctanh, "f", lambda _, x: 1 / ((1 - x) * (1 + x)))

_comparison(np.equal, "==", c="({0}.re == {1}.re) & ({0}.im == {1}.im)")
_comparison(np.not_equal, "!=", c="({0}.re != {1}.re) | ({0}.im != {1}.im)")
_comparison(np.less, "<")
_comparison(np.less_equal, "<=")
_comparison(np.greater, ">")
_comparison(np.greater_equal, ">=")
Elementwise(np.isnan, result=_boolean, fiub="{0} != {0}", c="({0}.re != {0}.re) | ({0}.im != {0}.im)")
Elementwise(np.isinf, result=_boolean, f="fg_isinf({0})", iub="0", c="fg_isinf({0}.re) | fg_isinf({0}.im)")
Elementwise(np.isfinite, result=_boolean, f="fg_isfinite({0})", iub="1",
            c="fg_isfinite({0}.re) & fg_isfinite({0}.im)")
Elementwise(np.signbit, result=_boolean, f="copysign{f}(({t})1, {0}) < 0")
Elementwise(np.bitwise_and, iub="{0} & {1}")
Elementwise(np.bitwise_or, iub="{0} | {1}")
Elementwise(np.bitwise_xor, iub="{0} ^ {1}")
Elementwise(np.invert, iu="~{0}", b="!{0}")
_own(np.left_shift, "iu")
_own(np.right_shift, "iu")
# fmt: on
