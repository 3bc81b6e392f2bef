"""A derivative across a jump in f is right or an error, whatever the number and the place of the switches."""

import numpy as np
import pytest

import flatgrad as fg
from flatgrad import layers, ode

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

TIGHT = {"rtol": 1e-8, "atol": 1e-10}
INTERPOLATING = ode.InterpolatingAdjoint()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def end(f, u0, t1, **options):
    return ode.solve(f, u0, (0, t1), **{**TIGHT, **options}).u_end


def forward(f):
    return lambda x: fg.jvp(f, (x,), (1.0,))[1]


WAYS = {
    "grad": fg.grad,
    "jvp": forward,
    "interpolating": lambda f: fg.grad(lambda x: f(x, adjoint=INTERPOLATING)),
    "Rodas4": lambda f: fg.grad(lambda x: f(x, solver=ode.Rodas4())),
    "jit": lambda f: fg.jit(fg.grad(f)),
    "of jit": lambda f: fg.grad(fg.jit(f)),
    "vmap": lambda f: lambda x: fg.jit(fg.grad(lambda xs: fg.vmap(f)(xs).sum()))(np.array([x, x]))[1],
}
EVERY_WAY = pytest.mark.parametrize("way", ["grad", "jvp", *map(slow, list(WAYS)[2:])])


def thresholds(level, n=129, **options):
    return end(lambda t, u, p: np.where(u < level, 2.0, 1.0), np.linspace(0, 0.5, n), 2, **options).mean()


def doses(first, **options):
    def f(t, u, p):
        inflow = 0.0
        for k in range(30):
            if t > first + k:
                inflow += 1.0
        return inflow - u

    return end(f, 0.0, 2.2, **options)


def moving_knot(when, **options):
    return end(lambda t, u, p: np.interp(t, np.array([-5, when, when, 5]), [0, 0, 1, 1]), 0.0, 2, **options)


def friction(mu, **options):
    return end(lambda t, u, p: [u[1], -mu * np.sign(u[1])], [0.0, 1.0], 2, **options)[0]


@pytest.mark.sampled
@EVERY_WAY
@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        slow(thresholds, 1.0, 0.5),
        (doses, 0.5, -np.exp(-1.7) - np.exp(-0.7)),
        (moving_knot, 1.0, -1),
        (friction, 1.0, -0.5),
    ],
)
def test_every_way_to_differentiate(f, x, expected, way):
    assert WAYS[way](f)(x) == pytest.approx(expected, rel=1e-5)


def test_many_thresholds():
    assert forward(thresholds)(1.0) == pytest.approx(0.5)


@pytest.mark.slow
def test_thousands_of_thresholds():
    assert fg.jit(fg.grad(lambda level: thresholds(level, 2000)))(1.0) == pytest.approx(0.5)


def test_a_solve_that_is_not_differentiated_leaves_many_thresholds_to_step_control():
    solution = ode.solve(lambda t, u, p: np.where(u < 1, 2.0, 1.0), np.linspace(0, 0.5, 10_000), (0, 2))
    assert solution.u_end.mean() == pytest.approx(2.625, rel=1e-2) and solution.stats["accepted"] < 100


@pytest.mark.slow
def test_narrow_pulses_in_a_large_state():
    def mean(start):
        return end(lambda t, u, p: np.where((u > start) & (u < 1.001), 5.0, 1.0), np.linspace(0, 0.5, 150), 2).mean()

    assert fg.grad(mean)(1.0) == pytest.approx(-0.8)


def test_a_limiter_needs_no_events():
    def minmod(a, b):
        return np.where(a * b > 0, np.where(abs(a) < abs(b), a, b), 0)

    def f(t, u, speed):
        edge = u + minmod(u - np.roll(u, 1), np.roll(u, -1) - u) / 2
        return speed * 160 * (np.roll(edge, 1) - edge)

    def moment(speed):
        solution = ode.solve(f, np.exp(-80 * (x - 0.5) ** 2), (0, 0.02), speed, rtol=1e-5)
        return solution.u_end @ np.sin(7 * x), solution

    x = np.arange(160) / 160
    slope, solution = fg.grad(moment, has_aux=True)(0.7)
    by_time = f(0, solution.u_end, 0.7) @ np.sin(7 * x)  # a higher speed is a later time
    assert slope == pytest.approx(by_time * 0.02 / 0.7, rel=1e-3)
    assert solution.stats["accepted"] < 100


def test_a_plain_solve_finds_a_pulse_that_an_effect_has_moved():
    pulse = {"start": 20.0}

    def affect(t, u, p):
        pulse["start"] = 5.0
        return u + 1

    def f(t, u, p):
        return 100.0 if pulse["start"] < t < pulse["start"] + 0.01 else 0.0

    assert ode.solve(f, 0.0, (0, 10), callbacks=ode.PresetTimeCallback([1.0], affect)).u_end == pytest.approx(2)


