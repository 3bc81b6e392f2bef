"""Small loops in one kernel: a thread, a warp or a block for each batch element."""

import signal

import numpy as np
import pytest
from oracles import assert_same, with_gradient

import flatgrad as fg
from flatgrad import ode
from flatgrad.ad.compiler.cuda import self_tests
from flatgrad.ad.compiler.cuda.runner import Runner
from flatgrad.ad.compiler.cuda.schedule import groups

pytestmark = pytest.mark.filterwarnings("error:.*failed their self-test")
rng = np.random.default_rng(0)


@pytest.fixture(params=[1, 32, 64], ids=["thread", "warp", "block"])
def width(request, monkeypatch):
    monkeypatch.setattr(groups, "best_width", lambda step: request.param)


def mixture(x, w, n):
    """Products, totals, scalars, a gather, both scatters, a routine, a branch and an inner loop."""
    places = np.array([3, 0, 3, 7, 39])

    def body(i, state):
        y, size = state
        y = np.tanh(w @ y + y @ w) / (1 + size)
        y[places] = y[places[::-1]] * y[i % 40]
        np.add.at(y, places, y[:5] * size)
        y[:3] += np.linalg.solve(w[:3, :3] + 4 * np.eye(3), y[5:8])
        y = fg.cond(y.sum() > 0, lambda: fg.fori_loop(0, i % 3, lambda j, z: np.roll(z, 1) * x, y), lambda: y + x)
        return y, np.abs(y * 1j).max() + y.reshape(5, 8).sum(0)[1] ** 2

    return fg.fori_loop(0, n, body, (x, 0.5))


@pytest.mark.sampled
def test_a_loop_and_its_gradient(in_each_order, width):
    args = rng.normal(size=40), rng.normal(size=(40, 40)) / 9, np.int64(20)
    f = with_gradient(mixture, args)
    for found in in_each_order(fg.jit(f), *fg.to_gpu(args)):
        assert_same(fg.to_cpu(found), f(*args), rtol=1e-9)


@pytest.mark.sampled
def test_members_of_different_lengths_whose_tapes_grow(in_each_order, width):
    def single(x, least):
        def body(state):
            k, y, flags = state
            inner = fg.fori_loop(0, k % 3, lambda j, z: np.sin(z), y.astype("f4")).astype(float)
            return k + 1, np.where(flags, 0.9 * y, inner * np.abs(y[0] + 1j) / 2), ~flags

        return fg.while_loop(lambda state: state[1].sum() > least, body, (0, x, x > 0.5))[1].sum()

    args = rng.uniform(size=(45, 3)), 10 ** rng.uniform(-9, 1, 45)
    f = fg.jit(fg.value_and_grad(lambda x, least: fg.vmap(single)(x, least).sum()))
    for found in in_each_order(f, *fg.to_gpu(args)):
        np.testing.assert_allclose(np.hstack([a.get().ravel() for a in found]), np.append(*f(*args)), rtol=1e-5)


def test_a_group_fails_together_and_prints_once(in_each_order, width, capsys):
    def single(x, places, n):
        def body(i, y):
            fg.debug.print("{} {}", i, y[:2] * 0 + n)
            return y[places + i] + y.sum()

        return fg.fori_loop(0, n, body, x)

    f, x, places = fg.jit(fg.vmap(single, (0, None, 0))), np.ones((3, 50)), np.arange(50) % 47
    for _ in in_each_order(f, *fg.to_gpu((x, places, np.array([1, 0, 2])))):
        assert sorted(capsys.readouterr().out.splitlines()) == ["0 [1. 1.]", "0 [2. 2.]", "1 [2. 2.]"]
    with pytest.raises(IndexError, match=r"index 50 is .* \(batch element 1"):
        f(*fg.to_gpu((x, places, np.array([1, 9, 9]))))
    assert_same(f(*fg.to_gpu((x, places, np.array([1, 0, 0])))).get()[:, 0], np.array([51.0, 1, 1]))


@pytest.mark.cuda
def test_a_group_ends_its_loop_when_the_host_asks(simulated, monkeypatch, width):
    """A simulated launch runs to its end at once, so the request has to be there before it."""
    f, x = fg.jit(lambda x, n: fg.fori_loop(0, n, lambda i, y: np.cos(y @ np.eye(60)), x)), fg.to_gpu(np.ones(60))
    f(x, 1)
    reset = Runner._reset
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runner, "_reset", lambda self, heap: [reset(self, heap), self.record.field("stop").fill(1)])
        patch.setattr(simulated.cuda.runtime, "streamQuery", lambda _: signal.default_int_handler(signal.SIGINT, None))
        f(x, 2**60)
    assert_same(f(x, 1).get(), np.cos(np.ones(60)))


