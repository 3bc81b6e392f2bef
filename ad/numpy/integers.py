"""Static analysis of traced integers: an interval and an affine form for each.

Intervals remove bounds checks and size the buffers of run-time arrays. Affine forms prove that ``x[i:i + 3]`` has three
elements, and that two slices have the same length.
"""

import copy
import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from flatgrad.ad.core import Tracer, concrete, is_concrete, is_weak, with_weak
from flatgrad.ad.core.dispatch import ArrayMethods
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.types import Value
from flatgrad.ad.primitives.effects import Guard, require
from flatgrad.ad.primitives.elementwise import converted

Integer: TypeAlias = int | Value  # a traced one is an int64 scalar
AnInteger = TypeVar("AnInteger", bound=Integer)
INT64 = np.dtype(np.int64)
LARGEST = 9.2e18  # the limit on a checked result: 2e16 short of int64's, a margin that steps of _SMALL never cross
_SMALL = 2**16
EXACT = 2**53  # up to here, a float64 holds every integer


class Passed:
    """The origin of an integer argument, which may be right at the limit of int64."""


class Symbol(NamedTuple):
    """A symbol in an affine form, with its bounds. Two with the same ``origin`` are the same number."""

    low: float
    high: float
    origin: Hashable


class Fact(NamedTuple):
    """An integer in ``[low, high]`` that equals ``offset + sum(coefficient * symbol)`` over ``terms``.

    A ``checked`` one stands for a Python integer in the user's code, whose arithmetic must not wrap around.
    """

    low: float
    high: float
    terms: frozenset[tuple[Symbol, int]]
    offset: int
    checked: bool = False

    @classmethod
    def between(cls, low: float, high: float, checked: bool = False, origin: Hashable = None) -> "Fact":
        return cls(low, high, frozenset({(Symbol(low, high, origin or object()), 1)}), 0, checked)

    def plus(self, other: "Fact") -> "Fact":
        factors = dict(self.terms)
        for symbol, factor in other.terms:
            factors[symbol] = factors.get(symbol, 0) + factor
        terms = frozenset(term for term in factors.items() if term[1])
        offset = self.offset + other.offset
        ends = [sorted((symbol.low * factor, symbol.high * factor)) for symbol, factor in terms]
        low = max(self.low + other.low, offset + sum(end[0] for end in ends))
        high = min(self.high + other.high, offset + sum(end[1] for end in ends))
        return Fact(low, high, terms, offset)

    def times(self, other: "Fact") -> "Fact":
        corners = [a * b if a and b else 0 for a in self[:2] for b in other[:2]]
        if self.terms and other.terms:
            return Fact.between(min(corners), max(corners))
        fact, factor = (self, other.offset) if self.terms else (other, self.offset)
        terms = frozenset((symbol, own * factor) for symbol, own in fact.terms if factor)
        return Fact(min(corners), max(corners), terms, fact.offset * factor)

    def minus(self, other: "Fact") -> "Fact":
        return self.plus(other.times(fact_of(-1)))


def fact_of(x: Integer) -> Fact:
    if not isinstance(x, Tracer):
        return Fact(int(x), int(x), frozenset(), int(x))
    fact = getattr(x, "fact", None)
    if not isinstance(fact, Fact):
        limits = np.iinfo(x.dtype) if x.dtype.itemsize < 8 and x.dtype.kind != "b" else None
        fact = x.fact = Fact.between(limits.min, limits.max) if limits else Fact.between(-math.inf, math.inf)
    return fact


def with_fact(x: AnInteger, fact: Fact) -> AnInteger:
    if not isinstance(x, Tracer):
        return x
    clone = copy.copy(x)
    clone.fact = fact
    return clone


def within(x: Integer, low: float, high: float) -> bool:
    """Whether a traced scalar or a Python integer is sure to lie in this closed interval."""
    fact = fact_of(x) if type(x) is int else getattr(x, "fact", None)
    return isinstance(fact, Fact) and low <= fact.low and fact.high <= high


