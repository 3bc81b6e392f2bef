"""Loops of known length on large arrays, whose launches are recorded iteration by iteration."""

import numpy as np
import pytest
from oracles import assert_same, with_gradient

import flatgrad as fg
from flatgrad.ad.compiler.cuda.repeats import RepeatStep
from flatgrad.ad.compiler.kernels.program import LoopStep, ProductStep, walk

rng = np.random.default_rng(0)
X = rng.uniform(size=(67, 63))


def wave(speed, iterations):
    def step(i, state):
        before, u = state
        return u, 2 * u - before + speed * (np.roll(u, 1, 0) + np.roll(u, -1, 1) - 2 * u) / (i + 4)

    return fg.fori_loop(0, iterations, step, (speed, speed**2))


@pytest.mark.parametrize("iterations", [1, 4, 5])
@pytest.mark.sampled
def test_carries_that_trade_places(cupy, iterations):
    f = with_gradient(lambda x: wave(x, iterations), (X,))
    compiled = fg.jit(f)
    for _ in range(4):  # launched one by one, and then as a graph
        assert_same(fg.to_cpu(compiled(fg.to_gpu(X))), f(X))


def heat(k, iterations, boundary):
    def step(i, u):
        u[1:-1, 1:-1] += k[1:-1, 1:-1] * (u[2:, 1:-1] + u[1:-1, :-2] - 2 * u[1:-1, 1:-1]) / 4
        if boundary == "top":
            u[0] = u[1]
        if boundary == "corner":
            u[-1, 0] += 1
        return u

    return fg.fori_loop(0, iterations, step, k**2)


@pytest.mark.parametrize(
    ("iterations", "boundary"),
    [
        (3, None),
        (4, "top"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(1, None), (4, None), (5, "corner")]),
    ],
)
def test_a_stencil_in_place(cupy, iterations, boundary):
    f = with_gradient(lambda x: heat(x, iterations, boundary), (X,))
    assert_same(fg.to_cpu(fg.jit(f)(fg.to_gpu(X))), f(X))


@pytest.mark.cuda
def test_a_stencil_in_place_is_one_kernel_a_trip(compiled_for_gpu):
    steps = compiled_for_gpu(lambda x: heat(x, 200, None), X).program.body.steps
    assert [len(step.body.steps) for step in steps if isinstance(step, RepeatStep)] == [1]


def test_a_donated_carry(cupy):
    f = fg.jit(lambda u: fg.fori_loop(0, 3, lambda i, u: np.roll(u, 1, 0) + u / 2, u), donate_argnums=0)
    assert_same(f(f(fg.to_gpu(X))).get(), f(f(X.copy())))


def test_inside_each_other_and_inside_a_loop_of_unknown_length(cupy):
    def f(x, n):
        def settle(i, y):
            return y - fg.grad(lambda y: wave(y, 3)[1].mean())(y)

        def row(y, weight):
            return fg.fori_loop(0, 3, lambda j, z: np.roll(z, 1, 1) * weight, y), y[0]

        return fg.fori_loop(0, n, settle, x), fg.scan(row, x, x[0, :4], reverse=True)

    args = X, np.int64(2)
    g = with_gradient(f, args)
    assert_same(fg.to_cpu(fg.jit(g)(*fg.to_gpu(args))), g(*args))


def test_the_first_failure_is_reported(cupy):
    f = fg.jit(lambda x, start: fg.fori_loop(0, 9, lambda i, y: np.sin(y) + x[start + 10 * i], x))
    for _ in range(3):
        with pytest.raises(IndexError, match=r"index 75 is out of bounds for axis 0 with size 67$"):
            f(fg.to_gpu(X), 25)
    assert_same(f(fg.to_gpu(X), -40).get(), f(X, -40))


@pytest.mark.cuda
def test_a_trip_is_its_kernels_alone(compiled_for_gpu):
    steps = list(walk(compiled_for_gpu(fg.grad(lambda x: wave(x, 200)[1].sum()), X).program.body.steps))
    assert not any(isinstance(step, LoopStep) for step in steps)
    assert [step.size for step in steps if isinstance(step, RepeatStep) and step.swaps] == [200]


@pytest.mark.cuda
@pytest.mark.parametrize(("iterations", "copies"), [(10**5, 1), (200, 10**6)])
def test_a_long_loop_stays_one_node_that_ctrl_c_can_end(compiled_for_gpu, iterations, copies):
    compiled = compiled_for_gpu(lambda x: wave(np.broadcast_to(x, (copies, *x.shape)), iterations), X)
    assert not any(isinstance(step, RepeatStep) for step in compiled.program.body.steps)


def test_arguments_that_keep_moving(cupy):
    f = fg.jit(lambda x, total: total + wave(x, 150)[1], donate_argnums=1)
    data, counts = rng.uniform(size=(30, *X.shape)) / 9, getattr(cupy, "counts", None)
    total, moved = fg.to_gpu((np.zeros(X.shape), data))
    for x in moved:
        counts is None or counts.clear()
        total = f(x, total)
    assert counts is None or counts == {"launches": 3, "replays": 1}
    assert_same(total.get(), sum(wave(x, 150)[1] for x in data))


def recurrent(weights, xs, reverse=False):
    """The weights are parts of one vector, and one of them is used twice."""
    w, u, v = weights.reshape(3, 66, 66)

    def cell(h, x):
        gate = np.tanh(x @ w + h @ u)
        h = gate * h + np.sin((x @ w) @ v.T + gate @ u)
        return h, h[0] * gate[1]

    return fg.scan(cell, xs[0], xs, reverse=reverse)


@pytest.mark.parametrize(("batch", "reverse"), [(64, False), (65, True)])
@pytest.mark.sampled
def test_products_that_leave_the_loop(cupy, batch, reverse):
    args = rng.normal(size=3 * 66 * 66) / 8, rng.normal(size=(5, batch, 66))
    g = with_gradient(lambda *args: recurrent(*args, reverse), args)
    assert_same(fg.to_cpu(fg.jit(g)(*fg.to_gpu(args))), g(*args))


@pytest.mark.cuda
def test_only_the_products_of_the_state_stay_in_the_loop(compiled_for_gpu):
    gradient = fg.grad(lambda *args: recurrent(*args)[0].sum())
    steps = compiled_for_gpu(gradient, np.ones(3 * 66 * 66), np.ones((50, 64, 66))).program.body.steps
    inside = [[s for s in walk([step]) if isinstance(s, ProductStep)] for step in steps if isinstance(step, RepeatStep)]
    assert [len(products) for products in inside if products] == [2, 3]
