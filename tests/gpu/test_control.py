"""Loops and branches on arrays too wide for one thread, which stay on the device."""

import signal

import numpy as np
import pytest
from oracles import assert_same

import flatgrad as fg
from flatgrad.ad.compiler.cuda import libraries

WIDE = np.random.default_rng(0).uniform(size=4201)


def halvings(x, least):
    """Its tape has to grow, and holds the tapes of an inner loop."""

    def body(state):
        size, y = state
        y = fg.fori_loop(0, 2, lambda i, z: np.sin(z) + x * size, y)
        return size / 2, fg.cond(y[0] > 0.5, lambda: y * x, lambda: y)

    return np.sum(fg.while_loop(lambda state: state[0] > least, body, (1.0, x))[1] ** 2)


def test_a_loop_that_ends_by_its_condition(cupy):
    f = fg.jit(fg.value_and_grad(halvings))
    for least in (1e-9, 2.0, 0.3):
        assert_same(fg.to_cpu(f(fg.to_gpu(WIDE), least)), f(WIDE, least))


def test_a_second_derivative(cupy):
    f = fg.jit(fg.grad(lambda x: np.sum(fg.grad(halvings)(x, 1e-3) ** 2)))
    assert_same(fg.to_cpu(f(fg.to_gpu(WIDE))), f(WIDE))


@pytest.mark.cuda
def test_a_steady_call_is_two_launches_and_one_read(simulated):
    f, x = fg.jit(fg.value_and_grad(lambda x: halvings(x, 1e-3))), fg.to_gpu(WIDE)
    for _ in range(3):
        simulated.counts.clear()
        f(x)
    assert simulated.counts == {"launches": 1, "replays": 1, "reads": 1}


def test_a_failure_ends_the_loop_and_leaves_the_device_usable(cupy):
    f = fg.jit(fg.grad(lambda x, n: fg.fori_loop(0, n, lambda i, y: np.sin(y) * x[1000 * i], x).sum()))
    with pytest.raises(IndexError, match="index 5000 is"):
        f(fg.to_gpu(WIDE), 20)
    with pytest.raises(MemoryError, match="checkpoint="):
        f(fg.to_gpu(WIDE), 2**50)
    assert_same(fg.to_cpu(f(fg.to_gpu(WIDE), 4)), f(WIDE, 4))


def test_temporaries_that_do_not_fit(cupy):
    f = fg.jit(lambda x: np.sort((x[:, None, None] * x[:, None] * x).ravel())[0])
    with pytest.raises(MemoryError, match=r"test_control.py:\d+: the GPU has too little memory for the .* GB"):
        f(fg.to_gpu(WIDE))


@pytest.mark.cuda
def test_a_graph_that_is_refused_leaves_the_loops_to_the_host(simulated, monkeypatch):
    fg.jit(halvings)(fg.to_gpu(WIDE), 2.0)  # the self-test is passed
    monkeypatch.setattr(libraries.load("cuda"), "cuGraphAddNode", None, raising=False)
    f = fg.jit(fg.value_and_grad(halvings))
    with pytest.warns(UserWarning, match="cannot stay on the GPU .*has no cuGraphAddNode"):
        assert_same(fg.to_cpu(f(fg.to_gpu(WIDE), 0.1)), f(WIDE, 0.1))
    assert_same(fg.to_cpu(f(fg.to_gpu(WIDE), 0.01)), f(WIDE, 0.01))


@pytest.mark.gpu
@pytest.mark.parametrize("cupy", ["device"], indirect=True)
@pytest.mark.parametrize("size", [3, len(WIDE)], ids=["in a kernel", "in a graph"])
def test_ctrl_c_ends_a_long_loop(cupy, size):
    f, x = fg.jit(lambda x, n: fg.fori_loop(0, n, lambda i, y: np.cos(y), x)), fg.to_gpu(WIDE[:size])
    f(x, 1)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            f(x, 2**60)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert_same(fg.to_cpu(f(x, 2)), np.cos(np.cos(WIDE[:size])))
