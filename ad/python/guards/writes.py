"""What a call leaves behind, as code that runs after the compiled function: its writes, and its result.

An outer object is referred to by its source. One that the function has made is made again on every call.
"""

import copy
import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from flatgrad.ad.core import heap, refuse, tree, untraced
from flatgrad.ad.core.device import is_cupy, to_cpu
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.types import Value
from flatgrad.ad.numpy.boundary import is_array, is_weak_leaf, to_user, to_value
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.extents.lengths import as_value, bound, has_bound
from flatgrad.ad.numpy.handle import Hop, TracedArray
from flatgrad.ad.numpy.series import TracedSeries
from flatgrad.ad.primitives.draws import Generator, set_words, words_of
from flatgrad.ad.primitives.effects import Guard, Miss
from flatgrad.ad.python import access
from flatgrad.ad.python.guards.arrays import are_apart, contents
from flatgrad.ad.python.guards.reads import Reads
from flatgrad.ad.python.guards.script import Script, as_tuple
from flatgrad.ad.python.guards.sources import Provenance, is_followed, is_number
from flatgrad.ad.python.memory import lists, promotion, streams
from flatgrad.ad.python.memory.abstract import known_items
from flatgrad.ad.python.memory.exposure import chosen
from flatgrad.ad.python.memory.regions import will_write
from flatgrad.ad.python.memory.session import is_older, local
from flatgrad.ad.python.memory.slots import (
    GENERATORS,
    UNBOUND,
    AllEntries,
    Attribute,
    Entry,
    ErrorHandling,
    Items,
    Location,
    Members,
    Variable,
    locations,
)
from flatgrad.ad.python.memory.standins import Rows, StandIn, TaggedUnion, rows_of
from flatgrad.ad.python.memory.text import Text
from flatgrad.ad.python.memory.unhooked import reaches_traced
from flatgrad.ad.python.memory.views import is_any_plain, is_plain

_SHARED = Guard(lambda member: TraceError(f"{user_line()}: another thread draws from the same generator"), Miss(()))


def _store(array: Any, new: Any) -> None:
    if new is not array:
        array[...] = new if is_cupy(array) or not is_cupy(new) else new.get()


def _put(slot: Location, value: object) -> None:
    will_write(slot)
    slot.put(value)


def _extend(items: list[object], more: Sequence[object]) -> None:
    local.now.ledger and local.now.ledger.will_append(items)
    will_write(Items(items)) if local.transaction else None
    items.extend(more)


def _advance(generator: Generator, before: np.ndarray, after: Any) -> None:
    """Two threads must not get the same numbers."""
    streams.will_draw(generator)
    if words_of(generator).tobytes() != before.tobytes():
        raise _SHARED(())
    set_words(generator, after.get() if is_cupy(after) else after)


def _viewed(array: Any, steps: Sequence[Hop]) -> object:
    return functools.reduce(lambda whole, step: step.get(whole), steps, array)


def _listed(rows: Rows, prefix: tuple[object, ...], count: int, start: int | None, *buffers: Any) -> list[object]:
    with untraced():
        return known_items(dataclasses.replace(rows, prefix=prefix, count=count, start=start, buffers=to_cpu(buffers)))


def _cut(padded: Any, *lengths: int) -> object:
    return padded[tuple(map(slice, lengths))].copy()


def _function(code: Any, scope: Any, about: dict[str, Any], defaults: Any, keywords: Any, *cells: CellType) -> object:
    made = FunctionType(code, scope, None, defaults, cells)
    made.__kwdefaults__, made.__qualname__ = keywords, about["__qualname__"]
    return made


def _blank(x: Any) -> Callable[[], object] | None:
    """How to make an object like this one that holds nothing yet."""
    kind = type(x)
    if kind in (list, dict, set, CellType):
        return kind
    if kind is deque:
        return functools.partial(deque, (), x.maxlen)
    if not is_followed(x) or isinstance(x, (FunctionType, bytearray, *GENERATORS)):
        return None
    if hasattr(x, "default_factory"):
        return functools.partial(kind, x.default_factory)
    maker: Any = next(base for base in kind.__mro__ if type(vars(base).get("__new__")) is type(len))
    return functools.partial(maker.__new__, kind)


