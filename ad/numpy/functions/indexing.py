"""Every form of NumPy's indexing, read and write, as a slice and a gather or scatter."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import ArrayType, Tracer, concrete, is_concrete, layout, state, zeros
from flatgrad.ad.core.dispatch import implements
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.shapes import broadcasted, inverse, reshaped, transposed
from flatgrad.ad.core.types import ArrayLike, Index, IndexItem, Shape, Value
from flatgrad.ad.numpy import integers
from flatgrad.ad.numpy.functions import mixed
from flatgrad.ad.numpy.handle import TracedArray, ViewStep, fitted, unwrap, wrap
from flatgrad.ad.numpy.overlaps import as_numpy_reads
from flatgrad.ad.numpy.values import asvalue
from flatgrad.ad.primitives.effects import in_batch, require
from flatgrad.ad.primitives.elementwise import converted, where
from flatgrad.ad.primitives.indexing import Region, as_index, gather, scatter, slice_, update


def _entry(item: object) -> Any:
    """One entry of an index as None, Ellipsis, a slice, an int, or an integer or boolean value."""
    if item is None or item is Ellipsis or type(item) in (slice, int):
        return item
    value = np.zeros(0, np.int64) if isinstance(item, list | tuple) and not item else asvalue(item)
    if value.dtype.kind not in "iub":
        raise IndexError(f"{user_line()}: indices must be integers or booleans, not {value.dtype}")
    return value if isinstance(value, Tracer) or value.shape or value.dtype == bool else int(value)


def _is_mask(entry: object) -> bool:
    return hasattr(entry, "dtype") and entry.dtype.kind == "b"


def _entries(index: Index, rank: int) -> list[Any]:
    """The entries of an index, with a slice for each axis that it leaves out. An Ellipsis stays as a marker."""
    entries = [_entry(item) for item in (index if isinstance(index, tuple) else (index,))]
    used = sum(e.ndim if _is_mask(e) else e is not None and e is not Ellipsis for e in entries)
    marks = [i for i, entry in enumerate(entries) if entry is Ellipsis]
    if used > rank:
        raise IndexError(f"too many indices for array: array is {rank}-dimensional, but {used} were indexed")
    if len(marks) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    at = marks[0] if marks else len(entries)
    return [*entries[:at], *[slice(None)] * (rank - used), *entries[at:]]


def in_bounds(index: Value, length: int, axis: int) -> Value:
    """An index array as int64, checked, and with negative entries counted from the end."""
    inside, forwards = integers.within(index, -length, length - 1), integers.within(index, 0, math.inf)
    index = converted(index, np.dtype(np.int64))
    line = user_line()

    def error(batch_index: Shape, found: int) -> IndexError:
        return IndexError(
            f"{line}: index {found} is out of bounds for axis {axis} with size {length}{in_batch(batch_index)}"
        )

    if not inside:
        require(index < length if forwards else (index >= -length) & (index < length), error, index)
    return index if forwards else where(index < 0, index + length, index)


class Selection:
    """What an index selects from an array of a given shape."""

    def __init__(self, shape: Shape, index: Index, checked: bool = False) -> None:
        self.source, self.checked = shape, checked
        self.region: list[int | range] = []
        self.picks: dict[int, Value] = {}  # the advanced indices, by source axis
        self.axes: list[tuple[int | None, int, int]] = []  # (source axis, length, step) per sliced or new axis
        entries = _entries(index, len(shape))
        self.keeps_array = any(entry is Ellipsis for entry in entries)
        self.is_view = True
        self.extra: list[Shape] = []  # the shapes that boolean scalars add to the advanced indices
        advanced, starts = [], []
        for position, entry in enumerate(entries):
            if entry is None:
                self.axes.append((None, 1, 0))
            elif type(entry) is slice:
                self._add_slice(entry)
            elif entry is not Ellipsis:
                advanced.append(position)
                starts.append(len(self.axes))
                self._add_pick(entry)
        try:
            shapes = [pick.shape for pick in self.picks.values()]
            self.picked = np.broadcast_shapes(*shapes, *self.extra) if shapes or self.extra else ()
        except ValueError:
            raise IndexError(f"shape mismatch: indexing arrays of shapes {shapes} do not broadcast") from None
        adjacent = bool(advanced) and advanced[-1] - advanced[0] == len(advanced) - 1
        start, count = starts[0] if adjacent else 0, len(self.picked)
        self.gathered = self.picked + tuple(length for _, length, _ in self.axes)
        self.order = [*range(count, count + start), *range(count), *range(count + start, len(self.gathered))]
        self.shape = tuple(self.gathered[axis] for axis in self.order)

    def _add_slice(self, entry: slice) -> None:
        axis = len(self.region)
        part = range(*entry.indices(self.source[axis])) or range(0)
        self.region.append(part)
        self.axes.append((axis, len(part), part.step))

    def _add_pick(self, entry: Any) -> None:
        axis = len(self.region)
        if type(entry) is int:
            if not -self.source[axis] <= entry < self.source[axis]:
                raise IndexError(f"index {entry} is out of bounds for axis {axis} with size {self.source[axis]}")
            self.region.append(entry % self.source[axis])
        elif _is_mask(entry):
            self.is_view, mask = False, concrete(entry)
            _check_mask(mask.shape, self.source[axis : axis + mask.ndim])
            if not mask.ndim:
                self.extra.append((int(mask),))
            for positions in mask.nonzero() if mask.ndim else ():
                self.picks[len(self.region)] = positions
                self.region.append(range(self.source[len(self.region)]))
        else:
            self.is_view &= not entry.shape
            self.picks[axis] = entry if self.checked else in_bounds(entry, self.source[axis], axis)
            self.region.append(range(self.source[axis]))

    def _stages(self) -> list["_SliceStage | _GatherStage"]:
        """The slice and the gather to apply, in order.

        A scalar index goes first, so that a loop's accesses stay small.
        """
        if not self.picks:
            return [_SliceStage(self.region)] if not _is_whole(self.region, self.source) else []
        indices = [broadcasted(pick, self.picked) for pick in self.picks.values()]
        if not self.picked:
            fixed = {axis: np.asarray(part, np.int64)[()] for axis, part in enumerate(self.region) if type(part) is int}
            axes, indices = (*self.picks, *fixed), [*indices, *fixed.values()]
            rest = [axis for axis in range(len(self.source)) if axis not in axes]
            region, shape = [self.region[a] for a in rest], [self.source[a] for a in rest]
            return [_GatherStage(axes, indices), *([] if _is_whole(region, shape) else [_SliceStage(region)])]
        kept = [axis for axis, part in enumerate(self.region) if type(part) is range]
        pick = _GatherStage(tuple(kept.index(axis) for axis in self.picks), indices)
        return [pick] if _is_whole(self.region, self.source) else [_SliceStage(self.region), pick]

    @property
    def _indexes_empty_axis(self) -> bool:
        """Whether an advanced index applies to an empty axis. Its bounds check then fails, if execution reaches it."""
        return any(not self.source[axis] for axis in self.picks)

    def get(self, x: Value) -> Value:
        if self._indexes_empty_axis:
            return zeros(ArrayType(self.shape, x.dtype))
        for stage in self._stages():
            x = stage.get(x)
        if self.picked and not self.picks:  # only boolean scalars, which give an axis of length 0 or 1
            x = reshaped(x, (1, *x.shape))[: self.picked[0]]
        return transposed(reshaped(x, self.gathered), self.order)

    def put(self, x: Value, new: Value, inplace: bool, add: bool = False) -> Value:
        """``x`` with the selection replaced by ``new``, which has its shape, or with ``new`` added to it."""
        stages = self._stages()
        if not new.size or self._indexes_empty_axis:
            return x if inplace else x.copy()
        lengths = tuple(length for source, length, _ in self.axes if source is not None)
        new = reshaped(transposed(new, inverse(self.order)), (self.picked if self.picks else ()) + lengths)
        if len(stages) == 2:
            new, add = stages[1].put(stages[0].get(x), new, add, False), False
        return stages[0].put(x, new, add, inplace) if stages else x + new if add else new

    def step(self, add: bool = False) -> ViewStep:
        partial = 0 not in self.shape + self.source and (bool(self.picks) or not _is_whole(self.region, self.source))
        step = ViewStep(self.get, lambda x, new, inplace: self.put(x, new, inplace, add), partial)
        if not self.is_view or any(source is None for source, _, _ in self.axes):
            return step
        return step._replace(selection=self, after=lambda outer: outer.then(self, add))

    def then(self, inner: "Selection", add: bool) -> ViewStep:
        """Compose this selection with ``inner``, a selection from its result, into one view step."""
        own = (inner.picks.get(axis, part) for axis, part in enumerate(inner.region))
        parts = [self.picks.get(axis, part) for axis, part in enumerate(self.region)]
        index = [_part_of(part, next(own)) if type(part) is range else part for part in parts]
        return Selection(self.source, tuple(index), checked=True).step(add)


def _part_of(whole: range, part: Value | int | range) -> Value | int | slice:
    if type(part) is range:
        return as_index((whole[as_index((part,))[0]] or range(0),))[0]
    return part if (whole.start, whole.step) == (0, 1) else whole.start + whole.step * part


def _is_whole(region: Sequence[int | range], shape: Sequence[int]) -> bool:
    return list(region) == list(map(range, shape))


def _check_mask(found: Shape, expected: Shape) -> None:
    if found != expected:
        raise IndexError(f"a boolean index of shape {found} does not match the indexed axes, of shape {expected}")


class _SliceStage:
    def __init__(self, region: Sequence[int | range]) -> None:
        self.region: Region = tuple(region)

    def get(self, x: Value) -> Value:
        return slice_(x, region=self.region)

    def put(self, x: Value, new: Value, add: bool, inplace: bool) -> Value:
        return update(x, new, region=self.region, add=add, inplace=inplace)


class _GatherStage:
    def __init__(self, axes: Shape, indices: Sequence[Value]) -> None:
        self.axes, self.indices = axes, indices

    def get(self, x: Value) -> Value:
        return gather(x, *self.indices, axes=self.axes)

    def put(self, x: Value, new: Value, add: bool, inplace: bool) -> Value:
        return scatter(x, new, *self.indices, axes=self.axes, add=add, inplace=inplace)


def _has_array(index: Index) -> bool:
    """Whether the index contains an array. Even a 0-d array makes the result a copy, whereas a scalar gives a view."""
    items = index if isinstance(index, tuple) else (index,)
    return any(isinstance(item, np.ndarray) or (type(item) is TracedArray and not item.scalar) for item in items)


def _unwrapped(index: Index) -> Any:
    """Unwrap an index. A bool is a mask and an integer a position, so an entry may not be one or the other by path."""
    for entry in filter(mixed.is_mixed, index if isinstance(index, tuple) else (index,)):
        if len({np.dtype(kind).kind for kind in mixed.types_of(entry)}) > 1:
            raise mixed.refuse_mixed(entry)
    return unwrap(index)


@implements("getitem", role="handles")
def getitem(a: Value | TracedArray, index: Index) -> Value | TracedArray:
    if type(a) is not TracedArray:
        return Selection(a.shape, index).get(a)
    if type(index) is int and len(a.shape) == 1 and not a.steps and -a.shape[0] <= index < a.shape[0]:
        a.storage.owned &= state.stage is None
        return wrap(slice_(a.storage.value, region=(index % a.shape[0],)))
    selection = Selection(a.shape, _unwrapped(index))
    if selection.is_view and not a.scalar and (selection.shape or selection.keeps_array) and not _has_array(index):
        strides = a.element_strides
        new = tuple(0 if source is None else strides[source] * step for source, _, step in selection.axes)
        return a.through(selection.step(), selection.shape, type(strides)(new))
    result = wrap(a.read(selection.step()), always=bool(selection.shape))
    if selection.order != sorted(selection.order):  # NumPy keeps the picked axes outermost in memory
        result.stride = tuple(layout.contiguous(selection.gathered)[axis] for axis in selection.order)
    return result


@implements("setitem", role="handles")
def setitem(a: TracedArray, index: Index, new: ArrayLike) -> None:
    source, index, new = new, _unwrapped(index), unwrap(new)
    entries = _entries(index, a.ndim)
    if any(_is_mask(entry) and not is_concrete(entry) for entry in entries):
        _set_where(a, entries, new)
    else:
        selection = Selection(a.shape, index)
        if not (selection.shape or selection.keeps_array) and np.ndim(new):  # an error from NumPy 2.4
            np.zeros(1, a.dtype)[0] = [0] if isinstance(new, list | tuple) else np.zeros(np.shape(new))
        if type(source) is TracedArray and source.storage is a.storage and source.ndim == len(selection.shape) == 1:
            new = new if (read := as_numpy_reads(a[index], source)) is None else read
        a.write(selection.step(), fitted(new, selection.shape, a.dtype))


def _set_where(a: TracedArray, entries: list[Any], new: ArrayLike) -> None:
    """``a[..., mask, ...] = new`` with a traced mask. It works if ``new`` is the same for every chosen position."""
    at = next(i for i, entry in enumerate(entries) if _is_mask(entry) and not is_concrete(entry))
    mask, before, after = entries[at], entries[:at], entries[at + 1 :]
    trailing = sum(entry is None or type(entry) is slice for entry in after)
    shape = asvalue(new).shape
    varies = len(shape) > trailing and shape[-trailing - 1] != 1
    # The number of chosen positions may matter, or an integer entry may move the mask's axis to the front.
    moves = shape and any(type(entry) not in (slice, type(None), type(...)) for entry in before + after)
    if varies or moves or any(getattr(entry, "shape", ()) for entry in before + after):
        a[(*before, concrete(mask), *after)] = new
        return
    selection = Selection(a.shape, (*before, *[slice(None)] * mask.ndim, *after))
    end = len(selection.shape) - trailing
    _check_mask(mask.shape, selection.shape[end - mask.ndim : end])
    lead, tail = selection.shape[: end - mask.ndim], selection.shape[end:]
    new = reshaped(fitted(new, (*lead, 1, *tail), a.dtype), lead + (1,) * mask.ndim + tail)
    a.write(selection.step(), where(reshaped(mask, mask.shape + (1,) * trailing), new, a.read(selection.step())))


def replaced(x: Value, index: Index, new: ArrayLike, add: bool = False) -> Value:
    """The value ``x`` after ``x[index] = new``, or after ``np.add.at(x, index, new)``."""
    selection = Selection(x.shape, index)
    return selection.put(x, fitted(new, selection.shape, x.dtype), False, add)


def along(axis: int, index: IndexItem) -> tuple[Any, ...]:
    """The index that applies ``index`` to one axis."""
    return (slice(None),) * operator.index(axis) + (index,)


def taken(x: Value, index: Index) -> Value:
    """``x[index]``, also where ``x`` is plain and the index is traced."""
    return Selection(x.shape, index).get(x)
