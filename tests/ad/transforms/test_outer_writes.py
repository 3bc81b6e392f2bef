"""A jitted function writes and prints on every call, and no transform leaves a traced value behind."""

import gc
import tracemalloc
import warnings

import numpy as np
import pytest
from ways import filled

import flatgrad as fg

plain_and_jitted = pytest.mark.parametrize("way", [lambda f: f, fg.jit], ids=["plain", "jit"])


def test_an_argument_is_written_in_place():
    @fg.jit
    def step(u, dt):
        u[1:] += dt * u[:-1]

    u = np.ones(3)
    step(u, 1.0)
    step(u, 1.0)
    assert u.tolist() == [1, 3, 4]


def test_an_argument_is_written_under_a_gradient():
    @fg.jit
    def scale(u, a):
        u *= a

    def f(a):
        u = np.ones(3) * a
        scale(u, a)
        return u.sum()

    assert fg.grad(f)(2.0) == 12


@plain_and_jitted
def test_an_argument_of_grad_goes_in_by_value(way):
    def f(u):
        u *= u
        return u.sum()

    u = np.full(2, 3.0)
    assert way(fg.grad(f))(u).tolist() == [6, 6]
    assert u.tolist() == [3, 3]


def test_arguments_that_overlap():
    def f(left, right):
        left *= 3
        return right.sum()

    row = np.ones(5)
    with warnings.catch_warnings(action="ignore", category=fg.FallbackWarning):
        assert fg.jit(f)(row[:3], row[1:]) == 8
    assert row.tolist() == [3, 3, 3, 1, 1]


def test_a_method_updates_its_object():
    class Decay:
        def __init__(self):
            self.amounts, self.steps, self.history = np.ones(2), 0, []

        def step(self, rate):
            self.amounts = rate * self.amounts
            self.steps += 1
            self.history.append(self.amounts.sum())

    model = Decay()
    step = fg.jit(model.step)
    for _ in range(20):
        step(0.5)
    assert (type(model.amounts), type(model.steps), model.steps) == (np.ndarray, int, 20)
    np.testing.assert_allclose(model.history, 2 * 0.5 ** np.arange(1, 21))
    assert step.compilations <= 3


@plain_and_jitted
def test_a_buffer_keeps_what_python_would_leave(way):
    def put(x, where):
        slots[where] = x
        return slots.sum()

    slots, both = np.zeros(3), way(fg.value_and_grad(put))
    assert [both(2.0, 0), both(5.0, 1)] == [(2, 1), (7, 1)]
    assert slots.tolist() == [2, 5, 0]


def test_a_write_before_an_exception_leaves_a_plain_value():
    def f(a):
        weights["w"] = weights["w"] * a
        raise ValueError("midway")

    weights = {"w": np.ones(3)}
    with pytest.raises(ValueError, match="midway"):
        fg.grad(f)(2.0)
    assert type(weights["w"]) is np.ndarray
    assert weights["w"].tolist() == [2, 2, 2]


def test_every_call_prints(capsys):
    f = fg.jit(lambda x: print("step") or x)
    assert [f(1.0), f(2.0)] == [1, 2]
    assert capsys.readouterr().out == "step\n" * 2


def test_a_miss_repeats_no_effect(capsys):
    @fg.jit
    def f(x, calls):
        print("call")
        calls += 1
        return len({1.0, float(x)})

    calls = np.zeros(1)
    with warnings.catch_warnings(action="ignore", category=fg.FallbackWarning):
        assert [f(x, calls) for x in (1.0, 2.0, 1.0)] == [1, 2, 1]
    assert calls[0] == 3
    assert capsys.readouterr().out == "call\n" * 3


def test_grad_frees_the_arrays_that_took_traced_values():
    slope, x = fg.grad(lambda x: (filled(np.sin(x)) ** 2).sum()), np.ones(100_000)
    slope(x)
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(10):
            slope(x)
        assert tracemalloc.get_traced_memory()[0] < 3 * x.nbytes
    finally:
        tracemalloc.stop()
        gc.enable()
