"""Replacements for the remaining built-in functions that a traced value, a promoted array or a stand-in would
mislead."""

import collections
import copy
import functools
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import MethodType
from typing import Any, TypeVar

import numpy as np

from flatgrad.ad.core import heap, refuse
from flatgrad.ad.core.types import UserArray
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python import access, subclasses
from flatgrad.ad.python.calls.maths import as_python
from flatgrad.ad.python.calls.table import replaces
from flatgrad.ad.python.control import generators
from flatgrad.ad.python.control.branches import split
from flatgrad.ad.python.control.spaces import TracedRange
from flatgrad.ad.python.control.statements import decided, negation, truth
from flatgrad.ad.python.iteration import advanced, iterate, mapping
from flatgrad.ad.python.memory import lists, scalars
from flatgrad.ad.python.memory.exposure import chosen, current, key
from flatgrad.ad.python.memory.keys import bytes_of
from flatgrad.ad.python.memory.mutation import viewed, whole, will_advance
from flatgrad.ad.python.memory.promotion import is_awake, is_traced_array, is_unknown_array, read
from flatgrad.ad.python.memory.regions import forbid, is_outside
from flatgrad.ad.python.memory.session import allocated, allocated_within, local, look
from flatgrad.ad.python.memory.slots import GENERATORS
from flatgrad.ad.python.memory.standins import GROWING, Poison, StandIn, TaggedUnion
from flatgrad.ad.python.memory.text import text
from flatgrad.ad.python.memory.unhooked import PURE, is_users, require_current, unhooked
from flatgrad.ad.python.memory.views import is_any_plain, is_plain, is_subclass
from flatgrad.ad.python.methods import resolved, special
from flatgrad.ad.python.operators import ARITHMETIC, HOOKS, REFLECTED

T = TypeVar("T")
_CONTAINERS = (*GROWING, dict, set)
_function: Callable[..., Any]

replaces(bool, operator.truth)(lambda x=False: truth(x))
replaces(operator.not_)(negation)
replaces(abs, operator.abs)(HOOKS["abs"])
replaces(operator.is_)(HOOKS["same"])
replaces(operator.is_not)(HOOKS["not_same"])
replaces(operator.contains)(lambda container, item: HOOKS["among"](item, container))
replaces(operator.getitem)(access.item)
replaces(operator.setitem)(access.store_item)
replaces(operator.call)(lambda function, /, *args, **kwargs: resolved(function)(*args, **kwargs))
for _name in (*ARITHMETIC, *REFLECTED, "neg", "pos", "invert", *(f"i{name}" for name in ARITHMETIC)):
    replaces(getattr(operator, f"__{_name}__"))(HOOKS[_name])
for _function in (str, repr, format, ascii):
    replaces(_function)(functools.partial(text, _function))


@replaces(pow)
def _pow(base: Any, exp: Any, mod: Any = None) -> object:
    return HOOKS["pow"](base, exp) if mod is None else unhooked(pow, list(map(key, (base, exp, mod))), {}, PURE)


@replaces(divmod)
def _divmod(a: object, b: object) -> object:
    if method := special(a, "__divmod__"):
        return method(a, b)
    if subclasses.needs_tracing(a, b):
        return subclasses.operate("divmod", a, b)
    if TaggedUnion in (type(a), type(b)) or scalars.is_mixed(a) or scalars.is_mixed(b):
        return HOOKS["floordiv"](a, b), HOOKS["mod"](a, b)
    return unhooked(divmod, (current(a), current(b)), {}, PURE)


@replaces(len)
def length(x: Any, is_native: bool = False) -> int | UserArray:
    kind = type(x)
    if kind is str or kind is tuple or kind is np.ndarray:
        return len(x)
    if kind is TaggedUnion:
        return split(x, length)
    if kind is RunTimeArray:
        return x.shape[0]
    if kind is TracedArray:
        return len(x if x.ndim else scalars.like(x))
    if kind is TracedRange:
        return as_python(TracedArray(x.count))
    if not is_native and kind not in GROWING and (method := special(x, "__len__")):
        return method(x)
    if not isinstance(x, _CONTAINERS):
        look(None if is_plain(x) else x)
    elif local.reads and (found := local.reads.length(x)) is not None:
        return found
    if isinstance(x, GROWING):
        return lists.length(x)
    whole(viewed(x) if local.now.unordered else None)
    return dict.__len__(x) if isinstance(x, dict) else len(x)


