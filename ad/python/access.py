"""The hooks for subscripts."""

import collections
import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from flatgrad.ad.core import heap, refuse, state
from flatgrad.ad.core.device import is_cupy
from flatgrad.ad.core.dispatch import is_of_pandas, is_sparse
from flatgrad.ad.core.libraries import is_traceable
from flatgrad.ad.core.types import Array
from flatgrad.ad.numpy import extents
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.extents.lengths import as_value, position
from flatgrad.ad.numpy.functions.creation import asarray
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.numpy.integers import integer
from flatgrad.ad.numpy.values import holds_traced
from flatgrad.ad.primitives.effects import require
from flatgrad.ad.python import operators, subclasses, tables
from flatgrad.ad.python.control.branches import split
from flatgrad.ad.python.control.spaces import TracedRange, space_of
from flatgrad.ad.python.control.statements import select, truth
from flatgrad.ad.python.iteration import iterate
from flatgrad.ad.python.memory import ledger, lists, promotion, queues, scalars, sparse_writes
from flatgrad.ad.python.memory.abstract import Composite
from flatgrad.ad.python.memory.exposure import chosen, current, exposed, key
from flatgrad.ad.python.memory.keys import derived, key_in
from flatgrad.ad.python.memory.mutation import is_traced_data, store_entry, whole, will_change
from flatgrad.ad.python.memory.promotion import is_unknown_array
from flatgrad.ad.python.memory.regions import can_unroll, is_known, will_write
from flatgrad.ad.python.memory.session import allocated, local, look
from flatgrad.ad.python.memory.slots import UNBOUND, Entry, Items, inherits
from flatgrad.ad.python.memory.standins import GROWING, Digest, TaggedUnion
from flatgrad.ad.python.memory.text import holds_unknown
from flatgrad.ad.python.memory.unhooked import PURE, require_accepts_traced, require_current, require_hashable, unhooked
from flatgrad.ad.python.memory.views import is_any_plain, is_plain, is_subclass, owner_of, plain_view
from flatgrad.ad.python.methods import as_array, resolved, special
from flatgrad.ad.scipy.sparse.array import SparseArray

T = TypeVar("T")
_NUMBERS = operators.SIMPLE - {TracedArray}
_INTEGERS = {int, np.int64}
_SEQUENCES = (list, tuple, range, collections.deque)
_MOST_OPTIONS = 16  # the most objects that a traced index may choose among


def _union_in(index: object) -> int | None:
    entries = index if type(index) is tuple else (index,)
    return next((k for k, part in enumerate(entries) if type(part) is TaggedUnion), None)


def _each_index(index: Any, use: Callable[[object], T]) -> T:
    if type(index) is TaggedUnion:
        return split(index, use)
    k = _union_in(index)
    return split(index[k], lambda option: use((*index[:k], option, *index[k + 1 :])))  # type: ignore[operator]


def _array_index(index: object) -> Any:
    if type(index) is tuple:
        return tuple(map(_array_index, index))
    if type(index) is slice and np.ndarray in map(type, parts := (index.start, index.stop, index.step)):
        return slice(*map(current, parts))
    return index if type(index) in (int, slice, TracedArray) else as_data(index)


def as_data(x: Any) -> Any:
    if is_subclass(x):  # NumPy's indexing uses only its numbers
        return current(plain_view(x))
    return exposed(x, lists.as_array) if type(x) in (list, tuple) else current(as_array(x))


def _traced_item(array: Any, index: object) -> object:
    return extents.subscript(array, index) if extents.is_run_time(index) else array[index]


def _needs_handle(array: np.ndarray, x: object) -> bool:
    """Whether the index or values ``x`` require the array's handle. CuPy accepts no handle, even one of constants."""
    return is_traced_data(x) or (type(array) is not np.ndarray and holds_traced([x]))


def _array_item(array: np.ndarray, index: Any) -> object:
    entries = index if type(index) is tuple else (index,)
    if _needs_handle(array, index) and promotion.is_promotable(array):
        is_copy = len(entries) == array.ndim and all(type(e) in (int, TracedArray) for e in entries)
        is_copy |= any(getattr(part, "ndim", 0) for part in entries)
        held = promotion.read(array, index)
        return _traced_item(asarray(held) if is_copy else promotion.handle_of(array), index)
    require_current([e for e in entries if type(e) not in (int, slice)], "an array's __getitem__")
    part = array[index]
    if is_cupy(part) and not part.ndim and not any(e is ... for e in entries):
        part = part.copy()  # a scalar is a copy in NumPy, and in a compiled loop
    if is_plain(part) and part.base is not None and owner_of(part) is owner_of(array):
        return part
    held = promotion.read(array, index)
    if held is not array:
        return held[index]
    if is_plain(part) and not array.dtype.hasobject:
        allocated(owner_of(part))
    return part


