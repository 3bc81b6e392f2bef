"""The methods of lists, deques, dicts, sets and strings."""

import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from flatgrad.ad.python import access
from flatgrad.ad.python.calls import searching
from flatgrad.ad.python.control.statements import select
from flatgrad.ad.python.memory import lists, queues
from flatgrad.ad.python.memory.mutation import changing, store_entry, whole
from flatgrad.ad.python.memory.session import born
from flatgrad.ad.python.memory.text import text
from flatgrad.ad.python.methods import resolved
from flatgrad.ad.python.operators import among

Method = Callable[..., object]
_SET_QUESTIONS = {"union", "intersection", "difference", "symmetric_difference", "copy", "issubset", "issuperset"}


def _giving_new(method: Method) -> Method:
    return lambda *args, **kwargs: born(method(*args, **kwargs))


def list_method(items: list[object], name: str, method: Method) -> Method:
    def extend(more: Iterable[object]) -> None:
        for value in list(access.iterate(more)):
            lists.append(items, value)

    def sort(**options: object) -> None:
        access.store_item(items, slice(None), resolved(sorted)(items, **options))

    if name in ("index", "count"):
        return functools.partial(searching.index if name == "index" else searching.count, items)
    own: dict[str, Method] = {"append": lists.append, "pop": queues.pop, "insert": queues.insert}
    if found := (own | {"copy": resolved(list)}).get(name):
        return functools.partial(found, items)
    own = {"extend": extend, "sort": sort}
    return own.get(name, functools.partial(queues.plainly, items, method))


def deque_method(items: deque[object], name: str, method: Method) -> Method:
    def extend(more: Iterable[object]) -> None:
        for value in list(access.iterate(more)):
            queues.push(items, value, in_front=name == "extendleft")

    own: dict[str, Method] = {
        "append": lambda value: queues.push(items, value),
        "appendleft": lambda value: queues.push(items, value, in_front=True),
        "pop": lambda: queues.pop(items),
        "popleft": lambda: queues.pop(items, 0),
        "rotate": functools.partial(queues.rotate, items),
        "extend": extend,
        "extendleft": extend,
    }
    return own.get(name) or _giving_new(functools.partial(queues.plainly, items, method))


def dict_method(owner: dict[Hashable, object], name: str, method: Method) -> Method:
    def get(key: object, default: object = None) -> object:
        return select(among(key, owner), lambda: access.item(owner, key), lambda: default)

    def set_default(key: object, default: object = None) -> object:
        store_entry(owner, key, value := get(key, default))
        return value

    def update(*args: Any, **kwargs: object) -> None:
        for key, value in dict(*args, **kwargs).items():
            store_entry(owner, key, value)

    own: dict[str, Method] = {"get": get, "setdefault": set_default, "update": update}
    if name in own and type(owner).__name__ != "Counter":
        return own[name]
    if name in ("keys", "values", "items", "copy"):
        return _giving_new(getattr(whole(owner), name))
    return changing(owner, method, f"calls a dict's {name}")


def set_method(owner: set[Hashable], name: str, method: Method) -> Method:
    return _giving_new(method) if name in _SET_QUESTIONS else changing(owner, method, f"calls a set's {name}")


def string_method(owner: str, name: str, method: Callable[..., str]) -> Method:
    if name == "join":
        return lambda parts: text(method, list(access.iterate(parts)))
    return functools.partial(text, method) if name == "format" else _giving_new(method)
