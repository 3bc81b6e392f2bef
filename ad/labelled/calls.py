"""The pandas operations that are known to match their results on plain numbers. Any other is refused by name."""

import contextlib
import functools
import inspect
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from flatgrad.ad.core import refuse, state
from flatgrad.ad.core.errors import TraceError
from flatgrad.ad.labelled import (
    has_labels,
    holds_traced,
    is_of_pandas,
    is_table,
    is_traced_column,
    operations,
    subscripts,
    tables,
)
from flatgrad.ad.labelled.columns import ARITHMETIC, COMPARISONS, REMEDY, Unsupported, is_traced, unsupported
from flatgrad.ad.labelled.reductions import ACCUMULATIONS, REDUCTIONS
from flatgrad.ad.labelled.tables import boxed, concretised, normalised, with_placeholders

Function = Callable[..., Any]

# Methods that pandas runs itself. The parameters after a colon may take traced values; the others must be concrete.
_MOVING = """add_prefix add_suffix align:other,fill_value asfreq:fill_value assign:kwargs at_time between_time copy drop
droplevel filter get:default head insert:value items itertuples join:other keys melt merge:right pivot pop
reindex:fill_value reindex_like:other rename rename_axis repeat reset_index set_axis set_index shift:fill_value
sort_index squeeze stack swaplevel tail take to_frame to_list tolist transpose truncate tz_convert tz_localize
unstack:fill_value xs __len__ __iter__ __copy__ __deepcopy__"""
_COMPUTING = """abs argmax argmin astype bfill combine_first:other count diff dropna expanding ffill first_valid_index
groupby idxmax idxmin interpolate item last_valid_index median pct_change quantile resample rolling round sort_values
agg aggregate apply:args,kwargs map pipe:args,kwargs transform"""
_OF_GROUPS = """agg aggregate apply:args,kwargs asfreq bfill count cumcount diff ffill first get_group head last ngroup
pipe:args,kwargs shift:fill_value size tail transform __len__ __iter__"""
_OF_WINDOWS = ("sum", "mean", "var", "std", "min", "max")
_BY_TRANSPOSING = ("ffill", "bfill", "interpolate", "quantile")
_ABOUT_THE_LAYOUT = ("dtype", "dtypes")
_OF_OBJECTS = (
    "copy",
    "drop",
    "get",
    "items",
    "keys",
    "rename",
    "to_dict",
    "tolist",
    "Series",
    "DataFrame",
    "__getitem__",
)
_WITHOUT_NUMBERS = ("array", "plot", "style", "str", "dt", "cat", "sparse")
_AS_METHODS = {
    *REDUCTIONS,
    *ACCUMULATIONS,
    "amin",
    "amax",
    "argmin",
    "argmax",
    "round",
    "around",
    "transpose",
    "squeeze",
}


def _rows(text: str, *more: str) -> dict[str, list[str]]:
    return {name: values.split(",") for name, _, values in (word.partition(":") for word in [*text.split(), *more])}


OF_TABLES = _rows(_MOVING) | _rows(_COMPUTING, *REDUCTIONS, *ACCUMULATIONS)
OF_GROUPS = _rows(_OF_GROUPS, *REDUCTIONS, *ACCUMULATIONS)
OF_THE_MODULE = _rows("concat:objs merge:left,right")


def _notna(x: Any) -> Any:
    return ~operations.isna(x)


def _between(series: pd.Series, left: Any, right: Any, inclusive: str = "both") -> pd.Series:
    return tables.lifted(series).between(boxed(left), boxed(right), inclusive)


def _select_dtypes(frame: pd.DataFrame, *args: object, **kwargs: object) -> pd.DataFrame:
    numbered = with_placeholders(frame).set_axis(range(frame.shape[1]), axis=1)
    return frame.take(numbered.select_dtypes(*args, **kwargs).columns, axis=1)


