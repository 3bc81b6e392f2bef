"""Sums, products, extremes and means."""

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from flatgrad.ad.core import Primitive, Shape
from flatgrad.ad.core.dispatch import implements
from flatgrad.ad.core.dtypes import dtype_kind, is_half
from flatgrad.ad.core.shapes import broadcasted, keep_axes, moveaxis, reduce_sum, reshaped
from flatgrad.ad.core.types import ArrayLike, AxisLike, DTypeLike, Value
from flatgrad.ad.numpy.functions.ufuncs import as_dtype
from flatgrad.ad.numpy.values import asvalue, truth
from flatgrad.ad.primitives import reductions


def reduced_axes(axis: AxisLike, rank: int) -> Shape:
    if axis is None or (not rank and axis in (0, -1)):
        return tuple(range(rank))
    return tuple(sorted(normalize_axis_tuple(axis, rank)))


def _reduce(primitive: Primitive, a: Value, axis: AxisLike, keepdims: bool) -> Value:
    axes = reduced_axes(axis, a.ndim)
    result = primitive(a, axes=axes) if axes else a
    return keep_axes(result, a.shape, axes) if keepdims else result


def accumulator(a: Value, dtype: DTypeLike | None) -> Value:
    """``a`` in the dtype in which NumPy sums or multiplies it."""
    if dtype is None and a.dtype.kind in "biu":
        dtype = np.uint64 if a.dtype.kind == "u" else np.int64
    return a if dtype is None else as_dtype(a, dtype)


def _masked(a: Value, where: ArrayLike, neutral: ArrayLike) -> Value:
    return (
        a
        if where is True
        else np.where(np.broadcast_to(asvalue(where), a.shape), a, as_dtype(asvalue(neutral), a.dtype))
    )


@implements(np.sum)
def sum_(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike = True,
) -> Value:
    a = accumulator(asvalue(a), dtype)
    total = _reduce(reduce_sum, _masked(a, where, 0), axis, keepdims)
    return total if initial is None else total + as_dtype(asvalue(initial), a.dtype)


@implements(np.prod)
def prod(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike = True,
) -> Value:
    a = accumulator(asvalue(a), dtype)
    total = _reduce(reductions.reduce_prod, _masked(a, where, 1), axis, keepdims)
    return total if initial is None else total * as_dtype(asvalue(initial), a.dtype)


def _extremum(primitive: Primitive, pairwise: np.ufunc) -> Callable[..., Value]:
    def function(
        a: ArrayLike,
        axis: AxisLike = None,
        *,
        keepdims: bool = False,
        initial: ArrayLike | None = None,
        where: ArrayLike = True,
    ) -> Value:
        a = asvalue(a)
        empty = any(a.shape[i] == 0 for i in reduced_axes(axis, a.ndim))
        if initial is None:
            if empty or where is not True:
                raise ValueError(f"{pairwise.__name__} has no identity, so an empty or masked one needs 'initial'")
            return _reduce(primitive, a, axis, keepdims)
        start = as_dtype(asvalue(initial), a.dtype)
        if empty:
            return broadcasted(start, _reduce(reduce_sum, a, axis, keepdims).shape)
        return pairwise(_reduce(primitive, _masked(a, where, start), axis, keepdims), start)

    return function


implements(np.max, np.amax)(_extremum(reductions.reduce_max, np.maximum))
implements(np.min, np.amin)(_extremum(reductions.reduce_min, np.minimum))


@implements(np.any)
def any_(a: ArrayLike, axis: AxisLike = None, *, keepdims: bool = False, where: ArrayLike = True) -> Value:
    return _reduce(reduce_sum, _masked(truth(a), where, False), axis, keepdims)


@implements(np.all)
def all_(a: ArrayLike, axis: AxisLike = None, *, keepdims: bool = False, where: ArrayLike = True) -> Value:
    return _reduce(reductions.reduce_prod, _masked(truth(a), where, True), axis, keepdims)


@implements(np.mean)
def mean(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    where: ArrayLike = True,
) -> Value:
    a = asvalue(a)
    result = np.dtype(dtype if dtype is not None else a.dtype if dtype_kind(a.dtype) in "fc" else np.float64)
    total = sum_(a, axis, np.float32 if is_half(result) else result, keepdims=keepdims, where=where)
    if where is True:
        return as_dtype(total / math.prod(a.shape[i] for i in reduced_axes(axis, a.ndim)), result)
    return as_dtype(total / sum_(np.broadcast_to(truth(where), a.shape), axis, keepdims=keepdims), result)


def _position(primitive: Primitive) -> Callable[..., Value]:
    def function(a: ArrayLike, axis: int | None = None, *, keepdims: bool = False) -> Value:
        a = asvalue(a)
        flat = axis is None or not a.ndim
        rows = reshaped(a, (a.size,)) if flat else moveaxis(a, normalize_axis_index(axis or 0, a.ndim), -1)
        if not rows.shape[-1]:
            raise ValueError(f"attempt to get {primitive.name} of an empty sequence")
        return keep_axes(primitive(rows), a.shape, reduced_axes(axis, a.ndim)) if keepdims else primitive(rows)

    return function


implements(np.argmax)(_position(reductions.argmax))
implements(np.argmin)(_position(reductions.argmin))
