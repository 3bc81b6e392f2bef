"""What a transform gives: a function that pickles as the call that made it."""

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar, cast

Transform = TypeVar("Transform", bound=Callable[..., Callable[..., Any]])


def global_name(function: object) -> str | None:
    """The name by which pickle finds this very object, as after a decorator."""
    name = getattr(function, "__qualname__", "")
    module = sys.modules.get(function.__module__)
    found = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)
    return name if found is function else None


class Transformed:
    __slots__ = ("__dict__", "__weakref__", "_function", "_recipe")

    def __init__(self, function: Callable[..., Any], recipe: Callable[[], object]) -> None:
        functools.update_wrapper(self, function)
        self.__wrapped__ = function.__wrapped__  # type: ignore[attr-defined]
        self._function, self._recipe = function, recipe

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Callable[[], object], tuple[()]]:
        return global_name(self) or (self._recipe, ())

    def __deepcopy__(self, memo: object) -> "Transformed":
        return self

    def __repr__(self) -> str:
        return repr(self._function)


def picklable(transform: Transform) -> Transform:
    """The transform, with results that pickle whenever its arguments do."""

    @functools.wraps(transform)
    def make(*args: Any, **kwargs: Any) -> Transformed:
        return Transformed(transform(*args, **kwargs), functools.partial(make, *args, **kwargs))

    return cast(Transform, make)
