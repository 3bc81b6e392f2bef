"""Discrete distributions.

A count with a mean below 10 is drawn by inversion, adding up its probabilities. The others come from Hörmann's
transformed rejection (1993), whose cost does not grow with the mean.
"""

import math
import operator
from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from flatgrad.ad import asarray, stop_gradient, while_loop
from flatgrad.ad.core.types import Array, ArrayLike, DTypeLike, Key, ShapeLike
from flatgrad.ad.numpy import random
from flatgrad.ad.numpy.boundary import on_any_device
from flatgrad.ad.numpy.functions.shapes import as_shape
from flatgrad.ad.transforms.debug import check
from flatgrad.random.continuous import broadcast, open_uniform
from flatgrad.random.rejection import until_accepted

_SMALL = 10.0
_LARGEST = 1e15  # floats count exactly up to 9e15


def _by_search(key: Key, first: Array, ratio: Callable[[Array], Array]) -> Array:
    """Draw by inversion with a sequential search. ``first`` is P(0), and ``ratio(k)`` is P(k + 1) / P(k)."""

    def is_beyond(carry: tuple[Array, Array, Array]) -> Array:
        # Stop in the far tail, where rounding may leave a remainder.
        return (carry[1] > carry[2]) & (carry[2] * ratio(carry[0]) > 1e-20)

    def add(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (k, left, term), going = carry, is_beyond(carry)
        return k + going, np.where(going, left - term, left), np.where(going, term * ratio(k), term)

    start = np.zeros_like(first), open_uniform(key, first.shape), first
    return while_loop(lambda carry: np.any(is_beyond(carry)), add, start)[0]


def _by_rejection(key: Key, a: Array, b: Array, centre: Array, log_height: Callable[[Array], Array]) -> Array:
    """Draw by transformed rejection. ``log_height(k)`` is log P(k), scaled to fit under the envelope that ``a`` and
    ``b`` define."""

    def attempt(key: Key) -> tuple[Array, Array]:
        u, v = open_uniform(key, (2, *a.shape))
        edge = 0.5 - np.abs(u - 0.5)
        k = np.floor((2 * a / edge + b) * (u - 0.5) + centre)
        return k, (k >= 0) & (np.log(v / (a / edge**2 + b)) <= log_height(np.maximum(k, 0)))

    return until_accepted(key, attempt, a)


def _log_poisson(k: Array, mean: Array) -> Array:
    """The log of the Poisson probability. A large k uses Stirling's series, in which the large terms cancel before they
    are rounded."""
    from scipy.special import gammaln

    large = np.maximum(k, 1e3)
    series = large - mean - large * np.log1p((large - mean) / mean) - np.log(math.tau * large) / 2 - 1 / (12 * large)
    return np.where(k < 1e3, k * np.log(mean) - mean - gammaln(k + 1), series)


def _as_counts(counts: Array, dtype: DTypeLike) -> Array:
    if (dtype := np.dtype(dtype)).kind not in "iuf":
        raise TypeError(f"counts are integers or floats, not {dtype}")
    if dtype.kind != "f" and np.iinfo(dtype).max < 2 * _LARGEST:
        check(counts <= np.iinfo(dtype).max, f"{dtype} cannot hold the count {{}}", counts)
    return counts.astype(dtype)[()]


@on_any_device
def poisson(key: Key, lam: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = int) -> Array:
    """Draw from the Poisson distribution, in which k has the probability ``lam**k * exp(-lam) / k!``.

    Args:
        key: A random key.
        lam: The mean, from 0 to 1e15.
        shape: The shape of the result, to which ``lam`` must broadcast. By default it is that of ``lam``.
        dtype: An integer or floating-point dtype.

    Returns:
        An array of counts, which has no derivative.

    Examples:
        >>> fg.random.poisson(fg.random.key(0), [0.0, 3.0, 1000.0])
        array([   0,    2, 1028])
    """
    (given,) = stop_gradient(broadcast(shape, lam=lam))
    check((given >= 0) & (given <= _LARGEST), "lam must be from 0 to 1e15, not {}", given)
    lam, (first, second) = given.reshape(-1), random.split(key)
    small, large = np.where(lam < _SMALL, lam, 0), np.where(lam < _SMALL, 1e3, lam)
    searched = _by_search(first, np.exp(-small), lambda k: small / (k + 1))
    b = 0.931 + 2.53 * np.sqrt(large)
    top = np.log(1.1239 + 1.1328 / (b - 3.4))
    found = _by_rejection(second, 0.02483 * b - 0.059, b, large + 0.43, lambda k: _log_poisson(k, large) - top)
    return _as_counts(np.where(lam < _SMALL, searched, found).reshape(given.shape), dtype)


def _large_binomial(key: Key, n: Array, p: Array) -> Array:
    def log_probability(k: Array) -> Array:
        """Up to a constant, the log probability of two Poisson counts that add up to n."""
        both = _log_poisson(k, n * p) + _log_poisson(np.maximum(n - k, 0), n * (1 - p))
        return np.where(k <= n, both, -np.inf)

    spread = np.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * spread
    top = np.log((2.83 + 5.1 / b) * spread) + log_probability(np.floor((n + 1) * p))
    return _by_rejection(key, 0.0248 * b + 0.01 * p - 0.0873, b, n * p + 0.5, lambda k: log_probability(k) - top)


@on_any_device
def binomial(key: Key, n: ArrayLike, p: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = int) -> Array:
    """Draw from the binomial distribution: the number of successes in ``n`` trials of probability ``p``.

    Args:
        key: A random key.
        n: The number of trials, a whole number from 0 to 1e15.
        p: The probability of a success, from 0 to 1.
        shape: The shape of the result, to which ``n`` and ``p`` must broadcast. By default it is their broadcast shape.
        dtype: An integer or floating-point dtype.

    Returns:
        An array of counts, which has no derivative.

    Examples:
        >>> fg.random.binomial(fg.random.key(0), [5, 5, 1000], [0.0, 1.0, 0.5])
        array([  0,   5, 514])
    """
    n, p = stop_gradient(broadcast(shape, n=n, p=p))
    check((n >= 0) & (n <= _LARGEST) & (n == np.floor(n)), "n must be a whole number from 0 to 1e15, not {}", n)
    check((p >= 0) & (p <= 1), "p must be from 0 to 1, not {}", p)
    trials, rarer, (first, second) = n.reshape(-1), np.minimum(p, 1 - p).reshape(-1), random.split(key)
    is_small = trials * rarer < _SMALL
    q = np.where(is_small, rarer, 0)
    searched = _by_search(first, np.exp(trials * np.log1p(-q)), lambda k: (trials - k) / (k + 1) * q / (1 - q))
    found = _large_binomial(second, np.where(is_small, 1e3, trials), np.where(is_small, 0.5, rarer))
    counts = np.where(is_small, searched, found).reshape(n.shape)
    return _as_counts(np.where(p > 0.5, n - counts, counts), dtype)


def _weights(p: ArrayLike, count: int, needed: int) -> Array:
    weights = stop_gradient(asarray(p).astype(np.float64))
    if weights.shape != (count,):
        raise ValueError(f"p: expected shape {(count,)}, a weight for each item, found {weights.shape}")
    check((weights >= 0) & (weights < np.inf), "p must be finite and not negative, not {}", weights)
    check(np.count_nonzero(weights) >= needed, f"p must have at least {needed} above 0")
    return weights


@on_any_device
def choice(
    key: Key, a: ArrayLike, shape: ShapeLike = (), replace: bool = True, p: ArrayLike | None = None, axis: int = 0
) -> Array:
    """Draw items from an array.

    Args:
        key: A random key.
        a: An array with the items along ``axis``, or an integer, which stands for ``arange(a)``.
        shape: The shape of the sample.
        replace: Whether an item may be drawn more than once.
        p: A weight for each item, of shape ``(items,)``, which need not sum to 1. By default all are equal.
        axis: The axis of ``a`` along which to draw.

    Returns:
        An array like ``a``, with ``shape`` in place of that axis.

    Raises:
        ValueError: If there are too few items, or too few with a positive weight.

    Examples:
        >>> fg.random.choice(fg.random.key(0), [10, 20, 30], (4,), p=[0, 1, 3])
        array([30, 20, 30, 30])
    """
    shape, items = as_shape(shape), asarray(a) if np.ndim(a) else None
    count = operator.index(a) if items is None else items.shape[normalize_axis_index(axis, items.ndim)]  # type: ignore[arg-type]
    needed = min(math.prod(shape), 1) if replace else math.prod(shape)
    if count < needed:
        raise ValueError(f"choice needs at least {needed} items for the shape {shape}, but a has {count}")
    if p is None and (replace or not needed):
        at = random.randint(key, shape, 0, count)
    elif p is None:
        at = random.permutation(key, count)[:needed].reshape(shape)
    elif replace and needed:
        totals = np.cumsum(_weights(p, count, needed))
        at = np.searchsorted(totals / totals[-1], random.uniform(key, shape), "right")
    else:  # the Gumbel top-k trick: sort exponential arrival times whose rates are the weights
        weights = _weights(p, count, needed)
        times = np.log(-np.log(open_uniform(key, (count,)))) - np.log(np.where(weights > 0, weights, 1))
        at = np.argsort(np.where(weights > 0, times, np.inf))[:needed].reshape(shape)
    return at[()] if items is None else np.take(items, at, axis)
