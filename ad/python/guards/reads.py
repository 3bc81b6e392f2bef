"""What the hooks tell while jit traces: each look into an outer object, and each write to one.

A hook that takes one item or attribute says just that. For any other use, all that the object holds counts as read.
"""

import array as arrays
import functools
import itertools
import operator
import os
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from types import CellType, FunctionType, GeneratorType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from flatgrad.ad.core import heap, refuse, tree
from flatgrad.ad.core.errors import here
from flatgrad.ad.core.libraries import Author, author, is_library
from flatgrad.ad.numpy.boundary import is_numeric
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.numpy.values import is_foreign
from flatgrad.ad.primitives.draws import Generator, bits_of, words_of
from flatgrad.ad.python.guards.arrays import Arrays
from flatgrad.ad.python.guards.history import Inputs, Retrace
from flatgrad.ad.python.guards.script import as_tuple
from flatgrad.ad.python.guards.sources import FEW_ITEMS, OuterSlot, Provenance, is_followed, is_number, same, same_items
from flatgrad.ad.python.memory import streams
from flatgrad.ad.python.memory.regions import forbid_for_good
from flatgrad.ad.python.memory.session import is_older, local
from flatgrad.ad.python.memory.slots import (
    GENERATORS,
    UNBOUND,
    ArrayMemory,
    Attribute,
    Entry,
    ErrorHandling,
    GeneratorState,
    Items,
    Location,
    Members,
    Variable,
    plain_dict,
)
from flatgrad.ad.python.memory.standins import Growing
from flatgrad.ad.python.memory.transaction import is_contended
from flatgrad.ad.python.memory.unhooked import is_users
from flatgrad.ad.python.memory.views import is_any_plain

_NOTHING = heap.ATOMS | {RunTimeArray, GeneratorType, ModuleType}
_PLACES = (Variable, Entry, Attribute)


def _is_ours(x: object) -> bool:
    home = x.__globals__.get("__name__") if type(x) is FunctionType else type(x).__module__
    return author(home) is Author.FLATGRAD


def _has_fields_in_c(kind: type) -> bool:
    return any("__pyx_vtable__" in vars(base) or "__reduce_cython__" in vars(base) for base in kind.__mro__)


def _fields(x: object) -> list[object]:
    """What holds an object's data. Its other fields may be caches."""
    return [part for part in heap.parts(x) if isinstance(part, tuple | list) or is_any_plain(part)]


def _is_private(x: object) -> bool:
    """Whether an object of ours is one that users do not change."""
    return type(x) is FunctionType or type(x).__name__.startswith("_") or getattr(type(x), "_is_fixed", False)


def _is_bookkeeping(x: Any) -> bool:
    """A list of weak references, with which a library keeps track of its views."""
    return type(x) is list and bool(x) and all(type(item) is weakref.ref for item in x)


def _members(x: object) -> list[Attribute]:
    bases = type(x).__mro__ if hasattr(type(x), "__slots__") else ()
    names = [name for base in bases for name, own in vars(base).items() if type(own) is MemberDescriptorType]
    return [Attribute(x, name) for name in names]


def _unchanged(pairs: Iterable[tuple[Any, list[object]]]) -> bool:
    return all(itertools.starmap(same_items, pairs))


