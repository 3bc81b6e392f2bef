"""Each layer's output and gradients beside PyTorch's, on dicts and on a ComponentArray, plain and compiled."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pytest
from oracles import assert_same, check_batched, check_derivatives, random_like

import flatgrad as fg
from flatgrad import layers, tree
from flatgrad.layers import Chain, Dense

torch = pytest.importorskip("torch", reason="make test-oracles installs it")
F = torch.nn.functional
pytestmark = pytest.mark.oracle


class Row(NamedTuple):
    layer: Any
    x: Any  # a shape, or a function from a generator to the input
    oracle: Callable  # of the input and the parameters, as tensors in flatgrad's layout
    options: dict = {}  # noqa: RUF012
    state: Callable = lambda state: state


def inputs(*shapes):
    return lambda rng: tuple(rng.standard_normal(shape) for shape in shapes)


def channels_first(function):
    return lambda x, p: function(x.movedim(-1, 1), p).movedim(1, -1)


def linear(x, p):
    return F.linear(x, p["weight"].T, p.get("bias"))


def conv(shape, n_out, kernel, pad=None, **options):
    """``pad`` is the explicit padding, last axis first, that the layer's own amounts to."""
    function = getattr(F, f"conv{len(shape) - 2}d")

    def oracle(x, p):
        weight = p["weight"].movedim((-1, -2), (0, 1))
        own = {key: value for key, value in options.items() if key != "use_bias" and not (pad and key == "padding")}
        return function(F.pad(x, pad) if pad else x, weight, p.get("bias"), **own)

    return Row(layers.Conv(shape[-1], n_out, kernel, **options), shape, channels_first(oracle))


def circular(shape, kernel, margins, **options):
    def oracle(x, p):
        for axis, (before, after) in enumerate(margins, 2):
            x = x.index_select(axis, torch.arange(-before, x.shape[axis] + after) % x.shape[axis])
        return getattr(F, f"conv{len(margins)}d")(x, p["weight"].movedim((-1, -2), (0, 1)), p["bias"], **options)

    return Row(layers.Conv(shape[-1], 3, kernel, padding="circular", **options), shape, channels_first(oracle))


def upsample(shape, theirs, *args, **options):
    return Row(layers.Upsample(*args, **options), shape, channels_first(lambda x, p: F.interpolate(x, **theirs)))


SINGULAR = np.array([0.5, -0.5, 0.1, 0.7])


def weight_norm(x, p):
    module = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(3, 4).double())
    return F.linear(
        x, module.parametrizations.weight[0](p["weight_length"][:, None], p["layer"]["weight"].T), p["layer"]["bias"]
    )


def spectral_norm(training):
    def oracle(x, p):
        module = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(3, 4).double(), n_power_iterations=2)
        norm, weight = module.parametrizations.weight[0].train(training), p["layer"]["weight"].T
        norm._u = torch.tensor(SINGULAR)
        norm._v = F.normalize(weight.detach().T @ norm._u, dim=0)
        return F.linear(x, norm(weight), p["layer"]["bias"])

    return oracle


def conv_transpose(shape, n_out, kernel, crop=..., **options):
    function = getattr(F, f"conv_transpose{len(shape) - 2}d")

    def oracle(x, p):
        weight = torch.cat(p["weight"].movedim((-2, -1), (0, 1)).chunk(options.get("groups", 1), 1))
        own = {key: value for key, value in options.items() if crop is ... or key != "padding"}
        return function(x, weight, p["bias"], **own)[crop]

    return Row(layers.ConvTranspose(shape[-1], n_out, kernel, **options), shape, channels_first(oracle))


def pool(layer, function, x, kernel, **options):
    return Row(layer(kernel, **options), x, channels_first(lambda x, p: function(x, kernel, **options)))


def torch_module(module, p, *args):
    """Call one of PyTorch's recurrent modules with a cell's parameters."""
    own = {name: p[name.removesuffix("_l0")].t() for name, _ in module.named_parameters()}
    return torch.func.functional_call(module, own, args)


def cell(ours, theirs, x, **options):
    def oracle(x, p):
        carry = torch_module(theirs(3, 4, bias=not options), p, *(x if isinstance(x, tuple) else (x,)))
        return tree.leaves(carry)[0], carry

    return Row(ours(3, 4, **options), x, oracle)


