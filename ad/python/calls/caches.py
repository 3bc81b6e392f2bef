"""Calls through ``functools.lru_cache``, which must never store a traced value."""

from collections.abc import Callable
from typing import Any

from flatgrad.ad.core import heap, refuse, state, tree
from flatgrad.ad.core.errors import OuterEffect
from flatgrad.ad.core.libraries import is_of_a_package
from flatgrad.ad.numpy.boundary import is_numeric
from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.python import access
from flatgrad.ad.python.memory.exposure import key
from flatgrad.ad.python.memory.keys import is_differentiated_key
from flatgrad.ad.python.memory.mutation import is_traced_data, store_entry
from flatgrad.ad.python.memory.regions import forbid_irreversible
from flatgrad.ad.python.memory.session import is_older, local
from flatgrad.ad.python.memory.transaction import Transaction
from flatgrad.ad.python.memory.unhooked import has_outer_promotions, is_traced, name_of

Hooked = Callable[[], Callable[..., Any]]  # gives the wrapped function, with hooks


def _as_key(x: object) -> object:
    return x if is_differentiated_key(x) else key(x)


def _ends_the_search(x: Any) -> bool:
    """Where the search for traced values stops. An installed package's top-level definitions lead to all of it."""
    is_defined = heap.is_code(x) and "<locals>" not in x.__qualname__ and not getattr(x, "__closure__", None)
    return is_traced(x) or (is_defined and is_of_a_package(x.__module__) and not has_outer_promotions())


def through(wrapper: Any, hooked: Hooked, /, *args: object, **kwargs: object) -> object:
    """Call a cached function.

    An outer cache that would store no traced value is used as it is, since what it wraps should be pure. Any other is
    replaced by a memo that lasts for the transform, so that the wrapped function runs with hooks.
    """
    if is_traced_data((args, *kwargs.items())):
        try:
            return _of_numbers(wrapper, hooked, args, kwargs)
        except OuterEffect:  # with side effects, it matters which calls hit the cache
            forbid_irreversible(
                f"passes a traced value to {name_of(wrapper)}, which is cached, and has a side effect or returns "
                "an object"
            )
            args, kwargs = tuple(map(_as_key, args)), {name: _as_key(x) for name, x in kwargs.items()}
    now, index = local.now, (args, *kwargs.items())
    if id(wrapper) not in now.memos and is_older(wrapper, 1):
        if not any(map(is_traced, heap.reach([wrapper.__wrapped__, index], _ends_the_search))):
            if local.reads:
                return local.reads.call_again(wrapper, args, kwargs, name_of(wrapper))
            if any(map(is_traced, heap.reach([result := wrapper(*args, **kwargs)], heap.is_code))):
                wrapper.cache_clear()  # the function found a traced value in its package's globals
            return result
        if local.reads and local.reads.inputs and wrapper.cache_info().currsize:
            raise refuse(f"calls {name_of(wrapper)}, whose cache may hold results computed from earlier values")
    if id(wrapper) not in now.memos:
        now.memos[id(wrapper)] = wrapper, (made := dict[object, object]())
        now.epochs[id(made)] = now.epochs.get(id(wrapper), 1)
    memo = now.memos[id(wrapper)][1]

    def missing(own: object) -> object:
        store_entry(memo, own, result := hooked()(*args, **kwargs))
        return result

    return access.entry(memo, index, missing)


def _of_numbers(wrapper: Any, hooked: Hooked, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """Trace a pure function with numeric results, once for identical traced arguments. Otherwise raise OuterEffect."""
    given = [wrapper, state.traces[-1], *args, *kwargs, *kwargs.values()]
    index, results = tuple(x if type(x) in heap.ATOMS else (id(x),) for x in given), local.now.cached
    if index not in results:
        with Transaction([wrapper.__wrapped__, args, kwargs], is_sealed=True).open():
            result = hooked()(*args, **kwargs)
            if not all(is_numeric(x) or type(x) is RunTimeArray for x in tree.leaves(result)):
                raise OuterEffect
        results[index] = given, result
    return results[index][1]
