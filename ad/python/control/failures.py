"""Paths that raise while they are recorded, and so must raise at run time if they are taken."""

import contextlib
import functools
import traceback
from typing import NoReturn, TypeVar

import numpy as np

from flatgrad.ad.core.errors import SourceLine, TraceError
from flatgrad.ad.core.libraries import Author, author, is_library
from flatgrad.ad.core.types import Shape, Value, Values
from flatgrad.ad.primitives.effects import (
    MAX_CHECK_VALUES,
    ErrorMaker,
    Guard,
    enclosing,
    host_effect,
    in_batch,
    require,
)
from flatgrad.ad.python.memory.regions import EffectBailout
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.text import DeferredCall

Raised = TypeVar("Raised")
# These cannot be raised at run time. StopIteration would end whatever iteration called the compiled code, and a group's
# members cannot be rebuilt from numbers.
NEVER_POSTPONED = (StopIteration, BaseExceptionGroup)


class TooDeepError(TraceError):
    """Recording every path would take too long, or never end."""


def is_fatal(failure: BaseException) -> bool:
    """Whether a failure concerns the whole trace, as opposed to one path."""
    if is_explicit(failure):
        return False
    if isinstance(failure, Warning):
        return author(type(failure).__module__) is Author.FLATGRAD
    is_interrupt = not isinstance(failure, Exception | EffectBailout)
    return is_interrupt or isinstance(failure, RecursionError | MemoryError | TooDeepError)


def raised(error: Raised) -> Raised:
    local.raised = error
    return error


def is_explicit(failure: BaseException) -> bool:
    """Whether the exception comes from the user's own ``raise`` or ``assert``."""
    latest = local.raised
    return (failure is latest or type(failure) is latest) and not isinstance(failure, TraceError)


def line_of(failure: BaseException) -> str:
    frames = traceback.walk_tb(failure.__traceback__)
    own = [(frame, line) for frame, line in frames if not is_library(frame.f_globals.get("__name__"))]
    return str(SourceLine(own[-1][0].f_code.co_filename, own[-1][1])) if own else "a traced path"


def as_trace_error(effect: EffectBailout, where: str) -> TraceError:
    return TraceError(
        f"{effect} {where}, which compiled code cannot do. Move it out, or hand it to flatgrad.debug.callback"
    )


def _again(cls: type[BaseException], line: str, *args: object, **attributes: object) -> BaseException:
    error = cls.__new__(cls, *args) if issubclass(cls, OSError) else cls.__new__(cls)
    with contextlib.suppress(TypeError):  # built-in fields, such as the code of a SystemExit, are set from the args
        next(base for base in cls.__mro__ if base.__module__ == "builtins").__init__(error, *args)  # type: ignore[misc]
    error.args = args
    vars(error).update(attributes, __notes__=[*attributes.get("__notes__", ()), f"raised at {line}"])  # type: ignore
    return error


def postponed(error: BaseException) -> tuple[ErrorMaker, Values]:
    """A function that recreates the error at run time, and the traced values that it needs."""
    later, values = DeferredCall.of(functools.partial(_again, type(error), line_of(error)), *error.args, **vars(error))

    def make(batch_index: Shape, *found: object) -> BaseException:
        made = later(*[np.asarray(number, value.dtype) for number, value in zip(found, types, strict=True)])
        made.__notes__[-1] += in_batch(batch_index)
        return made

    types = [np.zeros((), value.dtype) for value in values]
    return make, values


def as_miss(failure: BaseException, line: SourceLine) -> Guard:
    """The guard for a path that could not be recorded, but that plain Python may be able to run."""
    if isinstance(failure, EffectBailout):
        failure = as_trace_error(failure, "under a traced condition").with_traceback(failure.__traceback__)
    elif isinstance(failure, NEVER_POSTPONED):
        does = "ends an iteration" if isinstance(failure, StopIteration) else "raises a group of errors"
        message = f"{line_of(failure)} {does} under a traced condition"
        failure = TraceError(message).with_traceback(failure.__traceback__)
    make = functools.partial(_again, type(failure), line_of(failure), *failure.args)
    return Guard(lambda batch_index: make(), enclosing(line))


def fits_a_check(values: Values) -> bool:
    return len(values) <= MAX_CHECK_VALUES and all(not v.shape and v.dtype.kind != "c" for v in values)


def fail(make: ErrorMaker, values: Values) -> list[Value]:
    """Raise the error when the compiled code reaches this point."""
    if fits_a_check(values):
        require(np.False_, make, *values)
        return []

    def call(*arrays: np.ndarray) -> NoReturn:
        raise make((), *arrays)

    return host_effect(*values, function=call, types=())
