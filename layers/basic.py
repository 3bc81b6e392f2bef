"""Dense and the other layers that look at one row at a time."""

from flatgrad.ad.tree import Tree
from flatgrad.layers.activations import Activation, checked_activation
from flatgrad.layers.base import Array, Layer, Parameter, positive
from flatgrad.layers.initializers import DEFAULT_WEIGHTS, Initializer, zeros


class Dense(Layer):
    """``activation(x @ weight + bias)``, from ``(..., n_in)`` to ``(..., n_out)``.

    ``weight`` is ``(n_in, n_out)`` and ``bias`` is ``(n_out,)``.

    >>> import numpy as np
    >>> layer = Dense(4, 16, np.tanh)
    >>> layer(np.ones((32, 4)), *layer.init(0))[0].shape
    (32, 16)
    """

    def __init__(
        self,
        n_in: int,
        n_out: int,
        activation: Activation | None = None,
        *,
        use_bias: bool = True,
        weight_init: Initializer = DEFAULT_WEIGHTS,
        bias_init: Initializer = zeros,
    ) -> None:
        self.n_in, self.n_out = positive("n_in", n_in), positive("n_out", n_out)
        self.activation = checked_activation(activation)
        self.weight = Parameter((n_in, n_out), weight_init)
        self.bias = Parameter(n_out, bias_init) if use_bias else None

    def forward(self, x: Array, params: Tree, state: Tree) -> tuple[Array, Tree]:
        y = self.checked_input(x, "...", self.n_in) @ params["weight"]
        return self.activation(y + params["bias"] if self.bias else y), state
