"""Guards on outer lists, dicts and objects. One is read item by item, appended to unread, or *opened*: read whole."""

import array as arrays
import operator
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from flatgrad.ad.core import refuse
from flatgrad.ad.python.guards.arrays import Arrays
from flatgrad.ad.python.guards.history import Retrace
from flatgrad.ad.python.guards.provenance import FEW_ITEMS, OuterSlot, Provenance, is_number
from flatgrad.ad.python.memory.session import allocated, local
from flatgrad.ad.python.memory.slots import UNBOUND, Attribute, Entry, Items, Location, plain_dict
from flatgrad.ad.python.memory.standins import Growing
from flatgrad.ad.python.memory.transaction import is_contended

_MOST_LAST = 4 * FEW_ITEMS  # the most items at the end of a list that are guarded one by one


def members(x: object) -> list[Attribute]:
    bases = type(x).__mro__ if hasattr(type(x), "__slots__") else ()
    names = [name for base in bases for name, own in vars(base).items() if type(own) is MemberDescriptorType]
    return [Attribute(x, name) for name in names]


def _has_keys(entries: Iterable[object], keys: list[object]) -> bool:
    return (found := list(entries)) == keys and list(map(type, found)) == list(map(type, keys))


class Containers(Arrays):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # The outer slots that differ, with their original contents.
        self.journal: dict[Hashable, tuple[Location, object]] = {}
        self.written: dict[Hashable, Location] = {}  # the outer slots that the function writes
        self.tails: dict[int, list[object]] = {}  # the items appended to each outer list that is not read
        self._opened: set[int] = set()
        self._fixed: dict[int, tuple[Any, bool]] = {}  # the containers that must not change, and whether each is ours

    def _is_unread(self, items: object) -> Provenance | None:
        """The provenance of an outer list or deque that has not been read as a whole. Otherwise None."""
        source = self.source_of(items) if type(items) in (list, deque) else None
        return source if source and id(items) not in self._opened and id(items) not in self._fixed else None

    def tail(self, items: Growing) -> Growing:
        """The list to append to: a separate tail if ``items`` is an unread outer list, so that it needs no guard."""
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
        """Guard and return one item. If it cannot be guarded alone, open the list and return UNBOUND."""
        if (source := self._is_unread(items)) and -len(items) - len(self.tails.get(id(items), ())) <= index < len(
            items
        ):
            if (tail := self.tails.get(id(items))) is None or (index >= 0 and getattr(items, "maxlen", None) is None):
                return self.acquire(source.part(items[index], f"{source.text}[{index}]", index))
            if index < 0 and id(tail) not in local.now.lists and not local.now.regions:
                earlier = index + len(tail)
                if earlier >= 0:
                    return tail[index]
                if getattr(items, "maxlen", None) is None:
                    return self.acquire(source.part(items[earlier], f"{source.text}[{earlier}]", earlier))
        self.open(items)
        return UNBOUND

    def last(self, items: list[object], part: slice) -> list[object] | None:
        """``items[-n:]``, guarded independently of the list's full length. None for any other slice."""
        is_end = type(part.start) is int and -_MOST_LAST <= part.start < 0 and part.stop is part.step is None
        tail = self.tails.get(id(items), ())
        if not is_end or (source := self._is_unread(items)) is None or id(tail) in local.now.lists or local.now.regions:
            return None
        self.require(f"min(len({source.text}), {-part.start}) == {min(len(items), -part.start)}")
        return allocated([self.item(items, k) for k in range(max(part.start, -len(items) - len(tail)), 0)])

    def length(self, items: Any, is_enough: Callable[[int], object] = int) -> Any:
        """Guard and return ``is_enough(len(items))``. If it cannot be guarded alone, open the container and return
        None."""
        if (source := self._is_unread(items)) and (tail := self.tails.get(id(items))) and is_enough is int:
            if id(tail) not in local.now.lists and not local.now.regions and type(items) is list:
                return self.acquire(source.part(len(items), f"len({source.text})", int)) + len(tail)
        elif source and id(items) not in self.tails:
            text = f"{self.script.constant(is_enough)}(len({source.text}))"
            return self.acquire(source.part(is_enough(len(items)), text, is_enough))
        self.open(items)
        return None

    def _place(self, slot: Location, substitute: object) -> None:
        """Store an input's handle in the outer slot itself, where code that takes the whole container will find it."""
        if (held := slot.get()) is not substitute:
            self.journal.setdefault(slot.key, (slot, held))
            slot.put(substitute)

    def _require_alone(self, thing: object) -> None:
        if is_contended(thing):
            raise refuse(
                f"reads all of a {type(thing).__name__} that keeps changing, and that another thread can reach"
            )

    def open(self, thing: Any) -> None:
        """Guard all that an object holds directly."""
        if id(thing) in self._opened or (source := self.source_of(thing)) is None:
            return
        self._opened.add(id(thing))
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
            self._read_in_place(members(thing))
            if type(thing).__dictoffset__:
                self.open(self.namespace(source).thing)

    def _whole(self, source: Provenance, can_be_watched: bool) -> Provenance:
        """The container's provenance, with all its items under the heap watch if that is possible."""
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
        ]
        self.is_single_use |= bool(gone)
        is_untouched = not any(slot.key in self.journal for slot in slots)
        source = self._whole(source, type(entries) is dict and is_untouched)
        own = self.script.constant(keys := [slot.name for slot in first])
        self.require(
            f"same_items({source.text}, {own}) or {self.script.constant(_has_keys)}({source.text}, {own})",
            source.is_watched,
        )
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
