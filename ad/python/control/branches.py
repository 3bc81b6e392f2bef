"""Branches on traced conditions. Each side is recorded and undone; then the slots that either wrote are joined."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from flatgrad.ad.compiler.graph.loops import optimised
from flatgrad.ad.core import is_inexact, state
from flatgrad.ad.core.errors import TraceError, here, user_line
from flatgrad.ad.core.graph import Closure
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives.control.branch import run_cond
from flatgrad.ad.primitives.effects import require
from flatgrad.ad.primitives.elementwise import where
from flatgrad.ad.python import paths
from flatgrad.ad.python.control import narrowing
from flatgrad.ad.python.control.exits import GO_ON, Block, Exit
from flatgrad.ad.python.control.failures import (
    NEVER_POSTPONED,
    TooDeepError,
    as_miss,
    fail,
    fits_a_check,
    is_explicit,
    is_fatal,
    postponed,
)
from flatgrad.ad.python.memory import aliases, carrying
from flatgrad.ad.python.memory.abstract import AbstractType, BuildInputs, ContentsType, TaggedUnionType
from flatgrad.ad.python.memory.joining import aval_in, is_lossy, join_all
from flatgrad.ad.python.memory.regions import EffectBailout, Region, can_unroll, is_known
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.slots import ANYTHING, UNBOUND, Box, Items, Location
from flatgrad.ad.python.memory.standins import TaggedUnion
from flatgrad.ad.python.rewriting import Ending, Site

T = TypeVar("T")
DEEPEST_RECURSION = 24  # the greatest depth of a branch inside itself
MOST_RECURSIONS = 2000  # the most recursive recordings of branches in one nest
_SMALL_NEST = 30  # a nest with this many branches is compiled even when the trace has spent its budget
_LINEAR = {"add", "subtract", "negative", "cast"}


class _OverBudgetError(TooDeepError):
    """Too many nested branches. The first calls are specialised on their own paths, which compiles much faster."""


class Side:
    """One side of a branch, as it was recorded."""

    def __init__(self, block: Block, site: Site | None, own: Sequence[Location], region: Region) -> None:
        self.block, self.line, self.region = block, here(), region
        self.failure: BaseException | None = None
        self.is_explicit, self.exit = False, GO_ON
        self.after: dict[Hashable, object] = {}
        try:
            with self.region.recording(own):
                try:
                    self.exit = block() or GO_ON
                finally:
                    self.after = {key: slot.get() for key, (slot, _) in self.region.journal.items()}
        except BaseException as failure:
            if is_fatal(failure):
                raise
            self.failure, self.is_explicit = failure, is_explicit(failure)
        self.dead = {slot.key for slot in own if site and not carrying.is_live(slot, site, self.exit.kinds)}

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        with self.region.recording():
            for key, held in self.after.items():
                self.region.journal[key][0].put(held)
            yield

    def holds(self, slot: Location, before: object) -> object:
        if type(slot) is Box:
            return getattr(self.exit, slot.name)
        return ANYTHING if slot.key in self.dead else slot.meaning(self.after.get(slot.key, before))

    def fail_if(self, taken: Value) -> None:
        """Fail at run time where ``taken`` holds. An uncaught ``raise`` becomes a check, and any other failure a
        guard."""
        assert self.failure is not None
        if not self.is_explicit or isinstance(self.failure, NEVER_POSTPONED):
            require(~taken, as_miss(self.failure, self.line))
            return
        with self.resumed():
            is_caught = isinstance(self.failure, state.catching)
            make, values = postponed(type(self.failure).__new__(type(self.failure)) if is_caught else self.failure)
            closure = self.region.closure([], values)
        if fits_a_check(values) and all(node.primitive.total for node in closure.graph.nodes):
            require(~taken, make, *closure())
        else:
            run_cond(taken, lambda: fail(make, closure()), list)


def _prefers_unrolling(side: Side, condition: Value) -> bool:
    """Whether a side's failure may be caused by compiling an enclosing loop, which should then be unrolled."""
    if any(region.is_strict for region in local.now.regions):
        return True
    return can_unroll() and (is_known(condition) or not isinstance(side.failure, EffectBailout))


