"""The last resort for a transformed function: running it as plain Python, with one warning."""

import sys
import warnings
from collections.abc import Callable
from typing import TypeVar

from flatgrad.ad.compiler.cpu.runtime.machine import memory_limit
from flatgrad.ad.core import state
from flatgrad.ad.core.errors import LINE, FallbackWarning, FinalError, TraceError, user_frame
from flatgrad.ad.core.replay import EffectLog
from flatgrad.ad.core.scoping import setting
from flatgrad.ad.python import EffectBailout, is_explicit, is_from_tracing, line_of

T = TypeVar("T")
FAILURES = (Exception, EffectBailout)  # the exceptions with which a trace can fail


def is_final(error: BaseException) -> bool:
    """Whether this error would recur however the function is run, so that no fallback should be tried."""
    return isinstance(error, MemoryError | Warning | FinalError)


def as_trace_error(error: BaseException) -> TraceError:
    """Convert a tracing failure to a TraceError that says why the function cannot be compiled."""
    if isinstance(error, TraceError):
        return error
    if isinstance(error, EffectBailout):
        refusal = TraceError(f"{error}, which compiled code cannot do. Move it out, or use flatgrad.debug.callback")
    else:
        has_line = LINE.match(str(error))
        refusal = TraceError(error if has_line else f"{line_of(error)} raises {error!r} on traced values")
    refusal.__cause__ = error
    return refusal


class Fallback:
    """Runs a function as plain Python and warns, or with ``strict`` raises.

    ``slow_path`` describes the slow path in the warning.
    """

    def __init__(self, function: object, slow_path: str, strict: bool) -> None:
        self.name, self.slow_path, self.strict = getattr(function, "__name__", "the function"), slow_path, strict
        self._has_warned = False

    def warn(self, error: BaseException, slow_path: str | None = None) -> None:
        """Warn once per function, and not at all inside another function that has already fallen back."""
        if self.strict:
            raise as_trace_error(error)
        if not self._has_warned and state.tape_limit is None:
            frame, level, user = sys._getframe(), 1, user_frame()
            while frame is not user and frame.f_back:
                frame, level = frame.f_back, level + 1
            warnings.warn(f"{self.name} {slow_path or self.slow_path}: {as_trace_error(error)}", FallbackWarning, level)
            self._has_warned = True

    def run(self, python: Callable[[], T], error: BaseException, log: EffectLog) -> T:
        """Run ``python()`` after a failed trace.

        If the error may be a bug in the function itself, the warning comes only after plain Python has run without it.
        """
        is_ours = isinstance(error, TraceError | EffectBailout | RecursionError) and is_from_tracing(error)
        if is_ours or (self.strict and is_from_tracing(error)):
            self.warn(error)
        elif self.strict and not is_explicit(error):
            raise error
        log.is_last = True
        with log.attempt(), setting(state, "tape_limit", memory_limit()):
            result = python()
        if not is_ours:
            self.warn(error)
        return result
