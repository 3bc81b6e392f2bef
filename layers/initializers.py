"""Initialisers: functions ``init(rng, shape, dtype)`` of a NumPy generator, under the names that JAX uses.

The last axis of a weight is its outputs, the one before its inputs, and any others are a kernel's.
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
    """An initialiser that prints as ``name`` and, unlike a closure, can be pickled with its layer."""
    init: Any = functools.partial(function, *options)
    init.__name__ = name
    return init


def kept_complex(dtype: DTypeLike, values: ArrayLike) -> np.dtype:
    """``dtype`` or, for complex values, the complex dtype of its precision."""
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
    """All zeros. Pass it as it is: ``Dense(2, 3, weight_init=zeros)``."""
    return np.zeros(shape, dtype)


def ones(rng: np.random.Generator, shape: Shape, dtype: DTypeLike = np.float32) -> np.ndarray:
    """All ones. Pass it as it is: ``Dense(2, 3, bias_init=ones)``."""
    return np.ones(shape, dtype)


def constant(value: ArrayLike) -> Initializer:
    """A number, or an array that broadcasts to the shape.

    >>> constant(0.5)(np.random.default_rng(0), (2,), np.float64)
    array([0.5, 0.5])
    """
    return _named(f"constant({'...' if np.ndim(value) else value!s})", _constant, value)


def normal(stddev: float = 0.01) -> Initializer:
    """Normal draws of mean 0."""
    return _named(f"normal({stddev})", _normal, stddev)


def uniform(scale: float = 0.01) -> Initializer:
    """Uniform draws from [0, scale)."""
    return _named(f"uniform({scale})", _uniform, scale)


def variance_scaling(scale: float, mode: str, distribution: str) -> Initializer:
    """Draws of mean 0 and variance ``scale / fan``.

    ``mode`` is "fan_in", "fan_out" or "fan_avg"; ``distribution`` is "uniform", "normal" or "truncated_normal".

    >>> weight = variance_scaling(2.0, "fan_in", "normal")(np.random.default_rng(0), (200, 300), np.float64)
    >>> round(float(weight.var()), 3)
    0.01
    """
    if mode not in _INPUT_SHARE:
        raise ValueError(f"mode must be one of {list(_INPUT_SHARE)}, not {mode!r}")
    if distribution not in _UNIT_VARIANCE:
        raise ValueError(f"distribution must be one of {list(_UNIT_VARIANCE)}, not {distribution!r}")
    return _named(f"variance_scaling({scale}, {mode!r}, {distribution!r})", _by_fan, scale, mode, distribution)


def glorot_uniform() -> Initializer:
    """Uniform, of variance 2 / (fan_in + fan_out) (Glorot and Bengio, 2010). The default for weights."""
    return _named("glorot_uniform()", variance_scaling(1.0, "fan_avg", "uniform"))


def glorot_normal() -> Initializer:
    """Truncated normal, of variance 2 / (fan_in + fan_out)."""
    return _named("glorot_normal()", variance_scaling(1.0, "fan_avg", "truncated_normal"))


def he_uniform() -> Initializer:
    """Uniform, of variance 2 / fan_in, which suits relu (He et al., 2015)."""
    return _named("he_uniform()", variance_scaling(2.0, "fan_in", "uniform"))


def he_normal() -> Initializer:
    """Truncated normal, of variance 2 / fan_in."""
    return _named("he_normal()", variance_scaling(2.0, "fan_in", "truncated_normal"))


def lecun_uniform() -> Initializer:
    """Uniform, of variance 1 / fan_in."""
    return _named("lecun_uniform()", variance_scaling(1.0, "fan_in", "uniform"))


def lecun_normal() -> Initializer:
    """Truncated normal, of variance 1 / fan_in."""
    return _named("lecun_normal()", variance_scaling(1.0, "fan_in", "truncated_normal"))


def orthogonal(scale: float = 1.0) -> Initializer:
    """``scale`` times a random matrix whose columns, or rows if those are fewer, are orthonormal.

    >>> q = orthogonal()(np.random.default_rng(0), (5, 3), np.float64)
    >>> np.allclose(q.T @ q, np.eye(3))
    True
    """
    return _named(f"orthogonal({scale})", _orthogonal, scale)


DEFAULT_WEIGHTS = glorot_uniform()
