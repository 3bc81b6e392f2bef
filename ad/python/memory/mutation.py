"""Mutation of dicts, iterators and library objects. Each change is either journaled or refused before it happens."""

import gc
import io
import re
from collections import deque
from collections.abc import Iterator
from types import GeneratorType, MappingProxyType, TracebackType
from typing import TypeVar

import numpy as np

from flatgrad.ad import labelled
from flatgrad.ad.core import heap, refuse, tree
from flatgrad.ad.core.libraries import Author, author
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python.memory import ledger
from flatgrad.ad.python.memory.promotion import is_traced_array
from flatgrad.ad.python.memory.regions import forbid, forbid_irreversible, is_outside, will_write
from flatgrad.ad.python.memory.session import is_older, local
from flatgrad.ad.python.memory.slots import Entry, locations
from flatgrad.ad.python.memory.transaction import is_contended
from flatgrad.ad.python.memory.views import is_any_plain, owner_of

T = TypeVar("T")
K = TypeVar("K")
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()), MappingProxyType)
_RESHAPES = re.compile("resize|setflags|writes to a ndarray")
_CONTAINERS = (list, deque, dict, set, bytearray)


def is_traced_data(x: object) -> bool:
    """Whether ``x`` holds traced values, so that a plain array could not take it as elements or as an index."""
    kind = type(x)
    if kind is TracedArray:
        return is_traced_array(x)
    if isinstance(x, list | tuple):
        return any(map(is_traced_data, x))
    if isinstance(x, slice):
        return is_traced_data((x.start, x.stop, x.step))
    if isinstance(x, np.ndarray):
        return x.dtype == object and any(map(is_traced_data, x.flat))
    if labelled.holds_traced(x):
        return True
    return kind is RunTimeArray or (getattr(kind, "_wraps_arrays", False) and is_traced_data(x.data))  # type: ignore


def _has_write_barrier(thing: object) -> bool:
    """Whether all the object's mutable state is in handles, whose write barrier sees every change."""
    leaves = tree.leaves(thing) if getattr(type(thing), "_wraps_arrays", False) else [thing]
    return type(thing) is RunTimeArray or all(type(leaf) is TracedArray for leaf in leaves)


def _has_hidden_state(thing: object) -> bool:
    return author(type(thing).__module__) is Author.OTHER or any(
        base.__module__ == "_ctypes" for base in type(thing).__mro__
    )


def _ends_state_walk(x: object) -> bool:
    """Where the walk over an object's state stops. A traceback would lead to the variables of every frame in it."""
    return heap.is_code(x) or type(x) is TracebackType


def will_change(thing: object, does: str) -> None:
    """Prepare for unhooked code to change an object or its internal state, which no region can carry.

    ``does`` describes the change, for the error.
    """
    now, transaction = local.now, local.transaction
    ledger.expose([thing])
    if transaction and is_any_plain(thing) and is_older(owner_of(thing), transaction.level) and _RESHAPES.search(does):
        forbid_irreversible(does)
    if local.reads and type(thing) is set:  # a set caches its members' hashes, so the members are not read
        local.reads.open(thing)
    elif local.reads:
        local.reads.look([thing], opens=True)
    if not (now.has_stand_ins or transaction) or _has_write_barrier(thing):
        return
    for x in [thing] if isinstance(thing, _CONTAINERS) else heap.reach([thing], _ends_state_walk):
        if isinstance(x, Iterator):
            will_advance(x)
        for slot in () if heap.is_code(x) else locations(x):
            if is_outside(x):
                forbid(does)
            if transaction and not transaction.is_saved(slot) and is_contended(x):
                forbid_irreversible(f"{does}, which another thread can reach")
            will_write(slot)
        if is_any_plain(x) and (found := now.promotions.get(id(x))):
            found.storage.poison_aliases()
    if transaction and _has_hidden_state(thing) and transaction.is_shared(thing):
        forbid_irreversible(does)  # part of its state cannot be saved
    if is_outside(thing):
        forbid(does)
    is_hidden = not (is_any_plain(thing) or type(thing).__dictoffset__ or any(locations(thing)))  # its state is in C
    if transaction and is_hidden and transaction.is_shared(thing):
        forbid_irreversible(does)


def will_advance(iterator: object) -> None:
    """Prepare to advance an iterator or a file, which cannot be undone."""
    if is_outside(iterator):
        forbid("advances an iterator")
    if type(iterator) is GeneratorType and not iterator.gi_frame and local.now.producers.get(iterator, True) is None:
        raise refuse("resumes a generator that a compiled loop has left early")
    if transaction := local.transaction:
        is_file = isinstance(iterator, io.IOBase) and is_older(iterator, transaction.level)
        if is_file or transaction.is_shared(iterator) or (local.reads and local.reads.source_of(iterator)):
            forbid_irreversible("uses an iterator or a file that was made outside the function")


def store_entry(owner: dict[K, T], key: K, value: T) -> None:
    will_write(slot := Entry(owner, key))
    slot.put(value)


def viewed(x: object) -> object:
    """The underlying dict if ``x`` is a view of one, and otherwise ``x``."""
    return gc.get_referents(x)[0] if isinstance(x, _VIEWS) else x


def _gives_numbers(key: object) -> bool:
    """Whether numbers can be recovered from a key. Not from a hash; and parsing text is checked separately."""
    return any(map(_gives_numbers, key)) if isinstance(key, tuple) else type(key) not in (int, str)


def whole(owner: T) -> T:
    """Check that a dict's keys may be listed or counted, and return it."""
    if (found := local.now.differentiated_keys.get(id(owner))) and any(
        found[1].get(own) and _gives_numbers(own) for own in dict.keys(found[0])
    ):
        raise refuse("iterates over an outer dict whose keys are differentiated numbers, which lose their derivatives")
    if id(owner) in local.now.unordered:
        raise refuse(
            "iterates over a dict whose keys, or their order, depend on traced conditions; set them beforehand"
        )
    return owner
