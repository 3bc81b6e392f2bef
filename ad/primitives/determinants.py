"""The determinant and its logarithm.

The determinant's derivatives of every order are valid at singular matrices too.
"""

import numpy as np

from flatgrad.ad.core import ArrayType, Routine
from flatgrad.ad.core.elementwise import add_values
from flatgrad.ad.core.types import Cotangents, Flags, JvpResult, JvpResults, Value, Values, VjpResult, VjpResults
from flatgrad.ad.primitives.elementwise import converted, scale
from flatgrad.ad.primitives.products import swap
from flatgrad.ad.primitives.solves import Stacked, inverse_transpose, small_routine


def _routine(name: str, a: ArrayType) -> Routine | None:
    return small_routine(name, a, scratch=a.dtype.itemsize * max(a.shape[-1], 1) ** 2)


def _products_of_others(s: Value) -> Value:
    """At each position of the last axis, the product of the other elements, without dividing."""
    ones = np.ones_like(s[..., :1])
    before = np.cumprod(np.concatenate([ones, s[..., :-1]], -1), -1)
    return before * np.cumprod(np.concatenate([ones, s[..., :0:-1]], -1), -1)[..., ::-1]


def _cofactors_by_svd(a: Value, direction: Value | None = None) -> Value:
    """The cofactor matrix, or its derivative along ``direction``, from the SVD.

    Cofactors are multiplicative, and those of a diagonal matrix and their derivative are products of its entries. Rows
    and columns are equilibrated first, so that a matrix in mixed units keeps its small singular values.
    """
    finite = np.isfinite(a).all((-2, -1), keepdims=True)
    a, identity, scales = np.where(finite, a, 0), np.eye(a.shape[-1], dtype=bool), []
    for axis in (-1, -2):
        size = np.abs(a).max(axis, keepdims=True)
        scales.append(np.where(size == 0, 1, size))
        a = a / scales[-1]
    u, s, vh = np.linalg.svd(a)
    # Distribute the scale evenly over the singular values, so that no partial product overflows or underflows unless
    # the result does.
    mean = np.exp(np.log(scales[0]).mean(-2, keepdims=True) + np.log(scales[1]).mean(-1, keepdims=True))
    s, units = s * mean[..., 0], mean / scales[0] / scales[1]
    if direction is None:
        middle = identity * _products_of_others(s)[..., None]
    else:
        turned = swap(u).conj() @ (direction * units) @ swap(vh).conj()
        pairs = np.where(identity, 0, _products_of_others(np.where(identity, 1, s[..., None, :])))
        middle = identity * (pairs @ np.diagonal(turned, 0, -2, -1)[..., None]) - pairs * swap(turned)
    sign = (np.linalg.det(u) * np.linalg.det(vh))[..., None, None]
    return np.where(finite, sign * units * (u.conj() @ middle @ vh.conj()), np.nan)


class Cofactors(Stacked):
    """``(a, *directions)``: the cofactor matrix, differentiated once along each direction.

    Its inner product with one more direction is a derivative of the determinant, and so is symmetric in all the
    directions.
    """

    name = "cofactors"

    def evaluate(self, a: np.ndarray, *directions: np.ndarray) -> Value:
        n = a.shape[-1]
        if len(directions) >= n:
            return np.zeros_like(a)
        if len(directions) < 2:
            return _cofactors_by_svd(a, *directions)
        result = np.empty_like(a)
        for i, j in np.ndindex(n, n):
            *minors, last = (np.delete(np.delete(x, i, -2), j, -1) for x in (a, *directions))
            result[..., i, j] = (-1) ** (i + j) * np.sum(self.evaluate(*minors) * last, (-2, -1))
        return result

    def infer(self, a: ArrayType, *directions: ArrayType) -> ArrayType:
        return a

    def _partial(self, args: Values, position: int, change: Value) -> Value:
        return self(*args, change) if position == 0 else self(*args[:position], change, *args[position + 1 :])

    def jvp(self, args: Values, tangents: Values) -> JvpResult:
        total = None
        for position, tangent in enumerate(tangents):
            total = total if tangent is None else add_values(total, self._partial(args, position, tangent))
        return self(*args), total

    def vjp(self, args: Values, active: Flags) -> VjpResult:
        return self(*args), lambda g: [
            self._partial(args, position, g.conj()).conj() if flag else None for position, flag in enumerate(active)
        ]


def _cofactors(a: Value) -> Value:
    """The cofactor matrix. Up to 3 by 3 it uses explicit formulas, which compile to native code."""
    n = a.shape[-1]
    if n < 2:
        return np.ones(a.shape, a.dtype)
    if n == 2:
        return a[..., ::-1, ::-1] * np.array([[1, -1], [-1, 1]], a.dtype)
    if n > 3:
        return cofactors(a)
    one, two = np.array([1, 2, 0]), np.array([2, 0, 1])
    return a[..., one[:, None], one] * a[..., two[:, None], two] - a[..., one[:, None], two] * a[..., two[:, None], one]


class Determinant(Stacked):
    name = "det"
    total = True

    def evaluate(self, a: np.ndarray) -> Value:
        return np.linalg.det(a)

    def infer(self, a: ArrayType) -> ArrayType:
        return ArrayType(a.shape[:-2], a.dtype)

    def routine(self, a: ArrayType) -> Routine | None:
        return _routine(self.name, a)

    def jvp(self, args: Values, tangents: Values) -> JvpResult:
        return self(*args), np.sum(scale(tangents[0], _cofactors(*args)), (-2, -1))

    def vjp(self, args: Values, active: Flags) -> VjpResult:
        return self(*args), lambda g: [scale(g[..., None, None], _cofactors(*args).conj())]


class LogDeterminant(Stacked):
    """``a -> (sign, log |det|)``."""

    name = "slogdet"
    multiple = total = True

    def evaluate(self, a: np.ndarray) -> list[Value]:
        return list(np.linalg.slogdet(a))

    def infer(self, a: ArrayType) -> list[ArrayType]:
        return [ArrayType(a.shape[:-2], dtype) for dtype in (a.dtype, np.finfo(a.dtype).dtype)]

    def routine(self, a: ArrayType) -> Routine | None:
        return _routine(self.name, a)

    def jvp(self, args: Values, tangents: Values) -> JvpResults:
        (sign, size), rate = self(*args), np.sum(scale(tangents[0], inverse_transpose(*args)), (-2, -1))
        return [sign, size], [rate.imag * sign * 1j if sign.dtype.kind == "c" else None, rate.real]

    def vjp(self, args: Values, active: Flags) -> VjpResults:
        sign, size = self(*args)

        def pullback(g: Cotangents) -> list[Value | None]:
            turn = None if g[0] is None or sign.dtype.kind != "c" else (sign.conj() * g[0]).imag * 1j
            rate = add_values(turn, None if g[1] is None else converted(g[1], sign.dtype))
            return [None if rate is None else scale(rate[..., None, None], inverse_transpose(*args).conj())]

        return [sign, size], pullback


cofactors, det, slogdet = Cofactors(), Determinant(), LogDeterminant()
