"""May-alias tracking for arrays and containers that a branch or a loop has chosen between.

A join yields a copy where Python would yield one of the originals. The difference is invisible until the copy or an
original, its *aliases*, is written. So a write to one poisons the others, and a program that would notice gets an
error.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from flatgrad.ad.core import refuse
from flatgrad.ad.core.errors import TraceError
from flatgrad.ad.core.tracing import PoisonTracer
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.handle import Storage, TracedArray
from flatgrad.ad.python.memory.promotion import handle_of, is_promotable
from flatgrad.ad.python.memory.regions import Region, is_outside
from flatgrad.ad.python.memory.session import is_older, local
from flatgrad.ad.python.memory.slots import Attribute, Entry, Items, Location
from flatgrad.ad.python.memory.standins import Poison
from flatgrad.ad.python.memory.views import is_any_plain, owner_of

Link = tuple[int, int | Storage]  # a result's position, and what it may alias: another position, or outer storage

LOST_WRITE = "writes to an array that may or may not be the caller's, depending on a traced condition"


class Token(Storage):
    """A dummy storage that lets a list, a dict or an object take part in alias sets."""

    __slots__ = ("container",)

    def __init__(self, container: object) -> None:
        super().__init__(np.zeros(()))
        self.container = container
        while isinstance(self.stage, Region) and is_older(container, self.stage.level):
            self.stage = self.stage.parent

    def poison(self, reason: str) -> None:
        owner = self.container
        if (local.reads and local.reads.source_of(owner)) or (local.transaction and local.transaction.is_shared(owner)):
            raise refuse(f"changes a {type(owner).__name__} that may be the caller's, depending on a traced condition")
        slots: list[Location] = [Items(owner)]
        if not isinstance(owner, list):
            slots = (
                [Entry(owner, k) for k in owner]
                if isinstance(owner, dict)
                else [Attribute(owner, k) for k in vars(owner)]
            )
        for slot in slots:
            if local.transaction:
                local.transaction.note(slot)
            if is_outside(owner):
                local.now.regions[-1].note(slot)
            slot.put(Poison(reason))


def has_lost_write(outer: Iterable[Storage]) -> bool:
    """Whether a write to an alias has left one of these arrays of the caller's with unknown contents.

    This is asked when a trace ends, and not when a storage is poisoned. Poison may be temporary: a speculative pass
    is undone, and a loop that swaps buffers restores them. It also arrives without a write, as the result of a join.
    """
    return any(type(storage.value) is PoisonTracer for storage in outer)


def storage_of(x: object) -> Storage | None:
    """The storage of an array or the token of a container, created if need be. None if it cannot be written."""
    if type(x) is RunTimeArray:
        x = x.writable()
    elif is_any_plain(x):
        x = handle_of(x) if is_promotable(x) and x.size else None
    if x is None or type(x) is TracedArray:
        return x.storage if x is not None else None
    tokens = local.now.tokens
    if (token := tokens.get(id(x))) is None or (token.stage and not token.stage.alive):
        token = tokens[id(x)] = Token(x)
    return token


def known_storage(x: object) -> Storage | None:
    """Like ``storage_of``, but None where a storage or token would have to be created."""
    if isinstance(x, Storage):
        return x
    x = x.memory if type(x) is RunTimeArray else x
    if is_any_plain(x):
        x = getattr(local.now.promotions.get(id(owner_of(x))), "handle", None)
    return x.storage if type(x) is TracedArray else local.now.tokens.get(id(x))


def must_alias(paths: Sequence[Sequence[Sequence[object]]]) -> dict[int, int]:
    """Must-alias analysis: map each position to an earlier one that holds the identical object on every path."""
    first: dict[tuple[tuple[int, ...], ...], int] = {}
    held = [tuple(tuple(map(id, some)) for some in place) for place in zip(*paths, strict=True)]
    found = {k: first.setdefault(ids, k) for k, ids in enumerate(held) if max(map(len, ids)) == 1}
    return {k: earlier for k, earlier in found.items() if earlier != k}


def may_be_same(a: object, b: object) -> bool:
    """Whether two distinct objects may be identical in plain Python, because a join has built one as a copy."""
    if id(a) in local.now.copies or id(b) in local.now.copies:
        return type(a) is type(b)
    first, second = known_storage(a), known_storage(b)
    return first is not None and second in first.live_aliases()


def has_lost_identity(x: object) -> bool:
    """Whether a join has made ``is`` unreliable for this object: in plain Python it may be identical to another."""
    if type(x) is TracedArray and x.scalar:
        return x.storage.types is not None
    return id(x) in local.now.copies or ((storage := known_storage(x)) is not None and bool(storage.live_aliases()))


def may_be_callers(x: object) -> bool:
    """Whether ``x`` is a join's copy of what may be an object created outside every transform."""
    storage, owners = known_storage(x), {own.storage: own.owner for own in local.now.promotions.values()}
    others = [getattr(alias, "container", owners.get(alias)) for alias in storage.live_aliases()] if storage else []
    return any(own is not None and is_older(own, 1) for own in others)


def refuse_identity(x: object) -> TraceError:
    return refuse(
        f"depends on which {'array or number' if hasattr(x, 'dtype') else type(x).__name__} this is, but a traced "
        "branch or a compiled loop has put a copy in its place; compare indices or names instead"
    )


def pair(a: Storage | None, b: Storage | None) -> None:
    if a is not None and b is not None and a is not b:
        a.pair(b)


def adopt(made: Iterable[Storage | None], originals: Iterable[Storage]) -> None:
    """Make each new storage an alias of the originals, and of their aliases."""
    family = [alias for original in originals for alias in [original, *original.live_aliases()]]
    for storage in made:
        for alias in family:
            pair(storage, alias)


def links(sources: Sequence[Sequence[Storage]], is_inside: Callable[[Storage], bool]) -> set[Link]:
    """The may-alias pairs of a region's results, given the storages that each result may be."""
    holders: dict[Storage, list[int]] = {}
    for position, storages in enumerate(sources):
        for storage in storages:
            holders.setdefault(storage, []).append(position)
    found: set[Link] = set()
    for storage, own in holders.items():
        for alias in [storage, *storage.live_aliases()]:
            found.update((a, b) for a in own for b in holders.get(alias, ()) if a < b)
            found.update((a, alias) for a in own if not is_inside(alias))
    return found


def connect(made: Sequence[Callable[[], Storage | None]], found: Iterable[Link]) -> None:
    """Apply the pairs from ``links`` to the storages that were built for the results."""
    for position, other in found:
        pair(made[position](), made[other]() if isinstance(other, int) else other)