def _picked(options: list[object], index: TracedArray) -> object:
    """Choose among arbitrary objects by a traced index, which gives a tagged union."""
    if is_known(index.value) and can_unroll():
        raise refuse("takes an item by a traced index from a list of something other than numbers or equal arrays")
    if len(options) > _MOST_OPTIONS:
        return options[index]
    return TaggedUnion(as_value(position(integer(index), len(options), 0)), options)


def _sequence_item(items: Any, index: Any) -> object:
    if rows := lists.usable_rows(items):
        return lists.part_of(rows, index) if type(index) is slice else lists.item_at(rows, integer(index))
    if type(index) is slice and is_traced_data(index) and type(items) is list and (rows := lists.stacked(items)):
        return lists.part_of(rows, index)
    if not is_unknown_array(index):
        base: Any = next(cls for cls in _SEQUENCES if isinstance(items, cls))
        found = base.__getitem__(items, current(index))
        return allocated(found) if type(index) is slice and base is list else found
    if type(items) is range:
        return space_of(items).at(TracedArray(as_value(position(integer(index), len(items), 0))).item())
    if lists.is_repetition(items):
        position(integer(index), len(items), 0)
        return items[0]
    is_light = not is_known(index.value) or not can_unroll() or space_of(items).obstacle is None
    rows = lists.stacked(items) if is_light else None
    return lists.item_at(rows, integer(index)) if rows else _picked(list(items), index)


def if_bound(held: Any, missing: Callable[[], object]) -> Any:
    """The contents of an entry or attribute, or ``missing()`` on the paths where it was never assigned."""
    if type(held) is not TaggedUnion or not any(option is UNBOUND for option in held.options):
        return held
    return select(operators.is_bound(held), lambda: split(held, lambda option: option), missing)


def _missing(owner: dict[Any, object], index: object) -> object:
    if method := special(owner, "__missing__"):
        return method(owner, index)
    if not isinstance(owner, collections.defaultdict) or owner.default_factory is None:
        raise KeyError(index)
    store_entry(owner, key(index), value := resolved(owner.default_factory)())
    return value


def entry(owner: dict[Any, object], index: Any, missing: Callable[[object], object] | None = None) -> object:
    """``dict.__getitem__``. If ``missing`` is given, it is called with a key that is absent."""
    if type(index) is TaggedUnion:
        return split(index, lambda option: entry(owner, option, missing))
    if local.reads and is_unknown_array(index):
        local.reads.open(owner)
    if is_unknown_array(index) and index.scalar and owner and all(type(own) in (int, bool) for own in whole(owner)):
        found, values = np.equal(np.array(list(dict.keys(owner))), index), list(dict.values(owner))
        if missing is not None or hasattr(type(owner), "__missing__"):
            absent = functools.partial(missing or functools.partial(_missing, owner), index)
            return select(truth(np.any(found)), lambda: _sequence_item(values, np.argmax(found)), absent)
        require(np.any(found).value, lambda batch_index, n: KeyError(n), index.value)  # type: ignore[attr-defined]
        return _sequence_item(values, np.argmax(found))
    absent = functools.partial(missing or functools.partial(_missing, owner), index := key_in(owner, index))
    if not inherits(index, "__hash__"):
        require_hashable(index)
    held = local.reads.read(Entry(owner, index)) if local.reads else dict.get(owner, index, UNBOUND)
    return absent() if held is UNBOUND else if_bound(held, absent)


def _is_element(array: np.ndarray, index: object) -> bool:
    if type(index) is int:
        return array.ndim == 1
    return type(index) is tuple and len(index) == array.ndim and _INTEGERS.issuperset(map(type, index))


