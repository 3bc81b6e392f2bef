"""A layer that solves an SDE whose drift and diffusion are other layers."""

import inspect
from typing import Any

import numpy as np

from flatgrad.ad.extension import ArrayLike, Tree, random, tree
from flatgrad.layers import Layer
from flatgrad.layers.base import Named, is_layer
from flatgrad.ode.problem import Span, UserFunction
from flatgrad.sde.solution import solve


class NeuralSDE(Layer):
    """Solves du = ``drift(u)`` dt + ``diffusion(u)`` dW over ``tspan``, starting from its input. The ``options`` are
    those of ``solve``.

    The output is the state at the end or, with ``saveat``, the saved states, time first. The random key is in the
    layer's state, so pass on the state that each call gives. The members' states are held fixed during the solve, and
    then move as in one call on the input.

    >>> from flatgrad import layers
    >>> layer = NeuralSDE(layers.Dense(2, 2), layers.Dense(2, 2, np.tanh), (0, 1), dt=0.1)
    >>> layer(np.ones((32, 2), np.float32), *layer.init(0))[0].shape
    (32, 2)
    """

    def __init__(self, drift: Layer, diffusion: Layer, tspan: Span, *, dt: ArrayLike, **options: Any) -> None:
        if not is_layer(drift) or not is_layer(diffusion):
            raise TypeError(f"NeuralSDE takes two layers, not {drift!r} and {diffusion!r}; sde.solve takes functions")
        inspect.signature(solve).bind(drift, diffusion, None, tspan, None, key=None, dt=dt, **options)
        self.drift, self.diffusion, self.tspan, self.options = drift, diffusion, tspan, {"dt": dt, **options}

    def initial_state(self, rng: np.random.Generator, dtype: np.dtype) -> dict[str, Tree]:
        return {"key": random.key(int(rng.integers(2**63)))}

    def forward(self, x: Tree, params: Named, state: Named, **options: Any) -> tuple[Tree, Named]:
        """Keywords replace the layer's options for this call, and ``key`` the one from its state."""

        def field(name: str) -> UserFunction:
            return lambda t, u, p: self.apply(name, u, p, state)[0]

        key, own = random.split(*self.checked_state(state, "key"))
        options = {"key": own, **self.options, **options}
        solution = solve(field("drift"), field("diffusion"), x, self.tspan, params, **options)
        moved: Named = {**state, "key": key}
        for name in ("drift", "diffusion"):
            moved = self.apply(name, x, params, moved)[1] if tree.leaves(state.get(name, {})) else moved
        return solution.u_end if options.get("saveat") is None else solution.u, moved
