"""argsort and searchsorted."""

import math
from collections.abc import Callable

import numpy as np

from flatgrad.ad.core import ArrayType, Primitive, Routine
from flatgrad.ad.core.types import Flags, Value, Values
from flatgrad.ad.primitives.elementwise import Elementwise, has_arithmetic, where
from flatgrad.ad.primitives.indexing import gather

_POSITION = np.dtype(np.int64)
_LONG = 4096  # above this row length, NumPy's unstable SIMD sort plus a fix-up of ties is faster
_LONGEST = 2**19  # above this, NumPy's sort is faster than a sorting network
_FEW = 32  # the most queries for which a single GPU thread is enough


class ArgSort(Primitive):
    """Stable, along the last axis, with NaN last."""

    name = "argsort"
    differentiable = False
    total = True

    def evaluate(self, x: np.ndarray) -> Value:
        if not _LONG < (n := x.shape[-1]) < 2**31 or x.dtype.kind not in "fiu" or x.dtype.itemsize < 4:
            return np.argsort(x, kind="stable")
        order = np.argsort(x)
        ordered = np.take_along_axis(x, order, -1)
        rises = (ordered[..., :-1] != ordered[..., 1:]) & (ordered[..., :-1] == ordered[..., :-1])
        if rises.all():  # without ties, every sort is stable
            return order
        order[..., 1:] += n * np.cumsum(rises, -1)
        return np.sort(order) % n

    def infer(self, x: ArrayType) -> ArrayType:
        return ArrayType(x.shape, _POSITION)

    def batch(self, args: Values, batched: Flags) -> Value:
        return self(*args)

    def routine(self, x: ArrayType) -> Routine | None:
        *rows, n = x.shape
        if x.dtype.kind == "c" or n > _LONGEST:
            return None
        scratch = _POSITION.itemsize << (n - 1).bit_length()
        return Routine("sort.h", self.name, x.dtype, (math.prod(rows), n), scratch, 50 * n)


def bisected(table: Value, count: Value | int, is_passed: Callable[[Value], Value]) -> Value:
    """Branch-free binary search: how many of the first ``count`` entries satisfy ``is_passed``.

    Every query takes the same steps.
    """
    found: Value = np.zeros((), _POSITION)[()]
    for power in reversed(range(table.size.bit_length())):
        probe = found + 2**power
        entry = gather(table, np.minimum(probe, table.size) - 1, axes=(0,))
        found = where((probe <= count) & is_passed(entry), probe, found)
    return found


class SearchSorted(Primitive):
    """``(table, x)``: a sorted vector, and values of its dtype in any shape."""

    name = "searchsorted"
    differentiable = False
    total = True

    def evaluate(self, table: np.ndarray, x: np.ndarray, right: bool) -> Value:
        return np.searchsorted(table, x, "right" if right else "left")

    def infer(self, table: ArrayType, x: ArrayType, right: bool) -> ArrayType:
        return ArrayType(x.shape, _POSITION)

    def batch(self, args: Values, batched: Flags, right: bool) -> Value:
        return NotImplemented if batched[0] else self(*args, right=right)

    def is_better_in_parallel(self, *types: ArrayType) -> bool:
        table, x = types
        return table.size > 0 and x.size > _FEW and has_arithmetic(x.dtype) and x.dtype.kind != "c"

    def in_parallel(self, table: Value, x: Value, right: bool) -> Value:
        def is_before(a: Value, b: Value) -> Value:
            return (a < b) | ((b != b) & (a == a))

        return bisected(table, table.size, lambda entry: ~is_before(x, entry) if right else is_before(entry, x))

    def routine(self, table: ArrayType, x: ArrayType, right: bool) -> Routine | None:
        if x.dtype.kind == "c":
            return None
        return Routine("sort.h", self.name, x.dtype, (table.size, x.size, int(right)))


argsort, searchsorted = ArgSort(), SearchSorted()
# An identity that marks an operand of a search or comparison across which the caller's result is continuous, so that an
# ODE solver sees a kink there and not a jump. That holds for an unmarked table only if it is strictly increasing.
seamless = Elementwise(lambda x: x, 1, name="seamless", fiubc="{0}")
