"""Nests of independent loops, which have a thread for each iteration of the innermost."""

import math

import numpy as np
import pytest

import flatgrad as fg
from flatgrad.ad.compiler.kernels.buffers import Planner

FIELD = np.random.default_rng(0).normal(size=(66, 67))


def halved(x):
    while abs(x) > 0.1:
        x = math.sin(x) / 2
    return x


def by_rows(u):
    out, total = np.zeros(u.shape), 0.0
    for i in range(1, len(u)):
        scale = np.sin(u[i, :2])
        for j in range(u.shape[1]):
            if u[i, j] > u[i - 1, j]:
                out[i, j] = halved(u[i, j] * scale[0]) + scale[1] * j
            total += halved(u[i, j] + i)
    return total + np.sum(out**2)


def binned(u):
    bins = np.zeros(9)
    for i in range(len(u)):
        row = 0.0
        for j in range(u.shape[1]):
            left = halved(u[i, j])
            row += left
            bins[int(abs(u[i, j]) * 3) % 9] += left
        bins[i % 9] += row**2
    return np.sum(bins**2)


def running(u):
    """Only the outer loop is independent."""
    total = 0.0
    for i in range(len(u)):
        level = 0.0
        for j in range(u.shape[1]):
            level = halved(level + u[i, j])
        total += level**2
    return total


@pytest.mark.sampled
@pytest.mark.parametrize("f", [binned, by_rows, running])
def test_a_nest_gives_the_result_of_python(cupy, f):
    value, gradient = fg.to_cpu(fg.jit(fg.value_and_grad(f), strict=True)(fg.to_gpu(FIELD)))
    assert value == pytest.approx(f(FIELD), rel=1e-12)
    np.testing.assert_allclose(gradient, fg.jit(fg.grad(f))(FIELD), rtol=1e-10, atol=1e-13)


@pytest.mark.cuda
@pytest.mark.parametrize("f", [by_rows, binned])
def test_each_element_has_a_thread(compiled_for_gpu, f):
    from benchmarks.counting import threads_of_heaviest

    assert threads_of_heaviest(compiled_for_gpu(fg.value_and_grad(f), FIELD)) >= FIELD[1:].size


@pytest.mark.cuda
def test_a_large_nest_keeps_nothing_for_each_element(compiled_for_gpu):
    def pairs(x):
        total = 0.0
        for i in range(len(x)):
            for j in range(len(x)):
                total += halved(x[i] - x[j])
        return total

    x = np.linspace(0, 1, 5000)
    assert Planner().plan(compiled_for_gpu(pairs, x).program.body).size < 100 * x.nbytes


def test_the_error_is_that_of_the_first_iteration(cupy):
    def f(u):
        total = 0.0
        for i in range(len(u)):
            for j in range(u.shape[1]):
                total += halved(u[0, int(u[i, j])])
        return total

    u = FIELD.copy()
    u[40, 60], u[41, 2] = 100, 200
    with pytest.raises(IndexError, match="100"):
        fg.jit(f)(fg.to_gpu(u))


@pytest.mark.filterwarnings("error")
def test_the_place_of_a_maximum_is_no_tie(cupy):
    def pivots(a):
        total = 0.0
        for k in range(len(a)):
            total += a[k + np.argmax(np.abs(a[k:, k])), k]
        return total

    gradient = fg.jit(fg.grad(pivots))
    np.testing.assert_array_equal(fg.to_cpu(gradient(fg.to_gpu(FIELD))), fg.grad(pivots)(FIELD))
    assert gradient.compilations == 1
