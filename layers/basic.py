"""Dense, Embedding, Flatten and Dropout."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from flatgrad.ad import asarray, cond
from flatgrad.ad.core.dtypes import is_half, widened
from flatgrad.ad.core.types import Array, Key, Tree
from flatgrad.ad.numpy import random
from flatgrad.ad.numpy.handle import is_handle
from flatgrad.ad.python import as_written
from flatgrad.ad.transforms import debug
from flatgrad.layers.activations import Activation, checked_activation
from flatgrad.layers.base import Layer, LayerError, Named, Parameter, as_array, positive, probability
from flatgrad.layers.initializers import DEFAULT_WEIGHTS, Initializer, normal, zeros

_STANDARD_NORMAL = normal(1.0)


def product(a: Array, b: Array) -> Array:
    """``a @ b``, computed in float32 for half precision. NumPy's is slow for float16 and promotes bfloat16."""
    dtype = np.promote_types(a.dtype, b.dtype)
    return (widened(a) @ widened(b)).astype(dtype) if is_half(dtype) else a @ b


class Dense(Layer):
    """A fully connected layer: ``activation(x @ weight + bias)``.

    It maps ``(..., n_in)`` to ``(..., n_out)``. ``weight`` has shape ``(n_in, n_out)`` and ``bias`` has shape
    ``(n_out,)``.

    Args:
        n_in: The number of input features.
        n_out: The number of output features.
        activation: An elementwise function applied to the output, such as ``np.tanh``. None is the identity.
        use_bias: Whether to add a learnt ``bias``.
        weight_init: The initialiser of ``weight``.
        bias_init: The initialiser of ``bias``.

    Examples:
        >>> layer = fg.layers.Dense(4, 16, np.tanh)
        >>> params, state = layer.init(0)
        >>> y, state = layer(np.ones((32, 4)), params, state)
        >>> y.shape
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

    def forward(self, x: Array, params: Named, state: Named) -> tuple[Array, Named]:
        y = product(self.checked_input(x, "...", self.n_in), params["weight"])
        return as_written(self.activation)(y + params["bias"] if self.bias else y), state


class Embedding(Layer):
    """A lookup table that maps integers of shape ``(...)`` to vectors, ``(..., features)``.

    The table is ``weight``, of shape ``(n_tokens, features)``. An index outside ``range(n_tokens)``, even a negative
    one, raises IndexError.

    Args:
        n_tokens: The number of rows in the table.
        features: The length of each row.
        weight_init: The initialiser of ``weight``; standard normal by default.

    Examples:
        >>> layer = fg.layers.Embedding(1000, 8)
        >>> layer([[3, 999, 3]], *layer.init(0))[0].shape
        (1, 3, 8)
    """

    def __init__(self, n_tokens: int, features: int, *, weight_init: Initializer = _STANDARD_NORMAL) -> None:
        self.n_tokens = positive("n_tokens", n_tokens)
        self.weight = Parameter((n_tokens, positive("features", features)), weight_init)

    def forward(self, x: Array, params: Named, state: Named) -> tuple[Array, Named]:
        x, table = as_array(x), params["weight"]
        if x.dtype.kind not in "iu":
            raise LayerError(f"{self.label} expected integer indices, found {x.dtype}")
        debug.check_with((x >= 0) & (x < self.n_tokens), self._out_of_range, x)
        rows = (asarray(table) if is_handle(x) else table)[x.reshape(-1)]
        return rows.reshape(*x.shape, table.shape[1]), state

    def _out_of_range(self, batch_index: tuple[int, ...], index: int) -> IndexError:
        return IndexError(f"{self.label} got the index {int(index)}, which is not in range({self.n_tokens})")


class Flatten(Layer):
    """Reshapes ``(batch, ...)`` to ``(batch, features)``. It takes no arguments and has no parameters.

    Examples:
        >>> fg.layers.Flatten()(np.ones((10, 4, 4, 3)), {}, {})[0].shape
        (10, 48)
    """

    def forward(self, x: Array, params: Named, state: Named) -> tuple[Array, Named]:
        x = self.checked_input(x, "batch", "...")
        return x.reshape(len(x), math.prod(x.shape[1:])), state


class Dropout(Layer):
    """In training mode, zeroes each element with probability ``rate`` and divides the others by ``1 - rate``.

    In test mode it is the identity. The random key is part of the state, so pass the state that each call returns to
    the next.

    Args:
        rate: The probability of dropping an element, from 0 to 1.
        broadcast_axes: The axes along which one draw is shared. For images, ``(1, 2)`` drops whole channels.

    Examples:
        >>> layer = fg.layers.Dropout(0.5)
        >>> params, state = layer.init(0)
        >>> np.unique(layer(np.ones(100), params, state)[0])
        array([0., 2.])
        >>> layer(np.ones(2), params, fg.layers.testmode(state))[0]
        array([1., 1.])
    """

    def __init__(self, rate: float, *, broadcast_axes: int | Sequence[int] = ()) -> None:
        self.rate, self.broadcast_axes = probability("rate", rate), broadcast_axes

    def initial_state(self, rng: np.random.Generator, dtype: np.dtype) -> dict[str, Tree]:
        return {"key": random.key(int(rng.integers(2**63))), "training": True}

    def forward(self, x: Array, params: Named, state: Named) -> tuple[Array, Named]:
        x = as_array(x)
        if not self.rate:
            return x, state
        training, key = self.checked_state(state, "training", "key")
        x = x.astype(np.result_type(x.dtype, 1.0), copy=False)
        # cond, because the flag is traced when the state is the carry of a compiled loop.
        y, key = cond(training, lambda: self._drop(x, key), lambda: (x, key))
        return y, {**state, "key": key}

    def _drop(self, x: Array, key: Key) -> tuple[Array, Key]:
        shared = normalize_axis_tuple(self.broadcast_axes, x.ndim, f"broadcast_axes of {self.label}")
        key, own = random.split(key)
        shape = tuple(1 if axis in shared else n for axis, n in enumerate(x.shape))
        keep = random.bernoulli(own, np.float32(1 - self.rate), shape)
        return np.where(keep, x * (1 / (1 - self.rate) if self.rate < 1 else 1), 0), key
