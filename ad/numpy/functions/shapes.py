"""Functions that rearrange an array. Given a user's array, they return a view wherever NumPy does."""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from flatgrad.ad.core import Shape, Tracer, is_weak, layout, refuse, shapes, state, type_of, with_weak, zeros
from flatgrad.ad.core.dispatch import REGISTRY, Function, Implementation, implements, invoke
from flatgrad.ad.core.shapes import broadcasted, inverse, reshaped, transposed
from flatgrad.ad.core.types import ArrayLike, ArrayT, AxisLike, Casting, DTypeLike, ShapeLike, UserArray, Value
from flatgrad.ad.numpy.functions.mixed import is_mixed
from flatgrad.ad.numpy.functions.ufuncs import as_dtype, result_type
from flatgrad.ad.numpy.handle import TracedArray, ViewStep, on_values, wrap
from flatgrad.ad.numpy.values import asoperand, asvalue
from flatgrad.ad.primitives import elementwise


class UnknownStrides(tuple[int, ...]):
    """Placeholder strides for an array whose memory layout depends on the path: those of C order, or of a view of
    it."""


def has_unknown_layout(a: object) -> bool:
    return type(a) is TracedArray and type(a.stride) is UnknownStrides


def unknown_strides(shape: Shape) -> UnknownStrides:
    return UnknownStrides(layout.contiguous(shape))


def require_known_layout(a: object) -> None:
    if has_unknown_layout(a):
        raise refuse("depends on the memory layout of an array, which depends on traced conditions; take a .copy()")


def _view_or_copy(a: Any) -> Any:
    """A copy marked as a possible alias of ``a``, for when the unknown layout decides whether NumPy would copy."""
    result = TracedArray(a.value)
    for storage in (a.storage, *a.storage.live_aliases()):
        result.storage.pair(storage)
    return result


def as_shape(shape: Any) -> Shape:
    """One length or several, as a tuple of integers."""
    lengths = shape if isinstance(shape, Sequence) or np.ndim(shape) else [shape]
    return tuple(operator.index(length) for length in lengths)


def derived(a: ArrayT, function: Callable[[Value], Value]) -> ArrayT:
    """Apply ``function`` to the value of ``a``.

    The result is a new handle if ``a`` is a handle, and otherwise a value.
    """
    result = function(asvalue(a))
    return wrap(result, always=not a.scalar) if isinstance(a, TracedArray) else cast(ArrayT, result)


def implements_or_keeps(target: Callable[..., object], keeps: Callable[..., object]) -> Callable[[Function], Function]:
    """As ``implements``, for a function that returns its first argument itself if ``keeps(*arguments)``."""

    def register(function: Function) -> Function:
        signature = inspect.signature(function)

        @implements(target, role="handles")
        @functools.wraps(function)
        def call(*args: object, **kwargs: object) -> object:
            given = [*args, *kwargs.values()]
            inner = Implementation(REGISTRY[target].name, function)
            if any(isinstance(x, Tracer) for x in given):
                return invoke(inner, args, kwargs)
            result = on_values(lambda *own, **named: invoke(inner, own, named))(*args, **kwargs)
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return bound.args[0] if keeps(*bound.args) else result

        return function

    return register


def viewed(
    a: ArrayT, step: ViewStep, shape: Shape, strides: Callable[[Shape], Shape | None], dtype: np.dtype | None = None
) -> ArrayT:
    """Apply a view step.

    A handle gives a view, or a copy if ``strides(old_strides)`` is None. A value gives a value.
    """
    if isinstance(a, TracedArray) and not a.scalar and (new := strides(a.element_strides)) is not None:
        return cast(ArrayT, a.through(step, shape, type(a.element_strides)(new), dtype))
    return derived(a, step.get)


def _letter(order: str | None, default: str) -> str:
    return default if order is None else order.upper() if isinstance(order, str) else order


def in_fortran_order(a: UserArray | None, order: str) -> bool:
    """Whether ``order`` means column-major for this array."""
    order = _letter(order, "C")
    if order in ("C", "F"):
        return order == "F"
    state.layout_uses += order in ("A", "K")
    if order not in ("A", "K"):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    require_known_layout(a)
    if type(a) is not TracedArray or layout.is_contiguous(a.shape, a.element_strides):
        return False
    return layout.is_contiguous(a.shape[::-1], a.element_strides[::-1])


