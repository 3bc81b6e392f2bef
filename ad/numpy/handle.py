# mypy: disable-error-code="override, assignment"
"""The array that users hold: a mutable handle on an immutable value.

A write replaces the value in the handle's storage. A view shares that storage, and remembers the steps that
lead from it to the view and back.
"""

import contextlib
import dataclasses
import functools
import operator
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, ParamSpec, Self, TypeGuard, cast, final

import numpy as np

from flatgrad.ad.compiler.pipeline import resident
from flatgrad.ad.core import Trace, Tracer, is_weak, layout, state
from flatgrad.ad.core.device import Resident, is_cupy, is_traced
from flatgrad.ad.core.dispatch import REGISTRY, ArrayMethods, Implementation, defers_to, invoke, is_sparse
from flatgrad.ad.core.dtypes import dtype_kind
from flatgrad.ad.core.errors import OuterEffect, TraceError, user_line
from flatgrad.ad.core.shapes import broadcasted, copy, reshaped
from flatgrad.ad.core.tracing import PoisonTracer
from flatgrad.ad.core.types import (
    Array,
    ArrayLike,
    Casting,
    DTypeLike,
    Index,
    OutOfBounds,
    Params,
    Shape,
    ShapeLike,
    UserArray,
    Value,
)
from flatgrad.ad.numpy.conversions import Conversions, complex_in_object_array
from flatgrad.ad.numpy.validation import explain, require_valid, simplified
from flatgrad.ad.numpy.values import asvalue, holds_traced, snapshot
from flatgrad.ad.primitives.elementwise import TABLE, converted

P = ParamSpec("P")
_NUMPYS = vars(np)


class ViewStep(NamedTuple):
    """One step from an array to a view of it, as a getter and a setter.

    ``put(whole, part, inplace)`` returns ``whole`` with the part replaced, and is None for a read-only view. If
    ``partial``, its result is a buffer that nothing else refers to, which the next write may update in place.
    """

    get: Callable[[Value], Value]
    put: Callable[[Value, Value, bool], Value] | None
    partial: bool = False
    selection: Any = None  # set if the step only slices, takes scalar indices or takes windows
    after: Callable[[Any], "ViewStep"] | None = None  # fuses this step with the ``selection`` of the previous one


_LOCKED = ViewStep(lambda whole: whole, None)


class Tie:
    """An identity token shared by arguments that were the same array in the caller.

    If it has been ``consulted``, jit must guard on that aliasing.
    """

    def __init__(self, outer: "Tie | None" = None) -> None:
        self.outer, self.consulted = outer, False


@dataclasses.dataclass(frozen=True)
class ArrayFlags:
    """The flags that NumPy's array would have."""

    c_contiguous: bool
    f_contiguous: bool
    writeable: bool
    owndata: bool
    array: "TracedArray" = dataclasses.field(compare=False, repr=False)
    aligned = True
    contiguous, fortran = property(operator.attrgetter("c_contiguous")), property(operator.attrgetter("f_contiguous"))
    forc = property(lambda self: self.f_contiguous or self.c_contiguous)
    fnc = property(lambda self: self.f_contiguous and not self.c_contiguous)

    def __getitem__(self, name: str) -> bool:
        letters = {"C": "contiguous", "F": "fortran", "W": "writeable", "O": "owndata", "A": "aligned"}
        return getattr(self, letters.get(name, name.lower()))