@replaces(range)
def _range(*args: Any) -> range | TracedRange:
    for k, arg in enumerate(args):
        if type(arg) is TaggedUnion:
            return split(arg, lambda option, k=k: _range(*args[:k], option, *args[k + 1 :]))  # type: ignore[misc]
    args = tuple(method(x) if (method := special(x, "__index__")) else current(x) for x in args)
    return TracedRange(*args) if any(map(is_unknown_array, args)) else range(*args)


@replaces(list)
def _list(items: Iterable[object] = ()) -> list[object]:
    rows = lists.usable_rows(items := generators.listed(items))
    return lists.copy_of(rows) if rows and type(items) in (list, deque) else allocated(list(iterate(items)))


def pairs_of(given: Any = (), /, **named: object) -> list[tuple[object, object]]:
    """The entries that ``dict`` and ``update`` take from their arguments."""
    given = chosen(given) if type(given) is TaggedUnion else given
    pairs = dict(mapping(given)).items() if hasattr(given, "keys") else iterate(given, (None, None))
    return [*((key(name), value) for name, value in pairs), *named.items()]


replaces(dict)(lambda *args, **named: allocated(dict(pairs_of(*args, **named))))
replaces(tuple.__new__)(lambda cls, items=(): allocated(tuple.__new__(cls, iterate(items))))
replaces(set)(lambda items=(): allocated(set(map(key, iterate(items)))))
replaces(frozenset)(lambda items=(): frozenset(map(key, iterate(items))))


def _replace_iterating(original: Callable[..., object], first: int = 0, last: int | None = None) -> None:
    """Replace a function whose arguments ``[first:last]`` are iterables, and whose others may be callbacks."""

    def given(x: object) -> object:
        return resolved(x) if callable(x) and not isinstance(x, StandIn) else x

    @replaces(original)
    def call(*args: object, **kwargs: object) -> object:
        places = range(len(args))[first:last]
        own = [iterate(x) if k in places else given(x) for k, x in enumerate(args)]
        return allocated(
            original(*own, **{name: iterate(x) if name == "iterable" else given(x) for name, x in kwargs.items()})
        )


def _selecting(original: Callable[..., object]) -> None:
    @replaces(original)
    def call(test: Any, items: object) -> object:
        return allocated(original(lambda x: decided(x if test is None else resolved(test)(x)), iterate(items)))


for _function in (tuple, zip, itertools.chain, itertools.product, itertools.zip_longest):
    _replace_iterating(_function)
for _function in (enumerate, itertools.islice, itertools.pairwise, itertools.cycle, collections.deque):
    _replace_iterating(_function, 0, 1)
for _function in (itertools.combinations, itertools.permutations, itertools.combinations_with_replacement):
    _replace_iterating(_function, 0, 1)
_replace_iterating(map, 1)
replaces(itertools.starmap)(lambda f, rows: allocated(itertools.starmap(resolved(f), map(iterate, iterate(rows)))))
for _function in (filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile):
    _selecting(_function)


def chained(iterables: Any) -> object:
    """``itertools.chain.from_iterable``. It cannot be registered by id, since each look-up makes a new object."""
    return allocated(itertools.chain.from_iterable(map(iterate, iterate(iterables))))


@replaces(itertools.accumulate)
def _accumulate(iterable: object, func: object = None, *, initial: object = None) -> object:
    return allocated(itertools.accumulate(iterate(iterable), resolved(func or operator.add), initial=initial))


@replaces(functools.reduce)
def _reduce(function: Callable[..., object], items: Iterable[object], *start: object, **named: object) -> object:
    return functools.reduce(resolved(function), iterate(items), *start, **named)


@replaces(iter)
def _iter(items: Any, *sentinel: object) -> object:
    if sentinel:
        return allocated(iter(resolved(items), *sentinel))
    return items if isinstance(items, Iterator) else allocated_within([iter(iterate(items))])


@replaces(reversed)
def _reversed(items: Any) -> Iterable[object]:
    items = (
        chosen(items) if type(items) is TaggedUnion else items.specialised() if type(items) is TracedRange else items
    )
    if is_plain(items) or type(items) is RunTimeArray:
        return iterate(items[::-1])
    if method := special(items, "__reversed__"):
        return method(items)
    if isinstance(items, list) or special(items, "__getitem__"):
        places = range(operator.index(length(items)) - 1, -1, -1)
        left = itertools.takewhile(lambda k: decided(k < length(items)), places)
        return allocated(access.item(items, k) for k in left)
    whole(viewed(items))
    return allocated(reversed(lists.expand(items)))


