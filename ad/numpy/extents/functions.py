"""NumPy's functions on arrays of run-time length."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from flatgrad.ad.core import ArrayType, is_inexact
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.shapes import broadcasted, moveaxis
from flatgrad.ad.core.types import AxisLike, DTypeLike, Scalar, UserArray, Value
from flatgrad.ad.numpy.boundary import to_user, to_value
from flatgrad.ad.numpy.extents.array import TABLE, AnyArray, Dim, RunTimeArray, computed, unsupported
from flatgrad.ad.numpy.extents.lengths import as_value, bound, count_of, has_bound, is_traced, require_equal, sweep
from flatgrad.ad.numpy.extents.stores import store
from flatgrad.ad.numpy.extents.subscripts import assign, nonzero
from flatgrad.ad.numpy.functions.creation import asarray
from flatgrad.ad.numpy.handle import TracedArray, is_handle
from flatgrad.ad.numpy.integers import Fact, Integer, fact_of, greatest, integer, same, with_fact
from flatgrad.ad.primitives.control.branch import run_cond
from flatgrad.ad.primitives.effects import require
from flatgrad.ad.primitives.elementwise import converted, where
from flatgrad.ad.primitives.indexing import scatter

Function = TypeVar("Function", bound=Callable[..., object])


def _for(*functions: object) -> Callable[[Function], Function]:
    def register(implementation: Function) -> Function:
        TABLE.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def _common(lengths: Sequence[Integer]) -> Integer:
    """The length that these broadcast to."""
    if static := [n for n in lengths if not is_traced(n) and n != 1]:
        return static[0]
    if not any(map(is_traced, lengths)):
        return 1
    found, *others = filter(is_traced, lengths)
    for other in others:
        if not same(found, other):
            high = max(fact_of(found).high, fact_of(other).high)
            found = with_fact(where(found == 1, other, found), Fact.between(0, high))
    return found


@_for("elementwise")
def elementwise(function: Callable[..., object], *operands: AnyArray | None) -> AnyArray:
    arrays = {k: RunTimeArray.of(x) for k, x in enumerate(operands) if x is not None and np.ndim(x)}
    rank = max(array.ndim for array in arrays.values())
    columns = zip(*([1] * (rank - array.ndim) + array.lengths for array in arrays.values()), strict=True)
    lengths = [_common(column) for column in columns]
    elements = {k: array.aligned(lengths) for k, array in arrays.items()}
    shape = tuple(int(n) for n in lengths if not is_traced(n))

    def element(*at: Value) -> Value:
        given = [TracedArray(elements[k](*at)) if k in elements else x for k, x in enumerate(operands)]
        return broadcasted(to_value(function(*given)), shape)

    return computed(lengths, element, list(arrays.values()))


def _reduced(a: AnyArray, axis: AxisLike, keepdims: bool, ufunc: np.ufunc, dtype: DTypeLike | None = None) -> AnyArray:
    a = RunTimeArray.of(a)
    axes = range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim)
    moving = [k for k, n in enumerate(a.lengths) if is_traced(n)]
    inner = tuple(at for at, k in enumerate(k for k in range(a.ndim) if k not in moving) if k in axes)
    looped, element = [k for k in moving if k in axes], a.frozen()
    sample = ufunc.reduce(np.ones(a.element_type.shape, a.dtype), inner, dtype)
    # Accumulate in double precision, since a sequential sum loses digits that NumPy's pairwise sum keeps.
    wide = np.result_type(sample.dtype, np.float64) if is_inexact(sample.dtype) and ufunc is np.add else sample.dtype
    if ufunc.identity is None and looped:
        if ufunc not in (np.maximum, np.minimum, np.fmax, np.fmin):
            unsupported(f"calls {ufunc.__name__}.reduce on")
        error = ValueError(f"{user_line()}: zero-size array to reduction operation {ufunc.__name__}")
        require(as_value(math.prod(a.lengths[k] for k in looped) > 0), lambda batch_index: error)

    def result(*outer: Value) -> Value:
        def part(*indices: Value) -> Value:
            at = dict(zip([*(k for k in moving if k not in axes), *looped], [*outer, *indices], strict=True))
            value = converted(element(*[at[k] for k in moving]), wide)
            return ufunc.reduce(value, inner, wide) if inner else value

        lengths = [a.lengths[k] for k in looped]
        total = sweep(lengths).folded(part, ufunc, ArrayType(sample.shape, wide)) if lengths else part()
        return converted(total, sample.dtype)

    found = computed([n for k, n in enumerate(a.lengths) if k not in axes], result, [a], keep=bool(looped))
    return found[tuple(None if k in axes else slice(None) for k in range(a.ndim))] if keepdims else found


def _reduction(ufunc: np.ufunc, *functions: object) -> None:
    @_for(*functions)
    def reduce(
        a: AnyArray, axis: AxisLike = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
    ) -> AnyArray:
        return _reduced(a, axis, keepdims, ufunc, dtype)


_reduction(np.add, np.sum)
_reduction(np.multiply, np.prod)
_reduction(np.maximum, np.max, np.amax)
_reduction(np.minimum, np.min, np.amin)
_reduction(np.logical_or, np.any)
_reduction(np.logical_and, np.all)


@_for("ufunc")
def _ufunc(ufunc: np.ufunc, method: str, *inputs: AnyArray, out: Sequence[AnyArray] = (), **options: Any) -> AnyArray:
    if method == "reduce" and not out:
        return _reduced(inputs[0], options.pop("axis", 0), options.pop("keepdims", False), ufunc, **options)
    if method == "outer":
        inputs = (inputs[0][(..., *[None] * np.ndim(inputs[1]))], inputs[1])
    elif method != "__call__" or ufunc.nout > 1 or "where" in options:
        unsupported(f"calls {ufunc.__name__} with an unsupported method or option on")
    if ufunc is np.matmul:
        result = matmul(*inputs)
    elif out and out[0] is inputs[0] and ufunc.nin == 2 and type(out[0]) is RunTimeArray and not options:
        ufunc(sample := np.ones(1, out[0].dtype), _sample(inputs[1]), out=sample)  # NumPy's own check of the cast
        store(out[0], inputs[1], ufunc)
        return out[0]
    elif ufunc.signature:
        unsupported(f"calls {ufunc.__name__} on")
    else:
        result = elementwise(functools.partial(ufunc, **options), *inputs)
    if out:
        assign(cast(RunTimeArray, out[0]), ..., result)
    return out[0] if out else result


def _sample(x: AnyArray) -> AnyArray:
    if is_handle(x) and getattr(x.value, "weak", False):
        return x.dtype.type(1).item()
    return np.ones(1, x.dtype) if hasattr(x, "dtype") else x


def _count(a: AnyArray, axis: AxisLike) -> int | UserArray:
    axes = range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim)
    return math.prod([cast(int, a.shape[k]) for k in axes])


@_for(np.mean)
def mean(a: AnyArray, axis: AxisLike = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> AnyArray:
    return np.sum(a, axis, dtype or (float if a.dtype.kind in "biu" else None), keepdims=keepdims) / _count(a, axis)


@_for(np.var)
def var(a: AnyArray, axis: AxisLike = None, *, ddof: int = 0, keepdims: bool = False) -> AnyArray:
    spread = a - mean(a, axis, keepdims=True)
    squares = np.real(spread * np.conjugate(spread)) if a.dtype.kind == "c" else spread * spread
    free = to_user(as_value(greatest(integer(_count(a, axis)) - ddof, 0)), weak=True)
    return np.sum(squares, axis, keepdims=keepdims) / free


@_for(np.linalg.norm)
def norm(x: AnyArray, ord: float | None = None, axis: int | None = None, keepdims: bool = False) -> AnyArray | Scalar:
    if ord is not None and axis is None and x.ndim > 1:
        unsupported("takes a matrix norm of")
    if ord in (None, 2):
        return np.sqrt(np.sum(np.real(x * np.conjugate(x)), axis, keepdims=keepdims))
    if ord in (np.inf, -np.inf):
        return (np.max if ord > 0 else np.min)(np.abs(x), axis, keepdims=keepdims)
    assert ord is not None
    return np.sum(np.abs(x) ** ord, axis, keepdims=keepdims) ** (1 / ord) if ord else np.sum(x != 0, axis) * 1.0


def _vector(a: AnyArray, does: str) -> RunTimeArray:
    if np.ndim(a) != 1:
        unsupported(f"{does} several axes of")
    return RunTimeArray.of(a)


def _extreme(better: np.ufunc, a: AnyArray, axis: int | None = None) -> AnyArray:
    a = _vector(a, "searches")
    element, error = a.frozen(), ValueError(f"{user_line()}: attempt to get the extreme of an empty sequence")
    require(as_value(a.lengths[0] > 0), lambda batch_index: error)
    place = sweep(a.lengths).place_of_extreme(element, better, a.dtype)
    return to_user(with_fact(place, Fact.between(0, fact_of(a.lengths[0]).high - 1)))


@_for(np.cumsum)
def cumsum(a: AnyArray, axis: int | None = None) -> AnyArray:
    a = _vector(a, "accumulates over")
    element, dtype = a.frozen(), np.cumsum(np.ones(1, a.dtype)).dtype
    sums = sweep(a.lengths).running_sums(lambda k: converted(element(k), dtype), bound(a.lengths[0]), dtype)
    return RunTimeArray.of(TracedArray(sums), a.lengths)


def _has_long_rows(matrix: RunTimeArray) -> bool:
    """Whether the rows are stored along the last axis and have a run-time length, with a bound of at least 16."""
    memory, (down, along) = matrix.memory, matrix.dims
    is_stored = memory is not None and down.axis is not None and along.axis == memory.ndim - 1
    return is_stored and is_traced(along.length) and has_bound(along.length) and bound(along.length) >= 16


def _weighted_rows(vector: RunTimeArray, matrix: RunTimeArray) -> RunTimeArray:
    """``vector @ matrix``, whose lengths have been checked."""
    (count, width), dtype = matrix.lengths, np.result_type(vector.dtype, matrix.dtype)
    traced = count + 0 * width  # make the count traced, so that each element is a scalar
    weight, element = (a.with_dims([a.dims[0]._replace(length=traced), *a.dims[1:]]).frozen() for a in (vector, matrix))
    total = sweep([count, width]).weighted_rows(
        lambda i: converted(weight(i), dtype), lambda i, j: converted(element(i, j), dtype), bound(width), dtype
    )
    return RunTimeArray.of(TracedArray(total), [width])


@_for(np.matmul)
def matmul(a: AnyArray, b: AnyArray) -> AnyArray:
    a, b = RunTimeArray.of(a), RunTimeArray.of(b)
    if not a.ndim or not b.ndim:
        raise ValueError(f"{user_line()}: matmul does not take a scalar")
    inner = b.ndim - 1 if b.ndim == 1 else b.ndim - 2
    left, right = a.lengths[-1], b.lengths[inner]
    if not same(left, right):
        require_equal(left, right)
        if is_traced(left) and is_traced(right):
            b = b.with_dims([dim._replace(length=left) if k == inner else dim for k, dim in enumerate(b.dims)])
    for vector, matrix in ((a, b), (b, transpose(a))):
        if vector.ndim == 1 and matrix.ndim == 2 and _has_long_rows(matrix):
            return _weighted_rows(vector, matrix)
    if b.ndim == 1:
        return np.sum(elementwise(np.multiply, a, b), -1, np.result_type(a.dtype, b.dtype))
    columns = b if a.ndim == 1 else b[..., None, :, :]
    return np.sum(elementwise(np.multiply, a[..., None], columns), -2, np.result_type(a.dtype, b.dtype))


@_for(np.dot)
def dot(a: AnyArray, b: AnyArray) -> AnyArray:
    if np.ndim(b) > 2:
        unsupported("takes np.dot, of more than two axes, of")
    return matmul(a, b) if np.ndim(a) and np.ndim(b) else a * b


@_for(np.transpose)
def transpose(a: RunTimeArray, axes: Sequence[int] | None = None) -> RunTimeArray:
    return a.with_dims(a.dims[::-1] if axes is None else [a.dims[k] for k in normalize_axis_tuple(axes, a.ndim)])


@_for(np.swapaxes)
def swapaxes(a: RunTimeArray, axis1: int, axis2: int) -> RunTimeArray:
    dims = list(a.dims)
    dims[axis1], dims[axis2] = dims[axis2], dims[axis1]
    return a.with_dims(dims)


@_for(np.flip)
def flip(m: RunTimeArray, axis: AxisLike = None) -> RunTimeArray:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    flipped = [Dim(dim.axis, dim.at(dim.length - 1), -dim.step, dim.length) for dim in m.dims]
    return m.with_dims(flipped[k] if k in axes else dim for k, dim in enumerate(m.dims))


@_for(np.diff)
def diff(a: AnyArray, n: int = 1, axis: int = -1) -> AnyArray:
    before = (slice(None),) * normalize_axis_index(axis, a.ndim)
    return diff(a[(*before, slice(1, None))] - a[(*before, slice(-1))], n - 1, axis) if n else a


@_for(np.trapezoid)
def trapezoid(y: AnyArray, x: AnyArray | None = None, dx: float = 1.0) -> AnyArray:
    return np.sum((y[..., 1:] + y[..., :-1]) * (dx if x is None else np.diff(x)), -1) / 2


@_for(np.concatenate)
def concatenate(arrays: Sequence[AnyArray], axis: int = 0) -> AnyArray:
    return functools.reduce(functools.partial(_joined, axis=axis), [_at_least(a, 0) for a in arrays])


def _at_least(a: AnyArray, rank: int) -> AnyArray:
    a = a if type(a) is RunTimeArray else asarray(a)
    return a[(None,) * (rank - a.ndim)] if a.ndim < rank else a


def _append(arr: AnyArray, values: AnyArray, axis: int | None = None) -> AnyArray:
    parts = [_at_least(part, 1) for part in (arr, values)]
    return concatenate(list(map(np.ravel, parts)) if axis is None else parts, axis or 0)


def _joined(first: AnyArray, second: AnyArray, axis: int) -> AnyArray:
    a, b = RunTimeArray.of(first), RunTimeArray.of(second)
    axis = normalize_axis_index(axis, a.ndim)
    split, total = a.lengths[axis], a.lengths[axis] + b.lengths[axis]
    if not a.moving and not b.moving:
        return np.concatenate([first, second], axis)
    if not is_traced(total) or a.ndim != b.ndim:
        unsupported("joins along a fixed axis")
    if any(is_traced(n) for part in (a, b) for k, n in enumerate(part.lengths) if k != axis):
        unsupported("joins, along one of several run-time axes,")
    dtype, buffer = np.result_type(a.dtype, b.dtype), a.leading_part_of()
    for k, (m, n) in enumerate(zip(a.lengths, b.lengths, strict=True)):
        if k != axis and m != n:
            raise ValueError(f"{user_line()}: arrays of sizes {m} and {n} along axis {k} cannot be concatenated")
    if buffer is not None and not b.moving and a.dtype == dtype and fact_of(total).high <= buffer.shape[axis]:
        lengths = [total if k == axis else n for k, n in enumerate(a.lengths)]
        if all(k == axis or n == buffer.shape[k] for k, n in enumerate(lengths)):  # it grows in place
            rows = moveaxis(converted(b.frozen()(), dtype), axis, 0)
            longer = scatter(buffer, rows, as_value(split) + np.arange(len(rows)), axes=(axis,), add=False)
            return RunTimeArray.of(TracedArray(longer), lengths)
    parts = [
        p.with_dims(dim._replace(length=total) if k == axis else dim for k, dim in enumerate(p.dims)) for p in (a, b)
    ]
    left, right = (part.frozen() for part in parts)

    def element(k: Value) -> Value:
        sides = (lambda: [converted(left(k), dtype)], lambda: [converted(right(greatest(k - split, 0)), dtype)])
        return run_cond(as_value(k < split), *sides)[0]

    return computed(parts[0].lengths, element, [a, b])


def filled(shape: Sequence[object], fill_value: object, dtype: DTypeLike | None = None) -> Any:
    """``np.full``, of a shape that has traced lengths in it."""
    lengths = [integer(n) for n in shape]
    for length in lengths:
        require(as_value(length >= 0), lambda batch_index: ValueError("negative dimensions are not allowed"))
    lengths = [greatest(n, 0) for n in lengths]
    value = to_value(fill_value)
    value = broadcasted(converted(value, np.dtype(dtype or value.dtype)), tuple(n for n in lengths if not is_traced(n)))  # type: ignore[misc]
    return computed(lengths, lambda *at: value, [])


def arange(start: Integer, stop: Integer, step: int, dtype: DTypeLike | None = None) -> Any:
    """``np.arange``, of integers that are traced."""
    span = fact_of(stop).minus(fact_of(start))
    if not span.terms:
        return (to_user(as_value(start)) + np.arange(0, span.offset, step)).astype(dtype or int)
    dim = Dim(None, start, step, count_of(start, stop, step))
    return computed([dim.length], lambda k: converted(as_value(dim.at(k)), np.dtype(dtype or int)), [])


def _like(number: int) -> Callable[..., AnyArray]:
    return lambda a, dtype=None: filled(a.shape, number, dtype or a.dtype)


def _where(condition: AnyArray, *choices: AnyArray) -> AnyArray | tuple[RunTimeArray, ...]:
    return elementwise(np.where, condition, *choices) if choices else nonzero(condition)


def _clip(
    a: AnyArray,
    a_min: AnyArray | None = None,
    a_max: AnyArray | None = None,
    *,
    min: AnyArray | None = None,
    max: AnyArray | None = None,
) -> AnyArray:
    return elementwise(np.clip, a, min if a_min is None else a_min, max if a_max is None else a_max)


TABLE.update(
    {
        np.argmax: functools.partial(_extreme, np.greater),
        np.argmin: functools.partial(_extreme, np.less),
        np.std: lambda a, axis=None, **options: np.sqrt(var(a, axis, **options)),
        np.average: lambda a, weights=None: mean(a) if weights is None else np.sum(a * weights) / np.sum(weights),
        np.count_nonzero: lambda a, axis=None: np.sum(a != 0, axis),
        np.flatnonzero: lambda a: nonzero(_vector(a, "flattens"))[0],
        np.ravel: lambda a: _vector(a, "flattens"),
        np.inner: lambda a, b: dot(a, np.transpose(b)),
        np.vdot: lambda a, b: dot(np.conjugate(_vector(a, "flattens")), _vector(b, "flattens")),
        np.outer: lambda a, b: _vector(a, "flattens")[:, None] * _vector(b, "flattens"),
        np.append: _append,
        np.vstack: lambda tup: concatenate([_at_least(a, 2) for a in tup]),
        np.hstack: lambda tup: concatenate([_at_least(a, 1) for a in tup], int(np.ndim(tup[0]) > 1)),
        np.column_stack: lambda tup: concatenate([a if np.ndim(a) > 1 else _at_least(a, 2).T for a in tup], 1),
        np.atleast_1d: lambda a: a,
        np.flipud: functools.partial(flip, axis=0),
        np.fliplr: functools.partial(flip, axis=1),
        np.where: _where,
        np.clip: _clip,
        np.round: lambda a, decimals=0: elementwise(lambda x: np.round(x, decimals), a),
        np.copy: lambda a: a.copy(),
        np.shape: lambda a: a.shape,
        np.ndim: lambda a: a.ndim,
        np.size: lambda a, axis=None: _count(a, axis),
        np.zeros_like: _like(0),
        np.empty_like: _like(0),
        np.ones_like: _like(1),
        np.full_like: lambda a, fill_value, dtype=None: filled(a.shape, fill_value, dtype or a.dtype),
    }
)
TABLE.update({f: functools.partial(elementwise, f) for f in (np.real, np.imag, np.angle, np.sinc, np.nan_to_num)})
