"""Functions that pick elements: by position, by condition, or by their place in a matrix."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import ArrayType, Shape, concrete, zeros
from flatgrad.ad.core.dispatch import implements
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.types import Array, ArrayLike, DTypeLike, Scalar, ShapeLike, UserArray, Value
from flatgrad.ad.numpy.functions.indexing import along, replaced, taken
from flatgrad.ad.numpy.functions.joining import on_axis
from flatgrad.ad.numpy.functions.shapes import as_shape, derived
from flatgrad.ad.numpy.functions.ufuncs import promoted
from flatgrad.ad.numpy.handle import unwrap, wrap
from flatgrad.ad.numpy.values import asvalue, truth
from flatgrad.ad.primitives.effects import in_batch, require


def confined(indices: ArrayLike, length: int, mode: str) -> Value:
    """Integer indices, with those outside an axis wrapped or clipped if ``mode`` says so."""
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be one of 'clip', 'raise', or 'wrap' (got {mode!r})")
    indices = asvalue(indices)
    indices = indices.astype(np.int64, casting="same_kind" if indices.size else "unsafe")
    return indices if mode == "raise" else indices % max(length, 1) if mode == "wrap" else indices.clip(0, length - 1)


def _require_within(indices: Value, length: int, message: str) -> None:
    require((indices >= 0) & (indices < length), lambda batch_index: ValueError(message + in_batch(batch_index)))


@implements(np.take)
def take(a: ArrayLike, indices: ArrayLike, axis: int | None = None, *, mode: str = "raise") -> Value:
    a, axis = on_axis(a, axis)
    indices = confined(indices, a.shape[axis], mode)
    if not a.size and 0 in (shape := a.shape[:axis] + indices.shape + a.shape[axis + 1 :]):
        return zeros(ArrayType(shape, a.dtype))  # unlike indexing, take does not check an empty axis here
    return taken(a, along(axis, indices))


def index_along(shape: Shape, indices: Value, axis: int) -> tuple[Value, ...]:
    """The index that takes ``indices`` on one axis, and on each of the others the position of the entry."""
    if indices.ndim != len(shape):
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    if indices.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    return tuple(indices if i == axis else grid for i, grid in enumerate(np.indices(shape, sparse=True)))


@implements(np.take_along_axis)
def take_along_axis(arr: ArrayLike, indices: ArrayLike, axis: int | None = -1) -> Value:
    a, axis = on_axis(arr, axis)
    return taken(a, index_along(a.shape, asvalue(indices), axis))


@implements(np.compress)
def compress(condition: ArrayLike, a: ArrayLike, axis: int | None = None) -> Value:
    if np.ndim(condition) != 1:
        raise ValueError("condition must be a 1-d array")
    return take(a, np.flatnonzero(condition), axis)


implements(np.extract)(lambda condition, arr: take(arr, np.flatnonzero(condition)))
implements(np.nonzero)(lambda a: np.nonzero(concrete(truth(a))))
implements(np.flatnonzero)(lambda a: np.flatnonzero(concrete(truth(a))))
implements(np.argwhere)(lambda a: np.argwhere(concrete(truth(a))))
implements(np.count_nonzero)(lambda a, axis=None, *, keepdims=False: truth(a).sum(axis, keepdims=keepdims))


@implements(np.isin)
def isin(
    element: ArrayLike,
    test_elements: ArrayLike,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: str | None = None,
) -> Value:
    element, known = promoted(asvalue(element), asvalue(test_elements).ravel())
    if not known.size:
        return np.full(element.shape, invert)
    known = np.sort(known)
    return (take(known, np.searchsorted(known, element), mode="clip") == element) != bool(invert)


@implements(np.choose)
def choose(a: ArrayLike, choices: Sequence[ArrayLike], *, mode: str = "raise") -> Value:
    index, options = confined(a, len(choices), mode), promoted(*choices)
    _require_within(index, len(options), "invalid entry in choice array")
    return select([index == i for i in range(len(options))], options, options[0])


@implements(np.select)
def select(condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0) -> Value:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError("select needs as many choices as conditions, and at least one")
    *choices, result = promoted(*choicelist, default)
    for condition, choice in reversed(list(zip(map(asvalue, condlist), choices, strict=True))):
        if condition.dtype != bool:
            raise TypeError(f"the conditions of select must be boolean, not {condition.dtype}")
        result = np.where(condition, choice, result)
    return result


@implements(np.unravel_index)
def unravel_index(indices: ArrayLike, shape: ShapeLike, order: str = "C") -> tuple[Value, ...]:
    lengths, left, digits = as_shape(shape), confined(indices, 0, "raise"), []
    _require_within(left, int(np.prod(lengths)), f"an index is out of bounds for an array of shape {lengths}")
    for length in lengths if order == "F" else lengths[::-1]:
        left, digit = np.divmod(left, length)
        digits.append(digit)
    return tuple(digits if order == "F" else digits[::-1])


@implements(np.ravel_multi_index)
def ravel_multi_index(
    multi_index: Sequence[ArrayLike], dims: ShapeLike, mode: str | Sequence[str] = "raise", order: str = "C"
) -> Value | np.int64:
    modes = [mode] * len(multi_index) if isinstance(mode, str) else mode
    axes = list(zip(np.broadcast_arrays(*map(asvalue, multi_index)), as_shape(dims), modes, strict=True))
    position: Value | np.int64 = np.int64(0)
    for index, length, own_mode in axes[::-1] if order == "F" else axes:
        digit = confined(index, length, own_mode)
        _require_within(digit, length, "invalid entry in coordinates array")
        position = position * length + digit
    return position


@implements(np.diagflat)
def diagflat(v: ArrayLike, k: int = 0) -> Value:
    v = asvalue(v).ravel()
    size, steps = len(v) + abs(k), np.arange(len(v))
    return replaced(zeros(ArrayType((size, size), v.dtype)), (steps + max(-k, 0), steps + max(k, 0)), v)


@implements(np.diag, role="handles")
def diag(v: UserArray, k: int = 0) -> UserArray:
    if v.ndim not in (1, 2):
        raise ValueError("Input must be 1- or 2-d.")
    return np.diagonal(v, k) if v.ndim == 2 else derived(v, lambda value: diagflat(value, k))


@implements(np.trace)
def trace(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None) -> Value:
    return np.diagonal(asvalue(a), offset, axis1, axis2).sum(-1, dtype)


@implements(np.tril)
def tril(m: Value, k: int = 0) -> Value:
    return np.where(_below(m, k), m, m.dtype.type(0))


@implements(np.triu)
def triu(m: Value, k: int = 0) -> Value:
    return np.where(_below(m, k - 1), m.dtype.type(0), m)


def _below(m: Value, k: Scalar) -> Value:
    return np.arange(m.shape[-2:][0])[:, None] + k >= np.arange(m.shape[-1])


def _of_shape_only(function: Callable[..., object]) -> None:
    implements(function)(lambda arr, *args, **kwargs: function(zeros(ArrayType(arr.shape, arr.dtype)), *args, **kwargs))


for _function in (np.diag_indices_from, np.tril_indices_from, np.triu_indices_from):
    _of_shape_only(_function)


@implements(np.ix_, role="handles")
def ix(*args: ArrayLike) -> tuple[Array, ...]:
    """Numeric array arguments give views, as in NumPy."""

    def line(a: Any) -> Array:
        if np.ndim(a) != 1:
            raise ValueError("Cross index must be 1 dimensional")
        if getattr(a, "dtype", None) is not None and dtype_kind(a.dtype) in "iufc":
            return a
        value = asvalue(unwrap(a))
        return wrap(np.flatnonzero(value) if value.dtype == bool or not value.size else value)

    return tuple(line(a).reshape([-1 if i == j else 1 for j in range(len(args))]) for i, a in enumerate(args))
