"""Reductions joined with the kernels around them, against NumPy."""

import os
import random

import numpy as np
import pytest
from oracles import assert_same, with_gradient

import flatgrad as fg
from flatgrad.ad.compiler.cuda.rows import estimates, step

pytestmark = pytest.mark.filterwarnings("error:.*failed their self-test")
rng = np.random.default_rng(0)
PROGRAMS = int(os.environ.get("FLATGRAD_PROGRAMS", "500")) // 10


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def layer_norm(x, scale, shift):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * scale + shift


def energy(x):
    return np.sum(1 / np.sqrt(((x[:, None] - x[None]) ** 2).sum(-1) + 0.01))


@pytest.fixture
def as_if_large(monkeypatch):
    """Small arrays get the layouts of large ones: several columns for a thread, and thread groups narrower than a
    warp."""
    monkeypatch.setattr(step, "_BUSY", 64)
    monkeypatch.setattr(estimates, "_BUSY", 1)


@pytest.mark.sampled
@pytest.mark.parametrize("shape", [(700, 3), (300, 10), (5, 9, 77), (17, 1300)])
def test_a_softmax_of_a_layer_norm(in_each_order, as_if_large, shape):
    args = rng.normal(size=shape), *rng.normal(size=(2, shape[-1]))
    f = fg.value_and_grad(lambda *args: np.sum(softmax(layer_norm(*args)) ** 2), (0, 1, 2))
    for found in in_each_order(fg.jit(f), *fg.to_gpu(args)):
        assert_same(fg.to_cpu(found), f(*args), rtol=1e-9)


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(2**15, 100), (512, 8192)])
def test_rows_are_read_once_and_stay_in_registers(compiled_for_gpu, shape):
    from benchmarks.ptxas import needs

    x = np.zeros(shape, "f4")
    code = compiled_for_gpu(fg.grad(lambda x: np.sum(softmax(layer_norm(x, 2, 1)) ** 2)), x).code
    (only,) = code.launches
    assert not any(kernel.spilled for kernel in needs(str(code.source)).values())
    assert estimates.traffic(only.ops) == 2 * x.nbytes


@pytest.mark.cuda
@pytest.mark.parametrize("n", [3000, 30_001])
def test_the_pairs_of_many_points_are_never_stored(compiled_for_gpu, n):
    assert compiled_for_gpu(fg.value_and_grad(energy), np.zeros((n, 3), "f4")).code.plan.size < 2 * n * n


def test_all_pairs(in_each_order, as_if_large):
    f, x = fg.value_and_grad(energy), rng.normal(size=(150, 3))
    for found in in_each_order(fg.jit(f), fg.to_gpu(x)):
        assert_same(fg.to_cpu(found), f(x), rtol=1e-9)


def test_a_total_of_each_row_that_is_carried_in_place(in_each_order):
    def f(x):
        def body(i, state):
            y, sizes = state
            return y / sizes[:, None] + x, sizes + np.abs(y).sum(1)

        return fg.fori_loop(0, 3, body, (x, np.ones(len(x))))

    x = rng.normal(size=(40, 130))
    for found in in_each_order(fg.jit(f), fg.to_gpu(x)):
        assert_same(fg.to_cpu(found), f(x))


def random_program(seed):
    """Arrays of one shape and of its parts, which broadcast together."""
    pick, rng = random.Random(seed), np.random.default_rng(seed)
    shape = (*pick.choice([(1,), (37,), (4, 9), (130,)]), *pick.choice([(5,), (64,), (70,), (3, 23), (45, 3), (600,)]))
    dtype, places = pick.choice([float, float, complex]), rng.integers(-shape[0], shape[0], shape[0])

    def written(a, b):
        whole = np.broadcast_to(a, shape).astype(dtype)
        whole[..., 1:] += np.broadcast_to(b, shape)[..., :-1]
        return whole

    def scattered(a, b):
        whole = np.broadcast_to(a, shape).astype(dtype)
        np.add.at(whole, places, np.broadcast_to(b, shape) / 4)
        return whole

    def reduction():
        axes = pick.choice([(-1,), (-1,), (-2, -1), (0,), tuple(range(1, len(shape))), None, (0, -1)])
        how = pick.choice([np.mean, np.mean, np.max, np.any])
        return lambda a, b: how(a if how is np.mean else a.real * (a.real > 0), axes, keepdims=True) * 1.0

    rules = [
        np.add,
        np.multiply,
        lambda a, b: np.sin(a.real) - b,
        lambda a, b: np.where(a.real > b.real + 0.01, a, b / 2),
    ] * 3
    rules += [written, scattered, lambda a, b: a[..., ::-1] + b, lambda a, b: np.broadcast_to(a, shape)[places] * b]
    steps = [(reduction() if pick.random() < 0.3 else pick.choice(rules), pick.random()) for _ in range(12)]

    def f(*values):
        values = list(values)
        for rule, where in steps:
            values.append(rule(values[-1], values[int(where * len(values))]))
        return values[-1], values[int(steps[0][1] * len(values))], values[-4].sum()

    parts = [(*shape[:-1], 1), (*[1] * (len(shape) - 1), shape[-1]), shape]
    return f, [rng.normal(size=own) + (1j * rng.normal(size=own) if dtype is complex else 0) for own in parts]


@pytest.mark.sampled
@pytest.mark.parametrize("seed", [pytest.param(k, marks=[pytest.mark.slow] * (k > 2)) for k in range(PROGRAMS)])
def test_random_programs(in_each_order, request, seed):
    if seed % 3:
        request.getfixturevalue("as_if_large")
    f, args = random_program(seed)
    g = with_gradient(f, args)
    for found in in_each_order(fg.jit(g), *fg.to_gpu(args)):
        for a, b in zip(*map(fg.tree.leaves, (fg.to_cpu(found), g(*args))), strict=True):
            np.testing.assert_allclose(a, b, rtol=0, atol=1e-9 * max(np.abs(b).max(), 1))
