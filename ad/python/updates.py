"""The hooks for augmented assignment, such as ``+=``, to an item or an attribute."""

from collections.abc import Callable
from typing import Any, NamedTuple

from flatgrad.ad.numpy.extents import RunTimeArray
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python import operators
from flatgrad.ad.python.access import item, store_item
from flatgrad.ad.python.attributes import attribute, store_attribute
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.views import is_plain, owner_of


class AugmentedTarget(NamedTuple):
    """The target of an augmented assignment, with the value that was read from it."""

    store: Callable[[object, Any, object], None]
    owner: object
    key: Any
    value: object


def held_item(container: object, index: object) -> AugmentedTarget:
    return AugmentedTarget(store_item, container, index, item(container, index))


def held_attribute(owner: object, name: str) -> AugmentedTarget:
    return AugmentedTarget(store_attribute, owner, name, attribute(owner, name))


def update(held: AugmentedTarget, name: str, value: object) -> None:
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
