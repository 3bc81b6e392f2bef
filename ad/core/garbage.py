"""Tracing makes millions of long-lived objects. Python's cycle collector would scan them repeatedly and double the
time."""

import contextlib
import gc
from collections.abc import Iterator

_THRESHOLD = 30_001  # new objects between collections. No program is likely to choose this very number


@contextlib.contextmanager
def collected_rarely() -> Iterator[None]:
    """Raise the collector's threshold, and restore it afterwards unless the program has changed it meanwhile."""
    usual = gc.get_threshold()[0]
    if not 0 < usual < _THRESHOLD:
        yield
        return
    gc.set_threshold(_THRESHOLD)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _THRESHOLD:
            gc.set_threshold(usual)
