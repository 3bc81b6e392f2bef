"""Plain arrays that take traced values.

On its first traced write, the memory of a plain array is *promoted*: a traced array takes its place, and the hooks
put that, or the matching view of it, wherever the plain array or a view of it is used. The user's variables keep the
plain array, whose memory is stale from then on. A promotion *rests* while both hold the same numbers.
"""

import gc
import weakref

import numpy as np

from flatgrad.ad.core import Trace, Tracer, heap, is_concrete, state
from flatgrad.ad.core.device import Resident, is_cupy, is_traced, to_gpu
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.graph import Stage
from flatgrad.ad.core.tracing import PoisonTracer
from flatgrad.ad.core.types import Array, Value
from flatgrad.ad.numpy.handle import TracedArray, unwrap
from flatgrad.ad.python.memory import stale
from flatgrad.ad.python.memory.regions import Region, forbid, is_outside
from flatgrad.ad.python.memory.session import Session, is_older, local
from flatgrad.ad.python.memory.views import in_memory_order, is_any_plain, owner_of, positions, same_view

_LOGGED = 512  # accesses to one array that are looked at


class Promotion:
    def __init__(self, owner: np.ndarray) -> None:
        self.owner, self.whole = owner, in_memory_order(owner)
        self.resting: Value | None = unwrap(self.whole)
        self.handle = TracedArray(self.resting)
        self.handle.scalar, self.storage = False, self.handle.storage
        self.is_spent = False  # an inner transform wrote to it, and has ended
        self.is_marked = False  # its memory holds stale.py's NaN
        self.line = user_line()
        while isinstance(stage := self.storage.stage, Region) and is_older(owner, stage.level):
            self.storage.stage = stage.parent

    @property
    def is_awake(self) -> bool:
        return self.storage.value is not self.resting

    def view(self, array: np.ndarray) -> Array:
        return same_view(array, self.whole, self.handle)

    def refresh(self) -> None:
        """Plain code may have written to the memory while the promotion rested."""
        if not self.is_awake and not np.array_equal(self.whole, self._as_plain(self.storage.value), equal_nan=True):
            self.resting = unwrap(self.whole)
            self.storage.replace(self.resting)
            self.storage.poison_aliases()

    def rest(self) -> None:
        """If it holds plain numbers after all, and for good, they go back into the plain array."""
        value = self.storage.value
        is_plain = not (is_traced(value) if is_cupy(self.whole) else isinstance(value, Tracer))
        if self.is_awake and is_plain and self.storage.stage is state.stage:
            self.whole[...], self.resting = self._as_plain(value), value
            self.storage.owned = self.is_marked = False
        elif self.is_awake and not self.is_marked and not local.now.regions and not is_older(self.owner, 1):
            self.is_marked = stale.mark(self.whole)
            local.now.has_stale_memory |= self.is_marked

    def unmark(self) -> None:
        if self.is_marked:
            self.whole[...], self.is_marked = self.resting, False

    def _as_plain(self, value: Value) -> Array:
        """Of the same library as the plain array."""
        return value.array if type(value) is Resident else to_gpu(np.asarray(value)) if is_cupy(self.whole) else value


Access = tuple[np.ndarray, object, bool]  # an array, an index into it, and whether it is a write


class Ledger:
    """The promotions of one transform, which end with it, and what it did to arrays that are older than it."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.outer_session = trace, (now := local.now)
        if not now.ledger or now.ledger.trace not in state.traces:
            now = local.now = Session()
        self.outer, self.outer_levels = now.ledger, (now.level, now.ledger_level)
        self.accesses: dict[int, list[Access]] = {}
        self.promoted: set[int] = set()
        now.ledger, now.level, now.ledger_level, trace.closer = self, trace.level, trace.level, self.close

    def close(self, went_well: bool) -> None:
        now, self.trace.closer = local.now, None
        while not self.outer and now.at_end:
            now.at_end.pop()()
        now.ledger, (now.level, now.ledger_level), local.now = self.outer, self.outer_levels, self.outer_session
        if self.promoted:
            self._end_promotions(now, went_well)
        if went_well and now.has_stale_memory and isinstance(self.trace, Stage):
            stale.require_fresh(stale.constants(self.trace))

    def _end_promotions(self, now: Session, went_well: bool) -> None:
        ended = [now.promotions.pop(key) for key in self.promoted if key in now.promotions]
        list(map(Promotion.unmark, ended))
        ended = [promotion for promotion in ended if promotion.is_awake and not promotion.is_spent]
        stateful = [(weakref.ref(p.owner), p.line) for p in ended if _keeps_state(p, self.accesses.get(id(p.owner)))]
        outliving = [(weakref.ref(promotion.owner), promotion.line) for promotion in ended if self.outer]
        del ended, self.accesses
        now.tokens = now.tokens if self.outer else {}
        if went_well and any(array() is not None for array, _ in stateful) and gc.collect() >= 0:
            for line in [line for array, line in stateful if array() is not None]:
                raise TraceError(
                    f"{line} writes traced values into an array that outlives {self.trace.name}, and whose earlier "
                    "contents were read, so the function keeps state between calls. Make the array, or a copy of "
                    "it, inside the function, or pass it in and return it"
                )
        for array, line in outliving:
            if (owner := array()) is not None:
                _spend(owner, line, self.trace.name)


def _spend(owner: np.ndarray, line: str, name: str) -> None:
    promotion = _promote(owner)
    reason = f"reads an array that {line} filled inside {name}, which has ended; return the values from there instead"
    promotion.storage.value, promotion.is_spent = PoisonTracer(promotion.handle, reason), True


def _keeps_state(promotion: Promotion, accesses: list[Access] | None) -> bool:
    """Whether an element was read and only then written. A traced index may mean any position."""
    if not accesses or all(writes for _, _, writes in accesses):
        return False
    read, written = np.zeros((2, promotion.whole.size), bool)
    for view, at, writes in accesses:
        entries = at if type(at) is tuple else (at,)
        loose = [_is_loose(entry) for entry in entries]
        index = tuple(slice(None) if flag else entry for entry, flag in zip(entries, loose, strict=True))
        try:
            touched = positions(view, promotion.whole)[index]
        except (IndexError, TypeError):
            continue
        if writes and read[touched].any():
            return True
        if writes:
            written[touched] = True
        elif not any(loose) or not written[touched].any():
            read[touched] |= ~written[touched]
    return False


def _is_loose(entry: object) -> bool:
    parts = (entry.start, entry.stop) if type(entry) is slice else (entry,)
    return not all(
        part is None or part is ... or isinstance(part, int | list | np.ndarray | np.generic) for part in parts
    )


def begin() -> None:
    """The user's code is about to run under the innermost transform."""
    for trace in reversed(state.traces):
        if not isinstance(trace, Region):
            if trace.closer is None:
                Ledger(trace)
            return


