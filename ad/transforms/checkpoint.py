"""checkpoint."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from flatgrad.ad.core import Trace, is_weak, state, with_weak
from flatgrad.ad.core.graph import Stage
from flatgrad.ad.core.types import Value
from flatgrad.ad.numpy.handle import Storage
from flatgrad.ad.primitives.control.calls import checkpointed
from flatgrad.ad.python import as_written
from flatgrad.ad.python.memory import ledger, streams
from flatgrad.ad.python.memory.session import is_older, local
from flatgrad.ad.python.memory.slots import Items
from flatgrad.ad.python.memory.standins import Rows, rows_of
from flatgrad.ad.transforms.transformed import picklable

P = ParamSpec("P")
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


@picklable
def checkpoint(fun: Callable[P, T]) -> Callable[P, T]:
    """``fun``, but reverse mode keeps only its inputs and runs it again when it needs the rest.

    Under a transform ``fun`` is recorded as under jit.

    >>> import numpy as np
    >>> grad(checkpoint(np.sin))(0.0)
    np.float64(1.0)
    """

    @functools.wraps(fun)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if not state.traces:
            return fun(*args, **kwargs)
        ledger.begin()
        stretch, result, storages, grown = _Stretch(), [], list[Storage](), list[tuple[Any, Rows]]()

        def flat() -> list[Value]:
            ledger.begin()
            result.append(as_written(fun)(*args, **kwargs))
            assert local.now.ledger
            storages.extend(local.now.ledger.storages(result))
            stretch.written.update(dict.fromkeys(storages))
            lists = [items for items in local.now.lists.values() if is_older(items, stretch.level)]
            grown.extend((items, rows) for items in lists if (rows := rows_of(items)))
            parts = [x for _, rows in grown for x in (rows.count, rows.start, *rows.buffers) if stretch.owns(x)]  # type: ignore[arg-type]
            return [with_weak(value, False) for value in [*(storage.value for storage in storages), *parts]]

        values = iter(checkpointed.bind(stretch.record(flat, [])))
        for storage, value in zip(storages, values, strict=False):
            storage.replace(with_weak(value, is_weak(storage.value) and not isinstance(value, np.generic)))
            storage.stage = stretch.parent if storage.stage is stretch else storage.stage
        for items, rows in grown:
            count, start, *buffers = (
                next(values) if stretch.owns(x) else x for x in (rows.count, rows.start, *rows.buffers)
            )  # type: ignore[arg-type]
            Items(items).put([dataclasses.replace(rows, count=count, start=start, buffers=buffers, prefix=())])  # type: ignore[arg-type]
        streams.rest_all()
        return result[0]

    return wrapper
