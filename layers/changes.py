"""Noticing that a layer's new state is thrown away, so that it would start every step from the old one."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import Tree
from flatgrad.ad.numpy.boundary import is_numeric
from flatgrad.ad.numpy.handle import TracedArray


class Change(NamedTuple):
    """One call's replacement of one entry, which ``path`` names within that layer's state."""

    label: str
    line: str
    path: str
    old: object


_changes: contextvars.ContextVar[list[Change] | None] = contextvars.ContextVar("changes", default=None)


def entries(state: Tree) -> dict[str, object]:
    """The present value of each number and array in a state, by its path."""
    leaves, structure = tree.flatten(state)
    pairs = zip(structure.paths("state"), leaves, strict=True)
    return {path: x.value if type(x) is TracedArray else x for path, x in pairs if is_numeric(x)}


def _is_same(a: Any, b: Any) -> bool:
    """Traced values are told apart by identity, since their numbers are not known yet."""
    is_plain = all(isinstance(x, np.ndarray | np.generic | int | float | complex) for x in (a, b))
    return a is b or (is_plain and np.array_equal(a, b, equal_nan=True))


@contextlib.contextmanager
def watching() -> Iterator[list[Change]]:
    """Collect what the layers that are called inside do to their states."""
    token = _changes.set(found := list[Change]())
    try:
        yield found
    finally:
        _changes.reset(token)


def note(label: Callable[[], str], old: Tree, new: Tree) -> None:
    changes = _changes.get()
    if changes is None or new is old:
        return
    before = entries(old)
    for path, value in entries(new).items():
        if not _is_same(before.get(path), value):
            changes.append(Change(label(), user_line(), path.removeprefix("state"), before.get(path)))


def dropped(changes: list[Change], before: dict[str, object], state: Tree) -> Change | None:
    """A change of an entry that is still as ``before`` in this state, or is missing from it.

    It is enough that the entry moves: of two calls on one state, as in a Siamese network, either may be kept. Inside a
    loop or a ``vmap`` a layer gets a stand-in for the entry, which is then known only by its name.
    """
    after = entries(state)
    moved = [path for path, value in after.items() if not _is_same(before.get(path), value)]
    for change in changes:
        places = [path for path, value in before.items() if value is change.old and path in after]
        if not any(path in places if places else path.endswith(change.path) for path in moved):
            return change
    return None
