"""custom_vjp and custom_jvp. The rules here are twice the true derivative, so that ignoring one shows."""

import contextlib
import itertools
import math

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from oracles import assert_same, check_batched, check_compiled, check_derivatives

import flatgrad as fg

X = np.array([0.3, -0.7, 1.1])


def doubled(kind, f=np.sin, slope=np.cos):
    function = kind(lambda x: f(x))
    if kind is fg.custom_vjp:
        function.defvjp(lambda x: (function(x), x), lambda x, g: (2 * slope(x) * g,))
    else:
        function.defjvp(lambda primals, tangents: (function(*primals), 2 * slope(*primals) * tangents[0]))
    return function


each_kind = pytest.mark.parametrize("kind", [fg.custom_vjp, fg.custom_jvp])

# Each gives a function equal to f, which passes through one transform.
WRAPPERS = {
    "jit": fg.jit,
    "vmap": lambda f: lambda x: fg.vmap(f)(np.stack([x, x + 1]))[0],
    "checkpoint": fg.checkpoint,
    "loop": lambda f: lambda x: fg.fori_loop(0, 2, lambda i, y: y + i * f(x), 0 * x, fg.Periodic(2)),
    "revolve": lambda f: lambda x: fg.fori_loop(0, 2, lambda i, y: y + i * f(x), 0 * x, fg.Binomial(1)),
    "cond": lambda f: lambda x: fg.cond(x < 5, f, np.negative, x),
}
NESTINGS = list(itertools.product(WRAPPERS, repeat=2))


def tries_python(does):
    """What jit or vmap cannot trace, they try in Python before it is an error."""
    return pytest.warns(fg.FallbackWarning) if does else contextlib.nullcontext()


@pytest.mark.sampled
@each_kind
@pytest.mark.parametrize(("outer", "inner"), NESTINGS)
def test_the_rule_survives_every_nesting(kind, outer, inner):
    f, x, outer, inner = doubled(kind), np.float64(0.3), WRAPPERS[outer], WRAPPERS[inner]
    assert_same(fg.value_and_grad(outer(inner(f)))(x), [np.sin(x), 2 * np.cos(x)])
    assert_same(fg.value_and_grad(outer(fg.grad(inner(f))))(x), [2 * np.cos(x), -2 * np.sin(x)])


@each_kind
@pytest.mark.parametrize("name", WRAPPERS)
def test_the_hessian_differentiates_the_rule(kind, name):
    f, x = WRAPPERS[name](doubled(kind)), np.float64(0.3)
    assert_same(fg.hessian(lambda x: f(x) ** 2)(x), 8 * np.cos(x) ** 2 - 4 * np.sin(x) ** 2)


@pytest.mark.parametrize("name", [None, *WRAPPERS])
def test_forward_mode(name):
    wrap, x = WRAPPERS.get(name, lambda f: f), np.float64(0.3)
    assert_same(fg.jvp(wrap(doubled(fg.custom_jvp)), (x,), (1.0,))[1], 2 * np.cos(x))
    with pytest.raises(fg.TraceError, match="only a custom_vjp"):
        fg.jvp(wrap(doubled(fg.custom_vjp)), (x,), (1.0,))


@fg.custom_vjp
def cube_root(c):
    return scipy.optimize.brentq(lambda y: y**3 - float(c), 0, 10, xtol=1e-15)


cube_root.defvjp(lambda c: (cube_root(c), cube_root(c)), lambda y, g: (g / (3 * y**2),))


@fg.custom_vjp
def lyapunov(a, q):
    return scipy.linalg.solve_continuous_lyapunov(a, q)


def lyapunov_forward(a, q):
    x = lyapunov(a, q)
    return x, (a, x)


def lyapunov_backward(residuals, g):
    a, x = residuals
    s = scipy.linalg.solve_continuous_lyapunov(a.T, g)
    return -s @ x.T - s.T @ x, s


lyapunov.defvjp(lyapunov_forward, lyapunov_backward)


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_function_that_calls_scipy(name):
    f = WRAPPERS[name](cube_root)
    assert_same([*fg.value_and_grad(f)(np.float64(1)), fg.hessian(f)(np.float64(1))], [1.0, 1 / 3, -2 / 9])


