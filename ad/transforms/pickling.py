"""Pickling a transformed function for another process, such as a worker of joblib or Dask.

Their pickler, cloudpickle, sends the functions of a script or notebook as bytecode. Rewriting needs source code, so the
source is sent along.
"""

import functools
import sys
from collections.abc import Callable, Hashable, Iterable
from types import FunctionType
from typing import Any

from flatgrad.ad.core import heap
from flatgrad.ad.python.rewriting import sources

Recipe = functools.partial[Any]  # the call that makes a transformed function


def _is_importable(function: object) -> bool:
    name, module = getattr(function, "__qualname__", ""), sys.modules.get(getattr(function, "__module__", ""))
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module) is function


def _sends_main_by_value() -> bool:
    """Whether the running pickler is cloudpickle or dill, whose reader cannot import ``__main__``.

    Only the call stack tells.
    """
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in ("flatgrad", "pickle"):
        frame = frame.f_back
    return not {"cloudpickle", "dill"}.isdisjoint(str(frame.f_globals.get("__name__")).split("."))


def global_name(function: Any) -> str | None:
    """The name under which unpickling finds this same object, as for a decorated function, or None."""
    is_found = _is_importable(function) and not (function.__module__ == "__main__" and _sends_main_by_value())
    return function.__qualname__ if is_found else None


class SourceTexts:
    """Pickles as the source code of those functions of ``__main__`` that are reachable from ``roots``."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.roots = roots

    def __reduce__(self) -> tuple[object, ...]:
        reached = heap.reach(self.roots) if _sends_main_by_value() else ()
        functions = [x for x in reached if type(x) is FunctionType and x.__globals__.get("__name__") == "__main__"]
        found = {(x.__code__.co_qualname, sources.text_of(x.__code__, x.__globals__)) for x in functions}
        return sources.receive, (sorted((name, text) for name, text in found if text),)


def reduced(function: object, recipe: Recipe) -> str | tuple[object, ...]:
    """The value of ``__reduce__`` for a function that ``recipe`` created."""
    return global_name(function) or (_remade, (SourceTexts([*recipe.args, *recipe.keywords.values()]), recipe))


@functools.lru_cache(64)
def _cache_slot(key: Hashable) -> dict[None, Callable[..., object]]:
    """A cache slot for the function that a recipe creates. Only the most recent recipes keep theirs."""
    return {}


def _remade(_: None, recipe: Recipe) -> Callable[..., object]:
    """Unpickle a transformed function, reusing an earlier one where possible.

    Each task brings its own pickle, but an importable function is the same in all of them, so it is traced only once. A
    function sent by value is never reused: it has its own copy of its closure, which the task may change.
    """
    subject, *options = recipe.args or [None]
    is_plain = all(type(x) in (int, str, bool, tuple, type(None)) for x in [*options, *recipe.keywords.values()])
    if not is_plain or not (_is_importable(subject) or "_is_shared" in getattr(subject, "__dict__", ())):
        return recipe()
    slot = _cache_slot((recipe.func, subject, repr(options), repr(recipe.keywords)))
    made = slot.get(None) or slot.setdefault(None, recipe())
    vars(made)["_is_shared"] = True
    return made
