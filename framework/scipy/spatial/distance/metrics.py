"""Distances between vectors. Each metric works along the last axis, and has the gradient 0 where it is 0."""

import inspect
from collections.abc import Callable

import numpy as np
import scipy.spatial.distance as sd

from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import Array, ArrayLike, Params, Value
from flatgrad.ad.numpy.boundary import to_public, to_value
from flatgrad.ad.python import as_written
from flatgrad.ad.transforms.vectorize import vmap
from flatgrad.scipy.dispatch import overrides, refuse_option
from flatgrad.scipy.linalg.structured import rearranged
from flatgrad.scipy.operands import check, doubles, overrides_values, pick

Metric = str | Callable[..., ArrayLike]


def _total(terms: Value, w: Value | None) -> Value:
    return np.sum(terms if w is None else terms * w, -1)


def _root(total: Value, p: Value | float = 2) -> Value:
    safe = np.where(total == 0, 1, total)
    return np.where(total == 0, 0, np.sqrt(safe) if isinstance(p, int) and p == 2 else safe ** (1 / p))


def sqeuclidean(u: Value, v: Value, w: Value | None = None) -> Value:
    return _total((u - v) ** 2, w)


def euclidean(u: Value, v: Value, w: Value | None = None) -> Value:
    return _root(sqeuclidean(u, v, w))


def cityblock(u: Value, v: Value, w: Value | None = None) -> Value:
    return _total(np.abs(u - v), w)


def chebyshev(u: Value, v: Value) -> Value:
    return np.max(np.abs(u - v), -1)


def minkowski(u: Value, v: Value, p: Value | float = 2, w: Value | None = None) -> Value:
    if isinstance(p, int | float) and p in (2, np.inf):
        return euclidean(u, v, w) if p == 2 else chebyshev(*((u, v) if w is None else (u * (w > 0), v * (w > 0))))
    return _root(_total(np.abs(u - v) ** p, w), p)


def seuclidean(u: Value, v: Value, V: Value) -> Value:
    return euclidean(u, v, 1 / V)


def mahalanobis(u: Value, v: Value, VI: Value) -> Value:
    return _root(np.sum(((u - v) @ VI) * (u - v), -1))


def cosine(u: Value, v: Value, w: Value | None = None) -> Value:
    apart = 1 - _total(u * v, w) / np.sqrt(_total(u * u, w) * _total(v * v, w))
    return np.where(apart < 0, 0, apart)


def correlation(u: Value, v: Value, w: Value | None = None) -> Value:
    u, v = (x - np.average(x, -1, w, keepdims=True) for x in (u, v))
    return cosine(u, v, w)


_METRICS: list[Callable[..., Value]] = [sqeuclidean, euclidean, cityblock, chebyshev, minkowski]
_METRICS += [seuclidean, mahalanobis, cosine, correlation]


def _numbers(options: Params) -> Params:
    return {key: x if x is None or isinstance(x, int | float) else doubles(x) for key, x in options.items()}


def _override_pair(metric: Callable[..., Value]) -> None:
    def pair(**given: ArrayLike) -> Array:
        own = _numbers(given)
        if np.ndim(own["u"]) != 1 or np.ndim(own["v"]) != 1:
            raise ValueError(f"{user_line()}: Input vector should be 1-D.")
        return to_public(metric(**own))

    vars(pair)["__wrapped__"] = metric  # its signature lists the supported options
    overrides(getattr(sd, metric.__name__))(pair)


for _metric in _METRICS:
    _override_pair(_metric)


def _between(name: str, u: Value, v: Value, sets: list[Value], metric: Metric, options: Params) -> Array:
    """Distances between points that broadcast. Some metrics compute a default parameter from all the point ``sets``."""
    if callable(metric):
        own, (u, v) = as_written(metric), np.broadcast_arrays(u, v)
        rows = (to_public(x.reshape(-1, x.shape[-1])) for x in (u, v))
        return to_public(to_value(vmap(lambda a, b: own(a, b, **options))(*rows)).reshape(u.shape[:-1]))
    function = next((known for known in _METRICS if known.__name__ == metric.lower()), None)
    if function is None:
        refuse_option(f"spatial.distance.{name}", f"metric={metric!r}")
    given = {key: x for key, x in _numbers(options).items() if x is not None}
    for key in given.keys() - inspect.signature(function).parameters.keys():
        refuse_option(f"spatial.distance.{name}", f"the option {key}")
    if function is seuclidean and "V" not in given:
        given["V"] = np.var(np.concatenate(sets), 0, ddof=1)
    if function is mahalanobis and "VI" not in given:
        given["VI"] = np.linalg.inv(np.atleast_2d(np.cov(np.concatenate(sets).T)))
    return to_public(function(u, v, **given))


def _points(*given: ArrayLike) -> list[Value]:
    sets = [doubles(x) for x in given]
    if any(x.ndim != 2 or x.shape[1] != sets[0].shape[1] for x in sets):
        raise ValueError(f"{user_line()}: points are the rows of matrices of one width, not {[x.shape for x in sets]}")
    return sets


@overrides(sd.cdist)
def cdist(XA: ArrayLike, XB: ArrayLike, metric: Metric = "euclidean", **options: object) -> Array:
    a, b = _points(XA, XB)
    return _between("cdist", a[:, None], b, [a, b], metric, options)


@overrides(sd.pdist)
def pdist(X: ArrayLike, metric: Metric = "euclidean", **options: object) -> Array:
    (x,) = _points(X)
    first, second = np.triu_indices(len(x), 1)
    return _between("pdist", pick(x, first), pick(x, second), [x], metric, options)


@overrides_values(sd.squareform)
def squareform(X: ArrayLike, force: str = "no", checks: bool = True) -> Value:
    x = to_value(X)
    if checks and x.ndim == 2 and x.shape == x.T.shape:
        check(np.all(x == x.T) & np.all(np.diagonal(x) == 0), "X must be symmetric, with a diagonal of zeros.")
    return rearranged(lambda numbers: sd.squareform(numbers, force, checks=False), x)
