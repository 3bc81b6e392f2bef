"""``np.poly1d`` and ``np.matrix`` of traced values, whose own constructors would need the numbers."""

import operator
from collections.abc import Callable

import numpy as np

from flatgrad.ad.core.types import Array, ArrayLike, DTypeLike
from flatgrad.ad.numpy.functions.creation import asarray
from flatgrad.ad.python.calls.arrays import unless
from flatgrad.ad.python.memory.exposure import exposed
from flatgrad.ad.python.memory.mutation import is_traced_data
from flatgrad.ad.scipy.sparse.matrix import DenseMatrix, as_array, as_matrix


def _coefficients(x: object) -> Array:
    return np.atleast_1d(asarray(x.coeffs if isinstance(x, TracedPoly1d | np.poly1d) else x))


def _operator(function: Callable[[Array, Array], Array], reflected: bool = False) -> Callable[..., "TracedPoly1d"]:
    return lambda *pair: TracedPoly1d(function(*map(_coefficients, pair[:: -1 if reflected else 1])))


class TracedPoly1d:
    """Leading coefficients that happen to be zero are kept, since they have derivatives."""

    _wraps_arrays = True

    def __init__(self, coeffs: Array) -> None:
        self.data = coeffs

    coeffs = coefficients = coef = c = property(lambda self: self.data)
    order = o = property(len)
    roots = r = property(lambda self: np.roots(self.data))

    def __len__(self) -> int:
        return len(self.data) - 1

    def __iter__(self) -> object:
        return iter(self.data)

    def __getitem__(self, power: int) -> Array | float:
        return self.data[len(self) - power] if 0 <= operator.index(power) <= len(self) else 0.0

    def __call__(self, x: ArrayLike) -> Array:
        return np.polyval(self.data, asarray(x))

    def deriv(self, m: int = 1) -> "TracedPoly1d":
        return TracedPoly1d(np.polyder(self.data, m) if m <= len(self) else np.zeros(1, like=self.data))

    def integ(self, m: int = 1, k: float = 0) -> "TracedPoly1d":
        return TracedPoly1d(np.polyint(self.data, m, k))

    def __neg__(self) -> "TracedPoly1d":
        return TracedPoly1d(-self.data)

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


def _matrix(data: object, dtype: DTypeLike | None = None, copy: bool = False) -> DenseMatrix | np.matrix:
    array = asarray(as_array(exposed(data)), dtype)
    return as_matrix(array.copy() if copy else array)


unless(np.matrix, _is_traced)(lambda data, dtype=None, copy=True: _matrix(data, dtype, copy))
unless(np.asmatrix, _is_traced)(_matrix)
