"""pandas' reductions, which skip missing values: of a whole column, of its groups and of its windows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad.numpy.functions.creation import asarray

REDUCTIONS = ("sum", "prod", "mean", "var", "std", "sem", "min", "max", "any", "all")
ACCUMULATIONS = {"cumsum": np.add, "cumprod": np.multiply, "cummin": np.minimum, "cummax": np.maximum}
_FOLDS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


class Parts(NamedTuple):
    """A partition of an array. ``fold`` reduces each part by a ufunc, and ``spread`` broadcasts the results back."""

    fold: Callable[[np.ufunc, Any], Any]
    spread: Callable[[Any], Any]


def _identity(ufunc: np.ufunc, dtype: np.dtype) -> Any:
    if ufunc.identity is not None:
        return dtype.type(ufunc.identity)
    if dtype.kind == "f":
        return dtype.type(np.inf if ufunc is np.minimum else -np.inf)
    low, high = (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return dtype.type(high if ufunc is np.minimum else low)


def _fold_rows(ufunc: np.ufunc, x: Any) -> Any:
    return ufunc.reduce(x, axis=-1) if x.shape[-1] else np.full(x.shape[:-1], _identity(ufunc, x.dtype))[()]


ROWS = Parts(_fold_rows, lambda result: np.expand_dims(result, -1))


def groups(ids: np.ndarray, count: int) -> Parts:
    def fold(ufunc: np.ufunc, x: Any) -> Any:
        out = asarray(np.full(count, _identity(ufunc, x.dtype)))
        ufunc.at(out, ids, x)
        return out

    return Parts(fold, lambda result: asarray(result)[ids])


def is_missing(x: Any) -> Any:
    return np.isnan(x) if x.dtype.kind in "fc" else np.zeros(x.shape, bool)


def reduced(name: str, x: Any, parts: Parts = ROWS, skipna: bool = True, min_count: int = 0, ddof: int = 1) -> Any:
    """Reduce each part. One with fewer than ``min_count`` values gives NaN."""
    absent = is_missing(x) if skipna else np.zeros(x.shape, bool)
    count = parts.fold(np.add, (~absent).astype(np.int64))

    def fold(ufunc: np.ufunc, values: Any) -> Any:
        return parts.fold(ufunc, np.where(absent, _identity(ufunc, values.dtype), values))

    if name in ("any", "all"):
        return fold(np.maximum if name == "any" else np.minimum, x != 0)
    if name in _FOLDS:
        result = fold(_FOLDS[name], x.astype(np.int64) if x.dtype.kind == "b" and name in ("sum", "prod") else x)
        least = max(min_count, name in ("min", "max"))
    else:
        x = x if x.dtype.kind in "fc" else x.astype(np.float64)
        result, least = fold(np.add, x) / np.maximum(count, 1).astype(x.real.dtype), max(min_count, 1)
    if name in ("var", "std", "sem"):
        deviations = np.where(absent, 0, x - parts.spread(result))
        squares = parts.fold(np.add, (deviations * deviations.conj()).real)
        result, least = squares / np.maximum(count - ddof, 1).astype(squares.dtype), max(least, ddof + 1)
        result = result / np.maximum(count, 1).astype(squares.dtype) if name == "sem" else result
        result = result if name == "var" else np.sqrt(np.where(count >= least, result, 1))
    is_enough = count >= least if least else True
    if result.dtype.kind not in "fc" and np.all(is_enough):
        return result
    return np.where(is_enough, result, np.nan)[()] if least else result


def accumulated(name: str, x: Any, skipna: bool = True) -> Any:
    """Accumulate along the last axis. A missing value stays missing."""
    ufunc = ACCUMULATIONS[name]
    if not skipna or x.dtype.kind not in "fc":
        return ufunc.accumulate(x, axis=-1)
    absent = np.isnan(x)
    return np.where(absent, np.nan, ufunc.accumulate(np.where(absent, _identity(ufunc, x.dtype), x), axis=-1))


def accumulated_in_groups(name: str, x: Any, ids: np.ndarray, skipna: bool = True) -> Any:
    """Accumulate within groups, each laid out as a padded row of a matrix. Elements with the group id -1 give NaN."""
    order = np.argsort(ids, kind="stable")
    place = np.empty(len(ids), np.intp)
    place[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    rows = np.zeros((ids.max(initial=0) + 2, place.max(initial=0) + 1), np.intp)
    rows[ids, place] = np.arange(len(ids))
    result = accumulated(name, x[rows], skipna)[ids, place]
    return np.where(ids < 0, np.nan, result) if (ids < 0).any() else result


def in_windows(name: str, x: Any, start: np.ndarray, end: np.ndarray, min_count: int, ddof: int = 1) -> Any:
    """Reduce each window ``x[start:end]``. As in pandas' windows, an infinity counts as missing."""
    x = np.where(np.isfinite(x), x.astype(np.float64), np.nan)
    if name in ("sum", "mean") and not start.any():  # expanding windows, for which a matrix would be quadratic in size
        present = ~np.isnan(x)
        total, count = (np.cumsum(np.pad(own, (1, 0)))[end] for own in (np.where(present, x, 0), present))
        result = total if name == "sum" else total / np.maximum(count, 1)
        return np.where(count >= max(min_count, name == "mean"), result, np.nan)
    places = start[:, None] + np.arange((end - start).max(initial=0))
    windows = np.where(places < end[:, None], x[np.minimum(places, len(x) - 1)], np.nan)
    return reduced(name, windows, min_count=min_count, ddof=ddof)
