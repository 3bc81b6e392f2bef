"""Elementwise primitives: one table row each, with the evaluation, the partial derivatives and the C.

Operands broadcast as in NumPy, but their dtypes are already those of the ufunc's loop.
"""

import cmath
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import ArrayType, Primitive, Tracer, is_inexact, refuse, services
from flatgrad.ad.core.dtypes import dtype_kind, is_bfloat16, is_half
from flatgrad.ad.core.history import Numbered
from flatgrad.ad.core.shapes import add_values, broadcasted, sum_to, with_element_rank
from flatgrad.ad.core.types import Cotangents, DTypeLike, Flags, JvpResult, Value, Values, VjpResult

_FINE = 6  # decimals
_FILLED = 256  # elements from which an array of one known number is not worth making
Partial = Callable[..., Value] | complex | None

TABLE: dict[str, "Elementwise"] = {}


def c_suffix(dtype: np.dtype) -> str:
    """How C names a dtype: ``f32``, ``c128``, ``i64``, ``u8``, ``b8``, ``bf16``."""
    return "bf16" if is_bfloat16(dtype) else f"{dtype.kind}{8 * dtype.itemsize}"


class Elementwise(Primitive):
    """``partials`` has one entry per operand: ``lambda result, *operands: derivative``, a constant, or None for
    zero. With no partials at all the function is piecewise constant. A real function of a complex number gives
    the d for which its tangent is Re(d t).

    ``c`` maps dtype kinds to C, in which ``{0}`` and ``{1}`` are operands, ``{t}`` is their type and ``{f}`` is
    the suffix of libm's float functions. Other kinds are called back on the host. ``result`` maps the operands'
    dtype to the result's. ``cost`` is its time in additions, roughly. For the kinds in ``scalar``, the CPU's headers
    have a second form of its function, for code outside the lanes of a vector. Unless that gives the same bits, a
    backward pass must not compute the value again: it could miss that the value was a maximum.
    """

    total = cheap = True

    def __init__(
        self,
        function: Callable[..., Any],
        *partials: Partial,
        name: str | None = None,
        result: Callable[..., DTypeLike] = lambda dtype: dtype,
        cost: int = 1,
        scalar: str = "",
        **c: str,
    ) -> None:
        self.name = name or function.__name__
        self.function, self.partials, self.result, self.cost = function, partials, result, cost
        self.evaluate = function  # type: ignore[method-assign]
        self.c = {kind: text for kinds, text in c.items() for kind in kinds}
        self.differentiable, self.scalar = bool(partials), scalar
        self._reads_operands = any(map(callable, partials))
        TABLE[self.name] = self

    def infer(self, *types: ArrayType, **params: object) -> ArrayType:
        shapes = {t.shape for t in types}
        shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*(t.shape for t in types))
        return ArrayType(shape, np.dtype(self.result(types[-1].dtype, **params)))

    def code(self, operands: Sequence[str], dtypes: Sequence[np.dtype], **params: object) -> str | None:
        """The C expression on these operands, if there is one."""
        dtype = dtypes[-1]
        if dtype.kind not in self.c or any(other != dtype for other in dtypes):
            return None
        return self.c[dtype.kind].format(*operands, t=c_suffix(dtype), f="f" * (dtype == np.float32))

    def calls_header(self, dtype: object) -> bool:
        """Whether its C needs the header of arithmetic for this dtype."""
        return "_{t}(" in self.c.get(getattr(dtype, "kind", ""), "")

    def _times(self, g: Value, position: int, operands: Values, reverse: bool) -> Value | None:
        """The tangent or cotangent ``g`` carried through one partial derivative."""
        partial = self.partials[position]
        if partial is None:
            return None
        if not callable(partial):
            return g if partial == 1 else -g if partial == -1 else g * (partial.conjugate() if reverse else partial)
        d = partial(*operands)
        if d.dtype.kind == "c":
            g, d = converted(g, d.dtype), conjugate(d) if reverse else d
        return scale(g, converted(d, g.dtype))

    def jvp(self, args: Values, tangents: Values, **params: object) -> JvpResult:
        out = self(*args, **params)
        if not is_inexact(out.dtype):
            return out, None
        total = None
        with np.errstate(all="ignore"):
            for i, t in enumerate(tangents):
                if t is not None:
                    total = add_values(total, self._times(t, i, (out, *args), reverse=False))
        return out, None if total is None else broadcasted(converted(total, out.dtype), out.shape)

    def vjp(self, args: Values, active: Flags, **params: object) -> VjpResult:
        out = self(*args, **params)
        wanted = [(i, arg.shape, arg.dtype) for i, arg in enumerate(args) if active[i]]
        kept, count = self._residuals(out, args), len(args)

        def pullback(g: Value) -> Cotangents:
            parts: list[Value | None] = [None] * count
            is_flat = type(g) is np.ndarray and g.size > _FILLED and not any(g.strides)  # as the cotangent of a sum is
            for i, shape, dtype in wanted:
                if (part := self._times(g.flat[0] if is_flat else g, i, kept, True)) is not None:
                    parts[i] = converted(sum_to(broadcasted(part, g.shape) if is_flat else part, shape), dtype)
            return parts

        return out, pullback

    def _residuals(self, out: Value, args: Values) -> Values:
        return (out, *args) if self._reads_operands else ()

    def batch(self, args: Values, batched: Flags, **params: object) -> Value:
        rank = max(a.ndim - flag for a, flag in zip(args, batched, strict=True))
        return self(
            *[with_element_rank(a, rank) if flag else a for a, flag in zip(args, batched, strict=True)], **params
        )


