"""``constant``, which exempts a function from the checks."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Generic, ParamSpec, Self, TypeVar

from flatgrad.ad.core import refuse, state, untraced
from flatgrad.ad.python.memory.session import allocated_within, local
from flatgrad.ad.python.memory.unhooked import reaches_traced, require_current

P = ParamSpec("P")
T = TypeVar("T")


class ConstantFunction(Generic[P, T]):
    __wrapped__: Callable[P, T]
    _is_constant = True

    def __init__(self, function: Callable[P, T]) -> None:
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if not state.traces:
            return self.__wrapped__(*args, **kwargs)
        if reaches_traced([args, kwargs]):
            raise refuse("passes a traced value to a function that is marked as constant")
        require_current([args, kwargs], "a constant function")
        saved = local.reads, local.transaction
        local.reads = local.transaction = None
        try:
            with untraced():
                return allocated_within([self.__wrapped__(*args, **kwargs)])
        finally:
            local.reads, local.transaction = saved

    def __get__(self, instance: object, owner: type | None = None) -> Self | MethodType:
        return self if instance is None else MethodType(self, instance)


def constant(fun: Callable[P, T]) -> Callable[P, T]:
    """``fun``, marked as set-up: jit runs it while it traces, as plain Python, and keeps the result.

    Its arguments are checked on every call as usual. What else it reads is not, and its effects are not repeated.

    >>> from flatgrad import jit
    >>> import time
    >>> stamped = jit(lambda x: x + constant(time.time)())
    >>> stamped(0.0) == stamped(0.0)
    True
    """
    if not callable(fun):
        raise TypeError(f"constant takes a function, not a {type(fun).__name__}")
    return ConstantFunction(fun)
