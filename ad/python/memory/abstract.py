"""Abstract types (avals): the structure of a Python object, with its numbers left out.

An abstract type flattens an object into graph values (``take``) and rebuilds it from them (``build``). A branch or loop
needs one abstract type that covers all that a slot may hold; ``joining.py`` finds it.
"""

import builtins
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from flatgrad.ad import labelled
from flatgrad.ad.core import ArrayType, Tracer, refuse, tree, type_of, with_weak, zeros
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.libraries import is_traceable
from flatgrad.ad.core.tracing import PoisonTracer
from flatgrad.ad.core.types import Shape, Value, Values
from flatgrad.ad.numpy.boundary import is_numeric, is_weak_leaf, to_value
from flatgrad.ad.numpy.carry import LeafType
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.extents.lengths import as_value, is_traced
from flatgrad.ad.numpy.functions import mixed
from flatgrad.ad.numpy.functions.shapes import UnknownStrides, has_unknown_layout, unknown_strides
from flatgrad.ad.numpy.functions.ufuncs import to_dtype
from flatgrad.ad.numpy.handle import Storage, TracedArray, ViewStep
from flatgrad.ad.numpy.integers import INT64, Fact, fact_of, integer, with_fact
from flatgrad.ad.primitives.effects import Guard, require
from flatgrad.ad.primitives.elementwise import converted, where
from flatgrad.ad.primitives.indexing import update
from flatgrad.ad.python.memory import instances, scalars
from flatgrad.ad.python.memory.aliases import storage_of
from flatgrad.ad.python.memory.promotion import read
from flatgrad.ad.python.memory.session import allocated, local
from flatgrad.ad.python.memory.slots import ANYTHING, Items
from flatgrad.ad.python.memory.standins import Growing, Poison, Rows, TaggedUnion, rows_of
from flatgrad.ad.python.memory.views import is_plain, is_subclass

_INDEX = ArrayType((), INT64)


class Flattened:
    """The result of flattening objects. ``objects`` lists, for each mutable position, the objects that may be there."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.objects: list[list[object]] = []

    @property
    def sources(self) -> list[list[Storage]]:
        """For each mutable position, the storages that may be there."""
        found = [[x if isinstance(x, Storage) else storage_of(x) for x in some] for some in self.objects]
        return [[storage for storage in some if storage is not None] for some in found]


class BuildInputs:
    """The values to rebuild objects from.

    ``objects`` collects what is built at each mutable position. ``instead`` maps a position to an existing array to use
    there, and ``same`` to an earlier position that holds the identical array on every path.
    """

    def __init__(
        self, values: Iterable[Value], instead: dict[int, object] | None = None, same: dict[int, int] | None = None
    ) -> None:
        self.values, self.instead, self.same = iter(values), instead or {}, same or {}
        self.objects: list[Any] = []

    def made(self, thing: object) -> object:
        """Record the object built for the next mutable position, and return the object to use there."""
        earlier = self.objects[self.same[place]] if (place := len(self.objects)) in self.same else None
        is_same = type(earlier) is TracedArray and type(thing) is TracedArray and type_of(earlier) == type_of(thing)
        self.objects.append(None if is_same else thing)
        return earlier if is_same else self.instead.get(place, thing)

    @property
    def storages(self) -> list[Callable[[], Storage | None]]:
        return [
            functools.partial(lambda x: x if x is None or isinstance(x, Storage) else storage_of(x), x)
            for x in self.objects
        ]


def _type_mismatch() -> TraceError:
    """The error for a value that no longer fits its abstract type, which was inferred under another path's writes."""
    return refuse("mutates an object on one path of a traced branch, and replaces it on the other")


class AbstractType:
    def fits(self, value: object) -> bool:
        """Whether this type covers ``value``."""
        raise NotImplementedError

    def take(self, value: object, out: Flattened) -> None:
        """Append the flattened ``value`` to ``out``. ANYTHING flattens to zeros."""

    def build(self, given: BuildInputs) -> object:
        """Rebuild an object, consuming its values from ``given``."""
        raise NotImplementedError

    def taken(self, value: object) -> Flattened:
        self.take(value, out := Flattened())
        return out


