"""Our implementations of operators, ufuncs, and the methods in which pandas would need a traced column's values."""

import inspect
import operator
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from flatgrad.ad.core import heap
from flatgrad.ad.labelled import holds_traced, is_table, reductions
from flatgrad.ad.labelled.columns import Column, as_python, is_traced, known, unboxed, unsupported
from flatgrad.ad.labelled.tables import (
    Table,
    array_of,
    as_column,
    boxed,
    columns_of,
    concretised,
    copies_on_write,
    data_of,
    filled,
    have_same_labels,
    is_numeric,
    lifted,
    normalised,
    put,
    replace_contents,
    with_placeholders,
)
from flatgrad.ad.numpy.functions.creation import asarray
from flatgrad.ad.numpy.handle import TracedArray

_OPERATORS = {np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.divide: operator.truediv}


def _is_by_rows(axis: object) -> bool:
    return axis in (0, "index", "rows")


def _as_array(x: Any) -> Any:
    return x if is_table(x) else array_of(x)


def _operand(x: Any, like: Table, axis: object = 1) -> Any:
    """Convert an operand for arithmetic with the table ``like``. An array gets the labels that pandas would give it."""
    x = _as_array(x)
    if like.ndim == 1 or not is_traced(x) or not x.ndim:
        return boxed(lifted(x))
    if x.ndim == 1:
        return pd.Series(Column(x), like.index if _is_by_rows(axis) else like.columns)
    return filled(like, np.broadcast_to(x, like.shape))


def operate(function: Callable[..., Any], *operands: Any) -> Any:
    """Apply a Python operator. Arithmetic on an Index alone gives an array, since labels cannot be traced."""
    like = max(filter(is_table, operands), key=np.ndim, default=None)
    if like is None:
        return function(*map(unboxed, map(_as_array, operands)))
    if function in (operator.matmul, np.matmul):
        return product(*operands)
    if len(operands) == 2 and like.ndim == 2 and function.__name__ not in ("lt", "le", "gt", "ge", "eq", "ne"):
        operands = _aligned(*operands)
    return function(*(_operand(x, like) for x in operands))


def _aligned(a: Any, b: Any, axis: object = 1) -> tuple[Any, Any]:
    """Align a DataFrame and a Series first. pandas would add missing columns as plain ones, which reject traced
    operands."""
    if not (is_table(a) and is_table(b)) or a.ndim == b.ndim or _is_by_rows(axis):
        return a, b
    return a.align(b, axis=1) if a.ndim == 2 else b.align(a, axis=1)[::-1]


def flexible(name: str, table: Table, other: Any, *args: Any, **options: Any) -> Table:
    """Call a flexible arithmetic or comparison method, such as ``add``."""
    axis = options.get("axis", args[0] if args else 1) if table.ndim == 2 else 0
    table, other = _aligned(table, other, axis) if options.get("level") is None else (table, other)
    return getattr(lifted(table), name)(_operand(other, table, axis), *boxed(args), **boxed(options))


def ufunc(function: np.ufunc, *inputs: Any, **options: Any) -> Any:
    tables = list(filter(is_table, inputs))
    if not options and (function is np.matmul or not tables):
        return operate(function, *inputs)
    if not tables or "out" in options or "where" in options:
        unsupported("give a ufunc these options")
    like = tables[0]
    if len(inputs) == 1 or all(x.ndim == 1 for x in tables):
        return function(*(_operand(x, like) for x in inputs), **options)
    if function in _OPERATORS and not options:
        return operate(_OPERATORS[function], *inputs)
    if not all(have_same_labels(x, like) for x in tables):
        unsupported("apply a ufunc to tables with different labels in this way")
    result = function(*map(array_of, inputs), **options)
    if np.shape(result) != like.shape:
        unsupported("broadcast a table")
    return filled(like, result)


