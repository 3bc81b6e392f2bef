"""Functions that write into their first argument, and ``x.flat``."""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from flatgrad.ad.core import is_weak
from flatgrad.ad.core.dispatch import implements
from flatgrad.ad.core.shapes import reshaped
from flatgrad.ad.core.types import ArrayLike, Casting, Index, UserArray, Value
from flatgrad.ad.numpy.functions.indexing import Selection, taken
from flatgrad.ad.numpy.functions.selection import confined, index_along
from flatgrad.ad.numpy.functions.ufuncs import promoted
from flatgrad.ad.numpy.handle import TracedArray, ViewStep, deliver, fitted, plain_write, unwrap
from flatgrad.ad.numpy.values import asvalue, holds_traced, truth

T = TypeVar("T")


def plain_only(values: tuple[T, ...]) -> tuple[T, ...]:
    """Return the operands of a write into a plain array, or raise if any is traced."""
    if holds_traced(values):
        raise plain_write()
    return values


def assign(a: UserArray, index: Any, new: ArrayLike) -> None:
    """``a[index] = new`` on a user's array, with an index and a new part that are values."""
    if type(a) is not TracedArray:
        plain_only((index, new))
    a[index] = new


def _cycled(values: Value, count: int) -> Value:
    return values.reshape(()) if values.size == 1 else np.resize(values, count)


def flat_view(a: UserArray) -> Any:
    """The elements in C order, as a view even where strides could not give one."""
    if type(a) is not TracedArray:
        return a.flat
    shape, flat = a.shape, (a.size,)
    return a.through(
        ViewStep(lambda x: reshaped(x, flat), lambda whole, part, inplace: reshaped(part, shape)), flat, (1,)
    )


class FlatIterator:
    """``x.flat``: reads give copies, and a write repeats its values as far as they are needed."""

    def __init__(self, base: TracedArray) -> None:
        self.base, self._elements, self.index = base, flat_view(base), 0

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Iterator[UserArray]:
        return self

    def __next__(self) -> UserArray:
        if self.index == len(self):
            raise StopIteration
        self.index += 1
        return self._elements[self.index - 1]

    def __getitem__(self, index: Index) -> UserArray:
        return self._elements[index].copy()

    def __setitem__(self, index: Index, new: ArrayLike) -> None:
        new = asvalue(unwrap(new))
        if new.size > 1:
            shape = Selection(self._elements.shape, unwrap(index)).shape
            new = _cycled(new, int(np.prod(shape))).reshape(shape)
        if new.size:
            self._elements[index] = new

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return self.copy().__array__(dtype, copy=True)

    def copy(self) -> UserArray:
        return self._elements.copy()


implements("flat", role="handles")(FlatIterator)


@implements(np.copyto, role="handles")
def copyto(dst: UserArray, src: ArrayLike, casting: Casting = "same_kind", where: ArrayLike = True) -> None:
    new = unwrap(src)
    new = new if dst.dtype == object or not is_weak(new) else promoted(new, dst.dtype.type(0))[0]
    deliver(fitted(new, dst.shape, asvalue(new).dtype), dst, where, casting)


@implements(np.put, role="handles")
def put(a: UserArray, ind: ArrayLike, v: ArrayLike, mode: str = "raise") -> None:
    positions, v = confined(unwrap(ind), a.size, mode).ravel(), asvalue(unwrap(v))
    if v.size:
        assign(flat_view(a), positions, _cycled(v, positions.size))


@implements(np.put_along_axis, role="handles")
def put_along_axis(arr: UserArray, indices: ArrayLike, values: ArrayLike, axis: int | None) -> None:
    indices = asvalue(unwrap(indices))
    if axis is None:
        assign(flat_view(arr), index_along((arr.size,), indices, 0)[0], unwrap(values))
    else:
        assign(arr, index_along(arr.shape, indices, normalize_axis_index(axis, arr.ndim)), unwrap(values))


def _mask_of(a: UserArray, mask: ArrayLike) -> Value:
    mask = truth(unwrap(mask))
    if mask.size != a.size:
        raise ValueError("mask and data must be the same size")
    return mask.reshape(a.shape)


@implements(np.putmask, role="handles")
def putmask(a: UserArray, mask: ArrayLike, values: ArrayLike) -> None:
    values = asvalue(unwrap(values))
    if values.size:
        deliver(np.resize(values, a.shape), a, _mask_of(a, mask), "unsafe")


@implements(np.place, role="handles")
def place(arr: UserArray, mask: ArrayLike, vals: ArrayLike) -> None:
    mask, values = _mask_of(arr, mask), asvalue(unwrap(vals)).ravel()
    if values.size:
        deliver(taken(values, (np.cumsum(mask) - 1) % values.size).reshape(arr.shape), arr, mask, "unsafe")
    elif mask.any():
        raise ValueError("Cannot insert from an empty array!")


@implements(np.fill_diagonal, role="handles")
def fill_diagonal(a: UserArray, val: ArrayLike, wrap: bool = False) -> None:
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ValueError(f"fill_diagonal needs a matrix, or more axes of one length, found shape {a.shape}")
    width = a.shape[1]
    a.flat[: None if wrap else width**a.ndim : sum(width**i for i in range(a.ndim))] = val
