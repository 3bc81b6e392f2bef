import itertools

import ml_dtypes
import numpy as np
import pytest
import scipy.stats

import flatgrad as fg
from flatgrad import random
from flatgrad.ad.numpy.random import _bits, _log, _sin, threefry

FLOATS = [np.float32, np.float64]


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [  # the known-answer vectors of Random123 for threefry2x32 with 20 rounds
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_cipher(key, counter, expected):
    assert np.ravel(threefry(np.array(key, np.uint32), *np.array(counter, np.uint32))).tolist() == list(expected)


@pytest.mark.oracle
def test_keys_and_uniforms_are_those_of_jax():
    import jax

    key, theirs = random.key(7), jax.random.PRNGKey(7)
    np.testing.assert_array_equal(random.fold_in(key, 12345), jax.random.fold_in(theirs, 12345))
    np.testing.assert_array_equal(random.split(key, 3), jax.random.split(theirs, 3))
    np.testing.assert_array_equal(
        random.uniform(key, (2, 5), np.float32), jax.random.uniform(theirs, (2, 5), "float32")
    )


def test_the_stream_is_frozen():
    key = random.key(0)
    assert random.uniform(key) == 0.41845711171638644
    assert random.normal(key, 2, np.float32).tolist() == [0.4098658263683319, 1.4289226531982422]
    assert random.normal(key, 2).tolist() == [-0.7258049554472452, 0.41394313337058375]
    assert random.key(2**40 + 5).tolist() == [256, 5]


def draws(seed):
    keys = random.split(random.key(seed))
    floats = [(random.uniform(keys[0], 999, dtype, -1, 2.3), random.normal(keys[1], 999, dtype)) for dtype in FLOATS]
    key, logits = random.fold_in(keys[0], seed), np.arange(6.0).reshape(2, 3) / 3
    integers = [
        random.randint(key, 50, -seed, np.uint8(200), np.int8),
        random.randint(key, (), 0, 2**64 - 1, np.uint64),
    ]
    orders = [random.permutation(key, 20), random.permutation(key, logits, 1, independent=True)]
    classes = [random.categorical(key, logits, shape=(9, 2)), random.categorical(key, logits, 0, (2, 3), False)]
    return keys, random.bernoulli(keys[0], 0.3, (3, 11)), floats, integers, orders, classes


def test_plain_compiled_and_batched_draws_have_the_same_bits():
    for found in (fg.jit(draws)(5), fg.tree.map(lambda x: x[1], fg.vmap(draws)(np.array([4, 5])))):
        fg.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, draws(5))


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_series_are_accurate(dtype):
    eps = np.finfo(dtype).eps
    x, angle = (
        np.geomspace(eps / 2, 1 - eps / 2, 9999, dtype=dtype),
        np.linspace(-np.pi / 2, np.pi / 2, 999, dtype=dtype),
    )
    np.testing.assert_allclose(_log(x), np.log(x), rtol=4 * eps, strict=True)
    np.testing.assert_allclose(_sin(angle), np.sin(angle), rtol=4 * eps, strict=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_distributions(dtype):
    keys, n = random.split(random.key(1), 4), 50_000
    uniform, normal = random.uniform(keys[0], n, dtype, -1, 3), random.normal(keys[1], n, dtype)
    assert uniform.dtype == normal.dtype == dtype
    assert scipy.stats.kstest(uniform, "uniform", (-1, 4)).pvalue > 0.01
    assert scipy.stats.kstest(normal, "norm").pvalue > 0.01
    correlations = np.corrcoef([normal, np.roll(normal, 1), random.normal(keys[2], n, dtype), uniform])
    np.testing.assert_allclose(correlations, np.eye(4), atol=4 / n**0.5)
    rates = random.bernoulli(keys[3], np.array([0, 0.2, 1], dtype), (n, 3)).mean(0)
    assert rates[0] == 0 and abs(rates[1] - 0.2) < 0.007 and rates[2] == 1


def test_bounds_are_differentiable():
    key = random.key(0)
    unit = random.uniform(key, 4).sum()
    gradients = fg.grad(lambda a, b: random.uniform(key, 4, minval=a, maxval=b).sum(), (0, 1))(1.0, 3.0)
    np.testing.assert_allclose(gradients, [4 - unit, unit])


def test_shapes():
    key = random.key(0)
    assert random.normal(key, (0, 3)).shape == (0, 3)
    assert isinstance(random.normal(key), np.float64)
    assert random.split(key, (2, 3)).shape == (2, 3, 2)
    assert random.bernoulli(key, [0.1, 0.9]).shape == (2,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: random.normal(0), "random.key"),
        (lambda: random.normal(np.random.default_rng(0)), "found Generator"),
        (lambda: random.normal(random.split(random.key(0))), "vmap"),
        (lambda: random.key(0.5), "one integer"),
        (lambda: random.key(2**64), "64 bits"),
        (lambda: random.uniform(random.key(0), 2, int), "float32 or float64"),
        (lambda: random.uniform(random.key(0), -1), "between 0 and"),
        (lambda: random.uniform(random.key(0), minval=np.zeros(3)), "minval has the shape"),
        (lambda: random.bernoulli(random.key(0), np.ones(3), (2,)), "p has the shape"),
        (lambda: random.fold_in(random.key(0), 0.5), "one integer"),
        (lambda: random.randint(random.key(0), 2, 0.0, 3), "minval must hold integers"),
        (lambda: random.randint(random.key(0), 2, 0, np.arange(3)), "maxval has the shape"),
        (lambda: random.randint(random.key(0), 2, 0, 3, float), "draws integers"),
        (lambda: random.permutation(random.key(0), -1), "an array or a length"),
        (lambda: random.categorical(random.key(0), np.ones((2, 3)), shape=3), "does not broadcast"),
        (lambda: random.categorical(random.key(0), np.ones(2), shape=3, replace=False), "cannot give 3 draws"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def assert_frequencies(draws, outcomes, probabilities=None):
    counts = [np.sum(np.all(draws.reshape(len(draws), -1) == outcome, axis=1)) for outcome in outcomes]
    assert sum(counts) == len(draws)
    assert scipy.stats.chisquare(counts, None if probabilities is None else len(draws) * probabilities).pvalue > 1e-3


def test_discrete_distributions():
    keys, p = random.split(random.key(2), 3000), np.array([0.5, 0.3, 0.2])
    assert_frequencies(random.randint(keys[0], 30_000, -3, 4), range(-3, 4))
    assert_frequencies(random.randint(keys[1], 30_000, -1, 256, np.uint8), range(256))
    assert_frequencies(fg.vmap(lambda key: random.permutation(key, 4))(keys), itertools.permutations(range(4)))
    rows = random.permutation(keys[2], np.tile(np.arange(3), (3000, 1)), 1, independent=True)
    assert_frequencies(rows, itertools.permutations(range(3)))
    assert_frequencies(random.categorical(keys[3], [*np.log(p) + 9, -np.inf], shape=30_000), range(3), p)
    pairs = list(itertools.permutations(range(3), 2))
    drawn = fg.vmap(lambda key: random.categorical(key, np.log(p), shape=2, replace=False))(keys)
    assert_frequencies(drawn, pairs, np.array([p[i] * p[j] / (1 - p[i]) for i, j in pairs]))


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(-(2**63), 2**63, np.int64), (-(2**62), 2**63 - 1, np.int64), (1, 2**64 - 1, np.uint64), (-5, 0, np.int16)],
)
def test_integers_of_any_range_are_an_exact_product(low, high, dtype):
    key = random.key(0)
    fractions = [int(a) << 64 | int(b) for a, b in zip(_bits(key, (99,)), _bits(key, (99,), 1), strict=True)]
    expected = np.array([low + (fraction * (high - low) >> 128) for fraction in fractions], dtype)
    for bounds in [(low, high), (np.array(low), np.array(high, np.uint64))]:
        np.testing.assert_array_equal(random.randint(key, 99, *bounds, dtype), expected, strict=True)
    assert random.randint(key, 2, np.array([3, 5]), 3).tolist() == [3, 5]


def test_a_shuffle_is_differentiable_and_keeps_rows_whole():
    key, x = random.key(0), np.arange(10.0).reshape(5, 2)
    order = random.permutation(key, 5)
    assert (random.permutation(key, x) == x[order]).all()
    assert (fg.grad(lambda y: np.sum(random.permutation(key, y) * x))(x)[order] == x).all()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_draws_in_half_precision(dtype):
    def draws(key, dtype):
        return [f(key, (20_000,), dtype) for f in (random.uniform, random.normal, random.exponential)]

    key, steps = random.key(0), 2 ** ml_dtypes.finfo(dtype).nmant
    uniform, normal, exponential = draws(key, np.float32)
    for found in (draws(key, dtype), fg.jit(draws, 1)(key, dtype)):
        assert {x.dtype for x in found} == {np.dtype(dtype)}
        np.testing.assert_array_equal(found[0].astype(np.float32), np.floor(uniform * steps) / steps)
        np.testing.assert_array_equal(found[1], normal.astype(dtype))
        np.testing.assert_allclose(found[2].astype(np.float32), exponential, rtol=1 / steps, atol=1e-7)