def product(a: Any, b: Any) -> Any:
    """``a @ b``. pandas checks the labels and gives those of the result."""
    like = with_placeholders(a) @ with_placeholders(b)
    if is_table(a) and is_table(b):
        b = b if b.index.equals(a.axes[-1]) else b.reindex(a.axes[-1])
    result = asarray(array_of(a)) @ array_of(b)
    return filled(like, result) if is_table(like) else result


def _memory_of(values: Any) -> object:
    while getattr(values, "base", None) is not None:
        values = values.base
    return values.data.storage if type(values) is Column else values


def _is_reachable(things: Sequence[object]) -> bool:
    """Whether any of these objects is reachable from the user's code. The tracer's own records do not count."""
    wanted = {id(x) for x in things if x is not None}
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    return bool(wanted) and any(id(x.storage if type(x) is TracedArray else x) in wanted for x in heap.reach(frames))


def make_writable(table: Table, places: Sequence[int], dtype: np.dtype | None = None) -> None:
    """Make some columns able to hold traced values. They move to new memory, so nothing else may refer to the old."""
    columns = dict(enumerate(columns_of(table)))
    moving = {k for k in places if is_numeric(columns[k]) and (type(columns[k]) is not Column or dtype)}
    if not moving:
        return
    if getattr(table, "_is_cached", False) and not copies_on_write():
        unsupported("write traced values through a column that was taken from a DataFrame; write df.loc[rows, name]")
    would_be_copied = [k for k in moving if copies_on_write() and not table._mgr._has_no_reference(k)]
    old = {id(own): weakref.ref(own) for own in (_memory_of(columns[k]) for k in moving.difference(would_be_copied))}
    new = {k: own.copy() for k, own in columns.items() if id(_memory_of(own)) in old}
    new |= {k: Column(data_of(columns[k]).astype(dtype or data_of(columns[k]).dtype)) for k in moving}
    del columns
    put(table, new)
    if _is_reachable([memory() for memory in old.values()]):
        unsupported("write traced values into a table whose memory a slice or an array shares; write to a .copy()")


def in_place(function: Callable[..., Any], table: Table, other: Any) -> Table:
    """An in-place operator such as ``+=``. Without copy-on-write, a Series writes into its own memory."""
    result = normalised(operate(function, table, other))
    result = result if have_same_labels(result, table) else result.reindex_like(table)
    is_same_dtype = table.ndim == 1 and data_of(result._values).dtype == data_of(table._values).dtype
    if is_same_dtype and not copies_on_write() and (holds_traced(table) or not table._is_cached):
        make_writable(table, [0])
        table._values[:] = result._values
    else:
        replace_contents(table, result)
    return table


def _by_column(x: Any, like: Table, axis: object = None) -> list[Any]:
    """An argument's part for each column of a DataFrame: a Series, a vector or a scalar."""
    x, count = _as_array(x), like.shape[1]
    if isinstance(x, pd.DataFrame):
        x = x if x.columns.equals(like.columns) else x.reindex(columns=like.columns)
        return [x.iloc[:, k] for k in range(count)]
    if not np.ndim(x) or (np.ndim(x) == 1 and _is_by_rows(axis)):
        return [x] * count
    if isinstance(x, pd.Series) and axis is not None:
        x = x if x.index.equals(like.columns) else x.reindex(like.columns)
        return [normalised(x.iloc[k]) for k in range(count)]
    if np.shape(x) != like.shape:
        unsupported("broadcast this argument over a DataFrame")
    return list(asarray(x).T)


def _columnwise(name: str, own: Callable[..., Any], table: Table, *operands: Any, axis: object = None) -> Table:
    """Apply ``own``, which computes a Series' values, to each column. Untraced columns use pandas' method ``name``."""
    if table.ndim == 2:
        parts = zip(*(_by_column(x, table, axis) for x in (table, *operands)), strict=True)
        columns = [_columnwise(name, own, *part)._values.copy() for part in parts]
        return put(table.copy(deep=False), dict(enumerate(columns)))
    operands = tuple(map(_as_array, operands))
    if not any(holds_traced(x) or is_traced(x) for x in (table, *operands)):
        return getattr(table, name)(*map(known, operands))
    if not is_numeric(table._values):
        return getattr(table, name)(*concretised(operands))
    if any(np.ndim(x) and not isinstance(x, pd.Series) and np.shape(x) != table.shape for x in operands):
        unsupported("broadcast this argument over a Series")
    return put(table.copy(deep=False), {0: as_column(own(table, *operands))})


