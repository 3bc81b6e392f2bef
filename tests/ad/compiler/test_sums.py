"""Gradients of one array that is read in several ways, whose cotangents the compiler adds by cheaper means."""

import contextlib
import functools
import os
import random

import numpy as np
import pytest

import flatgrad as fg
from flatgrad.ad.compiler.graph.simplify import simplify
from flatgrad.ad.core import type_of
from flatgrad.ad.core.graph import Closure, stage
from flatgrad.ad.numpy.boundary import Flat, to_user

PROGRAMS, TOGETHER = int(os.environ.get("FLATGRAD_PROGRAMS", "500")), 20


def _written(y, add):
    y = y.copy()
    y[1:] = y[1:] + y[:-1] if add else 0.5
    return y


def _added_in_place(y):
    y = y.copy()
    y[1:-1] += np.sin(y[2:])
    return y


READS = [
    lambda y: y[-1],
    lambda y: y[..., 1:],
    lambda y: y[::-2],
    lambda y: y[np.array([0, -1, 0])],
    lambda y: y.T,
    lambda y: y.reshape(-1),
    lambda y: y.reshape(2, -1),
    lambda y: y.sum(0),
    lambda y: y.mean(-1, keepdims=True),
    lambda y: y.max(-1),
    lambda y: np.broadcast_to(y, (2, *y.shape)),
    lambda y: np.roll(y, 1, 0),
    lambda y: np.concatenate([y, y[:1]]),
    lambda y: np.where(y > 0.1, y, 0),
    lambda y: np.where(y[0] > 0.1, 2 * y, y[0]),
    lambda y: np.where(y.sum() > 0.1, y.sum(), y),
    lambda y: 3 * y,
    lambda y: _written(y, True),
    lambda y: _written(y, False),
    _added_in_place,
]


def program(seed):
    """A few chains of reads from one array, each ending in a term of the result."""
    pick = random.Random(seed)
    x = np.random.default_rng(seed).normal(size=pick.choice([(4, 6), (4, 4), (2, 3, 4), (8,), (36, 40)]))
    reads, chains = pick.choice([READS, READS[:9], READS[4:8] + READS[:1]]), []
    for _ in range(pick.randint(2, 3)):
        y, chain = x, []
        for read in pick.choices(reads, k=pick.choice([0, 1, 2, 3, 3, 4])):
            with contextlib.suppress(ValueError, IndexError, TypeError):
                if np.size(read(y)):
                    y, chain = read(y), [*chain, read]
        chains.append((chain, pick.choice([1, 2])))

    def f(x):
        y = np.sin(x)
        return sum(np.sum(functools.reduce(lambda y, read: read(y), chain, y) ** power) for chain, power in chains)

    return f, x


def assert_is_the_gradient(found, seed):
    f, x = program(seed)
    expected = fg.grad(f)(x)
    np.testing.assert_allclose(found, expected, 0, 1e-9 * max(np.abs(expected).max(), 1), err_msg=f"seed {seed}")


def test_an_element_of_a_sum_beside_the_whole():
    def f(x):
        return np.sum(x**2) + x.reshape(2, 3).sum(0)[1] ** 2

    x = np.arange(6.0)
    np.testing.assert_array_equal(fg.jit(fg.grad(f))(x), 2 * x + [0, 10, 0, 0, 10, 0])


def test_simplified_gradients_are_the_plain_ones():
    for seed in range(PROGRAMS):
        f, x = program(seed)
        graph, captured = stage(lambda x, f=f: Flat(fg.grad(f)(to_user(x))).values, [type_of(x)], "jit")
        assert_is_the_gradient(Closure(simplify(graph), captured)(x)[0], seed)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, PROGRAMS, TOGETHER))
def test_compiled_gradients_are_the_plain_ones(first):
    functions, xs = zip(*map(program, range(first, first + TOGETHER)), strict=True)
    found = fg.jit(lambda xs: [fg.grad(f)(x) for f, x in zip(functions, xs, strict=True)])(xs)
    for seed, gradient in enumerate(found, first):
        assert_is_the_gradient(gradient, seed)
