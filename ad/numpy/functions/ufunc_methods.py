"""``reduce``, ``accumulate``, ``reduceat``, ``outer`` and ``at``, for every ufunc; and ``apply_along_axis``."""

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from flatgrad.ad.core import concrete, is_concrete
from flatgrad.ad.core.dispatch import REGISTRY, implements
from flatgrad.ad.core.layout import contiguous
from flatgrad.ad.core.shapes import broadcasted, keep_axes, moveaxis
from flatgrad.ad.core.types import Array, ArrayLike, AxisLike, DTypeLike, UserArray, Value
from flatgrad.ad.numpy.flow import fori_loop, scan
from flatgrad.ad.numpy.functions.indexing import Selection, along, replaced, taken
from flatgrad.ad.numpy.functions.reductions import reduced_axes
from flatgrad.ad.numpy.functions.ufuncs import as_dtype
from flatgrad.ad.numpy.functions.writes import flat_view, plain_only
from flatgrad.ad.numpy.handle import TracedArray, fitted, unwrap, wrap
from flatgrad.ad.numpy.values import asvalue, truth
from flatgrad.ad.primitives.control.batching import batch_flat

_NAMED: dict[np.ufunc, Callable[..., Value]] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
}


def _is_reorderable(ufunc: np.ufunc) -> bool:
    return ufunc.identity is not None or ufunc in (np.maximum, np.minimum, np.fmax, np.fmin)


def _operand(ufunc: np.ufunc, array: ArrayLike, dtype: DTypeLike | None) -> Value:
    """The array in the dtype in which NumPy reduces it."""
    array = asvalue(array)
    return as_dtype(array, ufunc.accumulate(np.ones(1, array.dtype), dtype=dtype).dtype)


def _pairwise(ufunc: np.ufunc, rows: Value) -> Value:
    while len(rows) > 1:
        half = len(rows) // 2
        rows = np.concatenate([ufunc(rows[:half], rows[half : 2 * half]), rows[2 * half :]])
    return rows[0]


def _sequential(ufunc: np.ufunc, rows: Value, keep: Value) -> Value:
    """Accumulate over the rows sequentially, skipping the elements where ``keep`` is false."""

    def step(total: ArrayLike, row: Value) -> tuple[ArrayLike, Array]:
        total = np.where(row[1], ufunc(total, row[0]), total)
        return total, total

    if len(rows) < 2:
        return rows
    rest = scan(step, wrap(rows[0]), wrap((rows[1:], broadcasted(keep, rows[1:].shape))))[1]
    return np.concatenate([rows[:1], asvalue(unwrap(rest))])


@implements("ufunc.reduce")
def reduce(
    ufunc: np.ufunc,
    array: ArrayLike,
    axis: AxisLike = 0,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike = True,
) -> Value:
    a = _operand(ufunc, array, dtype)
    if ufunc in _NAMED:
        options = {} if initial is None else {"initial": initial}
        ours = REGISTRY[_NAMED[ufunc]].function  # NumPy's would dispatch back here if only the mask is traced
        return as_dtype(ours(a, axis, keepdims=keepdims, where=where, **options), a.dtype)
    axes, start = reduced_axes(axis, a.ndim), ufunc.identity if initial is None else initial
    count, shape = math.prod(a.shape[i] for i in axes), tuple(n for i, n in enumerate(a.shape) if i not in axes)
    if len(axes) > 1 and not _is_reorderable(ufunc):
        raise ValueError(f"reduction operation '{ufunc.__name__}' is not reorderable, so it takes one axis only")
    if start is None and (not count or where is not True):
        raise ValueError(f"{ufunc.__name__} has no identity, so an empty or masked reduction needs 'initial'")

    def as_rows(x: Value) -> Value:
        return moveaxis(np.broadcast_to(x, a.shape), axes, range(len(axes))).reshape(count, *shape)

    rows, keep = as_rows(a), np.True_ if where is True else as_rows(truth(where))
    if start is not None:
        rows = np.concatenate([broadcasted(as_dtype(asvalue(start), a.dtype), (1, *shape)), rows])
    result = _pairwise(ufunc, rows) if _is_reorderable(ufunc) and where is True else _sequential(ufunc, rows, keep)[-1]
    return keep_axes(result, a.shape, axes) if keepdims else result


@implements("ufunc.accumulate")
def accumulate(ufunc: np.ufunc, array: ArrayLike, axis: int = 0, dtype: DTypeLike | None = None) -> Value:
    return moveaxis(_sequential(ufunc, moveaxis(_operand(ufunc, array, dtype), axis, 0), asvalue(True)), 0, axis)


