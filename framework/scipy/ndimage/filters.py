"""Overrides for the C functions behind ``scipy.ndimage``'s linear filters. Each fills its ``output``."""

from collections.abc import Sequence

import numpy as np
import scipy.ndimage as sn
from scipy.ndimage import _nd_image

from flatgrad.ad.core import tree
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import Array, ArrayLike, Operand, Value
from flatgrad.ad.numpy.boundary import to_user, to_value
from flatgrad.ad.python.memory.promotion import is_unknown_array
from flatgrad.ad.python.methods import resolved
from flatgrad.scipy.dispatch import overrides, refuse_option
from flatgrad.scipy.operands import doubles, fill, shape_of
from flatgrad.scipy.windows import extended, window_sums

MODES = ("nearest", "wrap", "reflect", "mirror", "constant", "grid-wrap", "grid-constant")  # by their codes in C


def deliver(output: Array, image: Value) -> None:
    if output.dtype.char not in "fd":
        refuse_option("ndimage", f"a result of dtype {output.dtype}")
    fill(output, image)


def filtered(x: Value, window: Value, mode: str, cval: Operand, origins: Sequence[int], skips_zeros: bool) -> Value:
    widths = [(m // 2 + shift, (m - 1) // 2 - shift) for m, shift in zip(window.shape, origins, strict=True)]
    return window_sums(extended(x, widths, mode, cval), window, skips_zeros) if x.size else x


def along(x: Value, weights: Value, axis: int, mode: str, cval: Operand = 0.0, origin: int = 0) -> Value:
    is_own = np.arange(x.ndim) == axis
    return filtered(x, weights.reshape(np.where(is_own, -1, 1)), mode, cval, (is_own * origin).tolist(), False)


@overrides(_nd_image.correlate)
def correlate(
    x: ArrayLike, weights: ArrayLike, output: Array, mode: int, cval: Operand, origins: Sequence[int], /
) -> None:
    deliver(output, filtered(doubles(x), doubles(weights), MODES[mode], to_value(cval), origins, True))


@overrides(_nd_image.correlate1d)
def correlate1d(
    x: ArrayLike, weights: ArrayLike, axis: int, output: Array, mode: int, cval: Operand, origin: int, /
) -> None:
    deliver(output, along(doubles(x), doubles(weights), axis, MODES[mode], to_value(cval), origin))


@overrides(_nd_image.uniform_filter1d)
def uniform_filter1d(
    x: ArrayLike, size: int, axis: int, output: Array, mode: int, cval: Operand, origin: int, /
) -> None:
    correlate1d(x, np.full(size, 1 / size), axis, output, mode, cval, origin)


def _has_traced_sigma(
    input: ArrayLike, sigma: ArrayLike, *args: object, radius: object = None, **options: object
) -> bool:
    return (
        radius is not None
        and len(args) < 2
        and "output" not in options
        and any(map(is_unknown_array, tree.leaves(sigma)))
    )


@overrides(sn.gaussian_filter, when=_has_traced_sigma)
def gaussian_filter(
    input: Array,
    sigma: ArrayLike,
    radius: ArrayLike,
    order: ArrayLike = 0,
    mode: str | Sequence[str] = "reflect",
    axes: Sequence[int] | None = None,
    **options: object,
) -> Array:
    """SciPy skips the axes whose ``sigma`` is 0, but compiled code does not know those in advance."""
    chosen = np.lib.array_utils.normalize_axis_tuple(range(np.ndim(input)) if axes is None else axes, np.ndim(input))
    if {shape_of(x) for x in (sigma, order, np.asarray(mode), radius)} - {(), (len(chosen),)}:
        raise RuntimeError(f"{user_line()}: sequence argument must have length equal to input rank")
    widths = np.broadcast_to(np.maximum(doubles(sigma), 1e-15), len(chosen))
    settings = (np.broadcast_to(x, len(chosen)).tolist() for x in (order, mode, radius))
    for axis, width, times, edge, reach in zip(chosen, widths, *settings, strict=True):
        input = resolved(sn.gaussian_filter1d)(input, to_user(width), axis, times, None, edge, radius=reach, **options)
    return input
