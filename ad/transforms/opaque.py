"""Recording a user's rule as a graph, or as a host callback if it cannot be traced."""

from collections.abc import Sequence

import numpy as np

from flatgrad.ad.core import ArrayType, Tracer, is_inexact, type_of, untraced
from flatgrad.ad.core.graph import Closure, stage
from flatgrad.ad.core.types import FlatFunction, Value, Values
from flatgrad.ad.primitives.effects import host_call
from flatgrad.ad.python import HiddenArrayError, record_if_pure, without_hooks


def _sample(of: ArrayType) -> Value:
    """An input that most functions accept: positive, and positive definite if square. Integers are zero."""
    if not is_inexact(of.dtype):
        return np.zeros(of.shape, of.dtype)[()]
    square = len(of.shape) > 1 and of.shape[-1] == of.shape[-2]
    return (np.full(of.shape, 0.5) + (np.eye(of.shape[-1]) / 4 if square else 0)).astype(of.dtype)[()]


def record_or_call_back(f: FlatFunction, types: Sequence[ArrayType], name: str) -> Closure:
    """Record ``f``. If tracing fails, run it once on sample inputs to learn its result types, and record a host
    callback.

    A function with side effects is traced without the hooks. If it needs them it becomes a callback, so that its
    effects happen on every run.
    """

    def on_host(*arrays: Value) -> Values:
        with untraced():
            return f(*arrays)

    if closure := record_if_pure(f, types, name):
        return closure
    try:
        with without_hooks():
            return stage(f, types, name)
    except HiddenArrayError:
        raise
    except Exception as error:  # another library may raise anything when it meets a traced array
        try:
            with np.errstate(all="ignore"):
                results = on_host(*map(_sample, types))
        except Exception:
            raise error from None
        if any(isinstance(result, Tracer) for result in results):
            raise
    result_types = tuple(map(type_of, results))
    return stage(lambda *values: host_call(*values, function=on_host, types=result_types), types)
