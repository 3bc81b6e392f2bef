"""``math.fsum``: the exact sum, rounded once. Its derivative is that of any sum."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import Scalar, Shape, UserArray, Value, Values
from flatgrad.ad.numpy.boundary import to_user, to_value
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.extents.lengths import bound, has_bound, sweep
from flatgrad.ad.primitives.control.branch import run_cond
from flatgrad.ad.primitives.effects import Guard, in_batch, require
from flatgrad.ad.primitives.elementwise import converted, stop_gradient
from flatgrad.ad.primitives.exact import OVERFLOW, exact_sum
from flatgrad.ad.python.calls.table import replaces
from flatgrad.ad.python.iteration import iterate
from flatgrad.ad.python.memory import lists
from flatgrad.ad.python.memory.exposure import current
from flatgrad.ad.python.memory.mutation import is_traced_data
from flatgrad.ad.python.memory.views import is_subclass
from flatgrad.ad.python.methods import resolved

_FLOAT = np.dtype(np.float64)


@replaces(math.fsum)
def _fsum(items: Iterable[Any], /) -> float | UserArray:
    array: Any = lists.as_array(items) if lists.usable_rows(items) else items if is_subclass(items) else current(items)  # type: ignore[arg-type]
    if not (is_traced_data(array) and getattr(array, "ndim", None) == 1):
        numbers = list(map(_as_float, iterate(items)))
        if not is_traced_data(numbers):
            return math.fsum(numbers)
        array = np.stack(list(map(to_value, numbers)))
    if array.dtype.kind == "c":
        raise TypeError(f"{user_line()}: fsum takes real numbers, not complex ones")
    total = _of_traced_length(array) if type(array) is RunTimeArray else _of_vector(to_value(array))
    return to_user(total, weak=True)


def _as_float(x: object) -> Scalar:
    if isinstance(x, str | bytes):  # ``float`` would parse these
        raise TypeError(f"{user_line()}: fsum takes real numbers, not {type(x).__name__}")
    return resolved(float)(x)


def _of_vector(x: Value) -> Value:
    (total, status), line = exact_sum(converted(x, _FLOAT)), user_line()

    def error(batch_index: Shape, found: int) -> Exception:
        if found == OVERFLOW:
            return OverflowError(f"{line}: intermediate overflow in fsum{in_batch(batch_index)}")
        return ValueError(f"{line}: -inf + inf in fsum{in_batch(batch_index)}")

    require(status == 0, error, status)
    return total


def _sum_and_error(a: Value, b: Value) -> tuple[Value, Value]:
    """Knuth's two-sum. The error has no derivative."""
    total = a + b
    a, b, rounded = map(stop_gradient, (a, b, total))
    from_b = rounded - a
    return total, (a - (rounded - from_b)) + (b - from_b)


def _of_traced_length(array: RunTimeArray) -> Value:
    """Sum in double-double arithmetic over the true length, which nearly always determines the rounding.

    Otherwise, fall back to an exact sum over a buffer of the maximum length.
    """
    (length,), element = array.lengths, array.frozen()

    def of_buffer() -> Values:
        return [_of_vector(array.padded((bound(length),)))]

    def add(at: Values, carry: Values) -> Values:
        high, error = _sum_and_error(carry[0], converted(element(*at), _FLOAT))
        low, lost = _sum_and_error(carry[1], error)
        return [high, low, carry[2] + np.abs(lost)]

    with np.errstate(all="ignore"):
        high, low, lost = sweep([length]).in_turn(add, [np.zeros(())[()]] * 3)
        total, margin = high + low, np.where(lost == 0, 0, 2 * lost + np.abs(low) * 2.0**-52)
        is_settled = (high + (low - margin) == high + (low + margin)) & np.isfinite(total)
    if has_bound(length):
        return run_cond(is_settled, lambda: [total], of_buffer)[0]
    error = ArithmeticError(f"{user_line()}: to sum these numbers exactly, fsum needs a bound on their count")
    require(is_settled, Guard(lambda batch_index: error))
    return total
