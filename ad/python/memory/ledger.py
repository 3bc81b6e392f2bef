"""Records one transform's writes to outer objects, and removes its tracers from them when it ends."""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import Trace, Tracer, heap, is_weak, refuse, state, untraced, with_weak
from flatgrad.ad.core.device import is_traced
from flatgrad.ad.core.graph import Stage
from flatgrad.ad.core.history import Differentiating
from flatgrad.ad.core.tracing import PoisonTracer
from flatgrad.ad.numpy.boundary import to_user
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.handle import Storage, TracedArray
from flatgrad.ad.python.memory import aliases, promotion, stale, streams
from flatgrad.ad.python.memory.leftovers import HandleReplacer, handles_in
from flatgrad.ad.python.memory.regions import DEFAULTED, Region
from flatgrad.ad.python.memory.rewinding import Changes
from flatgrad.ad.python.memory.session import Session, is_older, local
from flatgrad.ad.python.memory.slots import (
    GENERATORS,
    Appended,
    ArrayContents,
    Attribute,
    Entry,
    Items,
    Location,
    Variable,
    locations,
)
from flatgrad.ad.python.memory.standins import Poison, TaggedUnion, rows_of


class Ledger:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.outer_session = trace, (now := local.now)
        if not now.ledger or now.ledger.trace not in state.traces:
            now = local.now = Session()
        self.outer, self.outer_levels = now.ledger, (now.level, now.ledger_level)
        self.touched: dict[Hashable, tuple[Location, object]] = {}  # each written slot, with its earlier contents
        self.exposed: dict[int, object] = {}  # objects in which unhooked code may have stored traced values
        self.changes = Changes()
        self.promoted: set[int] = set()
        self._weak: set[Storage] = set()  # the storages that will become Python scalars
        now.ledger, now.level, now.ledger_level, trace.closer = self, trace.level, trace.level, self.close

    def will_write(self, slot: Location) -> None:
        if slot.key not in self.touched and is_older(slot.owner, self.trace.level):
            self.touched[slot.key] = slot, slot.get()

    def will_append(self, items: Any) -> None:
        if (key := (id(items), "end")) not in self.touched and is_older(items, self.trace.level):
            self.touched[key] = Appended(items), len(items)

    def storages(self, results: Sequence[object] = ()) -> list[Storage]:
        """The storages that hold this transform's values, and that outer objects or ``results`` can reach."""
        things, trace = [*self.exposed.values(), list(results)], self.trace
        if local.reads:
            things += local.reads.tails.values()
        promoted = [own for own in map(local.now.promotions.get, self.promoted) if own and own.is_awake]
        older = [own.storage for own in promoted if trace.concrete or is_older(own.owner, trace.level)]
        found = dict.fromkeys([*trace.written, *older, *(x.storage for x in handles_in(self.touched.values(), things))])
        return [x for x in found if (trace.owns(x.value) or x.stage is trace) and type(x.value) is not PoisonTracer]

    def require_no_copies(self) -> None:
        """Raise if a join has left a copy in place of one of the caller's objects, or has poisoned one."""
        (walk := HandleReplacer(lambda array: array)).run(self.touched.values(), self.exposed.values())
        kept = [
            *walk.visited(),
            *(rows.guard for items in local.now.lists.values() if is_older(items, 1) and (rows := rows_of(items))),
        ]
        if any(is_older(x, 1) or any(x is own for own in kept) for x in local.now.defaulted.values()):
            raise refuse(DEFAULTED)
        if RunTimeArray in map(type, kept):
            raise refuse("stores an array whose length is traced")
        if any(map(aliases.may_be_callers, kept)):
            raise refuse("stores or returns what may be one of the caller's objects, depending on a traced condition")
        if aliases.has_lost_write(own.storage for own in local.now.promotions.values() if is_older(own.owner, 1)):
            raise refuse(aliases.LOST_WRITE)

    def make_plain(self, weak: set[Storage], things: Sequence[object]) -> None:
        """Replace handles that no longer hold a tracer by plain values. Those in ``weak`` become Python scalars."""
        homes = {own.storage: own.whole for own in local.now.promotions.values()}
        things = [*self.exposed.values(), *things, *(local.reads.tails.values() if local.reads else ())]
        HandleReplacer(functools.partial(_plain, homes, weak)).run(self.touched.values(), things)

    def unions(self, results: Sequence[object]) -> list[TaggedUnion]:
        """The tagged unions, in outer objects or ``results``, whose index belongs to this transform."""
        (walk := HandleReplacer(lambda array: array)).run(
            self.touched.values(), [*self.exposed.values(), list(results)]
        )
        return [union for union in walk.unions if self.trace.owns(union.index)]

    def close(self, went_well: bool) -> None:
        now, self.trace.closer = local.now, None
        is_derivative = isinstance(self.trace, Differentiating)
        has_lost = went_well and self._has_lost_an_array()
        if is_derivative:  # a slot is found by hashing its key, so keys must lose this trace's tracers first
            keys = [slot.name for slot, _ in self.touched.values() if type(slot.name) not in heap.ATOMS]
            self._lower_each([x.storage for x in handles_in((), [keys])] if keys else [])
        self._close_changes()
        for items in now.lists.values() if is_derivative else ():
            if (rows := rows_of(items)) and any(map(self.trace.owns, rows.buffers)):
                buffers = [x.lower() if self.trace.owns(x) else x for x in rows.buffers]
                Items(items).put([dataclasses.replace(rows, buffers=buffers)])
        while not self.outer and now.at_end:
            now.at_end.pop()()
        if is_derivative and (self.touched or self.exposed or self.promoted or self.trace.written or local.reads):
            self._lower()
        elif isinstance(self.trace, Stage) and not self.trace.observes and not (self.trace.is_open and went_well):
            self._take_back(went_well and self.outer is not None)
        if not self.outer:
            streams.rest_all()
        now.ledger, (now.level, now.ledger_level), local.now = self.outer, self.outer_levels, self.outer_session
        if self.outer:
            self.outer.exposed.update(self.exposed)
            for key, held in self.touched.items():
                self.outer.touched.setdefault(key, held)
        if self.promoted:
            promotion.end(now, self.promoted, self.trace, self.outer)
        self.touched, self.exposed = {}, {}
        self.trace.written.clear()
        if went_well and now.has_stale_memory and isinstance(self.trace, Stage):
            stale.require_fresh(stale.constants(self.trace))
        if has_lost and local.transaction:
            local.transaction.require_unsealed()
            raise refuse(aliases.LOST_WRITE)

    def _close_changes(self) -> None:
        self.changes.before |= self.touched
        for storage, value in self.trace.written.items() if isinstance(self.trace, Differentiating) else ():
            slot = ArrayContents(storage)
            self.changes.before[slot.key] = slot, value
        if self.outer:
            self.outer.changes.absorb(self.changes)

    def _has_lost_an_array(self) -> bool:
        """Whether a write to an alias has poisoned an array that this transform promoted, and the caller can see."""
        found, transaction = filter(None, map(local.now.promotions.get, self.promoted)), local.transaction
        poisoned = [own for own in found if aliases.has_lost_write([own.storage])]
        return any(transaction and transaction.is_shared(own.owner) for own in poisoned)

    def _lower(self) -> None:
        """After a derivative, replace its tracers in outer objects by their primal values."""
        self._lower_each(self.storages())
        with contextlib.nullcontext() if self.outer else untraced():
            self.make_plain(self._weak, ())

    def _lower_each(self, storages: list[Storage]) -> None:
        for storage in storages:
            if self.trace.owns(value := storage.value):
                lower = value.lower()
                storage.replace(with_weak(lower, is_weak(value) and isinstance(lower, Tracer)))
                self._weak.update([storage] if is_weak(value) else [])

    def _take_back(self, may_be_read: bool) -> None:
        """Undo the stores of traced values by a function that a solver has recorded.

        It runs an unknown number of times, and its values are symbolic. With ``may_be_read``, those slots hold poison
        until the outermost transform ends.
        """
        for slot, before in self.touched.values():
            if any(self.trace.owns(handle.storage.value) for handle in handles_in([(slot, before)])):
                _put_back(slot, before)
                if may_be_read and isinstance(slot, Variable | Entry | Attribute | Appended):
                    poison = Poison("uses what a solver's function has stored; compute it from the solution")
                    (slot.owner.append if type(slot) is Appended else slot.put)(poison)
                    local.now.at_end.append(functools.partial(_withdraw, slot, before, poison))


