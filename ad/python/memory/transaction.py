"""Undoing a whole trace, so that another, or Python itself, can run the function and no effect happens twice."""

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

_SEPARATE_WRITES = 1000  # to one array, after which all of it is saved
_SEARCHED = 20_000  # objects that other threads can reach, past which they may reach anything


class Transaction:
    """What a trace has done to objects that are older than it. ``roots`` are the function and its static arguments.

    A sealed one is for a function that is recorded once and stands for many runs: its first effect on what the roots
    can reach is an OuterEffect, before it happens.
    """

    def __init__(self, roots: Iterable[object], is_sealed: bool = False) -> None:
        self.level, self._roots, self._is_sealed = Trace().level, list(roots), is_sealed
        self._outer: Transaction | None = None
        self._journal: list[tuple[Location, object]] = []
        self._saved: set[Hashable] = set()
        self._writes: dict[int, int] = {}

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Journal what happens here, and undo it if it fails."""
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
        """Before a write to a slot, or before an effect on the world."""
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
        """Whether undoing needs no more than it has for this slot."""
        return slot.key in self._saved or not is_older(slot.owner, self.level)

    def save(self, slot: Location, before: object) -> None:
        self._saved.add(slot.key)
        self._journal.append((slot, before))
        self.require_unsealed(slot)

    def note(self, slot: Location) -> None:
        if not self.is_saved(slot):
            self.save(slot, slot.get())

    def note_append(self, items: list[object], item: object) -> None:
        """It is undone alone, which leaves what other threads append."""
        if not self.is_saved(slot := Appended(items)):
            self.require_unsealed(slot)
            self._journal.append((slot, item))

    def note_write(self, owner: np.ndarray, array: np.ndarray, at: object) -> None:
        """The same for a write to some elements of an array, which is a view of ``owner``."""
        if not self.is_saved(whole := ArrayMemory(owner)):
            self.require_unsealed(whole)
            count = self._writes[id(owner)] = self._writes.get(id(owner), 0) + 1
            with contextlib.suppress(IndexError):  # so will the write raise
                if count < _SEPARATE_WRITES and is_basic_index(at) and not (at is ... and array is owner):
                    self._journal.append((part := ArrayMemory(array, at), part.get()))
                else:
                    self.note(whole)

    @cached_property
    def _reached(self) -> dict[int, object]:
        return {id(x): x for x in heap.reach(self._roots)}

    def is_shared(self, thing: object) -> bool:
        """Whether the caller can see a change to this object. Not all that is new is known to be."""
        if not is_older(thing, self.level):
            return False
        is_namespace = isinstance(thing, ModuleType | type) or (type(thing) is dict and "__builtins__" in thing)
        return is_namespace or id(thing) in self._reached


def finish_interrupted(error: BaseException) -> None:
    """Ctrl-C between a context manager and its generator leaves that suspended. It must not put anything back later."""
    for frame, _ in traceback.walk_tb(error.__traceback__) if isinstance(error, KeyboardInterrupt) else ():
        if frame.f_globals is vars(contextlib):
            with contextlib.suppress(RuntimeError):  # it is still running
                frame.clear()


def is_basic_index(index: object) -> bool:
    if type(index) is slice:
        return all(map(is_basic_index, (index.start, index.stop, index.step)))
    return all(map(is_basic_index, index)) if type(index) is tuple else index is ... or type(index) in heap.ATOMS


def _is_script(frame: FrameType) -> bool:
    """Whether it runs the user's own code, and not that of an installed package."""
    return not is_library(frame.f_globals.get("__name__")) and not is_installed(frame.f_code.co_filename)


def is_contended(thing: object) -> bool:
    """Whether another thread may change this object meanwhile, so that putting back all it held would lose that."""
    if threading.active_count() == 1 or not is_older(thing, 1):
        return False
    tops = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
    frames = [frame for top in tops for frame, _ in traceback.walk_stack(top) if _is_script(frame)]
    known = local.now.contended
    if frames and id(thing) not in known:
        is_near = any(x is thing or count > _SEARCHED for count, x in enumerate(heap.reach(frames)))
        known[id(thing)] = is_near and (local.transaction is None or local.transaction.is_shared(thing))
    return known.get(id(thing), False)
