"""Lists that grow in a loop or a branch, or meet a traced index."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import TO_COUNT, ArrayType, Tracer, concrete, escaped, refuse, zeros
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.tracing import Lost
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.numpy.boundary import to_user
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.extents.lengths import as_value, is_traced, position
from flatgrad.ad.numpy.handle import Storage, TracedArray
from flatgrad.ad.numpy.integers import Fact, Integer, least, with_fact
from flatgrad.ad.primitives.effects import require
from flatgrad.ad.primitives.elementwise import converted
from flatgrad.ad.primitives.indexing import gather, scatter, update
from flatgrad.ad.python.memory.forms import Composite, Form, Given, Leaf, Listed, holds_rows, known_items
from flatgrad.ad.python.memory.joining import general, is_uniform, join
from flatgrad.ad.python.memory.regions import forbid, is_outside, will_write
from flatgrad.ad.python.memory.session import born, local
from flatgrad.ad.python.memory.slots import ANYTHING, Items
from flatgrad.ad.python.memory.standins import Rows, Spoiled, rows_of
from flatgrad.ad.python.memory.twins import adopt


@dataclasses.dataclass(frozen=True)
class Full:
    """The error of a list that outgrows its buffers."""

    line: str
    capacity: int

    def __call__(self, member: object) -> TraceError:
        return TraceError(
            f"{self.line} appends more than {self.capacity} items to a list, in a loop whose length is not known "
            "ahead. Give the loop a bound, as in 'for _ in range(n)' with a break"
        )


def usable_rows(items: object) -> Rows | None:
    """The rows of a list that has them. It raises if the list's items can no longer be told."""
    if type(items) is not list or len(items) != 1:
        return None
    if type(items[0]) is Spoiled:
        items[0].refuse()
    rows = rows_of(items)
    if rows and type(rows.guard.value) is Lost:
        raise escaped(rows.guard.value.owner)
    return rows


def item_form(items: Sequence[object]) -> Form | None:
    """The form of every item, if they can be stacked."""
    kinds = set(map(type, items))
    some = items[:1] if kinds in ({float}, {bool}, {np.float64}) else items
    form = functools.reduce(join, dict.fromkeys(map(general, some))) if items else None
    return form if form is not None and is_uniform(form) else None


def is_repetition(items: Sequence[object]) -> bool:
    """Whether a list is one object many times, as ``[x] * n`` is."""
    return bool(items) and all(item is items[0] for item in items)


def stacked(items: Sequence[object]) -> Rows | None:
    """A list or a tuple as rows."""
    if (form := item_form(items)) is None:
        return None
    count, guard = len(items), Storage(np.zeros(()))
    if set(map(type, items)) <= {float, int, bool, np.float64}:
        assert isinstance(form, Leaf)
        return Rows(form, [np.array(items, form.type.dtype)], count, count, count, count, tuple(items), guard)
    taken = Listed(form, count, (), count, count).taken(list(items))
    taken.objects.pop()
    adopt([guard], taken.sources[0])
    return Rows(form, taken.values[:-1], count, count, count, count, tuple(items), guard)


def _item(rows: Rows, values: Values) -> object:
    item = rows.item.build(given := Given(values))
    adopt([storage() for storage in given.storages], [rows.guard])
    return item


def item_at(rows: Rows, index: Integer) -> object:
    at = position(index, rows.count, 0)
    if not is_traced(at) and at < len(rows.prefix):
        return rows.prefix[at]
    return _item(rows, [gather(buffer, as_value(at), axes=(0,)) for buffer in rows.buffers])


def part_of(rows: Rows, part: slice) -> list[object]:
    if is_traced(rows.count) and part.stop is None and type(part.start) is int and -rows.least <= part.start < 0:
        return born([item_at(rows, k) for k in range(part.start, 0, part.step or 1)])
    chosen = range(concrete(as_value(rows.count), TO_COUNT))[part]
    count, index = len(chosen), slice(chosen.start, chosen.stop if chosen.stop >= 0 else None, chosen.step)
    guard = Storage(np.zeros(()))
    adopt([guard], [rows.guard])
    items: list[object] = [Rows(rows.item, [b[index] for b in rows.buffers], count, count, count, count, (), guard)]
    holds_rows(born(items))
    return items if count else born([])


