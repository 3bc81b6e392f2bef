"""Primitives that read and write parts of an array: slice and update at static positions, gather and scatter at dynamic
ones.

A caller that holds the only reference to the array may pass ``inplace=True`` to the writes.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flatgrad.ad.core import ArrayType, Primitive, Tracer, or_zeros, state, type_of, zeros
from flatgrad.ad.core.dtypes import is_half, widened
from flatgrad.ad.core.shapes import (
    Linear,
    batch_size,
    broadcasted,
    concatenate,
    copy,
    reshaped,
    shifted,
    transposed,
    with_batch,
    with_element_rank,
)
from flatgrad.ad.core.tape import Patch
from flatgrad.ad.core.types import Flags, JvpResult, Shape, Value, Values
from flatgrad.ad.primitives.elementwise import where

_MAX_RUNS, _LONG_RUN = 9, 512  # a gather becomes slices if it has this few runs, averaging this many elements
_Parts = list[Value | Patch | None]  # a cotangent for each operand
Region = tuple[int | range, ...]  # one entry per axis, within bounds; an integer drops its axis


def region_shape(region: Region) -> Shape:
    return tuple(len(part) for part in region if isinstance(part, range))


def as_index(region: Region) -> tuple[int | slice, ...]:
    return tuple(
        part if type(part) is not range else slice(part.start, part.stop if part.stop >= 0 else None, part.step)
        for part in region
    )


def _writable(x: np.ndarray, inplace: bool) -> np.ndarray:
    return np.array(x) if isinstance(x, np.generic) else x if inplace else x.copy()


class Slice(Linear):
    name = "slice"
    cheap = view = True

    def evaluate(self, x: np.ndarray, region: Region) -> np.ndarray:
        return x[as_index(region)]

    def infer(self, x: ArrayType, region: Region) -> ArrayType:
        return ArrayType(region_shape(region), x.dtype)

    def transpose(self, g: Value, x: ArrayType, region: Region) -> Patch:
        return Patch(x, lambda total, inplace: update(total, g, region=region, add=True, inplace=inplace))

    def batch(self, args: Values, batched: Flags, region: Region) -> Value:
        return self(args[0], region=(range(args[0].shape[0]), *region))


class _Write(Primitive):
    """``(x, new, *indices)``: ``x`` with a part replaced by ``new``, or with ``new`` added to that part."""

    def read(self, *args: Any, **place: Any) -> Value:
        """The part of an array that the write touches."""
        raise NotImplementedError

    def infer(self, x: ArrayType, *rest: ArrayType, **params: object) -> ArrayType:
        return x

    def jvp(self, args: Values, tangents: Values, inplace: bool = False, **params: object) -> JvpResult:
        (x, new, *indices), (tx, tnew, *_) = args, tangents
        tangent = self(or_zeros(tx, x), or_zeros(tnew, new), *indices, inplace=inplace and tx is not None, **params)
        return self(*args, inplace=inplace, **params), tangent

    def vjp(
        self, args: Values, active: Flags, add: bool, inplace: bool = False, **place: object
    ) -> tuple[Value, Callable[[Value], _Parts]]:
        x, new, indices = type_of(args[0]), type_of(args[1]), args[2:]

        def rest(g: Value, inplace: bool) -> Value:
            if add:
                return g if inplace else copy(g)
            return self(g, zeros(new), *indices, add=False, inplace=inplace, **place)

        def pullback(g: Value) -> _Parts:
            part = self.read(g, indices, add, **place) if active[1] else None
            return [Patch(x, rest, of_result=True), part, *[None] * len(indices)]

        return self(*args, add=add, inplace=inplace, **place), pullback


class Update(_Write):
    name = "update"

    def evaluate(self, x: np.ndarray, new: np.ndarray, region: Region, add: bool, inplace: bool = False) -> np.ndarray:
        x = _writable(x, inplace)
        if add:
            x[as_index(region)] += new
        else:
            x[as_index(region)] = new
        return x

    def read(self, g: Value, indices: Values, add: bool, region: Region) -> Value:
        return copy(slice_(g, region=region))

    def batch(self, args: Values, batched: Flags, region: Region, add: bool, inplace: bool = False) -> Value:
        size = batch_size(args, batched)
        x, new = (with_batch(a, flag, size) for a, flag in zip(args, batched, strict=True))
        return self(x, new, region=(range(size), *region), add=add, inplace=inplace and batched[0])


def _leading(x: np.ndarray, axes: Shape) -> np.ndarray:
    """A view of ``x`` with these axes first."""
    if axes == tuple(range(len(axes))):
        return x
    return x.transpose([*axes, *(axis for axis in range(x.ndim) if axis not in axes)])


def _batch_indices(indices: Values, batched: Flags, size: int) -> tuple[list[Value], Value]:
    """The indices, each with a batch axis, and an extra index array that selects the batch element."""
    indices = [with_batch(i, flag, size) for i, flag in zip(indices, batched, strict=True)]
    shape = indices[0].shape
    return indices, broadcasted(with_element_rank(np.arange(size), len(shape) - 1), shape)


def _runs(index: Value, shape: Shape, axis: int) -> list[range] | None:
    if isinstance(index, Tracer) or index.ndim != 1 or len(index) * math.prod(shape) < _LONG_RUN * max(shape[axis], 1):
        return None
    starts = np.flatnonzero(np.diff(index, prepend=-2) != 1).tolist()
    is_few = len(starts) <= min(_MAX_RUNS, len(index) * math.prod(shape) // max(shape[axis] * _LONG_RUN, 1))
    if not is_few or index.min() < 0 or index.max() >= shape[axis]:
        return None
    return [range(int(index[a]), int(index[a]) + b - a) for a, b in itertools.pairwise([*starts, len(index)])]


class Gather(Primitive):
    """``(x, *indices)``: advanced indexing along ``axes``.

    The indices are int64, of one shape and within bounds. The result has their shape, followed by the other axes of
    ``x``.
    """

    name = "gather"
    cheap = True

    def __call__(self, x: Value, *indices: Value, axes: Shape) -> Value:  # type: ignore[override]
        """When recording, constant indices that form a few long runs become slices, which fuse with their
        neighbours."""
        is_recorded = state.stage is not None and isinstance(x, Tracer) and len(indices) == 1
        if not is_recorded or not (runs := _runs(indices[0], x.shape, axes[0])):
            return super().__call__(x, *indices, axes=axes)
        (axis,), whole = axes, list(map(range, x.shape))
        parts = [slice_(x, region=(*whole[:axis], run, *whole[axis + 1 :])) for run in runs]
        joined = concatenate(*parts, axis=axis) if len(parts) > 1 else parts[0]
        return transposed(joined, [axis, *range(axis), *range(axis + 1, x.ndim)])

    def evaluate(self, x: np.ndarray, *indices: np.ndarray, axes: Shape) -> np.ndarray:
        picked = _leading(x, axes)[indices]
        return picked.copy() if picked.shape and not indices[0].shape else picked

    def infer(self, x: ArrayType, *indices: ArrayType, axes: Shape) -> ArrayType:
        return ArrayType(indices[0].shape + tuple(n for i, n in enumerate(x.shape) if i not in axes), x.dtype)

    def jvp(self, args: Values, tangents: Values, axes: Shape) -> JvpResult:
        return self(*args, axes=axes), self(tangents[0], *args[1:], axes=axes)

    def vjp(self, args: Values, active: Flags, axes: Shape) -> tuple[Value, Callable[[Value], _Parts]]:
        x, indices = type_of(args[0]), args[1:]

        def pullback(g: Value) -> _Parts:
            def edit(total: Value, inplace: bool) -> Value:
                return scatter(total, g, *indices, axes=axes, add=True, inplace=inplace)

            return [Patch(x, edit), *[None] * len(indices)]

        return self(*args, axes=axes), pullback

    def batch(self, args: Values, batched: Flags, axes: Shape) -> Value:
        x, *indices = args
        if not any(batched[1:]):
            picked, rank = self(x, *indices, axes=shifted(axes)), indices[0].ndim
            return transposed(picked, [rank, *range(rank), *range(rank + 1, picked.ndim)])
        indices, batch_elements = _batch_indices(indices, batched[1:], batch_size(args, batched))
        return (
            self(x, batch_elements, *indices, axes=(0, *shifted(axes))) if batched[0] else self(x, *indices, axes=axes)
        )


class Scatter(_Write):
    """The write that corresponds to Gather.

    For duplicate indices, a scatter-add sums and a scatter-set keeps the last value.
    """

    name = "scatter"

    def evaluate(
        self, x: np.ndarray, new: np.ndarray, *indices: np.ndarray, axes: Shape, add: bool, inplace: bool = False
    ) -> np.ndarray:
        x = _writable(x, inplace)
        if not add:
            _leading(x, axes)[indices] = new
        elif indices[0].shape and is_half(x.dtype):
            x[...] = self.evaluate(widened(x), widened(new), *indices, axes=axes, add=True, inplace=True)
        elif indices[0].shape:
            np.add.at(_leading(x, axes), indices, new)
        else:
            _leading(x, axes)[indices] += new
        return x

    def read(self, g: Value, indices: Values, add: bool, axes: Shape) -> Value:
        part, places = gather(g, *indices, axes=axes), indices[0]
        if add or places.size <= 1:
            return part
        order, leading = np.arange(places.size).reshape(places.shape), tuple(range(len(axes)))
        blank = zeros(ArrayType(tuple(g.shape[axis] for axis in axes), order.dtype))
        if places.size**2 < blank.size:  # for a few writes into a large array, find duplicates pairwise
            later = np.triu(np.ones((places.size, places.size), bool), 1)
            for index in indices:
                later = later & (index.reshape(-1, 1) == index.reshape(-1))
            won = ~np.any(later, axis=1, keepdims=True).reshape(places.shape)
        else:
            won = gather(self(blank, order, *indices, axes=leading, add=False), *indices, axes=leading) == order
        return where(reshaped(won, won.shape + (1,) * (part.ndim - won.ndim)), part, part.dtype.type(0))

    def batch(self, args: Values, batched: Flags, axes: Shape, add: bool, inplace: bool = False) -> Value:
        size, indices = batch_size(args, batched), args[2:]
        x, new = with_batch(args[0], batched[0], size), with_batch(args[1], batched[1], size)
        if any(batched[2:]):
            indices, batch_elements = _batch_indices(indices, batched[2:], size)
            indices, axes = [batch_elements, *indices], (0, *shifted(axes))
        else:
            rank, axes = indices[0].ndim, shifted(axes)
            new = transposed(new, [*range(1, rank + 1), 0, *range(rank + 1, new.ndim)])
        return self(x, new, *indices, axes=axes, add=add, inplace=inplace and batched[0])


slice_, update, gather, scatter = Slice(), Update(), Gather(), Scatter()