@dataclass(frozen=True, eq=False)
class ConstantType(AbstractType):
    """An object that is identical on every path, and so needs no graph values."""

    value: Any

    def fits(self, value: object) -> bool:
        own = self.value
        is_constant = isinstance(own, int | float | complex | str | np.generic | range)
        return value is own or (is_constant and type(value) is type(own) and repr(value) == repr(own))

    def take(self, value: object, out: Flattened) -> None:
        if value is not ANYTHING and not self.fits(value):
            raise _type_mismatch()

    def build(self, given: BuildInputs) -> object:
        return self.value

    def __eq__(self, other: object) -> bool:
        return type(other) is ConstantType and self.fits(other.value)

    def __hash__(self) -> int:
        return 0


@dataclass(frozen=True)
class PoisonType(AbstractType):
    reason: str = field(compare=False)

    def fits(self, value: object) -> bool:
        return True

    def build(self, given: BuildInputs) -> object:
        return Poison(self.reason)


@dataclass(frozen=True)
class ContentsType(AbstractType):
    """The contents of an array that is written in place."""

    type: ArrayType
    is_poisoned: bool = False
    reason: str = field(default="", compare=False)

    def take(self, value: Any, out: Flattened) -> None:
        out.values += [] if self.is_poisoned else [value]

    def build(self, given: BuildInputs) -> object:
        return PoisonTracer(self.type, self.reason) if self.is_poisoned else next(given.values)


def _strides_of(x: Any) -> Shape | None:
    """The strides of a copy of ``x``: None for C order, a tuple for Fortran order, and otherwise unknown."""
    if has_unknown_layout(x) or not (x.flags.c_contiguous or x.flags.f_contiguous):
        return unknown_strides(x.shape)
    return None if x.flags.c_contiguous else tuple(np.cumprod((1, *x.shape[:-1])).tolist())


@dataclass(frozen=True)
class Leaf(AbstractType):
    """A number or an array. The graph holds it in one dtype; in Python it may have any of ``types``, by path."""

    type: LeafType
    is_scalar: bool
    stride: Shape | None = None
    types: frozenset[builtins.type] = frozenset()
    is_writable: bool = True

    @classmethod
    def of(cls, x: Any) -> "Leaf":
        own = LeafType.of(x)
        if x.scalar if type(x) is TracedArray else not isinstance(x, np.ndarray) and not np.ndim(x):
            return cls(own, True, None, mixed.narrow_types(x))
        types = mixed.types_of(x) if type(x) is TracedArray else frozenset({own.dtype.type})
        return cls(own, False, _strides_of(x), types, getattr(x.flags, "writeable", True))

    @property
    def is_lossy(self) -> bool:
        return len(self.types) > 1 or type(self.stride) is UnknownStrides

    def _survives_in(self, dtype: np.dtype) -> bool:
        """Whether a cast to ``dtype`` keeps the value and, for an integer, the width at which it overflows."""
        own = self.type.dtype
        if own == dtype:
            return True
        if any(kind.kind in "iu" and kind != INT64 for kind in (own, dtype)):
            return False
        is_short = self.types.isdisjoint((float, complex)) and np.can_cast(np.float32, dtype)
        return dtype_kind(own) not in "fc" or np.can_cast(own, dtype) or is_short

    def join(self, other: "Leaf") -> "Leaf | None":
        """The type that covers both, or None. Scalars are promoted as in arithmetic, if that loses nothing."""
        a, b = self.type, other.type
        if (a.shape, self.is_scalar, self.is_writable) != (b.shape, other.is_scalar, other.is_writable):
            return None
        dtype = np.result_type(*(t.dtype.type(0).item() if t.weak else t.dtype for t in (a, b)))
        if not (self._survives_in(dtype) and other._survives_in(dtype) if self.is_scalar else a.dtype == b.dtype):
            return None
        types = self.types | other.types
        types -= {kind for kind, wider in mixed.SUPERTYPES.items() if wider in types}
        stride = self.stride if self.stride == other.stride else unknown_strides(a.shape)
        return Leaf(LeafType(a.shape, dtype, a.weak and b.weak), self.is_scalar, stride, types, self.is_writable)

    def fits(self, value: object) -> bool:
        return is_numeric(value) and not is_subclass(value) and self.join(Leaf.of(value)) == self

    def take(self, value: Any, out: Flattened) -> None:
        out.objects += [] if self.is_scalar else [[] if value is ANYTHING else [value]]
        if value is ANYTHING:
            out.values.append(zeros(ArrayType(self.type.shape, self.type.dtype)))
            return
        own = to_value(read(value) if is_plain(value) else value)
        if is_weak_leaf(value) and own.dtype.kind == "i" and self.type.dtype.kind in "iu":
            own = to_dtype(with_weak(own, True), self.type.dtype)
        if own.dtype.kind in "iu" and dtype_kind(self.type.dtype) in "fc" and self.is_scalar:
            scalars.require_exact(own, self.type.dtype)
        out.values.append(with_weak(converted(own, self.type.dtype), False))

    def build(self, given: BuildInputs) -> object:
        value = next(given.values)
        if not isinstance(value, Tracer):
            if self.is_scalar:
                return with_weak(value[()], self.type.weak)
            plain = np.array(value, order="F" if type(self.stride) is tuple else "C")
            plain.flags.writeable = self.is_writable
            return given.made(allocated(plain))
        if self.type.weak and value.dtype.kind == "i":
            value = with_fact(value, Fact.between(-np.inf, np.inf, checked=True))
        array = TracedArray(with_weak(value, self.type.weak), self.stride)
        array.scalar = self.is_scalar
        mixed.of_types(array, self.types)
        if not self.is_writable:
            array = array.through(ViewStep(lambda x: x, None), array.shape, array.element_strides)
        return array if self.is_scalar else given.made(array)


