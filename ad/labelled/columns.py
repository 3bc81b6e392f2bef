"""A traced vector as a pandas extension array, and a traced scalar as one of its elements."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray, ExtensionDtype
from pandas.api.indexers import check_array_indexer

from flatgrad.ad.core import concrete, refuse, with_weak
from flatgrad.ad.core.device import is_traced as is_traced_value
from flatgrad.ad.labelled import reductions
from flatgrad.ad.numpy.functions.creation import asarray
from flatgrad.ad.numpy.handle import TracedArray

REMEDY = "compute that on .to_numpy(), or before the table holds traced values. docs/pandas.md lists what is traced"
NUMBERS = (int, float, complex, np.number, np.bool_)
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
LOGIC = ("and", "or", "xor")


class Unsupported(TypeError):
    """pandas asked a column for something untraceable. ``calls.py`` checks whether plain numbers would fail too."""


def unsupported(what: str) -> NoReturn:
    """Raise a refusal. It is also recorded, because pandas may catch it and try another method."""
    raise refuse(f"makes pandas {what}, which flatgrad cannot trace; {REMEDY}") from Unsupported(what)


def is_traced(x: object) -> bool:
    return type(x) is TracedArray and is_traced_value(x.value)


def known(x: Any) -> Any:
    """The concrete values of a traced array, where pandas' control flow needs them. ``jit`` specialises on them."""
    if type(x) is not TracedArray:
        return x
    return np.array(concrete(x.value, "pandas needs them to choose rows; use where or fillna, which keep all rows"))[()]


def as_python(x: Any) -> Any:
    """The scalar as a weakly typed one, which promotes like a Python number."""
    if type(x) is TracedArray:
        return TracedArray(with_weak(x.value, True)) if is_traced(x) else known(x).item()
    return x.item() if isinstance(x, np.generic) else x


class Number:
    """A box around a traced scalar, which pandas can only move. pandas would mistake an unboxed one for an array."""

    _is_unhooked = True

    def __init__(self, value: Any) -> None:
        self.value = value

    def __float__(self) -> NoReturn:
        unsupported("convert a traced number")

    def __eq__(self, other: object) -> bool:
        return NotImplemented if isinstance(other, pd.Series | pd.DataFrame) else unsupported("compare a traced number")


def unboxed(x: Any) -> Any:
    """Convert an operand that pandas passes to a column into one that NumPy accepts."""
    if type(x) is Column:
        return x.data
    if type(x) is Number:
        return x.value
    if isinstance(x, list | tuple) or (type(x) is np.ndarray and x.dtype == object):
        return stacked(x)
    if isinstance(x, pd.Series):
        return unboxed(x._values)
    if not isinstance(x, (TracedArray, np.ndarray, *NUMBERS)) and x is not None:
        unsupported(f"combine traced values with a {type(x).__name__}")
    return np.nan if x is None else x


def stacked(items: Any) -> Any:
    """Stack scalars into a vector. A scalar that occurs several times is stacked once and gathered."""
    items = [unboxed(x) for x in items]
    distinct = {id(x): x for x in items}
    if TracedArray not in map(type, distinct.values()):
        return np.array(items)
    places = {key: k for k, key in enumerate(distinct)}
    vector = asarray(list(distinct.values()))
    return vector if len(distinct) == len(items) else vector[np.array([places[id(x)] for x in items])]


class TracedDtype(ExtensionDtype):  # type: ignore[misc]
    """The dtype of a traced column. Only pandas sees it: the user's code is given the NumPy dtype."""

    _metadata = ("plain",)
    _is_numeric = True
    na_value = np.nan

    def __init__(self, plain: np.dtype) -> None:
        self.plain = plain

    name = property(lambda self: f"traced {self.plain}")
    type = property(operator.attrgetter("plain.type"))
    kind = property(operator.attrgetter("plain.kind"))
    _is_boolean = property(lambda self: self.kind == "b")

    @classmethod
    def construct_array_type(cls) -> Any:
        return Column

    @classmethod
    def construct_from_string(cls, string: str) -> NoReturn:
        raise TypeError(f"Cannot construct a 'TracedDtype' from '{string}'")

    def _get_common_dtype(self, dtypes: list[Any]) -> Any:
        """None for a mix of booleans and numbers, which pandas stores as objects."""
        plain = [getattr(dtype, "plain", dtype) for dtype in dtypes]
        kinds = {dtype.kind if isinstance(dtype, np.dtype) else "O" for dtype in plain}
        return TracedDtype(np.result_type(*plain)) if kinds <= set("iufc") or kinds == {"b"} else None


