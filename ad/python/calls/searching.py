"""Searches of a sequence whose comparisons may be traced: ``bisect``, and a list's ``index`` and ``count``."""

import bisect
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import Array, UserArray
from flatgrad.ad.numpy.boundary import is_numeric, to_value
from flatgrad.ad.numpy.functions.creation import asarray
from flatgrad.ad.numpy.integers import Integer
from flatgrad.ad.primitives.effects import require
from flatgrad.ad.python import access
from flatgrad.ad.python.calls.maths import as_python
from flatgrad.ad.python.calls.table import replaces
from flatgrad.ad.python.control.failures import raised
from flatgrad.ad.python.control.statements import decided, select, truth
from flatgrad.ad.python.memory import lists
from flatgrad.ad.python.memory.abstract import Leaf
from flatgrad.ad.python.memory.promotion import is_unknown_array
from flatgrad.ad.python.methods import resolved
from flatgrad.ad.python.operators import HOOKS, matches

Bounds = tuple[Integer, Integer]


def _bisection(after_equals: bool) -> Callable[..., Integer]:
    """A bisection that probes the same items as Python's, so it agrees even for NaN and unsorted items."""

    def search(
        a: Sequence[object], x: object, lo: int = 0, hi: int | None = None, *, key: Callable[..., object] | None = None
    ) -> Integer:
        if lo < 0:
            raise ValueError("lo must be non-negative")

        def halved(low: Integer, high: Integer) -> Bounds:
            middle = (low + high) // 2
            item = resolved(key)(access.item(a, middle)) if key else access.item(a, middle)
            lower, upper = (lambda: (low, middle)), (lambda: (middle + 1, high))
            if after_equals:
                return select(truth(HOOKS["lt"](x, item)), lower, upper)
            return select(truth(HOOKS["lt"](item, x)), upper, lower)

        def narrowed(low: Integer, high: Integer) -> Bounds:
            return select(truth(low < high), lambda: halved(low, high), lambda: (low, high))

        end = resolved(len)(a) if hi is None or hi == -1 else hi
        bounds: Bounds = lo, end
        for _ in range(operator.index(end - lo).bit_length()):
            bounds = narrowed(*bounds)
        return bounds[0]

    return search


replaces(bisect.bisect_right)(_bisection(after_equals=True))
replaces(bisect.bisect_left)(_bisection(after_equals=False))


def _matches(items: list[object], value: object) -> Array | None:
    """A traced mask of the items that equal ``value``. None unless all are numbers and the comparison is traced."""
    rows = lists.usable_rows(items)
    if rows and type(rows.item) is Leaf and not rows.item.type.shape:
        return HOOKS["eq"](lists.as_array(items), value) if _is_number(value) else None
    numbers = [*lists.expand(items), value]
    if items and any(map(is_unknown_array, numbers)) and all(map(_is_number, numbers)):
        return asarray([item is value or HOOKS["eq"](item, value) for item in items])
    return None


def _is_number(x: object) -> bool:
    return is_numeric(x) and not getattr(x, "ndim", 0)


def _equal_ones(items: list[object], value: object) -> Iterator[bool]:
    return (decided(matches(item, value)) for item in list(list.__iter__(lists.expand(items))))


def count(items: list[object], value: object) -> int | UserArray:
    found = _matches(items, value)
    return sum(_equal_ones(items, value)) if found is None else as_python(np.sum(found))


def index(items: list[object], value: object, start: int = 0, stop: int | None = None) -> int | UserArray:
    if start or stop is not None:
        return index(lists.expand(items)[start:stop], value) + slice(start, stop).indices(len(items))[0]
    error = ValueError(f"{user_line()}: the value is not in the list")
    if (found := _matches(items, value)) is not None:
        require(to_value(np.any(found)), lambda batch_index: error)
        return as_python(np.argmax(found))
    for place, is_equal in enumerate(_equal_ones(items, value)):
        if is_equal:
            return place
    raise raised(error)
