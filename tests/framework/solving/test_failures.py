"""Searches whose first long step lands where the function has no value."""

import math

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize

import flatgrad as fg
from flatgrad import ode


def blow_up(k):
    """1 / (1 - k), for k below 1."""
    return ode.solve(lambda t, u, k: k * u**2, 1.0, (0, 1), k, rtol=1e-9, atol=1e-12).u_end


def by_root(k):
    return fg.root(lambda x: x**2 - (1 - k), 1.0) ** -2


def by_cholesky(k):
    return np.linalg.cholesky(np.diag(np.stack([1 - k, 1 + 0 * k])))[0, 0] ** -2


def in_a_loop(k):
    total = 0.0
    for _ in range(40):
        total += by_cholesky(k)
    return total / 40


def then_a_loop_that_needs_it(k):
    goal, x = by_cholesky(k), 0.0
    while not abs(x - goal) < 1e-13 * goal:
        x = (x + goal) / 2
    return x


MODELS = {
    "ODE": blow_up,
    "root": by_root,
    "Cholesky": by_cholesky,
    "SciPy's Cholesky": lambda k: scipy.linalg.cho_factor((1 - k) * np.eye(2))[0][0, 0] ** -2,
    "brentq": lambda k: scipy.optimize.brentq(lambda x: x**2 - (1 - k), 0, 9) ** -2,
    "a call back": lambda k: scipy.optimize.newton(lambda x: x**2 - (1 - k), 1.0, tol=1e-13) ** -2,
    "NaN": lambda k: np.sqrt(1 - k) ** -2,
    "math": lambda k: math.sqrt(1 - k) ** -2,
    "eigenvalues of NaN": lambda k: np.linalg.eigvalsh(np.sqrt(1 - k) * np.diag([1.0, 2, 3]))[0] ** -2,
    "singular values of NaN": lambda k: np.linalg.svd(np.sqrt(1 - k) * np.diag([3.0, 2, 1]))[1][-1] ** -2,
    "in a loop": in_a_loop,
    "in a scan": lambda k: fg.scan(lambda c, x: (c, by_cholesky(k * x)), 0.0, np.ones(3), reverse=True)[1].mean(),
    "in a branch": lambda k: by_cholesky(k) if k > 0.5 else 1 / (1 - k),
    "in a batch": lambda k: fg.vmap(blow_up)(k * np.array([0.5, 1]))[1],
    "in a checkpoint": lambda k: fg.checkpoint(by_root)(k),
    "then a loop that needs it": then_a_loop_that_needs_it,
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled
def test_each_search_backs_off(name):
    model = MODELS[name]
    assert fg.jit(lambda y: fg.least_squares(lambda k: model(k) - y, 0.1).params)(5.0) == pytest.approx(0.8, rel=1e-6)
    result = fg.minimize(lambda k: (model(k) - 5) ** 2, np.array(0.1))
    assert result.success and result.params == pytest.approx(0.8, rel=1e-5)


@pytest.mark.parametrize("name", ["Cholesky", "in a loop", "then a loop that needs it", "singular values of NaN"])
def test_uncompiled_too(name):
    model = MODELS[name]
    assert fg.least_squares(lambda k: model(k) - 5, 0.1).params == pytest.approx(0.8)
    assert fg.root(lambda k: model(k) - 5, 0.1) == pytest.approx(0.8)
    assert fg.minimize(lambda k: (model(k) - 5) ** 2, 0.1, jit=False).params == pytest.approx(0.8, rel=1e-5)


@pytest.mark.parametrize(
    "method", ["BFGS", "CG", "TNC", "SLSQP", "Nelder-Mead", "Powell", "Newton-CG", "trust-exact", "trust-ncg"]
)
def test_every_method_backs_off(method):
    result = fg.minimize(lambda k: (by_cholesky(k[0]) - 5) ** 2, [0.1], method)
    assert result.params == pytest.approx(0.8, rel=1e-3)


def test_the_fit_keeps_its_derivatives_and_batches():
    def rate(y):
        return fg.least_squares(lambda k: by_cholesky(k) - y, 0.1).params

    y = np.array([1.5, 5.0])
    np.testing.assert_allclose(fg.jit(fg.vmap(fg.value_and_grad(rate)))(y), [1 - 1 / y, y**-2], rtol=1e-6)


def test_a_failure_at_the_start_and_a_mistake_in_the_program_are_still_errors():
    def checked(k):
        assert k < 1, "out of range"
        return 1 / (1 - k)

    for search in (lambda f, k: fg.least_squares(f, k), lambda f, k: fg.minimize(lambda k: f(k) ** 2, k)):
        with pytest.raises(np.linalg.LinAlgError):
            search(lambda k: by_cholesky(k) - 5, 2.0)
        with pytest.raises(AssertionError, match="out of range"):
            search(lambda k: checked(k) - 5, 0.1)


def test_a_minimum_beyond_the_edge_is_no_success():
    def loss(k):
        return (k - 2) ** 2 + 0 * np.linalg.cholesky((1 - k) * np.eye(2))[0, 0]

    result = fg.minimize(loss, 0.0)
    assert not result.success and 0.9 < result.params < 1 and "LinAlgError" in result.message
    with pytest.raises(fg.ConvergenceError):
        fg.least_squares(lambda k: k - 2 + 0 * np.linalg.cholesky((1 - k) * np.eye(2))[0, 0], 0.0)
