import numpy as np
import pytest
import scipy.special
import scipy.stats
from oracles import assert_same

import flatgrad as fg
from flatgrad import random
from flatgrad.random.rejection import slope

SHAPES = np.array([0.02, 0.3, 1.0, 2.5, 40.0, 1e5])
KEY = random.key(0)


def test_the_distribution():
    draws = random.gamma(KEY, SHAPES, (10_000, len(SHAPES)))
    assert scipy.stats.kstest(scipy.special.gammainc(SHAPES, draws), "uniform").pvalue.min() > 1e-3
    np.testing.assert_allclose(scipy.stats.spearmanr(draws).statistic, np.eye(len(SHAPES)), atol=0.04)


def moved(a, x, factor):
    """The draw at the same cumulative probability as x, when a is scaled."""
    lower, upper = scipy.special.gammainc(a, x), scipy.special.gammaincc(a, x)
    return np.where(
        lower < 0.5, scipy.special.gammaincinv(a * factor, lower), scipy.special.gammainccinv(a * factor, upper)
    )


def test_the_slope_keeps_the_quantile_from_tail_to_tail():
    a, h = np.geomspace(0.1, 1e5, 40)[:, None], 1e-5
    x = scipy.special.gammaincinv(a, [1e-12, 1e-3, 0.2, 0.45, 0.5, 0.7, 0.99, 1 - 1e-12])
    expected = x * np.log(moved(a, x, 1 + h) / moved(a, x, 1 - h)) / (2 * h * a)
    np.testing.assert_allclose(slope(np.broadcast_to(a, x.shape), x), expected, rtol=1e-7)


@pytest.mark.parametrize("run", [lambda f: f, fg.jit], ids=["plain", "jit"])
def test_derivatives_of_two_orders(run):
    def draw(a):
        return random.gamma(KEY, a)

    def everything(a):
        first = fg.grad(lambda a: draw(a).sum())
        return draw(a), first(a), fg.jvp(first, (a,), (np.ones(4),))[1]

    a, h = SHAPES[1:5], 1e-4
    x, first, second = run(everything)(a)
    assert_same(x, draw(a))
    up, down = moved(a, x, 1 + h), moved(a, x, 1 - h)
    np.testing.assert_allclose(first, (up - down) / (2 * h * a), rtol=1e-6)
    np.testing.assert_allclose(second, (up - 2 * x + down) / (h * a) ** 2, rtol=1e-4, atol=1e-6)


def test_batches_dtypes_and_edges():
    keys = random.split(KEY, 3)
    batch = fg.vmap(lambda key: random.gamma(key, 1.0, 50, np.float32))(keys)
    assert_same(batch, np.stack([random.gamma(key, 1, 50, np.float32) for key in keys]))
    np.testing.assert_array_equal(random.gamma(KEY, [0, -1, np.nan, np.inf, 1e-9]), [0, np.nan, np.nan, np.inf, 0])
    assert isinstance(random.gamma(KEY, 2), np.float64) and random.gamma(KEY, 1.0, (0, 2)).shape == (0, 2)
    assert fg.grad(lambda a: random.gamma(KEY, a))(1e-9) == 0
    with pytest.raises(ValueError, match="a has the shape"):
        random.gamma(KEY, SHAPES, 2)
