"""grad, vjp, jvp, stop_gradient and checkpoint."""

import dataclasses
import itertools
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
from oracles import assert_same, check_derivatives, check_everything

import flatgrad as fg

X = np.array([0.3, -0.7, 1.1])


class Pair(NamedTuple):
    first: object
    second: object


@dataclasses.dataclass
class Model:
    weight: object
    name: str


def test_a_gradient_has_the_structure_and_dtypes_of_its_argument():
    params = {"z": Pair(X.astype("f4"), 2), "m": Model(np.complex64(1 + 2j), "m"), "a": [None, 3.0, X, np.arange(2)]}
    gradient = fg.grad(lambda p: np.sum(p["z"].first ** p["z"].second) + abs(p["m"].weight) ** 2 * p["a"][1])(params)
    assert list(gradient) == ["z", "m", "a"] and type(gradient["z"]) is Pair
    assert gradient["z"].second is gradient["m"].name is gradient["a"][0] is gradient["a"][3] is None
    assert_same(gradient, [2 * X.astype("f4"), np.complex64(6 + 12j), 5.0, np.zeros(3)], rtol=1e-6)


def test_leaves_are_writable_and_share_no_memory():
    seed = np.ones(3)
    arrays = [*fg.vjp(lambda a, b, c, d: a + b, X, X, X, X)[1](seed), *fg.jvp(lambda a: (a, a), (X,), (seed,))[1]]
    arrays += [*fg.grad(lambda a, b: np.sum(a + b), (0, 1))(X, X), fg.vjp(lambda a: a, X)[0]]
    assert all(type(a) is np.ndarray and a.flags.writeable for a in arrays)
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations([*arrays, seed, X], 2))


def test_argnums_keywords_and_aux():
    def f(a, b, c, *, power):
        return a * b**power * c, {"b": b * 2, "note": "text"}

    assert fg.grad(f, (2, 0), has_aux=True)(2.0, 3.0, 5.0, power=2) == ((18, 45), {"b": 6, "note": "text"})
    assert fg.value_and_grad(f, -2, True)(2, 3.0, 5, power=2) == ((90, {"b": 6, "note": "text"}), 60)
    assert fg.grad(f, np.int64(1), True)(2, 3.0, 5, power=2)[0] == 60
    assert fg.grad(f, [0], True)(2.0, 3, 5, power=1)[0] == (15,)
    assert fg.vjp(lambda x: (x * x, x + 1), 3.0, has_aux=True)[2] == 4
    assert fg.jvp(lambda x: (x * x, x + 1), (3.0,), (1.0,), has_aux=True) == (9, 6, 4)


def test_aux_stays_differentiable_outside():
    assert fg.grad(lambda x: fg.grad(lambda y: (y, x * y**2), has_aux=True)(x)[1])(2.0) == 12


def test_arguments_go_in_by_value():
    def f(x, other, *, named):
        x *= 2
        other[0] += 1
        named[:] = 0
        return x @ other[0]

    x, other, named = X.copy(), [X.copy()], X.copy()
    assert_same(fg.grad(f)(x, other, named=named), 2 * (X + 1))
    assert_same([x, other, named], [X] * 3)


def test_a_pullback_survives_edits_and_runs_again():
    x, scale, seed = X.copy(), np.full(3, 2.0), np.ones(3)
    value, pullback = fg.vjp(lambda x: np.exp(x * scale)[[0, 0, 2]], x)
    x[:] = scale[:] = value[:] = 9
    for _ in range(2):
        assert_same(pullback(seed), 2 * np.exp(2 * X) * [2, 0, 1])


def test_tangents_match_by_key_and_none_is_zero():
    def f(p):
        return {"sum": p["a"] + p["b"], "product": p["a"] * p["b"], "count": 2}

    p = {"a": 2.0, "b": 3.0}
    assert fg.jvp(f, (p,), ({"b": 1, "a": None},))[1] == {"sum": 1, "product": 2, "count": None}
    assert fg.vjp(f, p)[1]({"count": None, "product": 1, "sum": None}) == ({"a": 3, "b": 2},)


def test_nested_derivatives_keep_their_perturbations_apart():
    def forward(f):
        return lambda x: fg.jvp(f, (x,), (1.0,))[1]

    for outer, inner in itertools.product([fg.grad, forward], repeat=2):
        assert outer(lambda x, inner=inner: x * inner(lambda y: x + y)(1.0))(1.0) == 1
        assert outer(inner(outer(lambda x: x**4)))(2.0) == 48


def test_python_control_flow():
    def f(x):
        y = x
        while y < 20:
            y = y * x
        return y if x > 2 else -y

    assert [fg.value_and_grad(f)(x) for x in (3.0, 2.0)] == [(27, 27), (-32, -80)]


