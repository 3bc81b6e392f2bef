"""Queues, stacks, windows, and arrays that grow or shrink: their loops compile once, and give Python's result."""

import collections
import copy
import os
import random

import numpy as np
import pytest
from as_written import X, compiles_once, recorded
from oracles import assert_same

import flatgrad as fg


def delay_line(x, n):
    past, y = collections.deque([1.2] * 40, maxlen=40), 1.2
    for _ in range(n):
        y += 0.1 * (x[0] * past[0] / (1 + past[0] ** 4) - x[3] * y)
        past.append(y)
    return y + np.mean(past) + past[7]


def filling_deque(x, n):
    latest, u = collections.deque(maxlen=25), x
    for _ in range(n):
        latest.appendleft(u)
        u = np.cos(np.mean(latest, axis=0)[::-1]) + sum(latest) / len(latest) / 9
    return np.sum(np.array(latest) ** 2)


def first_in_first_out(x, n, size=30):
    waiting, y = [0.1 * k for k in range(size)], x[0]
    for _ in range(n):
        waiting.append(y)
        y = np.sin(y + x[1] * waiting.pop(0))
    return y + sum(waiting)


def short_queue(x, n):
    return first_in_first_out(x, n, 12)


def trimmed(x, n):
    window, y = [], x[0]
    for _ in range(n):
        window.append(y)
        if len(window) > 20:
            del window[0]
        y = np.cos(x[1] * np.mean(window))
    return np.array(window) @ np.arange(20)


def stack(x, n):
    held, total = [x[0]], 0.0
    for i in range(n):
        if held and np.sin(i * x[1]) > 0.3:
            total += held.pop() ** 2
        else:
            held.append(np.cos(total / n + i))
    return total + sum(held)


