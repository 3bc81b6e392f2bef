"""Scaled dot-product attention with several heads."""

import functools
import math
from typing import Any

import numpy as np

from flatgrad.ad import asarray
from flatgrad.ad.core.dtypes import finfo
from flatgrad.ad.core.types import Array, ArrayLike, DTypeLike, Params, Scalar, Shape, Tree, TreeT
from flatgrad.ad.transforms import debug
from flatgrad.layers.activations import softmax
from flatgrad.layers.base import Layer, LayerError, Named, as_array, map_sublayer_states, positive
from flatgrad.layers.basic import Dense, Dropout, product
from flatgrad.layers.initializers import DEFAULT_WEIGHTS, Initializer
from flatgrad.layers.positions import rotary


class MultiHeadAttention(Layer):
    """Scaled dot-product attention with several heads (Vaswani et al., 2017).

    Each head computes ``softmax(q @ k.T / sqrt(features / heads)) @ v``. The sublayers ``query``, ``key``, ``value``
    and ``output`` are `Dense` layers.

    The input is ``x`` for self-attention, or the tuple ``(query, memory)`` or ``(query, key, value)``. Queries and the
    output have shape ``(..., queries, features)``; keys and values have shape ``(..., keys, kv_features)``.

    The call also takes a boolean ``mask`` that broadcasts to ``(..., heads, queries, keys)`` and is true where a query
    may attend to a key. A query whose keys are all masked gets attention weights of zero. With a state from
    `with_cache`, a causal layer takes a sequence in pieces, and ``keys`` in the mask's shape is the cache's length.

    Args:
        features: The size of the last axis of the queries and the output.
        heads: The number of heads, which must divide ``features``.
        kv_features: The size of the last axis of the keys and values; ``features`` by default.
        causal: Whether to hide later positions. The last query sees every key, and each earlier query one key fewer, so
            queries that are fewer than the keys are aligned with the end of the sequence.
        rotary: Whether to apply `rotary` to each head's queries and keys.
        rotary_base: The ``base`` of `rotary`.
        dropout: The dropout rate of the attention weights.
        use_bias: Whether the four `Dense` layers have biases.
        weight_init: The initialiser of their weights.

    Examples:
        >>> layer = fg.layers.MultiHeadAttention(16, heads=4, causal=True)
        >>> layer(np.ones((10, 5, 16)), *layer.init(0))[0].shape
        (10, 5, 16)
    """

    rotary_base: float | None = None

    def __init__(
        self,
        features: int,
        heads: int,
        *,
        kv_features: int | None = None,
        causal: bool = False,
        rotary: bool = False,
        rotary_base: float = 1e4,
        dropout: float = 0.0,
        use_bias: bool = True,
        weight_init: Initializer = DEFAULT_WEIGHTS,
    ) -> None:
        self.features, self.heads, self.causal = positive("features", features), positive("heads", heads), causal
        self.kv_features = self.features if kv_features is None else positive("kv_features", kv_features)
        if features % heads:
            raise ValueError(f"heads={heads} must divide features={features}")
        if rotary and (features // heads % 2 or not rotary_base > 0):
            raise ValueError(
                f"rotary positions need an even number of features in each head and a positive rotary_base, not "
                f"{features // heads} and {rotary_base}"
            )
        if rotary:
            self.rotary_base = float(rotary_base)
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
        cache = state.get("cache") if state else None
        start = 0 if cache is None else cache["position"]
        end = start + k.shape[-2]
        first = end - q.shape[-2] if self.causal else 0  # the position of the first query
        if self.rotary_base:
            q, k = (rotary(y, _positions(y, at), base=self.rotary_base) for y, at in ((q, first), (k, start)))
        if cache is not None:
            k, v = self._appended(cache, "key", k), self._appended(cache, "value", v)
            state = {**state, "cache": {"key": k, "value": v, "position": end}}
        weights = self._weights(product(q / math.sqrt(q.shape[-1]), np.swapaxes(k, -1, -2)), mask, first)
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

    def _appended(self, cache: Named, name: str, new: Array) -> Array:
        """A copy of the cached keys or values, with ``new`` written at the cache's current position."""
        old, start, count = as_array(cache[name]), cache["position"], new.shape[-2]
        if old.shape[:-2] + old.shape[-1:] != new.shape[:-2] + new.shape[-1:]:
            raise LayerError(
                f"has the shape {old.shape}, which does not suit a batch of {new.shape[:-3]}", "cache", name
            )
        debug.check_with(start + count <= old.shape[-2], functools.partial(self._full, old.shape[-2]), start + count)
        rows = asarray(old if isinstance(new, np.ndarray) else np.asarray(old, like=new)).astype(new.dtype)
        rows[..., _positions(new, start), :] = new
        return rows

    def _full(self, length: int, batch_index: Shape, needed: int) -> LayerError:
        return LayerError(f"{self.label} needs a cache of {needed} positions, but with_cache was given length={length}")

    def _weights(self, scores: Array, mask: ArrayLike | None, first: Scalar) -> Array:
        allowed = None if mask is None else self.checked_mask(mask, scores.shape)
        if self.causal:
            earlier = np.arange(scores.shape[-1], like=scores) <= _positions(scores, first)[:, None]
            allowed = earlier if allowed is None else allowed & earlier
        if allowed is None:
            return softmax(scores)
        # A finite floor keeps a fully masked row from becoming NaN.
        weights = softmax(np.where(allowed, scores, finfo(scores.dtype).min))
        return weights if mask is None and type(first) is int and first >= 0 else np.where(allowed, weights, 0)


def _positions(x: Array, first: Scalar) -> Array:
    return np.arange(x.shape[-2], like=x) + first


def with_cache(model: Layer, state: TreeT, batch: int | Shape, length: int, dtype: DTypeLike = np.float32) -> TreeT:
    """Add an empty key-value cache to the state of each causal `MultiHeadAttention` in a model.

    Each call of the model then takes only the next positions of the sequence, and returns for them what one call on the
    whole sequence would.

    Args:
        model: A layer that is, or contains, a causal `MultiHeadAttention`.
        state: The model's state.
        batch: The shape of the input's leading axes, before time and features.
        length: The capacity of the cache, in positions.
        dtype: The dtype of the empty cache. The first call converts it to that of the keys, so it matters only where
            the state is the carry of `scan` or another loop function.

    Returns:
        A new state that holds the caches.

    Raises:
        ValueError: If the model has no causal attention layer.

    Examples:
        >>> layer, x = fg.layers.MultiHeadAttention(8, heads=2, causal=True), np.eye(8)[None, :3]
        >>> params, state = layer.init(0)
        >>> _, cached = layer(x[:, :2], params, fg.layers.with_cache(layer, state, batch=1, length=16))
        >>> np.allclose(layer(x[:, 2:], params, cached)[0], layer(x, params, state)[0][:, 2:])
        True
    """
    if not isinstance(model, Layer):
        raise TypeError(f"with_cache(model, state, batch, length) takes a layer first, not a {type(model).__name__}")
    axes = tuple(positive("batch", n) for n in (batch if isinstance(batch, tuple | list) else [batch]))
    found = []

    def visit(layer: Layer, own: Any) -> Any:
        if not (isinstance(layer, MultiHeadAttention) and layer.causal):
            return map_sublayer_states(layer, own, visit)
        found.append(shape := (*axes, layer.heads, positive("length", length), layer.features // layer.heads))
        cache = {"key": np.zeros(shape, dtype), "value": np.zeros(shape, dtype), "position": np.int64(0)}
        return {**(own or {}), "cache": cache}

    state = visit(model, state)
    if not found:
        raise ValueError(f"{model.label} has no MultiHeadAttention with causal=True, and so nothing to cache")
    return state
