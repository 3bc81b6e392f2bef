"""The layer protocol: initialisation, users' own layers, printing and errors."""

import copy
import pickle
import re

import numpy as np
import pytest
from oracles import assert_same

import flatgrad as fg
from flatgrad import layers, tree
from flatgrad.layers import Chain, Dense


class Gated(layers.Layer):
    def __init__(self, features):
        self.gain = layers.Parameter(features, layers.constant(2.0))
        self.gate = Dense(features, features, layers.sigmoid)

    def initial_state(self, rng, dtype):
        return {"calls": np.int64(0)}

    def forward(self, x, params, state):
        gate, state = self.apply("gate", x, params, state)
        return params["gain"] * gate * x, {**state, "calls": state["calls"] + 1}


class Shift:
    """The bare protocol, without the base class."""

    def init(self, rng, dtype):
        return {"by": np.ones(3, dtype)}, {}

    def __call__(self, x, params, state):
        return x + params["by"], state


def test_names_shapes_and_dtype():
    params, state = Chain(Dense(4, 16), np.tanh, head=Dense(16, 2, use_bias=False)).init(0)
    shapes = {"layer_1": {"weight": (4, 16), "bias": (16,)}, "layer_2": {}, "head": {"weight": (16, 2)}}
    assert tree.map(np.shape, params) == shapes
    assert {leaf.dtype for leaf in tree.leaves(params)} == {np.dtype(np.float32)}
    assert state == {"layer_1": {}, "layer_2": {}, "head": {}}


def test_a_seed_decides_the_parameters_in_any_dtype():
    model = Chain(*[Dense(3, 3)] * 2)
    params = model.init(7)[0]
    assert_same(model.init(np.random.default_rng(7))[0], params)
    assert_same(tree.map(np.float32, model.init(7, np.float64)[0]), params)
    assert not np.allclose(params["layer_1"]["weight"], params["layer_2"]["weight"])
    assert not np.allclose(params["layer_1"]["weight"], model.init(8)[0]["layer_1"]["weight"])


def test_the_flat_vector_has_the_layout_of_lux():
    """Lux stores each (out, in) weight by columns, then its bias, and computes weight @ x + bias."""
    model, flat, x = Chain(Dense(2, 3, np.tanh), Dense(3, 1)), np.linspace(-1, 1, 13), np.array([0.3, -0.8])
    hidden = np.tanh(flat[:6].reshape(3, 2, order="F") @ x + flat[6:9])
    params, state = model.init(0)
    assert_same(model(x, fg.ComponentArray(params).like(flat), state)[0], flat[9:12] @ hidden + flat[12:])


@pytest.mark.parametrize("container", [dict, fg.ComponentArray])
@pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "jit"])
def test_own_layers(transform, container):
    model, x = Chain(Gated(3), Shift()), np.array([1.0, -2.0, 3.0])
    params, state = model.init(0, np.float64)
    expected = 2 * x / (1 + np.exp(-x @ params["layer_1"]["gate"]["weight"])) + 1
    y, new = transform(lambda layer, *args: layer(*args))(model, x, container(params), state)
    assert_same(y, expected)
    assert (state["layer_1"]["calls"], new["layer_1"]["calls"]) == (0, 1)
    assert layers.parameter_count(model) == 18


def test_a_layer_is_a_leaf_and_can_be_copied():
    model = Chain(Dense(2, 3, weight_init=layers.orthogonal()), layers.Parallel(None, layers.relu))
    assert tree.leaves(model) == [model]
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert repr(other) == repr(model)
        assert_same(other.init(0), model.init(0))
    assert model[0] is model["layer_1"]


def test_members_without_parameters_or_state_may_be_left_out():
    model, x = Chain(np.sin, Dense(2, 1), Chain(np.cos)), np.ones(2)
    params, state = model.init(0)
    for empty in ({}, None):
        assert_same(model(x, {"layer_2": params["layer_2"]}, empty), (model(x, params, state)[0], empty))