def _put_back(slot: Location, before: Any) -> None:
    if type(slot) is not Appended:
        slot.put(before)
    while type(slot) is Appended and len(slot.owner) > before:
        slot.owner.pop()


def _withdraw(slot: Location, before: object, poison: Poison) -> None:
    if type(slot) is Appended:
        Items(slot.owner).put([x for x in slot.owner if x is not poison])
    elif slot.get() is poison:
        slot.put(before)


def _plain(homes: dict[Storage, Any], weak: set[Storage], array: TracedArray) -> object:
    """The plain value of a handle that holds no tracer. ``homes`` maps each storage to the array that its views
    share."""
    storage = array.storage
    if is_traced(storage.value) or (state.traces and not array.scalar):
        return array
    if array.scalar:
        return to_user(array.value, storage in weak)
    if storage not in homes:
        homes[storage] = to_user(storage.value)
    if type(homes[storage]) is not np.ndarray:
        return to_user(array.value)
    return functools.reduce(lambda part, step: step.get(part), array.steps, homes[storage])


def begin() -> None:
    """Give the innermost transform a ledger, before the user's code runs under it."""
    for trace in reversed(state.traces):
        if not isinstance(trace, Region):
            if trace.closer is None:
                Ledger(trace)
            return


def expose(things: list[Any]) -> None:
    """Record that unhooked code may store traced values in these objects."""
    if ledger := local.now.ledger:
        older = {id(x): x for x in things if is_older(x, ledger.trace.level)}
        ledger.exposed.update(older)
        ledger.changes.is_partial |= not all(isinstance(x, GENERATORS) for x in older.values())
        for function in filter(callable, things):
            for slot in locations(function) if type(function) is type(expose) else ():
                ledger.will_write(slot)
