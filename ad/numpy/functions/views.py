"""More functions that return views, written with indexing, transposes and reshapes."""

import itertools
import operator
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from flatgrad.ad.core import concrete, refuse
from flatgrad.ad.core.dispatch import ArrayMethods, implements
from flatgrad.ad.core.shapes import moveaxis, reshaped
from flatgrad.ad.core.types import ArrayLike, ArrayT, AxisLike, UserArray, Value
from flatgrad.ad.numpy.functions.indexing import along
from flatgrad.ad.numpy.functions.shapes import as_shape, viewed
from flatgrad.ad.numpy.handle import TracedArray, ViewStep, wrap
from flatgrad.ad.numpy.values import asvalue
from flatgrad.ad.primitives.indexing import gather, scatter


def require_rank(a: ArrayLike, rank: int, name: str) -> None:
    if np.ndim(a) < rank:
        raise ValueError(f"{name} needs an array of at least {rank} dimensions, found shape {np.shape(a)}")


@implements(np.flip, role="handles")
def flip(m: UserArray, axis: AxisLike = None) -> UserArray:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in axes else 1) for i in range(m.ndim))]


implements(np.flipud, role="handles")(lambda m: flip(m, 0))
implements(np.fliplr, role="handles")(lambda m: flip(m, 1))
implements(np.matrix_transpose, role="handles")(lambda x: x.mT)


@implements(np.rot90, role="handles")
def rot90(m: UserArray, k: int = 1, axes: Sequence[int] = (0, 1)) -> UserArray:
    first, second = normalize_axis_tuple(axes, m.ndim)
    flipped: list[AxisLike] = [(), second, (first, second), first]
    turned = flip(m, flipped[operator.index(k) % 4])
    return turned.swapaxes(first, second) if k % 2 else turned


@implements(np.rollaxis, role="handles")
def rollaxis(a: UserArray, axis: int, start: int = 0) -> UserArray:
    axis, start = normalize_axis_index(axis, a.ndim), start if start == a.ndim else normalize_axis_index(start, a.ndim)
    return moveaxis(a, axis, start - (axis < start))


def _as_array(a: ArrayLike) -> UserArray:
    """One argument as a handle or plain array, converting it only if it is neither."""
    if isinstance(a, ArrayMethods) or (isinstance(a, np.ndarray) and a.dtype != object):
        return cast(UserArray, a)
    return wrap(asvalue(a))


def _at_least(*indices: tuple[EllipsisType | None, ...] | None) -> Callable[..., UserArray | tuple[UserArray, ...]]:
    """``indices[rank]`` adds the axes that an array of that rank lacks."""

    def function(*arys: ArrayLike) -> UserArray | tuple[UserArray, ...]:
        results = tuple(a[indices[a.ndim]] if a.ndim < len(indices) else a for a in map(_as_array, arys))
        return results[0] if len(results) == 1 else results

    return function


implements(np.atleast_1d, role="handles")(_at_least(None))
implements(np.atleast_2d, role="handles")(_at_least((None, None), None))
implements(np.atleast_3d, role="handles")(_at_least((None, None, None), (None, ..., None), (..., None)))


@implements(np.broadcast_arrays, role="handles")
def broadcast_arrays(*args: ArrayLike, subok: bool = False) -> tuple[UserArray, ...]:
    arrays = [_as_array(a) for a in args]
    shape = np.broadcast_shapes(*(a.shape for a in arrays))
    return tuple(a if a.shape == shape else np.broadcast_to(a, shape) for a in arrays)


