import numpy as np
import pytest
import scipy.optimize
from oracles import check_derivatives

import flatgrad as fg

P = np.array([0.7, 0.3, 0.5])
KINDS = ["dense", "sparse", "krylov"]


def coupled(x, p):
    return x**3 + 2 * x + p[0] * np.roll(np.sin(x), 1) - p


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled
def test_every_linear_solver_under_every_transform(kind):
    def solve(p):
        return fg.root(coupled, np.zeros(3), p, linear_solver=kind)

    np.testing.assert_allclose(solve(P), scipy.optimize.fsolve(coupled, np.zeros(3), P, xtol=1e-13), rtol=1e-11)
    check_derivatives(solve, (P,), 2)
    batch, gradient = np.stack([P, 2 * P]), fg.grad(lambda p: solve(p).sum())
    expected = [gradient(p) for p in batch]
    np.testing.assert_allclose(fg.jit(fg.grad(lambda ps: fg.vmap(solve)(ps).sum()))(batch), expected, rtol=1e-9)
    np.testing.assert_allclose(fg.vmap(gradient)(batch), expected, rtol=1e-9)


@pytest.mark.parametrize("wrap", [lambda f: f, fg.jit])
def test_derivatives_of_any_order_by_what_is_closed_over(wrap):
    for solve in (lambda a: fg.root(lambda x: x * x - a, a), lambda a: fg.fixed_point(lambda x: (x + a / x) / 2, 1)):
        assert wrap(fg.grad(fg.grad(fg.grad(solve))))(4.0) == pytest.approx(3 / 8 * 4**-2.5)


def test_trees_complex_numbers_and_float32():
    def f(x, a):
        return [x["z"] ** 2 + a, x["r"] - abs(x["z"]) * np.arange(2)]

    x = fg.root(f, {"z": 1 + 1j, "r": np.zeros(2, np.float32), "name": "kept"}, 4.0)
    assert x["z"] == pytest.approx(2j) and x["r"].tolist() == [0, 2] and x["r"].dtype == np.float32
    assert x["name"] == "kept"
    check_derivatives(lambda a: fg.root(lambda z: z**2 * z.conj() + a, 1j), (np.complex128(0.3 - 2j),))
    assert fg.fixed_point(lambda x: {"b": x["a"] / 2, "a": 1 + x["b"]}, {"a": 0, "b": 0}) == pytest.approx(
        {"a": 2, "b": 1}
    )


@pytest.mark.parametrize(
    ("f", "start", "expected"),
    [
        (np.arctan, 50.0, 0),
        (lambda x: np.log(x) + 3, 10.0, np.exp(-3)),
        (lambda x: np.log(x - 1) + 5, 1 + 1e-12, 1 + np.exp(-5)),
        (lambda x: 1e-200 * (x**2 - 2), 1.0, 2**0.5),
        (lambda x: (1e20 * x) ** 2 - 2, 1e-19, 2**0.5 * 1e-20),
        (lambda x: np.exp(x) - 1 + 1e-17, 0.0, 0),
        (lambda x: x**2, 1.0, 0),
    ],
)
def test_awkward_scalar_roots(f, start, expected):
    assert fg.root(f, start) == pytest.approx(expected, rel=1e-13, abs=0 if expected else 1e-15)


def bratu(u, strength):
    padded = np.concatenate([[0.0], u, [0.0]])
    return np.diff(padded, 2) * (len(u) + 1) ** 2 + strength * np.exp(u)


def test_a_large_system_finds_its_pattern():
    def middle(strength):
        return fg.root(bratu, np.zeros(19_999), strength)[9_999]

    def exact(strength):
        return 2 * np.log(
            np.cosh(scipy.optimize.brentq(lambda t: t - (2 * strength) ** 0.5 * np.cosh(t / 4), 0, 4) / 4)
        )

    expected = exact(1), (exact(1 + 1e-5) - exact(1 - 1e-5)) / 2e-5
    assert fg.jit(fg.value_and_grad(middle))(1.0) == pytest.approx(expected, rel=1e-6)


def test_a_large_dense_system_is_never_formed():
    n = 20_000
    weights = np.linspace(0, 1, n)

    def total(a):
        return fg.fixed_point(lambda x: np.tanh(a * weights + np.mean(x) / 2), np.zeros(n)).mean()

    def scalar(a):
        return fg.root(lambda m: np.tanh(a * weights + m / 2).mean() - m, 0.0)

    assert fg.value_and_grad(total)(0.5) == pytest.approx(fg.value_and_grad(scalar)(0.5), rel=1e-9)


def test_anderson_beats_plain_iteration():
    rates = np.array([0.999, 0.99, -0.95, 0.5])
    np.testing.assert_allclose(fg.fixed_point(lambda x: rates * x + 1, np.zeros(4), max_steps=60), 1 / (1 - rates))


@pytest.mark.parametrize("wrap", [lambda f: f, fg.jit])
def test_failure_is_an_error_or_a_flag_and_has_no_derivative(wrap):
    def solve(a, throw=True):
        return fg.root(lambda x: x**2 - a, 1.0, throw=throw)

    def masked(a):
        x, converged = fg.vmap(lambda own: solve(own, False))(a)
        return np.sum(np.where(converged, x, 0))

    a = np.array([4.0, -1.0])
    with pytest.raises(fg.ConvergenceError, match=r"test_roots.py:\d+: root did not converge \(batch element 1"):
        wrap(fg.vmap(solve))(a)
    with pytest.raises(fg.ConvergenceError, match="has no derivative"):
        wrap(fg.grad(lambda a: solve(a, False)[0]))(-1.0)
    assert wrap(fg.grad(masked))(a).tolist() == [0.25, 0]


@pytest.mark.parametrize("f", [np.exp, lambda x: 1 + np.sqrt(abs(x - 1)), lambda x: np.nan * x, lambda x: 1 + 0 * x])
def test_what_has_no_root_is_not_solved(f):
    assert not fg.root(f, 1.0, throw=False)[1]
    assert not fg.fixed_point(lambda x: x + 1 + abs(f(x)), 1.0, throw=False, max_steps=50)[1]


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="2 real unknowns, but the function gives 1"):
        fg.root(np.sum, np.ones(2))
    with pytest.raises(ValueError, match=r"expected float64\[2\], found float64\[\]"):
        fg.fixed_point(np.sum, np.ones(2))
    with pytest.raises(ValueError, match="linear_solver must be"):
        fg.root(np.sin, 1.0, linear_solver="qr")


def test_python_as_written_and_a_reverse_rule_inside():
    cube = fg.custom_vjp(lambda x: x**3)
    cube.defvjp(lambda x: (x**3, x), lambda x, g: (3 * x**2 * g,))

    def f(x, a):
        out, cubes = np.zeros(2), cube(x)
        for i in range(2):
            out[i] = cubes[i] - a if x[i] > 0 else x[i] - a
        return out

    assert fg.grad(lambda a: fg.root(f, -np.ones(2), a).sum())(8.0) == pytest.approx(1 / 6)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("solver", [fg.root, lambda f, x0: fg.least_squares(f, x0).params], ids=["root", "fit"])
def test_a_warning_that_the_function_silences_stays_silent(solver):
    def solution(a):
        def f(x):
            with np.errstate(invalid="ignore"):
                return np.where(x > 0, x, np.sqrt(-x)) - a

        return solver(f, 1.0)

    assert fg.jvp(solution, (2.0,), (1.0,)) == pytest.approx((2, 1))
