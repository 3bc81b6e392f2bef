"""Rotary positions against complex rotations, and the cache against one call on the whole sequence."""

import ml_dtypes
import numpy as np
import pytest
from oracles import assert_same, check_derivatives

import flatgrad as fg
from flatgrad import layers

X = np.random.default_rng(0).normal(size=(2, 7, 8))


def turned(real, imaginary, positions, base):
    half = real.shape[-1]
    z = (real + 1j * imaginary) * np.exp(1j * positions[..., None] / base ** (np.arange(half) / half))
    return z.real, z.imag


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "jit"])
def test_rotary_is_a_product_with_a_phase(transform):
    positions = np.array([np.arange(7), np.arange(7) + 100_000])
    halves, pairs = transform(lambda x, at: (layers.rotary(x), layers.rotary(x, at, base=50, interleaved=True)))(
        X, positions
    )
    assert_same((halves[..., :4], halves[..., 4:]), turned(X[..., :4], X[..., 4:], np.arange(7), 1e4))
    assert_same((pairs[..., ::2], pairs[..., 1::2]), turned(X[..., ::2], X[..., 1::2], positions, 50), atol=1e-10)


def test_rotary_is_accurate_far_out_in_float32():
    x = X.astype(np.float32)
    assert_same(layers.rotary(x, 10**6), layers.rotary(x.astype(float), 10**6).astype(np.float32))


def test_rotary_attention_by_its_formula():
    layer = layers.MultiHeadAttention(8, 2, causal=True, rotary=True, rotary_base=100, use_bias=False)
    params, state = layer.init(0, np.float64)
    q, k, v = (np.reshape(X @ params[n]["weight"], (2, 7, 2, 4)).swapaxes(1, 2) for n in ("query", "key", "value"))
    q, k = (np.concatenate(turned(y[..., :2], y[..., 2:], np.arange(7), 100), -1) for y in (q, k))
    weights = np.tril(np.exp(q @ k.mT / 2))
    expected = (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(X.shape)
    assert_same(layer(X, params, state)[0], expected @ params["output"]["weight"])
    assert_same(layer((X[:, 5:], X), params, state)[0], layer(X, params, state)[0][:, 5:])


class Stack(layers.Layer):
    def __init__(self):
        self.blocks = [layers.MultiHeadAttention(8, 2, causal=True, rotary=flag) for flag in (True, False)]
        self.last = layers.Chain(layers.SkipConnection(layers.MultiHeadAttention(8, 4, causal=True)), np.tanh)

    def forward(self, x, params, state):
        for k in range(len(self.blocks)):
            x, state = self.apply(("blocks", k), x, params, state)
        return self.apply("last", x, params, state)


def in_pieces(x, params, state):
    model, y = Stack(), np.zeros(x.shape, x.dtype)
    y[:, :3], state = model(x[:, :3], params, layers.with_cache(model, state, len(x), x.shape[1] + 2))
    for t in range(3, x.shape[1]):
        piece, state = model(x[:, t, None], params, state)
        y[:, t] = piece[:, 0]
    return y


@pytest.mark.parametrize("wrap", [pytest.param(dict, marks=pytest.mark.slow), fg.ComponentArray])
def test_pieces_give_what_the_whole_gives(wrap):
    params, state = Stack().init(0, np.float64)
    whole = Stack()(X, params, state)[0]
    assert_same(in_pieces(X, wrap(params), state), whole)
    assert_same(fg.jit(in_pieces, strict=True)(X, wrap(params), state), whole)


@pytest.mark.slow
def test_the_loop_over_pieces_is_compiled_once():
    x, (params, state) = np.tile(X, (1, 6, 1)), Stack().init(0, np.float64)
    line = f"test_attention.py:{in_pieces.__code__.co_firstlineno + 3} "
    (row,) = [row for row in str(fg.jit(in_pieces).explain(x, params, state)).splitlines() if row.startswith(line)]
    assert "in turn" in row and "unrolled" not in row
    assert_same(fg.jit(in_pieces, strict=True)(x, params, state), Stack()(x, params, state)[0])


def test_derivatives_pass_through_the_cache():
    params, state = Stack().init(0, np.float64)
    check_derivatives(lambda x: in_pieces(x, params, state), (X[:, :5],))


def test_a_cache_takes_the_dtype_and_leaves_the_old_state_alone():
    layer, x = layers.MultiHeadAttention(8, 2, causal=True, rotary=True), X[0].astype(ml_dtypes.bfloat16)
    params, state = layer.init(0, x.dtype)
    y, filled = layer(x, params, empty := layers.with_cache(layer, state, (), 7))
    assert y.dtype == filled["cache"]["key"].dtype == x.dtype and np.array_equal(y, layer(x, params, state)[0])
    assert filled["cache"]["position"] == 7 and not empty["cache"]["key"].any() and "cache" not in state


def test_a_mask_hides_the_padding_in_a_cache():
    layer = layers.MultiHeadAttention(8, 2, causal=True, rotary=True)
    params, state = layer.init(0, np.float64)
    mask = np.arange(10) >= 2
    _, cached = layer(X[:, :6], params, layers.with_cache(layer, state, 2, 10), mask=mask)
    assert_same(layer(X[:, 6:], params, cached, mask=mask)[0], layer(X[:, 2:], params, state)[0][:, -1:])


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "jit"])
def test_a_full_cache_is_an_error(transform):
    layer = layers.MultiHeadAttention(8, 2, causal=True)
    params, state = layer.init(0)
    with pytest.raises(ValueError, match="needs a cache of 7 positions, but with_cache was given length=6"):
        transform(lambda x, state: layer(x, params, state))(X, layers.with_cache(layer, state, 2, 6))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (
            lambda m, p, s: m(X, p, layers.with_cache(m, s, 3, 9)),
            r"blocks\[0\].cache.key: has the shape \(3, 2, 9, 4\)",
        ),
        (lambda m, p, s: layers.with_cache(m, s, 2, 0), "length must be a positive integer"),
        (lambda m, p, s: layers.with_cache(layers.MultiHeadAttention(8, 2), {}, 2, 9), "nothing to cache"),
        (lambda m, p, s: layers.MultiHeadAttention(6, 2, rotary=True), "even number of features in each head"),
        (lambda m, p, s: layers.rotary(X[..., :3]), "an even number of features"),
        (lambda m, p, s: layers.rotary(X, np.arange(6)), r"positions: expected a shape that broadcasts to \(2, 7\)"),
    ],
)
def test_bad_input_is_named(action, message):
    with pytest.raises(ValueError, match=message):
        action(Stack(), *Stack().init(0))