@implements(np.meshgrid, role="handles")
def meshgrid(*xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[UserArray, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = [
        _as_array(x).reshape([-1 if i == axis else 1 for i in range(len(xi))]) for x, axis in zip(xi, axes, strict=True)
    ]
    grids = tuple(lines) if sparse else broadcast_arrays(*lines)
    return tuple(grid.copy() for grid in grids) if copy else grids


@implements(np.array_split, role="handles")
def array_split(ary: UserArray, indices_or_sections: Any, axis: int = 0) -> list[UserArray]:
    axis = normalize_axis_index(axis, ary.ndim)
    if np.ndim(indices_or_sections):
        edges = [0, *as_shape(indices_or_sections), ary.shape[axis]]
    elif (count := int(indices_or_sections)) > 0:
        each, extra = divmod(ary.shape[axis], count)
        edges = [i * each + min(i, extra) for i in range(count + 1)]
    else:
        raise ValueError("number sections must be larger than 0.")
    return [ary[along(axis, slice(start, stop))] for start, stop in itertools.pairwise(edges)]


@implements(np.split, role="handles")
def split(ary: UserArray, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[UserArray]:
    parts = array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and ary.shape[axis] % len(parts):
        raise ValueError("array split does not result in an equal division")
    return parts


@implements(np.vsplit, role="handles")
def vsplit(ary: UserArray, indices_or_sections: int | Sequence[int]) -> list[UserArray]:
    require_rank(ary, 2, "vsplit")
    return split(ary, indices_or_sections, 0)


implements(np.hsplit, role="handles")(
    lambda ary, indices_or_sections: split(ary, indices_or_sections, int(ary.ndim > 1))
)
implements(np.dsplit, role="handles")(lambda ary, indices_or_sections: split(ary, indices_or_sections, 2))
implements(np.unstack, role="handles")(lambda x, *, axis=0: tuple(moveaxis(x, axis, 0)))


def diagonal_view(a: ArrayT, offset: int, axis1: int, axis2: int, writable: bool) -> ArrayT:
    """The diagonal of two axes, as the last axis of a view."""
    require_rank(a, 2, "diagonal")
    axes, offset = normalize_axis_tuple((axis1, axis2), a.ndim), operator.index(offset)
    rest = [axis for axis in range(a.ndim) if axis not in axes]
    starts = max(-offset, 0), max(offset, 0)
    steps = np.arange(max(min(a.shape[axis] - start for axis, start in zip(axes, starts, strict=True)), 0))
    picks = [start + steps for start in starts]

    def get(x: Value) -> Value:
        return moveaxis(gather(x, *picks, axes=axes), 0, -1)

    def put(x: Value, new: Value, inplace: bool) -> Value:
        return scatter(x, moveaxis(new, -1, 0), *picks, axes=axes, add=False, inplace=inplace)

    step, shape = ViewStep(get, put if writable else None, True), (*(a.shape[axis] for axis in rest), len(steps))
    return viewed(a, step, shape, lambda s: (*(s[axis] for axis in rest), s[axes[0]] + s[axes[1]]))


@implements(np.diagonal, role="handles")
def diagonal(a: UserArray, offset: int = 0, axis1: int = 0, axis2: int = 1) -> UserArray:
    return diagonal_view(a, offset, axis1, axis2, writable=False)


@implements(np.trim_zeros, role="handles")
def trim_zeros(filt: UserArray, trim: Any = "fb", **axis: Any) -> UserArray:
    numbers = concrete(asvalue(filt))
    kept = np.trim_zeros(numbers, trim, **axis)
    rest = np.trim_zeros(numbers, "f", **axis) if "f" in trim.lower() else numbers
    starts = np.subtract(numbers.shape, rest.shape).tolist()
    return filt[tuple(slice(start, start + length) for start, length in zip(starts, kept.shape, strict=True))]


def _addresses(a: TracedArray) -> Value:
    """The position of each element in the array's storage. Real and imaginary parts have separate positions."""
    base = a.storage.value
    places = reshaped(np.arange(base.size), base.shape)
    places = places * (2 + 2j) + 1j if base.dtype.kind == "c" else places
    for step in a.steps:
        places = step.get(places)
    return np.concatenate([places.real, places.imag], None) if places.dtype.kind == "c" else places


@implements(np.shares_memory, np.may_share_memory, role="handles")
def shares_memory(a: UserArray, b: UserArray, max_work: int | None = None) -> bool:
    if a is not b and any(type(x) is TracedArray and x.storage.live_aliases() for x in (a, b)):
        raise refuse("asks whether arrays share memory, which depends on a traced branch or on a loop's iterations")
    if type(a) is not TracedArray or type(b) is not TracedArray or a.storage is not b.storage or a.scalar:
        return False
    return bool(np.isin(_addresses(a), _addresses(b)).any())
