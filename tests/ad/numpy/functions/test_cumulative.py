import numpy as np
import pytest
from oracles import assert_same, check_compiled, check_derivatives

import flatgrad as fg


@pytest.mark.parametrize("x", [[2, 0, 3, 4, 5], [0, 2, 0, 3], [0], []])
def test_cumprod_at_zeros(x):
    check_derivatives(np.cumprod, (np.array(x, float),), 3)


def test_ties_in_a_running_maximum_share_as_in_max():
    x = np.array([1.0, 1.0, 0.0, 1.0, 2.0, 2.0])
    expected = fg.jacobian(lambda x: np.stack([x[: i + 1].max() for i in range(len(x))]))(x)
    for mode in ("forward", "reverse"):
        assert_same(fg.jacobian(np.maximum.accumulate, mode=mode)(x), expected)


def test_running_logaddexp_from_minus_infinity():
    gradient = fg.grad(lambda x: np.logaddexp.accumulate(x)[-1])(np.array([-np.inf, -np.inf, 1000, 1000]))
    np.testing.assert_allclose(gradient, [0, 0, 0.5, 0.5], rtol=1e-12)


def test_later_nans_do_not_reach_an_earlier_result():
    for f, expected in [(np.cumprod, [3, 2, 0, 0]), (np.maximum.accumulate, [0, 1, 0, 0])]:
        assert fg.grad(lambda x, f=f: f(x)[1])(np.array([2, 3, np.nan, np.inf])).tolist() == expected


def test_a_long_product():
    x = 1 + np.random.default_rng(0).normal(size=100_001) / 1000
    np.testing.assert_allclose(fg.grad(lambda x: np.cumprod(x)[-1])(x), x.prod() / x, rtol=1e-10)


def test_compiled_dtypes_and_special_values():
    def everything(flags, small, x):
        narrow = np.cumsum(small, dtype=np.int8), np.cumsum(flags, dtype=bool), np.cumprod(small[:0])
        return np.cumsum(flags), np.cumprod(small), narrow, np.maximum.accumulate(x), np.minimum.accumulate(x)

    args = np.array([False, True, True]), np.array([100, 100, 3], np.int8), np.array([1, 2, np.nan, 3], np.float32)
    check_compiled(everything, args, differentiable=False)
