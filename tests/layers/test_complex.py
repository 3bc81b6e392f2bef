"""Nothing on the way from init to a saved run drops an imaginary part."""

import numpy as np
import pytest
from oracles import assert_same

import flatgrad as fg
from flatgrad import layers, optim

pytestmark = pytest.mark.filterwarnings("error::numpy.exceptions.ComplexWarning")
RNG = np.random.default_rng(0)
Z = RNG.normal(size=(8, 3, 2)) + 1j * RNG.normal(size=(8, 3, 2))


def phases(rng, shape, dtype):
    return np.exp(1j * rng.uniform(0, 6, shape))


@pytest.mark.parametrize(("dtype", "expected"), [("f2", "c8"), ("f4", "c8"), ("f8", "c16"), ("c8", "c8")])
@pytest.mark.parametrize("init", [phases, layers.constant(1 + 2j), layers.normal(1j), layers.orthogonal(1j)])
def test_a_complex_initialiser_gives_a_complex_parameter(init, dtype, expected):
    layer = layers.Dense(2, 2, weight_init=init)
    for params, _ in (layer.init(0, dtype), fg.jit(lambda seed: layer.init(seed, dtype))(0)):
        assert (params["weight"].dtype, params["bias"].dtype) == (expected, dtype) and params["weight"].imag.any()


DENSE = layers.Dense(2, 2, weight_init=phases)
MODELS = {
    "batch norm": layers.Chain(DENSE, layers.BatchNorm(2), layers.Dropout(0.1)),
    "other norms": layers.Chain(DENSE, layers.LayerNorm(2), layers.GroupNorm(2, 1), layers.RMSNorm(2)),
    "weight norm": layers.WeightNorm(DENSE),
    "spectral norm": layers.SpectralNorm(DENSE),
    "convolution": layers.Chain(layers.Conv(2, 2, 3, padding="same", weight_init=phases), layers.MeanPool(1)),
    "transposed": layers.ConvTranspose(2, 2, 3, padding="same", weight_init=phases),
    "recurrence": layers.Recurrence(layers.RNNCell(2, 2, None, recurrent_init=phases), return_sequence=True),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled
def test_complex_weights_among_real_ones_train_and_resume(name, tmp_path):
    model = MODELS[name]
    params, state = model.init(0, np.float64)

    def loss(params, state, x):
        y, state = model(x, params, state)
        return fg.losses.mse(y, Z), state

    def fit(params, epochs, **options):
        return fg.fit(loss, params, optim.adam(0.02), Z.real, epochs=epochs, state=state, progress=False, **options)

    fit(fg.ComponentArray(params), 2, path=tmp_path / "run")
    flat, run = fit(fg.ComponentArray(params), 4, path=tmp_path / "run", resume=True), fit(params, 4)
    assert [x.dtype for x in fg.tree.leaves(run.params)] == [x.dtype for x in fg.tree.leaves(params)]
    assert_same((flat.params.to_tree(), flat.state), (run.params, run.state), rtol=1e-6, atol=1e-8)


def test_batch_norm_tracks_a_complex_mean():
    layer = layers.BatchNorm(2, momentum=1, eps=0)
    params, state = layer.init(0, np.float64)
    state = layers.testmode(layer(Z, params, state)[1])
    for x in (Z, Z.real):
        assert_same(layer(x, params, state)[0], (x - Z.mean((0, 1))) / Z.std((0, 1), ddof=1))


def test_spectral_norm_of_a_complex_weight_is_one():
    layer = layers.SpectralNorm(DENSE, iterations=100)
    assert np.linalg.norm(layer(np.eye(2), *layer.init(0, np.float64))[0], 2) == pytest.approx(1)


def test_a_flat_vector_refuses_to_drop_imaginary_parts():
    real, mixed = fg.ComponentArray(w=np.ones(2), k=1.0), fg.ComponentArray(w=np.ones(2), z=1j)
    for name in ("w", "k", slice(None)):
        with pytest.raises(TypeError, match="cannot take a complex value"):
            real[name] = np.complex128(1j)
    with pytest.raises(TypeError, match="imaginary parts"):
        mixed.astype(np.float32)
    assert mixed.astype(np.complex64).z == 1j
