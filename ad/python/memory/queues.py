"""Lists and deques that lose items, or gain them at the front. Their rows form a ring buffer, so nothing is shifted."""

import dataclasses
import operator
from collections import deque
from collections.abc import Callable
from typing import Any

from flatgrad.ad.numpy.extents.lengths import is_traced
from flatgrad.ad.numpy.integers import Integer, integer, least
from flatgrad.ad.python.memory import lists
from flatgrad.ad.python.memory.abstract import holds_rows
from flatgrad.ad.python.memory.regions import is_outside, will_write
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.slots import Items
from flatgrad.ad.python.memory.standins import Growing, Rows

_FEW = 16  # up to this many items, a loop carries each as a separate value


def _ring(items: Growing) -> Rows | None:
    """The list as a ring buffer, if it already holds ``Rows`` or is long enough to gain from them."""
    rows = lists.usable_rows(items)
    if rows is None and len(items) > _FEW and is_outside(items):
        rows = lists.stacked(items)
    return rows and dataclasses.replace(rows, start=0 if rows.start is None else rows.start, prefix=())


def _replace(items: Growing, rows: Rows) -> None:
    will_write(Items(items))
    Items(items).put([rows])
    holds_rows(items)


def _counted(rows: Rows, count: Integer, fewest: int, most: int) -> Rows:
    if not is_traced(count):
        fewest = most = int(count)
    return dataclasses.replace(rows, count=count, least=fewest, most=most)


def plainly(items: Growing, method: Callable[..., object], *args: object) -> object:
    """Expand the list, and call Python's own method on it."""
    will_write(Items(lists.expand(items)))
    return method(*args)


def pop(items: Growing, index: object = -1) -> object:
    if local.reads:
        local.reads.open(items)
    rows = _ring(items) if type(index) is int and index in (0, -1) else None
    if rows is None:
        base: Any = list if isinstance(items, list) else deque
        index = index if type(index) is slice else operator.index(index)  # type: ignore[arg-type]
        if not base.__len__(lists.expand(items)) and type(index) is int:
            return base().pop()  # raises Python's own IndexError
        item = base.__getitem__(items, index)
        plainly(items, base.__delitem__, items, index)
        return item
    item = lists.item_at(rows, integer(index))
    rows = dataclasses.replace(rows, start=rows.place(1)) if index == 0 else rows
    _replace(items, _counted(rows, rows.count - 1, max(rows.least - 1, 0), rows.most))
    return item


def push(items: Growing, value: object, in_front: bool = False) -> None:
    """Add an item at one end. A full deque loses the one at the other."""
    if local.reads and not in_front and local.reads.tail(items) is not items:
        lists.append(items, value)  # type: ignore[arg-type]
        return
    if local.reads:
        local.reads.open(items)
    limit, rows = getattr(items, "maxlen", None), _ring(items)
    if rows is None or lists.outgrows(rows, value):
        if isinstance(items, list):
            plainly(items, list.insert, items, 0, value)
        else:
            plainly(items, deque.appendleft if in_front else deque.append, items, value)
        return
    rows = lists.with_capacity(rows, limit)
    count = rows.count + 1 if limit is None else least(rows.count + 1, limit)
    place = rows.place(-1 if in_front else rows.count)
    start = place if in_front else rows.start
    if limit is not None and not in_front:
        start = rows.place(rows.count + 1 - count)
    rows = dataclasses.replace(lists.with_row(rows, place, value), start=start)
    _replace(items, _counted(rows, count, rows.least + (rows.least != limit), rows.most + (rows.most != limit)))


def insert(items: Growing, index: object, value: object) -> None:
    if type(index) is int and index == 0 and type(items) is list:
        push(items, value, in_front=True)
    else:
        plainly(items, list.insert, items, index, value)


def rotate(items: Growing, steps: int = 1) -> None:
    if type(steps) is int and abs(steps) == 1 and (rows := _ring(items)) and rows.least:
        push(items, pop(items, -1 if steps > 0 else 0), in_front=steps > 0)
    else:
        plainly(items, deque.rotate, items, steps)
