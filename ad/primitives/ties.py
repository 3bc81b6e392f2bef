"""Caches of differentiated values. A derivative leaves plain values in objects, so a cache that one has filled and the
next one hits would give no derivative. Such a hit is an exact tie, in code that has left values behind before."""

from collections.abc import Hashable, Set

import numpy as np

from flatgrad.ad.core import Primitive, Tracer, services
from flatgrad.ad.core.errors import TraceError, user_frame, user_line
from flatgrad.ad.core.history import Differentiating, is_differentiated
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives.effects import require

_MOST_LEFT = 4096  # values that are remembered
_LARGEST = 10_000  # elements of one
_ORDERS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_left: dict[int, None] = {}


def running_code() -> Hashable:
    """The user's function that is running, or its class if it is a method."""
    code = user_frame().f_code
    is_method = code.co_varnames[:1] == ("self",) or "self" in code.co_freevars
    return code.co_filename, code.co_qualname.rpartition(".")[0] if is_method else code.co_qualname


def _fingerprint(value: Value) -> int:
    return hash(np.asarray(value).ravel()[:_LARGEST].tobytes())


def left_behind(value: Value, keepers: Set[Hashable]) -> None:
    """A derivative has left this value in an object, by the stores of this code."""
    services.keepers.update(keepers)
    if keepers and not isinstance(value, Tracer):
        _left[_fingerprint(value)] = None
        if len(_left) > _MOST_LEFT:
            _left.pop(next(iter(_left)), None)


def _may_be_left(value: Value) -> bool:
    """jit makes an input of what a function leaves behind. A lone zero is more likely a literal."""
    if isinstance(value, Tracer):
        return not is_differentiated(value)
    return _fingerprint(value) in _left and bool(np.ndim(value) or value)


def _require_no_hit(trace: Differentiating, primitive: Primitive, args: Values) -> None:
    """A hit is a test for equality, or any test that follows a difference, as of its norm."""
    is_test = primitive.name in _ORDERS
    if primitive.name in ("equal", "not_equal", "subtract") and sum(map(trace.owns, args)) == 1:
        own, other = args if trace.owns(args[0]) else args[::-1]
        if _may_be_left(other) and (code := running_code()) in services.keepers:
            trace.tie = code, np.any(own.lower() != other)  # type: ignore[attr-defined, assignment]
    if is_test and trace.tie:
        (code, differs), trace.tie = trace.tie, None
        if code == running_code() and (not isinstance(differs, Tracer) or differs.owner.alive):
            error = TraceError(
                f"{user_line()} finds a differentiated value equal to one that an earlier derivative left behind. If "
                "that is a cache, its contents have no derivative: clear it before each call"
            )
            require(differs, lambda member: error)


services.note_tie = _require_no_hit
