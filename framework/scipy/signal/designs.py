"""Overrides for the filter design functions whose control flow in SciPy depends on the values."""

import numpy as np
import scipy.signal as ss
from scipy.optimize import linear_sum_assignment

from flatgrad.ad.core import ArrayType
from flatgrad.ad.core.types import ArrayLike, Value
from flatgrad.ad.primitives.effects import host_call
from flatgrad.ad.primitives.elementwise import stop_gradient
from flatgrad.scipy.dispatch import refuse_option
from flatgrad.scipy.operands import assume, doubles, inexact, overrides_values, pick


@overrides_values(ss.normalize)
def normalize(b: ArrayLike, a: ArrayLike) -> tuple[Value, Value]:
    """SciPy would drop a traced numerator's leading zeros, and their derivatives with them."""
    top, bottom = np.atleast_1d(inexact(b)), np.atleast_1d(inexact(a))
    if bottom.ndim != 1 or top.ndim > 2 or not (top.size and bottom.size):
        raise ValueError("The denominator must be a vector, and the numerator a vector or a matrix.")
    if isinstance(bottom, np.ndarray):
        bottom = np.trim_zeros(bottom, "f") if bottom.any() else bottom
    if isinstance(top, np.ndarray):
        top = top[..., np.argmax(np.atleast_2d(top).any(0)) :]
    assume(bottom[0] != 0, "gives scipy.signal a denominator that starts with a zero")
    return (top[0] if top.shape[:-1] == (1,) else top) / bottom[0], bottom / bottom[0]


@overrides_values(ss.zpk2tf)
def zpk2tf(z: ArrayLike, p: ArrayLike, k: ArrayLike) -> tuple[Value, Value]:
    """SciPy's result is real if the roots come in conjugate pairs."""
    if np.ndim(z) > 1 or np.size(k) != 1 or inexact(k).dtype.kind == "c":
        refuse_option("signal.zpk2tf", "several rows of zeros, or a complex gain")
    top, bottom = (np.atleast_1d(np.poly(np.atleast_1d(inexact(roots)))) for roots in (z, p))
    for own in (top, bottom):
        rounding = 100 * len(own) * np.finfo(own.dtype).eps * np.max(np.abs(own))
        assume(np.all(np.abs(own.imag) <= rounding), "gives scipy.signal complex roots that are not in conjugate pairs")
    return top.real * np.ravel(k)[0], bottom.real


def _pairing(pairing: str | None, counts: tuple[int, int], z: np.ndarray, p: np.ndarray) -> list[np.ndarray]:
    """For each of SciPy's sections, the places of its two zeros and of its two poles."""
    sections = ss.zpk2sos(z[: counts[0]], p[: counts[1]], 1.0, pairing)
    found = [np.concatenate([np.roots(row) for row in half]) for half in (sections[:, :3], sections[:, 3:])]
    return [linear_sum_assignment(np.abs(own[:, None] - given))[1] for own, given in zip(found, (z, p), strict=True)]


@overrides_values(ss.zpk2sos)
def zpk2sos(z: ArrayLike, p: ArrayLike, k: ArrayLike, pairing: str | None = None) -> Value:
    if pairing == "minimal" or doubles(k).dtype.kind == "c":
        refuse_option("signal.zpk2sos", "pairing='minimal' or a complex gain")
    given = [doubles(roots).reshape(-1) for roots in (z, p)]
    count = max((max(map(len, given)) + 1) // 2, 1)
    padded = [np.pad(roots, (0, 2 * count - len(roots))) for roots in given]
    sizes, places = (len(given[0]), len(given[1])), ArrayType((2 * count,), np.dtype(np.int64))
    orders = host_call(
        *map(stop_gradient, padded), function=lambda *a: _pairing(pairing, sizes, *a), types=(places,) * 2
    )
    pairs = [pick(roots, order).reshape(count, 2) for roots, order in zip(padded, orders, strict=True)]
    top, bottom = (np.stack([np.ones(count), -np.sum(x, 1).real, (x[:, 0] * x[:, 1]).real], 1) for x in pairs)
    return np.concatenate([top * np.where(np.arange(count)[:, None] == 0, doubles(k), 1), bottom], 1)
