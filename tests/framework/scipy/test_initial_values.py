"""solve_ivp and odeint as their users call them, against SciPy's own results and their differences."""

import numpy as np
import pytest
from scipy.integrate import odeint, solve_ivp

import flatgrad as fg

TIGHT, TIMES, X = {"rtol": 1e-8, "atol": 1e-10}, np.linspace(0, 2, 5), np.array([1.2, 0.7])


def swing(t, y, k):
    return [y[1], -k * np.sin(y[0])]


def on_a_grid(x, method="RK45"):
    return solve_ivp(swing, (0, 2), [x[0], 0], method, TIMES, args=(x[1],), jac=None, **TIGHT).y.ravel()


def at_its_own_steps(x):
    solution = solve_ivp(lambda t, y: swing(t, y, x[1]), (0, 2 * x[0]), [1, 0], **TIGHT)
    assert solution.success
    return np.array([*solution.y[:, -1], solution.t[-1], solution.y[0].max(), solution.y[0, 0]])


def dense(x):
    solution = solve_ivp(lambda t, y: 1j * x[0] * y, (2, 0), [1j], dense_output=True, vectorized=True, **TIGHT)
    return np.concatenate([solution.sol(x[1]), solution.sol(TIMES)[0]]).real


def with_events(x, t_eval=None):
    def bottom(t, y, k):
        return y[0]

    def turn(t, y, k):
        return y[1] - 0.1

    turn.terminal, turn.direction = True, -1
    solution = solve_ivp(swing, (0, 20), [x[0], 0], t_eval=t_eval, events=[bottom, turn], args=(x[1],), **TIGHT)
    times, states = solution.t_events, solution.y_events
    counts = [len(times[0]), len(times[1]), solution.status]
    return np.array([times[0][1], states[0][0, 1], times[1][0], solution.t[-1], solution.y[0, -1], *counts])


def with_odeint(x):
    stiff = odeint(lambda y, t, k: 1e4 * (np.cos(k * t) - y), x[0], TIMES, (x[1],))
    return np.concatenate([stiff, odeint(swing, [x[0], 0], -TIMES, args=(x[1],), tfirst=True, hmax=0.5)], axis=None)


def plain(f):
    return f


CASES = {
    "RK45": on_a_grid,
    "DOP853": lambda x: on_a_grid(x, "DOP853"),
    "Radau": lambda x: on_a_grid(x, "Radau"),
    "steps": at_its_own_steps,
    "dense": dense,
    "events": with_events,
    "events and t_eval": lambda x: with_events(x, np.arange(20.0)),
    "odeint": with_odeint,
}
QUICK = {("RK45", plain), ("DOP853", plain), ("steps", fg.jit), ("dense", plain), ("events", plain), ("odeint", fg.jit)}


@pytest.mark.filterwarnings("ignore:The following arguments have no effect")
@pytest.mark.parametrize(
    ("case", "transform"),
    [pytest.param(c, t, marks=[] if (c, t) in QUICK else [pytest.mark.slow]) for c in CASES for t in (plain, fg.jit)],
)
@pytest.mark.sampled
def test_values_and_gradients(case, transform):
    f = CASES[case]
    weights = np.cos(np.arange(len(expected := f(X))))
    gradient, found = transform(fg.grad(lambda x: ((y := f(x)) @ weights, y), has_aux=True))(X)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    differences = [(f(X + step) - f(X - step)) @ weights / 2e-3 for step in 1e-3 * np.eye(2)]
    np.testing.assert_allclose(gradient, differences, rtol=1e-4, atol=1e-4)


def test_what_is_not_covered_is_named():
    def twice(t, y):
        return y[0] - 0.5

    twice.terminal = 2
    with pytest.raises(fg.TraceError, match="terminal is 2"):
        fg.grad(lambda k: solve_ivp(lambda t, y: -k * y, (0, 1), [1], events=twice).y[0, -1])(1.0)
    with pytest.raises(fg.TraceError, match="full_output"):
        fg.grad(lambda k: odeint(lambda y, t: -y, k, TIMES, full_output=True)[0].sum())(1.0)


@pytest.mark.parametrize("terminal", [True, False])
@pytest.mark.parametrize("direction", [-1, 0, 1])
def test_an_event_at_the_start_fires_as_in_scipy(terminal, direction):
    def height(t, y):
        return y[0]

    def flight(speed):
        found = solve_ivp(lambda t, y: [y[1], -1.0], (0, 3), [0.0, speed], events=height)
        return found.t[-1], found.t_events[0], 1.0 * found.status

    height.terminal, height.direction = terminal, direction
    for found, expected in zip(fg.jvp(flight, (1.0,), (1.0,))[0], flight(1.0), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-9, strict=True)
