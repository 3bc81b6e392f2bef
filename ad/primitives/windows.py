"""Sliding windows along an axis, as a view whose elements overlap."""

import numpy as np

from flatgrad.ad.core import ArrayType
from flatgrad.ad.core.shapes import Linear, transposed
from flatgrad.ad.core.tape import Patch
from flatgrad.ad.core.types import Flags, Value, Values
from flatgrad.ad.primitives.indexing import as_index, scatter, slice_, update

_MAX_TAPS = 16  # up to this window length, the cotangent is added by slices and not by a scatter


class Unfold(Linear):
    """``out[..., i, j, ...] = x[..., starts[i] + offsets[j], ...]``. Both ranges are increasing and non-empty."""

    name = "unfold"
    cheap = view = True

    def evaluate(self, x: np.ndarray, axis: int, starts: range, offsets: range) -> Value:
        windows = np.lib.stride_tricks.sliding_window_view(x, offsets[-1] + 1, axis)
        return np.moveaxis(windows, -1, axis + 1)[as_index((*map(range, x.shape[:axis]), starts, offsets))]

    def infer(self, x: ArrayType, axis: int, starts: range, offsets: range) -> ArrayType:
        return ArrayType((*x.shape[:axis], len(starts), len(offsets), *x.shape[axis + 1 :]), x.dtype)

    def transpose(self, g: Value, x: ArrayType, axis: int, starts: range, offsets: range) -> Patch:
        def by_slices(total: Value, inplace: bool) -> Value:
            for k, offset in enumerate(offsets):
                tap = slice_(g, region=tuple(k if own == axis + 1 else range(n) for own, n in enumerate(g.shape)))
                met = range(starts[0] + offset, starts[-1] + offset + 1, starts.step)
                region = tuple(met if own == axis else range(n) for own, n in enumerate(x.shape))
                total = update(total, tap, region=region, add=True, inplace=inplace or k > 0)
            return total

        def by_indices(total: Value, inplace: bool) -> Value:
            terms = transposed(g, [axis, axis + 1, *range(axis), *range(axis + 2, g.ndim)])
            return scatter(total, terms, np.add.outer(starts, offsets), axes=(axis,), add=True, inplace=inplace)

        return Patch(x, by_slices if len(offsets) <= _MAX_TAPS else by_indices)

    def batch(self, args: Values, batched: Flags, axis: int, **ranges: range) -> Value:
        return self(args[0], axis=axis + 1, **ranges)


unfold = Unfold()
