"""Indices that make a length traced: slices with traced ends, traced masks, and arrays of run-time length."""

import contextlib
import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, TypeAlias, TypeGuard, cast

import numpy as np

from flatgrad.ad.core import ArrayType, Tracer, is_concrete, state, zeros
from flatgrad.ad.core.errors import NeedsValueError, user_line
from flatgrad.ad.core.shapes import broadcasted, inverse, reshaped, transposed
from flatgrad.ad.core.types import Shape, UserArray, Value, Values
from flatgrad.ad.numpy.extents.array import TABLE, AnyArray, Dim, RunTimeArray, computed, unsupported
from flatgrad.ad.numpy.extents.lengths import (
    Element,
    as_value,
    bound,
    has_bound,
    is_traced,
    position,
    require_equal,
    sliced,
    step_of,
    sweep,
)
from flatgrad.ad.numpy.extents.stores import store
from flatgrad.ad.numpy.handle import TracedArray, ViewStep, fitted
from flatgrad.ad.numpy.integers import INT64, Fact, Integer, fact_of, integer, same, with_fact, within
from flatgrad.ad.primitives.effects import Guard, in_batch, require
from flatgrad.ad.primitives.elementwise import converted
from flatgrad.ad.primitives.indexing import gather, scatter

Entry: TypeAlias = AnyArray | slice | int | EllipsisType | None  # of an index
_BOOL = np.dtype(bool)


def _is_traced(x: object) -> bool:
    return type(x) is TracedArray and not is_concrete(x.value)


def _is_mask(entry: object) -> TypeGuard[AnyArray]:
    return getattr(entry, "dtype", None) == np.bool_


def _is_dynamic(entry: object) -> bool:
    if type(entry) is slice:
        return _is_traced(entry.start) or _is_traced(entry.stop)
    return type(entry) is RunTimeArray or (_is_traced(entry) and _is_mask(entry) and bool(entry.shape))


def is_run_time(index: object) -> bool:
    """Whether what this index selects has a traced length, or starts at a traced position."""
    return any(map(_is_dynamic, index)) if type(index) is tuple else _is_dynamic(index)


def nonzero(mask: UserArray | RunTimeArray) -> tuple[RunTimeArray, ...]:
    """``np.nonzero`` of a traced mask.

    The result is cached on the mask, so that its uses have provably equal lengths.
    """
    if type(mask) is TracedArray and (kept := getattr(mask.value, "fact", None)) and kept[0] is state.stage:
        return tuple(array.copy() for array in kept[1])
    array = RunTimeArray.of(mask)
    lengths = array.lengths
    sizes = [bound(n) for n in lengths]
    capacity, source = math.prod(sizes), array.writable() if array.ndim > len(array.moving) else None
    narrow = np.dtype(np.int32) if max(sizes, default=0) < 2**31 else INT64
    value = source.value if source is not None else None
    element: Element = (
        array.frozen() if value is None else lambda *at: gather(value, *_source_indices(array, at), axes=_all(value))
    )
    if not capacity:
        return tuple(RunTimeArray.of(np.zeros(0, INT64)) for _ in sizes)
    whole = None if array.moving else converted(array.frozen()(), _BOOL)
    count, *buffers = sweep(lengths, sizes).positions(
        lambda *at: converted(element(*at), _BOOL), whole, capacity, narrow
    )
    count = with_fact(count, Fact.between(0, capacity))

    def positions(buffer: Value, size: int) -> RunTimeArray:
        fact = Fact.between(0, size - 1)
        return computed([count], lambda k: with_fact(converted(gather(buffer, k, axes=(0,)), INT64), fact), [])

    found = tuple(map(positions, buffers, sizes))
    if type(mask) is TracedArray and _is_traced(mask):
        cast(Tracer, mask.value).fact = state.stage, tuple(array.copy() for array in found)
    return found


def _all(value: Value) -> Shape:
    return tuple(range(value.ndim))


def _source_indices(array: RunTimeArray, indices: Values) -> Values:
    """Where in its source an element lies, given an index for every axis, the static ones too."""
    found = dict(array.fixed) | {dim.axis: dim.at(k) for dim, k in zip(array.dims, indices, strict=True)}
    return [as_value(found[axis]) for axis in range(len(found) - (None in found))]  # type: ignore[arg-type]


def _given(index: object) -> list[Entry]:
    return [np.asarray(e) if type(e) is list else e for e in (index if type(index) is tuple else (index,))]


def _has_only_masks(index: object) -> bool:
    """Whether all its arrays are masks, whose positions are within bounds and do not repeat."""
    return all(_is_mask(entry) for entry in _given(index) if getattr(entry, "ndim", 0))


