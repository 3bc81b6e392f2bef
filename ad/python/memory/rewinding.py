"""Temporarily restores the state from which a differentiated function started, so that it can be run again."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

from flatgrad.ad.core.errors import TraceError
from flatgrad.ad.python.memory.slots import Appended, ArrayMemory, Items, Location
from flatgrad.ad.python.memory.transaction import is_basic_index

_SEPARATE_WRITES = 1000  # after this many writes to one array, all of it is saved


class Changes:
    """An undo log of writes to outer slots. It is cheaper than a transaction, but may be incomplete
    (``is_partial``)."""

    def __init__(self) -> None:
        self.before: dict[Hashable, tuple[Location, Any]] = {}
        self.is_partial = False
        self._writes: dict[int, int] = {}

    def keep(self, slot: Location) -> None:
        if slot.key not in self.before:
            self.before[slot.key] = slot, slot.get()

    def keep_part(self, owner: Any, array: Any, at: object) -> None:
        """Save the elements ``array[at]`` before they are written. ``array`` is a view of ``owner``."""
        if (whole := ArrayMemory(owner)).key not in self.before:
            count = self._writes[id(owner)] = self._writes.get(id(owner), 0) + 1
            if count > _SEPARATE_WRITES or not is_basic_index(at) or owner.size < 4 * _SEPARATE_WRITES:
                self.keep(whole)
                return
            with contextlib.suppress(IndexError):  # the write itself will raise it
                part = ArrayMemory(array, at)
                self.before[object()] = part, part.get()

    def absorb(self, later: "Changes") -> None:
        self.before, self.is_partial = self.before | later.before | self.before, self.is_partial or later.is_partial

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        present: list[tuple[Location, object]] = []
        try:
            for slot, held in reversed(self.before.values()):
                if type(slot) is Appended:  # the saved value is the list's length
                    slot, held = Items(slot.owner), list(slot.owner)[:held]
                present.append((slot, slot.get()))
                slot.put(held)
            yield
        finally:
            for slot, held in reversed(present):
                slot.put(held)

    def require_enough(self, has_changed: bool) -> None:
        """Raise if the log may be incomplete. If a second run changed nothing, the log cannot have missed anything."""
        if self.is_partial and has_changed:
            raise TraceError("it changes outside state that cannot be restored")
