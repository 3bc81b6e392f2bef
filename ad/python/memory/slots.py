"""Slots: mutable locations whose contents can be saved and restored.

Branches and loops can carry the kinds up to ``Box``. The later ones serve only to undo writes.
"""

import array
import contextlib
import copy
import operator
import pickle
import random
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator
from types import CellType, FunctionType, MemberDescriptorType
from typing import Any

import numpy as np

from flatgrad.ad.core import heap
from flatgrad.ad.core.libraries import Author, author, is_library
from flatgrad.ad.numpy.handle import Storage
from flatgrad.ad.python.memory.views import is_any_plain, owner_of

GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)


class _Marker:
    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


UNBOUND = _Marker("nothing")  # what a variable, attribute or key holds before it is assigned
ANYTHING = _Marker("anything")  # in place of a value that will not be read


def static_attribute(cls: type, name: str) -> Any:
    """What a class defines under a name, with no descriptor run. None if it defines nothing."""
    for base in cls.__mro__:
        if name in (own := base.__dict__):
            return own[name]
    return None


def inherits(x: object, name: str) -> bool:
    """Whether an object has the method of this name that every object has, such as equality by identity."""
    return getattr(type(x), name) is getattr(object, name)


def plain_dict(owner: object) -> Any:
    """The class whose methods change a dict without calling a subclass's."""
    return OrderedDict if isinstance(owner, OrderedDict) else dict


class Location:
    is_always_shared = False  # whether a library may own it, out of reach of a walk from the user's function

    def __init__(self, owner: Any, name: Any = None) -> None:
        self.owner, self.name = owner, name
        self.key: tuple[int, Hashable] = (id(owner), name)

    def get(self) -> object:
        raise NotImplementedError

    def put(self, value: Any) -> None:
        raise NotImplementedError

    def holds(self, held: Any) -> bool:
        """Whether the contents are unchanged since ``get`` returned ``held``."""
        return self.get() is held

    @property
    def root(self) -> object:
        """The object that a write to this slot mutates."""
        return self.owner

    def meaning(self, held: object) -> object:
        """What the user's code reads while the slot holds ``held``. A missing attribute falls back to the class's."""
        return held

    def overrides(self) -> bool:
        """Whether a write here would hide an attribute of the class."""
        return False

    def __str__(self) -> str:
        return str(self.name)


class Variable(Location):
    owner: CellType

    def get(self) -> object:
        try:
            return self.owner.cell_contents
        except ValueError:
            return UNBOUND

    def put(self, value: object) -> None:
        if value is UNBOUND:
            del self.owner.cell_contents
        else:
            self.owner.cell_contents = value


class Entry(Location):
    """An entry of a dict, which may be a module's globals."""

    def get(self) -> object:
        return dict.get(self.owner, self.name, UNBOUND)

    def put(self, value: object) -> None:
        if value is UNBOUND:
            with contextlib.suppress(KeyError):
                plain_dict(self.owner).__delitem__(self.owner, self.name)
        else:
            plain_dict(self.owner).__setitem__(self.owner, self.name, value)

    def __str__(self) -> str:
        return f"the entry {self.name!r}"


class Attribute(Location):
    def __init__(self, owner: object, name: str) -> None:
        super().__init__(owner, name)
        self.member = found if type(found := static_attribute(type(owner), name)) is MemberDescriptorType else None
        self.namespace = {} if self.member else getattr(owner, "__dict__", {})
        if isinstance(self.namespace, dict) and not self.member:  # the same slot as the entry of that dict
            self.key = id(self.namespace), name

    def get(self) -> object:
        try:
            return self.member.__get__(self.owner) if self.member else self.namespace.get(self.name, UNBOUND)
        except AttributeError:
            return UNBOUND

    def put(self, value: object) -> None:
        base = type if isinstance(self.owner, type) else object
        if value is not UNBOUND:
            base.__setattr__(self.owner, self.name, value)
            return
        with contextlib.suppress(AttributeError):
            base.__delattr__(self.owner, self.name)

    def meaning(self, held: object) -> object:
        default = getattr(type(self.owner), self.name, UNBOUND)
        return default if held is UNBOUND and not hasattr(default, "__get__") else held

    def overrides(self) -> bool:
        return self.meaning(held := self.get()) is not held

    def __str__(self) -> str:
        return f"the attribute {self.name}"


class Item(Location):
    """An item of a list or a deque."""

    def get(self) -> object:
        return self.owner[self.name] if self.name < len(self.owner) else UNBOUND

    def put(self, value: object) -> None:
        self.owner[self.name] = value


class Items(Location):
    """All the items of a list or a deque, as a list."""

    def get(self) -> list[object]:
        return list(self._base.__iter__(self.owner))

    def put(self, value: object) -> None:
        self._base.clear(self.owner)
        self._base.extend(self.owner, value if isinstance(value, list) else [value])

    def holds(self, held: list[object]) -> bool:
        return _are_same(self.get(), held)

    @property
    def _base(self) -> Any:
        return list if isinstance(self.owner, list) else deque

    def __str__(self) -> str:
        return "a list"


class ArrayContents(Location):
    """The contents of a handle's storage, as one value."""

    owner: Storage

    def get(self) -> object:
        self.owner.owned = False
        return self.owner.value

    def put(self, value: Any) -> None:
        self.owner.replace(value)

    def __str__(self) -> str:
        return "an array"


