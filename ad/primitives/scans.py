"""Prefix scans along the last axis. The tangent of each obeys a linear recurrence, so no rule divides by an element."""

import functools
import math
from collections.abc import Callable
from typing import cast

import numpy as np

from flatgrad.ad.core import ArrayType, Routine
from flatgrad.ad.core.dtypes import widened
from flatgrad.ad.core.elementwise import add_values
from flatgrad.ad.core.shapes import broadcasted
from flatgrad.ad.core.types import Flags, JvpResult, Value, Values, VjpResult
from flatgrad.ad.primitives.control.loop import TRUE, Iteration, counter, run_loop
from flatgrad.ad.primitives.control.mapping import run_map
from flatgrad.ad.primitives.elementwise import converted, has_arithmetic, identity, scale, where
from flatgrad.ad.primitives.indexing import gather, scatter
from flatgrad.ad.primitives.solves import Stacked

_MAX_PER_THREAD, _GROUP = 256, 8  # elements
Weights = Callable[[Value, Value], tuple[Value, Value]]


def _routine(name: str, x: ArrayType) -> Routine | None:
    *rows, n = x.shape
    return None if x.dtype.kind == "c" else Routine("scan.h", name, x.dtype, (math.prod(rows), n), cost_of_item=8 * n)


def is_long(x: ArrayType) -> bool:
    """Whether a single GPU thread would be slow on this array, and kernels can compute in its dtype."""
    return x.size > _MAX_PER_THREAD and has_arithmetic(x.dtype)


