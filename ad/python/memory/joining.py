"""Infers the abstract type of an object, and joins two abstract types into one that covers both."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from flatgrad.ad import labelled
from flatgrad.ad.core import Tracer, heap, tree, type_of
from flatgrad.ad.core.libraries import is_library
from flatgrad.ad.core.tracing import PoisonTracer
from flatgrad.ad.numpy.boundary import is_numeric
from flatgrad.ad.numpy.carry import LeafType
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.extents.lengths import bound, has_bound, is_traced
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python.memory.abstract import (
    AbstractType,
    Composite,
    ConstantType,
    ContentsType,
    Leaf,
    ListType,
    PoisonType,
    Ragged,
    TaggedUnionType,
)
from flatgrad.ad.python.memory.promotion import is_awake, read
from flatgrad.ad.python.memory.regions import Region
from flatgrad.ad.python.memory.session import is_older, local, look
from flatgrad.ad.python.memory.slots import ANYTHING, ArrayContents, Items, Location
from flatgrad.ad.python.memory.standins import Poison, TaggedUnion, rows_of
from flatgrad.ad.python.memory.views import is_plain, is_subclass, owner_of

_DEEPEST, _MOST_OPTIONS = 8, 16
_OUTLIVED = "uses a value from a function that has ended; return it from there instead of storing it"


def is_decomposable(cls: type) -> bool:
    """Whether instances can be flattened: trees, and plain Python classes without slots."""
    if tree.kind_of(cls) or cls is SimpleNamespace:
        return cls is not type(None)
    is_plain = all(not is_library(base.__module__) or base.__module__ in ("abc", "typing") for base in cls.__mro__[:-1])
    return is_plain and cls is not object and not any(vars(base).get("__slots__") for base in cls.__mro__)


def _why_poisoned(value: object) -> str | None:
    if not isinstance(value, Tracer) or value.owner.alive:
        return None
    return value.owner.epitaph if type(value) is PoisonTracer else _OUTLIVED


def structural_type(value: object, inner: Callable[[object], AbstractType]) -> AbstractType | None:
    """The abstract type of the object's outermost level, with ``inner`` for its parts. None if it is opaque."""
    if type(value) is Poison:
        return PoisonType(value.reason)
    if type(value) is TaggedUnion:
        return join_all([TaggedUnionType(()), *map(inner, value.options)])
    if type(value) is RunTimeArray:
        if not all(map(has_bound, value.lengths)):
            return PoisonType("uses an array of unbounded length that a traced branch or a compiled loop has made")
        return Ragged(tuple(map(bound, value.lengths)), tuple(map(is_traced, value.lengths)), value.dtype)
    if local.reads and type(value) not in heap.ATOMS:
        if is_plain(value):
            local.reads.read_array(value)
        elif is_decomposable(type(value)):
            local.reads.open(value)
    if is_subclass(value):
        (numbers, *attributes), names = Composite.kind_of(type(value)).flatten(value)
        return Composite(type(value), names, (general(numbers), *map(inner, attributes)))
    if is_numeric(value):
        array = read(value) if is_plain(value) and is_awake(value) else value
        reason = _why_poisoned(array.storage.value) if type(array) is TracedArray else None
        return PoisonType(reason) if reason else Leaf.of(value)
    if type(value) is list and (rows := rows_of(value)):
        if reason := _why_poisoned(rows.guard.value):
            return PoisonType(reason)
        prefix, length = tuple(map(ConstantType, rows.prefix)), None if is_traced(rows.count) else int(rows.count)
        return ListType(rows.item, rows.capacity, prefix, rows.least, rows.most, length, rows.start is not None)
    if labelled.is_table(value) and labelled.holds_traced(value):
        return _table(value)
    if not is_decomposable(type(value)):
        return None
    parts, meta = Composite.kind_of(type(value)).flatten(value)
    return Composite(type(value), meta, tuple(map(inner, parts)))


def _table(value: object) -> Composite:
    look(value)
    columns, layout = Composite.kind_of(type(value)).flatten(value)
    return Composite(
        type(value),
        layout,
        tuple(Leaf(LeafType.of(column), False, None, frozenset({column.dtype.type})) for column in columns),
    )


def general(value: object, depth: int = 0) -> AbstractType:
    """The most general abstract type of an object: each of its numbers is a graph value."""
    aval = structural_type(value, lambda part: general(part, depth + 1)) if depth < _DEEPEST else None
    return aval or ConstantType(value)


