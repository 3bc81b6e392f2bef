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
    """Each parameter in float64, broadcast to ``shape``, which by default is their common broadcast shape."""
    arrays = {name: asarray(value).astype(np.float64) for name, value in parameters.items()}
    sizes = np.broadcast_shapes(*(x.shape for x in arrays.values())) if shape is None else as_shape(shape)
    for name, array in arrays.items():
        random.require_fits(name, array, sizes)
    return [np.broadcast_to(array, sizes) for array in arrays.values()]


def open_uniform(key: Key, shape: Shape) -> Array:
    """Uniform draws from the open interval (0, 1)."""
    return random.uniform(key, shape) + 2.0**-53


@on_any_device
def exponential(key: Key, shape: ShapeLike = (), dtype: DTypeLike = float) -> Array:
    """Draw from the exponential distribution of mean 1, whose density is ``exp(-x)``.

    Multiply the draws by the mean that you want.

    Args:
        key: A random key.
        shape: The shape of the result.
        dtype: A floating-point dtype.

    Returns:
        An array of positive numbers.

    Examples:
        >>> fg.random.exponential(fg.random.key(0), (2,)).round(4)
        array([0.8712, 1.5311])
    """
    return (-np.log(open_uniform(key, as_shape(shape)))).astype(random.float_dtype(dtype))


def _log_gamma(key: Key, a: Array, name: str) -> Array:
    """The logarithms of gamma draws. The draws themselves would underflow for a small ``a``."""
    check((a > 0) & (a < np.inf), f"{name} must be positive and finite, not {{}}", a)
    first, second = random.split(key)
    return np.log(gamma(first, a + 1)) - exponential(second, a.shape) / a


@on_any_device
def beta(key: Key, a: ArrayLike, b: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = float) -> Array:
    """Draw from the beta distribution, whose density is proportional to ``x**(a - 1) * (1 - x)**(b - 1)``.

    Args:
        key: A random key.
        a: The first shape parameter, positive and finite.
        b: The second shape parameter, positive and finite.
        shape: The shape of the result, to which ``a`` and ``b`` must broadcast. By default it is their broadcast shape.
        dtype: A floating-point dtype.

    Returns:
        An array of numbers from 0 to 1, differentiable with respect to ``a`` and ``b``.

    Examples:
        >>> fg.random.beta(fg.random.key(0), [1.0, 2.0], 3.0).shape
        (2,)
    """
    logs = _log_gamma(key, np.stack(broadcast(shape, a=a, b=b)), "each of a and b")
    return np.exp(-np.logaddexp(0, logs[1] - logs[0])).astype(random.float_dtype(dtype))


@on_any_device
def dirichlet(key: Key, alpha: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = float) -> Array:
    """Draw from the Dirichlet distribution, whose density is proportional to ``prod(x**(alpha - 1))``.

    Args:
        key: A random key.
        alpha: The concentrations, positive and finite, of shape ``(..., n)``.
        shape: The batch shape, to which the leading axes of ``alpha`` must broadcast. By default it is theirs.
        dtype: A floating-point dtype.

    Returns:
        Vectors that sum to 1, of shape ``(*shape, n)``, differentiable with respect to ``alpha``.

    Examples:
        >>> fg.random.dirichlet(fg.random.key(0), [1.0, 2.0, 3.0], (2,)).sum(axis=-1).round(9)
        array([1., 1.])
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
    """Draw from a multivariate normal distribution, as ``mean + L @ z`` with ``L @ L.T == cov``.

    Args:
        key: A random key.
        mean: The mean, of shape ``(..., n)``.
        cov: The covariance, symmetric, of shape ``(..., n, n)``.
        shape: The batch shape, to which the leading axes of ``mean`` and ``cov`` must broadcast. By default it is their
            broadcast shape.
        dtype: A floating-point dtype. By default it is that of ``mean`` and ``cov``, and at least float32.
        method: How ``cov`` is factored: ``"cholesky"``, or for a singular one ``"eigh"`` or its synonym ``"svd"``.

    Returns:
        An array of shape ``(*shape, n)``, differentiable with respect to ``mean`` and ``cov``.

    Examples:
        >>> fg.random.multivariate_normal(fg.random.key(0), [0.0, 5.0], [[1.0, 0.5], [0.5, 2.0]], (3,)).shape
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
    """Draw from the standard normal distribution, truncated to an interval, by inverting its distribution function.

    Args:
        key: A random key.
        lower: The lower limit, which may be infinite or far out in a tail.
        upper: The upper limit, which must be above ``lower``.
        shape: The shape of the result, to which the limits must broadcast. By default it is their broadcast shape.
        dtype: A floating-point dtype.

    Returns:
        An array of numbers between the limits, differentiable with respect to both.

    Examples:
        >>> x = fg.random.truncated_normal(fg.random.key(0), 40, np.inf, (100,))
        >>> bool(40 < x.min() < x.max() < 41)
        True
    """
    from scipy.special import log_ndtr, ndtri_exp

    (low, high), dtype = broadcast(None, lower=lower, upper=upper), random.float_dtype(dtype)
    check(low < high, "lower must be below upper, not {} and {}", low, high)
    u = open_uniform(key, broadcast(shape, lower=lower, upper=upper)[0].shape)

    def log_below(x: Array) -> Array:
        return np.where(np.isinf(x), np.where(x > 0, 0, -np.inf), log_ndtr(np.where(np.isinf(x), 0, x)))

    # The probability is (1 - u) Φ(low) + u Φ(high). Its log is accurate only below the median, so reflect the rest.
    below = np.logaddexp(np.log1p(-u) + log_below(low), np.log(u) + log_below(high))
    above = np.logaddexp(np.log1p(-u) + log_below(-low), np.log(u) + log_below(-high))
    x = np.where(below < above, 1, -1) * ndtri_exp(np.where(below < above, below, above))
    return np.where(x < low, low, np.where(x > high, high, x)).astype(dtype)[()]
