"""Unhooked calls that may depend on state outside the Python heap: a clock, a file, or a C library.

jit must repeat such a call every time. If it only reads, and its arguments are constants, it is repeated among the
guards, and its result is treated like any outer value. Any other such call makes jit fall back to Python.
"""

import builtins
import contextlib
import dis
import itertools
import pickle
import sys
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from flatgrad.ad.core import heap
from flatgrad.ad.core.libraries import Author, author, is_installed, is_library
from flatgrad.ad.python.effects import Effects, World, effects_of
from flatgrad.ad.python.memory.regions import forbid_irreversible
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.slots import GENERATORS, Variable, locations


def _is_callers(owner: object) -> bool:
    return owner is not None and not heap.is_leaf(owner) and not isinstance(owner, type)


def call(
    function: Callable[..., Any],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    effects: Effects | None,
    original: Any,
) -> Any:
    """Make a call that reads external state or has unknown effects. NotImplemented if it needs no special handling."""
    assert local.transaction
    name, owner = getattr(original, "__qualname__", type(original).__name__), getattr(original, "__self__", None)
    if effects is None:
        home = str(getattr(original, "__module__", None) or type(owner).__module__)
        if heap.is_c_function(original):
            forbid_irreversible("calls a function in C")
        if _is_callers(owner):
            is_hidden = heap.is_opaque(owner) or (is_library(type(owner).__module__) and not any(locations(owner)))
            if is_hidden and local.transaction.is_shared(owner):
                forbid_irreversible(f"calls {name}, whose effects are not known")
            return NotImplemented
        if type(original) is FunctionType:
            home = str(original.__globals__.get("__name__"))
        is_function = not isinstance(original, type) and hasattr(original, "__name__") and "." not in name
        is_users = type(original) is FunctionType and not is_library(home)
        if (
            not is_function
            or is_users
            or author(home) in (Author.NUMERICAL, Author.FLATGRAD)
            or function is pickle.loads
        ):
            return NotImplemented
        if author(home) is Author.STANDARD:
            forbid_irreversible(f"calls {name}, whose effects are not known")
        if not heap.ATOMS.issuperset(map(type, [*args, *kwargs.values()])):
            return NotImplemented
    if local.reads is None:
        local.transaction.require_unsealed()
        return NotImplemented
    return local.reads.call_again(function, args, kwargs, name)


def _loads(code: CodeType, scope: Mapping[str, object]) -> Iterator[tuple[object, bool]]:
    """Each callable that the code loads by a name or a dotted name, and whether it is then called with no arguments."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("PRECALL", "PUSH_NULL")]
    imported = [sys.modules.get(step.argval) for step in steps if step.opname == "IMPORT_NAME"]
    held: object = None
    for step, after in itertools.pairwise(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            held = scope.get(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
            homes = [held] if type(held) is ModuleType else imported
            held = next((vars(x)[step.argval] for x in homes if x and step.argval in vars(x)), None)
        else:
            held = None
        if callable(held):
            yield held, after.opname == "CALL" and not after.arg
    for inner in code.co_consts:
        yield from _loads(inner, scope) if isinstance(inner, CodeType) else ()


def require_no_external_effects(function: FunctionType) -> None:
    """Bail out if a user's function that is about to run unhooked names a function with external effects.

    Installed packages are exempt, since a walk from their objects reaches much code that never runs.
    """
    if is_installed(function.__code__.co_filename):
        return
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    scope = ChainMap({name: Variable(cell).get() for name, cell in cells}, function.__globals__, vars(builtins))
    for x, is_bare in _loads(function.__code__, scope):
        name, effects = getattr(x, "__name__", ""), None
        with contextlib.suppress(Exception):
            effects = effects_of(x, (), {}) if x is not warnings.warn else None
        takes_seed = (isinstance(x, type) and issubclass(x, GENERATORS)) or x is np.random.default_rng
        if effects and effects.world is not World.NONE and (is_bare or not takes_seed):
            forbid_irreversible(f"calls {function.__qualname__}, which runs without hooks and may call {name}")
