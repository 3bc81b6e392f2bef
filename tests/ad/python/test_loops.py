"""Long loops compile once, with all that they carry; the others keep Python's result."""

import copy
import dataclasses
import io
import itertools
import logging
import math
import random
import warnings
from typing import NamedTuple

import numpy as np
import pytest
from as_written import X, check, compiles_once, recorded, size_of
from oracles import assert_same
from tqdm import tqdm, trange
from ways import compiles

import flatgrad as fg
from flatgrad.ad.python import access
from flatgrad.ad.python.control import commits
from flatgrad.ad.python.memory.standins import Poison

TIMES = np.linspace(0, 1, 4000)


def variables(x, n):
    total, t, u = 0, 0.0, x
    for i in range(n):
        t += 0.01
        u = u + 0.01 * np.sin(u * t)
        total += u[i % 4] / (i + 1)
    return total + t


def plain_arrays(x, n):
    u = np.zeros((n + 1, 4))
    u[0], last = x, u[-1]
    alias = u
    for i in range(n):
        u[i + 1] = alias[i] + 0.01 * np.cos(u[i, ::-1])
    return last.sum()


def swapped_buffers(x, n):
    a, b = x * 1.0, np.zeros(4)
    old, new = a, b
    for _ in range(n + 1):
        new[1:] = 0.5 * (old[1:] + np.sin(old[:-1]))
        old, new = new, old
    return a @ X + 2 * b.sum() + old[2]


def written_then_rebound(x, n):
    first = u = x * 1.0
    for _ in range(n):
        u[0] = 0.5
        u = u + 0.1 * np.roll(u, 1) - 0.1 * u
    return first @ u


def view_from_the_last_trip(x, n):
    a = np.outer(x, x)
    for i in range(n):
        row = a[i % 4]
        row[:] = np.cos(row)
    a *= 2
    return row.sum()


def starts_as_zero_or_none(x, n):
    total, previous = 0, None
    for i in range(n):
        y = np.sin(x * i / n)
        total = total + y if previous is None else total + y * previous
        previous = y
    return total.sum() + i


def best_so_far(x, n):
    best, where = None, -1
    for i in range(n):
        value = np.sin(x[0] * i)
        if value > 0.5 and (best is None or value > best):
            best, where = value, i
    return best + where


class Pendulum:
    steps = 0

    def __init__(self, x):
        self.state, self.__gravity, self.log = np.array([x[0], 0.0]), x[1], {"energy": []}

    @property
    def force(self):
        return -self.__gravity * math.sin(self.state[0])

    def step(self, dt):
        self.state += dt * np.array([self.state[1], self.force])
        self.steps += 1
        self.latest = self.state[0]
        self.log["energy"].append(self.state[1] ** 2)


class Damped(Pendulum):
    @property
    def force(self):
        return super().force - 0.1 * self.state[1]

    def step(self, dt):
        if self.steps % 2:
            super().step(dt)
        else:
            super().step(dt / 2)


def an_object(x, n):
    model = Damped(x)
    while model.steps < n:
        model.step(0.01)
    return np.mean(model.log["energy"]) + model.latest + np.zeros(model.steps).size


@dataclasses.dataclass
class State:
    u: np.ndarray
    t: float = 0.0

    def __post_init__(self):
        self.size = math.sqrt(self.u @ self.u)


class Pair(NamedTuple):
    a: float
    b: float


def new_objects(x, n):
    state, pair, entries = State(x), Pair(0.0, 1.0), {"k": 0.0}
    for _ in range(n):
        with np.errstate(all="ignore"):
            state = dataclasses.replace(copy.deepcopy(state), u=np.cos(state.u), t=state.t + 1)
        pair = pair._replace(a=pair.b, b=np.sin(pair.a + state.size))
        entries["k"] += pair.a
    return state.size + state.t + entries["k"]


def lists(x, n):
    ts, ys, some, both = [0.0], [x], [], []
    for i in range(n):
        ys.append(ys[-1] + 0.01 * np.sin(ys[i]))
        ts.append(ts[-1] + 0.5)
        both.append((ts[-1], ys[-1][0]))
        if i % 7 == 0:
            some += [ys[-2][1]]
    assert type(ts[-1]) is float
    assert len(some) == math.ceil(n / 7)
    return np.array(ys)[:, 0] @ np.array(ts) / n + sum(some) + np.vstack(ys[-3:]).sum() + np.array(both).mean()


def appended_on_a_traced_condition(x, n):
    peaks = [0.0]
    for i in range(n):
        if (y := np.sin(x[0] * i)) > 0.9:
            peaks.append(y + 0.1 * peaks[-1])
    return np.mean(peaks) + len(peaks) + max(peaks) + sum(p * p for p in peaks)


def a_list_as_an_array(x, n):
    ys = [0.0] * n
    for i in range(1, n):
        ys[i] = np.cos(ys[i - 1] * x[0])
    return sum(ys)


