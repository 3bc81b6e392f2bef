"""The moments of distributions, against central differences, and a large Schur form, against a small one's solver."""

import numpy as np
import pytest
import scipy.linalg as sl
import scipy.stats as ss
from oracles import assert_same, check_derivatives

import flatgrad as fg


@pytest.mark.parametrize("name", ["weibull_min", "gamma", "lognorm", "t", "genextreme"])
def test_moments_in_a_shape_and_a_scale(name):
    dist, x = getattr(ss, name), np.array([6.5 if name == "t" else 0.6, 1.3])

    def f(x):
        frozen = dist(x[0], scale=x[1])
        return np.array([*dist.stats(x[0], 0.2, x[1], moments="mvsk"), *frozen.stats(), frozen.moment(3), frozen.var()])

    steps = 1e-6 * np.eye(2)
    slopes = np.transpose([(f(x + step) - f(x - step)) / 2e-6 for step in steps])
    np.testing.assert_allclose(fg.jacobian(f)(x), slopes, rtol=1e-5, atol=1e-7)


def test_a_normal_density_that_may_be_singular_and_is_not():
    def f(x):
        cov = np.array([[1, x[0]], [x[0], 1]])
        frozen = ss.multivariate_normal(x, cov, allow_singular=True)
        return ss.multivariate_normal.logpdf([0.1, 0.2], x, cov, allow_singular=True) + frozen.pdf([0.3, 0.1])

    check_derivatives(f, (np.array([0.4, 0.2]),))
    with pytest.raises(fg.TraceError, match="singular"):
        fg.grad(f)(np.array([1 - 1e-12, 0.2]))


def test_the_two_ways_to_a_schur_forms_derivative_agree(monkeypatch):
    a, direction, weights = np.random.default_rng(0).normal(size=(3, 7, 7))

    def f(x):
        return sum(np.sum(weights * factor) for factor in sl.schur(a + x * direction))

    def derivatives():
        return fg.grad(f)(0.1), fg.jvp(f, (0.1,), (1.0,))[1], fg.grad(fg.grad(f))(0.1)

    expected = derivatives()
    monkeypatch.setattr("flatgrad.scipy.linalg.decompositions._DENSE", 0)
    assert_same(derivatives(), expected, rtol=1e-7)


def test_a_large_schur_form():
    a, direction = np.random.default_rng(0).normal(size=(2, 64, 64))
    a += np.diag(np.arange(64.0) ** 2)

    def f(x):
        return np.sum(sl.schur(a + x * direction)[0] ** 2)  # which is that of the matrix

    np.testing.assert_allclose(fg.grad(f)(0.0), 2 * np.sum(a * direction), rtol=1e-7)
    w, v = np.linalg.eig(a)
    largest = np.argmax(w.real)
    slope = fg.grad(lambda x: np.diagonal(sl.schur(a + x * direction)[0]).max())(0.0)
    np.testing.assert_allclose(slope, np.linalg.solve(v, direction @ v)[largest, largest].real, rtol=1e-7)