def test_weights_that_are_members_of_a_strided_stack(cupy):
    def cell(w, h):
        return fg.while_loop(lambda h: np.sum(h**2) > 0.5, lambda h: np.tanh(w @ h), h)

    f = fg.jit(fg.vmap(fg.vmap(cell, (None, 0)), (2, None)))
    args = rng.normal(size=(24, 24, 3)) / 30, rng.normal(size=(700, 24))
    assert_same(f(*fg.to_gpu(args)).get(), f(*args), rtol=1e-9)


def neural(weights, start):
    return ode.solve(lambda t, u, p: np.tanh(u @ p[0]) @ p[1], start, (0, 1), weights, solver=ode.RK4(), dt0=0.1).u_end


@pytest.mark.cuda
@pytest.mark.parametrize(("batch_size", "hidden", "widths"), [(1, 512, {128, 256}), (4000, 32, {32}), (50_000, 2, {1})])
def test_the_group_size_suits_the_work(compiled_for_gpu, batch_size, hidden, widths):
    weights, lengths = [np.ones((4, hidden), "f4"), np.ones((hidden, 4), "f4")], np.ones(batch_size, int)

    def f(weights, lengths):
        return fg.vmap(lambda n: fg.fori_loop(0, n, lambda i, u: neural(weights, u), np.ones(4, "f4")))(lengths)

    code = compiled_for_gpu(f, weights, lengths).code
    config = code.configs[max(code.configs, key=lambda step: step.work)]
    assert config.width in widths
    assert ("__shared__ FG_ALIGNED f32 p" in str(code.source)) == (config.width > 1)  # the weights


@pytest.mark.cuda
def test_the_tapes_of_a_warp_lie_side_by_side(simulated, monkeypatch):
    """In the heap, the values that neighbours save on one iteration are neighbours."""
    made, empty = [], simulated.empty
    monkeypatch.setattr(simulated, "empty", lambda *args: made.append(empty(*args)) or made[-1])
    x = np.linspace(1, 2, 64, dtype="f4")

    def single(x, n):
        return fg.fori_loop(0, n, lambda i, y: np.sin(y) * y, x)

    fg.jit(fg.grad(lambda x, n: fg.vmap(single)(x, n).sum()))(*fg.to_gpu((x, np.full(64, 3))))
    heap = [array for array in made if array.nbytes >= 2**20][-1].get().tobytes()
    assert x[:32].tobytes() in heap and x[32:].tobytes() in heap


@pytest.mark.cuda
@pytest.mark.parametrize("feature", [self_tests.GROUPS, self_tests.ROWS, self_tests.TAPES])
def test_each_self_test_uses_its_feature(compiled_for_gpu, feature):
    def on_handles(x):
        return [fg.asarray(result) for result in self_tests._PROGRAMS[feature](x.value)]

    code = compiled_for_gpu(on_handles, np.zeros(self_tests._SHAPE)).code
    assert feature in code.features
    assert feature != self_tests.GROUPS or {32, 256} <= {config.width for config in code.configs.values()}


@pytest.mark.sampled
@pytest.mark.cuda
@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("feature", [self_tests.GROUPS, self_tests.ROWS, self_tests.TAPES])
def test_a_feature_that_fails_its_self_test_is_disabled(simulated, monkeypatch, feature):
    def f(x, n):
        shares = x / x.sum(1, keepdims=True)
        wide = fg.fori_loop(0, n[0], lambda i, y: np.sin(y), shares[0])
        return wide.sum() + fg.vmap(lambda y, n: fg.fori_loop(0, n, lambda i, y: np.sin(y), y))(shares[:, 0], n).sum()

    monkeypatch.setattr(self_tests, "_passed", {})
    monkeypatch.setattr(
        self_tests, "_fault", lambda program, run: "wrong results" * (program is self_tests._PROGRAMS[feature]) or None
    )
    both, args = fg.jit(fg.value_and_grad(f)), (rng.uniform(size=(40, 300)), rng.integers(1, 5, 40))
    before = both.source(*fg.to_gpu(args))
    with pytest.warns(UserWarning, match=f"{feature} failed their self-test"):
        assert_same(fg.to_cpu(both(*fg.to_gpu(args))), both(*args))
    assert both.source(*fg.to_gpu(args)) != before
