"""After a trial has settled: the last reasons to unroll, then the loop itself, and its results put in their slots."""

import dataclasses
from collections.abc import Sequence

from flatgrad.ad.core import Tracer
from flatgrad.ad.core.graph import Closure, stage
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.numpy.extents.lengths import as_value, bound, has_bound, is_traced
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.primitives.control.loop import INDEX, Trip, run_loop
from flatgrad.ad.primitives.control.policies import UNBOUNDED
from flatgrad.ad.python import paths
from flatgrad.ad.python.control import draws, known
from flatgrad.ad.python.control.exits import Exit
from flatgrad.ad.python.control.trials import AFTER, Carried, Declined, SettledBody, Trial
from flatgrad.ad.python.memory import carrying, twins
from flatgrad.ad.python.memory.forms import Form, Given, Gone, Leaf, Listed, Raw, Taken
from flatgrad.ad.python.memory.joining import any_part, general, is_lossy
from flatgrad.ad.python.memory.lists import row_bytes
from flatgrad.ad.python.memory.promotion import written
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.slots import ANYTHING, ArrayContents, Items
from flatgrad.ad.python.memory.views import is_any_plain
from flatgrad.ad.python.rewriting import Ending

BUDGET = 256  # operations that a nest of loops may come to when it is unrolled
_WASTE = 2**16  # bytes of a list's buffers that are worth recording the loop again


class _Again(Exception):
    """More is known of the loop now."""


def compile_once(trial: Trial, may_unroll: bool) -> Exit:
    """It raises Declined, or whatever the body does, before anything has changed."""
    is_exact = False
    while True:
        body = trial.settle(may_unroll and not local.now.regions)
        is_exact |= type(trial.count) is int and body.kinds == trial.start.kinds == {Ending.NEXT}
        commit = _Commit(trial, body, is_exact)
        try:
            return commit.run(may_unroll)
        except _Again:
            is_exact = commit.is_exact


def _is_lost(form: Form) -> bool:
    return any_part(form, lambda part: type(part) is Gone or (type(part) is Raw and part.is_lost))


