"""Continuous distributions as smooth functions of uniform, normal and gamma draws, so they have derivatives."""

import numpy as np

from flatgrad.ad import asarray
from flatgrad.ad.core.types import Array, ArrayLike, DTypeLike, Key, Shape, ShapeLike
from flatgrad.ad.numpy import random
from flatgrad.ad.numpy.boundary import on_any_device
from flatgrad.ad.numpy.exponentials import softmax
from flatgrad.ad.numpy.functions.shapes import as_shape
from flatgrad.ad.transforms.debug import check
from flatgrad.random.rejection import gamma


def broadcast(shape: ShapeLike | None, **parameters: ArrayLike) -> list[Array]:
    """Each parameter in float64 and in the draw's shape, which by default is the one that they have together."""
    arrays = {name: asarray(value).astype(np.float64) for name, value in parameters.items()}
    sizes = np.broadcast_shapes(*(x.shape for x in arrays.values())) if shape is None else as_shape(shape)
    for name, array in arrays.items():
        random.require_fits(name, array, sizes)
    return [np.broadcast_to(array, sizes) for array in arrays.values()]


def open_uniform(key: Key, shape: Shape) -> Array:
    """Never 0 or 1."""
    return random.uniform(key, shape) + 2.0**-53


@on_any_device
def exponential(key: Key, shape: ShapeLike = (), dtype: DTypeLike = float) -> Array:
    """Draws of density ``exp(-x)``. Multiply them by the mean that you want.

    >>> exponential(random.key(0), (2,))
    array([0.87118088, 1.53110996])
    """
    return (-np.log(open_uniform(key, as_shape(shape)))).astype(random.float_dtype(dtype))


def _log_gamma(key: Key, a: Array, name: str) -> Array:
    """The logs of gamma draws, which for a small ``a`` would underflow."""
    check((a > 0) & (a < np.inf), f"{name} must be positive and finite, not {{}}", a)
    first, second = random.split(key)
    return np.log(gamma(first, a + 1)) - exponential(second, a.shape) / a


@on_any_device
def beta(key: Key, a: ArrayLike, b: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = float) -> Array:
    """Draws of density proportional to ``x**(a - 1) * (1 - x)**(b - 1)``, differentiable in ``a`` and ``b``, which
    broadcast to ``shape`` or else give it.

    >>> beta(random.key(0), [1.0, 2.0], 3.0).shape
    (2,)
    """
    logs = _log_gamma(key, np.stack(broadcast(shape, a=a, b=b)), "each of a and b")
    return np.exp(-np.logaddexp(0, logs[1] - logs[0])).astype(random.float_dtype(dtype))


@on_any_device
def dirichlet(key: Key, alpha: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = float) -> Array:
    """Vectors that sum to 1, of shape ``(*shape, n)`` for concentrations ``alpha`` of shape ``(..., n)``. They are
    differentiable in ``alpha``, whose other axes broadcast to ``shape`` or else give it.

    >>> dirichlet(random.key(0), [1.0, 2.0, 3.0], (5,)).shape
    (5, 3)
    """
    alpha = asarray(alpha)
    if not alpha.ndim or not alpha.shape[-1]:
        raise ValueError(f"alpha needs a last axis with a number for each class, but has the shape {alpha.shape}")
    (every,) = broadcast(None if shape is None else (*as_shape(shape), alpha.shape[-1]), alpha=alpha)
    return softmax(_log_gamma(key, every, "alpha"), axis=-1).astype(random.float_dtype(dtype))


def _root(cov: Array, method: str) -> Array:
    """A matrix whose product with its transpose is ``cov``."""
    if method not in ("cholesky", "eigh", "svd"):
        raise ValueError(f"method must be 'cholesky', 'eigh' or 'svd', not {method!r}")
    transposed, slack = np.swapaxes(cov, -1, -2), 1e-5 * np.max(np.abs(cov), (-2, -1), keepdims=True, initial=0)
    check(np.abs(cov - transposed) <= slack, "cov must be finite and symmetric")
    if method == "cholesky":
        return np.linalg.cholesky((cov + transposed) / 2)
    values, vectors = np.linalg.eigh((cov + transposed) / 2)
    check(values >= -slack[..., 0], "cov must be positive semi-definite, but has the eigenvalue {}", values)
    return vectors * np.where(values > 0, np.sqrt(np.where(values > 0, values, 1)), 0)[..., None, :]


@on_any_device
def multivariate_normal(
    key: Key,
    mean: ArrayLike,
    cov: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
    method: str = "cholesky",
) -> Array:
    """Normal vectors of shape ``(*shape, n)``, differentiable in ``mean`` ``(..., n)`` and ``cov`` ``(..., n, n)``.

    Their other axes broadcast to ``shape`` or else give it. ``dtype`` is by default theirs. A singular ``cov`` needs
    the ``method`` ``"eigh"`` or ``"svd"``, which are the same.

    >>> multivariate_normal(random.key(0), [0.0, 5.0], [[1.0, 0.5], [0.5, 2.0]], (3,)).shape
    (3, 2)
    """
    mean, cov = asarray(mean), asarray(cov)
    if not mean.ndim or cov.shape[-2:] != 2 * mean.shape[-1:]:
        raise ValueError(f"expected mean (..., n) and cov (..., n, n), found the shapes {mean.shape} and {cov.shape}")
    dtype = random.float_dtype(np.result_type(mean.dtype, cov.dtype, np.float32) if dtype is None else dtype)
    batch = broadcast(shape, mean=np.zeros(mean.shape[:-1]), cov=np.zeros(cov.shape[:-2]))[0].shape
    noise, root = random.normal(key, (*batch, mean.shape[-1])), _root(cov.astype(np.float64), method)
    return (mean + (noise @ root.T if root.ndim == 2 else (root @ noise[..., None])[..., 0])).astype(dtype)


@on_any_device
def truncated_normal(
    key: Key, lower: ArrayLike, upper: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = float
) -> Array:
    """Standard normal numbers between ``lower`` and ``upper``, which may be infinite or far out in a tail. They are
    differentiable in those, which broadcast to ``shape`` or else give it.

    >>> x = truncated_normal(random.key(0), 40, np.inf, (100,))
    >>> bool(40 < x.min() < x.max() < 41)
    True
    """
    from scipy.special import log_ndtr, ndtri_exp

    (low, high), dtype = broadcast(None, lower=lower, upper=upper), random.float_dtype(dtype)
    check(low < high, "lower must be below upper, not {} and {}", low, high)
    u = open_uniform(key, broadcast(shape, lower=lower, upper=upper)[0].shape)

    def log_below(x: Array) -> Array:
        return np.where(np.isinf(x), np.where(x > 0, 0, -np.inf), log_ndtr(np.where(np.isinf(x), 0, x)))

    # The quantile is (1 - u) Φ(low) + u Φ(high). Its log has all its digits only below the median, so mirror the rest.
    below = np.logaddexp(np.log1p(-u) + log_below(low), np.log(u) + log_below(high))
    above = np.logaddexp(np.log1p(-u) + log_below(-low), np.log(u) + log_below(-high))
    x = np.where(below < above, 1, -1) * ndtri_exp(np.where(below < above, below, above))
    return np.where(x < low, low, np.where(x > high, high, x)).astype(dtype)[()]
