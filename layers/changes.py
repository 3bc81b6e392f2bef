"""Detects a loss that discards a layer's new state, so that every training step would start from the old one.

A trace shows only that a state entry was replaced by another traced value. The two may hold the same numbers, as when a
model in test mode passes through a loop. So a discarded change is only a *suspect*: ``fit`` traces the loss again, with
a run-time check that the old and the new value of each suspect are equal.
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
    """A loss discards a layer's new state, such as running statistics or an advanced random key."""


class Change(NamedTuple):
    """A state entry that one layer call replaced. ``path`` is relative to that layer's state."""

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
    """The current value of each number and array in a state, by path."""
    leaves, structure = tree.flatten(state)
    pairs = zip(structure.paths("state"), leaves, strict=True)
    return {path: x.value if type(x) is TracedArray else x for path, x in pairs if is_numeric(x)}


def _is_plain(x: object) -> bool:
    return isinstance(x, np.ndarray | np.generic | int | float | complex)


def _is_same(a: Any, b: Any) -> bool:
    """Compare plain values by content, and traced values by identity, since their contents are unknown."""
    return a is b or (_is_plain(a) and _is_plain(b) and np.array_equal(a, b, equal_nan=True))


class StateWatch:
    """Records the state changes of all layer calls in one run of a loss. ``suspects`` indexes ``changes``."""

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
        """The indices of the changes that are missing from ``state``, the state that the loss returned.

        A change counts as kept if its entry differs from the initial one: of two calls on one state, as in a Siamese
        network, either result may be returned. Inside a loop or a ``vmap`` a layer gets another tracer for the entry,
        so it can be matched only by the end of its path.
        """
        before, after = self.before, entries(state)
        moved = {path for path, value in after.items() if not _is_same(before.get(path), value)}

        def is_kept(change: Change) -> bool:
            if places := [path for path, value in before.items() if value is change.old and path in after]:
                return not moved.isdisjoint(places)
            is_closed_over = isinstance(change.old, np.ndarray)  # a plain array cannot be a traced entry of the state
            same_name = [path for path in moved if path.endswith(change.path)]
            return any(not is_closed_over or path not in before or _is_plain(before[path]) for path in same_name)

        return {position for position, change in enumerate(self.changes) if not is_kept(change)}


# The user's loss lies between fit and the layers, and passes on only (x, params, state), so this cannot be a parameter.
_watch: contextvars.ContextVar[StateWatch | None] = contextvars.ContextVar("watch", default=None)


def note(label: Callable[[], str], old: Tree, result: object) -> None:
    """Tell the active StateWatch, if any, that a layer called with the state ``old`` returned ``result``."""
    watch = _watch.get()
    if watch is None or not isinstance(result, tuple) or len(result) != 2 or result[1] is old:
        return
    before = entries(old)
    for path, value in entries(result[1]).items():
        if not _is_same(before.get(path), value):
            watch.add(Change(label(), user_line(), path.removeprefix("state"), before.get(path)), value)
