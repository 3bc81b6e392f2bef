"""Layers that standardise their input over some axes, then scale by ``weight`` and shift by ``bias``."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from flatgrad.ad import cond, stop_gradient
from flatgrad.ad.core.dtypes import is_half
from flatgrad.ad.core.types import Array, Shape, Tree
from flatgrad.ad.python import as_written
from flatgrad.ad.transforms import debug
from flatgrad.layers.activations import Activation, checked_activation
from flatgrad.layers.base import Layer, LayerError, Named, Parameter, as_array, expect_shape, positive, probability
from flatgrad.layers.initializers import kept_complex, ones, zeros


def _widened(x: Array) -> Array:
    """``x`` in at least float32, since the squares of float16 and of small integers overflow."""
    return x.astype(np.result_type(x.dtype, np.float32), copy=False)


def _mean_square(x: Array, axes: tuple[int, ...]) -> Array:
    return np.mean(np.real(x * np.conj(x)) if x.dtype.kind == "c" else x * x, axes, keepdims=True)


def _centered(x: Array, axes: tuple[int, ...]) -> Array:
    return x - np.mean(x, axes, keepdims=True)


class _Norm(Layer):
    def __init__(
        self, shape: int | Sequence[int], activation: Activation | None, eps: float, use_weight: bool, use_bias: bool
    ) -> None:
        self.shape = tuple(positive("features", n) for n in (shape if isinstance(shape, Sequence) else [shape]))
        if not eps >= 0:
            raise ValueError(f"eps must not be negative, found {eps}")
        self.activation, self.eps = checked_activation(activation), float(eps)
        self.weight = Parameter(self.shape, ones) if use_weight else None
        self.bias = Parameter(self.shape, zeros) if use_bias else None

    def _scaled(self, x: Array, variance: Array) -> Array:
        return x * (1 / np.sqrt(variance + self.eps))  # one division per statistic, not per element

    def _output(self, y: Array, x: Array, params: Named) -> Array:
        """Apply ``weight``, ``bias`` and the activation to ``y``, the standardised form of the input ``x``."""
        y = y.astype(x.dtype) if is_half(x.dtype) else y
        y = y * params["weight"] if self.weight else y
        return as_written(self.activation)(y + params["bias"] if self.bias else y)


class LayerNorm(_Norm):
    """Layer normalisation: ``(x - mean) / sqrt(var + eps) * weight + bias``, over the last axes.

    Args:
        features: The length of the last axis, or a tuple with the shape of the last axes to normalise over.
        activation: An elementwise function applied to the output, such as ``np.tanh``. None is the identity.
        eps: Added to the variance before the square root is taken.
        affine: Whether to learn ``weight`` and ``bias``, which have the shape ``features``.
        use_bias: Whether to learn ``bias``, if ``affine``.

    Examples:
        >>> layer = fg.layers.LayerNorm(2, eps=0)
        >>> layer(np.array([1.0, 5.0]), *layer.init(0))[0]
        array([-1.,  1.])
    """

    def __init__(
        self,
        features: int | Sequence[int],
        activation: Activation | None = None,
        *,
        eps: float = 1e-5,
        affine: bool = True,
        use_bias: bool = True,
    ) -> None:
        super().__init__(features, activation, eps, affine, affine and use_bias)

    def forward(self, x: Array, params: Named, state: Named) -> tuple[Array, Named]:
        x, axes = self.checked_input(x, "...", *self.shape), tuple(range(-len(self.shape), 0))
        y = _centered(_widened(x), axes)
        return self._output(self._scaled(y, _mean_square(y, axes)), x, params), state


class RMSNorm(_Norm):
    """Root-mean-square normalisation: ``weight * x / sqrt(mean(x**2) + eps)``, over the last axes.

    Args:
        features: The length of the last axis, or a tuple with the shape of the last axes to normalise over.
        activation: An elementwise function applied to the output, such as ``np.tanh``. None is the identity.
        eps: Added to the mean square before the square root is taken.
        affine: Whether to learn ``weight``, which has the shape ``features``.

    Examples:
        >>> layer = fg.layers.RMSNorm(2, eps=0)
        >>> layer(np.array([1.0, 7.0]), *layer.init(0))[0]
        array([0.2, 1.4])
    """

    def __init__(
        self,
        features: int | Sequence[int],
        activation: Activation | None = None,
        *,
        eps: float = 1e-5,
        affine: bool = True,
    ) -> None:
        super().__init__(features, activation, eps, affine, False)

    def forward(self, x: Array, params: Named, state: Named) -> tuple[Array, Named]:
        x, axes = self.checked_input(x, "...", *self.shape), tuple(range(-len(self.shape), 0))
        y = _widened(x)
        return self._output(self._scaled(y, _mean_square(y, axes)), x, params), state


class GroupNorm(_Norm):
    """Group normalisation of ``(batch, *spatial, features)``.

    Each group of channels in each batch element gets mean 0 and variance 1, over its channels and the spatial axes.

    Args:
        features: The number of channels.
        groups: The number of groups, which must divide ``features``. ``groups=features`` is instance normalisation.
        activation: An elementwise function applied to the output, such as ``np.tanh``. None is the identity.
        eps: Added to the variance before the square root is taken.
        affine: Whether to learn a scale ``weight`` and a shift ``bias``, each of shape ``(features,)``.

    Examples:
        >>> layer = fg.layers.GroupNorm(4, groups=2, eps=0)
        >>> layer(np.array([[1.0, 3.0, 30.0, 10.0]]), *layer.init(0))[0]
        array([[-1.,  1.,  1., -1.]])
    """

    def __init__(
        self,
        features: int,
        groups: int,
        activation: Activation | None = None,
        *,
        eps: float = 1e-5,
        affine: bool = True,
    ) -> None:
        super().__init__(positive("features", features), activation, eps, affine, affine)
        self.groups = positive("groups", groups)
        if features % groups:
            raise ValueError(f"groups={groups} must divide features={features}")

    def forward(self, x: Array, params: Named, state: Named) -> tuple[Array, Named]:
        x = self.checked_input(x, "batch", "...", *self.shape)
        grouped = _widened(x).reshape(len(x), math.prod(x.shape[1:-1]), self.groups, x.shape[-1] // self.groups)
        y = _centered(grouped, (1, 3))
        return self._output(self._scaled(y, _mean_square(y, (1, 3))).reshape(x.shape), x, params), state


class BatchNorm(_Norm):
    """Batch normalisation: each channel of ``(batch, *spatial, features)`` gets mean 0 and variance 1.

    Training mode uses the statistics of the batch, and updates ``running_mean`` and ``running_var`` in the state, the
    latter with the unbiased variance. After `testmode` the layer uses those running statistics instead.

    Args:
        features: The number of channels.
        activation: An elementwise function applied to the output, such as ``np.tanh``. None is the identity.
        momentum: The weight of the new batch in the running statistics, as in PyTorch:
            ``running += momentum * (batch - running)``.
        eps: Added to the variance before the square root is taken.
        affine: Whether to learn a scale ``weight`` and a shift ``bias``, each of shape ``(features,)``.

    Examples:
        >>> layer = fg.layers.BatchNorm(1, eps=0)
        >>> y, state = layer(np.array([[1.0], [5.0]]), *layer.init(0, np.float64))
        >>> y.ravel(), state["running_mean"]
        (array([-1.,  1.]), array([0.3]))
    """

    def __init__(
        self,
        features: int,
        activation: Activation | None = None,
        *,
        momentum: float = 0.1,
        eps: float = 1e-5,
        affine: bool = True,
    ) -> None:
        super().__init__(positive("features", features), activation, eps, affine, affine)
        self.momentum = probability("momentum", momentum)

    def initial_state(self, rng: np.random.Generator, dtype: np.dtype) -> dict[str, Tree]:
        mean = np.zeros(self.shape, dtype)
        return {"running_mean": mean, "running_var": np.ones_like(mean.real), "training": True}

    def forward(self, x: Array, params: Named, state: Named) -> tuple[Array, Named]:
        x = self.checked_input(x, "batch", "...", *self.shape)
        training, *running = self.checked_state(state, "training", "running_mean", "running_var")
        old = {"running_mean": as_array(running[0]), "running_var": as_array(running[1])}
        for name, array in old.items():
            expect_shape(array, self.shape, name)
        wide = _widened(x)
        if (x.dtype.kind == "c") != (old["running_mean"].dtype.kind == "c"):
            mean = old["running_mean"]
            old["running_mean"], wide = (
                mean.astype(kept_complex(mean.dtype, x)),
                wide.astype(kept_complex(wide.dtype, mean)),
            )
        if math.prod(x.shape[:-1]) < 2:
            debug.check_with(np.logical_not(training), functools.partial(self._too_few, x.shape))
            training = False
        # cond, because the flag is traced when the state is the carry of a compiled loop, or batched by vmap.
        y, new = cond(training, lambda: self._train(wide, old), lambda: (self._test(wide, old), old))
        return self._output(y, x, params), {**state, **new}

    def _too_few(self, shape: Shape, batch_index: Shape) -> LayerError:
        return LayerError(
            f"{self.label} needs more than one value per channel to train, but the input's shape is {shape}; "
            "use testmode(state) to predict"
        )

    def _test(self, x: Array, running: dict[str, Array]) -> Array:
        mean, variance = running["running_mean"].astype(x.dtype), running["running_var"].astype(x.real.dtype)
        return self._scaled(x - mean, variance)

    def _train(self, x: Array, running: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        axes, count = tuple(range(x.ndim - 1)), math.prod(x.shape[:-1])
        mean = np.mean(x, axes)
        y = x - mean
        variance = _mean_square(y, axes).reshape(self.shape)
        seen = stop_gradient({"running_mean": mean, "running_var": variance * (count / (count - 1))})
        new = {name: (old + self.momentum * (seen[name] - old)).astype(old.dtype) for name, old in running.items()}
        return self._scaled(y, variance), new
