"""Operators and type queries on numbers whose Python type depends on the path. ``mixed.py`` tracks those types."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from flatgrad.ad.core import Tracer, heap, with_weak
from flatgrad.ad.core.dtypes import finfo
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.types import Value
from flatgrad.ad.numpy.functions.mixed import held_type, is_mixed, of_types, refuse_mixed, result_types, types_of
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.numpy.integers import within
from flatgrad.ad.primitives.effects import Guard, require
from flatgrad.ad.python.memory.session import local

__all__ = ["agreed", "carried", "held_type", "is_mixed", "like", "require_allowed", "require_exact", "types_of"]

T = TypeVar("T")


def like(x: TracedArray, kind: type | None = None) -> Any:
    """A plain sample of the type that ``x`` would have in plain Python."""
    return (kind or held_type(x))(0) if x.scalar else np.zeros((1,) * x.ndim, kind or x.dtype)


def agreed(question: Callable[[Any], T], x: TracedArray) -> T:
    """Answer a query about a handle's type. Raises if the answer differs between paths."""
    first, *others = (question(like(x, kind)) for kind in types_of(x))
    if any(other != first for other in others):
        raise refuse_mixed(x)
    return first


def require_allowed(function: Callable[..., object], *operands: Any) -> None:
    """Raise the error that Python would raise for operands of these types, since a handler may expect it."""
    if all(type(x) in heap.ATOMS or (type(x) is TracedArray and not is_mixed(x)) for x in operands):
        try:
            function(*(like(x) if type(x) is TracedArray else x for x in operands))
        except (TypeError, AttributeError, IndexError) as error:
            local.raised = error
            raise


def require_exact(whole: Value, dtype: np.dtype) -> None:
    """Check that an integer is exactly representable in the floating-point ``dtype`` that is about to hold it."""
    limit = 2 ** (finfo(dtype).nmant + 1)
    if (whole.dtype.kind in "iu" and np.iinfo(whole.dtype).max <= limit) or within(whole, -limit, limit):
        return
    error = TraceError(f"{user_line()} has an integer on one path and a float on another, and no float can hold it")
    if not isinstance(whole, Tracer) and abs(int(whole)) > limit:
        raise error
    size = np.abs(with_weak(whole, False).astype(np.float64))
    require(
        ~(size >= limit) | np.isinf(size) if isinstance(whole, Tracer) else np.True_, Guard(lambda batch_index: error)
    )


def carried(function: Callable[..., Any], operands: tuple[Any, ...], result: Any) -> Any:
    """Annotate an operation's result with its possible types, if an operand's type depends on the path."""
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
    types = result_types(function, operands)
    if result.dtype.kind == "f" and any(issubclass(kind, int | np.integer) for kind in types):
        require_exact(result.value, result.dtype)
    return of_types(result, types) if types != {held_type(result)} else result
