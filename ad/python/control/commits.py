"""Commits a loop whose carried types have converged: makes the last checks, emits the loop and stores its results."""

import dataclasses
from collections.abc import Sequence
from typing import cast

from flatgrad.ad.compiler.graph.loops import optimised
from flatgrad.ad.core import Tracer
from flatgrad.ad.core.graph import Closure, stage
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.numpy.extents.lengths import as_value, bound, has_bound, is_traced
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.primitives.control.loop import INDEX, Iteration, run_loop
from flatgrad.ad.primitives.control.policies import UNBOUNDED
from flatgrad.ad.python import paths
from flatgrad.ad.python.control import partial_evaluation
from flatgrad.ad.python.control.exits import Exit
from flatgrad.ad.python.control.speculation import AFTER, Carried, LoopBailout, SettledBody, Speculation
from flatgrad.ad.python.memory import aliases, carrying
from flatgrad.ad.python.memory.abstract import (
    AbstractType,
    BuildInputs,
    ContentsType,
    Flattened,
    Leaf,
    ListType,
    PoisonType,
)
from flatgrad.ad.python.memory.joining import any_part, general, is_lossy
from flatgrad.ad.python.memory.lists import row_bytes
from flatgrad.ad.python.memory.promotion import written
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.slots import ANYTHING, ArrayContents, Items
from flatgrad.ad.python.memory.views import is_any_plain
from flatgrad.ad.python.rewriting import Ending

BUDGET = 256  # a nest of loops that unrolls to at most this many operations is unrolled
_WASTE = 2**16  # the unused bytes in a list's buffers that justify recording the loop again


class _RecordAgain(Exception):
    """Record the loop again, since its number of iterations or a list's length has become known."""


def compile_once(speculation: Speculation, may_unroll: bool) -> Exit:
    """Compile a loop to one node. If it raises LoopBailout, or an error of the body, nothing has been changed."""
    is_exact = False
    while True:
        body = speculation.settle(may_unroll and not local.now.regions)
        is_exact |= type(speculation.count) is int and body.kinds == speculation.start.kinds == {Ending.NEXT}
        commit = _Commit(speculation, body, is_exact)
        try:
            return commit.run(may_unroll)
        except _RecordAgain:
            is_exact = commit.is_exact


def _is_poisoned(aval: AbstractType) -> bool:
    return any_part(aval, lambda part: type(part) is PoisonType or (type(part) is ContentsType and part.is_poisoned))


