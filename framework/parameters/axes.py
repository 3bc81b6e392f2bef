"""The layout of a ComponentArray: where each leaf of a tree lies in the flat vector."""

import math
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.core.locks import Lock, cached_property
from flatgrad.ad.core.types import Shape, Tree


class Slot(NamedTuple):
    """The span and the shape of one array in the flat vector. Tied leaves have the same slot."""

    start: int
    stop: int
    shape: Shape
    real: bool = False  # a real array in a vector that also holds complex ones


class Constant:
    """A leaf that has no slot, such as a string or an integer array. Constants compare by content."""

    def __init__(self, value: object) -> None:
        if isinstance(value, np.ndarray):
            value = value.copy()
            value.flags.writeable = False
        self.value = value
        self._key = (
            (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else (type(value), value)
        )
        self._hash = hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Constant, (self.value,)


Place = Slot | Constant


def allocate_slots(requests: Iterable[tuple[Hashable, Shape] | None]) -> list[Slot | None]:
    """Assign consecutive slots to ``(key, shape)`` requests. Equal keys share a slot, and None gets none."""
    slots: dict[Hashable, Slot] = {}
    found: list[Slot | None] = []
    end = 0
    for request in requests:
        if request is not None and request[0] not in slots:
            slots[request[0]] = Slot(end, end := end + math.prod(request[1]), request[1])
        found.append(None if request is None else slots[request[0]])
    return found


def mark_real(slots: Sequence[Slot | None], real: Sequence[bool]) -> list[Slot | None]:
    """Set ``real`` on the slots of real arrays, unless all are real, in which case the vector is real too."""
    mixed = not all(flag for slot, flag in zip(slots, real, strict=True) if slot)
    return [slot and slot._replace(real=mixed and flag) for slot, flag in zip(slots, real, strict=True)]


class Member(NamedTuple):
    """A child of the tree's root. ``offset`` is the start of its elements, or None if ties make them non-contiguous."""

    axes: "Axes"
    leaves: slice
    offset: int | None


class Axes:
    """The names, shapes and positions of the components of a ComponentArray.

    Instances are interned, one for each layout, so they compare and hash by identity.
    """

    structure: tree.Structure
    places: tuple[Place, ...]  # one per leaf
    size: int
    _known: ClassVar[weakref.WeakValueDictionary[Hashable, "Axes"]] = weakref.WeakValueDictionary()
    _lock = Lock()

    def __new__(cls, structure: tree.Structure, places: tuple[Place, ...]) -> "Axes":
        axes = super().__new__(cls)
        axes.structure, axes.places = structure, places
        axes.size = max((place.stop for place in places if type(place) is Slot), default=0)
        with cls._lock:
            return cls._known.setdefault((structure, places), axes)

    @classmethod
    def packed(cls, structure: tree.Structure, places: Sequence[Place]) -> "Axes":
        """The layout of these places after the gaps between them are removed."""
        slots = allocate_slots((place, place.shape) if type(place) is Slot else None for place in places)
        slots = mark_real(slots, [type(place) is Slot and place.real for place in places])
        return cls(structure, tuple(slot or place for slot, place in zip(slots, places, strict=True)))

    @classmethod
    def from_tree(cls, places: Tree) -> "Axes":
        """The layout of a tree whose leaves are places."""
        found, structure = tree.flatten(places, lambda node: type(node) is Slot)
        return cls(structure, tuple(found))

    @cached_property
    def children(self) -> list[Member]:
        members, first = [], 0
        for child in self.structure.children:
            leaves = slice(first, first := first + len(child.paths()))
            axes = Axes.packed(child, self.places[leaves])
            members.append(Member(axes, leaves, axes.offset_in(self.places[leaves])))
        return members

    @cached_property
    def members(self) -> dict[Hashable, Member]:
        """The children by name. It is empty if the root is a list or a tuple."""
        kind, meta, _ = self.structure
        return dict(zip(kind.names(meta), self.children, strict=True)) if kind and kind.names else {}

    @cached_property
    def spans(self) -> list[tuple[int, int] | None]:
        """The start and stop of each leaf, or None for a constant."""
        return [(place.start, place.stop) if type(place) is Slot else None for place in self.places]

    @cached_property
    def real_elements(self) -> np.ndarray | None:
        """A mask of the elements that belong to real arrays, or None unless real and complex ones are mixed."""
        slots = [place for place in self.places if type(place) is Slot and place.real]
        if not slots:
            return None
        mask = np.zeros(self.size, bool)
        for slot in slots:
            mask[slot.start : slot.stop] = True
        return mask

    def offset_in(self, places: Sequence[Place]) -> int | None:
        """The start of this layout in a longer vector that has its leaves at ``places``; None if not contiguous."""
        pairs = zip(self.places, places, strict=True)
        shifts = {outer.start - own.start for own, outer in pairs if type(own) is Slot and type(outer) is Slot}
        return None if len(shifts) > 1 else next(iter(shifts), 0)

    def member(self, name: Hashable) -> Member:
        if name not in self.members:
            raise KeyError(f"no component is named {name!r}; there are {list(self.members)}")
        return self.members[name]

    def index(self, *names: Hashable) -> slice:
        """The part of the flat vector that holds ``p[names[0]][names[1]]...``."""
        axes, places = self, self.places
        for name in names:
            axes, leaves, _ = axes.member(name)
            places = places[leaves]
        start = axes.offset_in(places)
        if start is None:
            raise ValueError(
                f"{'.'.join(map(str, names))} shares an array with another component, so it is not a slice"
            )
        return slice(start, start + axes.size)

    def labels(self) -> list[str]:
        names: dict[Slot, str] = {}
        for path, place in zip(self.structure.paths(), self.places, strict=True):
            if type(place) is Slot:
                names.setdefault(place, path)
        return [
            f"{path}[{','.join(map(str, index))}]" if index else path
            for slot, path in names.items()
            for index in np.ndindex(slot.shape)
        ]

    def __reduce__(self) -> tuple[object, ...]:
        return Axes.from_tree, (self.structure.unflatten(self.places),)

    def __repr__(self) -> str:
        def describe(place: Place) -> str:
            if isinstance(place, Constant):
                return f"constant {place.value!r}"
            return f"{'real ' * place.real}{place.shape} at {place.start}:{place.stop}"

        pairs = zip(self.structure.paths(), self.places, strict=True)
        return f"Axes({', '.join(f'{path}: {describe(place)}' for path, place in pairs)})"