def _is_inner(value: Any, region: Region, depth: int = 0) -> bool:
    """Whether an object depends on the region, and so must be rebuilt once that has ended."""
    kind = type(value)
    if kind is TracedArray:
        return bool(value.steps and not depth) or region.holds(value.storage)
    if is_plain(value) or is_subclass(value):
        return not is_older(owner_of(value), region.level)
    if kind in (TaggedUnion, Poison, RunTimeArray):
        return not depth or kind is not Poison
    if labelled.is_table(value) and labelled.holds_traced(value):
        return any(_is_inner(column, region, 1) for column in Composite.kind_of(kind).flatten(value)[0])
    if not is_decomposable(kind) or depth > 3:
        return False
    if issubclass(kind, tuple) and not depth:
        return True
    if not is_older(value, region.level):
        return True
    if any(slot.owner is value for slot, _ in region.journal.values()) or rows_of(value):
        return False
    return any(_is_inner(part, region, depth + 1) for part in Composite.kind_of(kind).flatten(value)[0])


def describe(value: object, region: Region, depth: int = 0) -> AbstractType:
    """The abstract type of a value at the end of a region. Parts that come from outside it stay constant."""
    if depth < _DEEPEST and _is_inner(value, region):
        return structural_type(value, lambda part: describe(part, region, depth + 1)) or ConstantType(value)
    return ConstantType(value)


def aval_in(slot: Location, value: Any, before: object, region: Region) -> AbstractType | None:
    """The abstract type of a slot's ``value``, given that it held ``before`` when the region began."""
    if value is ANYTHING:
        return None
    if type(slot) is ArrayContents:
        reason = _why_poisoned(value)
        return ContentsType(type_of(value), reason is not None, reason or "")
    if type(slot) is Items:
        kept = {id(item) for item in before}  # type: ignore[attr-defined]
        if len(value) == 1 and type(value[0]) is Poison:
            return PoisonType(value[0].reason)
        return structural_type(
            value, lambda item: ConstantType(item) if id(item) in kept else describe(item, region, 1)
        )
    return (
        ConstantType(value)
        if value is before and not isinstance(value, TaggedUnion | Poison)
        else describe(value, region)
    )


def _generalised(aval: AbstractType) -> AbstractType:
    """The abstract type with its constant numbers turned into graph values."""
    if type(aval) is ConstantType:
        return general(aval.value)
    if type(aval) is Composite:
        return dataclasses.replace(aval, parts=tuple(map(_generalised, aval.parts)))
    return aval


def with_uniform_items(aval: Composite) -> Composite:
    """A list's abstract type with one type for all its items, if they have one."""
    item = join_all(list(map(_generalised, aval.parts))) if aval.cls is list else None
    return dataclasses.replace(aval, parts=(item,) * len(aval.parts)) if item and is_uniform(item) else aval


def _as_listed(aval: AbstractType, like: AbstractType) -> ListType | None:
    if type(aval) is not Composite or aval.cls is not list:
        return aval if type(aval) is ListType else None
    others = [like.item] if type(like) is ListType else list(map(_generalised, like.parts))  # type: ignore[attr-defined]
    item = functools.reduce(join, dict.fromkeys([*map(_generalised, aval.parts), *others]))
    prefix = tuple(aval.parts[: next((k for k, p in enumerate(aval.parts) if type(p) is not ConstantType), None)])
    count = len(aval.parts)
    return ListType(item, count, prefix, count, count, count) if is_uniform(item) else None  # type: ignore[arg-type]


def is_uniform(aval: AbstractType) -> bool:
    """Whether objects of this abstract type can be stacked."""
    return all(map(is_uniform, aval.parts)) if type(aval) is Composite else type(aval) in (Leaf, ConstantType)


def _lists(a: AbstractType, b: AbstractType) -> AbstractType | None:
    first, second = _as_listed(a, b), _as_listed(b, a)
    if first is None or second is None or not is_uniform(item := join(first.item, second.item)):
        return None
    pairs = list(zip(first.prefix, second.prefix, strict=False))
    prefix = first.prefix[: next((k for k, (x, y) in enumerate(pairs) if x != y), len(pairs))]
    capacity = max(first.capacity, second.capacity)
    least, most = min(first.least, second.least), max(first.most, second.most)
    length = first.length if first.length == second.length else None
    return ListType(item, capacity, prefix, least, most, length, first.is_ring or second.is_ring)


