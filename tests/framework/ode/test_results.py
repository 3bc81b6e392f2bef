"""Dense output and steady states."""

import numpy as np
import pytest

import flatgrad as fg
from flatgrad import ode

MODES = pytest.mark.parametrize(
    "transform", [lambda f: f, pytest.param(fg.jit, marks=pytest.mark.slow)], ids=["plain", "jit"]
)


def decay(t, u, k):
    return -k * u


@pytest.mark.parametrize("solver", [ode.Tsit5(), ode.Dop853(), ode.Rodas4()], ids=str)
def test_a_call_gives_what_saveat_would(solver):
    times, dose = np.array([2, 1.5, 1, 0.3, 0]), ode.PresetTimeCallback([1], lambda t, u, k: u + 1)
    solution = ode.solve(decay, [1, 2], (2, 0), 0.5, saveat=times, callbacks=dose, dense=True, solver=solver)
    np.testing.assert_allclose(solution(times[::-1]), solution.u[::-1], rtol=1e-14)
    assert (solution(1.0).shape, solution(np.ones((3, 4))).shape) == ((2,), (3, 4, 2))


@MODES
def test_derivatives_by_the_parameters_and_by_the_times(transform):
    def solved(x):
        solution = ode.solve(lambda t, u, k: {"a": -k * u["a"]}, {"a": 1.0}, (0, 2), x[0], dense=64, rtol=1e-8)
        return solution(x[1:])["a"].prod()

    def derivatives(f):
        return lambda x: (fg.grad(f)(x), fg.jvp(fg.grad(f), (x,), (x,))[1])

    x = np.array([0.5, 1.7, 0.2])
    expected = derivatives(lambda x: np.exp(-x[0] * x[1:].sum()))(x)
    np.testing.assert_allclose(transform(derivatives(solved))(x), expected, atol=1e-3)
    np.testing.assert_allclose(fg.grad(solved)(x), expected[0], atol=1e-5)


def test_a_solution_leaves_jit_and_vmap_and_drives_another_solve():
    solutions = fg.jit(fg.vmap(lambda k: ode.solve(decay, 1.0, (0, 1), k, dense=True, rtol=1e-6)))(np.array([1.0, 2.0]))
    with pytest.raises(ValueError, match="batch of solutions"):
        solutions(0.5)
    integrals = fg.vmap(lambda one: ode.solve(lambda t, u, p: one(t), 0.0, (0, 1), rtol=1e-6).u_end)(solutions)
    np.testing.assert_allclose(integrals, (1 - np.exp([-1, -2])) / [1, 2], rtol=1e-5)


def test_times_that_were_not_reached():
    floor = ode.ContinuousCallback(lambda t, u, k: u - 0.5, terminate=True)
    solution = ode.solve(decay, 1.0, (0, 2), 1.0, callbacks=floor, dense=True)
    np.testing.assert_allclose(solution([solution.t_end, 1]), [0.5, np.nan])
    with pytest.raises(ValueError, match=r"called at 3.0, which is outside its span \(0.0, 2.0\)"):
        solution(3)


def test_refusals():
    with pytest.raises(ode.SolveError, match=r"dense output is full.*dense="):
        ode.solve(decay, 1.0, (0, 1), 1.0, dtmax=0.1, dense=5)
    with pytest.raises(TypeError, match="dense=True"):
        ode.solve(decay, 1.0, (0, 1), 1.0)(0.5)
    with pytest.raises(ValueError, match="list them in saveat"):
        ode.solve(decay, 1.0, (0, 1), 1.0, dense=True, adjoint=ode.InterpolatingAdjoint())


@MODES
def test_a_steady_state(transform):
    def f(t, u, p):
        return {"prey": u["prey"] * (p[0] - u["hunters"]), "hunters": [u["hunters"][0] * (u["prey"][0] - p[1] ** 2)]}

    def product(p):
        rest = ode.steady_state(f, {"prey": [3], "hunters": [1]}, p)
        return rest["prey"][0] * rest["hunters"][0]

    np.testing.assert_allclose(transform(fg.hessian(product))(np.array([1.5, 2.0])), [[0, 4], [4, 3]], atol=1e-9)


def test_no_steady_state():
    with pytest.raises(fg.ConvergenceError):
        ode.steady_state(lambda t, u, p: 1 + u**2, 0.5)
    assert not ode.steady_state(lambda t, u, p: 1 + u**2, 0.5, throw=False)[1]