def draws(x, n):
    rng, legacy, own = np.random.default_rng(3), np.random.RandomState(4), random.Random(5)
    u = x
    for _ in range(n):
        u = 0.9 * u + rng.normal(0, x[0], size=4) * legacy.randn() + own.random()
        for _ in range(3):
            u = u + 0.1 * rng.integers(5)
    return u.sum() + rng.random() + legacy.rand()


def draws_until_a_known_time(x, n):
    rng, t, u = np.random.default_rng(3), 0.0, x
    while t < n / 10:
        u, t = 0.9 * u + rng.standard_normal(4), t + 0.1
    return u.sum() + rng.random()


def iterables(x, n):
    total, numbers = 0.0, TIMES[:n].tolist()
    for k, (t, s) in enumerate(zip(TIMES[:n], reversed(numbers), strict=True), 2):
        total += np.sin(x[0] * t + s) / k
    for i, j in itertools.product(range(n), range(2)):
        total = 0.99 * total + x[j] * numbers[i]
    for factor, nothing in zip([x] * n, [None] * n, strict=True):
        earlier = np.seterr(invalid="ignore")
        total = total * factor[1] + (nothing is None)
        np.seterr(**earlier)
    for row in np.outer(TIMES[:n], x):
        total += row[1]
    for t in tqdm(TIMES[:n], file=io.StringIO()):
        total += np.cos(total) * t
    for i in trange(n, file=io.StringIO()):
        total += x[0] / (1 + i)
    return total


def comprehensions(x, n):
    ys = [math.sin(x[0] * i) for i in range(n)]
    total = sum(y * x[1] for y in ys if y > 0) + min(y * y + 1 for y in ys)
    return total + np.stack([x * t for t in TIMES[:n]]).sum() + any(y > 0.99 for y in ys) + all(y > 0 for y in ys)


def early_exits(x, n):
    y = x[0]
    for i in range(n):
        if i % 3 == 1:
            continue
        y = y * 1.1
        if y > 5:
            break
    else:
        y = -y
    for j in range(n):
        y = y * 0.9
        if y < 1:
            return y + i + j
    return 0.0


def a_closure(x, n):
    total = 0.0

    def add(y):
        nonlocal total
        total = np.sin(total + y)

    try:
        for i in range(n):
            add(x[i % 4])
    except Exception:
        return -1.0
    return total


def known_values_stay_known(x, n):
    count, table, u = 0, np.zeros(5), x
    for i in range(n):
        u = np.cos(u)
        if i % 10 < 3:
            count += 1
            table[i % 5] += 1
    assert type(count) is int and type(i) is int and table.tobytes()
    return u.sum() + np.ones(count).sum() + {count: table[0]}[count]


def a_nest(x, n):
    a = np.outer(x, x)
    for _ in range(n):
        for i in range(4):
            for j in range(i):
                a[i, j] = np.tanh(a[i, :j] @ a[j, :j] + a[j, i])
    return a.sum()


def windows(x, n):
    y, out = np.sin(TIMES[: n + 3] * x[0]), np.empty(n)
    for i in range(n):
        out[i] = np.linalg.det(y[i : i + 4].reshape(2, 2)) + y[i : i + 9].mean()
        y[i : i + 2] *= 0.9
    return out.sum()


LONG = [
    variables, plain_arrays, swapped_buffers, written_then_rebound, view_from_the_last_trip, starts_as_zero_or_none,
    best_so_far, an_object, new_objects, lists, appended_on_a_traced_condition, a_list_as_an_array, draws,
    draws_until_a_known_time, iterables, comprehensions, early_exits, a_closure, known_values_stay_known,
    a_nest, windows,
]  # fmt: skip


@pytest.mark.sampled
@pytest.mark.parametrize("f", LONG)
def test_a_long_loop_compiles_once(f):
    compiles_once(f)


def newton(x):
    y = x[0] + 1
    while abs(y * y - x[0]) > 1e-14:
        y = (y + x[0] / y) / 2
    return y


def until_it_breaks(x):
    ys, status = [x[0]], "running"
    while True:
        ys.append(ys[-1] * 1.5)
        if ys[-1] > 9:
            status = "large"
            break
    return np.sum(np.array(ys) ** 2) + (status == "large")


def counted(x):
    for k in itertools.count(1):
        if x[0] * k > 4:
            return x[1] * k


def to_a_traced_bound(x):
    total = 0
    for i in range(int(20 * x[0] + 0.5), 0, -2):
        total = total + x * i
    for _ in range(int(x[0])):
        raise ValueError("there are no iterations")
    return np.sum(total)


@pytest.mark.parametrize("f", [newton, until_it_breaks, counted, to_a_traced_bound])
def test_a_loop_of_traced_length(f):
    check(f, order=2)
    assert_same(fg.jit(f)(X), f(X))


def test_another_trip_count_compiles_nothing():
    def f(x, k):
        for _ in range(k):
            y = 0.99 * x
            x = y + 1 if y.sum() < 1 else y
        return x.sum()

    compiled = fg.jit(fg.value_and_grad(f))
    x = np.array([-4.0, 0, 1])
    assert_same(compiled(x, 10), (np.float64(2.7956396007), np.full(3, 0.99**10)), rtol=1e-10)
    assert_same(compiled(x, 0), (x.sum(), np.ones(3)))
    assert compiled.compilations == 1


