"""The functions whose result NumPy makes real or complex by its values: ``eig``, ``roots`` and ``np.emath``.

Where the choice may differ between iterations, branches or batch elements, the result is complex.
"""

from collections.abc import Callable

import numpy as np

from flatgrad.ad.core.dispatch import implements
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.history import is_differentiating
from flatgrad.ad.core.types import ArrayLike, Value
from flatgrad.ad.numpy.functions.linalg import matrices
from flatgrad.ad.numpy.observing import leading_zeros, observed, vanishes
from flatgrad.ad.numpy.values import asvalue
from flatgrad.ad.primitives import eigen
from flatgrad.ad.primitives.effects import Guard, in_batch, require
from flatgrad.ad.primitives.elementwise import converted, stop_gradient


def _is_known(condition: Value | np.bool_) -> bool:
    """Whether the condition is known at trace time to hold for every element."""
    return bool(observed(np.all(condition)))


def stays_real(a: Value, w: Value) -> bool:
    return a.dtype.kind != "c" and _is_known(stop_gradient(w).imag == 0)


def _numpy_narrows() -> bool:
    return np.linalg.eigvals(np.eye(1)).dtype.kind == "f"  # NumPy 2.5 does not


@implements(np.linalg.eig)
def eig(a: ArrayLike) -> tuple[Value, Value]:
    matrix = matrices(a, square=True)
    w, v, *_ = eigen.eig(matrix)
    result = np.linalg._linalg.EigResult
    return result(w.real, v.real) if _numpy_narrows() and stays_real(matrix, w) else result(w, v)


@implements(np.linalg.eigvals)
def eigvals(a: ArrayLike) -> Value:
    matrix = matrices(a, square=True)
    w = eigen.eigvals(matrix)
    return w.real if _numpy_narrows() and stays_real(matrix, w) else w


@implements(np.roots)
def roots(p: ArrayLike) -> Value:
    coefficients, line = np.atleast_1d(asvalue(p)), user_line()
    if coefficients.ndim != 1:
        raise ValueError("Input must be a rank-1 array.")
    coefficients = coefficients[leading_zeros(coefficients) :]
    if len(coefficients) < 2:
        return np.zeros(0)

    def error(batch_index: tuple[int, ...]) -> Exception:
        return np.linalg.LinAlgError(
            f"{line}: the leading coefficient is zero{in_batch(batch_index)}, so the number of roots changes here and "
            "they have no derivative; leave that coefficient out"
        )

    require(coefficients[0] != 0, error if is_differentiating() else Guard(error))
    top = -coefficients[None, 1:] / coefficients[0]
    companion = np.concatenate([top, np.eye(top.size - 1, top.size, dtype=top.dtype)])
    w = eigen.eigvals(companion)
    w = np.take_along_axis(w, np.argsort((w == 0).astype(np.int64), stable=True), 0)  # NumPy lists zeros last
    return w.real if stays_real(companion, w) else w


@implements(np.poly)
def poly(seq_of_zeros: ArrayLike) -> Value:
    given = np.atleast_1d(asvalue(seq_of_zeros))
    if given.ndim == 2:
        return _characteristic(matrices(given, square=True))
    if given.ndim != 1:
        raise ValueError("input must be 1d or non-empty square 2d array.")
    if not given.size:
        return asvalue(1.0)
    product = _expanded(given.astype(np.mintypecode(given.dtype.char)))
    is_real = given.dtype.kind == "c" and _is_known(vanishes(np.sort(given) - np.sort(given.conj())))
    return product.real if is_real else product


def _expanded(given: Value) -> Value:
    product = np.ones(1, given.dtype)
    for zero in given:
        product = np.append(product, np.zeros(1, product.dtype)) - zero * np.append(np.zeros(1, product.dtype), product)
    return product


def _characteristic(a: Value) -> Value:
    product = _expanded(eigen.eigvals(a))
    return product if a.dtype.kind == "c" else product.real


def _widened(x: ArrayLike, is_inside: Callable[[Value], Value]) -> Value:
    """``x``, as a complex value unless it is known to lie where the real function is defined."""
    value = asvalue(x)
    if value.dtype.kind == "c" or _is_known(is_inside(stop_gradient(value))):
        return value
    return converted(value, np.result_type(value.dtype, np.complex64))


def _not_negative(x: Value) -> Value:
    return np.logical_not(x < 0)


def _register(function: np.ufunc, is_inside: Callable[[Value], Value]) -> None:
    implements(getattr(np.emath, function.__name__))(lambda x: function(_widened(x, is_inside)))


for _function in (np.sqrt, np.log, np.log2, np.log10):
    _register(_function, _not_negative)
for _inverse in (np.arcsin, np.arccos, np.arctanh):
    _register(_inverse, lambda x: np.logical_not(np.abs(x) > 1))


@implements(np.emath.logn)
def logn(n: ArrayLike, x: ArrayLike) -> Value:
    return np.log(_widened(x, _not_negative)) / np.log(_widened(n, _not_negative))


@implements(np.emath.power)
def power(x: ArrayLike, p: ArrayLike) -> Value:
    base, exponent = _widened(x, _not_negative), asvalue(p)
    is_kept = exponent.dtype.kind in "fc" or _is_known(exponent >= 0)
    return np.power(base, exponent if is_kept else exponent * 1.0)
