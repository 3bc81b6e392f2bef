"""Guards on outer arrays.

An array is either a constant, in which case each call compares the parts that Python has read, or a graph input. It is
an input if it has changed, is written, is on the GPU, or is large and is used only with traced values.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import heap, refuse, type_of
from flatgrad.ad.core.device import is_cupy
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.errors import SourceLine, here
from flatgrad.ad.core.types import Value
from flatgrad.ad.numpy.boundary import is_weak_leaf, order_of
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python.guards.history import Inputs
from flatgrad.ad.python.guards.provenance import Mode, Provenance, Provenances, is_number
from flatgrad.ad.python.memory import promotion
from flatgrad.ad.python.memory.mutation import is_traced_data
from flatgrad.ad.python.memory.views import in_memory_order, is_plain, is_subclass, owner_of, same_view

LARGE = 32_768  # the size in bytes from which comparing an array costs more than knowing its numbers gains
_MOST_PARTS = 32  # the most parts of one array that are compared separately
_MOST_MAPPED = 2**30  # the most bytes of a mapped file that are compared on each call


@dataclasses.dataclass
class OuterArray:
    source: Provenance
    handle: TracedArray | None = None
    start: Value | None = None  # the graph input that is the handle's initial value
    number: int = 0  # the position of that input among the outer inputs
    is_substituted: bool = False  # whether the function sees the handle in place of the array
    is_part: bool = False  # whether the function sees a view of the handle of the memory's owner
    saved: Any = None  # a snapshot of the contents, if they are compared in full
    parts: int = 0  # how many parts are compared separately
    is_plainly_written: bool = False

    @property
    def array(self) -> Any:
        return self.source.thing

    @property
    def is_written(self) -> bool:
        """Whether the array has been written through its handle."""
        return self.handle is not None and self.handle.storage.value is not self.start


def contents(array: Any) -> bytes:
    """The array's bytes. A broadcast axis counts once."""
    if not isinstance(array, np.generic):
        array = array.get() if is_cupy(array) else np.asarray(array)
        array = array[(*(slice(None if step else 1) for step in array.strides), ...)]
    return array.tobytes()


