"""Transforms of a jitted function run compiled, are cached, and still follow what it closes over."""

import gc
import types
import weakref

import numpy as np
import pytest
from oracles import assert_same

import flatgrad as fg
from flatgrad.ad.primitives.elementwise import TABLE

X = np.array([0.3, -0.7, 1.1])
FORMS = {
    "grad": lambda f: fg.grad(f)(X, 2),
    "vmap of grad": lambda f: fg.vmap(fg.grad(f), (0, None))(np.stack([X, 2 * X]), 2),
    "hessian": lambda f: fg.hessian(f)(X, 2),
    "a number": lambda f: fg.value_and_grad(f)(0.5, 2),
    "jvp": lambda f: fg.jvp(lambda x: f(x, 2), (X,), (X,)),
    "inside grad": lambda f: fg.grad(lambda x: f(x, 2) * f(2 * x, 3))(X),
    "inside vmap": lambda f: fg.vmap(lambda x: f(x, 2) + 1)(np.stack([X, 2 * X])),
    "inside hessian": lambda f: fg.hessian(lambda x: f(x, 2) ** 2)(X),
}


@pytest.mark.parametrize("form", FORMS)
def test_later_calls_trace_nothing_and_interpret_nothing(form, monkeypatch):
    traces = []

    def f(x, n):
        fg.constant(traces.append)(n)
        return np.sum(np.sinh(x) ** len(range(n)))

    expected, jitted = FORMS[form](f), fg.jit(f, static_argnames="n")
    for _ in range(2):
        assert_same(FORMS[form](jitted), expected)
    count = len(traces)
    monkeypatch.setattr(TABLE["sinh"], "evaluate", None)
    assert_same(FORMS[form](jitted), expected)
    assert len(traces) == count


settings = types.ModuleType("settings")


class Holder:
    scale = 1.0


def holders():
    box, array = {}, np.ones(1)
    yield (lambda: box["scale"]), lambda value: box.update(scale=value)
    yield (lambda: settings.scale), lambda value: setattr(settings, "scale", value)
    yield (lambda: Holder.scale), lambda value: setattr(Holder, "scale", value)

    def write(value):
        array[0] = value

    yield (lambda: array[0]), write


@pytest.mark.parametrize(("read", "write"), list(holders()))
def test_edits_and_traced_values_in_the_surroundings_are_seen(read, write):
    f = fg.jit(lambda x: read() * x**2)
    for scale in (1.0, 1.0, 2.0, 2.0, 2.0):
        write(scale)
        assert fg.grad(f)(3.0) == fg.grad(lambda x: f(x))(3.0) == 6 * scale

    def through_the_surroundings(x):
        write(x)
        return f(x)

    assert fg.grad(through_the_surroundings)(3.0) == 27


def test_an_edit_to_a_static_object_is_seen():
    f, holder = fg.jit(lambda x, own: own.scale * x), Holder()
    for holder.scale in (1.0, 1.0, 2.0):
        assert fg.grad(f)(1.0, holder) == fg.grad(lambda x: f(x, holder))(1.0) == holder.scale


def test_effects_happen_once_a_call(capsys):
    @fg.jit
    def f(x):
        fg.debug.print("{}", x)
        return x**2

    assert [fg.grad(lambda x: f(x))(x) for x in (1.0, 2.0, 3.0)] == [2, 4, 6]
    assert capsys.readouterr().out.split() == ["1.0", "2.0", "3.0"]


def test_the_code_goes_with_the_function():
    f = fg.jit(lambda x: np.sin(x))
    for _ in range(2):
        fg.grad(lambda x, f=f: f(x))(1.0)
    (graph,) = [weakref.ref(own.compiled.closure.graph) for variants in f._entries.values() for own in variants.found]
    del f
    gc.collect()
    assert graph() is None
