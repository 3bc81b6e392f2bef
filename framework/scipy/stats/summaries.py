"""Statistics of samples."""

from collections.abc import Iterator

import numpy as np
import scipy.stats as ss
from scipy import special as sp

from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import Array, ArrayLike, Value
from flatgrad.ad.numpy.boundary import to_user
from flatgrad.scipy.operands import check, covers_values, doubles, inexact
from flatgrad.scipy.twins import covers

Axis = int | None


def _count(x: Value, axis: Axis) -> int:
    return x.size if axis is None else x.shape[axis]


@covers_values(ss.moment)
def moment(a: ArrayLike, order: int = 1, axis: Axis = 0, keepdims: bool = False) -> Value:
    x = inexact(a)
    return np.mean((x - np.mean(x, axis, keepdims=True)) ** order, axis, keepdims=keepdims)


@covers_values(ss.skew)
def skew(a: ArrayLike, axis: Axis = 0, bias: bool = True, keepdims: bool = False) -> Value:
    n, plain = _count(inexact(a), axis), moment(a, 3, axis, keepdims) / moment(a, 2, axis, keepdims) ** 1.5
    return plain if bias or n < 3 else plain * (n * (n - 1)) ** 0.5 / (n - 2)


@covers_values(ss.kurtosis)
def kurtosis(a: ArrayLike, axis: Axis = 0, fisher: bool = True, bias: bool = True, keepdims: bool = False) -> Value:
    n, excess = _count(inexact(a), axis), moment(a, 4, axis, keepdims) / moment(a, 2, axis, keepdims) ** 2 - 3
    excess = excess if bias or n < 4 else ((n + 1) * excess + 6) * (n - 1) / ((n - 2) * (n - 3))
    return excess if fisher else excess + 3


@covers_values(ss.zscore)
def zscore(a: ArrayLike, axis: Axis = 0, ddof: int = 0) -> Value:
    x = inexact(a)
    return (x - np.mean(x, axis, keepdims=True)) / np.std(x, axis, ddof=ddof, keepdims=True)


@covers_values(ss.sem)
def sem(a: ArrayLike, axis: Axis = 0, ddof: int = 1) -> Value:
    return np.std(inexact(a), axis, ddof=ddof) / _count(inexact(a), axis) ** 0.5


@covers_values(ss.gmean)
def gmean(a: ArrayLike, axis: Axis = 0, weights: Value | None = None) -> Value:
    return np.exp(np.average(np.log(inexact(a)), axis, weights))


@covers_values(ss.hmean)
def hmean(a: ArrayLike, axis: Axis = 0, weights: Value | None = None) -> Value:
    x = inexact(a)
    return np.where(np.any(x < 0, axis), np.nan, 1 / np.average(1 / x, axis, weights))


@covers_values(ss.entropy)
def entropy(pk: ArrayLike, qk: ArrayLike | None = None, base: float | None = None, axis: Axis = 0) -> Value:
    given = np.broadcast_arrays(*map(inexact, [pk] if qk is None else [pk, qk]))
    shares = [x / np.sum(x, axis, keepdims=True) for x in given]
    total = np.sum((sp.entr if qk is None else sp.rel_entr)(*shares), axis)
    return total if base is None else total / np.log(base)


class Correlation:
    """SciPy's result: a tuple of ``fields``, which has them and the ``others`` as attributes."""

    def __init__(self, fields: dict[str, Value], **others: Value) -> None:
        vars(self).update({name: to_user(value) for name, value in {**fields, **others}.items()})
        self._items = [getattr(self, name) for name in fields]

    def __iter__(self) -> Iterator[Array]:
        return iter(self._items)

    def __getitem__(self, index: int) -> Array:
        return self._items[index]

    def __len__(self) -> int:
        return len(self._items)


def _pair(x: ArrayLike, y: ArrayLike) -> tuple[Value, Value]:
    first, second = doubles(x), doubles(y)
    if first.ndim != 1 or first.shape != second.shape or len(first) < 3:
        raise ValueError(f"{user_line()}: traced samples are two vectors of one length, at least 3")
    return first, second


def _correlation(x: Value, y: Value) -> tuple[Value, Value]:
    """The coefficient, and its two-sided p-value."""
    dx, dy, half = x - x.mean(), y - y.mean(), len(x) / 2 - 1
    r = dx @ dy / np.sqrt((dx @ dx) * (dy @ dy))
    r = np.where(np.abs(r) > 1, np.sign(r), r)
    return r, 2 * sp.betainc(half, half, (1 - np.abs(r)) / 2)


@covers(ss.pearsonr)
def pearsonr(x: ArrayLike, y: ArrayLike) -> Correlation:
    r, p = _correlation(*_pair(x, y))
    return Correlation({"statistic": r, "pvalue": p}, correlation=r)


@covers(ss.linregress)
def linregress(x: ArrayLike, y: ArrayLike) -> Correlation:
    u, v = _pair(x, y)
    check(u.max() != u.min(), "Cannot calculate a linear regression if all x values are identical")
    (r, p), slope = _correlation(u, v), np.mean((u - u.mean()) * (v - v.mean())) / u.var()
    error = np.sqrt((1 - r * r) * v.var() / u.var() / (len(u) - 2))
    fields = {"slope": slope, "intercept": v.mean() - slope * u.mean(), "rvalue": r, "pvalue": p, "stderr": error}
    return Correlation(fields, intercept_stderr=error * np.sqrt(np.mean(u * u)))
