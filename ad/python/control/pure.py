"""Records a function only if that is exact: it has no side effects, and none of its paths fails."""

from collections.abc import Sequence

from flatgrad.ad.core import ArrayType, FlatFunction
from flatgrad.ad.core.graph import Closure, stage
from flatgrad.ad.python.memory import ledger
from flatgrad.ad.python.memory.regions import EffectBailout, Region


def record_if_pure(f: FlatFunction, types: Sequence[ArrayType], name: str) -> Closure | None:
    """The graph of ``f``, or None, in which case all that ``f`` did has been undone."""

    def tried(*values: object) -> Sequence[object]:
        ledger.begin()
        region = Region(None)
        region.is_strict = True
        with region.recording():
            closure = region.closure([], f(*values))
        if region.journal:
            raise EffectBailout
        return closure()

    try:
        return stage(tried, types, name)  # type: ignore[arg-type]
    except (Exception, EffectBailout):
        return None
