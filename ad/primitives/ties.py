"""Caches of differentiated values. A derivative leaves plain values in objects, so a cache that one has filled and the
next one hits would give no derivative. Such a hit is an exact tie, in code that has left values behind before."""

from collections.abc import Hashable, Iterable

import numpy as np

from flatgrad.ad.core import services
from flatgrad.ad.core.errors import TraceError, user_frame, user_line
from flatgrad.ad.core.history import Differentiating
from flatgrad.ad.core.types import Values
from flatgrad.ad.primitives.effects import require

_keepers: set[Hashable] = set()


def running_code() -> Hashable:
    """The user's function that is running, or its class if it is a method."""
    code = user_frame().f_code
    is_method = code.co_varnames[:1] == ("self",) or "self" in code.co_freevars
    return code.co_filename, code.co_qualname.rpartition(".")[0] if is_method else code.co_qualname


def left_behind_by(keepers: Iterable[Hashable]) -> None:
    _keepers.update(keepers)


def _require_no_hit(trace: Differentiating, args: Values) -> None:
    if _keepers and sum(map(trace.owns, args)) == 1 and running_code() in _keepers:
        a, b = (x.lower() if trace.owns(x) else x for x in args)  # type: ignore[attr-defined]
        error = TraceError(
            f"{user_line()} finds a differentiated value equal to a plain one, in code that has kept values from an "
            "earlier derivative. If that is a cache, its contents have no derivative: clear it before each call"
        )
        require(np.any(a != b) | np.all(a == 0), lambda member: error)


services.note_tie = _require_no_hit
