"""Ufuncs and Python's operators: NumPy's type promotion in front of the elementwise primitives."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import Tracer, is_weak, refuse, with_weak
from flatgrad.ad.core.dispatch import REGISTRY, implements
from flatgrad.ad.core.dtypes import dtype_kind, is_bfloat16, widened
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.types import ArrayLike, Casting, DTypeLike, Value
from flatgrad.ad.numpy import integers
from flatgrad.ad.numpy.values import NUMBERS, asoperand, asvalue, dtype_from, truth
from flatgrad.ad.primitives import elementwise
from flatgrad.ad.primitives.effects import Guard, require
from flatgrad.ad.primitives.elementwise import TABLE, converted

_PYTHON_TYPES = {"f": float, "i": int, "c": complex}
_COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
_SHORTCUTS = {0.5: np.sqrt, -1: np.reciprocal}  # used by ** on arrays; unlike power at complex infinities


def _promotes_as(x: Any) -> type | np.dtype:
    """The dtype of an operand, or the Python type of a weak one."""
    if type(x) in NUMBERS:
        return np.dtype(bool) if type(x) is bool else type(x)
    return _PYTHON_TYPES.get(x.dtype.kind, x.dtype) if is_weak(x) else x.dtype


def to_dtype(x: Any, dtype: np.dtype) -> Value:
    """An operand, possibly a Python number, in the dtype of a computation."""
    if type(x) in NUMBERS:
        return dtype.type(x)
    if dtype.kind in "iu" and x.dtype.kind == "i" and x.dtype != dtype and is_weak(x):
        line, x, limits = user_line(), with_weak(x, False), np.iinfo(dtype)
        if not integers.within(x, limits.min, limits.max):
            fits = (x >= limits.min) & (x <= min(limits.max, 2**63 - 1))
            require(fits, lambda _, n: OverflowError(f"{line}: Python integer {n} out of bounds for {dtype}"), x)
    return converted(x, dtype)


@functools.cache
def _loop(
    ufunc: np.ufunc, kinds: tuple[tuple[type, type | np.dtype], ...], dtype: DTypeLike | None, casting: Casting
) -> tuple[np.dtype, ...]:
    options = {} if dtype is None else {"signature": (None,) * ufunc.nin + (dtype,) * ufunc.nout}
    dtypes = [dtype for _, dtype in kinds]
    if casting == "equiv" and any(kind is type for kind, _ in kinds):
        casting = "safe"  # resolve_dtypes would crash; NumPy validates the call later
    return ufunc.resolve_dtypes((*dtypes, *(None,) * ufunc.nout), casting=casting, **options)[: ufunc.nin]  # type: ignore[arg-type]


def _comparable(n: int) -> Value:
    """A Python integer of any size, as a number that compares with NumPy's integers in the same way."""
    return asvalue(n if -(2**63) <= n < 2**64 else math.inf if n > 0 else -math.inf)


def loop_operands(
    ufunc: np.ufunc, args: Sequence[ArrayLike], dtype: DTypeLike | None = None, casting: Casting = "same_kind"
) -> list[Value]:
    """The operands, converted to the dtypes in which NumPy would run this ufunc on them."""
    operands: list[Any] = [asoperand(a) for a in args]
    kinds = [_promotes_as(x) for x in operands]
    if ufunc.__name__ in _COMPARISONS and all(k is int or getattr(k, "kind", "") in ("i", "u") for k in kinds):
        operands = [_comparable(x) if type(x) is int else x for x in operands]  # uint8 < -1 is allowed
        kinds = [x.dtype for x in operands]
    # A dtype compares equal to the Python type that it comes from, so the cache's key needs both.
    key: Any = tuple([(type(k), k) for k in kinds])
    dtypes = _loop(ufunc, key, dtype if dtype is None else dtype_from(dtype), casting)
    return [to_dtype(x, d) for x, d in zip(operands, dtypes, strict=True)]


def ufunc(target: np.ufunc) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a function as a ufunc. It gets its operands in the dtypes of NumPy's loop."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @implements(target)
        def call(*operands: ArrayLike, dtype: DTypeLike | None = None, casting: Casting = "same_kind") -> Value:
            return function(*loop_operands(target, operands, dtype, casting))

        if target.nout == 1 and all(any(s.startswith(code * target.nin + "-") for s in target.types) for code in "fd"):
            REGISTRY[target.__name__] = REGISTRY[target.__name__]._replace(on_floats=function)
        return function

    return decorate