class _Commit:
    """``is_exact`` says that the loop makes just ``trial.count`` trips."""

    def __init__(self, trial: Trial, body: SettledBody, is_exact: bool) -> None:
        self.trial, self.body, self.is_exact = trial, body, is_exact
        self.entry: Taken = trial.take_entry()
        self.spans: list[tuple[Carried, range]] = []  # where each slot's values are among the loop's results
        for carried in trial.carried.values():
            first = self.spans[-1][1].stop if self.spans else 1
            self.spans.append((carried, range(first, first + len(carried.form.taken(ANYTHING).values))))

    def run(self, may_unroll: bool) -> Exit:
        trial, body = self.trial, self.body
        is_outermost = not local.now.regions
        repeat = draws.Repeat(trial.count if self.is_exact else 0, body.steps)  # type: ignore[arg-type]
        whole = stage(self._loop, [INDEX])
        limit = UNBOUNDED if trial.count is None else as_value(trial.count)
        if may_unroll:
            self._decline_if_small(whole)
        if self.is_exact and body.kinds == {Ending.NEXT} and not trial.leaves_last and trial.count > 1:  # type: ignore
            self._leave_last_if_aliased()
        is_filled = self.is_exact and is_outermost
        with draws.drawn(repeat if is_filled else draws.Repeat(0, [])):
            tables = [] if is_filled else [draw.table for draw in repeat.draws()]
            unknown = [isinstance(v, Tracer) or any(v is table for table in tables) for v in whole.captured]
            found: list[Value | None] = [None] * len(whole.graph.outputs)
            if not is_traced(limit):
                found = list(known.evaluate(whole, unknown, self._wanted(), int(limit)))
            self._learn(found, whole if may_unroll else None)
            if body.steps and not self.is_exact:
                raise Declined("draws random numbers, and the number of its trips is not known ahead")
            homes = self._homes()
            self._decline_if_lost(homes)
        if body.steps and not is_outermost:
            local.now.regions[-1].steps.append(repeat)  # type: ignore[attr-defined]
        results = [a if a is not None else b for a, b in zip(found, whole(limit), strict=True)]
        return self._finish(results, homes)

    def _loop(self, limit: Value) -> Values:
        def trip(i: Value, carry: Values, _: Values) -> Trip:
            go, *new = self.body.closure(i, *carry)
            return go, new, []

        count, go = self.trial.count, self.trial.start.is_(Ending.NEXT)
        most = bound(count) if count is not None and has_bound(count) else None
        return run_loop(trip, limit, self.entry.values, go=go, most=most).flat()

    def _decline_if_small(self, whole: Closure) -> None:
        size = sum(1 for _ in self.body.closure.graph.walk())
        if not local.now.regions and not any(isinstance(value, Tracer) for value in whole.captured):
            raise Declined
        if self.is_exact and self.trial.count * size * local.now.weight <= BUDGET:  # type: ignore[operator]
            raise Declined

    def _is_needed(self, carried: Carried) -> bool:
        slot, trial = carried.slot, self.trial
        return trial.leaves_last or slot.key not in trial.own_keys or carrying.is_live(slot, trial.site, AFTER)

    def _final_length(self, carried: Carried) -> int | None:
        """Of a list that gains as many items on every trip."""
        form = carried.form
        if type(carried.slot) is Items and type(form) is Listed and self.is_exact and not form.is_ring:
            is_steady = carried.growth[0] == carried.growth[1] and not is_traced(
                self.entry.values[self._last(carried) - 1]
            )
            return form.least + carried.growth[0] * self.trial.count if is_steady else None  # type: ignore
        return None

    def _last(self, carried: Carried) -> int:
        return next(span[-1] for other, span in self.spans if other is carried)

    def _wanted(self) -> list[bool]:
        wanted = [not self.is_exact]
        for carried, span in self.spans:
            is_array = type(carried.form) is Leaf and not carried.form.is_scalar
            wanted += [self._is_needed(carried) or is_array] * len(span)
            if self._final_length(carried) is not None:
                wanted[-1] = False
        return wanted

    def _learn(self, found: list[Value | None], whole: Closure | None) -> None:
        """Use the number of trips and the lengths of lists, where they have turned out to be known."""
        trial, again = self.trial, False
        if not self.is_exact and found[0] is not None:
            trial.count, self.is_exact, again = int(found[0]), True, bool(self.body.steps)
            again |= any(type(form) is Listed for form in trial.forms) and not self._knows_lengths(found)
            if whole:
                self._decline_if_small(whole)
        for carried, span in self.spans:
            form = carried.form
            if type(carried.slot) is Items and type(form) is Listed:
                if (length := self._final_length(carried)) is not None:
                    found[span[-1]] = as_value(length)
                total = found[span[-1]]
                if total is not None and carried.total is None and not form.is_ring:
                    carried.total = int(total)
                    again |= carried.total > form.capacity or (form.capacity - carried.total) * row_bytes(form) > _WASTE
        if again:
            raise _Again

    def _knows_lengths(self, found: Sequence[Value | None]) -> bool:
        return all(found[span[-1]] is not None for carried, span in self.spans if type(carried.form) is Listed)

    def _leave_last_if_aliased(self) -> None:
        """What the last trip makes a view or a second name of stays one, if Python runs that trip."""
        trial, places, first = self.trial, set[int](), 0
        for carried in trial.carried.values():
            count = len(carried.form.taken(ANYTHING).objects)
            places.update(
                range(first, first + count) if type(carried.form) is Leaf and self._is_needed(carried) else ()
            )
            first += count
        entry = trial.entry_storages(self.body)
        others = [other for place, other in self.body.links if place in places]
        if any(other in places if isinstance(other, int) else other not in entry for other in others):
            trial.count, trial.leaves_last = trial.count - 1, True  # type: ignore[operator]
            for carried in trial.carried.values():
                carried.total = None
            raise _Again

    def _homes(self) -> dict[int, object]:
        """Where arrays only change places, as swapped buffers do: the array from before the loop that ends in each."""
        moves, homes = self.body.moves, {}
        for place in moves if self.is_exact else ():
            cycle = [place]
            while (source := moves.get(cycle[-1])) is not None and source not in cycle:
                cycle.append(source)
            if source == place and all(len(self.entry.objects[member]) == 1 for member in cycle):
                homes[place] = self.entry.objects[cycle[self.trial.count % len(cycle)]][0]  # type: ignore
        return homes

    def _decline_if_lost(self, homes: dict[int, object]) -> None:
        """A trip may write to an array that it got from the one before, and so the first to an array from outside."""
        trial = self.trial
        entry, restored = trial.entry_storages(self.body), set(map(twins.storage_of, homes.values()))
        owners = [getattr(storage, "container", storage) for storage in entry]
        for carried in trial.carried.values():
            slot = carried.slot
            is_restored = type(slot) is ArrayContents and slot.owner in restored
            if is_restored or not _is_lost(carried.form) or not self._is_needed(carried):
                continue
            if any(slot.owner is owner for owner in owners):
                if trial.peels > 1 and trial.is_entered:
                    raise Declined("writes to an array and then assigns another to its name", peel=True)
            elif trial.can_unroll and not _was_lost(carried):
                raise Declined(f"writes to memory that {slot} may share with something else", peel=True)

    def _finish(self, results: Sequence[Value], homes: dict[int, object]) -> Exit:
        trial, body = self.trial, self.body
        given, restored = Given(results[1:], homes), set(map(twins.storage_of, homes.values()))
        spoiled = set()
        for carried, _ in self.spans:
            slot, form = carried.slot, self._final_form(carried)
            if type(slot) is ArrayContents and slot.owner in restored and _is_lost(form):
                spoiled.add(slot.owner)
            else:
                carrying.install(slot, form, given, slot.key in trial.own_keys)
        for place, home in homes.items():
            if (storage := twins.storage_of(home)) in spoiled:
                assert storage is not None
                others, storage.twins = storage.twins, None
                (written(home, True) if is_any_plain(home) else home)[...] = given.objects[place]  # type: ignore
                storage.twins = others
            given.objects[place] = home
        links = body.links if trial.is_entered else body.links | body.entry_links
        settled = {*homes, *restored}
        twins.connect(given.storages, [link for link in links if not settled.issuperset(link)])
        if links or local.now.unordered or any(is_lossy(self._final_form(carried)) for carried, _ in self.spans):
            paths.suspect(trial.line, is_loop=True)
        for promotion in list(local.now.promotions.values()):
            promotion.rest()
        kinds = body.kinds | trial.start.kinds
        ending = Exit(trial.ending[0].get(), kinds, trial.ending[1].get())
        return ending.among(kinds if trial.count is not None else kinds - {Ending.NEXT})

    def _final_form(self, carried: Carried) -> Form:
        form = carried.form
        if type(form) is Leaf and type(carried.last) is Leaf and self.trial.is_entered:
            return dataclasses.replace(form, types=carried.last.types)
        if type(carried.slot) is not Items or type(form) is not Listed:
            return form
        trips = self.trial.count if self.is_exact and not form.is_ring else 0
        least = form.least + carried.growth[0] * trips  # type: ignore[operator]
        return dataclasses.replace(form, least=least, most=carried.room)


def _was_lost(carried: Carried) -> bool:
    entry = carried.entry
    return _is_lost(general(TracedArray(entry) if type(carried.slot) is ArrayContents else entry))  # type: ignore[arg-type]
