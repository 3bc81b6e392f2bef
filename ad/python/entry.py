"""The entry points through which transforms call the user's code."""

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


class HookedFunction(Generic[P, T]):
    """A wrapper that runs a user's function with hooks inside a transform, and unchanged outside one."""

    __slots__ = ("__wrapped__", "_keeps_subclasses")

    def __init__(self, function: Callable[P, T], keeps_subclasses: bool = False) -> None:
        self.__wrapped__, self._keeps_subclasses = function, keeps_subclasses

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if not state.traces:
            # Hooks are needed to skip the effects already logged.
            is_replay = state.log is not None and bool(state.log.results)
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
        if RunTimeArray in map(type, args):  # a caller that passes arrays of run-time length accepts them back
            return exposed(result)
        return exported(result, self._keeps_subclasses) if staged or local.now.has_stand_ins else result

    def __getattr__(self, name: str) -> object:
        found = getattr(object.__getattribute__(self, "__wrapped__"), name)
        if state.traces and (name.startswith("__array") or not name.startswith("__")):
            require_current([found], name)  # the reader is unhooked
        return found


def as_written(function: Callable[P, T], keeps_subclasses: bool = False) -> Callable[P, T]:
    """Wrap a user's function so that it runs with hooks. flatgrad calls every function of the user's through this.

    An ``ndarray`` subclass with traced values is returned as a base array, unless ``keeps_subclasses`` is set.
    """
    scope = getattr(function, "__globals__", None)  # a bound method forwards this to its function
    is_ours = type(function) is HookedFunction or (
        type(scope) is dict and author(scope.get("__name__")) is Author.FLATGRAD
    )
    return function if is_ours else HookedFunction(function, keeps_subclasses)


def as_callback(x: Any) -> object:
    """Wrap an argument of a library call so that it runs with hooks, if it is a user's function."""
    if type(x) in (list, tuple) and any(map(callable, x)):
        return type(x)(map(as_callback, x))
    if type(x) is MethodDescriptorType or isinstance(getattr(x, "__self__", None), list | dict | set | deque):
        return HookedFunction(x)
    method = x if isinstance(x, FunctionType) else getattr(x, "__func__", type(x).__call__)
    return HookedFunction(x) if is_users(method) or type(x) is functools.partial else x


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
    """Mark a function so that transforms never rewrite it, nor anything that it calls.

    It still gets traced values and is differentiated, but Python itself runs its loops and branches, and
    ``type`` and ``isinstance`` see the traced array. It can also decorate a method.

    Args:
        fun: The function to leave unchanged.

    Returns:
        A function with the same signature and results as ``fun``.

    Raises:
        TypeError: If ``fun`` is not callable.

    Examples:
        >>> @fg.as_is
        ... def square(x):
        ...     print(type(x).__name__)
        ...     return x * x
        >>> float(fg.grad(square)(3.0))
        TracedArray
        6.0
    """
    if not callable(fun):
        raise TypeError(f"as_is takes a function, not a {type(fun).__name__}")
    return AsIs(fun)
