"""NumPy's polynomials and matrices, which are reached where they are called."""

import numpy as np
from numpy import polynomial

from .table import Row

T = np.linspace(-1, 1, 7)


def poly1d(sp, p, x):
    f = np.poly1d(p)
    g = 2 * f * f.deriv() - np.poly1d(x, r=True) + np.poly1d([1.0, 2.0])
    return f(x), g.coeffs, g.integ()(0.5), f[1], np.polyval(f, x), np.poly1d([1, 2, 3])(x)


def series(sp, c, x):
    values = (
        polynomial.chebyshev.chebval(T, c),
        polynomial.legendre.legval(x, c),
        polynomial.polynomial.polyval(x, [1, 2]),
    )
    fit = polynomial.polynomial.polyfit(T, np.sin(c[0] * T), 2)
    return values, fit, polynomial.hermite.hermvander(x, 2), polynomial.chebyshev.chebder(c)


def matrix(sp, a):
    m = np.matrix([[a[0], 1], [2, a[1]]])
    return np.asarray((m * m.T).I[0] * np.asmatrix(a).T)


def fits(sp, x, y):
    covariances = np.polyfit(x + T, y, 2, cov=True), np.polyfit(T, y[:, 0], 1, w=x, cov="unscaled")
    return covariances, np.polyfit(x + T, y, 2, full=True)[:4], polynomial.polynomial.polyval2d(x, T, y[:2])


def strided(sp, x):
    wide = x.astype(np.complex128)
    return np.lib.stride_tricks.as_strided(wide, (2, 3), (32, 16)), np.apply_over_axes(np.sum, np.outer(x, x), [0])


ROWS = [
    Row("fits", fits, (7,), (7, 2)),
    Row("strided", strided, (5,)),
    Row("poly1d", poly1d, (3,), (2,)),
    Row("series", series, (3,), (2,)),
    Row("matrix", matrix, (2,)),
]
