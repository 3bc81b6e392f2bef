"""Traced values, traces, primitives, and the one point where a primitive meets its interpreter.

A *value* is immutable: a NumPy array or scalar that nobody will write to, or a Tracer. Everything below the
array that users hold (see handle.py) works on values.
"""

import contextlib
import copy
import itertools
import math
import operator
import os
import re
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from types import CodeType, TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from flatgrad.ad.core.dispatch import ArrayMethods
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.errors import NeedsValueError, SourceLine, TraceError, scipy_function, user_frame, user_line
from flatgrad.ad.core.types import DTypeLike, Operand, Params, Shape, Shaped, Value, Values

if TYPE_CHECKING:
    from flatgrad.ad.core.replay import EffectLog

Handlers = tuple[tuple[type[BaseException], ...], ...]


class ArrayType(NamedTuple):
    """All that is known of a value before it is computed."""

    shape: Shape
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def type_of(value: Shaped) -> ArrayType:
    return ArrayType(value.shape, value.dtype)


def is_inexact(dtype: np.dtype) -> bool:
    """Whether values of this dtype have derivatives."""
    return dtype_kind(dtype) in "fc"


def zeros(of: ArrayType) -> Value:
    """A zero value that takes no memory."""
    if not isinstance(of.dtype, np.dtype):
        return of.dtype.zeros(of.shape)
    return repeated(of.dtype.type(0), of.shape)


def repeated(number: np.generic | Value, shape: Shape) -> Value:
    """``np.broadcast_to`` for a NumPy scalar, ten times sooner."""
    return np.ndarray(shape, number.dtype, number, strides=(0,) * len(shape)) if shape else number  # type: ignore[return-value]


def or_zeros(value: Value | None, like: Shaped) -> Value:
    """Tangents and cotangents are None where they are known to be zero; this gives them a body."""
    return zeros(type_of(like)) if value is None else value


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.traces: list[Trace] = []
        self.stage: Trace | None = None  # the innermost graph being recorded
        self.level = 0  # of the innermost trace
        self.seal = 0  # a write to an array from below this level is an OuterEffect
        self.refusal: tuple[TraceError, CodeType, int] | None = None
        self.batch_index: Shape = ()  # the position in each enclosing map that NumPy is running
        self.snapshots: dict[Hashable, np.ndarray] = {}
        self.catching: Handlers = ()  # what each of the user's open ``try`` statements would catch
        self.log: EffectLog | None = None  # of a call that may have to start again
        self.tape_limit: int | None = None  # in bytes, while a function runs uncompiled in place of compiled code
        self.on_growth: Callable[[int], None] | None = None  # is told now and then how many values a derivative has
        self.shown: dict[str, Value] = {}  # the numbers with a derivative that have been turned into text, by that
        self.line: SourceLine | None = None  # of the operations being recorded again, far from the user's code
        self.loops: dict[tuple[str, str], str] | None = None  # by line and subject: what became of each loop
        self.unrolling: str | None = None  # which Python loop is being unrolled, and why
        self.layout_uses = 0  # how often something has been done that may depend on the order of axes in memory
        self.is_jit_off = os.environ.get("FLATGRAD_JIT") == "0"
        self.nans: Any = None  # a NanWatch of primitives/nans.py, under debug.nans


state = _ThreadState()
_levels = itertools.count(1)
OBJECT_ARRAY = re.compile(r"dtype\('O'\)|object arrays|for the input types|must be of integer|no callable")