def _entries(index: object, lengths: Sequence[Integer]) -> list[Entry]:
    """Normalise an index to one entry per axis, plus its Nones, with masks converted to positions."""
    given = _given(index)
    used = sum(e.ndim if _is_mask(e) else e is not None and e is not Ellipsis for e in given)
    if used > len(lengths):
        raise IndexError(f"too many indices for array: array is {len(lengths)}-dimensional, but {used} were indexed")
    at = next((i for i, entry in enumerate(given) if entry is Ellipsis), len(given))
    entries: list[Entry] = []
    given[at : at + 1] = [slice(None)] * (len(lengths) - used)
    for entry in given:
        if not _is_mask(entry):
            entries.append(entry)
            continue
        if not entry.ndim:
            unsupported("takes a single truth value as an index of")
        axis = sum(e is not None for e in entries)
        for found, wanted in zip(RunTimeArray.of(entry).lengths, lengths[axis:], strict=False):
            if not is_traced(found) and not is_traced(wanted) and found != wanted:
                raise IndexError(f"a boolean index of length {found} does not match an axis of length {wanted}")
            if not same(found, wanted):
                require_equal(found, wanted)
        entries += nonzero(entry) if _is_dynamic(entry) else np.nonzero(entry)
    return entries


def _view(array: RunTimeArray, index: object) -> tuple[RunTimeArray, bool]:
    """What the index selects, and whether NumPy would give a view of it."""
    entries, safe = _entries(index, array.lengths), _has_only_masks(index)
    dims: list[Dim] = []
    fixed, tables, places = dict(array.fixed), [], []
    remaining = enumerate(array.dims)
    for place, entry in enumerate(entries):
        if entry is None:
            dims.append(Dim(None, 0, 1, 1))
            continue
        axis, dim = next(remaining)
        if type(entry) is slice:
            start, step, length = sliced(entry, dim.length)
            start = dim.at(start)
            if not is_traced(length) and (traced := [n for n in (dim.length, start) if is_traced(n)]):
                length = 0 * traced[0] + length
            dims.append(Dim(dim.axis, start, dim.step * step, length))
            continue
        places.append((place, len(dims)))
        if getattr(entry, "ndim", 0):
            tables.append((axis, dim, RunTimeArray.of(entry)))
        elif (at := dim.at(position(integer(entry), dim.length, axis))) is not None and dim.axis is not None:
            fixed[dim.axis] = at
    if not tables:
        return RunTimeArray(array.source, dims, fixed), True
    if any(table.ndim > 1 for *_, table in tables) or not any(table.moving for *_, table in tables):
        unsupported("takes an index array of fixed shape or of several axes together with")
    if any(table.dtype.kind not in "iu" for *_, table in tables):
        raise IndexError(f"{user_line()}: indices must be integers or booleans")
    length = next(table.moving[0] for *_, table in tables if table.moving)
    spot = places[0][1] if places[-1][0] - places[0][0] == len(places) - 1 else 0
    which = sum(is_traced(dim.length) for dim in dims[:spot])

    def looked_up(axis: int, dim: Dim, element: Element) -> Element:
        def at(*indices: Value) -> Value:
            found = integer(element(indices[which]))
            return as_value(dim.at(found if safe else position(found, dim.length, axis)))

        return at

    fixed |= {dim.axis: looked_up(a, dim, table.aligned([length])) for a, dim, table in tables if dim.axis is not None}
    return RunTimeArray(array.source, [*dims[:spot], Dim(None, 0, 1, length), *dims[spot:]], fixed), False


def _ordinary(view: RunTimeArray) -> UserArray:
    """Convert a view that has no run-time axis left to an ordinary array."""
    if view.memory is None and not view.dims:
        return computed([], view.frozen(), [])
    index = tuple(TracedArray(i) if is_traced(i) else i for i in view.locate([]))  # type: ignore[arg-type]
    part = view.writable()[index]
    return part.transpose(view.static_order()).reshape(view.element_type.shape) if view.dims else part