class _Commit:
    """One attempt to emit a loop. ``is_exact`` says that it makes exactly ``speculation.count`` iterations."""

    def __init__(self, speculation: Speculation, body: SettledBody, is_exact: bool) -> None:
        self.speculation, self.body, self.is_exact = speculation, body, is_exact
        self.entry: Flattened = speculation.take_entry()
        self.spans: list[tuple[Carried, range]] = []  # where each slot's values are among the loop's results
        for carried in speculation.carried.values():
            first = self.spans[-1][1].stop if self.spans else 1
            self.spans.append((carried, range(first, first + len(carried.aval.taken(ANYTHING).values))))

    def run(self, may_unroll: bool) -> Exit:
        speculation, body = self.speculation, self.body
        whole = stage(self._loop, [INDEX])
        limit = UNBOUNDED if speculation.count is None else as_value(speculation.count)
        if may_unroll:
            self._bail_out_if_small(whole)
        if self.is_exact and body.kinds == {Ending.NEXT} and not speculation.leaves_last and speculation.count > 1:  # type: ignore
            self._leave_last_if_aliased()
        found: list[Value | None] = [None] * len(whole.graph.outputs)
        if not is_traced(limit):
            unknown = [isinstance(value, Tracer) for value in whole.captured]
            found = list(partial_evaluation.evaluate(whole, unknown, self._wanted(), int(limit)))
        self._learn(found, whole if may_unroll else None)
        homes = self._homes()
        self._bail_out_if_poisoned(homes)
        results = [a if a is not None else b for a, b in zip(found, optimised(lambda: whole(limit)), strict=True)]
        return self._finish(results, homes)

    def _loop(self, limit: Value) -> Values:
        def iteration(i: Value, carry: Values, _: Values) -> Iteration:
            go, *new = self.body.closure(i, *carry)
            return go, new, []

        count, go = self.speculation.count, self.speculation.start.is_(Ending.NEXT)
        most = bound(count) if count is not None and has_bound(count) else None
        return run_loop(iteration, limit, self.entry.values, go=go, most=most).flat()

    def _bail_out_if_small(self, whole: Closure) -> None:
        size = sum(1 for _ in self.body.closure.graph.walk())
        if not local.now.regions and not any(isinstance(value, Tracer) for value in whole.captured):
            raise LoopBailout
        if self.is_exact and self.speculation.count * size * local.now.weight <= BUDGET:  # type: ignore[operator]
            raise LoopBailout

    def _is_needed(self, carried: Carried) -> bool:
        slot, speculation = carried.slot, self.speculation
        return (
            speculation.leaves_last
            or slot.key not in speculation.own_keys
            or carrying.is_live(slot, speculation.site, AFTER)
        )

    def _final_length(self, carried: Carried) -> int | None:
        """The final length of a list that gains the same number of items in every iteration. Otherwise None."""
        aval = carried.aval
        if type(carried.slot) is Items and type(aval) is ListType and self.is_exact and not aval.is_ring:
            is_steady = carried.growth[0] == carried.growth[1] and not is_traced(
                self.entry.values[self._last(carried) - 1]
            )
            return aval.least + carried.growth[0] * self.speculation.count if is_steady else None  # type: ignore
        return None

    def _last(self, carried: Carried) -> int:
        return next(span[-1] for other, span in self.spans if other is carried)

    def _wanted(self) -> list[bool]:
        wanted = [not self.is_exact]
        for carried, span in self.spans:
            is_array = type(carried.aval) is Leaf and not carried.aval.is_scalar
            wanted += [self._is_needed(carried) or is_array] * len(span)
            if self._final_length(carried) is not None:
                wanted[-1] = False
        return wanted

    def _learn(self, found: list[Value | None], whole: Closure | None) -> None:
        """Use the number of iterations and the lengths of lists, where they have turned out to be known."""
        speculation, again = self.speculation, False
        if not self.is_exact and found[0] is not None:
            speculation.count, self.is_exact = int(found[0]), True
            again = any(type(aval) is ListType for aval in speculation.avals) and not self._knows_lengths(found)
            if whole:
                self._bail_out_if_small(whole)
        for carried, span in self.spans:
            aval = carried.aval
            if type(carried.slot) is Items and type(aval) is ListType:
                if (length := self._final_length(carried)) is not None:
                    found[span[-1]] = as_value(length)
                total = found[span[-1]]
                if total is not None and carried.total is None and not aval.is_ring:
                    carried.total = int(total)
                    again |= carried.total > aval.capacity or (aval.capacity - carried.total) * row_bytes(aval) > _WASTE
        if again:
            raise _RecordAgain

    def _knows_lengths(self, found: Sequence[Value | None]) -> bool:
        return all(found[span[-1]] is not None for carried, span in self.spans if type(carried.aval) is ListType)

    def _leave_last_if_aliased(self) -> None:
        """Peel the last iteration if it leaves views or aliases in live variables, so that Python preserves them."""
        speculation, places, first = self.speculation, set[int](), 0
        for carried in speculation.carried.values():
            count = len(carried.aval.taken(ANYTHING).objects)
            places.update(
                range(first, first + count) if type(carried.aval) is Leaf and self._is_needed(carried) else ()
            )
            first += count
        entry = speculation.entry_storages(self.body)
        others = [other for place, other in self.body.links if place in places]
        if any(other in places if isinstance(other, int) else other not in entry for other in others):
            speculation.count, speculation.leaves_last = speculation.count - 1, True  # type: ignore[operator]
            for carried in speculation.carried.values():
                carried.total = None
            raise _RecordAgain

    def _homes(self) -> dict[int, object]:
        """Resolve arrays that the loop only permutes, such as swapped buffers: the original that ends in each
        position."""
        moves, homes = self.body.moves, {}
        for place in moves if self.is_exact else ():
            cycle = [place]
            while (source := moves.get(cycle[-1])) is not None and source not in cycle:
                cycle.append(source)
            if source == place and all(len(self.entry.objects[position]) == 1 for position in cycle):
                homes[place] = self.entry.objects[cycle[self.speculation.count % len(cycle)]][0]  # type: ignore
        return homes

    def _bail_out_if_poisoned(self, homes: dict[int, object]) -> None:
        """Bail out if a live slot is poisoned: an iteration writes to an array from the one before, or from outside."""
        speculation = self.speculation
        entry, restored = speculation.entry_storages(self.body), set(map(aliases.storage_of, homes.values()))
        owners = [getattr(storage, "container", storage) for storage in entry]
        for carried in speculation.carried.values():
            slot = carried.slot
            is_restored = type(slot) is ArrayContents and slot.owner in restored
            if is_restored or not _is_poisoned(carried.aval) or not self._is_needed(carried):
                continue
            if any(slot.owner is owner for owner in owners):
                if speculation.peels > 1 and speculation.is_entered:
                    raise LoopBailout("writes to an array and then assigns another to its name", peel=True)
            elif speculation.can_unroll and not _was_poisoned(carried):
                raise LoopBailout(f"writes to memory that {slot} may share with something else", peel=True)

    def _finish(self, results: Sequence[Value], homes: dict[int, object]) -> Exit:
        speculation, body = self.speculation, self.body
        given, restored = BuildInputs(results[1:], homes), set(map(aliases.storage_of, homes.values()))
        poisoned = set()
        for carried, _ in self.spans:
            slot, aval = carried.slot, self._final_aval(carried)
            if type(slot) is ArrayContents and slot.owner in restored and _is_poisoned(aval):
                poisoned.add(slot.owner)
            else:
                carrying.install(slot, aval, given, slot.key in speculation.own_keys)
        for place, home in homes.items():
            if (storage := aliases.storage_of(home)) in poisoned:
                assert storage is not None
                others, storage.aliases = storage.aliases, None
                (written(home, True) if is_any_plain(home) else home)[...] = given.objects[place]  # type: ignore
                storage.aliases = others
            given.objects[place] = home
        links = body.links if speculation.is_entered else body.links | body.entry_links
        settled = {*homes, *restored}
        aliases.connect(given.storages, [link for link in links if not settled.issuperset(link)])
        if links or local.now.unordered or any(is_lossy(self._final_aval(carried)) for carried, _ in self.spans):
            paths.note_lossy(speculation.line, is_loop=True)
        for promotion in list(local.now.promotions.values()):
            promotion.rest()
        kinds = body.kinds | speculation.start.kinds
        ending = Exit(speculation.ending[0].get(), kinds, speculation.ending[1].get())
        return ending.among(kinds if speculation.count is not None else kinds - {Ending.NEXT})

    def _final_aval(self, carried: Carried) -> AbstractType:
        aval = carried.aval
        if type(aval) is Leaf and type(carried.last) is Leaf and self.speculation.is_entered:
            return dataclasses.replace(aval, types=carried.last.types)
        if type(carried.slot) is not Items or type(aval) is not ListType:
            return aval
        iterations = cast(int, self.speculation.count) if self.is_exact and not aval.is_ring else 0
        least = aval.least + carried.growth[0] * iterations
        return dataclasses.replace(aval, least=least, most=carried.capacity)


def _was_poisoned(carried: Carried) -> bool:
    entry = carried.entry
    return _is_poisoned(general(TracedArray(entry) if type(carried.slot) is ArrayContents else entry))  # type: ignore[arg-type]
