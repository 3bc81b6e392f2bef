"""Paths that fail while they are recorded, and so must fail when they are taken."""

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

import numpy as np

from flatgrad.ad.core import state
from flatgrad.ad.core.errors import TraceError
from flatgrad.ad.core.types import Shape, Value, Values
from flatgrad.ad.primitives.effects import MAX_CHECK_VALUES, ErrorMaker, host_effect, in_member, past_handlers, require
from flatgrad.ad.python.memory.regions import Uncarried, can_unroll
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.text import Later
from flatgrad.ad.python.rewriting import is_library

Raised = TypeVar("Raised")
Failure = Exception | Uncarried


class TooDeepError(TraceError):
    """Recording would never end."""


def is_fatal(failure: BaseException) -> bool:
    """Whether it is about the recording, and not about one path."""
    return isinstance(failure, RecursionError | MemoryError | Warning | TooDeepError)


def raised(error: Raised) -> Raised:
    local.now.raised = error  # type: ignore[assignment]
    return error


def is_explicit(failure: BaseException) -> bool:
    """Whether a ``raise`` or an ``assert`` of the user's made it."""
    latest = local.now.raised
    return (failure is latest or type(failure) is latest) and not isinstance(failure, TraceError)


def line_of(failure: BaseException) -> str:
    frames = traceback.walk_tb(failure.__traceback__)
    own = [(frame, line) for frame, line in frames if not is_library(frame.f_globals.get("__name__"))]
    return f"{os.path.basename(own[-1][0].f_code.co_filename)}:{own[-1][1]}" if own else "a traced path"


def as_trace_error(effect: Uncarried, where: str) -> TraceError:
    return TraceError(
        f"{effect} {where}, which compiled code cannot do. Move it out, or hand it to flatgrad.debug.callback"
    )


def _again(cls: type[BaseException], line: str, *args: object, **attributes: object) -> BaseException:
    error = cls.__new__(cls)
    error.args = args
    vars(error).update(attributes, __notes__=[*attributes.get("__notes__", ()), f"raised at {line}"])  # type: ignore
    return error


def postponed(failure: Failure) -> tuple[ErrorMaker, Values]:
    """How to make the same error at run time, and from which values."""
    error = as_trace_error(failure, "under a traced condition") if isinstance(failure, Uncarried) else failure
    later, values = Later.of(functools.partial(_again, type(error), line_of(failure)), *error.args, **vars(error))

    def make(member: Shape, *found: object) -> BaseException:
        made = later(*[np.asarray(number, value.dtype) for number, value in zip(found, types, strict=True)])
        made.__notes__[-1] += in_member(member)
        return made

    types = [np.zeros((), value.dtype) for value in values]
    return make, values


def fits_a_check(values: Values) -> bool:
    return len(values) <= MAX_CHECK_VALUES and all(not v.shape and v.dtype.kind != "c" for v in values)


def fail(make: ErrorMaker, values: Values) -> list[Value]:
    """Raise, when the compiled code gets here."""
    if fits_a_check(values):
        require(np.False_, make, *values)
        return []
    make = past_handlers(make)

    def call(*arrays: np.ndarray) -> NoReturn:
        raise make((), *arrays)

    return host_effect(*values, function=call, types=())


@contextlib.contextmanager
def catching(handlers: Callable[[], tuple[object, ...]]) -> Iterator[None]:
    """The body of a ``try``."""
    try:
        kinds = [kind for one in handlers() for kind in (one if isinstance(one, tuple) else (one,))]
    except Exception:  # Python would not look at them until it has to
        kinds = [BaseException]
    saved, state.catching = state.catching, (*state.catching, *(kind for kind in kinds if isinstance(kind, type)))
    try:
        yield
    finally:
        state.catching = saved


def passing(names_trace_error: bool) -> type[BaseException] | tuple[()]:
    """What the user's handlers must let pass: whatever Python itself would not have raised here."""
    error = sys.exception()
    assert error is not None
    if isinstance(error, Uncarried):
        return BaseException
    if isinstance(error, TraceError):
        return () if names_trace_error and not local.now.regions else BaseException
    if state.refusal and not is_explicit(error):
        frames = traceback.walk_tb(error.__traceback__)
        if (
            any((frame.f_code, frame.f_lasti) == state.refusal[1:] for frame, _ in frames)
            or error.__context__ is state.refusal[0]
        ):
            return BaseException  # NumPy has put its own error in place of a refusal
    return (
        BaseException
        if can_unroll() and isinstance(error, TypeError | AttributeError) and not is_explicit(error)
        else ()
    )
