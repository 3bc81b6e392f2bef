"""Products of vectors and matrices."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from flatgrad.ad.core.dispatch import implements
from flatgrad.ad.core.dtypes import is_bfloat16, widened
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.shapes import broadcasted, moveaxis, reshaped
from flatgrad.ad.core.types import ArrayLike, DTypeLike, Value
from flatgrad.ad.numpy.functions.joining import with_rank
from flatgrad.ad.numpy.functions.ufuncs import ufunc
from flatgrad.ad.numpy.handle import TracedArray, unwrap, wrap
from flatgrad.ad.numpy.values import asvalue
from flatgrad.ad.primitives import products
from flatgrad.ad.primitives.elementwise import converted


@ufunc(np.matmul)
def matmul(a: Value, b: Value) -> Value:
    if len(a.shape) == len(b.shape) == 2 and a.shape[1] == b.shape[0]:
        return products.matmul(a, b)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError(f"{user_line()}: matmul cannot multiply the shapes {a.shape} and {b.shape}")
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if max(a.ndim, b.ndim) > 2 else ()
    shape = stack + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ())
    a, b = reshaped(a, (1, *a.shape)) if a.ndim == 1 else a, reshaped(b, (*b.shape, 1)) if b.ndim == 1 else b
    if b.ndim == 2:
        return reshaped(products.shared_right(a, b), shape)
    return reshaped(products.matmul(broadcasted(a, stack + a.shape[-2:]), broadcasted(b, stack + b.shape[-2:])), shape)


def _dotted(a: Value, b: Value) -> Value:
    """``a @ b`` in the result dtype of ``np.dot``, which differs from that of ``@`` for bfloat16."""
    return converted(a @ b, np.promote_types(a.dtype, b.dtype))


@implements(np.dot)
def dot(a: ArrayLike, b: ArrayLike) -> Value:
    a, b = asvalue(a), asvalue(b)
    if not a.ndim or not b.ndim:
        return a * b
    return _dotted(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


def memory_order(a: ArrayLike) -> list[int]:
    """The axes of a view by decreasing stride, the order in which they are cheapest to merge.

    Empty for other arrays.
    """
    strides = a.element_strides if type(a) is TracedArray and a.steps else ()
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])) if all(strides) else []


@implements(np.tensordot, role="handles")
def _tensordot_of_arrays(
    a: ArrayLike, b: ArrayLike, axes: int | Sequence[int | Sequence[int]] = 2
) -> Value | TracedArray:
    value = tensordot(a, b, axes)
    return wrap(value) if TracedArray in (type(a), type(b)) else value


def tensordot(a: ArrayLike, b: ArrayLike, axes: int | Sequence[int | Sequence[int]] = 2) -> Value:
    orders, a, b = (memory_order(a), memory_order(b)), asvalue(unwrap(a)), asvalue(unwrap(b))
    first, second = axes if np.iterable(axes) else (range(a.ndim - axes, a.ndim), range(axes))
    first, second = normalize_axis_tuple(first, a.ndim), normalize_axis_tuple(second, b.ndim)
    summed = [a.shape[i] for i in first]
    if summed != [b.shape[i] for i in second]:
        raise ValueError(f"{user_line()}: cannot sum over axes {first} of shape {a.shape} and {second} of {b.shape}")
    if order := orders[larger := b.size > a.size]:
        pairs = sorted(zip(first, second, strict=True), key=lambda pair: order.index(pair[larger]))
        first, second = tuple(i for i, _ in pairs), tuple(i for _, i in pairs)
    a, b = moveaxis(a, first, range(-len(first), 0)), moveaxis(b, second, range(len(second)))
    rows, columns, inner = a.shape[: a.ndim - len(first)], b.shape[len(second) :], math.prod(summed)
    return _dotted(a.reshape(math.prod(rows), inner), b.reshape(inner, math.prod(columns))).reshape(rows + columns)


@implements(np.inner)
def inner(a: ArrayLike, b: ArrayLike) -> Value:
    a, b = asvalue(a), asvalue(b)
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


implements(np.outer)(lambda a, b: asvalue(a).ravel()[:, None] * asvalue(b).ravel())
implements(np.vdot)(lambda a, b: _dotted(asvalue(a).ravel().conj(), asvalue(b).ravel()))


@implements(np.vecdot)
def vecdot(
    x1: ArrayLike, x2: ArrayLike, *, axis: int = -1, keepdims: bool = False, dtype: DTypeLike | None = None
) -> Value:
    a, b = (moveaxis(asvalue(x), axis, -1) for x in (x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"{user_line()}: vecdot needs vectors of one length, found {a.shape[-1]} and {b.shape[-1]}")
    terms = np.multiply(widened(a) if is_bfloat16(a.dtype) else a.conj(), b, dtype=dtype)
    total = terms.sum(-1, terms.dtype)
    return np.expand_dims(total, axis) if keepdims else total


# By name, because NumPy has these from 2.2.
implements("matvec")(lambda x1, x2, *, dtype=None: np.matmul(x1, asvalue(x2)[..., None], dtype=dtype)[..., 0])
implements("vecmat")(
    lambda x1, x2, *, dtype=None: np.matmul(asvalue(x1).conj()[..., None, :], x2, dtype=dtype)[..., 0, :]
)


@implements(np.kron)
def kron(a: ArrayLike, b: ArrayLike) -> Value:
    a, b = asvalue(a), asvalue(b)
    rank = max(a.ndim, b.ndim)
    a, b = with_rank(a, rank), with_rank(b, rank)
    blocks = np.expand_dims(a, tuple(range(1, 2 * rank, 2))) * np.expand_dims(b, tuple(range(0, 2 * rank, 2)))
    return blocks.reshape([m * n for m, n in zip(a.shape, b.shape, strict=True)])


@implements(np.cross)
def cross(
    a: ArrayLike, b: ArrayLike, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Value:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    u, v = list(moveaxis(asvalue(a), axisa, 0)), list(moveaxis(asvalue(b), axisb, 0))
    np.cross(np.zeros(len(u)), np.zeros(len(v)))  # let NumPy validate the lengths; 2.5 dropped 2-vectors
    if len(u) == len(v) == 2:
        return u[0] * v[1] - u[1] * v[0]
    u, v = [*u, u[0].dtype.type(0)], [*v, v[0].dtype.type(0)]
    return np.stack([u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))], axisc)
