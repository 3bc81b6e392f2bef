"""The non-linear reductions: max, min, prod, argmax and argmin."""

import math

import numpy as np

from flatgrad.ad.core import ArrayType, Primitive, Routine
from flatgrad.ad.core.dtypes import is_half, widened
from flatgrad.ad.core.shapes import keep_axes, reduce_sum, reshaped, shifted, transposed
from flatgrad.ad.core.types import Flags, JvpResult, Shape, Value, Values, VjpResult
from flatgrad.ad.primitives.elementwise import converted, scale
from flatgrad.ad.primitives.scans import is_long


class _Reduction(Primitive):
    total = True

    def infer(self, x: ArrayType, axes: Shape) -> ArrayType:
        return reduce_sum.infer(x, axes)

    def batch(self, args: Values, batched: Flags, axes: Shape) -> Value:
        return self(args[0], axes=shifted(axes))


class Extremum(_Reduction):
    def __init__(self, name: str) -> None:
        self.name = name

    def evaluate(self, x: np.ndarray, axes: Shape) -> np.ndarray:
        return getattr(x, self.name)(axes)

    def _shares(self, x: Value, out: Value, axes: Shape) -> Value:
        """Each element's share of the derivative. Ties share equally."""
        hits = converted(x == keep_axes(out, x.shape, axes), x.dtype)
        with np.errstate(invalid="ignore"):  # a NaN result has no hits, and gets a NaN derivative
            return hits / keep_axes(reduce_sum(hits, axes=axes), x.shape, axes)

    def jvp(self, args: Values, tangents: Values, axes: Shape) -> JvpResult:
        out = self(*args, axes=axes)
        return out, reduce_sum(scale(tangents[0], self._shares(args[0], out, axes)), axes=axes)

    def vjp(self, args: Values, active: Flags, axes: Shape) -> VjpResult:
        (x,), out = args, self(*args, axes=axes)
        return out, lambda g: [scale(keep_axes(g, x.shape, axes), self._shares(x, out, axes))]


class Product(_Reduction):
    name = "prod"

    def evaluate(self, x: np.ndarray, axes: Shape) -> np.ndarray:
        return widened(x).prod(axes).astype(x.dtype) if is_half(x.dtype) else x.prod(axes, x.dtype)

    def jvp(self, args: Values, tangents: Values, axes: Shape) -> JvpResult:
        """The product rule, applied in a pairwise tree. It never divides, so zeros need no special case."""
        out, count = self(*args, axes=axes), math.prod(args[0].shape[axis] for axis in axes)
        if not count:
            return out, None
        order = [*axes, *(axis for axis in range(args[0].ndim) if axis not in axes)]
        x, t = (reshaped(transposed(v, order), (count, *out.shape)) for v in (args[0], tangents[0]))
        while len(x) > 1:
            half = len(x) // 2
            left, right, rest = slice(half), slice(half, 2 * half), slice(2 * half, None)
            t = np.concatenate([scale(t[left], x[right]) + scale(t[right], x[left]), t[rest]])
            x = np.concatenate([x[left] * x[right], x[rest]])
        return out, t[0]


class ArgExtremum(Primitive):
    """The first position of the extremum along the last axis."""

    differentiable = False
    total = True

    def __init__(self, name: str) -> None:
        self.name = name

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return getattr(x, self.name)(-1)

    def infer(self, x: ArrayType) -> ArrayType:
        return ArrayType(x.shape[:-1], np.dtype(np.int64))

    def batch(self, args: Values, batched: Flags) -> Value:
        return self(args[0])

    def is_better_in_parallel(self, *types: ArrayType) -> bool:
        return is_long(types[0]) and types[0].dtype.kind != "c"

    def in_parallel(self, x: Value) -> Value:
        n, best = x.shape[-1], (np.max if self.name == "argmax" else np.min)(x, -1, keepdims=True)
        numbers = np.cumsum(np.where(x[(0,) * (x.ndim - 1)] == 0, 1, 1))  # 1..n, built from x to avoid a large constant
        return np.min(np.where((x == best) | (x != x), numbers, n), -1) - 1

    def routine(self, x: ArrayType) -> Routine | None:
        if x.dtype.kind == "c":
            return None
        return Routine(
            "search.h", self.name, x.dtype, (math.prod(x.shape[:-1]), x.shape[-1]), cost_of_item=8 * x.shape[-1]
        )


reduce_max, reduce_min, reduce_prod = Extremum("max"), Extremum("min"), Product()
argmax, argmin = ArgExtremum("argmax"), ArgExtremum("argmin")
