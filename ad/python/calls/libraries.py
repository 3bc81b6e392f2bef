"""Library calls, dispatched by the kind of library. Each ends in ``unhooked``, with effects from the table."""

import functools
import itertools
import os
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from flatgrad.ad.core import heap, state
from flatgrad.ad.core.dispatch import is_of_xarray
from flatgrad.ad.core.errors import LINE, TraceError
from flatgrad.ad.core.libraries import Author, author, home, is_inlined, is_library
from flatgrad.ad.python import tables
from flatgrad.ad.python.calls import arrays, devices, inlining
from flatgrad.ad.python.calls.table import REPLACEMENTS
from flatgrad.ad.python.control.branches import split
from flatgrad.ad.python.control.spaces import TracedRange
from flatgrad.ad.python.effects import Effects, effects_of, package_named
from flatgrad.ad.python.entry import as_callback
from flatgrad.ad.python.memory.exposure import current, exposed
from flatgrad.ad.python.memory.keys import is_derived
from flatgrad.ad.python.memory.mutation import will_change
from flatgrad.ad.python.memory.regions import forbid, forbid_irreversible
from flatgrad.ad.python.memory.session import allocated_within, local
from flatgrad.ad.python.memory.standins import TaggedUnion
from flatgrad.ad.python.memory.unhooked import is_traced, is_users, name_of, unhooked
from flatgrad.ad.python.memory.views import is_subclass
from flatgrad.ad.scipy.sparse.array import SparseArray

Function = Callable[..., Any]
_CONCURRENT = {"threading", "concurrent", "multiprocessing", "asyncio", "queue", "_queue", "socket"}
_AS_THEY_ARE = {"logging", "importlib", "warnings", "traceback", "inspect", "typing", "pdb", "abc", "weakref", "enum"}


def module_of(function: object) -> str:
    if author(type(function).__module__) is Author.FLATGRAD:  # a transformed function has the user's ``__module__``
        return type(function).__module__
    if (inner := getattr(function, "__func__", function)) is not function:
        return module_of(inner)
    if type(function) is FunctionType:
        return str(function.__globals__.get("__name__"))
    owner = getattr(function, "__self__", None)
    owner = getattr(function, "__objclass__", None) if owner is None else owner
    if not (module := getattr(function, "__module__", None)) and owner is not None:
        module = home(owner if isinstance(owner, type) else type(owner))
    return module or type(function).__module__


def splitting(function: Function) -> Function:
    """Wrap a function so that it branches on each tagged union among its positional arguments."""

    def call(*args: object, **kwargs: object) -> object:
        for k, arg in enumerate(args if local.now.has_stand_ins else ()):
            if type(arg) is TaggedUnion:
                again = splitting(function)  # a self-referring closure would be a reference cycle
                return split(arg, lambda option, k=k: again(*args[:k], option, *args[k + 1 :], **kwargs))  # type: ignore[misc]  # noqa: B023
        return function(*args, **kwargs)

    return call


def _seen(x: object) -> object:
    return x.specialised() if type(x) is TracedRange else x if is_subclass(x) else current(x)


def _with_cause(message: str, why: str, function: object) -> str:
    """Add why ``function`` has no hooks to an error's message. That goes first if the error is in the function's own
    file, where it is the likely cause, and last if it is in something that the function has called."""
    cause, line = f"{why}, so it runs without hooks", LINE.match(message)
    file = os.path.basename(function.__code__.co_filename) if isinstance(function, FunctionType) else None
    if not line or not line[0].startswith(f"{file}:") or message[line.end() :][:1] != " ":
        return f"{message} ({cause})"
    return f"{line[0]}: {cause}. This line{message[line.end() :]}"


def foreign(
    function: Function, original: object = None, why: str | None = None, effects: Effects | None = None
) -> Function:
    """Wrap a function that runs unhooked. It may be a substitute for ``original``; ``why`` explains that in errors."""
    is_labelled = package_named(module_of(function)).is_labelled

    def call(*args: object, **kwargs: object) -> object:
        own = effects or effects_of(function, args, kwargs)
        if is_labelled and tables.needs_tracing(getattr(function, "__self__", None), args, kwargs):
            return tables.call(function, args, kwargs, own)
        if own is None or own.looks_inside:
            args, kwargs = tuple(map(_seen, args)), {key: _seen(value) for key, value in kwargs.items()}
        try:
            return unhooked(function, args, kwargs, own, original)
        except (TraceError, ValueError) as raised:
            # NumPy replaces our error by a ValueError.
            error = raised if isinstance(raised, TraceError) else state.refusal and state.refusal[0]
            if why and error and why not in str(error):
                error.args = (_with_cause(str(error), why, original),)
            raise

    return call


def _must_see_all() -> bool:
    """Whether a call's reads and writes matter even with no traced argument. xarray has no rows in the effects
    table."""
    return bool(local.transaction or local.now.has_stand_ins)


