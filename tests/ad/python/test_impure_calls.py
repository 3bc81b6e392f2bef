"""A call with an effect is not taken for pure by a compiled loop or branch."""

import operator
import random
import sys
import threading
import types

import numpy as np
import pytest
from as_written import recorded
from scipy.stats import qmc
from ways import LOW, traces

import flatgrad as fg


def test_a_scipy_sampler_gives_a_new_point_on_every_trip():
    def f(x):
        engine = qmc.Halton(2, scramble=False)
        return sum(np.exp(-engine.random(1)[0] @ x) for _ in range(100))

    traces(f)


def test_an_unseeded_generator_made_in_a_loop_does_not_repeat():
    draws = recorded(lambda x: np.array([x[0] + np.random.default_rng().normal() for _ in range(100)]))(LOW)
    assert len(set(draws)) == 100


def test_a_dict_with_its_keys_as_attributes():
    class AttrDict(dict):
        __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__

    def f(x):
        config = AttrDict(gain=1.0)
        if x[0] > 0.5:
            config.gain = 2.0
        return config.gain * x[1]

    traces(f)


def test_an_effect_behind_a_pure_library_call():
    class Clock:
        t = 0.0

        def tick(self):
            self.t += 0.1
            return self.t

    def f(x):
        clock, tick = Clock(), operator.methodcaller("tick")
        return sum(x[0] * tick(clock) for _ in range(100))

    traces(f)


def test_draws_of_several_types():
    def f(x):
        r = random.Random(1)
        return sum(x[0] * r.choice([1, 2.5]) for _ in range(100))

    traces(f)


def test_a_generator_sees_the_array_of_each_trip():
    def f(x):
        rng, rate, s = np.random.default_rng(0), np.ones(2), 0.0
        for _ in range(100):
            rate *= 1.02
            s += rng.poisson(rate) @ x
        return s

    traces(f)


def test_out_given_by_position():
    turn = np.array([[0.99, 0.1], [-0.1, 0.99]])

    def f(x):
        v, total = np.array([1.0, 0.0]), 0.0
        for _ in range(400):
            np.dot(turn, v.copy(), v)
            total += x[0] * v[0]
        return total

    traces(f)


def test_the_appends_of_another_thread_survive():
    log, count, stop = [], [0], threading.Event()

    def f(a):
        for i in range(500):
            a = a + i
            log.append(i)
        return a

    def other():
        while not stop.wait(1e-4):
            log.append("other")
            count[0] += 1

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    (thread := threading.Thread(target=other)).start()
    try:
        found = [fg.jit(f)(1.0) for _ in range(5)]
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert log.count("other") == count[0] > 0
    assert found == [f(1.0)] * 5


def test_a_second_transform_after_an_attribute_was_set_in_a_loop():
    log = types.SimpleNamespace()

    def f(x):
        s = 0.0
        for i in range(100):
            log.last = np.sin(x[0] * i)
            s += log.last
        return s + log.last

    expected = f(LOW)
    fg.grad(f)(LOW)
    assert fg.jit(f)(LOW) == pytest.approx(expected, rel=1e-9)