class Column(ExtensionArray):  # type: ignore[misc]
    """A traced column. It holds a handle, so its slices are views, and pandas decides when to copy."""

    _wraps_arrays = True
    __array_priority__ = 1000

    def __init__(self, data: Any) -> None:
        self.data: Any = asarray(data)

    dtype = property(lambda self: TracedDtype(self.data.dtype))
    nbytes = property(operator.attrgetter("data.nbytes"))

    def __len__(self) -> int:
        return len(self.data)

    # Moving elements

    @classmethod
    def _from_sequence(cls, scalars: Any, *, dtype: Any = None, copy: bool = False) -> "Column":
        """An integer ``dtype`` is ignored if the scalars include floats, such as a missing value."""
        data = unboxed(scalars if hasattr(scalars, "dtype") else list(scalars))
        if type(dtype) is TracedDtype and (not len(data) or np.can_cast(data.dtype, dtype.plain, "same_kind")):
            data = data.astype(dtype.plain)
        return cls(data.copy())

    @classmethod
    def _concat_same_type(cls, to_concat: Sequence["Column"]) -> "Column":
        return cls(np.concatenate([column.data for column in to_concat]))

    def __getitem__(self, key: Any) -> Any:
        part = self.data[check_array_indexer(self, key)]
        return Column(part) if np.ndim(part) == 1 else part

    def __setitem__(self, key: Any, value: Any) -> None:
        new, dtype = unboxed(value), self.data.dtype
        given = np.result_type(getattr(new, "dtype", new))
        if not np.can_cast(given, dtype, "same_kind") or (given.kind == "b") != (dtype.kind == "b"):
            unsupported(f"change a column of {dtype} by writing {given} into it")
        self.data[check_array_indexer(self, key)] = new

    def __iter__(self) -> Iterator[Any]:
        return (as_python(self.data[k]) for k in range(len(self)))

    def copy(self) -> "Column":
        return Column(self.data.copy())

    def take(self, indices: Any, *, allow_fill: bool = False, fill_value: Any = None) -> "Column":
        indices = np.asarray(indices, np.intp)
        if not allow_fill or (indices >= 0).all():
            return Column(self.data[indices])
        fill = as_python(unboxed(fill_value))
        if (self.data.dtype.kind == "b") != (np.result_type(getattr(fill, "dtype", fill)).kind == "b"):
            unsupported("mix booleans with numbers or missing values")
        found = self.data[np.maximum(indices, 0)] if len(self) else np.zeros(len(indices), self.data.dtype)
        return Column(np.where(indices < 0, fill, found))

    def shift(self, periods: int = 1, fill_value: object = None) -> "Column":
        places = np.arange(len(self)) - periods
        return self.take(np.where(places < len(self), places, -1), allow_fill=True, fill_value=fill_value)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        dtype = pd.api.types.pandas_dtype(dtype)
        dtype = getattr(dtype, "plain", dtype)
        if not isinstance(dtype, np.dtype) or dtype.kind not in "biufcO":
            unsupported(f"convert traced values to {dtype}")
        if dtype.kind == "O":
            return self._objects()
        if dtype.kind in "iu" and self.data.dtype.kind == "f" and not known(np.isfinite(self.data).all()):
            raise pd.errors.IntCastingNaNError("Cannot convert non-finite values (NA or inf) to integer")
        return self if dtype == self.data.dtype and not copy else Column(self.data.astype(dtype))

    def _objects(self) -> np.ndarray:
        """The elements as an object array. Missing ones become plain NaNs, the only kind that pandas detects there."""
        items = (np.nan if is_missing else x for x, is_missing in zip(self, self.isna(), strict=True))
        return np.fromiter(items, object, len(self))

    # Concrete values, for pandas' control flow

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if dtype is not None and np.dtype(dtype) == object:
            return self._objects()
        if self.data.dtype.kind in "fc" and is_traced(self.data):
            unsupported("read the numbers of a traced column")
        return np.asarray(known(self.data), dtype)

    def to_numpy(self, dtype: Any = None, copy: bool = False, na_value: object = None) -> np.ndarray:
        """pandas calls this for the rows of a DataFrame, which are object arrays if the columns' dtypes differ."""
        return self.__array__(object if dtype is None and self.data.dtype.kind in "fc" else dtype)

    def isna(self) -> np.ndarray:
        return known(reductions.is_missing(self.data))

    def _values_for_argsort(self) -> np.ndarray:
        """Sort by ranks: specialising on them lets far more calls share a trace than specialising on the values."""
        ranks = known(np.searchsorted(np.sort(self.data), self.data))
        return np.where(self.isna(), np.nan, ranks)

    def _values_for_factorize(self) -> NoReturn:
        unsupported("use traced values as labels")

    def _formatter(self, boxed: bool = False) -> Callable[[object], str]:
        return str

    # Arithmetic

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: object) -> Any:
        if any(isinstance(x, pd.Series | pd.DataFrame) for x in inputs):
            return NotImplemented
        if method != "__call__" or "out" in kwargs or "where" in kwargs or ufunc.signature:
            unsupported(f"apply {ufunc.__name__}.{method} to a traced column in this way")
        result = ufunc(*map(unboxed, inputs), **kwargs)
        return tuple(map(Column, result)) if type(result) is tuple else Column(result)

    def __divmod__(self, other: Any) -> tuple["Column", "Column"]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple["Column", "Column"]:
        return other // self, other % self

    def round(self, decimals: int = 0, *args: object, **kwargs: object) -> "Column":
        return Column(np.round(self.data, decimals))

    def interpolate(self, *, method: str, index: pd.Index, **options: Any) -> "Column":
        """pandas interpolates the positions of the non-missing values, and those give the weights for the values."""
        if method not in ("linear", "time", "index", "values") or not index.is_monotonic_increasing:
            unsupported("interpolate traced values other than linearly, along an increasing index")
        missing, limits = self.isna(), {key: x for key, x in options.items() if key.startswith("limit")}
        places = pd.Series(np.where(missing, np.nan, np.cumsum(~missing) - 1), index).interpolate(method, **limits)
        present, at = self[~missing], places.fillna(-1).to_numpy()
        low, high = (present.take(end(at), allow_fill=True).data for end in (np.floor, np.ceil))
        return Column(np.where(missing, low + (at % 1).astype(low.dtype) * (high - low), self.data))

    def _reduce(self, name: str, *, skipna: bool = True, keepdims: bool = False, **options: Any) -> Any:
        if name == "median":
            result = (np.nanmedian if skipna else np.median)(self.data)
        elif name in reductions.REDUCTIONS:
            result = reductions.reduced(name, self.data, skipna=skipna, **_counts(options))
        elif name in ("argmin", "argmax"):
            result = getattr(self, name)(skipna)
        else:
            unsupported(f"compute the {name} of a traced column")
        return Column(np.reshape(result, 1)) if keepdims else result

    def _accumulate(self, name: str, *, skipna: bool = True, **options: object) -> "Column":
        return Column(reductions.accumulated(name, self.data, skipna))

    def _quantile(self, qs: np.ndarray, interpolation: Any) -> "Column":
        return Column(np.nanquantile(self.data, qs, method=interpolation))

    def _groupby_op(self, *, how: str, ngroups: int, ids: np.ndarray, **options: Any) -> "Column":
        skipna, grouped = options.get("skipna", True), ids >= 0
        if how in reductions.ACCUMULATIONS:
            return Column(reductions.accumulated_in_groups(how, self.data, ids, skipna))
        if how in ("first", "last"):
            places = pd.Series(np.where(self.isna() & skipna, np.nan, np.arange(len(self))))
            found = getattr(places.groupby(ids), how)(min_count=options["min_count"]).reindex(range(ngroups))
            return self.take(found.fillna(-1), allow_fill=True)
        if how not in reductions.REDUCTIONS:
            unsupported(f"compute the {how} of groups of traced values")
        data, parts = self.data if grouped.all() else self.data[grouped], reductions.groups(ids[grouped], ngroups)
        return Column(reductions.reduced(how, data, parts, skipna, **_counts(options)))

    def any(self, *, skipna: bool = True) -> Any:
        return self._reduce("any", skipna=skipna)

    def all(self, *, skipna: bool = True) -> Any:
        return self._reduce("all", skipna=skipna)


