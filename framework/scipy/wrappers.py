"""The names of ``flatgrad.scipy``: wrappers that dispatch even when called from code that has no hooks."""

import importlib
import inspect
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from flatgrad.ad.core import state
from flatgrad.ad.python.attributes import attribute
from flatgrad.ad.python.methods import resolved
from flatgrad.scipy.dispatch import METHODS
from flatgrad.scipy.reach import Opaque


class Wrapper(Opaque):
    """Wraps a SciPy function, class or object, and dispatches all its calls.

    Objects that it returns are wrapped too, since they may be given traced values later. In every other way it behaves
    like the original.
    """

    def __init__(self, original: Callable[..., object]) -> None:
        vars(self).update(_original=original, __doc__=original.__doc__)

    __class__ = property(lambda self: type(self._original))

    def as_scipy(self) -> object:
        return self._original

    def __call__(self, *args: object, **kwargs: object) -> Any:
        result = (resolved(self._original) if state.traces else self._original)(*args, **kwargs)
        return Wrapper(result) if _needs_wrapper(result) else result

    def __getattr__(self, name: str) -> Any:
        original = object.__getattribute__(self, "_original")
        if name == "__signature__":
            return inspect.signature(original)
        found = (attribute if state.traces else getattr)(original, name)
        return Wrapper(found) if inspect.isroutine(found) and not name.startswith("_") else found

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._original, name, value)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._original)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (self._original,)

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[object]]:
        return Wrapper, (self._original,)

    def __dir__(self) -> list[str]:
        return dir(self._original)

    def __repr__(self) -> str:
        return repr(self._original)


def _needs_wrapper(result: object) -> bool:
    """Whether the object has overridden methods, and no operators that a wrapper would hide."""
    kind = type(result)
    return not hasattr(kind, "__add__") and any(issubclass(kind, cls) for cls, _ in METHODS)


def wrap_module(module: str) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """``__getattr__``, ``__dir__`` and ``__all__`` for our module of this name."""
    theirs = importlib.import_module(module.removeprefix("flatgrad."))

    def find(name: str) -> object:
        if name.startswith("_") or not hasattr(theirs, name):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        found = getattr(theirs, name)
        is_exception = isinstance(found, type) and issubclass(found, BaseException)
        if callable(found) and not is_exception and not isinstance(found, np.ufunc | types.ModuleType):
            found = vars(importlib.import_module(module))[name] = Wrapper(found)
        return found

    return find, lambda: list(theirs.__all__), list(theirs.__all__)
