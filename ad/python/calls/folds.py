"""The built-in reductions over iterables: ``sum``, ``min``, ``max``, ``any``, ``all`` and ``sorted``."""

import functools
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import concrete, heap, is_concrete, with_weak
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.types import Array, Scalar, UserArray
from flatgrad.ad.numpy.boundary import is_numeric, is_weak_leaf, to_user, to_value
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.functions import mixed
from flatgrad.ad.numpy.functions.creation import asarray
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.primitives.elementwise import converted, shared
from flatgrad.ad.python import access
from flatgrad.ad.python.calls.maths import as_python
from flatgrad.ad.python.calls.table import replaces
from flatgrad.ad.python.control import generators
from flatgrad.ad.python.control.statements import Truth, both, decided, either, select, truth
from flatgrad.ad.python.iteration import iterate
from flatgrad.ad.python.memory import lists
from flatgrad.ad.python.memory.abstract import Leaf
from flatgrad.ad.python.memory.exposure import current
from flatgrad.ad.python.memory.mutation import is_traced_data
from flatgrad.ad.python.memory.promotion import is_unknown_array
from flatgrad.ad.python.memory.session import allocated
from flatgrad.ad.python.memory.views import is_subclass
from flatgrad.ad.python.methods import resolved
from flatgrad.ad.python.operators import HOOKS, without_ties

Reduction = Callable[..., Array]
_MISSING: object = object()
_SHORT = 16  # up to this many items are folded one by one


def _numbers(items: Any) -> Any:
    """A long sequence of numbers or arrays as one traced array, for a single reduction. None for anything else."""
    items = items if is_subclass(items) else current(items)
    if lists.usable_rows(items) and type(items[0].item) is Leaf:
        return lists.as_array(items)
    is_long = is_unknown_array(items) and items.ndim and len(items) > _SHORT
    return items if is_long or type(items) is RunTimeArray else None


def _like_items(result: Any, items: object) -> UserArray:
    rows = lists.usable_rows(items)
    if not rows or type(rows.item) is not Leaf:
        return result
    result = as_python(result) if rows.item.type.weak else result
    is_mixed = type(result) is TracedArray and result.dtype == rows.item.type.dtype and len(rows.item.types) > 1
    return mixed.of_types(result, mixed.widened(rows.item.types)) if is_mixed else result


def _fold(name: str, function: Callable[..., Array], identity: int) -> Callable[..., Any]:
    def fold(items: Any, /, start: Any = identity) -> object:
        if type(items) in (list, tuple) and set(map(type, items)) <= {int, float}:
            return (
                sum(items, start)
                if name == "add" and type(start) in (int, float)
                else functools.reduce(HOOKS[name], items, start)
            )
        if producer := generators.producer_of(items):
            return generators.folded(producer, lambda total, x: (HOOKS[name](total, x), True), start)
        if (array := _numbers(items)) is not None:
            dtype = None if array.dtype == bool else array.dtype
            return HOOKS[name](start, _like_items(function(array, 0, dtype), items))
        return functools.reduce(HOOKS[name], iterate(items), start)

    return fold


replaces(sum)(_sum := _fold("add", np.sum, 0))
replaces(math.prod)(_fold("mul", np.prod, 1))


@replaces(math.dist)
def _dist(p: Iterable[Scalar], q: Iterable[Scalar]) -> Scalar:
    pairs = list(zip(iterate(p), iterate(q), strict=True))
    return (
        resolved(math.hypot)(*(a - b for a, b in pairs))
        if is_traced_data(pairs)
        else math.dist(*zip(*pairs, strict=True))
    )


def _is_real(x: object) -> bool:
    return x.scalar and x.dtype.kind != "c" if type(x) is TracedArray else isinstance(x, numbers.Real) and is_numeric(x)


def _may_tie(a: object, b: object) -> bool:
    if TracedArray not in (type(a), type(b)) or not (_is_real(a) and _is_real(b)):
        return False
    values = [to_value(x) for x in (a, b)]
    return not all(map(is_concrete, values)) or bool(concrete(values[0]) == concrete(values[1]))


def _untied(*rivals: Any) -> Sequence[object]:
    """Mark two candidates whose tie is shared evenly, so that the derivative does not treat it as a special case."""
    return list(map(without_ties, rivals)) if _may_tie(*rivals) else rivals