def _along(x: Any, like: pd.Series, fill: object = np.nan) -> Any:
    """The values of an argument, aligned with the index of ``like``."""
    if isinstance(x, pd.Series) and not x.index.equals(like.index):
        x = x.reindex(like.index, fill_value=fill)
    return x if np.ndim(x := unboxed(x)) else as_python(x)


def _select(is_kept: Any, data: Any, other: Any) -> Any:
    if not is_traced(is_kept) and known(is_kept).all():  # then pandas keeps the dtype
        return data.copy()
    if (data.dtype.kind == "b") != (np.result_type(getattr(other, "dtype", other)).kind == "b"):
        unsupported("mix booleans with numbers or missing values")
    return np.where(is_kept, data, other)


def where(name: str, table: Table, cond: Any, other: Any = np.nan, *, axis: object = None) -> Table:
    """``where`` or ``mask``. Both replace the rows whose labels the condition lacks."""

    def own(series: pd.Series, cond: Any, other: Any) -> Any:
        truth = asarray(_along(cond, series, name == "mask"))
        if truth.dtype != bool:
            unsupported("take numbers for a condition")
        return _select(truth if name == "where" else ~truth, unboxed(series), _along(other, series))

    cond, other = (normalised(x(table)) if callable(x) else x for x in (cond, other))
    if table.ndim == 2 and isinstance(cond, pd.Series):
        cond = pd.concat([cond] * table.shape[1], axis=1).set_axis(table.columns, axis=1)
    return _columnwise(name, own, table, cond, other, axis=axis)


def fillna(table: Table, value: Any) -> Table:
    def own(series: pd.Series, value: Any) -> Any:
        data = unboxed(series)
        return (
            np.where(np.isnan(data), _along(value, series), data).astype(data.dtype)
            if data.dtype.kind in "fc"
            else data.copy()
        )

    if type(value) is dict and table.ndim == 2:
        places = {k: value[name] for k, name in enumerate(table.columns) if name in value}
        return put(table.copy(), {k: fillna(table.iloc[:, k], x)._values.copy() for k, x in places.items()})
    value = normalised(pd.Series(boxed(value))) if type(value) is dict else value
    if value is None or (np.ndim(value) and not is_table(value)):
        unsupported("fill missing values with this")
    return _columnwise("fillna", own, table, value, axis=1)


def clip(table: Table, lower: Any = None, upper: Any = None, *, axis: object = None, out: None = None) -> Table:
    """As in pandas, a NaN bound is ignored, and scalar bounds are swapped if necessary, but array bounds are not."""

    def own(series: pd.Series, lower: Any, upper: Any) -> Any:
        if any(is_table(x) and not x.index.equals(series.index) for x in (lower, upper)):
            unsupported("clip to bounds with other labels")
        data = unboxed(series)
        low, high = (None if x is None else _along(x, series) for x in (lower, upper))
        if is_scalar and low is not None and high is not None:
            low, high = (as_python(np.where(low > high, a, b)[()]) for a, b in ((high, low), (low, high)))
        raised = data.copy() if low is None else np.maximum(data, np.where(low != low, data, low))
        if high is None:
            return raised
        lowered = np.minimum(raised, np.where(high != high, raised, high))
        return lowered if is_scalar or low is None else np.where((low > high) & (data <= high), raised, lowered)

    is_scalar = not np.ndim(_as_array(lower)) and not np.ndim(_as_array(upper))
    if out is not None:
        unsupported("clip with out=")
    return _columnwise("clip", own, table, lower, upper, axis=axis)


