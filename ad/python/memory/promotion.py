"""Promotion: how plain arrays take traced values.

On its first traced write, a plain array's memory is *promoted*: it gets a handle, and the hooks substitute that, or the
matching view of it, wherever the array or a view of it is used. The user's variables keep the plain array, whose memory
is then stale. A promotion is *awake* while its handle is ahead of the memory, and *rests* while both agree.
"""

import array as arrays
import weakref
from typing import TYPE_CHECKING, cast

import numpy as np

from flatgrad.ad.core import Trace, Tracer, concrete, heap, is_concrete, refuse, state, with_weak
from flatgrad.ad.core.device import Resident, is_cupy, is_traced, to_gpu
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.tracing import PoisonTracer
from flatgrad.ad.core.types import Array, UserArray, Value
from flatgrad.ad.numpy.boundary import order_of
from flatgrad.ad.numpy.handle import TracedArray, unwrap
from flatgrad.ad.numpy.values import has_own_arithmetic
from flatgrad.ad.python.memory import stale
from flatgrad.ad.python.memory.regions import forbid, is_outside
from flatgrad.ad.python.memory.session import Session, allocated, is_older, local
from flatgrad.ad.python.memory.views import in_memory_order, is_any_plain, owner_of, same_view

if TYPE_CHECKING:
    from flatgrad.ad.python.memory.ledger import Ledger


_LENDERS = (np.nditer, arrays.array, bytearray)


class Promotion:
    def __init__(self, owner: np.ndarray) -> None:
        self.owner, self.whole = owner, in_memory_order(owner)
        self.resting: Value | None = unwrap(self.whole)
        self.handle = TracedArray(self.resting)
        self.handle.scalar, self.storage = False, self.handle.storage
        self.is_spent = False  # an inner transform wrote to it, and has ended
        self.is_marked = False  # whether its memory is filled with the marked NaN of stale.py
        self.line = user_line()
        while (stage := self.storage.stage) and stage.is_open and is_older(owner, stage.level):
            self.storage.stage = stage.parent

    @property
    def is_awake(self) -> bool:
        return self.storage.value is not self.resting

    def view(self, array: np.ndarray) -> UserArray:
        return same_view(array, self.whole, self.handle)

    def refresh(self) -> None:
        """Reload the handle if plain code has written to the memory while the promotion rested."""
        if not self.is_awake and not np.array_equal(self.whole, self.as_plain(self.storage.value), equal_nan=True):
            self.resting = unwrap(self.whole)
            self.storage.replace(self.resting)
            self.storage.poison_aliases()

    def rest(self) -> None:
        """After a write: copy the handle's value back if it is plain and final, or else mark the memory as stale."""
        value = self.storage.value
        is_plain = not (is_traced(value) if is_cupy(self.whole) else isinstance(value, Tracer))
        if self.is_awake and is_plain and self.storage.stage is state.stage:
            self.whole[...], self.resting = self.as_plain(value), value
            self.storage.owned = self.is_marked = False
        elif self.is_awake and state.is_jit_off and is_concrete(value) and not is_older(self.owner, 1):
            self.whole[...], self.is_marked = self.as_plain(concrete(value)), True  # for a debugger to show
        elif self.is_awake and not self.is_marked and not local.now.regions and not is_older(self.owner, 1):
            self.is_marked = stale.mark(self.whole)
            local.now.has_stale_memory |= self.is_marked

    def unmark(self) -> None:
        if self.is_marked:
            self.whole[...], self.is_marked = self.resting, False

    def as_plain(self, value: Value) -> Array:
        """Convert a value to the plain array's library, NumPy or CuPy."""
        if type(value) is Resident:
            return value.array if is_cupy(self.whole) else value.array.get()
        return to_gpu(np.asarray(value)) if is_cupy(self.whole) else cast(Array, value)


def end(now: Session, keys: set[int], trace: Trace, outer: "Ledger | None") -> None:
    """Close the promotions of a transform that has ended: write their values back, or hand them to the outer ledger."""
    for key in keys & now.promotions.keys():
        promotion = now.promotions.pop(key)
        promotion.unmark()
        value = promotion.storage.value
        is_lost = promotion.is_spent or (isinstance(value, Tracer) and not value.owner.alive)
        is_lost &= not (trace.is_open and promotion.storage in trace.written)
        is_needed = promotion.storage.live_aliases() or (local.reads and key in local.reads.held and not is_lost)
        if not (promotion.is_awake or (outer and is_needed)) or (is_lost and (not outer or trace.observes)):
            continue
        if not outer:
            promotion.whole[...] = promotion.as_plain(value)
        elif not is_lost:
            now.promotions[key] = promotion
            outer.promoted.add(key)
        elif not promotion.is_spent:
            _spend(promotion, now, outer, trace.name)
    now.tokens = now.tokens if outer else {}


def _spend(promotion: Promotion, now: Session, outer: "Ledger", name: str) -> None:
    reason = f"reads an array that {promotion.line} filled inside {name}, which has ended; return the values instead"
    now.promotions[id(promotion.owner)] = spent = Promotion(promotion.owner)
    spent.storage.value, spent.is_spent = PoisonTracer(spent.handle, reason), True
    outer.promoted.add(id(promotion.owner))


