"""Layers that normalise the weights of another layer. The last axis of a weight indexes its outputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flatgrad.ad import cond, stop_gradient
from flatgrad.ad.core.patterns import matches
from flatgrad.ad.core.types import Array, DTypeLike, Shape, Tree
from flatgrad.layers.base import Layer, Named, Parameter, Seed, as_array, expect_shape, positive, within
from flatgrad.layers.initializers import kept_complex, normal, ones

_FIRST_ITERATIONS = 15


def _lengths(x: Array) -> Array:
    """The norm of a vector, or of each column of a matrix. A zero norm is replaced by 1, so it is safe to divide by."""
    squares = np.sum(np.real(x * np.conj(x)) if x.dtype.kind == "c" else x * x, axis=0)
    return np.sqrt(np.where(squares == 0, 1, squares))


def _matrix(weight: Array) -> Array:
    return weight.reshape(-1, weight.shape[-1]).astype(np.result_type(weight.dtype, np.float32), copy=False)


class _Reparametrized(Layer):
    def __init__(self, layer: Layer, names: str | Sequence[str]) -> None:
        if not isinstance(layer, Layer):
            raise TypeError(f"{type(self).__name__} takes a layer, such as Dense(n_in, n_out), not {layer!r}")
        own = {name: part.shape for name, part in layer.parts.items() if isinstance(part, Parameter) and part.shape}
        self.layer, self.shapes = layer, dict[str, Shape]()
        for pattern in [names] if isinstance(names, str) else names:
            if not (found := {name: shape for name, shape in own.items() if matches(pattern, name)}):
                raise ValueError(f"{layer.label} has no array named {pattern!r} of its own; it has {list(own)}")
            self.shapes |= found

    def _inner(self, params: Named) -> dict[str, Any]:
        with within("layer"):
            return self.layer.checked(params["layer"])


class WeightNorm(_Reparametrized):
    """Weight normalisation: learns the length and the direction of each output's weights separately.

    The parameters are ``layer``, whose weights give only the directions, and for each weight a ``NAME_length`` of shape
    ``(n_out,)``. The lengths start at the weights' norms, so at first the output is that of ``layer`` alone (Salimans
    and Kingma, 2016).

    Args:
        layer: The layer to wrap.
        names: The names of its weights to normalise, or patterns such as ``"weight_*"``.

    Examples:
        >>> fg.layers.WeightNorm(fg.layers.Dense(4, 16)).init(0)[0]["weight_length"].shape
        (16,)
    """

    def __init__(self, layer: Layer, names: str | Sequence[str] = "weight") -> None:
        super().__init__(layer, names)
        for name, shape in self.shapes.items():
            setattr(self, f"{name}_length", Parameter(shape[-1], ones))

    def init(self, rng: Seed, dtype: DTypeLike = np.float32) -> tuple[Any, Any]:
        params, state = super().init(rng, dtype)
        for name in self.shapes:
            params[f"{name}_length"] = _lengths(_matrix(params["layer"][name])).astype(dtype)
        return params, state

    def forward(self, x: Tree, params: Named, state: Named, **options: object) -> tuple[Any, Named]:
        inner = self._inner(params)
        for name in self.shapes:
            factor = params[f"{name}_length"] / _lengths(_matrix(inner[name]))
            inner[name] = (inner[name] * factor).astype(kept_complex(inner[name].dtype, factor), copy=False)
        return self.apply("layer", x, {"layer": inner}, state, **options)


def _iterated(matrix: Array, v: Array, count: int) -> Array:
    """Steps of the power method towards the first right singular vector. A zero matrix leaves ``v`` as it is."""
    for _ in range(count):
        u = matrix @ v
        new = np.conj(np.conj(u / _lengths(u)) @ matrix)
        v = np.where(np.any(new != 0), new / _lengths(new), v).astype(v.dtype)
    return v


class SpectralNorm(_Reparametrized):
    """Spectral normalisation: divides a layer's weights by their largest singular value (Miyato et al., 2018).

    A weight is read as a matrix with one column for each output. The state holds ``NAME_vector``, an estimate of its
    first right singular vector, which each call in training mode improves by the power method.

    Args:
        layer: The layer to wrap.
        names: The names of its weights to normalise, or patterns such as ``"weight_*"``.
        iterations: The number of power iterations in each call.

    Examples:
        >>> dense = fg.layers.Dense(2, 2, weight_init=fg.layers.constant(np.diag([4.0, 1.0])))
        >>> layer = fg.layers.SpectralNorm(dense)
        >>> layer(np.ones(2), *layer.init(0, np.float64))[0]
        array([1.  , 0.25])
    """

    def __init__(self, layer: Layer, names: str | Sequence[str] = "weight", *, iterations: int = 1) -> None:
        super().__init__(layer, names)
        self.iterations = positive("iterations", iterations)

    def initial_state(self, rng: np.random.Generator, dtype: np.dtype) -> dict[str, Tree]:
        vectors = {f"{name}_vector": normal(1.0)(rng, shape[-1:], dtype) for name, shape in self.shapes.items()}
        return {**vectors, "training": True}

    def init(self, rng: Seed, dtype: DTypeLike = np.float32) -> tuple[Any, Any]:
        params, state = super().init(rng, dtype)
        for name in self.shapes:
            start = state[f"{name}_vector"].astype(kept_complex(dtype, params["layer"][name]))
            state[f"{name}_vector"] = _iterated(
                _matrix(params["layer"][name]), start / _lengths(start), _FIRST_ITERATIONS
            )
        return params, state

    def forward(self, x: Tree, params: Named, state: Named, **options: object) -> tuple[Any, Named]:
        inner = self._inner(params)
        for name, shape in self.shapes.items():
            training, given = self.checked_state(state, "training", f"{name}_vector")
            matrix, v = _matrix(inner[name]), as_array(given)
            expect_shape(v, shape[-1:], f"{name}_vector")
            v = cond(training, lambda m, v: _iterated(m, v, self.iterations), lambda m, v: v, stop_gradient(matrix), v)
            inner[name] = (inner[name] / _lengths(matrix @ v)).astype(inner[name].dtype, copy=False)
            state = {**state, f"{name}_vector": v}
        return self.apply("layer", x, {"layer": inner}, state, **options)
