"""The call hook while jit traces. Unless the callee has hooks, all the contents of its arguments count as read."""

import functools
import logging
import operator
import weakref
from collections import ChainMap, UserDict, deque
from collections.abc import Callable, Sequence
from types import MethodType, ModuleType
from typing import Any

import numpy as np

from flatgrad.ad.core.libraries import Author, author, is_library
from flatgrad.ad.python.calls.arrays import reads_nothing
from flatgrad.ad.python.calls.libraries import module_of
from flatgrad.ad.python.calls.resolving import IN_THE_CALLER
from flatgrad.ad.python.calls.table import REPLACEMENTS
from flatgrad.ad.python.effects import effects_of
from flatgrad.ad.python.entry import HookedFunction
from flatgrad.ad.python.guards.constant import constant
from flatgrad.ad.python.guards.reads import Reads
from flatgrad.ad.python.memory.promotion import is_unknown_array
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.slots import GENERATORS
from flatgrad.ad.python.memory.unhooked import is_users
from flatgrad.ad.python.memory.views import is_any_plain
from flatgrad.ad.python.methods import takes_hooks

Function = Callable[..., Any]
# The replacements of these record their own reads.
_PRECISE = set(map(id, (len, getattr, hasattr, setattr, delattr, isinstance, type, callable, bool, id, range, slice)))
_PRECISE |= set(map(id, (constant, operator.getitem, operator.setitem, object.__setattr__, object.__getattribute__)))
_PRECISE_METHODS = {
    "add",
    "append",
    "extend",
    "get",
    "setdefault",
    "__getitem__",
    "__setitem__",
    "__setattr__",
    "__getattribute__",
}


def _has_hooks(function: Any) -> bool:
    """Whether the callee is the user's code, whose hooks record what it reads of its arguments."""
    kind = type(function)
    if kind is MethodType or kind is functools.partial or isinstance(function, HookedFunction):
        inner = (
            function.__func__
            if kind is MethodType
            else function.func
            if kind is functools.partial
            else function.__wrapped__
        )
        return _has_hooks(inner)
    if isinstance(function, type):
        return not is_library(function.__module__) and is_users(function.__init__)  # type: ignore[misc]
    return is_users(function) or is_users(kind.__call__)


def _given(reads: Reads, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Guard the arguments of a library call. Large arrays that are used with traced ones become graph inputs."""
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    who = author(module_of(function))
    if who is Author.FLATGRAD or (who is Author.NUMERICAL and any(map(is_unknown_array, [owner, *args]))):
        args = [reads.as_traced_operand(x) if type(x) is np.ndarray else x for x in args]
    things = [*args, *kwargs.values(), None if isinstance(owner, (ModuleType, *GENERATORS)) else function]
    if who is Author.NUMERICAL and reads_nothing(name):
        first = function if is_any_plain(owner) else args[0] if args and is_any_plain(args[0]) else None
        things = [x for x in things if x is not first]
    effects = effects_of(function, args, kwargs) if who is Author.STANDARD else None
    reads.look(things, moves_only=effects is not None and effects.moves_only)
    return args, kwargs


def _is_hidden_query(reads: Reads, function: Any) -> bool:
    """Whether the call queries state that a heap walk cannot guard: a logger's level, or a weak reference."""
    is_loggers = isinstance(getattr(function, "__self__", None), logging.Logger)
    is_query = is_loggers and function.__name__ in ("isEnabledFor", "getEffectiveLevel")
    return is_query or (type(function) is weakref.ref and reads.source_of(function) is not None)


def _ask(function: Function, *args: object, **kwargs: object) -> object:
    return local.reads.call_again(function, args, kwargs, "a query") if local.reads else function(*args, **kwargs)


def watching(resolve: Callable[[Any], Function]) -> Callable[[Any], Function]:
    """Add the recording of reads to the call hook ``resolve``."""

    def hook(function: Any) -> Function:
        if (reads := local.reads) is None or id(function) in _PRECISE or id(function) in IN_THE_CALLER:
            return resolve(function)
        if reads.source_of(function):
            function = reads.substitutes.get(id(function), function)
            if type(function) is functools.partial:
                reads.open(function.keywords)
        if _is_hidden_query(reads, function):
            return functools.partial(_ask, function)
        owner, target = getattr(function, "__self__", None), resolve(function)
        is_container = isinstance(owner, list | dict | deque | set) or type(owner) is super
        if _has_hooks(function) or (is_container and getattr(function, "__name__", None) in _PRECISE_METHODS):
            return target
        is_standard = takes_hooks(function) and id(function) not in REPLACEMENTS and not hasattr(function, "dispatch")
        is_standard |= isinstance(owner, ChainMap | UserDict) and takes_hooks(getattr(function, "__func__", None))
        if (is_standard and author(module_of(function)) is Author.STANDARD) or hasattr(function, "cache_info"):
            return target

        def call(*args: object, **kwargs: object) -> object:
            if local.reads:
                args, kwargs = _given(local.reads, function, args, kwargs)
            return target(*args, **kwargs)

        return call

    return hook
