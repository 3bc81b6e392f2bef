"""Python's cycle collector. A trace makes millions of objects that stay, and going over them again and again would take
as long as the rest of the work."""

import contextlib
import gc
from collections.abc import Iterator

_THRESHOLD = 30_001  # new objects between collections. No program is likely to choose this very number


@contextlib.contextmanager
def collected_rarely() -> Iterator[None]:
    """Whoever raises the threshold puts it back, unless the program has set its own meanwhile."""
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
