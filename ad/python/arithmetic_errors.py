"""NumPy's floating-point errors, where ``np.errstate`` or a handler would see them. Compiled code has none, so each
operation gets a guard against results that may be one, and then Python runs the function and finds out."""

import functools
import operator
import warnings
from typing import Any

import numpy as np

from flatgrad.ad.core import Primitive, is_inexact, state, with_weak
from flatgrad.ad.core.errors import TraceError, here
from flatgrad.ad.core.graph import HigherOrder
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives.effects import Guard, Miss, require

_QUIET = {"ignore", "warn"}
_MAY_VANISH = {"multiply", "divide", "exp", "exp2", "power", "square", "cast"}
_DIVISIONS = {"floor_divide", "remainder", "fmod"}


def _are_warnings_caught() -> bool:
    if not issubclass(RuntimeWarning, state.catching):
        return False
    actions = (action for action, _, category, *_ in warnings.filters if issubclass(RuntimeWarning, category))
    return next(actions, None) == "error"


def _any(test: np.ufunc, args: Values, shape: object) -> Any:
    """Where one of the operands passes a test: element by element, if they line up with the result."""
    found = [test(arg) if arg.shape in (shape, ()) else np.any(test(arg)) for arg in args if is_inexact(arg.dtype)]
    return functools.reduce(operator.or_, found, np.False_)


def _is_sound(primitive: Primitive, args: Values, result: Value, underflows: bool) -> Any:
    if not is_inexact(result.dtype):
        return args[1] != 0 if primitive.name in _DIVISIONS else np.True_
    is_infinite = _any(np.isinf, args, result.shape)
    is_sound = np.isfinite(result) | _any(np.isnan, args, result.shape) | (np.isinf(result) & is_infinite)
    if underflows and primitive.name in _MAY_VANISH:
        is_exact = (result == 0) & (_any(np.logical_not, args, result.shape) | is_infinite)
        return is_sound & (~(np.abs(result) < np.finfo(result.dtype).tiny) | is_exact)
    return is_sound


def guard(primitive: Primitive, args: Values, results: Values) -> None:
    """An operation of the user's has just been recorded."""
    modes = np.geterr()
    if _QUIET.issuperset(modes.values()) and not (state.catching and _are_warnings_caught()):
        return
    if primitive.view or primitive.effect or isinstance(primitive, HigherOrder) or set(modes.values()) == {"ignore"}:
        return
    message = f"{here()} may give a floating-point error that np.errstate or a handler asks for; compiled code has none"
    state.line = here()  # what is recorded now is not the user's
    try:
        for result in results:
            ok = _is_sound(primitive, [with_weak(arg, False) for arg in args], result, modes["under"] != "ignore")
            require(ok, Guard(lambda member: TraceError(message), Miss(())))
    finally:
        state.line = None
