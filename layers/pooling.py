"""Max and mean pooling, over sliding windows or over all the spatial axes."""

import functools
import math
from collections.abc import Callable

import numpy as np

from flatgrad.ad.core.dtypes import dtype_kind, is_half, widened
from flatgrad.ad.core.types import Array
from flatgrad.layers.base import Layer, LayerError, Named, as_array
from flatgrad.layers.windows import Padding, Sizes, Windowed, windows


class _Pool(Windowed):
    def __init__(
        self, kernel_size: Sizes, *, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1
    ) -> None:
        self.windows = windows(kernel_size, kernel_size if stride is None else stride, dilation, padding)
        if any(max(window.padding or [0]) >= window.extent for window in self.windows):
            raise ValueError(f"padding={padding} leaves a window of size {kernel_size} with nothing of the input")

    def forward(self, x: Array, params: Named, state: Named) -> tuple[Array, Named]:
        x = self.checked_axes(x, "channels")
        self.require_fit(x)
        return self._pool(x if dtype_kind(x.dtype) in "fc" else x.astype(np.result_type(x.dtype, np.float32))), state

    def _pool(self, x: Array) -> Array:
        raise NotImplementedError


class MaxPool(_Pool):
    """Takes the maximum over each window of ``(batch, *spatial, channels)``.

    Among equal maxima, the first gets the gradient.

    Args:
        kernel_size: The window's length along each spatial axis: ``2`` is 1-D, and ``(2, 2)`` is 2-D.
        stride: The step between windows; ``kernel_size`` by default.
        padding: As for `Conv`, but the padding is minus infinity.
        dilation: The spacing of the window's elements.

    Examples:
        >>> fg.layers.MaxPool(2)(np.array([[[1.0], [3.0], [4.0], [2.0]]]), {}, {})[0].ravel()
        array([3., 4.])
    """

    def _pool(self, x: Array) -> Array:
        for window in reversed(self.windows):
            x = functools.reduce(lambda a, b: np.where((b > a) | np.isnan(b), b, a), window.taps(x, -np.inf))
        return x


class MeanPool(_Pool):
    """Takes the mean over each window of ``(batch, *spatial, channels)``.

    Args:
        kernel_size: The window's length along each spatial axis: ``2`` is 1-D, and ``(2, 2)`` is 2-D.
        stride: The step between windows; ``kernel_size`` by default.
        padding: As for `Conv`. The padded zeros count towards the mean.
        dilation: The spacing of the window's elements.

    Examples:
        >>> fg.layers.MeanPool(2)(np.array([[[1.0], [3.0], [4.0], [2.0]]]), {}, {})[0].ravel()
        array([2., 3.])
    """

    def _pool(self, x: Array) -> Array:
        total = x.astype(np.result_type(x.dtype, np.float32), copy=False)  # float16 would overflow
        for window in self.windows:
            total = functools.reduce(np.add, window.taps(total))
        return (total / math.prod(window.size for window in self.windows)).astype(x.dtype, copy=False)


class _GlobalPool(Layer):
    def _over_space(self, reduce: Callable[..., Array], x: Array) -> Array:
        x = as_array(x)
        if x.ndim < 3:
            raise LayerError(f"{self.label} expected an input of shape (batch, *spatial, channels), found {x.shape}")
        y = reduce(widened(x), axis=tuple(range(1, x.ndim - 1)))
        return y.astype(x.dtype) if is_half(x.dtype) else y


class GlobalMaxPool(_GlobalPool):
    """Takes the maximum of each channel, from ``(batch, *spatial, channels)`` to ``(batch, channels)``.

    Examples:
        >>> fg.layers.GlobalMaxPool()(np.ones((10, 8, 8, 3)), {}, {})[0].shape
        (10, 3)
    """

    def forward(self, x: Array, params: Named, state: Named) -> tuple[Array, Named]:
        return self._over_space(np.max, x), state


class GlobalMeanPool(_GlobalPool):
    """Takes the mean of each channel, from ``(batch, *spatial, channels)`` to ``(batch, channels)``.

    Examples:
        >>> fg.layers.GlobalMeanPool()(np.ones((10, 8, 8, 3)), {}, {})[0].shape
        (10, 3)
    """

    def forward(self, x: Array, params: Named, state: Named) -> tuple[Array, Named]:
        return self._over_space(np.mean, x), state
