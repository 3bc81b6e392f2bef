"""Lists that grow in a compiled loop or branch, or get a traced index. Their items are stacked in buffers
(``Rows``)."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from flatgrad.ad.core import TO_COUNT, ArrayType, Tracer, concrete, escaped, refuse, zeros
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.tracing import PoisonTracer
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.numpy.boundary import to_user
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.extents.array import computed
from flatgrad.ad.numpy.extents.lengths import as_value, is_traced, position, sliced
from flatgrad.ad.numpy.functions import mixed
from flatgrad.ad.numpy.handle import Storage, TracedArray
from flatgrad.ad.numpy.integers import Fact, Integer, fact_of, least, with_fact
from flatgrad.ad.primitives.effects import Guard, require
from flatgrad.ad.primitives.elementwise import converted
from flatgrad.ad.primitives.indexing import gather, scatter, update
from flatgrad.ad.python.memory.abstract import (
    AbstractType,
    BuildInputs,
    Composite,
    Leaf,
    ListType,
    holds_rows,
    known_items,
)
from flatgrad.ad.python.memory.aliases import adopt
from flatgrad.ad.python.memory.joining import general, is_uniform, join
from flatgrad.ad.python.memory.regions import forbid, is_outside, will_write
from flatgrad.ad.python.memory.session import allocated, local
from flatgrad.ad.python.memory.slots import ANYTHING, Items
from flatgrad.ad.python.memory.standins import Growing, Poison, Rows, only_item, rows_of

G = TypeVar("G", bound=Growing)


@dataclasses.dataclass(frozen=True)
class CapacityExceeded:
    """The error of a list that outgrows its buffers."""

    line: str
    capacity: int

    def __call__(self, batch_index: object) -> TraceError:
        return TraceError(
            f"{self.line} appends more than {self.capacity} items to a list, in a loop whose length is not known "
            "ahead. Give the loop a bound, as in 'for _ in range(n)' with a break"
        )


def usable_rows(items: object) -> Rows | None:
    """The list's ``Rows``, or None for an ordinary list. Raises if the list is poisoned."""
    if type(first := only_item(items)) is Poison:
        first.refuse()
    rows = rows_of(items)
    if rows and type(rows.guard.value) is PoisonTracer:
        raise escaped(rows.guard.value.owner)
    return rows


def item_aval(items: Sequence[object]) -> AbstractType | None:
    """The abstract type of every item, if they can be stacked."""
    kinds = set(map(type, items))
    is_alike = kinds in ({float}, {bool}, {np.float64})
    some = {mixed.narrow_types(x): x for x in items}.values() if is_alike else items
    aval = functools.reduce(join, dict.fromkeys(map(general, some))) if items else None
    return aval if aval is not None and is_uniform(aval) else None


def is_repetition(items: Sequence[object]) -> bool:
    """Whether a list is one object many times, as ``[x] * n`` is."""
    return bool(items) and all(item is items[0] for item in items)


def stacked(items: Sequence[object]) -> Rows | None:
    """A list or a tuple as rows."""
    if (aval := item_aval(items)) is None:
        return None
    count, guard = len(items), Storage(np.zeros(()))
    if set(map(type, items)) <= {float, int, bool, np.float64} and type(aval) is Leaf:
        for item in items if int in aval.types and len(aval.types) > 1 else ():
            aval.taken(item)  # raises for an integer that a float cannot hold exactly
        return Rows(aval, [np.array(items, aval.type.dtype)], count, count, count, count, tuple(items), guard)
    taken = ListType(aval, count, (), count, count).taken(list(items))
    taken.objects.pop()
    adopt([guard], taken.sources[0])
    return Rows(aval, taken.values[:-1], count, count, count, count, tuple(items), guard)


def _item(rows: Rows, values: Values) -> object:
    item = rows.item.build(given := BuildInputs(values))
    adopt([storage() for storage in given.storages], [rows.guard])
    return item


def item_at(rows: Rows, index: Integer) -> object:
    at = position(index, rows.count, 0)
    if not is_traced(at) and at < len(rows.prefix):
        return rows.prefix[at]
    return _item(rows, [gather(buffer, as_value(rows.place(at)), axes=(0,)) for buffer in rows.buffers])


def _window(rows: Rows, part: slice) -> Rows:
    """A slice with traced ends, which shares the list's buffers."""
    first, _, count = sliced(part, rows.count)
    most = min(fact_of(count).high, rows.capacity)
    if type(part.start) is int and part.start < 0:
        most = min(most, -part.start)
    count = with_fact(count, Fact.between(fewest := int(max(fact_of(count).low, 0)), most))
    start = dataclasses.replace(rows, start=0 if rows.start is None else rows.start).place(first)
    return dataclasses.replace(rows, count=count, least=fewest, most=int(most), prefix=(), start=start)


def part_of(rows: Rows, part: slice) -> list[object]:
    if (
        is_traced(rows.count)
        and part.stop is None
        and type(part.start) is int
        and -rows.least <= part.start < 0 < (part.step or 1)
    ):
        return allocated([item_at(rows, k) for k in range(part.start, 0, part.step or 1)])
    if part.step is None and (is_traced(rows.count) or not {int, type(None)} >= {type(part.start), type(part.stop)}):
        return copy_of(_window(rows, part))
    chosen = range(concrete(as_value(rows.count), TO_COUNT))[part]
    count, index = len(chosen), slice(chosen.start, chosen.stop if chosen.stop >= 0 else None, chosen.step)
    guard = Storage(np.zeros(()))
    adopt([guard], [rows.guard])
    buffers = [buffer[index] for buffer in rows.in_order(rows.capacity)]
    items: list[object] = [Rows(rows.item, buffers, count, count, count, count, (), guard)]
    holds_rows(allocated(items))
    return items if count else allocated([])