# Methods that we implement. They receive their arguments unconverted.
OURS: dict[str, Function] = {
    "where": functools.partial(operations.where, "where"),
    "mask": functools.partial(operations.where, "mask"),
    "cov": functools.partial(operations.paired, "cov"),
    "corr": functools.partial(operations.paired, "corr"),
    "fillna": operations.fillna,
    "clip": operations.clip,
    "dot": lambda table, other: operations.product(table, other),
    "iterrows": operations.rows,
    "to_numpy": tables.to_numpy,
    "to_dict": lambda table, *args, **kwargs: table.astype(object).to_dict(*concretised(args), **kwargs),
    "between": _between,
    "select_dtypes": _select_dtypes,
    "__getitem__": subscripts.item,
    **dict.fromkeys(("isna", "isnull"), operations.isna),
    **dict.fromkeys(("notna", "notnull"), _notna),
    **{
        name: functools.partial(operations.flexible, name)
        for name in (
            *COMPARISONS,
            *ARITHMETIC,
            *(f"r{own}" for own in ARITHMETIC),
            "div",
            "rdiv",
            "divide",
            "multiply",
            "subtract",
        )
    },
}


class UsersFunction:
    """A user's function that pandas calls, as in ``apply``. ``function`` is its rewritten form, with hooks."""

    def __init__(self, function: Function, name: str) -> None:
        self.function, self.__name__ = function, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        earlier = state.refusal
        given = [x.copy() if isinstance(x, pd.Series) and x.dtype == object else x for x in args]  # pandas reuses a row
        result = self.function(*normalised(given), **normalised(kwargs))
        state.refusal = earlier  # a refusal that the hooks recovered from must not fail the pandas call
        return result if is_traced(result) and result.ndim > 1 else boxed(result)


def _has(test: Callable[[Any], bool], x: Any) -> bool:
    items = x.values() if type(x) is dict else x if type(x) in (list, tuple) else None
    return test(x) if items is None else any(_has(test, item) for item in items)


def _is_callback(x: object) -> bool:
    return type(x) is UsersFunction


def _is_traced(x: object) -> bool:
    return is_traced(x) or holds_traced(x) or _is_callback(x)


def _caught(earlier: object) -> BaseException | None:
    """The refusal raised since ``earlier``, if any. pandas may have caught it."""
    is_new = state.refusal and state.refusal is not earlier and state.refusal[0].__traceback__
    return state.refusal[0] if state.refusal and is_new else None


def _checked(name: str, run: Function, plainly: Function | None, /, *args: Any, **kwargs: Any) -> Any:
    """Call ``run``.

    If it fails, call ``plainly`` on plain placeholders, to tell a user's error from a limit of tracing.
    """
    earlier = state.refusal
    try:
        result = normalised(run(*args, **kwargs))
        if (error := _caught(earlier)) is None:
            return result
    except Exception as raised:
        error = _caught(earlier) or raised
    is_ours, has_callback = isinstance(error.__cause__, Unsupported), _has(_is_callback, (args, kwargs))
    if not is_ours and (isinstance(error, TraceError | Warning) or has_callback):
        raise error
    if plainly and not has_callback and not _has(lambda x: holds_traced(x) and not is_table(x), args):
        state.refusal = earlier
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            plainly(*with_placeholders(args), **with_placeholders(kwargs))
    elif isinstance(error, KeyError):
        raise error
    why = f"it would {error.__cause__}" if is_ours else f"{type(error).__name__}: {error}"
    raise refuse(f"uses {name} on traced values in a way that flatgrad cannot trace ({why}); {REMEDY}") from error


def _refusal(name: str) -> TraceError:
    return refuse(f"uses {name} on traced values, which flatgrad does not follow; {REMEDY}")


def _bound(function: Function, values: Sequence[str], /, *args: Any, **kwargs: Any) -> Any:
    """Call a pandas function. The parameters named in ``values`` may be traced, and the others are made concrete."""
    call = inspect.signature(function).bind(*args, **kwargs)
    for key, x in list(call.arguments.items()):
        call.arguments[key] = x if key == "self" else boxed(x) if key in values else concretised(x)
    return function(*call.args, **call.kwargs)


def _require_known_functions(known: Mapping[str, object], given: Any) -> None:
    """Refuse unsupported functions given to ``agg`` and similar methods.

    These look methods up by name, and before pandas 3 they also replace NumPy's functions by methods.
    """
    if type(given) in (list, dict):
        for item in given.values() if type(given) is dict else given:
            _require_known_functions(known, item)
    elif type(given) is tuple:
        _require_known_functions(known, given[-1])
    elif (
        type(given) is not UsersFunction
        and not isinstance(given, np.ufunc)
        and not (type(given) is str and given in known)
    ):
        unsupported(f"apply {getattr(given, '__name__', given)}; give a lambda, or the name of a method")


