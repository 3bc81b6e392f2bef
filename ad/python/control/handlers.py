"""The hooks for ``try`` and ``with``. A handler sees the errors that Python would raise, and no others."""

import contextlib
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from flatgrad.ad.core import state
from flatgrad.ad.core.batch import Batch
from flatgrad.ad.core.errors import AbsentAttributeError, Bailout, TraceError
from flatgrad.ad.core.libraries import Author, author
from flatgrad.ad.core.tracing import OBJECT_ARRAY
from flatgrad.ad.numpy import conversions
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.primitives import effects
from flatgrad.ad.primitives.effects import miss_of
from flatgrad.ad.python.control.failures import is_explicit, line_of
from flatgrad.ad.python.memory import scalars
from flatgrad.ad.python.memory.exposure import chosen
from flatgrad.ad.python.memory.regions import EffectBailout, can_unroll
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.standins import TaggedUnion
from flatgrad.ad.python.memory.unhooked import LOCKS, is_alone
from flatgrad.ad.python.methods import is_staged, resolved

_HARMLESS_MANAGERS = (np.errstate, contextlib.nullcontext, warnings.catch_warnings)
# What Python would raise too, where the engine raises it.
_AS_IN_NUMPY = (ValueError, LookupError, ArithmeticError, StopIteration, Warning, AbsentAttributeError)
_OUR_CLASSES = re.compile(r"\b(Traced\w*|RunTimeArray|TaggedUnion|Poison|Rows|Span|Text|Written)\b|traced by")


@contextlib.contextmanager
def catching(handlers: Callable[[], tuple[object, ...]]) -> Iterator[None]:
    """The body of a ``try``. That of a generator stays open while it waits, so these do not end in order."""
    try:
        kinds = [kind for one in handlers() for kind in (one if isinstance(one, tuple) else (one,))]
    except Exception:  # Python would not look at them until it has to
        kinds = [BaseException]
    own = tuple(kind for kind in kinds if isinstance(kind, type))
    state.catching += (own,)
    try:
        yield
    finally:
        state.catching = tuple(other for other in state.catching if other is not own)


def _is_the_engines(error: BaseException) -> bool:
    """Whether it was raised below the hooks. They, and a handle's conversions, only pass on what Python raises."""
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    last = next((module for module in reversed(modules) if author(module) in (Author.USER, Author.FLATGRAD)), "")
    return last.startswith("flatgrad.ad.") and not last.startswith(("flatgrad.ad.python.", conversions.__name__))


def is_of_a_check(error: BaseException) -> bool:
    """Whether it comes from running a graph: from a check that has failed, or a function that was called back."""
    return any(frame.f_globals is vars(effects) for frame, _ in traceback.walk_tb(error.__traceback__))


def _replaces_a_refusal(error: BaseException) -> bool:
    """NumPy puts its own error in the place of ours."""
    if not state.refusal:
        return False
    places = ((frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_tb(error.__traceback__))
    return state.refusal[1:] in places or error.__context__ is state.refusal[0] or bool(OBJECT_ARRAY.search(str(error)))


def is_from_tracing(error: BaseException) -> bool:
    """Whether Python itself might not have raised this."""
    if isinstance(error, EffectBailout | TraceError | Bailout) or miss_of(error):
        return True
    if is_explicit(error) or not isinstance(error, Exception):
        return False
    if type(error) is RuntimeError and "during iteration" in str(error) and (is_staged() or not state.traces):
        return True  # a join puts a container's items back
    if isinstance(error, RecursionError) or _replaces_a_refusal(error):
        return True
    if isinstance(error, TypeError | AttributeError):
        is_missing = getattr(error, "obj", None) is not None  # from a plain object, which unrolling would not change
        if error is local.suspect or (can_unroll() and not is_missing) or _OUR_CLASSES.search(str(error)):
            return True
    elif error is local.suspect and is_staged():
        return True
    return _is_the_engines(error) and not isinstance(error, _AS_IN_NUMPY) and not is_of_a_check(error)


def explained(error: Exception) -> TraceError | None:
    """What to raise in place of an error of Python's that names one of our classes."""
    if isinstance(error, TraceError | AbsentAttributeError) or is_explicit(error) or _replaces_a_refusal(error):
        return None
    if not isinstance(error, TypeError | AttributeError | NameError) or not _OUR_CLASSES.search(str(error)):
        return None
    return TraceError(
        f"{line_of(error)} gives a traced value to code that takes only plain ones ({error!r}). If the result needs no "
        "derivative, work it out after the transform, from has_aux; if it does, give the call a rule with custom_vjp"
    )


def must_pass(error: BaseException) -> bool:
    """In a batch that runs at once, an error may be that of one element, whose handler must not act for all."""
    if state.stage is None and Batch in map(type, state.traces) and _is_the_engines(error):
        local.suspect = error
    return bool(state.traces) and is_from_tracing(error)


def passing(names_trace_error: bool) -> type[BaseException] | tuple[()]:
    """What the user's handlers must let pass. Where no fallback can take over, one may ask for a TraceError."""
    error = sys.exception()
    assert error is not None
    is_wanted = names_trace_error and isinstance(error, TraceError) and not is_staged()
    return BaseException if must_pass(error) and not is_wanted else ()


def pass_in_group() -> None:
    """The same at the start of an ``except*``, which has put the error into a group."""
    for error in getattr(sys.exception(), "exceptions", ()):
        if must_pass(error):
            raise error


def may_swallow() -> bool:
    """Whether a ``finally`` may run that ends in a jump."""
    error = sys.exception()
    return error is None or not must_pass(error)


class _Managed:
    """A context manager with hooks. It may swallow any exception, or turn it into another."""

    def __init__(self, manager: Any, kinds: tuple[type[BaseException], ...]) -> None:
        self.enter, self.exit = (resolved(getattr(manager, name)) for name in ("__enter__", "__exit__"))
        self.catching = catching(lambda: kinds)

    def __enter__(self) -> object:
        entered = self.enter()
        self.catching.__enter__()
        return entered

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> object:
        self.catching.__exit__(None, None, None)
        if error is not None and must_pass(error):
            with contextlib.suppress(Exception, EffectBailout):
                self.exit(kind, error, trace)
            return False
        return self.exit(kind, error, trace)


def managed(manager: Any) -> object:
    manager = chosen(manager) if type(manager) is TaggedUnion else manager
    if type(manager) is TracedArray:
        return scalars.like(manager)
    if type(manager) in _HARMLESS_MANAGERS or not hasattr(type(manager), "__exit__"):
        return manager
    if type(manager) in LOCKS and is_alone():
        return manager
    return _Managed(manager, vars(manager)["_exceptions"] if type(manager) is contextlib.suppress else (BaseException,))
