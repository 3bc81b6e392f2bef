"""Accuracy: measured orders, and hard problems against SciPy."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import flatgrad as fg
from flatgrad import ode

SOLVERS = [ode.Tsit5(), ode.RK4(), ode.Rodas4(), ode.Dop853()]


def options(solver, tolerance=1e-8):
    if isinstance(solver, ode.RK4):
        return {"solver": solver, "dt0": 2 * tolerance**0.25}
    return {"solver": solver, "rtol": tolerance, "atol": tolerance}


def riccati(t, u, p):
    return -np.cos(t) * u**2


def riccati_solution(t):
    return 1 / (2 + np.sin(t))


@pytest.mark.parametrize("solver", SOLVERS, ids=str)
def test_order(solver):
    loose = {} if isinstance(solver, ode.RK4) else {"rtol": 1, "atol": 1}

    def error(h):
        solution = ode.solve(riccati, 0.5, (0, 4), solver=solver, dt0=h, dtmax=h, saveat=[1, 2, 3, 4], **loose)
        assert solution.stats == {"accepted": round(4 / h), "rejected": 0, "events": 0}
        return np.max(np.abs(solution.u - riccati_solution(solution.t)))

    h = 1 / 4 if solver.order > 5 else 1 / 32  # above the rounding errors
    assert np.log2(error(h) / error(h / 2)) == pytest.approx(solver.order, abs=0.3)


@pytest.mark.parametrize(("solver", "order"), list(zip(SOLVERS[:3], [4, 3, 3], strict=True)), ids=str)
def test_order_of_dense_output(solver, order):
    loose = {} if isinstance(solver, ode.RK4) else {"rtol": 1, "atol": 1}

    def local_error(h):
        times = 1 + h * np.array([0.3, 0.5, 0.8])
        solution = ode.solve(riccati, riccati_solution(1), (1, 1 + h), solver=solver, dt0=h, saveat=times, **loose)
        return np.max(np.abs(solution.u - riccati_solution(times)))

    assert np.log2(local_error(1 / 32) / local_error(1 / 64)) == pytest.approx(order + 1, abs=0.3)


def test_dense_output_of_order_7():
    """On the Riccati equation it reaches the rounding errors before its order shows, so there SciPy's is the oracle."""
    fractions, options = np.array([0.3, 0.5, 0.8]), {"solver": ode.Dop853(), "rtol": 1, "atol": 1}

    def rows(f, h):
        return ode.solve(f, 0.5, (0, h), dt0=h, saveat=h * fractions, **options).u

    errors = [np.max(np.abs(rows(lambda t, u, p: u, h) - np.exp(h * fractions) / 2)) for h in (1 / 2, 1 / 4)]
    assert np.log2(errors[0] / errors[1]) == pytest.approx(8, abs=0.3)
    theirs = solve_ivp(riccati, (0, 1), [0.5], "DOP853", fractions, args=(None,), first_step=1, rtol=1, atol=1)
    np.testing.assert_allclose(rows(riccati, 1), theirs.y[0], rtol=1e-13)


def test_arenstorf_orbit_matches_scipy():
    def f(t, u, mu):
        x, y, vx, vy = u
        earth, moon = ((x + mu) ** 2 + y**2) ** 1.5, ((x - 1 + mu) ** 2 + y**2) ** 1.5
        ax = x + 2 * vy - (1 - mu) * (x + mu) / earth - mu * (x - 1 + mu) / moon
        return np.array([vx, vy, ax, y - 2 * vx - (1 - mu) * y / earth - mu * y / moon])

    mu, u0, period = 0.012277471, np.array([0.994, 0, 0, -2.00158510637908252]), 17.0652165601579626
    times = np.linspace(0, period, 50)
    expected = solve_ivp(f, (0, period), u0, "DOP853", times, args=(mu,), rtol=1e-13, atol=1e-13).y.T
    found = fg.jit(lambda u0: ode.solve(f, u0, (0, period), mu, saveat=times, rtol=1e-11, atol=1e-11))(u0)
    np.testing.assert_allclose(found.u, expected, atol=1e-6)
    np.testing.assert_allclose(found.u_end, u0, atol=1e-6)


def test_stiff_van_der_pol_matches_scipy():
    def f(t, u, mu):
        return np.array([u[1], mu * (1 - u[0] ** 2) * u[1] - u[0]])

    times = np.linspace(0, 2000, 9)
    expected = solve_ivp(f, (0, 2000), [2, 0], "LSODA", times, args=(1e3,), rtol=1e-11, atol=1e-12).y.T
    options = {"solver": ode.Rodas4(), "saveat": times, "rtol": 1e-6, "atol": 1e-9}
    found = fg.jit(lambda mu: ode.solve(f, [2, 0], (0, 2000), mu, **options))(1e3)
    np.testing.assert_allclose(found.u, expected, rtol=1e-4)
    assert found.stats["accepted"] < 1500


@pytest.mark.parametrize("solver", SOLVERS, ids=str)
def test_backward_time(solver):
    times = np.array([1.0, 0.25, 0.25, -1.0])
    solution = ode.solve(riccati, riccati_solution(1), (1, -1), saveat=times, **options(solver))
    np.testing.assert_allclose(solution.u, riccati_solution(times), rtol=1e-6)
    assert solution.t_end == -1
    np.testing.assert_array_equal(solution.t, times)


@pytest.mark.parametrize("solver", SOLVERS, ids=str)
def test_complex_matrix_state(solver):
    hamiltonian = np.array([[1, 0.5j], [-0.5j, -1]])
    solution = ode.solve(lambda t, u, h: -1j * h @ u, np.eye(2, dtype=complex), (0, 1), hamiltonian, **options(solver))
    np.testing.assert_allclose(solution.u, [expm(-1j * hamiltonian)], atol=1e-6)


def test_a_stiff_solve_needs_no_holomorphic_f():
    solution = ode.solve(lambda t, z, p: -1e4 * z.real - 1j * z.imag, 1 + 1j, (0, 1), solver=ode.Rodas4())
    np.testing.assert_allclose(solution.u_end, 1j / np.e, atol=1e-4)
    assert solution.stats["accepted"] < 100


def test_tolerance_per_component():
    def steps(atol):
        return ode.solve(lambda t, u, p: [-u[0], np.cos(30 * t)], [1, 0], (0, 2), rtol=0, atol=atol).stats["accepted"]

    assert 5 * steps([1e-6, 1e3]) < steps([1e3, 1e-6])


def test_dtmax_finds_a_pulse_that_long_steps_skip():
    solution = ode.solve(lambda t, u, p: np.exp(-((t - 70) ** 2)), 0.0, (0, 100), dtmax=1, rtol=1e-6)
    assert solution.u_end == pytest.approx(np.sqrt(np.pi), rel=1e-5)


def test_steps_start_at_a_large_time():
    solution = ode.solve(lambda t, u, p: 1 - u, 0.0, (1.7e12, 1.7e12 + 5))
    assert solution.u_end == pytest.approx(1 - np.exp(-5), rel=1e-3)
