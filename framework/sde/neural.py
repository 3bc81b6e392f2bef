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
    """A layer that solves du = ``drift(u)`` dt + ``diffusion(u)`` dW, starting from its input.

    The random key is in the layer's state, so pass on the state that each call returns. The states of the two sublayers
    are held fixed during the solve, and are then updated as by one call on the input.

    Args:
        drift: The layer that computes the drift. Its output has the shape of its input.
        diffusion: The layer that computes the diffusion, in the shape that the ``noise`` option needs.
        tspan: The pair ``(t0, t1)``.
        dt: The step size.
        **options: Further keyword arguments of ``solve``.

    Examples:
        >>> layer = fg.sde.NeuralSDE(fg.layers.Dense(2, 2), fg.layers.Dense(2, 2, np.tanh), (0, 1), dt=0.25)
        >>> params, state = layer.init(0)
        >>> y, state = layer(np.ones((32, 2), np.float32), params, state)
        >>> y.shape
        (32, 2)
    """

    def __init__(self, drift: Layer, diffusion: Layer, tspan: Span, *, dt: ArrayLike, **options: Any) -> None:
        if not is_layer(drift) or not is_layer(diffusion):
            raise TypeError(f"NeuralSDE takes two layers, not {drift!r} and {diffusion!r}; sde.solve takes functions")
        inspect.signature(solve).bind(drift, diffusion, None, tspan, None, key=None, dt=dt, **options)
        self.drift, self.diffusion, self.tspan, self.options = drift, diffusion, tspan, {"dt": dt, **options}

    def initial_state(self, rng: np.random.Generator, dtype: np.dtype) -> dict[str, Tree]:
        """The layer's own state: a random key, seeded from ``rng``."""
        return {"key": random.key(int(rng.integers(2**63)))}

    def forward(self, x: Tree, params: Named, state: Named, **options: Any) -> tuple[Tree, Named]:
        """Solve from ``x``.

        Args:
            x: The state at ``t0``.
            params: The parameters of ``drift`` and ``diffusion``, under those names.
            state: The layer state, with the key.
            **options: Keyword arguments of ``solve``, which override the layer's for this call. ``key`` replaces the
            key
                from the state.

        Returns:
            The output and the new layer state. The output is the solution at ``t1``, with the shape of ``x``, or with
            ``saveat`` the saved states, of shape ``(saves, *x.shape)``.
        """

        def field(name: str) -> UserFunction:
            return lambda t, u, p: self.apply(name, u, p, state)[0]

        key, own = random.split(*self.checked_state(state, "key"))
        options = {"key": own, **self.options, **options}
        solution = solve(field("drift"), field("diffusion"), x, self.tspan, params, **options)
        moved: Named = {**state, "key": key}
        for name in ("drift", "diffusion"):
            moved = self.apply(name, x, params, moved)[1] if tree.leaves(state.get(name, {})) else moved
        return solution.u_end if options.get("saveat") is None else solution.u, moved
