"""CuPy's functions and array methods. With a traced argument, NumPy's function of the same name is used instead."""

import functools
import importlib
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from flatgrad.ad.core.libraries import is_within
from flatgrad.ad.numpy.functions.creation import asarray
from flatgrad.ad.numpy.values import holds_traced
from flatgrad.ad.python.effects import Effects, World, effects_of
from flatgrad.ad.python.memory import lists, promotion
from flatgrad.ad.python.memory.exposure import exposed
from flatgrad.ad.python.memory.regions import is_outside
from flatgrad.ad.python.memory.unhooked import PURE, unhooked
from flatgrad.ad.python.memory.views import owner_of
from flatgrad.ad.python.methods import resolved

Function = Callable[..., Any]
_SCIPY = ("special", "linalg", "fft", "signal", "ndimage", "interpolate", "spatial.distance")
_MODULES = {"cupy": "numpy", "cupy.linalg": "numpy.linalg", "cupy.fft": "numpy.fft"}
_MODULES |= {f"cupyx.scipy.{name}": f"scipy.{name}" for name in _SCIPY}
_STATEFUL = ("cupy.random", "cupy._io", "cupy._core.raw")  # generators, files, and kernels that may write anywhere
UNREPEATABLE = Effects((), World.WRITES, True)


def is_stateful(module: str) -> bool:
    """Whether a call into this module has side effects, and so must be made exactly once per call of the function."""
    return any(is_within(module, own) for own in _STATEFUL)


def counterpart(function: Function) -> Function | None:
    """NumPy's or SciPy's function of the same name, or the same method of their ufunc."""
    owner = getattr(function, "__self__", None)
    is_method = type(owner).__name__ == "ufunc"
    found = _namesake(owner if is_method else function) if isinstance(function, Hashable) else None
    return getattr(found, function.__name__, None) if is_method else found


@functools.lru_cache(1024)
def _namesake(function: object) -> Function | None:
    for own, other in _MODULES.items():
        for name, found in list(vars(sys.modules[own]).items()) if own in sys.modules else ():
            if found is function and (namesake := getattr(importlib.import_module(other), name, None)):
                effects = effects_of(namesake, (), {})
                return namesake if effects and effects.world is World.NONE else None
    return None


def _needs_hooks(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    return holds_traced(exposed([*args, *kwargs.values()], lists.as_array))


def function_call(function: Function, counterpart: Function) -> Function:
    def call(*args: object, **kwargs: object) -> object:
        effects = effects_of(counterpart, args, kwargs)
        if _needs_hooks(args, kwargs) or (effects and effects.writes):
            return resolved(counterpart)(*args, **kwargs)
        return unhooked(function, exposed(args, lists.as_array), exposed(kwargs, lists.as_array), effects)

    return call


def method_call(array: np.ndarray, name: str) -> Function:
    def call(*args: object, **kwargs: object) -> object:
        is_traced, held = _needs_hooks(args, kwargs), promotion.read(array)
        effects = effects_of(getattr(np.ndarray, name, None), (array, *args), kwargs) or PURE
        writes = any(x is array for x in effects.writes)
        if writes and (is_traced or held is not array or is_outside(owner_of(array))):
            held = promotion.written(array, True)
        elif is_traced and held is array:
            held = asarray(array)
        if held is array:
            return unhooked(getattr(array, name), args, kwargs, effects)
        result = resolved(getattr(held, name))(*args, **kwargs)
        promotion.rest(array)
        return result

    return call
