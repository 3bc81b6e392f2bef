"""A checkpoint's stretch of code: recorded where it stands, with all its effects."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from flatgrad.ad.core import Trace, is_weak, state, with_weak
from flatgrad.ad.core.graph import Stage
from flatgrad.ad.core.types import Value
from flatgrad.ad.numpy.handle import Storage
from flatgrad.ad.primitives.control.calls import checkpointed
from flatgrad.ad.python.memory import ledger, streams
from flatgrad.ad.python.memory.session import is_older, local
from flatgrad.ad.python.memory.slots import Items
from flatgrad.ad.python.memory.standins import Rows, TaggedUnion, rows_of

T = TypeVar("T")


class _Stretch(Stage):
    """It runs once where it stands, so it may write to any array. All that it leaves behind is among its outputs."""

    is_open = True

    def __init__(self) -> None:
        super().__init__("checkpoint")
        self.parent = state.stage

    def admits(self, storage: Any) -> bool:
        self.written[storage] = None
        outer: Trace | None = self.parent
        return storage.stage is outer or (outer is not None and outer.admits(storage))


def checkpointed_call(function: Callable[[], T]) -> T:
    ledger.begin()
    stretch, result, storages, grown = _Stretch(), [], list[Storage](), list[tuple[Any, Rows]]()

    unions: dict[int, TaggedUnion] = {}

    def flat() -> list[Value]:
        ledger.begin()
        result.append(function())
        assert local.now.ledger
        storages.extend(local.now.ledger.storages(result))
        unions.update((id(union), union) for union in local.now.ledger.unions(result))
        stretch.written.update(dict.fromkeys(storages))
        lists = [items for items in local.now.lists.values() if is_older(items, stretch.level)]
        grown.extend((items, rows) for items in lists if (rows := rows_of(items)))
        parts = [x for _, rows in grown for x in (rows.count, rows.start, *rows.buffers) if stretch.owns(x)]  # type: ignore[arg-type]
        return [
            with_weak(value, False)
            for value in [*(storage.value for storage in storages), *(own.index for own in unions.values()), *parts]
        ]

    values = iter(checkpointed.bind(stretch.record(flat, [])))
    for storage, value in zip(storages, values, strict=False):
        storage.replace(with_weak(value, is_weak(storage.value) and not isinstance(value, np.generic)))
        storage.stage = stretch.parent if storage.stage is stretch else storage.stage
    for union in unions.values():
        union.index = next(values)
    for items, rows in grown:
        count, start, *buffers = (
            next(values) if stretch.owns(x) else x for x in (rows.count, rows.start, *rows.buffers)
        )  # type: ignore[arg-type]
        Items(items).put([dataclasses.replace(rows, count=count, start=start, buffers=buffers, prefix=())])  # type: ignore[arg-type]
    streams.rest_all()
    return result[0]
