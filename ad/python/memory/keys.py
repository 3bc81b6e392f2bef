"""Differentiated numbers as the keys of a dict, as in a cache, by themselves or by way of their bytes or their hash.

The dict gets the plain key that Python would give it. A hit is then a comparison that has come out equal, and is made
again with traced values, so that the derivative sees the tie.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from flatgrad.ad.core import Tracer, concrete, is_concrete, refuse
from flatgrad.ad.core.history import is_differentiated
from flatgrad.ad.core.types import Value
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python.memory.exposure import key
from flatgrad.ad.python.memory.scalars import agreed
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.standins import StandIn


class Digest(StandIn):
    """The bytes or the hash of some differentiated ``values``."""

    def __init__(self, plain: bytes | int, values: list[Value]) -> None:
        self.plain, self.values = plain, values
        local.now.has_stand_ins = True

    def complaint(self) -> str:
        return "uses the bytes or the hash of differentiated numbers for something other than the key of a dict"


def _values(x: object) -> Iterator[Value]:
    if type(x) is tuple:
        for part in x:
            yield from _values(part)
    elif type(x) is Digest:
        yield from x.values
    elif type(x) is TracedArray and x.scalar and is_differentiated(x.value):
        yield x.value


def is_moving(x: object) -> bool:
    """Whether this is a key that changes with the inputs of a derivative."""
    return any(True for _ in _values(x))


def has_digest(x: object) -> bool:
    return any(map(has_digest, x)) if type(x) is tuple else type(x) is Digest


def _numbers(value: Value) -> np.ndarray:
    if not is_concrete(value):
        raise refuse("uses a differentiated number as a key, which compiled code cannot do")
    return concrete(value)


def _plain(x: Any) -> Any:
    if type(x) is tuple:
        return tuple(map(_plain, x))
    if type(x) is Digest:
        return x.plain
    return agreed(type, x)(_numbers(x.value)) if is_moving(x) else key(x)


def bytes_of(array: TracedArray, order: Any = "C") -> Digest | bytes:
    """``tobytes``."""
    if not is_differentiated(array.value):
        return array.tobytes(order)  # type: ignore[return-value]
    return Digest(_numbers(flat := array.ravel(order).value).tobytes(), [flat])


class Hashed:
    """Its hash is this very number, which is not so of an ``int``."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __hash__(self) -> int:
        return self.number


def hash_of(x: object, of_item: Callable[[object], Digest | int]) -> Digest | int:
    """``hash`` of a tuple or of a moving key."""
    if type(x) is not tuple:
        return Digest(hash(_plain(x)), list(_values(x)))
    parts = tuple(map(of_item, x))
    number = hash(tuple(Hashed(part.plain if type(part) is Digest else part) for part in parts))  # type: ignore[arg-type]
    return Digest(number, values) if (values := list(_values(parts))) else number


def _alive(value: Value) -> Value:
    """An inner derivative may have ended since."""
    return _alive(value.lower()) if isinstance(value, Tracer) and not value.owner.alive else value


def _compare(values: list[Value], others: list[Value]) -> None:
    if [x.shape for x in values] != [x.shape for x in others]:
        values, others = [*values, *others], list(map(concrete, [*values, *others]))
    for a, b in zip(values, others, strict=True):
        if a is not b:
            bool(np.all(a == b))


def key_in(owner: dict[Any, Any], index: object) -> Any:
    """The key under which a dict has, or is about to have, this entry."""
    now = local.now
    if not (values := list(_values(index))) and id(owner) not in now.moving_keys:
        return key(index)
    plain, known = _plain(index), now.moving_keys.setdefault(id(owner), (owner, {}))[1]
    now.has_stand_ins = True
    if dict.__contains__(owner, plain):
        _compare(values, list(map(_alive, known.get(plain, []))))
    else:
        known[plain] = values
    return plain
