"""Generates the code that runs after the compiled function: it replays the call's writes and builds its result."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import refuse, tree
from flatgrad.ad.core.device import is_cupy
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.types import Value
from flatgrad.ad.numpy.boundary import is_array, is_numeric, is_weak_leaf, to_value
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.primitives.draws import Generator, set_words, words_of
from flatgrad.ad.primitives.effects import Guard, Miss
from flatgrad.ad.python import access
from flatgrad.ad.python.guards.arrays import are_apart, contents
from flatgrad.ad.python.guards.identities import memory_of
from flatgrad.ad.python.guards.provenance import is_followed, is_number
from flatgrad.ad.python.guards.reads import Reads
from flatgrad.ad.python.guards.rebuilding import Rebuilding
from flatgrad.ad.python.guards.script import as_tuple
from flatgrad.ad.python.memory import lists, promotion, queues, streams
from flatgrad.ad.python.memory.aliases import LOST_WRITE, has_lost_write
from flatgrad.ad.python.memory.regions import will_write
from flatgrad.ad.python.memory.scalars import is_mixed
from flatgrad.ad.python.memory.session import is_older, local
from flatgrad.ad.python.memory.slots import UNBOUND, Attribute, Entry, ErrorHandling, Location, Variable
from flatgrad.ad.python.memory.standins import StandIn, TaggedUnion, rows_of
from flatgrad.ad.python.memory.views import is_any_plain, is_plain, is_subclass, plain_view

_SHARED = Guard(
    lambda batch_index: TraceError(f"{user_line()}: another thread draws from the same generator"), Miss(())
)


def _store(array: Any, new: Any) -> None:
    if new is not array:
        array[...] = new if is_cupy(array) or not is_cupy(new) else new.get()


def _unless_equal(new: object, old: object) -> object:
    """Keep the old number if its value is unchanged, which preserves a type that depends on the path."""
    return old if old == new else new


def _put(slot: Location, value: object) -> None:
    will_write(slot)
    slot.put(value)


def _extend(items: list[object], more: Sequence[object]) -> None:
    for item in more:
        (lists.append if isinstance(items, list) else queues.push)(items, item)


def _advance(generator: Generator, before: np.ndarray, after: Any) -> None:
    """Store a generator's new state, unless another thread has drawn meanwhile and so got the same numbers."""
    streams.will_draw(generator)
    if words_of(generator).tobytes() != before.tobytes():
        raise _SHARED(())
    set_words(generator, after.get() if is_cupy(after) else after)


