"""The one walk over what an object can reach. It asks the garbage collector, and so misses no kind of container."""

import functools
import gc
import logging
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from flatgrad.ad.core.device import is_cupy
from flatgrad.ad.core.dispatch import ArrayMethods
from flatgrad.ad.core.libraries import Author, author, is_library, is_numbas, is_within, shows_its_fields
from flatgrad.ad.core.tracing import Trace

ATOMS = frozenset({int, float, bool, complex, str, bytes, range, type(None), np.float64, np.float32, np.int64})
_LEAVES = (ArrayMethods, Trace, ModuleType, CodeType, np.generic, np.dtype, np.ufunc, logging.Logger)
ANY_GLOBAL = {"globals", "eval", "exec"}
# From the effects table: the packages whose objects hold NumPy's global generator, and the attribute that holds it.
GENERATOR_ATTRIBUTES: dict[str, str] = {}
_IS_COLLECTED = 1 << 14  # in the flags of a type


@functools.lru_cache(1 << 15)
def names(code: CodeType) -> frozenset[str]:
    """The globals and attributes that some code names, in its nested functions too."""
    return frozenset(code.co_names).union(*(names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _named(code: CodeType, scope: dict[str, object], beside: Iterable[object]) -> list[object]:
    """The globals that some code names, and the attributes that it names of the user's modules."""
    wanted, seen = names(code), {id(scope)}
    found = list(scope.values()) if wanted & ANY_GLOBAL else [scope.get(name) for name in sorted(scope.keys() & wanted)]
    modules = [*found, *beside]
    for x in modules:
        if isinstance(x, ModuleType) and not is_library(x.__name__) and id(vars(x)) not in seen:
            seen.add(id(vars(x)))
            found += (more := [own for name, own in list(vars(x).items()) if name in wanted or "getattr" in wanted])
            modules += more
    return found


def _of_function(function: FunctionType) -> list[object]:
    """The objects that a function can reach. A library function's globals are not followed."""
    cells = function.__closure__ or ()
    parts = [*cells, function.__defaults__, function.__kwdefaults__, *vars(function).values()]
    if is_library(function.__globals__.get("__name__")):
        return parts
    return parts + _named(function.__code__, function.__globals__, gc.get_referents(*cells))


def is_leaf(x: object) -> bool:
    """Whether the walk ends here. It enters modules and their globals only by the names that a function uses."""
    return issubclass(type(x), _LEAVES) or (type(x) is dict and "__builtins__" in x)


def generator_attribute(module: str | None) -> str | None:
    """The attribute in which this module's objects hold the global generator, which the walk then leaves out."""
    for package, name in GENERATOR_ATTRIBUTES.items():
        if is_within(module, package):
            return name
    return None


def parts(x: Any) -> list[object]:
    """What an object refers to directly. The collector does not look into NumPy's objects."""
    kind = type(x)
    if issubclass(kind, np.ndarray):
        items = np.asarray(x).ravel().tolist() if x.dtype.hasobject else ()
        return [x.base, *items, *gc.get_referents(x)]
    if kind is FunctionType:
        return _of_function(x)
    if issubclass(kind, type):
        return [] if is_library(x.__module__) else [*vars(x).values(), *x.__bases__]
    if is_leaf(x):
        return []
    if author(kind.__module__) is Author.FLATGRAD and callable(x) and hasattr(x, "__wrapped__"):
        rules = kind._given(x) if hasattr(kind, "_given") else ()
        hidden = hasattr(kind, "_is_constant")
        return [] if hidden else [x.__wrapped__, *rules]  # a transformed function's compiled code is large
    if kind in weakref.ProxyTypes:
        return _referents(x)
    if is_numbas(kind) and (source := python_of(x)):  # the rest is all of its compiler
        return [source]
    if kind is FrameType:
        return [*x.f_locals.values(), *_named(x.f_code, x.f_globals, ())] if _is_users_frame(x) else []
    if kind is np.flatiter or is_cupy(x):
        return [x.base]
    if (name := generator_attribute(kind.__module__)) and hasattr(x, name):
        return [kind, *(own for own in vars(x).values() if own is not np.random.mtrand._rand)]
    return list(x.iters) if kind is np.broadcast else gc.get_referents(x)


def python_of(compiled: object) -> Any:
    """The Python function behind a Numba dispatcher, or None."""
    return getattr(getattr(compiled, "_dispatcher", compiled), "py_func", None)


def _referents(reference: Any) -> list[object]:
    try:
        return [reference.__repr__.__self__]
    except (ReferenceError, AttributeError):
        return []


def _is_users_frame(frame: FrameType) -> bool:
    return not is_library(frame.f_globals.get("__name__"))


def reach(roots: Iterable[object], stop: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """Every object that can be reached from these, numbers and strings aside, but nothing past one that ``stop``
    accepts. A function reaches the globals that it names, and an instance of the user's reaches its class."""
    seen: dict[int, object] = {}
    todo = list(roots)
    while todo:
        x = todo.pop()
        if type(x) in weakref.ProxyTypes:  # a dead one raises an error at any question
            todo += _referents(x)
        elif type(x) not in ATOMS and id(x) not in seen:
            seen[id(x)] = x
            yield x
            if stop is None or not stop(x):
                todo += parts(x)


def is_code(x: object) -> bool:
    """As the ``stop`` of a walk, this restricts it to data."""
    return isinstance(x, FunctionType | type)


def is_opaque(x: object) -> bool:
    """Whether this is an extension object whose references the collector cannot see, so that it may reach anything."""
    kind = type(x)
    if kind is np.nditer or is_c_function(x):
        return True
    if shows_its_fields(kind):
        return False
    return not kind.__flags__ & _IS_COLLECTED and author(kind.__module__) in (Author.USER, Author.OTHER)


def is_c_function(x: object) -> bool:
    """Whether this is a ctypes library or function, which may take bare addresses."""
    ctypes = sys.modules.get("ctypes")
    return ctypes is not None and issubclass(type(x), (ctypes.CDLL, ctypes._CFuncPtr))


def _counted(x: object) -> list[tuple[object, int]]:
    found = [x.base] if type(x) is np.ndarray else gc.get_referents(x)
    return list(zip(found, list(map(sys.getrefcount, found)), strict=True))


_ALONE = _counted([[]])[0][1]


def owned_by(holder: list[object]) -> Iterator[object]:
    """The objects that can be reached only through this list, judged by reference counts."""
    todo: list[object] = [holder]
    while todo:
        for x, count in _counted(todo.pop()):
            if count == _ALONE and type(x) not in ATOMS and not issubclass(type(x), _LEAVES):
                todo.append(x)
                yield x
