"""SciPy's own checks of a call that our code will make. Those of shapes, dtypes and options hold for all values, so
SciPy runs once for each kind of call, on the present numbers, and its error is the call's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import concrete, heap, is_concrete, is_weak, state, untraced
from flatgrad.ad.core.types import Params
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python import paths

_MOST_KINDS = 4096
_passed: set[object] = set()


class _NoNumbersError(Exception):
    """An argument cannot be given to SciPy."""


def _kind(x: Any) -> object:
    kind = type(x)
    if kind is TracedArray or kind is np.ndarray or isinstance(x, np.generic):
        if x.dtype.hasobject:
            raise _NoNumbersError
        return x.shape, x.dtype
    if kind is tuple or kind is list:
        return kind, *map(_kind, x)
    if kind is dict:
        return _kind(list(x.items()))
    if kind not in heap.ATOMS:
        raise _NoNumbersError
    return kind, None if kind is float or kind is complex else x


def _numbers(x: Any) -> Any:
    kind = type(x)
    if kind is TracedArray:
        found = concrete(x.value) if is_concrete(x.value) else paths.peek(x.value)
        if found is None:
            raise _NoNumbersError
        return np.array(found) if not x.scalar else found.item() if is_weak(x.value) else found[()]
    if kind is dict:
        return {key: _numbers(item) for key, item in x.items()}
    return kind(map(_numbers, x)) if kind is tuple or kind is list else x.copy() if kind is np.ndarray else x


def validate_call(
    function: Callable[..., object], owner: Sequence[object], args: Sequence[object], kwargs: Params
) -> None:
    if state.catching and state.stage is not None:  # a handler would be compiled in, whatever the later values
        return
    try:
        key = function, *map(id, owner), _kind((tuple(args), kwargs))
        if key in _passed:
            return
        given, options = _numbers((tuple(args), kwargs))
    except _NoNumbersError:
        return
    with untraced(), np.errstate(all="ignore"):
        function(*owner, *given, **options)
    if len(_passed) >= _MOST_KINDS:
        _passed.clear()
    _passed.add(key)
