"""Constructors that NumPy dispatches: the ``_like`` family, those given ``like=x``, and evenly spaced numbers."""

import enum
import math
import operator
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from flatgrad.ad.core import TO_COUNT, Tracer, concrete, is_inexact, state
from flatgrad.ad.core.dispatch import implements
from flatgrad.ad.core.errors import TraceError, user_line
from flatgrad.ad.core.shapes import moveaxis
from flatgrad.ad.core.types import Array, ArrayLike, DTypeLike, Scalar, ShapeLike, Tree, UserArray, Value
from flatgrad.ad.numpy.functions.indexing import replaced
from flatgrad.ad.numpy.functions.mixed import follow
from flatgrad.ad.numpy.functions.shapes import as_shape, astype, laid_out
from flatgrad.ad.numpy.functions.ufuncs import as_dtype, promoted
from flatgrad.ad.numpy.handle import TracedArray, fitted, unwrap, wrap
from flatgrad.ad.numpy.values import asoperand, asvalue
from flatgrad.ad.primitives.effects import require
from flatgrad.ad.primitives.elementwise import stop_gradient


def _filled(shape: ShapeLike, fill_value: ArrayLike, dtype: DTypeLike | None, device: object) -> Value:
    if device not in (None, "cpu"):
        raise ValueError(f"a traced array lives where its transform runs, so it takes no device {device!r}")
    value = unwrap(fill_value)
    return fitted(value, as_shape(shape), asvalue(value).dtype if dtype is None else np.dtype(dtype))


@implements(np.full, role="handles")
def full(
    shape: ShapeLike, fill_value: ArrayLike, dtype: DTypeLike | None = None, order: str = "C", *, device: object = None
) -> UserArray:
    result = laid_out(_new_array(_filled(shape, fill_value, dtype, device)), None, order)
    return follow("full", [fill_value], result) if dtype is None else result


@implements(np.full_like, role="handles")
def full_like(
    a: UserArray | Tracer,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    order: str = "K",
    *,
    shape: ShapeLike | None = None,
    device: object = None,
) -> UserArray | Tracer:
    value = _filled(a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype, device)
    return value if isinstance(a, Tracer) else laid_out(_new_array(value), a, order)


def _filled_with(number: int, plain: list[Callable[..., Array]], like: list[Callable[..., Array]]) -> None:
    @implements(*plain, role="handles")
    def filled(
        shape: ShapeLike, dtype: DTypeLike | None = None, order: str = "C", *, device: object = None
    ) -> UserArray:
        return full(shape, number, np.dtype(dtype), order, device=device)

    @implements(*like, role="handles")
    def filled_like(
        a: UserArray | Tracer,
        dtype: DTypeLike | None = None,
        order: str = "K",
        *,
        shape: ShapeLike | None = None,
        device: object = None,
    ) -> UserArray | Tracer:
        return full_like(a, number, dtype, order, shape=shape, device=device)


_filled_with(0, [np.zeros, np.empty], [np.zeros_like, np.empty_like])
_filled_with(1, [np.ones], [np.ones_like])


def _new_array(value: Value) -> UserArray:
    array = wrap(value, always=True)
    if type(array) is TracedArray:
        array.scalar = False
    return array


@implements(np.array, role="handles")
def array(
    object: object, dtype: DTypeLike | None = None, *, copy: bool | None = True, order: str = "K", ndmin: int = 0
) -> UserArray:
    if isinstance(copy, enum.Enum):  # NumPy's _CopyMode
        copy = {"ALWAYS": True, "NEVER": False}.get(copy.name)
    if type(object) is TracedArray and not object.scalar:
        result = astype(object, object.dtype if dtype is None else dtype, order=order, copy=bool(copy))
        if copy is False and result is not object:
            raise ValueError("Unable to avoid copy while creating an array as requested.")
    else:
        value = asvalue(unwrap(object))
        result = laid_out(_new_array(value if dtype is None else as_dtype(value, dtype)), None, order)
    result = follow("array", [object], result) if dtype is None else result
    return result.reshape((1,) * (ndmin - result.ndim) + result.shape) if ndmin > result.ndim else result


@implements(np.asarray, np.asanyarray, role="handles")
def _asarray(
    a: object, dtype: DTypeLike | None = None, order: str | None = None, *, copy: bool | None = None
) -> UserArray:
    return array(a, dtype, copy=copy, order=order or "K")


def asarray(a: Tree, dtype: DTypeLike | None = None) -> Array:
    """Convert ``a`` to an array that can hold traced values and be indexed by them.

    Outside a transform this is ``np.asarray``. It is needed only in code that flatgrad does not rewrite, where a plain
    array accepts neither a traced index nor a traced write. Inside a transform, a plain array is copied.

    Args:
        a: An array, a number or nested lists, which may contain traced values.
        dtype: The dtype of the result, by default that of ``a``.

    Returns:
        A traced array inside a transform, and a NumPy array outside.

    Examples:
        >>> table = np.array([10.0, 20.0, 30.0])
        >>> fg.vmap(lambda i: fg.asarray(table)[i])(np.array([2, 0]))
        array([30., 10.])
    """
    return cast(Array, array(a, dtype, copy=None)) if state.traces else np.asarray(a, dtype)