@pytest.mark.parametrize(
    "layer", [Dense(3, 2), layers.Conv(3, 2, 2), layers.MaxPool(2, padding=1), layers.BatchNorm(3), layers.Dropout(0.5)]
)
def test_input_as_users_bring_it(layer):
    params, state = layer.init(0, np.float64)
    integers = np.arange(100, 124).reshape(2, 4, 3)
    frozen = np.asfortranarray(integers, float)
    frozen.flags.writeable = False
    expected = layer(integers.astype(float), params, state)[0]
    for x in (integers, integers.tolist(), frozen):
        assert_same(layer(x, params, state)[0], expected)
    np.testing.assert_allclose(layer(integers.astype(np.uint8), params, state)[0], expected, rtol=1e-5, atol=1e-6)


def test_an_array_built_from_traced_scalars():
    layer = Dense(2, 1)
    params, state = layer.init(0, np.float64)
    gradient = fg.grad(lambda t: layer(np.array([t, 2 * t]), params, state)[0][0])(1.0)
    np.testing.assert_allclose(gradient, params["weight"][:, 0] @ [1, 2])


def test_printing():
    model = Chain(
        layers.Conv(1, 128, (3, 3), layers.relu, padding="same"),
        layers.SkipConnection(Gated(128)),
        layers.Parallel(np.add, np.sin, Shift()),
    )
    assert repr(model).splitlines() == [
        "Chain(",
        "    layer_1=Conv(1, 128, (3, 3), relu, padding='same'),  # 1,280 parameters",
        "    layer_2=SkipConnection(",
        "        layer=Gated(128,",
        "            gate=Dense(128, 128, sigmoid),               # 16,512 parameters",
        "        ),                                               # 16,640 parameters",
        "    ),                                                   # 16,640 parameters",
        "    layer_3=Parallel(add,",
        "        layer_1=sin,",
        "        layer_2=Shift(),                                 # 3 parameters",
        "    ),                                                   # 3 parameters",
        ")                                                        # 17,923 parameters",
    ]


@pytest.mark.parametrize("container", [dict, fg.ComponentArray])
@pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "jit"])
@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"weight": np.ones((3, 3)), "bias": np.ones(1)}, "body.layer_2.bias: expected shape (3,), found (1,)"),
        ({"weight": np.ones((3, 3))}, "body.layer_2.bias: missing from the parameters of Dense(3, 3)"),
        ({"kernel": np.ones((3, 3))}, "body.layer_2: Dense(3, 3) expected the parameters ['weight', 'bias'], found"),
        (np.ones(12), "body.layer_2: Dense(3, 3) expected its parameters as a dict or ComponentArray"),
    ],
)
def test_wrong_parameters_name_the_leaf(own, message, transform, container):
    model = Chain(body=Chain(*[Dense(3, 3)] * 2))
    params, state = model.init(0)
    params["body"]["layer_2"] = own
    with pytest.raises(ValueError, match=re.escape(message)):
        transform(lambda p: model(np.ones(3), p, state))(container(params))


LSTM = layers.Recurrence(layers.LSTMCell(3, 4))
ATTENTION = layers.MultiHeadAttention(4, 2)


