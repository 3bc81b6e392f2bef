"""Arithmetic between a traced array and one with labels.

In Python the result is a pandas Series, which aligns by label, skips NaN and divides its variance by n - 1. This
follows pandas for elementwise operations and reductions, and refuses the rest.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from flatgrad.ad.core.dispatch import implements, is_labelled
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.types import Array, ArrayLike, Params

# NumPy hands these to the methods of a Series. Its other functions see only the numbers.
_REDUCTIONS = {"sum", "prod", "mean", "std", "var", "max", "min", "any", "all"}
_METHODS = {"cumsum", "cumprod", "take", "repeat", "squeeze", "transpose", "argsort", "argmax", "argmin", "ptp"}


def _refuse(what: str) -> NoReturn:
    raise TraceError(
        f"{user_line()} {what}, whose labels flatgrad does not follow; convert it with .to_numpy() before it meets "
        "a traced value"
    )


def _numbers(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return type(x)(map(_numbers, x))
    return x.data if isinstance(x, TracedSeries) else np.asarray(x) if is_labelled(x) else x


@implements("labelled ufunc")
def apply(function: Callable[..., Any], *operands: Any, **options: object) -> "Array | TracedSeries":
    """An elementwise function, or a matrix product, of operands among which some have labels."""
    labelled = [x for x in operands if isinstance(x, TracedSeries) or is_labelled(x)]
    for x in labelled:
        if x.ndim != 1 or not hasattr(x, "index"):
            _refuse(f"combines a traced value with a {type(x).__name__}")
        if not x.index.equals(labelled[0].index):
            _refuse("combines a traced value with a Series that has another index")
    result = function(*_numbers(operands), **options)
    if function is np.matmul or "out" in options:
        return result
    if isinstance(result, tuple) or result.shape != labelled[0].shape:
        _refuse("makes something other than a Series from a Series")
    return TracedSeries(result, labelled[0].index)


class TracedSeries(NDArrayOperatorsMixin):
    """A traced vector and a pandas index. It leaves a transform as the vector."""

    _wraps_arrays = True
    _labels = ("name",)  # the attributes that can be set without a change to its arrays
    __pandas_priority__ = __array_priority__ = 6000
    ndim = 1

    def __init__(self, data: Any, index: Any) -> None:
        self.data = self.values = data
        self.index, self.shape, self.size, self.dtype = index, data.shape, data.size, data.dtype

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: Any) -> object:
        if method != "__call__":
            _refuse(f"calls {ufunc.__name__}.{method} on a Series")
        if "out" not in options:
            return apply(ufunc, *inputs, **options)
        (out,) = options.pop("out")
        apply(ufunc, *inputs, out=_numbers(out), **options)
        return out

    def __array_function__(self, function: Callable[..., object], types: object, args: Any, kwargs: Params) -> object:
        name = function.__name__
        if getattr(np, name, None) is not function:
            name = ""
        if name in ("clip", "round", "around"):
            return apply(function, *args, **kwargs)
        if name in _REDUCTIONS:
            return self._reduce(name, *args[1:], **kwargs)
        if name in _METHODS:
            _refuse(f"calls np.{name} on a Series")
        return function(*_numbers(args), **{key: _numbers(value) for key, value in kwargs.items()})

    def _reduce(self, name: str, axis: int | None = None, **options: object) -> Array:
        return getattr(np, name if name in ("any", "all") else f"nan{name}")(self.data, axis, **options)

    def __getattr__(self, name: str) -> Callable[..., Array]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in _REDUCTIONS:
            raise _NoAttributeError(
                f"{user_line()} uses .{name} of a Series that holds traced values; convert it with .to_numpy()"
            )
        defaults = {"ddof": 1} if name in ("std", "var") else {}
        return lambda *args, **options: self._reduce(name, *args, **defaults | options)

    def to_numpy(self) -> Array:
        return self.data

    def dot(self, other: ArrayLike) -> Array:
        return self @ other

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.data.__array__(dtype, copy=copy)

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[Array]:
        return iter(self.data)

    def __bool__(self) -> NoReturn:
        raise ValueError("The truth value of a Series is ambiguous")

    def of_objects(self) -> object:
        """As pandas' own Series, with a traced number for each element."""
        elements = np.fromiter(self.data, object, self.size)
        return sys.modules["pandas"].Series(elements, self.index, object, getattr(self, "name", None))

    def __getitem__(self, key: object) -> "Array | TracedSeries":
        if isinstance(key, int | np.integer | str):
            return self.data[self.index.get_loc(key)]
        if not isinstance(key, slice) or not all(isinstance(end, int | None) for end in (key.start, key.stop)):
            _refuse("selects from a Series")
        return TracedSeries(self.data[key].copy(), self.index[key])


class _NoAttributeError(TraceError, AttributeError):
    """Also an AttributeError, so that ``hasattr`` answers."""