def _window(part: slice, length: int) -> tuple[Integer, int, int] | None:
    """The start, step and static length of a slice such as ``i:i + 3``.

    None if its length varies, or if the bounds on its ends show that it may be clipped.
    """
    if part.start is None or part.stop is None:
        return None
    start, stop, step = integer(part.start), integer(part.stop), step_of(part)
    span = fact_of(stop).minus(fact_of(start))
    count = len(range(0, span.offset, step))
    if span.terms or not 0 < count <= length:
        return None
    low, high = (start, start + step * (count - 1)) if step > 0 else (stop, start)
    if within(low, 0, math.inf) and within(high, -math.inf, length - 1):
        return start, step, count
    if has_bound(high) and has_bound(-low):
        return None
    line = user_line()

    def error(batch_index: Shape, found: int) -> IndexError:
        window = f"the window of {count} elements from {found}"
        return IndexError(f"{line}: {window} does not fit in an axis of size {length}{in_batch(batch_index)}")

    require(as_value((low >= 0) & (high < length)), Guard(error), as_value(start))
    return start, step, count


def _through_windows(array: TracedArray, index: object) -> UserArray | None:
    """Index by one gather, if every traced slice in the index has a static length. Otherwise return None."""
    given = index if type(index) is tuple else (index,)
    if any(getattr(entry, "ndim", 0) or type(entry) is list or _is_mask(entry) for entry in given):
        return None
    entries = _entries(index, array.shape)
    on_axes = list(enumerate(entry for entry in entries if entry is not None))
    windows = {axis: _window(e, array.shape[axis]) for axis, e in on_axes if type(e) is slice and _is_dynamic(e)}
    if None in windows.values():
        return None
    counts = tuple(window[2] for window in windows.values() if window)
    picks = {a: position(integer(e), array.shape[a], a) for a, e in on_axes if type(e) is not slice}
    for k, (axis, window) in enumerate(windows.items()):
        assert window is not None
        offsets = (window[1] * np.arange(window[2])).reshape([-1 if i == k else 1 for i in range(len(counts))])
        picks[axis] = as_value(window[0]) + offsets
    axes, indices = tuple(picks), [broadcasted(as_value(pick), counts) for pick in picks.values()]
    gathered = [*windows, *(axis for axis in range(array.ndim) if axis not in picks)]
    kept = sorted(gathered)
    order = [gathered.index(axis) for axis in kept]
    shape = tuple(counts[k] if k < len(counts) else array.shape[gathered[k]] for k in order)

    def put(whole: Value, new: Value, inplace: bool) -> Value:
        """Clear and then add.

        The positions are distinct, and unlike a scatter-set this needs no conflict resolution.
        """
        new = transposed(new, inverse(order))
        cleared = scatter(whole, zeros(ArrayType(new.shape, new.dtype)), *indices, axes=axes, add=False)
        return scatter(cleared, new, *indices, axes=axes, add=True)

    step = ViewStep(lambda whole: transposed(gather(whole, *indices, axes=axes), order), put)
    view = array.through(step, shape, tuple(array.element_strides[axis] for axis in kept))
    return view[tuple(slice(None) if _is_dynamic(e) else e for e in entries if e is None or type(e) is slice)]


def subscript(array: TracedArray | RunTimeArray, index: object) -> Any:
    """``array[index]``."""
    if isinstance(array, TracedArray) and (window := _through_windows(array, index)) is not None:
        return window
    whole = RunTimeArray.of(array)
    view, shares = _view(whole, index)
    if shares:
        return view if view.moving else _ordinary(view)
    tables = [entry for entry in (index if type(index) is tuple else (index,)) if type(entry) is RunTimeArray]
    return computed(view.lengths, view.frozen(), [whole, *tables])


def assign(array: TracedArray | RunTimeArray, index: object, new: object) -> None:
    """``array[index] = new``, where any of the three may have a traced length."""
    if isinstance(array, TracedArray):
        if not is_run_time(index):
            array[index] = _as_static(new, array[index].shape)  # type: ignore[index]
            return
        if (window := _through_windows(array, index)) is not None:
            window[...] = _as_static(new, window.shape)
            return
        given = index if type(index) is tuple else (index,)
        if type(new) is not RunTimeArray and all(type(e) is TracedArray or not _is_dynamic(e) for e in given):
            with contextlib.suppress(NeedsValueError):  # a value broadcast over a mask needs only np.where
                array[index] = new  # type: ignore[index, assignment]
                return
    view = _view(RunTimeArray.of(array), index)[0]
    if view.moving:
        store(view, new, may_repeat=not _has_only_masks(index))
    else:
        store(view, _as_static(new, view.element_type.shape))


def _as_static(new: Any, shape: Shape) -> Any:
    if type(new) is not RunTimeArray:
        return new
    value = new.aligned([1] * (new.ndim - len(shape)) + list(shape))()
    return TracedArray(reshaped(fitted(value, shape, value.dtype), shape))


TABLE.update({"getitem": subscript, "setitem": assign, np.nonzero: nonzero})