class Storage:
    """The memory that an array and its views share.

    Its ``aliases`` may or may not be the same memory, depending on a traced condition, so a write poisons them.
    """

    __slots__ = (
        "__weakref__", "aliases", "boxed", "exposed", "is_key", "level", "owned", "stage", "tie", "types", "value",
        "version",
    )  # fmt: skip

    def __init__(self, value: Value) -> None:
        self.value, self.stage, self.level, self.version = value, state.stage, state.level, 0
        self.owned = False  # nothing else refers to the value's memory, so the next write may reuse it
        self.tie: Tie | None = None
        self.exposed: Callable[[], np.ndarray | None] | None = None  # a weak reference to np.asarray's result
        self.boxed = False  # a scalar that an object array may hold
        self.is_key = False  # a scalar that the hooks have used as a key of a dict or set
        self.aliases: weakref.WeakSet[Storage] | None = None
        self.types: frozenset[type] | None = None  # the possible Python types, if they depend on the path

    def replace(self, value: Value) -> None:
        self.value, self.owned, self.tie = value, False, None
        self.version += 1

    def note_write(self) -> None:
        """Before a write, save the old value in each transform that began after this memory was allocated."""
        if self.level < state.seal:
            raise OuterEffect
        for trace in reversed(state.traces):
            if trace.level <= self.level:
                break
            if self not in trace.written:
                trace.written[self], self.owned = self.value, False

    def unlock(self) -> None:
        """The write barrier: the graph being recorded must know of every write to an array from outside it."""
        if self.stage is not state.stage and not (state.stage and state.stage.admits(self)):
            raise TraceError(
                f"{user_line()} writes to an array that was made outside the function that is being recorded, which "
                "may run any number of times; pass the array in and return it, or write to a copy"
            )

    def pair(self, other: "Storage") -> None:
        for one, alias in ((self, other), (other, self)):
            one.aliases = one.aliases or weakref.WeakSet()
            one.aliases.add(alias)

    def poison_aliases(self) -> None:
        reason = (
            f"reads something that may be what was written at {user_line()}, or may not, depending on a traced "
            "branch or on a loop's iterations; copy the array where it gets its second name, as in y = x.copy()"
        )
        for alias in self.live_aliases():
            alias.poison(reason)

    def live_aliases(self) -> list["Storage"]:
        return [alias for alias in self.aliases or () if alias.stage is None or alias.stage.alive]

    def poison(self, reason: str) -> None:
        if type(self.value) is not PoisonTracer:
            self.unlock()
            self.replace(PoisonTracer(self.value, reason))


def _inplace(name: str) -> Callable[..., Array]:
    ufunc = getattr(np, name)

    def method(self: "TracedArray", other: ArrayLike) -> Array:
        return NotImplemented if self.scalar or is_sparse(other) else ufunc(self, other, out=(self,))

    return method


