"""Python's recursion limit. Recording, differentiating and compiling all recurse into nested graphs, so a deep nest
raises it, until the outermost transform returns."""

import sys
import threading

from flatgrad.ad.core.tracing import state

_FRAMES_PER_LEVEL = 40
_MORE = 6000  # frames, which the deepest nest of graphs needs
_added: dict[int, int] = {}  # by thread


def raise_limit(depth: int) -> None:
    """Raise the limit if a trace at this nesting depth may need it."""
    thread = threading.get_ident()
    if depth * _FRAMES_PER_LEVEL > sys.getrecursionlimit() - sum(_added.values()) and thread not in _added:
        _added[thread] = _MORE
        sys.setrecursionlimit(sys.getrecursionlimit() + _MORE)


def restore_limit() -> None:
    """Restore the limit, once the outermost transform has returned."""
    if _added and not state.traces and (added := _added.pop(threading.get_ident(), 0)):
        sys.setrecursionlimit(max(sys.getrecursionlimit() - added, 1000))
