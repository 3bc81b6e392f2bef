import numpy as np
import pytest
import scipy.signal

from flatgrad.sampling.posterior import diagnosed


def autoregressive(correlation, shape, seed=0):
    return scipy.signal.lfilter([1], [1, -correlation], np.random.default_rng(seed).normal(size=shape), axis=1)


@pytest.mark.parametrize("correlation", [-0.3, 0, 0.8])
def test_the_effective_size_of_an_autoregression(correlation):
    r_hat, ess = diagnosed(autoregressive(correlation, (4, 2000, 10)))
    assert np.mean(ess) == pytest.approx(8000 * (1 - correlation) / (1 + correlation), rel=0.1)
    assert np.all(r_hat < 1.02)


def test_r_hat_sees_a_shift_a_trend_and_a_wider_chain():
    draws = autoregressive(0, (4, 500, 3))
    draws[0, :, 0] += 1
    draws[:, :, 1] += np.linspace(0, 2, 500)
    draws[0, :, 2] *= 3
    assert np.all(diagnosed(draws)[0] > 1.05)


def test_too_few_draws_and_a_nan():
    assert np.isnan(diagnosed(np.ones((4, 3)))).all()
    draws = autoregressive(0, (2, 50, 2))
    draws[1, 7, 0] = np.nan
    assert np.isnan(diagnosed(draws)).tolist() == [[True, False]] * 2


@pytest.mark.oracle
@pytest.mark.parametrize("shape", [(4, 1000), (2, 101), (3, 8), (2, 5), (1, 200)])
def test_against_arviz(shape):
    arviz = pytest.importorskip("arviz")
    columns = [autoregressive(rho, shape, seed) for seed, rho in enumerate([-0.9, -0.3, 0, 0.5, 0.9, 0.999])]
    columns += [np.round(columns[3]), columns[2] / columns[3], columns[2] + np.arange(shape[0])[:, None]]
    r_hat, ess = diagnosed(np.stack(columns, -1))
    np.testing.assert_allclose(ess, [arviz.ess(x) for x in columns], rtol=1e-9)
    if shape[0] > 1:  # ArviZ gives no R-hat for one chain, though it has two halves
        np.testing.assert_allclose(r_hat, [arviz.rhat(x) for x in columns], rtol=1e-9)
