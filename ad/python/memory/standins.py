"""What a variable or a list holds when no ordinary object will do. Only the hooks can use these."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from flatgrad.ad.core import refuse
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.numpy.handle import Storage
from flatgrad.ad.numpy.integers import Integer
from flatgrad.ad.python.memory.slots import UNBOUND

if TYPE_CHECKING:
    from flatgrad.ad.python.memory.forms import Form

_USES = "bool len iter getitem call index int float array hash eq lt le gt ge neg abs contains"
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or"


class StandIn:
    """Code without hooks gets an error from whatever it does with one."""

    __array_ufunc__ = None

    def complaint(self) -> str:
        raise NotImplementedError

    def refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise refuse(self.complaint())


for _name in [*_USES.split(), *_ARITHMETIC.split(), *(f"r{name}" for name in _ARITHMETIC.split())]:
    setattr(StandIn, f"__{_name}__", StandIn.refuse)


class Choice(StandIn):
    """One of several objects that have no type in common, such as None and a number. ``index`` says which."""

    def __init__(self, index: Value, options: Sequence[object]) -> None:
        self.index, self.options = index, options

    def complaint(self) -> str:
        return (
            f"needs one object, where traced conditions choose among {self!r}; give every path the same type and shape"
        )

    def __repr__(self) -> str:
        return " or ".join(map(summary, self.options))


class Spoiled(StandIn):
    """A value that can no longer be told."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def complaint(self) -> str:
        return self.reason


@dataclass(frozen=True, eq=False, repr=False)
class Rows(StandIn):
    """All the items of a list that has grown in a loop or a branch, as that list's one item.

    Each value in an item has a buffer, whose first ``count`` rows are in use: between ``least`` and ``most``.
    ``prefix`` has the first items as they were, and ``guard`` is the twin of every array that an item stands for.
    """

    item: "Form"
    buffers: Values
    capacity: int
    count: Integer
    least: int
    most: int
    prefix: tuple[object, ...]
    guard: Storage

    def __bool__(self) -> bool:
        return True

    def complaint(self) -> str:
        return "needs the items of a list that has grown in a compiled loop; convert it with np.array"


def rows_of(x: object) -> Rows | None:
    return x[0] if type(x) is list and len(x) == 1 and type(x[0]) is Rows else None


def summary(x: object) -> str:
    if hasattr(x, "dtype") and hasattr(x, "shape"):
        return f"{x.dtype} of shape {x.shape}"
    return repr(x) if x is None or x is UNBOUND or isinstance(x, str | int | float) else f"a {type(x).__name__}"
