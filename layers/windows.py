"""Sliding windows over the axes between the batch and the channels, as strided slices.

Windows are taken one axis at a time, so a k by k kernel needs 2k slices and not k².
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from flatgrad.ad.core.types import Array, ArrayLike
from flatgrad.layers.base import Layer, LayerError, positive

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]


class Window(NamedTuple):
    """A kernel's geometry along one axis. ``padding=None`` means "same", or "circular" if that flag is set."""

    axis: int
    size: int
    stride: int
    dilation: int
    padding: tuple[int, int] | None
    circular: bool = False

    @property
    def extent(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def margins(self, length: int) -> tuple[int, int]:
        """The padding before and after an axis of this length. "same" gives ceil(length / stride) positions."""
        total = max(self.extent - 1 - (length - 1) % self.stride, 0)
        return self.padding or (total // 2, total - total // 2)

    def tap(self, k: int, positions: int) -> tuple[slice, ...]:
        """The index of the input elements that kernel element ``k`` multiplies, at each output position."""
        start = k * self.dilation
        return self.select(slice(start, start + (positions - 1) * self.stride + 1, self.stride))

    def select(self, along: slice) -> tuple[slice, ...]:
        return (*[slice(None)] * self.axis, along)

    def filled(self, like: Array, length: int, fill: float) -> Array:
        """A constant array with the shape of ``like``, but this length along the axis."""
        return np.full_like(like, fill, shape=(*like.shape[: self.axis], length, *like.shape[self.axis + 1 :]))

    def padded(self, x: Array, fill: float) -> Array:
        length = x.shape[self.axis]
        before, after = self.margins(length)
        if self.circular and length:
            head, tail = x[self.select(slice(length - before % length, None))], x[self.select(slice(after % length))]
            parts = [head, *[x] * (before // length + 1 + after // length), tail]
        else:
            parts = [self.filled(x, before, fill), x, self.filled(x, after, fill)]
        return np.concatenate([part for part in parts if part.shape[self.axis]], self.axis) if before or after else x

    def folded(self, y: Array, start: int, length: int) -> Array:
        """The transpose of circular padding: keep ``length`` elements from ``start``, and wrap the rest onto them."""
        before = -start % length
        after = -(before + y.shape[self.axis]) % length
        whole = np.concatenate([self.filled(y, before, 0), y, self.filled(y, after, 0)], self.axis)
        turns = whole.shape[self.axis] // length
        return whole.reshape(*y.shape[: self.axis], turns, length, *y.shape[self.axis + 1 :]).sum(self.axis)

    def taps(self, x: Array, fill: float = 0) -> list[Array]:
        """One view of the padded ``x`` per element of the kernel."""
        x = self.padded(x, fill)
        positions = (x.shape[self.axis] - self.extent) // self.stride + 1
        return [x[self.tap(k, positions)] for k in range(self.size)]


def patches(x: Array, windows: Sequence[Window]) -> Array:
    """A sliding-window view of the padded ``x``, with the kernel's axes appended."""
    for window in windows:
        x = window.padded(x, 0)
    view: Any = sliding_window_view(x, [w.extent for w in windows], tuple(w.axis for w in windows))
    strides, dilations = [np.s_[:: w.stride] for w in windows], [np.s_[:: w.dilation] for w in windows]
    return view[:, *strides, ..., *dilations]


def per_axis(name: str, value: object, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value] * rank
    if len(values) != rank:
        raise ValueError(f"{name} must be one number, or one for each of the kernel's {rank} axes, not {value!r}")
    return values


def _margins(padding: object) -> tuple[int, int] | None:
    if padding in ("same", "circular", "valid"):
        return (0, 0) if padding == "valid" else None
    pair = padding if isinstance(padding, list | tuple) else (padding, padding)
    if len(pair) != 2 or not all(isinstance(n, int | np.integer) and n >= 0 for n in pair):
        raise ValueError(
            f"padding must be 'same', 'circular', 'valid', a count or a pair (before, after), not {padding!r}"
        )
    return int(pair[0]), int(pair[1])


def windows(kernel_size: Sizes, stride: Sizes, dilation: Sizes, padding: Padding) -> list[Window]:
    """Check a constructor's arguments, and convert them to one Window for each axis of the kernel."""
    sizes: list[Any] = list(kernel_size) if isinstance(kernel_size, list | tuple) else [kernel_size]
    if not sizes:
        raise ValueError("kernel_size needs at least one axis")
    options = {"stride": stride, "dilation": dilation, "padding": padding}
    rows = zip(sizes, *(per_axis(name, value, len(sizes)) for name, value in options.items()), strict=True)
    return [
        Window(
            axis,
            positive("kernel_size", k),
            positive("stride", s),
            positive("dilation", d),
            _margins(p),
            p == "circular",
        )
        for axis, (k, s, d, p) in enumerate(rows, 1)
    ]


class Windowed(Layer):
    """A layer that slides a kernel over ``(batch, *spatial, channels)``."""

    windows: list[Window]

    def checked_axes(self, x: ArrayLike, channels: int | str) -> Array:
        names = {1: ["length"], 2: ["height", "width"]}.get(len(self.windows), ["size"] * len(self.windows))
        try:
            return self.checked_input(x, "batch", *names, channels)
        except ValueError as error:
            if (spatial := np.ndim(x) - 2) > len(self.windows):
                error.add_note(f"kernel_size has one entry per spatial axis, such as {(3,) * spatial}")
            raise

    def require_fit(self, x: Array) -> None:
        for window in self.windows:
            length = x.shape[window.axis]
            if length + sum(window.margins(length)) < window.extent:
                raise LayerError(
                    f"{self.label} has a kernel that spans {window.extent} elements, which is more than axis "
                    f"{window.axis} of an input of shape {x.shape} and its padding"
                )
