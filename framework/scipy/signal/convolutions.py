"""Overrides for the C functions behind ``scipy.signal``'s direct convolutions and correlations."""

from collections.abc import Sequence

import numpy as np
from scipy.signal import _sigtools, _upfirdn

from flatgrad.ad.core.shapes import moveaxis
from flatgrad.ad.core.types import Array, ArrayLike, Operand, Value
from flatgrad.ad.numpy.boundary import to_public, to_value
from flatgrad.ad.numpy.functions.ufuncs import promoted
from flatgrad.ad.primitives.elementwise import converted
from flatgrad.scipy.dispatch import overrides, refuse_option
from flatgrad.scipy.operands import fill, pick, trailing
from flatgrad.scipy.windows import extended, window_sums

_VALID, _SAME, _FULL = range(3)
_BOUNDARIES = {0: "constant", 4: "reflect", 8: "wrap"}


def _operands(x: ArrayLike, window: ArrayLike) -> Sequence[Value]:
    a, b = promoted(x, window)
    if not (a.size and b.size) or a.dtype.kind == "b":
        refuse_option("signal", "an empty or boolean array to convolve")
    return a, b


@overrides(_sigtools._correlateND)
def correlate(x: ArrayLike, window: ArrayLike, out: Array, mode: int, /) -> Array:
    """SciPy has already padded ``x`` with zeros, unless the mode is "valid". ``out`` is not written."""
    a, b = _operands(x, window)
    if mode != _VALID:
        a = a[tuple(slice(n - m + 1) for n, m in zip(a.shape, b.shape, strict=True))]
        widths = [(m - 1, m - 1) if mode == _FULL else (m // 2, (m - 1) // 2) for m in b.shape]
        a = extended(a, widths, "constant", False)
    return to_public(window_sums(a, b.conj()))


@overrides(_sigtools._convolve2d)
def convolve2d(x: ArrayLike, window: ArrayLike, flips: int, mode: int, boundary: int, fillvalue: Operand, /) -> Array:
    (a, b), outside = _operands(x, window), to_value(0 if boundary else fillvalue)
    if outside.size != 1 or (outside.dtype.kind == "c" and a.dtype.kind != "c"):
        raise ValueError("`fillvalue` must be a single number that can be cast to the output type")
    middles = [(m // 2, (m - 1) // 2) if flips else ((m - 1) // 2, m // 2) for m in b.shape]
    widths = middles if mode == _SAME else [(m - 1, m - 1) if mode == _FULL else (0, 0) for m in b.shape]
    a = extended(a, widths, _BOUNDARIES[boundary], converted(outside.reshape(()), a.dtype))
    return to_public(window_sums(a, np.flip(b) if flips else b))


@overrides(_upfirdn._apply)
def upfirdn(
    x: ArrayLike, phases: ArrayLike, out: Array, up: int, down: int, axis: int, mode: int, cval: Operand, /
) -> None:
    """``phases`` holds the polyphase components: the taps for each of the ``up`` offsets, concatenated."""
    if mode != _upfirdn._check_mode("constant"):
        refuse_option("signal.upfirdn", "a mode other than 'constant'")
    signal, taps = moveaxis(to_value(x), axis, 0), to_value(phases).reshape(up, -1)
    (starts, offsets), width = np.divmod(down * np.arange(out.shape[axis]), up), taps.shape[1]
    padded = extended(signal, [(width - 1, width)], "constant", to_value(cval))
    terms = pick(padded, starts[:, None] + np.arange(width)) * trailing(pick(taps, offsets), signal.ndim - 1)
    fill(out, moveaxis(np.sum(terms, 1), 0, axis))