def _log(now: Session, owner: np.ndarray, array: np.ndarray, at: object, writes: bool) -> None:
    assert now.ledger
    accesses = now.ledger.accesses.setdefault(id(owner), [])
    if accesses and (last := accesses[-1])[0] is array and last[1] is at and last[2] is writes:
        return
    if len(accesses) < _LOGGED:
        accesses.append((array, at, writes))


def _promote(owner: np.ndarray) -> Promotion:
    now = local.now
    promotion = now.promotions[id(owner)] = Promotion(owner)
    now.has_stand_ins = True
    if now.ledger:
        now.ledger.promoted.add(id(owner))
    return promotion


def is_promotable(array: np.ndarray) -> bool:
    """Not if its memory is that of another array, in a way that ``owner_of`` does not follow."""
    owner = owner_of(array)
    if owner.base is not None and any(is_any_plain(x) or type(x) is np.nditer for x in heap.reach([owner.base])):
        return False
    return owner.dtype.kind in "biufc" and owner.dtype.isnative and in_memory_order(owner).flags.c_contiguous


def is_awake(array: np.ndarray) -> bool:
    promotion = local.now.promotions.get(id(owner_of(array)))
    return promotion is not None and promotion.is_awake


def read(array: np.ndarray, at: object = ...) -> Array:
    """What to read in place of a plain array."""
    now, owner = local.now, array if array.base is None else owner_of(array)
    if now.epochs.get(id(owner), 0) < now.ledger_level:
        _log(now, owner, array, at, False)
    promotion = now.promotions.get(id(owner))
    return promotion.view(array) if promotion is not None and promotion.is_awake else array


def _in_use(owner: np.ndarray) -> Promotion | None:
    """The promotion of this memory, unless it rests and no view or alias needs it."""
    promotions = local.now.promotions
    promotion = promotions.get(id(owner))
    if promotion is None or (not promotion.is_spent and (promotion.is_awake or promotion.storage.live_aliases())):
        return promotion
    storage, resting, line = weakref.ref(promotion.storage), promotion.resting, promotion.line
    is_spent = promotions.pop(id(owner)).is_spent
    del promotion
    if is_spent or (kept := storage()) is None:
        return None
    again = promotions[id(owner)] = Promotion(owner)
    again.storage = again.handle.storage = kept
    again.resting, again.line = resting, line
    return again


def handle_of(array: np.ndarray) -> Array:
    """The array as one that takes traced indices and values, and still shares its writes with the plain one."""
    owner = owner_of(array)
    promotion = local.now.promotions.get(id(owner)) or _promote(owner)
    promotion.refresh()
    return promotion.view(array)


def written(array: np.ndarray, traced: bool, at: object = ...) -> Array:
    """What to write to in place of a plain array. ``traced`` says whether the index or the new values are."""
    now, owner = local.now, array if array.base is None else owner_of(array)
    if now.epochs.get(id(owner), 0) < now.ledger_level:
        _log(now, owner, array, at, True)
    if local.transaction and getattr(array.flags, "writeable", True):
        local.transaction.note_write(owner, array, ... if now.regions else at)
    if not (traced or now.has_stand_ins):
        return array
    promotion = _in_use(owner) if now.promotions else None
    if not getattr(array.flags, "writeable", True) or not (traced or promotion or is_outside(owner)):
        return array
    if promotion is None and not is_promotable(array):
        if is_outside(owner):
            forbid(f"writes to an array of {array.dtype}, or to memory that it borrows")
        return array
    promotion = promotion or _promote(owner)
    promotion.line = promotion.line if promotion.is_awake else user_line()
    return handle_of(array)


def rest(array: np.ndarray) -> None:
    """After a write through ``written``."""
    if promotion := local.now.promotions.get(id(owner_of(array))):
        promotion.rest()


def is_traced_array(x: object) -> bool:
    return type(x) is TracedArray and (is_traced(x.storage.value) or bool(x.steps and is_traced(x.value)))


def is_unknown_array(x: object) -> bool:
    """Whether this is an array whose numbers Python cannot have."""
    return type(x) is TracedArray and not (is_concrete(x.storage.value) and (not x.steps or is_concrete(x.value)))
