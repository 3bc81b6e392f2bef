"""Draws against SciPy's distributions. With 60 tests of fit, a level of 1e-4 fails by chance for one seed in 170."""

import numpy as np
import pytest
import scipy.stats as stats
from oracles import assert_same, check_derivatives

import flatgrad as fg
from flatgrad import random

KEY, N, LEVEL = random.key(0), 20_000, 1e-4
COV = np.array([[1.0, -1.2], [-1.2, 4.0]])


def assert_follows(draws, distribution):
    if draws.dtype.kind == "f":
        quantiles = distribution.cdf(draws)
    else:  # a count that is spread evenly over its step of the distribution function is uniform
        low, high = distribution.cdf(draws - 1), distribution.cdf(draws)
        quantiles = low + np.random.default_rng(0).random(draws.shape) * (high - low)
    assert stats.kstest(quantiles, "uniform").pvalue.min() > LEVEL
    tails = np.sum(np.abs(quantiles - 0.5) > 0.495)
    assert stats.binomtest(tails, quantiles.size, 0.01).pvalue > LEVEL


@pytest.mark.parametrize(
    ("draw", "distribution", "parameters"),
    [
        (random.beta, stats.beta, ([0.05, 0.5, 1, 2, 300], [3, 0.5, 1, 5, 1e4])),
        (random.poisson, stats.poisson, ([0, 1e-3, 0.7, 9.99, 10, 35, 999, 1e6, 1e14],)),
        (random.binomial, stats.binom, ([0, 1, 9, 20, 21, 50, 10**9, 10**9], [0.5, 0.3, 1, 0.5, 0.52, 0.9, 5e-9, 0.3])),
        (random.truncated_normal, stats.truncnorm, ([-np.inf, -1, 0, 8, -60, 1], [np.inf, 2, np.inf, 9, -50, 1.001])),
    ],
    ids=["beta", "poisson", "binomial", "truncated_normal"],
)
def test_the_distribution(draw, distribution, parameters):
    draws = draw(KEY, *parameters, (N, len(parameters[0])))
    assert_follows(draws, distribution(*parameters))
    assert abs(stats.spearmanr(draws[:, -1], draws[:, 3]).statistic) < 4 / N**0.5


def test_exponential_and_dirichlet():
    assert_follows(random.exponential(KEY, N), stats.expon)
    alpha = np.array([0.1, 1.0, 6.0])
    draws = random.dirichlet(KEY, alpha, N)
    assert_follows(draws, stats.beta(alpha, alpha.sum() - alpha))
    np.testing.assert_allclose(random.dirichlet(KEY, [1e-4] * 3, 100).sum(-1), 1)  # its gamma draws would underflow


@pytest.mark.parametrize("method", ["cholesky", "eigh"])
def test_multivariate_normal(method):
    draws = random.multivariate_normal(KEY, [1, -2], [COV, 4 * COV], (N, 2), method=method)
    directions = np.array([[1, 0], [0, 1], [1, 1]])
    spreads = np.sqrt(np.sum(directions @ COV * directions, 1)) * [[1], [2]]
    assert_follows(draws @ directions.T, stats.norm(directions @ [1, -2], spreads))


def test_a_singular_covariance():
    draws = random.multivariate_normal(KEY, [0, 0], np.ones((2, 2)), 10, method="eigh")
    np.testing.assert_allclose(draws[:, 0], draws[:, 1], atol=1e-7)


def test_choice():
    weights = np.array([0, 1, 3, 0, 4, 0])
    assert_follows(random.choice(KEY, 6, N), stats.randint(0, 6))
    assert_follows(random.choice(KEY, 6, N, p=weights), stats.rv_discrete(values=(range(6), weights / 8)))
    assert sorted(random.choice(KEY, [5, 7, 9], 3, replace=False)) == [5, 7, 9]
    rows = random.choice(KEY, np.arange(12).reshape(3, 4), (2, 5), axis=1)
    assert rows.shape == (3, 2, 5) and np.all(np.diff(rows, axis=0) == 4)

    pairs = fg.vmap(lambda key: random.choice(key, 6, 2, False, weights))(random.split(KEY, N))
    expected = np.outer(weights / 8 / (8 - weights), weights) * (1 - np.eye(6))
    counts = np.bincount(pairs @ [6, 1], minlength=36).reshape(6, 6)
    assert stats.chisquare(counts[expected > 0], N * expected[expected > 0]).pvalue > LEVEL


