"""From Python 3.14 on, an annotation may name what does not exist when the program runs."""

import dataclasses
import sys

import numpy as np
import pytest
import scipy.optimize
from oracles import assert_same

import flatgrad as fg

if sys.version_info < (3, 14):
    pytest.skip("annotations are evaluated at once", allow_module_level=True)

X = np.array([0.3, 0.7])
# ruff: noqa: F821


def power(x: Missing, n: np.missing | None = 2) -> list[Missing]:
    return np.sum(x**n)


@pytest.mark.parametrize("option", [{"static_argnums": 1}, {"static_argnames": "n"}, {"donate_argnums": 0}])
def test_options_of_jit(option):
    jitted = fg.jit(power, **option)
    assert_same(jitted(X.copy(), 3), power(X, 3))
    assert jitted.explain(X.copy(), 3)


def test_a_custom_rule():
    f = fg.custom_vjp(power)
    f.defvjp(lambda x, n: (power(x, n), x), lambda x, g: (5 * g * x, None))
    assert_same(fg.jit(fg.grad(f))(X), 5 * X)


def test_definitions_inside_a_compiled_function():
    def f(x: Missing):
        kind = float

        @dataclasses.dataclass
        class Pair:
            first: Missing
            second: kind = 2.0

        def inner(pair: Pair, other: Missing = None) -> kind:
            y: Missing = pair.first * pair.second
            return y if y > 1 else -y

        return inner(Pair(x[0])) + inner(Pair(x[1]))

    assert_same(fg.jit(fg.grad(f))(X), np.array([-2.0, 2.0]))


def test_a_fit():
    def line(t: Missing, slope: Missing):
        return slope * t

    assert_same(fg.grad(lambda y: scipy.optimize.curve_fit(line, X, y)[0][0])(2 * X), X / (X @ X), rtol=1e-6)


def test_an_initialiser():
    def twos(rng: Missing, shape: Missing, dtype: Missing):
        return np.full(shape, 2, dtype)

    assert (fg.layers.Dense(2, 3, weight_init=twos).init(0)[0]["weight"] == 2).all()


def test_a_users_optimiser_in_a_line_search():
    def loss(x: Missing, scale: Missing):
        return scale * power(x)

    def update(updates: Missing, state: Missing, params: Missing):
        return -updates, state

    own = fg.optim.GradientTransformation(lambda params: (), update)
    optimizer = fg.optim.chain(own, fg.optim.scale_by_zoom_linesearch(9))
    value, slope = fg.value_and_grad(loss)(X, 0.5)
    step, _ = optimizer.update(slope, optimizer.init(X), X, value=value, grad=slope, value_fn=loss, scale=0.5)
    assert_same(step, -X)
