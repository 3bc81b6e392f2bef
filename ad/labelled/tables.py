"""Converts the columns of tables to and from traced values."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from flatgrad.ad.core import tree
from flatgrad.ad.labelled import holds_traced, is_data_array, is_table, is_traced_column
from flatgrad.ad.labelled.columns import (
    NUMBERS,
    Column,
    Number,
    TracedDtype,
    is_traced,
    known,
    stacked,
    unboxed,
    unsupported,
)
from flatgrad.ad.numpy.functions.creation import asarray
from flatgrad.ad.numpy.handle import TracedArray

Table = Any  # a Series or a DataFrame
VERSION = int(pd.__version__.partition(".")[0])


def copies_on_write() -> bool:
    """Whether copy-on-write is on. Without it, tables share memory with their slices and their source arrays."""
    return VERSION >= 3 or pd.options.mode.copy_on_write is True


def owns_its_numbers(table: Table) -> bool:
    """Whether a write to this table can change no other table."""
    return copies_on_write() or not (getattr(table, "_is_cached", False) or table._is_copy is not None)


def columns_of(table: Table) -> list[Any]:
    return [table._values] if table.ndim == 1 else list(table._iter_column_arrays())


def is_numeric(values: Any) -> bool:
    return type(values) is Column or (type(values) is np.ndarray and values.dtype.kind in "biufc")


def data_of(values: Any) -> Any:
    return values.data if type(values) is Column else values


def replace_contents(table: Table, other: Table) -> None:
    """Give ``table`` the contents of ``other``, as pandas' in-place operators do, with no warning about copies."""
    table._update_inplace(other, **({} if VERSION >= 3 else {"verify_is_copy": False}))


def put(table: Table, new: Mapping[int, Any]) -> Table:
    """Replace some columns in place, by arrays that nothing else refers to."""
    for k, values in new.items():
        column = pd.Series(values, table.index, values.dtype, copy=False)
        if table.ndim == 1:
            replace_contents(table, column)
        else:
            table.isetitem(k, column)
    return table


def replaced(table: Table, new: Mapping[int, Any]) -> Table:
    """Like ``put``, but in a shallow copy, which pandas knows to share the other columns."""
    return put(table.copy(deep=False), new) if new else table


def as_column(data: Any) -> Any:
    return Column(data) if is_traced(data) else np.array(known(data))


def lifted(x: Any) -> Any:
    """A table whose numeric columns are all ``Column``s, so that they accept traced operands."""
    if not is_table(x):
        return x
    return replaced(
        x, {k: Column(own.copy()) for k, own in enumerate(columns_of(x)) if type(own) is np.ndarray and is_numeric(own)}
    )


def of_one_dtype(table: Table) -> Table:
    """Convert numeric columns to their common dtype. pandas would transpose a mix of traced and plain ones as
    objects."""
    kinds = {data_of(own).dtype.kind if is_numeric(own) else "O" for own in columns_of(table)}
    return filled(table, asarray(array_of(table)).copy()) if table.ndim == 2 and kinds <= set("iufc") else table


def _normalised_column(values: Any) -> Any:
    if type(values) is Column:
        return values if is_traced(values.data) else as_column(values.data)
    if type(values) is not np.ndarray or values.dtype != object or {Number, TracedArray}.isdisjoint(map(type, values)):
        return values
    items = [x.value if type(x) is Number else x for x in values]
    if all(x is None or isinstance(x, NUMBERS) or (type(x) is TracedArray and not x.ndim) for x in items):
        kinds = {np.result_type(getattr(x, "dtype", x)).kind == "b" for x in items}
        if len(kinds) == 1:
            return as_column(stacked(items))
    items = [known(x) if type(x) is TracedArray and not is_traced(x) else x for x in items]
    return values if all(a is b for a, b in zip(items, values, strict=True)) else np.fromiter(items, object, len(items))


def _mapped(function: Callable[[Any], Any], x: Any) -> Any:
    """Map a function over the items of a list, a tuple or a dict. None for anything else."""
    if type(x) is dict:
        return {key: function(item) for key, item in x.items()}
    return type(x)(map(function, x)) if type(x) in (list, tuple) else None