def test_a_rule_that_calls_scipy():
    args = np.array([[-2.0, 0.5], [0.3, -1.0]]), np.array([[1.0, 0.2], [0.4, 3.0]])
    check_derivatives(lyapunov, args, forward=False)
    check_batched(fg.grad(lambda a, q: lyapunov(a, q).sum()), args)
    check_compiled(lyapunov, args)
    assert_same(fg.jacobian(lyapunov)(*args)[0, 1], fg.grad(lambda a, q: lyapunov(a, q)[0, 1])(*args))
    check_derivatives(fg.grad(lambda a: lyapunov(a, args[1]).sum()), args[:1], forward=False)
    opaque = fg.custom_vjp(lyapunov.fun)
    opaque.defvjp(lyapunov_forward, fg.as_is(lyapunov_backward))
    with pytest.raises(fg.TraceError):  # without hooks SciPy cannot be traced, so the rule has no derivative
        fg.hessian(lambda a: opaque(a, args[1]).sum())(args[0])


def test_a_forward_rule_with_an_opaque_slope():
    f = doubled(fg.custom_jvp, fg.as_is(math.sin), fg.as_is(math.cos))
    for wrap in WRAPPERS.values():
        assert_same(fg.jvp(wrap(f), (np.float64(0.3),), (1.0,))[1], 2 * np.cos(0.3))
    assert_same(fg.grad(f)(0.3), 2 * np.cos(0.3))
    with pytest.warns(fg.FallbackWarning, match="custom_vjp"):  # a call back cannot be transposed
        assert_same(fg.vmap(fg.grad(f))(X), 2 * np.cos(X))


def test_python_branches_in_a_rule():
    f = doubled(fg.custom_vjp, lambda x: x if x > 0 else 0 * x, lambda x: 1.0 if x > 0 else 0.0)
    assert [fg.grad(f)(x) for x in X] == fg.vmap(fg.grad(f))(X).tolist() == [2, 0, 2]


@each_kind
def test_closing_over_batched_and_compiled_values(kind):
    def f(x, c):
        return doubled(kind, lambda x: c * x, lambda x: c)(x)

    assert_same(fg.vmap(fg.grad(f))(X, X + 1), 2 * (X + 1))
    assert_same(fg.grad(lambda x: fg.vmap(f)(x, X + 1).sum())(X), 2 * (X + 1))
    assert_same(fg.grad(lambda x: fg.vmap(f, (None, 0))(x, X).sum())(1.0), 2 * X.sum())
    assert fg.jit(fg.grad(f))(2.0, 3.0) == fg.grad(fg.jit(f))(2.0, 3.0) == 6


@each_kind
def test_closing_over_a_value_that_only_the_rule_reads(kind):
    def f(x, c):
        return doubled(kind, lambda x: x, lambda x: c)(x)

    assert_same(fg.vmap(fg.grad(f))(X, X + 1), 2 * (X + 1))
    assert fg.jit(fg.grad(f))(2.0, 3.0) == 6
    with pytest.raises(fg.TraceError, match="outlived vmap"):  # the rule runs after the batch has ended
        fg.grad(lambda x: fg.vmap(f)(x, X + 1).sum())(X)


@each_kind
@pytest.mark.parametrize("name", [None, *WRAPPERS])
@pytest.mark.parametrize("argument", [lambda c: c, lambda c: 1.0])
def test_closing_over_a_differentiated_value_is_an_error(kind, name, argument):
    def f(c):
        return doubled(kind, lambda x: c * x, lambda x: c)(argument(c))

    with (
        tries_python(name in ("jit", "vmap")),
        pytest.raises(fg.TraceError, match="closes over a differentiated value"),
    ):
        fg.grad(WRAPPERS.get(name, lambda f: f)(f))(np.float64(2))


def test_a_rule_sees_a_captured_array_as_it_was():
    def f(x):
        c = np.ones(3)
        y = doubled(fg.custom_jvp, lambda x: c * x, lambda x: c)(x)
        c[:] = 7
        return y.sum()

    assert fg.grad(f)(X).tolist() == [2, 2, 2]


def test_a_rule_sees_a_nondiff_argument_as_it_was():
    scaled = fg.custom_vjp(np.multiply, nondiff_argnums=(0,))
    scaled.defvjp(lambda c, x: (c * x, None), lambda c, _, g: (c * g,))

    def f(x):
        c = np.ones(3)
        y = scaled(c, x)
        c[:] = 7
        return y.sum()

    assert fg.grad(f)(X).tolist() == [1, 1, 1]


