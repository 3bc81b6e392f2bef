"""Lets SciPy validate the arguments of a call that an override will compute.

Checks of shapes, dtypes and options do not depend on the values. So SciPy runs once for each argument signature, on the
current values, and any error that it raises is the call's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import concrete, heap, is_concrete, is_weak, state, untraced
from flatgrad.ad.core.types import Params
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python import paths

_MOST_SIGNATURES = 4096
_passed: set[object] = set()


class _NotConcreteError(Exception):
    """An argument cannot be given to SciPy."""


def _signature_of(x: Any) -> object:
    kind = type(x)
    if kind is TracedArray or kind is np.ndarray or isinstance(x, np.generic):
        if x.dtype.hasobject:
            raise _NotConcreteError
        return x.shape, x.dtype
    if kind is tuple or kind is list:
        return kind, *map(_signature_of, x)
    if kind is dict:
        return _signature_of(list(x.items()))
    if kind not in heap.ATOMS:
        raise _NotConcreteError
    return kind, None if kind is float or kind is complex else x


def _concrete(x: Any) -> Any:
    kind = type(x)
    if kind is TracedArray:
        found = concrete(x.value) if is_concrete(x.value) else paths.peek(x.value)
        if found is None:
            raise _NotConcreteError
        return np.array(found) if not x.scalar else found.item() if is_weak(x.value) else found[()]
    if kind is dict:
        return {key: _concrete(item) for key, item in x.items()}
    return kind(map(_concrete, x)) if kind is tuple or kind is list else x.copy() if kind is np.ndarray else x


def validate_call(
    function: Callable[..., object], owner: Sequence[object], args: Sequence[object], kwargs: Params
) -> None:
    if state.catching and state.stage is not None:  # an except clause would be compiled in, whatever the later values
        return
    try:
        key = function, *map(id, owner), _signature_of((tuple(args), kwargs))
        if key in _passed:
            return
        given, options = _concrete((tuple(args), kwargs))
    except _NotConcreteError:
        return
    with untraced(), np.errstate(all="ignore"):
        function(*owner, *given, **options)
    if len(_passed) >= _MOST_SIGNATURES:
        _passed.clear()
    _passed.add(key)