def _is_traced_float(x: object) -> bool:
    return type(x) is TracedArray and dtype_kind(x.dtype) == "f"


def _shared(best: Any, candidates: Sequence[object]) -> object:
    """``best``, with the mean derivative of the candidates that are equal to it."""
    tied = [x for x in candidates if x is best or _may_tie(x, best)] if any(map(_is_traced_float, candidates)) else []
    if all(x is best for x in tied) or not _is_real(best):
        return best
    dtype = best.dtype if _is_traced_float(best) else next(x.dtype for x in candidates if _is_traced_float(x))  # type: ignore[attr-defined]
    value = shared(*(converted(with_weak(to_value(x), False), dtype) for x in (*tied, best)))
    result = to_user(value, is_weak_leaf(best))
    return mixed.of_types(result, mixed.narrow_types(best)) if type(result) is TracedArray else result


def _extreme(name: str, original: Callable[..., object], find: Reduction, reduce: Reduction, worst: float) -> None:
    """Replace ``min`` or ``max``. The first best item wins, and NaN only if it is first. Ties share the derivative."""

    @replaces(original)
    def extreme(*args: object, key: Callable[[object], object] | None = None, default: object = _MISSING) -> object:
        args = (generators.listed(args[0]),) if len(args) == 1 and key is None else args
        array = _numbers(args[0]) if len(args) == 1 and key is None else None
        if array is not None and array.ndim == 1:

            def best() -> UserArray:
                ranked = np.where(array != array, worst, array) if dtype_kind(array.dtype) == "f" else array
                found = access.item(array, np.where(array[0] != array[0], 0, find(ranked))[()])
                return _like_items(_shared(found, [reduce(ranked)]), args[0])

            return best() if default is _MISSING else select(truth(resolved(len)(array) > 0), best, lambda: default)
        winner: tuple[object, ...] = ()
        candidates = []
        for x in iterate(args[0]) if len(args) == 1 else args:
            pair = (resolved(key)(x), x) if key else (x,)
            candidates.append(x)
            if not winner:
                winner = pair
                continue
            rivals = (pair[0], winner[0]) if key else _untied(pair[0], winner[0])
            winner = select(truth(HOOKS[name](*rivals)), lambda a=pair: a, lambda b=winner: b)  # type: ignore[misc]
        if not winner:
            return original(()) if default is _MISSING else default
        return winner[-1] if key else _shared(winner[0], candidates)


_extreme("lt", min, np.argmin, np.min, np.inf)
_extreme("gt", max, np.argmax, np.max, -np.inf)


def _any_or_all(original: Callable[..., bool], function: Callable[..., Array], combine: Callable[..., object]) -> None:
    @replaces(original)
    def decide(items: object) -> Truth:
        if (array := _numbers(items)) is not None and array.ndim == 1:
            return truth(function(array))
        found: Truth = original(())
        for x in iterate(items):
            found = truth(combine(found, lambda x=x: truth(x)))
            if found is not original(()) and isinstance(found, bool):
                break
        return found


_any_or_all(any, np.any, either)
_any_or_all(all, np.all, both)


class _Key:
    """A sort key that compares with hooks."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __lt__(self, other: "_Key") -> bool:
        return decided(HOOKS["lt"](self.value, other.value))


@replaces(sorted)
def _sorted(
    items: Iterable[Any], /, *, key: Callable[..., object] | None = None, reverse: bool = False
) -> list[object]:
    items = list(iterate(items))
    keys = list(map(resolved(key), items)) if key else items
    if any(map(is_unknown_array, keys)) and all(is_numeric(k) and not np.ndim(k) for k in keys):
        order = np.argsort(asarray(keys[::-1] if reverse else keys), stable=True)
        order = len(items) - 1 - order[::-1] if reverse else order
        return allocated([access.item(items, k) for k in order])
    parts = (part for own in keys for part in (own if type(own) is tuple else [own]))
    keys = keys if heap.ATOMS.issuperset(map(type, parts)) else list(map(_Key, keys))
    return allocated([items[k] for k in sorted(range(len(items)), key=keys.__getitem__, reverse=reverse)])
