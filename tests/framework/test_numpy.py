"""flatgrad.numpy is NumPy, with constructors whose arrays accept traced values."""

import numpy
import pytest
import scipy.linalg
from oracles import assert_same, check_batched, check_compiled, check_derivatives

import flatgrad as fg
import flatgrad.numpy as np

X = numpy.array([0.3, 0.8, 0.5])
CONSTRUCTORS = [
    lambda np, x: np.zeros(3),
    lambda np, x: np.ones((3, 2), order="F"),
    lambda np, x: np.full(3, 2.0),
    lambda np, x: np.full((2, 3), x),
    lambda np, x: np.eye(3, k=1),
    lambda np, x: np.identity(2),
    lambda np, x: np.tri(2),
    lambda np, x: np.diag([1.0, 2.0]),
    lambda np, x: np.diag([x[0], 2.0]),
    lambda np, x: np.arange(3.0),
    lambda np, x: np.linspace(0, 1, 3),
    lambda np, x: np.linspace(x[0], 1, 3),
    lambda np, x: np.array([1.0, 2.0]),
    lambda np, x: np.array([[x[0], 1], [1j * x[1], 2]]),
    lambda np, x: np.array(x, dtype=complex, ndmin=2),
    lambda np, x: np.array(0.5),
    lambda np, x: np.asarray([x[0], x[1]], float),
    lambda np, x: np.asanyarray(x + 1),
    lambda np, x: np.ascontiguousarray(x[::-1]),
    lambda np, x: np.asfortranarray([x, x]),
    lambda np, x: np.copy(X),
    lambda np, x: np.zeros_like(X),
    lambda np, x: np.ones_like([x[0], x[1]]),
    lambda np, x: np.full_like(X, x[0]),
]


def written(np, x):
    arrays = [construct(np, x) for construct in CONSTRUCTORS]
    for array in arrays:
        array.reshape(-1)[0] += x[1] * x[2]
        array *= x[0]
    return arrays


def test_outside_a_transform_it_is_numpy():
    assert np.sin is numpy.sin and np.linalg is numpy.linalg and np.ndarray is numpy.ndarray
    assert np.asarray(X) is X
    assert {type(array) for array in written(np, X)} == {numpy.ndarray}
    assert_same(written(np, X), written(numpy, X))
    assert set(numpy.__all__) <= set(dir(np))
    with pytest.raises(AttributeError):
        np.no_such_function  # noqa: B018


def test_constructors_accept_traced_values():
    check_derivatives(lambda x: written(np, x), (X,))
    check_batched(lambda x: written(np, x), (X,))
    check_compiled(lambda x: written(np, x), (X,))


def test_integer_arrays_take_traced_indices_and_still_serve_as_plain_ones():
    def f(x):
        counts, order = np.zeros(3, int), np.arange(3)[::-1]
        counts[x.argmax()] += 1
        empty = np.empty_like(X)
        empty[:] = x
        return counts, order[x.argmin()], X[order], np.ones(np.array([2, 1])), [7, 8, 9][order[0]], empty

    assert_same(fg.jit(f)(X), f(X))


def test_constants_go_to_other_libraries():
    def f(x):
        assert np.array(["a", "b"]).dtype.kind == "U" and np.zeros(2, object).dtype == object
        noise = np.random.default_rng(0).normal(np.zeros(3))
        return x @ scipy.linalg.expm(np.eye(3)) @ (noise + np.histogramdd(np.eye(1))[0].sum() + float(np.ones(2)[0]))

    check_derivatives(f, (X,))


def test_asarray_of_a_traced_array_is_that_array():
    def f(x):
        np.asarray(x)[0] = 0
        np.array(x)[1] = 0
        return x.sum()

    assert_same(fg.grad(f)(X), numpy.array([0.0, 1.0, 1.0]))


def test_statistics_of_a_list_of_traced_values():
    check_derivatives(
        lambda x: [f([x[0], x[1] ** 2, 1]) for f in (np.mean, np.var, np.std, np.average, np.median)], (X,)
    )
