"""Calls without hooks that may reach past the heap: to a clock, a file, or the state of a library in C.

jit must make such a call every time. One that only reads, and whose arguments are constants, is made again with the
checks, and its result is an outer value like any other. The others send the function back to Python.
"""

import builtins
import contextlib
import dis
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

from flatgrad.ad.core import heap
from flatgrad.ad.core.libraries import Author, author, is_library
from flatgrad.ad.python.effects import Effects, World, effects_of
from flatgrad.ad.python.memory.regions import forbid_for_good
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.slots import GENERATORS, locations


def _is_callers(owner: object) -> bool:
    return owner is not None and not heap.is_leaf(owner) and not isinstance(owner, type)


def call(
    function: Callable[..., Any],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    effects: Effects | None,
    original: Any,
) -> Any:
    """The result of a call that reads the world or is unknown, or NotImplemented if it can be made as any other."""
    assert local.transaction
    name, owner = getattr(original, "__qualname__", type(original).__name__), getattr(original, "__self__", None)
    if effects is None:
        home = str(getattr(original, "__module__", None) or type(owner).__module__)
        if heap.is_c_function(original):
            forbid_for_good("calls a function in C")
        if _is_callers(owner):
            is_hidden = heap.is_opaque(owner) or (is_library(type(owner).__module__) and not any(locations(owner)))
            if is_hidden and local.transaction.is_shared(owner):
                forbid_for_good(f"calls {name}, whose effects are not known")
            return NotImplemented
        is_function = not isinstance(original, type) and hasattr(original, "__name__")
        if (
            not is_function
            or author(home) in (Author.NUMERICAL, Author.FLATGRAD)
            or (type(original) is FunctionType and not is_library(home))
        ):
            return NotImplemented
        if author(home) is Author.STANDARD:
            forbid_for_good(f"calls {name}, whose effects are not known")
        if not heap.ATOMS.issuperset(map(type, [*args, *kwargs.values()])):
            return NotImplemented
    if local.reads is None:
        local.transaction.require_unsealed()
        return NotImplemented
    return local.reads.call_again(function, args, kwargs, name)


def _named(function: FunctionType) -> Iterator[object]:
    """What a function names in its globals, and in the libraries among them."""
    names, scopes = heap.names(function.__code__), [vars(builtins) | function.__globals__]
    for scope in scopes:
        for x in (scope[name] for name in names if name in scope):
            if type(x) is not ModuleType:
                yield x
            elif is_library(x.__name__) and not any(vars(x) is other for other in scopes):
                scopes.append(vars(x))


def _is_called_bare(function: FunctionType, name: str) -> bool:
    steps = [step for step in dis.get_instructions(function) if step.opname not in ("PRECALL", "PUSH_NULL")]
    return any(a.argval == name and b.opname == "CALL" and not b.arg for a, b in zip(steps, steps[1:], strict=False))


def require_no_world(function: FunctionType) -> None:
    """A function of the user's is about to run without hooks, so it may do all that it names."""
    loaded = {step.argval for step in dis.get_instructions(function) if step.opname == "LOAD_GLOBAL"}
    for x in filter(callable, _named(function)):
        name, effects = getattr(x, "__name__", ""), None
        if (
            getattr(builtins, name, None) is x
            and name not in loaded
            and not any(map(_is_code, function.__code__.co_consts))
        ):
            continue  # it is the name of an attribute
        with contextlib.suppress(Exception):
            effects = effects_of(x, (), {}) if x is not warnings.warn else None
        takes_seed = isinstance(x, type) and issubclass(x, GENERATORS) or name == "default_rng"
        if effects and effects.world is not World.NONE and (not takes_seed or _is_called_bare(function, name)):
            forbid_for_good(f"calls {function.__qualname__}, which runs without hooks and may call {name}")


def _is_code(x: object) -> bool:
    return hasattr(x, "co_code")