@implements(np.reshape, role="handles")
def reshape(a: UserArray, shape: ShapeLike, order: str = "C", *, copy: bool | None = None) -> UserArray:
    if copy is not None:
        result = reshape(a.copy("F" if in_fortran_order(a, order) else "C") if copy else a, shape, order)
        if not copy and type(a) is TracedArray and not a.scalar and getattr(result, "storage", None) is not a.storage:
            raise ValueError("Unable to avoid creating a copy while reshaping.")
        return result
    old, new = a.shape, as_shape(shape)
    known = math.prod(length for length in new if length >= 0)
    if sum(length < 0 for length in new) == 1 and known:
        new = tuple(a.size // known if length < 0 else length for length in new)
    if math.prod(new) != a.size or any(length < 0 for length in new):
        raise ValueError(f"cannot reshape array of size {a.size} into shape {as_shape(shape)}")
    if in_fortran_order(a, order):
        return reshape(a.T, new[::-1]).T
    if has_unknown_layout(a) and layout.reshape(old, (1,) * len(old), new) is None:  # it merges axes
        a = _view_or_copy(a)
    step = ViewStep(lambda x: reshaped(x, new), lambda whole, part, inplace: reshaped(part, old))
    return viewed(a, step, new, lambda strides: layout.reshape(old, strides, new))


@implements(np.ravel, role="handles")
def ravel(a: UserArray, order: str = "C") -> UserArray:
    if _letter(order, "C") == "K" and type(a) is TracedArray:
        state.layout_uses += 1
        require_known_layout(a)
        strides = [abs(stride) for stride in a.element_strides]
        moving = iter(sorted((axis for axis in range(a.ndim) if strides[axis]), key=lambda axis: -strides[axis]))
        a = transpose(a, [next(moving) if strides[axis] else axis for axis in range(a.ndim)])
    elif in_fortran_order(a, order):
        a = a.T
    if has_unknown_layout(a):
        a = _view_or_copy(a)
    elif type(a) is TracedArray and not layout.is_contiguous(a.shape, a.element_strides):
        a = derived(a, lambda x: x)
    return reshape(a, a.size)


@implements(np.transpose, role="handles")
def transpose(a: UserArray, axes: AxisLike = None) -> UserArray:
    order = tuple(reversed(range(a.ndim))) if axes is None else normalize_axis_tuple(axes, a.ndim)
    if len(order) != a.ndim:
        raise ValueError("axes don't match array")
    step = ViewStep(lambda x: transposed(x, order), lambda whole, part, inplace: transposed(part, inverse(order)))
    return viewed(a, step, tuple(a.shape[i] for i in order), lambda strides: tuple(strides[i] for i in order))


@implements(np.swapaxes, role="handles")
def swapaxes(a: UserArray, axis1: int, axis2: int) -> UserArray:
    order = list(range(a.ndim))
    axis1, axis2 = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    order[axis1], order[axis2] = axis2, axis1
    return transpose(a, order)


@implements(np.moveaxis, role="handles")
def moveaxis(a: UserArray, source: int | Sequence[int], destination: int | Sequence[int]) -> UserArray:
    sources, destinations = normalize_axis_tuple(source, a.ndim), normalize_axis_tuple(destination, a.ndim)
    order = [axis for axis in range(a.ndim) if axis not in sources]
    for to, origin in sorted(zip(destinations, sources, strict=True)):
        order.insert(to, origin)
    return transpose(a, order)


@implements(np.expand_dims, role="handles")
def expand_dims(a: UserArray, axis: int | Sequence[int]) -> UserArray:
    rank = a.ndim + len(as_shape(axis))
    axes, lengths = normalize_axis_tuple(axis, rank), iter(a.shape)
    return reshape(a, [1 if i in axes else next(lengths) for i in range(rank)])


@implements(np.squeeze, role="handles")
def squeeze(a: UserArray, axis: AxisLike = None) -> UserArray:
    axes = [i for i, n in enumerate(a.shape) if n == 1] if axis is None else normalize_axis_tuple(axis, a.ndim)
    if any(a.shape[i] != 1 for i in axes):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    return reshape(a, [n for i, n in enumerate(a.shape) if i not in axes]) if axes or not a.ndim else a


@implements(np.broadcast_to, role="handles")
def broadcast_to(array: UserArray, shape: ShapeLike, subok: bool = False) -> UserArray:
    new = as_shape(shape)
    if np.broadcast_shapes(array.shape, new) != new:
        raise ValueError(f"cannot broadcast an array of shape {array.shape} to shape {new}")
    step = ViewStep(lambda x: broadcasted(x, new), None)
    if type(array) is TracedArray and array.scalar:
        array = TracedArray(asvalue(array))
        array.scalar = False
    return viewed(array, step, new, lambda strides: layout.broadcast(array.shape, strides, new))


def _part(a: UserArray, get: Callable[[Value], Value], put: Callable[[Value, Value, bool], Value]) -> UserArray:
    if type(a) is TracedArray and a.scalar:
        return wrap(with_weak(get(a.value), is_weak(a.value)))
    dtype = np.finfo(a.dtype).dtype
    return viewed(a, ViewStep(get, put), a.shape, lambda strides: tuple(2 * s for s in strides), dtype)


@implements(np.real, role="handles")
def real(val: UserArray) -> UserArray:
    if val.dtype.kind != "c":
        return val
    return _part(
        val, elementwise.real, lambda whole, part, inplace: elementwise.make_complex(part, elementwise.imag(whole))
    )


@implements(np.imag, role="handles")
def imag(val: UserArray) -> UserArray:
    if val.dtype.kind != "c":
        blank = derived(val, lambda x: zeros(type_of(x)))
        return viewed(blank, ViewStep(lambda x: x, None), val.shape, lambda strides: strides)
    return _part(
        val, elementwise.imag, lambda whole, part, inplace: elementwise.make_complex(elementwise.real(whole), part)
    )


def laid_out(new: ArrayT, like: UserArray | None, order: str) -> ArrayT:
    """Set the memory order of a new array as ``order`` prescribes. That order decides which reshapes are views."""
    if isinstance(new, TracedArray):
        order = _letter(order, "K")
        if order in ("A", "K") and has_unknown_layout(like):
            new.stride = unknown_strides(new.shape) if new.ndim > 1 else None
        elif order == "K" and type(like) is TracedArray and like.stride and like.shape == new.shape:
            new.stride = layout.dense_like(new.shape, like.stride)
        elif in_fortran_order(like, order):
            new.stride = layout.contiguous(new.shape[::-1])[::-1]
    return new


@implements(np.copy, role="handles")
def copy(a: UserArray, order: str = "K") -> UserArray:
    return laid_out(derived(a, lambda x: x), a, order)


def _has_order(x: UserArray, order: str) -> bool:
    if type(x) is not TracedArray or x.scalar or order == "K":
        return type(x) is TracedArray and not x.scalar
    return (order != "F" and x.flags.c_contiguous) or (order != "C" and x.flags.f_contiguous)


@implements(np.astype, role="handles")
def astype(
    x: UserArray, dtype: DTypeLike, *, order: str = "K", casting: Casting = "unsafe", copy: bool = True
) -> UserArray:
    order = _letter(order, "K")
    if not copy and x.dtype == dtype and has_unknown_layout(x) and order != "K":
        return laid_out(_view_or_copy(x), x, order)
    if not copy and x.dtype == dtype and not is_mixed(x) and _has_order(x, order):
        return x
    return laid_out(derived(x, lambda value: as_dtype(value, dtype, casting)), x, order)


@implements(np.concatenate)
def concatenate(
    arrays: Iterable[ArrayLike], axis: int | None = 0, *, dtype: DTypeLike | None = None, casting: Casting = "same_kind"
) -> Value:
    given = list(arrays)
    parts = [asvalue(a) for a in given]
    if axis is None:
        dtype = result_type(*map(asoperand, given)) if dtype is None else dtype  # Python's numbers are weak here
        parts, axis = [reshaped(p, (p.size,)) for p in parts], 0
    if not parts[0].ndim:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    axis = normalize_axis_index(axis, parts[0].ndim)
    if len({(p.ndim, p.shape[:axis], p.shape[axis + 1 :]) for p in parts}) > 1:
        raise ValueError(f"cannot concatenate the shapes {[p.shape for p in parts]} along axis {axis}")
    dtype = np.result_type(*{p.dtype for p in parts}) if dtype is None else dtype
    parts = [p if p.dtype == dtype else as_dtype(p, dtype, casting) for p in parts]
    return parts[0] if len(parts) == 1 else shapes.concatenate(*parts, axis=axis)


@implements(np.stack)
def stack(
    arrays: Iterable[ArrayLike], axis: int = 0, *, dtype: DTypeLike | None = None, casting: Casting = "same_kind"
) -> Value:
    parts = [asvalue(a) for a in arrays]
    shape = parts[0].shape
    if any(p.shape != shape for p in parts):
        raise ValueError(f"all input arrays must have the same shape, found {sorted({p.shape for p in parts})}")
    axis = normalize_axis_index(axis, len(shape) + 1)
    expanded = [reshaped(p, (*shape[:axis], 1, *shape[axis:])) for p in parts]
    return concatenate(expanded, axis, dtype=dtype, casting=casting)


implements(np.shape, role="handles")(lambda a: a.shape)
implements(np.ndim, role="handles")(lambda a: a.ndim)
implements(np.size, role="handles")(
    lambda a, axis=None: a.size if axis is None else math.prod(a.shape[i] for i in normalize_axis_tuple(axis, a.ndim))
)
implements(np.iscomplexobj, role="handles")(lambda x: x.dtype.kind == "c")
implements(np.isrealobj, role="handles")(lambda x: x.dtype.kind != "c")