for _name, _primitive in TABLE.items():
    if isinstance(_primitive.function, np.ufunc) and _primitive.function.__name__ == _name:
        ufunc(_primitive.function)(_primitive)


@ufunc(np.power)
def power(x: Value, y: Value) -> Value:
    if y.dtype.kind == "i" and not integers.within(y, 0, math.inf):
        require(y >= 0, Guard(lambda batch_index: ValueError("Integers to negative integer powers are not allowed.")))
    if not isinstance(y, Tracer) and not y.shape and y in (1, 2):
        return x if y == 1 else elementwise.square(x)
    return elementwise.power(x, y)


@ufunc(np.sign)
def sign(x: Value) -> Value:
    if x.dtype.kind != "c":
        return TABLE["sign"](x)
    length = np.abs(x)
    is_far = np.isinf(x.real) != np.isinf(x.imag)  # it then points along that axis
    parts = [
        np.where(is_far, np.where(np.isinf(part), np.sign(part), 0), part / np.where(length == 0, 1, length))
        for part in (x.real, x.imag)
    ]
    return np.where(length == 0, 0, elementwise.make_complex(*parts))


@ufunc(np.divmod)
def divmod_(x: Value, y: Value) -> tuple[Value, Value]:
    return np.floor_divide(x, y), np.remainder(x, y)


@ufunc(np.logical_not)
def logical_not(x: Value) -> Value:
    return np.invert(truth(x))


implements(np.logical_and)(lambda x1, x2: np.bitwise_and(truth(x1), truth(x2)))
implements(np.logical_or)(lambda x1, x2: np.bitwise_or(truth(x1), truth(x2)))
implements(np.logical_xor)(lambda x1, x2: np.bitwise_xor(truth(x1), truth(x2)))


@implements("operator")
def operator(name: str, *operands: Any) -> Any:
    """As the ufunc, except that Python's arithmetic on Python numbers gives a Python number."""
    if name in _COMPARISONS and (answer := integers.compared(name, *operands)) is not None:
        return answer if all(map(is_weak, operands)) else np.bool_(answer)
    if name == "power" and type(operands[1]) in (int, float) and operands[1] in _SHORTCUTS:
        base = operands[0]
        if np.iscomplexobj(base) and np.ndim(base):
            return _SHORTCUTS[operands[1]](base)
    if not all(map(is_weak, operands)):
        return integers.described(name, operands, REGISTRY[name].function(*operands))
    kinds = [_kind(x) for x in operands]
    if not (name.startswith("bitwise") and kinds == ["b", "b"]):
        operands = tuple(_as_integer(x) if kind == "b" else x for x, kind in zip(operands, kinds, strict=True))
    if name == "power" and type(operands[1]) is int and operands[1] < 0:
        operands = (operands[0], float(operands[1]))
    elif set(kinds) <= {"b", "i"} and any(type(x) is int and not -(2**63) <= x < 2**63 for x in operands):
        if name != "divide":
            raise refuse("computes with a traced integer and one that does not fit in 64 bits; use floats")
    elif name.endswith("shift") and kinds[1] == "i" and not integers.within(operands[1], 0, math.inf):
        _require(operands[1] >= 0, ValueError, "negative shift count")
    if name == "divide" and set(kinds) <= {"b", "i"}:
        integers.require_exact_quotient(*operands)
    if name in _COMPARISONS and set(kinds) == {"i", "f"}:
        return with_weak(_compared_exactly(REGISTRY[name].function, operands, kinds.index("i")), True)
    if name == "divmod":
        if "c" not in kinds and not integers.within(operands[1], 1, math.inf):
            _require(operands[1] != 0, ZeroDivisionError, "division by zero")
        return operator("floor_divide", *operands), operator("remainder", *operands)
    return integers.described(name, operands, with_weak(REGISTRY[name].function(*operands), True))