def recurrence(ours, module, x=(2, 5, 3), reverse=False):
    def oracle(x, p):
        x, *carry = x if isinstance(x, tuple) else (x,)
        y, carry = torch_module(module, p["cell"], x.flip(1) if reverse else x, *tree.map(lambda c: c[None], carry))
        return y.flip(1) if reverse else y, tree.map(lambda c: c[0], carry)

    return Row(layers.Recurrence(ours, return_sequence=True, return_carry=True, reverse=reverse), x, oracle)


def torch_rnn(kind, **options):
    return kind(3, 4, batch_first=True, dtype=torch.float64, **options)


LENGTHS = np.array([5, 2, 3])


def packed_lstm(x, p):
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, LENGTHS, batch_first=True, enforce_sorted=False)
    y, carry = torch_module(torch_rnn(torch.nn.LSTM), p["cell"], packed)
    return torch.nn.utils.rnn.pad_packed_sequence(y, batch_first=True)[0], (carry[0][0], carry[1][0])


def bidirectional_gru(x, p):
    module = torch_rnn(torch.nn.GRU, bidirectional=True)
    own = {f"{name}_l0": value.t() for name, value in p["layer_1"]["cell"].items()}
    own |= {f"{name}_l0_reverse": value.t() for name, value in p["layer_2"]["cell"].items()}
    return tuple(torch.func.functional_call(module, own, x)[1])


def attention(x, mask=None, **options):
    def oracle(x, p):
        q, k, v = (a.movedim(-2, 0) for a in ((x[0], x[1], x[-1]) if isinstance(x, tuple) else (x, x, x)))
        allowed = np.broadcast_to(True if mask is None else mask, (*q.shape[1:-1], 2, len(q), len(k)))
        allowed = np.tril(allowed, allowed.shape[-1] - allowed.shape[-2]) if options.get("causal") else allowed
        names, biased = ("query", "key", "value"), "bias" in p["query"]
        y, _ = F.multi_head_attention_forward(
            *(q, k, v, 6, 2, None, torch.cat([p[name]["bias"] for name in names]) if biased else None),
            *(None, None, False, 0.0, p["output"]["weight"].T, p["output"].get("bias")),
            attn_mask=torch.tensor(~allowed.reshape(-1, len(q), len(k))),
            need_weights=False,
            use_separate_proj_weight=True,
            **{f"{name[0]}_proj_weight": p[name]["weight"].T for name in names},
        )
        return y.movedim(0, -2)

    return Row(layers.MultiHeadAttention(6, 2, **options), x, oracle, {} if mask is None else {"mask": mask})


def batch_norm(mean=None, variance=None):
    running = [None if a is None else torch.tensor(a) for a in (mean, variance)]
    return channels_first(lambda x, p: F.batch_norm(x, *running, p.get("weight"), p.get("bias"), mean is None))


def activation(ours, theirs):
    return Row(Chain(ours), lambda rng: 3 * rng.standard_normal((3, 7)), lambda x, p: theirs(x))


def with_ties(rng):
    return rng.integers(0, 2, (2, 5, 6, 3)).astype(float)


MEAN, VARIANCE = np.array([0.5, -1.0, 2.0]), np.array([0.25, 4.0, 1.5])
PADDED_KEYS = np.array([[1, 1, 1, 1, 0], [1, 1, 0, 0, 0]], bool)[:, None, None]