def _native(name: str, known: Mapping[str, Sequence[str]], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    method = getattr(type(owner), name)
    if name == "map" and owner.ndim == 1 and args and (type(args[0]) is dict or is_table(args[0])):
        mapping = args[0] if is_table(args[0]) else normalised(pd.Series(boxed(args[0])))
        return concretised(owner).map(mapping, *args[1:], **kwargs)
    if name in ("agg", "aggregate", "apply", "map", "transform"):
        _require_known_functions(known, args[0] if args else kwargs.get("func", kwargs.get("arg", kwargs)))
        if kwargs.get("raw") or kwargs.get("engine"):
            unsupported("apply a function with raw or engine")
    if isinstance(owner, pd.DataFrame) and (name in REDUCTIONS or name in ACCUMULATIONS):
        names = list(inspect.signature(method).parameters)[1:]
        options = concretised(dict(zip(names, args, strict=False)) | kwargs)
        axis = options.pop("axis", 0)
        if axis in (1, "columns") or (axis is None and name in REDUCTIONS):
            return operations.along_rows(name, owner, axis, **options)
    if name in ("transpose", "stack") or (name in _BY_TRANSPOSING and kwargs.get("axis") in (1, "columns")):
        owner = tables.of_one_dtype(owner)
    if is_table(owner) and is_traced(kwargs.get("fill_value")):
        owner = tables.lifted(owner)
    return _bound(method, known[name], owner, *args, **kwargs)


def _ours(name: str, table: Any, /, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
    result = OURS[name](table, *args, **kwargs)
    if not inplace:
        return result
    if not tables.copies_on_write() or name not in ("fillna", "clip"):
        unsupported("write in place; assign the result")
    tables.replace_contents(table, normalised(result))
    return table if tables.VERSION >= 3 else None


def _has_traced_objects(x: Any) -> bool:
    """Whether a column of object dtype holds traced scalars, as a row with text does. pandas would miss their NaNs."""
    table = x if is_table(x) else getattr(x, "obj", None) if is_of_pandas(x) else None
    return is_table(table) and any(is_traced_column(own) for own in tables.columns_of(table) if type(own) is np.ndarray)


def _method(owner: Any, name: str) -> Function | None:
    kind = type(owner).__name__
    if is_table(owner) and name in OURS and (owner.ndim == 1 or name not in ("cov", "corr")):
        return functools.partial(_ours, name)
    if kind in ("Rolling", "Expanding"):
        return functools.partial(operations.windowed, name) if name in _OF_WINDOWS else None
    is_grouped = kind in ("SeriesGroupBy", "DataFrameGroupBy") or kind.endswith("IndexResampler")
    known = OF_TABLES if is_table(owner) else OF_GROUPS if is_grouped else {}
    return functools.partial(_native, name, known) if name in known else None


def _function(function: Function, name: str) -> Function | None:
    if function is pd.Series or function is pd.DataFrame:
        return functools.partial(operations.constructed, function)
    if getattr(pd.api.types, name, None) is function and name != "is_hashable":
        return lambda *args, **kwargs: function(*with_placeholders(args), **with_placeholders(kwargs))
    if getattr(pd, name, None) is not function:
        return None
    if name == "to_numeric":
        return lambda x, errors="raise": x.copy() if np.ndim(x) else x
    if name in OF_THE_MODULE:
        return functools.partial(_bound, function, OF_THE_MODULE[name])
    return OURS[name] if name in ("isna", "isnull", "notna", "notnull") else None


def _is_float(x: Any) -> bool:
    return x.dtype.kind in "fc" if is_traced(x) else _is_traced(x)


def call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call a method or function of pandas whose object or arguments hold something traced."""
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", type(function).__name__)
    is_method = is_of_pandas(owner)
    title = f"{type(owner).__name__}.{name}" if is_method else f"pandas.{getattr(function, '__qualname__', name)}"
    ours = _method(owner, name) if is_method else _function(function, name)
    if ours is None or (name not in _OF_OBJECTS and _has(_has_traced_objects, (owner, args, kwargs))):
        if _has(_is_float, (owner, args, kwargs)):
            raise _refusal(title)
        return function(*concretised(args), **concretised(kwargs))
    if not is_method:
        return _checked(title, ours, function, *args, **kwargs)
    result = _checked(title, ours, getattr(type(owner), name, None), owner, *args, **kwargs)
    if is_table(owner) and (name == "insert" or kwargs.get("inplace")):
        normalised(owner)
    return result


def operate(function: Function, *operands: Any) -> Any:
    """Apply one of Python's operators."""
    name = function.__name__
    if _has(_has_traced_objects, operands):
        raise _refusal(f"the operator {name} of a table of objects")
    if name.startswith("i") and hasattr(operator, f"__{name[1:]}__"):
        plain = getattr(operator, f"__{name[1:]}__")
        run = operations.in_place if is_table(operands[0]) else operations.operate
        return _checked(f"the operator {name}", functools.partial(run, plain), function, *operands)
    return _checked(f"the operator {name}", functools.partial(operations.operate, function), function, *operands)


def ufunc(function: np.ufunc, *inputs: Any, **options: Any) -> Any:
    if _has(_has_traced_objects, inputs):
        raise _refusal(f"np.{function.__name__} of a table of objects")
    plainly = None if "out" in options else function
    return _checked(
        f"np.{function.__name__}", functools.partial(operations.ufunc, function), plainly, *inputs, **options
    )


def _via_table(container: Any, function: Function) -> tuple[Function, Any]:
    """Turn a function of an indexer into one of its table, so that placeholders can replace the table's values."""
    if is_table(container) or type(container).__name__[0] != "_":
        return function, container
    return (lambda table, *args: function(getattr(table, container.name), *args)), container.obj


def item(container: Any, key: Any) -> Any:
    (ours, table), (plainly, _) = (_via_table(container, own) for own in (subscripts.item, operator.getitem))
    return _checked(f"a subscript of a {type(table).__name__}", ours, plainly, table, key)


def store(container: Any, key: Any, value: Any) -> None:
    (ours, table), (plainly, _) = (_via_table(container, own) for own in (subscripts.store, operator.setitem))
    if not is_table(table):
        raise _refusal(f"an assignment to a {type(table).__name__}")
    _checked(f"an assignment to a {type(table).__name__}", ours, plainly, table, key, value)


def attribute(owner: Any, name: str) -> Any:
    """Read an attribute of a pandas object that holds traced values."""
    title = f"{type(owner).__name__}.{name}"
    if not is_table(owner):
        return getattr(owner, name)
    if name in _WITHOUT_NUMBERS and hasattr(type(owner), name):
        raise _refusal(title)
    if name in _ABOUT_THE_LAYOUT:
        return getattr(with_placeholders(owner), name)
    if name == "T":
        return call(owner.transpose)
    if name == "values":
        return _checked(title, tables.to_numpy, None, owner)
    return getattr(owner, name)


def numpy_function(function: Function, is_pure: bool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a NumPy function that dispatches to a table's method. NotImplemented for one that only reads its values."""
    name = getattr(function, "__name__", "")
    if isinstance(function, np.ufunc):
        given, out = list(filter(is_table, args)), kwargs.get("out", args[function.nin :] or None)
        is_for_array = out is not None and not _has(is_table, out)
        if is_for_array and all(tables.have_same_labels(x, given[0]) for x in given):
            return NotImplemented
        return ufunc(function, *args[: function.nin], **{**kwargs, **({} if out is None else {"out": out})})
    if getattr(np, name, None) is function and args and is_table(args[0]):
        if name == "clip":
            bounds = {
                {"a_min": "lower", "min": "lower", "a_max": "upper", "max": "upper"}.get(key, key): x
                for key, x in kwargs.items()
            }
            return call(args[0].clip, *args[1:], **bounds)
        if name in _AS_METHODS:
            return _checked(f"np.{name}", function, function, *args, **kwargs)
    is_delegated = isinstance(getattr(function, "__self__", None), np.ufunc) and any(map(is_table, args))
    if is_delegated or (is_pure and _gives_a_table(function, args, kwargs)):
        raise _refusal(f"np.{name} of a table")
    return NotImplemented


def _gives_a_table(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the function returns a table. Most convert their arguments to arrays, but a few keep the labels."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return not _has(_is_callback, (args, kwargs)) and _has(
            has_labels, function(*with_placeholders(args), **with_placeholders(dict(kwargs)))
        )
    return False


def store_attribute(table: Any, name: str, value: Any) -> None:
    if table.ndim == 2 and not hasattr(type(table), name) and name in table.columns:
        store(table, name, value)
    elif _has(_is_traced, value):
        raise _refusal(f"an assignment to {type(table).__name__}.{name}")
    else:
        setattr(table, name, value)
