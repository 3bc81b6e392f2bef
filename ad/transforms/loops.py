"""The loop functions as users call them: the functions that they are given run as written."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from flatgrad.ad.numpy import flow
from flatgrad.ad.python import as_written

Function = TypeVar("Function", bound=Callable[..., object])


def _of_users(function: Function, *names: str) -> Function:
    places = [list(inspect.signature(function).parameters).index(name) for name in names]

    @functools.wraps(function, ("__name__", "__qualname__", "__doc__"))
    def call(*args: Any, **kwargs: Any) -> object:
        given = [as_written(x) if place in places else x for place, x in enumerate(args)]
        return function(*given, **{name: as_written(x) if name in names else x for name, x in kwargs.items()})

    return cast(Function, call)


while_loop = _of_users(flow.while_loop, "cond", "body")
fori_loop = _of_users(flow.fori_loop, "body")
scan = _of_users(flow.scan, "f")
cond = _of_users(flow.cond, "true_fun", "false_fun")
