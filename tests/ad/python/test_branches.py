"""Branches on traced conditions do what Python does, and a path that cannot be compiled counts only if it is taken."""

import contextlib
import math

import numpy as np
import pytest
from as_written import X, check, recorded
from oracles import assert_same
from ways import compiles, falls_back

import flatgrad as fg
from flatgrad import ode

POINTS = [X, X[::-1].copy(), -X]


def piecewise(x):
    if x[0] < 0:
        return np.log(-x[0])
    if x[0] < 0.2:
        y = 1
    elif 0.25 < x[0] <= x[1] < 1:
        y = np.sqrt(x[0])
    else:
        y = x[2]
    return y * x[3]


def short_circuits(x):
    k = int(x[0] * 20)
    inside = 0 <= k < 4 and x[k] > 0
    return (x[1] if inside or not (x[0] < 0 or math.log(x[0]) < -2) else x[2]) * ((x[0] > 0.2 and x[3]) or 2.0)


def bound_on_one_side(x):
    if x[0] > 0.2:
        y = x**2
    if x[0] > 0.25:
        return y.sum()
    return x[0]


def writes(x):
    u, entries, items = np.ones(3), {}, [x[0], 2.0]
    alias = u[1:]
    if x[0] > 0.2:
        u += x[:3]
        u[0] = 5
        entries["k"], items[1] = x[1], x[2]
    else:
        alias[:] = 0
        entries["other"] = 1.0
    return u @ u + entries.get("k", 0.0) + ("other" in entries) + items[1]


def other_types(x):
    name, function, shape = ("a", np.sin, x[:2]) if x[0] > 0.2 else ("b", np.cos, x)
    maybe = x[0] if x[0] > 0 else None
    weight = {"a": 2.0, "b": 3.0}[name]
    return weight * function(shape).sum() + (maybe or 1.0) + len(shape) + isinstance(maybe, float)


def picks(x):
    k = np.argmax(x)
    return [np.sin, np.cos, np.exp, np.tanh][k](x[0]) + [1, 2.5, x[0], 4][k] + {0: 1.0, 1: 2.0, 2: 5.0, 3: 7.0}[int(k)]


def is_true(x):
    return x[0] if (float(x[0]) > 0.2) is True else x[1] * ((x[0] > 0) is True) + x[2] * (int(x[0]) in (0, 3))


def ordered(x):
    first, *_, last = sorted([x[0], x[1], x[2], 0.5], key=abs)
    return first + 2 * last + min(x) + max(x[0], 0.2, key=lambda y: -y) + any(x > 0.7) + all([x[0] > 0, x[1] > 0])


def recursive(x, depth=4):
    return x[0] if depth == 0 or abs(x[0]) > 1 else recursive(2 * x, depth - 1)


def with_handlers(x):
    with contextlib.suppress(KeyError), np.errstate(all="ignore"):
        try:
            if x[0] > 0.2:
                return x[1]
            {}["missing"] if x.size > 9 else None
        except ValueError:
            return 0.0
        else:
            x = 2 * x
        finally:
            x[3] = 1
    return x.sum()


@pytest.mark.parametrize("x", POINTS)
@pytest.mark.parametrize(
    "f",
    [
        piecewise,
        short_circuits,
        bound_on_one_side,
        writes,
        other_types,
        picks,
        is_true,
        ordered,
        recursive,
        with_handlers,
    ],
)
def test_a_branch_does_what_python_does(f, x):
    expected = np.float64(f(x.copy()))
    check(lambda own: np.float64(f(own)), x)
    assert_same(np.float64(recorded(f)(x)), expected)


class OutOfRangeError(Exception):
    def __init__(self, value, limit):
        super().__init__(f"{value:.1f} is above {limit}")
        self.value = value


def raises(x):
    if x > 1:
        raise OutOfRangeError(x, 1)
    assert x > 0, f"{x} must be positive"
    return x * x


