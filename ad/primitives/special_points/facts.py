"""Local static analysis of a value from the last few operations that produced it: value numbering, sign and
infinities."""

import enum
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.history import Origin, Source

_MAX_DEPTH = 12  # how many operations the analysis looks back
_VIEWS = {"reshape", "transpose", "copy"}
_ONE_OPERAND = {"reshape", "transpose", "broadcast", "copy", "slice", "gather", "cast", "stop_gradient", "real"}
_KEEPS_INFINITY = _ONE_OPERAND | {"add", "subtract", "negative", "multiply", "divide", "sum", "where", "concatenate"}
_KEEPS_INFINITY |= {"update", "scatter", "max", "min", "maximum", "minimum", "accumulate", "logaddexp"}


class Sign(enum.IntEnum):
    UNKNOWN = 0
    SCALED = 1  # a magnitude times anything
    MAGNITUDE = 2  # a root or an absolute value, which touches 0 but does not cross it
    SQUARES = 3  # not negative, and with a zero derivative wherever it is 0, like x²
    POSITIVE = 4


def constant(source: Source) -> Any:
    """The value of a real constant, and None for any other source."""
    return source if isinstance(source, np.ndarray | np.generic) and dtype_kind(source.dtype) in "fiu" else None


def _of_sum(signs: list[Sign]) -> Sign:
    if Sign.POSITIVE in signs:
        return Sign.POSITIVE if min(signs) >= Sign.MAGNITUDE else Sign.UNKNOWN
    return min(signs)


def _of_product(signs: list[Sign]) -> Sign:
    return min(signs) or (Sign.SCALED if Sign.UNKNOWN < max(signs) < Sign.POSITIVE else Sign.UNKNOWN)


class Facts:
    """The analysis. A subclass supplies the data flow, through ``resolve``, ``origin`` and ``is_active``."""

    def __init__(self) -> None:
        self._signs: dict[Hashable, Sign] = {}  # a memo for one query, in which operands may be shared

    def resolve(self, source: Source) -> Source:
        """Map an input of a nested graph to the operand outside it."""
        raise NotImplementedError

    def origin(self, source: Source) -> Origin | None:
        raise NotImplementedError

    def is_active(self, source: Source) -> bool:
        raise NotImplementedError

    def number(self, source: Source, depth: int = 4) -> Hashable:
        """A value number: a key that is equal for two values computed in the same way."""
        source = self.resolve(source)
        if isinstance(source, np.ndarray | np.generic) and not source.shape:
            return "constant", source.item()
        if depth and (origin := self.origin(source)) and not origin.primitive.multiple:
            operands = (self.number(own, depth - 1) for own in origin.sources)
            return origin.primitive, *operands, *origin.params.items()
        return source if type(source) is int else ("object", id(getattr(source, "variable", source)))

    def difference(self, a: Source, b: Source) -> tuple[Hashable, Hashable]:
        """The value numbers of the two sides of a comparison, normalised so that ``x - y`` against 0 equals ``x``
        against ``y``."""
        if self.number(a) == ("constant", 0) != self.number(b):
            return self.difference(b, a)[::-1]
        origin = self.origin(self.resolve(a)) if self.number(b) == ("constant", 0) else None
        if origin and origin.primitive.name == "subtract":
            return self.difference(*origin.sources)
        if origin and origin.primitive.name == "negative":
            return self.difference(origin.sources[0], b)[::-1]
        return self.number(a), self.number(b)

    def _core(
        self, source: Source, through: set[str] = _VIEWS | {"slice", "multiply", "matmul", "negative"}
    ) -> Hashable:
        """The value number of the value of which this one is a scaled or rearranged copy."""
        for _ in range(_MAX_DEPTH):
            origin = self.origin(self.resolve(source))
            active = list(filter(self.is_active, origin.sources)) if origin and origin.primitive.name in through else []
            if len(active) != 1:
                break
            (source,) = active
        return self.number(source)

    def sign(self, source: Source) -> Sign:
        self._signs.clear()
        return self._sign(self.resolve(source), _MAX_DEPTH)

    def _sign(self, source: Source, depth: int) -> Sign:
        if (known := constant(source)) is not None:
            return Sign.POSITIVE if (known > 0).all() else Sign.SQUARES if (known >= 0).all() else Sign.UNKNOWN
        if not depth or not (origin := self.origin(source)):
            return Sign.UNKNOWN
        name, operands = origin.primitive.name, origin.sources

        def of(position: int) -> Sign:
            own = self.resolve(operands[position])
            if (key := own if type(own) is int else (id(own),)) not in self._signs:
                self._signs[key] = self._sign(own, depth - 1)
            return self._signs[key]

        if name in ("exp", "exp2", "cosh"):
            return Sign.POSITIVE
        if name in ("sqrt", "length_from_square", "absolute"):
            return Sign.POSITIVE if of(0) is Sign.POSITIVE else Sign.MAGNITUDE
        if name == "hypot":
            return Sign.MAGNITUDE
        if name in _ONE_OPERAND or name in ("sum", "max", "min"):
            return of(0)
        exponent = constant(self.resolve(operands[1])) if name == "power" else None
        if name == "square" or (exponent is not None and ((exponent > 0) & (exponent % 2 == 0)).all()):
            return max(of(0), Sign.SQUARES)
        if name == "power":
            return Sign.POSITIVE if (base := of(0)) is Sign.POSITIVE else min(base, Sign.MAGNITUDE)
        if name == "multiply" and self.number(operands[0]) == self.number(operands[1]):
            return Sign.SQUARES
        if name in ("multiply", "matmul") and (shared := self._core(operands[0])) == self._core(operands[1]):
            is_plain = name == "matmul" and all(shared == self._core(own, _VIEWS) for own in operands)
            return Sign.SQUARES if is_plain and self._is_inner_product(operands[0]) else Sign.SCALED
        if name in ("multiply", "divide"):
            first = of(0)
            return _of_product([first, of(1)]) if first or name == "multiply" else first
        if name == "add":
            return (first := of(0)) and _of_sum([first, of(1)])
        if name == "maximum":  # a clamp at 0 is not a magnitude: it is 0 on a whole half-line
            signs = [of(0), of(1)]
            return Sign.POSITIVE if Sign.POSITIVE in signs else min(signs)
        return min(of(1), of(2)) if name == "where" else Sign.UNKNOWN

    def _is_inner_product(self, left: Source) -> bool:
        origin = self.origin(self.resolve(left))
        return origin is not None and origin.primitive.name == "reshape" and origin.params["shape"][-2] == 1

    def may_be_infinite(self, source: Source, poles: Callable[[Origin], bool]) -> bool:
        """Whether an operation that satisfies ``poles`` feeds this value through operations that preserve
        infinities."""
        level, seen = [source], set()
        for _ in range(_MAX_DEPTH):
            origins = [origin for own in level if (origin := self.origin(self.resolve(own)))]
            if any(map(poles, origins)):
                return True
            passed = (own for origin in origins if origin.primitive.name in _KEEPS_INFINITY for own in _kept(origin))
            level = [own for own in passed if id(own) not in seen and not seen.add(id(own))]  # type: ignore[func-returns-value]
        return False


def _kept(origin: Origin) -> list[Source]:
    return list(origin.sources[: 1 if origin.primitive.name == "divide" else None])
