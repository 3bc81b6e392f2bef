"""Reading and writing by ``[]``, ``loc``, ``iloc``, ``at`` and ``iat``."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from pandas.core.common import is_bool_indexer

from flatgrad.ad.labelled import holds_traced, is_table, operations
from flatgrad.ad.labelled.columns import Column, is_traced, unboxed, unsupported
from flatgrad.ad.labelled.tables import (
    Table,
    boxed,
    columns_of,
    concretised,
    data_of,
    filled,
    have_same_labels,
    is_numeric,
    normalised,
)
from flatgrad.ad.numpy.functions.creation import asarray
from flatgrad.ad.numpy.handle import TracedArray


def table_of(container: Any) -> Table:
    """The table itself, or the table of an indexer such as ``loc``."""
    return container if is_table(container) else container.obj


def _by_position(container: Any, key: Any) -> Any:
    """The column that a traced scalar position indexes, or None. It lets a loop over rows compile without unrolling."""
    is_positional = not is_table(container) and getattr(container, "name", None) in ("iloc", "iat")
    if is_positional and container.obj.ndim == 1 and is_traced(key) and key.dtype.kind in "iu" and not key.ndim:
        return container.obj._values if is_numeric(container.obj._values) else None
    return None


def item(container: Any, key: Any) -> Any:
    if (column := _by_position(container, key)) is not None:
        return asarray(data_of(column))[key]
    if isinstance(container, pd.DataFrame) and isinstance(key, pd.DataFrame):
        return operations.where("where", container, key)
    return container[concretised(key)]


def _is_traced_mask(key: Any) -> bool:
    data = data_of(key._values) if isinstance(key, pd.Series) else key
    return is_traced(data) and data.dtype == bool and data.ndim == 1


def _same_indexer(container: Any, table: Table) -> Any:
    return table if is_table(container) else getattr(table, container.name)


def _written_columns(container: Any, key: Any) -> list[int]:
    """The positions of the columns that a store writes, found by making the store on a table of zeros."""
    table = table_of(container)
    if table.ndim == 1:
        return [0]
    marks = pd.DataFrame(np.zeros(table.shape), table.index, table.columns)
    with warnings.catch_warnings(action="ignore"):
        _same_indexer(container, marks)[key] = 1.0
    return np.flatnonzero((marks.to_numpy()[:, : table.shape[1]] == 1).any(axis=0)).tolist()


def _store_under_mask(container: Any, mask: Any, rest: tuple[Any, ...], value: Any) -> bool:
    """Store under a traced mask, by writing every row of a copy and then selecting.

    Returns False if the shape or the dtypes would depend on the mask.
    """
    table = table_of(container)
    is_aligned = (
        isinstance(value, pd.Series) and getattr(container, "name", None) == "loc" and value.index.equals(table.index)
    )
    is_by_place = len(mask) == len(table) and (not is_table(mask) or mask.index.equals(table.index))
    if not is_by_place or not (
        is_aligned or (isinstance(value, int | float | np.number | TracedArray) and not np.ndim(value))
    ):
        return False
    key = (np.ones(len(table), bool), *rest) if rest else np.ones(len(table), bool)
    places, old, new = _written_columns(container, key), columns_of(table), table.copy()
    if any(not is_numeric(old[k]) or data_of(old[k]).dtype.kind not in "fc" for k in places):
        return False
    del old
    store(_same_indexer(container, new), key, value)
    if new.shape != table.shape:
        return False
    operations.make_writable(table, places)
    for k in places:
        chosen = Column(np.where(unboxed(mask), *(data_of(columns_of(own)[k]) for own in (new, table))))
        table.iloc[slice(None) if table.ndim == 1 else (slice(None), k)] = chosen
    return True


def _is_whole_columns(container: Any, key: Any) -> bool:
    """Whether a store replaces whole columns instead of writing into them."""
    return isinstance(container, pd.DataFrame) and not isinstance(key, slice) and not is_bool_indexer(key)


def _has_traced(value: Any) -> bool:
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else None
    return holds_traced(value) or is_traced(value) if items is None else any(map(_has_traced, items))


def store(container: Any, key: Any, value: Any) -> None:
    table = table_of(container)
    if isinstance(container, pd.DataFrame) and isinstance(key, pd.DataFrame):
        if not have_same_labels(key, table):
            unsupported("write under a mask with other labels")
        new = operations.where("mask", table, key, value)
        return store(table.iloc, (slice(None), slice(None)), new)
    rows, *rest = key if type(key) is tuple and key else (key,)
    if _is_traced_mask(rows) and _store_under_mask(container, rows, concretised(tuple(rest)), value):
        return None
    key = concretised(key)
    if _has_traced(value) and not _is_whole_columns(container, key):
        operations.make_writable(table, _written_columns(container, key))
    if is_traced(value) and value.ndim == 2:
        like = container[key] if not _is_whole_columns(container, key) else pd.DataFrame(0.0, table.index, key)
        value = filled(like, np.broadcast_to(value, like.shape).copy())
    elif is_traced(value) and value.ndim == 1 and _is_whole_columns(container, key):
        value = value.copy()
    container[key] = boxed(value)
    normalised(table)
    return None
