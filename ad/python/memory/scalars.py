"""Numbers whose type depends on the path, as after ``y = 1 if c else 2.5``.

A join holds them in one dtype, and remembers the types that Python may have. What differs between those is refused.
"""

import itertools
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from flatgrad.ad.core import Tracer, refuse, with_weak
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.types import Value
from flatgrad.ad.numpy.boundary import is_weak_leaf
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.numpy.integers import within
from flatgrad.ad.primitives.effects import Guard, require
from flatgrad.ad.python.memory.session import local

T = TypeVar("T")


def held_type(x: Any) -> type:
    """The type of a number, or that which a traced one acts as."""
    if type(x) is not TracedArray:
        return type(x)
    return type(x.dtype.type(0).item()) if is_weak_leaf(x) else x.dtype.type


def types_of(x: object) -> frozenset[type]:
    return (type(x) is TracedArray and x.storage.types) or frozenset({held_type(x)})


def of_types(x: TracedArray, types: frozenset[type]) -> TracedArray:
    x.storage.types = types
    return x


def is_mixed(x: object) -> bool:
    return type(x) is TracedArray and x.storage.types is not None and x.storage.types != {held_type(x)}


def like(x: TracedArray, kind: type | None = None) -> Any:
    """A plain object of the type that Python would have here."""
    return (kind or held_type(x))(0) if x.scalar else np.zeros((1,) * x.ndim, x.dtype)


def agreed(question: Callable[[Any], T], x: TracedArray) -> T:
    """The answer to a question about the type of a traced array, if it is the same on every path."""
    first, *others = (question(like(x, kind)) for kind in types_of(x))
    if any(other != first for other in others):
        raise refuse_mixed(x)
    return first


def _names(types: Iterable[type]) -> str:
    return " or ".join(sorted(kind.__name__ for kind in types))


def refuse_mixed(x: object) -> TraceError:
    return refuse(
        f"depends on the type of a number that is {_names(types_of(x))}, depending on traced conditions; give it one "
        "type on every path"
    )


def require_exact(whole: Value, dtype: np.dtype) -> None:
    """An integer is about to be held as a float."""
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    if (whole.dtype.kind in "iu" and np.iinfo(whole.dtype).max <= limit) or within(whole, -limit, limit):
        return
    error = TraceError(f"{user_line()} has an integer on one path and a float on another, and no float can hold it")
    if not isinstance(whole, Tracer) and abs(int(whole)) > limit:
        raise error
    size = np.abs(with_weak(whole, False).astype(np.float64))
    require(~(size >= limit) | np.isinf(size) if isinstance(whole, Tracer) else np.True_, Guard(lambda member: error))


def _on_ones(function: Callable[..., Any], types: Iterable[type]) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return function(*(kind(1) for kind in types))
    except (TypeError, ValueError, ArithmeticError):
        return None


def carried(function: Callable[..., Any], operands: tuple[Any, ...], result: Any) -> Any:
    """The result of an operation, with the types that it may have if an operand is mixed."""
    return (
        _with_types(function, operands, result) if local.now.has_stand_ins and any(map(is_mixed, operands)) else result
    )


def _with_types(function: Callable[..., Any], operands: tuple[Any, ...], result: Any) -> Any:
    if (
        type(result) is not TracedArray
        or not result.scalar
        or any(np.ndim(x) or type(x) is np.ndarray for x in operands)
    ):
        return result
    held = _on_ones(function, map(held_type, operands))
    found = [_on_ones(function, types) for types in itertools.product(*map(types_of, operands))]
    if any(own is None or held is None or not np.isclose(own, held, 1e-2, equal_nan=True) for own in found):
        raise refuse_mixed(next(filter(is_mixed, operands)))
    types = frozenset(map(type, found))
    if result.dtype.kind == "f" and any(issubclass(kind, int | np.integer) for kind in types):
        require_exact(result.value, result.dtype)
    return of_types(result, types) if types != {held_type(result)} else result