def same(a: Integer, b: Integer) -> bool:
    return fact_of(a)[2:4] == fact_of(b)[2:4]


def integer(x: object) -> Integer:
    """Convert a user's index or count to a Python int or a traced int64."""
    value = x.value if isinstance(x, ArrayMethods) and not isinstance(x, Tracer) else x  # type: ignore[attr-defined]
    if not isinstance(value, Tracer) or is_concrete(value):
        return operator.index(concrete(value))  # type: ignore[arg-type]
    if value.shape or value.dtype.kind not in "iu":
        raise TypeError(f"{user_line()}: a {value.dtype} of shape {value.shape} cannot be interpreted as an integer")
    fact = fact_of(value)
    return with_fact(converted(with_weak(value, False), INT64), fact)


def least(a: Integer, b: Integer) -> Integer:
    first, second = fact_of(a), fact_of(b)
    gap = first.minus(second)
    if gap.high <= 0 or gap.low >= 0:
        return a if gap.high <= 0 else b
    return with_fact(np.minimum(a, b), Fact.between(min(first.low, second.low), min(first.high, second.high)))


def greatest(a: Integer, b: Integer) -> Integer:
    first, second = fact_of(a), fact_of(b)
    gap = first.minus(second)
    if gap.high <= 0 or gap.low >= 0:
        return b if gap.high <= 0 else a
    return with_fact(np.maximum(a, b), Fact.between(max(first.low, second.low), max(first.high, second.high)))


def compared(name: str, a: Integer, b: Integer) -> bool | None:
    """The result of a comparison if the facts decide it, and otherwise None."""
    if not all(type(x) is int or isinstance(getattr(x, "fact", None), Fact) for x in (a, b)):
        return None
    gap = fact_of(a).minus(fact_of(b))
    signs = [sign for sign, may in ((-1, gap.low < 0), (0, gap.low <= 0 <= gap.high), (1, gap.high > 0)) if may]
    answers = {bool(getattr(np, name)(sign, 0)) for sign in signs}
    return answers.pop() if len(answers) == 1 and (isinstance(a, Tracer) or isinstance(b, Tracer)) else None


