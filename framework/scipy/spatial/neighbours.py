"""Nearest neighbours. SciPy's tree finds them, and the distances to them are traced."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.spatial

from flatgrad.ad.core import ArrayType, concrete
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.types import Array, ArrayLike, Scalar
from flatgrad.ad.numpy.boundary import to_public, to_value
from flatgrad.ad.primitives.effects import host_call
from flatgrad.ad.primitives.elementwise import stop_gradient
from flatgrad.scipy.dispatch import Proxy, overrides, overrides_method
from flatgrad.scipy.operands import check, doubles, pick
from flatgrad.scipy.spatial.distance.metrics import cdist, minkowski

overrides(scipy.spatial.distance_matrix, ignores="threshold")(lambda x, y, p=2: cdist(x, y, "minkowski", p=p))


def _tree(cls: type, data: ArrayLike, *args: Any, **options: Any) -> Proxy:
    points = doubles(data)
    if points.ndim != 2 or points.dtype.kind == "c":
        raise ValueError(f"{user_line()}: data must be real, of shape (n, m)")
    check(np.isfinite(points), "data must be finite, check for nan or inf values")

    def build(numbers: np.ndarray) -> Any:
        return cls(numbers, *args, **options)

    box = build(np.zeros((1, points.shape[1]))).boxsize
    if box is not None:
        check((box <= 0) | ((points >= 0) & (points < box)), "Some input data lie outside the periodic box.")
    return Proxy(cls, data=to_public(points), n=len(points), m=points.shape[1], boxsize=box, _build=build)


for _cls in (scipy.spatial.cKDTree, scipy.spatial.KDTree):
    overrides(_cls)(functools.partial(_tree, _cls))


def _builder(tree: Any) -> Callable[[np.ndarray], scipy.spatial.cKDTree]:
    """A function from the tree's concrete data to SciPy's tree."""
    return tree._build if type(tree) is Proxy else lambda _: tree


@overrides_method(scipy.spatial.cKDTree, "query")
def query(
    self: Any,
    x: ArrayLike,
    k: int | Sequence[int] = 1,
    eps: float = 0.0,
    p: float = 2.0,
    distance_upper_bound: Scalar = np.inf,
    workers: int = 1,
) -> tuple[Array, Array]:
    if k is None:
        raise ValueError(f"{user_line()}: k must be an integer or a sequence of integers")
    points, at, ranks = doubles(self.data), doubles(x), np.arange(1, k + 1) if np.ndim(k) == 0 else np.asarray(k)  # type: ignore[operator]
    if at.shape[-1:] != points.shape[1:]:
        raise ValueError(f"{user_line()}: x must consist of vectors of length {self.m} but has shape {at.shape}")
    build = _builder(self)

    def search(points: np.ndarray, at: np.ndarray, slack: np.ndarray, bound: np.ndarray) -> list[np.ndarray]:
        return [build(points).query(at, ranks, float(slack), float(p), float(bound), workers)[1]]

    operands = (stop_gradient(doubles(value)) for value in (points, at, eps, distance_upper_bound))
    (found,) = host_call(
        *operands, function=search, types=(ArrayType((*at.shape[:-1], len(ranks)), np.dtype(np.int64)),)
    )
    steps = pick(np.pad(points, [(0, 1), (0, 0)]), found) - at[..., None, :]
    if self.boxsize is not None:
        steps = steps - self.boxsize * np.rint(steps / np.where(self.boxsize > 0, self.boxsize, np.inf))
    distances = np.where(found < len(points), minkowski(steps, np.zeros(()), float(p)), np.inf)
    last = 0 if np.ndim(k) == 0 and k == 1 else slice(None)
    return to_public(distances[..., last], weak=True), to_public(found[..., last], weak=True)


def _override_search(name: str) -> None:
    """Override a search whose result holds only indices.

    Their number depends on the values, so it needs concrete inputs.
    """

    @overrides_method(scipy.spatial.cKDTree, name)
    def search(self: Any, /, *args: object, **options: object) -> object:
        def numbers(x: Any) -> Any:
            return x if isinstance(x, int | float | str | None) else concrete(stop_gradient(to_value(x)))

        tree = _builder(self)(numbers(self.data))
        return getattr(tree, name)(*map(numbers, args), **{key: numbers(x) for key, x in options.items()})


_override_search("query_ball_point")
_override_search("query_pairs")
