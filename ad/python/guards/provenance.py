"""The provenance of each outer object that a trace meets: an expression that finds it again, and the guards on it.

An object is tracked by where it is found, not by its identity, so one trace serves all objects of the same structure. A
number is a guarded constant until it is seen to change, and a graph input from then on.
"""

import dataclasses
import enum
import functools
import math
import operator
import sys
from collections import ChainMap, UserDict, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad.compiler.cpu.runtime.watching import HeapWatch
from flatgrad.ad.core import heap, tree, with_weak
from flatgrad.ad.core.dispatch import is_sparse
from flatgrad.ad.core.errors import SourceLine, TraceError, here
from flatgrad.ad.core.graph import Stage
from flatgrad.ad.core.libraries import Author, author, is_interface, is_library
from flatgrad.ad.core.types import Value
from flatgrad.ad.numpy.boundary import is_numeric, is_weak_leaf, to_value
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.numpy.integers import Fact, Passed, with_fact
from flatgrad.ad.python.guards.history import Inputs, Path, TraceHistory
from flatgrad.ad.python.guards.script import Script
from flatgrad.ad.python.memory.slots import GENERATORS, UNBOUND, Attribute, Entry, Location, Variable, inherits
from flatgrad.ad.python.memory.unhooked import is_users
from flatgrad.ad.python.memory.views import is_any_plain

MOST_CHECKS = 20_000
FEW_ITEMS = 16  # a longer sequence gets one guard for all its items, until it changes
_MOST_ITEMS = 512  # a longer sequence always does
CONTAINERS = (list, deque, dict, set, bytearray, ChainMap, UserDict, SimpleNamespace, CellType, *GENERATORS)
_SETTINGS: dict[type, list[str]] = {deque: ["maxlen"], defaultdict: ["default_factory"]}


class Mode(enum.Enum):
    FOLLOWED = enum.auto()  # numbers become inputs once they change
    VARYING = enum.auto()  # numbers are inputs from the start


class Provenance(NamedTuple):
    thing: Any
    text: str  # an expression for it in the guard code
    path: Path
    mode: Mode = Mode.FOLLOWED
    is_watched: bool = False  # whether the expression gives this same object for as long as the heap watch holds

    def part(self, thing: object, text: str, key: Hashable, is_watched: bool = False) -> "Provenance":
        return Provenance(thing, text, (self.path, key), self.mode, self.is_watched and is_watched)


@dataclasses.dataclass
class OuterSlot:
    """An outer slot: what it held when the call began, and the substitute that the trace sees."""

    slot: Location
    original: object
    substitute: object
    source: Provenance | None = None  # None if it was written before it was read
    is_written: bool = False


def is_number(x: object) -> bool:
    """Whether ``x`` is a number, or another immutable atom that is compared by value, such as a string or None."""
    return type(x) in heap.ATOMS or (isinstance(x, np.generic) and not isinstance(x, np.void))


def same(a: Any, b: Any) -> bool:
    """Equality for guards: atoms by type and value, and others by identity. NaN equals NaN; -0.0 differs from 0.0."""
    if type(a) is not type(b) or not is_number(a):
        return a is b
    return repr(a) == repr(b) if isinstance(a, float | complex | np.generic) else a == b


def same_items(items: Any, saved: Sequence[object]) -> bool:
    return len(items) == len(saved) and (all(map(operator.is_, items, saved)) or all(map(same, items, saved)))


def is_followed(x: object) -> bool:
    """Whether the hooks see every read of this object, so that its identity needs no guard."""
    kind = type(x)
    if kind is FunctionType:
        return is_users(x)
    if isinstance(x, type | ModuleType | enum.Enum) or heap.is_leaf(x):
        return False
    bases = [base for base in kind.__mro__[:-1] if is_library(base.__module__) and not is_interface(base)]
    is_plain = all(issubclass(base, CONTAINERS) or author(base.__module__) is Author.FLATGRAD for base in bases)
    return isinstance(x, CONTAINERS) or (not is_library(kind.__module__) and is_plain and not heap.is_opaque(x))


def _parts(x: Any) -> tuple[list[object], str, Callable[..., object]] | None:
    """For an immutable composite: its parts, a template of an expression for them, and a constructor from them."""
    kind = type(x)
    if kind is MethodType:
        return [x.__func__, x.__self__], "({0}.__func__, {0}.__self__)", MethodType
    if kind is functools.partial:
        parts = [x.func, x.args, x.keywords]
        return parts, "({0}.func, {0}.args, {0}.keywords)", lambda f, args, named: kind(f, *args, **named)
    if kind is BuiltinFunctionType and (is_followed(x.__self__) or is_any_plain(x.__self__)):
        return [x.__self__, x.__name__], "({0}.__self__, {0}.__name__)", getattr
    if isinstance(x, tuple):
        return list(tuple.__iter__(x)), "{0}", lambda *items: tuple.__new__(kind, items)
    return None


