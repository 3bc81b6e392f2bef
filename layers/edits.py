"""A cached property that is recomputed after its object is edited, as when a model gets a new head."""

import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

CACHE = "_cache"


def _values(items: Any) -> Collection[object]:
    return items.values() if isinstance(items, dict) else items


def _containers(things: Iterable[object], seen: set[int]) -> Iterator[object]:
    for x in things:
        if isinstance(x, list | tuple | dict) and id(x) not in seen:
            seen.add(id(x))
            yield from (x, *_containers(_values(x), seen))


def _are_same(now: Collection[object], before: Collection[object]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


class _Cache:
    """A cached value, with a snapshot of the object's attributes and of the lists and dicts nested in them."""

    def __init__(self, value: object, attributes: dict[str, object]) -> None:
        self.value, self.attributes = value, [*{**attributes, CACHE: self}.values()]
        public = [x for name, x in attributes.items() if name != "_arguments"]
        self.containers = [(x, [*_values(x)]) for x in _containers(public, set()) if not isinstance(x, tuple)]

    def holds_for(self, attributes: dict[str, object]) -> bool:
        if not _are_same(attributes.values(), self.attributes):
            return False
        return not self.containers or all(_are_same(_values(items), held) for items, held in self.containers)


class until_edited:
    """Like ``functools.cached_property``, but invalidated by edits. Assigning to it overrides it."""

    def __init__(self, compute: Callable[[Any], object]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        own = vars(instance)
        if (cache := own.get(CACHE)) is None or not cache.holds_for(own):
            cache = own[CACHE] = _Cache(self.compute(instance), own)
        return cache.value
