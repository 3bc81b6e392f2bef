"""``np.linalg`` on traced arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import Shape, Value
from flatgrad.ad.dispatch import implements
from flatgrad.ad.errors import user_line
from flatgrad.ad.primitives import solves
from flatgrad.ad.primitives.effects import in_member, require
from flatgrad.ad.primitives.elementwise import converted
from flatgrad.ad.primitives.shapes import broadcasted, reshaped, transposed
from flatgrad.ad.primitives.solves import diagonal
from flatgrad.ad.values import asvalue


def common_dtype(*values: Value) -> np.dtype:
    """The dtype of the results of ``np.linalg``, which counts every integer as float64."""
    dtypes = [v.dtype if v.dtype.kind in "fc" else np.dtype(np.float64) for v in values]
    for dtype in dtypes:
        if dtype.char not in "fdFD":
            raise TypeError(f"array type {dtype} is unsupported in linalg")
    return np.result_type(*dtypes)


def matrices(a: Any, square: bool = False) -> Value:
    """``a`` as a stack of floating-point or complex matrices."""
    a = asvalue(a)
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        raise np.linalg.LinAlgError(
            f"{user_line()}: expected a {'square ' * square}matrix or a stack of them, found shape {a.shape}"
        )
    return converted(a, common_dtype(a))


def double(a: Value, *others: Value) -> Value:
    """NumPy factorises in double precision, whatever it is given."""
    return converted(a, np.promote_types(common_dtype(a, *others), np.float64))


def require_pivots(factor: Value, message: str) -> None:
    """Raise LinAlgError for a zero on the diagonal."""
    require(diagonal(factor) != 0, lambda member: np.linalg.LinAlgError(message + in_member(member)))


def solved(primitive: Any, a: Value, b: Value, factors: Sequence[Value] = (), **params: bool) -> Value:
    """Apply a solve to one vector ``b``, or to matrices whose stack broadcasts against that of ``a``."""
    n, columns = a.shape[-1], reshaped(b, (*b.shape, 1)) if b.ndim == 1 else b
    if not b.ndim or columns.shape[-2] != n:
        raise ValueError(f"{user_line()}: cannot solve a system of shape {a.shape} for a right side of shape {b.shape}")
    columns = converted(columns, a.dtype)
    if a.ndim == 2 and b.ndim > 2:  # one matrix, with the whole stack as its right-hand sides
        side = transposed(columns, [b.ndim - 2, *range(b.ndim - 2), b.ndim - 1])
        x = primitive(a, reshaped(side, (n, math.prod(side.shape[1:]))), *factors, **params)
        return np.moveaxis(reshaped(x, side.shape), 0, -2)
    stack: Shape = np.broadcast_shapes(a.shape[:-2], columns.shape[:-2])
    a, *factors = (broadcasted(part, stack + part.shape[a.ndim - 2 :]) for part in (a, *factors))
    x = primitive(a, broadcasted(columns, stack + columns.shape[-2:]), *factors, **params)
    return reshaped(x, x.shape[:-1]) if b.ndim == 1 else x


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Value:
    a, b = matrices(a, square=True), asvalue(b)
    wide = double(a, b)
    factors = solves.lu(wide)
    require_pivots(factors[0], "Singular matrix")
    return converted(solved(solves.lu_solve, wide, b, factors, adjoint=False), common_dtype(a, b))


@implements(np.linalg.inv)
def inv(a: Any) -> Value:
    a = matrices(a, square=True)
    return solve(a, np.eye(a.shape[-1], dtype=a.dtype))
