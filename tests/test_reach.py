"""One line each of what real packages do. All of it compiles, and agrees with Python and its central differences."""

import cmath
import collections.abc
import dataclasses
import statistics

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.signal
import scipy.sparse.linalg
from scipy.spatial import cKDTree
from ways import filled

import flatgrad as fg

CASES = {}


def case(*point):
    def register(f):
        CASES[f.__name__] = f, np.array(point, float)
        return f

    return register


class Tagged(np.ndarray):
    pass


@case(1, 2)
def subclass_view(x):
    return x.view(Tagged).sum()


@case(1, 2)
def subclass_write(x):
    state = np.ones(2).view(Tagged)
    state += x
    return state.sum()


@case(1, 2)
def masked_array(x):
    return np.dot(x, np.ma.asarray([1.0, 2.0]))


@case(2)
def series_method(x):
    s = pd.Series([-1.0, 2.0]) * x[0]
    return s.where(s >= 0, 0).sum()


@case(105)
def hashed_float(x):
    return 0.0 if x[0] in {10.0: "measured"} else x[0] ** 2


@case(0.3)
def cmath_atanh(x):
    return cmath.atanh(x[0]).real


@case(1, 2)
def sparse_method(x):
    a = scipy.sparse.coo_matrix((x, ([0, 1], [0, 1])))
    a.eliminate_zeros()
    return a.sum()


@case(1, 2)
def scipy_tf2ss(x):
    return scipy.signal.tf2ss([x[0]], [1, x[1]])[0].sum()


@case(0, 1)
def scipy_kdtree(x):
    return x[cKDTree(x[:, None]).query([0.9])[1]]


def _even(a):
    return _even(-a) if a < 0 else a * a


@case(-2)
def recursion_once(x):
    return _even(x[0])


def _scaled(a, **options):
    return a * options.pop("factor")


@case(2)
def own_kwargs_in_branch(x):
    return _scaled(x[0], factor=2.0) if x[0] > 0 else 0.0


class Exponents(collections.abc.Mapping):
    def __getitem__(self, key):
        return 2

    def __iter__(self):
        return iter("m")

    def __len__(self):
        return 1


@case(2)
def mapping_read_in_branch(x):
    return x[0] * sum(n for _, n in Exponents().items()) if x[0] > 0 else 0.0


@case(2)
def overwrite_in_branch(x):
    if x[0] > 0:
        return scipy.linalg.solveh_banded(x[0] * np.ones((1, 3)), np.ones(3), overwrite_ab=True).sum()
    return 0.0


@case(4.5)
def unbounded_length(x):
    terms = np.zeros(int(x[0]) + 2)
    for k in range(len(terms)):
        terms[k] = x[0] ** k
    return terms[-1]


@case(-1, 2)
def item_of_selection(x):
    return x[x > 0].item(0)


@case(1, 2)
def index_or_none(x):
    first = None
    for k in range(2):
        if x[k]:
            first = k
            break
    return 0.0 if first is None else x[first:].sum()


@case(0.3, 0.7)
def best_pair(x):
    return max((v, i) for i, v in enumerate(x))[0] + statistics.fmean(x)


@case(0.3, 0.7)
def dataclass_as_dict(x):
    return dataclasses.asdict(dataclasses.make_dataclass("State", ["u"])(filled(x)))["u"].sum()


@case(0.3, 0.7)
def linear_operator(x):
    a = np.eye(2)
    a[0] += x
    return (scipy.sparse.linalg.LinearOperator((2, 2), lambda v: a @ v, dtype=float) @ np.ones(2)).sum()


def _iterates(y, n):
    for _ in range(n):
        y = np.sin(y) + 0.1
        yield y


@case(0.3)
def long_generator(x):
    return sum(_iterates(x[0], 20_000))


@case(0.3)
def assignment_in_a_condition(x):
    y, n = x[0], 0
    while (n := n + 1) < 5000 and y < 9:
        y = y + 1e-4 * np.sin(y)
    return y


@case(0.5, 0.25)
def masked_logical_and(x):
    return np.ma.logical_and(x, x).sum() * x[0]


@case(-1, 2, 3)
def reshaped_selection(x):
    return np.tile(x[x > 0].reshape(-1, 1), 2).sum()


def is_right(f, x):
    slope = [(f(x + step) - f(x - step)) / 2e-6 for step in 1e-6 * np.eye(len(x))]
    for both in (fg.value_and_grad(f), fg.jit(fg.value_and_grad(f), strict=True)):
        value, found = both(x)
        np.testing.assert_allclose(value, f(x.copy()), rtol=1e-9, atol=1e-12)
        np.testing.assert_allclose(found, slope, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_it_compiles_and_is_right(name):
    is_right(*CASES[name])


def test_an_elementwise_solver():
    find = pytest.importorskip("scipy.optimize.elementwise").find_minimum
    is_right(lambda x: find(lambda t, a: (t - a) ** 2 + a, (-3.0, 0.5, 4.0), args=(x[0],)).f_x, np.ones(1))


@pytest.mark.oracle
def test_a_ufunc_of_numba():
    doubled = pytest.importorskip("numba").vectorize(lambda a: 2 * a)
    is_right(lambda x: doubled(x[0]), np.array([2.0]))
