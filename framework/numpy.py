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
from collections.abc import Callable
from typing import Any

import numpy

from flatgrad.ad.core import state
from flatgrad.ad.surface.creation import asarray as lifted
from flatgrad.ad.surface.shapes import laid_out
from flatgrad.ad.values import holds_traced

__all__ = numpy.__all__


def _by_like(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **{**kwargs, "like": lifted(0.0)})


def _by_first(function: Callable[..., Any], a: Any, *args: Any, **kwargs: Any) -> Any:
    return function(lifted(a), *args, **kwargs)


def _constructor(function: Any, dispatch: Callable[..., Any] = _by_like) -> Callable[..., Any]:
    """``dispatch`` makes NumPy hand over a call that has traced values anywhere in its arguments."""

    @functools.wraps(function)
    def construct(*args: Any, **kwargs: Any) -> Any:
        if not state.traces:
            return function(*args, **kwargs)
        traced = holds_traced([*args, *kwargs.values()])
        result = dispatch(function, *args, **kwargs) if traced else function(*args, **kwargs)
        if type(result) is not numpy.ndarray or result.dtype.kind not in "biufc":
            return result
        return laid_out(lifted(result), None, "F" if numpy.isfortran(result) else "C")

    return construct


zeros, ones, empty = map(_constructor, (numpy.zeros, numpy.ones, numpy.empty))
full = _constructor(numpy.full)
eye, identity, tri, arange = map(_constructor, (numpy.eye, numpy.identity, numpy.tri, numpy.arange))
array, asarray, asanyarray = map(_constructor, (numpy.array, numpy.asarray, numpy.asanyarray))
ascontiguousarray, asfortranarray = map(_constructor, (numpy.ascontiguousarray, numpy.asfortranarray))
zeros_like, ones_like, empty_like, full_like, copy, diag = (
    _constructor(function, _by_first)
    for function in (numpy.zeros_like, numpy.ones_like, numpy.empty_like, numpy.full_like, numpy.copy, numpy.diag)
)
linspace = _constructor(numpy.linspace, lambda function, *args, **kwargs: function(*args, **kwargs))


def _statistic(function: Any) -> Callable[..., Any]:
    """NumPy's own would end by making a plain number of its result, when it is given a list of traced values."""

    @functools.wraps(function)
    def call(a: Any, *args: Any, **kwargs: Any) -> Any:
        return function(lifted(a) if state.traces and holds_traced([a]) else a, *args, **kwargs)

    return call


mean, var, std, average, median = map(_statistic, (numpy.mean, numpy.var, numpy.std, numpy.average, numpy.median))


def __getattr__(name: str) -> Any:
    if name == "__path__":  # this is no package, or NumPy's own modules would be imported a second time under it
        raise AttributeError(name)
    return getattr(numpy, name)


def __dir__() -> list[str]:
    return dir(numpy)
