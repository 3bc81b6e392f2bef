"""Facts about Python's heap, of the form "this place holds that object", which watch.c checks in nanoseconds."""

import ctypes
import enum
import functools
import gc
from collections.abc import Callable
from types import CellType, FunctionType, MappingProxyType
from typing import Any

import numpy as np

from flatgrad.ad.compiler.cpu.runtime import executable

_WORD = ctypes.sizeof(ctypes.c_void_p)


class _FactKind(enum.IntEnum):
    POINTER, DICT_SIZE, DICT_ENTRY, DICT_ITEM, NO_ENTRY, LIST_SIZE, LIST_ITEM, NAMESPACE = range(8)


def _offset(sample: object, held: object) -> int:
    """Where objects like the sample keep the pointer to what it holds, or -1 if they keep it in another form."""
    words = list((ctypes.c_size_t * (type(sample).__basicsize__ // _WORD)).from_address(id(sample)))
    return _WORD * words.index(id(held)) if id(held) in words else -1


@functools.cache
def _offsets() -> tuple[int, int, int]:
    """Of a cell's contents, and of a function's code and defaults."""
    function = FunctionType((lambda _: None).__code__, {}, None, (None,))
    return _offset(CellType(function), function), *(
        _offset(function, x) for x in (function.__code__, function.__defaults__)
    )  # type: ignore[return-value]


class HeapWatch:
    """Each method records what some place holds now."""

    def __init__(self) -> None:
        self._rows: dict[tuple[int, ...], None] = {}
        self._kept: list[object] = []  # so that no address is used again
        self._places: dict[int, dict[Any, tuple[int, object]]] = {}

    def _add(self, kind: _FactKind, owner: object, at: int = 0, key: object = None, value: object = None) -> None:
        address = 0 if kind is _FactKind.POINTER and value is None else id(value)
        self._rows[kind, id(owner), at, id(key), address] = None
        self._kept += [owner, key, value]

    def entry(self, entries: Any, key: object) -> None:
        entries = gc.get_referents(entries)[0] if type(entries) is MappingProxyType else entries
        if id(entries) not in self._places:
            self._places[id(entries)] = {own: (place, own) for place, own in enumerate(dict.keys(entries))}
        if found := self._places[id(entries)].get(key):
            self._add(_FactKind.DICT_ENTRY, entries, *found, dict.get(entries, key))
        else:
            self._add(_FactKind.NO_ENTRY, entries, 0, key)

    def container(self, items: Any) -> None:
        """A list or a dict. A dict from which entries have been deleted may count as changed."""
        if isinstance(items, list):
            self._add(_FactKind.LIST_SIZE, items, list.__len__(items))
            for place, item in enumerate(list.__iter__(items)):
                self._add(_FactKind.LIST_ITEM, items, place, None, item)
            return
        entries = gc.get_referents(items)[0] if type(items) is MappingProxyType else items
        self._add(_FactKind.DICT_SIZE, entries, dict.__len__(entries))
        for place, (key, value) in enumerate(dict.items(entries)):
            self._add(_FactKind.DICT_ITEM, entries, place, key, value)

    def cell(self, cell: CellType) -> None:
        self._rows[_FactKind.POINTER, id(cell), _offsets()[0], 0, id(cell.cell_contents)] = None
        self._kept += [cell, cell.cell_contents]

    def function(self, function: FunctionType) -> None:
        for at, held in zip(_offsets()[1:], (function.__code__, function.__defaults__), strict=True):
            self._add(_FactKind.POINTER, function, at, None, held)

    def type_of(self, thing: object) -> None:
        self._add(_FactKind.POINTER, thing, object.__basicsize__ - _WORD, None, type(thing))

    def namespace(self, thing: object) -> None:
        self._add(_FactKind.NAMESPACE, thing, 0, None, vars(thing))

    def check(self) -> Callable[[], bool]:
        """A function that tells whether all recorded facts still hold. The runtime must have been started."""
        if -1 in _offsets():
            return bool
        return executable.watcher((np.array(list(self._rows), np.uintp), self._kept))