def branch(
    condition: Value,
    if_true: Block,
    if_false: Block,
    site: Site | None = None,
    own: Sequence[Location] = (),
    may_fail: bool = False,
) -> Exit:
    """Run one of two blocks, which assign the local variables ``own``. ``may_fail`` says the first is likely to
    fail."""
    line = here()
    if not paths.is_pinned(line) or (is_true := paths.specialised(condition)) is None:
        try:
            outcome = _compiled(condition, if_true, if_false, site, own, may_fail)
        except _OverBudgetError:
            if local.now.regions:
                raise
            if (is_true := paths.specialised(condition)) is None:
                raise TraceError(f"{line} has too many paths to compile at first") from None
        except (TraceError, RecursionError):
            if local.now.regions or (is_true := paths.pin(line, condition)) is None:
                raise
        else:
            return outcome if isinstance(outcome, Exit) else outcome() or GO_ON
    return (if_true if is_true else if_false)() or GO_ON


def _require_shallow(origin: object) -> None:
    regions = local.now.regions
    depth = sum(region.origin is origin for region in regions) if origin else 0
    if regions and not regions[0].is_iteration and (path := paths.current_path()):
        regions[0].branches, path.budget = regions[0].branches + 1, path.budget - 1
        if path.budget < 0 and regions[0].branches > _SMALL_NEST:
            raise _OverBudgetError
    if depth:
        regions[0].recursions += 1
    if depth >= DEEPEST_RECURSION or (depth and regions[0].recursions > MOST_RECURSIONS):
        raise TooDeepError(
            f"{user_line()} is reached by a recursion whose end depends on traced values, and whose paths are too "
            "many to compile; write it as a loop, or bound its depth by a plain integer"
        )


def _compiled(
    condition: Value, if_true: Block, if_false: Block, site: Site | None, own: Sequence[Location], may_fail: bool
) -> Exit | Block:
    """Record both sides, and return how the branch ended. If one side fails, return the block that is left to run."""
    origin = site or getattr(if_true, "__code__", None)
    _require_shallow(origin)
    sides: list[Side] = []
    for block in (if_true, if_false):
        region = Region(origin, here())
        region.condition, region.is_true = condition, not sides
        sides.append(side := Side(block, site, own, region))
        is_expected = side.is_explicit or (may_fail and block is if_true)
        if side.failure and not is_expected and _prefers_unrolling(side, condition):
            raise side.failure
        if side.failure and is_expected:
            break
    else:
        if not any(side.failure for side in sides) and (merged := _merge(condition, sides, own)):
            return merged
    # The program stops where a side fails, so after a check for that, only the other side remains.
    if sides[-1].failure:
        failed, other = sides[-1], if_false if len(sides) == 1 else if_true
    else:
        failed, other = sides[0], if_false
    is_taken = condition if other is if_false else ~condition
    is_final = failed.is_explicit and not isinstance(failed.failure, (NEVER_POSTPONED, state.catching))
    if not is_final and not local.now.regions and paths.peek(is_taken) and paths.specialised(is_taken):
        return failed.block
    paths.note_lossy(failed.line)
    failed.fail_if(is_taken)
    return other


