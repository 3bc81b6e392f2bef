import numpy as np
import pytest

import flatgrad as fg

X = np.array([0.3, -0.7, 1.1])


def sine_with(slope):
    f = fg.custom_vjp(lambda x: np.sin(x))
    f.defvjp(lambda x: (np.sin(x), x), lambda x, g: (g * slope(x),))
    return f


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda x: np.tanh(x) * x[0], X),
        (lambda x: np.sum(x**3), np.zeros(3)),
        (lambda x: np.sum((x - 1) ** 2), np.ones(3)),
        (lambda x: np.sin(x) ** 2 + np.cos(x) ** 2 - 1, X),
        (lambda x: 1000 + np.sum(np.cos(x)), X),
        (np.sin, 300 + X),
        (np.log, np.array([1e-2, 1.0])),
        (lambda x: np.tanh(1e9 * x), 1e-9 * X),
        (np.exp, 1e-12 * X),
        (np.exp, np.zeros(0)),
        (lambda x: np.mean(np.exp(x)), np.linspace(-1, 1, 10_000)),
    ],
)
def test_right_derivatives_pass(f, x, dtype):
    fg.check_grads(f, (x.astype(dtype),), order=2)


def test_trees_numbers_and_writes():
    def f(p, n, scale):
        p["w"] *= scale
        return {"y": p["w"] ** n, "count": 3}

    args = ({"w": X.copy(), "name": "a"}, 2, 1.5)
    fg.check_grads(f, args, order=3)
    np.testing.assert_array_equal(args[0]["w"], X)


@pytest.mark.parametrize(("dtype", "factor"), [(np.float64, 1.0001), (np.float32, 1.05), (np.float32, 0)])
@pytest.mark.parametrize("x", [X, 1e-12 * X, 0 * X, 100 + X, np.linspace(-1, 1, 10_000)])
def test_a_wrong_rule_fails(x, dtype, factor):
    fg.check_grads(sine_with(np.cos), (x.astype(dtype),))
    with pytest.raises(AssertionError, match="reverse mode gives"):
        fg.check_grads(sine_with(lambda x: factor * np.cos(x)), (x.astype(dtype),))


def test_wrong_rules_at_a_zero_gradient_nan_and_a_missing_conjugate():
    for slope, x in [(lambda x: 1e-6, np.pi / 2), (lambda x: np.nan, 1.0), (np.cos, 1 + 1j)]:
        with pytest.raises(AssertionError):
            fg.check_grads(sine_with(slope), (x,))


def test_the_error_names_the_leaf():
    wrong = sine_with(np.sin)
    with pytest.raises(AssertionError, match=r"args\[1\]\.b: reverse"):
        fg.check_grads(lambda x, p: x * p["a"] + wrong(p["b"]), (X, {"a": 2.0, "b": X}))


def test_a_rule_that_is_right_only_to_first_order():
    frozen = sine_with(lambda x: fg.stop_gradient(np.cos(x)))
    fg.check_grads(frozen, (X,))
    with pytest.raises(AssertionError, match="over reverse mode"):
        fg.check_grads(frozen, (X,), order=2)


def test_rtol():
    fg.check_grads(sine_with(lambda x: 1.001 * np.cos(x)), (X,), rtol=0.01)


@pytest.mark.parametrize("call", [(np.sin, X), (np.sin, (X,), 0), (np.sin, (1,)), (np.argmax, (X,))])
def test_nothing_to_check_is_an_error(call):
    with pytest.raises(TypeError):
        fg.check_grads(*call)


def test_second_derivatives_through_a_plain_array_that_is_filled():
    def f(x):
        squares = np.empty(3)
        squares[:] = x * x
        return squares @ squares

    fg.check_grads(f, (np.ones(3),), order=2)


def test_random_results_do_not_excuse_a_wrong_rule():
    right, wrong, outer = sine_with(np.cos), sine_with(np.sin), np.random.default_rng(0)
    with pytest.raises(ValueError, match="deterministic"):
        fg.check_grads(lambda x: wrong(x) * outer.normal(1, 0.1), (X,))
    with pytest.raises(AssertionError, match="finite differences"):
        fg.check_grads(lambda x: wrong(x) * np.random.default_rng(0).normal(1, 0.1), (X,))
    fg.check_grads(lambda x: right(x) * np.random.default_rng(0).normal(1, 0.1), (X,))
