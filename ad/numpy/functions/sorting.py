"""Sorting, searching, order statistics and interpolation. Equal elements keep their order."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from flatgrad.ad.core import Tracer, concrete, is_inexact, is_weak
from flatgrad.ad.core.dispatch import Implementation, implements, invoke
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.graph import select
from flatgrad.ad.core.shapes import broadcasted, moveaxis, reshaped, transposed
from flatgrad.ad.core.types import ArrayLike, AxisLike, Value
from flatgrad.ad.numpy.functions.indexing import Selection
from flatgrad.ad.numpy.functions.reductions import reduced_axes
from flatgrad.ad.numpy.functions.ufuncs import as_dtype, promoted
from flatgrad.ad.numpy.handle import TracedArray, unwrap, wrap
from flatgrad.ad.numpy.values import asvalue
from flatgrad.ad.primitives import sorting
from flatgrad.ad.primitives.effects import in_batch, require
from flatgrad.ad.primitives.elementwise import converted, make_complex, scale
from flatgrad.ad.primitives.indexing import gather


def _picked(rows: Value, positions: Value) -> Value:
    """``np.take_along_axis`` on the last axis, for positions that are known to be in bounds."""
    stack: Sequence[Value] = np.indices(rows.shape[:-1], sparse=True)
    indices = [broadcasted(i[..., None], positions.shape) for i in stack]
    return gather(rows, *indices, positions, axes=tuple(range(rows.ndim)))


def _order(rows: Value, descending: bool | None = False) -> Value:
    """The stable argsort of each row. NaN comes last in both directions."""
    return sorting.argsort(rows if not descending else -rows if is_inexact(rows.dtype) else ~rows)


def _sorted(rows: Value, descending: bool | None = False) -> Value:
    return _picked(rows, _order(rows, descending))


def _along(function: Callable[..., Value], a: ArrayLike, axis: int | None, descending: bool | None) -> Value:
    a = asvalue(a)
    if axis is None or (not a.ndim and function is _order):
        return function(reshaped(a, (a.size,)), descending)
    return moveaxis(function(moveaxis(a, normalize_axis_index(axis, a.ndim), -1), descending), -1, axis)


def _sorter(function: Callable[..., Value]) -> Callable[..., Value]:
    def call(
        a: ArrayLike,
        axis: int | None = -1,
        kind: Literal["quicksort", "mergesort", "heapsort", "stable"] | None = None,
        *,
        stable: bool | None = None,
        descending: bool | None = None,
    ) -> Value:
        np.sort([0], kind=kind, stable=stable)  # a stable sort serves for every valid kind
        return _along(function, a, axis, descending)

    return call


def _partitioner(function: Callable[..., Value]) -> Callable[..., Value]:
    def call(
        a: ArrayLike,
        kth: ArrayLike,
        axis: int | None = -1,
        kind: str = "introselect",
        *,
        descending: bool | None = None,
    ) -> Value:
        def checked(rows: Value, descending: bool | None) -> Value:
            np.partition(np.zeros(rows.shape[-1], bool), kth, kind=kind)  # type: ignore[call-overload]
            return function(rows, descending)  # a sorted row is partitioned at every position

        return _along(checked, a, axis, descending)

    return call


implements(np.sort)(_sorter(_sorted))
implements(np.argsort)(_sorter(_order))
implements(np.partition)(_partitioner(_sorted))
implements(np.argpartition)(_partitioner(_order))


@implements(np.lexsort)
def lexsort(keys: Iterable[ArrayLike], axis: int = -1) -> Value:
    first, *others = (moveaxis(asvalue(key), axis, -1) for key in keys)
    if any(key.shape != first.shape for key in others):
        raise ValueError("all keys need to be the same shape")
    order = sorting.argsort(first)
    for key in others:
        order = _picked(order, sorting.argsort(_picked(key, order)))
    return moveaxis(order, -1, axis)


def _vector(x: ArrayLike, name: str) -> Value:
    x = asvalue(x)
    if x.ndim != 1:
        raise ValueError(f"{user_line()}: {name} must have one axis, but has the shape {x.shape}")
    return x


def _taken(table: Value, positions: ArrayLike) -> Value:
    """``table[positions]``, also for a plain table and traced positions."""
    return Selection(table.shape, positions).get(table)


@implements(np.searchsorted)
def searchsorted(a: ArrayLike, v: ArrayLike, side: str = "left", sorter: ArrayLike | None = None) -> Value:
    if side not in ("left", "right"):
        raise ValueError(f"search side must be 'left' or 'right' (got {side!r})")
    table = _vector(a, "the sorted array")
    if sorter is not None:
        order = _vector(sorter, "sorter")
        _require((order >= 0) & (order < len(table)), "Sorter index out of range.")
        table = _taken(table, order)
    return sorting.searchsorted(*promoted(table, asvalue(v)), right=side == "right")


@implements(np.digitize)
def digitize(x: ArrayLike, bins: ArrayLike, right: bool = False) -> Value:
    x, bins = asvalue(x), _vector(bins, "bins")
    if "c" in (x.dtype.kind, bins.dtype.kind):
        raise TypeError("x and bins may not be complex")
    rising, side = ~np.any(bins[1:] < bins[:-1]), "left" if right else "right"
    _require(rising | np.all(bins[1:] <= bins[:-1]), "bins must be monotonically increasing or decreasing")
    found = searchsorted(np.where(rising, bins, bins[::-1]), x, side)
    return np.where(rising, found, len(bins) - found)


def _require(ok: Value | np.bool_, message: str) -> None:
    require(ok, lambda batch_index: ValueError(message + in_batch(batch_index)))


def _interpolate(x: Value, x0: Value, x1: Value, f0: Value, f1: Value, is_finite: bool) -> Value:
    """Linear interpolation that is exact at the knots. Like NumPy, it uses the right knot if the left one gives NaN."""
    with np.errstate(invalid="ignore"):
        slope = np.where(np.isinf(f0) & (f0 == f1), 0, f1 - f0) / np.where(x1 == x0, 1, x1 - x0)
        from_right = x == x1
        if not is_finite:
            from_right = from_right | (np.isnan(slope * (x - x0) + f0) & (x != x0))
        distance = x - np.where(from_right, x1, x0)
        if not is_finite:
            distance = np.where(np.isinf(x) & ((x == x0) | (x == x1)), 0, distance)
        y = np.where(from_right, f1, f0) + scale(slope, distance)
        return y if is_finite else np.where(np.isinf(distance) & (f0 != f1), np.nan, y)


@implements(np.interp)
def interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: ArrayLike | None = None,
    right: ArrayLike | None = None,
    period: ArrayLike | None = None,
) -> Value:
    x, xp = (as_dtype(v, np.float64, "safe") for v in (asvalue(x), _vector(xp, "xp")))
    fp = _vector(fp, "fp")
    fp = converted(fp, np.dtype(np.complex128 if fp.dtype.kind == "c" else np.float64))
    if len(xp) != len(fp) or not len(xp):
        raise ValueError(f"xp and fp must have one length, of at least 1, but have {len(xp)} and {len(fp)}")
    if period is not None:
        period, left, right = np.abs(asvalue(period)), None, None
        _require(period != 0, "period must be a non-zero value")
        x, order = x % period, sorting.argsort(xp % period)
        xp, fp = _picked(xp % period, order), _picked(fp, order)
        xp, fp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period]), np.concatenate([fp[-1:], fp, fp[:1]])
    place = sorting.seamless(x)
    upper = np.minimum(np.maximum(sorting.searchsorted(xp, place, right=True), 1), len(xp) - 1)
    x0, x1, f0, f1 = (gather(v, i, axes=(0,)) for v in (xp, fp) for i in (np.maximum(upper - 1, 0), upper))
    is_finite = all(not isinstance(v, Tracer) and np.isfinite(v).all() for v in (xp, fp))
    if fp.dtype.kind == "c":
        inside = make_complex(*(_interpolate(x, x0, x1, part(f0), part(f1), is_finite) for part in (np.real, np.imag)))
    else:
        inside = _interpolate(x, x0, x1, f0, f1, is_finite)
    below, above = (fp[i] if v is None else converted(asvalue(v), fp.dtype) for i, v in ((0, left), (-1, right)))
    is_below, is_above = (place if left is None else x) < xp[0], (place if right is None else x) > xp[-1]
    return np.where(is_below, below, np.where(is_above, above, np.where(np.isnan(x), np.nan, inside)))


# Hyndman and Fan's continuous sample quantiles put the k-th of n elements at (k - α) / (n + 1 - α - β).
_PLOTTING_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
# Each method's position in the sorted data, counted from zero. These first ones return an element without
# interpolating.
_ELEMENTS = {
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
}
_POSITIONS: dict[str, Any] = {
    **_ELEMENTS,
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: (np.floor((n - 1) * q) + np.ceil((n - 1) * q)) / 2,
    "averaged_inverted_cdf": lambda n, q: (np.ceil(n * q - 1) + np.floor(n * q)) / 2,
    **{name: lambda n, q, a=a, b=b: n * q + (a + q * (1 - a - b)) - 1 for name, (a, b) in _PLOTTING_POSITIONS.items()},
}


def _lerp(low: Value, high: Value, weight: Value) -> Value:
    """Interpolate linearly: exact at both ends and between equal elements, and infinite next to an infinite one."""
    with np.errstate(invalid="ignore", over="ignore"):
        gap = high - low
        near = np.where(weight < 0.5, low + gap * weight, high - gap * (1 - weight))
        return np.where(np.isfinite(gap), near, scale(low, 1 - weight) + scale(high, weight))


def _order_statistic(a: Value, q: Value, axis: AxisLike, method: str, keepdims: bool, skip_nan: bool) -> Value:
    """The quantiles ``q`` of ``a``, in its dtype, with the axes of ``q`` first."""
    axes = reduced_axes(axis, a.ndim)
    kept = [i for i in range(a.ndim) if i not in axes]
    stack, n = tuple(a.shape[i] for i in kept), math.prod(a.shape[i] for i in axes)
    shape = tuple(1 if i in axes else length for i, length in enumerate(a.shape)) if keepdims else stack
    if not n:  # NumPy then ignores the axes of q
        return np.full(shape, np.nan, np.result_type(a.dtype, 1.0))
    rows = _sorted(reshaped(transposed(a, [*kept, *axes]), (*stack, n)))
    count = np.sum(np.logical_not(np.isnan(rows)), -1, keepdims=True) if skip_nan else n
    last = np.maximum(count - 1, 0)
    position = _POSITIONS[method](count, reshaped(converted(q, np.dtype(np.float64)), (q.size,)))
    position = np.where(position < 0, 0, np.where(position > last, last, position))
    lower = np.floor(position).astype(np.int64)
    if method in _ELEMENTS:
        result = _picked(rows, broadcasted(lower, (*stack, q.size)))
    else:
        lower = np.minimum(lower, np.maximum(last - 1, 0))  # so that q = 1 has the last interval's slope
        low, high = (_picked(rows, broadcasted(i, (*stack, q.size))) for i in (lower, np.minimum(lower + 1, last)))
        result = _lerp(low, high, converted(position - lower, a.dtype))
    if is_inexact(a.dtype) and not skip_nan:
        result = np.where(np.isnan(rows[..., -1:]), rows[..., -1:], result)
    return reshaped(moveaxis(result, -1, 0), q.shape + shape)


def _overwriting(original: Callable[..., Value]) -> Callable[[Callable[..., Value]], None]:
    """Register a function that takes ``overwrite_input``.

    NumPy leaves that input in an unspecified order, so it is poisoned.
    """

    def register(function: Callable[..., Value]) -> None:
        inner = Implementation(original.__name__, function)

        @implements(original, role="handles")
        def call(a: Any, *args: Any, overwrite_input: bool = False, **kwargs: Any) -> object:
            result = invoke(inner, unwrap((a, *args)), {key: unwrap(x) for key, x in kwargs.items()})
            if not any(isinstance(x, Tracer) for x in (a, *args, *kwargs.values())):
                result = wrap(result)
            if overwrite_input and type(a) is TracedArray and not a.scalar:
                a.storage.poison(f"reads an array that {inner.name} has overwritten at {user_line()}")
                a.storage.poison_aliases()
            return result

    return register


def _quantile(original: Callable[..., Value], whole: int, skip_nan: bool) -> None:
    @_overwriting(original)
    def call(
        a: ArrayLike, q: ArrayLike, axis: AxisLike = None, *, method: str = "linear", keepdims: bool = False
    ) -> Value:
        a, weak, q = asvalue(a), is_weak(q), asvalue(q)
        sample = np.zeros((1,) * q.ndim, q.dtype)  # NumPy's rules for the dtype depend on the method and the version
        dtype = original(np.zeros(2, a.dtype), sample.item() if weak else sample, method=method).dtype
        _require((q >= 0) & (q <= whole), f"{original.__name__} needs q in the range [0, {whole}]")
        values = a if method in _ELEMENTS or not is_inexact(dtype) else converted(a, dtype)
        method = method if method in _ELEMENTS or is_inexact(dtype) else "lower"  # an integer q, which is at one end
        return converted(_order_statistic(values, q / whole, axis, method, keepdims, skip_nan), dtype)


def _median(original: Callable[..., Value], skip_nan: bool) -> None:
    @_overwriting(original)
    def call(a: ArrayLike, axis: AxisLike = None, *, keepdims: bool = False) -> Value:
        a = asvalue(a)
        a = a if is_inexact(a.dtype) else converted(a, np.dtype(np.float64))
        return _order_statistic(a, asvalue(0.5), axis, "linear", keepdims, skip_nan)


_quantile(np.quantile, 1, skip_nan=False)
_quantile(np.percentile, 100, skip_nan=False)
_median(np.median, skip_nan=False)
_quantile(np.nanquantile, 1, skip_nan=True)
_quantile(np.nanpercentile, 100, skip_nan=True)
_median(np.nanmedian, skip_nan=True)


@implements(np.unique)
def unique(
    ar: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Value | tuple[Value, ...]:
    """The result's length depends on the values, so they must be concrete.

    Each result is taken from its first occurrence.
    """
    a = asvalue(ar)
    _, first, *rest = np.unique(concrete(a), True, True, True, axis, equal_nan=equal_nan)
    values = a.ravel()[first] if axis is None else moveaxis(moveaxis(a, axis, 0)[first], 0, axis)
    extras = select([first, *rest], [return_index, return_inverse, return_counts])
    return (values, *extras) if extras else values


_UNIQUE = np.lib._arraysetops_impl  # NumPy does not export its result types
implements(np.unique_values)(lambda x: unique(x, equal_nan=False))
implements(np.unique_counts)(lambda x: _UNIQUE.UniqueCountsResult(*unique(x, return_counts=True, equal_nan=False)))
implements(np.unique_inverse)(lambda x: _UNIQUE.UniqueInverseResult(*unique(x, return_inverse=True, equal_nan=False)))
implements(np.unique_all)(lambda x: _UNIQUE.UniqueAllResult(*unique(x, True, True, True, equal_nan=False)))
implements(np.union1d)(lambda ar1, ar2: unique(np.append(asvalue(ar1), asvalue(ar2))))
implements(np.sort_complex)(lambda a: np.sort(a).astype(np.sort_complex(np.zeros(0, a.dtype)).dtype))
