"""What forward and reverse mode share: numbered values, and a short memory of how the latest were made.

The chain rule can fail where a program is smooth although its steps are not, as in ``norm(x)**2`` at 0.
primitives/kinks.py mends that from what is kept here.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from flatgrad.ad.core import services
from flatgrad.ad.core.tracing import Primitive, Trace, Tracer, state
from flatgrad.ad.core.types import Params, Value, Values

REMEMBERED = 32  # operations

Source = int | Value  # the slot of a value of the trace, or a constant


class Numbered(Tracer):
    __slots__ = ("primal", "root", "slot")
    primal: Value
    slot: int
    root: object  # set on a multiple of a root

    def lower(self) -> Value:
        return self.primal


class Origin(NamedTuple):
    primitive: Primitive
    sources: Sequence[Source]
    params: Params


class Differentiating(Trace):
    """The trace of a derivative."""

    def __init__(self) -> None:
        super().__init__()
        self.slots = 0
        self.decisions = 0  # how many results without a derivative, such as comparisons, came from its values
        self.has_roots = False
        self.tie: tuple[Hashable, Value] | None = None  # primitives/ties.py
        self.mending = False
        self._recent: list[tuple[int, Primitive, Sequence[Source], Params] | None] = [None] * REMEMBERED

    def differentiate(self, primitive: Primitive, args: Values, params: Params) -> Value | list[Value]:
        """Apply the primitive's own rule."""
        raise NotImplementedError

    def process(self, primitive: Primitive, args: Values, params: Params) -> Value | list[Value]:
        out = self.differentiate(primitive, args, params)
        if services.keepers:
            services.note_tie(self, primitive, args)
        if not isinstance(out, Numbered) or out.owner is not self:
            self.decisions += primitive.name != "stop_gradient"
            return out
        sources = [a.slot if isinstance(a, Numbered) and a.owner is self else a for a in args]
        self._recent[out.slot % REMEMBERED] = out.slot, primitive, sources, params
        if (primitive.kinked or self.has_roots) and not self.mending:
            return services.mend_kinks(self, primitive, args, params, out)
        return out

    def source(self, value: Value) -> Source:
        return value.slot if isinstance(value, Numbered) and value.owner is self else value

    def origin(self, source: Source) -> Origin | None:
        """How a value was made, if that was lately."""
        found = self._recent[source % REMEMBERED] if isinstance(source, int) else None
        return Origin(*found[1:]) if found and found[0] == source else None

    def same(self, first: Source, second: Source) -> bool:
        """Whether two values are known to be one function of the inputs."""
        pending, seen = [(first, second)], set()
        while pending:
            a, b = pending.pop()
            if not isinstance(a, int) or not isinstance(b, int):
                if not _same_constant(a, b):
                    return False
            elif a != b and (a, b) not in seen:
                seen.add((a, b))
                one, other = self.origin(a), self.origin(b)
                if one is None or other is None or not _same_operation(one, other):
                    return False
                pending += zip(one.sources, other.sources, strict=True)
        return True


def is_differentiating() -> bool:
    return any(isinstance(trace, Differentiating) for trace in state.traces)


def is_differentiated(value: Value) -> bool:
    """Whether a value has a derivative."""
    while isinstance(value, Tracer) and not isinstance(value, Numbered) and hasattr(value, "members"):
        value = value.members
    return isinstance(value, Numbered)


def count_decisions() -> int:
    """It grows when code reads a differentiated value in a way that leaves no derivative."""
    return sum(trace.decisions for trace in state.traces if isinstance(trace, Differentiating))


def _same_constant(a: Source, b: Source) -> bool:
    plain = np.ndarray | np.generic
    return a is b or (isinstance(a, plain) and isinstance(b, plain) and np.array_equal(a, b))


def _same_operation(a: Origin, b: Origin) -> bool:
    return a.primitive is b.primitive and len(a.sources) == len(b.sources) and a.params == b.params
