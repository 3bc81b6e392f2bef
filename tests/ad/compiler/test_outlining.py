"""Long functions are cut into parts, so that the time to compile them is near-linear."""

import math
import re

import numpy as np
import pytest
from oracles import difference

import flatgrad as fg
from flatgrad.ad.compiler.cpu import outlining
from flatgrad.ad.python import paths

from .inspecting import graph_of

X = np.linspace(0.3, 1.4, 40)


def branches_in_a_loop(x):
    total, i = 0.0, 0
    while i < len(x):
        if x[i] > 1.0:
            total += math.sin(x[i] * total)
        elif x[i] > 0.6:
            total = total * x[i] + math.log(x[i])
        else:
            total -= x[i] ** 3
        i += 1
    return total


def sums_in_lanes(x):
    scale, total = math.exp(x[0]) * x[1], 0.0
    for i in range(len(x)):
        total += scale * x[i] * x[i]
    return total * scale


def stencil(x):
    u = np.tile(x, 30)
    for _ in range(21):
        u[1:-1] = 0.25 * x[0] * (u[2:] + u[:-2]) + 0.5 * np.sin(u[1:-1])
    return np.sum(u * u)


def members(x):
    def steps(y):
        while y < 9:
            y = y * x[-1] + math.tanh(y * x[0])
        return y

    return np.sum(fg.vmap(steps)(x) * np.cos(x))


def small_arrays(x):
    v = x[:3] * 2
    for i in range(30):
        v = np.roll(v, 1) * 0.9 + np.sin(v * x[i])
        v[i % 3] *= x[i]
    return abs(np.sum(v) + 1j * v[0])


@pytest.fixture
def _tiny_parts(monkeypatch):
    for name, size in {"_LONGEST_WHOLE": 5, "_LONGEST_BODY": 12, "_PART": 6}.items():
        monkeypatch.setattr(outlining, name, size)


@pytest.mark.sampled
@pytest.mark.usefixtures("_tiny_parts")
@pytest.mark.parametrize("f", [branches_in_a_loop, sums_in_lanes, stencil, members, small_arrays])
def test_parts_give_the_same_results(f):
    compiled = fg.jit(fg.value_and_grad(f), strict=True)
    value, gradient = compiled(X)
    assert "FG_PART int" in compiled.source(X)
    np.testing.assert_allclose(value, f(X), rtol=1e-12)
    np.testing.assert_allclose(gradient @ np.cos(X), difference(f, [X], [np.cos(X)]), rtol=1e-6)


@pytest.mark.usefixtures("_tiny_parts")
def test_an_error_in_a_part_ends_the_program():
    compiled = fg.jit(lambda x, i: branches_in_a_loop(x) * x[i], strict=True)
    assert compiled(X, np.int64(3)) == pytest.approx(branches_in_a_loop(X) * X[3])
    with pytest.raises(IndexError, match="40"):
        compiled(X, np.int64(40))


def _chain(depth):
    def f(x, level=0):
        def here():
            return np.sin(np.exp(x * level / depth) * x)

        return here() if level == depth else fg.cond(x < level, here, lambda: f(x, level + 1))

    return f


def test_a_chain_of_branches_saves_values_in_proportion_to_its_length():
    def results(depth):
        return sum(len(node.outputs) for node in graph_of(fg.grad(_chain(depth)), 1.5).walk())

    assert results(40) < 2.2 * results(20)
    assert fg.jit(fg.grad(_chain(8)))(4.5) == pytest.approx(difference(_chain(8), [4.5], [1.0]), 1e-6)


@pytest.mark.sampled
def test_no_function_grows_with_the_program():
    def f(x):
        for step in [np.sin, np.tanh, np.cos] * 100:
            x = step(x) * x + 0.5
        return x

    source = fg.jit(fg.grad(lambda x: f(x) + f(2 * x))).source(0.3)
    assert max(body.count("\n") for body in re.findall(r"int (?:part|program)\d+.*?\n}", source, re.DOTALL)) < 1000


def test_a_path_that_depends_on_a_short_loop_is_compiled_once(monkeypatch):
    def f(x):
        total = 0.0
        for i in range(len(x)):
            total += x[i] ** 2
        return np.ones(int(total)) * total

    monkeypatch.setattr(paths, "compile_for", None)
    np.testing.assert_allclose(fg.jit(f, strict=True)(X), f(X))