@dataclass(frozen=True)
class Ragged(AbstractType):
    """An array of run-time length, held at the start of a fixed-size buffer.

    ``moves`` flags the axes of run-time length. ``slack`` rows of the buffer are reserved for one iteration's growth.
    """

    sizes: Shape
    moves: tuple[bool, ...]
    dtype: np.dtype
    slack: int = 0

    def fits(self, value: Any) -> bool:
        if not hasattr(value, "dtype") or (value.dtype, value.ndim) != (self.dtype, len(self.sizes)):
            return False
        lengths = value.lengths if type(value) is RunTimeArray else value.shape
        triples = zip(lengths, self.sizes, self.moves, strict=True)
        return all(moves or (not is_traced(n) and n == size) for n, size, moves in triples)

    def take(self, value: Any, out: Flattened) -> None:
        if type(value) is TaggedUnion:
            take_any(self, value.index, list(enumerate(value.options)), out)
            return
        blank = zeros(ArrayType(self.sizes, self.dtype))
        if value is ANYTHING:
            out.objects.append([])
            out.values += [blank, *[zeros(_INDEX)] * sum(self.moves)]
            return
        array = RunTimeArray.of(read(value) if is_plain(value) else value)
        out.objects.append([value] if array.memory is not None else [])
        shape = tuple(size if is_traced(n) else int(n) for n, size in zip(array.lengths, self.sizes, strict=True))
        for n, size, moves in zip(array.lengths, self.sizes, self.moves, strict=True):
            if moves and fact_of(n).high > (most := size - self.slack):
                error = TraceError(f"{user_line()} makes an array longer than {most} in a loop; allocate it ahead")
                require(as_value(n <= most), Guard(lambda batch_index, error=error: error))
        if (buffer := array.leading_part_of()) is not None and buffer.shape == self.sizes:
            out.values.append(buffer)
        else:
            part = array.padded(shape) if array.moving else array.frozen()()
            region = tuple(map(range, shape))
            out.values.append(part if shape == self.sizes else update(blank, part, region=region, add=False))
        out.values += [as_value(n) for n, moves in zip(array.lengths, self.moves, strict=True) if moves]

    def build(self, given: BuildInputs) -> object:
        buffer = next(given.values)
        lengths = [
            with_fact(integer(next(given.values)), Fact.between(0, size - self.slack)) if moves else size
            for size, moves in zip(self.sizes, self.moves, strict=True)
        ]
        if any(map(is_traced, lengths)):
            return given.made(RunTimeArray.of(TracedArray(buffer), lengths))
        part = buffer[tuple(map(slice, lengths))]
        return given.made(TracedArray(part) if isinstance(part, Tracer) else allocated(np.array(part)))


