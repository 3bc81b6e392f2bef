"""NumPy itself, except that while a transform runs its constructors give arrays that accept traced values.

>>> import flatgrad as fg
>>> import flatgrad.numpy as np
>>> def f(x):
...     y = np.zeros(2)
...     y[0] = x**2
...     return y.sum()
>>> float(fg.grad(f)(3.0))
6.0
"""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import numpy

from flatgrad.ad.core import state
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.types import Array, ArrayLike
from flatgrad.ad.numpy.functions.creation import asarray as lifted
from flatgrad.ad.numpy.functions.shapes import laid_out
from flatgrad.ad.numpy.values import holds_traced

P = ParamSpec("P")
T = TypeVar("T")
if TYPE_CHECKING:  # for editors and type checkers, which cannot follow __getattr__
    from numpy import *  # noqa: F403

__all__ = numpy.__all__


def _by_like(function: Callable[..., T], *args: object, **kwargs: object) -> T:
    return function(*args, **{**kwargs, "like": lifted(0.0)})


def _by_first(function: Callable[..., T], a: ArrayLike, *args: object, **kwargs: object) -> T:
    return function(lifted(a), *args, **kwargs)


def _constructor(function: Callable[P, Array], dispatch: Callable[..., Array]) -> Callable[P, Array]:
    """Wrap a NumPy constructor. If an argument holds traced values, ``dispatch`` routes the call to ours."""

    @functools.wraps(function)
    def construct(*args: P.args, **kwargs: P.kwargs) -> Array:
        if not state.traces:
            return function(*args, **kwargs)
        traced = holds_traced([*args, *kwargs.values()])
        result = dispatch(function, *args, **kwargs) if traced else function(*args, **kwargs)
        if type(result) is not numpy.ndarray or dtype_kind(result.dtype) not in "biufc":
            return result
        return laid_out(lifted(result), None, "F" if result.flags.fnc else "C")

    return construct


def _statistic(function: Callable[Concatenate[ArrayLike, P], T]) -> Callable[..., T]:
    """Wrap a reduction for lists of traced values. NumPy's own would convert its result to a plain number."""

    @functools.wraps(function)
    def call(a: ArrayLike, *args: P.args, **kwargs: P.kwargs) -> T:
        return function(lifted(a) if state.traces and holds_traced([a]) else a, *args, **kwargs)

    return call


def _replace(names: str, wrapper: Callable[..., object], *options: object) -> None:
    globals().update({name: wrapper(getattr(numpy, name), *options) for name in names.split()})


_replace("zeros ones empty full eye identity tri arange", _constructor, _by_like)
_replace("array asarray asanyarray ascontiguousarray asfortranarray", _constructor, _by_like)
_replace("zeros_like ones_like empty_like full_like copy diag", _constructor, _by_first)
_replace("linspace", _constructor, operator.call)
_replace("mean var std average median", _statistic)


def __getattr__(name: str) -> Any:
    if name == "__path__":  # as a package, this would import NumPy's submodules a second time
        raise AttributeError(name)
    return getattr(numpy, name)


def __dir__() -> list[str]:
    return dir(numpy)
