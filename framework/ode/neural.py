"""A layer that solves an ODE whose right-hand side is another layer."""

import inspect
from typing import Any

from flatgrad.ad.extension import Tree, as_written, tree
from flatgrad.layers import Layer
from flatgrad.layers.base import Named, is_layer
from flatgrad.ode.problem import Span
from flatgrad.ode.solution import solve


class NeuralODE(Layer):
    """A layer that solves du/dt = ``model(u)``, starting from its input (Chen et al., 2018).

    The parameters and the state are the model's own. The layer state is held fixed during the solve, so that the
    right-hand side is a pure function, and is then updated as by one call of the model on the input.

    Args:
        model: The layer that computes du/dt. Its output has the shape of its input.
        tspan: The pair ``(t0, t1)``.
        **options: Keyword arguments of ``solve``.

    Examples:
        >>> node = fg.ode.NeuralODE(fg.layers.Dense(2, 2, np.tanh), (0, 1), saveat=[0, 0.5, 1])
        >>> params, state = node.init(0)
        >>> y, state = node(np.ones((32, 2), np.float32), params, state)
        >>> y.shape
        (3, 32, 2)
    """

    def __init__(self, model: Layer, tspan: Span, **options: Any) -> None:
        if not is_layer(model):
            raise TypeError(f"NeuralODE takes a layer, not {model!r}; ode.solve takes any function")
        inspect.signature(solve).bind(model, None, tspan, None, **options)
        self.model, self.tspan, self.options = model, tspan, options

    def init(self, *args: Any, **kwargs: Any) -> tuple[Tree, Tree]:
        """The model's new parameters and state. The arguments are those of ``Layer.init``."""
        return self.model.init(*args, **kwargs)

    def __call__(self, x: Tree, params: Named, state: Named, **options: Any) -> tuple[Tree, Named]:
        """Solve from ``x``.

        Args:
            x: The state at ``t0``.
            params: The model's parameters.
            state: The model's layer state.
            **options: Keyword arguments of ``solve``, which override the layer's for this call.

        Returns:
            The output and the new layer state. The output is the solution at ``t1``, with the shape of ``x``, or with
            ``saveat`` the saved states, of shape ``(saves, *x.shape)``.
        """
        options, model = {**self.options, **options}, as_written(self.model)
        solution = solve(lambda t, u, p: model(u, p, state)[0], x, self.tspan, params, **options)
        y = solution.u_end if options.get("saveat") is None else solution.u
        return y, model(x, params, state)[1] if tree.leaves(state) else state