# Each family is compiled as one function.
# fmt: off
FAMILIES = {
    "basic": {
        "dense": Row(Dense(3, 4, np.tanh), (5, 3), lambda x, p: torch.tanh(linear(x, p))),
        "dense unbatched": Row(Dense(3, 4), (3,), linear),
        "dense no bias": Row(Dense(3, 4, use_bias=False), (2, 5, 3), linear),
        "embedding": Row(layers.Embedding(5, 3), lambda rng: np.array([[4, 0, 4], [1, 4, 2]]),
                         lambda x, p: F.embedding(x, p["weight"])),
        "flatten": Row(layers.Flatten(), (2, 3, 4), lambda x, p: x.flatten(1)),
        "dropout in test mode": Row(layers.Dropout(0.5), (2, 3), lambda x, p: F.dropout(x, 0.5, False),
                                    state=layers.testmode),
        "chain": Row(Chain(Dense(3, 4), np.sin, head=Chain(Dense(4, 2))), (5, 3),
                     lambda x, p: linear(torch.sin(linear(x, p["layer_1"])), p["head"]["layer_1"])),
        "parallel": Row(layers.Parallel(np.add, Dense(3, 3), np.sin, last=Dense(3, 3)), (5, 3),
                        lambda x, p: linear(x, p["layer_1"]) + torch.sin(x) + linear(x, p["last"])),
        "parallel inputs": Row(layers.Parallel(lambda a, b: np.concatenate([a, b], -1), Dense(3, 2), Dense(4, 1)),
                               inputs((5, 3), (5, 4)),
                               lambda x, p: torch.cat([linear(x[0], p["layer_1"]), linear(x[1], p["layer_2"])], -1)),
        "skip": Row(layers.SkipConnection(Dense(3, 3)), (5, 3), lambda x, p: linear(x, p["layer"]) + x),
        "skip order": Row(layers.SkipConnection(Dense(3, 3), np.subtract), (5, 3),
                          lambda x, p: linear(x, p["layer"]) - x),
    },
    "activations": {
        **{name: activation(getattr(layers, name), getattr(F, name))
           for name in ["relu", "leaky_relu", "elu", "selu", "sigmoid", "silu", "softplus", "mish"]},
        "gelu": activation(layers.gelu, functools.partial(F.gelu, approximate="tanh")),
        "exact gelu": activation(functools.partial(layers.gelu, approximate=False), F.gelu),
        "softmax": activation(layers.softmax, lambda x: F.softmax(x, -1)),
        "log_softmax": activation(layers.log_softmax, lambda x: F.log_softmax(x, -1)),
    },
    "convolution": {
        "conv 1-D": conv((2, 7, 3), 4, 3),
        "conv 1-D options": conv((2, 11, 4), 6, (3,), stride=2, padding=3, dilation=2, groups=2),
        "conv 1-D causal": conv((2, 6, 2), 3, 3, pad=(2, 0), padding=[(2, 0)], use_bias=False),
        "conv 2-D": conv((2, 5, 6, 3), 4, (3, 2), padding=1),
        "conv 2-D options": conv((2, 8, 7, 6), 4, (2, 3), stride=(3, 2), padding=(1, 2), dilation=(1, 2), groups=2),
        "conv same": conv((1, 5, 4, 2), 3, (3, 3), padding="same", dilation=(2, 1)),
        "conv same strided": conv((1, 6, 5, 2), 3, (3, 4), pad=(1, 2, 0, 1), padding="same", stride=2),
        "conv pointwise": conv((2, 3, 3, 2), 3, (1, 1), padding="valid"),
        "conv depthwise": conv((2, 5, 4, 3), 6, (3, 2), groups=3, padding=1, stride=(2, 1)),
        "conv circular": circular((2, 5, 4, 2), (3, 2), [(1, 1), (0, 1)]),
        "conv circular strided": circular((2, 7, 2), 3, [(1, 1)], stride=2),
        "conv circular twice round": circular((1, 2, 2), 4, [(3, 3)], dilation=2),
        "conv 3-D": conv((1, 3, 4, 3, 2), 2, (2, 3, 2)),
    },
    "transposed convolution": {
        "transposed 1-D": conv_transpose((2, 5, 3), 2, 3),
        "transposed 1-D gaps": conv_transpose((2, 3, 2), 3, 2, stride=3, output_padding=2),
        "transposed 2-D": conv_transpose((2, 3, 4, 4), 6, (3, 2), stride=(2, 3), padding=(1, 2), dilation=(1, 2),
                                         output_padding=(1, 0), groups=2),
        "transposed same": conv_transpose((1, 3, 2, 2), 2, (3, 4), np.s_[..., :6, 1:5], stride=2, padding="same"),
    },
    "resizing": {
        "nearest": upsample((2, 3, 2, 2), {"scale_factor": (2, 3)}, (2, 3)),
        "nearest size": upsample((2, 3, 2), {"size": 7}, size=7),
        "linear": upsample((2, 3, 2, 2), {"scale_factor": 3, "mode": "bilinear"}, 3, "linear"),
        "linear corners": upsample((1, 4, 2, 1, 2), {"size": (3, 5, 2), "mode": "trilinear", "align_corners": True},
                                   mode="linear", size=(3, 5, 2), align_corners=True),
    },
    "reparametrised": {
        "weight norm": Row(layers.WeightNorm(Dense(3, 4)), (2, 3), weight_norm),
        "spectral norm": Row(layers.SpectralNorm(Dense(3, 4), iterations=2), (2, 3), spectral_norm(True),
                             state=lambda state: state | {"weight_vector": SINGULAR}),
        "spectral norm in test mode": Row(layers.SpectralNorm(Dense(3, 4)), (2, 3), spectral_norm(False),
                                          state=lambda state: layers.testmode(state) | {"weight_vector": SINGULAR}),
    },
    "pooling": {
        "max 1-D": pool(layers.MaxPool, F.max_pool1d, (2, 7, 3), 2),
        "max 2-D": pool(layers.MaxPool, F.max_pool2d, (2, 7, 6, 3), (3, 2), stride=2, padding=1, dilation=(1, 2)),
        "max ties": pool(layers.MaxPool, F.max_pool2d, with_ties, (3, 2), stride=(1, 2)),
        "mean 1-D": pool(layers.MeanPool, F.avg_pool1d, (2, 7, 3), 3),
        "mean 2-D": pool(layers.MeanPool, F.avg_pool2d, (2, 7, 6, 3), (3, 2), stride=(2, 1), padding=1),
        "global max": Row(layers.GlobalMaxPool(), (2, 4, 5, 3), lambda x, p: x.amax((1, 2))),
        "global mean": Row(layers.GlobalMeanPool(), (2, 4, 3), lambda x, p: x.mean(1)),
    },
    "normalisation": {
        "batch": Row(layers.BatchNorm(3), (6, 3), batch_norm()),
        "batch images": Row(layers.BatchNorm(3, affine=False), (2, 4, 5, 3), batch_norm()),
        "batch in test mode": Row(layers.BatchNorm(3), (2, 4, 3), batch_norm(MEAN, VARIANCE),
                                  state=lambda _: {"running_mean": MEAN, "running_var": VARIANCE, "training": False}),
        "layer": Row(layers.LayerNorm(5, np.tanh), (2, 3, 5),
                     lambda x, p: torch.tanh(F.layer_norm(x, (5,), p["weight"], p["bias"]))),
        "layer two axes": Row(layers.LayerNorm((3, 5), eps=0.1, use_bias=False), (2, 3, 5),
                              lambda x, p: F.layer_norm(x, (3, 5), p["weight"], eps=0.1)),
        "rms": Row(layers.RMSNorm(5), (2, 3, 5), lambda x, p: F.rms_norm(x, (5,), p["weight"], 1e-5)),
        "group": Row(layers.GroupNorm(6, 2), (2, 3, 4, 6),
                     channels_first(lambda x, p: F.group_norm(x, 2, p["weight"], p["bias"]))),
        "instance": Row(layers.GroupNorm(3, 3, affine=False), (2, 5, 3),
                        channels_first(lambda x, p: F.instance_norm(x))),
    },
    "cells": {
        "rnn cell": cell(layers.RNNCell, torch.nn.RNNCell, inputs((2, 3), (2, 4))),
        "gru cell": cell(layers.GRUCell, torch.nn.GRUCell, inputs((2, 3), (2, 4))),
        "gru cell unbatched": cell(layers.GRUCell, torch.nn.GRUCell, (3,), use_bias=False),
        "lstm cell": cell(layers.LSTMCell, torch.nn.LSTMCell,
                          lambda rng: (rng.standard_normal((2, 3)), inputs((2, 4), (2, 4))(rng))),
    },
    "recurrence": {
        "rnn": recurrence(layers.RNNCell(3, 4, layers.relu), torch_rnn(torch.nn.RNN, nonlinearity="relu")),
        "gru reversed": recurrence(layers.GRUCell(3, 4), torch_rnn(torch.nn.GRU), inputs((2, 5, 3), (2, 4)), True),
        "lstm": recurrence(layers.LSTMCell(3, 4), torch_rnn(torch.nn.LSTM)),
        "lstm masked": Row(layers.Recurrence(layers.LSTMCell(3, 4), return_sequence=True, return_carry=True),
                           (3, 5, 3), packed_lstm, {"mask": np.arange(5) < LENGTHS[:, None]}),
        "bidirectional": Row(layers.Parallel(None, layers.Recurrence(layers.GRUCell(3, 4)),
                                             layers.Recurrence(layers.GRUCell(3, 4), reverse=True)),
                             (2, 5, 3), bidirectional_gru),
    },
    "attention": {
        "self": attention((2, 5, 6)),
        "causal unbatched": attention((4, 6), causal=True, use_bias=False),
        "memory": attention(inputs((2, 3, 6), (2, 5, 4)), PADDED_KEYS, kv_features=4),
        "query, key, value": attention(inputs((2, 3, 6), (2, 5, 6), (2, 5, 6)), PADDED_KEYS, causal=True),
    },
}
# fmt: on
ROWS = {name: row for family in FAMILIES.values() for name, row in family.items()}


