"""Validating a call's arguments by running NumPy's own function on plain stand-in arrays.

Our implementations then need only the checks that depend on values or that protect their own code. NumPy runs once per
call signature, and again whenever ours fails. Large calls skip this, since they would be computed twice.
"""

import enum
import functools
import inspect
import warnings
from collections.abc import Callable, Hashable, Sequence
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from flatgrad.ad.core import concrete, is_concrete, is_inexact, is_weak, state, untraced
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.locks import Lock
from flatgrad.ad.core.types import Params
from flatgrad.ad.numpy.conversions import Conversions
from flatgrad.ad.primitives.effects import miss_of

Function = Callable[..., Any]
_MAX_ELEMENTS = 2**15  # elements in the arguments and the result
_MAX_CACHED = 4096
_OPTIONS = (NoneType, bool, str, bytes, EllipsisType, type, np.dtype, np.ufunc, enum.Enum, type(np._NoValue))
_ARRAYS = (Conversions, np.ndarray, np.generic)
_OURS = (TraceError, MemoryError, RecursionError, FloatingPointError, Warning)  # never compared with NumPy's
_accepted: set[Hashable] = set()
_lock = Lock()  # guards the warning filters, which all threads share


@functools.cache
def _parameters(theirs: Function, ours: Function) -> tuple[list[str], int, Params]:
    """The names of NumPy's positional parameters, how many of those ours takes by position too, and the defaults."""
    try:
        parameters = inspect.signature(theirs).parameters.values()
    except ValueError:
        return [], 0, {}
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    own = [p.kind for p in inspect.signature(ours).parameters.values() if p.kind <= p.VAR_POSITIONAL]
    count = len(names) if inspect.Parameter.VAR_POSITIONAL in own else len(own)
    return names, min(count, [*names, "out"].index("out")), {p.name: p.default for p in parameters}


def simplified(theirs: Function, ours: Function, args: Sequence[Any], kwargs: Params) -> tuple[Sequence[Any], Params]:
    """Normalise a call: drop options that have their default value, and pass ``out`` and what follows it by keyword."""
    names, count, defaults = _parameters(theirs, ours)
    if count < len(args) <= len(names) and kwargs.keys().isdisjoint(names[: len(args)]):
        args, kwargs = args[:count], dict(zip(names[count:], args[count:], strict=False)) | kwargs
    options = {key: x for key, x in kwargs.items() if key not in defaults or x is not defaults[key]} if kwargs else {}
    options.pop("subok", None)
    if options.get("device") == "cpu":
        del options["device"]
    return args, options


class _CannotValidateError(Exception):
    """The call cannot be validated: an argument has no stand-in, or running it would cost too much."""


def _kind(x: Any) -> object:
    """A cache key for the properties of an argument, other than its data, that decide whether NumPy accepts it."""
    kind = type(x)
    if kind is int:
        return x if -9 < x < 64 else (kind, x < 0)
    if isinstance(x, _ARRAYS):
        return kind, x.shape, x.dtype
    if kind is tuple or kind is list:
        return kind, *map(_kind, x)
    return (kind, x) if isinstance(x, _OPTIONS) else kind


def _size(x: Any) -> int:
    if isinstance(x, list | tuple):
        return sum(map(_size, x))
    return x.size if isinstance(x, Conversions | np.ndarray) else 1


def _with_layout(numbers: np.ndarray, like: Any) -> np.ndarray:
    """A copy with the strides and the flags of another array, which decide whether some calls are valid."""
    spans = [stride * max(length - 1, 0) for length, stride in zip(like.shape, like.strides, strict=True)]
    memory = np.empty(sum(map(abs, spans)) + like.itemsize, np.uint8)
    array: np.ndarray = np.ndarray(like.shape, like.dtype, memory, -sum(min(span, 0) for span in spans), like.strides)
    array[...] = numbers
    array.flags.writeable = like.flags.writeable
    return array