def copy_of(rows: Rows) -> list[object]:
    items: list[object] = [rows]
    holds_rows(born(items))
    return items


def _with_row(rows: Rows, at: Integer, value: object, capacity: int) -> Rows:
    form = join(rows.item, general(value))
    if not is_uniform(form):
        forbid("puts items of different types or shapes into a list")
        raise refuse("puts an item of another type or shape into a list whose length or index is traced")
    taken = form.taken(value)
    adopt([rows.guard], [storage for some in taken.sources for storage in some])

    def written(buffer: Value, row: Value) -> Value:
        buffer = converted(buffer, row.dtype)
        if capacity > len(buffer):
            blank = zeros(ArrayType((capacity, *row.shape), row.dtype))
            buffer = update(blank, buffer, region=tuple(map(range, buffer.shape)), add=False)
        return scatter(buffer, row, as_value(at), axes=(0,), add=False)

    return dataclasses.replace(
        rows, item=form, buffers=list(map(written, rows.buffers, taken.values)), capacity=capacity
    )


def append(items: list[object], value: object) -> None:
    rows = usable_rows(items)
    will_write(Items(items))
    if rows and not is_traced(rows.count) and not is_uniform(join(rows.item, general(value))):
        rows = rows_of(expand(items))
    if not rows:
        items.append(value)
        return
    capacity = rows.capacity if rows.most < rows.capacity else rows.most + min(rows.most + 1, 64)
    if is_traced(rows.count):
        require(rows.count < capacity, Full(user_line(), capacity))
    rows = _with_row(rows, least(rows.count, capacity - 1), value, capacity)
    items[0] = dataclasses.replace(rows, count=rows.count + 1, least=rows.least + 1, most=rows.most + 1)


def assign(items: list[object], index: Integer, value: object) -> None:
    """``items[index] = value``, where the index is traced or the list has rows."""
    rows = usable_rows(items) or stacked(items)
    if rows is None:
        raise refuse("writes at a traced index into a list whose items differ in type or shape; use an array")
    will_write(Items(items))
    items[:] = [dataclasses.replace(_with_row(rows, position(index, rows.count, 0), value, rows.capacity), prefix=())]
    holds_rows(items)


def expand(items: list[object]) -> list[object]:
    """Make a list an ordinary one again, which takes its length."""
    if rows := usable_rows(items):
        count = int(concrete(as_value(rows.count), _NO_LENGTH))
        if is_outside(items):
            local.now.regions[-1].note(Items(items))
        if any(isinstance(buffer, Tracer) for buffer in rows.buffers) or rows.guard.twins:
            items[:] = [item_at(rows, k) for k in range(count)]
        else:
            items[:] = known_items(rows)
    return items


_NO_LENGTH = "It is the length of a list, which supports len, indices, loops, sum, min, max and np.array meanwhile"


def expand_all() -> None:
    for items in list(local.now.lists.values()):
        rows = rows_of(items)
        if rows and (rows.guard.stage is None or rows.guard.stage.alive) and not is_traced(rows.count):
            expand(items)


def _columns(form: Form, buffers: list[Value]) -> Value | None:
    if type(form) is Leaf:
        return buffers.pop(0)
    if type(form) is not Composite or not issubclass(form.cls, tuple | list) or not form.parts:
        return None
    parts = [_columns(part, buffers) for part in form.parts]
    return np.stack(parts, 1) if all(p is not None and p.shape == parts[0].shape for p in parts) else None  # type: ignore


def as_array(items: list[object]) -> Any:
    """``np.array(items)`` for a list that has rows, or the ordinary list where they do not make one array."""
    rows = usable_rows(items)
    whole = _columns(rows.item, list(rows.buffers)) if rows else None
    if rows is None or whole is None:
        return expand(items)
    if not is_traced(rows.count):
        part = whole[: int(rows.count)]
        return TracedArray(part) if isinstance(part, Tracer) else born(np.array(part))
    count = with_fact(rows.count, Fact.between(0, rows.capacity))
    return RunTimeArray.of(TracedArray(whole), [count, *whole.shape[1:]])


def length(items: Sequence[object]) -> Any:
    rows = usable_rows(items)
    return to_user(as_value(rows.count), weak=True) if rows else len(items)


def row_bytes(form: Listed) -> int:
    return max(1, sum(value.size * value.dtype.itemsize for value in form.item.taken(ANYTHING).values))
