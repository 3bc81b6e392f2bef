"""The hooks for subscripts, attributes, iteration and ``with``."""

import collections
import contextlib
import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from flatgrad.ad.core import refuse, state
from flatgrad.ad.core.device import is_cupy
from flatgrad.ad.core.dispatch import is_sparse
from flatgrad.ad.core.types import Array
from flatgrad.ad.numpy import extents
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.extents.lengths import as_value, position
from flatgrad.ad.numpy.functions.creation import asarray
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.numpy.integers import integer
from flatgrad.ad.numpy.values import holds_traced
from flatgrad.ad.python import operators
from flatgrad.ad.python.control import failures
from flatgrad.ad.python.control.branches import split
from flatgrad.ad.python.control.series import series_of
from flatgrad.ad.python.memory import assembling, lists, promotion, queues
from flatgrad.ad.python.memory.exposure import current, exposed, settled
from flatgrad.ad.python.memory.forms import Composite
from flatgrad.ad.python.memory.mutation import (
    is_traced_data,
    require_carried,
    require_own_iterators,
    store_entry,
    whole,
)
from flatgrad.ad.python.memory.promotion import is_unknown_array
from flatgrad.ad.python.memory.regions import can_unroll, forbid, is_known, is_outside, will_write
from flatgrad.ad.python.memory.session import born, local
from flatgrad.ad.python.memory.slots import Attribute, Items
from flatgrad.ad.python.memory.standins import GROWING, Choice, Spoiled, StandIn
from flatgrad.ad.python.memory.text import holds_unknown
from flatgrad.ad.python.memory.views import is_plain, owner_of
from flatgrad.ad.python.methods import is_users, resolved, special
from flatgrad.ad.python.rewriting import is_library
from flatgrad.ad.python.rewriting.expressions import Pattern
from flatgrad.ad.scipy.sparse.array import SparseArray

T = TypeVar("T")
_NO_HOOKS = {TracedArray, ModuleType, int, float, str, list, dict, tuple}
_NUMBERS = operators.SIMPLE - {TracedArray}
_INTEGERS = {int, np.int64}
_OF_THE_MEMORY = {"flat", "data", "ctypes", "__array_interface__"}
_HARMLESS_MANAGERS = (np.errstate, contextlib.nullcontext, warnings.catch_warnings)
_MOST_OPTIONS = 16  # objects that a traced index may choose among


def _choice_in(index: object) -> int | None:
    entries = index if type(index) is tuple else (index,)
    return next((k for k, entry in enumerate(entries) if type(entry) is Choice), None)


def _each_index(index: Any, use: Callable[[object], T]) -> T:
    if type(index) is Choice:
        return split(index, use)
    k = _choice_in(index)
    return split(index[k], lambda option: use((*index[:k], option, *index[k + 1 :])))  # type: ignore[operator]


def _array_index(index: object) -> Any:
    if type(index) is tuple:
        return tuple(map(_array_index, index))
    return index if type(index) in (int, slice, TracedArray) else _as_data(index)


def _as_data(x: object) -> Any:
    return exposed(x, lists.as_array) if type(x) in (list, tuple) else current(x)


def _traced_item(array: Any, index: object) -> object:
    return extents.subscript(array, index) if extents.is_run_time(index) else array[index]


def _needs_handle(array: np.ndarray, x: object) -> bool:
    """Whether an index or new values need a handle in this array's place. CuPy takes no handle, even of constants."""
    return is_traced_data(x) or (type(array) is not np.ndarray and holds_traced([x]))


def _array_item(array: np.ndarray, index: Any) -> object:
    entries = index if type(index) is tuple else (index,)
    if _needs_handle(array, index) and promotion.is_promotable(array):
        is_copy = len(entries) == array.ndim and all(type(e) in (int, TracedArray) for e in entries)
        is_copy |= any(getattr(entry, "ndim", 0) for entry in entries)
        held = promotion.read(array, index)
        return _traced_item(asarray(held) if is_copy else promotion.handle_of(array), index)
    part = array[index]
    if is_cupy(part) and not part.ndim and not any(entry is ... for entry in entries):
        part = part.copy()  # as in NumPy, and as in a compiled loop
    if is_plain(part) and part.base is not None and owner_of(part) is owner_of(array):
        return part
    held = promotion.read(array, index)
    if held is not array:
        return held[index]
    if is_plain(part):
        born(owner_of(part))
    return part


def _picked(options: list[object], index: TracedArray) -> Choice:
    """One of several objects, by a traced number."""
    if (is_known(index.value) and can_unroll()) or len(options) > _MOST_OPTIONS:
        raise refuse("takes an item by a traced index from a list of something other than numbers or equal arrays")
    return Choice(as_value(position(integer(index), len(options), 0)), options)


