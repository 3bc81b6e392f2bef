"""Snapshots of what custom rules close over. A rule may run long after the call, and must not see later edits."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import CellType, FunctionType
from typing import Any

import numpy as np

from flatgrad.ad.core import heap
from flatgrad.ad.core.libraries import is_library
from flatgrad.ad.core.types import FlatFunction, Value, Values
from flatgrad.ad.numpy.boundary import is_numeric
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python.memory.slots import (
    UNBOUND,
    AllEntries,
    ArrayContents,
    ArrayMemory,
    Entry,
    Item,
    Items,
    Location,
    locations,
)

Held = list[tuple[Location, object]]


def _named_parts(roots: Sequence[object]) -> Iterator[Any]:
    """The objects reachable from these functions.

    On a user's object, only attributes named in their code are followed.
    """
    functions = [x for x in heap.reach(roots) if type(x) is FunctionType]
    names = set[str]().union(*(heap.names(own.__code__) for own in functions if own.__name__ != "__init__"))
    todo, seen = list(roots), set[int]()

    def is_filtered(x: object) -> bool:
        is_object = not is_library(type(x).__module__) and not isinstance(x, type | list | dict | np.ndarray)
        return is_object and hasattr(x, "__dict__") and names.isdisjoint({"getattr", "vars", "__dict__"})

    while todo:
        given, todo = todo, []
        for x in heap.reach(given, lambda x: id(x) in seen or is_filtered(x)):
            if id(x) not in seen:
                yield x
                if is_filtered(x):
                    seen.add(id(x))
                    todo += [type(x), *(own for name, own in vars(x).items() if name in names)]


def _locations_of(x: Any) -> Iterator[Location]:
    if type(x) is TracedArray:
        yield ArrayContents(x.storage)
    for slot in locations(x):
        if type(slot) is AllEntries:
            yield from (Entry(slot.entries, key) for key in slot.entries)
        elif type(slot) is Items:
            yield from (Item(x, k) for k in range(len(x)))
        elif type(slot) is ArrayMemory or type(x) in (CellType, FunctionType) or slot.name is not None:
            yield slot


def _numbers_in(roots: Sequence[object]) -> Held:
    held = ((slot, slot.get()) for x in _named_parts(roots) for slot in _locations_of(x))
    return [(slot, x) for slot, x in held if type(slot) is ArrayContents or is_numeric(x)]


def _changed(held: Held) -> Held:
    return [(slot, x) for slot, x in held if not slot.holds(x) and slot.get() is not UNBOUND]


@contextlib.contextmanager
def _undone(edits: Iterable[tuple[Location, object]]) -> Iterator[None]:
    """Temporarily restore the earlier values of these locations. A location written meanwhile keeps that write."""
    later = [(slot, earlier, slot.get()) for slot, earlier in edits]
    for slot, earlier, _ in later:
        slot.put(earlier)
    try:
        yield
    finally:
        for slot, _, value in [own for own in later if own[0].holds(own[1])]:
            slot.put(value)


class Surroundings:
    """The state of the rules' closures at one call.

    A rule does see what the earlier rules of the same call wrote, and its own writes, such as to a running sum.
    ``written`` maps each rule's name to the keys of the locations that it writes.
    """

    def __init__(self, rules: Sequence[Callable[..., object]], written: dict[str, set[Hashable]]) -> None:
        self.rules, self.written, self.held = rules, written, _numbers_in(rules)

    def edits(self, name: str) -> Held:
        """The locations that code other than this rule has changed since the call, with their earlier values."""
        return [(slot, x) for slot, x in _changed(self.held) if slot.key not in self.written.get(name, ())]

    def describe(self, slot: Location) -> str:
        """Name a location. The name of a cell's variable is found through the functions that close over it."""
        functions = (x for x in heap.reach(self.rules) if type(x) is FunctionType)
        cells = (pair for f in functions for pair in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True))
        return next((name for name, cell in cells if cell is slot.owner), str(slot))

    def as_at_the_call(self, rule: FlatFunction) -> FlatFunction:
        own, edits = self.written.setdefault(rule.__name__, set()), self.edits(rule.__name__)

        def run(*values: Value) -> Values:
            with _undone(edits):
                results = rule(*values)
                if changed := _changed(self.held):
                    own.update(slot.key for slot, _ in changed)
                    self.held = _numbers_in(self.rules)
            return results

        return run
