"""Keys that are objects holding differentiated numbers. Dicts and sets call their ``__hash__`` and ``__eq__`` from
C."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from flatgrad.ad.core import heap, state
from flatgrad.ad.core.errors import NeedsValueError
from flatgrad.ad.core.history import is_differentiating
from flatgrad.ad.core.libraries import is_library
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.python.memory.slots import static_attribute
from flatgrad.ad.python.memory.standins import Digest
from flatgrad.ad.python.rewriting import HOOKS


def _has_plain_hash(x: object) -> bool:
    before = state.refusal
    try:
        hash(x)
    except NeedsValueError:
        state.refusal = before
        return False
    return True


def _is_plain_derivative() -> bool:
    return is_differentiating() and all(trace.concrete for trace in state.traces)


def _with_hooks(method: Callable[..., object]) -> Callable[..., object]:
    """Wrap a special method so that it runs with hooks even when C code calls it."""

    @functools.wraps(method)
    def call(*args: object) -> object:
        found = (HOOKS[False].call(method) if _is_plain_derivative() else method)(*args)
        return found.plain if type(found) is Digest else found

    return call


HOOKED_CODE = _with_hooks(print).__code__


def _patch_with_hooks(cls: type, name: str) -> None:
    """Patch a method of the class with its hooked wrapper, until the transform ends."""
    home, method = next(base for base in cls.__mro__ if name in vars(base)), static_attribute(cls, name)
    if not is_library(home.__module__) and type(method) is FunctionType and method.__code__ is not HOOKED_CODE:
        type.__setattr__(home, name, _with_hooks(method))
        local.now.at_end.append(functools.partial(type.__setattr__, home, name, method))


def admit(x: Any) -> None:
    """Make ``x`` hashable by its present numbers. The hash only picks the bucket; ``__eq__`` compares traced values."""
    if type(x).__hash__ is None or not _is_plain_derivative() or _has_plain_hash(x):
        return
    for part in heap.reach([x], heap.is_code):
        if type(part) is TracedArray and part.scalar:
            part.storage.is_key = True
    if not _has_plain_hash(x):
        for name in ("__hash__", "__eq__"):
            _patch_with_hooks(type(x), name)
