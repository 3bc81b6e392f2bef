"""Noticing that a layer's new state is thrown away, so that it would start every step from the old one.

A trace shows only that an entry is replaced by another value. That may hold the same numbers, as when a model in test
mode passes through a loop. So the changes that are dropped become *suspects*, which a second trace checks as it runs.
"""

import contextlib
import contextvars
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad.core import tree
from flatgrad.ad.core.errors import FinalError, user_line
from flatgrad.ad.core.types import Tree
from flatgrad.ad.numpy.boundary import is_numeric, to_value
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.primitives.effects import require


class DroppedStateError(FinalError, ValueError):
    """A loss throws away what a layer has learnt or drawn."""


class Change(NamedTuple):
    """One call's replacement of one entry, which ``path`` names within that layer's state."""

    label: str
    line: str
    path: str
    old: Any

    def error(self) -> DroppedStateError:
        return DroppedStateError(
            f"{self.line}: {self.label} changes state{self.path}, but the loss drops the new state, so every step "
            "would start from the old one. Give fit state=, call y, state = model(x, params, state) on the loss's own "
            "state, and return (value, state). To hold a model's state fixed, call it on layers.testmode(state)"
        )


def entries(state: Tree) -> dict[str, object]:
    """The present value of each number and array in a state, by its path."""
    leaves, structure = tree.flatten(state)
    pairs = zip(structure.paths("state"), leaves, strict=True)
    return {path: x.value if type(x) is TracedArray else x for path, x in pairs if is_numeric(x)}


def _is_plain(x: object) -> bool:
    return isinstance(x, np.ndarray | np.generic | int | float | complex)


def _is_same(a: Any, b: Any) -> bool:
    """Traced values are told apart by identity, since their numbers are not known yet."""
    return a is b or (_is_plain(a) and _is_plain(b) and np.array_equal(a, b, equal_nan=True))


class StateWatch:
    """What the layers do to their states in one run of a loss. The ``suspects`` are positions among the changes."""

    def __init__(self, state: Tree, suspects: Collection[int]) -> None:
        self.before, self.suspects, self.changes = entries(state), suspects, list[Change]()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _watch.set(self)
        try:
            yield
        finally:
            _watch.reset(token)

    def add(self, change: Change, new: Any) -> None:
        if len(self.changes) in self.suspects:
            error = change.error()
            if change.old is None or np.shape(change.old) != np.shape(new):
                raise error
            old, new = (to_value(x) if _is_plain(x) else x for x in (change.old, new))
            require(np.all((old == new) | ((old != old) & (new != new))), lambda _: error)
        self.changes.append(change)

    def dropped(self, state: Tree) -> set[int]:
        """The positions of the changes that this state, the loss's result, leaves out.

        It is enough that the entry moves: of two calls on one state, as in a Siamese network, either may be kept.
        Inside a loop or a ``vmap`` a layer gets a stand-in for the entry, which is then known only by its name.
        """
        before, after = self.before, entries(state)
        moved = {path for path, value in after.items() if not _is_same(before.get(path), value)}

        def is_kept(change: Change) -> bool:
            if places := [path for path, value in before.items() if value is change.old and path in after]:
                return not moved.isdisjoint(places)
            is_closed_over = isinstance(change.old, np.ndarray)  # where the loss's own entry is traced
            namesakes = [path for path in moved if path.endswith(change.path)]
            return any(not is_closed_over or path not in before or _is_plain(before[path]) for path in namesakes)

        return {position for position, change in enumerate(self.changes) if not is_kept(change)}


_watch: contextvars.ContextVar[StateWatch | None] = contextvars.ContextVar("watch", default=None)


def note(label: Callable[[], str], old: Tree, result: object) -> None:
    """A layer that was given this state has returned this result."""
    watch = _watch.get()
    if watch is None or not isinstance(result, tuple) or len(result) != 2 or result[1] is old:
        return
    before = entries(old)
    for path, value in entries(result[1]).items():
        if not _is_same(before.get(path), value):
            watch.add(Change(label(), user_line(), path.removeprefix("state"), before.get(path)), value)
