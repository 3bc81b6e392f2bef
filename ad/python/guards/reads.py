"""The guard set as the hooks see it. They report each read of an outer object, and each write to one.

A hook that reads one item or attribute reports only that. Any other use counts as reading all that the object holds.
"""

import functools
import os
import random
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from flatgrad.ad.core import heap, tree
from flatgrad.ad.core.errors import here
from flatgrad.ad.core.libraries import is_library
from flatgrad.ad.numpy.boundary import is_numeric
from flatgrad.ad.primitives.draws import Generator, bits_of, words_of
from flatgrad.ad.python.guards.deep_reads import DeepReads
from flatgrad.ad.python.guards.history import Inputs
from flatgrad.ad.python.guards.provenance import FEW_ITEMS, OuterSlot, Provenance, is_followed, is_number, same
from flatgrad.ad.python.guards.script import as_tuple
from flatgrad.ad.python.memory import streams
from flatgrad.ad.python.memory.mutation import viewed
from flatgrad.ad.python.memory.regions import forbid, forbid_irreversible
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
)
from flatgrad.ad.python.memory.unhooked import is_users
from flatgrad.ad.python.memory.views import is_any_plain

_PLACES = (Variable, Entry, Attribute)


class Reads(DeepReads):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.unwritten: dict[Hashable, object] = {}  # what each slot held before the trace first wrote to it
        # Outer generators and their states, by the id of the bit generator.
        self.generators: dict[int, tuple[Provenance, np.ndarray]] = {}
        # Those drawn from, with the guard variable that holds each state.
        self.drawn: list[tuple[streams.Stream, Provenance, str]] = []
        self.clocks: set[object] = set()  # the clocks that have been read
        self._defaults: dict[int, Any] = {}  # the default arguments that the trace sees, for each function entered
        self._called: dict[Hashable, object] = {}

    def acquire(self, source: Provenance) -> Any:
        found, thing = super().acquire(source), source.thing
        if isinstance(thing, GENERATORS) and not isinstance(thing, np.random.BitGenerator):
            self.generators.setdefault(id(bits_of(thing)), (self.sources[id(thing)], _state_of(thing)))
        elif isinstance(thing, np.ndarray) and type(thing).__dictoffset__:  # such as a mask
            self.pin(thing)
            self.fix(vars(thing), not is_library(type(thing).__module__))
        elif isinstance(thing, Set | ValuesView) and not is_followed(thing):  # a view of a dict, or a weak set
            self.older.update((id(x), x) for x in (viewed(thing), *thing) if not is_number(x))
        elif isinstance(thing, np.void):  # a record of a structured array, which is a view
            self.require(f"contents({self.script.constant(thing)}) == {self.script.constant(thing.tobytes())}")
        return found

    def ask_again(self, owner: object, name: str, answer: object) -> Any:
        """Guard an attribute that C code computes from hidden state, by reading it again on every call."""
        source = self.source_of(owner)
        if source is None or not (is_number(answer) or getattr(owner, name) is answer):
            return answer
        return self.acquire(source.part(answer, f"getattr({source.text}, {self.script.constant(name)})", name))

    def watch_global_generators(self) -> None:
        """Snapshot the global generators before an unknown call, which may draw from them."""
        for generator in (np.random.normal.__self__, random.random.__self__):  # type: ignore[attr-defined]
            if id(bits_of(generator)) not in self.generators:
                self.generators[id(bits_of(generator))] = self.anchor(generator), _state_of(generator)

    def lookup(self, owner: Any, name: str) -> Any:
        """Guard an attribute look-up. Returns the substitute for its value, or UNBOUND if it has none."""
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
                # A property added to the class would take precedence.
                if found is UNBOUND and id(owner) in self.sources:
                    self.lookup_in(classes, name)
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
        """Guard a function that is about to run with hooks. Returns the default arguments that the trace should use."""
        if is_older(function, self.stage.level) and is_users(function):
            self.older.setdefault(id(function), function)
        if (source := self.source_of(function)) is None:
            return function.__defaults__
        if id(function) not in self._defaults:
            text, constant = source.text, self.script.constant
            self.require(f"{text}.__code__ is {constant(function.__code__)}", source.is_watched)
            self.require(f"{text}.__globals__ is {constant(function.__globals__)}", source.is_watched)
            if source.is_watched:
                self.watch.function(function)
            for k, cell in enumerate(function.__closure__ or ()):
                own = source.part(cell, f"{text}.__closure__[{k}]", k, True)
                if id(cell) in self.sources:
                    self.acquire(own)
                else:
                    self.sources.setdefault(id(cell), own)
            defaults = source.part(function.__defaults__, f"{text}.__defaults__", "defaults", True)
            self._defaults[id(function)] = self.acquire(defaults)
            if function.__code__.co_kwonlyargcount:
                self.open(self.acquire(source.part(function.__kwdefaults__, f"{text}.__kwdefaults__", "keywords")))
        return self._defaults[id(function)]

    def will_write(self, slot: Location) -> None:
        """Record a coming write. In a compiled branch or loop the old value may survive, so it also counts as a
        read."""
        if type(slot) is ErrorHandling:
            if slot.key not in self.journal:
                self.require(f"{self.script.constant(slot.holds)}({self.script.constant(slot.get())})")
        elif type(slot) is ArrayMemory:
            self.will_write_array(slot.owner)
            return
        elif type(slot) is GeneratorState or (self.source_of(slot.owner) is None and not self._is_class(slot.owner)):
            return
        elif isinstance(slot, _PLACES):
            if local.now.regions and slot.overrides():
                self.lookup_in(type(slot.owner).__mro__, slot.name)
                if not all(region.can_unroll for region in local.now.regions):
                    forbid(f"overrides the class attribute {slot.name} on one of the caller's objects")
            if local.now.regions or slot.key in self.slots:
                self._place(slot, self.read(slot))
            self.slots.setdefault(slot.key, OuterSlot(slot, slot.get(), None)).is_written = True
        elif slot.key not in self.written:
            self.open(slot.owner)
            for known in self.slots.values() if not isinstance(slot, Items | Members) else ():
                known.is_written |= known.slot.key[0] == id(getattr(slot, "entries", None))
        if slot.key not in self.journal:
            self.journal[slot.key] = slot, slot.get()
        if slot.key not in self.written:
            self.written[slot.key], self.unwritten[slot.key] = slot, slot.get()

    def _is_class(self, owner: object) -> bool:
        """Whether ``owner`` is an outer class or module. It is registered, since ``type(x)`` gives it no provenance."""
        if is_outer := isinstance(owner, type | ModuleType) and is_older(owner, self.stage.level):
            self.older[id(owner)] = owner
        return is_outer and self.source_of(owner) is not None

    def was_written(self, slot: Location, before: object) -> None:
        """Record a write that unhooked code has already made."""
        after = slot.get()
        slot.put(before)
        self.will_write(slot)
        slot.put(after)

    def call_again(self, function: Any, args: Sequence[object], kwargs: Mapping[str, object], name: str) -> Any:
        """Make a read-only call now, and repeat it among the guards on every later call."""
        given = [*args, *kwargs.values()]
        is_cache = hasattr(function, "cache_info") or type(function) is weakref.ref
        if not is_cache and not all(is_number(x) or isinstance(x, os.PathLike | type | os._Environ) for x in given):
            forbid_irreversible(f"calls {name}, which reads from outside the program")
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
            forbid_irreversible(f"calls {name} again, and gets another answer")
        if not is_cache and not all(map(_is_data, tree.leaves(result))):
            getattr(result, "close", tuple)()
            forbid_irreversible(f"calls {name}, which reads from outside the program")
        self._called[path[::2]] = result
        text = f"{self.script.constant(functools.partial(function, *args, **kwargs))}()"
        return self.acquire(self.named(Provenance(result, text, path)))

    def is_outer_generator(self, generator: Generator) -> bool:
        return is_older(generator, self.stage.level) or id(bits_of(generator)) in self.sources

    def stream(self, generator: Generator) -> streams.Stream:
        """Open a stream for an outer generator, whose state becomes a graph input."""
        if not is_older(generator, self.stage.level):
            forbid_irreversible("wraps a bit generator that was made outside the function")
        self.older.setdefault(id(generator), generator)
        source, constant = self.source_of(generator), self.script.constant
        assert source is not None
        self.require(f"type({constant(bits_of)}({source.text})) is {constant(type(bits_of(generator)))}")
        words = self.named(Provenance(words_of(generator), f"{constant(words_of)}({source.text})", None))
        stream = streams.open_stream(generator, self.new_input(words.text, words.thing, Inputs.NONE).value)
        self.drawn.append((stream, source, words.text))
        return stream

    def require_undisturbed(self) -> None:
        """Raise if unhooked code has drawn from an outer generator during the trace."""
        starts = [(source.thing, start) for source, start in self.generators.values() if start.size]
        for generator, start in [*starts, *((own.generator, own.start) for own in local.now.streams.values())]:
            streams.require_undisturbed(generator, start)

    def learn(self) -> bool:
        """Mark the slots that were read and then written as future inputs. Returns whether a retrace would differ."""
        has_learnt = self.learn_of_arrays()
        for known in self.slots.values():
            if known.source and known.is_written and known.substitute is known.original:
                has_learnt |= self._learn_of_state(known.source, known.slot.get())
        return has_learnt

    def _learn_of_state(self, source: Provenance, new: Any) -> bool:
        old, path = source.thing, source.path
        if isinstance(old, tuple) and type(new) is type(old) and len(old) == len(new) <= FEW_ITEMS:
            parts = [source.part(part, "", k) for k, part in enumerate(old)]
            return any([*map(self._learn_of_state, parts, new)])
        is_alike = is_numeric(old) and is_numeric(new) and np.shape(old) == np.shape(new) and not same(old, new)
        is_alike |= type(new) is type(old) and tree.kind_of(type(old)) is not None and old is not None
        if not is_alike or path in self.history.varying or (type(old) is type(new) is bool):
            return False
        self.history.varying.add(path)
        return self.allowed is Inputs.ALL

    def is_outer(self, slot: Location) -> bool:
        if type(slot) is ArrayMemory:
            return self.is_outer_array(slot.owner)
        return slot.key in self.journal or id(slot.owner) in self.sources

    def restore(self) -> None:
        """Restore the original contents of the outer slots."""
        while self.journal:
            slot, before = next(reversed(self.journal.values()))
            slot.put(before)
            self.journal.popitem()
        for stream, _, _ in self.drawn:
            local.now.streams.pop(id(bits_of(stream.generator)), None)

    def finish(self) -> None:
        """Add the final guards. The trace's writes must have been undone first."""
        super().finish()
        constant = self.script.constant
        for group in self._of_one_type():
            texts = as_tuple(source.text for source in group)
            self.require(f"len({{*map(id, {texts})}}) == {len(group)}", all(source.is_watched for source in group))
        if len(self.drawn) > 1:
            bits = as_tuple(f"{constant(bits_of)}({source.text})" for _, source, _ in self.drawn)
            self.require(f"len({{*map(id, {bits})}}) == {len(self.drawn)}")

    def home(self) -> int | str | None:
        """The root from which the mutated state is reached: an object's address, or else an argument's name."""
        owners = [slot.owner for slot in self.written.values()] + [source.thing for _, source, _ in self.drawn]
        sources = [
            *filter(None, map(self.source_of, owners)),
            *(own.source for own in self.all_held() if own.is_written),
        ]
        homes = [own for source in sources if type(own := _start(source.path)) is int or own in self.values]
        return min((own for own in homes if type(own) is int), default=next(iter(homes), None))

    def compared_types(self) -> set[type]:
        """The types for which the trace depends on whether two objects are identical."""
        owners = [slot.owner for slot in self.written.values()] + [self.sources[key].thing for key in self.tails]
        return {type(owner) for owner in owners if not heap.is_leaf(owner)} | self.identity_types

    def _of_one_type(self) -> Iterator[list[Provenance]]:
        """Groups of objects that were distinct in this trace, and that a later call could find to be identical."""
        groups: dict[type, list[Provenance]] = {}
        compared = self.compared_types()
        for source in self.sources.values():
            if (kind := type(source.thing)) in compared:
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


def _start(path: Any) -> Any:
    return _start(path[0]) if type(path) is tuple else path


def _state_of(generator: Any) -> np.ndarray:
    return words_of(generator) if GeneratorState(generator).get() is not None else np.zeros(0)
