"""Activations, with the names and defaults of ``jax.nn``. Each keeps the shape and the dtype of its input.

They do not overflow, and they propagate NaN. For tanh, use ``np.tanh``.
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
    """Check a constructor's ``activation`` argument. None means the identity."""
    if activation is not None and (not callable(activation) or is_layer(activation)):
        raise TypeError(f"activation must be a function of one array, such as np.tanh, or None, not {activation!r}")
    return identity if activation is None else activation


def _in_float32(function: Callable[..., Array], x: Array, *options: object) -> Array:
    """Evaluate half-precision input in float32, where cubes and sums do not overflow and only the result is rounded."""
    x = as_array(x)
    return function(widened(x), *options).astype(x.dtype) if is_half(x.dtype) else function(x, *options)


def identity(x: Array) -> Array:
    """Return the input unchanged.

    Args:
        x: An array of any shape.

    Returns:
        ``x`` itself.

    Examples:
        >>> fg.layers.identity(np.array([-1.0, 2.0]))
        array([-1.,  2.])
    """
    return x


def relu(x: Array) -> Array:
    """The rectified linear unit, max(x, 0). Its derivative at 0 is 0.

    Args:
        x: An array of any shape.

    Returns:
        An array like ``x``.

    Examples:
        >>> fg.layers.relu(np.array([-1.0, 2.0]))
        array([0., 2.])
    """
    x = as_array(x)
    return np.where(x <= 0, 0, x)


def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    """The leaky rectifier: x where x ≥ 0, and ``negative_slope * x`` elsewhere.

    Args:
        x: An array of any shape.
        negative_slope: The slope below 0.

    Returns:
        An array like ``x``.

    Examples:
        >>> fg.layers.leaky_relu(np.array([-1.0, 2.0]))
        array([-0.01,  2.  ])
    """
    x = as_array(x)
    return np.where(x < 0, negative_slope * x, x)


def elu(x: Array, alpha: float = 1.0) -> Array:
    """The exponential linear unit: x where x > 0, and ``alpha * (exp(x) - 1)`` elsewhere.

    Args:
        x: An array of any shape.
        alpha: The function tends to ``-alpha`` as x goes to minus infinity.

    Returns:
        An array like ``x``.

    Examples:
        >>> fg.layers.elu(np.array([-1.0, 2.0])).round(3)
        array([-0.632,  2.   ])
    """
    x = as_array(x)
    return np.where(x > 0, x, alpha * np.expm1(np.where(x > 0, 0, x)))


def selu(x: Array) -> Array:
    """The scaled exponential linear unit, which preserves mean 0 and variance 1 (Klambauer et al., 2017).

    It is ``1.0507 * elu(x, 1.6733)``, with the constants to full precision.

    Args:
        x: An array of any shape.

    Returns:
        An array like ``x``.

    Examples:
        >>> fg.layers.selu(np.array([-1.0, 2.0])).round(3)
        array([-1.111,  2.101])
    """
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


def sigmoid(x: Array) -> Array:
    """The logistic function, 1 / (1 + exp(-x)).

    Args:
        x: An array of any shape.

    Returns:
        An array like ``x``, with values in [0, 1].

    Examples:
        >>> fg.layers.sigmoid(np.array([-1000.0, 0.0, 1000.0]))
        array([0. , 0.5, 1. ])
    """
    return exponentials.expit(x)


def silu(x: Array) -> Array:
    """The sigmoid linear unit, ``x * sigmoid(x)``, also known as swish.

    Args:
        x: An array of any shape.

    Returns:
        An array like ``x``.

    Examples:
        >>> fg.layers.silu(np.array([-1.0, 2.0])).round(3)
        array([-0.269,  1.762])
    """
    return x * sigmoid(x)


def softplus(x: Array) -> Array:
    """A smooth rectifier, log(1 + exp(x)).

    Args:
        x: An array of any shape.

    Returns:
        An array like ``x``.

    Examples:
        >>> fg.layers.softplus(np.array([0.0, 10.0])).round(3)
        array([ 0.693, 10.   ])
    """
    return np.logaddexp(x, 0)


def mish(x: Array) -> Array:
    """The Mish activation, ``x * tanh(softplus(x))``.

    Args:
        x: An array of any shape.

    Returns:
        An array like ``x``.

    Examples:
        >>> fg.layers.mish(np.array([-1.0, 2.0])).round(3)
        array([-0.303,  1.944])
    """
    return x * np.tanh(softplus(x))


def gelu(x: Array, approximate: bool = True) -> Array:
    """The Gaussian error linear unit, x Φ(x), where Φ is the standard normal distribution function.

    Args:
        x: An array of any shape.
        approximate: Whether to approximate Φ(x) by (1 + tanh(√(2/π) (x + 0.044715 x³))) / 2.

    Returns:
        An array like ``x``.

    Examples:
        >>> fg.layers.gelu(np.array([-1.0, 2.0])).round(3)
        array([-0.159,  1.955])
    """
    return _in_float32(_gelu, x, approximate)


def _gelu(x: Array, approximate: bool) -> Array:
    if approximate:
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + exponentials.erf(x / math.sqrt(2)))


def softmax(x: Array, axis: int | tuple[int, ...] | None = -1) -> Array:
    """Turn logits into probabilities: exp(x) / sum(exp(x)).

    Args:
        x: The logits, of any shape.
        axis: The axes to sum over, or None for all. The default is the last axis, whereas SciPy's is None.

    Returns:
        An array like ``x`` that sums to 1 over ``axis``.

    Examples:
        >>> fg.layers.softmax(np.log([1.0, 3.0]))
        array([0.25, 0.75])
    """
    return _in_float32(exponentials.softmax, x, axis)


def log_softmax(x: Array, axis: int | tuple[int, ...] | None = -1) -> Array:
    """Compute log(softmax(x)) in a way that stays finite where the softmax underflows.

    Args:
        x: The logits, of any shape.
        axis: The axes to normalise over, or None for all.

    Returns:
        The log-probabilities, an array like ``x``.

    Examples:
        >>> fg.layers.log_softmax(np.array([0.0, -1000.0]))
        array([    0., -1000.])
    """
    return _in_float32(exponentials.log_softmax, x, axis)


def one_hot(x: ArrayLike, num_classes: int, *, dtype: DTypeLike = np.float32, axis: int = -1) -> Array:
    """Encode integer labels as vectors with a single 1.

    Args:
        x: Integer labels, of any shape. One outside ``range(num_classes)`` gives a vector of zeros.
        num_classes: The length of each vector.
        dtype: The dtype of the result.
        axis: The position of the new axis in the result.

    Returns:
        An array with the axes of ``x`` and a new one of length ``num_classes``.

    Examples:
        >>> fg.layers.one_hot([2, 0, -1], 3, dtype=int)
        array([[0, 0, 1],
               [1, 0, 0],
               [0, 0, 0]])
    """
    labels = as_array(x)
    if labels.dtype.kind not in "biu":
        raise TypeError(f"one_hot takes integer labels, not {labels.dtype}")
    classes = np.arange(positive("num_classes", num_classes), like=labels[..., None])
    return np.moveaxis(labels[..., None] == classes, -1, axis).astype(dtype)
