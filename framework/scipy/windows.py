"""Sums over a sliding window, and the ways to continue an array past its edges."""

import math
from collections.abc import Sequence

import numpy as np

from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.shapes import moveaxis
from flatgrad.ad.core.types import Operand, Value, Values
from flatgrad.ad.numpy.functions.ufuncs import promoted
from flatgrad.ad.primitives.convolution import convolution
from flatgrad.scipy.operands import pick

_FUSED_TAPS = 32  # up to here a window is written out term by term, which compiles to one pass


def folded(index: Value, n: int, mode: str) -> Value:
    """Map each integer ``index`` into an axis of length ``n``, by one of ndimage's boundary modes."""
    if mode in ("wrap", "grid-wrap"):
        return index % n
    if mode in ("reflect", "grid-mirror"):
        turn = index % (2 * n)
        return np.minimum(turn, 2 * n - 1 - turn)
    if mode == "mirror":
        turn = index % max(2 * n - 2, 1)
        return np.minimum(turn, 2 * n - 2 - turn)
    if mode != "nearest":
        raise RuntimeError(f"{user_line()}: boundary mode {mode!r} not supported")
    return np.clip(index, 0, n - 1)


def extended(x: Value, widths: Sequence[tuple[int, int]], mode: str, fill: Operand = 0.0) -> Value:
    """``x`` with this many more entries before and after each axis."""
    for axis, (before, after) in enumerate(widths):
        if before or after:
            rows, n = moveaxis(x, axis, 0), x.shape[axis]
            if mode in ("constant", "grid-constant"):
                edges: Values = [
                    np.broadcast_to(promoted(fill, x)[0], (count, *rows.shape[1:])) for count in (before, after)
                ]
            else:
                edges = [
                    pick(rows, folded(places, n, mode)) for places in (np.arange(-before, 0), n + np.arange(after))
                ]
            x = np.concatenate([moveaxis(edges[0], 0, axis), x, moveaxis(edges[1], 0, axis)], axis)
    return x


def window_sums(x: Value, weights: Value, skips_zeros: bool = False) -> Value:
    """``sum(x[i + j] * weights[j])`` wherever the window fits.

    With ``skips_zeros``, a zero weight hides a NaN in ``x``.
    """
    x, weights = promoted(x, weights)
    shape = tuple(n - m + 1 for n, m in zip(x.shape, weights.shape, strict=True))

    def part(corner: Sequence[int]) -> Value:
        return x[tuple(slice(start, start + n) for start, n in zip(corner, shape, strict=False))]

    if weights.size <= _FUSED_TAPS:
        corners = [
            j for j in np.ndindex(weights.shape) if not (skips_zeros and isinstance(weights, np.ndarray)) or weights[j]
        ]
        terms = [part(j) * weights[j] for j in corners or [(0,) * x.ndim]]
        return sum(terms[1:], terms[0])
    longest = int(np.argmax(weights.shape))
    if weights.shape[-1] < weights.shape[longest]:
        return moveaxis(window_sums(moveaxis(x, longest, -1), moveaxis(weights, longest, -1)), -1, longest)
    # Convolve each row of weights with the rows of x laid end to end, and drop the results that span two rows.
    m, length = weights.shape[-1], math.prod(shape[:-1]) * x.shape[-1]
    terms = [
        convolution(np.pad(part(j).ravel(), (0, m - 1)), weights[j][::-1], start=m - 1, length=length)
        for j in np.ndindex(weights.shape[:-1])
    ]
    return sum(terms[1:], terms[0]).reshape(*shape[:-1], x.shape[-1])[..., : shape[-1]]