def overlap(a: Any, b: Any) -> bool:
    if is_cupy(a) or is_cupy(b):
        return is_cupy(a) and is_cupy(b) and bool(np.may_share_memory(a, b))
    try:
        return np.may_share_memory(a, b) and np.shares_memory(a, b, max_work=10_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def are_apart(written: Sequence[Any], others: Sequence[Any]) -> bool:
    """Whether the ``written`` arrays are writable, and overlap neither each other nor ``others``."""
    arrays = [*written, *others]
    if TracedArray in map(type, arrays):
        storages = [x.storage if type(x) is TracedArray else owner_of(x) for x in arrays]
        return all(sum(own is other for other in storages) == 1 for own in storages[: len(written)])
    for k, own in enumerate(written):
        if type(own) is np.ndarray and not own.flags.writeable:
            return False
        for other in arrays[k + 1 :]:
            if own is other or (not (own.base is None is other.base) and overlap(own, other)):
                return False
    return True


def _is_traced_like(x: object, form: object) -> bool:
    return type(x) is TracedArray and (type_of(x), is_weak_leaf(x), x.scalar, order_of(x)) == form


class Arrays(Provenances):
    uploads = False  # whether an input from the host would be copied to a device on every call

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.held: dict[int, list[OuterArray]] = {}  # by the id of the array that owns their memory
        self.compared: list[tuple[SourceLine, int]] = []  # the bytes that each line's guards compare, for ``explain``
        self.script.names.update(contents=contents, current=promotion.read, is_awake=promotion.is_awake)

    def all_held(self) -> Iterator[OuterArray]:
        return (held for some in self.held.values() for held in some)

    def acquire_array(self, source: Provenance) -> object:
        array, text, constant = source.thing, source.text, self.script.constant
        if type(array) is TracedArray:
            return self._of_outer_transform(source)
        if self.is_nested and is_subclass(array) and promotion.is_awake(array):
            self.is_single_use = True
            return array
        if self.is_nested and promotion.is_awake(array):
            self.require(f"type({text}) is {constant(type(array))}")
            return self._of_outer_transform(
                self.named(source._replace(thing=promotion.read(array), text=f"current({text})"))
            )
        self.require(
            f"type({text}) is {constant(type(array))} and {text}.shape == {constant(array.shape)} "
            f"and {text}.strides == {constant(array.strides)} and {text}.dtype == {constant(array.dtype)}"
            + f" and not is_awake({text})"
            * self.is_nested
        )
        self.held.setdefault(id(owner_of(array)), []).append(held := OuterArray(source))
        varies = self.history.varies(source.path, array) or source.mode is Mode.VARYING or is_cupy(array)
        if varies and self._may_be_input(held, Inputs.FLOATS):
            held.is_substituted = True
            return (
                self._part_of_owner(held) if source.path in self.history.shared else self._handle(held, Inputs.FLOATS)
            )
        return array

    def _of_outer_transform(self, source: Provenance) -> object:
        array = source.thing
        if self.allowed is Inputs.NONE or not self.is_nested:
            self.is_single_use = True
            return array
        form = type_of(array), is_weak_leaf(array), array.scalar, order_of(array)
        self.require(f"{self.script.constant(_is_traced_like)}({source.text}, {self.script.constant(form)})")
        self.held.setdefault(id(array.storage), []).append(held := OuterArray(source, is_substituted=True))
        return self._handle(held, Inputs.FLOATS)

    def _may_be_input(self, held: OuterArray, needs: Inputs) -> bool:
        array, source = held.array, held.source
        is_free = source.path not in self.history.fixed and needs <= self.allowed
        return is_free and is_plain(array) and dtype_kind(array.dtype) in "biufc" and array.dtype.isnative

    def _handle(self, held: OuterArray, needs: Inputs) -> TracedArray:
        if held.handle is None:
            held.number, held.handle = len(self.inputs), self.new_input(held.source.text, held.array, needs)
            held.handle.scalar = getattr(held.array, "scalar", False)
            held.handle.stride, held.start = order_of(held.array), held.handle.storage.value
        return held.handle

    def _part_of_owner(self, held: OuterArray) -> object:
        owner = owner_of(held.array)
        self.pin(held.array)
        some = self.held[id(owner)]
        if (whole := next((own for own in some if own.source.path == ("memory", id(owner))), None)) is None:
            memory = in_memory_order(owner)
            some.append(
                whole := OuterArray(self.anchor(memory)._replace(path=("memory", id(owner))), is_substituted=True)
            )
        held.is_part = True
        return same_view(held.array, whole.array, self._handle(whole, Inputs.FLOATS))

    def _holding(self, view: Any) -> list[OuterArray]:
        """The outer arrays that a view may have come from."""
        if id(view) in self.older:
            self.source_of(view)
        some = self.held.get(id(owner_of(view)), [])
        return [held for held in some if held.array is view] or [held for held in some if overlap(held.array, view)]

    def is_outer_array(self, view: Any) -> bool:
        return bool(self._holding(view))

    def pin_array(self, view: Any) -> None:
        for held in self._holding(view):
            self.pin(held.array)

    def as_traced_operand(self, view: Any) -> object:
        """The operand to give a traced operation: a large outer array becomes a graph input, and any other stays."""
        if type(view) is not np.ndarray or view.nbytes < LARGE or view.dtype.kind == "b" or self.uploads:
            return view
        held = next(iter(self._holding(view)), None)
        if held is None or held.saved is not None or not self._may_be_input(held, Inputs.ALL):
            return view
        whole = in_memory_order(held.array)
        if not whole.flags.c_contiguous or view.dtype != whole.dtype or not _is_within(view, whole):
            return view
        if held.handle is None:
            text = (
                held.source.text
                if held.array.flags.c_contiguous
                else f"{self.script.constant(in_memory_order)}({held.source.text})"
            )
            held.handle = self.new_input(text, whole, Inputs.ALL)
            held.start = held.handle.storage.value
        return view if held.is_substituted else same_view(view, whole, held.handle)

    def read_array(self, view: Any, at: object = ...) -> None:
        """Guard the elements ``view[at]``, which Python has read."""
        for held in self._holding(view):
            array = held.array
            if held.saved is not None or _is_frozen(array):
                if held.saved is None:
                    self._require_frozen(held)
                continue
            at = ... if is_traced_data(at) else at
            try:
                part = view[at]
            except Exception:  # an invalid index, for which the read itself will raise
                part, at = view, ...
            if (
                held.parts >= _MOST_PARTS
                or 2 * np.size(part) > array.size
                or array.nbytes < 256
                or array.dtype.hasobject
            ):
                self._compare_all(held)
            else:
                self._compare_part(held, view, at, part)

    def _require_frozen(self, held: OuterArray) -> None:
        self.pin(array := held.array)
        self.require(f"not {held.source.text}.flags.writeable")
        self.history.expect(held.source.path, lambda new: new is array and _is_frozen(new))

    def _compare_all(self, held: OuterArray) -> None:
        array, text = held.array, held.source.text
        if isinstance(array, np.memmap) and array.nbytes > _MOST_MAPPED:
            raise refuse("reads a large mapped file, which every call would have to compare; pass a slice of it")
        if array.dtype.hasobject and array.dtype.names:
            raise refuse("reads a structured array with a field of objects")
        saved = contents(array)
        held.saved = array.copy() if array.dtype.hasobject else saved
        is_buffer = type(array) is np.ndarray and array.flags.c_contiguous and array.dtype.kind in "biufc"
        own = self.script.constant(saved)
        for item in heap.parts(array)[1:] if array.dtype.hasobject else ():
            self.older.update({} if is_number(item) else {id(item): item})
            if is_plain(item):  # register it now, since its views have no provenance of their own
                self.source_of(item)
        self.script.constant(held.saved)  # keeps alive the objects whose addresses are compared
        self.require(f"{own}.startswith({text})" if is_buffer else f"contents({text}) == {own}")
        self._expect(held, len(saved), lambda new: contents(new) == saved)

    def _compare_part(self, held: OuterArray, view: Any, at: Any, part: Any) -> None:
        constant, saved, at = self.script.constant, contents(part), _copied(at)
        if view is not held.array:
            self.pin(held.array)
        held.parts += 1
        text = held.source.text if view is held.array else constant(view)
        self.require(f"contents({text}[{constant(at)}]) == {constant(saved)}")
        test = functools.partial(_has_part, None if view is held.array else (held.array, view), at, saved)
        self._expect(held, len(saved), test)

    def _expect(self, held: OuterArray, size: int, test: Callable[[Any], bool]) -> None:
        shape = held.array.shape
        self.history.expect(held.source.path, lambda new: new.shape != shape or test(new))
        self.compared.append((here(), size))

    def will_write_array(self, view: Any) -> None:
        """Prepare for a write to the array's own memory, or to its promotion."""
        for held in self._holding(view):
            if held.saved is None:
                self._compare_all(held)
            held.is_plainly_written = True

    def learn_of_arrays(self) -> bool:
        """Update the history from this trace's writes. Returns whether a retrace would treat any array differently."""
        history, before = self.history, len(self.history.varying) + len(self.history.fixed) + len(self.history.shared)
        for some in self.held.values():
            written = [held for held in some if held.is_written or held.is_plainly_written]
            for held in written:
                if type(held.array) is TracedArray:
                    continue
                others = [own for own in some if own is not held and not own.is_part and overlap(own.array, held.array)]
                paths = [own.source.path for own in (held, *others)]
                if held.is_written and (held.saved is not None or held.parts):
                    history.fixed.update(paths)
                elif all(self._may_be_input(own, Inputs.FLOATS) for own in (held, *others)):
                    history.varying.update(paths)
                    history.shared.update(paths if others and promotion.is_promotable(held.array) else ())
                elif held.is_written or any(own.is_substituted for own in others):
                    history.fixed.update(paths)
            if any(own.is_part and (own.saved is not None or own.parts) for own in some) and written:
                history.fixed.update(own.source.path for own in some)
        return len(history.varying) + len(history.fixed) + len(history.shared) > before


def _is_frozen(array: Any) -> bool:
    """Whether a read-only array is trusted. A small one is still compared, since an older view may be writable."""
    return type(array) is np.ndarray and array.nbytes >= LARGE and array.flags.owndata and not array.flags.writeable


def _is_within(view: np.ndarray, whole: np.ndarray) -> bool:
    (first, last), (start, end) = map(np.lib.array_utils.byte_bounds, (view, whole))
    return start <= first and last <= end


def _copied(index: Any) -> Any:
    if type(index) in (tuple, list):
        return type(index)(map(_copied, index))
    return np.array(index) if hasattr(index, "shape") and index.shape else index


def _has_part(through: tuple[Any, Any] | None, at: object, saved: bytes, array: Any) -> bool:
    if through and through[0] is not array:
        return False
    return contents((through[1] if through else array)[at]) == saved