def item(container: Any, index: Any) -> Any:
    """``container[index]``."""
    kind = type(container)
    if kind is TracedArray and type(index) is str:
        scalars.require_allowed(operator.getitem, container, index)
    if kind is TracedArray and container.scalar and state.catching:
        is_mask = type(index) is TracedArray and index.scalar and index.dtype == bool
        scalars.like(container)[is_mask or (0 if holds_unknown(index) else index)]  # raises the error that Python would
    if reads := local.reads:
        if type(index) is int and kind in GROWING:
            if (found := reads.item(container, index)) is not UNBOUND:
                return found
        elif kind is list and type(index) is slice and (found := reads.last(container, index)) is not None:
            return found
        elif kind is np.ndarray and is_traced_data(index):
            kind = type(container := reads.as_traced_operand(container))
        elif isinstance(container, GROWING):
            reads.open(container)
        reads.look([index])
    if type(index) is int and (kind is TracedArray or kind is tuple or (kind is list and len(container) != 1)):
        return container[index]
    if kind is np.ndarray and _is_element(container, index):
        return promotion.read(container, index)[index]
    if kind is dict and type(index) is str and not (local.now.unordered or reads or state.shown):
        return container[index]
    if kind is Digest and type(index) is slice:
        return derived(operator.getitem, container, index)
    if kind is TaggedUnion:
        return split(container, lambda option: item(option, index))
    if local.now.has_stand_ins and _union_in(index) is not None:
        return _each_index(index, functools.partial(item, container))
    if kind is TracedArray or kind is RunTimeArray:
        return _traced_item(container, _array_index(index))
    if is_plain(container):
        return _array_item(container, _array_index(index))
    if method := special(container, "__getitem__"):
        return method(container, index)
    return native_item(container.specialised() if kind is TracedRange else container, index)


def native_item(container: Any, index: Any) -> Any:
    """``container[index]`` as the built-in base class does it, ignoring a subclass's override."""
    kind = type(container)
    if isinstance(container, _SEQUENCES):
        if local.reads:
            if not is_unknown_array(index):
                local.reads.open(container)
            else:
                look(container)
        return _sequence_item(container, index)
    if isinstance(container, dict):
        return entry(container, index)
    if is_subclass(container) and subclasses.needs_tracing(container, index):
        return subclasses.method(container, "__getitem__", index)
    if container is np.r_ or container is np.c_:
        return _joined(container, _array_index(index))
    if kind is np.flatiter:
        return _flat_item(container.base, index)
    if is_sparse(container):
        look(container)
    if isinstance(container, SparseArray) and container.is_listed:
        return allocated(container[_array_index(index)])
    if is_sparse(container):
        return allocated(current(container)[_array_index(index)])
    look(container)
    if is_of_pandas(container) and tables.needs_tracing(container, index):
        return tables.item(container, index)
    own, index = current(container), _array_index(index) if local.now.promotions else index
    if isinstance(own, type | str) or getattr(kind, "_wraps_arrays", False):
        return own[index]
    return unhooked(operator.getitem, (own, index), {}, PURE)


def _flat_item(array: Any, index: object) -> object:
    plain = plain_view(array)
    found = item(plain.reshape(-1), index) if plain.flags.c_contiguous else current(plain).flat[_array_index(index)]
    if not np.ndim(found):
        return found
    found = resolved(np.array)(found) if type(index) is slice or index is ... else found
    return subclasses.viewed_as(found, type(array), array) if is_subclass(array) else found


def _joined(how: Any, index: object) -> Array:
    """``np.r_`` and ``np.c_``."""
    parts = index if type(index) is tuple else (index,)
    if not is_traced_data(parts) or isinstance(parts[0], str):
        return allocated(how[index])
    arrays = [np.r_[part] if type(part) is slice else part if np.isscalar(part) else asarray(part) for part in parts]
    dtype = np.result_type(*arrays)
    arrays = [asarray(array, dtype) for array in arrays]
    return np.concatenate(list(map(np.atleast_1d, arrays))) if how is np.r_ else np.column_stack(arrays)


def _store_in_array(array: Any, index: object, value: Any) -> None:
    if type(value) is RunTimeArray or extents.is_run_time(index):
        extents.assign(array, index, value)
    else:
        array[index] = value


def _as_stored(array: Any, index: Any, value: Any) -> Any:
    """NumPy calls ``float`` on an instance of a subclass to store it as one element. Do that with hooks."""
    if not (is_subclass(value) and array.dtype.kind == "f"):
        return value
    entries = index if type(index) is tuple else (index,)
    are_numbers = all(type(x) in _INTEGERS or (type(x) is TracedArray and x.scalar) for x in entries)
    return subclasses.as_floats(value) if are_numbers and len(entries) == array.ndim else value


