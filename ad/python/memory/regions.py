"""Regions: speculative traces of one side of a branch or one iteration of a loop, whose writes can be undone.

A region may only write to slots. Any other side effect causes a bailout before it happens.
"""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from flatgrad.ad.core import ArrayType, Primitive, Trace, Tracer, state
from flatgrad.ad.core.errors import SourceLine, user_line
from flatgrad.ad.core.graph import HigherOrder, Stage, Staged, Var
from flatgrad.ad.core.types import Params, Value, Values
from flatgrad.ad.numpy.handle import Storage
from flatgrad.ad.python.memory.session import is_older, local
from flatgrad.ad.python.memory.slots import ArrayContents, Items, Location
from flatgrad.ad.python.memory.transaction import is_contended

DEFAULTED = "stores an object whose attribute overrides its class's on only some paths of a traced branch"


class EffectBailout(BaseException):
    """A side effect that cannot be recorded or undone. As a BaseException, it passes the user's ``except
    Exception``."""


class Region(Stage):
    """A speculative trace with an undo journal. ``known`` has the variables that would be constants if loops
    unrolled."""

    is_speculative = is_open = True
    can_unroll = False  # whether this is a loop that can be unrolled after a bailout
    condition: Value | None = None  # the condition of the branch, if this is one of its sides
    is_true = True
    is_strict = False  # whether a failing path causes a bailout, and not a run-time check

    def __init__(self, origin: object, line: SourceLine | None = None) -> None:
        super().__init__(next(trace.name for trace in reversed(state.traces) if not trace.concrete))
        self.origin, self.line, self.parent = origin, line, state.stage
        self.journal: dict[Hashable, tuple[Location, object]] = {}  # what each written slot held before
        self.inputs: list[Var] = []
        self.known: set[Var] = set()
        self.branches = self.recursions = 0  # on the outermost region: counts of nested branches, and of recursive ones

    def input(self, of: ArrayType, known: bool) -> Value:
        self.inputs.append(var := Var(of))
        self.known.update([var] if known else [])
        return Staged(self, var)

    def process(self, primitive: Primitive, args: Values, params: Params) -> Any:
        result = super().process(primitive, args, params)
        outputs, unknown = self.nodes[-1].outputs, [not is_known(arg) for arg in args]
        if not any(unknown):
            self.known.update(outputs)
        elif isinstance(primitive, HigherOrder):
            flags = primitive.flows(unknown, False, **params)
            self.known.update(var for var, flag in zip(outputs, flags, strict=True) if not flag)
        return result

    def note(self, slot: Location) -> None:
        if slot.key not in self.journal:
            self.journal[slot.key] = slot, slot.get()

    def admits(self, storage: object) -> bool:
        assert isinstance(storage, Storage)
        stage: Trace | None = self
        while stage and stage.is_open and stage is not storage.stage:
            stage = stage.parent
        if stage is storage.stage:
            self.note(ArrayContents(storage))
        return stage is storage.stage

    def holds(self, storage: Storage) -> bool:
        """Whether the storage was allocated inside this region."""
        return storage.stage is not None and storage.stage.level >= self.level

    @contextlib.contextmanager
    def recording(self, watched: Iterable[Location] = ()) -> Iterator[None]:
        """Record into this region, and restore the written slots on exit. It may be entered more than once."""
        now = local.now
        outer, now.level, self.alive = now.level, self.level, True
        now.regions.append(self)
        now.has_stand_ins = True
        for slot in watched:
            self.note(slot)
        try:
            with self:
                yield
        finally:
            now.regions.pop()
            now.level = outer
            for slot, held in reversed(self.journal.values()):
                slot.put(held)


def is_known(value: object) -> bool:
    if type(value) is Staged and isinstance(value.owner, Region):
        return value.variable in value.owner.known
    return not isinstance(value, Tracer)


def is_outside(thing: object) -> bool:
    """Whether a region is being recorded, and this object is older than it."""
    regions = local.now.regions
    return bool(regions) and is_older(thing, regions[-1].level)


def will_write(slot: Location) -> None:
    """The write barrier: call this before any store, except to a local variable of the running function."""
    now = local.now
    if now.tokens and (token := now.tokens.get(id(slot.owner))) and token.aliases:
        token.poison_aliases()
    if isinstance(slot, Items) and (now.regions or local.transaction) and is_contended(slot.owner):
        raise EffectBailout(f"{user_line()} changes a list that another thread can reach")
    if now.regions and is_outside(slot.owner) and slot.overrides() and not all(own.can_unroll for own in now.regions):
        now.defaulted[id(slot.owner)] = slot.owner
    if local.reads:
        local.reads.will_write(slot)
    if local.transaction:
        local.transaction.note(slot)
    if now.ledger:
        now.ledger.will_write(slot)
    if is_outside(slot.owner):
        now.regions[-1].note(slot)


def forbid(what: str) -> None:
    """Bail out if a region is being recorded. ``what`` describes the side effect."""
    if local.now.regions:
        raise EffectBailout(f"{user_line()} {what}")


def forbid_irreversible(what: str) -> None:
    """Bail out before an effect that can be neither undone nor repeated, if the function may have to run again."""
    if local.transaction:
        local.transaction.require_unsealed()
    if local.now.regions or local.transaction:
        raise EffectBailout(f"{user_line()} {what}")


def can_unroll() -> bool:
    return any(region.can_unroll for region in local.now.regions)
