"""Iteration spaces: what a loop runs over, as a length and a function from an iteration's index to its item."""

import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.types import Scalar, UserArray
from flatgrad.ad.numpy.boundary import is_numeric, to_user
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.extents.lengths import as_value, count_of, is_traced, step_of
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.numpy.integers import Integer, fact_of, integer, least, with_fact
from flatgrad.ad.python import paths
from flatgrad.ad.python.memory import lists
from flatgrad.ad.python.memory.exposure import chosen
from flatgrad.ad.python.memory.promotion import is_traced_array
from flatgrad.ad.python.memory.regions import will_write
from flatgrad.ad.python.memory.session import allocated, local
from flatgrad.ad.python.memory.slots import Attribute
from flatgrad.ad.python.memory.standins import GROWING, Growing, StandIn, TaggedUnion
from flatgrad.ad.python.memory.views import is_plain
from flatgrad.ad.python.rewriting import HOOKS

_MANY_ARRAYS = 64  # from this many traced arrays in a list, stacking them on every call beats unrolling


@dataclasses.dataclass
class IterationSpace:
    """``length`` gives None if it is unknown or infinite. ``obstacle`` says why ``at`` cannot take a traced index."""

    length: Callable[[], Integer | None]
    at: Callable[[Any], object]
    native: Callable[[], Iterator[object]]
    obstacle: str | None = None
    is_finite: bool = True  # whether Python can safely exhaust it
    sources: tuple[object, ...] = ()  # the lists that determine its length

    def __iter__(self) -> Iterator[object]:
        return self.native()


def counting(start: Scalar = 0, step: Scalar = 1) -> IterationSpace:
    """``itertools.count``. Float steps are accumulated, to reproduce its rounding errors."""
    total = allocated(SimpleNamespace(value=start))

    def summed(_: Integer) -> Scalar:
        will_write(Attribute(total, "value"))
        value, total.value = total.value, HOOKS[True].add(total.value, step)
        return value

    is_whole = all(np.dtype(getattr(x, "dtype", type(x))).kind in "iu" for x in (start, step))
    at = (lambda k: start + step * k) if is_whole else summed
    return IterationSpace(lambda: None, at, lambda: map(at, itertools.count()), is_finite=False)


class TracedRange(StandIn):
    """A ``range`` with traced ends."""

    def __init__(self, *args: object) -> None:
        part = slice(*args)
        self.start, self.stop = integer(0 if part.start is None else part.start), integer(part.stop)
        self.step = step_of(part)
        self.count = count_of(self.start, self.stop, self.step)

    def at(self, k: Integer) -> UserArray:
        value = self.start + self.step * integer(k)
        fact, start, stop = map(fact_of, (value, self.start, self.stop))
        low, high = (start.low, stop.high - 1) if self.step > 0 else (stop.low + 1, start.high)
        fact = fact._replace(low=max(fact.low, low), high=max(min(fact.high, high), fact.low, low), checked=True)
        return to_user(with_fact(as_value(value), fact), weak=True)

    def complaint(self) -> str:
        return "needs the numbers of a range whose ends are traced, which only a for loop can run over"

    def specialised(self) -> range:
        ends = [paths.specialised(as_value(end)) if is_traced(end) else end for end in (self.start, self.stop)]
        return self.refuse() if any(end is None for end in ends) else range(*map(int, ends), self.step)  # type: ignore


def _by_index(length: Callable[[], Integer | None], at: Callable[[Integer], object]) -> IterationSpace:
    return IterationSpace(length, at, lambda: map(at, range(length())))  # type: ignore[arg-type]


def _list_obstacle(items: Growing | tuple[object, ...]) -> str | None:
    if lists.usable_rows(items) or len(items) <= 2:
        return None
    if lists.is_repetition(items):
        return None
    parts = [leaf for leaf in tree.leaves(items[0]) if not isinstance(leaf, str)]
    is_heavy = any(is_traced_array(part) and part.size > 16 for part in parts)
    if parts and all(map(is_numeric, parts)) and (not is_heavy or len(items) >= _MANY_ARRAYS):
        return None
    return "runs over a list of something other than numbers"