def _promote(owner: np.ndarray) -> Promotion:
    now = local.now
    promotion = now.promotions[id(owner)] = Promotion(owner)
    now.has_stand_ins = True
    if now.ledger:
        now.ledger.promoted.add(id(owner))
    return promotion


def memory_for(handle: TracedArray) -> np.ndarray:
    """A plain array that is promoted to this handle, so that the two share writes."""
    now, storage = local.now, handle.storage
    if handle.scalar or storage.types:
        storage = (handle := TracedArray(with_weak(handle.value, False))).storage
    elif not _is_fixed_view(handle):
        return _copy_for(handle)
    promotion = now.promotions.get(now.memories.get(storage, 0))
    if promotion is None or promotion.storage is not storage:
        promotion = _promote(allocated(np.zeros(storage.value.shape, storage.value.dtype)))
        promotion.storage = promotion.handle.storage = storage
        now.memories[storage] = id(promotion.owner)
        promotion.rest()
    memory: Value = promotion.whole
    for step in handle.steps:
        memory = step.get(memory)
    if type(memory) is not np.ndarray or owner_of(memory) is not promotion.owner or _axes(memory) != _axes(handle):
        return _copy_for(handle)
    if not handle.flags.writeable:
        (memory := memory.view()).flags.writeable = False
    return memory


def _axes(array: UserArray) -> list[int]:
    """The axes in memory order, from the largest stride to the smallest."""
    strides = order_of(array)
    state.layout_uses += array.ndim > 1
    return sorted(range(array.ndim), key=lambda axis: -strides[axis] if strides else 0)


def _is_fixed_view(handle: TracedArray) -> bool:
    return not any(step.selection and step.selection.picks for step in handle.steps)


def _copy_for(view: TracedArray) -> np.ndarray:
    """A promoted copy of a view that no plain array can match: it is at a traced offset, or in another memory order.

    The copy and the view are aliases, so a write to either poisons the other.
    """
    axes = _axes(view)
    copy = TracedArray(view.value.transpose(axes))
    copy.scalar = False
    copy.storage.pair(view.storage)
    (memory := memory_for(copy).transpose(np.argsort(axes))).flags.writeable = view.flags.writeable
    return memory


def is_promotable(array: np.ndarray) -> bool:
    """Whether the array is numeric and densely laid out, and shares no memory in a way that ``owner_of`` misses."""
    owner = owner_of(array)
    if owner.base is not None and any(is_any_plain(x) or isinstance(x, _LENDERS) for x in heap.reach([owner.base])):
        return False
    return dtype_kind(owner.dtype) in "biufc" and owner.dtype.isnative and in_memory_order(owner).flags.c_contiguous


def is_awake(array: np.ndarray) -> bool:
    promotion = local.now.promotions.get(id(owner_of(array)))
    return promotion is not None and promotion.is_awake


def read(array: np.ndarray, at: object = ...) -> UserArray:
    """The array to read from: the matching view of the handle if its promotion is awake, and otherwise itself."""
    now, owner = local.now, array if array.base is None else owner_of(array)
    if local.reads:
        local.reads.read_array(array, at)
    promotion = now.promotions.get(id(owner))
    if promotion is None or not promotion.is_awake:
        return array
    if type(array) is not np.ndarray and has_own_arithmetic(array):
        raise refuse(f"passes on a {type(array).__name__} that holds traced values, where only its numbers would count")
    return promotion.view(array)


def _in_use(owner: np.ndarray) -> Promotion | None:
    """The promotion of this memory, or None if it rests and no view or alias needs it."""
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


def handle_of(array: np.ndarray) -> UserArray:
    """Promote the array and return its handle, which accepts traced indices and values, and shares its writes."""
    owner = owner_of(array)
    if local.reads:
        local.reads.read_array(array)
    promotion = local.now.promotions.get(id(owner)) or _promote(owner)
    promotion.refresh()
    return promotion.view(array)


def written(array: np.ndarray, traced: bool, at: object = ...) -> UserArray:
    """The array to write to: itself, or its handle. ``traced`` says whether the index or the new values are traced."""
    now, owner = local.now, array if array.base is None else owner_of(array)
    if local.reads:
        local.reads.will_write_array(array)
    if local.transaction and getattr(array.flags, "writeable", True):
        local.transaction.note_write(owner, array, ... if now.regions else at)
    if now.ledger and is_older(owner, now.ledger_level) and getattr(array.flags, "writeable", True):
        now.ledger.changes.keep_part(owner, array, at)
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
    """Call this after writing to the result of ``written``."""
    if promotion := local.now.promotions.get(id(owner_of(array))):
        promotion.rest()


def is_traced_array(x: object) -> bool:
    return type(x) is TracedArray and (is_traced(x.storage.value) or bool(x.steps and is_traced(x.value)))


def is_unknown_array(x: object) -> bool:
    """Whether ``x`` is a handle without concrete numbers, as under jit or vmap."""
    return type(x) is TracedArray and not (is_concrete(x.storage.value) and (not x.steps or is_concrete(x.value)))