@pytest.mark.parametrize(
    ("layer", "x", "message"),
    [
        (
            Chain(Dense(3, 4), Dense(5, 1)),
            np.ones(3),
            "layer_2: Dense(5, 1) expected an input of shape (..., 5), found",
        ),
        (Dense(1, 1), 1.0, "expected an input of shape (..., 1), found ()"),
        (layers.Conv(3, 4, (3, 3)), np.ones((2, 3, 8, 8)), "(batch, height, width, 3), found (2, 3, 8, 8)"),
        (layers.Conv(3, 4, 3), np.ones((2, 8, 8, 3)), "(batch, length, 3), found (2, 8, 8, 3)"),
        (layers.Conv(1, 1, 3, dilation=2), np.ones((1, 4, 1)), "spans 5 elements"),
        (layers.ConvTranspose(1, 1, 2, padding=1), np.ones((1, 1, 1)), "leaves nothing of axis 1"),
        (layers.MaxPool((2, 2)), np.ones((1, 4, 1, 1)), "more than axis 2"),
        (layers.GlobalMeanPool(), np.ones((2, 3)), "(batch, *spatial, channels), found (2, 3)"),
        (layers.BatchNorm(3), np.ones((1, 3)), "more than one value per channel"),
        (layers.BatchNorm(3), np.ones(3), "(batch, ..., 3), found (3,)"),
        (layers.LayerNorm((2, 3)), np.ones((1, 3)), "(..., 2, 3), found (1, 3)"),
        (layers.Embedding(5, 2), np.ones(3), "expected integer indices, found float64"),
        (layers.Parallel(None, np.sin, np.cos), (1.0, 2.0, 3.0), "has 2 sublayers, but got a tuple of 3"),
        (LSTM, np.ones((5, 3)), "(batch, time, 3), found (5, 3)"),
        (LSTM, np.ones((2, 0, 3)), "at least one step"),
        (LSTM, (np.ones((2, 5, 3)), np.ones((2, 4))), "cell: LSTMCell(3, 4) expected the pair (h, c)"),
        (layers.GRUCell(3, 4), (np.ones((2, 3)), np.ones(4)), "expected a carry of shape (2, 4), found (4,)"),
        (ATTENTION, (np.ones((2, 3, 4)), np.ones((1, 3, 4))), "(2, keys, 4), found (1, 3, 4)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_input_names_the_layer(layer, x, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        layer(x, *layer.init(0))


@pytest.mark.parametrize("mask", [np.ones((3, 3)), np.ones((3, 2), bool)])
def test_wrong_mask(mask):
    with pytest.raises(ValueError, match=re.escape("expected a boolean mask that broadcasts to (2, 3, 3)")):
        ATTENTION(np.ones((3, 4)), *ATTENTION.init(0), mask=mask)


def test_wrong_state_names_the_leaf():
    model, x = Chain(norm=layers.BatchNorm(3)), np.ones((2, 3))
    params, state = model.init(0)
    with pytest.raises(ValueError, match=r"norm\.training: missing from the state"):
        model(x, params, {})
    state["norm"]["running_var"] = np.ones(1)
    with pytest.raises(ValueError, match=re.escape("norm.running_var: expected shape (3,), found (1,)")):
        model(x, params, state)


class Listed(layers.Layer):
    def __init__(self, blocks):
        self.blocks = blocks


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Dense(0, 3), "n_in must be a positive integer"),
        (lambda: Dense(2, 3.0), "n_out must be a positive integer"),
        (lambda: Dense(2, 3, "relu"), "activation must be a function"),
        (lambda: Dense(2, 3).init(0, np.int32), "floating-point or complex dtype"),
        (lambda: Dense(2, 3, weight_init=lambda *_: np.ones(6)).init(0), "weight: expected shape (2, 3), found (6,)"),
        (lambda: Dense(2, 3, weight_init=layers.he_normal), "he_normal()"),
        (lambda: Chain([Dense(1, 1)]), "unpack it with *"),
        (lambda: layers.Flatten(2), "takes 1 positional argument"),
        (lambda: Chain(layers.Flatten), "layer_1 is the class Flatten"),
        (lambda: Chain(np.sin, layer_1=np.cos), "the name layer_1"),
        (lambda: layers.Parallel(Dense(1, 1), Dense(1, 1)), "connection must be a function"),
        (lambda: layers.Conv(4, 6, 3, groups=4), "groups=4 must divide"),
        (lambda: layers.Conv(1, 1, (3, 3), stride=(1, 1, 1)), "each of the kernel's 2 axes"),
        (lambda: layers.Conv(1, 1, 3, padding="reflect"), "padding must be"),
        (lambda: layers.Conv(1, 1, 3, padding=-1), "padding must be"),
        (lambda: layers.ConvTranspose(1, 1, 3, output_padding=1), "output_padding must be"),
        (lambda: layers.MaxPool(2, padding=2), "nothing of the input"),
        (lambda: layers.GroupNorm(6, 4), "groups=4 must divide"),
        (lambda: layers.Upsample(), "a scale or a size"),
        (lambda: layers.Upsample(1.5), "scale must be a positive integer"),
        (lambda: layers.Upsample(2, "cubic"), "mode must be"),
        (lambda: layers.WeightNorm(layers.GRUCell(2, 2)), "it has ['weight_ih', 'weight_hh'"),
        (lambda: layers.one_hot([0.5], 2), "integer labels"),
        (lambda: layers.Dropout(1.5), "rate must lie between 0 and 1"),
        (lambda: layers.MultiHeadAttention(6, 4), "heads=4 must divide"),
        (lambda: layers.Recurrence(np.tanh), "cell must be a layer"),
        (lambda: layers.testmode(Dense(1, 1)), "pass the state"),
        (lambda: Listed([Dense(1, 1), "relu"]).init(0), "Listed.blocks[1] is a str"),
        (lambda: Listed([layers.Parameter(1, layers.ones)]).checked({}), "blocks[0]: missing from the parameters"),
        (lambda: Listed([Dense(1, 1)]).checked({"blocks": [{}, {}]}), "blocks: expected a list of 1, found 2"),
        (lambda: Listed([Dense(1, 1)]).apply("blocks", 1.0, {"blocks": [{}]}, {}), "run one with apply((name, index)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_configuration(make, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        make()


class Stack(layers.Layer):
    def __init__(self, blocks):
        self.blocks = blocks
        self.heads = {"mean": Dense(3, 1), "gains": (layers.Parameter(1, layers.constant(2.0)),)}

    def forward(self, x, params, state):
        for i in range(len(self.blocks)):
            x, state = self.apply(("blocks", i), x, params, state)
        y, state = self.apply(("heads", "mean"), x, params, state)
        return y * params["heads"]["gains"][0], state


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("container", [dict, fg.ComponentArray])
def test_lists_and_dicts_of_layers_are_members(transform, container):
    blocks, x = [Dense(3, 3), np.tanh, layers.BatchNorm(3), Shift()], np.arange(6.0).reshape(2, 3)
    stack, chain = Stack(blocks), Chain(*blocks, Dense(3, 1), lambda y: 2 * y)

    def gradient(model):
        def loss(params, state):
            y, state = model(x, params, state)
            return np.sum(y**2), state

        params, state = model.init(0, np.float64)
        return transform(fg.value_and_grad(loss, has_aux=True))(container(params), state)

    ((value, state), grads), (expected, chain_grads) = gradient(stack), gradient(chain)
    assert_same((value, state), expected, atol=1e-12)
    assert_same(fg.ComponentArray(grads).data[:-1], fg.ComponentArray(chain_grads).data, atol=1e-9)
    assert_same(grads["heads"]["gains"][0], np.array([value]))
    assert layers.parameter_count(stack) == 26 and layers.testmode(state)["blocks"][2]["training"] is False
    assert "    blocks=list(\n        Dense(3, 3)," in repr(pickle.loads(pickle.dumps(stack)))


def test_an_error_names_the_item_of_a_list():
    stack = Stack([np.tanh, Dense(2, 3)])
    with pytest.raises(ValueError, match=r"^blocks\[1\]: Dense\(2, 3\) expected an input"):
        stack(np.ones(3), *stack.init(0))


def test_a_long_list_of_layers_is_compiled():
    stack = Stack([Dense(3, 3, np.tanh) for _ in range(40)])
    arguments = np.ones(3), *stack.init(0, np.float64)
    assert_same(fg.jit(stack)(*arguments), stack(*arguments))


def test_a_layer_that_is_edited_after_use_is_seen_as_it_now_is():
    class Model(layers.Layer):
        def __init__(self):
            self.blocks, self.head = [layers.Dense(1, 1)], layers.Dense(1, 1)

        def forward(self, x, params, state):
            return self.apply("head", self.apply(("blocks", 0), x, params, state)[0], params, state)

    model, x = Model(), np.ones(1)
    params, state = model.init(0)
    jitted = fg.jit(lambda x: model(x, params, state)[0])
    before, twin = jitted(x), copy.copy(model)
    model.head = layers.Dense(1, 1, np.negative)
    assert model(x, params, state)[0] == pytest.approx(-before) == jitted(x) == -twin(x, params, state)[0]
    model.blocks[0] = layers.Dense(1, 1, np.negative)
    assert jitted(x) == pytest.approx(before) == jitted(x)
    traces = jitted.compilations
    assert jitted(x) == pytest.approx(model(x, params, state)[0]) and jitted.compilations == traces
    model.blocks.append(layers.Dense(1, 2))
    model.gain = layers.Parameter(3, layers.ones)
    assert layers.parameter_count(model) == fg.ComponentArray(model.init(0)[0]).size == 11
