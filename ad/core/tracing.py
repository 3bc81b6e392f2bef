"""Traced values, traces, primitives, and the one point where a primitive meets its interpreter.

A *value* is immutable: a NumPy array or scalar that nobody will write to, or a Tracer. Everything below the
array that users hold (see types.py) works on values.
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
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeGuard

import numpy as np

from flatgrad.ad.core.dispatch import ArrayMethods
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.errors import NeedsValueError, SourceLine, TraceError, scipy_function, user_frame, user_line
from flatgrad.ad.core.types import DTypeLike, Operand, Params, Shape, Shaped, Value, Values

if TYPE_CHECKING:
    from flatgrad.ad.core.replay import EffectLog

Handlers = tuple[tuple[type[BaseException], ...], ...]


class ArrayType(NamedTuple):
    """The shape and dtype of a value: its abstract type."""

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


def repeated(number: np.generic | np.ndarray, shape: Shape) -> np.ndarray:
    """``np.broadcast_to`` for a NumPy scalar, ten times faster."""
    return np.ndarray(shape, number.dtype, number, strides=(0,) * len(shape)) if shape else number  # type: ignore[return-value]


def or_zeros(value: Value | None, like: Shaped) -> Value:
    """The value, or zeros if it is None, which stands for a derivative that is known to be zero."""
    return zeros(type_of(like)) if value is None else value


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.traces: list[Trace] = []
        self.stage: Trace | None = None  # the innermost graph being recorded
        self.level = 0  # of the innermost trace
        self.seal = 0  # writing to an array that is older than this level raises OuterEffect
        self.refusal: tuple[TraceError, CodeType, int] | None = None
        self.batch_index: Shape = ()  # the position in each enclosing map that NumPy is running
        self.snapshots: dict[Hashable, np.ndarray] = {}
        self.catching: Handlers = ()  # what each of the user's open ``try`` statements would catch
        self.log: EffectLog | None = None  # the effects of a call that may be restarted
        self.tape_limit: int | None = None  # bytes that a tape may hold while jit has fallen back on Python
        # Called periodically with the number of differentiated values.
        self.on_growth: Callable[[int], None] | None = None
        self.shown: dict[str, Value] = {}  # differentiated numbers that were formatted as text, by that text
        self.line: SourceLine | None = None  # the user's line to attribute operations to, when a graph is replayed
        self.loops: dict[tuple[str, str], str] | None = None  # for explain: what became of each loop, by line and topic
        self.unrolling: str | None = None  # which Python loop is being unrolled, and why
        self.layout_uses = 0  # counts the operations whose result may depend on memory order
        self.is_jit_off = os.environ.get("FLATGRAD_JIT") == "0"
        self.nans: Any = None  # a NanWatch of primitives/nans.py, under debug.nans


state = _ThreadState()
_levels = itertools.count(1)
OBJECT_ARRAY = re.compile(r"dtype\('O'\)|object arrays|for the input types|must be of integer|no callable")


def refuse(message: str) -> NeedsValueError:
    """The error for a traced value that cannot be made concrete. NumPy may swallow it and raise its own, so it is kept
    for ``Trace.__exit__`` to raise again."""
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
    epitaph: str | None = None  # the message for using one of its values after its end, if not the default
    closer: Callable[[bool], None] | None = None  # called when it ends, with whether it ended without an error
    observes = False  # whether it is the outermost trace of a jit, which is shown every operation
    is_open = False  # whether the recorded code may write to arrays of ``parent``, the enclosing stage
    parent: "Trace | None" = None
    is_speculative = False  # whether what it records may never run
    is_iteration = False  # for a speculative trace: whether it records a loop's body or a side of a branch
    line: SourceLine | None = None  # of the user's branch or loop, if it records one

    def __init__(self) -> None:
        self.level = next(_levels)
        self.alive = True
        self.written: dict[Any, Any] = {}  # the outer arrays that it has written, with their old values

    def process(self, primitive: "Primitive", args: Values, params: Params) -> Any:
        raise NotImplementedError

    def owns(self, value: Value) -> "TypeGuard[Tracer]":
        return isinstance(value, Tracer) and value.owner is self

    def admits(self, storage: object) -> bool:
        """Whether code that it records may write to this array from outside."""
        return False

    def specialise(self, value: Value) -> np.ndarray | None:
        """The concrete value in the present call, or None if this trace cannot know it. A guard is recorded, so that
        the rest of the graph is used only where the value is the same."""
        return None

    def peek(self, value: Value) -> np.ndarray | None:
        """As ``specialise``, but with no guard."""
        return None

    def pins(self, line: SourceLine) -> bool:
        """Whether branches at this line are specialised on the present call, and not recorded with both sides."""
        return False

    def observe(self, primitive: "Primitive", args: Values, results: Values) -> None:
        """Called for each recorded operation of the user's, on the outermost trace that ``observes``."""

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
        """The underlying value without this trace's derivative. Only concrete traces have one."""
        raise NotImplementedError

    def __bool__(self) -> bool:
        return bool(concrete(self, TO_BRANCH))

    def __index__(self) -> int:
        return operator.index(concrete(self, TO_COUNT))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        raise refuse("passes a traced value where only a plain array is supported")

    def __repr__(self) -> str:
        return f"<{type_of(self)} traced by {self.owner.name}>"


class PoisonTracer(Tracer):
    """The value of an array whose contents are no longer known. Any use is an error that gives the reason."""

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
    """The value as a plain array, with no derivative. Under jit this specialises the trace, or else raises an error
    that ends in ``advice``."""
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
    """The same scalar, made weak (promoting as a Python number does) or strong (as an array does)."""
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
    an equal part for each, so threads can share them.

    With ``is_widened`` it takes and gives double precision, whatever the node has. With ``failure``, the text of a
    LinAlgError, its last result is a flag for each item, which is false if that error is due."""

    header: str
    name: str
    dtype: np.dtype
    integers: tuple[int, ...] = ()
    scratch: int = 0
    cost_of_item: int = 0
    is_widened: bool = False
    failure: str = ""

    @property
    def is_foreign(self) -> bool:
        """Whether it calls a host library, and so cannot run on a GPU."""
        return self.header in ("lapack.h", "fourier.h", "draws.h", "special.h", "spectra.h")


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
    raises = False  # as NumPy computes it, it raises on some values
    cheap = False  # computing it again costs no more than saving it
    view = False  # it only rearranges its operand
    # A rule for kinks: given its differentiated result, an equal value with a better derivative (primitives/kinks.py).
    mend: Callable[..., Value] | None = None
    may_tie = False  # it may decide a branch by an exact tie; see primitives/special_points/
    needs_forward_slice = False  # its pullback also takes SliceCotangents, to replay the operations after it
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
        """The same result from other primitives. A GPU prefers that to a C routine, which would get one thread. Any
        constant array in it must be short or uniform."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.name


def escaped(trace: Trace) -> TraceError:
    if trace.epitaph:
        return TraceError(f"{user_line()} {trace.epitaph}")
    return TraceError(
        f"{user_line()} uses a traced value that outlived {trace.name}. Return it from the function "
        "(with has_aux=True, if need be) instead of storing it in a global, an attribute or an outer array"
    )
