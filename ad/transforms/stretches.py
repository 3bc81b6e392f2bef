"""A checkpoint's stretch of code: recorded where it stands, with all its effects."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from flatgrad.ad.core import Trace, is_weak, state, with_weak
from flatgrad.ad.core.graph import Stage
from flatgrad.ad.core.replay import EffectLog
from flatgrad.ad.core.types import Value
from flatgrad.ad.numpy.handle import Storage
from flatgrad.ad.primitives.control.calls import checkpointed
from flatgrad.ad.python import Transaction
from flatgrad.ad.python.memory import ledger, streams
from flatgrad.ad.python.memory.session import is_older, local
from flatgrad.ad.python.memory.slots import ArrayContents, Items
from flatgrad.ad.python.memory.standins import Rows, TaggedUnion, rows_of
from flatgrad.ad.transforms.fallback import FAILURES, Fallback, is_final

T = TypeVar("T")


class _Stretch(Stage):
    """It runs once where it stands, so it may write to any array. All that it leaves behind is among its outputs."""

    is_open = True

    def __init__(self) -> None:
        super().__init__("checkpoint")
        self.parent = state.stage

    def admits(self, storage: Any) -> bool:
        self.written[storage] = None
        if local.transaction and self.parent is None:
            local.transaction.note(ArrayContents(storage))
        outer: Trace | None = self.parent
        return storage.stage is outer or (outer is not None and outer.admits(storage))


def checkpointed_call(function: Callable[[], T], roots: Sequence[object], fallback: Fallback) -> T:
    """Where no jit could take over, a stretch that fails is undone and runs as any other code."""
    if state.stage is not None:
        return _recorded(function)
    ledger.begin()
    log = EffectLog()
    try:
        with log.attempt(), Transaction(roots).open():
            return _recorded(function)
    except FAILURES as error:
        if is_final(error):
            raise
        failure = error
    return fallback.run(function, failure, log)


def _recorded(function: Callable[[], T]) -> T:
    ledger.begin()
    stretch, result, storages, grown = _Stretch(), [], list[Storage](), list[tuple[Any, Rows]]()

    unions: dict[int, TaggedUnion] = {}

    def flat() -> list[Value]:
        ledger.begin()
        result.append(function())
        assert local.now.ledger
        if stretch.parent is None:
            local.now.ledger.require_no_copies()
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
    weak = {storage for storage in storages if is_weak(storage.value)}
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
    if state.stage is None:
        assert local.now.ledger
        local.now.ledger.make_plain(weak, [result])
    return result[0]