def test_trees_keywords_and_arguments_without_derivatives():
    def scaled(op, p, index, factor=2.0):
        return {"y": op(p["x"])[index] * factor, "n": index + 1}

    def backward(op, residuals, g):
        assert g["n"] is None
        total = np.zeros_like(g["y"], shape=3)
        total[residuals["index"]] = g["y"] * residuals["factor"]
        return {"x": op(total), "label": None}, None, None

    f = fg.custom_vjp(scaled, nondiff_argnums=(0,))
    f.defvjp(lambda op, p, i, factor: (f(op, p, i, factor), {"index": i, "factor": factor}), backward)

    def loss(x, i, **options):
        return f(np.negative, {"x": x, "label": "a"}, index=i, **options)["y"]

    assert fg.grad(loss)(X, 1).tolist() == [0, -2, 0]
    assert_same(fg.vmap(lambda i: fg.grad(loss)(X, i, factor=3.0))(np.arange(3)), -3 * np.eye(3))


@each_kind
def test_a_differentiated_value_among_nondiff_argnums_is_an_error(kind):
    f = kind(lambda c, x: c * x, nondiff_argnums=(0,))
    if kind is fg.custom_vjp:
        f.defvjp(lambda c, x: (c * x, None), lambda c, _, g: (c * g,))
    else:
        f.defjvp(lambda c, x, t: (c * x[0], c * t[0]))
    assert fg.grad(f, 1)(2.0, 3.0) == fg.grad(fg.jit(f), 1)(2.0, 3.0) == 2
    with pytest.raises(fg.TraceError, match="closes over"):
        fg.grad(f, (0, 1))(2.0, 3.0)


def test_rules_may_write_to_what_they_are_given():
    def backward(x, g):
        x *= 2
        g *= x
        return (g,)

    f = fg.custom_vjp(np.square)
    f.defvjp(lambda x: (x * x, x), backward)
    pullback = fg.vjp(lambda x: f(x) + x, X)[1]
    assert_same([pullback(np.ones(3)), pullback(np.ones(3))], [2 * X + 1] * 2)


def test_complex_rules_use_the_gradient_convention():
    f = fg.custom_vjp(np.sin)
    f.defvjp(lambda z: (np.sin(z), z), lambda z, g: (np.conj(np.cos(z)) * g,))
    check_derivatives(f, (X + 1j,), 2, forward=False)


def test_methods():
    class Scale:
        factor = 3.0

        @fg.custom_jvp
        def apply(self, x):
            return self.factor * x

        apply.defjvp(lambda primals, tangents: (primals[0].apply(primals[1]), 5 * tangents[1]))

    assert fg.value_and_grad(Scale().apply)(2.0) == (6, 5)


def with_rules(fwd, bwd):
    f = fg.custom_vjp(lambda x: x)
    f.defvjp(fwd, bwd)
    return f


def with_rule(rule):
    f = fg.custom_jvp(lambda x: x)
    f.defjvp(rule)
    return f


@pytest.mark.parametrize("wrap", [lambda f: f, fg.checkpoint])
@pytest.mark.parametrize(
    ("f", "message"),
    [
        (fg.custom_vjp(np.sin), "no rule yet"),
        (fg.custom_jvp(np.sin), "no rule yet"),
        (with_rules(lambda x: x, None), "pair"),
        (with_rules(lambda x: (x, None), lambda _, g: g), "tuple with one entry"),
        (with_rules(lambda x: (x, None), lambda _, g: (g, g)), "expected 1 items"),
        (with_rules(lambda x: (x, None), lambda _, g: (g[:2],)), r"expected shape \(3,\), found \(2,\)"),
        (with_rule(lambda x, t: t[0]), "pair"),
        (with_rule(lambda x, t: (x[0], t[0][:2])), "expected shape"),
    ],
)
def test_bad_rules(f, message, wrap):
    with pytest.raises((TypeError, ValueError), match=message):
        fg.grad(lambda x: wrap(f)(x).sum())(X)


def test_a_rule_whose_result_is_not_that_of_the_function():
    f = with_rules(lambda x: (x[:2], None), lambda _, g: (g,))
    with pytest.raises(ValueError, match=r"result of <lambda>.*\[3\].*\[2\]"):
        fg.grad(lambda x: fg.checkpoint(f)(x).sum())(X)
