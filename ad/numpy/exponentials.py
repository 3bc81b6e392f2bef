"""Sums of exponentials without overflow, and the two special functions that layers use."""

from collections.abc import Callable

import numpy as np

from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.types import ArrayLike, AxisLike, Value
from flatgrad.ad.numpy.functions.ufuncs import promoted
from flatgrad.ad.numpy.handle import on_values
from flatgrad.ad.numpy.values import asvalue
from flatgrad.ad.primitives import special
from flatgrad.ad.primitives.elementwise import converted, stop_gradient


def _inexact(x: ArrayLike) -> Value:
    x = asvalue(x)
    return x if dtype_kind(x.dtype) in "fc" else converted(x, np.dtype(np.float64))


def _peak(x: Value, axis: AxisLike) -> Value:
    """The maximum, to subtract before exponentiating. It cancels in every result, so it needs no derivative."""
    real = stop_gradient(x).real
    return np.max(real, axis, keepdims=True) if x.size else np.sum(real, axis, keepdims=True)


@on_values
def logsumexp(
    a: ArrayLike, axis: AxisLike = None, b: ArrayLike | None = None, keepdims: bool = False, return_sign: bool = False
) -> Value | tuple[Value, Value]:
    """Compute ``log(sum(b * exp(a)))`` without overflow.

    Args:
        a: The exponents, an array of any shape.
        axis: The axis or axes to sum over, by default all.
        b: Weights that broadcast with ``a``, by default 1. They may be zero or negative, and are differentiable.
        keepdims: Whether to keep the summed axes, with length 1.
        return_sign: Whether to return the sign of the sum separately. Without it, a negative sum gives NaN.

    Returns:
        An array with the summed axes removed. With ``return_sign``, the pair ``(log(abs(sum)), sign(sum))``.

    Examples:
        >>> fg.special.logsumexp(np.array([1000.0, 1000.0])).round(3)
        np.float64(1000.693)
    """
    if b is None:
        a = counted = _inexact(a)
    else:
        a, b = map(_inexact, promoted(a, b))
        counted = np.where(b == 0, -np.inf, a)
    with np.errstate(all="ignore"):
        peak = _peak(counted, axis)
        peak = np.where(np.isfinite(peak), peak, 0)
        terms = np.exp(a - peak)
        if b is not None:  # a term of weight zero still has a derivative with respect to that weight
            terms = b * np.where((b == 0) & np.logical_not(np.isfinite(terms)), 0, terms)
        total = np.sum(terms, axis, keepdims=keepdims)
        result = np.log(np.abs(total) if return_sign else total)
        if b is None and dtype_kind(a.dtype) == "f":  # recover small terms lost to rounding next to a single 1
            rest = np.sum(np.where(stop_gradient(a) == peak, 0, stop_gradient(terms)), axis, keepdims=keepdims)
            lost = np.log1p(rest) - stop_gradient(result)
            result = result + np.where(np.abs(lost) < 1e-3, lost, 0)
        result = result + peak.reshape(total.shape)
    return (result, np.sign(total)) if return_sign else result


@on_values
def softmax(x: ArrayLike, axis: AxisLike = None) -> Value:
    """Compute ``exp(x) / sum(exp(x))`` without overflow.

    Args:
        x: The logits, an array of any shape.
        axis: The axis or axes to normalise over. As in SciPy the default is all of them, whereas ``layers.softmax``
            takes the last.

    Returns:
        An array with the shape of ``x`` that sums to 1 over ``axis``.

    Examples:
        >>> fg.special.softmax(np.array([[0.0, 0.0], [-np.inf, 5.0]]), axis=-1)
        array([[0.5, 0.5],
               [0. , 1. ]])
    """
    x = _inexact(x)
    terms = np.exp(x - _peak(x, axis))
    return terms / np.sum(terms, axis, keepdims=True)


@on_values
def log_softmax(x: ArrayLike, axis: AxisLike = None) -> Value:
    """Compute ``log(softmax(x, axis))``, which stays finite where the softmax underflows.

    Args:
        x: The logits, an array of any shape.
        axis: The axis or axes to normalise over, by default all.

    Returns:
        ``x - logsumexp(x, axis, keepdims=True)``, with the shape of ``x``.

    Examples:
        >>> fg.special.log_softmax(np.array([1000.0, 0.0]))
        array([    0., -1000.])
    """
    x = _inexact(x)
    shifted = x - _peak(x, axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


@on_values
def erf(x: ArrayLike) -> Value:
    """``scipy.special.erf``, without importing SciPy until it is evaluated on NumPy."""
    return _in_own_dtype(special.erf, x)


@on_values
def expit(x: ArrayLike) -> Value:
    """``1 / (1 + exp(-x))``, without overflow."""
    return _in_own_dtype(special.expit, x)


def _in_own_dtype(function: Callable[..., Value], x: ArrayLike) -> Value:
    """Apply a SciPy ufunc in at least float32 and cast back, since SciPy has no float16 loops."""
    x = _inexact(x)
    return converted(function(converted(x, np.promote_types(x.dtype, np.float32))), x.dtype)
