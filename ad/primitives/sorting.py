"""The positions that sort an array, and those at which values would enter a sorted one."""

import math

import numpy as np

from flatgrad.ad.core import ArrayType, Primitive, Routine
from flatgrad.ad.core.types import Flags, Value, Values

_POSITION = np.dtype(np.int64)
_LONG = 4096  # the length of a row beyond which NumPy's vectorised sort repays a call back to the host


class ArgSort(Primitive):
    """Stable, along the last axis, with NaN last."""

    name = "argsort"
    differentiable = False
    total = True

    def evaluate(self, x: Value) -> Value:
        if x.shape[-1] > _LONG and x.dtype.kind == "f":
            order = np.argsort(x)
            ordered = np.take_along_axis(x, order, -1)
            if (ordered[..., :-1] < ordered[..., 1:]).all():  # without ties, every sort is stable
                return order
        return np.argsort(x, kind="stable")

    def infer(self, x: ArrayType) -> ArrayType:
        return ArrayType(x.shape, _POSITION)

    def batch(self, args: Values, batched: Flags) -> Value:
        return self(*args)

    def routine(self, x: ArrayType) -> Routine | None:
        *rows, n = x.shape
        if x.dtype.kind == "c" or n > _LONG:
            return None
        return Routine("sort.h", self.name, x.dtype, (math.prod(rows), n), _POSITION.itemsize * max(n, 1), 100 * n)


class SearchSorted(Primitive):
    """``(table, x)``: a sorted vector, and values of its dtype in any shape."""

    name = "searchsorted"
    differentiable = False
    total = True

    def evaluate(self, table: Value, x: Value, right: bool) -> Value:
        return np.searchsorted(table, x, "right" if right else "left")

    def infer(self, table: ArrayType, x: ArrayType, right: bool) -> ArrayType:
        return ArrayType(x.shape, _POSITION)

    def batch(self, args: Values, batched: Flags, right: bool) -> Value:
        return NotImplemented if batched[0] else self(*args, right=right)

    def routine(self, table: ArrayType, x: ArrayType, right: bool) -> Routine | None:
        if x.dtype.kind == "c":
            return None
        return Routine("sort.h", self.name, x.dtype, (table.size, x.size, int(right)))


argsort, searchsorted = ArgSort(), SearchSorted()