class _Where(Elementwise):
    def code(self, operands: Sequence[str], dtypes: Sequence[np.dtype], **params: object) -> str:
        is_logic = dtypes[-1] == np.bool_  # GCC has no vectors for a choice between truth values
        return ("({0} & {1}) | (!{0} & {2})" if is_logic else "{} ? {} : {}").format(*operands)

    def _residuals(self, out: Value, args: Values) -> Values:
        return (args[0], args[0])  # only the condition is kept

    def _times(self, g: Value, position: int, operands: Values, reverse: bool) -> Value:
        zero = g.dtype.type(0)
        return self(operands[1], g, zero) if position == 1 else self(operands[1], zero, g)


class _Conjugate(Elementwise):
    def _times(self, g: Value, position: int, operands: Values, reverse: bool) -> Value:
        return self(g)


class _Shared(Elementwise):
    """``(*candidates, best)``: the last, whose derivative is the mean of those of the candidates that equal it."""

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
    """``(x, y, above)``: the power ``x ** y``, where ``above`` is ``x ** (y + 1)``. Compiled code divides that by ``x``
    if it has all its bits. To derivatives and to the analyses of graphs it is any other power."""

    def __init__(self) -> None:
        code = "fg_power_below_{t}({0}, {1}, {2})"
        super().__init__(
            lambda x, y, _: np.power(x, y), *power.partials, name="power_below", cost=2, f=code, scalar="f"
        )
        self.name = power.name

    def __call__(self, *args: Any, **params: Any) -> Any:
        is_plain = not isinstance(args[2], Tracer) or any(isinstance(x, Numbered) for x in args)
        return power(*args[:2]) if is_plain else super().__call__(*args)


class _Cast(Elementwise):
    def code(self, operands: Sequence[str], dtypes: Sequence[np.dtype], **params: Any) -> str:
        (x,), source, target = operands, dtypes[0], params["dtype"]
        if is_half(source) or is_half(target):  # graph/half.py leaves only casts from and to float32
            return f"fg_widen_{c_suffix(source)}({x})" if is_half(source) else f"fg_narrow_{c_suffix(target)}({x})"
        re, im = (f"{x}.re", f"{x}.im") if source.kind == "c" else (x, "0")
        if target.kind == "b":
            return f"({re} != 0) | ({im} != 0)"
        if target.kind == "c":
            return f"fg_{c_suffix(target)}({re}, {im})"
        if source.kind in "fc" and target.kind in "iu":  # C leaves a float that does not fit undefined
            return f"fg_to_{c_suffix(target)}({re})"
        if source.kind == "b" and target.kind == "f":  # nor for the conversion of one
            return f"{re} ? ({c_suffix(target)})1 : ({c_suffix(target)})0"
        return re


