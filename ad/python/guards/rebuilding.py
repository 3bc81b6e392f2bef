"""Generates code that reproduces, on each later call, an object that the traced call stored or returned.

An outer object is found through its provenance. An object that the function created is created again on every call.
"""

import copy
import dataclasses
import functools
from collections import deque
from collections.abc import Callable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, cast

import numpy as np

from flatgrad.ad import labelled
from flatgrad.ad.core import ArrayType, Tracer, heap, refuse, tree, type_of, untraced, zeros
from flatgrad.ad.core.device import to_cpu
from flatgrad.ad.core.types import Value
from flatgrad.ad.numpy.boundary import is_array, is_weak_leaf, to_user, to_value
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.extents.lengths import as_value, bound, has_bound
from flatgrad.ad.numpy.handle import Storage, TracedArray
from flatgrad.ad.primitives.indexing import as_index
from flatgrad.ad.python.guards.identities import Identities, memory_of
from flatgrad.ad.python.guards.provenance import Provenance, is_followed, is_number
from flatgrad.ad.python.guards.reads import Reads
from flatgrad.ad.python.guards.script import Script, as_tuple
from flatgrad.ad.python.memory import instances, lists, promotion, streams
from flatgrad.ad.python.memory.abstract import known_items
from flatgrad.ad.python.memory.aliases import known_storage
from flatgrad.ad.python.memory.exposure import chosen, current
from flatgrad.ad.python.memory.mutation import is_traced_data
from flatgrad.ad.python.memory.regions import DEFAULTED
from flatgrad.ad.python.memory.session import is_older, local
from flatgrad.ad.python.memory.slots import GENERATORS, UNBOUND, AllEntries, Items, Location, Members, locations
from flatgrad.ad.python.memory.standins import Rows, StandIn, TaggedUnion
from flatgrad.ad.python.memory.text import Text
from flatgrad.ad.python.memory.unhooked import reaches_traced
from flatgrad.ad.python.memory.views import is_any_plain, is_plain, is_subclass


def _listed(rows: Rows, prefix: tuple[object, ...], count: int, start: int | None, *buffers: Any) -> list[object]:
    with untraced():
        return known_items(dataclasses.replace(rows, prefix=prefix, count=count, start=start, buffers=to_cpu(buffers)))


def _cut(padded: Any, *lengths: int) -> object:
    return padded[tuple(map(slice, lengths))].copy()


def _blank(x: Any) -> Callable[[], object] | None:
    """A constructor of an empty object like ``x``, or None if it cannot be rebuilt by filling its slots."""
    kind = cast(Any, type(x))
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


def _function(like: FunctionType, defaults: Any, keywords: Any, attributes: Any, *cells: CellType) -> object:
    made = FunctionType(like.__code__, like.__globals__, None, defaults, cells)
    made.__kwdefaults__ = keywords
    functools.update_wrapper(made, like, updated=()).__dict__ = attributes
    return made