def _merge(condition: Value, sides: Sequence[Side], own: Sequence[Location]) -> Exit | None:
    ending = [Box("kind", ANYTHING), Box("value", ANYTHING)]
    journal = sides[0].region.journal | sides[1].region.journal | {box.key: (box, ANYTHING) for box in ending}
    found: list[list[AbstractType | None]] = []
    for side in sides:
        with side.resumed():
            found.append([aval_in(slot, side.holds(slot, old), old, side.region) for slot, old in journal.values()])
    joined = zip(journal.values(), map(join_all, zip(*found, strict=True)), strict=True)
    carried = [(slot, old, aval) for (slot, old), aval in joined if aval is not None]
    for slot, _, aval in carried:
        if type(slot) is Items and type(aval) is TaggedUnionType:
            side = next(side for side in sides if slot.key in side.after)
            side.failure = EffectBailout(f"{user_line()} gives a list items of different types or shapes")
            if _prefers_unrolling(side, condition):
                raise side.failure
            return None
    slots, avals = [slot for slot, _, _ in carried], [aval for _, _, aval in carried]
    closures, links, places = [], set[aliases.Link](), []
    for side in sides:
        with side.resumed():
            taken = carrying.take(slots, avals, [side.holds(slot, old) for slot, old, _ in carried])
            links |= aliases.links(taken.sources, side.region.holds)
            places.append(taken.objects)
            closures.append(side.region.closure([], taken.values))
    given, own_keys = (
        BuildInputs(_run(condition, *closures), same=aliases.must_alias(places)),
        {slot.key for slot in own},
    )
    for slot, aval in zip(slots, avals, strict=True):
        carrying.install(slot, aval, given, slot.key in own_keys)
    aliases.connect(given.storages, links)
    _compare_orders(sides)
    if links or local.now.unordered or any(is_lossy(x) or (type(x) is ContentsType and x.is_poisoned) for x in avals):
        paths.note_lossy(sides[0].line)
    kinds = sides[0].exit.kinds | sides[1].exit.kinds
    return Exit(ending[0].get(), kinds, ending[1].get())


def _compare_orders(sides: Sequence[Side]) -> None:
    """Mark a dict as unordered if the two sides add its keys in different orders."""
    orders: dict[int, tuple[Location, list[list[Hashable]]]] = {}
    for number, side in enumerate(sides):
        for slot, before in side.region.journal.values():
            if before is UNBOUND and (keys := carrying.keys_of(slot)) is not None:
                orders.setdefault(id(keys), (slot, [[], []]))[1][number].append(slot.key)
    for slot, (first, second) in orders.values():
        if first != second:
            carrying.lose_order(slot)


def _is_harmless(closure: Closure) -> bool:
    """Whether a side can be speculated and selected: it is cheap, and can give neither an error nor a NaN."""
    nodes = closure.graph.nodes
    return (
        len(nodes) < 12
        and all(not out.shape for out in closure.graph.outputs)
        and all(node.primitive.total and not node.outputs[0].shape for node in nodes)
        and all(node.primitive.name in _LINEAR or not is_inexact(node.outputs[0].dtype) for node in nodes)
    )


def _run(condition: Value, first: Closure, second: Closure) -> Values:
    if _is_harmless(first) and _is_harmless(second):
        return [a if a is b else where(condition, a, b) for a, b in zip(first(), second(), strict=True)]
    return optimised(lambda: run_cond(condition, first, second))


def choose(
    condition: Value, if_true: Callable[[], object], if_false: Callable[[], object], may_fail: bool = False
) -> Any:
    """A conditional expression: the result of one of two functions, by a traced condition."""

    def side(function: Callable[[], object]) -> Block:
        block = functools.partial(lambda: Exit.of(Ending.RETURN, function()))
        block.__code__ = None if may_fail else getattr(function, "__code__", None)  # type: ignore[attr-defined]
        return block

    return branch(condition, side(if_true), side(if_false), may_fail=may_fail).value


def split(union: TaggedUnion, use: Callable[[Any], T]) -> T:
    """Branch on the union's tag, and call ``use(option)`` on each side."""

    def of(option: object) -> T:
        if option is UNBOUND:
            raise UnboundLocalError(f"{user_line()} reads a value that is not assigned on the path that was taken")
        return use(option)

    def among(options: Sequence[tuple[int, object]]) -> T:
        (number, option), *rest = options
        if not rest:
            return of(option)
        sides = functools.partial(of, option), functools.partial(among, rest)
        return choose(np.equal(union.index, number), *sides, may_fail=option is None or option is UNBOUND)

    return among(sorted(narrowing.possible(union), key=lambda pair: pair[1] is not None and pair[1] is not UNBOUND))