@final
class TracedArray(Conversions):
    """What a transformed function sees in place of an ndarray or a NumPy scalar."""

    __slots__ = ("_read", "_shape", "dtype", "scalar", "steps", "storage", "stride")

    def __init__(self, value: Value, stride: Shape | None = None) -> None:
        self.storage, self._shape, self.dtype = Storage(value), value.shape, value.dtype
        self.steps: tuple[ViewStep, ...] = ()
        self.stride = stride  # in elements, as NumPy's array would have them; None for C order
        self.scalar = not value.shape
        self._read: tuple[int, Trace | None, Value] | None = None

    def _reshape_in_place(self, shape: ShapeLike) -> None:
        view = self.reshape(shape)
        assert isinstance(view, TracedArray)
        if view.storage is not self.storage:
            raise AttributeError("Incompatible shape for in-place modification. Use `.reshape()` to make a copy.")
        self._shape, self.stride, self.steps, self._read = view.shape, view.stride, view.steps, None

    shape = property(operator.attrgetter("_shape"), _reshape_in_place)

    @property
    def value(self) -> Value:
        """The array's current contents, as an immutable value."""
        storage = self.storage
        if not self.steps:
            storage.owned = False
            return storage.value
        if self._read is None or self._read[0] != storage.version or self._read[1] is not state.stage:
            self._read = (storage.version, state.stage, self.read(None))
        return self._read[2]

    def _steps_to(self, step: ViewStep | None) -> tuple[ViewStep, ...]:
        """The view steps with ``step`` appended.

        Consecutive slices fuse, so neither an access nor its derivative touches the rest of the array.
        """
        if step is not None and step.after and self.steps and self.steps[-1].selection:
            return (*self.steps[:-1], step.after(self.steps[-1].selection))
        return self.steps if step is None else (*self.steps, step)

    def read(self, last: ViewStep | None) -> Value:
        """A part of the array, or all of it, at a cost that depends only on the size of that part."""
        storage, value = self.storage, self.storage.value
        storage.owned &= state.stage is None  # a graph keeps what it captures
        for step in self._steps_to(last):
            value = step.get(value)
        return copy(value) if storage.owned else value

    def through(self, step: ViewStep, shape: Shape, stride: Shape, dtype: np.dtype | None = None) -> "TracedArray":
        """A new view of this array, with ``step`` applied."""
        view = object.__new__(TracedArray)
        view.storage, view.steps, view.scalar, view._read = self.storage, self._steps_to(step), False, None
        view._shape, view.stride, view.dtype = shape, stride, dtype or self.dtype
        return view

    @property
    def element_strides(self) -> Shape:
        return layout.contiguous(self.shape) if self.stride is None else self.stride

    @property
    def strides(self) -> Shape:
        return tuple(stride * self.itemsize for stride in self.element_strides)

    @property
    def flags(self) -> ArrayFlags:
        orders = (layout.is_contiguous(self.shape[::way], self.element_strides[::way]) for way in (1, -1))
        return ArrayFlags(next(orders), next(orders), all(step.put for step in self.steps), not self.steps, self)

    def setflags(self, write: bool | None = None) -> None:
        if write and self.steps[-1:] == (_LOCKED,):
            self.steps = self.steps[:-1]
        if write and not self.flags.writeable:
            raise TraceError(f"{user_line()} makes a read-only traced array writable; write to a copy")
        if write is not None and not write and self.flags.writeable:
            self.steps, self._read = (*self.steps, _LOCKED), None

    def write(self, step: ViewStep | None, new: Value) -> None:
        """Replace the part that ``step`` selects, or everything, by ``new``."""
        storage, steps = self.storage, self._steps_to(step)
        self._require_writable(steps)
        wholes = [storage.value]
        for earlier in steps[:-1]:
            wholes.append(earlier.get(wholes[-1]))
        for depth in reversed(range(len(steps))):
            new = steps[depth].put(wholes[depth], new, storage.owned and not depth)  # type: ignore[misc]
        storage.value, storage.tie = new, None
        state.layout_uses += 1  # the effect of a write depends on which arrays are views, and so on layouts
        storage.owned = bool(steps) and steps[0].partial and state.stage is None
        storage.version += 1
        if storage.aliases:
            storage.poison_aliases()

    def _require_writable(self, steps: tuple[ViewStep, ...]) -> None:
        if any(step.put is None for step in steps):
            raise ValueError("assignment destination is read-only")
        if self.storage.level < state.level:
            self.storage.note_write()
        if self.storage.types and not self.scalar:
            raise REGISTRY["refuse mixed"].function(self)
        if self.storage.stage is not state.stage:
            self.storage.unlock()
        if self.storage.exposed and self.storage.exposed() is not None:
            raise TraceError(
                f"{user_line()} writes to an array that np.asarray has converted, and the result would not see "
                "the write; use flatgrad.asarray or flatgrad.numpy, or np.array for a copy"
            )

    def __setitem__(self, index: Index, new: ArrayLike) -> None:
        invoke(REGISTRY["setitem"], (self, index, new), {})

    def view(self, dtype: DTypeLike | None = None, type: type = np.ndarray) -> Self:
        if type is not np.ndarray or (dtype is not None and dtype is not np.ndarray and dtype != self.dtype):
            raise TraceError(
                f"{user_line()} reinterprets the bytes of a traced array, which would lose its derivative; "
                "convert it with astype, or take .real and .imag"
            )
        return self[...]

    def fill(self, value: ArrayLike) -> None:
        self[...] = value

    def sort(self, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, operator.index(axis), *args, **kwargs)

    def partition(self, kth: int | Sequence[int], axis: int = -1, *args: Any, **kwargs: Any) -> None:
        self[...] = np.partition(self, kth, operator.index(axis), *args, **kwargs)

    def put(self, indices: int | Sequence[int] | Array, values: ArrayLike, mode: OutOfBounds = "raise") -> None:
        np.put(cast(Array, self), indices, values, mode)

    @property
    def flat(self) -> Any:
        return invoke(REGISTRY["flat"], (self,), {})

    @flat.setter
    def flat(self, values: ArrayLike) -> None:
        self.flat[:] = values

    def _apply(self, implementation: Implementation, args: Sequence[object], kwargs: Params) -> Any:
        if implementation.role == "handles":
            result = invoke(implementation, args, kwargs)
        else:
            values = invoke(implementation, unwrap(args), {key: unwrap(v) for key, v in kwargs.items()})
            result = wrap(values, implementation.role == "creates")
            if type(result) is TracedArray:
                if len(result.shape) > 1 and _keeps_order(implementation.name):
                    result.stride = _common_order(args, result.shape)
                elif self.storage.boxed and result.scalar:  # NumPy may be looping over an object array
                    result.storage.boxed = True
                    if result.dtype.kind == "c":
                        raise complex_in_object_array()
        if _may_be_mixed(args) or (kwargs and _may_be_mixed(kwargs.values())):
            result = REGISTRY["follow mixed"].function(implementation.name, [*args, *kwargs.values()], result)
        return result

    def __array_function__(
        self, function: Callable[..., object], types: Iterable[type], args: Sequence[object], kwargs: Params
    ) -> Any:
        if (ours := REGISTRY.get(function)) is None or any(map(defers_to, types)):
            return super().__array_function__(function, types, args, kwargs)
        return self._call(ours, function, args, kwargs)

    def _call(self, ours: Implementation, theirs: Callable[..., object], args: Sequence[object], kwargs: Params) -> Any:
        """Run our implementation of a NumPy function or method, with NumPy's validation and support for ``out``."""
        has_options = bool(kwargs) or len(args) > 1
        own, options = simplified(theirs, ours.function, args, kwargs) if has_options else (args, kwargs)
        if (out := options.pop("out", None)) is not None:
            args, kwargs = own, {**options, "out": out}
        try:
            result = self._apply(ours, own, options)
            if has_options:
                require_valid(theirs, args, kwargs, result)
            return result if out is None else deliver(result, out, True, options.get("casting", "same_kind"))
        except Exception as error:
            explain(error, theirs, args, kwargs)
            raise

    def astype(self, dtype: DTypeLike, *args: object, **kwargs: object) -> Self:
        return self._call(REGISTRY[np.astype], _astype, (self, dtype, *args), kwargs)

    def _on_floats(self, name: str, operands: Sequence[Any]) -> UserArray | None:
        """The fast path for C-ordered operands of one float dtype, which need neither promotion nor layout tracking."""
        function, dtype, values = REGISTRY[name].on_floats, self.dtype, []
        if function is None or dtype.char not in "fd":
            return None
        for x in operands:
            kind = type(x)
            if kind is TracedArray and x.dtype is dtype and x.stride is None and (x.scalar or not x.storage.types):
                values.append(x.value)
                if x.scalar and (x.storage.boxed or is_weak(values[-1])):
                    return None
            elif kind is float or kind is int or kind is dtype.type:
                values.append(dtype.type(x))
            elif kind is np.ndarray and x.dtype is dtype and x.flags.c_contiguous:
                values.append(snapshot(x))
            else:
                return None
        result = function(*values)
        return TracedArray(result) if is_traced(result) else wrap(result)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: Any) -> Any:
        plain = method == "__call__" and not kwargs and _NUMPYS.get(ufunc.__name__) is ufunc
        if plain and ufunc.__name__ in REGISTRY and (result := self._on_floats(ufunc.__name__, inputs)) is not None:
            return result
        if kwargs.get("out", ()) is ...:  # out=... asks for an array even if the result is 0-d
            return self.__array_ufunc__(ufunc, method, *inputs, **{k: x for k, x in kwargs.items() if k != "out"})[...]
        if kwargs and any(map(defers_to, map(type, kwargs.get("out", ())))):
            return NotImplemented
        options = {key: x for key, x in kwargs.items() if key not in ("out", "subok")} if kwargs else kwargs
        # Without out, masked results are unspecified.
        where = options.pop("where", True) if method == "__call__" else True
        try:
            with contextlib.nullcontext() if where is True else np.errstate(all="ignore"):
                result = super().__array_ufunc__(ufunc, method, *inputs, **options)
            if result is NotImplemented:
                return result
            if options or where is not True or method != "__call__":
                require_valid(getattr(np.ufunc, method), (ufunc, *inputs), kwargs, result)
            if "out" not in kwargs:
                return result
            return deliver(result, kwargs["out"], where, kwargs.get("casting", "same_kind"))
        except Exception as error:
            explain(error, ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs)
            raise

    def _unsupported(
        self, name: str, function: Callable[..., object], args: Sequence[object], kwargs: Params
    ) -> object:
        """Handle a function that has no implementation here.

        If no operand is traced, NumPy runs it on read-only copies.
        """

        def plain(x: object) -> Any:
            if isinstance(x, list | tuple):
                return [plain(item) for item in x] if isinstance(x, list) else tuple(map(plain, x))
            if isinstance(x, TracedArray) and isinstance(x.value, Tracer):
                ArrayMethods._unsupported(self, name, function, args, kwargs)
            return x.__array__() if isinstance(x, TracedArray) else x

        return function(*plain(args), **{key: plain(value) for key, value in kwargs.items()})

    def __copy__(self, memo: object = None) -> UserArray:
        return TracedArray(self.value) if self.scalar else self.copy("K")

    __deepcopy__ = __copy__
    __iadd__, __isub__, __imul__ = _inplace("add"), _inplace("subtract"), _inplace("multiply")
    __itruediv__, __ifloordiv__, __imod__ = (_inplace("divide"), _inplace("floor_divide"), _inplace("remainder"))
    __ipow__, __imatmul__ = _inplace("power"), _inplace("matmul")
    __iand__, __ior__, __ixor__ = _inplace("bitwise_and"), _inplace("bitwise_or"), _inplace("bitwise_xor")
    __ilshift__, __irshift__ = _inplace("left_shift"), _inplace("right_shift")
    real = property(lambda self: np.real(self), lambda self, new: np.real(self).fill(new))
    imag = property(lambda self: np.imag(self), lambda self, new: np.imag(self).fill(new))


