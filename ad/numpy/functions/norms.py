"""Norms of vectors and matrices. Each has the gradient 0 at 0."""

from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from flatgrad.ad.core import Shape
from flatgrad.ad.core.dispatch import implements
from flatgrad.ad.core.shapes import keep_axes, moveaxis
from flatgrad.ad.core.types import ArrayLike, AxisLike, Value
from flatgrad.ad.numpy.functions.reductions import reduced_axes
from flatgrad.ad.numpy.values import asvalue
from flatgrad.ad.primitives.elementwise import converted, length
from flatgrad.ad.primitives.spectra import svdvals

Order = float | str | None


def squared(x: Value) -> Value:
    """``abs(x)**2``, smooth at 0."""
    return x.real**2 + x.imag**2 if x.dtype.kind == "c" else x**2


def _of_vectors(x: Value, order: Order, axes: Shape) -> Value:
    if isinstance(order, str):
        raise ValueError(f"Invalid norm order '{order}' for vectors")
    if order is None or order == 2:
        return length(np.sum(squared(x), axes))
    size = np.abs(x)
    if order in (np.inf, -np.inf):
        return np.max(size, axes, initial=0) if order > 0 else np.min(size, axes)
    if order in (0, 1):
        return np.sum(size if order else converted(x != 0, size.dtype), axes)
    total = np.sum(size ** float(order), axes)
    return np.where(total == 0, 0 if order > 0 else np.inf, total ** (1 / float(order)))


def _of_matrices(x: Value, order: Order, axes: Shape) -> Value:
    if order in (None, "fro", "f"):
        return _of_vectors(x, 2, axes)
    if order not in ("nuc", 1, -1, 2, -2, np.inf, -np.inf):
        raise ValueError("Invalid norm order for matrices.")
    x = moveaxis(x, axes, (-2, -1))
    sizes = svdvals(x) if order in ("nuc", 2, -2) else np.sum(np.abs(x), -2 if order in (1, -1) else -1)
    if order == "nuc":
        return np.sum(sizes, -1)
    return np.max(sizes, -1, initial=0) if order in (1, 2, np.inf) else np.min(sizes, -1)


def _norm(function: Callable[..., Value], x: Value, order: Order, axes: Shape, keepdims: bool) -> Value:
    result = function(x if x.dtype.kind in "fc" else converted(x, np.dtype(np.float64)), order, axes)
    return keep_axes(result, x.shape, axes) if keepdims else result


@implements(np.linalg.vector_norm)
def vector_norm(x: ArrayLike, *, axis: AxisLike = None, keepdims: bool = False, ord: Order = 2) -> Value:
    x = asvalue(x)
    return _norm(_of_vectors, x, ord, reduced_axes(axis, x.ndim), keepdims)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: ArrayLike, *, keepdims: bool = False, ord: Order = "fro") -> Value:
    return norm(x, ord, (-2, -1), keepdims)


@implements(np.linalg.norm)
def norm(x: ArrayLike, ord: Order = None, axis: AxisLike = None, keepdims: bool = False) -> Value:
    x = asvalue(x)
    if axis is None and ord is None:
        return vector_norm(x, keepdims=keepdims)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if len(axes) not in (1, 2):
        raise ValueError("Improper number of dimensions to norm.")
    return _norm(_of_vectors if len(axes) == 1 else _of_matrices, x, ord, axes, keepdims)
