"""What a comparison of one call does not show: state, modes, masks, initialisers and extreme input."""

import numpy as np
import pytest
from oracles import assert_same, check_derivatives

import flatgrad as fg
from flatgrad import layers, tree

plain_and_compiled = pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "jit"])


@pytest.mark.oracle
@plain_and_compiled
def test_running_statistics_follow_pytorch(transform):
    import torch

    layer, theirs = layers.BatchNorm(3, momentum=0.3), torch.nn.BatchNorm1d(3, momentum=0.3, dtype=torch.float64)
    params, state = layer.init(0, np.float64)
    call = transform(lambda x, state: layer(x, params, state))
    batches = np.random.default_rng(0).normal(2, 3, (5, 4, 6, 3))
    for x, training in zip(batches, [True, True, False, True, False], strict=True):
        y, state = call(x, (layers.trainmode if training else layers.testmode)(state))
        assert_same(y, theirs.train(training)(torch.tensor(x).mT).mT.detach().numpy())
        assert_same((state["running_mean"], state["running_var"]), (theirs.running_mean, theirs.running_var))
        assert state["training"] is training


def test_running_statistics_keep_their_dtype_and_have_no_derivative():
    layer, x = layers.BatchNorm(2), np.arange(6.0).reshape(3, 2)
    params, state = layer.init(0)
    assert layer(x, params, state)[1]["running_var"].dtype == np.float32
    assert not fg.grad(lambda x: layer(x, params, state)[1]["running_mean"].sum())(x).any()


def test_modes_reach_every_depth_and_leave_the_old_state_alone():
    state = layers.Chain(layers.Dropout(0.1), training=layers.SkipConnection(layers.BatchNorm(2))).init(0)[1]
    tested = layers.testmode([state])
    for whole, expected in ((tested, False), (state, True), (layers.trainmode(tested), True)):
        assert [leaf for leaf in tree.leaves(whole) if type(leaf) is bool] == [expected] * 2


def test_dropout_draws_afresh_and_the_same_when_compiled():
    layer, x = layers.Dropout(0.25), np.ones((200, 100), np.float32)
    params, state = layer.init(0)
    first, after = layer(x, params, state)
    second = layer(x, params, after)[0]
    assert_same(np.unique(first), np.float32([0, 4 / 3]))
    assert abs(np.mean(first == 0) - 0.25) < 0.01
    assert abs(np.mean((first == 0) & (second == 0)) - 0.25**2) < 0.01
    compiled = fg.jit(
        fg.value_and_grad(lambda x, s: (lambda y, new: (y.sum(), (y, new)))(*layer(x, {}, s)), has_aux=True)
    )
    assert_same(compiled(x, state)[0][1], (first, after))
    assert_same(compiled(x, after)[1], second)
    assert not np.array_equal(layer(x, *layer.init(1))[0], first)


def test_dropout_of_nothing_everything_and_whole_channels():
    x = np.ones((4, 5, 6))
    for rate, expected in ((0, x), (1, 0 * x)):
        assert_same(layers.Dropout(rate)(x, *layers.Dropout(rate).init(0))[0], expected)
    layer = layers.Dropout(0.5, broadcast_axes=-2)
    y = layer(x, *layer.init(0))[0]
    assert (y == y[:, :1]).all() and y.any() and not y.all()


@pytest.mark.parametrize("mode", [layers.trainmode, layers.testmode])
def test_the_state_can_be_the_carry_of_a_compiled_loop(mode):
    model = layers.Chain(layers.BatchNorm(3), layers.Dropout(0.5), layers.Dense(3, 1))
    params, start = model.init(0, np.float64)
    batches = np.random.default_rng(0).standard_normal((3, 8, 3))

    def loss(params, state):
        state, ys = fg.scan(lambda state, x: model(x, params, state)[::-1], state, batches)
        return np.sum(ys**2), state

    run = fg.value_and_grad(loss, has_aux=True)
    assert_same(fg.jit(run)(params, mode(start)), run(params, mode(start)))


@plain_and_compiled
def test_embedding_refuses_an_index_outside_its_table(transform):
    layer = layers.Embedding(5, 2)
    params, state = layer.init(0)
    call = transform(lambda x: layer(x, params, state)[0])
    for index in (5, -1):
        with pytest.raises(IndexError, match=rf"Embedding\(5, 2\) got the index {index},"):
            call(np.array([0, index]))
    assert_same(call(np.array([4, 0])), params["weight"][[4, 0]])


@pytest.mark.parametrize("reverse", [False, True])
def test_masked_steps_are_as_if_absent_even_if_they_hold_nan(reverse):
    layer = layers.Recurrence(layers.GRUCell(2, 3), reverse=reverse)
    params, state = layer.init(0, np.float64)
    x, mask = np.random.default_rng(0).standard_normal((1, 5, 2)), np.array([False, True, False, True, False])
    x[:, ~mask] = np.nan
    run = fg.value_and_grad(lambda p, x, mask: layer(x, p, state, mask=mask)[0].sum())
    assert_same(run(params, x, mask), run(params, x[:, mask], None))


