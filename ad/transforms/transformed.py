"""The function object that a transform returns. It pickles as the call that created it."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import TypeVar, cast

from flatgrad.ad.core import recursion, state
from flatgrad.ad.transforms import pickling

Transform = TypeVar("Transform", bound=Callable[..., Callable[..., object]])


class Transformed:
    __slots__ = ("__dict__", "__weakref__", "_compiled", "_function", "_recipe")
    _keeps_subclasses = True

    def __init__(
        self,
        function: Callable[..., object],
        recipe: functools.partial["Transformed"],
        compiled: Callable[..., object] | None,
    ) -> None:
        functools.update_wrapper(self, function)
        self.__wrapped__ = function.__wrapped__  # type: ignore[attr-defined]
        self._function, self._recipe, self._compiled = function, recipe, compiled

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if self._compiled is not None and not state.traces:
            return self._compiled(*args, **kwargs)
        try:
            return self._function(*args, **kwargs)
        finally:
            recursion.restore_limit()

    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[object, ...]:
        return pickling.reduced(self, self._recipe)

    def __deepcopy__(self, memo: object) -> "Transformed":
        return self

    def __repr__(self) -> str:
        return repr(self._function)


def _compiled(
    function: Callable[..., object], recipe: functools.partial["Transformed"]
) -> Callable[..., object] | None:
    """The compiled form of a chain of transforms, if the innermost function is jitted, and otherwise None."""
    inner, steps = recipe, []
    while inner.args:
        steps.append((inner.func, repr(inner.args[1:]), repr(inner.keywords)))
        subject = inner.args[0]
        if type(subject) is not Transformed:
            compile_whole = getattr(type(subject), "compiled_with", None)
            return compile_whole(subject, function, tuple(steps)) if compile_whole else None
        inner = subject._recipe
    return None


def picklable(transform: Transform) -> Transform:
    """Decorate a transform so that its results pickle if its arguments do, and are compiled if the function is
    jitted."""

    @functools.wraps(transform)
    def make(*args: object, **kwargs: object) -> Transformed:
        function, recipe = transform(*args, **kwargs), functools.partial(make, *args, **kwargs)
        return Transformed(function, recipe, _compiled(function, recipe))

    return cast(Transform, make)