def store_item(container: Any, index: Any, value: Any) -> None:
    kind = type(container)
    if kind is TracedArray and container.scalar and state.catching:
        scalars.require_allowed(operator.setitem, container, 0, 0)
    if kind in (np.ndarray, TracedArray) and type(value) not in operators.SIMPLE:
        value = _as_stored(container, index, value)
    if reads := local.reads:
        if kind is TracedArray and type(value) is np.ndarray:
            value = reads.as_traced_operand(value)
        reads.look([index] if isinstance(container, dict | list) and type(index) is not slice else [index, value])
        if isinstance(container, GROWING):
            reads.open(container)
    if kind is np.ndarray and type(value) in _NUMBERS and not local.now.has_stand_ins and _is_element(container, index):
        promotion.written(container, False, index)[index] = value
    elif kind is TracedArray and type(index) is int and type(value) in operators.SIMPLE:
        container[index] = value
    elif kind is TaggedUnion:
        split(container, lambda option: store_item(option, index, value))
    elif local.now.has_stand_ins and _union_in(index) is not None:
        _each_index(index, lambda option: store_item(container, option, value))
    elif type(value) is TaggedUnion and (kind in (TracedArray, RunTimeArray, np.flatiter) or is_plain(container)):
        split(value, functools.partial(store_item, container, index))
    elif kind is TracedArray or kind is RunTimeArray:
        _store_in_array(container, _array_index(index), as_data(value))
    elif is_plain(container):
        index, value = _array_index(index), as_data(value) if container.dtype != object else value
        ledger.expose([container] if container.dtype == object else [])
        target = promotion.written(container, _needs_handle(container, (value, index)), index)
        if target is container:
            require_current([value] if container.dtype != object else [], "an array's __setitem__")
            container[index] = value
        else:
            _store_in_array(target, index, value)
            promotion.rest(container)
    elif method := special(container, "__setitem__"):
        method(container, index, value)
    else:
        store_natively(container, index, value)


def store_natively(container: Any, index: Any, value: Any) -> None:
    """``container[index] = value`` as the built-in base class does it, ignoring a subclass's override."""
    if isinstance(container, GROWING):
        if type(index) is not slice and (lists.usable_rows(container) or is_unknown_array(index)):
            lists.assign(container, integer(index), value)
        else:
            will_write(Items(lists.expand(container)))
            base: Any = list if isinstance(container, list) else collections.deque
            base.__setitem__(container, index, iterate(value) if type(index) is slice else value)
    elif isinstance(container, dict):
        store_entry(container, key_in(container, index), value)
    elif is_subclass(container):
        store_item(plain_view(container), index, value)
    elif type(container) is np.flatiter:
        index, value = _array_index(index), as_data(value)
        promotion.written(plain_view(container.base), is_traced_data((index, value))).flat[index] = value
        promotion.rest(container.base)
    elif is_of_pandas(container) and tables.needs_tracing(container, index, value):
        tables.store(container, index, value)
    else:
        store_in_object(container, lambda own: operator.setitem(own, _array_index(index), as_data(value)), value, index)


def store_in_object(thing: object, store: Callable[[Any], None], value: object, index: object = None) -> None:
    """Store into a library's object or ours. If one of ours wraps a plain array, a traced value promotes that array."""
    data = getattr(thing, "data", None) if getattr(type(thing), "_wraps_arrays", False) else None
    if is_plain(data) and (target := promotion.written(data, is_traced_data(value))) is not data:
        kind = Composite.kind_of(type(thing))
        store(kind.unflatten(kind.flatten(thing)[1], [target]))
        promotion.rest(data)
        return
    will_change(thing, f"writes to a {type(thing).__name__}")
    sparse_writes.admit(thing, as_data(value))
    own = thing if isinstance(thing, SparseArray) else current(thing)
    if is_traceable(type(own)) and not is_any_plain(own):
        store(own)
    else:
        require_accepts_traced(
            own, [own, *heap.reach([as_data(value), index], heap.is_code)], f"a {type(own).__name__}"
        )
        unhooked(store, [own], {}, PURE, own)


class ItemsOf:
    """A proxy for stores and deletions. ``items_of(x)[i] = v`` keeps Python's order of evaluation."""

    __slots__ = ("container",)

    def __init__(self, container: object) -> None:
        self.container = container

    def __setitem__(self, index: object, value: object) -> None:
        store_item(self.container, index, value)

    def __delitem__(self, index: object) -> None:
        container: Any = self.container
        if method := special(container, "__delitem__"):
            method(container, index)
            return
        if isinstance(container, GROWING):
            queues.pop(container, index)
            return
        if type(container) is TaggedUnion:
            container = chosen(container)
        will_change(whole(container), f"deletes from a {type(container).__name__}")
        del container[key(index) if isinstance(container, dict) else index]
