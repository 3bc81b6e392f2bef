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
from flatgrad.ad.core.errors import AbsentAttributeError, Bailout, TraceError
from flatgrad.ad.core.libraries import Author, author
from flatgrad.ad.core.tracing import OBJECT_ARRAY
from flatgrad.ad.numpy import conversions
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.primitives import effects
from flatgrad.ad.primitives.control.batching import Batch
from flatgrad.ad.primitives.effects import miss_of
from flatgrad.ad.python.control.failures import is_explicit, line_of
from flatgrad.ad.python.memory import scalars
from flatgrad.ad.python.memory.exposure import chosen
from flatgrad.ad.python.memory.regions import EffectBailout, can_unroll
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.standins import TaggedUnion
from flatgrad.ad.python.memory.unhooked import LOCKS, is_single_threaded
from flatgrad.ad.python.methods import is_staged, resolved

_HARMLESS_MANAGERS = (np.errstate, contextlib.nullcontext, warnings.catch_warnings)
# When the engine raises one of these, plain NumPy would have raised it too.
_AS_IN_NUMPY = (ValueError, LookupError, ArithmeticError, StopIteration, Warning, AbsentAttributeError)
_OUR_CLASSES = re.compile(r"\b(Traced\w*|RunTimeArray|TaggedUnion|Poison|Rows|Text|HookedFunction)\b|traced by")


@contextlib.contextmanager
def catching(handlers: Callable[[], tuple[object, ...]]) -> Iterator[None]:
    """Record what a ``try`` catches during its body. A suspended generator's stays open, so these need not nest."""
    try:
        kinds = [kind for one in handlers() for kind in (one if isinstance(one, tuple) else (one,))]
    except Exception:  # Python evaluates a handler's type only when there is an exception
        kinds = [BaseException]
    own = tuple(kind for kind in kinds if isinstance(kind, type))
    state.catching += (own,)
    try:
        yield
    finally:
        state.catching = tuple(other for other in state.catching if other is not own)


def _is_raised_by_engine(error: BaseException) -> bool:
    """Whether the engine below the hooks raised the error. Hooks and a handle's conversions only relay Python's."""
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    last = next((module for module in reversed(modules) if author(module) in (Author.USER, Author.FLATGRAD)), "")
    return last.startswith("flatgrad.ad.") and not last.startswith(("flatgrad.ad.python.", conversions.__name__))


def is_of_a_check(error: BaseException) -> bool:
    """Whether the error comes from running a graph: from a failed check, or from a callback."""
    return any(frame.f_globals is vars(effects) for frame, _ in traceback.walk_tb(error.__traceback__))


def _replaces_a_refusal(error: BaseException) -> bool:
    """Whether NumPy has caught one of our tracing errors and raised this one in its place."""
    if not state.refusal:
        return False
    places = ((frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_tb(error.__traceback__))
    return state.refusal[1:] in places or error.__context__ is state.refusal[0] or bool(OBJECT_ARRAY.search(str(error)))


def is_from_tracing(error: BaseException) -> bool:
    """Whether the error may be an artefact of tracing, which plain Python would not have raised."""
    if isinstance(error, EffectBailout | TraceError | Bailout) or miss_of(error):
        return True
    if is_explicit(error) or not isinstance(error, Exception):
        return False
    if type(error) is RuntimeError and "during iteration" in str(error) and (is_staged() or not state.traces):
        return True  # a join rewrites a container's items
    if isinstance(error, RecursionError) or _replaces_a_refusal(error):
        return True
    if isinstance(error, TypeError | AttributeError):
        is_missing = getattr(error, "obj", None) is not None  # missing from a plain object, so unrolling would not help
        if error is local.suspect or (can_unroll() and not is_missing) or _OUR_CLASSES.search(str(error)):
            return True
    elif error is local.suspect and is_staged():
        return True
    return _is_raised_by_engine(error) and not isinstance(error, _AS_IN_NUMPY) and not is_of_a_check(error)


def explained(error: Exception) -> TraceError | None:
    """A clearer error to raise in place of one of Python's that names our internal classes. Otherwise None."""
    if isinstance(error, TraceError | AbsentAttributeError) or is_explicit(error) or _replaces_a_refusal(error):
        return None
    if not isinstance(error, TypeError | AttributeError | NameError) or not _OUR_CLASSES.search(str(error)):
        return None
    return TraceError(
        f"{line_of(error)} gives a traced value to code that takes only plain ones ({error!r}). If the result needs no "
        "derivative, work it out after the transform, from has_aux; if it does, give the call a rule with custom_vjp"
    )


def must_pass(error: BaseException) -> bool:
    """Whether the user's handlers must not catch this error.

    Under an eager vmap an error may belong to one batch element, and its handler must not run for all of them.
    """
    if state.stage is None and Batch in map(type, state.traces) and _is_raised_by_engine(error):
        local.suspect = error
    return bool(state.traces) and is_from_tracing(error)


def passing(names_trace_error: bool) -> type[BaseException] | tuple[()]:
    """The exception class that an inserted first handler re-raises.

    Where there is no fallback, a handler that names TraceError may catch one.
    """
    error = sys.exception()
    assert error is not None
    is_wanted = names_trace_error and isinstance(error, TraceError) and not is_staged()
    return BaseException if must_pass(error) and not is_wanted else ()


def pass_in_group() -> None:
    """Re-raise a tracing error at the start of an ``except*`` handler, which has wrapped it in a group."""
    for error in getattr(sys.exception(), "exceptions", ()):
        if must_pass(error):
            raise error


def may_swallow() -> bool:
    """Whether a ``finally`` block that ends in a jump, and so discards the exception, may run."""
    error = sys.exception()
    return error is None or not must_pass(error)


class _Managed:
    """Runs a context manager with hooks. It may suppress or replace any exception, except those from tracing."""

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
    if type(manager) in LOCKS and is_single_threaded():
        return manager
    return _Managed(manager, vars(manager)["_exceptions"] if type(manager) is contextlib.suppress else (BaseException,))