def normalised(x: Any) -> Any:
    """Normalise a result of pandas, so that exactly its traced columns are ``Column``s. Tables are changed in place."""
    if is_table(x):
        for labels in x.axes:
            if any(type(level.dtype) is TracedDtype for level in getattr(labels, "levels", [labels])):
                unsupported("use traced values as labels")
        pairs = [(own, _normalised_column(own)) for own in columns_of(x)]
        return put(x, {k: new for k, (own, new) in enumerate(pairs) if new is not own})
    if type(x) is Number or type(x) is Column:
        x = unboxed(x)
    if type(x) is TracedArray:
        return x if x.ndim or is_traced(x) else known(x)
    return x if (items := _mapped(normalised, x)) is None else items


def replace_arrays(table: Table, replace: Callable[[Any], Any]) -> None:
    """Apply ``replace`` to the traced data in place, as when a transform ends and leaves plain values."""
    new = {}
    for k, own in enumerate(columns_of(table)):
        if type(own) is Column and (data := replace(own.data)) is not own.data:
            own.data, new[k] = data, as_column(data)
        elif type(own) is np.ndarray and is_traced_column(own):
            own[:] = np.fromiter(map(replace, own), object, len(own))
    put(table, new)


def concretised(x: Any) -> Any:
    """A key or option with its traced integers and masks made concrete.

    Floats are refused: they would lose derivatives.
    """
    if type(x) in (list, tuple):
        return type(x)(map(concretised, x))
    if type(x) is dict:
        return {key: concretised(item) for key, item in x.items()}
    if type(x) is slice:
        return slice(*concretised((x.start, x.stop, x.step)))
    if is_table(x) and holds_traced(x):
        return replaced(x, {k: concretised(own.data) for k, own in enumerate(columns_of(x)) if type(own) is Column})
    if is_traced(x) and x.dtype.kind in "fc":
        unsupported("take a traced float for a label or an option")
    return x if type(x) is not TracedArray else known(x) if x.ndim else known(x).item()


def boxed(x: Any) -> Any:
    """Wrap traced values so that pandas accepts them: a vector as a ``Column``, and a scalar as a ``Number``."""
    if type(x) is not TracedArray:
        return x if (items := _mapped(boxed, x)) is None else items
    if not is_traced(x):
        return known(x)
    if x.ndim > 1:
        unsupported(f"take a traced array of {x.ndim} dimensions here")
    return Column(x) if x.ndim else Number(x)


def with_placeholders(x: Any) -> Any:
    """``x`` with arrays of ones as placeholders for its traced values, for questions that do not depend on them."""
    if is_table(x):
        columns = enumerate(columns_of(x))
        return put(x.copy(), {k: with_placeholders(own.data) for k, own in columns if type(own) is Column})
    if is_data_array(x):
        return x.copy(data=np.ones(x.shape, x.dtype))
    if type(x) is TracedArray:
        return np.ones(x.shape, x.dtype)[()] if is_traced(x) else known(x)
    return x if (items := _mapped(with_placeholders, x)) is None else items


def filled(like: Table, array: Any) -> Table:
    """A table with the labels of another, whose columns are views of an array."""
    if like.ndim == 1:
        return like._constructor(Column(array), like.index, name=like.name, copy=False)
    frame = like._constructor(dict(enumerate(map(Column, array.T))), like.index, copy=False)
    frame.columns = like.columns
    return frame


def to_numpy(table: Table, dtype: Any = None, copy: bool = False, na_value: Any = np.nan) -> Any:
    """The table's values as an array. It is read-only where pandas might return a view and we cannot."""
    columns = columns_of(table)
    kinds = {data_of(own).dtype.kind == "b" for own in columns}
    if not all(map(is_numeric, columns)) or (len(kinds) > 1 and dtype is None):
        unsupported("make an array of objects from traced columns and others")
    parts = [asarray(data_of(own)) for own in columns]
    array = view = parts[0][:] if table.ndim == 1 else np.stack(parts).T
    if na_value is not np.nan:
        array = np.where(np.isnan(array), na_value, array)
    if copy or (dtype is not None and dtype != array.dtype):
        array = array.astype(array.dtype if dtype is None else dtype)
    if array is view and copies_on_write() == (table.ndim == 1):
        array.setflags(write=False)
    return array


