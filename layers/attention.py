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
    """Attention from ``(..., queries, features)`` to the same shape (Vaswani et al., 2017).

    The input is ``x`` for self-attention, or the tuple ``(query, memory)`` or ``(query, key, value)``, in which the
    keys and values are ``(..., keys, kv_features)``. The members ``query``, ``key``, ``value`` and ``output`` are
    `Dense` layers; ``dropout`` acts on the attention weights.

    With ``causal``, the last query sees every key, and each query before it one fewer: a short query is the end of
    the sequence. The call also takes a boolean ``mask`` that broadcasts to ``(..., heads, queries, keys)`` and is true
    where a query may look. A query that may look nowhere gathers zeros.

    With ``rotary``, each head's queries and keys go through `rotary` with ``rotary_base``. A causal layer whose state
    is from `with_cache` takes a sequence in pieces; ``keys`` in its mask is then the cache's length.

    >>> layer = MultiHeadAttention(16, heads=4, causal=True)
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
        """A copy of one of the cache's arrays, with these rows after those that it holds."""
        old, start, count = as_array(cache[name]), cache["position"], new.shape[-2]
        if old.shape[:-2] + old.shape[-1:] != new.shape[:-2] + new.shape[-1:]:
            raise LayerError(
                f"has the shape {old.shape}, which does not suit a batch of {new.shape[:-3]}", "cache", name
            )
        debug.check_with(start + count <= old.shape[-2], functools.partial(self._full, old.shape[-2]), start + count)
        rows = asarray(old if isinstance(new, np.ndarray) else np.asarray(old, like=new)).astype(new.dtype)
        rows[..., _positions(new, start), :] = new
        return rows

    def _full(self, length: int, member: Shape, needed: int) -> LayerError:
        return LayerError(f"{self.label} needs room for {needed} positions, but with_cache was given length={length}")

    def _weights(self, scores: Array, mask: ArrayLike | None, first: Scalar) -> Array:
        allowed = None if mask is None else self.checked_mask(mask, scores.shape)
        if self.causal:
            earlier = np.arange(scores.shape[-1], like=scores) <= _positions(scores, first)[:, None]
            allowed = earlier if allowed is None else allowed & earlier
        if allowed is None:
            return softmax(scores)
        # A finite floor keeps a row with nothing allowed from becoming NaN.
        weights = softmax(np.where(allowed, scores, finfo(scores.dtype).min))
        return weights if mask is None and type(first) is int and first >= 0 else np.where(allowed, weights, 0)


def _positions(x: Array, first: Scalar) -> Array:
    return np.arange(x.shape[-2], like=x) + first


def with_cache(model: Layer, state: TreeT, batch: int | Shape, length: int, dtype: DTypeLike = np.float32) -> TreeT:
    """The state of ``model``, with an empty key-value cache for each causal `MultiHeadAttention` in it.

    Each call then takes only the next positions of the sequence, and gives what one call on all of it would give for
    those. ``batch`` is the shape of the input's leading axes, and ``length`` the most positions that it will get.
    The cache takes the dtype of the keys at the first call, so ``dtype`` matters only to the carry of a loop function.

    >>> layer, x = MultiHeadAttention(8, heads=2, causal=True, rotary=True), np.eye(8)[None, :3]
    >>> params, state = layer.init(0)
    >>> _, cached = layer(x[:, :2], params, with_cache(layer, state, batch=1, length=16))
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
