"""A layer that solves an ODE whose right-hand side is another layer."""

import inspect
from typing import Any

from flatgrad.ad.extension import Tree, as_written, tree
from flatgrad.layers import Layer
from flatgrad.layers.base import Named, is_layer
from flatgrad.ode.problem import Span
from flatgrad.ode.solution import solve


class NeuralODE(Layer):
    """Solves du/dt = ``model(u)`` over ``tspan``, starting from its input. The ``options`` are those of ``solve``.

    The output is the state at the end, with the input's shape, or with ``saveat`` the saved states, time first. The
    parameters and the state are the model's own. The state is held fixed during the solve, so that f is a
    function, and then moves as in one call of the model on the input.

    >>> import numpy as np
    >>> from flatgrad import layers
    >>> node = NeuralODE(layers.Dense(2, 2, np.tanh), (0, 1), saveat=[0, 0.5, 1])
    >>> node(np.ones((32, 2), np.float32), *node.init(0))[0].shape
    (3, 32, 2)
    """

    def __init__(self, model: Layer, tspan: Span, **options: Any) -> None:
        if not is_layer(model):
            raise TypeError(f"NeuralODE takes a layer, not {model!r}; ode.solve takes any function")
        inspect.signature(solve).bind(model, None, tspan, None, **options)
        self.model, self.tspan, self.options = model, tspan, options

    def init(self, *args: Any, **kwargs: Any) -> tuple[Tree, Tree]:
        return self.model.init(*args, **kwargs)

    def __call__(self, x: Tree, params: Named, state: Named, **options: Any) -> tuple[Tree, Named]:
        """Keywords replace the layer's options for this call."""
        options, model = {**self.options, **options}, as_written(self.model)
        solution = solve(lambda t, u, p: model(u, p, state)[0], x, self.tspan, params, **options)
        y = solution.u_end if options.get("saveat") is None else solution.u
        return y, model(x, params, state)[1] if tree.leaves(state) else state
