"""What the table cannot show of scipy.optimize and quad: results, failures, and code as its author wrote it."""

import math

import numpy as np
import pytest
from scipy import integrate, optimize

import flatgrad as fg

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, fg.jit], ids=["plain", "jit"])


def test_compiled_brentq_takes_the_steps_of_scipy():
    def wavy(x, a):  # plain arithmetic, which rounds the same when it is compiled
        return x * (x - 1) * (x - 2) * (x - 3) * (x - 3.5) - a

    def solve(a):
        result = optimize.brentq(wavy, -1, 4 + a, args=(a,), full_output=True)[1]
        return result.root, result.iterations, result.function_calls

    slopes = np.linspace(0.05, 3, 200)
    np.testing.assert_allclose(fg.jit(fg.vmap(solve))(slopes), np.transpose([solve(a) for a in slopes]), atol=1e-11)


@both_ways
def test_errors_are_those_of_scipy(wrap):
    with pytest.raises(ValueError, match="different signs"):
        wrap(fg.grad(lambda a: optimize.brentq(lambda x: x * x + a, 0, 1)))(1.0)
    with pytest.raises(RuntimeError, match="Failed to converge"):
        wrap(fg.grad(lambda a: optimize.brentq(lambda x: x**3 - a, 0, 9, maxiter=3)))(1.0)


@both_ways
@pytest.mark.filterwarnings("ignore:The iteration is not making good progress")
@pytest.mark.parametrize(
    "solve",
    [
        lambda a: optimize.fsolve(lambda x: x * x + a, 1.0)[0],
        lambda a: optimize.root(lambda x: x * x + a, 1.0, method="lm").x[0],
        lambda a: optimize.brentq(lambda x: x + 3 * np.sign(x - a), -5, 5),
        lambda a: optimize.minimize(lambda x: np.cosh(x[0] - a), [9.0], options={"maxiter": 1}).x[0],
        lambda a: optimize.minimize_scalar(lambda x: abs(x - a) + x * x / 9).x,
    ],
)
def test_what_is_no_solution_has_no_derivative(solve, wrap):
    with pytest.raises(fg.ConvergenceError, match=r"test_solvers.py:\d+: scipy.optimize.\w+ did not converge"):
        wrap(fg.grad(solve))(1.0)


def test_result_objects():
    def solve(a):
        return optimize.minimize(lambda x: np.sum((x - a) ** 2), np.zeros(2))

    expected, found = solve(1.0), fg.jit(solve)(1.0)
    assert type(found) is optimize.OptimizeResult and found.success is True
    assert (found.nit, found.nfev, found.x.tolist()) == (expected.nit, expected.nfev, expected.x.tolist())
    assert fg.vjp(solve, 1.0)[0].message == expected.message
    with pytest.raises(fg.TraceError, match="the result's hess_inv"):
        fg.grad(lambda a: solve(a).hess_inv[0, 0])(1.0)
    with pytest.raises(fg.TraceError, match="the option constraints"):
        fg.grad(lambda a: optimize.minimize(np.sum, a, constraints={"type": "eq", "fun": np.sum}).fun)(np.ones(2))


@both_ways
def test_solvers_nest_and_take_loops(wrap):
    def area(k):
        return integrate.quad(lambda x: math.exp(-k * x), 0, math.inf)[0]

    def growth(rate):
        total = 1.0
        for _ in range(2000):
            total = total * (1 + rate[0] / 2000)
        return total

    assert wrap(fg.grad(lambda a: optimize.brentq(lambda k: area(k) - a, 0.1, 9)))(2.0) == pytest.approx(-0.25)
    found = wrap(fg.grad(lambda a: optimize.fsolve(lambda r: growth(r) - a, 0.0)[0]))(2.0)
    assert found == pytest.approx(2 ** (1 / 2000 - 1))


@both_ways
def test_the_derivative_of_an_integral_has_its_own_error_control(wrap):
    def hidden(k):
        return 1e-25 * integrate.quad(lambda x: 1 + k * math.sin(200 * x), 0, 1)[0]

    assert wrap(fg.grad(hidden))(0.0) == pytest.approx(1e-25 * (1 - math.cos(200)) / 200, rel=1e-8, abs=0)
    flat = wrap(fg.grad(lambda k: integrate.quad(lambda x: np.sin(k * x) ** 2 + np.cos(k * x) ** 2, 0, 1)[0]))
    assert flat(3.0) == pytest.approx(0)


@pytest.mark.sampled
@both_ways
def test_a_jump_that_moves_is_refused_and_a_kink_is_not(wrap):
    def slope(f):
        return wrap(fg.grad(lambda a: integrate.quad(f, 0, 1, args=(a,))[0]))(0.3)

    assert slope(lambda x, a: a - x if x < a else 0.0) == pytest.approx(0.3)
    for f in (lambda x, a: 1.0 if x < a else 0.0, lambda x, a: np.where(abs(x - a) < 0.2, x, 0)):
        with pytest.raises(fg.TraceError, match=r"test_solvers.py:\d+ differentiates an integrand with a jump"):
            slope(f)
    with pytest.raises(fg.ConvergenceError, match="the integral did not converge"):
        slope(lambda x, a: a / x)


def test_a_singularity_at_a_limit_that_moves():
    def area(a):
        return integrate.quad(lambda x: 1 / np.sqrt(a - x), 0, a)[0]

    assert fg.jvp(area, (4.0,), (1.0,)) == pytest.approx((4, 0.5))
    with pytest.raises(fg.ConvergenceError, match="needs forward mode"):
        fg.grad(area)(4.0)


def test_a_minimum_that_scipy_doubts_and_a_count_that_it_leaves_out():
    def tilted(a):
        return optimize.minimize(lambda x: optimize.rosen(x) + a * x[0], [1.0, 1.0], tol=1e-12)

    assert tilted(0.1).status == 2
    assert fg.grad(lambda a: tilted(a).x[0])(0.1) == pytest.approx(-0.5, rel=1e-2)
    slope = fg.grad(lambda a: optimize.least_squares(lambda p: p - a * np.arange(3), [0.0], method="lm").x[0])
    assert slope(2.0) == pytest.approx(1)
