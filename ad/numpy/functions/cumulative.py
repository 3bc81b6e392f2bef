"""Running sums, products and extremes, in linear time."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from flatgrad.ad.core.dispatch import implements
from flatgrad.ad.core.shapes import moveaxis
from flatgrad.ad.core.types import ArrayLike, DTypeLike, Value
from flatgrad.ad.numpy.functions.ufuncs import as_dtype
from flatgrad.ad.numpy.values import asvalue
from flatgrad.ad.primitives.scans import RUNNING


def _running(ufunc: np.ufunc, array: ArrayLike, axis: Any, dtype: DTypeLike | None) -> Value:
    x = asvalue(array)
    if not x.ndim:
        raise TypeError("cannot accumulate on a scalar")
    axis = normalize_axis_index(0 if axis is None and x.ndim == 1 else axis, x.ndim)
    x = as_dtype(x, ufunc.accumulate(np.zeros(1, x.dtype), dtype=dtype).dtype)
    if x.dtype == bool:
        ufunc = np.maximum if ufunc is np.add else np.minimum if ufunc is np.multiply else ufunc
    return moveaxis(RUNNING[ufunc](moveaxis(x, axis, -1)), -1, axis)


def _register_accumulate(ufunc: np.ufunc) -> None:
    implements(f"{ufunc.__name__}.accumulate")(lambda array, axis=0, dtype=None: _running(ufunc, array, axis, dtype))


def _register_family(
    ufunc: np.ufunc, plain: Callable[..., Value], skipping_nan: Callable[..., Value], standard: Callable[..., Value]
) -> None:
    @implements(plain)
    def cumulative(a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None) -> Value:
        a = asvalue(a)
        return _running(ufunc, a.ravel() if axis is None or not a.ndim else a, axis or 0, dtype)

    @implements(skipping_nan)
    def without_nan(a: Value, axis: int | None = None, dtype: DTypeLike | None = None) -> Value:
        return cumulative(np.where(np.isnan(a), a.dtype.type(ufunc.identity), a), axis, dtype)

    @implements(standard)
    def with_initial(
        x: Value, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
    ) -> Value:
        if axis is None and x.ndim > 1:
            raise ValueError("For arrays which have more than one dimension ``axis`` argument is required.")
        result, axis = cumulative(x, axis, dtype), axis or 0
        if not include_initial:
            return result
        shape = list(result.shape)
        shape[axis] = 1
        return np.concatenate([np.full(shape, ufunc.identity, result.dtype), result], axis)


for _ufunc in RUNNING:
    _register_accumulate(_ufunc)
_register_family(np.add, np.cumsum, np.nancumsum, np.cumulative_sum)
_register_family(np.multiply, np.cumprod, np.nancumprod, np.cumulative_prod)
