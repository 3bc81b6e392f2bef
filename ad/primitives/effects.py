"""Primitives for run-time checks and guards, for callbacks to Python, and for blocking compiler optimisations."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np

from flatgrad.ad.core import ArrayType, Primitive, is_concrete, state
from flatgrad.ad.core.errors import SourceLine, TraceError, here
from flatgrad.ad.core.graph import Node
from flatgrad.ad.core.replay import once
from flatgrad.ad.core.shapes import Linear, batch_size, broadcasted, with_batch
from flatgrad.ad.core.tracing import Handlers
from flatgrad.ad.core.types import Flags, Operand, Params, Shape, Value, Values

# Takes the position of the failing batch element under vmap, then the values at the failure as Python numbers.
ErrorMaker = Callable[..., BaseException]
MAX_CHECK_VALUES = 6  # the capacity of a compiled program's error report


class Miss(NamedTuple):
    """The outcome of a failed guard.

    ``lines`` are the branches and loops to leave to Python in the next trace. ``is_other_path`` means that the
    arguments merely take a different path from the one that was traced.
    """

    lines: tuple[SourceLine, ...]
    is_other_path: bool = False


def enclosing(*lines: SourceLine) -> Miss:
    """A miss that blames the branches and loops now being recorded, and ``lines``."""
    return Miss((*(trace.line for trace in state.traces if trace.line), *lines))


def attempt(what: str) -> Miss | None:
    """The miss for a speculative optimisation of the current line, after which jit retraces without it.

    Returns None if the optimisation must not be used, because it has already failed or nothing would retrace.
    """
    line = state.line or here()
    mark = SourceLine(f"{line.file} ({what})", line.number)
    return Miss((mark,)) if can_retrace() and not state.traces[0].pins(mark) else None


def can_retrace() -> bool:
    return bool(state.traces) and state.traces[0].observes


def miss_of(error: BaseException) -> Miss | None:
    """The miss attached to the error of a failed guard, or None for an error that plain Python would raise too."""
    return vars(error).get("_miss")


@dataclass(frozen=True)
class Guard:
    """Makes the error of a check that plain Python would pass, so that a failure only means running the function
    another way.

    With ``handlers``, only the errors that those would catch are treated so, and the others are real errors.
    """

    error: ErrorMaker
    miss: Miss = field(default_factory=enclosing)
    handlers: Handlers = ()
    is_anonymous: bool = False  # whether it is irrelevant which element fails

    def __call__(self, *details: object) -> BaseException:
        found = self.error(*details)
        if self.handlers and isinstance(found, self.handlers) and not isinstance(found, TraceError):
            found = TraceError(
                f"{self.miss.lines[-1]} raises {found!r} on a traced condition, inside a try that would catch it. "
                "Compiled code cannot catch exceptions: test the condition with an if"
            )
        if not self.handlers or isinstance(found, TraceError):
            vars(found)["_miss"] = self.miss
        return found


class Check(Primitive):
    """``(ok, *values)``, all of one shape: raises at the first false element.

    The first ``batch_axes`` axes are batch axes.
    """

    name = "check"
    multiple = effect = True
    differentiable = False

    def evaluate(self, ok: np.ndarray, *values: np.ndarray, error: ErrorMaker, batch_axes: int) -> list[Value]:
        if not ok.all():
            first = int(ok.argmin())
            batch_index = state.batch_index + batch_element_at(first, ok.shape, batch_axes)
            raise error(batch_index, *(v.ravel()[first].item() for v in values))
        return []

    def infer(self, *types: ArrayType, **params: object) -> list[ArrayType]:
        return []

    def batch(self, args: Values, batched: Flags, error: ErrorMaker, batch_axes: int) -> list[Value]:
        size = batch_size(args, batched)
        stacked = [with_batch(a, flag, size) for a, flag in zip(args, batched, strict=True)]
        return self(*stacked, error=error, batch_axes=batch_axes + 1)


def is_anonymous(params: Params) -> bool:
    return getattr(params["error"], "is_anonymous", False)


def example_error(node: Node) -> BaseException | None:
    """The error that a check would raise, for placeholder values, or None if it cannot be built from those."""
    try:
        return node.params["error"]((), *(atom.dtype.type(1).item() for atom in node.inputs[1:]))
    except Exception:
        return None


def batch_element_at(position: int, shape: Shape, batch_axes: int) -> Shape:
    return tuple(int(i) for i in np.unravel_index(position, shape)[:batch_axes])


def in_batch(batch_index: Shape) -> str:
    """A suffix for an error message that names the batch element, or "" outside vmap."""
    return f" (batch element {batch_index[0] if len(batch_index) == 1 else batch_index})" if batch_index else ""


def require(ok: Value | np.bool_, error: ErrorMaker, *values: Value) -> None:
    """Raise ``error(batch_index, *values)`` where ``ok`` is false, now or when the graph runs. Values are real."""
    if len(values) > MAX_CHECK_VALUES:
        raise ValueError(f"a check reports at most {MAX_CHECK_VALUES} values, not {len(values)}")
    if isinstance(ok, np.ndarray | np.generic) and ok.all():
        return
    if state.catching and not isinstance(error, Guard) and (state.stage is not None or not is_concrete(ok)):
        outermost, line = state.traces[0], here()
        if (
            outermost.pins(line)
            and not values
            and (passes := outermost.specialise(cast(Value, np.all(ok)))) is not None
        ):
            if passes:
                return
            raise error(())
        error = Guard(error, enclosing(line), state.catching)  # compiled code cannot jump to a handler
    ok = cast(Value, ok)
    shape = np.broadcast_shapes(ok.shape, *(v.shape for v in values))
    check(*[broadcasted(v, shape) for v in (ok, *values)], error=error, batch_axes=0)


class HostCall(Primitive):
    """A callback to ``function(*arrays)``, which cannot be traced and returns a list of arrays of the given types."""

    name = "a function that is called back on the host"
    multiple = True

    def evaluate(
        self, *args: np.ndarray, function: Callable[..., Values], types: Sequence[ArrayType], **_: object
    ) -> list[Value]:
        results = [np.asarray(r) for r in function(*[a.copy() for a in args])]
        if [r.shape for r in results] != [t.shape for t in types]:
            raise ValueError(
                f"a function that is called back on the host returned the shapes {[r.shape for r in results]}, "
                f"but {[t.shape for t in types]} when it was traced; they cannot depend on its values"
            )
        return [r.astype(t.dtype, casting="same_kind") for r, t in zip(results, types, strict=True)]

    def infer(
        self, *args: ArrayType, function: Callable[..., Values], types: Sequence[ArrayType], **_: object
    ) -> Sequence[ArrayType]:
        return types


class HostEffect(HostCall):
    """A callback that is run for its side effect, such as printing."""

    effect = True
    differentiable = False

    def __call__(self, *args: Operand, **params: object) -> list[Value]:
        """Pass the user's line as a parameter, since the node may have no output to carry it."""
        return super().__call__(*args, **{"line": state.line or here(), **params})

    def evaluate(self, *args: np.ndarray, **params: Any) -> list[Value]:
        effect = functools.partial(super().evaluate, *args, **params)
        return once(params["line"][:2], effect, None if params["types"] else list)


@dataclass(frozen=True)
class Notice:
    """A HostEffect function that only warns. Exported code reports the warning in its return value."""

    warn: Callable[[str], object]
    message: str

    def __call__(self) -> list[Value]:
        self.warn(self.message)
        return []


class Barrier(Linear):
    """An identity that is opaque to the compiler, so that a recomputation is never merged with the original."""

    name = "barrier"
    total = False

    def evaluate(self, x: np.ndarray, token: object) -> Value:
        return x

    def infer(self, x: ArrayType, token: object) -> ArrayType:
        return x

    def transpose(self, g: Value, x: ArrayType, token: object) -> Value:
        return g

    def batch(self, args: Values, batched: Flags, token: object) -> Value:
        return self(args[0], token=token)


check, host_call, host_effect, barrier = Check(), HostCall(), HostEffect(), Barrier()