@pytest.mark.slow
def test_data_that_is_an_argument_may_have_a_step_in_one_call_only():
    def total(delay, knots):
        return end(lambda t, u, p: np.interp(t - delay, knots, [0, 0, 1, 1]), 0.0, 2)

    slope = fg.jit(fg.grad(total))
    assert slope(0.5, np.array([-5, 0, 1, 5.0])) == pytest.approx(-1, rel=1e-5)
    assert slope(0.5, np.array([-5, 0, 0, 5.0])) == pytest.approx(-1, rel=1e-5)


@pytest.mark.parametrize(
    "condition",
    [
        lambda t, u, a: u - (5.0 if t < a else 0.1),
        lambda t, u, a: np.sign(u - a),
        lambda t, u, a: np.floor(u / a) - 0.5,
    ],
    ids=["a level that jumps", "sign", "floor"],
)
def test_a_condition_that_jumps_across_zero(condition):
    doubling = ode.ContinuousCallback(condition, lambda t, u, p: 2 * u)
    assert fg.grad(lambda a: end(lambda t, u, p: 1.0, 0.0, 2, p=a, callbacks=doubling))(0.7) == pytest.approx(1)


@pytest.mark.slow
def test_a_dense_solution_that_jumps_drives_another_solve():
    def total(when):
        dose = ode.PresetTimeCallback([when], lambda t, u, p: u + 1)
        first = ode.solve(lambda t, u, p: -u, 0.0, (0, 2), dense=True, callbacks=dose, rtol=1e-6)
        return end(lambda t, u, p: first(t), 0.0, 2, rtol=1e-6)

    assert fg.grad(total)(0.7) == pytest.approx(-np.exp(-1.3), rel=1e-4)


# Sliding modes


def pulled(mu):
    """At rest until the force has grown to mu."""
    return end(lambda t, u, p: [u[1], t - mu * np.sign(u[1])], [0.0, 0.0], 2)[0]


def thermostat(level):
    """The heat that is used, with a level that rises at t = 2."""

    def f(t, u, p):
        heat = 0.0 if u[0] > level + (0.5 if t > 2 else 0) else 2.0
        return [heat - u[0], heat]

    return end(f, [0.0, 0.0], 4)[1]


def thermostat_exactly(level):
    first, second = np.log(2 / (2 - level)), np.log((2 - level) / (1.5 - level))
    return 2 * (first + second) + level * (2 - first) + (level + 0.5) * (2 - second)


def kicked(mu):
    def f(t, u, p):
        return [u[1], -mu if u[1] > 0 else mu if u[1] < 0 else 0.0]

    return end(f, [0.0, 1.0], 4, callbacks=ode.PresetTimeCallback([2], lambda t, u, p: [u[0], u[1] - 0.5]))[0]


def on_a_circle(square):
    def f(t, u, p):
        return np.array([-u[1], u[0]]) + u * np.where(u @ u > square, -1.0, 1.0)

    return end(f, [0.5, 0.0], 3)[0]


SLIDING = [
    (friction, lambda mu: 0.5 / mu),
    (pulled, lambda mu: (2 - mu) ** 3 / 6),
    (thermostat, thermostat_exactly),
    (kicked, lambda mu: 0.375 / mu),
    (on_a_circle, lambda square: np.sqrt(square) * np.cos(3)),
]