def moving_average(x, n):
    ys = [x[0]]
    for i in range(n):
        ys.append(np.sin(x[1] * np.mean(ys[-10:]) + sum(ys[i // 2 : i]) / n))
    return ys[-1]


def rebuilt_list(x, n):
    ys = [0.5] * 14
    for _ in range(n):
        ys = [*ys[1:], np.sin(x[0] * ys[0] + ys[-1])]
    return sum(ys)


class Log(list):
    pass


def subclass(x, n):
    log = Log([x[0]])
    for _ in range(n):
        log.append(np.sin(log[-1] + len(log) / n))
    return sum(log) + len(log)


def appended(x, n):
    ys = np.array([0.1])
    for _ in range(n):
        ys = np.append(ys, np.sin(ys[-1] * x[0] + ys.mean()))
    return np.sort(ys) @ np.arange(n + 1)


def stacked_rows(x, n):
    rows, columns, u = np.empty((0, 4)), np.zeros((4, 1)), x
    for _ in range(n):
        u = np.cos(0.4 * (u + np.roll(u, 1)))
        rows, columns = np.vstack([rows, u]), np.column_stack([columns, u])
    return np.sum(rows * columns.T[:-1])


def appended_sometimes(x, n):
    peaks = np.zeros(1)
    for i in range(n):
        if (y := np.sin(x[0] * i)) > 0.5:
            peaks = np.concatenate([peaks, [y, y * x[1]]])
    return peaks.mean()


def appended_in_a_nest(x, n):
    ys = x
    for _ in range(n // 2):
        for _ in range(3):
            ys = np.hstack([ys, np.sin(ys[-1] + ys[-3])])
    return np.sum(ys**2)


def binomial_tree(x, n):
    prices = np.linspace(0.5, 1.5, n + 2) * x[1]
    values = np.maximum(0.9 - prices, 0)
    for _ in range(n):
        prices = prices[:-1] * 1.001
        values = np.maximum(x[2] * values[1:] + (1 - x[2]) * values[:-1], 0.9 - prices)
    return values @ X[:2]


@pytest.mark.sampled
@pytest.mark.parametrize(
    "f",
    [
        *(delay_line, filling_deque, first_in_first_out, short_queue, trimmed, stack, moving_average, rebuilt_list),
        *(subclass, appended, stacked_rows, appended_sometimes, appended_in_a_nest, binomial_tree),
    ],
)
def test_it_compiles_once(f):
    compiles_once(f)


def until_large(x):
    ts, t = np.zeros(1), 0.0
    while t < 5:
        t += 0.1 * x[0] * (1 + t)
        ts = np.append(ts, t)
    return np.diff(ts).max()


def faster_and_faster(x):
    ys = x
    for _ in range(40):
        ys = np.concatenate([ys, np.sin(ys[::12])])
    return ys.sum()


def copied_and_longer(x):
    ys = [x[0]]
    for _ in range(200):
        ys = list(ys)
        ys.append(np.sin(ys[-1]))
    return sum(ys)


def copies_of_a_deque(x):
    past = collections.deque([np.zeros(2) for _ in range(20)], 20)
    past[-1][0] = x[2]
    before = copy.deepcopy(past)
    for _ in range(70):
        past.append(past[3] + x[:2])
    return np.sum(np.array(before) * np.array(copy.copy(past))) + (past.maxlen == 20)


def reused_buffers(x):
    past = collections.deque(np.full(2, 0.1 * k) for k in range(20))
    first = past[0]
    for _ in range(70):
        oldest = past.popleft()
        oldest += x[:2] * past[-1]
        past.append(oldest)
    return first.sum() + past[4][0]


@pytest.mark.parametrize("f", [until_large, faster_and_faster, copied_and_longer, copies_of_a_deque, reused_buffers])
def test_the_value_is_pythons(f):
    assert_same(recorded(f)(X), f(X), rtol=1e-11)


def test_popping_from_nothing():
    def f(x):
        held = list(x) * 10
        while x[0] < 1:
            x = x + 0.01 * held.pop()
        return x

    assert_same(fg.jit(f)(X + 0.6), f(X + 0.6))
    with pytest.raises(IndexError):
        fg.jit(f)(X)


def first(items):
    return items.popleft() if isinstance(items, collections.deque) else items.pop(0)


def in_front(items, y):
    items.appendleft(y) if isinstance(items, collections.deque) else items.insert(0, y)
    return y


def rotated(items, y):
    if isinstance(items, collections.deque) and len(items) > 0:
        items.append(items.popleft())
    return y


def overwritten(items, y):
    if items:
        items[len(items) // 2] = y
    return y


STEPS = [
    lambda items, y: items.append(y) or y,
    lambda items, y: items.extend([y, 1 - y]) or y,
    lambda items, y: y + items.pop() if items else y,
    lambda items, y: y - first(items) if items else y,
    lambda items, y: y + items[0] * items[-1] if len(items) > 1 else y,
    lambda items, y: y + sum(items) / (1 + len(items)),
    lambda items, y: y + sum(list(items)[-3:]) - sum(list(items)[1:4]),
    in_front,
    rotated,
    overwritten,
]
CONDITIONS = [lambda i, y, n: True] * 3 + [lambda i, y, n: y > 0, lambda i, y, n: i % 3 == 0, lambda i, y, n: n > 19]


def random_program(seed):
    rng = random.Random(seed)
    size, limit, inner = rng.choice([0, 2, 18, 30]), rng.choice([None, 1, 5, 18, 25]), rng.choice([1, 1, 9])
    is_list = rng.random() < 0.4
    steps = [(rng.choice(CONDITIONS), rng.choice(STEPS)) for _ in range(rng.randint(1, 4))]

    def f(x):
        items, y = [0.1 * k for k in range(size)], x[0]
        items = items if is_list else collections.deque(items, limit)
        for i in range(40):
            for _ in range(inner):
                for condition, step in steps:
                    if condition(i, y, len(items)):
                        y = step(items, y)
                    y = np.sin(0.12 * y + i * x[1])  # a larger factor gives chaos, which no two orders of sums share
        weighted = 0.0
        for k, item in enumerate(items):
            weighted += item * np.cos(k)
        return y + weighted

    return f


def check_program(seed):
    f = random_program(seed)
    assert_same(recorded(f)(X), f(X), rtol=1e-9)


@pytest.mark.parametrize("seed", range(8))
def test_some_random_queues(seed):
    check_program(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8, int(os.environ.get("FLATGRAD_PROGRAMS", "2000")) // 5))
def test_random_queues(seed):
    check_program(seed)
    f = random_program(seed)
    if seed % 8 == 0:
        assert_same(fg.jit(fg.grad(f))(X), fg.grad(f)(X), rtol=1e-8, atol=1e-10)


def test_a_length_without_a_bound_is_specialised_by_its_power_of_two():
    def f(x):
        terms = np.zeros(int(x) + 2)
        for k in range(len(terms)):
            terms[k] = (x / 200) ** k
        return terms.sum()

    jitted = fg.jit(f, strict=True)
    for x in (4.5, 20.5, 61.5, 62.5, 63.5, 100.5):
        assert jitted(x) == pytest.approx(f(x))
    assert jitted.compilations == 2


@pytest.mark.parametrize("limit", [None, 5, 25])
def test_a_list_made_of_a_deque_has_no_limit_and_leaves_it_alone(limit):
    def f(x):
        window, y = collections.deque([0.1 * k for k in range(18)], limit), x[0]
        for i in range(60):
            if y > -0.5:
                window.append(y)
            longer = list(window)
            longer.append(x[1])
            longer.append(2 * y)
            y = np.sin(0.01 * sum(longer) + 0.1 * longer[0] * longer[-2] + 0.1 * window[-1] + i * x[1])
        return y + len(window)

    assert_same(fg.jit(fg.value_and_grad(f))(X), fg.value_and_grad(f)(X), rtol=1e-9)
