"""What forward and reverse mode share: each value has a slot number, and the trace remembers what produced it.

The chain rule can fail where a program is smooth although its steps are not, as in ``norm(x)**2`` at 0.
primitives/kinks.py and primitives/special_points/ use this history to correct that.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeGuard

import numpy as np

from flatgrad.ad.core.device import Resident
from flatgrad.ad.core.tracing import Primitive, Trace, Tracer, state
from flatgrad.ad.core.types import Params, Value, Values

_MEMORY = 2**28  # bytes of operations and of their constants, past which a trace forgets them
_STEP_BYTES = 512
_CHARGED_EVERY = 64  # operations between two updates of the memory count

Source = Any  # the slot of a value of the trace, a constant, or a variable of a nested graph
Step = tuple[Primitive, Sequence[Source], Params, list[int | None]]  # the last are the slots of its results


class Numbered(Tracer):
    __slots__ = ("primal", "root", "slot")
    primal: Value
    slot: int
    root: object  # a kinks.Root, if the value is a multiple of a root

    def lower(self) -> Value:
        return self.primal


class Origin(NamedTuple):
    primitive: Primitive
    sources: Sequence[Source]
    params: Params


class Observer(Protocol):
    def process(self, primitive: Primitive, args: Values, params: Params) -> Value | list[Value]: ...


class Differentiating(Trace):
    """The trace of a derivative."""

    def __init__(self) -> None:
        super().__init__()
        self.slots = 0
        self.decisions = 0  # how many results without a derivative, such as comparisons, came from its values
        self.mend: Callable[..., Value] | None = None  # a primitive's rule that wants to see all later operations
        self.watch: Observer | None = None  # intercepts the operations that may have a tie
        self.mending = False
        self._forget()

    def __exit__(self, *details: Any) -> None:
        self._forget()
        super().__exit__(*details)

    def owns(self, value: Value) -> TypeGuard[Numbered]:
        return isinstance(value, Numbered) and value.owner is self

    def _forget(self) -> None:
        self.steps: list[Step] = []
        self._makers: dict[int | None, Step] = {}
        self._constants: set[int] = set()
        self._bytes_left, self._counted, self._listed = _MEMORY, 0, 0

    def differentiate(self, primitive: Primitive, args: Values, params: Params) -> Value | list[Value]:
        """Apply the primitive's own rule."""
        raise NotImplementedError

    def process(self, primitive: Primitive, args: Values, params: Params, is_seen: bool = False) -> Value | list[Value]:
        if primitive.may_tie and self.watch and not (is_seen or self.mending):
            return self.watch.process(primitive, args, params)
        sources: list[Source] = [x.slot if isinstance(x, Numbered) and x.owner is self else x for x in args]
        if params and params.get("inplace") and type(sources[0]) is np.ndarray:
            sources[0] = sources[0].copy()
        out = self.differentiate(primitive, args, params)
        if not isinstance(out, Numbered) or out.owner is not self:
            self.decisions += primitive.name != "stop_gradient"
            if primitive.multiple:
                self.steps.append((primitive, sources, params, [x.slot if self.owns(x) else None for x in out]))
            return out
        self.steps.append((primitive, sources, params, [out.slot]))
        if not out.slot % _CHARGED_EVERY:
            self._charge_memory()
        if (mend := primitive.mend or self.mend) and not self.mending:
            return mend(self, primitive, args, params, out)
        return out

    def _charge_memory(self) -> None:
        """Charge the latest steps to the memory budget, and drop the history if it is exceeded."""
        if state.on_growth:
            state.on_growth(self.slots)
        latest, self._counted = self.steps[self._counted :], len(self.steps)
        arrays = {id(x): x.nbytes for step in latest for x in step[1] if isinstance(x, np.ndarray | Resident)}
        self._bytes_left -= len(latest) * _STEP_BYTES + sum(arrays[key] for key in arrays.keys() - self._constants)
        self._constants.update(arrays)
        if self._bytes_left < 0:
            self._forget()

    def source(self, value: Value) -> Source:
        return value.slot if isinstance(value, Numbered) and value.owner is self else value

    def origin(self, source: Source) -> Origin | None:
        """How a value was made, unless it is an input or that has been forgotten."""
        if self._listed < len(self.steps):
            self._makers.update((step[3][0], step) for step in self.steps[self._listed :] if not step[0].multiple)
            self._listed = len(self.steps)
        found = self._makers.get(source) if type(source) is int else None
        return found and Origin(*found[:3])

    def same(self, first: Source, second: Source) -> bool:
        """Whether two values are known to be the same function of the inputs."""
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
    while isinstance(value, Tracer) and not isinstance(value, Numbered) and hasattr(value, "batch_elements"):
        value = value.batch_elements
    return isinstance(value, Numbered)


def count_decisions() -> int:
    """A counter of the non-differentiable operations, such as comparisons, applied to differentiated values."""
    return sum(trace.decisions for trace in state.traces if isinstance(trace, Differentiating))


def _same_constant(a: Source, b: Source) -> bool:
    plain = np.ndarray | np.generic
    return a is b or (isinstance(a, plain) and isinstance(b, plain) and np.array_equal(a, b))


def _same_operation(a: Origin, b: Origin) -> bool:
    return a.primitive is b.primitive and len(a.sources) == len(b.sources) and a.params == b.params
