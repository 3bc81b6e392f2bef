"""Converts an instance of a subclass to its base view, and back through the class's protocols."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import refuse
from flatgrad.ad.core.libraries import is_library
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python.memory import promotion
from flatgrad.ad.python.memory.instances import attributes_of, blank_view
from flatgrad.ad.python.memory.mutation import is_traced_data
from flatgrad.ad.python.memory.session import allocated, local
from flatgrad.ad.python.memory.standins import StandIn
from flatgrad.ad.python.memory.views import is_subclass, plain_view
from flatgrad.ad.python.methods import resolved, special

Function = Callable[..., Any]


def parts_of(things: Iterable[Any]) -> list[Any]:
    return [part for x in things for part in (parts_of(x) if type(x) in (list, tuple) else [x])]


def holds_traced(x: Any) -> bool:
    """Whether ``x`` has traced values in its elements, or in an attribute such as a mask."""
    if not isinstance(x, np.ndarray) or x.dtype == object:
        return is_traced_data(x)
    return promotion.is_awake(x) or (is_subclass(x) and any(map(_is_traced_attribute, attributes_of(x).values())))


def _is_traced_attribute(x: object) -> bool:
    return isinstance(x, StandIn) or (promotion.is_awake(x) if isinstance(x, np.ndarray) else is_traced_data(x))


def has_traced(things: Iterable[object]) -> bool:
    return any(type(x) is TracedArray or holds_traced(x) for x in parts_of(things))


def needs_tracing(*things: object) -> bool:
    """Whether the operands include a subclass whose methods must run with hooks.

    They must if an operand is traced. A user's class must also if it could meet a stand-in, or have an untracked
    effect.
    """
    if not (found := list(filter(is_subclass, parts_of(things)))):
        return False
    is_watched = local.now.has_stand_ins or local.transaction is not None
    return (is_watched and any(not is_library(type(x).__module__) for x in found)) or has_traced(things)


def bare(x: Any) -> Any:
    return type(x)(map(bare, x)) if type(x) in (list, tuple) else plain_view(x) if is_subclass(x) else x


def on_views(function: Function, args: Sequence[object], kwargs: dict[str, Any]) -> Any:
    return resolved(function)(*bare(list(args)), **{name: bare(x) for name, x in kwargs.items()})


def in_memory(x: Any) -> np.ndarray:
    """A plain array for this array or number, promoted if it is traced."""
    if type(x) is RunTimeArray:
        x = x.specialised("makes a subclass of ndarray of")
    if type(x) is TracedArray:
        return promotion.memory_for(x)
    return x if type(x) is np.ndarray else allocated(np.asarray(x))


def viewed_as(x: Any, cls: Any, template: object) -> Any:
    """View ``x`` as ``cls``, and run ``__array_finalize__`` with ``template``."""
    if cls is np.ndarray:
        return bare(x)
    made = blank_view(in_memory(bare(x)), cls)
    (special(made, "__array_finalize__") or cls.__array_finalize__)(made, template)
    return made


def view(x: Any, dtype: Any = None, type: Any = None) -> Any:
    """``ndarray.view``."""
    if inspect.isclass(dtype) and issubclass(dtype, np.ndarray):
        dtype, type = None, dtype
    if dtype is not None and dtype != x.dtype:
        if has_traced([x]):
            raise refuse("reinterprets the bytes of an array that holds traced values; convert it with astype")
        return viewed_as(plain_view(x).view(dtype), type or x.__class__, x)
    if is_subclass(x):
        return allocated(plain_view(x)) if type is np.ndarray else viewed_as(x, type or x.__class__, x)
    if getattr(x, "scalar", False) and type is not None:
        return x
    return x[...] if type in (None, np.ndarray) else viewed_as(memory := in_memory(x), type, memory)


def has_own(x: object, name: str) -> bool:
    return getattr(type(x), name) is not getattr(np.ndarray, name)


def overriding(operands: Iterable[Any], name: str) -> list[Any]:
    """The operands that override this protocol, in NumPy's order: left to right, but a class before its bases."""
    found: list[Any] = []
    for x in filter(is_subclass, operands):
        if has_own(x, name) and type(x) not in map(type, found):
            found.insert(next((k for k, other in enumerate(found) if isinstance(x, type(other))), len(found)), x)
    return found


def protocol(x: object, name: str) -> Function:
    return functools.partial(method, x) if (method := special(x, name)) else resolved(getattr(x, name))


def wrapping(inputs: Sequence[Any]) -> Any:
    """The operand whose ``__array_wrap__`` gets a result, or None."""
    like = max(filter(is_subclass, inputs), key=lambda x: x.__array_priority__, default=None)
    has_plain = any(type(x) in (np.ndarray, TracedArray) and not getattr(x, "scalar", False) for x in inputs)
    return None if like is not None and like.__array_priority__ < 0 and has_plain else like


def wrapped(result: Any, like: Any, *options: object) -> Any:
    """``like.__array_wrap__(result, *options)``."""
    if has_own(like, "__array_wrap__"):
        return protocol(like, "__array_wrap__")(result if is_subclass(result) else in_memory(result), *options)
    return result if type(result) is type(like) else viewed_as(result, type(like), like)
