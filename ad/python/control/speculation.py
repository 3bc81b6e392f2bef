"""Records a loop's body speculatively and repeatedly, until the abstract types of its carry reach a fixed point.

The first pass runs on the values from before the loop, and shows which slots an iteration writes. Later passes carry
those. Every pass is undone, so a loop that turns out not to compile can still be unrolled.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from flatgrad.ad.core import Tracer, type_of
from flatgrad.ad.core.errors import SourceLine, here
from flatgrad.ad.core.graph import Closure
from flatgrad.ad.core.types import UserArray, Value
from flatgrad.ad.numpy.boundary import to_user
from flatgrad.ad.numpy.extents.lengths import is_traced
from flatgrad.ad.numpy.handle import Storage
from flatgrad.ad.numpy.integers import Fact, Integer, fact_of, with_fact
from flatgrad.ad.primitives.control.loop import INDEX
from flatgrad.ad.python.control import capacities
from flatgrad.ad.python.control.exits import Exit
from flatgrad.ad.python.memory import aliases, carrying
from flatgrad.ad.python.memory.abstract import (
    AbstractType,
    BuildInputs,
    Composite,
    Flattened,
    Leaf,
    ListType,
    PoisonType,
    Ragged,
    TaggedUnionType,
)
from flatgrad.ad.python.memory.joining import any_part, aval_in, join_all, with_uniform_items
from flatgrad.ad.python.memory.regions import Region, is_known
from flatgrad.ad.python.memory.slots import ANYTHING, Box, Items, Location
from flatgrad.ad.python.rewriting import Ending, Site

AFTER = (Ending.DONE, Ending.BREAK, Ending.RETURN)  # the ways out of a loop
MOST_PASSES = 10
MOST_ITERATIONS = 2**48  # no loop runs longer, so a counter's arithmetic needs no checks


class LoopBailout(Exception):
    """The loop is not compiled.

    ``reason`` completes a sentence that begins "it", and is None if unrolling is simply better. ``peel`` says that
    running one iteration in Python first may help.
    """

    def __init__(self, reason: str | None = None, peel: bool = False) -> None:
        self.reason, self.peel = reason, peel


@dataclasses.dataclass
class Carried:
    slot: Location
    entry: object  # the slot's contents before the loop; ANYTHING if they are never read
    aval: AbstractType
    growth: tuple[int, int] = (0, 0)  # for a list: bounds on the items that an iteration adds
    capacity: int = 0  # for a list: an upper bound on its final length
    total: int | None = None  # for a list: its final length, once that is known
    last: AbstractType | None = None  # the type of the slot's contents at the end of an iteration


class IterationRegion(Region):
    """One iteration of a loop, recorded speculatively."""

    is_iteration = True

    def __init__(self, origin: object, line: SourceLine, can_unroll: bool) -> None:
        super().__init__(origin, line)
        self.can_unroll = can_unroll
        self.counter: Value


class SettledBody(NamedTuple):
    """The body, from a pass in which no type changed. Its closure is ``(i, *carry) -> (go, *carry)``."""

    closure: Closure
    kinds: frozenset[Ending]
    links: set[aliases.Link]  # the may-alias pairs at the end of an iteration
    entry_links: set[aliases.Link]
    moves: dict[int, int]  # maps an array's position at the end of an iteration to its position at the start


class Speculation:
    """The fixed-point search for one loop.

    ``iteration(k)`` runs the k-th of the ``count`` remaining iterations, on the paths where ``start`` continues.
    ``peels`` more iterations may be peeled. ``sources`` are the lists that the loop runs over.
    """

    def __init__(
        self,
        site: Site,
        own: Sequence[Location],
        iteration: Callable[[int | UserArray], Exit],
        count: Integer | None,
        start: Exit,
        peels: int,
        may_resize: bool,
        sources: Sequence[object],
    ) -> None:
        self.line, self.sources = here(), sources
        self.site, self.own, self.iteration, self.count, self.start, self.peels = (
            site,
            own,
            iteration,
            count,
            start,
            peels,
        )
        self.own_keys = {slot.key for slot in own}
        self.ending = [Box("kind", start.kind), Box("value", start.value)]
        self.is_entered = len(start.kinds) == 1 and (count is None or fact_of(count).low > 0)
        self.can_unroll = not is_traced(count) and (count is not None or len(start.kinds) == 1)  # type: ignore[arg-type]
        self.may_resize, self.has_resized = may_resize, False  # whether arrays are given traced lengths
        self.unions: set[Hashable] = set()  # the slots of arrays whose length a branch changes
        self.passes = 0
        # Fixed now: a count that is learnt later may rely on a check, which a narrower counter range could remove.
        self.most_iterations = MOST_ITERATIONS if count is None else min(fact_of(count).high, MOST_ITERATIONS)
        self.carried: dict[Hashable, Carried] = {}
        self.leaves_last = False  # whether the last iteration is peeled, and runs in Python
        self.links: set[aliases.Link] = set()
        self.unknown: set[Hashable] = set()  # the slots that have been seen to hold traced values

    @property
    def slots(self) -> list[Location]:
        return [carried.slot for carried in self.carried.values()]

    @property
    def avals(self) -> list[AbstractType]:
        return [carried.aval for carried in self.carried.values()]

    def take_entry(self) -> Flattened:
        return carrying.take(self.slots, self.avals, [carried.entry for carried in self.carried.values()])

    def settle(self, skips_constants: bool) -> SettledBody:
        for number in range(MOST_PASSES):
            region = IterationRegion(self.site, self.line, self.can_unroll)
            with region.recording([*self.own, *self.ending, *self.slots]):
                if body := self._record(region):
                    return body
            traced = [value for value in region.captured.values() if isinstance(value, Tracer)]
            if skips_constants and not number and not traced and not self.unknown:
                raise LoopBailout
        raise LoopBailout("changes the type or shape of a variable on every iteration")

    def _record(self, region: IterationRegion) -> SettledBody | None:
        region.counter = region.input(INDEX, is_known(self.count))
        given, entry_links = self._enter(region)
        ending = self.iteration(
            to_user(with_fact(region.counter, Fact.between(0, max(self.most_iterations - 1, 0), True)), weak=True)
        )
        self.ending[0].put(ending.kind)
        self.ending[1].put(ending.value)
        changed, ends = self._widen(region, ending)
        taken = carrying.take(self.slots, self.avals, ends)
        links = aliases.links(taken.sources, region.holds)
        if changed or not links <= self.links:
            self.links = links if changed else links | self.links
            return None
        starts = {id(thing): place for place, thing in enumerate(given.objects) if hasattr(thing, "dtype")}
        moves = {
            p: starts[id(some[0])] for p, some in enumerate(taken.objects) if len(some) == 1 and id(some[0]) in starts
        }
        closure = region.closure(region.inputs, [ending.is_(Ending.NEXT), *taken.values])
        return SettledBody(closure, ending.kinds, links, entry_links, moves)

    def _enter(self, region: IterationRegion) -> tuple[BuildInputs, set[aliases.Link]]:
        """Fill the carried slots with the region's inputs, which stand for the start of any iteration."""
        entry = self.take_entry()
        entry_links = aliases.links(entry.sources, region.holds)
        values: list[Value] = []
        for key, carried in self.carried.items():
            for value in carried.aval.taken(carried.entry).values:
                values.append(region.input(type_of(value), key not in self.unknown and is_known(value)))
        given = BuildInputs(values)
        for carried in self.carried.values():
            carrying.install(carried.slot, carried.aval, given, True)
        aliases.connect(given.storages, entry_links | self.links)
        return given, entry_links

    def _entry(self, slot: Location, before: object) -> object:
        if slot.key not in self.own_keys:
            return slot.meaning(before)
        is_read = slot.name in self.site.entering
        return before if is_read or (not self.is_entered and carrying.is_live(slot, self.site, AFTER)) else ANYTHING

    def _widen(self, region: IterationRegion, ending: Exit) -> tuple[bool, list[object]]:
        """Widen the abstract types to cover the iteration's results. Returns whether any changed, and those results."""
        changed, ends = False, {}
        self.passes += 1
        for key, (slot, before) in list(region.journal.items()):
            held, old = slot.get(), self.carried.get(key)
            is_dead = key in self.own_keys and not carrying.is_live(slot, self.site, ending.kinds)
            ends[key] = end = ANYTHING if is_dead else slot.meaning(held)
            if not old and (held is before or end is ANYTHING):
                continue
            entry = old.entry if old else self._entry(slot, before)
            first, last = (
                aval_in(slot, value, before if type(slot) is Items else entry, region) for value in (entry, end)
            )
            aval = self._resized(slot, old, first, last) or join_all([old.aval if old else first, last])
            if aval is None:
                continue
            if self.passes > 3 and old and aval != old.aval and type(aval) is Composite:
                aval = with_uniform_items(
                    aval
                )  # otherwise, items that shift by one place an iteration would each need a pass
            if self.peels and self.is_entered and _is_unsettled(aval) and last and not _is_unsettled(last):
                raise LoopBailout(f"changes the type or shape of {slot}", peel=True)
            new = Carried(slot, entry, aval, total=old.total if old else None)
            new.last = last
            if type(slot) is Items:
                if any(slot.owner is source for source in self.sources) and capacities.lengths(
                    first
                ) != capacities.lengths(last):
                    raise LoopBailout("changes the length of the list that it runs over")
                self._set_capacity(new, first, last)
            if not all(map(is_known, new.aval.taken(end).values)) and key not in self.unknown:
                self.unknown.add(key)
            changed |= not old or old.aval != new.aval
            self.carried[key] = new
        return changed, [ends[key] for key in self.carried]

    def _set_capacity(self, carried: Carried, first: AbstractType | None, last: AbstractType | None) -> None:
        aval = carried.aval
        if type(aval) is TaggedUnionType:
            raise LoopBailout("gives a list items of different types or shapes", peel=True)
        if type(aval) is not ListType:
            return
        (least, most), (least_after, most_after) = capacities.lengths(first), capacities.lengths(last)
        carried.growth = least_after - least, most_after - most
        carried.capacity = (
            capacities.list_capacity(aval, most, carried.growth, self.count) if carried.total is None else carried.total
        )
        if (limit := getattr(carried.slot.owner, "maxlen", None)) is not None:
            carried.capacity = min(carried.capacity, limit)
        carried.aval = capacities.of_list(aval, first, last, carried.capacity)

    def _resized(
        self, slot: Location, old: Carried | None, first: AbstractType | None, last: AbstractType | None
    ) -> AbstractType | None:
        """The abstract type of an array whose length changes from iteration to iteration, if this is one."""
        if not self.may_resize:
            return None
        if old and type(old.aval) is Ragged:
            found = capacities.grown(old.aval, last, self.count)
            is_union = slot.key in self.unions and not getattr(found, "slack", 0)
            if self.has_resized and (is_union or type(last) is Leaf):
                raise LoopBailout("changes the shape of an array once")
            return found
        found = capacities.resized(old.aval if old else first, last)
        self.has_resized |= found is not None and type(last) is not Ragged
        self.unions.update([slot.key] if found and type(last) is TaggedUnionType else [])
        return found

    def entry_storages(self, body: SettledBody) -> set[Storage]:
        return {other for _, other in body.entry_links if not isinstance(other, int)}


def _is_unsettled(aval: AbstractType) -> bool:
    return any_part(aval, lambda part: type(part) in (TaggedUnionType, PoisonType))