DRAWS = {
    "exponential": lambda key, x: x * random.exponential(key, 2),
    "beta": lambda key, x: random.beta(key, x, x[::-1]),
    "dirichlet": lambda key, x: random.dirichlet(key, x, 3),
    "multivariate_normal": lambda key, x: random.multivariate_normal(key, x, COV + np.diag(x)),
    "truncated_normal": lambda key, x: random.truncated_normal(key, x, np.stack([x[0] + 1, np.inf])),
    "poisson": lambda key, x: random.poisson(key, x**3, (4, 2)),
    "binomial": lambda key, x: random.binomial(key, 100, x / 10, (4, 2)),
    "choice": lambda key, x: (random.choice(key, x, 5, p=x), random.choice(key, 2, 2, False, x)),
}
X = np.array([0.7, 3.0])


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("run", [lambda f: f, pytest.param(fg.jit, marks=pytest.mark.slow)], ids=["plain", "jit"])
def test_batches_give_the_same_draws(name, run):
    keys, xs = random.split(KEY, 3), np.stack([X, 2 * X, X[::-1]])
    expected = fg.tree.map(lambda *own: np.stack(own), *map(DRAWS[name], keys, xs))
    assert_same(run(fg.vmap(DRAWS[name]))(keys, xs), expected, rtol=1e-10)


@pytest.mark.sampled
@pytest.mark.parametrize("name", DRAWS)
def test_compiled_code_gives_the_same_draws(name):
    assert_same(fg.jit(DRAWS[name])(KEY, X), DRAWS[name](KEY, X), rtol=1e-10)


@pytest.mark.parametrize("name", ["exponential", "multivariate_normal", "truncated_normal"])
def test_derivatives_by_differences(name):
    check_derivatives(lambda x: DRAWS[name](KEY, x), (X,), order=2)


def test_the_mean_slope_of_a_draw_is_the_slope_of_the_mean():
    a, b = np.full(N, 0.7), np.full(N, 3.0)
    of_beta = fg.grad(lambda a, b: np.sum(random.beta(KEY, a, b)), (0, 1))(a, b)
    of_dirichlet = fg.grad(lambda alpha: np.sum(random.dirichlet(KEY, alpha)[:, 0]))(np.stack([a, b], 1)).T
    for slopes in (np.array(of_beta), of_dirichlet):
        assert stats.ttest_1samp(slopes.T, np.array([[3.0, -0.7]]) / 3.7**2).pvalue.min() > LEVEL


def test_dtypes_and_empty_shapes():
    assert random.beta(KEY, 1, 2, dtype=np.float32).dtype == np.float32
    assert isinstance(random.poisson(KEY, 3), np.int64) and isinstance(random.binomial(KEY, 3, 0.5), np.int64)
    assert random.multivariate_normal(KEY, np.zeros(2, "f4"), np.eye(2, dtype="f4")).dtype == np.float32
    assert random.poisson(KEY, 1.0, (0, 2)).shape == random.choice(KEY, 0, (0, 2)).shape == (0, 2)


@pytest.mark.parametrize(
    ("draw", "args", "message"),
    [
        (random.beta, (1, 0), "a and b must be positive"),
        (random.beta, ([1, 2], 1, 3), "a has the shape"),
        (random.dirichlet, ([1, -1],), "alpha must be positive"),
        (random.dirichlet, (1.0,), "alpha needs a last axis"),
        (random.poisson, (np.nan,), "lam must be from 0"),
        (random.poisson, (1000, (), np.int8), "int8 cannot hold"),
        (random.binomial, (2.5, 0.5), "n must be a whole number"),
        (random.binomial, (2, 1.5), "p must be from 0 to 1"),
        (random.truncated_normal, (1, 1), "lower must be below upper"),
        (random.multivariate_normal, ([0, 0], np.eye(3)), "expected mean"),
        (random.multivariate_normal, ([0, 0], [[1, 1], [0, 1]]), "symmetric"),
        (random.multivariate_normal, ([0, 0], -COV, (), None, "eigh"), "positive semi-definite"),
        (random.choice, (3, 4, False), "at least 4 items"),
        (random.choice, (3, 2, False, [1, 0, 0]), "at least 2 above 0"),
        (random.choice, (3, (), True, [1, 1]), r"p: expected shape \(3,\)"),
        (random.choice, (2, (), True, [2, -1]), "not negative"),
    ],
)
def test_bad_input_is_named(draw, args, message):
    with pytest.raises(ValueError, match=message):
        draw(KEY, *args)
