"""Convolutions as matrix products: im2col for Conv, and a product followed by overlap-add for ConvTranspose."""

import functools
import math
from typing import Any

import numpy as np

from flatgrad.ad.core.types import Array
from flatgrad.ad.python import as_written
from flatgrad.layers.activations import Activation, checked_activation
from flatgrad.layers.base import LayerError, Named, Parameter, positive
from flatgrad.layers.basic import product
from flatgrad.layers.initializers import DEFAULT_WEIGHTS, Initializer, zeros
from flatgrad.layers.windows import Padding, Sizes, Window, Windowed, patches, per_axis, windows


def _grouped_product(x: Array, weight: Array) -> Array:
    """``(..., groups, k)`` times ``(groups, k, n)`` gives ``(..., groups, n)``."""
    *leading, groups, k = x.shape
    rows = x.reshape(math.prod(leading), groups, k)
    if groups == 1:
        y = product(rows.reshape(len(rows), k), weight.reshape(weight.shape[1:]))
    else:
        y = np.swapaxes(product(np.swapaxes(rows, 0, 1), weight), 0, 1)
    return y.reshape(*leading, groups, weight.shape[-1])


class Conv(Windowed):
    """A convolution from ``(batch, *spatial, n_in)`` to ``(batch, *spatial, n_out)``.

    As in PyTorch, it is a cross-correlation: the kernel is not flipped. ``weight`` has shape
    ``(*kernel_size, n_in // groups, n_out)`` and ``bias`` has shape ``(n_out,)``.

    Args:
        n_in: The number of input channels.
        n_out: The number of output channels.
        kernel_size: The kernel's length along each spatial axis: ``5`` or ``(5,)`` is 1-D, and ``(3, 3)`` is 2-D.
        activation: An elementwise function applied to the output, such as ``np.tanh``. None is the identity.
        stride: The step between windows: one number, or one for each axis.
        padding: The zeros added to each side: one number, or for each axis a number or a pair ``(before, after)``.
            ``"valid"`` adds none, ``"same"`` gives ``ceil(length / stride)`` outputs, and ``"circular"`` gives as many
            by wrapping around.
        dilation: The spacing of the kernel's elements: one number, or one for each axis.
        groups: The number of independent groups of channels. It must divide ``n_in`` and ``n_out``.
        use_bias: Whether to add a learnt ``bias``.
        weight_init: The initialiser of ``weight``.
        bias_init: The initialiser of ``bias``.

    Examples:
        >>> layer = fg.layers.Conv(3, 16, (3, 3), np.tanh, stride=2, padding="same")
        >>> layer(np.ones((10, 8, 8, 3)), *layer.init(0))[0].shape
        (10, 4, 4, 16)
    """

    def __init__(
        self,
        n_in: int,
        n_out: int,
        kernel_size: Sizes,
        activation: Activation | None = None,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        use_bias: bool = True,
        weight_init: Initializer = DEFAULT_WEIGHTS,
        bias_init: Initializer = zeros,
    ) -> None:
        self.n_in, self.n_out = positive("n_in", n_in), positive("n_out", n_out)
        self.groups = positive("groups", groups)
        if n_in % groups or n_out % groups:
            raise ValueError(f"groups={groups} must divide both n_in={n_in} and n_out={n_out}")
        self.windows = windows(kernel_size, stride, dilation, padding)
        self.activation = checked_activation(activation)
        self.weight = Parameter((*(w.size for w in self.windows), n_in // groups, n_out), weight_init)
        self.bias = Parameter(n_out, bias_init) if use_bias else None

    def forward(self, x: Array, params: Named, state: Named) -> tuple[Array, Named]:
        x = self.checked_axes(x, self.n_in)
        n_in, n_out = self.n_in // self.groups, self.n_out // self.groups
        y = self._convolve(x, params["weight"].reshape(-1, n_in, self.groups, n_out))
        y = y.reshape(*y.shape[:-2], self.n_out)
        return as_written(self.activation)(y + params["bias"] if self.bias else y), state

    def _split_groups(self, x: Array) -> Array:
        return x.reshape(*x.shape[:-1], self.groups, self.n_in // self.groups)

    def _convolve(self, x: Array, weight: Array) -> Array:
        """Gives ``(batch, *spatial, groups, outputs)`` from a ``weight`` of ``(taps, inputs, groups, outputs)``."""
        self.require_fit(x)
        x = self._split_groups(x)
        if self.groups > 1 and weight.shape[1] == 1:  # depthwise: the products are too thin for a matrix kernel
            taps = [x]
            for window in self.windows:
                taps = [tap for part in taps for tap in window.taps(part)]
            return functools.reduce(np.add, (tap * weight[k, 0] for k, tap in enumerate(taps)))
        rows = np.moveaxis(patches(x, self.windows), x.ndim - 1, -1)
        rows = rows.reshape(*rows.shape[: x.ndim - 1], math.prod(weight.shape[:2]))
        return _grouped_product(rows, np.moveaxis(weight, 2, 0).reshape(self.groups, rows.shape[-1], -1))


class ConvTranspose(Conv):
    """A transposed convolution: the transpose of `Conv`'s linear map, which enlarges its input by ``stride``.

    It maps ``(batch, *spatial, n_in)`` to ``(batch, *larger, n_out)``. An axis of length n gets the length ``(n - 1) *
    stride + dilation * (kernel_size - 1) + 1 - 2 * padding + output_padding``, or ``n * stride`` with ``"same"`` or
    ``"circular"`` padding. ``weight`` has shape ``(*kernel_size, n_in // groups, n_out)``.

    Args:
        n_in: The number of input channels.
        n_out: The number of output channels.
        kernel_size: The kernel's length along each spatial axis: ``5`` or ``(5,)`` is 1-D, and ``(3, 3)`` is 2-D.
        activation: An elementwise function applied to the output, such as ``np.tanh``. None is the identity.
        output_padding: Extra length at the end of each axis. It must be below the larger of the stride and the
            dilation, and 0 with circular padding.
        **options: ``stride``, ``padding``, ``dilation``, ``groups``, ``use_bias``, ``weight_init`` and ``bias_init``,
            as for `Conv`.

    Examples:
        >>> layer = fg.layers.ConvTranspose(16, 3, (4, 4), stride=2, padding=1)
        >>> layer(np.ones((10, 4, 4, 16)), *layer.init(0))[0].shape
        (10, 8, 8, 3)
    """

    def __init__(
        self,
        n_in: int,
        n_out: int,
        kernel_size: Sizes,
        activation: Activation | None = None,
        *,
        output_padding: Sizes = 0,
        **options: Any,
    ) -> None:
        super().__init__(n_in, n_out, kernel_size, activation, **options)
        self.output_padding = per_axis("output_padding", output_padding, len(self.windows))
        for extra, window in zip(self.output_padding, self.windows, strict=True):
            if not isinstance(extra, int | np.integer) or not 0 <= extra < max(window.stride, window.dilation):
                raise ValueError(f"output_padding must be a count below the stride or the dilation, not {extra!r}")
            if extra and window.circular:
                raise ValueError("output_padding must be 0 on an axis with circular padding")

    def _convolve(self, x: Array, weight: Array) -> Array:
        y = _grouped_product(self._split_groups(x), np.swapaxes(weight, 0, 2).reshape(self.groups, weight.shape[1], -1))
        for window, extra in zip(self.windows, self.output_padding, strict=True):
            y = self._overlap_add(y, window, extra)
        return y

    def _overlap_add(self, spread: Array, window: Window, extra: int) -> Array:
        """Overlap-add along the window's axis. The last axis of ``spread`` holds one block for each tap."""
        positions, width = spread.shape[window.axis], spread.shape[-1] // window.size
        reach = (positions - 1) * window.stride + window.extent
        before, after = window.margins(positions * window.stride)
        end = extra + (reach - after if window.padding else before + positions * window.stride)
        if not positions or end <= before:
            raise LayerError(f"{self.label} leaves nothing of axis {window.axis}, whose length is {positions}")
        y = window.filled(spread[..., :width], max(reach, end), 0)
        for k in range(window.size):
            y[window.tap(k, positions)] += spread[..., k * width : (k + 1) * width]
        return window.folded(y, before, end - before) if window.circular else y[window.select(slice(before, end))]
