"""Changes to the user's lists, dicts and library objects. In a region each is journaled, or stopped."""

from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import numpy as np

from flatgrad.ad.core import refuse, tree
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python.memory.promotion import is_traced_array
from flatgrad.ad.python.memory.regions import forbid, is_outside, will_write
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.slots import UNBOUND, Entry
from flatgrad.ad.python.memory.standins import Choice

P = ParamSpec("P")
T = TypeVar("T")
K = TypeVar("K")


def is_traced_data(x: object) -> bool:
    """Whether a plain array could not take this as its elements or its index."""
    kind = type(x)
    if kind is TracedArray:
        return is_traced_array(x)
    if isinstance(x, list | tuple):
        return any(map(is_traced_data, x))
    if isinstance(x, slice):
        return is_traced_data((x.start, x.stop, x.step))
    if isinstance(x, np.ndarray):
        return x.dtype == object and any(map(is_traced_data, x.flat))
    return kind is RunTimeArray or (getattr(kind, "_wraps_arrays", False) and is_traced_data(x.data))  # type: ignore


def require_carried(thing: object, does: str) -> None:
    """Library code is about to change an object. The write barrier sees that only if it holds traced arrays."""
    if type(thing) is not RunTimeArray and is_outside(thing):
        leaves = tree.leaves(thing) if getattr(type(thing), "_wraps_arrays", False) else [thing]
        if not all(type(leaf) is TracedArray for leaf in leaves):
            forbid(does)


def require_own_iterators(arguments: tuple[object, ...]) -> None:
    for argument in arguments if local.now.regions else ():
        if isinstance(argument, Iterator) and is_outside(argument):
            forbid("advances an iterator")


def store_entry(owner: dict[K, T], key: K, value: T) -> None:
    will_write(Entry(owner, key))
    owner[key] = value


def whole(owner: dict[K, object]) -> dict[K, object]:
    """A dict whose keys are about to be looked at together."""
    if local.now.has_stand_ins:
        for key, held in owner.items():
            if type(held) is Choice and any(option is UNBOUND for option in held.options):
                raise refuse(f"goes through a dict that has the key {key!r} on some paths only; set it on all")
    return owner


def changing(thing: object, method: Callable[P, T], does: str) -> Callable[P, T]:
    """A method whose change cannot be undone."""
    if is_outside(thing):
        forbid(does)
    return method