@implements("ufunc.reduceat")
def reduceat(
    ufunc: np.ufunc, array: ArrayLike, indices: ArrayLike, axis: int = 0, dtype: DTypeLike | None = None
) -> Value:
    a, starts = _operand(ufunc, array, dtype), concrete(asvalue(indices)).astype(np.int64)
    axis = normalize_axis_index(axis, a.ndim)
    if ((starts < 0) | (starts >= a.shape[axis])).any():
        raise IndexError(f"an index is out of bounds in {ufunc.__name__}.reduceat [0, {a.shape[axis]})")
    counts = np.maximum(np.diff(starts, append=a.shape[axis]) - 1, 0)  # of the elements after a segment's first
    segments = np.repeat(np.arange(len(starts)), counts)
    sources = np.arange(len(segments)) + (starts + 1 - np.cumsum(counts) + counts)[segments]
    result = wrap(a[along(axis, starts)], always=True)
    ufunc.at(result, along(axis, segments), wrap(a[along(axis, sources)]))
    return asvalue(result)


@implements("ufunc.outer")
def outer(ufunc: np.ufunc, A: ArrayLike, B: ArrayLike, **kwargs: object) -> Value:
    a, b = asvalue(A), asvalue(B)
    return ufunc(a.reshape(a.shape + (1,) * b.ndim), b, **kwargs)


def _merged(ufunc: np.ufunc, places: np.ndarray, values: Value) -> tuple[np.ndarray, Value]:
    """Combine the values of duplicate indices by pairwise reduction, so that each index occurs once."""
    order = np.argsort(places, kind="stable")
    places, values = places[order], values[order]
    while (repeats := places[1:] == places[:-1]).any():
        heads = (np.arange(len(places)) - np.searchsorted(places, places)) % 2 == 0
        pairs = np.flatnonzero(heads[:-1] & repeats)
        places, values = places[heads], replaced(values, pairs, ufunc(values[pairs], values[pairs + 1]))[heads]
    return places, values


def _adding_at(ufunc: np.ufunc) -> None:
    @implements(f"{ufunc.__name__}.at", role="handles")
    def add_at(a: UserArray, indices: ArrayLike, b: ArrayLike) -> None:
        new = asvalue(unwrap(b))
        if type(a) is not TracedArray or not np.can_cast(new.dtype, a.dtype, "same_kind") or a.dtype == bool:
            return at(ufunc, a, indices, b)
        selection = Selection(a.shape, unwrap(indices))
        new = fitted(new, selection.shape, a.dtype)
        a.write(selection.step(add=True), new if ufunc is np.add else -new)


_adding_at(np.add)
_adding_at(np.subtract)


@implements("ufunc.at", role="handles")
def at(ufunc: np.ufunc, a: UserArray, indices: ArrayLike, *b: ArrayLike) -> None:
    """Apply the ufunc once for each occurrence of an index, in order."""
    if type(a) is not TracedArray:
        return ufunc.at(a, *plain_only(unwrap((indices, *b))))
    selection = Selection(a.shape, unwrap(indices))
    places = asvalue(np.int64(0))
    for line, stride in zip(np.indices(a.shape, sparse=True), contiguous(a.shape), strict=True):
        places = places + stride * selection.get(np.broadcast_to(line, a.shape))
    places = broadcasted(places, selection.shape).ravel()
    others: list[Value] = [fitted(other, selection.shape, other.dtype).ravel() for other in map(asvalue, unwrap(b))]

    def apply(chosen: Value | slice, flat: UserArray) -> UserArray:
        index = wrap(taken(places, unwrap(chosen)))
        flat[index] = ufunc(flat[index], *(wrap(taken(other, unwrap(chosen))) for other in others))
        return flat

    if is_concrete(places) and _is_reorderable(ufunc) and np.can_cast(others[0].dtype, a.dtype):
        places, others[0] = _merged(ufunc, concrete(places), as_dtype(others[0], a.dtype))
    if is_concrete(places) and len(np.unique(concrete(places))) == len(places):
        apply(slice(None), flat_view(a))
    elif places.size:
        a[...] = fori_loop(0, places.size, apply, flat_view(a).copy()).reshape(a.shape)


@implements(np.apply_along_axis, role="handles")
def apply_along_axis(
    func1d: Callable[..., ArrayLike], axis: int, arr: Array, *args: ArrayLike, **kwargs: object
) -> Array:
    """Loop over the rows if their values are concrete, and otherwise batch the function over them."""
    axis, moved = normalize_axis_index(axis, arr.ndim), moveaxis(arr, axis, -1)
    others = moved.shape[:-1]
    if 0 in others:
        raise ValueError("Cannot apply_along_axis when any iteration dimensions are 0")

    def on_row(row: ArrayLike) -> Value:
        return asvalue(unwrap(func1d(row, *args, **kwargs)))

    rows = asvalue(moved).reshape(math.prod(others), arr.shape[axis])
    if is_concrete(rows):
        found = [on_row(moved[index]) for index in np.ndindex(others)]
        results: Value = np.stack(found, dtype=found[0].dtype, casting="unsafe")
    else:
        results = batch_flat(lambda row: [on_row(wrap(row))], [rows], [True])[0][0]
    rank = results.ndim - 1
    return wrap(moveaxis(results.reshape(others + results.shape[1:]), range(-rank, 0), range(axis, axis + rank)))
