"""Upsampling by nearest-neighbour or linear interpolation."""

from typing import Literal

import numpy as np

from flatgrad.ad.core.dtypes import finfo
from flatgrad.ad.core.types import Array
from flatgrad.layers.base import Layer, LayerError, Named, as_array, positive
from flatgrad.layers.windows import Sizes, per_axis


class Upsample(Layer):
    """Resizes the spatial axes of ``(batch, *spatial, channels)`` by interpolation.

    Args:
        scale: An integer factor: one for all the spatial axes, or one for each.
        mode: ``"nearest"``, or ``"linear"`` along each axis, which covers PyTorch's bilinear and trilinear modes.
        size: The new length: one for all the spatial axes, or one for each. Give either this or ``scale``.
        align_corners: Whether the first and last elements of the output coincide with those of the input. Only for
            ``"linear"``.

    Examples:
        >>> fg.layers.Upsample(2, "linear")(np.array([[[0.0], [4.0]]]), {}, {})[0].ravel()
        array([0., 1., 3., 4.])
    """

    def __init__(
        self,
        scale: Sizes | None = None,
        mode: Literal["nearest", "linear"] = "nearest",
        *,
        size: Sizes | None = None,
        align_corners: bool = False,
    ) -> None:
        if (scale is None) == (size is None):
            raise ValueError("Upsample takes a scale or a size, and not both")
        if mode not in ("nearest", "linear") or (align_corners and mode == "nearest"):
            raise ValueError(f"mode must be 'linear' or, without align_corners, 'nearest', not {mode!r}")
        self.name, self.sizes = ("size", size) if scale is None else ("scale", scale)
        for n in self.sizes if isinstance(self.sizes, list | tuple) else [self.sizes]:
            positive(self.name, n)
        self.mode, self.align_corners = mode, align_corners

    def forward(self, x: Array, params: Named, state: Named) -> tuple[Array, Named]:
        x = as_array(x)
        rank = len(self.sizes) if isinstance(self.sizes, list | tuple) else max(x.ndim - 2, 1)
        x = self.checked_input(x, "batch", *["size"] * rank, "channels")
        if 0 in x.shape[1:-1]:
            raise LayerError(f"{self.label} needs an element on each spatial axis, but the input's shape is {x.shape}")
        if self.mode == "linear":
            x = x.astype(np.result_type(x.dtype, 1.0), copy=False)
        for axis, n in enumerate(per_axis(self.name, self.sizes, rank), 1):
            length = n if self.name == "size" else n * x.shape[axis]
            x = _nearest(x, axis, length) if self.mode == "nearest" else _linear(x, axis, length, self.align_corners)
        return x, state


def _nearest(x: Array, axis: int, length: int) -> Array:
    n = x.shape[axis]
    if length % n == 0:  # the derivative of a stack is a sum, which is cheaper than the scatter of a take
        return np.stack([x] * (length // n), axis + 1).reshape(*x.shape[:axis], length, *x.shape[axis + 1 :])
    return np.take(x, np.asarray(np.arange(length) * n // length, like=x), axis)


def _linear(x: Array, axis: int, length: int, align_corners: bool) -> Array:
    n = x.shape[axis]
    centres = (np.arange(length) + 0.5) * n / length - 0.5
    at = np.linspace(0, n - 1, length) if align_corners else np.clip(centres, 0, n - 1)
    below, above = (np.take(x, np.asarray(side(at).astype(int), like=x), axis) for side in (np.floor, np.ceil))
    share = np.asarray((at % 1).astype(finfo(x.dtype).dtype).reshape(-1, *[1] * (x.ndim - axis - 1)), like=x)
    return (1 - share) * below + share * above