@pytest.mark.sampled
@pytest.mark.parametrize(("f", "exact"), SLIDING, ids=[f.__name__ for f, _ in SLIDING])
def test_a_sliding_mode(f, exact):
    assert f(0.8) == pytest.approx(exact(0.8), rel=1e-6)
    np.testing.assert_allclose(fg.value_and_grad(f)(0.8), fg.value_and_grad(exact)(0.8), rtol=1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("force", [np.sign, lambda v: 1.0 if v > 0 else -1.0 if v < 0 else 0.0], ids=["sign", "if"])
def test_friction_holds_a_state_that_starts_at_rest(force):
    def position(u0):
        return end(lambda t, u, p: [u[1], -u[0] - force(u[1])], u0, 2)[0]

    np.testing.assert_allclose(fg.grad(position)(np.zeros(2)), [1, 0], atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("f", "exact"), SLIDING, ids=[f.__name__ for f, _ in SLIDING])
def test_second_derivatives_of_a_sliding_mode(f, exact):
    assert fg.hessian(f)(0.8) == pytest.approx(fg.hessian(exact)(0.8), rel=1e-4)


# Kinks, which second derivatives see as jumps

KINKS = {
    "maximum": lambda t, u, p: np.maximum(u, 1),
    "relu": lambda t, u, p: 1 + layers.relu(u - 1),
    "abs": lambda t, u, p: (u + 1 + abs(u - 1)) / 2,
    "max": lambda t, u, p: np.max(np.array([[u, 1], [0, -u]])),
    "interp": lambda t, u, p: np.interp(u, [1, 100], [1, 100]),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", KINKS)
def test_second_derivatives_across_a_kink(name):
    def grown(u0):
        return end(KINKS[name], u0, 2, rtol=1e-6)

    assert fg.grad(grown)(0.5) == pytest.approx(np.exp(1.5), rel=1e-3)
    assert fg.hessian(grown)(0.5) == pytest.approx(np.exp(1.5), rel=1e-3)


@pytest.mark.sampled
@pytest.mark.parametrize("first", [slow(fg.grad), forward])
@pytest.mark.parametrize("second", [fg.grad, slow(forward)])
def test_a_derivative_that_is_recorded_before_it_is_differentiated(first, second):
    def ramp(start):
        return end(lambda t, u, p: np.maximum(t - start, 0), 0.0, 2, rtol=1e-6)

    def root(target):
        """A solver records its function, and differentiates the graph."""
        return fg.root(lambda start: first(ramp)(start) - target, 0.4, rtol=1e-4, atol=1e-4)

    assert second(root)(-1.5) == pytest.approx(1, rel=1e-3)


@pytest.mark.slow
def test_compiled_second_derivatives_across_a_kink():
    second = fg.jit(fg.hessian(lambda start: end(lambda t, u, p: np.maximum(t - start, 0), 0.0, 2)), strict=True)
    assert second(0.5) == pytest.approx(1)


# Jumps that cannot be events


@fg.custom_vjp
def stepped(x):
    return np.where(x < 0, 2.0, 1.0)


stepped.defvjp(lambda x: (stepped(x), None), lambda _, g: (0 * g,))


def wrapped(t, u, a):
    while u > a:
        u = u - a
    return 1 + u


NO_EVENT = {
    "a custom rule": lambda t, u, a: stepped(u - a),
    "a while loop": wrapped,
    "a root": lambda t, u, a: fg.root(lambda x: x**3 + x - np.where(t < a, 1.0, 2.0), 1.0),
    "a square root": lambda t, u, a: 2 + (u - a) / np.sqrt((u - a) ** 2),
    "a branch cut": lambda t, u, a: np.log(np.exp(3j * a * t)).imag,
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", NO_EVENT)
def test_a_jump_that_cannot_be_an_event_is_an_error(name):
    def total(a, t1=2, **options):
        return end(NO_EVENT[name], 0.0, t1, p=a, rtol=1e-4, **options)

    with pytest.raises(ode.SolveError, match=r"test_jumps.py:\d+ makes f.* jump .*check=False"):
        fg.grad(total)(0.7)
    assert np.isfinite(fg.grad(total)(0.7, adjoint=ode.DiscreteAdjoint(check=False)))
    assert fg.grad(total)(0.7, 0.1) == pytest.approx((total(0.7001, 0.1) - total(0.6999, 0.1)) / 2e-4, abs=1e-6)


@pytest.mark.parametrize("way", ["interpolating", "jit", "of jit", slow("Rodas4"), slow("vmap")])
def test_the_error_comes_in_every_way(way):
    with pytest.raises(ode.SolveError, match=r"near t = 0.[34]"):
        WAYS[way](lambda a, **options: end(NO_EVENT["a custom rule"], 0.0, 2, p=a, **options))(0.7)


def test_a_jump_at_a_time_that_is_not_differentiated_is_no_error():
    def total(rate, when):
        return end(lambda t, u, p: rate * stepped(t - when), 0.0, 2)

    assert fg.jit(fg.grad(total))(1.0, 0.7) == pytest.approx(2.7, rel=1e-5)


def test_sliding_along_two_switches_is_an_error():
    def distance(mu):
        return end(lambda t, u, p: np.array([u[1], -mu * np.sign(u[1])]), [[0, 0], [1, 1.5]], 2)[0].sum()

    with pytest.raises(ode.SolveError, match=r"near t = 1.5.*slides"):
        fg.grad(distance)(1.0)


@pytest.mark.sampled
@pytest.mark.parametrize("speed", [np.linalg.norm, lambda v: np.sqrt(v @ v), lambda v: np.hypot(*v)])
def test_friction_in_a_plane_is_an_error_once_it_stops(speed):
    def distance(mu, t1):
        return end(lambda t, u, p: np.array([u[1], -mu * u[1] / speed(u[1])]), [[0, 0], [0.6, 0.8]], t1, rtol=1e-3)[
            0, 0
        ]

    assert fg.grad(distance)(1.0, 0.5) == pytest.approx(-0.075)
    with pytest.raises(ode.SolveError, match="near t = 1"):
        fg.grad(distance)(1.0, 2)


def test_an_iteration_that_converges_is_no_jump():
    def f(t, u, a):
        x = 1.0
        while abs(x * x - u * a) > 1e-10:
            x = (x + u * a / x) / 2
        return x

    found = fg.grad(lambda a: end(f, 1.0, 2, p=a, rtol=1e-5))(0.25)
    assert found == pytest.approx(3, rel=1e-4)  # of (1 + sqrt(a)) ** 2


def test_a_steady_state_beside_a_switch():
    def level(supply):
        return ode.steady_state(lambda t, u, p: supply - np.where(u > 1, 2 * u, u), 2.0)

    np.testing.assert_allclose(fg.value_and_grad(level)(3.0), [1.5, 0.5])
    with pytest.raises(fg.ConvergenceError):  # f changes sign only by its jump
        fg.grad(level)(1.5)
