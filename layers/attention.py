"""Scaled dot-product attention with several heads."""

import math

import numpy as np

from flatgrad.ad.core.dtypes import finfo
from flatgrad.ad.core.types import Array, ArrayLike, Params, Tree
from flatgrad.layers.activations import softmax
from flatgrad.layers.base import Layer, LayerError, Named, positive
from flatgrad.layers.basic import Dense, Dropout, product
from flatgrad.layers.initializers import DEFAULT_WEIGHTS, Initializer


class MultiHeadAttention(Layer):
    """Attention from ``(..., queries, features)`` to the same shape (Vaswani et al., 2017).

    The input is ``x`` for self-attention, or the tuple ``(query, memory)`` or ``(query, key, value)``, in which the
    keys and values are ``(..., keys, kv_features)``. The members ``query``, ``key``, ``value`` and ``output`` are
    `Dense` layers; ``dropout`` acts on the attention weights.

    With ``causal``, the last query sees every key, and each query before it one fewer: a short query is the end of
    the sequence. The call also takes a boolean ``mask`` that broadcasts to ``(..., heads, queries, keys)`` and is true
    where a query may look. A query that may look nowhere gathers zeros.

    >>> layer = MultiHeadAttention(16, heads=4, causal=True)
    >>> layer(np.ones((10, 5, 16)), *layer.init(0))[0].shape
    (10, 5, 16)
    """

    def __init__(
        self,
        features: int,
        heads: int,
        *,
        kv_features: int | None = None,
        causal: bool = False,
        dropout: float = 0.0,
        use_bias: bool = True,
        weight_init: Initializer = DEFAULT_WEIGHTS,
    ) -> None:
        self.features, self.heads, self.causal = positive("features", features), positive("heads", heads), causal
        self.kv_features = self.features if kv_features is None else positive("kv_features", kv_features)
        if features % heads:
            raise ValueError(f"heads={heads} must divide features={features}")
        options: Params = {} if use_bias else {"use_bias": False}
        options |= {} if weight_init is DEFAULT_WEIGHTS else {"weight_init": weight_init}
        self.query = Dense(features, features, **options)
        self.key = Dense(self.kv_features, features, **options)
        self.value = Dense(self.kv_features, features, **options)
        self.dropout = Dropout(dropout) if dropout else None
        self.output = Dense(features, features, **options)

    def forward(self, x: Tree, params: Named, state: Named, mask: ArrayLike | None = None) -> tuple[Array, Named]:
        q, k, v = (
            self._split_heads(self.apply(name, own, params, state)[0])
            for name, own in zip(("query", "key", "value"), self._inputs(x), strict=True)
        )
        weights = self._weights(product(q / math.sqrt(q.shape[-1]), np.swapaxes(k, -1, -2)), mask)
        if self.dropout:
            weights, state = self.apply("dropout", weights, params, state)
        y = np.swapaxes(product(weights, v), -2, -3)
        return self.apply("output", y.reshape(*y.shape[:-2], self.features), params, state)

    def _inputs(self, x: Tree) -> tuple[Array, Array, Array]:
        given = x if isinstance(x, tuple) else (x, x)
        if len(given) not in (2, 3):
            raise LayerError(
                f"{self.label} expected x, (query, memory) or (query, key, value), not {len(given)} inputs"
            )
        query = self.checked_input(given[0], "...", "queries", self.features)
        key = self.checked_input(given[1], *query.shape[:-2], "keys", self.kv_features)
        return query, key, self.checked_input(given[-1], *key.shape)

    def _split_heads(self, x: Array) -> Array:
        return np.swapaxes(x.reshape(*x.shape[:-1], self.heads, self.features // self.heads), -2, -3)

    def _weights(self, scores: Array, mask: ArrayLike | None) -> Array:
        allowed = None if mask is None else self.checked_mask(mask, scores.shape)
        if self.causal:
            queries, keys = (np.arange(n, like=scores) for n in scores.shape[-2:])
            earlier = keys <= queries[:, None] + (len(keys) - len(queries))
            allowed = earlier if allowed is None else allowed & earlier
        if allowed is None:
            return softmax(scores)
        # A finite floor keeps a row with nothing allowed from becoming NaN.
        weights = softmax(np.where(allowed, scores, finfo(scores.dtype).min))
        return weights if mask is None and scores.shape[-2] <= scores.shape[-1] else np.where(allowed, weights, 0)