class ErrorHandling(Location):
    """What ``np.seterr`` sets."""

    def __init__(self) -> None:
        super().__init__(np.seterr, "NumPy's error handling")

    def get(self) -> object:
        return tuple(np.geterr().items())

    def put(self, value: Any) -> None:
        np.seterr(**dict(value))

    def holds(self, held: object) -> bool:
        return self.get() == held


class Box(Location):
    """A free-standing slot, such as a loop's return value."""

    def __init__(self, name: str, value: object) -> None:
        super().__init__([value], name)

    def get(self) -> object:
        return self.owner[0]

    def put(self, value: object) -> None:
        self.owner[0] = value


class Appended(Items):
    """The end of a list that is appended to. ``put(item)`` undoes the append of that item."""

    def put(self, value: object) -> None:
        places = (k for k in reversed(range(len(self.owner))) if list.__getitem__(self.owner, k) is value)
        if (place := next(places, None)) is not None:
            list.__delitem__(self.owner, place)

    def holds(self, held: object) -> bool:
        return False


class AllEntries(Location):
    """All the entries of a dict, in order. ``of`` is the object whose ``__dict__`` it is, if any."""

    def __init__(self, owner: dict[Any, Any], of: object = None) -> None:
        super().__init__(owner if of is None else of, "its entries" if of is None else "its attributes")
        self.entries = owner

    def get(self) -> list[object]:
        return [part for pair in plain_dict(self.entries).items(self.entries) for part in pair]

    def put(self, value: list[object]) -> None:
        plain_dict(self.entries).clear(self.entries)
        for key, held in zip(value[::2], value[1::2], strict=True):
            Entry(self.entries, key).put(held)

    def holds(self, held: list[object]) -> bool:
        return _are_same(self.get(), held)

    def __str__(self) -> str:
        return f"a {type(self.owner).__name__}"


class Members(Location):
    """All that a set, a bytearray or an ``array.array`` holds."""

    def get(self) -> object:
        return set(self.owner) if isinstance(self.owner, set) else copy.copy(self.owner)

    def put(self, value: Any) -> None:
        if isinstance(self.owner, set):
            set.clear(self.owner)
            set.update(self.owner, value)
        else:
            self.owner[:] = value

    def holds(self, held: object) -> bool:
        return self.get() == held

    def __str__(self) -> str:
        return f"a {type(self.owner).__name__}"


class ArrayMemory(Location):
    """The memory of a plain array, or a part of it."""

    def __init__(self, owner: np.ndarray, at: Any = ...) -> None:
        super().__init__(owner)
        self.array, self.at = owner.view(np.ndarray) if isinstance(owner, np.ndarray) else owner, at

    def get(self) -> Any:
        return self.array[self.at].copy() if self._is_array else self.array[self.at]

    def put(self, value: object) -> None:
        self.array[self.at] = value

    def holds(self, held: Any) -> bool:
        now = self.array[self.at]
        return now.tobytes() == held.tobytes() if self._is_array else now is held

    @property
    def _is_array(self) -> bool:
        return self.array.dtype != object or is_any_plain(self.array[self.at])

    @property
    def root(self) -> object:
        return owner_of(self.owner)

    def __str__(self) -> str:
        return "an array"


class GeneratorState(Location):
    """The state of a random number generator."""

    is_always_shared = True

    def get(self) -> object:
        if isinstance(owner := self.owner, random.Random):
            return None if isinstance(owner, random.SystemRandom) else owner.getstate()
        return owner.get_state(legacy=False) if isinstance(owner, np.random.RandomState) else self._bits.state

    def put(self, value: Any) -> None:
        if isinstance(self.owner, random.Random):
            self.owner.setstate(value)
        elif isinstance(self.owner, np.random.RandomState):
            self.owner.set_state(value)
        else:
            self._bits.state = value

    def holds(self, held: object) -> bool:
        return pickle.dumps(self.get()) == pickle.dumps(held)

    @property
    def _bits(self) -> Any:
        return getattr(self.owner, "bit_generator", self.owner)

    def __str__(self) -> str:
        return "a generator of random numbers"


def _are_same(first: list[object], second: list[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


_WHOLE: tuple[tuple[Any, type[Location]], ...] = (
    (list | deque, Items),
    (dict, AllEntries),
    (set | bytearray | array.array, Members),
    (GENERATORS, GeneratorState),
)


def locations(x: Any) -> Iterator[Location]:
    """The slots directly inside an object, to be saved around unhooked code."""
    kind = type(x)
    if is_any_plain(x):
        if owner_of(x) is x and getattr(x.flags, "writeable", True):
            yield ArrayMemory(x)
    elif kind is CellType:
        yield Variable(x, "a variable")
    elif kind is FunctionType:
        if not is_library(x.__globals__.get("__name__")):
            yield from (Entry(x.__globals__, name) for name in heap.names(x.__code__))
    elif issubclass(kind, type):
        yield from (Attribute(x, name) for name in (() if is_library(x.__module__) else vars(x)) if name[:2] != "__")
    elif not heap.is_leaf(x) and author(kind.__module__) is not Author.FLATGRAD:
        yield from (cls(x) for kinds, cls in _WHOLE if isinstance(x, kinds))
        if kind.__dictoffset__:
            yield AllEntries(vars(x), x)
        for base in kind.__mro__ if hasattr(kind, "__slots__") else ():
            yield from (Attribute(x, name) for name, own in vars(base).items() if type(own) is MemberDescriptorType)
