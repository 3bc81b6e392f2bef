"""Effects that cannot be undone, such as a print or a collective. A call that starts again must not repeat them."""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.scoping import setting
from flatgrad.ad.core.tracing import state

T = TypeVar("T")


class EffectLog:
    """The results of the effects of one call, by where each comes from and how often that has been reached."""

    def __init__(self) -> None:
        self.results: dict[Hashable, list[Any]] = {}
        self.reached = Counter[Hashable]()
        self.is_last = False  # whether no attempt can follow this one
        self.is_muted = False  # whether this run is one that we have started, which has no effects

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """The call runs from its start. Inside another call's attempt, what that one logs is part of it."""
        outer = state.log
        log = state.log = outer or self
        before = log.reached.copy()
        try:
            yield
        except BaseException:
            log.reached = before
            raise
        finally:
            state.log = outer


def without_output() -> contextlib.AbstractContextManager[None]:
    log = EffectLog()
    log.is_muted = True
    return setting(state, "log", log)


def once(origin: Hashable, effect: Callable[[], T], muted: Callable[[], T] | None = None) -> T:
    """``effect()``, or what it gave if an earlier attempt at this call got as far. If it is only output, ``muted``
    stands for it in a run without any."""
    log = state.log
    if log is None:
        return effect()
    if log.is_muted:
        if muted is None:
            raise TraceError(f"{user_line()} has an effect that cannot be repeated")
        return muted()
    results, number = log.results.setdefault(origin, []), log.reached[origin]
    log.reached[origin] = number + 1
    if number < len(results):
        return results[number]
    state.log = None
    try:
        result = effect()
    finally:
        state.log = log
    if not log.is_last:
        results.append(result)
    return result
