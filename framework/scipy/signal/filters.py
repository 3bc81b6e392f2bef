"""Overrides for the C functions behind ``scipy.signal``'s recursive filters, and for filters that compile badly."""

import math

import numpy as np
from scipy.signal import _signaltools, _sigtools

from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.shapes import moveaxis
from flatgrad.ad.core.types import Array, ArrayLike, Value
from flatgrad.ad.numpy.boundary import to_public, to_value
from flatgrad.ad.primitives.banded import convolve_rows, feedback
from flatgrad.scipy.dispatch import overrides, refuse_option
from flatgrad.scipy.operands import alike, check, fill, inexact, overrides_values, shape_of, together


def _lengthened(x: Value, n: int) -> Value:
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, n - x.shape[-1])])


def _run(b: Value, a: Value, x: Value, state: Value | None) -> tuple[Value, Value]:
    """Filter along the last axis.

    Returns the output and the final state, which holds the terms still to be added to later inputs.
    """
    n, order = x.shape[-1], max(len(a), len(b)) - 1
    drive = _lengthened(convolve_rows(x, b), n + order)
    if state is not None:
        drive = drive + _lengthened(state, n + order)
    y = feedback(a[1:], drive[..., :n]) if len(a) > 1 else drive[..., :n]
    recent = min(order, n)
    echo = _lengthened(convolve_rows(y[..., n - recent :], a), recent + order) if order else y[..., :0]
    return y, drive[..., n:] - echo[..., recent:]


@overrides(_sigtools._linear_filter)
def lfilter(b: ArrayLike, a: ArrayLike, x: ArrayLike, axis: int, /, *zi: ArrayLike) -> Array | tuple[Array, Array]:
    top, bottom, signal, *given = together(b, a, x, *zi)
    if signal.dtype.kind not in "fc" or not signal.size:
        refuse_option("signal.lfilter", "integers alone, or an empty signal")
    signal, state = moveaxis(signal, axis, -1), moveaxis(given[0], axis, -1) if given else None
    shape = (*signal.shape[:-1], max(len(top), len(bottom)) - 1)
    if state is not None and (state.shape[-1], np.broadcast_shapes(state.shape, shape), state.ndim) != (
        shape[-1],
        shape,
        len(shape),
    ):
        raise ValueError(f"{user_line()}: Unexpected shape for zi: it needs {shape[-1]} values along the axis")
    check(bottom[0] != 0, "the first coefficient of the denominator is zero")
    y, last = (to_public(moveaxis(part, -1, axis)) for part in _run(top / bottom[0], bottom / bottom[0], signal, state))
    return (y, last) if given else y


def _is_fir(b: ArrayLike, a: ArrayLike, x: Array, axis: int = -1, zi: object = None) -> bool:
    return zi is None and math.prod(shape_of(a)) == len(shape_of(b)) == 1 and len(shape_of(x)) > 1 and all(shape_of(x))


@overrides(_signaltools.lfilter, when=_is_fir)
def fir_filter(b: ArrayLike, a: ArrayLike, x: Array, axis: int = -1) -> object:
    """An FIR filter on all rows at once. SciPy would loop over them."""
    return lfilter(b, to_value(a).ravel(), x, axis)


@overrides(_signaltools.lfilter_zi, when=lambda b, a: len(shape_of(a)) == len(shape_of(b)) == 1 and len(a) > 1)
def lfilter_zi(b: ArrayLike, a: ArrayLike) -> Array:
    """The steady state for a unit step. SciPy skips the division when ``a[0]`` is 1, which loses that derivative."""
    top, bottom = (_lengthened(part, max(inexact(x).size for x in (a, b))) for part in alike(b, a))
    check(bottom[0] != 0, "the first coefficient of the denominator is zero")
    return to_public(np.cumsum((top - bottom * np.sum(top) / np.sum(bottom))[:0:-1])[::-1] / bottom[0])


@overrides(_signaltools._sosfilt)
def sosfilt(sos: ArrayLike, x: Array, zi: Array, /) -> None:
    """It filters the rows of ``x`` in place, and leaves their final states in ``zi``."""
    y, states, finals = to_value(x), to_value(zi), []
    for i, section in enumerate(to_value(sos)):
        y, last = _run(section[:3], section[3:], y, states[:, i])
        finals.append(last)
    fill(x, y)
    fill(zi, np.stack(finals, 1))


def _is_one_line(data: Array, axis: int = -1, type: str = "linear", bp: object = 0, **options: object) -> bool:
    return (
        type in ("linear", "l") and isinstance(bp, int) and not bp and all(shape_of(data)) and shape_of(data)[axis] > 1
    )


@overrides_values(_signaltools.detrend, ignores="type overwrite_data", when=_is_one_line)
def detrend(data: ArrayLike, axis: int = -1) -> Value:
    """A closed form, where SciPy solves a least-squares problem."""
    y = moveaxis(inexact(data), axis, -1)
    y, ramp = y - np.mean(y, -1, keepdims=True), (np.arange(y.shape[-1]) - (y.shape[-1] - 1) / 2).astype(y.dtype)
    return moveaxis(y - (y @ ramp)[..., None] * ramp / (ramp @ ramp), -1, axis)