class _DryRun:
    """A dry run of a call in NumPy, with the ``error`` that it raised.

    Values that are not concrete are replaced by 1, and an error counts only if it also occurs with 0. If such a value
    may be a shape, an axis or a bound, no guess is meaningful and the run is inconclusive.
    """

    def __init__(self, function: Function, args: Sequence[object], kwargs: Params, result: object = None) -> None:
        # Einsum may take exponential time.
        if function is np.einsum or _size([*args, *kwargs.values(), result]) > _MAX_ELEMENTS:
            raise _CannotValidateError
        out, first = kwargs.get("out"), next((x for x in args if not isinstance(x, np.ufunc)), None)
        self._data = set(map(id, [first, *(out if type(out) is tuple else [out])]))
        self.has_guesses = self.may_miss_options = False
        self._guess = 1
        self.error = self._run(function, args, kwargs)
        if self.error and self.has_guesses:
            self._guess = 0
            self.error = self._run(function, args, kwargs) and self.error
            is_doubtful = self.may_miss_options and not isinstance(self.error, TypeError)
            if self.error and (is_doubtful or isinstance(self.error, np.linalg.LinAlgError)):
                raise _CannotValidateError

    def _run(self, function: Function, args: Sequence[object], kwargs: Params) -> Exception | None:
        given, options = self._plain(list(args)), self._plain(kwargs)
        try:
            with untraced(), np.errstate(all="ignore"), _lock, warnings.catch_warnings(action="ignore"):
                function(*given, **options)
        except _OURS:
            raise _CannotValidateError from None
        except Exception as error:
            return error
        return None

    def _plain(self, x: Any) -> Any:
        kind = type(x)
        if isinstance(x, Conversions):
            is_data = x.dtype != bool if id(x) in self._data else is_inexact(x.dtype) and x.size != 1
            if is_concrete(value := x.value):
                numbers = concrete(value)
            else:
                self.has_guesses, self.may_miss_options = True, self.may_miss_options or not is_data
                numbers = np.full(x.shape, self._guess, x.dtype)
            if x.scalar and (is_weak(value) or not (is_inexact(x.dtype) or id(x) in self._data)):
                return numbers.item() if is_weak(value) else numbers[()]
            return _with_layout(numbers, x)  # a 0-d argument counts as a scalar, but may have been an array
        if kind in (np.ndarray, np.memmap) and not x.dtype.hasobject:
            return _with_layout(x, x)
        if kind is list or kind is tuple:
            return kind(map(self._plain, x))
        if kind is dict:
            return {key: self._plain(item) for key, item in x.items()}
        if kind in (int, float, complex, range) or isinstance(x, (np.generic, *_OPTIONS)):
            return x
        if kind is slice:
            return slice(*self._plain((x.start, x.stop, x.step)))
        raise _CannotValidateError


def require_valid(function: Function, args: Sequence[object], kwargs: Params, result: object) -> None:
    """After our implementation has accepted a call, raise the error that NumPy would, if any."""
    key = function, tuple(kwargs), *map(_kind, (*args, *kwargs.values()))
    if key in _accepted:
        return
    try:
        if error := _DryRun(function, args, kwargs, result).error:
            raise error
    except _CannotValidateError:
        pass
    if len(_accepted) >= _MAX_CACHED:
        _accepted.clear()
    _accepted.add(key)


def explain(error: Exception, function: Function, args: Sequence[object], kwargs: Params) -> None:
    """After our implementation has failed, raise NumPy's error if its class differs, or TraceError if NumPy
    succeeds."""
    if isinstance(error, _OURS) or miss_of(error):
        return
    try:
        theirs = _DryRun(function, args, kwargs)
    except _CannotValidateError:
        return
    if theirs.error and not isinstance(error, type(theirs.error)):
        raise theirs.error from None
    may_have_seen_values = state.stage is None or state.catching or theirs.may_miss_options
    if not (theirs.error or isinstance(error, np.linalg.LinAlgError) or (theirs.has_guesses and may_have_seen_values)):
        name, cause = getattr(function, "__name__", "NumPy"), str(error).removeprefix(user_line()).lstrip(": ")
        raise TraceError(f"{user_line()} calls {name} in a way that traced arrays do not support ({cause})") from error