def _sequence_item(items: Any, index: Any) -> object:
    if rows := lists.usable_rows(items):
        return lists.part_of(rows, index) if type(index) is slice else lists.item_at(rows, integer(index))
    if type(index) is slice and is_traced_data(index) and type(items) is list and (rows := lists.stacked(items)):
        return lists.part_of(rows, index)
    if not is_unknown_array(index):
        return born(items[index]) if type(index) is slice else items[index]
    if type(items) is range:
        return series_of(items).at(TracedArray(as_value(position(integer(index), len(items), 0))).item())
    if lists.is_repetition(items):
        position(integer(index), len(items), 0)
        return items[0]
    is_light = not is_known(index.value) or not can_unroll() or series_of(items).obstacle is None
    rows = lists.stacked(items) if is_light else None
    return lists.item_at(rows, integer(index)) if rows else _picked(list(items), index)


def _entry(owner: dict[Any, object], key: Any) -> object:
    if is_unknown_array(key) and all(type(own) in (int, bool) for own in owner):
        found = np.equal(np.array(list(owner)), key)
        failures.require(np.any(found).value, lambda member, n: KeyError(n), key.value)  # type: ignore
        return _sequence_item(list(owner.values()), np.argmax(found))
    if isinstance(owner, collections.defaultdict) and owner.default_factory and key not in owner:
        store_entry(owner, key, resolved(owner.default_factory)())
    return owner[key]


def _is_element(array: np.ndarray, index: object) -> bool:
    if type(index) is int:
        return array.ndim == 1
    return type(index) is tuple and len(index) == array.ndim and _INTEGERS.issuperset(map(type, index))


def item(container: Any, index: Any) -> Any:
    """``container[index]``."""
    kind = type(container)
    if type(index) is int and (kind is TracedArray or kind is tuple or (kind is list and len(container) != 1)):
        return container[index]
    if kind is np.ndarray and _is_element(container, index):
        return promotion.read(container, index)[index]
    if kind is dict and type(index) is str:
        return container[index]
    if kind is Choice:
        return split(container, lambda option: item(option, index))
    if local.now.has_stand_ins and _choice_in(index) is not None:
        return _each_index(index, functools.partial(item, container))
    if kind is TracedArray or kind is RunTimeArray:
        return _traced_item(container, _array_index(index))
    if is_plain(container):
        return _array_item(container, _array_index(index))
    if method := special(container, "__getitem__"):
        return method(container, index)
    if isinstance(container, list | tuple | range | collections.deque):
        return _sequence_item(container, index)
    if isinstance(container, dict):
        return _entry(container, index)
    if container is np.r_ or container is np.c_:
        return _joined(container, _array_index(index))
    if kind is np.flatiter:
        return (
            item(container.base.reshape(-1), index)
            if container.base.flags.c_contiguous
            else current(container.base).flat[index]
        )
    if isinstance(container, SparseArray) and container.is_listed:
        return born(container[_array_index(index)])
    if is_sparse(container):
        return born(current(container)[_array_index(index)])
    return current(container)[_array_index(index) if local.now.promotions else index]


def _joined(how: Any, index: object) -> Array:
    """``np.r_`` and ``np.c_``."""
    parts = index if type(index) is tuple else (index,)
    if not is_traced_data(parts) or isinstance(parts[0], str):
        return born(how[index])
    arrays = [np.r_[part] if type(part) is slice else part if np.isscalar(part) else asarray(part) for part in parts]
    dtype = np.result_type(*arrays)
    arrays = [asarray(array, dtype) for array in arrays]
    return np.concatenate(list(map(np.atleast_1d, arrays))) if how is np.r_ else np.column_stack(arrays)


def _store_in_array(array: Any, index: object, value: Any) -> None:
    if type(value) is RunTimeArray or extents.is_run_time(index):
        extents.assign(array, index, value)
    else:
        array[index] = value


def store_item(container: Any, index: Any, value: Any) -> None:
    kind = type(container)
    if kind is np.ndarray and type(value) in _NUMBERS and not local.now.has_stand_ins and _is_element(container, index):
        promotion.written(container, False, index)[index] = value
    elif kind is TracedArray and type(index) is int and type(value) in operators.SIMPLE:
        container[index] = value
    elif kind is Choice:
        split(container, lambda option: store_item(option, index, value))
    elif local.now.has_stand_ins and _choice_in(index) is not None:
        _each_index(index, lambda option: store_item(container, option, value))
    elif type(value) is Choice and (kind in (TracedArray, RunTimeArray) or is_plain(container)):
        split(value, functools.partial(store_item, container, index))
    elif kind is TracedArray or kind is RunTimeArray:
        _store_in_array(container, _array_index(index), _as_data(value))
    elif is_plain(container):
        index, value = _array_index(index), _as_data(value) if container.dtype != object else value
        target = promotion.written(container, _needs_handle(container, (value, index)), index)
        if target is container:
            container[index] = value
        else:
            _store_in_array(target, index, value)
            promotion.rest(container)
    elif method := special(container, "__setitem__"):
        method(container, index, value)
    elif isinstance(container, GROWING):
        if type(index) is not slice and (lists.usable_rows(container) or is_unknown_array(index)):
            lists.assign(container, integer(index), value)
        else:
            will_write(Items(lists.expand(container)))
            container[index] = iterate(value, None) if type(index) is slice else value
    elif isinstance(container, dict):
        store_entry(container, index, value)
    elif kind is np.flatiter:
        promotion.written(container.base, is_traced_data((index, value))).flat[_array_index(index)] = _as_data(value)
        promotion.rest(container.base)
    else:
        _store_in_object(container, lambda own: operator.setitem(own, _array_index(index), _as_data(value)), value)


