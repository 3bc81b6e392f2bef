"""How a block ended: by falling through, ``break``, ``continue`` or ``return``. That may itself be traced."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad.core.types import Value
from flatgrad.ad.numpy.boundary import to_user, to_value
from flatgrad.ad.python.memory.slots import ANYTHING
from flatgrad.ad.python.rewriting import Ending


class Exit(NamedTuple):
    """``kind`` is one of ``kinds``, and a plain integer if there is only one. ``value`` is the returned value."""

    kind: Any
    kinds: frozenset[Ending]
    value: object = ANYTHING

    @classmethod
    def of(cls, kind: Ending, value: object = ANYTHING) -> "Exit":
        return cls(int(kind), frozenset({kind}), value)

    def among(self, kinds: Iterable[Ending]) -> "Exit":
        """This exit, narrowed by the knowledge that it is one of ``kinds``."""
        kinds = frozenset({Ending(self.kind)}) if type(self.kind) is int else self.kinds & frozenset(kinds)
        value = self.value if Ending.RETURN in kinds else ANYTHING
        return Exit.of(min(kinds), value) if len(kinds) == 1 else Exit(self.kind, kinds, value)

    def is_(self, kind: Ending) -> Value:
        return to_value(self.kind == int(kind))

    def renamed(self, old: Ending, new: Ending) -> "Exit":
        if old not in self.kinds:
            return self
        kinds = self.kinds - {old} | {new}
        if len(kinds) == 1:
            return Exit.of(new, self.value)
        return Exit(to_user(np.where(self.is_(old), int(new), to_value(self.kind)), weak=True), kinds, self.value)


GO_ON = Exit.of(Ending.NEXT)
Block = Callable[[], Exit | None]  # None means GO_ON
