"""The places whose contents a branch or a loop can carry."""

import contextlib
from collections.abc import Hashable
from types import CellType, MemberDescriptorType
from typing import Any

import numpy as np

from flatgrad.ad.numpy.handle import Storage


class _Marker:
    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


UNBOUND = _Marker("nothing")  # what a variable, attribute or key holds before it is assigned
ANYTHING = _Marker("anything")  # in place of a value that will not be read


class Location:
    def __init__(self, owner: Any, name: Any = None) -> None:
        self.owner, self.name = owner, name
        self.key: Hashable = (id(owner), name)

    def get(self) -> object:
        raise NotImplementedError

    def put(self, value: Any) -> None:
        raise NotImplementedError

    def meaning(self, held: object) -> object:
        """What the user's code finds here while the slot holds this."""
        return held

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
    """Of a dict, the globals among them."""

    def get(self) -> object:
        return dict.get(self.owner, self.name, UNBOUND)

    def put(self, value: object) -> None:
        if value is UNBOUND:
            self.owner.pop(self.name, None)
        else:
            self.owner[self.name] = value

    def __str__(self) -> str:
        return f"the entry {self.name!r}"


class Attribute(Location):
    def get(self) -> object:
        if type(getattr(type(self.owner), self.name, None)) is MemberDescriptorType:
            return getattr(self.owner, self.name, UNBOUND)
        return vars(self.owner).get(self.name, UNBOUND)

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

    def __str__(self) -> str:
        return f"the attribute {self.name}"


class Items(Location):
    """All that a list or a deque holds, as a list."""

    def get(self) -> list[object]:
        return list(self.owner)

    def put(self, value: object) -> None:
        self.owner.clear()
        self.owner.extend(value if isinstance(value, list) else [value])

    def __str__(self) -> str:
        return "a list"


class ArrayContents(Location):
    """All that an array holds, as a value."""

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


class Box(Location):
    """A value that belongs to nobody, such as what a loop returns."""

    def __init__(self, name: str, value: object) -> None:
        super().__init__([value], name)

    def get(self) -> object:
        return self.owner[0]

    def put(self, value: object) -> None:
        self.owner[0] = value