def halves(x):
    return sum(x[0] / 2**k + x[1] * 2**-k for k in range(90))


def factorials(x):
    total, factorial = 0.0, 1
    for k in range(1, 40):
        factorial *= k
        total += np.sin(x[0]) ** k / factorial
    return total


def a_growing_shape(x):
    for i in range(40):
        x = np.append(x, np.sin(x[-1] + i))
    return x.sum()


def names_by_counter(x):
    table = {f"k{i}": i for i in range(80)}
    return sum(table[f"k{i}"] * np.sin(x[0] * i) for i in range(80))


def caught_errors(x):
    total = 0.0
    for i in range(80):
        try:
            total += x[i] / (i - 1) + 1 / (i - 2) if i != 1 else 0
        except (IndexError, ZeroDivisionError):
            total = np.sin(total)
    return total


def aliased_items(x):
    u, history = x * 1.0, []
    for _ in range(80):
        u *= 0.99
        history.append(u)
    return np.sum(history)


def from_a_generator(x):
    def ramp():
        for i in range(80):
            yield x[0] * i if x[1] > 0 else 0.0

    numbers = ramp()
    return sum(np.sin(next(numbers)) for _ in range(70))


@pytest.mark.parametrize(
    "f", [halves, factorials, a_growing_shape, names_by_counter, caught_errors, aliased_items, from_a_generator]
)
def test_a_loop_that_cannot_compile_keeps_its_result(f):
    check(f, batched=False)


def test_an_effect_that_cannot_be_carried_happens_once_for_each_trip():
    seen, file = set(), io.StringIO()

    def f(x):
        for i in range(100):
            x = np.sin(x)
            if i % 10 == 9:
                seen.add(i)
                file.write("x")
        return x

    recorded(f)(X)
    assert (seen, file.getvalue()) == (set(range(9, 100, 10)), "x" * 10)


def test_a_large_unrolled_loop_gets_a_warning_with_its_line_and_the_reason():
    def f(x):
        seen = set()
        for i in range(10_001):
            seen.add(i)
            x = np.sin(x)
        return x

    line = f.__code__.co_firstlineno + 2
    with pytest.warns(UserWarning, match=rf"loop at test_loops.py:{line} is unrolled.*:{line + 1} calls a set's add"):
        size_of(f, X)


def test_output_happens_when_the_loop_runs(capsys, caplog):
    def f(x):
        for i in range(200):
            x = x * 1.01
            if i % 100 == 0:
                print(f"step {i:03d}: {x[0]:.3f}", "%.1f" % x[1], x[:2].round(1), sep="; ")  # noqa: UP031
                logging.getLogger("model").warning("at %d", i)
        if x[0] > 1:
            warnings.warn("too large: {:.0f}".format(x[0]), stacklevel=1)  # noqa: UP032
        return x.sum()

    with pytest.warns(UserWarning, match="too large: 2"):
        f(X)
    expected = capsys.readouterr().out
    compiled = fg.jit(fg.grad(f))
    for _ in range(2):
        with pytest.warns(UserWarning, match="too large: 2"):
            compiled(X)
    assert capsys.readouterr().out == expected * 2
    assert caplog.messages == ["at 0", "at 100"] * 3


def test_an_integer_that_depends_on_traced_values_does_not_wrap():
    def f(x):
        k = 1
        while x > 1:
            x, k = x / 2, k * 10
        return k

    assert fg.jit(f)(2.0**18) == 10**18
    with pytest.raises(OverflowError, match=r"test_loops.py:\d+"):
        recorded(f)(2.0**19)
    assert fg.jit(f)(2.0**19) == 10**19


def test_a_list_that_outlives_the_transform_keeps_what_was_known():
    times = []

    def f(x):
        for i in range(500):
            x = np.sin(x)
            times.append(0.5 * i)
        return x

    recorded(f)(X)
    assert times == [0.5 * i for i in range(500)]


def test_a_loop_of_traced_length_names_what_it_cannot_do():
    def f(x):
        seen = set()
        while x < 5:
            x = x + 1
            if x > 3:
                seen.add(1)
        return x

    assert fg.jit(f)(7.0) == 7
    with pytest.raises(fg.TraceError, match=r"test_loops.py:\d+ calls a set's add"):
        recorded(f)(0.0)
    compiles(f, 0.0, 2.5)


def test_a_draw_after_a_traced_exit(monkeypatch):
    monkeypatch.setattr(commits, "BUDGET", 0)  # as if the body were long

    def f(x):
        rng, y, ys = np.random.default_rng(1), 0.25, []
        for i in range(200):
            if x[0] > 0:
                ys.append(x[1])
            if x[2] > 0.3:
                y = np.sin(y)
            elif i > 0:
                break
            y = y / 2 + rng.uniform()
        return y + sum(ys)

    assert compiles(f, X, X[::-1], X / 10).compilations == 1


def test_a_write_to_an_array_that_is_no_longer_known_is_refused():
    with pytest.raises(fg.TraceError, match="lost"):
        access.store_item(Poison("lost"), 0, 1.0)
