"""Guards on objects that are passed to unhooked code. Its reads cannot be observed, so all they hold counts as read.

A user's container is opened, so its numbers may still become inputs. A library's object is *fixed*: neither it nor
anything that it reaches may change or be replaced.
"""

import array as arrays
import functools
import itertools
import mmap
import weakref
from collections import deque
from collections.abc import Iterable
from types import CellType, FunctionType, GeneratorType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from flatgrad.ad.core import heap, tree
from flatgrad.ad.core.libraries import Author, author, is_interface, is_library
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.numpy.values import is_foreign
from flatgrad.ad.python.guards import settings
from flatgrad.ad.python.guards.containers import Containers, members
from flatgrad.ad.python.guards.provenance import is_followed, is_number, is_rebuilt, same_items
from flatgrad.ad.python.memory.session import is_older
from flatgrad.ad.python.memory.slots import GENERATORS, Entry, GeneratorState, Location, Variable
from flatgrad.ad.python.memory.unhooked import is_users
from flatgrad.ad.python.memory.views import is_any_plain

_NOTHING = heap.ATOMS | {RunTimeArray, GeneratorType, ModuleType}
_HOLDERS = (list, tuple, dict, CellType, MethodType, functools.partial)  # treated like their owner


def _is_ours(x: object) -> bool:
    home = x.__globals__.get("__name__") if type(x) is FunctionType else type(x).__module__
    return author(home) is Author.FLATGRAD


def _is_private(x: object) -> bool:
    """Whether one of our objects is internal, so that users do not change it."""
    return type(x) is FunctionType or type(x).__name__.startswith("_") or getattr(type(x), "_is_fixed", False)


def _holds_nothing(x: Any) -> bool:
    """Whether ``x`` has no state to guard. A list of weak references is only a library's record of its views."""
    if type(x) in weakref.ProxyTypes:  # a dead proxy raises on any access
        return not heap.parts(x)
    is_record = type(x) is list and bool(x) and all(type(item) is weakref.ref for item in x)
    return is_number(x) or heap.is_leaf(x) or type(x) is type(np.sum) or is_record


def _fields(x: object) -> list[object]:
    """The containers and arrays in a Cython object. Its other fields may be caches."""
    holders = (part for part in heap.parts(x) if isinstance(part, tuple | list) or is_any_plain(part))
    return [part for part in holders if not _holds_nothing(part)]


def _is_by_value(entries: dict[object, object]) -> bool:
    """Whether these entries can be guarded by equality, since their identities do not matter."""
    return not any(is_any_plain(x) or type(x) is TracedArray or is_followed(x) for x in entries.values())


def _unchanged(pairs: Iterable[tuple[Any, list[object]]]) -> bool:
    return all(itertools.starmap(same_items, pairs))


