"""Initialisers: functions ``init(rng, shape, dtype)`` of a NumPy generator, with the names that JAX uses.

The last axis of a weight indexes its outputs, the one before that its inputs, and any others a convolution kernel.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flatgrad.ad.core.types import ArrayLike, DTypeLike, Shape

Initializer = Callable[[np.random.Generator, Shape, DTypeLike], np.ndarray]

_INPUT_SHARE = {"fan_in": 1.0, "fan_out": 0.0, "fan_avg": 0.5}
_TRUNCATED_DEVIATION = 0.87962566103423978  # of a standard normal cut at ±2


def _truncated(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    draws = rng.standard_normal(shape)
    while (outside := np.abs(draws) > 2).any():
        draws[outside] = rng.standard_normal(outside.sum())
    return draws


_UNIT_VARIANCE: dict[str, Callable[[np.random.Generator, Shape], np.ndarray]] = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "truncated_normal": lambda rng, shape: _truncated(rng, shape) / _TRUNCATED_DEVIATION,
    "uniform": lambda rng, shape: rng.uniform(-math.sqrt(3), math.sqrt(3), shape),
}


def _draw(distribution: str, rng: np.random.Generator, shape: Shape, dtype: DTypeLike) -> np.ndarray:
    """Draws of mean 0 and variance 1, in double precision so that a seed gives the same model in every dtype."""
    draw = _UNIT_VARIANCE[distribution]
    return (
        (draw(rng, shape) + 1j * draw(rng, shape)) / math.sqrt(2) if np.dtype(dtype).kind == "c" else draw(rng, shape)
    )


def _named(name: str, function: Callable[..., np.ndarray], *options: object) -> Initializer:
    """Bind options to an initialiser. The result prints as ``name`` and, unlike a closure, can be pickled."""
    init: Any = functools.partial(function, *options)
    init.__name__ = name
    return init


def kept_complex(dtype: DTypeLike, values: ArrayLike) -> np.dtype:
    """``dtype`` if the values are real, and otherwise the complex dtype of the same precision."""
    return np.result_type(dtype, np.complex64) if np.iscomplexobj(values) else np.dtype(dtype)


def _constant(value: ArrayLike, rng: np.random.Generator, shape: Shape, dtype: DTypeLike) -> np.ndarray:
    return np.full(shape, value, kept_complex(dtype, value))


def _normal(stddev: float, rng: np.random.Generator, shape: Shape, dtype: DTypeLike) -> np.ndarray:
    return np.asarray(stddev * _draw("normal", rng, shape, dtype), kept_complex(dtype, stddev))


def _uniform(scale: float, rng: np.random.Generator, shape: Shape, dtype: DTypeLike) -> np.ndarray:
    return rng.uniform(0, scale, shape).astype(dtype)


def _by_fan(scale: float, mode: str, law: str, rng: np.random.Generator, shape: Shape, dtype: DTypeLike) -> np.ndarray:
    _require_matrix(shape, "variance scaling")
    fan = math.prod(shape[:-2]) * (_INPUT_SHARE[mode] * shape[-2] + (1 - _INPUT_SHARE[mode]) * shape[-1])
    return (math.sqrt(scale / fan) * _draw(law, rng, shape, dtype)).astype(dtype)


def _orthogonal(scale: float, rng: np.random.Generator, shape: Shape, dtype: DTypeLike) -> np.ndarray:
    _require_matrix(shape, "orthogonal")
    rows, columns = math.prod(shape[:-1]), shape[-1]
    q, r = np.linalg.qr(_draw("normal", rng, (max(rows, columns), min(rows, columns)), dtype))
    q *= np.sign(np.diagonal(r))  # makes the distribution uniform over such matrices
    return (scale * (q.T if rows < columns else q)).reshape(shape).astype(kept_complex(dtype, scale))


def _require_matrix(shape: Shape, what: str) -> None:
    if len(shape) < 2:
        raise ValueError(f"the {what} initialiser needs axes for inputs and outputs, but the shape is {shape}")


def zeros(rng: np.random.Generator, shape: Shape, dtype: DTypeLike = np.float32) -> np.ndarray:
    """The initialiser that gives zeros. Pass it without calling it: ``Dense(2, 3, weight_init=zeros)``.

    Args:
        rng: A NumPy generator, which is not used.
        shape: The shape of the result.
        dtype: The dtype of the result.

    Returns:
        An array of zeros.

    Examples:
        >>> fg.layers.zeros(np.random.default_rng(0), (2,))
        array([0., 0.], dtype=float32)
    """
    return np.zeros(shape, dtype)


def ones(rng: np.random.Generator, shape: Shape, dtype: DTypeLike = np.float32) -> np.ndarray:
    """The initialiser that gives ones. Pass it without calling it: ``Dense(2, 3, bias_init=ones)``.

    Args:
        rng: A NumPy generator, which is not used.
        shape: The shape of the result.
        dtype: The dtype of the result.

    Returns:
        An array of ones.

    Examples:
        >>> fg.layers.ones(np.random.default_rng(0), (2,))
        array([1., 1.], dtype=float32)
    """
    return np.ones(shape, dtype)


def constant(value: ArrayLike) -> Initializer:
    """Make an initialiser that fills an array with a given value.

    Args:
        value: A number, or an array that broadcasts to the parameter's shape.

    Returns:
        A function ``init(rng, shape, dtype)``.

    Examples:
        >>> fg.layers.constant(0.5)(np.random.default_rng(0), (2,), np.float64)
        array([0.5, 0.5])
    """
    return _named(f"constant({'...' if np.ndim(value) else value!s})", _constant, value)


def normal(stddev: float = 0.01) -> Initializer:
    """Make an initialiser that draws from a normal distribution of mean 0.

    Args:
        stddev: The standard deviation.

    Returns:
        A function ``init(rng, shape, dtype)``.

    Examples:
        >>> weight = fg.layers.normal(0.5)(np.random.default_rng(0), (100, 100), np.float64)
        >>> round(float(weight.std()), 1)
        0.5
    """
    return _named(f"normal({stddev})", _normal, stddev)


def uniform(scale: float = 0.01) -> Initializer:
    """Make an initialiser that draws uniformly from [0, scale).

    Args:
        scale: The upper end of the interval.

    Returns:
        A function ``init(rng, shape, dtype)``.

    Examples:
        >>> weight = fg.layers.uniform(2.0)(np.random.default_rng(0), (100, 100), np.float64)
        >>> round(float(weight.mean()), 1)
        1.0
    """
    return _named(f"uniform({scale})", _uniform, scale)


def variance_scaling(scale: float, mode: str, distribution: str) -> Initializer:
    """Make an initialiser that draws with mean 0 and variance ``scale / fan``.

    For a weight of shape ``(*kernel, n_in, n_out)``, fan_in is ``prod(kernel) * n_in`` and fan_out is
    ``prod(kernel) * n_out``. The weight needs at least two axes.

    Args:
        scale: The variance times the fan.
        mode: Which fan to use: ``"fan_in"``, ``"fan_out"``, or their mean, ``"fan_avg"``.
        distribution: ``"uniform"``, ``"normal"``, or ``"truncated_normal"``, which is cut at two standard deviations
            and then rescaled to the same variance.

    Returns:
        A function ``init(rng, shape, dtype)``.

    Examples:
        >>> init = fg.layers.variance_scaling(2.0, "fan_in", "normal")
        >>> round(float(init(np.random.default_rng(0), (200, 300), np.float64).var()), 3)
        0.01
    """
    if mode not in _INPUT_SHARE:
        raise ValueError(f"mode must be one of {list(_INPUT_SHARE)}, not {mode!r}")
    if distribution not in _UNIT_VARIANCE:
        raise ValueError(f"distribution must be one of {list(_UNIT_VARIANCE)}, not {distribution!r}")
    return _named(f"variance_scaling({scale}, {mode!r}, {distribution!r})", _by_fan, scale, mode, distribution)


def glorot_uniform() -> Initializer:
    """Make the Glorot initialiser with uniform draws, of variance 2 / (fan_in + fan_out).

    This keeps the variance of activations and gradients about equal across layers (Glorot and Bengio, 2010). It is the
    default for weights. `variance_scaling` defines the fans.

    Returns:
        A function ``init(rng, shape, dtype)``.

    Examples:
        >>> weight = fg.layers.glorot_uniform()(np.random.default_rng(0), (100, 300), np.float64)
        >>> round(float(weight.var()), 3)
        0.005
    """
    return _named("glorot_uniform()", variance_scaling(1.0, "fan_avg", "uniform"))


def glorot_normal() -> Initializer:
    """Make the Glorot initialiser with truncated normal draws, of variance 2 / (fan_in + fan_out).

    This keeps the variance of activations and gradients about equal across layers (Glorot and Bengio, 2010).
    `variance_scaling` defines the fans.

    Returns:
        A function ``init(rng, shape, dtype)``.

    Examples:
        >>> weight = fg.layers.glorot_normal()(np.random.default_rng(0), (100, 300), np.float64)
        >>> round(float(weight.var()), 3)
        0.005
    """
    return _named("glorot_normal()", variance_scaling(1.0, "fan_avg", "truncated_normal"))


def he_uniform() -> Initializer:
    """Make the He initialiser with uniform draws, of variance 2 / fan_in.

    This suits layers that are followed by `relu` (He et al., 2015). `variance_scaling` defines the fans.

    Returns:
        A function ``init(rng, shape, dtype)``.

    Examples:
        >>> weight = fg.layers.he_uniform()(np.random.default_rng(0), (100, 300), np.float64)
        >>> round(float(weight.var()), 3)
        0.02
    """
    return _named("he_uniform()", variance_scaling(2.0, "fan_in", "uniform"))


def he_normal() -> Initializer:
    """Make the He initialiser with truncated normal draws, of variance 2 / fan_in.

    This suits layers that are followed by `relu` (He et al., 2015). `variance_scaling` defines the fans.

    Returns:
        A function ``init(rng, shape, dtype)``.

    Examples:
        >>> weight = fg.layers.he_normal()(np.random.default_rng(0), (100, 300), np.float64)
        >>> round(float(weight.var()), 3)
        0.02
    """
    return _named("he_normal()", variance_scaling(2.0, "fan_in", "truncated_normal"))


def lecun_uniform() -> Initializer:
    """Make the LeCun initialiser with uniform draws, of variance 1 / fan_in.

    This keeps the variance of a linear layer's output equal to that of its input. `variance_scaling` defines the fans.

    Returns:
        A function ``init(rng, shape, dtype)``.

    Examples:
        >>> weight = fg.layers.lecun_uniform()(np.random.default_rng(0), (100, 300), np.float64)
        >>> round(float(weight.var()), 3)
        0.01
    """
    return _named("lecun_uniform()", variance_scaling(1.0, "fan_in", "uniform"))


def lecun_normal() -> Initializer:
    """Make the LeCun initialiser with truncated normal draws, of variance 1 / fan_in.

    This keeps the variance of a linear layer's output equal to that of its input. `variance_scaling` defines the fans.

    Returns:
        A function ``init(rng, shape, dtype)``.

    Examples:
        >>> weight = fg.layers.lecun_normal()(np.random.default_rng(0), (100, 300), np.float64)
        >>> round(float(weight.var()), 3)
        0.01
    """
    return _named("lecun_normal()", variance_scaling(1.0, "fan_in", "truncated_normal"))


def orthogonal(scale: float = 1.0) -> Initializer:
    """Make an initialiser that draws a random orthogonal matrix.

    The weight is read as a matrix with one column for each index of its last axis. The columns are orthonormal, or the
    rows if there are fewer of those.

    Args:
        scale: A factor for the whole matrix.

    Returns:
        A function ``init(rng, shape, dtype)``.

    Examples:
        >>> q = fg.layers.orthogonal()(np.random.default_rng(0), (5, 3), np.float64)
        >>> np.allclose(q.T @ q, np.eye(3))
        True
    """
    return _named(f"orthogonal({scale})", _orthogonal, scale)


DEFAULT_WEIGHTS = glorot_uniform()
