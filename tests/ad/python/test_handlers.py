"""A handler sees the exceptions that Python would raise, and none that only tracing causes."""

import json
import pickle
import warnings

import numpy as np
import pytest
from ways import HIGH, LOW, compiles, falls_back, has_no_gradient

import flatgrad as fg


def test_an_error_of_tracing_is_not_swallowed():
    def f(x):
        try:
            return len(pickle.dumps(x)) * x @ x
        except Exception:
            return 1e10 + x[0]

    has_no_gradient(f, "pickles a traced value")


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


@pytest.mark.sampled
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


def named(v):
    v.name = "angle"


def unnamed(v):
    del v.name


def valued(v):
    v.value = 1.0


def overwritten(v):
    v[0] = v[0]


def locked(v):
    v.flags.writeable = False
    v += 1


def unlocked(v):
    v.flags.writeable = False
    v.setflags(write=True)
    v += 1


PROBES = [named, unnamed, valued, overwritten, lambda v: v(1.0), lambda v: v["a"], lambda v: v + None]
PROBES += [lambda v: v < None, lambda v: "a" + v, lambda v: v in "abc", lambda v: v in {"a": 1}, lambda v: 1 in v]
PROBES += [lambda v: next(v), lambda v: v.is_integer(), lambda v: v[np.sum(v) > 0], lambda v: v._data]
KINDS = {"array": lambda x: 2 * x, "scalar": lambda x: 2 * x[0], "float": lambda x: float(x[0])}


def probed(probe, v):
    for number, kind in enumerate([AttributeError, TypeError, LookupError, ValueError], 2):
        try:
            probe(v)
        except kind:
            return number
        except Exception:
            continue
    return 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("probe", PROBES)
def test_code_that_asks_forgiveness_takes_pythons_way(probe, kind):
    def f(x):
        return probed(probe, KINDS[kind](x)) * x.sum()

    assert fg.value_and_grad(f)(LOW)[0] == f(LOW)
    assert fg.jit(f, strict=True)(LOW) == f(LOW)


@pytest.mark.parametrize("probe", [locked, unlocked, range, lambda v: f"{v:.2f}", lambda v: {v: 1}])
def test_the_same_for_flags_and_conversions(probe):
    def f(x):
        return probed(probe, 2 * x) * x.sum()

    assert fg.value_and_grad(f)(LOW)[0] == f(LOW)


def test_a_selection_lacks_what_an_array_lacks():
    compiles(lambda x: probed(named, x[x > 0.5]) * probed(lambda v: v._data, x[x > 0.5]) * x)


@pytest.mark.parametrize(
    ("f", "match"),
    [
        (lambda x: eval(f"sum({x.tolist()})"), "reads a number from text"),
        (lambda x: eval(f"2 * {x[0]}"), "reads a number from text"),
        (lambda x: eval(compile(f"2 * {x[0]}", "<formula>", "eval")), "reads a number from text"),
        (lambda x: len(json.dumps(x.tolist())) * x[0], "takes only plain ones.*custom_vjp"),
        (lambda x: len(memoryview(x)) * x[0], "takes only plain ones.*custom_vjp"),
    ],
)
def test_what_only_tracing_causes_is_a_trace_error(f, match):
    f(LOW)
    for slope in (fg.grad(f), fg.jit(fg.grad(f))):
        with warnings.catch_warnings(action="ignore"), pytest.raises(fg.TraceError, match=match):
            slope(LOW)
