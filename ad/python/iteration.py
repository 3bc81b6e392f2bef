"""The hooks for iteration and unpacking that Python performs itself, as opposed to loops that may be compiled."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from flatgrad.ad.core import heap, refuse, tree
from flatgrad.ad.core.libraries import is_library
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python.control.branches import split
from flatgrad.ad.python.control.handlers import catching
from flatgrad.ad.python.control.spaces import TracedRange
from flatgrad.ad.python.memory import lists, scalars
from flatgrad.ad.python.memory.exposure import chosen, current, exposed, key, settled
from flatgrad.ad.python.memory.mutation import viewed, whole, will_advance
from flatgrad.ad.python.memory.promotion import is_unknown_array
from flatgrad.ad.python.memory.regions import can_unroll
from flatgrad.ad.python.memory.session import allocated, local, look
from flatgrad.ad.python.memory.standins import GROWING, TaggedUnion
from flatgrad.ad.python.memory.unhooked import PURE, require_current, unhooked
from flatgrad.ad.python.memory.views import is_plain, is_subclass, plain_view
from flatgrad.ad.python.methods import is_staged, resolved, special
from flatgrad.ad.python.rewriting import HOOKS
from flatgrad.ad.python.rewriting.expressions import Pattern

T = TypeVar("T")
_LIKE_TRACED = (0, 0.0, 0j, False, np.zeros(1), *(np.dtype(code).type(0) for code in "?bhilBHILefdFD"))
_OVER_MEMORY = (np.flatiter, np.nditer, np.ndenumerate, np.broadcast)  # each step reads an array


def _elements(array: Any) -> Iterator[object]:
    """Iterate by index, since the array may be promoted between one element and the next."""
    return (HOOKS[False].item(array, k) for k in range(len(array)))


def _items(items: list[object]) -> Iterator[object]:
    """Iterate by index, since the list may become ``Rows`` between one item and the next."""
    k = 0
    while k < list.__len__(lists.expand(items)):
        yield list.__getitem__(items, k)
        k += 1


def _by_number(sequence: object) -> Iterator[object]:
    for k in itertools.count():
        try:
            with catching(lambda: (IndexError,)):
                item = HOOKS[is_staged()].item(sequence, k)
        except IndexError:
            return
        yield item


def _from_memory(iterator: Any) -> Iterator[object]:
    if type(iterator) is np.flatiter or type(iterator) is np.ndenumerate:
        flat: Any = getattr(iterator, "iter", iterator)
        while flat.index < len(flat):
            place = flat.coords
            next(flat)
            value = HOOKS[False].item(plain_view(flat.base), place)
            yield value if flat is iterator else (place, value)
        return
    for value in iterator:
        require_current([iterator], type(iterator).__name__)
        yield value


def native_iterable(iterable: Any) -> Iterable[Any]:
    """Iterate as the built-in base class does, ignoring a subclass's override."""
    if local.reads and not isinstance(iterable, Iterator):
        local.reads.open(viewed(iterable))
    if isinstance(iterable, list):
        return (
            allocated(_items(iterable))
            if is_staged()
            else iterable
            if type(iterable) is list
            else list.__iter__(iterable)
        )
    if isinstance(iterable, GROWING):
        return lists.expand(iterable)
    if isinstance(iterable, Iterator):
        will_advance(iterable)
        return allocated(_from_memory(iterable)) if isinstance(iterable, _OVER_MEMORY) else advanced(iterable)
    if isinstance(viewed(iterable), dict | set | frozenset | str | tuple):
        whole(viewed(iterable))
        return iterable
    look(iterable)
    return current(iterable) if getattr(iterable, "_wraps_arrays", False) else unhooked(iter, [iterable], {}, PURE)


