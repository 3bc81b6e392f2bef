"""Small products joined with the kernels between them, against NumPy."""

import os
import random

import numpy as np
import pytest
from oracles import with_gradient

import flatgrad as fg
from flatgrad.ad.compiler.kernels.program import MapStep, ProductStep, walk

PROGRAMS = int(os.environ.get("FLATGRAD_PROGRAMS", "500")) // 20


@pytest.mark.cuda
def test_a_network_on_a_batch_is_one_launch_with_its_activations_in_shared_memory(compiled_for_gpu):
    def network(x, *weights):
        for w in weights:
            x = np.tanh(x @ w)
        return x

    shapes = (1024, 64), (64, 128), (128, 128), (128, 8)
    compiled = compiled_for_gpu(network, *(np.ones(shape, "f4") for shape in shapes))
    (only,) = compiled.code.launches
    assert isinstance(only, MapStep) and sum(isinstance(step, ProductStep) for step in walk([only])) == 3
    assert len(only.buffers) == 5 and "__shared__ FG_ALIGNED char p" in str(compiled.code.source)


def _shifted(a, b, w):
    a = a.copy()
    a[1:] += b[:-1]
    return a


def _columns_written(a, b, w):
    a = a.copy()
    a[:, ::2] = b[:, 1::2] @ w[::2, ::2]
    return a


RULES = [
    *[lambda a, b, w: a @ w, lambda a, b, w: np.tanh(a @ w.T + b), lambda a, b, w: b + a @ w] * 2,
    lambda a, b, w: np.sin(a) * b + w[0],
    lambda a, b, w: a - b.mean(1, keepdims=True),
    lambda a, b, w: a - b.mean(0),
    lambda a, b, w: a / (1 + np.mean(b**2)),
    lambda a, b, w: a[::-1] + b,
    lambda a, b, w: a[np.arange(len(a)) // 2] * b,
    lambda a, b, w: a @ (b.T @ a) / len(a) ** 2,
    lambda a, b, w: (w[0, :2] @ np.stack([a.ravel(), b.ravel()])).reshape(a.shape),
    _shifted,
    _columns_written,
]


@pytest.mark.sampled
@pytest.mark.parametrize("seed", [pytest.param(k, marks=[pytest.mark.slow] * (k > 1)) for k in range(PROGRAMS)])
def test_random_programs(in_each_order, seed):
    pick, rng = random.Random(seed), np.random.default_rng(seed)
    rows, columns = pick.choice([(64, 40), (96, 24), (130, 34), (512, 12), (256, 64)])
    steps = [(pick.choice(RULES), pick.random()) for _ in range(7)]

    def f(x, w):
        values = [x]
        for rule, where in steps:
            values.append(rule(values[-1], values[int(where * len(values))], w))
        return values[-1], values[int(steps[0][1] * len(values))]

    args = rng.normal(size=(rows, columns)), rng.normal(size=(columns, columns)) / columns**0.5
    g = with_gradient(f, args)
    for found in in_each_order(fg.jit(g), *fg.to_gpu(args)):
        for a, b in zip(*map(fg.tree.leaves, (fg.to_cpu(found), g(*args))), strict=True):
            np.testing.assert_allclose(a, b, rtol=0, atol=1e-9 * max(np.abs(b).max(), 1))
