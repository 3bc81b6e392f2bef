"""Python as written, on CuPy arrays."""

import math

import numpy as np
import pytest
from oracles import assert_same

import flatgrad as fg


def branches(x):
    if x.sum() > 1 and not x[0] < 0:
        return math.sin(x[0]) * np.sum(x**2)
    return x.sum()


def a_while_loop(x):
    while x.sum() > 0.1:
        x = np.sin(x) / 2
    return x.sum()


def writes_into_numpys_array(x):
    y = np.zeros(4)
    for i in range(4):
        y[i] = x[i] * y[i - 1] + x[0]
    return np.array([y[1], y[3]]).sum()


def a_mask(x):
    return np.sum(x[x > 0.4] ** 2)


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "compiled"])
@pytest.mark.parametrize("f", [branches, a_while_loop, writes_into_numpys_array, a_mask])
def test_it_gives_the_result_of_the_cpu(cupy, f, transform):
    x = np.array([0.5, 0.9, 0.3, 0.7])
    found = transform(fg.value_and_grad(f))(fg.to_gpu(x))
    assert_same(fg.to_cpu(found), fg.value_and_grad(f)(x))


def test_a_failed_assert_leaves_the_device_usable(cupy):
    @fg.jit
    def f(x):
        for _ in range(2000):
            x = x - 0.01
            assert x.min() > 0, "it has run out"
        return x

    with pytest.raises(AssertionError, match="it has run out"):
        f(fg.to_gpu(np.ones(5000)))
    np.testing.assert_allclose(f(fg.to_gpu(np.full(5000, 21.0))).get(), 1)
