"""Python's built-in functions, where a traced value, a promoted array or a stand-in would mislead them."""

import collections
import copy
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import MethodType
from typing import Any, TypeVar

import numpy as np

from flatgrad.ad.core.types import Array, Scalar
from flatgrad.ad.numpy.boundary import is_numeric, is_weak_leaf
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.functions.creation import asarray
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.numpy.integers import Integer
from flatgrad.ad.python import access
from flatgrad.ad.python.calls.maths import as_python
from flatgrad.ad.python.calls.table import replaces
from flatgrad.ad.python.control.branches import split
from flatgrad.ad.python.control.series import Span
from flatgrad.ad.python.control.statements import Truth, both, either, select, truth
from flatgrad.ad.python.memory import lists
from flatgrad.ad.python.memory.exposure import current
from flatgrad.ad.python.memory.forms import Composite, Leaf
from flatgrad.ad.python.memory.joining import comes_apart
from flatgrad.ad.python.memory.mutation import is_traced_data, require_own_iterators, whole
from flatgrad.ad.python.memory.promotion import is_awake, is_traced_array, is_unknown_array, read
from flatgrad.ad.python.memory.session import born, local
from flatgrad.ad.python.memory.standins import GROWING, Choice, Spoiled
from flatgrad.ad.python.memory.text import Text, text
from flatgrad.ad.python.memory.views import is_plain
from flatgrad.ad.python.methods import resolved, special
from flatgrad.ad.python.operators import ARITHMETIC, HOOKS, MIRRORED, is_bound

T = TypeVar("T")
_MISSING: object = object()
_function: Callable[..., Any]
_SHORT = 16  # items that are taken one by one


def stand_in(x: Any) -> object:
    """An object of the type that Python would have here."""
    kind = type(x)
    if kind is TracedArray and x.scalar:
        return x.dtype.type(0).item() if is_weak_leaf(x) else x.dtype.type(0)
    if kind is TracedArray or kind is RunTimeArray:
        return np.zeros((1,) * x.ndim, x.dtype)
    if kind is Spoiled:
        x.refuse()
    return "" if kind is Text else range(0) if kind is Span else x


def question(function: Callable[..., T]) -> Callable[..., T]:
    """A function that looks only at the type of its first argument."""

    def ask(x: object, *rest: object) -> T:
        return split(x, lambda option: ask(option, *rest)) if type(x) is Choice else function(stand_in(x), *rest)

    return ask


replaces(callable)(question(callable))
replaces(type)(lambda *args, **kwargs: question(type)(*args) if len(args) == 1 else type(*args, **kwargs))


@replaces(isinstance)
def _isinstance(x: object, kinds: Any) -> Truth:
    return (type(x) is TracedArray and isinstance(x, kinds) and kinds is TracedArray) or question(isinstance)(x, kinds)


@replaces(getattr)
def _getattr(owner: object, name: Any, default: object = _MISSING) -> object:
    if type(owner) is Choice:
        return split(owner, lambda option: _getattr(option, name, default))
    if type(name) is Choice:
        return split(name, lambda option: _getattr(owner, option, default))
    if default is _MISSING:
        return access.attribute(owner, name)
    if type(owner) is TracedArray and not hasattr(stand_in(owner), name):
        return default
    try:
        found = access.attribute(owner, name)
    except AttributeError:
        return default
    return select(is_bound(found), lambda: found, lambda: default)


@replaces(hasattr)
def _hasattr(owner: object, name: str) -> Truth:
    if type(owner) is Choice:
        return split(owner, lambda option: _hasattr(option, name))
    if (like := stand_in(owner)) is not owner:
        return hasattr(like, name)
    try:
        return is_bound(access.attribute(owner, name))
    except AttributeError:
        return False


replaces(setattr)(access.store_attribute)
replaces(object.__setattr__)(functools.partial(access.store_attribute, plainly=True))
replaces(delattr)(lambda owner, name: delattr(access.AttributesOf(owner), name))
replaces(object.__new__)(lambda cls: born(object.__new__(cls)))
replaces(bool, operator.truth)(lambda x=False: truth(x))
replaces(abs, operator.abs)(HOOKS["abs"])
replaces(pow)(lambda base, exp, mod=None: HOOKS["pow"](base, exp) if mod is None else pow(base, exp, mod))
replaces(divmod)(lambda a, b: divmod(current(a), current(b)))
replaces(operator.getitem)(access.item)
replaces(operator.setitem)(access.store_item)
for _name in (*ARITHMETIC, *MIRRORED, "neg", "pos", "invert", *(f"i{name}" for name in ARITHMETIC)):
    replaces(getattr(operator, f"__{_name}__"))(HOOKS[_name])
