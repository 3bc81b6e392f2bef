"""The class of elementwise primitives, and the few of them that derivative rules and the interpreters are built on.

primitives/elementwise.py has the table of all the others.
"""

import cmath
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from flatgrad.ad.core.dtypes import dtype_kind, is_bfloat16, is_half
from flatgrad.ad.core.shapes import broadcasted, sum_to, with_element_rank
from flatgrad.ad.core.tracing import ArrayType, Primitive, Tracer, is_inexact, refuse
from flatgrad.ad.core.types import Cotangents, DTypeLike, Flags, JvpResult, Operand, Value, Values, VjpResult

_FILLED = 256  # elements from which an array of one known number is not worth making
Partial = Callable[..., Value] | complex | None

TABLE: dict[str, "Elementwise"] = {}


def c_suffix(dtype: np.dtype) -> str:
    """How C names a dtype: ``f32``, ``c128``, ``i64``, ``u8``, ``b8``, ``bf16``."""
    return "bf16" if is_bfloat16(dtype) else f"{dtype.kind}{8 * dtype.itemsize}"


class Elementwise(Primitive):
    """An elementwise primitive. Creating one registers it in ``TABLE``.

    Args:
        function: The implementation on NumPy arrays.
        *partials: One partial derivative per operand: ``lambda result, *operands: derivative``, a constant, or None for
            zero. With none at all, the function is piecewise constant. A real function of a complex operand gives the d
            for which its tangent is Re(d t).
        name: The primitive's name, by default that of ``function``.
        result: Maps the operands' dtype to the result's.
        cost: The approximate time, in additions.
        scalar: The dtype kinds for which the CPU's headers have a separate scalar version, used outside SIMD code.
            Unless that gives the same bits, a backward pass must not recompute the value: it could fail to recognise it
            as a maximum.
        **c: C expressions, keyed by dtype kinds. ``{0}`` and ``{1}`` are the operands, ``{t}`` is their type and
            ``{f}`` is the suffix of libm's float functions. Other kinds call back to NumPy.
    """

    total = cheap = True

    if TYPE_CHECKING:  # it has one result

        def __call__(self, *args: Operand, **params: object) -> Value: ...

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
            is_flat, factor = False, g
            if type(g) is np.ndarray and g.size > _FILLED and not any(g.strides):  # as the cotangent of a sum is
                is_flat, factor = True, g.flat[0]
            for i, shape, dtype in wanted:
                if (part := self._times(factor, i, kept, True)) is not None:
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


class _Conjugate(Elementwise):
    def _times(self, g: Value, position: int, operands: Values, reverse: bool) -> Value:
        return self(g)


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
        if source.kind == "b" and target.kind == "f":  # GCC does not vectorise a cast from bool to float
            return f"{re} ? ({c_suffix(target)})1 : ({c_suffix(target)})0"
        return re


def converted(x: Value, dtype: np.dtype) -> Value:
    """``x`` in another dtype; a complex number becomes its real part."""
    if x.dtype == dtype:
        return x
    if isinstance(x, Tracer) and dtype_kind(dtype) not in "biufc":
        raise refuse(f"converts a traced value to the dtype {dtype}, which holds no numbers")
    return converted(real(x), dtype) if x.dtype.kind == "c" and dtype_kind(dtype) in "fiu" else cast(x, dtype=dtype)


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


@overload
def add_values(a: Value, b: Value | None) -> Value: ...
@overload
def add_values(a: Value | None, b: Value | None) -> Value | None: ...
def add_values(a: Value | None, b: Value | None) -> Value | None:
    """The sum of two tangents or cotangents of one type."""
    if a is None or b is None:
        return b if a is None else a
    return accumulate(a, b) if isinstance(a.dtype, np.dtype) else a.dtype.add(a, b)


def real_dtype(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


cast = _Cast(lambda x, dtype: x.astype(dtype), 1, name="cast", result=lambda _, dtype: dtype)
conjugate = _Conjugate(np.conjugate, 1, fiub="{0}", c="fg_{t}({0}.re, -{0}.im)")
real = Elementwise(np.real, 1, result=real_dtype, c="{0}.re")
strong_multiply = Elementwise(
    _strong_zero_product,
    lambda _, a, b: b,
    lambda _, a, b: a,
    name="strong_multiply",
    fc="fg_strong_multiply_{t}({0}, {1})",
)
# A sum of derivatives. The sign of a zero does not matter there, so the compiler may drop a zero term.
accumulate = Elementwise(operator.add, 1, 1, name="accumulate", f="{0} + {1}", c="fg_add_{t}({0}, {1})")

multiply = Elementwise(
    np.multiply, lambda _, x, y: y, lambda _, x, y: x, fiu="{0} * {1}", b="{0} & {1}", c="fg_multiply_{t}({0}, {1})"
)