class Provenances:
    """The base of the guard set. ``stage`` records the function; ``is_nested`` says it runs inside another
    transform."""

    def __init__(self, stage: Stage, history: TraceHistory, allowed: Inputs, is_nested: bool) -> None:
        self.stage, self.history, self.allowed, self.is_nested = stage, history, allowed, is_nested
        self.script = Script("sc", same=same, same_items=same_items, UNBOUND=UNBOUND)
        self.places: list[SourceLine] = []  # the user's line for each line of the script
        self.watch = HeapWatch()
        self._unwatched: list[str] = []  # the lines of the script that must run even while the heap watch holds
        self._watched_values: dict[str, object] = {}  # the variables that are constant while it holds
        self.values: dict[str, object] = {}  # what each variable holds in the present call
        self.sources: dict[int, Provenance] = {}
        self.older: dict[int, object] = {}  # outer objects that get a provenance only when they are read
        self.substitutes: dict[int, object] = {}  # what the trace sees, by the id of the original
        self.stand_ins: dict[int, Provenance] = {}  # the original's provenance, by the id of the substitute
        self.slots: dict[Hashable, OuterSlot] = {}
        # For each graph input: its expression, its present value, and whether it is weak.
        self.inputs: list[tuple[str, Value, bool]] = []
        self.needed = Inputs.NONE  # the least value of ``allowed`` that permits the inputs so far
        self.is_single_use = False  # whether the trace depends on something that cannot be guarded
        self._required: set[str] = set()

    def say(self, line: str, is_watched: bool) -> None:
        if len(self.places) >= MOST_CHECKS:
            raise TraceError(f"{here()} reads more than {MOST_CHECKS:,} separate outer values; put them in an array")
        self.script.lines.append(line)
        self.places.append(here())
        self._unwatched += [] if is_watched else [line]

    def require(self, condition: str, is_watched: bool = False) -> None:
        """Add a guard. If it fails, the guard code returns its number. ``is_watched`` ones hold while the watch
        does."""
        if condition not in self._required:
            self._required.add(condition)
            self.say(f"if not ({condition}): return {len(self.places)}", is_watched)

    def named(self, source: Provenance) -> Provenance:
        """Assign the expression to a variable of the guard code, and return the provenance with that as its text."""
        if source.text.isidentifier():
            return source
        self.say(f"{(name := self.script.variable())} = {source.text}", source.is_watched)
        self._watched_values.update({name: source.thing} if source.is_watched else {})
        self.values[name] = source.thing
        return source._replace(text=name)

    def pin(self, thing: object) -> None:
        """Guard the identity of this object."""
        if (source := self.sources.get(id(thing))) and source.text != (own := self.script.constant(thing)):
            self.require(f"{source.text} is {own}", source.is_watched)

    def anchor(self, thing: object) -> Provenance:
        """A provenance that refers to the object itself, as a constant."""
        return Provenance(thing, self.script.constant(thing), id(thing), is_watched=True)

    def source_of(self, thing: object) -> Provenance | None:
        """The object's provenance, or None if the function created it."""
        if id(thing) not in self.sources:
            if type(thing) is dict and "__builtins__" in thing:
                self.sources[id(thing)] = self.anchor(thing)
            elif id(thing) in self.older:
                self.acquire(self.anchor(thing))
        return self.sources.get(id(thing))

    def new_input(self, text: str, like: Any, needs: Inputs) -> TracedArray:
        is_weak, value = is_weak_leaf(like), with_weak(to_value(like), False)
        if type(like) is bool:
            text = f"{self.script.constant(np.bool_)}({text})"
        self.inputs.append((text, value, is_weak and value.dtype.kind != "b"))
        self.needed = max(self.needed, needs)
        handle = TracedArray(with_weak(as_passed(self.stage.late_input(value), is_weak), is_weak))
        handle.storage.stage, handle.storage.level = self.stage, self.stage.level
        return handle

    def acquire(self, source: Provenance) -> Any:
        """Guard the object that a provenance gives. Returns what the trace should use in its place."""
        thing = source.thing
        if is_number(thing) or thing is UNBOUND:
            return self._number(source)
        if (earlier := self.sources.get(id(thing))) is not None:
            self.require(f"{source.text} is {earlier.text}", source.is_watched and earlier.is_watched)
            return self.substitutes.get(id(thing), thing)
        if is_any_plain(thing) or type(thing) is TracedArray:
            source = self.sources[id(thing)] = self.named(source)
            found = self.acquire_array(source)
        elif is_followed(thing) or is_rebuilt(thing):
            source = self.sources[id(thing)] = self.named(source)
            self.require(f"type({source.text}) is {self.script.constant(type(thing))}", source.is_watched)
            if source.is_watched and not is_library(type(thing).__module__):
                self.watch.type_of(thing)
            for name in _SETTINGS.get(type(thing), ()):
                self._identical(source.part(getattr(thing, name), f"{source.text}.{name}", name, type(thing) is deque))
            if source.path in self.history.varying:
                source = self.sources[id(thing)] = source._replace(mode=Mode.VARYING)
            found = thing if is_followed(thing) else self._immutable(source)
        else:
            found, self.sources[id(thing)] = thing, self.anchor(thing)
            self._identical(source)
        if found is not thing:
            self.substitutes[id(thing)], self.stand_ins[id(found)] = found, source
        return found

    def acquire_array(self, source: Provenance) -> object:
        raise NotImplementedError

    def _identical(self, source: Provenance) -> None:
        kind, own = type(source.thing), self.script.constant(source.thing)
        is_value = (kind.__hash__ is not None and not inherits(source.thing, "__hash__")) or kind is slice
        if is_value and is_library(kind.__module__) and source.text != own:
            text = self.named(source).text
            is_alike = f"type({text}) is type({own}) and {text} == {own} and repr({text}) == repr({own})"
            self.require(f"{text} is {own} or ({is_alike})", source.is_watched)
        elif source.text != own:
            self.require(f"{source.text} is {own}", source.is_watched)

    def _number(self, source: Provenance) -> object:
        number, own = source.thing, self.script.constant(source.thing)
        if is_numeric(number):
            is_whole = isinstance(number, int | np.integer | np.bool_)
            needs = Inputs.ALL if is_whole else Inputs.FLOATS
            varies = self.history.varies(source.path, number, patience=is_whole)
            varies |= source.mode is Mode.VARYING and type(number) is not bool
            if varies and needs <= self.allowed:
                text = self.named(source).text
                fits = f" and {-(2**63)} <= {text} < {2**63}" if type(number) is int else ""
                self.require(f"type({text}) is {self.script.constant(type(number))}{fits}")
                return self.new_input(text, number, needs)
            self.history.expect(source.path, functools.partial(same, number))
        is_unique = number is None or number is UNBOUND or type(number) is bool
        self.require(
            f"{source.text} is {own}" + ("" if is_unique else f" or same({source.text}, {own})"), source.is_watched
        )
        return number

    def _immutable(self, source: Provenance) -> object:
        thing = source.thing
        if found := _parts(thing):
            parts, text, rebuild = found
            whole = self.named(source._replace(text=text.format(source.text), thing=parts))
            new = self.acquire_items(whole, parts)
            return thing if all(map(operator.is_, new, parts)) else rebuild(*new)
        kind: Any = tree.kind_of(type(thing))
        children, meta = kind.flatten(thing)
        source = source._replace(is_watched=False)
        both = self.named(source._replace(text=f"{self.script.constant(kind.flatten)}({source.text})")).text
        self.require(f"{both}[1] is {(own := self.script.constant(meta))} or {both}[1] == {own}")
        new = self.acquire_items(source._replace(text=f"{both}[0]"), parts := list(children))
        return thing if all(map(operator.is_, new, parts)) else kind.unflatten(meta, new)

    def acquire_items(self, source: Provenance, items: list[object]) -> list[object]:
        """``acquire`` for each item of a sequence. If the sequence is watched, so are its items."""
        if len(items) > FEW_ITEMS:
            self.history.varying.update([source.path] if source.mode is Mode.VARYING else [])
            if not self.history.varies(source.path, items) or len(items) > _MOST_ITEMS:
                self.history.expect(source.path, functools.partial(same_items, saved=items))
                self.require(f"same_items({source.text}, {self.script.constant(items)})", source.is_watched)
                self.older.update((id(item), item) for item in items if not is_number(item))
                return [
                    item if is_followed(item) or is_number(item) else self.acquire(self.anchor(item)) for item in items
                ]
            source = source._replace(mode=Mode.VARYING)
        self.require(f"len({source.text}) == {len(items)}", source.is_watched)
        return [self.acquire(source.part(item, f"{source.text}[{k}]", k, True)) for k, item in enumerate(items)]

    def namespace(self, owner: Provenance) -> Provenance:
        """The provenance of an object's ``__dict__``."""
        thing = owner.thing
        if isinstance(thing, type):
            return self.anchor(vars(thing))._replace(path=owner.path)
        if id(entries := vars(thing)) not in self.sources:
            if owner.is_watched:
                self.watch.namespace(thing)
            self.sources[id(entries)] = self.named(owner.part(entries, f"{owner.text}.__dict__", "__dict__", True))
        return self.sources[id(entries)]

    def place_of(self, slot: Location) -> Provenance | None:
        """The provenance of the contents of a variable, an entry or an attribute. None unless the slot is an outer
        one."""
        if (owner := self.source_of(slot.owner)) is None:
            return None
        held, key = slot.get(), self.script.constant(slot.name)
        if type(slot) is Variable or (type(slot) is Attribute and slot.member):
            general = f"{self.script.constant(type(slot))}({owner.text}, {key}).get()"
            is_quick = type(slot) is Variable and held is not UNBOUND
            found = owner.part(held, f"{owner.text}.cell_contents" if is_quick else general, slot.name, is_quick)
            return self._watched(found, functools.partial(self.watch.cell, slot.owner))
        home = owner if type(slot) is Entry else self.namespace(owner)
        text = f"{home.text}.get({key}, UNBOUND)" if held is UNBOUND else f"{home.text}[{key}]"
        if isinstance(home.thing, dict) and type(home.thing) is not dict:
            text = f"dict.get({home.text}, {key}, UNBOUND)"
        found = home.part(held, text, slot.name, True)
        return self._watched(found, functools.partial(self.watch.entry, home.thing, slot.name))

    def _watched(self, source: Provenance, watch: Callable[[], None]) -> Provenance:
        """Put a slot under the heap watch, unless it has been seen to change."""
        if not source.is_watched or self.history.varies(source.path, source.thing):
            return source._replace(is_watched=False)
        watch()
        return source

    def read(self, slot: Location) -> Any:
        """Guard a variable, an entry or an attribute, and return what the trace should find there."""
        if (known := self.slots.get(slot.key)) is None:
            if (source := self.place_of(slot)) is None:
                return slot.get()
            known = self.slots[slot.key] = OuterSlot(slot, source.thing, self.acquire(source), source)
        return slot.get() if known.is_written else known.substitute

    def presence(self, slot: Entry) -> object:
        """Like ``read``, but guards only that the entry exists."""
        if slot.key in self.slots or slot.get() is UNBOUND or not (owner := self.source_of(slot.owner)):
            return self.read(slot)
        if owner.is_watched:
            self.watch.entry(slot.owner, slot.name)
        self.require(f"dict.__contains__({owner.text}, {self.script.constant(slot.name)})", owner.is_watched)
        return slot.get()

    def read_global(self, scope: dict[str, object], name: str) -> Any:
        self.older.setdefault(id(scope), scope)
        return self.read(Entry(scope, name))

    def checker(
        self, roots: Sequence[str], wanted: Sequence[str], is_watched: bool = False
    ) -> Callable[..., Any] | None:
        """Compile the guards to a function of ``roots``. It returns the ``wanted`` values, or a failed guard's number.

        With ``is_watched``, it omits what the heap watch covers, and is None if nothing is left.
        """
        body = [*(self._unwatched if is_watched else self.script.lines), f"return [{', '.join(wanted)}]"]
        if is_watched and not (self._unwatched or wanted):
            return None
        lines = ["try:", *(f"    {line}" for line in body), "except Exception: return failed()"]
        return self.script.function(roots, lines, failed=_failed, **(self._watched_values if is_watched else {}))


def _failed() -> int:
    """The number of the guard that is raising an exception."""
    return sys.exception().__traceback__.tb_lineno - 3  # type: ignore[union-attr]


def is_rebuilt(x: object) -> bool:
    """Whether ``x`` is an immutable composite, so that the trace can be given a rebuilt one that holds inputs."""
    is_our_tree = author(type(x).__module__) is Author.FLATGRAD and tree.kind_of(type(x)) is not None
    return _parts(x) is not None or (is_our_tree and not is_sparse(x))


def as_passed(value: Value, is_python: bool) -> Value:
    """Mark an input that was a Python integer, so that arithmetic on it is checked for overflow."""
    is_integer = is_python and value.dtype.kind == "i"
    return with_fact(value, Fact.between(-math.inf, math.inf, checked=True, origin=Passed())) if is_integer else value
