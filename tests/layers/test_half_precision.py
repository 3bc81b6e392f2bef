"""Layers, losses and optimisers keep a half-precision dtype, and stay close to float64."""

import ml_dtypes
import numpy as np
import pytest

import flatgrad as fg
from flatgrad import layers, optim, tree

each_dtype = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
ACTIVATIONS = ["relu", "leaky_relu", "elu", "selu", "sigmoid", "silu", "softplus", "mish", "gelu", "log_softmax"]
LAYERS = [
    layers.Dense(4, 3, np.tanh),
    layers.Conv(4, 2, 3, padding="same"),
    layers.Conv(4, 4, 3, groups=2),
    layers.ConvTranspose(4, 2, 2, stride=2),
    layers.LayerNorm(4),
    layers.RMSNorm(4),
    layers.GroupNorm(4, 2),
    layers.BatchNorm(4),
    layers.Dropout(0.5),
    layers.MaxPool(2),
    layers.MeanPool(2),
    layers.GlobalMeanPool(),
    layers.MultiHeadAttention(4, 2, causal=True),
    layers.Recurrence(layers.LSTMCell(4, 3)),
    layers.Recurrence(layers.GRUCell(4, 3), return_sequence=True),
    layers.Recurrence(layers.RNNCell(4, 3)),
    layers.WeightNorm(layers.Dense(4, 3)),
    layers.SpectralNorm(layers.Dense(4, 3)),
    *(layers.Chain(getattr(layers, name)) for name in ACTIVATIONS),
]


def doubled(whole):
    return tree.map(lambda x: x.astype(float) if getattr(x, "itemsize", 0) == 2 else x, whole)


def assert_close(found, expected, dtype):
    size = max(np.max(np.abs(x)) for x in tree.leaves(expected))
    for a, b in zip(tree.leaves(found), tree.leaves(expected), strict=True):
        assert a.dtype == dtype
        np.testing.assert_allclose(doubled(a), b, rtol=0, atol=4 * float(ml_dtypes.finfo(dtype).eps) * size)


@each_dtype
@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: " ".join(repr(layer).split())[:40])
def test_values_and_gradients(layer, dtype):
    def pulled(x, params, state):
        y, pullback = fg.vjp(lambda *own: layer(*own, state)[0], x, params)
        return pullback(np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype))

    arguments = np.random.default_rng(0).normal(size=(3, 6, 4)).astype(dtype), *layer.init(0, dtype)
    assert_close(layer(*arguments)[0], layer(*doubled(arguments))[0], dtype)
    assert_close(pulled(*arguments), pulled(*doubled(arguments)), dtype)


@each_dtype
@pytest.mark.parametrize("name", ["mse", "mae", "huber", "binary_cross_entropy", "cross_entropy"])
def test_losses_of_many_terms(name, dtype):
    arguments = tuple(np.random.default_rng(0).uniform(size=(2, 5000, 2)).astype(dtype))
    assert_close(getattr(fg.losses, name)(*arguments), getattr(fg.losses, name)(*doubled(arguments)), dtype)


@each_dtype
@pytest.mark.parametrize("name", ["sgd", "adamw", "lamb", "lion", "rmsprop", "adagrad", "radam"])
@pytest.mark.parametrize("wrap", [dict, fg.ComponentArray])
def test_optimisers(wrap, name, dtype):
    opt = optim.chain(optim.clip_by_global_norm(1.0), getattr(optim, name)(0.25))

    def step(params):
        return optim.apply_updates(params, opt.update(params, opt.init(params), params)[0])

    params = wrap(w=np.linspace(1, 2, 3000).astype(dtype), b=np.full(2, 300, dtype))
    assert_close(step(params), step(doubled(params)), dtype)


@each_dtype
@pytest.mark.parametrize("wrap", [dict, pytest.param(fg.ComponentArray, marks=pytest.mark.slow)])
def test_fit_trains_saves_and_resumes(wrap, dtype, tmp_path):
    model, x = layers.Dense(2, 1), np.random.default_rng(0).normal(size=(64, 2)).astype(dtype)

    def fit(epochs, **options):
        def loss(params, state, x):
            return fg.losses.mse(model(x, params, {})[0], x[:, :1] - x[:, 1:])

        params = wrap(model.init(0, dtype)[0])
        return fg.fit(loss, params, optim.adam(0.1), x, epochs=epochs, progress=False, strict=True, **options)

    fit(40, path=tmp_path / "run")
    run = fit(100, path=tmp_path / "run", resume=True)
    assert run.params["weight"].dtype == dtype and run.history["loss"][-1] < 1e-3
    np.testing.assert_array_equal(run.history["loss"], fit(100).history["loss"])