def _counts(options: dict[str, Any]) -> dict[str, Any]:
    return {key: max(options[key], 0) for key in ("min_count", "ddof") if key in options}


def _binary(name: str, is_reflected: bool = False) -> Callable[[Column, Any], Any]:
    function = getattr(operator, f"__{name}__")

    def method(self: Column, other: Any) -> Any:
        if isinstance(other, pd.Series | pd.DataFrame):
            return NotImplemented
        given = unboxed(other)
        given = given if np.ndim(given) else as_python(given)
        a, b = (given, self.data) if is_reflected else (self.data, given)
        kinds = {np.result_type(getattr(x, "dtype", x)).kind for x in (a, b)}
        if name in LOGIC and len(kinds) > 1:
            unsupported("do logic on a mix of booleans and numbers")
        if name in ("floordiv", "mod") and kinds <= set("biu") and known(np.any(b == 0)):
            unsupported("divide integers by zero")
        return Column(function(a, b))

    return method


for _name in (*COMPARISONS, *ARITHMETIC, *LOGIC):
    setattr(Column, f"__{_name}__", _binary(_name))
for _name in (*ARITHMETIC, *LOGIC):
    setattr(Column, f"__r{_name}__", _binary(_name, True))
for _name in ("neg", "pos", "abs", "invert"):
    setattr(Column, f"__{_name}__", lambda self, name=_name: Column(getattr(operator, name)(self.data)))
