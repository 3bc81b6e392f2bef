"""Sorting, searching and interpolating tables of run-time length, such as the times of an adaptive solver."""

import numpy as np

from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.shapes import broadcasted
from flatgrad.ad.core.types import Array, UserArray
from flatgrad.ad.numpy.boundary import to_user, to_value
from flatgrad.ad.numpy.extents.array import TABLE, AnyArray, RunTimeArray, unsupported
from flatgrad.ad.numpy.extents.functions import elementwise
from flatgrad.ad.numpy.extents.lengths import as_value, bound, require_equal
from flatgrad.ad.numpy.functions.creation import asarray
from flatgrad.ad.primitives.effects import require
from flatgrad.ad.primitives.sorting import bisected


def _table(a: AnyArray) -> tuple[UserArray, int | UserArray]:
    """A buffer that starts with the elements, and their number."""
    if np.ndim(a) != 1:
        raise ValueError(f"{user_line()}: the table must have one axis")
    if type(a) is not RunTimeArray:
        return asarray(a), len(a)
    buffer = a.leading_part_of()
    return to_user(a.padded((max(bound(a.lengths[0]), 1),)) if buffer is None else buffer, writable=True), a.shape[0]


def _place(table: UserArray, count: int | UserArray, v: UserArray, is_right: bool) -> UserArray:
    x = to_value(v)
    found = bisected(to_value(table), to_value(count), lambda entry: ~(entry > x if is_right else entry >= x))
    return to_user(broadcasted(found, x.shape), writable=True)


def searchsorted(a: AnyArray, v: AnyArray, side: str = "left") -> AnyArray:
    if side not in ("left", "right"):
        raise ValueError(f"{user_line()}: side must be 'left' or 'right', not {side!r}")
    if type(v) is RunTimeArray:
        return elementwise(lambda one: np.searchsorted(a, one, side), v)  # type: ignore[call-overload]
    return _place(*_table(a), asarray(v), side == "right")


def interp(x: AnyArray, xp: AnyArray, fp: AnyArray, left: float | None = None, right: float | None = None) -> AnyArray:
    if type(x) is RunTimeArray:
        return elementwise(lambda one: np.interp(one, xp, fp, left, right), x)
    (xs, count), (ys, other), x = _table(xp), _table(fp), asarray(x)
    lengths = [RunTimeArray.of(table).lengths[0] for table in (xp, fp)]
    require_equal(lengths[0], lengths[1])
    error = ValueError(f"{user_line()}: array of sample points is empty")
    require(as_value(lengths[0] > 0), lambda batch_index: error)
    last = np.maximum(np.minimum(count, other) - 1, 0)
    after = np.minimum(np.maximum(_place(xs, count, x, True), 1), last)
    before = np.maximum(after - 1, 0)
    width = xs[after] - xs[before]
    slope = (ys[after] - ys[before]) / np.where(width == 0, 1, width)
    inside = np.where(width == 0, ys[after], ys[before] + slope * (x - xs[before]))
    inside = np.where(x < xs[0], ys[0] if left is None else left, inside)
    return np.where(x > xs[last], ys[last] if right is None else right, inside)[()]


def sort(a: RunTimeArray) -> RunTimeArray:
    """Sort the whole buffer, after filling its unused part with values that sort last."""
    if a.ndim != 1 or a.dtype.kind not in "fiu":
        unsupported("sorts several axes, or numbers that are not real, of")
    table, count = _table(a)
    last = np.nan if a.dtype.kind == "f" else np.iinfo(a.dtype).max
    return RunTimeArray.of(np.sort(np.where(np.arange(len(table)) < count, table, last)), a.lengths)


def median(a: RunTimeArray) -> Array:
    table, count = _table(sort(a))
    middle = np.mean(table[np.stack([np.maximum(count - 1, 0) // 2, count // 2])])
    last = table[np.maximum(count - 1, 0)]
    return np.where((count == 0) | (last != last), np.nan, middle)[()]


TABLE.update({np.searchsorted: searchsorted, np.interp: interp, np.sort: sort, np.median: median})