for _function in (str, repr, format):
    replaces(_function)(functools.partial(text, _function))


@replaces(len)
def _len(x: Any) -> Integer:
    kind = type(x)
    if kind is Choice:
        return split(x, _len)
    if kind is RunTimeArray:
        return x.shape[0]
    if kind is Span:
        return as_python(TracedArray(x.count))
    if kind not in GROWING and (method := special(x, "__len__")):
        return method(x)
    return lists.length(x) if isinstance(x, GROWING) else len(whole(x) if kind is dict else x)


@replaces(range)
def _range(*args: Any) -> range | Span:
    for k, arg in enumerate(args):
        if type(arg) is Choice:
            return split(arg, lambda option, k=k: _range(*args[:k], option, *args[k + 1 :]))  # type: ignore[misc]
    args = tuple(map(current, args))
    return Span(*args) if any(map(is_unknown_array, args)) else range(*args)


def _numbers(items: object) -> Any:
    """A long run of numbers or arrays as one traced array, to be taken in one go. None if it is anything else."""
    items = current(items)
    if lists.usable_rows(items) and type(items[0].item) is Leaf:
        return lists.as_array(items)
    is_long = is_unknown_array(items) and items.ndim and len(items) > _SHORT
    return items if is_long or type(items) is RunTimeArray else None


def _like_items(result: Array, items: object) -> Array:
    rows = lists.usable_rows(items)
    return as_python(result) if rows and rows.item.type.weak else result  # type: ignore[attr-defined]


def _fold(name: str, function: Callable[..., Array], identity: int) -> Callable[..., Any]:
    def fold(items: Any, /, start: Any = identity) -> object:
        if type(items) in (list, tuple) and set(map(type, items)) <= {int, float}:
            return (
                sum(items, start)
                if name == "add" and type(start) in (int, float)
                else functools.reduce(HOOKS[name], items, start)
            )
        if (array := _numbers(items)) is not None:
            dtype = None if array.dtype == bool else array.dtype
            return HOOKS[name](start, _like_items(function(array, 0, dtype), items))
        return functools.reduce(HOOKS[name], access.iterate(items), start)

    return fold


replaces(sum)(_sum := _fold("add", np.sum, 0))
replaces(math.prod)(_fold("mul", np.prod, 1))


@replaces(math.dist)
def _dist(p: Iterable[Scalar], q: Iterable[Scalar]) -> Scalar:
    pairs = list(zip(access.iterate(p), access.iterate(q), strict=True))
    return (
        resolved(math.hypot)(*(a - b for a, b in pairs))
        if is_traced_data(pairs)
        else math.dist(*zip(*pairs, strict=True))
    )


def _extreme(name: str, original: Callable[..., object], find: Callable[..., Array], worst: float) -> None:
    """The first of the best wins, and a NaN only if it comes first."""

    @replaces(original)
    def extreme(*args: object, key: Callable[[object], object] | None = None, default: object = _MISSING) -> object:
        array = _numbers(args[0]) if len(args) == 1 and key is None else None
        if array is not None and array.ndim == 1:

            def best() -> Array:
                at = find(np.where(array != array, worst, array) if array.dtype.kind == "f" else array)
                return _like_items(access.item(array, np.where(array[0] != array[0], 0, at)[()]), args[0])

            return best() if default is _MISSING else select(truth(_len(array) > 0), best, lambda: default)
        items = list(access.iterate(args[0])) if len(args) == 1 else args
        if not items:
            return original(items) if default is _MISSING else default
        pairs = [(resolved(key)(x), x) if key else (x,) for x in items]
        winner = pairs[0]
        for pair in pairs[1:]:
            winner = select(truth(HOOKS[name](pair[0], winner[0])), lambda a=pair: a, lambda b=winner: b)  # type: ignore[misc]
        return winner[-1]


_extreme("lt", min, np.argmin, np.inf)
_extreme("gt", max, np.argmax, -np.inf)


def _any_or_all(original: Callable[..., bool], function: Callable[..., Array], combine: Callable[..., object]) -> None:
    @replaces(original)
    def decide(items: object) -> Truth:
        if (array := _numbers(items)) is not None and array.ndim == 1:
            return truth(function(array))
        found: Truth = original(())
        for x in access.iterate(items):
            found = truth(combine(found, lambda x=x: truth(x)))
            if found is not original(()) and isinstance(found, bool):
                break
        return found


_any_or_all(any, np.any, either)
_any_or_all(all, np.all, both)