class Rebuilding:
    """The generated code gets the outer objects ``e``, the graph's outputs ``o`` and the argument arrays ``a``."""

    def __init__(self, reads: Reads) -> None:
        self.reads, self.script = reads, Script("wk")
        self.outputs: list[Value] = []
        self.environment: list[str] = []  # the guard variables that the code needs, in the order of ``e``
        self.ports: dict[int, int] = {}  # the output that each result array is, by its id
        self._texts: dict[int, tuple[object, str]] = {}
        self._homes: dict[int, str] = {}  # for a storage, an expression for the array that it stands for
        self.is_storing = True  # False once the stores are done and the result is being built
        self.identities = Identities(reads)

    @property
    def has_copies(self) -> bool:
        return self.identities.has_copies

    def keeps(self, x: object) -> bool:
        """Whether this object is stored in an outer one."""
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
        """An expression for a list of these items."""
        rows = lists.usable_rows(items)
        if rows is None or self.reads.is_nested:
            found: Any = Items(lists.expand(items)).get()
            if all(map(is_number, found)):
                return f"list({self.script.constant(found)})"
            return f"[{', '.join(map(self.text_of, found))}]"
        ends = ["None" if n is None else self._output(as_value(n), True) for n in (rows.count, rows.start)]
        blank = self.script.constant(dataclasses.replace(rows, buffers=(), count=0, start=None, prefix=(), guard=None))  # type: ignore[arg-type]
        text = self._call(
            _listed, blank, as_tuple(map(self.text_of, rows.prefix)), *ends, *map(self._output, rows.buffers)
        )
        self.identities.check_copy(rows.guard, self.is_storing)
        return text

    def text_of(self, x: Any) -> str:
        """An expression that gives this object's counterpart on a later call."""
        if is_number(x) or x is UNBOUND:
            return self.script.constant(x)
        if id(x) not in self._texts:
            if source := self.reads.stand_ins.get(id(x)) or self.reads.source_of(x):
                self.identities.kept.update([id(x.storage)] if type(x) is TracedArray else [])
                text = self._outer(source)
            else:
                text = self._made(x)
            self._texts[id(x)] = x, text if text.isidentifier() else self.script.assign(text)
        return self._texts[id(x)][1]

    def _array(self, x: Any) -> str:
        if is_any_plain(x) and self.reads.is_outer_array(x):
            self.reads.pin_array(x)
            return f"{self.script.constant(x)}.view()"
        is_shared = id(memory_of(x)) in self.identities.shared and not self.reads.is_nested
        is_shared &= type(x) is not TracedArray or not self._home(x.storage)
        if is_shared and is_plain(x):
            self.identities.kept.add(id(memory_of(x)))
            x = promotion.handle_of(x)
        if is_shared and id(x.storage) not in self._homes:
            self._homes[id(x.storage)] = self.script.assign(self._output(x.storage.value))
        if type(x) is TracedArray and not x.scalar and (home := self._home(x.storage)):
            self.identities.kept.add(id(x.storage))
            return self._view(home, x)
        self.ports[id(x)] = len(self.outputs)
        text = self._output(to_value(promotion.read(x) if is_plain(x) else x), is_weak_leaf(x))
        if type(x) is TracedArray and x.scalar:
            return text
        self.identities.check_copy(x, self.is_storing)
        return text.removesuffix("[()]")

    def _home(self, storage: Storage | None) -> str | None:
        """An expression for the array that a storage stands for, if there is one."""
        if id(storage) not in self._homes and (outer := self.identities.outer_memory(storage)) is not None:
            self.reads.pin_array(outer)
            return self.script.constant(outer)
        return self._homes.get(id(storage))

    def _view(self, text: str, x: TracedArray) -> str:
        """An expression for the view ``x``, given ``text`` for its whole array. Traced indices become outputs."""
        like: Any = zeros(type_of(x.storage.value)) if x.steps else None
        for step in x.steps:
            if (chosen := step.selection) and chosen.picks:
                parts = [
                    self._output(chosen.picks[axis], True) if axis in chosen.picks else self.script.constant(part)
                    for axis, part in enumerate(as_index(tuple(chosen.region)))
                ]
                text, like = f"{text}[{', '.join(parts)}, ...]", zeros(ArrayType(chosen.shape, like.dtype))
            else:
                text, like = self._call(step.get, text), step.get(like)
            if self.reads.is_nested or isinstance(like, Tracer):
                raise refuse("stores or returns a view of the caller's array that compiled code cannot recreate")
        return text

    def _made(self, x: Any) -> str:
        kind, constant = type(x), self.script.constant
        if is_array(x) and (kind is TracedArray or is_plain(x)):
            return self._array(x)
        if is_subclass(x) and x is not np.ma.masked:
            (numbers, *attributes), names = instances.take_apart(x)
            texts = map(self.text_of, [current(numbers) if promotion.is_awake(x) else numbers, *attributes])
            return self._call(instances.put_together, constant(kind), constant(names), as_tuple(texts))
        if kind is RunTimeArray:
            if self.is_storing and (self._home(known_storage(x)) or id(known_storage(x)) in self.identities.shared):
                raise refuse("stores a view whose length is traced")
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
        if kind is FunctionType and is_followed(x):
            like = functools.update_wrapper(
                FunctionType(x.__code__, x.__globals__, closure=tuple(CellType() for _ in x.__closure__ or ())),
                x,
                updated=(),
            )
            del like.__wrapped__
            parts = map(self.text_of, (x.__defaults__, x.__kwdefaults__, vars(x), *(x.__closure__ or ())))
            return self._call(_function, constant(like), *parts)
        if labelled.is_table(x) and labelled.holds_traced(x):
            self.identities.check_copy(x, self.is_storing)
            columns, layout = labelled.tables.taken_apart(x)
            return self._call(layout.build, as_tuple(self._output(column.value) for column in columns))
        if labelled.is_data_array(x) and is_traced_data(data := current(x.variable._data)):
            return self._call(labelled.xarrays.as_node(x, data).parts[1].build, f"[{self._output(data.value)}]")
        if blank := _blank(x):
            self.identities.check_copy(x, self.is_storing)
            return self._filled(x, blank)
        if (own := tree.kind_of(kind)) is not None:
            children, meta = own.flatten(x)
            return self._call(own.unflatten, constant(meta), f"[{', '.join(map(self.text_of, children))}]")
        return self._of_library(x)

    def _filled(self, x: Any, blank: Callable[[], object]) -> str:
        if self.is_storing and id(x) in local.now.defaulted:
            raise refuse(DEFAULTED)
        name = self.script.assign(self._call(blank))
        self._texts[id(x)] = x, name
        for slot in locations(x):
            if (held := self._contents(slot)) and type(x) is list:
                self.script.lines.append(f"{name} += {held}")
            else:
                self.script.lines.append(f"{self._slot(slot, name)}.put({held})")
        return name

    def _of_library(self, x: Any) -> str:
        """An expression for an object that cannot be flattened. If it has state, each call gets a copy."""
        if isinstance(x, GENERATORS) and streams.find(x):
            raise refuse("stores or returns a random generator that it created, and whose draws are compiled")
        if heap.is_code(x) or heap.is_leaf(x) or isinstance(x, ModuleType):
            return self.script.constant(x)
        if reaches_traced([x]):
            raise refuse(f"stores or returns a {type(x).__name__} that holds traced values")
        # Only its labels can be shared with older objects.
        if labelled.has_labels(x) and not is_older(x, self.reads.stage.level):
            self.reads.look([x], opens=True)
            return f"{self.script.constant(x.copy())}.copy()"
        parts = list(heap.reach([x], heap.is_code))
        if is_older(x, self.reads.stage.level) or any(
            self.reads.source_of(own) for own in parts if is_any_plain(own) or is_followed(own)
        ):
            return self.script.constant(x)
        try:
            return self._call(copy.deepcopy, self.script.constant(copy.deepcopy(x)))
        except Exception:  # such as a generator or a lock
            raise refuse(f"stores or returns a {type(x).__name__}, which cannot be recreated on each call") from None