def _object_kind(cls: type) -> tree.Kind:
    def put_together(names: Sequence[str], values: Sequence[object]) -> object:
        thing: object = object.__new__(cls)
        vars(thing).update(zip(names, values, strict=True))
        return thing

    return tree.Kind(cls.__name__, lambda thing: (vars(thing).values(), tuple(vars(thing))), put_together)


@dataclass(frozen=True)
class Composite(AbstractType):
    """A tuple, a list, a dict, another tree or an instance of a plain class, with an abstract type for each part."""

    cls: type
    meta: Hashable
    parts: tuple[AbstractType, ...]

    @staticmethod
    def kind_of(cls: Any) -> tree.Kind:
        if issubclass(cls, np.ndarray):
            return tree.kind_of(cls) or instances.kind_of(cls)
        return tree.kind_of(cls) or (labelled.tables.CARRIED if labelled.is_table_class(cls) else _object_kind(cls))

    @property
    def is_mutable(self) -> bool:
        is_frozen = getattr(getattr(self.cls, "__dataclass_params__", None), "frozen", False)
        return not (issubclass(self.cls, tuple) or is_frozen or is_traceable(self.cls))

    def fits(self, value: object) -> bool:
        if type(value) is not self.cls:
            return False
        parts, meta = self.kind_of(self.cls).flatten(value)
        parts = list(parts)
        return meta == self.meta and len(parts) == len(self.parts) and all(map(Composite._fits, self.parts, parts))

    @staticmethod
    def _fits(aval: AbstractType, value: object) -> bool:
        return aval.fits(value)

    def take(self, value: object, out: Flattened) -> None:
        parts, meta = (
            ([value] * len(self.parts), self.meta) if value is ANYTHING else self.kind_of(self.cls).flatten(value)
        )
        if (meta is not self.meta and meta != self.meta) or len(parts := list(parts)) != len(self.parts):
            raise _type_mismatch()
        for aval, part in zip(self.parts, parts, strict=True):
            aval.take(part, out)
        out.objects += [[] if value is ANYTHING else [value]] if self.is_mutable else []

    def build(self, given: BuildInputs) -> object:
        thing = allocated(self.kind_of(self.cls).unflatten(self.meta, [aval.build(given) for aval in self.parts]))
        return given.made(thing) if self.is_mutable else local.now.copies.setdefault(id(thing), thing)


@dataclass(frozen=True)
class ListType(AbstractType):
    """A list held in stacked buffers. Its length is ``length``, or if that is None, known only at run time."""

    item: AbstractType
    capacity: int
    prefix: tuple[ConstantType, ...]
    least: int
    most: int
    length: int | None = None
    is_ring: bool = False

    def fits(self, value: object) -> bool:
        if type(value) is not list:
            return False
        count = rows.count if (rows := rows_of(value)) else len(value)
        is_as_long = self.length is None or (not is_traced(count) and bool(count == self.length))
        return is_as_long and (rows is not None or all(map(self.item.fits, value)))

    def take(self, value: Any, out: Flattened) -> None:
        rows, items = rows_of(value), [] if value is ANYTHING or rows_of(value) else value
        parts = [self.item.taken(item) for item in items]
        start = rows.start if rows and self.is_ring and rows.capacity == self.capacity else None
        held = [] if not rows else rows.in_order(self.capacity) if start is None else rows.buffers
        for k, blank in enumerate(self.item.taken(ANYTHING).values):
            buffer = zeros(ArrayType((self.capacity, *blank.shape), blank.dtype))
            used = held[k] if rows else np.stack([part.values[k] for part in parts]) if parts else buffer
            used = converted(used if len(used) <= self.capacity else used[: self.capacity], blank.dtype)
            region = tuple(map(range, used.shape))
            out.values.append(used if used.shape == buffer.shape else update(buffer, used, region=region, add=False))
        out.values += [as_value(0 if start is None else start)] if self.is_ring else []
        out.values.append(as_value(rows.count if rows else len(items)))
        out.objects.append([rows.guard] if rows else [x for part in parts for some in part.objects for x in some])
        out.objects.append([] if value is ANYTHING else [value])

    def build(self, given: BuildInputs) -> object:
        buffers = [next(given.values) for _ in self.item.taken(ANYTHING).values]
        start = integer(next(given.values)) if self.is_ring else None
        count, guard = integer(next(given.values)), Storage(np.zeros(()))
        count = count if self.length is None else self.length
        least, most = (self.least, self.most) if is_traced(count) else (int(count), int(count))
        count = with_fact(count, Fact.between(least, np.inf))
        prefix = tuple(aval.value for aval in self.prefix)
        items: list[object] = [Rows(self.item, buffers, self.capacity, count, least, most, prefix, guard, start)]
        holds_rows(allocated(items))
        given.made(guard)
        return given.made(items)


