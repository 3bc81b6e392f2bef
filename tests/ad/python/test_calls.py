"""Calls of Python's and NumPy's own functions give what they give on plain numbers."""

import bisect
import cmath
import contextlib
import functools
import math
import numbers
import operator
import statistics

import numpy as np
import pytest
from as_written import X, check, recorded
from oracles import assert_same

import flatgrad as fg

OF_ONE = "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh asin acos atan asinh atanh fabs degrees"
OF_ONE += " radians cbrt erf erfc gamma lgamma"
CALLS = {
    **{name: lambda x, name=name: getattr(math, name)(x[0]) for name in OF_ONE.split()},
    "of two": lambda x: math.atan2(x[0], 2) + math.pow(x[0], x[1]) + math.log(x[1], 3) + math.fmod(x[1], x[0]),
    "of many": lambda x: math.hypot(*x) + math.fsum(x) + math.prod(x) + math.dist(x, [0, 1, 2, 3]),
    "integers": lambda x: x[0] * (math.floor(-9 * x[1]) + math.ceil(x[1]) + int(-7.7 * x[1]) + round(9 * x[1])),
    "questions": lambda x: x[0] * (math.isnan(x[0]) + math.isfinite(x[0]) + math.isclose(x[0], x[0])),
    "complex": lambda x: abs(cmath.exp(complex(x[0], x[1])) + 1) + cmath.phase(1j + x[0]),
    "float": lambda x: float(x[0]) * x[1].item() * x.tolist()[2] * np.float64(x[3]),
    "arrays": lambda x: np.linalg.solve(np.array([[x[0], 1], [2, x[1]]], dtype=float), [1.0, x[2]]),
    "complex arrays": lambda x: (1j * np.exp(np.array([x[0] * 1j, x[1]]))).imag,
    "asarray": lambda x: np.asarray(x, float) * np.atleast_1d(x[0]) + np.asanyarray([x, x]).mean(0),
    "filled": lambda x: np.full(4, x[0], float) + np.full_like(X, x[1]) + np.pad(X[:2], 1, constant_values=x[2]),
    "of lists": lambda x: (
        np.mean([x[0], 1]) + np.sin([x[0], 1]).sum() + np.diag([x[0], 2]).sum() + np.dot([x[0], 1], [2, x[1]])
    ),
    "stacks": lambda x: np.vstack([[x[0], 1], [2, x[1]]]) + np.r_[x[0], 1] + np.c_[x[:2], [1, 2]],
    "methods": lambda x: np.eye(4).dot(x) + X.clip(x[3] + 0.1, 1) + X.take(x.argmax()) + np.take(X, x.argmin()),
    "fromiter": lambda x: np.fromiter((y * y for y in x), float),
    "functions as arguments": lambda x: sum(map(math.sin, x)) + functools.reduce(lambda a, b: math.cos(a * b), x),
    "operator": lambda x: functools.partial(operator.mul, 2)(x[0]) + functools.cache(lambda y: math.sin(y))(x[1]),
    "vectorize": lambda x: np.vectorize(lambda y, z: math.sin(y) if y > 0.4 else z)(x, 2.0),
    "bisect": lambda x: x * [bisect.bisect([0, 0.2, 0.5, 0.5, 0.7], y) for y in x],
    "bisect of ties": lambda x: x[:2] * [find(sorted(x), x[1]) for find in (bisect.bisect_left, bisect.bisect_right)],
    "bisect out of order": lambda x: x[0] * bisect.bisect_left(x, 0.3, 1, key=lambda y: math.sin(9 * y)),
    "index": lambda x: x[list(x).index(min(x))] * [x[0], x[1] + 0, x[2], x[1] + 0].index(x[1], 2),
    "count": lambda x: x[0] * [x[1], 2, x[1] + 0, x[2]].count(x[1]),
    "reparametrised": lambda x: np.random.default_rng(0).normal(x, x[0]) + np.random.RandomState(1).uniform(0, x[1], 4),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call(name):
    check(CALLS[name])


def test_a_value_that_is_not_in_the_list():
    place = fg.jit(lambda y: [1.0, 2.0].index(y))
    assert place(2.0) == 1
    with pytest.raises(ValueError, match="not in the list"):
        place(3.0)


def test_a_loop_that_searches_is_compiled_once():
    def queue(x):
        free = [0.0, 0.0, 0.0]
        for k in range(40):
            free[free.index(min(free))] += x[bisect.bisect([9.5, 19.5], k)]
        return max(free)

    assert_same(fg.jit(queue)(X), queue(X))
    assert "unrolled" not in str(fg.jit(queue).explain(X))


def describe(y):
    kinds = (float, int, np.ndarray, np.floating, numbers.Real, list)
    asked = [isinstance(y, kind) for kind in kinds] + [hasattr(y, name) for name in ("__len__", "shape", "__iter__")]
    return [*asked, np.isscalar(y), np.iterable(y), type(y) is float, type(y) is np.ndarray, getattr(y, "ndim", -1)]


@pytest.mark.parametrize("argument", [1.5, np.float32(1.5), X, np.array(1.5)])
@pytest.mark.parametrize("transform", [fg.grad, fg.jit])
def test_questions_about_types(transform, argument):
    answers = []

    def f(x):
        answers.append(
            [describe(y) for y in (np.sum(x), float(np.sum(x)), x * 2, np.array([x]), np.zeros(2) * np.sum(x))]
        )
        return np.sum(x)

    f(argument), transform(f)(argument)
    assert answers[0] == answers[1]


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit])
def test_a_scalar_is_told_from_a_matrix(transform):
    def noise(q):
        return np.sum(np.ones((2, 2)) + (np.eye(2) * q if np.isscalar(q) else q))

    def squares(x):
        return (x**2).sum() if isinstance(x, np.ndarray) else x.sum()

    assert transform(fg.value_and_grad(noise))(1.0) == (6, 2)
    assert_same(transform(fg.grad(squares))(np.array([1.0, 2])), np.array([2.0, 4]))


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit])
@pytest.mark.parametrize("convert", [float, fg.as_is(float)])
def test_a_refusal_is_not_swallowed(transform, convert):
    def f(x):
        try:
            s = convert(x)
        except TypeError:
            s = 1.0
        return s * x

    if convert is float:
        assert transform(fg.value_and_grad(f))(3.0) == (9, 6)
    for g in [fg.as_is(f)] + ([] if convert is float else [f]):
        warns = pytest.warns(fg.FallbackWarning) if transform is fg.jit else contextlib.nullcontext()
        with warns, pytest.raises(fg.TraceError, match=r"test_calls.py:\d+"):
            transform(fg.value_and_grad(g))(3.0)


