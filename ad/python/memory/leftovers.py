"""Finds the handles that a transform has left in outer objects, and replaces them."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from flatgrad.ad import labelled
from flatgrad.ad.core import Tracer, heap, tree
from flatgrad.ad.core.history import is_differentiated
from flatgrad.ad.core.libraries import Author, author
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python.memory.promotion import is_awake, read
from flatgrad.ad.python.memory.slots import (
    AllEntries,
    Appended,
    Attribute,
    Entry,
    Items,
    Location,
    Members,
    Variable,
    locations,
)
from flatgrad.ad.python.memory.standins import Digest, Rows, StandIn, TaggedUnion
from flatgrad.ad.python.memory.views import is_subclass, plain_view

_SINGLE = (Variable, Entry, Attribute)


class HandleReplacer:
    """A walk that substitutes ``replace(handle)`` for each handle that it reaches."""

    def __init__(self, replace: Callable[[TracedArray], object]) -> None:
        self.replace = replace
        self._done: dict[int, tuple[object, object]] = {}
        self.unions: list[TaggedUnion] = []
        self._todo: list[object] = []

    def run(self, slots: Iterable[tuple[Location, object]], things: Iterable[object] = ()) -> None:
        """Walk from ``slots`` and ``things``. Each slot is paired with its old contents, or a list with its old
        length."""
        for slot, before in slots:
            if type(slot) is Appended:
                items: Any = slot.owner
                for k in range(before, len(items)):  # type: ignore[call-overload]
                    if (new := self.replaced(items[k])) is not items[k]:
                        items[k] = new
            else:
                self._fill(slot)
        self._todo += things
        while self._todo:
            self._visit(self._todo.pop())

    def visited(self) -> list[object]:
        return [x for x, _ in self._done.values()]

    def _fill(self, slot: Location) -> None:
        if isinstance(slot, _SINGLE):
            self.replaced(slot.name)  # a key may itself hold handles
            if (new := self.replaced(held := slot.get())) is not held:
                slot.put(new)
        elif isinstance(slot, Items | AllEntries):
            old: Any = slot.get()
            if not heap.ATOMS.issuperset(map(type, old)) and not slot.holds(items := list(map(self.replaced, old))):
                slot.put(items)
        elif isinstance(slot.owner, set) and type(slot) is Members:
            members = list(set.__iter__(slot.owner))
            if not all(map(operator.is_, members, new := list(map(self.replaced, members)))):
                slot.put(new)

    def _visit(self, x: Any) -> None:
        if is_subclass(x):
            self._todo += [plain_view(x), *([vars(x)] if type(x).__dictoffset__ else [])]
        elif type(x) is np.ndarray and is_awake(x):
            self.replace(read(x))  # type: ignore[arg-type]
        elif isinstance(x, np.ndarray):
            for index in np.ndindex(x.shape) if x.dtype == object and x.flags.writeable else ():
                x[index] = self.replaced(x[index])
        elif labelled.holds_traced(x):
            labelled.tables.replace_arrays(x if labelled.is_table(x) else x.obj, self.replaced)
        elif type(x) is FunctionType:
            for cell in x.__closure__ or ():
                self.replaced(cell)
            if (defaults := self.replaced(x.__defaults__)) is not x.__defaults__:
                x.__defaults__ = defaults
        elif type(x) is MethodType:
            self.replaced(x.__self__)
        elif type(x) is functools.partial:
            x.__setstate__((self.replaced(x.func), self.replaced(x.args), x.keywords, vars(x) or None))  # type: ignore[attr-defined]
            self.replaced(x.keywords)
        elif author(type(x).__module__) is Author.FLATGRAD:
            if type(x).__dictoffset__ and not callable(x):
                self._fill(AllEntries(vars(x), x))
        elif not isinstance(x, type):
            for slot in locations(x):
                self._fill(slot)

    def replaced(self, x: Any) -> Any:
        if type(x) is Rows:
            return x if (prefix := self.replaced(x.prefix)) is x.prefix else dataclasses.replace(x, prefix=prefix)
        if type(x) is TaggedUnion:
            self.unions.append(x)
            x.options = list(map(self.replaced, x.options))
            return x if isinstance(x.index, Tracer) else x.options[int(x.index)]
        if type(x) is Digest and not any(map(is_differentiated, x.living())):
            return x.plain
        if type(x) in heap.ATOMS or (isinstance(x, StandIn) and not tree.kind_of(type(x))):
            return x
        if id(x) not in self._done:
            self._done[id(x)] = x, x
            self._done[id(x)] = x, self._new(x)
        return self._done[id(x)][1]

    def _new(self, x: Any) -> object:
        if type(x) is TracedArray:
            return self.replace(x)
        if isinstance(x, tuple) or type(x) is frozenset:
            items, new = list(map(self.replaced, x)), tuple.__new__ if isinstance(x, tuple) else frozenset.__new__
            return x if all(a is b for a, b in zip(items, x, strict=True)) else new(type(x), items)  # type: ignore[type-var]
        if author(type(x).__module__) is Author.FLATGRAD and (kind := tree.kind_of(type(x))):
            children, meta = kind.flatten(x)
            items = list(map(self.replaced, children := list(children)))
            return x if all(a is b for a, b in zip(items, children, strict=True)) else kind.unflatten(meta, items)
        self._todo += [] if heap.is_leaf(x) else [x]
        return x


def handles_in(slots: Iterable[tuple[Location, object]], things: Iterable[object] = ()) -> Iterator[TracedArray]:
    found: list[TracedArray] = []
    HandleReplacer(lambda array: found.append(array) or array).run(slots, things)  # type: ignore[func-returns-value]
    return iter(found)
