"""Products of vectors and matrices."""

from typing import Any

import numpy as np

from flatgrad.ad.core import Value
from flatgrad.ad.dispatch import implements
from flatgrad.ad.errors import user_line
from flatgrad.ad.primitives import products
from flatgrad.ad.primitives.shapes import broadcasted, reshaped
from flatgrad.ad.surface.ufuncs import ufunc
from flatgrad.ad.values import asvalue


@ufunc(np.matmul)
def matmul(a: Value, b: Value) -> Value:
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError(f"{user_line()}: matmul cannot multiply the shapes {a.shape} and {b.shape}")
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if max(a.ndim, b.ndim) > 2 else ()
    shape = stack + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ())
    a, b = reshaped(a, (1, *a.shape)) if a.ndim == 1 else a, reshaped(b, (*b.shape, 1)) if b.ndim == 1 else b
    if b.ndim == 2:
        return reshaped(products.shared_right(a, b), shape)
    return reshaped(products.matmul(broadcasted(a, stack + a.shape[-2:]), broadcasted(b, stack + b.shape[-2:])), shape)


@implements(np.dot)
def dot(a: Any, b: Any) -> Value:
    a, b = asvalue(a), asvalue(b)
    if not a.ndim or not b.ndim:
        return a * b
    if b.ndim <= 2:
        return a @ b
    columns = np.moveaxis(b, -2, 0)
    return (a @ columns.reshape(len(columns), np.prod(columns.shape[1:]))).reshape(a.shape[:-1] + columns.shape[1:])