def as_ragged(aval: AbstractType) -> Ragged | None:
    if type(aval) is Leaf and not aval.is_scalar:
        return Ragged(aval.type.shape, (False,) * len(aval.type.shape), aval.type.dtype)
    return aval if type(aval) is Ragged else None


def widened(a: Ragged | None, b: Ragged | None) -> Ragged | None:
    """Join two array types, giving a run-time length to each axis on which their sizes differ."""
    if a is None or b is None or (a.dtype, len(a.sizes)) != (b.dtype, len(b.sizes)):
        return None
    moves = tuple(x or y or m != n for x, y, m, n in zip(a.moves, b.moves, a.sizes, b.sizes, strict=True))
    return Ragged(tuple(map(max, a.sizes, b.sizes)), moves, a.dtype)


def _raggeds(a: Ragged | None, b: Ragged | None) -> Ragged | None:
    """Like ``widened``, but None if that needs a run-time length on an axis where neither has one."""
    if a is None or b is None or (both := widened(a, b)) is None:
        return None
    return both if both.moves == tuple(x or y for x, y in zip(a.moves, b.moves, strict=True)) else None


def _is_list(aval: AbstractType) -> bool:
    return type(aval) is ListType or (type(aval) is Composite and aval.cls is list)


def _merged(a: AbstractType, b: AbstractType) -> AbstractType | None:
    """Join two abstract types without making a tagged union. None if that is impossible."""
    if a == b and not _is_list(a):
        return a
    both_kept = type(a) is ConstantType and type(b) is ConstantType
    a, b = (
        (structural_type(aval.value, ConstantType) or aval) if type(aval) is ConstantType else aval for aval in (a, b)
    )
    if not both_kept and any(type(aval) is Composite and labelled.is_table_class(aval.cls) for aval in (a, b)):
        a, b = (_table(x.value) if type(x) is ConstantType and labelled.is_table(x.value) else x for x in (a, b))
    if type(a) is PoisonType or type(b) is PoisonType:
        return a if type(a) is PoisonType else b
    if type(a) is ContentsType and type(b) is ContentsType:
        return a if a.is_poisoned else b
    if type(a) is Leaf and type(b) is Leaf:
        return a.join(b)
    if type(a) is Composite and type(b) is Composite:
        if both_kept and a.is_mutable:
            return None  # a tagged union of the objects themselves preserves their identity
        if (a.cls, len(a.parts)) == (b.cls, len(b.parts)) and a.meta == b.meta:
            return Composite(a.cls, a.meta, tuple(map(join, a.parts, b.parts)))
    if _is_list(a) and _is_list(b):
        return _lists(a, b)
    return _raggeds(as_ragged(a), as_ragged(b))


def _options(aval: AbstractType) -> Sequence[AbstractType]:
    if type(aval) is ConstantType and type(aval.value) is TaggedUnion:
        return [ConstantType(option) for option in aval.value.options]
    return aval.avals if type(aval) is TaggedUnionType else [aval]


def join(a: AbstractType, b: AbstractType) -> AbstractType:
    if a == b and type(a) is ConstantType:
        return a
    avals = list(_options(a))
    for new in _options(b):
        for k, old in enumerate(avals):
            if (merged := _merged(old, new)) is not None:
                avals[k] = merged
                break
        else:
            avals.append(new)
    if poison := [aval for aval in avals if type(aval) is PoisonType]:
        return poison[0]
    if len(avals) > _MOST_OPTIONS:
        return PoisonType("uses a value that has too many possible types or shapes, depending on traced conditions")
    is_union = any(
        type(aval) is TaggedUnionType or type(getattr(aval, "value", None)) is TaggedUnion for aval in (a, b)
    )
    return TaggedUnionType(tuple(avals)) if len(avals) > 1 or is_union else avals[0]


def join_all(avals: Sequence[AbstractType | None]) -> AbstractType | None:
    present = [aval for aval in avals if aval is not None]
    return functools.reduce(join, present) if present else None


def any_part(aval: AbstractType | None, test: Callable[[AbstractType], bool]) -> bool:
    parts = getattr(aval, "parts", None) or getattr(aval, "avals", ())
    return aval is not None and (test(aval) or any(any_part(part, test) for part in parts))


def is_lossy(aval: AbstractType) -> bool:
    """Whether an object rebuilt from this type loses information that Python's would have, such as its exact type."""

    def loses(part: AbstractType) -> bool:
        return part.is_lossy if type(part) is Leaf else type(part) not in (ConstantType, ContentsType)

    return any_part(aval, loses)