def is_handle(x: object) -> TypeGuard[TracedArray]:
    """Whether ``x`` is a handle. For code whose public signature calls it an ``Array``."""
    return type(x) is TracedArray


def _astype(
    x: np.ndarray, dtype: Any, order: Any = "K", casting: Any = "unsafe", subok: bool = True, copy: Any = True
) -> object:
    """NumPy's method, of arrays and scalars alike."""
    return x.astype(dtype, order, casting, subok, copy)


def _add_ufunc_method(name: str) -> None:
    """NumPy applies a ufunc to an object array by calling the method of that name on each element."""
    setattr(TracedArray, name, lambda self, *others: getattr(np, name)(self, *others))


for _name in [*TABLE, "fabs", "degrees", "radians", "deg2rad", "rad2deg"]:
    if isinstance(getattr(np, _name, None), np.ufunc) and not hasattr(TracedArray, _name):
        _add_ufunc_method(_name)


def _may_be_mixed(items: Iterable[Any]) -> bool:
    for x in items:
        if x.storage.types if type(x) is TracedArray else type(x) in (list, tuple) and _may_be_mixed(x):
            return True
    return False


@functools.cache
def _keeps_order(name: str) -> bool:
    function = getattr(np, name, None)
    return function.signature is None if isinstance(function, np.ufunc) else name in {"operator", "clip", *TABLE}


