"""Locks that survive ``fork``. A child has only the thread that forked, so it would wait for ever on any other."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Lock:
    """A reentrant lock that a forked child finds free, unless the thread that forked holds it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *details: object) -> None:
        self._lock.release()

    def _forget_other_threads(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


def _after_fork() -> None:
    for lock in _locks:
        lock._forget_other_threads()


os.register_at_fork(after_in_child=_after_fork)


class cached_property(functools.cached_property[T]):
    """``functools.cached_property`` without its lock, which until Python 3.12 is shared by all instances."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        super().__init__(function)
        self.lock = contextlib.nullcontext()