def isna(x: Any) -> Any:
    if is_table(x):
        return _columnwise("isna", lambda series: reductions.is_missing(unboxed(series)), x)
    return reductions.is_missing(asarray(x))[()]


def along_rows(name: str, frame: pd.DataFrame, axis: object, **options: Any) -> Any:
    """A reduction or an accumulation across the columns, or with ``axis=None`` of all the numbers."""
    like = getattr(with_placeholders(frame), name)(axis=axis, **options)
    if axis is None and is_table(like):  # before pandas 3, some methods treat axis=None as axis=0
        return getattr(frame, name)(axis=0, **options)
    if options.get("numeric_only"):
        frame = frame.iloc[:, list(map(is_numeric, columns_of(frame)))]
    matrix = asarray(array_of(frame))
    counts = {key: options[key] for key in ("skipna", "min_count", "ddof") if key in options}
    if name in reductions.ACCUMULATIONS:
        return filled(like, reductions.accumulated(name, matrix, **counts))
    result = reductions.reduced(name, matrix.ravel() if axis is None else matrix, **counts)
    return result if axis is None else filled(like, result)


def paired(name: str, a: pd.Series, other: pd.Series) -> Any:
    """``cov`` or ``corr``, over the labels at which both have a value."""
    x, y = map(unboxed, a.align(other, join="inner"))
    absent = np.isnan(x) | np.isnan(y)
    x, y = (np.where(absent, np.nan, own) for own in (x, y))
    products = (x - reductions.reduced("mean", x)) * (y - reductions.reduced("mean", y))
    covariance = reductions.reduced("sum", products, min_count=2) / (np.sum(~absent) - 1)
    return covariance if name == "cov" else covariance / (reductions.reduced("std", x) * reductions.reduced("std", y))


def rows(frame: pd.DataFrame) -> Iterator[tuple[object, pd.Series]]:
    return ((label, normalised(frame.iloc[k].copy())) for k, label in enumerate(frame.index))


def windowed(name: str, windows: Any, **options: Any) -> Table:
    """A rolling or expanding reduction. pandas supplies the window bounds, and computes the plain columns."""
    table, settings = windows.obj, {key: getattr(windows, key) for key in windows._attributes}
    if settings.get("axis") or settings.get("method") == "table" or (not table.axes[-1].is_unique and table.ndim == 2):
        unsupported("take windows across columns, or of columns that share a name")
    result = getattr(type(windows)(with_placeholders(table), selection=windows._selection, **settings), name)(**options)
    indexer = windows._get_window_indexer()
    least = indexer.window_size if windows.min_periods is None else windows.min_periods
    start, end = indexer.get_window_bounds(len(table), least, windows.center, windows.closed, windows.step)
    labels = [result.name] if result.ndim == 1 else result.columns
    sources = [table._values] if table.ndim == 1 else [table[label]._values for label in labels]
    new = {
        k: Column(reductions.in_windows(name, own.data, start, end, least, options.get("ddof", 1)))
        for k, own in enumerate(sources)
        if type(own) is Column
    }
    return put(result, new)


def constructed(cls: type, data: Any = None, *args: Any, **options: Any) -> Table:
    """``pd.Series`` or ``pd.DataFrame``."""
    options |= dict(
        zip(("index", "dtype", "name") if cls is pd.Series else ("index", "columns", "dtype"), args, strict=False)
    )
    if cls is pd.DataFrame and type(data) in (list, tuple):
        if all(isinstance(row, TracedArray | np.ndarray) and row.ndim for row in data):
            data = np.stack(list(map(asarray, data)))
        else:
            data = [row.astype(object) if is_table(row) else row for row in data]
    dtype = options.pop("dtype", None)
    if cls is pd.DataFrame and type(data) is TracedArray and data.ndim == 2:
        is_copy = copies_on_write() if options.get("copy") is None else options["copy"]
        table = filled(cls(with_placeholders(data), **options), data.copy() if is_copy else data)
    else:
        table = normalised(cls(boxed(data), **options))
    return table if dtype is None else table.astype(dtype)
