"""Variances, averages, covariances, counts, and the reductions that skip NaN."""

import math
import operator
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from flatgrad.ad.core import ArrayType, concrete, is_concrete, zeros
from flatgrad.ad.core.dispatch import implements
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.shapes import keep_axes
from flatgrad.ad.core.types import ArrayLike, AxisLike, DTypeLike, Scalar, Value
from flatgrad.ad.numpy.functions.indexing import replaced
from flatgrad.ad.numpy.functions.joining import with_rank
from flatgrad.ad.numpy.functions.reductions import reduced_axes
from flatgrad.ad.numpy.functions.ufuncs import as_dtype
from flatgrad.ad.numpy.values import asvalue, truth
from flatgrad.ad.primitives.effects import Guard, in_batch, require
from flatgrad.ad.primitives.elementwise import stop_gradient


def _check(ok: Value, message: str, error: type[Exception] = ValueError) -> None:
    require(ok, lambda batch_index: error(message + in_batch(batch_index)))


def _squared_modulus(x: Value) -> Value:
    return np.square(x.real) + np.square(x.imag) if x.dtype.kind == "c" else np.square(x)


@implements(np.var)
def var(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: Scalar = 0,
    keepdims: bool = False,
    where: Value | bool = True,
    mean: ArrayLike | None = None,
    correction: Scalar | None = None,
) -> Value:
    if correction is not None and ddof != 0:
        raise ValueError("ddof and correction can't be provided simultaneously.")
    a = asvalue(a)
    centre = np.mean(a, axis, dtype, keepdims=True, where=where) if mean is None else asvalue(mean)
    total = np.sum(_squared_modulus(a - centre), axis, dtype, keepdims=keepdims, where=where)
    if where is True:
        count = math.prod(a.shape[i] for i in reduced_axes(axis, a.ndim))
    else:
        count = np.broadcast_to(truth(where), a.shape).sum(axis, keepdims=keepdims)
    return total / np.maximum(count - (ddof if correction is None else correction), 0).astype(total.dtype)


implements(np.std)(lambda a, *args, **kwargs: np.sqrt(np.var(a, *args, **kwargs)))