@replaces(sorted)
def _sorted(
    items: Iterable[Any], /, *, key: Callable[..., object] | None = None, reverse: bool = False
) -> list[object]:
    items = list(access.iterate(items))
    keys = list(map(resolved(key), items)) if key else items
    if any(map(is_unknown_array, keys)) and all(is_numeric(k) and not np.ndim(k) for k in keys):
        order = np.argsort(asarray(keys[::-1] if reverse else keys), stable=True)
        order = len(items) - 1 - order[::-1] if reverse else order
        return born([access.item(items, k) for k in order])
    return born([items[k] for k in sorted(range(len(items)), key=keys.__getitem__, reverse=reverse)])


@replaces(list)
def _list(items: Iterable[object] = ()) -> list[object]:
    rows = lists.usable_rows(items)
    return lists.copy_of(rows) if rows else born(list(access.iterate(items)))


def _going_through(original: Callable[..., object], first: int = 0, last: int | None = None) -> None:
    """Its arguments from ``first`` to ``last`` are iterables, and the others may be functions."""

    @replaces(original)
    def call(*args: object, **kwargs: object) -> object:
        places = range(len(args))[first:last]
        given = [access.iterate(x) if k in places else resolved(x) if callable(x) else x for k, x in enumerate(args)]
        return born(original(*given, **kwargs))


for _function in (tuple, set, frozenset, zip, itertools.chain, itertools.product, itertools.zip_longest):
    _going_through(_function)
for _function in (enumerate, itertools.islice, itertools.accumulate, itertools.pairwise, itertools.cycle, iter):
    _going_through(_function, 0, 1)
for _function in (itertools.combinations, itertools.permutations, collections.deque):
    _going_through(_function, 0, 1)
for _function in (map, filter, itertools.starmap, itertools.takewhile, itertools.dropwhile):
    _going_through(_function, 1)


@replaces(functools.reduce)
def _reduce(function: Callable[..., object], items: Iterable[object], *start: object) -> object:
    return functools.reduce(resolved(function), access.iterate(items), *start)


@replaces(reversed)
def _reversed(items: Any) -> Iterable[object]:
    if is_plain(items):
        return access.iterate(items[::-1])
    return born(reversed(lists.expand(items)))


@replaces(next)
def _next(iterator: Iterator[object], *default: object) -> object:
    require_own_iterators((iterator,))
    return next(access.advanced(iterator) if special(iterator, "__next__") else iterator, *default)


@replaces(copy.copy)
def _copy(x: object) -> object:
    if type(x) is Choice:
        return split(x, _copy)
    if method := special(x, "__copy__"):
        return method(x)
    result = _list(x) if type(x) is list else copy.copy(lists.expand(current(x)))
    return result if result is x else born(result)


@replaces(copy.deepcopy)
def _deepcopy(x: T, memo: dict[int, object] | None = None) -> T:
    memo = {} if memo is None else memo
    if local.now.has_stand_ins:
        _copy_ahead(x, memo, set())
    before = set(memo)
    result = copy.deepcopy(x, memo)
    for key in memo.keys() - before - {id(memo)}:
        born(memo[key])
    return result


def _copy_ahead(x: Any, memo: dict[int, object], seen: set[int]) -> None:
    """Give ``deepcopy`` its copies of what it would get wrong."""
    if id(x) in seen:
        return
    seen.add(id(x))
    if is_plain(x) and is_awake(x):
        memo[id(x)] = read(x).copy("K")
    elif type(x) is Choice:
        memo[id(x)] = Choice(x.index, [_deepcopy(option) for option in x.options])
    elif type(x) in GROWING:
        for part in lists.expand(x):
            _copy_ahead(part, memo, seen)
    elif comes_apart(type(x)):
        for part in Composite.kind_of(type(x)).flatten(x)[0]:
            _copy_ahead(part, memo, seen)


def _item(array: TracedArray, *index: Any) -> Array:
    return as_python(array if not index else array.flat[index[0]] if len(index) == 1 else array[index])


def _as_list(array: Array) -> Sequence[object] | Array:
    return born([_as_list(row) for row in array]) if array.ndim else as_python(array)


_TO_PYTHON: dict[object, Callable[..., object]] = {TracedArray.item: _item, TracedArray.tolist: _as_list}


def array_method(array: TracedArray, method: MethodType) -> Callable[..., object] | None:
    """The methods that lead out to Python's numbers."""
    found = _TO_PYTHON.get(method.__func__)
    return MethodType(found, array) if found and is_traced_array(array) else None
