"""Matrices whose entries are copies of a few given ones."""

from collections.abc import Callable

import numpy as np
import scipy.linalg as sl

from flatgrad.ad.core.types import ArrayLike, Value
from flatgrad.ad.numpy.boundary import to_value
from flatgrad.scipy.linalg.checks import overrides_checked
from flatgrad.scipy.linalg.solves import solve
from flatgrad.scipy.operands import doubles, overrides_values, pick


def rearranged(function: Callable[..., np.ndarray], *operands: ArrayLike) -> Value:
    """Apply a function that only moves entries and inserts zeros. Running it on their indices shows where each goes."""
    values = [to_value(x) for x in operands]
    starts = np.cumsum([1, *(x.size for x in values)])
    numbers = [start + np.arange(x.size).reshape(x.shape) for start, x in zip(starts, values, strict=False)]
    return pick(np.concatenate([np.zeros(1, values[0].dtype), *(x.ravel() for x in values)]), function(*numbers))


@overrides_values(sl.toeplitz)
def toeplitz(c: ArrayLike, r: ArrayLike | None = None) -> Value:
    return rearranged(sl.toeplitz, c, to_value(c).conj() if r is None else r)


@overrides_values(sl.block_diag)
def block_diag(*arrs: ArrayLike) -> Value:
    return rearranged(sl.block_diag, *arrs)


@overrides_checked(sl.solve_toeplitz)
def solve_toeplitz(c_or_cr: ArrayLike | tuple[ArrayLike, ArrayLike], b: ArrayLike) -> Value:
    return solve(doubles(toeplitz(*c_or_cr) if isinstance(c_or_cr, tuple) else toeplitz(c_or_cr)), b)


overrides_values(sl.circulant)(lambda c: rearranged(sl.circulant, c))
overrides_values(sl.hankel)(lambda c, r=None: rearranged(sl.hankel, *([c] if r is None else [c, r])))