def iterate(iterable: Any, pattern: Pattern | None = None) -> Iterable[Any]:
    """An iterable that is safe for Python to consume, and whose items are safe to unpack by ``pattern``."""
    kind = type(iterable)
    if kind is TracedArray:
        iterable = iterable if iterable.ndim else iter(scalars.like(iterable))
    elif (is_plain(iterable) or (is_subclass(iterable) and not special(iterable, "__iter__"))) and iterable.ndim:
        iterable = allocated(_elements(iterable))
    elif kind is TaggedUnion or kind is TracedRange:
        return iterate(settled(iterable) if kind is TaggedUnion else iterable.specialised(), pattern)
    elif kind in (list, dict) and not (local.now.has_stand_ins or is_staged()):
        pass
    elif kind not in (tuple, range, RunTimeArray):
        if isinstance(iterable, Iterator) or not (method := special(iterable, "__iter__")):
            is_numbered = not hasattr(kind, "__iter__") and special(iterable, "__getitem__")
            iterable = allocated(_by_number(iterable)) if is_numbered else native_iterable(iterable)
        else:
            iterable = advanced(method(iterable))
    return iterable if pattern is None else allocated(map(unpack, iterable, itertools.repeat(pattern)))


def _stepped(iterator: Iterator[T], method: Any) -> Iterator[T]:
    while True:
        try:
            with catching(lambda: (StopIteration,)):
                item = method(iterator)
        except StopIteration:
            return
        yield item


def advanced(iterator: Iterator[T]) -> Iterator[T]:
    """The iterator, with hooks in its ``__next__``."""
    method = special(iterator, "__next__")
    return allocated(_stepped(iterator, method)) if method else iterator


def unpack(value: object, pattern: Pattern) -> Iterable[object]:
    if type(value) is TaggedUnion:
        return split(value, lambda option: tuple(unpack(option, pattern)))
    parts = value if type(value) is tuple else iterate(value)
    if not any(type(inner) is tuple for inner in pattern):
        return parts
    patterns: list[Any] = [*pattern, None]
    if ... in pattern:
        parts, star = list(parts), pattern.index(...)
        patterns[star : star + 1] = [None] * (len(parts) - len(pattern) + 1)
    return [part if inner is None else unpack(part, inner) for part, inner in zip(parts, patterns, strict=False)]


def mapping(x: Any) -> Mapping[Any, Any]:
    """The hook for the operand of ``**``."""
    x = chosen(x) if type(x) is TaggedUnion else current(x)
    if local.reads:
        if isinstance(x, dict):
            local.reads.open(x)
        else:
            look(x)
    if isinstance(x, dict) or not special(x, "__getitem__"):
        return whole(x)
    return {name: HOOKS[is_staged()].item(x, name) for name in iterate(resolved(x.keys)())}


def readable(x: object) -> object:
    """Prepare an object for Python to read without hooks."""
    if type(x) in heap.ATOMS or not local.now.has_stand_ins:
        return x
    look(x)
    require_current([seen := exposed(x, keeps_subclasses=True)], "Python's own code")
    return seen


def matched(subject: object, classes: tuple[type, ...], compares: bool, asks: bool) -> object:
    """Prepare the subject of a ``match`` statement, whose patterns have no hooks.

    ``classes`` are those that the patterns name. ``compares`` says that they compare values, and ``asks`` that they may
    call the subject's methods.
    """
    asks_types = any(isinstance(x, cls) for cls in classes if cls is not object for x in _LIKE_TRACED)
    subject = chosen(subject) if type(subject) is TaggedUnion else subject
    if not asks and all(map(_shows_only_its_class, subject if type(subject) is tuple else (subject,))):
        return subject
    seen = readable(subject)
    seen = tree.map(_as_matched, seen) if type(seen) in (tuple, TracedArray) else seen
    for x in heap.reach([seen], heap.is_code):
        if type(x) is TracedArray and (
            asks_types or x.dtype == bool or (compares and can_unroll() and is_unknown_array(x))
        ):
            raise refuse("matches a traced value against patterns; use if and elif")
    return seen


def _shows_only_its_class(x: object) -> bool:
    is_object = not is_library(type(x).__module__) and not isinstance(x, Sequence)
    return type(x) in heap.ATOMS or is_object or is_subclass(x)


def _as_matched(x: Any) -> object:
    """Make a traced integer or bool concrete, since patterns match True and False by identity."""
    return key(x) if type(x) is TracedArray and x.scalar and x.dtype.kind in "biu" else x
