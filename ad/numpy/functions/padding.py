"""np.pad, one axis after another as NumPy does it, so that the corners agree."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flatgrad.ad.core import concrete
from flatgrad.ad.core.dispatch import implements
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.shapes import moveaxis
from flatgrad.ad.core.types import ArrayLike, Value
from flatgrad.ad.numpy.functions.indexing import along
from flatgrad.ad.numpy.handle import fitted
from flatgrad.ad.numpy.values import asvalue

_STATISTICS: dict[str, Callable[..., Value]] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": np.median,
}
# The keyword that each mode takes, and its default.
_OPTIONS: dict[str, tuple[str | None, Any]] = {
    "constant": ("constant_values", 0),
    "empty": (None, 0),
    "linear_ramp": ("end_values", 0),
    "edge": (None, None),
    "wrap": (None, None),
    "reflect": ("reflect_type", "even"),
    "symmetric": ("reflect_type", "even"),
    **dict.fromkeys(_STATISTICS, ("stat_length", None)),
}


def _pairs(x: object, rank: int) -> Any:
    """A (before, after) pair for each axis."""
    return [(x, x)] * rank if x is None or isinstance(x, str) else np.broadcast_to(asvalue(x), (rank, 2))


def _widths(pad_width: Any, rank: int) -> list[list[int]]:
    if isinstance(pad_width, dict):
        given = {range(rank)[axis]: width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(given.get(axis, 0), 2) for axis in range(rank)]
    widths = concrete(_pairs(pad_width, rank))
    if widths.dtype.kind not in "iu":
        raise TypeError("`pad_width` must be of integral type.")
    if (widths < 0).any():
        raise ValueError("index can't contain negative values")
    return widths.tolist()


def _border(rows: Value, width: int, mode: str, option: Value) -> Value:
    """The rows that go before ``rows``, or one row for all of them."""
    if mode in ("constant", "empty"):
        return option
    if mode == "edge":
        return rows[:1]
    if mode == "linear_ramp":
        return np.linspace(option, rows[0], width, endpoint=False, dtype=rows.dtype)
    if mode in _STATISTICS:
        statistic = _STATISTICS[mode](rows[:option], axis=0, keepdims=True)
        return np.rint(statistic) if rows.dtype.kind in "iu" and statistic.dtype.kind == "f" else statistic
    length, skip = len(rows), int(mode == "reflect")
    if option == "odd" and length > skip:  # each reflection is about the end of the previous one
        border = 2 * rows[:1] - rows[skip : skip + width][::-1]
        if len(border) == width:
            return border
        return np.concatenate([_border(np.concatenate([border, rows]), width - len(border), mode, option), border])
    if width + skip <= length:
        return rows[length - width :] if mode == "wrap" else rows[skip : skip + width][::-1]
    return rows[np.pad(np.arange(length), (width, 0), mode)[:width]]  # type: ignore[call-overload]


@implements(np.pad)
def pad(array: ArrayLike, pad_width: ArrayLike, mode: str = "constant", **kwargs: object) -> Value:
    if mode not in _OPTIONS:
        raise TraceError(f"{user_line()} pads a traced array with the mode {mode!r}; use one of {', '.join(_OPTIONS)}")
    keyword, default = _OPTIONS[mode]
    if unknown := set(kwargs) - {keyword}:
        raise ValueError(f"unsupported keyword arguments for mode '{mode}': {unknown}")
    a = asvalue(array)
    options = _pairs(kwargs.get(keyword or "", default), a.ndim)
    for axis, widths in enumerate(_widths(pad_width, a.ndim)):
        if any(widths) and not a.shape[axis] and mode not in ("constant", "empty"):
            raise ValueError(f"can't extend empty axis {axis} using modes other than 'constant' or 'empty'")
        rows, parts = moveaxis(a, axis, 0), [a]
        for side, width in enumerate(widths):
            if width:  # the far side is the near side of the reversed array
                step = slice(None, None, -1 if side else 1)
                border = _border(rows[step], width, mode, options[axis][side])
                border = moveaxis(fitted(border, (width, *rows.shape[1:]), a.dtype), 0, axis)[along(axis, step)]
                parts.insert(2 * side, border)
        a = np.concatenate(parts, axis)
    return a
