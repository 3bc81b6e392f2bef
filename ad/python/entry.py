"""Where a transform calls the user's code."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType, MethodDescriptorType, MethodType
from typing import Any, Generic, ParamSpec, Self, TypeVar

from flatgrad.ad.core import state
from flatgrad.ad.core.libraries import Author, author
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.python.control.handlers import explained
from flatgrad.ad.python.memory import ledger
from flatgrad.ad.python.memory.exposure import exported, exposed
from flatgrad.ad.python.memory.session import local, look
from flatgrad.ad.python.memory.standins import Poison
from flatgrad.ad.python.memory.unhooked import is_users, require_current
from flatgrad.ad.python.methods import is_staged
from flatgrad.ad.python.rewriting import HOOKS

P = ParamSpec("P")
T = TypeVar("T")


class Written(Generic[P, T]):
    """A function of the user's that runs with hooks while a transform does, and as it is otherwise."""

    __slots__ = ("__wrapped__", "_keeps_subclasses")

    def __init__(self, function: Callable[P, T], keeps_subclasses: bool = False) -> None:
        self.__wrapped__, self._keeps_subclasses = function, keeps_subclasses

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if not state.traces:
            is_replay = state.log is not None and bool(state.log.results)  # only hooks can leave out what is done
            function = HOOKS[False].call(self.__wrapped__) if is_replay else self.__wrapped__
            if not state.nans:
                return function(*args, **kwargs)
            with state.nans.calling_back():
                return function(*args, **kwargs)
        ledger.begin()
        staged = is_staged()
        try:
            result = HOOKS[staged].call(AsIs(self.__wrapped__) if local.is_as_is else self.__wrapped__)(*args, **kwargs)
        except Exception as error:
            if not staged and (refusal := explained(error)):
                raise refusal from error
            raise
        look(result)
        if type(result) is Poison:
            result.refuse()
        if RunTimeArray in map(type, args):  # then its caller takes such arrays back
            return exposed(result)
        return exported(result, self._keeps_subclasses) if staged or local.now.has_stand_ins else result

    def __getattr__(self, name: str) -> object:
        found = getattr(object.__getattribute__(self, "__wrapped__"), name)
        if state.traces and (name.startswith("__array") or not name.startswith("__")):
            require_current([found], name)  # whoever asks has no hooks
        return found


def as_written(function: Callable[P, T], keeps_subclasses: bool = False) -> Callable[P, T]:
    """flatgrad's own code calls every function of the user's through this. A subclass of ``ndarray`` with traced values
    comes back as a plain array, unless the caller ``keeps_subclasses``."""
    scope = getattr(function, "__globals__", None)  # a bound method passes the question on
    is_ours = type(function) is Written or (type(scope) is dict and author(scope.get("__name__")) is Author.FLATGRAD)
    return function if is_ours else Written(function, keeps_subclasses)


def as_callback(x: Any) -> object:
    """An argument for a library's function, with hooks if it is a function of the user's."""
    if type(x) in (list, tuple) and any(map(callable, x)):
        return type(x)(map(as_callback, x))
    if type(x) is MethodDescriptorType or isinstance(getattr(x, "__self__", None), list | dict | set | deque):
        return Written(x)
    method = x if isinstance(x, FunctionType) else getattr(x, "__func__", type(x).__call__)
    return Written(x) if is_users(method) or type(x) is functools.partial else x


@contextlib.contextmanager
def without_hooks() -> Iterator[None]:
    saved, local.is_as_is = local.is_as_is, True
    try:
        yield
    finally:
        local.is_as_is = saved


class AsIs(Generic[P, T]):
    __wrapped__: Callable[P, T]
    _is_unhooked = True

    def __init__(self, function: Callable[P, T]) -> None:
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Self | MethodType:
        return self if instance is None else MethodType(self, instance)


def as_is(fun: Callable[P, T]) -> Callable[P, T]:
    """``fun``, never rewritten, and neither is what it calls. Python runs its loops and branches.

    >>> from flatgrad import jit
    >>> jit(as_is(lambda x: type(x).__name__))(1.0)
    'TracedArray'
    """
    if not callable(fun):
        raise TypeError(f"as_is takes a function, not a {type(fun).__name__}")
    return AsIs(fun)
