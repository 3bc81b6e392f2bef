"""``constant``, which exempts a function from jit's guards."""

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
    """Mark a function as set-up, which ``jit`` runs once while it traces and whose result it keeps.

    The function runs as plain Python. Its arguments are guarded on every call as usual, so a new argument causes a
    new trace. Nothing else that it reads is guarded, such as a file or a global, and its side effects are not
    repeated. Outside a transform it is an ordinary call. It can also decorate a method.

    Args:
        fun: The set-up function. Its arguments must hold no traced values.

    Returns:
        A function with the same signature as ``fun``. It raises ``TraceError`` if it is passed a traced value.

    Raises:
        TypeError: If ``fun`` is not callable.

    Examples:
        >>> import time
        >>> stamped = fg.jit(lambda x: x + fg.constant(time.time)())
        >>> bool(stamped(0.0) == stamped(0.0))
        True
    """
    if not callable(fun):
        raise TypeError(f"constant takes a function, not a {type(fun).__name__}")
    return ConstantFunction(fun)