class Writes:
    """``arguments`` has, for each traced argument, its handle in the trace, the value that it began with, and the
    caller's array. The code gets the outer objects ``e``, the outputs ``o`` and the arguments ``a``."""

    def __init__(self, reads: Reads, arguments: Sequence[tuple[Any, Value, object]], donated: Sequence[bool]) -> None:
        self.reads, self.script = reads, Script("wk")
        self.outputs: list[Value] = []
        self.environment: list[str] = []  # the variables of the checks that the code needs
        self.overwrites: dict[int, int] = {}  # the outputs that are the new contents of an input
        self.has_writes = False
        self.ports: dict[int, int] = {}  # the output that each array among the results is, by its id
        self._texts: dict[int, tuple[object, str]] = {}
        self._homes: dict[int, str] = {}  # for the storage of each input, the array that it stands for
        self._kept: set[int] = set()  # those of the storages that are written, or stored somewhere
        self._advance_generators()
        self._write_arrays(arguments, donated)
        self._write_places()

    def keeps(self, x: object) -> bool:
        """Whether an object is stored in an outer one."""
        return id(x) in self._texts

    def _call(self, function: object, *arguments: str) -> str:
        return f"{self.script.constant(function)}({', '.join(arguments)})"

    def _outer(self, source: Provenance) -> str:
        if source.text[0] == "c" and source.text.isidentifier():
            return self.script.constant(source.thing)
        return self._variable(self.reads.named(source).text)

    def _variable(self, name: str) -> str:
        self.environment += [] if name in self.environment else [name]
        return f"e[{self.environment.index(name)}]"

    def _output(self, value: Value, weak: bool = False) -> str:
        self.outputs.append(to_value(value))
        own = f"o[{len(self.outputs) - 1}]"
        if self.reads.is_nested:
            return self._call(to_user, own, str(weak))
        return own if value.shape else f"{own}.item()" if weak else f"{own}[()]"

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

        def write(home: str, value: Value, place: int | None) -> None:
            self._do(self._call(store, home, self._output(value)))
            self.overwrites.update({} if place is None else {len(self.outputs) - 1: place})

        for k, (handle, start, array) in enumerate(arguments):
            if (
                type(handle) is TracedArray
                and start.shape
                and not donated[k]
                and (is_any_plain(array) or type(array) is TracedArray)
            ):
                self._homes[id(handle.storage)] = f"a[{k}]"
                arrays.append((f"a[{k}]", array, is_written := handle.storage.value is not start))
                if is_written:
                    self._kept.add(id(handle.storage))
                    write(f"a[{k}]", handle.storage.value, k)
        for held in reads.all_held():
            plain, is_written = held.array, held.is_written
            if held.handle is not None and held.is_substituted:
                self._homes[id(held.handle.storage)] = self._outer(held.source)
            if held.handle is not None and is_written:
                self._kept.add(id(held.handle.storage))
                write(self._outer(held.source), held.handle.storage.value, len(arguments) + held.number)
            elif held.saved is not None and (held.is_plainly_written or self._was_changed(held)):
                if plain.dtype.kind not in "biufc":
                    raise refuse(f"writes to an outer array of {plain.dtype}")
                write(self._outer(held.source), to_value(promotion.read(plain)), None)
                held.is_plainly_written = True
            if not held.is_part:
                arrays.append((held.source.text, plain, is_written or held.is_plainly_written))
        self._require_apart(arrays)

    def _was_changed(self, held: Any) -> bool:
        return contents(held.array) != (held.saved if type(held.saved) is bytes else contents(held.saved))

    def _require_apart(self, arrays: list[tuple[str, Any, bool]]) -> None:
        if any(flag for _, _, flag in arrays):
            written, others = ([own for own in arrays if own[2] is flag] for flag in (True, False))
            if not are_apart([own[1] for own in written], [own[1] for own in others]):
                raise OverlapError(f"{user_line()} writes to an array that is read-only, or that overlaps another")
            texts = [as_tuple(own[0] for own in some) for some in (written, others)]
            self.reads.require(f"{self.reads.script.constant(are_apart)}({', '.join(texts)})")

    def _write_places(self) -> None:
        reads, stores = self.reads, []
        for key, slot in list(reads.written.items()):
            known, before = reads.slots.get(key), reads.journal[key][1]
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
        is_plain_store = not reads.is_nested and held is not UNBOUND and type(held) is not TaggedUnion
        if is_plain_store and type(slot) is Variable:
            return f"{owner}.cell_contents = {value}"
        if is_plain_store and type(slot) is Entry and type(slot.owner) is dict:
            return f"{owner}[{self.script.constant(slot.name)}] = {value}"
        if is_plain_store and type(slot) is Attribute and not slot.member and type(slot.namespace) is dict:
            return f"{owner}.__dict__[{self.script.constant(slot.name)}] = {value}"
        return self._call(_put, self._slot(slot, owner), value)

    def _slot(self, slot: Location, owner: str) -> str:
        if type(slot) is AllEntries:
            return self._call(AllEntries, owner if slot.entries is slot.owner else f"vars({owner})")
        return self._call(type(slot), owner, self.script.constant(slot.name))

    def _contents(self, slot: Location) -> str:
        if type(slot) is Items:
            return self._sequence(slot.owner)
        held: Any = slot.get()
        if type(slot) is AllEntries or (isinstance(held, set) and type(slot) is Members):
            return self._call(type(held), as_tuple(map(self.text_of, held)))
        return self.script.constant(held) if type(slot) is Members else self.text_of(held)

    def _sequence(self, items: Any) -> str:
        """A list of these items."""
        rows = lists.usable_rows(items)
        if rows is None or self.reads.is_nested:
            found: Any = Items(lists.expand(items)).get()
            if all(map(is_number, found)):
                return f"list({self.script.constant(found)})"
            return f"[{', '.join(map(self.text_of, found))}]"
        ends = ["None" if n is None else self._output(as_value(n), True) for n in (rows.count, rows.start)]
        blank = self.script.constant(dataclasses.replace(rows, buffers=(), count=0, start=None, prefix=(), guard=None))  # type: ignore[arg-type]
        return self._call(
            _listed, blank, as_tuple(map(self.text_of, rows.prefix)), *ends, *map(self._output, rows.buffers)
        )

    def text_of(self, x: Any) -> str:
        """An expression for what a later call has in place of this object."""
        if is_number(x) or x is UNBOUND:
            return self.script.constant(x)
        if id(x) not in self._texts:
            if source := self.reads.stand_ins.get(id(x)) or self.reads.source_of(x):
                self._kept.update([id(x.storage)] if type(x) is TracedArray else [])
                text = self._outer(source)
            else:
                text = self._made(x)
            self._texts[id(x)] = x, text if text.isidentifier() else self.script.assign(text)
        return self._texts[id(x)][1]

    def _array(self, x: Any) -> str:
        if type(x) is TracedArray and not x.scalar and (home := self._homes.get(id(x.storage))):
            self._kept.add(id(x.storage))
            if x.steps and self.reads.is_nested:
                raise refuse("keeps a view of an array from outside the function")
            return self._call(_viewed, home, self.script.constant(x.steps)) if x.steps else home
        if type(x) is TracedArray and x.steps and not self.reads.is_nested and not x.scalar:
            if whole := next((own for own, _ in self._texts.values() if _is_whole_of(own, x)), None):
                return self._call(_viewed, self.text_of(whole), self.script.constant(x.steps))
        if is_any_plain(x) and self.reads.is_outer_array(x):
            self.reads.pin_array(x)
            return self.script.constant(x)
        self.ports[id(x)] = len(self.outputs)
        return self._output(to_value(promotion.read(x) if is_plain(x) else x), is_weak_leaf(x))

    def _made(self, x: Any) -> str:
        kind, constant = type(x), self.script.constant
        if is_array(x) and (kind is TracedArray or is_plain(x)):
            return self._array(x)
        if kind is RunTimeArray:
            if self.reads.is_nested or not all(map(has_bound, x.moving)):
                return self.text_of(x.specialised("returns"))
            lengths = [self._output(as_value(n), True) for n in x.lengths]
            return self._call(_cut, self._output(x.padded(tuple(map(bound, x.lengths)))), *lengths)
        if kind is TaggedUnion:
            if self.reads.is_nested:
                return self.text_of(chosen(x))
            return f"{as_tuple(map(self.text_of, x.options))}[{self._output(x.index, True)}]"
        if kind is Text and not self.reads.is_nested:
            return self._call(x.later, *map(self.text_of, x.parts))
        if isinstance(x, StandIn):
            x.refuse()
        if isinstance(x, tuple):
            items = as_tuple(map(self.text_of, tuple.__iter__(x)))
            return items if kind is tuple else self._call(tuple.__new__, constant(kind), items)
        if kind is MethodType:
            return self._call(MethodType, self.text_of(x.__func__), self.text_of(x.__self__))
        if kind is functools.partial:
            return f"{constant(kind)}({self.text_of(x.func)}, *{self.text_of(x.args)}, **{self.text_of(x.keywords)})"
        if kind is FunctionType and x.__closure__ and is_followed(x):
            parts = map(self.text_of, (x.__defaults__, x.__kwdefaults__, *x.__closure__))
            return self._call(
                _function, *map(constant, (x.__code__, x.__globals__, {"__qualname__": x.__qualname__})), *parts
            )
        if blank := _blank(x):
            return self._filled(x, blank)
        if (own := tree.kind_of(kind)) is not None:
            children, meta = own.flatten(x)
            return self._call(own.unflatten, constant(meta), f"[{', '.join(map(self.text_of, children))}]")
        return self._of_library(x)

    def _filled(self, x: Any, blank: Callable[[], object]) -> str:
        name = self.script.assign(self._call(blank))
        self._texts[id(x)] = x, name
        for slot in locations(x):
            if (held := self._contents(slot)) and type(x) is list:
                self.script.lines.append(f"{name} += {held}")
            else:
                self.script.lines.append(f"{self._slot(slot, name)}.put({held})")
        return name

    def _of_library(self, x: Any) -> str:
        """An object that cannot be taken apart. Each call gets a copy, if it has any state."""
        if isinstance(x, GENERATORS) and streams.find(x):
            raise refuse("keeps a generator that it has made, and whose draws are compiled")
        if heap.is_code(x) or heap.is_leaf(x) or isinstance(x, ModuleType):
            return self.script.constant(x)
        if reaches_traced([x]):
            raise refuse(f"keeps or returns a {type(x).__name__} that holds traced values")
        parts = list(heap.reach([x], heap.is_code))
        if is_older(x, self.reads.stage.level) or any(
            self.reads.source_of(own) for own in parts if is_any_plain(own) or is_followed(own)
        ):
            return self.script.constant(x)
        try:
            return self._call(copy.deepcopy, self.script.constant(copy.deepcopy(x)))
        except Exception:  # such as a generator function's, or a lock
            raise refuse(f"keeps or returns a {type(x).__name__}, which cannot be made again on each call") from None

    def results(self, result: object) -> tuple[tree.Structure, list[str], list[int | None]]:
        """The structure of a result, and for each leaf its text and the output that it is, if it is just that."""
        leaves, structure = tree.flatten(result, self._is_leaf)
        leaves = [leaf.data if type(leaf) is TracedSeries else leaf for leaf in leaves]
        texts = list(map(self._result, leaves))
        return structure, texts, [self.ports.get(id(leaf)) for leaf in leaves]

    def _is_leaf(self, node: object) -> bool:
        """Whether a container is more than its items: it has been changed or stored, or its length is traced."""
        reads = self.reads
        is_changed = any(slot.owner is node for slot in reads.written.values()) or id(node) in reads.tails
        if is_changed or id(node) in self._texts or isinstance(node, StandIn) or rows_of(node):
            return True
        reads.open(node)
        return False

    def _result(self, leaf: Any) -> str:
        """An array that the function only reads comes back as a copy."""
        if type(leaf) is TaggedUnion and not self.reads.is_nested:
            return f"{as_tuple(map(self._result, leaf.options))}[{self._output(leaf.index, True)}]"
        is_traced_array = type(leaf) is TracedArray
        if is_array(leaf) and id(leaf) not in self._texts and not (is_traced_array and id(leaf.storage) in self._kept):
            self.reads.look([leaf])
            self.ports[id(leaf)] = len(self.outputs)
            text = self._output(to_value(promotion.read(leaf) if is_plain(leaf) else leaf), is_weak_leaf(leaf))
            self._texts[id(leaf)] = leaf, self.script.assign(text)
        return self._texts[id(leaf)][1] if id(leaf) in self._texts else self.text_of(leaf)


class OverlapError(TraceError):
    """It holds for the arrays of the present call alone."""


def _is_whole_of(whole: object, view: TracedArray) -> bool:
    return type(whole) is TracedArray and whole.storage is view.storage and not whole.steps
