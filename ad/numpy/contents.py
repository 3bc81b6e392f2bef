"""The arrays and numbers that code can reach behind a transform's back: in attributes, closures and globals.

A transform cannot trace them, but it can tell when they have changed. An attribute counts only if the code names it,
so an object may keep a step count or a history that the traced function never reads.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad.core.device import is_cupy
from flatgrad.ad.core.dispatch import is_sparse
from flatgrad.ad.core.types import Array, Value
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.numpy.values import NUMBERS, is_foreign, snapshot

_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__", "attrgetter"}
_LIBRARIES = {"flatgrad", "numpy", "scipy", "cupy", "cupyx", "logging", "threading"}
_NOT_READERS = {"__init__", "__post_init__", "__repr__", "__str__", "__setattr__", "__getstate__", "__setstate__"}
_MISSING = object()


class Place(NamedTuple):
    """An item or an attribute, and what it held."""

    owner: Any
    key: Any
    held: object
    is_item: bool = False

    @property
    def address(self) -> Hashable:
        return id(self.owner), self.key

    def get(self) -> object:
        try:
            return self.owner[self.key] if self.is_item else getattr(self.owner, self.key)
        except (LookupError, AttributeError, ValueError):  # the last is an empty cell's
            return _MISSING

    def set(self, value: object) -> None:
        (operator.setitem if self.is_item else object.__setattr__)(self.owner, self.key, value)

    def changed(self) -> bool:
        now = self.get()
        return now is not self.held and not (type(now) is type(self.held) in (*NUMBERS, str) and now == self.held)


class Kept(NamedTuple):
    """An array, and its elements as they were."""

    array: Any
    held: Any

    @classmethod
    def of(cls, array: object) -> "Kept":
        return cls(array, cls(array, None).get())

    @property
    def address(self) -> Hashable:
        return id(self.array)

    @property
    def _plain(self) -> Array:
        return self.array if is_cupy(self.array) else np.asarray(self.array)

    def get(self) -> Value:
        if type(self.array) is TracedArray:
            self.array.storage.owned = False
            return self.array.storage.value
        return self.array.copy() if is_cupy(self.array) else snapshot(np.asarray(self.array))

    def set(self, value: Any) -> None:
        if type(self.array) is TracedArray:
            self.array.storage.value, self.array.storage.owned = value, False
            self.array.storage.version += 1
        else:
            self._plain[...] = value

    def changed(self) -> bool:
        if type(self.array) is TracedArray:
            return self.array.storage.value is not self.held
        now = self._plain
        return not (np.array_equal(now, self.held) or np.array_equal(now, self.held, equal_nan=True))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _in_library(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] in _LIBRARIES


def _is_installed(namespace: Mapping[str, object]) -> bool:
    return "-packages" in str(namespace.get("__file__"))


def _closed_over(function: FunctionType) -> Iterator[Place]:
    scope = function.__globals__
    yield from (Place(scope, name, scope[name], True) for name in _names(function.__code__) if name in scope)
    cells = [Place(cell, "cell_contents", None) for cell in function.__closure__ or ()]
    yield from (cell._replace(held=cell.get()) for cell in cells)


def _attributes(thing: object) -> list[Place]:
    slots = [name for cls in type(thing).__mro__ for name in vars(cls).get("__slots__", ())]
    found = {name: getattr(thing, name) for name in slots if hasattr(thing, name)} | getattr(thing, "__dict__", {})
    return [Place(thing, name, value) for name, value in found.items()]


class Contents:
    """What can be reached from ``roots`` now, by them or by the code of ``readers``; with no readers, by any code.

    What functions close over counts only with ``closures``.
    """

    def __init__(self, roots: Iterable[object], readers: Iterable[object] = (), closures: bool = False) -> None:
        self.places: list[Place] = []
        self.arrays: list[Kept] = []
        self.lengths: list[tuple[Any, int]] = []
        self._closures, self._seen = closures, set[tuple[int, bool]]()
        self._todo = [(root, True) for root in roots] + [(reader, False) for reader in readers]
        self._named = set() if readers else set(_ANY_ATTRIBUTE)
        self._unnamed: list[tuple[Place, bool]] = []
        while self._todo:
            while self._todo:
                self._visit(*self._todo.pop())
            waiting, self._unnamed = self._unnamed, []
            for place, watched in waiting:
                is_any = self._named & _ANY_ATTRIBUTE and not (place.is_item and _is_installed(place.owner))
                if place.key in self._named or place.key.startswith("__") or is_any:
                    self._follow([place], watched)
                else:
                    self._unnamed.append((place, watched))
        self._unnamed = []

    def _follow(self, places: Iterable[Place], watched: bool) -> None:
        for place in places:
            self._todo.append((place.held, watched))
            if watched:
                self.places.append(place)

    def _visit(self, thing: Any, watched: bool) -> None:
        if type(thing) in (*NUMBERS, str) or (id(thing), watched) in self._seen:
            return
        if not watched and self._named & _ANY_ATTRIBUTE:  # it could only add names
            return
        self._seen.add((id(thing), watched))
        if type(thing) is TracedArray or isinstance(thing, np.ndarray) or is_cupy(thing) or is_foreign(thing):
            if watched and _is_readable(thing):
                self.arrays.append(Kept.of(thing))
        elif isinstance(thing, dict | list):
            items = thing.items() if isinstance(thing, dict) else enumerate(thing)
            self._follow([Place(thing, key, item, True) for key, item in items], watched)
            self.lengths += [(thing, len(thing))] * watched
        elif isinstance(thing, tuple):
            self._todo += [(item, watched) for item in thing]
        elif isinstance(thing, MethodType):
            self._todo += [(thing.__self__, watched), (thing.__func__, watched)]
        elif isinstance(thing, functools.partial):
            self._todo += [(part, watched) for part in (thing.func, thing.args, thing.keywords)]
        elif isinstance(thing, property):
            self._todo.append((thing.fget, watched))
        elif isinstance(thing, FunctionType):
            self._visit_function(thing, watched and self._closures)
        elif isinstance(thing, ModuleType | type):
            self._visit_namespace(thing, watched and self._closures)
        elif not isinstance(thing, CellType):
            self._visit_object(thing, watched)

    def _visit_function(self, function: FunctionType, watched: bool) -> None:
        self._todo.append((getattr(function, "__wrapped__", None), watched))
        if str(function.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES:
            self._named.update(_names(function.__code__))
            for place in _closed_over(function):  # else the walk would take in all of a package, and what it imports
                is_own = not (place.is_item and _is_installed(place.owner))
                self._follow([place], watched and (is_own or isinstance(place.held, (np.ndarray, *NUMBERS))))
            self._todo += [(function.__defaults__, watched), (function.__kwdefaults__, watched)]

    def _visit_namespace(self, thing: ModuleType | type, watched: bool) -> None:
        """A module or a class of the user's may hold settings."""
        home = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
        if watched and home.partition(".")[0] not in _LIBRARIES | sys.stdlib_module_names - {"__main__"}:
            hidden = "_" if _is_installed(vars(thing)) else "__"
            names = [name for name in vars(thing) if not name.startswith(hidden)]
            self._unnamed += [(Place(vars(thing), name, vars(thing)[name], True), True) for name in names]

    def _visit_object(self, thing: object, watched: bool) -> None:
        if is_sparse(thing) or getattr(type(thing), "_wraps_arrays", False):
            self._follow([p for p in _attributes(thing) if isinstance(p.held, np.ndarray | TracedArray)], watched)
        elif _in_library(type(thing)):
            self._todo.append((getattr(thing, "__dict__", {}).get("__wrapped__"), watched))
        else:
            self._unnamed += [(place, watched) for place in _attributes(thing)]
            for cls in type(thing).__mro__[:-1]:
                methods = [Place(cls, name, member) for name, member in vars(cls).items() if name not in _NOT_READERS]
                self._unnamed += [(method, False) for method in methods if not _in_library(cls)]

    def changed(self) -> bool:
        return any(len(items) != n for items, n in self.lengths) or any(
            part.changed() for parts in (self.places, self.arrays) for part in parts
        )

    def ignore_changed(self) -> None:
        """Stop watching what has changed so far, such as a log that the code itself keeps."""
        self.lengths = [(items, n) for items, n in self.lengths if len(items) == n]
        self.places = [place for place in self.places if not place.changed()]
        self.arrays = [kept for kept in self.arrays if not kept.changed()]

    def edits(self) -> list[Place | Kept]:
        """The arrays that have other elements now, and the places that have lost an array or a number."""
        kinds = (np.ndarray, np.inexact, np.integer, TracedArray)
        places = [p for p in self.places if type(p.held) in (int, float, complex) or isinstance(p.held, kinds)]
        return [p for p in places if p.changed() and p.get() is not _MISSING] + [a for a in self.arrays if a.changed()]


def _is_readable(array: object) -> bool:
    try:
        return type(array) is TracedArray or is_cupy(array) or np.asarray(array).dtype.kind in "biufc"
    except (TypeError, RuntimeError):  # it is on another device, or in another library's graph
        return False


@contextlib.contextmanager
def undone(edits: Iterable[Place | Kept]) -> Iterator[None]:
    """Put back what these held, for a while. What is written to them meanwhile stays."""
    later = [(edit, edit.get()) for edit in edits]
    for edit, _ in later:
        edit.set(edit.held)
    try:
        yield
    finally:
        for edit, value in [pair for pair in later if not pair[0].changed()]:
            edit.set(value)
