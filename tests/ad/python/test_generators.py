"""A generator that a loop or a fold consumes is compiled with it."""

import numpy as np
import pytest
from ways import LOW, compiles, differentiates, falls_back

import flatgrad as fg


def iterates(y, n, step=0.1):
    for _ in range(n):
        y = np.sin(y) + step
        yield y


def endless(y):
    while True:
        y = 1.1 * y
        yield y


def above(limit, items):
    for y in items:
        if y > limit:
            yield y


def twice(y):
    yield y
    yield from iterates(y, 300)
    yield from iterates(2 * y, 300)


def in_one_buffer(x):
    buffer = x.copy()
    for _ in range(300):
        buffer *= 0.99
        yield buffer


def looped(x):
    total, last = 0.0, None
    for y in iterates(x[0], 300):
        square = y * y
        if y < 0.5:
            continue
        total, last = total + square, y
    return total + last


def left_early(x):
    count = 0
    for y in endless(x[0]):
        count += 1
        if y > 1e6:
            break
    return y / count


def with_else(x):
    for y in iterates(x[0], 300, x[1]):
        if y > 1.5:
            break
    else:
        y = -y
    return y


def first_above(x):
    for y in endless(x[0]):
        if y > 1e6:
            return y
    return 0.0


def shares_a_variable(x):
    scale = 1.0

    def scaled():
        for k in range(300):
            yield scale * x[0] + 1 / (k + 1)

    for y in scaled():
        scale = np.cos(y)
    return scale


CONSUMERS = {
    "sum": lambda x: sum(iterates(x[0], 3000)),
    "max": lambda x: max(iterates(x[0], 300, -0.1)),
    "list": lambda x: np.array(list(iterates(x, 300, step=x[1]))).sum(),
    "comprehension": lambda x: sum([y * y for y in iterates(x[0], 300)]),
    "pipeline": lambda x: sum(above(0.6, iterates(x[0], 300))),
    "yield from": lambda x: sum(twice(x[0])),
    "one buffer": lambda x: sum(in_one_buffer(x))[1],
    "for": looped,
    "break": left_early,
    "return": first_above,
    "else": with_else,
    "a shared variable": shares_a_variable,
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", CONSUMERS)
def test_a_generator_is_compiled_with_its_consumer(name):
    jitted = compiles(CONSUMERS[name])
    assert jitted.compilations == 1
    assert "unrolled 29" not in (told := str(jitted.explain(LOW))) and "compiled once" in told
    differentiates(CONSUMERS[name])


def test_a_consumed_generator_is_empty():
    def f(x):
        items = iterates(x[0], 30)
        return sum(items) + 100 * sum(items)

    compiles(f)


def test_a_generator_that_has_started_or_guards_its_yield_runs_as_it_is():
    def guarded(y, log):
        try:
            yield y
            yield 2 * y
        finally:
            log.append(y)

    def f(x):
        items, log = iterates(x[0], 5), []
        return next(items) + sum(items) + sum(guarded(x[1], log)) + log[0]

    compiles(f)


def test_going_on_after_a_break_is_left_to_python():
    def f(x):
        items = iterates(x[0], 30)
        for y in items:
            if y > 0.5:
                break
        return sum(items)

    falls_back(f, LOW, match="left early")


def test_an_assignment_in_a_condition():
    def f(x):
        y, n = x[0], 0
        while (n := n + 1) < 5000 and y < 0.9:
            y = y + 1e-3 * np.sin(y)
        return y * n

    assert compiles(f).compilations == 1


def test_a_scan_that_draws_is_compiled_once():
    def f(x, rng):
        return fg.scan(lambda y, _: (y + rng.normal(), y * y), x, None, 300)[1].sum()

    jitted = fg.jit(f, strict=True)
    assert jitted(LOW, np.random.default_rng(0)) == pytest.approx(f(LOW, np.random.default_rng(0)))
    assert "compiled once" in str(jitted.explain(LOW, np.random.default_rng(0)))