class Decay(layers.Layer):
    """A user's cell with a state of its own."""

    def __init__(self):
        self.rate = layers.Parameter((), layers.constant(0.5))

    def initial_state(self, rng, dtype):
        return {"steps": np.int64(0)}

    def forward(self, x, params, state):
        x, total = x if isinstance(x, tuple) else (x, np.zeros_like(x))
        total = params["rate"] * total + x
        return (-total, total), {"steps": state["steps"] + 1}


@plain_and_compiled
def test_a_cell_of_ones_own(transform):
    layer = layers.Recurrence(Decay())
    params, state = layer.init(0, np.float64)

    def loss(params):
        y, new = layer(np.array([[[4.0], [2.0], [1.0]]]), params, state)
        return y.sum(), new

    (value, new), grads = transform(fg.value_and_grad(loss, has_aux=True))(fg.ComponentArray(params))
    assert (value, grads.cell.rate, new["cell"]["steps"]) == (-3, -6, 3)


def test_a_sequence_in_two_halves_and_in_mixed_precision():
    layer = layers.Recurrence(layers.LSTMCell(2, 3), return_carry=True)
    params, state = layer.init(0)
    x = np.random.default_rng(0).standard_normal((2, 6, 2))
    (_, carry), _ = layer(x[:, :2].astype(np.float32), params, state)
    assert_same(layer((x[:, 2:], carry), params, state), layer(x, params, state), rtol=1e-6, atol=1e-7)


def test_a_query_that_may_look_nowhere_gathers_zeros():
    layer = layers.MultiHeadAttention(4, 2)
    params, state = layer.init(0, np.float64)
    x, mask = np.random.default_rng(0).standard_normal((3, 4)), np.array([[True], [False], [True]])
    assert_same(layer(x, params, state, mask=mask)[0], layer(x, params, state)[0] * mask)
    check_derivatives(lambda x, p: layer(x, p, state, mask=mask)[0], (x, params))


def test_attention_drops_weights_in_training_only():
    layer, x = layers.MultiHeadAttention(4, 2, dropout=0.5), np.random.default_rng(0).standard_normal((5, 4))
    params, state = layer.init(0)
    expected = layers.MultiHeadAttention(4, 2)(x, {k: v for k, v in params.items() if k != "dropout"}, {})[0]
    assert_same(layer(x, params, layers.testmode(state))[0], expected)
    first, state = layer(x, params, state)
    assert not np.allclose(first, expected) and not np.allclose(first, layer(x, params, state)[0])


@pytest.mark.parametrize("options", [{"stride": 2, "dilation": 2}, {"stride": 4}, {"stride": (1, 3), "groups": 2}])
def test_same_padding_is_transposed_too(options):
    forward, backward = (kind(2, 2, (2, 3), padding="same", **options) for kind in (layers.Conv, layers.ConvTranspose))
    rng, params = np.random.default_rng(0), forward.init(0, np.float64)[0]
    y, pullback = fg.vjp(lambda x: forward(x, params, {})[0], rng.standard_normal((1, 12, 12, 2)))
    weight = params["weight"] if "groups" in options else np.swapaxes(params["weight"], -1, -2)
    assert_same(backward(y, {**params, "weight": weight}, {})[0], pullback(y)[0])


def test_max_pooling_keeps_nan_wherever_it_stands():
    x = np.where(np.eye(3), np.nan, 1.0)[..., None]
    assert np.isnan(layers.MaxPool(3)(x, {}, {})[0]).all()


