"""Undoes a whole trace, so that the function can be traced again or run in Python without repeating a side effect."""

import contextlib
import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import FrameType, ModuleType

import numpy as np

from flatgrad.ad.core import Trace, heap, state
from flatgrad.ad.core.errors import OuterEffect
from flatgrad.ad.core.libraries import is_installed, is_library
from flatgrad.ad.core.locks import cached_property
from flatgrad.ad.python.memory.session import is_older, local
from flatgrad.ad.python.memory.slots import Appended, ArrayMemory, Location

_SEPARATE_WRITES = 1000  # after this many writes to one array, all of it is saved
_SEARCHED = 20_000  # past this many objects, other threads are assumed to reach everything


class Transaction:
    """An undo log of a trace's writes to outer objects. ``roots`` are the function and its static arguments.

    A *sealed* transaction is for a function that is recorded once but stands for many runs. It raises OuterEffect
    before the first side effect on anything that the roots can reach.
    """

    def __init__(self, roots: Iterable[object], is_sealed: bool = False) -> None:
        self.level, self._roots, self._is_sealed = Trace().level, list(roots), is_sealed
        self._outer: Transaction | None = None
        self._journal: list[tuple[Location, object]] = []
        self._saved: set[Hashable] = set()
        self._writes: dict[int, int] = {}

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Journal the writes in this block, and undo them if it raises."""
        self._outer, local.transaction, levels = local.transaction, self, (state.level, state.seal)
        around = len(state.traces), state.stage, local.now, local.reads
        if self._is_sealed:
            state.level = state.seal = self.level
        try:
            yield
        except BaseException as error:
            finish_interrupted(error)
            self.undo()
            del state.traces[around[0] :]
            state.stage, local.now, local.reads = around[1:]
            raise
        finally:
            local.transaction, (state.level, state.seal) = self._outer, levels
        if self._outer and self._is_sealed:
            self._outer._journal += [pair for pair in self._journal if is_older(pair[0].root, self._outer.level)]

    def require_unsealed(self, slot: Location | None = None) -> None:
        """Raise OuterEffect if a sealed transaction forbids a write to ``slot`` or, without one, an external effect."""
        if self._is_sealed and (slot is None or slot.is_always_shared or self.is_shared(slot.root)):
            raise OuterEffect
        if self._outer and (slot is None or is_older(slot.root, self._outer.level)):
            self._outer.require_unsealed(slot)

    def undo(self, matters: Callable[[Location], bool] = bool) -> None:
        while self._journal:
            slot, before = self._journal[-1]
            if matters(slot) and not slot.holds(before):
                slot.put(before)
            self._journal.pop()

    def has_changes(self) -> bool:
        return any(not slot.holds(before) and self.is_shared(slot.root) for slot, before in self._journal)

    def is_saved(self, slot: Location) -> bool:
        """Whether the slot needs no saving: it is already in the log, or its owner is new."""
        return slot.key in self._saved or not is_older(slot.owner, self.level)

    def save(self, slot: Location, before: object) -> None:
        self._saved.add(slot.key)
        self._journal.append((slot, before))
        self.require_unsealed(slot)

    def note(self, slot: Location) -> None:
        if not self.is_saved(slot):
            self.save(slot, slot.get())

    def note_append(self, items: list[object], item: object) -> None:
        """Log an append. Undoing removes only this item, and keeps what other threads have appended."""
        if not self.is_saved(slot := Appended(items)):
            self.require_unsealed(slot)
            self._journal.append((slot, item))

    def note_write(self, owner: np.ndarray, array: np.ndarray, at: object) -> None:
        """Log a write to ``array[at]``, where ``array`` is a view of ``owner``."""
        if not self.is_saved(whole := ArrayMemory(owner)):
            self.require_unsealed(whole)
            count = self._writes[id(owner)] = self._writes.get(id(owner), 0) + 1
            with contextlib.suppress(IndexError):  # the write itself will raise it
                if count < _SEPARATE_WRITES and is_basic_index(at) and not (at is ... and array is owner):
                    self._journal.append((part := ArrayMemory(array, at), part.get()))
                else:
                    self.note(whole)

    @cached_property
    def _reached(self) -> dict[int, object]:
        return {id(x): x for x in heap.reach(self._roots)}

    def is_shared(self, thing: object) -> bool:
        """Whether the caller can see a change to this object. Not every new object has an epoch, so this tests
        reach."""
        if not is_older(thing, self.level):
            return False
        is_namespace = isinstance(thing, ModuleType | type) or (type(thing) is dict and "__builtins__" in thing)
        return is_namespace or id(thing) in self._reached


def finish_interrupted(error: BaseException) -> None:
    """Close the generator-based context managers that Ctrl-C left suspended, so that they restore nothing later."""
    for frame, _ in traceback.walk_tb(error.__traceback__) if isinstance(error, KeyboardInterrupt) else ():
        if frame.f_globals is vars(contextlib):
            with contextlib.suppress(RuntimeError):  # the frame is still running
                frame.clear()


def is_basic_index(index: object) -> bool:
    if type(index) is slice:
        return all(map(is_basic_index, (index.start, index.stop, index.step)))
    return all(map(is_basic_index, index)) if type(index) is tuple else index is ... or type(index) in heap.ATOMS


def _is_script(frame: FrameType) -> bool:
    """Whether a frame runs the user's own code, as opposed to an installed package's."""
    return not is_library(frame.f_globals.get("__name__")) and not is_installed(frame.f_code.co_filename)


def is_contended(thing: object) -> bool:
    """Whether another thread may change this object, so that restoring a snapshot of it would lose that change."""
    if threading.active_count() == 1 or not is_older(thing, 1):
        return False
    tops = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
    frames = [frame for top in tops for frame, _ in traceback.walk_stack(top) if _is_script(frame)]
    known = local.now.contended
    if frames and id(thing) not in known:
        is_near = any(x is thing or count > _SEARCHED for count, x in enumerate(heap.reach(frames)))
        known[id(thing)] = is_near and (local.transaction is None or local.transaction.is_shared(thing))
    return known.get(id(thing), False)
