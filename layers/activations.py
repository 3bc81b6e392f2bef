"""Activations, under the names and defaults of ``jax.nn``. Each keeps the shape and the dtype of its array.

None overflows, and a NaN stays a NaN. For tanh, use ``np.tanh``.
"""

import math
from collections.abc import Callable

import numpy as np

from flatgrad.ad.core.dtypes import is_half, widened
from flatgrad.ad.core.types import Array, ArrayLike, DTypeLike
from flatgrad.ad.numpy import exponentials
from flatgrad.layers.base import as_array, is_layer, positive

Activation = Callable[[Array], Array]


def checked_activation(activation: Activation | None) -> Activation:
    """A constructor's argument as a function; None is the identity."""
    if activation is not None and (not callable(activation) or is_layer(activation)):
        raise TypeError(f"activation must be a function of one array, such as np.tanh, or None, not {activation!r}")
    return identity if activation is None else activation


def _in_float32(function: Callable[..., Array], x: Array, *options: object) -> Array:
    """In half precision a cube or a sum soon overflows, and each step would be rounded."""
    x = as_array(x)
    return function(widened(x), *options).astype(x.dtype) if is_half(x.dtype) else function(x, *options)


def identity(x: Array) -> Array:
    """``x`` itself."""
    return x


def relu(x: Array) -> Array:
    """max(x, 0), with derivative 0 at 0.

    >>> relu(np.array([-1.0, 2.0]))
    array([0., 2.])
    """
    x = as_array(x)
    return np.where(x <= 0, 0, x)


def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    """x, or ``negative_slope`` x below 0."""
    x = as_array(x)
    return np.where(x < 0, negative_slope * x, x)


def elu(x: Array, alpha: float = 1.0) -> Array:
    """x, or alpha (exp(x) - 1) below 0."""
    x = as_array(x)
    return np.where(x > 0, x, alpha * np.expm1(np.where(x > 0, 0, x)))


def selu(x: Array) -> Array:
    """The scaled `elu` that keeps mean 0 and variance 1 (Klambauer et al., 2017)."""
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


def sigmoid(x: Array) -> Array:
    """1 / (1 + exp(-x)).

    >>> sigmoid(np.array([-1000.0, 0.0, 1000.0]))
    array([0. , 0.5, 1. ])
    """
    return exponentials.expit(x)


def silu(x: Array) -> Array:
    """x sigmoid(x), also known as swish."""
    return x * sigmoid(x)


def softplus(x: Array) -> Array:
    """log(1 + exp(x))."""
    return np.logaddexp(x, 0)


def mish(x: Array) -> Array:
    """x tanh(softplus(x))."""
    return x * np.tanh(softplus(x))


def gelu(x: Array, approximate: bool = True) -> Array:
    """x Φ(x) for the normal distribution function Φ, by default in its approximation by tanh."""
    return _in_float32(_gelu, x, approximate)


def _gelu(x: Array, approximate: bool) -> Array:
    if approximate:
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + exponentials.erf(x / math.sqrt(2)))


def softmax(x: Array, axis: int | tuple[int, ...] | None = -1) -> Array:
    """exp(x) / sum(exp(x)), by default over the last axis and not, as in SciPy, over everything."""
    return _in_float32(exponentials.softmax, x, axis)


def log_softmax(x: Array, axis: int | tuple[int, ...] | None = -1) -> Array:
    """log(softmax(x)), which stays finite where the softmax underflows."""
    return _in_float32(exponentials.log_softmax, x, axis)


def one_hot(x: ArrayLike, num_classes: int, *, dtype: DTypeLike = np.float32, axis: int = -1) -> Array:
    """Integer labels as rows with a single 1, along a new ``axis``. A label outside ``range(num_classes)`` gives zeros.

    >>> one_hot([2, 0, -1], 3, dtype=int)
    array([[0, 0, 1],
           [1, 0, 0],
           [0, 0, 0]])
    """
    labels = as_array(x)
    if labels.dtype.kind not in "biu":
        raise TypeError(f"one_hot takes integer labels, not {labels.dtype}")
    classes = np.arange(positive("num_classes", num_classes), like=labels[..., None])
    return np.moveaxis(labels[..., None] == classes, -1, axis).astype(dtype)
