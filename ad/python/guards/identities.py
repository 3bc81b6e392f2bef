"""The identity of what a traced call stores or returns: which arrays share memory, and which copies may be aliases."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import heap, refuse
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.tracing import PoisonTracer
from flatgrad.ad.numpy.boundary import is_array, to_value
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.handle import Storage, TracedArray
from flatgrad.ad.primitives.effects import Guard, Miss, require
from flatgrad.ad.python.guards.reads import Reads
from flatgrad.ad.python.memory.aliases import Token, known_storage
from flatgrad.ad.python.memory.promotion import Promotion
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.views import is_plain, owner_of


def memory_of(array: Any) -> object:
    """The object that owns an array's memory: a handle's storage, or a plain array."""
    return array.storage if type(array) is TracedArray else owner_of(array)


def _require_other(x: Any, alias: Storage, original: Any) -> None:
    """Guard that ``x`` differs in value from an outer array, which proves that it is not that array.

    That holds after any iteration of a typical time-stepping loop.
    """
    message = "stores what may be one of the caller's objects, depending on a compiled loop"
    is_whole = type(x) is TracedArray and not x.steps and is_plain(original) and alias.value.shape == x.shape
    if not is_whole or type(alias.value) is PoisonTracer:
        raise refuse(message)
    error = TraceError(f"{user_line()} {message}")
    require(to_value(np.any(x != TracedArray(alias.value))), Guard(lambda batch_index: error, Miss(())))


class Identities:
    """Each set holds the ids of results of ``memory_of``."""

    def __init__(self, reads: Reads) -> None:
        self.reads = reads
        self.inputs: set[int] = set()  # the storages of the arguments and of the outer arrays
        self.kept: set[int] = set()  # the memory that is written, or stored somewhere
        self.shared: set[int] = set()  # the memory that several stored arrays are views of
        self.has_copies = False  # whether a copy may be stored where Python would store an outer object
        self._stored: set[int] = set()  # the memory of the arrays that are stored or returned
        self._index: dict[Storage | None, list[Promotion]] = {}
        self._indexed: tuple[int, Promotion | None] = 0, None  # the number of promotions in it, and the latest

    def note_stored(self, stored: Sequence[object]) -> None:
        """Find the memory of the arrays in these objects."""
        reached = heap.reach(
            stored,
            lambda x: is_array(x) or type(x) is RunTimeArray or isinstance(x, type) or id(x) in self.reads.sources,
        )
        found = (x.memory if type(x) is RunTimeArray else x for x in reached)
        counts = Counter(id(memory_of(x)) for x in found if is_plain(x) or (type(x) is TracedArray and not x.scalar))
        self._stored, self.shared = set(counts), {key for key, count in counts.items() if count > 1}

    def _promotions(self, storage: Storage | None) -> list[Promotion]:
        """The promotions to this storage, oldest first. The index is renewed if the promotions have changed."""
        promotions = local.now.promotions.values()
        if (present := (len(promotions), next(reversed(promotions), None))) != self._indexed:
            self._index, self._indexed = {}, present
            for own in promotions:
                self._index.setdefault(own.storage, []).append(own)
        return self._index.get(storage, [])

    def _owner(self, storage: Storage) -> np.ndarray | None:
        """The plain array that was last promoted to this storage."""
        return found[-1].owner if (found := self._promotions(storage)) else None

    def outer_memory(self, storage: Storage | None) -> np.ndarray | None:
        """The outer array, in memory order, that has been promoted to this storage."""
        return next((own.whole for own in self._promotions(storage) if id(own.owner) in self.reads.held), None)

    def check_copy(self, x: Any, is_stored: bool) -> None:
        """Check a join's copy that is stored or returned, and that may alias an outer object.

        If a branch made it, this raises, and jit specialises on the branch. Specialising a loop costs too much, so
        there a copy is accepted for an argument, or for state that the call replaces.
        """
        storage = known_storage(x)
        for alias in storage.live_aliases() if storage else ():
            if type(alias) is Token:
                is_outer = self.reads.source_of(alias.container) is not None
            else:
                is_outer = id(alias) in self.inputs or id(self._owner(alias)) in self.reads.held
                is_outer |= is_stored and id(alias) in self._stored
            if is_outer and not any(self.reads.stage.lossy_lines.values()):  # type: ignore[attr-defined]
                raise refuse(
                    "stores or returns what may be one of the caller's objects, depending on a traced condition"
                )
            if is_outer and is_stored and (original := self._surviving_original(alias)) is not None:
                _require_other(x, alias, original)
            else:
                self.has_copies |= is_outer

    def _surviving_original(self, alias: Storage) -> object:
        """The outer object that a storage stands for, unless the call replaces that object."""
        reads = self.reads
        found: list[Any] = [alias.container] if type(alias) is Token else []
        found += [own.array for own in reads.held.get(id(self._owner(alias)), ())]
        found += [own.array for own in reads.all_held() if own.handle is not None and own.handle.storage is alias]
        replaced = {id(known.original) for known in reads.slots.values() if known.is_written}
        return next((x for x in found if id(x) not in replaced), None)