def refuse(message: str) -> NeedsValueError:
    """The error for a refused conversion. It is remembered, because NumPy may replace it with its own."""
    frame = user_frame()
    if function := scipy_function(frame):
        message = (
            f"passes a traced value to SciPy's {function}, which flatgrad cannot trace: it "
            f"{re.split('[.;] ', message)[0]}. Use the functions in "
            "docs/scipy.md, from flatgrad.scipy if this code has no hooks, or give it a rule with custom_vjp"
        )
    error = NeedsValueError(f"{user_line()} {message}")
    state.refusal = (error, frame.f_code, frame.f_lasti)
    return error


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Run plain NumPy code as if no transform were running."""
    saved = state.traces, state.stage, state.catching
    state.traces, state.stage, state.catching = [], None, ()
    try:
        yield
    finally:
        state.traces, state.stage, state.catching = saved


class Trace:
    """One running transform: an interpreter of primitives. A later trace is an inner one."""

    name = "a transform"
    concrete = True  # whether Python may branch on its values
    epitaph: str | None = None  # what to say of its values after its end, if not that they outlived it
    closer: Callable[[bool], None] | None = None  # called at its end, with whether all went well
    observes = False  # whether it is jit's own
    is_open = False  # whether the code that it records may write to arrays from its ``parent``, the stage around it
    parent: "Trace | None" = None
    is_speculative = False  # whether what it records may never run
    is_iteration = False  # of a speculative one: whether it records a loop, and not a side of a branch
    line: SourceLine | None = None  # of the user's branch or loop, if it records one

    def __init__(self) -> None:
        self.level = next(_levels)
        self.alive = True
        self.written: dict[Any, Any] = {}  # the storages of older arrays that it has written, with their old values

    def process(self, primitive: "Primitive", args: Values, params: Params) -> Any:
        raise NotImplementedError

    def owns(self, value: Value) -> bool:
        return isinstance(value, Tracer) and value.owner is self

    def admits(self, storage: object) -> bool:
        """Whether code that it records may write to this array from outside."""
        return False

    def specialise(self, value: Value) -> np.ndarray | None:
        """The numbers that a value has in the present call, if this trace is the outermost and knows them. What is
        recorded from here on then holds only for those, and is guarded accordingly."""
        return None

    def peek(self, value: Value) -> np.ndarray | None:
        """The same numbers without the guard."""
        return None

    def pins(self, line: SourceLine) -> bool:
        """Whether the outermost trace leaves the decisions at this line to Python."""
        return False

    def observe(self, primitive: "Primitive", args: Values, results: Values) -> None:
        """The outermost trace that observes sees each operation of the user's that is recorded."""

    def __enter__(self) -> Self:
        self._depth, self._outer_level = len(state.traces), state.level
        state.traces.append(self)
        state.level = max(self.level, state.level)
        return self

    def __exit__(self, _: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.alive = False
        del state.traces[self._depth :]  # Ctrl-C may have kept an inner one from leaving
        state.level = self._outer_level
        refusal, state.refusal = state.refusal, None
        if not state.traces:
            state.snapshots.clear()
            state.shown.clear()
            state.unrolling, state.catching = None, ()
        if self.closer:
            self.closer(error is None)
        while refusal and traceback and not isinstance(error, TraceError):
            if (traceback.tb_frame.f_code, traceback.tb_lasti) == refusal[1:]:
                raise refusal[0].with_traceback(traceback) from None
            traceback = traceback.tb_next
        if refusal and isinstance(error, TypeError | ValueError) and OBJECT_ARRAY.search(str(error)):
            raise refusal[0] from error


class Tracer(ArrayMethods):
    """An immutable value that belongs to a trace. A *weak* one promotes as a Python number does."""

    __slots__ = ("dtype", "fact", "owner", "shape", "weak")
    owner: Trace
    weak: bool
    fact: object  # what is known of an integer (numpy/integers.py), or the positions of a mask

    def lower(self) -> Value:
        """The value one level down that holds the same numbers, if the trace is a concrete one."""
        raise NotImplementedError

    def __bool__(self) -> bool:
        return bool(concrete(self, TO_BRANCH))

    def __index__(self) -> int:
        return operator.index(concrete(self, TO_COUNT))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:  # type: ignore[override]
        raise refuse("passes a traced value where only a plain array is supported")

    def __repr__(self) -> str:
        return f"<{type_of(self)} traced by {self.owner.name}>"


class PoisonTracer(Tracer):
    """What an array holds once its elements can no longer be told. Any use of it is an error that gives the reason."""

    __slots__ = ()

    def __init__(self, like: Shaped, reason: str) -> None:
        self.shape, self.dtype, self.weak, self.owner = like.shape, like.dtype, False, Trace()
        self.owner.alive = self.owner.concrete = False
        self.owner.level, self.owner.epitaph = sys.maxsize, reason


TO_BRANCH = (
    "Code that flatgrad does not rewrite, such as a library's, cannot branch on it: use np.where, "
    "np.maximum, flatgrad.cond or flatgrad.while_loop, and flatgrad.debug.check in place of assert"
)
TO_COUNT = (
    "A size, axis or slice bound must be static: close over it, or name it in jit's static_argnums. For a window "
    "write x[i + np.arange(n)], for a plain array flatgrad.asarray(table)[i], and for a loop flatgrad.fori_loop, "
    "whose bounds may be np.round(x).astype(int)"
)
TO_SELECT = (
    "The shape of the result would depend on them: keep it fixed with np.where(mask, x, 0), "
    "or name the argument in jit's static_argnums"
)


def concrete(value: Value | np.generic, advice: str = TO_SELECT) -> np.ndarray:
    """The numbers in a value, with no derivative. jit specialises its trace on them where it can, and else the
    error gives advice."""
    while isinstance(value, Tracer):
        if not value.owner.concrete:
            if not value.owner.alive:
                raise escaped(value.owner)
            if state.traces and (found := state.traces[0].specialise(value)) is not None:
                return found
            raise refuse(f"needs the numbers in a value traced by {value.owner.name}. {advice}")
        value = value.lower()
    return value  # type: ignore[return-value]


def is_concrete(value: object) -> bool:
    """Whether ``concrete`` would succeed."""
    while isinstance(value, Tracer) and value.owner.concrete:
        value = value.lower() if value.owner.level else None  # an array on the GPU need not be fetched
    return not isinstance(value, Tracer)


def is_weak(value: object) -> bool:
    return value.weak if isinstance(value, Tracer) else type(value) in (float, int, bool, complex)


def with_weak(value: Any, weak: bool) -> Value:
    """The same scalar, promoting as a Python number does or as an array does."""
    if is_weak(value) == weak:
        return value
    if not isinstance(value, Tracer):
        return value.item() if weak else np.asarray(value)[()]
    clone = copy.copy(value)
    clone.weak = weak
    return clone


class Routine(NamedTuple):
    """The C function ``NAME(name)`` of a header in compiler/include, which is written for elements of type ``T``
    and is included once per ``dtype``. It is called with a pointer to each operand and each result, all
    contiguous, then to ``scratch`` bytes if it asks for any, then with ``integers``.

    With ``cost_of_item``, in operations, the first integer counts independent items. Each operand and result then has
    an equal part for each, so threads can share them."""

    header: str
    name: str
    dtype: np.dtype
    integers: tuple[int, ...] = ()
    scratch: int = 0
    cost_of_item: int = 0

    @property
    def is_foreign(self) -> bool:
        """Whether it calls a library of the host's, which a GPU cannot."""
        return self.header in ("lapack.h", "fourier.h", "draws.h")


class Primitive:
    """An operation that the interpreters know. Calling it on values applies it.

    A subclass gives ``evaluate`` and ``infer``, and ``jvp`` or ``vjp``: each is derived from the other by
    transposition. Without ``batch`` it is mapped over the batch elements, and without a C form it is called back on
    the host. Rules are written with NumPy's functions on values, so that they can be traced in turn. Keyword
    parameters are hashable.
    """

    name: str
    multiple = False  # it has a list of results, and its rules take and give lists
    differentiable = True  # False: its derivative is zero
    effect = False  # it is kept, and kept in order, even if nothing reads its results
    always_staged = False  # like an effect, it enters a graph even when all its operands are constants
    total = False  # it cannot fail, so it may run where the program would have skipped it
    cheap = False  # computing it again costs no more than saving it
    view = False  # it only rearranges its operand
    # For one that is not smooth everywhere: from a differentiated result, an equal one with a better derivative.
    mend: Callable[..., Value] | None = None
    may_tie = False  # primitives/special_points/ looks at it
    needs_forward_slice = False  # its pullback also takes an SliceCotangents, to run what followed it again
    accumulates = False  # its pullback takes the operands' cotangents so far, and adds to them

    def __call__(self, *args: Operand, **params: object) -> Any:
        top = None
        for arg in args:
            if isinstance(arg, Tracer) and (top is None or arg.owner.level > top.level):
                top = arg.owner
        if top is None and not (self.effect or self.always_staged):
            return state.nans.evaluate(self, args, params) if state.nans else self.evaluate(*args, **params)
        stage = state.stage
        if top is None:
            if stage is None:
                return state.nans.evaluate(self, args, params) if state.nans else self.evaluate(*args, **params)
            top = stage
        elif stage is not None and stage.level > top.level:
            top = stage
        if not top.alive:
            raise escaped(top)
        return top.process(self, args, params)  # type: ignore[arg-type]

    def evaluate(self, *args: Any, **params: Any) -> Any:
        """The result on plain arrays."""
        raise NotImplementedError

    def infer(self, *types: Any, **params: Any) -> Any:
        """The ArrayType of the result."""
        raise NotImplementedError

    def jvp(self, *args: Any, **params: Any) -> Any:
        """``(args, tangents) -> (result, tangent)``, where a zero tangent is None."""
        return NotImplemented

    def vjp(self, *args: Any, **params: Any) -> Any:
        """``(args, active) -> (result, pullback)``. ``pullback(g)`` gives a cotangent or None per operand."""
        return NotImplemented

    def batch(self, *args: Any, **params: Any) -> Any:
        """``(args, batched) -> result``. Batched operands, and every result, have the batch elements on axis 0."""
        return NotImplemented

    def routine(self, *types: Any, **params: Any) -> Routine | None:
        """The C function that computes it for operands of these types, if there is one."""
        return None

    def is_better_in_parallel(self, *types: ArrayType) -> bool:
        return False

    def in_parallel(self, *args: Any, **params: Any) -> Value:
        """The result by other primitives, for a GPU, where a routine has one thread. Constants are short or uniform."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.name


def escaped(trace: Trace) -> TraceError:
    if trace.epitaph:
        return TraceError(f"{user_line()} {trace.epitaph}")
    return TraceError(
        f"{user_line()} uses a traced value that outlived {trace.name}. Return it from the function "
        "(has_aux=True gives room) instead of storing it in a global, an attribute or an outer array"
    )
