"""The implementation of ``checkpoint``: recording a block of code in place, together with its side effects."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from flatgrad.ad.core import Trace, Tracer, is_weak, state, with_weak
from flatgrad.ad.core.graph import Stage
from flatgrad.ad.core.replay import EffectLog
from flatgrad.ad.core.types import Value
from flatgrad.ad.primitives.control.calls import checkpointed
from flatgrad.ad.python import Transaction
from flatgrad.ad.python.memory import ledger, streams
from flatgrad.ad.python.memory.session import is_older, local
from flatgrad.ad.python.memory.slots import ArrayContents, Items
from flatgrad.ad.python.memory.standins import Rows, rows_of
from flatgrad.ad.transforms.fallback import FAILURES, Fallback, is_final

T = TypeVar("T")


class _CheckpointStage(Stage):
    """Records a checkpointed block.

    The block runs exactly once, so it may write to outer arrays, and every value that outlives it becomes an output of
    its graph.
    """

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

    def escaping_values(self, result: Sequence[object]) -> list[Value]:
        """The values that outlive the block: those in the arrays, tagged unions and lists of the result or of older
        objects."""
        own = local.now.ledger
        assert own
        if self.parent is None:
            own.require_no_copies()
        self.storages, self.unions = own.storages(result), list({id(x): x for x in own.unions(result)}.values())
        self.written.update(dict.fromkeys(self.storages))
        older = [items for items in local.now.lists.values() if is_older(items, self.level)]
        self.lists = [(items, rows) for items in older if (rows := rows_of(items))]
        values = [*(storage.value for storage in self.storages), *(union.index for union in self.unions)]
        values += [x for _, rows in self.lists for x in _values_of(rows) if self.owns(x)]
        return [with_weak(value, False) for value in values]

    def substitute(self, outputs: Sequence[Value], result: Sequence[object]) -> None:
        """Replace the values that ``escaping_values`` returned by the corresponding outputs of the checkpoint."""
        values, weak = iter(outputs), {storage for storage in self.storages if is_weak(storage.value)}
        for storage, value in zip(self.storages, values, strict=False):
            storage.replace(with_weak(value, storage in weak and isinstance(value, Tracer)))
            storage.stage = self.parent if storage.stage is self else storage.stage
        for union in self.unions:
            union.index = next(values)
        for items, _ in self.lists:
            rows: Any = rows_of(items)
            count, start, *buffers = (next(values) if self.owns(x) else x for x in _values_of(rows))
            Items(items).put([dataclasses.replace(rows, count=count, start=start, buffers=buffers)])
        streams.rest_all()
        if state.stage is None and local.now.ledger:
            local.now.ledger.make_plain(weak, [result])


def _values_of(rows: Rows) -> list[Any]:
    return [rows.count, rows.start, *rows.buffers]


def checkpointed_call(function: Callable[[], T], roots: Sequence[object], fallback: Fallback) -> T:
    """Run ``function`` as a checkpoint. Outside jit, a block that cannot be recorded is undone and run without one."""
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
    block, result = _CheckpointStage(), list[T]()

    def flat() -> list[Value]:
        ledger.begin()
        result.append(function())
        return block.escaping_values(result)

    block.substitute(checkpointed.bind(block.record(flat, [])), result)
    return result[0]