class DeepReads(Containers):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.identity_types: set[type] = set()  # the types of the objects whose identities may have been compared
        self.passed: set[int] = set()  # the ids of the objects that were built in place of arguments
        self._walked: dict[tuple[int, bool], object] = {}
        self._settings, self._settings_read = settings.present(), set[settings.Setting]()

    def read_setting(self, setting: settings.Setting | None) -> None:
        if setting and setting not in self._settings_read:
            self._settings_read.add(setting)
            self.require(f"{self.script.constant(setting)}() == {self.script.constant(self._settings[setting])}")

    def has_changed(self, setting: settings.Setting) -> bool:
        return setting() != self._settings[setting]

    def look(
        self, things: Iterable[object], has_hooks: bool = True, opens: bool = False, moves_only: bool = False
    ) -> None:
        """Guard all that these objects hold.

        ``has_hooks`` says that the receiver runs the user's functions and methods with hooks. It then reads the user's
        objects directly only if it ``opens`` them. With ``moves_only``, it reads the elements of no array.
        """
        seen: set[int] = set()
        todo = [x for x in things if type(x) not in _NOTHING]
        while todo:
            x = todo.pop()
            self.read_setting(settings.read_by(x))
            if type(x) in _NOTHING or id(x) in seen or (has_hooks and isinstance(x, type)):
                continue
            seen.add(id(x))
            if type(x) is TracedArray:
                self.is_single_use |= x.storage.level < self.stage.level
            elif is_any_plain(x):
                if moves_only:
                    continue
                self.read_array(x)
                todo += heap.parts(x)[1:] if x.dtype.hasobject else ()
            elif self.source_of(x) is None:
                todo += self._inside_new(x, has_hooks, opens)
            elif not has_hooks or not (is_followed(x) or is_rebuilt(x)) or (opens and isinstance(x, GENERATORS)):
                self.fix(x, has_hooks)
            elif self._is_data(x, opens):
                self.open(x)
                todo += heap.parts(self.substitutes.get(id(x), x))
            else:
                self.identity_types.add(type(x))

    def _is_data(self, x: object, opens: bool) -> bool:
        """Whether a receiver that calls methods with hooks may still read this object's contents directly."""
        if type(x) is FunctionType or isinstance(x, (type, *GENERATORS)):
            return False
        if type(x) is MethodType:
            return not is_users(x.__func__)
        is_users_own = all(not is_library(base.__module__) or is_interface(base) for base in type(x).__mro__[:-1])
        return opens or not is_users_own or tree.kind_of(type(x)) is not None or is_foreign(x)

    def _inside_new(self, x: Any, has_hooks: bool, opens: bool) -> list[object]:
        """The parts to visit in an object that has no provenance."""
        if isinstance(x, list | tuple | dict | deque):
            return heap.parts(x)
        is_users_code = is_users(x) or (isinstance(x, type) and not is_library(x.__module__))
        if is_users_code and is_older(x, self.stage.level):
            self.fix(x, has_hooks)
        elif is_users(x) and not has_hooks:
            self._fix_globals(x)
        if has_hooks and not _is_ours(x) and not self._is_data(x, opens):
            return []
        if _is_ours(x) and not tree.kind_of(type(x)):
            if (id(x), has_hooks) in self._walked:
                return []
            self._walked[id(x), has_hooks] = x
        return heap.parts(x)

    def fix(self, root: object, has_hooks: bool) -> None:
        """Guard that ``root``, and all that it reaches, stays unchanged."""
        self.pin(root)
        todo = [(root, has_hooks, False)]
        while todo:
            x, has_hooks, is_private = todo.pop()
            if type(x) is TracedArray:
                self.is_single_use |= not is_private and x.storage.level < self.stage.level
            is_done = (id(x), has_hooks) in self._walked or not is_older(x, self.stage.level)
            if is_done or _holds_nothing(x) or (has_hooks and isinstance(x, type)):
                continue
            self.older.setdefault(id(x), x)
            if _is_ours(x):
                has_hooks = not getattr(type(x), "_is_unhooked", False)
                is_private = _is_private(x) or (is_private and isinstance(x, tuple))
            elif has_hooks and is_followed(x) and not isinstance(x, _HOLDERS):
                self.look([x])
                continue
            elif not isinstance(x, _HOLDERS) and not is_any_plain(x):
                has_hooks = is_private = False
                if (id(x), has_hooks) in self._walked:
                    continue
            if not is_private or type(x) in (FunctionType, dict, list):
                self._walked[id(x), has_hooks] = x
            if not is_private:
                self._fix_one(x, has_hooks)
            todo += [(part, has_hooks, is_private) for part in self._first_parts(x)]

    def _first_parts(self, x: Any) -> list[object]:
        """The parts that an object held when the call began. If it has been written, the trace cannot be reused."""
        if is_any_plain(x):
            return heap.parts(x)[1:]
        keys = {id(x), id(getattr(x, "__dict__", None))}
        if any(slot.key[0] in keys for slot in self.written.values()):
            self.is_single_use = True
            return []
        if unread := _is_ours(x) and getattr(type(x), "_only_for_show", None):
            return [own for name, own in vars(x).items() if name not in unread]
        return heap.parts(x)

    def _fix_one(self, x: Any, is_ours: bool) -> None:
        constant, kind = self.script.constant, type(x)
        if source := self.sources.get(id(x)):
            self._require_no_tail(source)
        if is_any_plain(x):
            self.read_array(x)
        elif isinstance(x, GENERATORS):
            self.require(f"{constant(GeneratorState(x).holds)}({constant(GeneratorState(x).get())})")
        elif isinstance(x, list | deque | dict | set | bytearray | arrays.array):
            self._fixed[id(x)] = x, is_ours
        elif is_users(x):
            self.require(f"{constant(x)}.__code__ is {constant(x.__code__)}")
            self.require(f"{constant(x)}.__defaults__ is {constant(x.__defaults__)}")
            self._fix_globals(x)
        elif kind is CellType and not is_ours:
            self._fix_slot(Variable(x, "a variable"))
        elif kind is mmap.mmap or any(base.__name__ == "_CData" for base in kind.__mro__):
            self.require(f"bytes({constant(x)}) == {constant(bytes(x))}")
        elif author(kind.__module__) is Author.OTHER and any("__pyx_vtable__" in vars(base) for base in kind.__mro__):
            self.require(f"same_items({constant(_fields)}({constant(x)}), {constant(_fields(x))})")
        if isinstance(x, type):
            self._fixed.update({} if is_library(x.__module__) else {id(x): (vars(x), False)})
        elif kind is not FunctionType and not hasattr(kind, "compiled_with"):
            for slot in () if _is_ours(x) else members(x):
                self._fix_slot(slot)
            if kind.__dictoffset__:
                self._fixed[id(vars(x))] = vars(x), _is_ours(x)

    def _fix_slot(self, slot: Location) -> None:
        held = known.original if (known := self.slots.get(slot.key)) else slot.get()
        self.require(f"same({self.script.constant(slot.get)}(), {self.script.constant(held)})")

    def _fix_globals(self, function: FunctionType) -> None:
        """Guard the globals that an unhooked function names, and the attributes that it names of the user's modules."""
        names, scopes = heap.names(function.__code__), [function.__globals__]
        for scope in scopes:
            for name in list(scope) if names & heap.ANY_GLOBAL else names:
                held = (slot := Entry(scope, name)).get()
                if self.read_global(scope, name) is not held and (place := self.place_of(slot)):
                    self.require(f"{place.text} is {self.script.constant(held)}")
                if type(held) is ModuleType and not is_library(held.__name__):
                    scopes += [] if any(vars(held) is other for other in scopes) else [vars(held)]

    def finish(self) -> None:
        """Add the final guards. The trace's writes must have been undone first."""
        self.is_single_use |= any(map(self.has_changed, self._settings_read))
        constant = self.script.constant
        ours = {key: x for key, (x, is_ours) in self._fixed.items() if is_ours and type(x) is dict and _is_by_value(x)}
        if ours:
            self.require(f"{constant(list(ours.values()))} == {constant(list(map(dict, ours.values())))}", True)
        watchable = [x for x, _ in self._fixed.values() if type(x) in (dict, list, MappingProxyType)]
        for container in watchable:
            self.watch.container(container)
        others = [x for key, (x, _) in self._fixed.items() if key not in ours]
        if views := [view for x in others for view in ([x.keys(), x.values()] if hasattr(x, "keys") else [x])]:
            saved = constant([(view, list(view)) for view in views])
            self.require(f"{constant(_unchanged)}({saved})", len(watchable) == len(self._fixed))
