"""``np.poly1d`` and ``np.matrix`` of traced values, whose own constructors would need the numbers."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from flatgrad.ad.core.types import Array, DTypeLike
from flatgrad.ad.numpy.functions.creation import asarray
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.numpy.observing import leading_zeros
from flatgrad.ad.numpy.values import asvalue
from flatgrad.ad.python.calls.arrays import unless
from flatgrad.ad.python.memory.exposure import exposed
from flatgrad.ad.python.memory.mutation import is_traced_data
from flatgrad.ad.scipy.sparse.matrix import DenseMatrix, as_array, as_matrix


def _is_polynomial(x: object) -> bool:
    return isinstance(x, TracedPoly1d | np.poly1d)


def _coefficients(x: Any) -> Array:
    return np.atleast_1d(asarray(x.coeffs if _is_polynomial(x) else x))


def _operator(function: Callable[[Array, Array], Array], reflected: bool = False) -> Callable[..., "TracedPoly1d"]:
    return lambda *pair: TracedPoly1d(function(*map(_coefficients, pair[:: -1 if reflected else 1])))


class TracedPoly1d:
    """A ``np.poly1d`` with traced coefficients. Leading zeros are kept if they may have derivatives."""

    _wraps_arrays = True

    def __init__(self, coeffs: Array) -> None:
        count = leading_zeros(asvalue(coeffs)[:-1])
        self.data = coeffs[count:] if count else coeffs

    coeffs = coefficients = coef = c = property(lambda self: self.data)
    order = o = property(len)
    roots = r = property(lambda self: np.roots(self.data))

    def __len__(self) -> int:
        return len(self.data) - 1

    def __iter__(self) -> object:
        return iter(self.data)

    def __getitem__(self, power: int) -> Array | float:
        return self.data[len(self) - power] if 0 <= operator.index(power) <= len(self) else 0.0

    def __call__(self, x: Any) -> Any:
        if _is_polynomial(x):
            return functools.reduce(lambda y, c: y * x + c, self.data, TracedPoly1d(_coefficients(0)))
        return np.polyval(self.data, asarray(x))

    def deriv(self, m: int = 1) -> "TracedPoly1d":
        return TracedPoly1d(np.polyder(self.data, m) if m <= len(self) else np.zeros(1, like=self.data))

    def integ(self, m: int = 1, k: float = 0) -> "TracedPoly1d":
        return TracedPoly1d(np.polyint(self.data, m, k))

    def __neg__(self) -> "TracedPoly1d":
        return TracedPoly1d(-self.data)

    def __pow__(self, n: int) -> "TracedPoly1d":
        if int(n) != n or n < 0:
            raise ValueError("Power to non-negative integers only.")
        return functools.reduce(operator.mul, [self] * int(n), TracedPoly1d(_coefficients(1)))

    def __truediv__(self, other: Any) -> Any:
        is_number = not _is_polynomial(other) and not np.ndim(other)
        return TracedPoly1d(self.data / other) if is_number else _of_polynomials(np.polydiv, 2, self, other)

    __add__ = __radd__ = _operator(np.polyadd)
    __sub__, __rsub__ = _operator(np.polysub), _operator(np.polysub, True)
    __mul__ = __rmul__ = _operator(np.convolve)
    __array_ufunc__ = None


def _is_traced(x: object, *_: object, **__: object) -> bool:
    return is_traced_data(exposed(x))


@unless(np.poly1d, _is_traced)
def _poly1d(c_or_r: object, r: bool = False, variable: str | None = None) -> TracedPoly1d:
    given = _coefficients(exposed(c_or_r))
    if given.ndim > 1:
        raise ValueError("Polynomial must be 1d only.")
    return TracedPoly1d(np.poly(given) if r else given[:])


def _of_polynomials(function: Callable[..., Any], count: int, *args: object, **kwargs: object) -> object:
    """Call a function such as ``np.polyadd``, whose first ``count`` arguments and results are polynomials."""
    result = function(*map(_coefficients, exposed(args[:count])), *args[count:], **kwargs)
    return tuple(map(TracedPoly1d, result)) if type(result) is tuple else TracedPoly1d(result)


def _has_traced_polynomial(*args: object, **_: object) -> bool:
    return any(map(_is_polynomial, args)) and (TracedPoly1d in map(type, args) or _is_traced(args))


for _name, _count in {"polyadd": 2, "polysub": 2, "polymul": 2, "polydiv": 2, "polyder": 1, "polyint": 1}.items():
    unless(getattr(np, _name), _has_traced_polynomial)(functools.partial(_of_polynomials, getattr(np, _name), _count))


@unless(np.polynomial.polyutils.trimseq, lambda seq: type(seq) is TracedArray and seq.ndim == 1)
def _trimmed_series(seq: Array) -> Array:
    """Trim trailing zeros. Everything in ``np.polynomial`` calls this on its operands and its result."""
    count = leading_zeros(asvalue(seq)[:0:-1])
    return seq[:-count] if count else seq


def _matrix(data: object, dtype: DTypeLike | None = None, copy: bool = False) -> DenseMatrix | np.matrix:
    array = asarray(as_array(exposed(data)), dtype)
    return as_matrix(array.copy() if copy else array)


unless(np.matrix, _is_traced)(lambda data, dtype=None, copy=True: _matrix(data, dtype, copy))
unless(np.asmatrix, _is_traced)(_matrix)