def _parallel_scan(join: Callable[[Values, Values], Values], xs: Values, neutral: Values, lag: int = 0) -> Values:
    """A parallel prefix scan of the associative ``join``, whose identity is ``neutral``. ``lag=1`` makes it exclusive.

    Each element scans its own short group, and joins that to the recursively scanned totals of the earlier groups.
    """
    *rows, n = xs[0].shape
    size, groups = min(n, _GROUP), -(-n // _GROUP)
    if spare := groups * size - n:
        xs = [np.concatenate([x, broadcasted(b, (*rows, spare))], -1) for x, b in zip(xs, neutral, strict=True)]
    columns, so_far = [[x[..., k::size] for x in xs] for k in range(size)], neutral
    for k in reversed(range(size)):
        is_before = np.arange(size) >= k + lag
        so_far = join([where(is_before, x[..., None], b) for x, b in zip(columns[k], neutral, strict=True)], so_far)
    if groups > 1:
        so_far = join([y[..., None] for y in _parallel_scan(join, functools.reduce(join, columns), neutral, 1)], so_far)
    return [y.reshape(*rows, groups * size)[..., :n] for y in so_far]


def _running_product(row: Value) -> Values:
    def iteration(i: Value, carry: Values, _: Values) -> Iteration:
        product = carry[0] * gather(row, i + 1, axes=(0,))
        return TRUE, [product, scatter(carry[1], product, i + 1, axes=(0,), add=False)], []

    return run_loop(iteration, counter(row.size - 1), [row[0], row]).carry[1:]


def _delayed(x: Value, first: float) -> Value:
    """Shift each row right by one, and put ``first`` at the start."""
    return np.concatenate([np.full(x[..., :1].shape, first, x.dtype), x[..., :-1]], -1)


def _backwards(a: Value, g: Value) -> Value:
    """The transpose of ``b -> recurrence(a, b)``."""
    return recurrence(_delayed(a[..., ::-1].conj(), 0), g[..., ::-1])[..., ::-1]


class LinearRecurrence(Stacked):
    """``(a, b) -> y`` with ``y[i] = a[i] * y[i - 1] + b[i]``, from a start of zero. Zero times anything is zero."""

    name = "recurrence"
    total = True

    def evaluate(self, a: Value, b: Value) -> np.ndarray:
        """Odd-even reduction: composing adjacent steps halves the length, so the total work is linear."""
        y = cast(np.ndarray, b).copy()
        if b.shape[-1] > 1:
            odd, even = np.s_[..., 1::2], np.s_[..., :-1:2]
            with np.errstate(all="ignore"):
                y[odd] = self.evaluate(scale(a[odd], a[even]), scale(a[odd], b[even]) + b[odd])
                y[..., 2::2] += scale(a[..., 2::2], y[..., 1:-1:2])
        return y

    def infer(self, a: ArrayType, b: ArrayType) -> ArrayType:
        return b

    def routine(self, a: ArrayType, b: ArrayType) -> Routine | None:
        return _routine(self.name, b)

    def is_better_in_parallel(self, *types: ArrayType) -> bool:
        return is_long(types[1])

    def in_parallel(self, a: Value, b: Value) -> Value:
        def join(first: Values, second: Values) -> Values:
            return [scale(second[0], first[0]), scale(second[0], first[1]) + second[1]]

        return _parallel_scan(join, [a, b], [b.dtype.type(1), b.dtype.type(0)])[1]

    def jvp(self, args: Values, tangents: Values) -> JvpResult:
        y, (da, db) = self(*args), tangents
        return y, self(args[0], add_values(db, None if da is None else scale(da, _delayed(y, 0))))

    def vjp(self, args: Values, active: Flags) -> VjpResult:
        y = self(*args)

        def pullback(g: Value) -> list[Value | None]:
            gb = _backwards(args[0], g)
            return [scale(gb, _delayed(y, 0).conj()) if active[0] else None, gb]

        return y, pullback


class Running(Stacked):
    """``ufunc.accumulate``. ``weights(x, y)`` gives the derivatives of ``y[i]`` by ``y[i - 1]`` and by ``x[i]``;
    without them it is the sum."""

    total = True

    def __init__(self, ufunc: np.ufunc, weights: Weights | None = None, compiled: bool = True) -> None:
        self.name, self.ufunc, self.weights, self.compiled = f"running_{ufunc.__name__}", ufunc, weights, compiled

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        wide = widened(x)
        return self.ufunc.accumulate(wide, -1, wide.dtype).astype(x.dtype, copy=False)

    def infer(self, x: ArrayType) -> ArrayType:
        return x

    def routine(self, x: ArrayType) -> Routine | None:
        return _routine(self.name, x) if self.compiled else None

    def is_better_in_parallel(self, *types: ArrayType) -> bool:
        return is_long(types[0]) and (types[0].dtype.kind != "c" or self.ufunc in (np.add, np.multiply))

    def in_parallel(self, x: Value) -> Value:
        if self.ufunc is np.multiply:  # a group's product may overflow where no running product does
            rows = x.reshape(-1, x.shape[-1])
            return run_map(_running_product, [rows], len(rows))[0].reshape(x.shape)
        neutral = identity(self.ufunc, x.dtype)
        neutral = -neutral if self.ufunc is np.add and x.dtype.kind in "fc" else neutral  # -0.0 keeps a zero's sign
        return _parallel_scan(lambda a, b: [self.ufunc(*a, *b)], [x], [neutral])[0]

    def jvp(self, args: Values, tangents: Values) -> JvpResult:
        y = self(*args)
        if self.weights is None:
            return y, self(*tangents)
        with np.errstate(all="ignore"):
            carried, entering = self.weights(args[0], y)
        return y, recurrence(carried, scale(tangents[0], entering))

    def vjp(self, args: Values, active: Flags) -> VjpResult:
        y, weights = self(*args), self.weights
        if weights is None:
            return y, lambda g: [self(g[..., ::-1])[..., ::-1]]

        def pullback(g: Value) -> list[Value]:
            carried, entering = weights(args[0], y)
            return [scale(_backwards(carried, g), entering.conj())]

        return y, pullback


def _tie_weights(x: Value, y: Value) -> tuple[Value, Value]:
    """The weights of a running maximum or minimum: the elements that equal it share its derivative equally."""
    hits = converted(x == y, x.dtype)
    entering = hits / recurrence(converted(y == _delayed(y, np.nan), x.dtype), hits)
    return 1 - entering, entering


def _exponential_weights(x: Value, y: Value) -> tuple[Value, Value]:
    before = _delayed(y, -np.inf)
    carried, entering = (np.where(np.isinf(y), converted(v == y, x.dtype), np.exp(v - y)) for v in (before, x))
    return carried / (carried + entering), entering / (carried + entering)


recurrence = LinearRecurrence()
RUNNING: dict[np.ufunc, "Running"] = {
    np.add: Running(np.add),
    np.multiply: Running(np.multiply, lambda x, y: (x, _delayed(y, 1))),
    np.maximum: Running(np.maximum, _tie_weights),
    np.minimum: Running(np.minimum, _tie_weights),
    np.logaddexp: Running(np.logaddexp, _exponential_weights, compiled=False),
}
