"""Stand-ins: placeholders for values that no ordinary object can represent. Only the hooks can use them."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from flatgrad.ad.core import Tracer, refuse
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.numpy.extents.lengths import as_value
from flatgrad.ad.numpy.handle import Storage
from flatgrad.ad.numpy.integers import Fact, Integer, with_fact
from flatgrad.ad.primitives.indexing import gather
from flatgrad.ad.python.memory.slots import UNBOUND

if TYPE_CHECKING:
    from flatgrad.ad.python.memory.abstract import AbstractType

Growing: TypeAlias = list[object] | deque[object]
GROWING = (list, deque)
_USES = "bool len iter getitem setitem delitem call index int float array hash eq lt le gt ge neg abs contains"
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or"


class StandIn:
    """The base class. Any operation on a stand-in by unhooked code raises an error."""

    __array_ufunc__ = None

    def complaint(self) -> str:
        raise NotImplementedError

    def refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise refuse(self.complaint())


for _name in [*_USES.split(), *_ARITHMETIC.split(), *(f"r{name}" for name in _ARITHMETIC.split())]:
    setattr(StandIn, f"__{_name}__", StandIn.refuse)


class TaggedUnion(StandIn):
    """One of several objects that have no type in common, such as None and a number. ``index`` says which."""

    def __init__(self, index: Value, options: Sequence[object]) -> None:
        self.index, self.options = index, options

    def complaint(self) -> str:
        return (
            f"needs one object, where traced conditions choose among {self!r}; give every path the same type and shape"
        )

    def __repr__(self) -> str:
        return " or ".join(map(summary, self.options))


class Poison(StandIn):
    """A value that is no longer known. Any use of it raises an error that gives the ``reason``."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def complaint(self) -> str:
        return self.reason


class Digest(StandIn):
    """A ``plain`` object, such as bytes or a hash, together with the differentiated ``values`` it was computed from."""

    def __init__(self, plain: Any, values: list[Value]) -> None:
        self.plain, self.values = plain, values

    def complaint(self) -> str:
        return "uses the bytes or the hash of differentiated numbers other than as the key of a dict, or to compare"

    def living(self) -> list[Value]:
        """The values, without the tracers of inner derivatives that have since ended."""
        return list(map(_alive, self.values))


def _alive(value: Value) -> Value:
    return _alive(value.lower()) if isinstance(value, Tracer) and not value.owner.alive else value


@dataclass(frozen=True, eq=False, repr=False)
class Rows(StandIn):
    """The items of a list that has grown in a compiled loop or branch, stacked. It is stored as that list's only item.

    Each value in an item has a buffer, of which ``count`` rows are in use, with ``least <= count <= most``. ``prefix``
    has the leading items as the original objects. ``guard`` is an alias of every array that was copied into a row. If
    items are removed too, the rows form a ring buffer that begins at ``start``, and ``most`` counts only additions.
    """

    item: "AbstractType"
    buffers: Values
    capacity: int
    count: Integer
    least: int
    most: int
    prefix: tuple[object, ...]
    guard: Storage
    start: Integer | None = None

    def place(self, at: Integer) -> Integer:
        """The buffer row that holds item ``at``."""
        if self.start is None:
            return at
        size = max(self.capacity, 1)
        return with_fact((self.start + at) % size, Fact.between(0, size - 1))

    def in_order(self, count: int) -> Values:
        """The first ``count`` items of each buffer, in the list's order."""
        if self.start is None:
            return [buffer if count >= len(buffer) else buffer[:count] for buffer in self.buffers]
        places = (as_value(self.start) + np.arange(min(count, self.capacity))) % max(self.capacity, 1)
        return [gather(buffer, places, axes=(0,)) for buffer in self.buffers]

    def __bool__(self) -> bool:
        return True

    def complaint(self) -> str:
        return "needs the items of a list that has grown in a compiled loop; convert it with np.array"


def only_item(x: Any) -> object:
    """The item of a one-item list or deque, ignoring a subclass's overrides. Otherwise None."""
    base: Any = list if isinstance(x, list) else deque if isinstance(x, deque) else None
    return base.__getitem__(x, 0) if base and base.__len__(x) == 1 else None


def rows_of(x: object) -> Rows | None:
    return first if type(first := only_item(x)) is Rows else None


def summary(x: object) -> str:
    if hasattr(x, "dtype") and hasattr(x, "shape"):
        return f"{x.dtype} of shape {x.shape}"
    return repr(x) if x is None or x is UNBOUND or isinstance(x, str | int | float) else f"a {type(x).__name__}"