def _calls_for_hooks(x: object) -> bool:
    has_methods = isinstance(x, type) and not is_library(x.__module__)
    is_key = type(x) in (str, bytes) and bool(state.shown) and is_derived(x)
    return has_methods or is_key or is_traced(x) or is_users(x) or (is_of_xarray(x) and _must_see_all())


def standard(function: Function, with_hooks: Callable[[], Function | None] | None) -> Function:
    """Wrap a standard-library function. It runs with hooks if it has source, and gets a traced value or user's code."""
    top = module_of(function).partition(".")[0]
    with_hooks = None if top == "re" else with_hooks  # ``re`` works only on text, so only its callbacks need hooks

    def call(*args: object, **kwargs: object) -> object:
        if top in _CONCURRENT and name_of(function) not in ("RLock", "current_thread", "BaseContext.cpu_count"):
            forbid_irreversible(f"calls {name_of(function)}, which works with other threads")
        elif with_hooks and top not in _AS_THEY_ARE:
            effects = effects_of(function, args, kwargs)
            is_shallow = effects is not None and not effects.looks_inside
            reached = heap.reach([] if is_shallow else [function, args, kwargs], _calls_for_hooks)
            is_helper = top == "numpy" and effects is None  # the hooks discover its effects
            is_helper |= top == "xarray" and _must_see_all()
            if (is_helper or any(map(_calls_for_hooks, itertools.chain(args, reached)))) and (hooked := with_hooks()):
                return hooked(*args, **kwargs)
        elif with_hooks is None and (effects := effects_of(function, args, kwargs)) and effects.looks_inside:
            args, kwargs = tuple(map(as_callback, args)), {key: as_callback(x) for key, x in kwargs.items()}
            return splitting(foreign(function))(*args, **kwargs)
        return foreign(function)(*args, **kwargs)

    return call


def of_flatgrad(function: Function) -> Function:
    """Wrap one of flatgrad's functions. They accept traced values, and call the user's functions with hooks."""
    owner = getattr(function, "__self__", None)

    def call(*args: object, **kwargs: object) -> object:
        if getattr(function, "_writes_files", False):
            forbid_irreversible(f"calls {name_of(function)}")
        if getattr(function, "_reads_files", False):
            forbid(f"calls {name_of(function)}")
        if owner is not None and _changes_in_place(owner, function.__name__):
            will_change(owner, f"calls {name_of(function)}")
        if not local.now.has_stand_ins:
            return function(*args, **kwargs)
        own = function if (seen := current(owner)) is owner else getattr(seen, function.__name__)
        keeps = any(getattr(x, "_keeps_subclasses", False) for x in (function, owner))
        fit = functools.partial(exposed, keeps_subclasses=keeps)
        return splitting(lambda *given: allocated_within([own(*fit(given), **fit(kwargs))]))(*args)

    return call


def _changes_in_place(owner: object, name: str) -> bool:
    """Whether a method of one of our array containers mutates it, by the row of NumPy's or SciPy's namesake."""
    sparse = getattr(sys.modules.get("scipy.sparse"), "lil_array", None) if isinstance(owner, SparseArray) else None
    is_container = getattr(type(owner), "_wraps_arrays", False) and (model := getattr(sparse or np.ndarray, name, None))
    return bool(is_container and (effects := effects_of(model, [owner], {})) and effects.writes)


def _of_scipy(function: Function, with_hooks: inlining.Hooked | None = None) -> Function:
    return splitting(lambda *args, **kwargs: inlining.call(function, with_hooks, args, kwargs))


def with_source(function: Function, with_hooks: inlining.Hooked | None) -> Function:
    """Wrap a function of a library whose Python code runs with hooks where it needs them."""
    return (_of_scipy if is_inlined(module_of(function)) else standard)(function, with_hooks)


def library_call(function: Function) -> Function:
    """Wrap a library's callable that is never rewritten."""
    module = module_of(function)
    who, top = author(module), module.partition(".")[0]
    if isinstance(function, np.ufunc) or isinstance(getattr(function, "__self__", None), np.ufunc) or top == "numpy":
        found = arrays.numpy_call(function)
    elif who is Author.FLATGRAD:
        found = of_flatgrad(function)
    elif top == "scipy":
        return _of_scipy(function)
    elif devices.is_stateful(module):
        return splitting(foreign(function, effects=devices.UNREPEATABLE))
    elif who is Author.NUMERICAL and (override := devices.counterpart(function)):
        found = devices.function_call(function, override)
    else:
        return standard(function, None) if who is Author.STANDARD else splitting(foreign(function))
    # A module attribute is permanent, so cache its wrapper.
    if getattr(sys.modules.get(module), getattr(function, "__name__", ""), None) is function:
        REPLACEMENTS[id(function)] = function, found
    return found