def _common_order(args: Sequence[object], shape: Shape) -> Shape | None:
    """Like NumPy, lay an elementwise result out as its operands are, where they agree."""
    strides = [
        a.stride if type(a) is TracedArray else a.strides
        for a in args
        if isinstance(a, TracedArray | np.ndarray) and a.shape == shape
    ]
    if unknown := [type(s) for s in strides if s and type(s) is not tuple]:  # the layout depends on the path
        return unknown[0](layout.contiguous(shape))
    if not strides or None in strides or (isinstance(args[0], str) and args[0] == "matmul"):
        return None
    dense = {layout.dense_like(shape, s) for s in strides if s}
    return dense.pop() if len(dense) == 1 else None


def deliver(result: Any, out: Any, where: ArrayLike, casting: Casting = "same_kind") -> object:
    """Write a result into ``out``, honouring ``where`` and ``casting``."""
    if isinstance(out, tuple):
        if len(out) > 1:
            return tuple(r if o is None else deliver(r, o, where, casting) for r, o in zip(result, out, strict=True))
        (out,) = out
    value = asvalue(result)
    if not np.can_cast(value.dtype, out.dtype, casting):
        raise TypeError(f"Cannot cast output from {value.dtype} to {out.dtype} with casting rule {casting!r}")
    if np.broadcast_shapes(value.shape, out.shape) != out.shape:
        raise ValueError(f"an output of shape {out.shape} does not match the result's shape {value.shape}")
    if where is not True:
        value = np.where(unwrap(where), converted(value, out.dtype) if out.dtype != object else value, unwrap(out))
    if isinstance(out, TracedArray):
        out.write(None, fitted(value, out.shape, out.dtype))
    elif isinstance(value, Tracer) and out.dtype != object:
        raise plain_write()
    elif out.dtype == object:
        out[...] = np.array(wrap(value), object)
    else:
        out[...] = wrap(value)
    return out


