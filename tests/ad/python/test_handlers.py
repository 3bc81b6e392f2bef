"""A handler sees the exceptions that Python would raise, and none that only tracing causes."""

import warnings

import numpy as np
import pytest
from ways import HIGH, LOW, compiles, falls_back, has_no_gradient

import flatgrad as fg


def test_an_error_of_tracing_is_not_swallowed():
    def f(x):
        try:
            return len(set(x)) * x @ x
        except Exception:
            return 1e10 + x[0]

    has_no_gradient(f, "differentiated number as a key")


def test_an_overflow_under_errstate():
    def f(x):
        try:
            with np.errstate(over="raise"):
                return 1 / np.exp(2000 * x[1])
        except FloatingPointError:
            return 1e3 + x[0]

    compiles(f, LOW / 10)
    falls_back(f, LOW, match="floating-point error that np.errstate or a handler asks for")


def test_a_division_by_zero():
    def f(x):
        try:
            return float(x[1]) / float(np.floor(x[0]))
        except ZeroDivisionError:
            return 7 * x[1]

    compiles(f, LOW, LOW + 2, LOW)


def test_a_failed_factorisation():
    def f(x):
        K = np.array([[x[0], 0.6], [0.6, x[1]]])
        try:
            return np.linalg.cholesky(K).sum()
        except np.linalg.LinAlgError:
            return np.linalg.cholesky(K + np.eye(2)).sum()

    compiles(f, LOW + 1)
    compiles(f, LOW, LOW + 1, LOW)


class Stop(BaseException):
    pass


@pytest.mark.parametrize("kind", [RuntimeWarning, Stop, MemoryError])
def test_a_raise_counts_only_on_the_side_taken(kind):
    def f(x):
        if x[0] > 0.5:
            raise kind("large")
        return x[1]

    def handled(x):
        try:
            return f(x)
        except kind:
            return x[0]

    jitted = compiles(f, LOW)
    with pytest.raises(kind, match="large"):
        jitted(HIGH)
    compiles(handled)


@pytest.mark.parametrize("make", [ValueError, lambda: ExceptionGroup("both", [ValueError(), KeyError()])])
def test_handlers_of_groups(make):
    def f(x):
        y = x[1]
        try:
            if x[0] > 0.5:
                raise make()
            y = 2 * y
        except* ValueError:
            y = x[0] if x[1] > 0.5 else -y
        except* KeyError:
            y = 7 * y
        return y

    compiles(f)
    compiles(fg.grad(f))


def test_a_group_that_nothing_catches():
    def f(x):
        if x[0] > 0.5:
            raise ExceptionGroup("one", [ValueError(f"{x[0]:.2f}", x[1])])
        return x[1]

    with pytest.raises(ExceptionGroup) as caught:
        compiles(f, LOW)(HIGH)
    assert caught.value.exceptions[0].args == ("0.90", 0.4)


@pytest.mark.parametrize(("error", "field"), [(SystemExit(3), "code"), (OSError(28, "full"), "errno")])
def test_a_raised_error_keeps_its_built_in_fields(error, field):
    def f(x):
        if x[0] > 0.5:
            raise error
        return x[1]

    with pytest.raises(type(error)) as caught:
        compiles(f, LOW)(HIGH)
    assert getattr(caught.value, field) == getattr(error, field)


def test_a_warning_that_is_an_error_on_the_side_not_taken():
    def f(x):
        with warnings.catch_warnings(action="error"):
            return x[0] * (np.log(0.0) if x[0] > 100 else 1.0)

    compiles(f)


def test_stop_iteration_under_a_traced_condition():
    def step(v):
        if v > 0.5:
            raise StopIteration
        return v

    compiles(lambda x: sum(map(step, [0.1, x[0], x[1]])) * x[1])


ERRORS = {
    "divide": [lambda z: 1 / z, np.log, lambda z: z**-1.0],
    "invalid": [lambda z: z / z, lambda z: np.sqrt(z - 1)],
    "over": [lambda z: np.exp(z + 1000), lambda z: 1e300 / (z + 1e-300), lambda z: (np.int64(z) + 2**62) * 4],
}


@pytest.mark.parametrize("raising", ERRORS)
@pytest.mark.parametrize(("category", "operation"), [(name, f) for name, some in ERRORS.items() for f in some])
def test_errstate_guards_only_the_categories_that_raise(raising, category, operation):
    def f(x):
        try:
            with np.errstate(all="ignore", **{raising: "raise"}):
                return np.isfinite(operation(x[0] - 0.3)) + x[1]
        except FloatingPointError:
            return -x[1]

    if raising == category:
        falls_back(f, LOW, match="floating-point error")
    else:
        compiles(f, LOW)
