"""The special methods of the user's classes, which Python would call without a hook."""

import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

from flatgrad.ad.core import state
from flatgrad.ad.python.rewriting import HOOKS, is_library

_IS_CONCRETE = operator.attrgetter("concrete")


def is_staged() -> bool:
    """Whether conditions may be traced."""
    return False in map(_IS_CONCRETE, state.traces)


def resolved(function: object) -> Callable[..., Any]:
    """What rewritten code would call in place of this."""
    return HOOKS[is_staged()].call(function)


def is_users(function: object) -> bool:
    return type(function) is FunctionType and not is_library(function.__globals__.get("__name__"))


def special(thing: object, name: str) -> Callable[..., Any] | None:
    """The rewritten method of this name, unbound, if the user wrote one."""
    method = getattr(type(thing), name, None)
    return resolved(method) if is_users(method) else None
