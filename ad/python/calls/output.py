"""Printing, logging and warnings. Under jit, or with traced arguments, they are deferred until run time."""

import contextlib
import functools
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any

from flatgrad.ad.core import state
from flatgrad.ad.core.errors import here, user_frame
from flatgrad.ad.core.replay import once
from flatgrad.ad.python.calls.table import replaces
from flatgrad.ad.python.control.spaces import is_bar
from flatgrad.ad.python.effects import effects_of
from flatgrad.ad.python.iteration import readable
from flatgrad.ad.python.memory.exposure import exposed
from flatgrad.ad.python.memory.regions import forbid, forbid_irreversible
from flatgrad.ad.python.memory.session import allocated, is_older, local
from flatgrad.ad.python.memory.text import holds_unknown, text, when_run
from flatgrad.ad.python.memory.unhooked import unhooked

_LEVELS = ("debug", "info", "warning", "error", "critical", "log", "exception")
_OF_A_BAR = {"update", "write", "set_description", "set_description_str", "set_postfix", "set_postfix_str", "refresh"}


def _say(function: Callable[..., object], *args: object, **kwargs: object) -> None:
    if local.transaction:
        local.transaction.require_unsealed()
    if state.stage is not None or holds_unknown((args, kwargs)):
        when_run(function, *args, **kwargs)
    else:
        _now(function, *args, **kwargs)


def _now(function: Callable[..., object], *args: object, **kwargs: object) -> None:
    args = readable(args)  # type: ignore[assignment]
    once(here()[:2], functools.partial(function, *args, **kwargs), lambda: None)


def _log(function: Callable[..., object], *args: object, stacklevel: int = 1, **kwargs: object) -> None:
    _say(function, *args, **kwargs, stacklevel=stacklevel + 4)


@replaces(print)
def _print(*args: object, **kwargs: Any) -> None:
    if kwargs.get("file") in (None, sys.stdout, sys.stderr) or (local.now.regions and is_older(kwargs["file"], 1)):
        shown = [x if state.stage is None else text(str, x) for x in args]
        _say(print, *shown, **kwargs)
    else:
        unhooked(print, exposed(args), kwargs, effects_of(print, args, kwargs))


for _name in _LEVELS:
    replaces(getattr(logging, _name))(functools.partial(_log, getattr(logging, _name)))


@replaces(warnings.warn)
def _warn(message: str | Warning, category: type[Warning] | None = None, stacklevel: int = 1, **options: Any) -> None:
    if is_filtered := warnings.filters is not local.now.filters:
        forbid("issues a warning after changing the warning filters")
    if (state.stage is None or is_filtered) and not holds_unknown(message):
        _now(warnings.warn, message, category, stacklevel + 3, **options)
        return
    frame = user_frame()
    scope = frame.f_globals
    place = frame.f_code.co_filename, frame.f_lineno, scope.get("__name__"), scope.setdefault("__warningregistry__", {})
    when_run(lambda said: warnings.warn_explicit(said, category or UserWarning, *place), message)


def _redirecting(
    original: Callable[..., object], applies: Callable[..., object] = lambda *args, **kwargs: True
) -> None:
    """Bail out on a redirection of output, since compiled code would print and warn after it had ended."""

    @replaces(original)
    def call(*args: object, **kwargs: object) -> object:
        if applies(*args, **kwargs):
            forbid_irreversible(f"calls {original.__name__}")
        return allocated(original(*args, **kwargs))


_redirecting(contextlib.redirect_stdout)
_redirecting(contextlib.redirect_stderr)
_redirecting(warnings.catch_warnings, lambda record=False, **options: record)


def _filtering(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    """Allow only "ignore" filters in a region: a side that is not taken must not turn warnings into errors."""
    if args[:1] != ("ignore",):
        forbid(f"calls {original.__name__}")
    original(*args, **kwargs)


for _function in (warnings.simplefilter, warnings.filterwarnings):
    replaces(_function)(functools.partial(_filtering, _function))


def method_of(owner: object, name: str, method: Callable[..., object]) -> Callable[..., None] | None:
    """The replacement for a method that only produces output, or None."""
    if isinstance(owner, logging.Logger | logging.LoggerAdapter) and name in _LEVELS:
        return functools.partial(_log, method)
    is_stream = (owner is sys.stdout or owner is sys.stderr) and name in ("write", "flush")
    cls = owner if isinstance(owner, type) else type(owner)
    if is_stream:
        stream = "stdout" if owner is sys.stdout else "stderr"
        return functools.partial(_say, lambda *args: getattr(getattr(sys, stream), name)(*args))
    return functools.partial(_say, method) if is_bar(cls) and name in _OF_A_BAR else None