@replaces(next)
def _next(iterator: Any, *default: object) -> object:
    if type(iterator) is TracedArray:
        scalars.require_allowed(next, iterator)
    if method := special(iterator, "__next__"):
        return next(advanced(iterator), *default) if default else method(iterator)
    iterator = chosen(iterator) if type(iterator) is TaggedUnion else iterator
    return next(iter(iterate(iterator)) if isinstance(iterator, Iterator) else iterator, *default)


def _will_copy(x: object) -> None:
    if isinstance(x, Iterator):
        will_advance(x)
    elif isinstance(x, GENERATORS):
        if is_outside(x):
            forbid("copies a generator of random numbers")
        require_current([x], "copy")
        if local.reads:
            local.reads.look([x], has_hooks=False)
    elif is_any_plain(x) and not is_plain(x) and is_awake(x):
        raise refuse(f"copies a {type(x).__name__} whose memory has taken traced values")
    elif type(x) is Poison:
        x.refuse()
    whole(getattr(x, "__dict__", None) if local.now.unordered else None)


@replaces(copy.copy)
def _copy(x: object) -> object:
    if type(x) is TaggedUnion:
        return split(x, _copy)
    if special(x, "__copy__") or subclasses.needs_tracing(x):
        return resolved(x.__copy__)()  # type: ignore[attr-defined]
    if local.reads:
        local.reads.open(x)
    _will_copy(whole(x))
    return _list(x) if type(x) is list else allocated_within([copy.copy(lists.expand(current(x)))])


@replaces(copy.deepcopy)
def _deepcopy(x: T, memo: dict[int, object] | None = None) -> T:
    """``deepcopy``, with its memo pre-filled for promoted arrays, tagged unions and a user's ``__deepcopy__``."""
    memo, own = {} if memo is None else memo, []

    def is_done(part: Any) -> bool:
        if id(part) in memo or heap.is_code(part):
            return True
        if is_plain(part) and is_awake(part):
            memo[id(part)] = read(part).copy("K")
        elif type(part) is TaggedUnion:
            memo[id(part)] = TaggedUnion(part.index, [_deepcopy(option, memo) for option in part.options])
        elif is_users(getattr(type(part), "__deepcopy__", None)) or (
            is_subclass(part) and subclasses.needs_tracing(part)
        ):
            own.append(part)
        else:
            _will_copy(whole(lists.expand(part)))
            return is_plain(part) and part.dtype != object
        return True

    if local.reads:
        local.reads.look([x], opens=True)
    before = set(memo)
    collections.deque(heap.reach([x] * bool(local.now.has_stand_ins or local.transaction), is_done), 0)
    for part in own:
        memo[id(part)] = resolved(part.__deepcopy__)(memo)
    result = copy.deepcopy(x, memo)
    for made in memo.keys() - before - {id(memo), *map(id, own)}:
        allocated(memo[made])
    return result


def _item(array: TracedArray, *index: Any) -> UserArray:
    if not index and array.size != 1:
        raise ValueError("can only convert an array of size 1 to a Python scalar")
    return as_python(array if not index else array.flat[index[0]] if len(index) == 1 else array[index])


def item_of(array: RunTimeArray, *index: Any) -> UserArray:
    """``item`` of an array whose length is traced."""
    if len(index) == array.ndim and tuple not in map(type, index):
        return as_python(access.item(array, index))
    return _item(array.specialised("takes .item of"), *index)


def _as_list(array: UserArray) -> Sequence[object] | UserArray:
    return allocated([_as_list(row) for row in array]) if array.ndim else as_python(array)


_TO_PYTHON: dict[object, Callable[..., object]] = {
    TracedArray.item: _item,
    TracedArray.tolist: _as_list,
    TracedArray.tobytes: bytes_of,
}


def array_method(array: TracedArray, method: MethodType) -> Callable[..., object] | None:
    """The replacement for a handle's method that returns Python objects: ``item``, ``tolist`` or ``tobytes``."""
    found = _TO_PYTHON.get(method.__func__)
    return MethodType(found, array) if found and is_traced_array(array) else None