def _store_in_object(thing: object, store: Callable[[Any], None], value: object) -> None:
    """One of our containers of a plain array takes a traced value as that array would."""
    data = getattr(thing, "data", None) if getattr(type(thing), "_wraps_arrays", False) else None
    if is_plain(data) and (target := promotion.written(data, is_traced_data(value))) is not data:
        kind = Composite.kind_of(type(thing))
        store(kind.unflatten(kind.flatten(thing)[1], [target]))
        promotion.rest(data)
        return
    require_carried(thing, f"writes to a {type(thing).__name__}")
    assembling.admit(thing, _as_data(value))
    store(thing if isinstance(thing, SparseArray) else current(thing))


class ItemsOf:
    """In ``items_of(x)[i] = v``, Python evaluates everything in its own order."""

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
        if is_outside(container):
            forbid(f"deletes from a {type(container).__name__}")
        del container[index]


def attribute(owner: Any, name: str) -> Any:
    """``owner.name``."""
    kind = type(owner)
    if kind in _NO_HOOKS:
        return getattr(owner, name)
    if kind is np.ndarray:
        return getattr(promotion.read(owner) if name in _OF_THE_MEMORY else owner, name)
    if is_plain(owner):  # CuPy's, whose ``flat`` does not lead back to it
        is_flat = name == "flat" and owner.flags.c_contiguous
        return owner.reshape(-1) if is_flat else getattr(promotion.read(owner) if name == "flat" else owner, name)
    if kind is Choice:
        return split(owner, lambda option: attribute(option, name))
    if kind is Spoiled:
        owner.refuse()
    found = getattr(kind, name, None) if kind is not super else _in_super(owner, name)
    if found is None and name in getattr(owner, "__dict__", ()):
        return getattr(owner, name)
    if type(found) is property and is_users(found.fget):
        return resolved(found.fget)(owner.__self__ if kind is super else owner)
    if is_library(kind.__module__):
        return getattr(owner if isinstance(found, FunctionType) else current(owner), name)
    if type(found) is functools.cached_property and name not in vars(owner):
        store_attribute(owner, name, value := resolved(found.func)(owner), plainly=True)
        return value
    if is_users(getattr(kind, "__getattr__", None)):
        try:
            return object.__getattribute__(owner, name)
        except AttributeError:
            return resolved(kind.__getattr__)(owner, name)
    return getattr(owner, name)


def _in_super(proxy: Any, name: str) -> object:
    later = itertools.dropwhile(lambda cls: cls is not proxy.__thisclass__, proxy.__self_class__.__mro__)
    return next((vars(cls)[name] for cls in list(later)[1:] if name in vars(cls)), None)


def store_attribute(owner: Any, name: str, value: object, plainly: bool = False) -> None:
    """``plainly`` is as ``object.__setattr__`` does it."""
    kind = type(owner)
    found = getattr(kind, name, None)
    setter = getattr(kind, "__setattr__")  # noqa: B009
    if kind is Choice:
        split(owner, lambda option: store_attribute(option, name, value))
    elif not plainly and is_users(setter) and not hasattr(kind, "__dataclass_params__"):
        resolved(setter)(owner, name, value)
    elif type(found) is property and is_users(found.fset):
        resolved(found.fset)(owner, value)
    elif is_users(getattr(type(found), "__set__", None)):
        resolved(type(found).__set__)(found, owner, value)  # type: ignore[union-attr]
    elif is_plain(owner) and name in ("real", "imag", "flat"):
        store_item(getattr(owner, name), slice(None) if name == "flat" else ..., value)
    elif kind is TracedArray:
        if name == "shape" and owner.storage.stage is not state.stage:
            forbid("changes the shape of an array in place")
        setattr(owner, name, _as_data(value))
    elif getattr(kind, "_wraps_arrays", False):
        _store_in_object(owner, lambda own: setattr(own, name, _as_data(value)), value)
    else:
        if is_library(kind.__module__) and not isinstance(owner, SimpleNamespace | FunctionType | ModuleType | type):
            require_carried(owner, f"sets an attribute of a {kind.__name__}")
        else:
            will_write(Attribute(owner, name))
        (object.__setattr__ if plainly else setattr)(owner, name, value)