@implements(np.ptp)
def ptp(a: ArrayLike, axis: AxisLike = None, *, keepdims: bool = False) -> Value:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@implements(np.average)
def average(
    a: ArrayLike,
    axis: AxisLike = None,
    weights: ArrayLike | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Value | tuple[Value, ...]:
    a = asvalue(a)
    if weights is None:
        result = np.mean(a, axis, keepdims=keepdims)
        total = result.dtype.type(a.size / max(result.size, 1))
    else:
        weights = asvalue(weights)
        if weights.shape != a.shape:
            if axis is None:
                raise TypeError("Axis must be specified when shapes of a and weights differ.")
            axes = normalize_axis_tuple(axis, a.ndim)
            if weights.shape != tuple(a.shape[i] for i in axes):
                raise ValueError("Shape of weights must be consistent with shape of a along specified axis.")
            weights = keep_axes(weights.transpose(np.argsort(axes)), a.shape, [*{*range(a.ndim)} - {*axes}])
        dtype = np.result_type(a.dtype, weights.dtype, *([] if dtype_kind(a.dtype) in "fc" else [np.float64]))
        total = weights.sum(axis, dtype, keepdims=keepdims)
        _check(total != 0, "Weights sum to zero, can't be normalized", ZeroDivisionError)
        result = np.multiply(a, weights, dtype=dtype).sum(axis, keepdims=keepdims) / total
    return (result, np.broadcast_to(total, result.shape)) if returned else result


def _observations(m: ArrayLike, y: ArrayLike | None, rowvar: bool, dtype: DTypeLike | None) -> Value:
    """One row per variable."""
    given = [asvalue(x) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in given):
        raise ValueError("cov takes arrays of at most 2 dimensions")
    dtype = np.result_type(*(x.dtype for x in given), np.float64) if dtype is None else dtype
    return np.concatenate([as_dtype(with_rank(x if rowvar else x.T, 2), dtype) for x in given])


def _weights(weights: ArrayLike, count: int, name: str) -> Value:
    weights = asvalue(weights).astype(np.float64)
    if weights.shape != (count,):
        raise RuntimeError(f"incompatible numbers of samples and {name}")
    _check(~(weights < 0), f"{name} cannot be negative")
    return weights


@implements(np.cov)
def cov(
    m: ArrayLike,
    y: ArrayLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: ArrayLike | None = None,
    aweights: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Value:
    x = _observations(m, y, rowvar, dtype)
    count, ddof = x.shape[1], int(not bias) if ddof is None else ddof
    frequency, trust = (
        np.ones(count) if given is None else _weights(given, count, name)
        for given, name in ((fweights, "fweights"), (aweights, "aweights"))
    )
    _check(frequency == np.rint(frequency), "fweights must be integer", TypeError)
    weights = frequency * trust
    total = weights.sum()
    freedom = np.maximum(total - ddof * (weights * trust).sum() / total, 0)
    weights = weights.astype(x.dtype)
    x = x - (x @ weights / total.astype(x.dtype))[:, None]
    return (x @ (x * weights).T.conj() / freedom.astype(x.dtype)).squeeze()


@implements(np.corrcoef)
def corrcoef(x: ArrayLike, y: ArrayLike | None = None, rowvar: bool = True, *, dtype: DTypeLike | None = None) -> Value:
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    deviation = np.sqrt(np.diagonal(c).real)
    c = c / deviation[:, None] / deviation
    if c.dtype.kind == "c":
        return c
    return c - stop_gradient(c - np.clip(c, -1, 1))  # the clip only removes rounding, so it has no derivative


@implements(np.bincount)
def bincount(x: ArrayLike, weights: ArrayLike | None = None, minlength: int = 0) -> Value:
    """If jit or vmap traces ``x`` and ``minlength`` is given, that is the length, and a larger entry fails a guard."""
    x = asvalue(x).astype(np.int64, casting="same_kind")
    terms = np.int64(1) if weights is None else as_dtype(asvalue(weights), np.float64, "safe")
    if x.ndim != 1 or (weights is not None and terms.shape != x.shape):
        raise ValueError("bincount takes a vector, and weights of the same length")
    _check(x >= 0, "bincount takes no negative entries")
    length = max(minlength, concrete(x).max(initial=-1) + 1) if is_concrete(x) or not minlength else minlength
    message = f"{user_line()} gives bincount a traced entry that is not below minlength"
    require(x < length, Guard(lambda batch_index: IndexError(message)))
    return replaced(zeros(ArrayType((int(length),), terms.dtype)), x, terms, add=True)


@implements(np.histogram_bin_edges)
def bin_edges(
    a: ArrayLike, bins: ArrayLike = 10, range: tuple[Scalar, Scalar] | None = None, weights: ArrayLike | None = None
) -> Value:
    edges = any_edges(a, bins, range)
    if not asvalue(bins).ndim:
        _check(
            edges[:-1] < edges[1:], f"Too many bins for data range. Cannot create {len(edges) - 1} finite-sized bins"
        )
    return edges


def any_edges(a: ArrayLike, bins: ArrayLike, range: tuple[Scalar, Scalar] | None) -> Value:
    """The bin edges, without the check that every bin has a positive width."""
    if isinstance(bins, str):
        raise TraceError(f"{user_line()} has the number of bins estimated from traced values; give it as a number")
    a = asvalue(a)
    edges = asvalue(bins)
    if not edges.ndim:
        low, high = (a.min(), a.max()) if range is None and a.size else (0, 1) if range is None else range
        _check(
            np.isfinite(low) & np.isfinite(high) & (low <= high), "the range of the bins must be finite, and increase"
        )
        margin = np.where(low == high, 0.5, 0).astype(np.result_type(a, 1.0))
        edges = np.linspace(low - margin, high + margin, operator.index(edges) + 1)
    if edges.ndim != 1 or len(edges) < 2:
        raise ValueError("bins must be a positive number, or a vector of edges")
    _check(edges[:-1] <= edges[1:], "the edges of the bins must increase, and be numbers")
    return edges


def bin_slots(edges: Value, a: Value) -> Value:
    return np.searchsorted(edges, a, "right") - (a == edges[-1])  # the first and last slot lie outside


@implements(np.histogram)
def histogram(
    a: ArrayLike,
    bins: ArrayLike = 10,
    range: tuple[Scalar, Scalar] | None = None,
    density: bool = False,
    weights: ArrayLike | None = None,
) -> tuple[Value, Value]:
    """The counts have derivatives with respect to the weights, and the edges with respect to what sets them."""
    a, dtype = asvalue(a).ravel(), np.int64 if weights is None else asvalue(weights).dtype
    edges = bin_edges(a, bins, range)
    slots = bin_slots(edges, a)
    terms = 1 if weights is None else asvalue(weights).reshape(a.shape)
    counts = replaced(np.zeros(len(edges) + 1, dtype), slots, terms, add=True)[1:-1]
    return counts / np.diff(edges).astype(np.float64) / counts.sum() if density else counts, edges


def _present(a: Value, where: ArrayLike) -> Value:
    return ~np.isnan(a) if where is True else ~np.isnan(a) & truth(where)


def _skipping_nan(function: Callable[..., Value]) -> Callable[..., Value]:
    def reduction(a: ArrayLike, *args: ArrayLike, where: ArrayLike = True, **kwargs: object) -> Value:
        a = asvalue(a)
        return function(a, *args, where=_present(a, where), **kwargs)

    return reduction


implements(np.nansum)(_skipping_nan(np.sum))
implements(np.nanprod)(_skipping_nan(np.prod))
implements(np.nanmean)(_skipping_nan(np.mean))


@implements(np.nanvar)
def nanvar(
    a: ArrayLike, axis: AxisLike = None, dtype: DTypeLike | None = None, *, where: ArrayLike = True, **kwargs: Any
) -> Value:
    a = asvalue(a)
    result = np.var(a, axis, dtype, where=_present(a, where), **kwargs)
    count = np.sum(_present(a, where), axis).reshape(result.shape)
    return np.where(count > kwargs.get("correction", kwargs.get("ddof", 0)), result, np.nan)


implements(np.nanstd)(lambda a, *args, **kwargs: np.sqrt(np.nanvar(a, *args, **kwargs)))


def _nan_extremum(function: Callable[..., Value], worst: float) -> Callable[..., Value]:
    def reduction(
        a: ArrayLike,
        axis: AxisLike = None,
        *,
        keepdims: bool = False,
        initial: ArrayLike | None = None,
        where: ArrayLike = True,
    ) -> Value:
        a, options = asvalue(a), {} if initial is None else {"initial": initial}
        if dtype_kind(a.dtype) not in "fc":
            return function(a, axis, keepdims=keepdims, where=where, **options)
        result = function(np.where(np.isnan(a), worst, a), axis, keepdims=keepdims, where=where, **options)
        return (
            result
            if options
            else np.where(
                np.isnan(a).all(cast("int | tuple[int, ...] | None", axis), keepdims=keepdims), np.nan, result
            )
        )

    return reduction


def _nan_position(function: Callable[..., Value], worst: float) -> Callable[..., Value]:
    def position(a: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
        if dtype_kind(a.dtype) in "fc":
            _check(asvalue(~np.isnan(a).all(axis)), "All-NaN slice encountered")
            a = np.where(np.isnan(a), worst, a)
        return function(a, axis, keepdims=keepdims)

    return position


implements(np.nanmax)(_nan_extremum(np.max, -np.inf))
implements(np.nanmin)(_nan_extremum(np.min, np.inf))
implements(np.nanargmax)(_nan_position(np.argmax, -np.inf))
implements(np.nanargmin)(_nan_position(np.argmin, np.inf))
