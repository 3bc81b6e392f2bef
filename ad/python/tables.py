"""The hooks for pandas and xarray. They record reads and writes, and leave the computation to ``ad/labelled``."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any

import numpy as np

from flatgrad.ad import labelled
from flatgrad.ad.core import heap
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.python.effects import Effects
from flatgrad.ad.python.memory.exposure import current, exposed
from flatgrad.ad.python.memory.mutation import is_traced_data, will_change
from flatgrad.ad.python.memory.regions import will_write
from flatgrad.ad.python.memory.session import is_older, local, look
from flatgrad.ad.python.memory.slots import AllEntries
from flatgrad.ad.python.memory.unhooked import PURE, is_traced, is_users, name_of, reaches_traced, unhooked
from flatgrad.ad.python.methods import as_array, resolved

Function = Callable[..., Any]
_TAKE_ANY_FUNCTION = ("apply", "map", "pipe")
_NAMES = ("sum", "prod", "mean", "std", "var", "min", "max", "any", "all", "cumsum", "cumprod", "clip", "round")
_AS_METHODS = {getattr(np, name): name for name in _NAMES} | {np.amin: "min", np.amax: "max", np.around: "round"}


def _items(x: Any) -> Any:
    """The items of a list, a tuple or a dict; nothing if all are plain atoms. None for any other object."""
    items = x.values() if type(x) is dict else x if type(x) in (list, tuple) else None
    return () if items is not None and heap.ATOMS.issuperset(map(type, items)) else items


def _mapped(function: Function, x: Any) -> Any:
    """Map a function over the leaves of nested lists, tuples and dicts."""
    if (items := _items(x)) is None:
        return function(x)
    new = [_mapped(function, item) for item in items]
    if all(a is b for a, b in zip(items, new, strict=True)):
        return x
    return dict(zip(x, new, strict=True)) if type(x) is dict else type(x)(new)


def _is_users_function(x: object) -> bool:
    inner = x.func if type(x) is functools.partial else x.__func__ if type(x) is MethodType else x
    return is_users(inner) or (callable(x) and is_users(type(x).__call__))


def _is_theirs(x: object) -> bool:
    return labelled.is_of_pandas(x) or labelled.is_of_xarray(x)


def are_among(*things: Any) -> bool:
    """Whether these arguments contain a pandas or xarray object."""
    return "pandas" in sys.modules and any(
        _is_theirs(x) if (items := _items(x)) is None else are_among(*items) for x in things
    )


def needs_tracing(*things: Any) -> bool:
    """Whether pandas would see a traced value in these objects, or get one from a function among them."""
    for x in things:
        if (items := _items(x)) is not None:
            found = needs_tracing(*items)
        elif labelled.is_of_pandas(x):
            found = labelled.holds_traced(x)
        else:
            found = is_traced(x) or is_traced_data(x) or (type(x) is not slice and reaches_traced([x]))
        if found:
            return True
    return False


def _callback(function: Function) -> Function:
    return labelled.calls.UsersFunction(resolved(function), getattr(function, "__name__", name_of(function)))


def _given(x: Any) -> Any:
    def one(x: Any) -> object:
        if type(x) is RunTimeArray:
            return x.specialised("gives pandas")
        return _callback(x) if _is_users_function(x) else x

    look(x)
    return _mapped(one, exposed(x))


def without_labels(x: Any) -> Any:
    return _mapped(lambda own: as_array(own) if _is_theirs(own) else own, x)


def call(function: Function, args: Sequence[object], kwargs: Mapping[str, object], effects: Effects | None) -> Any:
    ours = functools.partial(labelled.calls.call, function)
    if args and callable(args[0]) and name_of(function).rpartition(".")[2] in _TAKE_ANY_FUNCTION:
        is_of_table = labelled.is_table(getattr(function, "__self__", None)) and not isinstance(args[0], np.ufunc)
        args = (_callback(args[0]) if is_of_table else args[0], *args[1:])
    for table in effects.writes if effects else ():
        will_write_to(table)
    return unhooked(ours, _given(args), _given(kwargs), (effects or PURE)._replace(writes=()), function)


def _through_xarray(function: Function, args: Sequence[Any], kwargs: Mapping[str, object]) -> Any:
    """Dispatch a NumPy call to xarray as NumPy would, but with hooks. NotImplemented if it would not."""
    for x in filter(labelled.is_of_xarray, args if isinstance(function, np.ufunc) else ()):
        if (result := resolved(x.__array_ufunc__)(function, "__call__", *args, **kwargs)) is not NotImplemented:
            return result
    if not args or not labelled.is_of_xarray(args[0]) or (name := _AS_METHODS.get(function)) is None:
        return NotImplemented
    options = {} if name in ("clip", "round") else {"axis": args[1] if args[1:] else None}
    return resolved(getattr(args[0], name))(*args[1 + len(options) :], **{**options, **kwargs})


def numpy_call(function: Function, is_pure: bool, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    if (result := _through_xarray(function, args, kwargs)) is not NotImplemented:
        return result
    return unhooked(labelled.calls.numpy_function, (function, is_pure, _given(args), _given(kwargs)), {}, PURE)


def operate(function: Function, operands: Sequence[object]) -> Any:
    return unhooked(labelled.calls.operate, (function, *_given(operands)), {}, PURE)


def into_array(operation: Function, array: Any, other: Any) -> Any:
    """``array += other``. If ``other`` is a table, the result is a table that shares the array's memory."""
    array = operation(array, unhooked(labelled.tables.array_of, [other], {}, PURE))
    return unhooked(labelled.tables.filled, (other, current(array)), {}, PURE) if labelled.is_table(other) else array


def item(container: object, key: object) -> Any:
    return unhooked(labelled.calls.item, (container, _given(key)), {}, PURE)


def attribute(owner: object, name: str) -> Any:
    return unhooked(labelled.calls.attribute, (owner, name), {}, PURE)


def will_write_to(table: Any) -> None:
    """Prepare for a write to a table. A new one shares only labels with older ones, and pandas never writes those."""
    is_own = labelled.is_table(table) and labelled.tables.owns_its_numbers(table)
    if is_own and not is_older(table, local.now.level):
        will_write(AllEntries(vars(table), table))
    else:
        will_change(table, f"writes to a {type(table).__name__}")


def store(container: Any, key: object, value: object) -> None:
    will_write_to(container if labelled.is_table(container) else getattr(container, "obj", container))
    unhooked(labelled.calls.store, (container, _given(key), _given(value)), {}, PURE)


def store_attribute(table: object, name: str, value: object) -> None:
    will_write_to(table)
    unhooked(labelled.calls.store_attribute, (table, name, _given(value)), {}, PURE)


def labels_of(x: Any) -> list[object] | None:
    """The labels that ``in`` searches, if ``x`` is a pandas table or index. Otherwise None."""
    pandas = sys.modules.get("pandas")
    index = x.keys() if labelled.is_table(x) else x
    if pandas is None or not isinstance(index, pandas.Index) or isinstance(index, pandas.IntervalIndex):
        return None
    return list(index.get_level_values(0))
