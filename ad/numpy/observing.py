"""Specialising on traced values, for results whose shape or dtype depends on them in NumPy."""

import numpy as np

from flatgrad.ad.core import Tracer, concrete, is_concrete, state
from flatgrad.ad.core.dual import Dual
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.history import Differentiating
from flatgrad.ad.core.types import ArrayLike, Value
from flatgrad.ad.numpy.values import asvalue
from flatgrad.ad.primitives.effects import Guard, Miss, require


def observed(number: ArrayLike, general: int = 0) -> int:
    """The concrete value of an integer or boolean in this call. jit compiles one variant for each value that it sees.

    If the value may differ between iterations, branches or batch elements, ``general`` is returned. The caller must
    choose it to give a result that is valid for all values, such as a complex one.
    """
    value = asvalue(number)
    if is_concrete(value):
        return int(concrete(value))
    if state.stage is None or (found := state.stage.peek(value)) is None:  # only jit's top-level trace has values
        return general
    message = f"{user_line()} computes an array whose shape or dtype depends on traced values, and keeps changing"
    require(value == found, Guard(lambda batch_index: TraceError(message), Miss((), is_other_path=True)))
    return int(found)


def vanishes(x: Value, tolerance: float = 0) -> Value:
    """Where a value and its derivatives are all zero.

    Reverse mode cannot know the derivatives yet, so it gives False.
    """
    if type(x) is Dual:
        return vanishes(x.primal, tolerance) & vanishes(x.tangent, tolerance)
    derivatives = [trace.level for trace in state.traces if isinstance(trace, Differentiating)]
    if isinstance(x, Tracer) and derivatives and x.owner.level >= min(derivatives):
        return np.zeros(x.shape, bool)
    return np.abs(x) <= tolerance


def leading_zeros(coefficients: Value, tolerance: float = 0) -> int:
    """How many leading coefficients can be dropped without losing a derivative."""
    return observed(np.argmin(np.append(vanishes(coefficients, tolerance), False)))
