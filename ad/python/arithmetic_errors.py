"""Guards for NumPy's floating-point errors, where ``np.errstate`` or a handler would observe them.

Compiled code reports none. So each operation is guarded against results that may signal one; on a miss, Python runs the
function.
"""

import functools
import operator
import warnings
from typing import Any

import numpy as np

from flatgrad.ad.core import Primitive, is_inexact, state, with_weak
from flatgrad.ad.core.dtypes import finfo
from flatgrad.ad.core.errors import TraceError, here
from flatgrad.ad.core.graph import HigherOrder
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives.effects import Guard, Miss, require
from flatgrad.ad.primitives.elementwise import TABLE

_MAY_VANISH = {"multiply", "divide", "exp", "exp2", "power", "square", "cast"}
_DIVISIONS = {"floor_divide", "remainder", "fmod"}
_MAY_WRAP = {"add", "subtract", "multiply", "negative", "absolute"}
# An infinity from finite operands is a division by zero in a logarithm, and in a quotient if an operand is 0.
_LOGARITHMS = {"log", "log2", "log10", "log1p", "arctanh"}
_QUOTIENTS = {"divide", "floor_divide", "reciprocal", "power"}


def _are_warnings_caught() -> bool:
    if not issubclass(RuntimeWarning, state.catching):
        return False
    actions = (action for action, _, category, *_ in warnings.filters if issubclass(RuntimeWarning, category))
    return next(actions, None) == "error"


def _any(test: np.ufunc, args: Values, shape: object) -> Any:
    """Where any operand passes ``test``: element by element if it has the result's shape, and otherwise anywhere."""
    found = [test(arg) if arg.shape in (shape, ()) else np.any(test(arg)) for arg in args if is_inexact(arg.dtype)]
    return functools.reduce(operator.or_, found, np.False_)


def _is_sound_integer(name: str, args: Values, result: Value, seen: set[str]) -> Any:
    """``_is_sound`` for integers. NumPy reports overflow only for scalars."""
    if name in _DIVISIONS and "divide" in seen:
        return args[1] != 0
    if name not in _MAY_WRAP or "over" not in seen or result.shape or result.dtype.kind == "b":
        return np.True_
    estimate = getattr(np, name)(*(arg.astype(np.float64) for arg in args))
    return np.abs(estimate - result.astype(np.float64)) < 2.0 ** (8 * result.dtype.itemsize - 1)


def _is_sound(name: str, args: Values, result: Value, seen: set[str]) -> Any:
    """Whether the result shows none of the errors in ``seen``."""
    if not is_inexact(result.dtype):
        return _is_sound_integer(name, args, result, seen)
    is_infinite, has_nan = _any(np.isinf, args, result.shape), _any(np.isnan, args, result.shape)
    is_one_step = name in TABLE and result.dtype.kind == "f"  # in a compound operation, one error may turn into another
    is_sound: Any = np.True_
    if "invalid" in seen or (not is_one_step and seen != {"under"}):
        is_sound &= ~np.isnan(result) | has_nan
    if not seen.isdisjoint(("divide", "over") if is_one_step else ("divide", "over", "invalid")):
        is_excused = is_infinite | has_nan
        if is_one_step and not seen >= {"divide", "over"}:
            is_pole = _any(np.logical_not, args, result.shape) if name in _QUOTIENTS else np.bool_(name in _LOGARITHMS)
            is_excused |= ~is_pole if "divide" in seen else is_pole
        is_sound &= ~np.isinf(result) | is_excused
    if "under" in seen and name in _MAY_VANISH:
        is_exact = (result == 0) & (_any(np.logical_not, args, result.shape) | is_infinite)
        is_sound &= ~(np.abs(result) < finfo(result.dtype).tiny) | is_exact
    return is_sound


def guard(primitive: Primitive, args: Values, results: Values) -> None:
    """Guard the results of an operation that has just been recorded for the user's code."""
    quiet = ("ignore",) if state.catching and _are_warnings_caught() else ("ignore", "warn")
    seen = {category for category, mode in np.geterr().items() if mode not in quiet}
    if state.nans and np.geterr()["invalid"] == "call":  # that setting is made by debug.nans
        seen.discard("invalid")
    if not seen or primitive.view or primitive.effect or isinstance(primitive, HigherOrder):
        return
    message = f"{here()} may give a floating-point error that np.errstate or a handler asks for; compiled code has none"
    state.line = here()  # marks the guard's own operations as not the user's
    try:
        for result in results:
            ok = _is_sound(primitive.name, [with_weak(arg, False) for arg in args], with_weak(result, False), seen)
            require(ok, Guard(lambda batch_index: TraceError(message), Miss(())))
    finally:
        state.line = None