class AttributesOf:
    __slots__ = ("_owner",)
    _owner: object

    def __init__(self, owner: object) -> None:
        object.__setattr__(self, "_owner", owner)

    def __setattr__(self, name: str, value: object) -> None:
        store_attribute(self._owner, name, value)

    def __delattr__(self, name: str) -> None:
        will_write(Attribute(self._owner, name))
        delattr(self._owner, name)


class Held(NamedTuple):
    """The left side of ``+=``, once it has been read."""

    store: Callable[[object, Any, object], None]
    owner: object
    key: Any
    value: object


def held_item(container: object, index: object) -> Held:
    return Held(store_item, container, index, item(container, index))


def held_attribute(owner: object, name: str) -> Held:
    return Held(store_attribute, owner, name, attribute(owner, name))


def update(held: Held, name: str, value: object) -> None:
    store, owner, key, old = held
    new = operators.HOOKS[name](old, value)
    if new is not old or store is not store_item or not _is_view(old, owner):
        store(owner, key, new)


def _is_view(part: object, whole: object) -> bool:
    if is_plain(part):
        return is_plain(whole) and owner_of(part) is owner_of(whole)
    if is_plain(whole) and (found := local.now.promotions.get(id(owner_of(whole)))):
        whole = found.handle
    first, second = (x.memory if type(x) is RunTimeArray else x for x in (part, whole))
    return type(first) is type(second) is TracedArray and first.storage is second.storage


def _elements(array: np.ndarray) -> Iterator[object]:
    """The array may be promoted between one element and the next."""
    return (item(array, k) for k in range(len(array)))


def iterate(iterable: Any, pattern: Pattern | None = None) -> Iterable[Any]:
    """Something that Python can go through, and whose items it can unpack by the pattern."""
    kind = type(iterable)
    if is_plain(iterable) and iterable.ndim:
        iterable = born(_elements(iterable))
    elif kind in GROWING:
        lists.expand(iterable)
    elif kind is dict:
        whole(iterable)
    elif kind is Choice:
        return iterate(settled(iterable), pattern)
    elif kind not in (tuple, range, TracedArray):
        lists.expand(iterable)  # it may be of a subclass
        require_own_iterators((iterable,))
        method = special(iterable, "__iter__")
        iterable = advanced(method(iterable)) if method else current(iterable)
    return iterable if pattern is None else map(unpack, iterable, itertools.repeat(pattern))


def advanced(iterator: Iterator[T]) -> Iterator[T]:
    method = special(iterator, "__next__")
    while method:
        try:
            yield method(iterator)
        except StopIteration:
            return
    yield from iterator


def unpack(value: object, pattern: Pattern) -> Iterable[object]:
    if type(value) is Choice:
        return split(value, lambda option: tuple(unpack(option, pattern)))
    parts = value if type(value) is tuple else iterate(value)
    if not any(inner is not None for inner in pattern):
        return parts
    patterns = itertools.chain(pattern, [None])
    return [part if inner is None else unpack(part, inner) for part, inner in zip(parts, patterns, strict=False)]


class _Managed:
    def __init__(self, manager: object) -> None:
        self.manager = manager

    def __enter__(self) -> object:
        return resolved(type(self.manager).__enter__)(self.manager)  # type: ignore[attr-defined]

    def __exit__(self, *details: object) -> object:
        suppress = resolved(type(self.manager).__exit__)(self.manager, *details)  # type: ignore[attr-defined]
        return suppress and not (details[1] and failures.passing(False))


@contextlib.contextmanager
def _suppressing(kinds: tuple[type[BaseException], ...]) -> Iterator[None]:
    try:
        with failures.catching(lambda: kinds):
            yield
    except failures.passing(False):
        raise
    except kinds:
        pass


def managed(manager: object) -> object:
    if type(manager) is contextlib.suppress:
        return _suppressing(manager._exceptions)  # type: ignore[attr-defined]
    if special(manager, "__enter__"):
        return _Managed(manager)
    if not isinstance(manager, _HARMLESS_MANAGERS):
        forbid(f"enters a {type(manager).__name__}")
    return manager


def matched(subject: object) -> object:
    """The subject of ``match``, whose patterns have no hooks."""
    if isinstance(subject, StandIn) or (holds_unknown(subject) and can_unroll()):
        raise refuse("matches a traced value against patterns; use if and elif")
    if holds_traced([subject]) and type(subject) is TracedArray and subject.scalar and subject.dtype.kind in "bi":
        return subject.item()
    return exposed(subject)