class Case(NamedTuple):
    function: Callable
    x: Any
    params: dict
    weights: Any
    expected: Any

    def run(self, x, params):
        y, pullback = fg.vjp(self.function, x, params)
        return y, *pullback(self.weights)

    def check(self, found):
        y, dx, grads = found
        grads = grads.to_tree() if isinstance(grads, fg.ComponentArray) else grads
        assert_same((y, dx, grads), self.expected, rtol=1e-11, atol=1e-12)


@functools.cache
def case(name):
    row, rng = ROWS[name], np.random.default_rng(0)
    params, state = row.layer.init(rng, np.float64)
    params = tree.map(lambda p: 0.5 * rng.standard_normal(p.shape), params)  # no zero bias or unit scale
    x = row.x(rng) if callable(row.x) else rng.standard_normal(row.x)
    tensors = tree.map(lambda a: torch.tensor(a, requires_grad=a.dtype.kind == "f"), (x, params))
    outputs = row.oracle(*tensors)
    y = tree.map(lambda t: t.detach().numpy(), outputs)
    weights = tree.map(lambda a: random_like(a, rng), y)
    torch.autograd.backward(tree.leaves(outputs), [torch.tensor(w) for w in tree.leaves(weights)])
    grads = tree.map(lambda t: t.grad.numpy() if t.requires_grad else None, tensors)
    return Case(lambda x, p: row.layer(x, p, row.state(state), **row.options)[0], x, params, weights, (y, *grads))