def space_of(x: Any) -> IterationSpace:
    kind, hooks = type(x), HOOKS[True]
    if kind is IterationSpace:
        return x
    if kind is TaggedUnion:
        return space_of(chosen(x))
    if kind is TracedRange:
        return _by_index(lambda: x.count, x.at)
    if kind is range and is_numeric(x.start) and is_numeric(x.stop):
        return IterationSpace(
            x.__len__, lambda k: k if (x.start, x.step) == (0, 1) else x.start + x.step * k, x.__iter__
        )
    item, native = functools.partial(hooks.item, x), functools.partial(hooks.iterate, x, None)
    if kind is RunTimeArray:
        return _by_index(lambda: x.lengths[0], item)
    if (kind is TracedArray or is_plain(x)) and x.ndim and dtype_kind(x.dtype) in "biufc":
        return IterationSpace(x.__len__, item, lambda: iter(native()))
    if kind in (*GROWING, tuple):
        if local.reads:
            local.reads.open(x)
        if (obstacle := _list_obstacle(x)) is None and local.reads and len(x) > 2:  # its items may be stacked
            local.reads.look([x], moves_only=True)
        return IterationSpace(lambda: integer(lists.length(x)), item, lambda: iter(native()), obstacle, True, (x,))
    if is_bar(kind) and getattr(x, "iterable", None) is not None:
        return with_bar(space_of(x.iterable), lambda: x)
    iterator = iter(native())
    obstacle = f"runs over a {kind.__name__}; a range, an array or a list of numbers would compile"
    return IterationSpace(lambda: None, item, lambda: iterator, obstacle, isinstance(x, Collection))


def is_bar(cls: type) -> bool:
    return issubclass(cls, getattr(sys.modules.get("tqdm"), "tqdm", ()))


def with_bar(space: IterationSpace, bar: Callable[[], Iterable[object]]) -> IterationSpace:
    """Attach a progress bar, which shows only while Python runs the loop."""

    def native() -> Iterator[object]:
        return space.native() if local.now.regions else (item for _, item in zip(bar(), space, strict=False))

    is_once = not space.is_finite and space.obstacle
    return dataclasses.replace(space, native=(lambda: iter(bar())) if is_once else native)


def _obstacle(parts: Iterable[IterationSpace]) -> str | None:
    return next(filter(None, (part.obstacle for part in parts)), None)


def zipped(*given: object, strict: bool = False) -> IterationSpace:
    parts = list(map(space_of, given))

    def length() -> Integer | None:
        lengths = [n for part in parts if (n := part.length()) is not None]
        return functools.reduce(least, lengths) if lengths and not obstacle else None

    obstacle = _obstacle(parts)
    if strict and not obstacle and len({fact_of(n)[2:4] for part in parts if (n := part.length()) is not None}) > 1:
        obstacle = "uses zip(strict=True) on iterables that may differ in length"
    is_finite = all(part.is_finite or not part.obstacle for part in parts) and any(part.is_finite for part in parts)
    native, sources = lambda: zip(*parts, strict=strict), tuple(x for part in parts for x in part.sources)
    return IterationSpace(length, lambda k: tuple(part.at(k) for part in parts), native, obstacle, is_finite, sources)


def enumerated(iterable: object, start: Scalar = 0) -> IterationSpace:
    return zipped(counting(start), iterable)


def backwards(sequence: object) -> IterationSpace | Iterator[object]:
    if type(sequence) is range:
        return space_of(sequence[::-1])
    if type(sequence) not in (TracedRange, RunTimeArray, TracedArray, *GROWING, tuple) and not is_plain(sequence):
        return HOOKS[True].call(reversed)(sequence)
    space = space_of(sequence)
    count = space.length()
    last = to_user(as_value(count - 1), weak=True)  # type: ignore[operator]
    found = _by_index(lambda: count, lambda k: space.at(last - k))
    found.obstacle, found.sources = space.obstacle, space.sources
    return found


def product(*given: object, repeat: int = 1) -> IterationSpace | Iterator[object]:
    """``itertools.product``. Only ranges give an iteration space, since it copies any other argument."""
    if not all(type(part) is range for part in given):
        return allocated(itertools.product(*(HOOKS[True].iterate(part, None) for part in given), repeat=repeat))
    parts = [space_of(part) for part in given * repeat]
    lengths = [int(part.length()) for part in parts]  # type: ignore[arg-type]
    strides = [math.prod(lengths[axis + 1 :]) for axis in range(len(parts))]

    def at(k: Integer) -> tuple[object, ...]:
        return tuple(part.at(k // stride % n) for part, stride, n in zip(parts, strides, lengths, strict=True))

    return IterationSpace(lambda: math.prod(lengths), at, lambda: itertools.product(*parts))


def indices(*shape: Any) -> IterationSpace | Iterator[object]:
    """``np.ndindex``."""
    return product(*map(range, shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape))
