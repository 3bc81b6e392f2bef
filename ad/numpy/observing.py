"""Results whose shape or dtype NumPy chooses by their values."""

import numpy as np

from flatgrad.ad.core import Tracer, concrete, is_concrete, state
from flatgrad.ad.core.dual import Dual
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.history import Differentiating
from flatgrad.ad.core.types import ArrayLike, Value
from flatgrad.ad.numpy.values import asvalue
from flatgrad.ad.primitives.effects import Guard, Miss, require


def observed(number: ArrayLike, general: int = 0) -> int:
    """An integer or a truth value as it is in this call; jit then compiles a variant for each that it meets.

    Where it may differ between iterations, branches or batch elements, the answer is ``general``. That must lead to a
    result which is right for all values, such as a complex one.
    """
    value = asvalue(number)
    if is_concrete(value):
        return int(concrete(value))
    if state.stage is None or (found := state.stage.peek(value)) is None:  # only jit's own trace knows
        return general
    message = f"{user_line()} computes an array whose shape or dtype depends on traced values, and keeps changing"
    require(value == found, Guard(lambda batch_index: TraceError(message), Miss((), is_other_path=True)))
    return int(found)


def vanishes(x: Value, tolerance: float = 0) -> Value:
    """Where a value is zero and so are its derivatives. Only forward mode knows those in time."""
    if type(x) is Dual:
        return vanishes(x.primal, tolerance) & vanishes(x.tangent, tolerance)
    derivatives = [trace.level for trace in state.traces if isinstance(trace, Differentiating)]
    if isinstance(x, Tracer) and derivatives and x.owner.level >= min(derivatives):
        return np.zeros(x.shape, bool)
    return np.abs(x) <= tolerance


def leading_zeros(coefficients: Value, tolerance: float = 0) -> int:
    """How many can be dropped from the front without losing a derivative."""
    return observed(np.argmin(np.append(vanishes(coefficients, tolerance), False)))