def test_every_layer_has_a_row():
    def kinds(layer):
        members = [part for part in layer.parts.values() if isinstance(part, layers.Layer)]
        return {type(layer)}.union(*map(kinds, members))

    exported = {kind for name in layers.__all__ if isinstance(kind := getattr(layers, name), type)}
    assert exported - set().union(*(kinds(row.layer) for row in ROWS.values())) == {layers.Layer, layers.Parameter}


@pytest.mark.parametrize("container", [dict, fg.ComponentArray])
@pytest.mark.parametrize("name", ROWS)
def test_plain(name, container):
    own = case(name)
    assert_same(own.function(own.x, container(own.params)), own.expected[0], rtol=1e-11, atol=1e-12)
    own.check(own.run(own.x, container(own.params)))


@pytest.mark.parametrize("container", [dict, fg.ComponentArray])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sampled
def test_compiled(family, container):
    cases = [case(name) for name in FAMILIES[family]]
    run_all = fg.jit(lambda arguments: [own.run(*pair) for own, pair in zip(cases, arguments, strict=True)])
    for own, found in zip(cases, run_all([(own.x, container(own.params)) for own in cases]), strict=True):
        own.check(found)


@pytest.mark.parametrize("name", ROWS)
def test_float32_stays_float32(name):
    own = case(name)
    x, params = tree.map(lambda a: a.astype(np.float32) if a.dtype.kind == "f" else a, (own.x, own.params))
    expected = tree.map(lambda y: y.astype(np.float32), own.expected[0])
    assert_same(own.function(x, params), expected)
    assert_same(fg.vjp(own.function, x, params)[0], expected)


@pytest.mark.parametrize("name", ["conv 2-D options", "transposed 2-D", "batch", "group", "lstm masked", "memory"])
def test_forward_mode_second_order_and_vmap(name):
    own = case(name)
    check_derivatives(own.function, (own.x, own.params), order=2)
    check_batched(own.function, (own.x, own.params))