def converted(x: Value, dtype: np.dtype) -> Value:
    """``x`` in another dtype; a complex number becomes its real part."""
    if x.dtype == dtype:
        return x
    if isinstance(x, Tracer) and dtype_kind(dtype) not in "biufc":
        raise refuse(f"converts a traced value to the dtype {dtype}, which holds no numbers")
    return converted(real(x), dtype) if x.dtype.kind == "c" and dtype_kind(dtype) in "fiu" else cast(x, dtype=dtype)


def as_rounding(rounded: Value, x: Value, digits: int) -> Value:
    """``rounded``, which is ``x`` to so many digits."""
    return denoised(rounded, x) if digits >= _FINE and isinstance(x, Tracer) and x.dtype == rounded.dtype else rounded


def has_arithmetic(dtype: Any) -> bool:
    """Whether C computes with this dtype. It only moves the others: half precision, long double and sequences."""
    return isinstance(dtype, np.dtype) and dtype.char not in "eEgG"


def identity(ufunc: Any, dtype: np.dtype) -> Any:
    """What a reduction starts from. The maximum and the minimum have one too."""
    if ufunc.identity is not None:
        return np.array(ufunc.identity).astype(dtype)[()]
    bounds: Any = (-np.inf, np.inf) if dtype_kind(dtype) == "f" else (False, True)
    if dtype.kind in "iu":
        bounds = (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return dtype.type(bounds[ufunc is np.minimum])


def _strong_zero_product(a: Value, b: Value) -> Value:
    with np.errstate(all="ignore"):
        product = a * b
        size = np.vdot(product, product)  # the quickest way to find a NaN
    if size == size:
        return product
    return np.where((a == 0) | (b == 0), product.dtype.type(0), product)


def scale(a: Value, b: Value) -> Value:
    """The product that stays zero when a factor is zero, even against NaN or infinity."""
    for factor in (a, b):
        if not factor.shape and not isinstance(factor, Tracer) and factor != 0 and cmath.isfinite(factor):
            return multiply(a, b)
    return strong_multiply(a, b)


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
    """Whether this exponent, with ``more`` added, is a constant for which compiled code calls no ``pow``."""
    return isinstance(exponent, np.floating) and exponent + more in (-2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4)


def _slope_of_power(out: Value, x: Value, y: Value) -> Value:
    if is_by_products(y, -1) or out.dtype.char not in "fd" or not isinstance(out, Tracer) or isinstance(out, Numbered):
        return scale(y, x ** (y - 1))
    return scale(y, power_below(x, y - 1, out))


def _boolean(dtype: np.dtype) -> np.dtype:
    return np.dtype(bool)


def _real(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def _other_side(x: Value, function: np.ufunc, angle: Value) -> Value:
    """sqrt(1 - x²). On a branch cut only the angle tells which root that is."""
    return function(angle) if x.dtype.kind == "c" else np.sqrt((1 - x) * (1 + x))


def _libm(ufunc: np.ufunc, *partials: Partial, **c: str) -> Elementwise:
    operands = ", ".join(f"{{{i}}}" for i in range(ufunc.nin))
    code = {"f": f"{ufunc.__name__}{{f}}({operands})", **c}
    return Elementwise(ufunc, *partials, name=None, cost=8, **code)  # type: ignore[arg-type]


def _own(ufunc: np.ufunc, kinds: str, *partials: Partial, **c: str) -> Elementwise:
    """A row whose C, for these kinds, is a function of the same name in the headers."""
    operands = ", ".join(f"{{{i}}}" for i in range(ufunc.nin))
    cost = 1 if kinds == "c" else 8
    return Elementwise(ufunc, *partials, name=None, cost=cost, **{kinds: f"fg_{ufunc.__name__}_{{t}}({operands})", **c})  # type: ignore[arg-type]


def _comparison(ufunc: np.ufunc, symbol: str, **c: str) -> Elementwise:
    return Elementwise(ufunc, name=None, result=_boolean, fiub=f"{{0}} {symbol} {{1}}", **c)  # type: ignore[arg-type]


LN2, LN10 = math.log(2), math.log(10)

# fmt: off
cast = _Cast(lambda x, dtype: x.astype(dtype), 1, name="cast", result=lambda _, dtype: dtype)
where = _Where(np.where, None, 1, 1)
conjugate = _Conjugate(np.conjugate, 1, fiub="{0}", c="fg_{t}({0}.re, -{0}.im)")
real = Elementwise(np.real, 1, result=_real, c="{0}.re")
imag = Elementwise(np.imag, -1j, result=_real, c="{0}.im")
make_complex = Elementwise(_complex, 1, 1j, name="complex", result=lambda dtype: np.result_type(dtype, 1j),
                           f="fg_complex_{t}({0}, {1})")
shared = _Shared(lambda *args: np.broadcast_arrays(*args)[-1][()], 1, 1, None, name="shared_extremum", f="{0}")
stop_gradient = Elementwise(lambda x: x, name="stop_gradient", fiubc="{0}")
untied = Elementwise(lambda x: x, 1, name="untied", fiubc="{0}")  # an operand of a comparison that is no shortcut
# (rounded, x): the first. It has no slope, but a tie with it moves as x does, since its steps only hide noise.
denoised = Elementwise(lambda rounded, x: rounded, 1, lambda out, *_: out.dtype.type(0), name="denoised", f="{0}")
strong_multiply = Elementwise(_strong_zero_product, lambda _, a, b: b, lambda _, a, b: a, name="strong_multiply",
                              fc="fg_strong_multiply_{t}({0}, {1})")

add = _own(np.add, "c", 1, 1, fiu="{0} + {1}", b="{0} | {1}")
# A sum of derivatives. The sign of a zero does not matter there, so the compiler may drop a zero term.
accumulate = Elementwise(operator.add, 1, 1, name="accumulate", f="{0} + {1}", c="fg_add_{t}({0}, {1})")
services.accumulate = accumulate
subtract = _own(np.subtract, "c", 1, -1, fiu="{0} - {1}")
multiply = _own(np.multiply, "c", lambda _, x, y: y, lambda _, x, y: x, fiu="{0} * {1}", b="{0} & {1}")
divide = _own(np.divide, "c", lambda _, x, y: 1 / y, lambda out, x, y: -out / y, f="{0} / {1}")
negative = Elementwise(np.negative, -1, fiu="-{0}", c="fg_{t}(-{0}.re, -{0}.im)")
square = Elementwise(np.square, lambda _, x: 2 * x, fiu="{0} * {0}", c="fg_multiply_{t}({0}, {0})")
sqrt = _libm(np.sqrt, lambda out, x: 0.5 / out, c="fg_sqrt_{t}({0})")
# The root of a sum of squares, which has the derivative 0 at 0 as abs does.
length = Elementwise(lambda x: np.sqrt(x), lambda out, x: np.where(out == 0, 0, 0.5 / out), name="length_from_square",
                     f="sqrt{f}({0})")
power = _own(np.power, "fiuc", _slope_of_power, lambda out, x, y: scale(out, np.log(x)), scalar="f")
power_below = _PowerBelow()
absolute = Elementwise(np.absolute, lambda out, x: _unit(x.conj(), out) if x.dtype.kind == "c" else np.sign(x),
                       result=_real, f="fabs{f}({0})", i="{0} < 0 ? -{0} : {0}", ub="{0}", c="fg_absolute_{t}({0})")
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
_own(np.log10, "f", lambda _, x: 1 / (LN10 * x))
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
