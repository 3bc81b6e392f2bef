"""Replacements for the C methods of lists, deques, dicts, sets and strings. None means that a method needs none."""

import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from flatgrad.ad.python import access
from flatgrad.ad.python.calls import searching
from flatgrad.ad.python.calls.builtin import length, pairs_of
from flatgrad.ad.python.control.statements import decided
from flatgrad.ad.python.effects import effects_of
from flatgrad.ad.python.iteration import iterate, native_iterable
from flatgrad.ad.python.memory import lists, queues
from flatgrad.ad.python.memory.exposure import exposed, key
from flatgrad.ad.python.memory.mutation import store_entry, whole, will_change
from flatgrad.ad.python.memory.session import allocated, look
from flatgrad.ad.python.memory.slots import UNBOUND
from flatgrad.ad.python.memory.text import text
from flatgrad.ad.python.memory.unhooked import unhooked
from flatgrad.ad.python.methods import resolved
from flatgrad.ad.python.operators import is_bound, natively_among

Method = Callable[..., object]


def _protocols(owner: object) -> dict[str, Method]:
    """The special methods that a subclass reaches through ``super``."""
    return {
        "__getitem__": functools.partial(access.native_item, owner),
        "__setitem__": functools.partial(access.store_natively, owner),
        "__contains__": lambda item: natively_among(item, owner),
        "__len__": lambda: length(owner, is_native=True),
        "__iter__": lambda: iter(native_iterable(owner)),
    }


def list_method(items: list[object], name: str, method: Method) -> Method | None:
    def extend(more: Iterable[object]) -> None:
        for value in list(iterate(more)):
            lists.append(items, value)

    def sort(**options: object) -> None:
        access.store_natively(items, slice(None), resolved(sorted)(native_iterable(items), **options))

    def remove(value: object) -> None:
        queues.pop(items, searching.index(items, value))

    own: dict[str, Method] = {"append": lists.append, "pop": queues.pop, "insert": queues.insert}
    if found := (own | {"index": searching.index, "count": searching.count}).get(name):
        return functools.partial(found, items)
    if name == "copy" and type(items) is list:
        return functools.partial(resolved(list), items)
    own = {"extend": extend, "sort": sort, "remove": remove}
    own |= dict.fromkeys(("clear", "reverse"), functools.partial(queues.plainly, items, method))
    return (own | _protocols(items)).get(name)


def deque_method(items: deque[object], name: str, method: Method) -> Method | None:
    def extend(more: Iterable[object]) -> None:
        for value in list(iterate(more)):
            queues.push(items, value, in_front=name == "extendleft")

    own: dict[str, Method] = {
        "append": lambda value: queues.push(items, value),
        "appendleft": lambda value: queues.push(items, value, in_front=True),
        "pop": lambda: queues.pop(items),
        "popleft": lambda: queues.pop(items, 0),
        "rotate": functools.partial(queues.rotate, items),
        "copy": lambda: allocated(lists.expand(items).copy()),
        "extend": extend,
        "extendleft": extend,
    }
    own |= dict.fromkeys(("clear", "reverse", "insert"), functools.partial(queues.plainly, items, method))
    return (own | _protocols(items)).get(name)


def dict_method(owner: dict[Hashable, object], name: str, method: Method) -> Method | None:
    def get(index: object, default: object = None) -> object:
        return access.entry(owner, index, lambda _: default)

    def set_default(index: object, default: object = None) -> object:
        def stored(own: object) -> object:
            store_entry(owner, key(own), default)
            return default

        return access.entry(owner, index, stored)

    def update(*args: Any, **kwargs: object) -> None:
        for index, value in pairs_of(*args, **kwargs):
            store_entry(owner, index, value)

    def pop(index: object, *default: object) -> object:
        if decided(is_bound(dict.get(whole(owner), index := key(index), UNBOUND))):
            will_change(owner, "calls a dict's pop")
        return method(index, *default)

    def clear_or_reorder(*args: object, **kwargs: object) -> object:
        will_change(whole(owner), f"calls a dict's {name}")
        return method(*map(key, args), **kwargs)

    def copied() -> object:
        whole(owner)
        return allocated(method())

    own: dict[str, Method] = {"get": get, "setdefault": set_default, "update": update, "pop": pop}
    own |= dict.fromkeys(("clear", "popitem", "move_to_end"), clear_or_reorder)
    own |= dict.fromkeys(("keys", "values", "items"), method) | {"copy": copied}
    return (own | _protocols(owner)).get(name)


def set_method(owner: set[Hashable], name: str, method: Method) -> Method | None:
    def change(item: object) -> object:
        will_change(owner, f"calls a set's {name}")
        look(item)
        return method(key(item))

    def update(*others: Iterable[object]) -> object:
        members = [list(map(key, iterate(other))) for other in others]
        will_change(owner, "calls a set's update")
        return method(*members)

    def among_sets(*others: object) -> object:
        """Sets cache their members' hashes, so an operation between sets calls no ``__hash__``."""
        if not all(type(other) in (set, frozenset) for other in others):
            return unhooked(method, exposed(others), {}, effects_of(method, others, {}))
        look(owner, *others)
        return allocated(method(*others))

    if name in ("copy", "union", "difference", "intersection"):
        return among_sets
    return change if name in ("add", "discard", "remove") else update if name == "update" else None


def string_method(owner: str, name: str, method: Callable[..., str]) -> Method | None:
    if name == "join":
        return lambda parts: text(method, list(iterate(parts)))
    return functools.partial(text, method) if name in ("format", "format_map") else None
