"""Masks and slices of run-time length, running results and searches, on arrays too large for one thread."""

import numpy as np
import pytest
from oracles import assert_same

import flatgrad as fg
from flatgrad.ad.compiler.kernels.program import CallStep, LoopStep, walk

rng = np.random.default_rng(0)


def masked(x, level):
    x, chosen = x.copy(), x > level
    x[chosen] = np.sqrt(x[chosen] - level)
    return np.mean(x**2) + np.sum(x[chosen] * np.nonzero(chosen)[-1]) / x.size


def eliminated(a):
    a = a.copy()
    for k in range(len(a)):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return np.sum(a**2)


def substituted(b, a):
    x = np.zeros_like(b)
    for k in range(len(b)):
        x[k] = (b[k] - a[k, :k] @ x[:k]) / a[k, k]
    return np.sum(x**2)


def _dominant(n):
    return rng.normal(size=(n, n)) / n**0.5 + 4 * np.eye(n)


@pytest.mark.parametrize("shape", [(700,), pytest.param((30, 301), marks=pytest.mark.slow)])
def test_masks_that_are_full_sparse_and_empty(in_each_order, shape):
    x, both = rng.uniform(size=shape), fg.jit(fg.value_and_grad(masked))
    for level in (-1.0, 0.5, 0.995, 2.0):
        for found in in_each_order(both, fg.to_gpu(x), level):
            assert_same(fg.to_cpu(found), fg.value_and_grad(masked)(x, level), rtol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize(("f", "args"), [(eliminated, [_dominant(80)]), (substituted, [np.ones(200), _dominant(200)])])
def test_slices_that_shrink_and_grow(in_each_order, f, args):
    both = fg.jit(fg.value_and_grad(f))
    for found in in_each_order(both, *fg.to_gpu(args)):
        assert_same(fg.to_cpu(found), both(*args), rtol=1e-10, atol=1e-13)


@pytest.mark.cuda
def test_a_large_mask_takes_the_whole_card(compiled_for_gpu):
    compiled = compiled_for_gpu(fg.grad(masked), np.ones(10**6), 0.5)
    steps = list(walk(compiled.program.body.steps))
    loops = [step for step in steps if isinstance(step, LoopStep)]
    widths = {max(getattr(inner, "size", 0) for inner in walk([loop])) for loop in loops}
    assert 1 not in widths and {128, 10**6} <= widths
    assert not any(isinstance(step, CallStep) for step in steps)


def running(x):
    return [np.cumsum(x, -1), np.cumprod(1 + x / 100, 0), np.maximum.accumulate(x, -1), np.logaddexp.accumulate(x, -1)]


@pytest.mark.filterwarnings("error:.*the host")
@pytest.mark.parametrize("shape", [(301, 1), *(pytest.param(s, marks=pytest.mark.slow) for s in [(64, 200), (9001,)])])
def test_running_results_and_their_derivatives(cupy, shape):
    def f(x):
        return running(x), fg.grad(lambda x: sum(np.sum(np.sin(y)) for y in running(x)))(x)

    x = rng.normal(size=shape)
    assert_same(fg.to_cpu(fg.jit(f)(fg.to_gpu(x))), f(x), rtol=1e-9, atol=1e-9)


@pytest.mark.filterwarnings("error:.*the host")
def test_extreme_running_products_negative_zeros_and_halves(cupy):
    def f(x, half, i):
        half = half.copy()
        half[:i] = half[::-1][:i]
        return np.cumprod(x, 1), np.signbit(np.cumsum(x * -0.0)), half, np.sum(half / 7), half * 0.3 + 1

    args = np.c_[[0, 1e-300], np.full((2, 300), 50.0)], np.arange(300, dtype="f2"), 200
    assert_same(fg.to_cpu(fg.jit(f)(*fg.to_gpu(args))), f(*args))


def test_searches_with_ties_and_nan_take_only_kernels(cupy, compiled_for_gpu):
    def f(x, table):
        places = [np.searchsorted(table, x, side) for side in ("left", "right")]
        return *places, x.argmax(1), x.argmin(0), x[1:].argmin(), np.cumsum(x > 0, 1, np.int8)

    x = rng.integers(-9, 9, (40, 300)).astype("f4")
    x[0, [7, 20]], x[5] = np.nan, -np.inf
    table = np.array([-np.inf, -3, 0, 0, 0, 2, 8, np.nan], "f4")
    assert_same(fg.to_cpu(fg.jit(f)(*fg.to_gpu((x, table)))), f(x, table))
    steps = walk(compiled_for_gpu(f, x, table).program.body.steps)
    assert all(step.work < 2000 for step in steps if isinstance(step, CallStep))
