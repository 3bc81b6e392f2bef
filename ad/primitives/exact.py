"""Primitives that reproduce the results of Python's ``math`` to the last bit. Their operands are float64."""

import math

import numpy as np

from flatgrad.ad.core import ArrayType, Primitive, Routine
from flatgrad.ad.core.shapes import reduce_sum
from flatgrad.ad.core.types import Flags, JvpResults, Value, Values
from flatgrad.ad.primitives.elementwise import Elementwise

OVERFLOW, OPPOSITE_INFINITIES = 1, 2
_MAX_PARTIALS = 2100  # partial sums do not overlap, and float64 spans fewer bits than this


class ExactSum(Primitive):
    """``math.fsum`` along the last axis, and a status: 0, or the reason why Python raises."""

    name = "fsum"
    multiple = total = True

    def evaluate(self, x: np.ndarray) -> list[Value]:
        sums, status = np.full(x.shape[:-1], np.nan), np.zeros(x.shape[:-1], np.int64)
        for row in np.ndindex(sums.shape):
            try:
                sums[row] = math.fsum(x[row].tolist())
            except OverflowError:
                status[row] = OVERFLOW
            except ValueError:
                status[row] = OPPOSITE_INFINITIES
        return [sums[()], status[()]]

    def infer(self, x: ArrayType) -> list[ArrayType]:
        return [ArrayType(x.shape[:-1], x.dtype), ArrayType(x.shape[:-1], np.dtype(np.int64))]

    def jvp(self, args: Values, tangents: Values) -> JvpResults:
        return self(*args), [reduce_sum(tangents[0], axes=(args[0].ndim - 1,)), None]

    def batch(self, args: Values, batched: Flags) -> list[Value]:
        return self(*args)

    def routine(self, x: ArrayType) -> Routine:
        *rows, n = x.shape
        return Routine("fsum.h", self.name, x.dtype, (math.prod(rows), n), 8 * min(n + 1, _MAX_PARTIALS), 16 * n)


def _split(x: Value) -> tuple[Value, Value]:
    """Veltkamp's split: two numbers of 26 bits whose sum is ``x``."""
    large = x * (2.0**27 + 1)
    high = large - (large - x)
    return high, x - high


def _product_error(a: Value, b: Value) -> Value:
    """The rounding error of ``a * b``, by Dekker's method.

    It is exact unless the product is near overflow or underflow.
    """
    (p, q), (r, s) = _split(a), _split(b)
    return p * r - a * b + p * s + q * r + q * s


exact_sum = ExactSum()
product_error = Elementwise(_product_error, name="product_error", f="fma{f}({0}, {1}, -({0} * {1}))")
# The last bit of a logarithm decides on which side of a whole number math.log(243, 3) lies.
rounded_log = Elementwise(
    lambda x: np.log(x), lambda _, x: 1 / x, name="rounded_log", cost=12, f="fg_rounded_log_{t}({0})"
)
