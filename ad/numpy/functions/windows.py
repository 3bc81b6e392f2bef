"""``sliding_window_view``. Slicing the windows, as for a stride or a dilation, is folded into the same view step."""

from typing import NamedTuple

from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from flatgrad.ad.core import ArrayType, zeros
from flatgrad.ad.core.dispatch import implements
from flatgrad.ad.core.shapes import inverse, transposed
from flatgrad.ad.core.types import AxisLike, Shape, ShapeLike, UserArray, Value
from flatgrad.ad.numpy.functions.indexing import Selection
from flatgrad.ad.numpy.functions.shapes import as_shape, viewed
from flatgrad.ad.numpy.handle import ViewStep
from flatgrad.ad.primitives.indexing import as_index, region_shape, slice_
from flatgrad.ad.primitives.windows import unfold


class _Windows(NamedTuple):
    """Windows along distinct ``axes``. ``region`` slices the windowed array, whose last axes index within a window."""

    axes: Shape
    region: tuple[range, ...]

    def get(self, x: Value) -> Value:
        if not all(self.region):
            return zeros(ArrayType(region_shape(self.region), x.dtype))
        others = tuple(range(n) if axis in self.axes else self.region[axis] for axis, n in enumerate(x.shape))
        x = x if others == tuple(map(range, x.shape)) else slice_(x, region=others)
        order = list(range(x.ndim))
        for own, axis in enumerate(self.axes, x.ndim):
            x = unfold(x, axis=order.index(axis), starts=self.region[axis], offsets=self.region[own])
            order.insert(order.index(axis) + 1, own)
        return transposed(x, inverse(order))

    def step(self) -> ViewStep:
        return ViewStep(self.get, None, selection=self)

    def then(self, inner: Selection, add: bool) -> ViewStep:
        if inner.picks or not all(type(part) is range and part.step > 0 for part in inner.region):
            return ViewStep(lambda x: inner.get(self.get(x)), None)
        parts = zip(self.region, as_index(tuple(inner.region)), strict=True)
        return self._replace(region=tuple(whole[part] for whole, part in parts)).step()  # type: ignore[misc]


@implements(sliding_window_view, role="handles")
def sliding_windows(
    x: UserArray, window_shape: ShapeLike, axis: AxisLike = None, *, subok: bool = False, writeable: bool = False
) -> UserArray:
    widths = as_shape(window_shape)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    if len(widths) != len(axes):
        raise ValueError(f"window_shape has {len(widths)} lengths for {len(axes)} axes")
    if len(set(axes)) < len(axes):
        return sliding_windows(sliding_windows(x, widths[:-1], axes[:-1]), widths[-1], axes[-1])
    shape = [*x.shape, *widths]
    for own, width in zip(axes, widths, strict=True):
        if not 0 <= width <= x.shape[own]:
            raise ValueError(f"a window of length {width} does not fit an axis of length {x.shape[own]}")
        shape[own] -= width - 1
    step = _Windows(axes, tuple(map(range, shape))).step()
    return viewed(x, step, tuple(shape), lambda strides: (*strides, *(strides[own] for own in axes)))
