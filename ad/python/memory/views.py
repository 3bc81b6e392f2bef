"""Locates a plain view within the memory that it shares, and takes the same view of a handle."""

from typing import Any, TypeGuard

import numpy as np

from flatgrad.ad.core import layout
from flatgrad.ad.core.device import is_cupy
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.types import UserArray
from flatgrad.ad.numpy.functions.indexing import Selection
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.primitives.indexing import as_index


def is_plain(x: object) -> TypeGuard[np.ndarray]:
    """Whether ``x`` is a NumPy or CuPy array. The hooks treat both alike, and annotate both as ``np.ndarray``."""
    return type(x) is np.ndarray or is_cupy(x)


def is_any_plain(x: object) -> TypeGuard[np.ndarray]:
    """Like ``is_plain``, but also true for subclasses of ``ndarray``."""
    return isinstance(x, np.ndarray) or is_cupy(x)


def is_subclass(x: object) -> bool:
    """Whether ``x`` is a numeric instance of a subclass with behaviour of its own. ``np.matrix`` is handled
    elsewhere."""
    return isinstance(x, np.ndarray) and type(x) not in (np.ndarray, np.memmap, np.matrix) and x.dtype.kind in "biufc"


def plain_view(array: Any) -> np.ndarray:
    return np.ndarray.view(array, np.ndarray)


def owner_of(array: np.ndarray) -> np.ndarray:
    """The array that owns the memory: the last array in the chain of bases."""
    base: Any = array.base
    while base is not None:
        array = base if is_any_plain(base) else array
        later = base.obj if type(base) is memoryview else getattr(base, "base", None)
        base = None if later is base else later  # a Cython array is its own base
    return array


def in_memory_order(owner: np.ndarray) -> np.ndarray:
    plain = owner if is_cupy(owner) else np.asarray(owner)
    return plain.transpose(sorted(range(plain.ndim), key=lambda axis: -plain.strides[axis]))


def _offset(view: np.ndarray, whole: np.ndarray) -> int:
    first, second = (x.data.ptr if is_cupy(x) else x.__array_interface__["data"][0] for x in (view, whole))  # type: ignore[attr-defined]
    return first - second


def positions(view: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """For each element of the view, its flat index in ``whole``, which is in C order."""
    found = np.full(view.shape, _offset(view, whole))
    for numbers, stride in zip(np.ix_(*map(range, view.shape)), view.strides, strict=True):
        found += numbers * stride
    return found // whole.itemsize


def _as_slices(handle: UserArray, start: int, lengths: list[int], strides: list[int]) -> UserArray | None:
    """The view as slices and a transpose, if each of its axes runs along one axis of the whole. Otherwise None."""
    steps = layout.contiguous(handle.shape)
    region: list[int | range] = [int(i) for i in np.unravel_index(start, handle.shape)]
    axes = []
    for length, stride in zip(lengths, strides, strict=True):
        axis = next((k for k, step in enumerate(steps) if handle.shape[k] > 1 and stride and not stride % step), None)
        if axis is None or type(first := region[axis]) is not int:
            return None
        region[axis] = part = range(first, first + length * (stride // steps[axis]), stride // steps[axis])
        if not 0 <= part[-1] < handle.shape[axis]:
            return None
        axes.append(axis)
    return handle[(*as_index(tuple(region)), ...)].transpose([sorted(axes).index(axis) for axis in axes])


def same_view(view: np.ndarray, whole: np.ndarray, handle: TracedArray) -> UserArray:
    """The view of ``handle`` that corresponds to ``view`` of ``whole``, which is in C order."""
    offset, size = _offset(view, whole), whole.itemsize
    if (offset, view.shape, view.strides, view.dtype) == (0, whole.shape, whole.strides, whole.dtype):
        return handle
    is_part = whole.dtype.kind == "c" and view.dtype == whole.real.dtype
    if (view.dtype != whole.dtype and not is_part) or any(stride % size for stride in view.strides):
        raise TraceError(f"{user_line()} reinterprets the bytes of an array that holds traced values; use astype")
    if not view.size:
        return TracedArray(np.zeros(view.shape, view.dtype))
    start, strides = offset // size, tuple(stride // size for stride in view.strides)
    long = [axis for axis, length in enumerate(view.shape) if length > 1]
    lengths, steps = [view.shape[axis] for axis in long], [strides[axis] for axis in long]
    found = _as_slices(handle, start, lengths, steps)
    if found is None:
        found = _as_slices(handle.reshape(-1), start, lengths, steps)
    if found is None and (view.flags.c_contiguous or view.flags.f_contiguous):
        flat = handle.reshape(-1)[start : start + view.size]
        found = flat.reshape(view.shape) if view.flags.c_contiguous else flat.reshape(view.shape[::-1]).T
    if found is None:
        selection = Selection(handle.shape, np.unravel_index(positions(view, whole), handle.shape))
        found = handle.through(selection.step(), view.shape, strides)
    found = found.reshape(view.shape)
    return (found.imag if offset % size else found.real) if is_part else found
