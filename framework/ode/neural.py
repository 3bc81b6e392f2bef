"""A layer that solves an ODE whose right-hand side is another layer."""

import inspect
from typing import Any

from flatgrad.ad.core.tree import Tree
from flatgrad.layers import Layer
from flatgrad.layers.base import is_layer
from flatgrad.ode.solution import solve


class NeuralODE(Layer):
    """Solves du/dt = ``model(u)`` over ``tspan``, starting from its input. The ``options`` are those of ``solve``.

    The output is the state at the end, with the input's shape, or with ``saveat`` the saved states, time first. The
    parameters and the state are the model's own. That state is held fixed, since it has no meaning between steps.

    >>> import numpy as np
    >>> from flatgrad import layers
    >>> node = NeuralODE(layers.Dense(2, 2, np.tanh), (0, 1), saveat=[0, 0.5, 1])
    >>> node(np.ones((32, 2), np.float32), *node.init(0))[0].shape
    (3, 32, 2)
    """

    def __init__(self, model: Layer, tspan: Any, **options: Any) -> None:
        if not is_layer(model):
            raise TypeError(f"NeuralODE takes a layer, not {model!r}; ode.solve takes any function")
        inspect.signature(solve).bind(model, None, tspan, None, **options)
        self.model, self.tspan, self.options = model, tspan, options

    def init(self, *args: Any, **kwargs: Any) -> tuple[Tree, Tree]:
        return self.model.init(*args, **kwargs)

    def __call__(self, x: Any, params: Tree, state: Tree, **options: Any) -> tuple[Any, Tree]:
        """Keywords replace the layer's options for this call."""
        options = {**self.options, **options}
        solution = solve(lambda t, u, p: self.model(u, p, state)[0], x, self.tspan, params, **options)
        return solution.u_end if options.get("saveat") is None else solution.u, state