@dataclass(frozen=True)
class TaggedUnionType(AbstractType):
    """A tagged union: an index, followed by the values of every option."""

    avals: tuple[AbstractType, ...]

    def fits(self, value: object) -> bool:
        options = value.options if type(value) is TaggedUnion else [value]
        return all(any(aval.fits(option) for aval in self.avals) for option in options)

    def take(self, value: object, out: Flattened) -> None:
        options = value.options if type(value) is TaggedUnion else [] if value is ANYTHING else [value]
        places = [next(k for k, aval in enumerate(self.avals) if aval.fits(option)) for option in options]
        index = as_value(places[0] if places else 0)
        for own, place in list(enumerate(places))[1:]:
            index = where(value.index == own, as_value(place), index)  # type: ignore[attr-defined]
        out.values.append(index)
        for k, aval in enumerate(self.avals):
            mine = [(own, options[own]) for own, place in enumerate(places) if place == k] or [(0, ANYTHING)]
            take_any(aval, getattr(value, "index", index), mine, out)

    def build(self, given: BuildInputs) -> object:
        index, options = next(given.values), [aval.build(given) for aval in self.avals]
        return TaggedUnion(index, options) if isinstance(index, Tracer) else options[int(index)]


def take_any(aval: AbstractType, index: Value, options: Sequence[tuple[int, object]], out: Flattened) -> None:
    """Flatten each option, and select among their values by the traced ``index``."""
    first = aval.taken(options[0][1])
    for own, option in options[1:]:
        other = aval.taken(option)
        first.values = [where(index == own, b, a) for a, b in zip(first.values, other.values, strict=True)]
        first.objects = [a + b for a, b in zip(first.objects, other.objects, strict=True)]
    out.values += first.values
    out.objects += first.objects


def rebuilt(aval: AbstractType, values: Values) -> Any:
    return aval.build(BuildInputs(values))


def holds_rows(items: Growing) -> None:
    """Register a list that may hold ``Rows``, which unhooked code must not see."""
    now = local.now
    if id(items) not in now.lists:
        now.lists[id(items)], now.has_stand_ins = items, True
        now.at_end.append(functools.partial(_leave, items, now.lists))


def _leave(items: Growing, tracked: dict[int, Growing]) -> None:
    """Expand a list that outlives the transform. Known items are kept, and traced ones become poison."""
    if id(items) in tracked and (rows := rows_of(items)):
        count = rows.least + 1 if is_traced(rows.count) else int(rows.count)
        if any(isinstance(value, Tracer) for value in [*rows.buffers, rows.count, rows.start]):
            poison = Poison("uses a traced value that outlived its transform; return it from the function instead")
            Items(items).put([*rows.prefix, *[poison] * (count - len(rows.prefix))])
        else:
            Items(items).put(known_items(rows))


def known_items(rows: Rows) -> list[object]:
    """The items of ``rows`` as plain objects. Its buffers must hold no traced value."""
    first, last = len(rows.prefix), int(rows.count)
    buffers = rows.in_order(last)
    if type(rows.item) is Leaf and rows.item.is_scalar:
        numbers = cast(np.ndarray, buffers[0])[first:last]
        return [*rows.prefix, *(numbers.tolist() if rows.item.type.weak else numbers)]
    return [*rows.prefix, *(rebuilt(rows.item, [buffer[k] for buffer in buffers]) for k in range(first, last))]