def copy_of(rows: Rows) -> list[object]:
    items: list[object] = [rows]
    holds_rows(allocated(items))
    return items


def with_row(rows: Rows, place: Integer, value: object) -> Rows:
    aval = join(rows.item, general(value))
    if not is_uniform(aval):
        forbid("puts items of different types or shapes into a list")
        raise refuse("puts an item of another type or shape into a list whose length or index is traced")
    taken = aval.taken(value)
    adopt([rows.guard], [storage for some in taken.sources for storage in some])

    def written(buffer: Value, row: Value) -> Value:
        return scatter(converted(buffer, row.dtype), row, as_value(place), axes=(0,), add=False)

    return dataclasses.replace(rows, item=aval, buffers=list(map(written, rows.buffers, taken.values)))


def with_capacity(rows: Rows, limit: int | None = None) -> Rows:
    """Grow the buffers to fit one more item, unless they already fit ``limit`` items."""
    if limit is not None and rows.capacity >= limit:
        return rows
    if rows.most >= rows.capacity:
        capacity = rows.most + min(rows.most + 1, 64)

        def longer(buffer: Value) -> Value:
            blank = zeros(ArrayType((capacity, *buffer.shape[1:]), buffer.dtype))
            return update(blank, buffer, region=tuple(map(range, buffer.shape)), add=False)

        buffers, start = list(map(longer, rows.in_order(rows.capacity))), None if rows.start is None else 0
        return with_capacity(dataclasses.replace(rows, buffers=buffers, capacity=capacity, start=start), limit)
    if is_traced(rows.count):
        require(rows.count < rows.capacity, Guard(CapacityExceeded(user_line(), rows.capacity)))
    return rows


def outgrows(rows: Rows, value: object) -> bool:
    """Whether ``value`` cannot be stacked with the other items, and the length is known, so the list can be
    expanded."""
    return not is_traced(rows.count) and not is_uniform(join(rows.item, general(value)))


def append(items: list[object], value: object) -> None:
    if reads := local.reads:
        given, items = items, reads.tail(items)  # type: ignore[assignment]
        if items is not given and local.transaction:
            local.transaction.require_unsealed(Items(given))
    rows = usable_rows(items)
    if rows or local.now.regions or local.now.tokens or (reads and reads.source_of(items)):
        will_write(Items(items))
    elif ledger := local.now.ledger:
        ledger.will_append(items)
        if local.transaction:
            local.transaction.note_append(items, value)
    if rows and outgrows(rows, value):
        rows = rows_of(expand(items))
    if not rows:
        list.append(items, value)
        return
    rows = with_capacity(rows)
    rows = with_row(rows, rows.place(least(rows.count, rows.capacity - 1)), value)
    Items(items).put([dataclasses.replace(rows, count=rows.count + 1, least=rows.least + 1, most=rows.most + 1)])


def assign(items: Growing, index: Integer, value: object) -> None:
    """``items[index] = value``, where the index is traced or the list has rows."""
    rows = usable_rows(items) or stacked(items)
    if rows is None:
        raise refuse("writes at a traced index into a list whose items differ in type or shape; use an array")
    will_write(Items(items))
    place = rows.place(position(index, rows.count, 0))
    Items(items).put([dataclasses.replace(with_row(rows, place, value), prefix=())])
    holds_rows(items)


def expand(items: G) -> G:
    """Turn ``Rows`` back into ordinary items, in place. That needs a concrete length."""
    if rows := usable_rows(items):
        count = int(concrete(as_value(rows.count), _NO_LENGTH))
        if is_outside(items):
            local.now.regions[-1].note(Items(items))
        if any(isinstance(value, Tracer) for value in [*rows.buffers, rows.start]) or rows.guard.aliases:
            Items(items).put([item_at(rows, k) for k in range(count)])
        else:
            Items(items).put(known_items(rows))
    return items


_NO_LENGTH = "It is the length of a list, which supports len, indices, loops, sum, min, max and np.array meanwhile"


def _columns(aval: AbstractType, buffers: list[Value]) -> Value | None:
    if type(aval) is Leaf:
        return buffers.pop(0)
    if type(aval) is not Composite or not issubclass(aval.cls, tuple | list) or not aval.parts:
        return None
    parts = [_columns(part, buffers) for part in aval.parts]
    return np.stack(parts, 1) if all(p is not None and p.shape == parts[0].shape for p in parts) else None  # type: ignore


def as_array(items: Growing) -> Any:
    """``np.array(items)`` for a list that holds ``Rows``. If they do not form one array, the expanded list."""
    rows = usable_rows(items)
    buffers = [] if not rows else rows.buffers if is_traced(rows.count) else rows.in_order(int(rows.count))
    whole = _columns(rows.item, list(buffers)) if rows else None
    if rows is None or whole is None:
        return expand(items)
    if not is_traced(rows.count):
        if not isinstance(whole, Tracer):
            return allocated(np.array(whole))
        return mixed.of_types(TracedArray(whole), rows.item.types if type(rows.item) is Leaf else frozenset())
    lengths = [with_fact(rows.count, Fact.between(0, min(fact_of(rows.count).high, rows.capacity))), *whole.shape[1:]]
    if rows.start is None:
        return RunTimeArray.of(TracedArray(whole), lengths)
    return computed(lengths, lambda k: gather(whole, as_value(rows.place(k)), axes=(0,)), [])


def length(items: Sequence[object]) -> Any:
    if rows := usable_rows(items):
        return to_user(as_value(rows.count), weak=True)
    return list.__len__(items) if isinstance(items, list) else len(items)


def row_bytes(aval: ListType) -> int:
    return max(1, sum(value.size * value.dtype.itemsize for value in aval.item.taken(ANYTHING).values))
