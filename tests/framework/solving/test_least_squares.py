"""The files in nist/ are NIST's Statistical Reference Datasets for nonlinear regression, which are in the public
domain. Each names its own source."""

import re
from pathlib import Path

import numpy as np
import pytest
import scipy.optimize
from numpy import exp
from oracles import check_batched, check_derivatives

import flatgrad as fg

MODELS = {
    "Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut2": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "Lanczos3": lambda b, x: exp(-x[:, None] * b[1::2]) @ b[::2],
    "Kirby2": lambda b, x: (b[0] + b[1] * x + b[2] * x**2) / (1 + b[3] * x + b[4] * x**2),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    # Those of higher difficulty:
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "Thurber": lambda b, x: np.vander(x, 4, True) @ b[:4] / (1 + np.vander(x, 4, True)[:, 1:] @ b[4:]),
    "BoxBOD": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled
def test_certified_values_and_standard_errors(name):
    lines = (Path(__file__).parent / "nist" / f"{name}.dat").read_text().splitlines()
    far, near, certified, errors = np.loadtxt([row.split("=")[1] for row in lines if re.match(r" *b\d =", row)]).T
    y, x = np.loadtxt(lines[60:]).T

    def solve(start, **options):
        return fg.least_squares(lambda b: MODELS[name](b, x) - y, start, **options)

    compiled = fg.jit(solve)
    if name == "MGH10":  # it creeps along a valley, which it must not take for the minimum
        assert not fg.jit(lambda b: solve(b, max_steps=20_000, throw=False))(far).converged
    for fit in (solve(near), compiled(near), *([] if name == "MGH10" else [compiled(far)])):
        np.testing.assert_allclose(fit.params, certified, rtol=1e-6)
        np.testing.assert_allclose(fit.standard_errors, errors, rtol=1e-5)


T = np.linspace(0, 2, 9)
Y = 2 * exp(-1.5 * T) + 0.3 + 0.05 * np.sin(7 * T)
START = {"decay": {"height": 1.0, "rate": 1.0}, "level": np.zeros(1)}


def misfit(p, y):
    return p["decay"]["height"] * exp(-p["decay"]["rate"] * T) + p["level"] - y


def test_results_by_name_are_those_of_curve_fit():
    fit = fg.least_squares(misfit, START, Y)
    best, covariance = scipy.optimize.curve_fit(lambda t, a, k, c: a * exp(-k * t) + c, T, Y, ftol=1e-14, xtol=1e-14)
    np.testing.assert_allclose(np.hstack(fg.tree.leaves(fit.params)), best, rtol=1e-6)
    np.testing.assert_allclose(fit.covariance["decay"]["rate"]["level"], covariance[1, 2:], rtol=1e-5)
    assert fit.standard_errors["decay"]["rate"] == pytest.approx(covariance[1, 1] ** 0.5, rel=1e-5)
    assert fit.converged and fit.cost == pytest.approx(np.sum(misfit(fit.params, Y) ** 2) / 2)
    named = fg.least_squares(lambda p: p.a * exp(-p.k * T) + p.c - Y, fg.ComponentArray(a=1.0, k=1.0, c=0.0))
    assert named.standard_errors.k == pytest.approx(covariance[1, 1] ** 0.5, rel=1e-5)
    np.testing.assert_allclose(named.covariance.k, covariance[1], rtol=1e-5)


def test_derivatives_by_the_data():
    def solve(y):
        return fg.least_squares(misfit, START, y, rtol=1e-13)[:4]

    check_derivatives(solve, (Y,), 2, rtol=1e-5)
    check_batched(lambda y: fg.least_squares(lambda p: p * T - y, 0.0).params, (Y,))


def test_bounds_and_derivatives_by_them():
    def solve(y, most):
        return fg.least_squares(misfit, START, y, bounds=(0, {"decay": {"rate": most}}), rtol=1e-13).params

    expected = scipy.optimize.least_squares(
        lambda p: p[0] * exp(-p[1] * T) + p[2] - Y, [1, 1, 0], bounds=(0, [9, 1.3, 9]), gtol=1e-14, ftol=1e-14
    )
    np.testing.assert_allclose(np.hstack(fg.tree.leaves(fg.jit(solve)(Y, 1.3))), expected.x, rtol=1e-6)
    check_derivatives(solve, (Y, np.float64(1.3)))
    with pytest.raises(ValueError, match="lower bound is above"):
        solve(Y, -1.0)


def test_degenerate_problems():
    redundant = fg.least_squares(lambda p: (p[0] + p[1]) * T - Y, np.zeros(2))
    assert redundant.params.sum() == pytest.approx(T @ Y / (T @ T)) and np.isinf(redundant.standard_errors).all()
    assert fg.least_squares(lambda x: x**2 + 1, 1.0).params == pytest.approx(0, abs=1e-6)
    assert fg.least_squares(lambda p: [p[0] - 1, 10 * (p[1] - p[0] ** 2)], [-1.2, 1]).params == pytest.approx([1, 1])
    assert fg.least_squares(lambda p: p - np.float32([1, 2]), np.float32(0)).params == pytest.approx(1.5, rel=1e-3)


def test_failure():
    with pytest.raises(fg.ConvergenceError, match="least_squares did not converge: after 2 steps"):
        fg.least_squares(misfit, START, Y, max_steps=2)
    with pytest.raises(fg.ConvergenceError, match="has no derivative"):
        fg.grad(lambda y: fg.least_squares(misfit, START, y, max_steps=2, throw=False).params["level"][0])(Y)
    assert not fg.least_squares(misfit, START, Y * np.nan, throw=False).converged
    assert not fg.least_squares(lambda x: np.sqrt(x) - 1, 0.0, throw=False).converged
