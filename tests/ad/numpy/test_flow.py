"""Loops and branches, under every transform."""

import numpy as np
import pytest
from oracles import assert_same, check_batched, check_compiled, check_derivatives, check_everything, with_gradient
from programs import PROGRAMS, W, X, counted, scanned, until_large
from ways import compiles

import flatgrad as fg

POLICIES = [fg.Periodic(3), fg.Binomial(1), fg.Binomial(3)]


def recorded(f):
    """``f`` as graph nodes that NumPy runs, and not as Python's own loops."""
    return lambda *args: fg.vjp(fg.checkpoint(f), *args)[0]


@pytest.mark.sampled
@pytest.mark.parametrize("f", PROGRAMS)
def test_programs_under_every_transform(f):
    check_everything(f, X, W)


@pytest.mark.parametrize("f", PROGRAMS)
def test_graph_nodes_have_second_derivatives(f):
    check_derivatives(recorded(f), (X, W), order=2)


@pytest.mark.parametrize("f", PROGRAMS)
@pytest.mark.sampled
def test_compiled_second_derivatives_of_a_batch(f):
    batched = fg.vmap(with_gradient(f, (X, W)), (0, None))
    check_compiled(lambda xs, w: batched(xs, w)[1], (np.stack([X, 2 * X]), W))


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("f", [counted, until_large, scanned])
@pytest.mark.sampled
def test_checkpoint_policies_give_the_same_derivatives(f, policy):
    def g(x, w):
        return f(x, w, policy)

    assert_same(fg.jit(with_gradient(g, (X, W)))(X, W), with_gradient(f, (X, W))(X, W))
    check_derivatives(g, (X, W), order=2)
    check_batched(with_gradient(g, (X, W)), (X, W))


BOTH = pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "compiled"])


@BOTH
def test_a_loop_of_run_time_length_with_a_branch(transform):
    def kept(i, x):
        return np.where(x.sum() > 1, x, x + 1)

    def shrunk(i, x):
        y = 0.99 * x
        return np.where(y.sum() < 1, y + 1, y)

    for body, x, value, rate in [(kept, [1.0, 2, 3], 6, 1), (shrunk, [-4.0, 0, 1], 2.7956396007, 0.99)]:
        f = transform(fg.value_and_grad(lambda x, k, body=body: fg.fori_loop(0, k, body, x, fg.Periodic(3)).sum()))
        np.testing.assert_allclose(f(np.array(x), 10)[0], value, rtol=1e-10)
        for k in (0, 10, 11):
            np.testing.assert_allclose(f(np.array(x), k)[1], [rate**k] * 3)
        assert getattr(f, "compilations", 1) == 1


@BOTH
def test_the_iteration_count_depends_on_the_value(transform):
    f = transform(fg.value_and_grad(lambda x: fg.while_loop(lambda y: y < 20, lambda y: y * x, x)))
    assert [f(3.0), f(2.0), f(25.0)] == [(27, 27), (32, 80), (25, 1)]
    assert_same(transform(fg.vmap(f))(np.array([3.0, 2, 25])), (np.array([27.0, 32, 25]), np.array([27.0, 80, 1])))


@BOTH
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda c: {"a": c["a"][:2]}, r"carry.a: expected float64 of shape \(3,\), found float64 of shape \(2,\)"),
        (lambda c: {"a": c["a"].astype("f4")}, "carry.a: expected float64 .* found float32"),
        (lambda c: {"b": c["a"]}, r"carry: expected the keys \['a'\], found \['b'\]"),
    ],
)
def test_a_carry_that_changes_names_the_leaf(transform, body, message):
    with pytest.raises(TypeError, match=message):
        transform(lambda x: fg.fori_loop(0, 2, lambda i, c: body(c), {"a": x}))(X)


def test_a_body_that_writes_outside_itself():
    def f(x):
        return fg.fori_loop(0, 2, lambda i, c: x.__setitem__(i, c) or c + 1, 0.0) + x

    compiles(f, X)


def test_outside_jit_loops_are_pythons_own():
    seen = []

    def body(i, y):
        seen.append((i, f"{y:.0f}"))
        return y * 2 if y < 3 else y

    assert fg.grad(lambda x: fg.fori_loop(0, 3, body, x))(1.0) == 4
    assert seen == [(0, "1"), (1, "2"), (2, "4")]


def test_an_epoch_is_one_scan():
    opt, xs = fg.optim.adam(0.1), np.random.default_rng(0).normal(size=(20, 4, 3))

    def step(state, x):
        value, grads = fg.value_and_grad(lambda w: np.mean((x @ w - x) ** 2))(state[0])
        updates, opt_state = opt.update(grads, state[1])
        return (fg.optim.apply_updates(state[0], updates), opt_state), value

    state, values = (W, opt.init(W)), []
    found = fg.jit(lambda state, xs: fg.scan(step, state, xs))(state, xs)
    for x in xs:
        state, value = step(state, x)
        values.append(value)
    assert_same(found, (state, np.array(values)))


@BOTH
def test_scan_takes_a_range(transform):
    assert transform(lambda x: fg.scan(lambda c, i: (c + i, None), x, range(1, 4))[0])(0.5) == 6.5


@BOTH
def test_an_empty_array_is_indexed_only_if_there_is_an_iteration(transform):
    def body(i, c):
        c[0][i] = 1
        return c[0], c[1] + c[0][i]

    f = transform(lambda x, n: fg.fori_loop(0, n, body, (x, np.float64(2)))[1])
    assert f(np.zeros(0), 0) == 2
    with pytest.raises(IndexError, match="size 0"):
        f(np.zeros(0), 1)


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit])
def test_a_carry_may_be_big_endian(transform):
    start = np.array([1.0, 2.0], ">f8")

    def loops(k):
        doubled = fg.fori_loop(0, 2, lambda i, x: x * k, start)
        grown = fg.while_loop(lambda x: x[0] < 4, lambda x: x * k, start)
        summed = fg.scan(lambda total, x: (total + k * x, start), start, start)[0]
        return np.sum(doubled + grown + summed + fg.cond(k > 0, lambda: start * k, lambda: start))

    assert transform(fg.value_and_grad(loops))(2.0) == (45, 33)
