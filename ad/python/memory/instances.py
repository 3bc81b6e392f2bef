"""Flattens an instance of an ``ndarray`` subclass into its numbers and attributes, and rebuilds it.

Joins and transforms use this. None of the class's own code runs.
"""

import functools
from collections.abc import Hashable, Sequence
from types import MemberDescriptorType
from typing import Any

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python.memory.promotion import memory_for
from flatgrad.ad.python.memory.session import allocated
from flatgrad.ad.python.memory.views import plain_view


class _Blank(np.ndarray):
    pass


@functools.lru_cache(256)
def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    return {name: own for base in cls.__mro__ for name, own in vars(base).items() if type(own) is MemberDescriptorType}


def attributes_of(array: Any) -> dict[str, Any]:
    slots = {name: getattr(array, name) for name in _slots(array.__class__) if hasattr(array, name)}
    return {**vars(array), **slots} if type(array).__dictoffset__ else slots


def blank_view(memory: np.ndarray, cls: type) -> Any:
    """View memory as ``cls``, with no attributes. NumPy would call ``__array_finalize__`` unhooked, on stale memory."""
    made: Any = np.ndarray.view(memory, _Blank)
    try:
        made.__class__ = cls
    except TypeError:  # it has slots, or a base in C
        made = np.ndarray.view(memory, cls)
        getattr(made, "__dict__", {}).clear()
    allocated(vars(made) if cls.__dictoffset__ else made)
    return allocated(made)


def put_together(cls: type, names: Sequence[str], parts: Sequence[Any]) -> Any:
    """Build an instance. ``parts`` has its numbers, followed by the values of the attributes in ``names``."""
    numbers, slots = parts[0], _slots(cls)
    made = blank_view(memory_for(numbers) if type(numbers) is TracedArray else np.asarray(numbers), cls)
    for name, value in zip(names, parts[1:], strict=True):
        slots[name].__set__(made, value) if name in slots else vars(made).update({name: value})
    return made


def take_apart(array: np.ndarray) -> tuple[list[object], Hashable]:
    attributes = attributes_of(array)
    return [plain_view(array), *attributes.values()], tuple(attributes)


def kind_of(cls: type) -> tree.Kind:
    return tree.Kind(cls.__name__, take_apart, functools.partial(put_together, cls))