def _quotient(a: Fact, b: Fact) -> Fact | None:
    if b.terms or b.offset <= 0:
        return None
    low, high = (end if math.isinf(end) else end // b.offset for end in a[:2])
    return a if b.offset == 1 else Fact.between(low, high)


def _power(a: Fact, b: Fact) -> Fact | None:
    size = max(abs(a.low), abs(a.high), 1)
    if b.low < 0 or (size > 1 and b.high > 64) or math.isinf(size):
        return None
    high = size ** int(b.high) if size > 1 else 1
    return Fact.between(min(a.low, 1) if a.low >= 0 else -high, high)


def _masked(a: Fact, b: Fact) -> Fact | None:
    highs = [fact.high for fact in (a, b) if fact.low >= 0]
    return Fact.between(0, min(highs)) if highs else None


_RULES: dict[str, Callable[..., Fact | None]] = {
    "add": Fact.plus,
    "subtract": Fact.minus,
    "multiply": Fact.times,
    "negative": lambda a: fact_of(0).minus(a),
    "positive": lambda a: a,
    "absolute": lambda a: Fact.between(0, max(abs(a.low), abs(a.high))),
    "floor_divide": _quotient,
    "remainder": lambda a, b: Fact.between(0, b.high - 1) if b.low > 0 else None,
    "power": _power,
    "bitwise_and": _masked,
    "left_shift": lambda a, b: a.times(factor) if (factor := _power(fact_of(2), b)) else None,
    "right_shift": lambda a, b: Fact.between(min(a.low, 0), max(a.high, 0)),
}
# Floating-point estimates of the operations that can overflow int64.
_ESTIMATES: dict[str, Callable[[Value, Value], Value]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "power": np.power,
    "left_shift": lambda a, b: a * np.exp2(np.minimum(b, 64.0)),
}


def described(name: str, operands: Sequence[Integer], result: Value) -> Value:
    """Attach a Fact to the result of a Python operator, and add an overflow guard if it might have wrapped around."""
    if not isinstance(result, Tracer) or result.shape or result.dtype.kind != "i":
        return result
    if not all(type(x) is int or (isinstance(x, Tracer | np.integer) and not x.shape) for x in operands):
        return result
    facts = [fact_of(x) for x in operands]
    fact = _RULES[name](*facts) if name in _RULES else None
    fact = fact or Fact.between(-math.inf, math.inf)
    if len(fact.terms) == 1 and not any(symbol is next(iter(fact.terms))[0] for f in facts for symbol, _ in f.terms):
        fact = Fact.between(fact.low, fact.high, origin=(name, *(own[2:4] for own in facts)))
    checked = is_weak(result) and any(own.checked for own in facts)
    limits = np.iinfo(result.dtype)
    if limits.min <= fact.low and fact.high <= limits.max:
        return with_fact(result, fact._replace(checked=checked))
    if checked and _may_negate_int64_min(name, facts):
        fits = functools.reduce(operator.or_, map(np.not_equal, operands, (-(2**63), -1)))
        require(fits, _overflow())
    is_step = name in ("add", "subtract") and any(max(abs(own.low), abs(own.high)) <= _SMALL for own in facts)
    is_step &= not any(type(symbol.origin) is Passed for own in facts for symbol, _ in own.terms)
    if checked and name in _ESTIMATES and not is_step:
        _require_no_wrap(name, operands)
    elif result.dtype.itemsize < 4:
        return result
    elif not checked:
        fact = fact._replace(low=-math.inf, high=math.inf)
    return with_fact(result, fact._replace(checked=checked))


def _may_negate_int64_min(name: str, facts: Sequence[Fact]) -> bool:
    negates = name in ("negative", "absolute") or (name == "floor_divide" and facts[1].low <= -1 <= facts[1].high)
    return negates and facts[0].low <= -(2**63)


def _overflow() -> Guard:
    message = f"{user_line()}: an integer that depends on traced values does not fit in 64 bits; use floats"
    return Guard(lambda batch_index: OverflowError(message))


def _require_no_wrap(name: str, operands: Sequence[Integer]) -> None:
    a, b = (converted(with_weak(x, False), np.dtype(np.float64)) for x in operands)
    with np.errstate(all="ignore"):
        fits: Value = np.abs(_ESTIMATES[name](a, b)) < LARGEST
        if name in ("add", "subtract") and type(step := operands[1]) is int:
            step, x = step if name == "add" else -step, with_weak(operands[0], False)
            fits = x <= 2**63 - 1 - step if step >= 0 else x >= -(2**63) - step
        require(fits, _overflow())


def require_exact_quotient(a: Integer, b: Integer) -> None:
    """Guard that both integers are exact as floats.

    Python rounds their quotient once, whereas converting each first may round three times.
    """
    if type(b) is int and abs(b).bit_count() == 1:
        return
    error = TraceError(f"{user_line()} divides integers that no float can hold; convert them with float() first")
    for x in (a, b):
        if type(x) is int and float(x) != x:
            raise error
        if isinstance(x, Tracer) and fact_of(x).checked and not within(x, -EXACT, EXACT):
            require((with_weak(x, False) >= -EXACT) & (with_weak(x, False) <= EXACT), Guard(lambda batch_index: error))


def excess(x: Integer) -> Integer:
    """A number with the sign of ``x - float(x)``."""
    if type(x) is int:
        return (x > float(x)) - (x < float(x))
    if within(x, -EXACT, EXACT):
        return 0
    rounded = converted(x := with_weak(x, False), np.dtype(np.float64))
    return np.where(rounded < 2.0**63, x - converted(np.minimum(rounded, 2.0**63 - 1024), INT64), -1)