def test_complex_convention():
    z = np.array([1 + 2j, -3j], np.complex64)
    assert_same(fg.grad(lambda z: np.sum(np.abs(z) ** 2))(z), 2 * z)
    assert_same(fg.vjp(lambda z: 1j * z, z)[1](z), -1j * z)
    assert_same(fg.grad(lambda x: np.exp(1j * x).imag.sum())(X), np.cos(X))


def test_stop_gradient():
    def f(x):
        frozen = fg.stop_gradient({"x": x, "n": 2})
        return frozen["x"] ** frozen["n"] * x

    assert fg.value_and_grad(f)(3.0) == fg.jvp(f, (3.0,), (1.0,)) == (27, 9)
    assert fg.grad(fg.grad(f))(3.0) == 0


def test_threads_and_errors_leave_no_trace_behind():
    with pytest.raises(ZeroDivisionError):
        fg.grad(fg.grad(lambda x: x * (1 / 0)))(1.0)
    assert type(fg.asarray([1.0])) is np.ndarray
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(fg.grad(lambda x: sum(x * x for _ in range(300))), [1.0, 2.0, 3.0, 4.0]))
    assert found == [600, 1200, 1800, 2400]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fg.grad(np.sin)(X), r"real floating-point scalar, but sin returned float64 of shape \(3,\)"),
        (lambda: fg.grad(lambda x: x * 1j)(1.0), "returned complex"),
        (lambda: fg.grad(lambda x: (x, x))(1.0), "tuple.*has_aux"),
        (lambda: fg.grad(lambda x: None)(1.0), "NoneType"),
        (lambda: fg.grad(np.sin)(1), r"argument 0 \(int\) holds no floating"),
        (lambda: fg.grad(np.add, (0, 1))(1.0, np.arange(2)), "argument 1 .*int64"),
        (lambda: fg.grad(np.sin, 1)(1.0), "1 positional"),
        (lambda: fg.grad(np.add, (0, -2))(1.0, 1.0), "none twice"),
        (lambda: fg.grad(np.sin, "x")(1.0), "argnums"),
        (lambda: fg.grad(np.sin, True)(1.0, 2.0), "argnums"),
        (lambda: fg.grad(2.0), "needs a function"),
        (lambda: fg.grad(np.sin, has_aux=True)(1.0), "pair"),
        (lambda: fg.vjp(np.sin, 1), "no floating"),
        (lambda: fg.vjp(np.sin, X)[1](1.0), r"cotangent: expected shape \(3,\)"),
        (lambda: fg.vjp(np.sin, 1.0)[1](1j), "real dtype"),
        (lambda: fg.jvp(np.sin, X, X), "as tuples"),
        (lambda: fg.jvp(np.add, (X, X), (X,)), "expected 2 items"),
        (lambda: fg.jvp(lambda p: p["a"], ({"a": X},), ({"b": X},)), "keys"),
        (lambda: fg.jvp(np.multiply, (2.0, 3), (1.0, 1.0)), "integer"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_checkpoint_changes_no_derivative():
    def f(x, w):
        @fg.checkpoint
        def layer(state, *, name):
            state["h"] *= 2
            return {"h": np.sin(fg.checkpoint(np.tanh)(state["h"]) * w), "name": name}

        return layer(layer({"h": x}, name="a"), name="b")["h"] + x

    check_everything(f, X, np.float64(0.5))


def test_checkpoint_in_loops_and_with_static_integers():
    step = fg.checkpoint(lambda x, times: sum(np.sin(x * k) for k in range(times)))
    check_derivatives(lambda x: fg.fori_loop(0, 3, lambda i, y: step(y, 3), x, fg.Periodic(2)), (X,), 2)


def test_checkpoint_saves_memory():
    def block(x):
        for _ in range(10):
            x = np.sin(x)
        return x

    def peak(block):
        tracemalloc.start()
        fg.grad(lambda x: block(block(block(block(block(block(x)))))).sum())(np.ones(20_000))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(fg.checkpoint(block)) < 0.45 * peak(block)


def test_a_checkpoint_that_cannot_be_recorded_keeps_its_values():
    with pytest.warns(fg.FallbackWarning, match="keeps all its values.*traced by checkpoint"):
        assert fg.grad(fg.checkpoint(fg.as_is(lambda x: x if x > 0 else -x)))(-1.0) == -1


@pytest.mark.parametrize("transform", [fg.grad, fg.value_and_grad, fg.jacobian, fg.hessian])
def test_an_argument_in_the_place_of_argnums_is_refused_at_once(transform):
    with pytest.raises(TypeError, match=r"as in grad\(f\)\(x\)"):
        transform(np.sum, np.ones(2))
