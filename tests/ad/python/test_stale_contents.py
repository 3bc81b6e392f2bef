"""Code without hooks reads the current contents of an array that has taken traced values, or there is an error."""

import copy
import ctypes

import numpy as np
import scipy.interpolate
from ways import LOW, compiles, differentiates, filled, has_no_gradient

import flatgrad as fg


def test_the_argument_of_a_generator():
    differentiates(lambda x: np.random.default_rng(0).normal(filled(x), 0.1).sum())


def test_the_closures_of_piecewise():
    def f(x):
        c, t = filled(x), np.linspace(0, 1, 7)
        return np.piecewise(t, [t < 0.5], [lambda t: c[0] * t, lambda t: c[1] * t]).sum() + x[0]

    differentiates(f)


def test_the_coefficients_of_a_librarys_object():
    def f(x):
        spline = scipy.interpolate.BSpline([0, 0, 1, 1.0], np.zeros(2), 1)
        spline.c[:] = x
        return spline(0.25) + x[0]

    has_no_gradient(f, "calls BSpline.__call__, which could reach")


def test_an_object_that_converts_itself_to_an_array():
    class Field:
        def __init__(self, x):
            self.data = filled(x)

        def __array__(self, dtype=None, copy=None):
            return self.data

    differentiates(lambda x: np.sum(x * Field(x)))


def test_a_descriptor():
    class Component:
        def __get__(self, state, cls=None):
            return state.y[0]

    class State:
        first = Component()

        def __init__(self, x):
            self.y = filled(x)

    differentiates(lambda x: State(x).first + x[1])


def test_a_deep_copy_of_slots():
    class State:
        __slots__ = ("u",)

    def f(x):
        state = State()
        state.u = filled(x)
        return copy.deepcopy(state).u.sum() + x[0]

    differentiates(f)


def test_nested_unpacking_beside_a_star():
    def f(x):
        path = np.zeros((3, 2))
        path[-1] = x
        *_, (a, b) = path
        return a * b + x[0]

    differentiates(f)


def test_writes_through_nditer():
    def f(x):
        a = np.ones(3)
        for v in np.nditer(a, op_flags=["readwrite"]):
            v[...] = v * x[0]
        return a.sum() + x[1]

    has_no_gradient(f, "converts a traced value to a plain array")


def test_a_custom_rule_around_c():
    @fg.custom_vjp
    def same(x):
        given, out = np.ascontiguousarray(x), np.empty(len(x))
        ctypes.memmove(out.ctypes.data, given.ctypes.data, out.nbytes)
        return out

    same.defvjp(lambda x: (same(x), None), lambda _, g: (g,))
    for slope in (fg.grad(lambda x: (same(x) ** 2).sum()), fg.jit(fg.grad(lambda x: (same(x) ** 2).sum()))):
        np.testing.assert_array_equal(slope(LOW), 2 * LOW)
    compiles(same)


def test_the_first_matrix_power_is_the_matrix_itself():
    def f(x):
        A = np.outer(x, x)
        P = np.linalg.matrix_power(A, 1)
        P *= 2
        return A.sum()

    differentiates(f)