@implements(np.ascontiguousarray, role="handles")
def ascontiguousarray(a: ArrayLike, dtype: DTypeLike | None = None) -> UserArray:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@implements(np.asfortranarray, role="handles")
def asfortranarray(a: ArrayLike, dtype: DTypeLike | None = None) -> UserArray:
    return array(a, dtype, copy=None, order="F", ndmin=1)


def _constant(function: Callable[..., Value]) -> None:
    @implements(function, role="creates")
    def create(*args: Any, **kwargs: Any) -> Value:
        return function(*map(concrete, args), **{k: concrete(v) for k, v in kwargs.items()})


for _function in (np.eye, np.identity, np.tri):
    _constant(_function)


@implements(np.arange, role="creates")
def arange(
    start: Any = None, stop: Any = None, step: Any = None, dtype: DTypeLike | None = None, *, device: Any = None
) -> Value:
    """With traced floats, only the length must be concrete, so jit specialises on nothing else."""
    start, stop = (None, start) if stop is None else (start, stop)
    ends = [0 if start is None else start, stop, 1 if step is None else step]
    if not any(isinstance(x, Tracer) and is_inexact(x.dtype) for x in ends):
        return np.arange(*map(cast(Any, concrete), ends), dtype=cast(Any, dtype), device=device)
    start, stop, step = ends
    kind = np.dtype(np.float64 if dtype is None else dtype)
    if any(asvalue(x).dtype.kind == "c" for x in ends):
        raise TraceError(f"{user_line()} makes a range of complex numbers; write start + step * np.arange(n)")
    require(asvalue(step) != 0, lambda batch_index: ZeroDivisionError("division by zero"))
    steps = stop_gradient(asvalue((stop - start) / step))
    has_underflowed = (steps == 0) & ~np.signbit(steps) & (stop_gradient(asvalue(stop - start)) != 0)
    count = concrete(np.maximum(np.ceil(steps), has_underflowed), TO_COUNT)
    first, second = (asvalue(x).astype(kind) for x in (start, start + step))
    return first + np.arange(int(count)).astype(kind) * (second - first)


@implements(np.linspace)
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Value | tuple[Value, Scalar]:
    start, stop = promoted(start, stop, 1.0)[:2]
    count = operator.index(num)
    if count < 0:
        raise ValueError(f"Number of samples, {count}, must be non-negative.")
    span, intervals = stop - start, count - bool(endpoint)
    step = span / intervals if intervals > 0 else np.nan
    steps = np.arange(count).reshape((count,) + (1,) * span.ndim)
    offsets = steps.astype(span.dtype) * (step if intervals > 0 else span)
    if intervals > 0:  # the step may underflow where its multiples do not
        offsets = np.where(stop_gradient(step) == 0, steps.astype(span.dtype) / intervals * span, offsets)
    points = offsets + start
    if endpoint and count > 1:
        points = np.where(steps == intervals, stop, points)
    if dtype is not None:
        points = as_dtype(np.floor(points) if np.issubdtype(dtype, np.integer) else points, dtype)
    points = moveaxis(points, 0, axis)
    return (points, step) if retstep else points


def _spaced(start: ArrayLike, stop: ArrayLike, num: int, endpoint: bool) -> Value:
    return cast(Value, linspace(start, stop, num, endpoint))


@implements(np.logspace)
def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    base: ArrayLike = 10.0,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Value:
    rank, base = max(asvalue(x).ndim for x in (start, stop, base)), asoperand(base)
    exponents = _spaced(start, stop, num, endpoint)
    exponents = np.expand_dims(exponents, tuple(range(1, rank + 2 - exponents.ndim)))
    points = moveaxis(np.power(base, exponents), 0, axis)
    return points if dtype is None else as_dtype(points, dtype)


def _log10(x: Value) -> Value:
    return np.log(x) / math.log(10) if x.dtype.kind == "c" else np.log10(x)  # complex log10 has no C form


@implements(np.geomspace)
def geomspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Value:
    start, stop = promoted(asvalue(start), asvalue(stop), np.zeros((), dtype))[:2]
    require((start != 0) & (stop != 0), lambda batch_index: ValueError("Geometric sequence cannot include zero"))
    turn = stop_gradient(np.sign(start))
    points = turn * 10.0 ** _spaced(_log10(start / turn), _log10(stop / turn), num, endpoint)
    points = replaced(points, 0, start) if num else points
    points = replaced(points, -1, stop) if endpoint and num > 1 else points
    points = moveaxis(points, 0, axis)
    return points if dtype is None else as_dtype(points, dtype)
