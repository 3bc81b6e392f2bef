import numpy as np
import pytest
from as_written import recorded
from oracles import assert_same, check_compiled
from ways import loops

import flatgrad as fg

RNG = np.random.default_rng(0)
METHODS = [
    *("inverted_cdf", "averaged_inverted_cdf", "closest_observation", "interpolated_inverted_cdf", "hazen", "weibull"),
    *("linear", "median_unbiased", "normal_unbiased", "lower", "higher", "midpoint", "nearest"),
]


def traced(f, x):
    return fg.tree.map(lambda y: y[0], fg.vmap(f)(x[None]))


def test_compiled_sort_is_stable_with_nan_last():
    values = [np.nan, -np.inf, -0.0, 0.0, 1.5, 2.0, np.inf]
    arrays = [RNG.choice(values, (2, n)) for n in (0, 1, 9, 17, 100, 5000)] + [RNG.normal(size=5000)]
    arrays += [RNG.integers(0, 3, 37).astype(dtype) for dtype in (bool, np.int8, np.uint64, np.float32)]

    def everything(arrays):
        table, x = np.sort(arrays[4][0]), arrays[3]
        searches = [np.searchsorted(table, x, side) for side in ("left", "right")]
        return [(np.argsort(a, stable=True), np.sort(a)) for a in arrays], searches

    check_compiled(everything, (arrays,), differentiable=False)


def test_searchsorted_with_a_plain_table_and_a_sorter():
    table = np.array([3, 1, 2])
    assert traced(lambda x: np.searchsorted(table, x, sorter=[1, 2, 0]), np.array([0.5, 2.5, 9])).tolist() == [0, 2, 3]


@pytest.mark.parametrize("method", METHODS)
def test_quantile_methods(method):
    q = np.array([0, 0.05, 0.125, 0.25, 0.375, 0.5, 0.625, 0.9, 1])
    for x in (RNG.normal(size=(4, 2, 1)), RNG.integers(0, 9, (5, 2, 3)), RNG.normal(size=(1, 2, 1)).astype("f4")):

        def everything(x):
            return [np.quantile(x, p, (0, 2), method=method, keepdims=True) for p in (q, 0.3, 1)]

        assert_same(traced(everything, x), everything(x))


def test_order_statistics_of_nan_infinity_and_ties():
    x = np.array([[1, np.nan, 2, 3], [1, 2, np.inf, np.inf], [0.1, 0.1, 0.1, 0.1]])
    np.testing.assert_array_equal(traced(lambda x: np.median(x, 1), x), [np.nan, np.inf, 0.1])
    assert traced(lambda x: np.quantile(x, np.linspace(0, 1, 50)), x[2]).tolist() == [0.1] * 50
    assert fg.grad(np.nanmedian)(x[0]).tolist() == [0, 0, 1, 0]
    assert np.isnan(traced(np.nanmedian, np.full(2, np.nan)))


def test_interp_at_knots_and_outside():
    xp, x = np.array([0.0, 1, 1, 3]), np.array([-np.inf, -1, 0, 0.5, 1, 2, 3, 4, np.inf, np.nan])
    for knots, fp in [(xp, [1.0, 2, 5, 4]), (xp[:3], [1.0, 2, 5]), (xp[:2], [np.inf, np.inf])]:
        np.testing.assert_array_equal(traced(lambda x, a=(knots, fp): np.interp(x, *a), x), np.interp(x, knots, fp))
    assert traced(lambda x: np.interp(x, [1], [7], left=0), x[:-1]).tolist() == [0] * 4 + [7] * 5
    slopes = fg.grad(lambda x: np.interp(x, xp, [1, 2, 5, 4]).sum())(x[:-1])
    assert slopes.tolist() == [0, 0, 1, 1, -0.5, -0.5, -0.5, 0, 0]


def test_sorting_in_place_and_unique_rows():
    def f(x):
        x.sort()
        return x[0] + np.unique(np.stack([x, x]), axis=0).sum()

    assert fg.grad(f)(np.array([2.0, 1.0])).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: np.quantile(x, x[0] + 2), r"range \[0, 1\]"),
        (lambda x: np.quantile(x, 0.5, method="best"), "not a valid method"),
        (lambda x: np.partition(x, 3), "out of bounds"),
        (lambda x: np.sort(x, kind="x"), "sort kind"),
        (lambda x: np.digitize(0.5, x), "monotonically"),
        (lambda x: np.interp(0.5, x, x[:2]), "one length"),
        (lambda x: np.searchsorted(x[None], 1), "one axis"),
    ],
)
def test_bad_input(f, message):
    with pytest.raises((TypeError, ValueError), match=message):
        recorded(f)(np.array([0.0, 2.0, 1.0]))


def test_quantiles_with_weights_are_left_to_numpy():
    batch = np.array([[0.0, 2.0, 1.0], [3.0, 5.0, 4.0]])
    loops(lambda x: np.quantile(x, 0.5, weights=x, method="inverted_cdf"), batch, match="weights")