class Writes(Rebuilding):
    """``arguments`` has, for each traced argument, its handle, the handle's initial value, and the caller's array."""

    def __init__(
        self, reads: Reads, arguments: Sequence[tuple[Any, Value, object]], donated: Sequence[bool], result: object
    ) -> None:
        super().__init__(reads)
        self.overwrites: dict[int, int] = {}  # for each output that is the new contents of an input, that input
        self.has_writes = False
        self.identities.note_stored(
            [result, *(slot.get() for slot in reads.written.values()), *reads.tails.values()]
            * bool(reads.written or reads.tails)
        )
        self._advance_generators()
        self._write_arrays(arguments, donated)
        self._write_places()
        self.is_storing = False

    def _do(self, line: str) -> None:
        self.script.lines.append(line)
        self.has_writes = True

    def _advance_generators(self) -> None:
        for stream, source, before in self.reads.drawn:
            self._output(stream.words.value)
            self._do(self._call(_advance, self._outer(source), self._variable(before), f"o[{len(self.outputs) - 1}]"))

    def _write_arrays(self, arguments: Sequence[tuple[Any, Value, object]], donated: Sequence[bool]) -> None:
        reads, arrays = self.reads, list[tuple[str, Any, bool]]()
        store = (lambda array, new: access.store_item(array, ..., new)) if reads.is_nested else _store

        promoted = [own.storage for key, own in local.now.promotions.items() if key in reads.held]
        handles = [*(own[0] for own in arguments), *(held.handle for held in reads.all_held())]
        if has_lost_write([*promoted, *(x.storage for x in handles if type(x) is TracedArray)]):
            raise refuse(LOST_WRITE)

        def write(home: str, value: Value, place: int | None) -> None:
            self._do(self._call(store, home, self._output(value)))
            self.overwrites.update({} if place is None else {len(self.outputs) - 1: place})

        for k, (handle, start, array) in enumerate(arguments):
            if (
                type(handle) is TracedArray
                and not handle.scalar
                and not donated[k]
                and (is_any_plain(array) or type(array) is TracedArray)
            ):
                self._homes[id(handle.storage)] = f"a[{k}]"
                arrays.append((f"a[{k}]", array, is_written := handle.storage.value is not start))
                if is_written:
                    self.identities.kept.add(id(handle.storage))
                    write(f"a[{k}]", handle.storage.value, k)
        for held in reads.all_held():
            plain, is_written = held.array, held.is_written
            if held.handle is not None and held.is_substituted:
                self._homes[id(held.handle.storage)] = self._outer(held.source)
            if held.handle is not None and is_written:
                self.identities.kept.add(id(held.handle.storage))
                write(self._outer(held.source), held.handle.storage.value, len(arguments) + held.number)
            elif held.saved is not None and (held.is_plainly_written or self._was_changed(held)):
                held.is_plainly_written = dtype_kind(plain.dtype) in "biufc"
                if held.is_plainly_written:
                    home = self._outer(held.source)
                    home, plain = (
                        (self._call(plain_view, home), plain_view(plain)) if is_subclass(plain) else (home, plain)
                    )
                    write(home, to_value(promotion.read(plain)), None)
                elif self._was_changed(held):
                    raise refuse(f"writes to an outer array of {plain.dtype}")
            if not held.is_part:
                arrays.append((held.source.text, plain, is_written or held.is_plainly_written))
        self._require_apart(arrays)
        self.identities.inputs = set(self._homes)

    def _was_changed(self, held: Any) -> bool:
        return contents(held.array) != (held.saved if type(held.saved) is bytes else contents(held.saved))

    def _require_apart(self, arrays: list[tuple[str, Any, bool]]) -> None:
        if any(flag for _, _, flag in arrays):
            written, others = ([own for own in arrays if own[2] is flag] for flag in (True, False))
            holds = are_apart([own[1] for own in written], [own[1] for own in others])
            texts = [as_tuple(own[0] for own in some) for some in (written, others)]
            self.reads.require(f"{self.reads.script.constant(are_apart)}({', '.join(texts)}) is {holds}")
            if not holds:
                raise TraceError("it writes to an array that is read-only, or that overlaps another")

    def _write_places(self) -> None:
        reads, stores = self.reads, []
        for key, slot in list(reads.written.items()):
            known, before = reads.slots.get(key), reads.unwritten[key]
            if known and known.source and known.substitute is slot.get():
                continue
            if known is None and slot.holds(before):
                continue
            stores.append(self._stored(slot))
        for key, tail in reads.tails.items():
            owner, items = self._outer(reads.sources[key]), self._sequence(tail)
            stores.append(self._call(_extend, owner, items) if reads.is_nested else f"{owner}.extend({items})")
        for line in stores:
            self._do(line)

    def _stored(self, slot: Location) -> str:
        reads, held = self.reads, slot.get()
        if type(slot) is ErrorHandling:
            return self._call(_put, self.script.constant(slot), self.script.constant(held))
        source = reads.source_of(slot.owner)
        assert source is not None
        if type(slot) is Entry and not is_number(slot.name) and not is_older(slot.name, reads.stage.level):
            reads.is_single_use = True
        value, owner = self._contents(slot), self._outer(source)
        known = reads.slots.get(slot.key)
        if known and known.source and is_numeric(known.original) and is_mixed(held) and not reads.is_nested:
            value = self._call(_unless_equal, value, self._outer(known.source))
        is_plain_store = not reads.is_nested and held is not UNBOUND and type(held) is not TaggedUnion
        if is_plain_store and type(slot) is Variable:
            return f"{owner}.cell_contents = {value}"
        if is_plain_store and type(slot) is Entry and type(slot.owner) is dict:
            return f"{owner}[{self.script.constant(slot.name)}] = {value}"
        if is_plain_store and type(slot) is Attribute and not slot.member and type(slot.namespace) is dict:
            return f"{owner}.__dict__[{self.script.constant(slot.name)}] = {value}"
        return self._call(_put, self._slot(slot, owner), value)

    def results(self, result: object) -> tuple[tree.Structure, list[str], list[int | None]]:
        """A result's tree structure, an expression for each leaf, and the output's number for leaves that are
        outputs."""
        leaves, structure = tree.flatten(result, self._is_leaf)
        texts = list(map(self._result, leaves))
        return structure, texts, [self.ports.get(id(leaf)) for leaf in leaves]

    def _is_leaf(self, node: object) -> bool:
        """Whether a container must be built whole: it is mutated state, it is stored, or its length is traced."""
        reads = self.reads
        is_state = self.has_writes and is_followed(node) and reads.source_of(node) is not None
        if is_state or id(node) in self._texts or isinstance(node, StandIn) or rows_of(node):
            return True
        reads.open(node)
        return False

    def _result(self, leaf: Any) -> str:
        """An expression for one leaf of the result. An array that the function only reads is returned as a copy."""
        if type(leaf) is TaggedUnion and not self.reads.is_nested:
            return f"{as_tuple(map(self._result, leaf.options))}[{self._output(leaf.index, True)}]"
        if is_subclass(leaf):
            return self.text_of(leaf)
        is_state = (is_plain(leaf) or type(leaf) is TracedArray) and id(memory_of(leaf)) in self.identities.kept
        if is_array(leaf) and id(leaf) not in self._texts and not is_state:
            self.reads.look([leaf])
            self.ports[id(leaf)] = len(self.outputs)
            text = self._output(to_value(promotion.read(leaf) if is_plain(leaf) else leaf), is_weak_leaf(leaf))
            self._texts[id(leaf)] = leaf, self.script.assign(text)
        return self._texts[id(leaf)][1] if id(leaf) in self._texts else self.text_of(leaf)
