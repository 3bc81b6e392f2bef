"""Which outer values have changed between a function's traces. That decides which of them become graph inputs."""

import enum
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from flatgrad.ad.core.errors import Bailout

Path = Hashable  # how a value was reached, in a form that is stable between traces
_MOST_PATHS = 100_000


class Retrace(Bailout):
    """Restart the trace: the history has learnt something that it needed from the beginning."""


class Inputs(enum.IntEnum):
    """Which outer values may become inputs. A trace that fails is tried again with fewer."""

    NONE = 0
    FLOATS = 1  # floats and arrays that change
    ALL = 2  # also integers and booleans, which may be sizes, and large arrays that only traced code reads


class TraceHistory:
    def __init__(self) -> None:
        self.varying: set[Path] = set()  # values that are inputs
        self.fixed: set[Path] = set()  # arrays that are never inputs, since unhooked code uses their memory
        self.shared: set[Path] = set()  # arrays that overlap others, so that the memory's owner is the input
        self.whole: set[Path] = set()  # lists that are read after they are appended to
        self._tests: dict[Path, list[Callable[[Any], bool]]] = {}
        self._changes = Counter[Path]()

    def varies(self, path: Path, value: object, patience: int = 0) -> bool:
        """Whether this value has changed more than ``patience`` times."""
        try:
            self._changes[path] += not all(test(value) for test in self._tests.pop(path, ()))
        except (AttributeError, LookupError, TypeError):  # its type has changed
            self._changes[path] += 1
        return path in self.varying or self._changes[path] > patience

    def expect(self, path: Path, test: Callable[[Any], bool]) -> None:
        """Have the next trace count the value as changed unless it passes ``test``."""
        if len(self._tests) > _MOST_PATHS:
            self._tests.clear()
        self._tests.setdefault(path, []).append(test)