@pytest.mark.parametrize("transform", [fg.jit, lambda f: fg.jit(fg.grad(f)), fg.grad])
def test_raise_and_assert_act_when_the_code_runs(transform):
    f = transform(raises)
    assert f(0.5) in (0.25, 1)
    with pytest.raises(OutOfRangeError, match=r"2\.5 is above 1"):
        f(2.5)
    with pytest.raises(AssertionError, match=r"-1\.0 must be positive"):
        f(-1.0)


def test_a_raise_names_its_line_and_its_batch_element():
    with pytest.raises(OutOfRangeError, match=r"raised at test_branches.py:\d+ \(batch element 1") as caught:
        fg.jit(fg.vmap(raises))(np.array([0.5, 3.0]))
    assert caught.value.value == 3


def test_a_message_may_show_an_array():
    def f(x):
        if x.sum() > 1:
            raise ValueError(f"too large: {x}")
        return x

    with pytest.raises(ValueError, match=r"too large: \[0.3  0.8"):
        fg.jit(f)(X)


@pytest.mark.parametrize("fails", [raises, lambda x: math.sqrt(1 - x)])
def test_an_error_that_a_caller_would_catch_is_caught(fails):
    def f(x):
        try:
            return fails(x)
        except (OutOfRangeError, ValueError):
            return 0.0

    assert_same(fg.jit(f)(0.75), f(0.75))
    assert fg.grad(f)(2.0) == 0
    with pytest.raises(fg.TraceError, match="inside a try"):
        recorded(f)(2.0)
    if fails is raises:
        compiles(f, 2.0, 0.75)
    else:
        falls_back(f, 2.0, match="inside a try")


def test_a_path_that_cannot_be_recorded_is_traced_only_if_it_is_taken():
    seen = set()

    def f(x):
        if x > 2:
            seen.add("large")
        elif x > 1:
            return {}["missing"]
        return x

    compiled = fg.jit(f)
    assert compiled(0.5) == 0.5
    with pytest.raises(KeyError, match="missing"):
        compiled(1.5)
    with pytest.raises(fg.TraceError, match=r"test_branches.py:\d+ calls a set's add under a traced condition"):
        recorded(f)(2.5)
    assert not seen
    assert compiled(2.5) == 2.5
    assert seen == {"large"}


def test_a_variable_that_the_path_did_not_assign():
    def f(x):
        if x > 0:
            y = x
        return y + 1

    with pytest.raises(UnboundLocalError):
        fg.jit(f)(-1.0)


def test_a_write_to_what_may_be_another_array():
    def f(x, reads_the_other):
        a, b = x * 1.0, x * 2.0
        chosen = a if x[0] > 0 else b
        chosen[0] = 7
        return a.sum() if reads_the_other else chosen.sum()

    check(lambda x: f(x, False))
    with pytest.raises(fg.TraceError, match=r"may be what was written at test_branches.py:\d+.*copy"):
        recorded(lambda x: f(x, True))(X)
    compiles(f, (X, True), (-X, True))


def test_a_recursion_with_no_known_end_is_specialised():
    def f(x):
        return 1.0 if x < 1 else f(x - 1) + f(x - 2)

    with pytest.raises(fg.TraceError, match="recursion"):
        recorded(f)(5.0)
    compiles(f, 5.0, 2.5)


def test_plain_python_in_an_ode_and_its_callback():
    def f(t, u, p):
        du = np.zeros(2)
        du[0], du[1] = u[1], -p * math.sin(u[0])
        return du

    def affect(t, u, p):
        if u[0] > 0:
            u[1] += p

    def written(p):
        return ode.solve(f, np.array([1.0, 0]), (0, 1), p, callbacks=ode.PresetTimeCallback([0.5], affect)).u[-1, 0]

    def by_hand(p):
        kick = ode.PresetTimeCallback([0.5], lambda t, u, p: u + np.stack([0 * p, p]))
        field = lambda t, u, p: np.stack([u[1], -p * np.sin(u[0])])  # noqa: E731
        return ode.solve(field, np.array([1.0, 0]), (0, 1), p, callbacks=kick).u[-1, 0]

    assert_same(fg.jit(fg.grad(written))(2.0), fg.grad(by_hand)(2.0), rtol=1e-8)
