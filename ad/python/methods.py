"""Finds special methods that are written in Python, so that they run with hooks. Python would call them without."""

import inspect
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from flatgrad.ad import labelled
from flatgrad.ad.core import state
from flatgrad.ad.core.libraries import Author, author, is_inlined
from flatgrad.ad.python.memory.hashing import HOOKED_CODE
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.slots import static_attribute
from flatgrad.ad.python.rewriting import HOOKS

_IS_CONCRETE = operator.attrgetter("concrete")


def is_staged() -> bool:
    """Whether any running trace is symbolic, so that a condition may have no concrete value."""
    return False in map(_IS_CONCRETE, state.traces)


def resolved(function: object) -> Callable[..., Any]:
    """The callable that rewritten code would call in place of ``function``."""
    return HOOKS[is_staged()].call(function)


_SILENCED = np.errstate()(print).__code__  # the code of the wrapper that numpy.ma puts around its methods


def takes_hooks(function: object) -> bool:
    if type(function) is not FunctionType:
        return False
    module = function.__globals__.get("__name__")
    return author(module) in (Author.USER, Author.STANDARD) or is_inlined(module)


def as_array(x: Any, name: str = "__array__") -> Any:
    """Convert an object with its own ``__array__``, with hooks, as NumPy would in the function or operator ``name``."""
    kind = type(x)
    if name == "__array__" and labelled.is_table(x):
        return labelled.numbers(x)
    if name == "__array__" and labelled.is_of_xarray(x) and hasattr(kind, name):
        return resolved(x.__array__)()
    if not takes_hooks(getattr(kind, "__array__", None)) or isinstance(x, np.ndarray):
        return x
    has_own_way = any(hasattr(kind, own) for own in {"__array_ufunc__", "__array_function__", name} - {"__array__"})
    return x if has_own_way or hasattr(kind, "__array_wrap__") else resolved(x.__array__)()


def special(thing: object, name: str) -> Callable[..., Any] | None:
    """The special method of this name, unbound and rewritten. None unless it is Python code that takes hooks."""
    method = found = getattr(type(thing), name, None)
    if type(found) is FunctionType and found.__code__ is _SILENCED:
        method = inspect.unwrap(found)
    elif type(found) is FunctionType and found.__code__ is HOOKED_CODE:
        method = found.__wrapped__  # type: ignore[attr-defined]
    if not takes_hooks(method) or found is not static_attribute(type(thing), name):
        return None
    if local.reads:
        local.reads.lookup_in(type(thing).__mro__, name)
    return resolved(method)