@pytest.mark.parametrize(
    "layer",
    [
        layers.Conv(4, 2, 2, groups=2),
        layers.ConvTranspose(4, 2, 2),
        layers.MaxPool(2),
        layers.GroupNorm(4, 2),
        layers.Flatten(),
        layers.Recurrence(layers.LSTMCell(4, 2)),
        layers.MultiHeadAttention(4, 2),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_an_empty_batch(layer):
    empty, full = (layer(np.ones((n, 5, 4)), *layer.init(0))[0] for n in (0, 2))
    assert empty.shape == (0, *full.shape[1:])


def test_normalising_half_precision_and_complex_numbers():
    layer = layers.LayerNorm(2, eps=0)
    assert_same(layer(np.float16([-3000, 1000]), *layer.init(0, np.float16))[0], np.float16([-1, 1]))
    assert_same(layer(np.array([0, 6 + 8j]), *layer.init(0, np.complex128))[0], np.array([-0.6 - 0.8j, 0.6 + 0.8j]))


@pytest.mark.oracle
@pytest.mark.parametrize(
    "name", ["relu", "leaky_relu", "elu", "selu", "sigmoid", "silu", "softplus", "mish", "gelu", "identity"]
)
def test_activations_at_the_extremes_and_at_zero(name):
    import jax

    ours, theirs = getattr(layers, name), getattr(jax.nn, name)
    x = np.float32([-1e4, -40, 0, 40, 1e4])
    with np.errstate(over="raise", invalid="raise"):
        found = ours(x), fg.grad(lambda x: ours(x).sum())(x)
    assert_same(found, (theirs(x), jax.grad(lambda x: theirs(x).sum())(x)), atol=1e-12)
    with np.errstate(invalid="ignore"):
        assert np.isnan(ours(np.nan))


@pytest.mark.parametrize("name", [f"{a}_{b}" for a in ("glorot", "he", "lecun") for b in ("uniform", "normal")])
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_initialisers_have_their_variance(name, dtype):
    fan_in, fan_out = 9 * 40, 9 * 100
    variance = {"glorot": 2 / (fan_in + fan_out), "he": 2 / fan_in, "lecun": 1 / fan_in}[name.partition("_")[0]]
    weight = getattr(layers, name)()(np.random.default_rng(0), (3, 3, 40, 100), dtype)
    assert weight.dtype == dtype
    np.testing.assert_allclose(np.mean(np.abs(weight) ** 2), variance, rtol=0.02)
    assert np.abs(weight.real).max() <= np.sqrt(variance) * (np.sqrt(3) if "uniform" in name else 2.28)


def test_other_initialisers():
    rng = np.random.default_rng(0)
    np.testing.assert_allclose(layers.normal(3.0)(rng, (10_000,), np.float32).std(), 3, rtol=0.03)
    np.testing.assert_allclose(
        np.quantile(layers.uniform(2.0)(rng, (10_000,), float), [0, 0.5, 1]), [0, 1, 2], atol=0.03
    )
    wide = layers.orthogonal(2.0)(rng, (2, 2, 7), np.complex128).reshape(4, 7)
    np.testing.assert_allclose(wide @ wide.conj().T, 4 * np.eye(4), atol=1e-12)


def test_tied_weights_add_their_gradients():
    model, x = layers.Chain(*[layers.Dense(2, 2, np.tanh)] * 2), np.array([0.3, -0.7])
    params, state = model.init(0, np.float64)
    params["layer_2"]["weight"] = params["layer_1"]["weight"]
    gradient = fg.grad(lambda p: model(x, p, state)[0].sum())
    apart, tied = gradient(params), gradient(fg.ComponentArray(params))
    assert tied.size == 8
    assert_same(tied.layer_2.weight, apart["layer_1"]["weight"] + apart["layer_2"]["weight"])


@plain_and_compiled
def test_an_ensemble_under_vmap(transform):
    model = layers.Chain(layers.Dense(3, 4), layers.BatchNorm(4), layers.Dropout(0.5))
    x = np.random.default_rng(0).standard_normal((6, 3))
    members = [(fg.ComponentArray(p), s) for p, s in (model.init(seed, np.float64) for seed in range(3))]
    members[1] = members[1][0], layers.testmode(members[1][1])

    def stacked(trees):
        return tree.map(lambda *leaves: np.stack(leaves), *trees)

    found = transform(fg.vmap(lambda p, s: model(x, p, s)))(*stacked(members))
    assert_same(found, stacked([model(x, *member) for member in members]))


def test_the_state_survives_fit_and_a_file(tmp_path):
    model = layers.Chain(layers.Dense(3, 4), layers.BatchNorm(4), layers.Dropout(0.5), np.sin)
    params, state = model.init(0)
    x = np.random.default_rng(0).standard_normal((8, 3), np.float32)

    def loss(params, state, x):
        y, state = model(x, params, state)
        return np.mean(y**2), state, {}

    result = fg.fit(loss, fg.ComponentArray(params), fg.optim.sgd(0.0), x, epochs=3, state=state, progress=False)
    for _ in range(3):
        state = model(x, params, state)[1]
    fg.save(tmp_path / "model.safetensors", (result.params, result.state))
    assert_same(model(x, *fg.load(tmp_path / "model.safetensors")), model(x, params, state))


@pytest.mark.parametrize("layer", [layers.Conv(1, 8, 3), layers.MaxPool(2)])
def test_a_kernel_with_too_few_axes_is_named(layer):
    model = layers.Chain(layer)
    with pytest.raises(ValueError, match=r"one entry per spatial axis, such as \(3, 3\)"):
        model(np.ones((2, 8, 8, 1)), *model.init(0))


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("seeds", [fg.random.split(fg.random.key(0), 3), np.arange(3)], ids=["keys", "seeds"])
def test_an_ensemble_from_init_in_either_mode(transform, seeds):
    model = layers.Chain(layers.Dense(2, 4), layers.BatchNorm(4), layers.Dropout(0.5))
    members = [model.init(seed, np.float64) for seed in seeds]
    params, state = transform(fg.vmap(lambda seed: model.init(seed, np.float64)))(seeds)
    assert_same((params, state), stacked(members))
    ensemble, x = transform(fg.vmap(model, (None, 0, 0))), np.arange(6.0).reshape(3, 2)
    for mode, own in [(layers.testmode, x[:1]), (layers.testmode, x), (layers.trainmode, x)]:
        expected = stacked([model(own, p, mode(s)) for p, s in members])
        assert_same(ensemble(own, params, transform(mode)(layers.testmode(state))), expected, atol=1e-12)
    with pytest.raises(ValueError, match="more than one value per channel"):
        ensemble(x[:1], params, state)


def stacked(trees):
    return fg.tree.map(lambda *leaves: np.stack(leaves), *trees)


@pytest.mark.parametrize("options", [{}, {"stride": 2}, {"dilation": 5}], ids=str)
def test_circular_padding_commutes_with_a_shift_and_is_transposed(options):
    options = {"padding": "circular", "use_bias": False} | options
    forward, backward = layers.Conv(2, 3, (3, 4), **options), layers.ConvTranspose(3, 2, (3, 4), **options)
    params, x = forward.init(0, np.float64)[0], np.random.default_rng(0).normal(size=(2, 4, 6, 2))
    y, pullback = fg.vjp(lambda x: forward(x, params, {})[0], x)
    assert_same(forward(np.roll(x, 2, (1, 2)), params, {})[0], np.roll(y, 2 // options.get("stride", 1), (1, 2)))
    for run in (backward, fg.jit(backward)):
        assert_same(run(y, {"weight": np.swapaxes(params["weight"], 2, 3)}, {})[0], pullback(y)[0])


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [pytest.param(np.float64, marks=pytest.mark.slow), np.complex128])
def test_normalised_weights(dtype):
    x, inner = np.eye(5)[None, :, :3], layers.Conv(3, 4, 2)
    assert_same(
        layers.WeightNorm(inner)(x, *layers.WeightNorm(inner).init(0, dtype))[0], inner(x, *inner.init(0, dtype))[0]
    )
    layer = layers.SpectralNorm(layers.Dense(5, 4), iterations=50)
    (params, _), (_, state) = layer.init(0, dtype), layer.init(1, dtype)
    frozen = layer(np.eye(5), params, layers.testmode(state))
    assert_same(frozen[1]["weight_vector"], state["weight_vector"])
    for _ in range(3):
        weight, state = fg.jit(layer)(np.eye(5), params, state)
    assert np.linalg.norm(weight, 2) == pytest.approx(1) and np.linalg.norm(frozen[0], 2) > 1.01
    zero = layers.SpectralNorm(layers.WeightNorm(layers.Dense(2, 2, weight_init=layers.zeros)), "weight_length")
    assert not zero(np.ones(2), *zero.init(0, dtype))[0].any()


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "jit"])
def test_one_hot_and_upsample(transform):
    labels = np.array([[0, 2], [1, 3]], np.uint8)
    expected = np.moveaxis(np.eye(4, 3, dtype=np.float32)[labels], -1, 1)
    assert_same(transform(lambda x: layers.one_hot(x, 3, axis=1))(labels), expected)
    image = transform(layers.Upsample(2))(labels[None, ..., None], {}, {})[0]
    assert_same(image[0, ..., 0], np.kron(labels, np.ones((2, 2), np.uint8)))


@pytest.mark.parametrize("queries", [1, 2, 5])
def test_a_short_causal_query_is_the_end_of_the_sequence(queries):
    attention = layers.MultiHeadAttention(8, 2, causal=True)
    model, x = attention.init(0, np.float64), np.random.default_rng(0).normal(size=(3, 5, 8))
    np.testing.assert_allclose(attention((x[:, -queries:], x), *model)[0], attention(x, *model)[0][:, -queries:])
    early, late = np.split(attention((x, x[:, -queries:]), *model)[0], [5 - queries], axis=1)
    np.testing.assert_allclose(late, attention(x[:, -queries:], *model)[0])
    assert not early.any()


def test_sums_in_half_precision_do_not_overflow():
    many, large = np.zeros(70_000, np.float16), np.full((1, 2, 1), 40_000, np.float16)
    found = layers.softmax(many)[0], layers.log_softmax(many)[0], layers.MeanPool(2)(large, {}, {})[0][0, 0, 0]
    assert found == tuple(np.float16([1 / 70_000, -np.log(70_000), 40_000])) and {x.dtype.char for x in found} == {"e"}
