"""The densities of multivariate distributions, plain and frozen."""

import math
from collections.abc import Callable

import numpy as np
import scipy.stats as ss
from scipy import special as sp

from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import Array, ArrayLike, Params, Value
from flatgrad.ad.numpy.boundary import to_public
from flatgrad.ad.numpy.functions.linalg import cholesky
from flatgrad.ad.primitives.elementwise import stop_gradient
from flatgrad.ad.primitives.solves import divide_left
from flatgrad.scipy.dispatch import Proxy, overrides_method
from flatgrad.scipy.operands import assume, check, doubles, inexact, trailing
from flatgrad.scipy.stats.methods import Distribution


def _ellipsoid(centre: ArrayLike | None, spread: ArrayLike | None) -> tuple[Value, Value]:
    """The mean vector and the scale matrix. A scalar or a vector as ``spread`` means a diagonal matrix."""
    matrix = doubles(1 if spread is None else spread)
    mean = np.zeros(len(matrix) if matrix.ndim == 2 else 1) if centre is None else doubles(centre).reshape(-1)
    matrix = matrix * np.eye(len(mean)) if matrix.size == 1 else np.diag(matrix) if matrix.ndim == 1 else matrix
    if matrix.shape != (len(mean), len(mean)):
        raise ValueError(
            f"{user_line()}: Dimension mismatch: the matrix has shape {matrix.shape}, the mean {mean.shape}"
        )
    return mean, matrix


def _whitened(x: ArrayLike, centre: ArrayLike | None, spread: ArrayLike | None) -> tuple[Value, Value, int]:
    """The squared Mahalanobis distances, half the logarithm of the determinant, and the dimension."""
    mean, matrix = _ellipsoid(centre, spread)
    points, low = doubles(x), cholesky(matrix)
    points = (points[..., None] if len(mean) == 1 and points.ndim < 2 else points) - mean
    squares = np.sum(divide_left(low, points.reshape(-1, len(mean)).T, lower=True) ** 2, 0)
    return np.squeeze(squares.reshape(points.shape[:-1])), np.sum(np.log(np.diagonal(low))), len(mean)


def _require_regular(centre: ArrayLike | None, spread: ArrayLike | None) -> None:
    """Guard against a singular matrix.

    With ``allow_singular``, SciPy drops eigenvalues below this fraction of the largest.
    """
    w = np.linalg.eigvalsh(stop_gradient(_ellipsoid(centre, spread)[1]))
    assume(w[0] > 1e6 * np.finfo(float).eps * w[-1], "gives a density of scipy.stats a singular matrix")


def _normal(x: ArrayLike, mean: ArrayLike | None = None, cov: ArrayLike = 1, allow_singular: bool = False) -> Value:
    if allow_singular:
        _require_regular(mean, cov)
    squares, log_volume, dim = _whitened(x, mean, cov)
    return -squares / 2 - log_volume - dim / 2 * np.log(2 * np.pi)


def _student(x: ArrayLike, loc: ArrayLike | None = None, shape: ArrayLike = 1, df: ArrayLike = 1) -> Value:
    (squares, log_volume, dim), nu = _whitened(x, loc, shape), doubles(df)
    check(nu > 0, "'df' must be greater than zero.")
    finite = np.where(np.isinf(nu), 1, nu)
    constant = math.lgamma(dim / 2) - sp.betaln(finite / 2, dim / 2) - dim / 2 * np.log(finite * np.pi)
    heavy = constant - (finite + dim) / 2 * np.log1p(squares / finite)
    return np.where(np.isinf(nu), -squares / 2 - dim / 2 * np.log(2 * np.pi), heavy) - log_volume


def _dirichlet(x: ArrayLike, alpha: ArrayLike) -> Value:
    """The components of each point lie along the first axis. The last may be left out."""
    points, a = doubles(x), doubles(alpha)
    if a.ndim != 1 or len(points) not in (len(a), len(a) - 1):
        raise ValueError(f"{user_line()}: x of shape {points.shape} does not fit the parameters of shape {a.shape}")
    check(a > 0, "All parameters must be greater than 0")
    points = points if len(points) == len(a) else np.concatenate([points, 1 - np.sum(points, 0, keepdims=True)])
    check((points >= 0) & (points <= 1), "Each entry in 'x' must lie between zero and one.")
    check(np.abs(np.sum(points, 0) - 1) <= 1e-9, "The input vector 'x' must lie within the normal simplex.")
    check(
        (points > 0) | trailing(a >= 1, points.ndim - 1),
        "Each entry in 'x' must be greater than zero if its alpha is less than one.",
    )
    terms = sp.xlogy(trailing(a, points.ndim - 1) - 1, points)
    return np.squeeze(np.sum(terms, 0) + sp.gammaln(np.sum(a)) - np.sum(sp.gammaln(a)))


def _multinomial(x: ArrayLike, n: ArrayLike, p: ArrayLike) -> Value:
    counts, total, chances = doubles(x), doubles(n), doubles(p)
    rounding = 10 * chances.shape[-1] * np.finfo(inexact(p).dtype).eps
    check(np.abs(np.sum(chances, -1) - 1) <= rounding, "traced probabilities must sum to one")
    with np.errstate(all="ignore"):
        y = sp.gammaln(total + 1) + np.sum(sp.xlogy(counts, chances) - sp.gammaln(counts + 1), -1)
    possible = np.all((counts >= 0) & (counts == np.floor(counts)), -1) & (np.sum(counts, -1) == total)
    return np.where(np.all((chances >= 0) & (chances <= 1), -1) & (total >= 0), np.where(possible, y, -np.inf), np.nan)


def _override(
    dist: Distribution, density: str, formula: Callable[..., Value], freeze: Callable[..., Params], *example: ArrayLike
) -> None:
    """``freeze`` gives the attributes of a frozen distribution, which have the names of the formula's parameters."""
    frozen, names = type(dist(*example)), list(freeze(*example))

    def override(method: str, finish: Callable[[Value], Value]) -> None:
        def plain(self: Distribution, *args: ArrayLike, **kwargs: ArrayLike) -> Array:
            return to_public(finish(formula(*args, **kwargs)))

        vars(plain)["__wrapped__"] = formula  # its signature lists the supported options
        overrides_method(type(dist), method)(plain)
        overrides_method(frozen, method)(lambda self, x: plain(self, x, *(getattr(self, name) for name in names)))

    def construct(self: Distribution, **given: ArrayLike) -> Proxy:
        return Proxy(frozen, **{name: to_public(doubles(x)) for name, x in freeze(**given).items()})

    override(f"log{density}", np.positive)
    override(density, np.exp)
    vars(construct)["__wrapped__"] = freeze
    overrides_method(type(dist), "__call__", ignores="seed")(construct)


def _normal_parts(mean: ArrayLike | None = None, cov: ArrayLike = 1, allow_singular: bool = False) -> Params:
    if allow_singular:
        _require_regular(mean, cov)
    return dict(zip(("mean", "cov"), _ellipsoid(mean, cov), strict=True))


def _student_parts(loc: ArrayLike | None = None, shape: ArrayLike = 1, df: ArrayLike = 1) -> Params:
    return dict(zip(("loc", "shape", "df"), (*_ellipsoid(loc, shape), df), strict=True))


_override(ss.multivariate_normal, "pdf", _normal, _normal_parts)
_override(ss.multivariate_t, "pdf", _student, _student_parts)
_override(ss.dirichlet, "pdf", _dirichlet, lambda alpha: {"alpha": alpha}, [1, 1])
_override(ss.multinomial, "pmf", _multinomial, lambda n, p: {"n": n, "p": p}, 1, [1])