def plain_write() -> TraceError:
    return TraceError(
        f"{user_line()} writes a traced value into a plain array; lift it first with u = flatgrad.asarray(u), or "
        "create it with np.zeros(n, like=x). 'import flatgrad.numpy as np' does that for np.zeros and np.copy, but "
        "not for u.copy() or an array made outside"
    )


def fitted(new: object, shape: Shape, dtype: np.dtype) -> Value:
    """``new`` as an assignment stores it: converted, and broadcast to ``shape``."""
    value: Value = np.array(new, dtype)[()] if type(new) in (int, float, complex) else asvalue(new)
    if value.dtype.kind == "c" and dtype_kind(dtype) in "fiu":
        warnings.warn(f"{user_line()} discards an imaginary part", np.exceptions.ComplexWarning, stacklevel=1)
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = reshaped(value, value.shape[1:])
    pairs = zip(value.shape[::-1], shape[::-1], strict=False)
    if value.ndim > len(shape) or any(have not in (1, want) for have, want in pairs):
        raise ValueError(f"could not broadcast input array from shape {value.shape} into shape {shape}")
    return broadcasted(converted(value, dtype), shape)


def unwrap(x: Any) -> Any:
    """``x`` with each of the user's arrays in it replaced by an immutable value."""
    if type(x) is TracedArray:
        return x.value
    if isinstance(x, np.ndarray):
        return asvalue(x) if x.dtype == object else snapshot(x)
    if is_cupy(x):
        return resident(x.copy())
    if isinstance(x, tuple | list):
        items = [unwrap(item) for item in x]
        return items if isinstance(x, list) else tuple(items)
    if type(x).__module__ != "builtins" and hasattr(type(x), "__array__") and not isinstance(x, np.generic | Tracer):
        if hasattr(type(x), "specialised"):  # its length is traced
            return x.specialised("converts").value
        if holds_traced([x]):
            return asvalue(x)
        return unwrap(x.data if getattr(x, "_wraps_arrays", False) else np.asarray(x))
    return x


def wrap(x: Any, always: bool = False) -> Any:
    """``x`` with each value in it replaced by an array of the user's own.

    During a trace, floating-point constants get a handle too, so that traced values can be written into them.
    Integers and booleans that depend on nothing traced stay plain, unless ``always``.
    """
    if isinstance(x, Tracer):
        if type(x) is Resident and not state.traces:
            return x.array.item() if x.weak else x.array.copy()
        return TracedArray(x)
    if isinstance(x, (np.ndarray, np.generic)):
        if not x.shape and not always:
            return np.asarray(x)[()]
        if state.traces and (always or dtype_kind(x.dtype) in "fc"):
            return TracedArray(x)  # type: ignore[arg-type]
        return np.array(x, order="C")
    if isinstance(x, tuple | list):
        items = [wrap(item, always) for item in x]
        return type(x)(*items) if hasattr(x, "_fields") else type(x)(items)
    return x


def on_values(function: Callable[P, object]) -> Callable[P, Any]:
    """Make a function written on immutable values callable on users' arrays, plain or traced."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        return wrap(function(*unwrap(args), **{key: unwrap(value) for key, value in kwargs.items()}))

    return call


def identity(array: object) -> object:
    """A token that is the same object for two arrays exactly if they are the same array, here or in the caller."""
    if type(array) is not TracedArray or array.steps:
        return array
    tie = array.storage.tie = array.storage.tie or Tie()
    while tie:
        tie.consulted, tie = True, tie.outer
    return array.storage.tie
