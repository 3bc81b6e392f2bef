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
    """The results of one call's effects, by origin and in order."""

    def __init__(self) -> None:
        self.results: dict[Hashable, list[Any]] = {}
        self.reached = Counter[Hashable]()
        self.is_last = False  # whether no attempt can follow this one
        self.is_muted = False  # set for our own reruns, such as a checkpoint's, which must have no effects

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """One run of the call from its start. A nested call shares the outer call's log."""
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
    """Run ``effect()``, or replay its result if an earlier attempt at this call already ran it. In a muted run,
    ``muted()`` is called in its place; without that, the effect is an error."""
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