class Reads(Arrays):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.journal: dict[Hashable, tuple[Location, object]] = {}  # the outer places that differ, and what they held
        self.written: dict[Hashable, Location] = {}  # those that the function writes
        self.tails: dict[int, list[object]] = {}  # what it appends to outer lists that it does not read
        self.generators: dict[int, tuple[Provenance, np.ndarray]] = {}  # with their states, by the id of their bits
        self.drawn: list[tuple[streams.Stream, Provenance, str]] = []  # and the variable of each state
        self._opened: dict[int, list[object]] = {}  # with what the trace found in each
        self._fixed: dict[int, tuple[Any, bool]] = {}  # the containers that may not change, and whether each is ours
        self.asked: set[type] = set()  # the types of the objects whose identities have been compared
        self._called: dict[Hashable, object] = {}
        self._walked: dict[tuple[int, bool], object] = {}

    def acquire(self, source: Provenance) -> Any:
        found, thing = super().acquire(source), source.thing
        if isinstance(thing, GENERATORS) and not isinstance(thing, np.random.BitGenerator):
            self.generators.setdefault(id(bits_of(thing)), (self.sources[id(thing)], _state_of(thing)))
        return found

    def lookup(self, owner: Any, name: str) -> Any:
        """Check how an attribute is found. It gives what stands for its value, or UNBOUND."""
        kind = type(owner)
        if kind is super:
            later = owner.__self_class__.__mro__
            return self.lookup_in(later[later.index(owner.__thisclass__) + 1 :], name)
        classes = [*owner.__mro__, *kind.__mro__] if isinstance(owner, type) else kind.__mro__
        found = next((vars(cls)[name] for cls in classes if name in vars(cls)), UNBOUND)
        is_instance = not isinstance(owner, type) and (kind.__dictoffset__ or type(found) is MemberDescriptorType)
        if name == "__dict__" and is_instance and (source := self.source_of(owner)):
            self.namespace(source)
        elif is_instance and (type(found) is MemberDescriptorType or not hasattr(type(found), "__set__")):
            slot = Attribute(owner, name)
            if (held := self.read(slot)) is not UNBOUND:
                return UNBOUND if held is slot.get() else held
        return self.lookup_in(classes, name)

    def lookup_in(self, classes: Iterable[type], name: str) -> Any:
        for cls in classes:
            if not is_library(cls.__module__) and is_older(cls, self.stage.level):
                self.older.setdefault(id(cls), cls)
                slot = Attribute(cls, name)
                if (held := self.read(slot)) is not UNBOUND:
                    return UNBOUND if held is slot.get() else held
            elif name in vars(cls):
                break
        return UNBOUND

    def enter(self, function: FunctionType) -> tuple[object, ...] | None:
        """A function is about to run with hooks. It gives the defaults of its arguments."""
        if is_older(function, self.stage.level) and is_users(function):
            self.older.setdefault(id(function), function)
        if (source := self.source_of(function)) is None:
            return function.__defaults__
        if id(function) not in self._opened:
            text, constant = source.text, self.script.constant
            self.require(
                f"{text}.__code__ is {constant(function.__code__)} and {text}.__globals__ is {constant(function.__globals__)}",
                source.is_watched,
            )
            if source.is_watched:
                self.watch.function(function)
            for k, cell in enumerate(function.__closure__ or ()):
                own = source.part(cell, f"{text}.__closure__[{k}]", k, True)
                self.acquire(own) if id(cell) in self.sources else self.sources.setdefault(id(cell), own)
            self._opened[id(function)] = [
                self.acquire(source.part(function.__defaults__, f"{text}.__defaults__", "defaults", True))
            ]
            if function.__code__.co_kwonlyargcount:
                self.open(self.acquire(source.part(function.__kwdefaults__, f"{text}.__kwdefaults__", "keywords")))
        return self._opened[id(function)][0]  # type: ignore[return-value]

    def _is_unread(self, items: object) -> Provenance | None:
        """The source of an outer list of which the trace holds no item."""
        source = self.source_of(items) if type(items) in (list, deque) else None
        return source if source and id(items) not in self._opened and id(items) not in self._fixed else None

    def tail(self, items: Growing) -> Growing:
        """What to append to in place of a list."""
        if (source := self._is_unread(items)) is None or source.path in self.history.whole:
            return items
        if id(items) not in self.tails:
            local.now.epochs[id(self.tails.setdefault(id(items), []))] = self.stage.level
        return self.tails[id(items)]

    def _require_no_tail(self, source: Provenance) -> None:
        if id(source.thing) in self.tails:
            self.history.whole.add(source.path)
            raise Retrace

    def item(self, items: Growing, index: int) -> Any:
        """One item of a list, or UNBOUND if it has no check of its own."""
        if (source := self._is_unread(items)) and -len(items) <= index < len(items):
            if (tail := self.tails.get(id(items))) is None or (index >= 0 and getattr(items, "maxlen", None) is None):
                return self.acquire(source.part(items[index], f"{source.text}[{index}]", index))
            if index < 0 and len(tail) >= -index and not local.now.lists.get(id(tail)):
                return tail[index]
        self.open(items)
        return UNBOUND

    def length(self, items: Any, is_enough: Callable[[int], object] = int) -> Any:
        """The length of an outer container, or ``is_enough`` of it. None if that has no check of its own."""
        if (source := self._is_unread(items)) and id(items) not in self.tails:
            text = f"{self.script.constant(is_enough)}(len({source.text}))"
            return self.acquire(source.part(is_enough(len(items)), text, is_enough))
        self.open(items)
        return None

    def _place(self, slot: Location, substitute: object) -> None:
        """Put an input where code that takes a whole container will find it."""
        if (held := slot.get()) is not substitute:
            self.journal.setdefault(slot.key, (slot, held))
            slot.put(substitute)

    def _require_alone(self, thing: object) -> None:
        if is_contended(thing):
            raise refuse(
                f"goes through a {type(thing).__name__} that keeps changing, and that another thread can reach"
            )

    def open(self, thing: Any) -> None:
        """All that an object holds itself counts as read."""
        if id(thing) in self._opened or (source := self.source_of(thing)) is None:
            return
        self._opened[id(thing)] = []
        if isinstance(thing, list | deque):
            self._require_no_tail(source)
            items: Any = (slot := Items(thing)).get()
            if not all(
                map(operator.is_, items, new := self.acquire_items(self._whole(source, type(thing) is list), items))
            ):
                self._require_alone(thing)
                self._place(slot, new)
        elif isinstance(thing, dict):
            self._open_dict(source)
        elif isinstance(thing, set | bytearray | arrays.array):
            self.require(f"same_items({source.text}, {self.script.constant(list(thing))})")
            self.older.update((id(x), x) for x in thing if not is_number(x))
        if not isinstance(thing, type | ModuleType | FunctionType):
            self._read_in_place(_members(thing))
            if type(thing).__dictoffset__:
                self.open(self.namespace(source).thing)

    def _whole(self, source: Provenance, can_be_watched: bool) -> Provenance:
        """The source of a container, watched with all that it holds if that can be done."""
        if source.is_watched and can_be_watched:
            self.watch.container(source.thing)
        return source._replace(is_watched=source.is_watched and can_be_watched)

    def _open_dict(self, source: Provenance) -> None:
        entries = source.thing
        slots = [Entry(entries, key) for key in plain_dict(entries).keys(entries)]
        first = [slot for slot in slots if slot.key not in self.slots or self.slots[slot.key].original is not UNBOUND]
        gone = [
            known.slot
            for known in self.slots.values()
            if known.slot.key[0] == id(entries) and known.original is not UNBOUND and known.slot.get() is UNBOUND
        ]  # type: ignore[index]
        self.is_single_use |= bool(gone)
        is_untouched = not any(slot.key in self.journal for slot in slots)
        source = self._whole(source, type(entries) is dict and is_untouched)
        own = self.script.constant(keys := [slot.name for slot in first])
        self.require(f"same_items({source.text}, {own}) or list({source.text}) == {own}", source.is_watched)
        self.older.update((id(key), key) for key in keys if not is_number(key))
        if len(slots) > 32 * FEW_ITEMS and not any(slot.key in self.slots for slot in slots):
            values = list(plain_dict(entries).values(entries))
            found = self.acquire_items(source._replace(text=f"{source.text}.values()"), values)
            self.slots.update(
                (slot.key, OuterSlot(slot, old, new, source))
                for slot, old, new in zip(slots, values, found, strict=True)
            )
        self._read_in_place(slots)

    def _read_in_place(self, slots: Iterable[Location]) -> None:
        for slot in slots:
            if (found := self.read(slot)) is not slot.get():
                self._require_alone(slot.owner)
                self._place(slot, found)

    def look(self, things: Iterable[object], has_hooks: bool = True, opens: bool = False) -> None:
        """These objects are handed to code that may look at all that they hold. With ``has_hooks``, it gives hooks to
        the user's functions and methods, and unless it ``opens`` them it leaves the user's objects alone."""
        seen: set[int] = set()
        todo = [x for x in things if type(x) not in _NOTHING]
        while todo:
            x = todo.pop()
            if type(x) in _NOTHING or id(x) in seen or (has_hooks and isinstance(x, type)):
                continue
            seen.add(id(x))
            if type(x) is TracedArray:
                self.is_single_use |= x.storage.level < self.stage.level
            elif is_any_plain(x):
                self.read_array(x)
                todo += heap.parts(x)[1:] if x.dtype.hasobject else ()
            elif self.source_of(x) is None:
                todo += self._inside_new(x, has_hooks, opens)
            elif not has_hooks or not (is_followed(x) or isinstance(x, tuple | MethodType) or _holds_arrays(x)):
                self._fix(x, has_hooks)
            elif opens and isinstance(x, GENERATORS):
                self._fix(x, False)
            elif self._is_data(x, opens):
                self.open(x)
                todo += heap.parts(self.substitutes.get(id(x), x))
            else:
                self.asked.add(type(x))

    def _is_data(self, x: object, opens: bool) -> bool:
        """Whether code that calls methods with hooks may still look into this object without them."""
        if type(x) is FunctionType or isinstance(x, (type, *GENERATORS)):
            return False
        if type(x) is MethodType:
            return not is_users(x.__func__)
        is_users_own = all(not is_library(base.__module__) or base.__module__ == "abc" for base in type(x).__mro__[:-1])
        return opens or not is_users_own or tree.kind_of(type(x)) is not None or is_foreign(x)

    def _inside_new(self, x: Any, has_hooks: bool, opens: bool) -> list[object]:
        if isinstance(x, list | tuple | dict | deque):
            return heap.parts(x)
        if is_users(x) and is_older(x, self.stage.level):
            self.older[id(x)] = x
            self._fix(x, has_hooks)
        if has_hooks and is_users(x):
            return []
        if isinstance(x, type | FunctionType) and not has_hooks and not is_library(x.__module__):
            self._fix_code(x)
        elif has_hooks and not _is_ours(x) and not self._is_data(x, opens):
            return []
        if _is_ours(x) and not tree.kind_of(type(x)):
            if (id(x), has_hooks) in self._walked:
                return []
            self._walked[id(x), has_hooks] = x
        return heap.parts(x)

    def _fix_code(self, x: Any) -> None:
        """A function without hooks reads the globals that it names, and those attributes of the modules among them."""
        if isinstance(x, type):
            self._fix(x, False) if is_older(x, self.stage.level) else None
            return
        names, scopes = heap.names(x.__code__), [x.__globals__]
        for scope in scopes:
            for slot in (Entry(scope, name) for name in (scope if names & heap.ANY_GLOBAL else names)):
                if self.read_global(scope, slot.name) is not (held := slot.get()) and (place := self.place_of(slot)):
                    self.require(f"{place.text} is {self.script.constant(held)}")
                if type(held) is ModuleType and not is_library(held.__name__):
                    scopes += [] if any(vars(held) is other for other in scopes) else [vars(held)]

    def _fix(self, root: object, has_hooks: bool) -> None:
        """No object that can be reached from here may change, or give way to another."""
        self.pin(root)
        todo = [(root, has_hooks, False)]
        while todo:
            x, has_hooks, is_private = todo.pop()
            if (
                is_number(x)
                or heap.is_leaf(x)
                or type(x) is type(np.sum)
                or _is_bookkeeping(x)
                or (id(x), has_hooks) in self._walked
                or not is_older(x, self.stage.level)
            ):
                self.is_single_use |= type(x) is TracedArray and not is_private and x.storage.level < self.stage.level
                continue
            if has_hooks and isinstance(x, type):
                continue
            is_ours = _is_ours(x)
            if is_ours and not getattr(type(x), "_is_unhooked", False):
                has_hooks, is_private = True, _is_private(x) or (is_private and isinstance(x, tuple))
            elif not isinstance(x, list | tuple | dict | CellType | functools.partial) and not is_any_plain(x):
                is_private = False
            self.older.setdefault(id(x), x)
            if has_hooks and not is_ours and not isinstance(x, list | tuple | dict | CellType) and is_followed(x):
                self.look([x])
                continue
            if is_any_plain(x):
                self.read_array(x) if not is_private else None
            elif not is_private:
                self._walked[id(x), has_hooks] = x
                self._fix_one(x, has_hooks)
            elif isinstance(x, FunctionType | dict | list) or is_ours:
                self._walked[id(x), has_hooks] = x
            has_hooks &= (
                is_ours or isinstance(x, list | tuple | dict | CellType | MethodType) or type(x).__name__ == "partial"
            )
            todo += [(part, has_hooks, is_private) for part in self._first_parts(x)]

    def _first_parts(self, x: Any) -> list[object]:
        """What an object held when the call began, as far as it is still there."""
        if is_any_plain(x):
            return heap.parts(x)[1:]
        keys = {id(x), id(getattr(x, "__dict__", None))}
        new = [slot for slot in self.written.values() if slot.key[0] in keys]  # type: ignore[index]
        if not new:
            unread = getattr(type(x), "_only_for_show", None) if _is_ours(x) else None
            return heap.parts(x) if unread is None else [own for name, own in vars(x).items() if name not in unread]
        self.is_single_use = True
        return []

    def _fix_one(self, x: Any, is_ours: bool) -> None:
        if source := self.sources.get(id(x)):
            self._require_no_tail(source)
        if isinstance(x, GENERATORS):
            self.require(
                f"{self.script.constant(GeneratorState(x).holds)}({self.script.constant(GeneratorState(x).get())})"
            )
        elif isinstance(x, list | deque | dict | set | bytearray | arrays.array):
            self._fixed[id(x)] = x, is_ours
        elif isinstance(x, type):
            if not is_library(x.__module__):
                self._fixed[id(x)] = vars(x), False
        elif type(x) is FunctionType:
            if is_users(x):
                self.require(f"{self.script.constant(x)}.__code__ is {self.script.constant(x.__code__)}")
                self.require(f"{self.script.constant(x)}.__defaults__ is {self.script.constant(x.__defaults__)}")
                self._fix_code(x)
            return
        elif type(x) is CellType and not is_ours:
            self._pin_slot(Variable(x, "a variable"))
        elif author(type(x).__module__) is Author.OTHER and _has_fields_in_c(type(x)):
            self.require(
                f"same_items({self.script.constant(_fields)}({self.script.constant(x)}), {self.script.constant(_fields(x))})"
            )
        if not isinstance(x, type) and not (_is_ours(x) and hasattr(type(x), "compiled_with")):
            for slot in _members(x) if not _is_ours(x) else ():
                self._pin_slot(slot)
            if type(x).__dictoffset__:
                self._fixed[id(vars(x))] = vars(x), _is_ours(x)

    def _pin_slot(self, slot: Location) -> None:
        known = self.slots.get(slot.key)
        held = known.original if known else slot.get()
        self.require(f"same({self.script.constant(slot.get)}(), {self.script.constant(held)})")

    def will_write(self, slot: Location) -> None:
        """Before a write. One in a branch or a loop that is compiled may leave the old value, and so reads it."""
        if type(slot) is ErrorHandling:
            self.require(
                f"{self.script.constant(slot.holds)}({self.script.constant(slot.get())})"
            ) if slot.key not in self.journal else None
        elif type(slot) is ArrayMemory:
            self.will_write_array(slot.owner)
            return
        elif type(slot) is GeneratorState or (self.source_of(slot.owner) is None and not self._is_class(slot.owner)):
            return
        elif isinstance(slot, _PLACES):
            if local.now.regions or slot.key in self.slots:
                self._place(slot, self.read(slot))
            self.slots.setdefault(slot.key, OuterSlot(slot, slot.get(), None)).is_written = True
        elif slot.key not in self.written:
            self.open(slot.owner)
            for known in self.slots.values() if not isinstance(slot, Items | Members) else ():
                known.is_written |= known.slot.key[0] == id(getattr(slot, "entries", None))  # type: ignore[index]
        if slot.key not in self.journal:
            self.journal[slot.key] = slot, slot.get()
        self.written.setdefault(slot.key, slot)

    def _is_class(self, owner: object) -> bool:
        """A class may be reached as the type of an instance."""
        if is_outer := isinstance(owner, type | ModuleType) and is_older(owner, self.stage.level):
            self.older[id(owner)] = owner
        return is_outer and self.source_of(owner) is not None

    def was_written(self, slot: Location, before: object) -> None:
        """By code without hooks."""
        after = slot.get()
        slot.put(before)
        self.will_write(slot)
        slot.put(after)

    def call_again(self, function: Any, args: Sequence[object], kwargs: Mapping[str, object], name: str) -> Any:
        """A call that every call of the function makes among its checks."""
        given = [*args, *kwargs.values()]
        is_cache = hasattr(function, "cache_info")
        if not is_cache and not all(is_number(x) or isinstance(x, os.PathLike | type | os._Environ) for x in given):
            forbid_for_good(f"calls {name}, which reads from outside the program")
        for x in tree.leaves((given, getattr(function, "__self__", None))) + given:
            self.pin(x)
        path = name, here()[:2], repr([x for x in given if is_number(x) or isinstance(x, os.PathLike)])
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            self.require(
                f"{self.script.constant(_raises)}({self.script.constant((type(error), function, args, kwargs))})"
            )
            raise
        if (
            not is_cache
            and path[::2] in self._called
            and is_number(result)
            and not same(result, self._called[path[::2]])
        ):
            forbid_for_good(f"calls {name} again, and gets another answer")
        if not is_cache and not all(map(_is_data, tree.leaves(result))):
            getattr(result, "close", tuple)()
            forbid_for_good(f"calls {name}, which reads from outside the program")
        self._called[path[::2]] = result
        text = f"{self.script.constant(functools.partial(function, *args, **kwargs))}()"
        return self.acquire(self.named(Provenance(result, text, path)))

    def is_outer_generator(self, generator: Generator) -> bool:
        return is_older(generator, self.stage.level) or id(bits_of(generator)) in self.sources

    def stream(self, generator: Generator) -> streams.Stream:
        """The state of an outer generator is an input."""
        if not is_older(generator, self.stage.level):
            forbid_for_good("makes a generator of bits that come from outside the function")
        self.older.setdefault(id(generator), generator)
        source, constant = self.source_of(generator), self.script.constant
        assert source is not None
        self.require(f"type({constant(bits_of)}({source.text})) is {constant(type(bits_of(generator)))}")
        words = self.named(Provenance(words_of(generator), f"{constant(words_of)}({source.text})", None))
        stream = streams.open_stream(generator, self.new_input(words.text, words.thing, Inputs.NONE).value)
        self.drawn.append((stream, source, words.text))
        return stream

    def require_undisturbed(self) -> None:
        """No draw from an outer generator has been made while tracing."""
        for source, start in self.generators.values():
            if start.size:
                streams.require_undisturbed(streams.Stream(source.thing, None, start, True))  # type: ignore[arg-type]
        for stream in local.now.streams.values():
            streams.require_undisturbed(stream)

    def learn(self) -> bool:
        """What is read and then written is state, and had better be an input. Whether another trace would differ."""
        has_learnt = self.learn_of_arrays()
        for known in self.slots.values():
            if known.source and known.is_written and known.substitute is known.original:
                has_learnt |= self._learn_of_state(known.source, known.slot.get())
        return has_learnt

    def _learn_of_state(self, source: Provenance, new: Any) -> bool:
        old, path = source.thing, source.path
        if type(old) is tuple and type(new) is tuple and len(old) == len(new) <= FEW_ITEMS:
            parts = [source.part(part, "", k) for k, part in enumerate(old)]
            return any([*map(self._learn_of_state, parts, new)])
        is_alike = is_numeric(old) and is_numeric(new) and np.shape(old) == np.shape(new) and not same(old, new)
        if not is_alike or path in self.history.varying or (type(old) is type(new) is bool):
            return False
        self.history.varying.add(path)
        return self.allowed is Inputs.ALL

    def is_outer(self, slot: Location) -> bool:
        if type(slot) is ArrayMemory:
            return self.is_outer_array(slot.owner)
        return slot.key in self.journal or id(slot.owner) in self.sources

    def restore(self) -> None:
        """Put back all that the outer objects held."""
        while self.journal:
            slot, before = self.journal.popitem()[1]
            slot.put(before)

    def finish(self) -> None:
        """The last checks, once all is as it was before the call."""
        constant = self.script.constant
        ours = [x for x, is_ours in self._fixed.values() if is_ours and type(x) is dict and _is_by_value(x)]
        if ours:
            self.require(f"{constant(ours)} == {constant([dict(x) for x in ours])}", True)
        plain = {id(x) for x in ours}
        others = [view for x, _ in self._fixed.values() if id(x) not in plain for view in _views(x)]
        watchable = [x for x, _ in self._fixed.values() if type(x) in (dict, list, MappingProxyType)]
        for container in watchable:
            self.watch.container(container)
        if others:
            saved = constant([(view, list(view)) for view in others])
            self.require(f"{constant(_unchanged)}({saved})", len(watchable) == len(self._fixed))
        for group in self._of_one_type():
            texts = as_tuple(source.text for source in group)
            self.require(f"len({{*map(id, {texts})}}) == {len(group)}", all(source.is_watched for source in group))
        if len(self.drawn) > 1:
            bits = as_tuple(f"{constant(bits_of)}({source.text})" for _, source, _ in self.drawn)
            self.require(f"len({{*map(id, {bits})}}) == {len(self.drawn)}")

    def _of_one_type(self) -> Iterator[list[Provenance]]:
        """Objects that were distinct, and that a later call could find to be one."""
        groups: dict[type, list[Provenance]] = {}
        written = {type(slot.owner) for slot in self.written.values()} | {
            type(self.sources[key].thing) for key in self.tails
        }
        for source in self.sources.values():
            if (kind := type(source.thing)) in written | self.asked:
                groups.setdefault(kind, []).append(source)
        return (group for kind, group in groups.items() if len(group) > 1 and kind is not FunctionType)


def _is_data(x: object) -> bool:
    return is_number(x) or is_any_plain(x) or isinstance(x, GENERATORS)


def _raises(call: tuple[type, Callable[..., object], Sequence[object], Mapping[str, object]]) -> bool:
    kind, function, args, kwargs = call
    try:
        function(*args, **kwargs)
    except Exception as error:
        return type(error) is kind
    return False


def _state_of(generator: Any) -> np.ndarray:
    return words_of(generator) if GeneratorState(generator).get() is not None else np.zeros(0)


def _holds_arrays(x: object) -> bool:
    return getattr(type(x), "_wraps_arrays", False) and type(x).__name__ != "SparseArray"


def _is_by_value(entries: dict[object, object]) -> bool:
    """Whether an entry that is equal to its former self is as good as that."""
    return not any(is_any_plain(x) or type(x) is TracedArray or isinstance(x, list) for x in entries.values())


def _views(container: Any) -> list[Any]:
    return [container.keys(), container.values()] if hasattr(container, "keys") else [container]