def _compared_exactly(compare: Callable[..., Value], operands: Sequence[Any], at: int) -> Value:
    """Compare a Python integer, ``operands[at]``, with a float exactly.

    If they are equal after rounding the integer to a float, the rounding error decides.
    """
    found, other = compare(*operands), operands[1 - at]
    if type(other) is float and not integers.EXACT <= abs(other) < math.inf:
        return found
    if type(excess := integers.excess(operands[at])) is int and not excess:
        return found
    is_tied = REGISTRY["equal"].function(*operands) & (excess != 0)
    return where(is_tied, compare(0, excess) if at else compare(excess, 0), found)  # type: ignore[return-value]


def _kind(x: Any) -> str:
    return x.dtype.kind if isinstance(x, Tracer) else type(x).__name__[0]


def _as_integer(truth: Any) -> Any:
    """Convert a Python bool, possibly traced, to a Python integer."""
    if type(truth) is bool:
        return int(truth)
    number = with_weak(converted(asvalue(truth), integers.INT64), True)
    return integers.with_fact(number, integers.Fact.between(0, 1, checked=True))


def _require(ok: Any, kind: type[Exception], message: str) -> None:
    line = user_line()
    require(asvalue(ok), lambda batch_index: kind(f"{line}: {message}"))


@implements(np.result_type)
def result_type(*arrays_and_dtypes: ArrayLike) -> np.dtype:
    stand_ins = [
        (x.dtype.type(0).item() if x.weak else x.dtype) if isinstance(x, Tracer) else x for x in arrays_and_dtypes
    ]
    return np.result_type(*stand_ins)


implements(np.can_cast)(lambda from_, to, casting="safe": np.can_cast(from_.dtype, to, casting))


def promoted(*args: ArrayLike) -> list[Value]:
    """The operands in their common dtype."""
    operands = [asoperand(a) for a in args]
    dtype = result_type(*operands)
    return [to_dtype(x, dtype) for x in operands]


@implements(np.where)
def where(condition: ArrayLike, *choices: ArrayLike) -> Value | tuple[Value, ...]:
    if not choices:
        return np.nonzero(asvalue(condition))
    if len(choices) != 2:
        raise ValueError("either both or neither of x and y should be given")
    return elementwise.where(truth(condition), *promoted(*choices))


def _reachable(bound: Any, dtype: np.dtype, towards: np.ufunc, side: int) -> Any:
    """Clamp a Python integer bound of ``clip`` to the dtype's range, on the side where it would clip nothing."""
    if dtype.kind not in "iu" or bound is None or _promotes_as(asoperand(bound)) is not int:
        return bound
    limit = (np.iinfo(dtype).min, np.iinfo(dtype).max)[side]
    if type(bound) is int:
        return sorted((bound, limit))[1 - side]
    return with_weak(towards(with_weak(bound, False), min(limit, 2**63 - 1)), True)


@implements(np.clip, "clip")
def clip(
    a: ArrayLike,
    a_min: ArrayLike | None = None,
    a_max: ArrayLike | None = None,
    *,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    casting: Casting = "same_kind",
) -> Value:
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    a = asvalue(a)
    # Np.clip has no bfloat16 loop.
    a = widened(a) if is_bfloat16(a.dtype) and low is not None and high is not None else a
    low, high = _reachable(low, a.dtype, np.maximum, 0), _reachable(high, a.dtype, np.minimum, 1)
    a = a if low is None else np.maximum(a, low)
    return a if high is None else np.minimum(a, high)


def as_dtype(x: Value, dtype: DTypeLike | None, casting: Casting = "unsafe") -> Value:
    """``astype`` on a value."""
    if dtype is x.dtype:
        return x
    dtype = dtype_from(dtype)
    if dtype_kind(dtype) not in "biufc":
        raise TraceError(f"{user_line()} casts a traced array to {dtype}, but only numbers can be traced")
    if not np.can_cast(x.dtype, dtype, casting):
        raise TypeError(f"{user_line()} cannot cast a traced {x.dtype} array to {dtype} under the rule {casting!r}")
    if x.dtype.kind == "c" and dtype_kind(dtype) in "fiu":
        warnings.warn(f"{user_line()} discards an imaginary part", np.exceptions.ComplexWarning, stacklevel=1)
    return converted(x, dtype if dtype.isnative else np.dtype(dtype.type))
