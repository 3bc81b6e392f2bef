"""pandas' Series and DataFrames, called tables here, and xarray's DataArrays, with traced values in them.

A table is pandas' own object, whose traced columns are extension arrays (``columns.py``). So pandas does all the work
on labels, and asks a column only to gather, to do arithmetic and to reduce. ``calls.py`` lists the operations that are
known to give the same results as on plain numbers, and refuses the rest.

Only this file and ``xarrays.py`` are imported when pandas is not in use.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.core.dispatch import ArrayMethods, implements, is_of_pandas, is_of_xarray
from flatgrad.ad.core.types import Tree
from flatgrad.ad.labelled import xarrays

if TYPE_CHECKING:
    from flatgrad.ad.labelled import calls, tables

__all__ = ["calls", "is_of_pandas", "is_of_xarray", "tables"]


def __getattr__(name: str) -> Any:
    if name not in ("calls", "tables"):
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")


@functools.lru_cache(256)
def is_table_class(cls: type) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and issubclass(cls, (pandas.Series, pandas.DataFrame))


def is_table(x: object) -> bool:
    """Whether this is a Series or a DataFrame."""
    return is_table_class(type(x))  # type: ignore[arg-type]


def is_data_array(x: object) -> bool:
    return is_of_xarray(x) and isinstance(x, sys.modules["xarray"].DataArray)


def has_labels(x: object) -> bool:
    return is_table(x) or is_data_array(x)


def is_traced_column(values: Any) -> bool:
    if type(values) is np.ndarray:
        return values.dtype == object and any(issubclass(cls, ArrayMethods) for cls in set(map(type, values.flat)))
    return type(values).__module__.startswith(__name__)


@implements("labelled and traced")
def holds_traced(x: Any) -> bool:
    """Whether ``x`` is a table that holds traced values, or an indexer, group-by or window object of one."""
    if not is_of_pandas(x):
        return False
    table: Any = x if is_table(x) else getattr(x, "obj", None)
    return (
        is_table(table)
        and hasattr(table, "_mgr")
        and any(is_traced_column(block.values) for block in table._mgr.blocks)
    )


@implements("labelled numbers")
def numbers(x: Any) -> Any:
    """The values of a traced table or DataArray, as an array. Anything else is returned unchanged."""
    if is_data_array(x):
        return x.variable._data if isinstance(x.variable._data, ArrayMethods) else x
    return __getattr__("tables").to_numpy(x) if is_table(x) and holds_traced(x) else x


def _with_nodes(whole: Tree, node_for: Callable[[Any], Any]) -> Tree:
    """Replace tables and DataArrays by tree nodes, which flatten to arrays and keep their labels through a
    transform."""
    if "pandas" not in sys.modules:
        return whole
    leaves, structure = tree.flatten(whole)
    return structure.unflatten(map(node_for, leaves)) if any(map(has_labels, leaves)) else whole


def as_inputs(whole: Tree) -> Any:
    """Prepare a transform's arguments, so that the values of each table and DataArray can be traced."""

    def node_for(x: Any) -> Any:
        return __getattr__("tables").as_node(x) if is_table(x) else xarrays.as_node(x, x.data) if has_labels(x) else x

    return _with_nodes(whole, node_for)


def as_outputs(whole: Tree, current: Callable[[Any], Any]) -> Tree:
    """Prepare a transform's results, in which only tables and DataArrays that hold traced values become nodes.

    ``current`` gives the handle of a plain array that has been promoted. A DataArray without axes becomes a scalar.
    """

    def node_for(x: Any) -> Any:
        if is_data_array(x) and isinstance(data := current(x.variable._data), ArrayMethods):
            return xarrays.as_node(x, data) if x.ndim else data[()]
        return __getattr__("tables").as_node(x) if is_table(x) and holds_traced(x) else x

    return _with_nodes(whole, node_for)


@implements("labelled ufunc")
def _ufunc(*args: Any, **kwargs: object) -> object:
    return __getattr__("calls").ufunc(*args, **kwargs)