@pytest.mark.parametrize(
    ("f", "x", "error"),
    [
        (lambda x: math.sqrt(x), -1.0, ValueError),
        (lambda x: math.log(x), 0.0, ValueError),
        (lambda x: math.exp(x), 1e3, OverflowError),
        (lambda x: math.sin(x), math.inf, ValueError),
        (lambda x: int(x) * x, math.nan, ValueError),
    ],
)
def test_math_keeps_its_errors(f, x, error):
    for transform in (fg.grad, fg.jit):
        with pytest.raises(error):
            transform(f)(x)


def test_the_results_promote_as_pythons_numbers_do():
    def f(x):
        return x * math.sin(x[0]) * float(x[1]) * max(x[2], 0)

    assert_same(recorded(f)(X.astype(np.float32)), f(X.astype(np.float32)))


def test_numpy_and_math_are_never_patched():
    seen = []
    fg.jit(lambda x: fg.as_is(lambda: seen.extend([np.zeros, math.sin]))() or x)(1.0)
    assert seen == [np.zeros, math.sin]


def test_a_refusal_inside_the_standard_library_names_the_caller():
    with pytest.raises(fg.TraceError, match=r"test_calls.py:\d+ .* without hooks"):
        fg.grad(fg.as_is(lambda x: statistics.fmean(x)))(X)
    check(lambda x: statistics.fmean(x))


@pytest.mark.oracle
def test_a_ufunc_of_numbas():
    @pytest.importorskip("numba").vectorize
    def ramp(a, slope):
        return slope * a if a > 0 else 0.0

    x = np.array([-1.0, 2.0])
    assert ramp(x, 3.0).tolist() == [0, 6]
    assert fg.jit(fg.grad(lambda x: ramp(x, 3.0).sum()), strict=True)(x).tolist() == [0, 3]


def test_an_outer_array_as_the_start_of_enumerate_is_guarded():
    start = np.array(3)
    f = fg.jit(lambda x: x * next(enumerate([1, 2], start=start))[0], strict=True)
    assert f(1.0) == 3.0
    start[...] = 5
    assert f(1.0) == 5.0
