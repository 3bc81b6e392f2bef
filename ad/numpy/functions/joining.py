"""Functions that build a new array from copies of others: stacking, repeating, rolling, inserting."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from flatgrad.ad.core import Shape, concrete
from flatgrad.ad.core.dispatch import implements
from flatgrad.ad.core.shapes import broadcasted, moveaxis, reshaped
from flatgrad.ad.core.types import ArrayLike, AxisLike, Casting, DTypeLike, ShapeLike, Value
from flatgrad.ad.numpy.functions.indexing import along, taken
from flatgrad.ad.numpy.functions.shapes import as_shape, concatenate
from flatgrad.ad.numpy.handle import fitted
from flatgrad.ad.numpy.values import asvalue


def with_rank(a: Value, rank: int) -> Value:
    """``a`` with leading axes of length one, up to this rank."""
    return reshaped(a, (1,) * (rank - a.ndim) + a.shape)


def on_axis(a: ArrayLike, axis: int | None) -> tuple[Value, int]:
    """An array and a valid axis of it; ``axis=None`` means the flattened array."""
    a = asvalue(a)
    if axis is None or not a.ndim:
        a, axis = reshaped(a, (a.size,)), axis or 0
    return a, normalize_axis_index(axis, a.ndim)


@implements(np.hstack)
def hstack(tup: Iterable[ArrayLike], *, dtype: DTypeLike | None = None, casting: Casting = "same_kind") -> Value:
    parts = [with_rank(asvalue(a), 1) for a in tup]
    return concatenate(parts, int(parts[0].ndim > 1), dtype=dtype, casting=casting)


@implements(np.vstack)
def vstack(tup: Iterable[ArrayLike], *, dtype: DTypeLike | None = None, casting: Casting = "same_kind") -> Value:
    return concatenate([with_rank(asvalue(a), 2) for a in tup], 0, dtype=dtype, casting=casting)


@implements(np.dstack)
def dstack(tup: Iterable[ArrayLike]) -> Value:
    return concatenate([np.atleast_3d(asvalue(a)) for a in tup], 2)


@implements(np.column_stack)
def column_stack(tup: Iterable[ArrayLike]) -> Value:
    return concatenate([a if a.ndim > 1 else reshaped(a, (a.size, 1)) for a in map(asvalue, tup)], 1)


@implements(np.append)
def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Value:
    return concatenate([asvalue(arr), asvalue(values)], axis)


def _nesting(blocks: ArrayLike) -> tuple[int, int]:
    """The depth of the lists in ``blocks``, and the highest rank of the arrays in them."""
    if isinstance(blocks, tuple):
        raise TypeError("block arranges arrays in lists, not in tuples")
    if not isinstance(blocks, list):
        return 0, np.ndim(blocks)
    found = [_nesting(block) for block in blocks]
    if len({depth for depth, _ in found}) != 1:
        raise ValueError("the lists given to block must be equally deep, and not empty")
    return found[0][0] + 1, max(rank for _, rank in found)


@implements(np.block)
def block(arrays: ArrayLike) -> Value:
    depth, rank = _nesting(arrays)

    def join(blocks: Any, left: int) -> Value:
        if not left:
            return with_rank(asvalue(blocks), max(depth, rank))
        return concatenate([join(part, left - 1) for part in blocks], -left)

    return join(arrays, depth)


def _repeated(a: Value, outer: Shape, inner: Shape) -> Value:
    """Tile each axis ``outer`` times, and repeat each element along it ``inner`` times."""
    lengths = list(zip(outer, a.shape, inner, strict=True))
    spread = [(n, i == 1) for three in lengths for i, n in enumerate(three) if n != 1]
    source = reshaped(a, tuple(n if own else 1 for n, own in spread))
    return reshaped(broadcasted(source, tuple(n for n, _ in spread)), tuple(map(math.prod, lengths)))


def _counts(counts: ShapeLike) -> Shape:
    counts = as_shape(counts)
    if any(count < 0 for count in counts):
        raise ValueError("negative dimensions are not allowed")
    return counts


@implements(np.tile)
def tile(A: ArrayLike, reps: ShapeLike) -> Value:
    counts = _counts(reps)
    a = with_rank(asvalue(A), len(counts))
    return _repeated(a, (1,) * (a.ndim - len(counts)) + counts, (1,) * a.ndim)


@implements(np.repeat)
def repeat(a: ArrayLike, repeats: ArrayLike, axis: int | None = None) -> Value:
    (a, axis), repeats = on_axis(a, axis), concrete(asvalue(repeats))
    if repeats.size != 1:
        return a[along(axis, np.repeat(np.arange(a.shape[axis]), repeats))]
    (count,) = _counts(repeats.item())
    return _repeated(a, (1,) * a.ndim, tuple(count if i == axis else 1 for i in range(a.ndim)))


@implements(np.resize)
def resize(a: ArrayLike, new_shape: ShapeLike) -> Value:
    flat, shape = asvalue(a).ravel(), _counts(new_shape)
    if not flat.size:
        return np.zeros(shape, flat.dtype)
    return tile(flat, -(-math.prod(shape) // flat.size))[: math.prod(shape)].reshape(shape)


@implements(np.roll)
def roll(a: ArrayLike, shift: ArrayLike, axis: AxisLike = None) -> Value:
    a = asvalue(a)
    if axis is None:
        return roll(a.ravel(), shift, 0).reshape(a.shape)
    axes = np.array(normalize_axis_tuple(axis, a.ndim, allow_duplicate=True))
    shifts = asvalue(shift).astype(np.int64)
    shape = np.broadcast_shapes(axes.shape, shifts.shape)
    for by, i in zip(np.broadcast_to(shifts, shape), np.broadcast_to(axes, shape), strict=True):
        length = a.shape[i]
        if length and isinstance(by, np.generic):
            cut = -int(by) % length
            a = concatenate([a[along(i, slice(cut, None))], a[along(i, slice(cut))]], i) if cut else a
        elif length:
            a = taken(a, along(i, (np.arange(length) - by) % length))
    return a


def _positions(obj: ArrayLike) -> Value | slice | list[int]:
    return obj if isinstance(obj, slice) else concrete(asvalue(obj)) if np.size(obj) else []


@implements(np.delete)
def delete(arr: ArrayLike, obj: ArrayLike, axis: int | None = None) -> Value:
    a, axis = on_axis(arr, axis)
    return a[along(axis, np.delete(np.arange(a.shape[axis]), _positions(obj)))]


@implements(np.insert)
def insert(arr: ArrayLike, obj: ArrayLike, values: ArrayLike, axis: int | None = None) -> Value:
    (a, axis), positions = on_axis(arr, axis), _positions(obj)
    length, new = a.shape[axis], with_rank(asvalue(values), a.ndim)
    places = np.arange(length)[positions] if isinstance(positions, slice) else np.asarray(positions)
    count = operator.index(places.sum()) if places.dtype == bool else places.size
    if count == 1:  # one position may receive any number of rows
        new = new if places.ndim else moveaxis(new, 0, axis)
        count = new.shape[axis]
    new = fitted(new, (*a.shape[:axis], count, *a.shape[axis + 1 :]), a.dtype)
    order = np.insert(np.arange(length), positions, length + np.arange(count))
    return concatenate([a, new], axis)[along(axis, order)]