def array_of(x: Any) -> Any:
    """The numbers of a table or of an Index. A list may hold traced ones."""
    if is_table(x) or isinstance(x, pd.Index):
        return to_numpy(x) if holds_traced(x) else x.to_numpy()
    return asarray(x) if type(x) in (list, tuple) and any(map(is_traced, x)) else x


def have_same_labels(a: Table, b: Table) -> bool:
    return a.ndim == b.ndim and all(x.equals(y) for x, y in zip(a.axes, b.axes, strict=True))


@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """A table's static part: its labels, and its columns other than those at ``places``."""

    like: Table
    places: tuple[int, ...]

    def __hash__(self) -> int:
        return hash((self.like.shape, self.places))

    def __eq__(self, other: object) -> bool:
        if type(other) is not Labels or (self.places, type(self.like)) != (other.places, type(other.like)):
            return False
        a, b = self.like, other.like
        is_named_alike = a.ndim == 2 or a.name == b.name
        return is_named_alike and all(x.identical(y) for x, y in zip(a.axes, b.axes, strict=True)) and a.equals(b)

    def __repr__(self) -> str:
        return " by ".join(str(list(labels[:5])) for labels in self.like.axes)

    def names(self) -> list[Any]:
        return ["values"] if self.like.ndim == 1 else [self.like.columns[k] for k in self.places]

    def build(self, columns: Sequence[Any]) -> Any:
        """Rebuild the table, with zeros for a column that is None.

        Arrays of another shape, as in a Jacobian, get no labels.
        """
        length = len(self.like)
        columns = [np.zeros(length) if x is None else x for x in columns]
        if any(getattr(x, "shape", None) != (length,) for x in columns):
            return columns[0] if self.like.ndim == 1 else dict(zip(self.names(), columns, strict=True))
        new = [as_column(x.copy()) for x in columns]
        return put(self.like.copy(), dict(zip(self.places, new, strict=True)))


def taken_apart(table: Table, kinds: str = "") -> tuple[list[Any], Labels]:
    """Split a table into its labels and its data: the traced columns, and the plain ones whose dtype is of these
    kinds."""
    columns = dict(enumerate(columns_of(table)))
    chosen = {k: x for k, x in columns.items() if type(x) is Column or (is_numeric(x) and x.dtype.kind in kinds)}
    like = put(table.copy(), {k: np.zeros(len(table)) for k in chosen})
    if holds_traced(like):
        unsupported("keep traced numbers among other objects in one column")
    return list(map(data_of, chosen.values())), Labels(like, tuple(chosen))


class TableNode:
    """A table as a tree node, which unflattens to a table. In users' trees, tables are leaves."""

    def __init__(self, columns: list[Any], layout: Labels) -> None:
        self.parts = columns, layout


def as_node(table: Table) -> TableNode:
    return TableNode(*taken_apart(table, "fc"))


def _as_node(layout: Labels, given: Any) -> Any:
    """Convert a table's tangent or cotangent to a node.

    It may be an array of the same shape, or a table with the same labels.
    """
    if np.shape(given) != layout.like.shape or (is_table(given) and not have_same_labels(given, layout.like)):
        return given
    array = asarray(array_of(given))
    return TableNode([array] if array.ndim == 1 else [array[:, k] for k in layout.places], layout)


_KIND = tree.Kind("table", lambda node: node.parts, Labels.build, Labels.names, project=_as_node, wraps_a_leaf=True)
tree.RESOLVERS.insert(0, lambda cls: _KIND if cls is TableNode else None)

# How a branch or a loop carries a table. A plain Series can take the place of a traced one.
CARRIED = tree.Kind("table", lambda table: taken_apart(table, "fc" if table.ndim == 1 else ""), Labels.build)
