"""Which arrays and containers may be the same one, after a branch or a loop has chosen between them.

What a branch gives is a copy. While nobody writes to it or to its possible originals, its *twins*, that cannot show.
A write to one spoils the others, so a program that would notice gets an error.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.handle import Storage, TracedArray
from flatgrad.ad.python.memory.promotion import handle_of, is_promotable
from flatgrad.ad.python.memory.regions import Region, is_outside
from flatgrad.ad.python.memory.session import is_older, local
from flatgrad.ad.python.memory.slots import Attribute, Entry, Items, Location
from flatgrad.ad.python.memory.standins import Spoiled
from flatgrad.ad.python.memory.views import is_any_plain

Link = tuple[int, int | Storage]  # the position of a result, and another position or something from outside


class Token(Storage):
    """Stands for a list, a dict or an object among twins."""

    __slots__ = ("container",)

    def __init__(self, container: object) -> None:
        super().__init__(np.zeros(()))
        self.container = container
        while isinstance(self.stage, Region) and is_older(container, self.stage.level):
            self.stage = self.stage.parent

    def spoil(self, reason: str) -> None:
        owner = self.container
        slots: list[Location] = [Items(owner)]
        if not isinstance(owner, list):
            slots = (
                [Entry(owner, k) for k in owner]
                if isinstance(owner, dict)
                else [Attribute(owner, k) for k in vars(owner)]
            )
        for slot in slots:
            if is_outside(owner):
                local.now.regions[-1].note(slot)
            slot.put(Spoiled(reason))


def storage_of(x: object) -> Storage | None:
    """The memory of an array or the token of a container, if it can be written to."""
    if type(x) is RunTimeArray:
        x = x.writable()
    elif is_any_plain(x):
        x = handle_of(x) if is_promotable(x) and x.size else None
    if x is None or type(x) is TracedArray:
        return x.storage if x is not None else None
    tokens = local.now.tokens
    return tokens.get(id(x)) or tokens.setdefault(id(x), Token(x))


def pair(a: Storage | None, b: Storage | None) -> None:
    if a is not None and b is not None and a is not b:
        for one, other in ((a, b), (b, a)):
            one.twins = one.twins or weakref.WeakSet()
            one.twins.add(other)


def adopt(made: Iterable[Storage | None], originals: Iterable[Storage]) -> None:
    """Make each new thing the twin of the originals, and of their twins."""
    family = [twin for original in originals for twin in [original, *original.live_twins()]]
    for storage in made:
        for twin in family:
            pair(storage, twin)


def links(sources: Sequence[Sequence[Storage]], is_inside: Callable[[Storage], bool]) -> set[Link]:
    """How results are related, given what each of them is."""
    holders: dict[Storage, list[int]] = {}
    for position, storages in enumerate(sources):
        for storage in storages:
            holders.setdefault(storage, []).append(position)
    found: set[Link] = set()
    for storage, own in holders.items():
        for twin in [storage, *storage.live_twins()]:
            found.update((a, b) for a in own for b in holders.get(twin, ()) if a < b)
            found.update((a, twin) for a in own if not is_inside(twin))
    return found


def connect(made: Sequence[Callable[[], Storage | None]], found: Iterable[Link]) -> None:
    for position, other in found:
        pair(made[position](), made[other]() if isinstance(other, int) else other)
