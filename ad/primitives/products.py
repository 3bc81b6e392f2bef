"""The matrix product."""

import math

import numpy as np

from flatgrad.ad.core import ArrayType, Primitive
from flatgrad.ad.core.dtypes import is_half, widened
from flatgrad.ad.core.elementwise import add_values
from flatgrad.ad.core.shapes import batch_size, reshaped, transposed, with_batch
from flatgrad.ad.core.types import Flags, JvpResult, Value, Values, VjpResult


def swap(x: Value) -> Value:
    """The transpose of each matrix in a stack."""
    return x.T if x.ndim == 2 else transposed(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def adjoint(x: Value) -> Value:
    """The conjugate transpose of each matrix in a stack."""
    return swap(x).conj() if x.dtype.kind == "c" else swap(x)


class MatMul(Primitive):
    """``(..., m, k) @ (..., k, n)``, with the same leading shape and dtype on both sides."""

    name = "matmul"
    total = True

    def evaluate(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.matmul(widened(a), widened(b)).astype(a.dtype) if is_half(a.dtype) else np.matmul(a, b)

    def infer(self, a: ArrayType, b: ArrayType) -> ArrayType:
        return ArrayType((*a.shape[:-1], b.shape[-1]), a.dtype)

    def jvp(self, args: Values, tangents: Values) -> JvpResult:
        (a, b), (ta, tb) = args, tangents
        return self(a, b), add_values(None if ta is None else self(ta, b), None if tb is None else self(a, tb))

    def vjp(self, args: Values, active: Flags) -> VjpResult:
        a, b = (args[0] if active[1] else None), (args[1] if active[0] else None)
        return self(*args), lambda g: [
            None if b is None else self(g, adjoint(b)),
            None if a is None else self(adjoint(a), g),
        ]

    def batch(self, args: Values, batched: Flags) -> Value:
        (a, b), size = args, batch_size(args, batched)
        if not batched[1] and b.ndim == 2:
            return shared_right(a, b)
        if not batched[0] and a.ndim == 2:
            return swap(shared_right(swap(b), swap(a)))
        return self(with_batch(a, batched[0], size), with_batch(b, batched[1], size))


def shared_right(a: Value, b: Value) -> Value:
    """A stack of matrices times one matrix, as a single product."""
    rows = reshaped(a, (math.prod(a.shape[:-1]), a.shape[-1]))
    return reshaped(matmul(rows, b), (*a.shape[:-1], b.shape[-1]))


matmul = MatMul()
