"""Derivatives of solves, against closed forms and finite differences."""

import functools

import numpy as np
import pytest
from oracles import check_derivatives

import flatgrad as fg
from flatgrad import layers, ode

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

DISCRETE, INTERPOLATING = ode.DiscreteAdjoint(), ode.InterpolatingAdjoint(checkpointing=False)
BOTH = pytest.mark.parametrize("adjoint", [DISCRETE, INTERPOLATING], ids=["discrete", "interpolating"])
BOTH_IN_THE_SWEEP = pytest.mark.parametrize(
    "adjoint", [DISCRETE, pytest.param(INTERPOLATING, marks=pytest.mark.slow)], ids=["discrete", "interpolating"]
)
POLICIES = [ode.DiscreteAdjoint(fg.Periodic(3)), ode.DiscreteAdjoint(fg.Binomial(3)), ode.InterpolatingAdjoint()]
TIGHT = {"rtol": 1e-8, "atol": 1e-10}


def decay(t, u, p):
    return -u


def dosed(x, **options):
    """Every kind of input is an element of x. The inflow is closed over, and stops at x[8]."""
    u0, k, inflow, t0, t1, save, when, dose, off = x
    doses = ode.PresetTimeCallback([when, np.inf], lambda t, u, k, amount: k * u + t * amount, [dose, 0.0])

    def f(t, u, k):
        return np.where(t < off, inflow, 0) - k * u

    solution = ode.solve(f, u0, (t0, t1), k, saveat=[t0, save, t1], callbacks=[doses], tstops=[off], **options)
    return np.stack([*solution.u, solution.u_end, solution.t_end, solution.t[1]])


def dosed_exactly(x):
    u0, k, inflow, t0, t1, save, when, dose, off = x

    def filled(u, length):
        return inflow / k + (u - inflow / k) * np.exp(-k * length)

    after = k * filled(u0, when - t0) + when * dose
    end = filled(after, off - when) * np.exp(-k * (t1 - off))
    return np.stack([u0, filled(after, save - when), end, end, t1, save])


DOSED = np.array([1.0, 0.7, 0.4, 0.1, 2.0, 1.1, 0.6, 3.0, 1.5])


def relaxed(x, **options):
    """u decays to a level that falls with time, is kicked there, and ends at another level."""
    u0, k, level, kick, floor = x
    callbacks = [
        ode.ContinuousCallback(lambda t, u, k: u[0] - level * np.exp(-t), lambda t, u, k: [u[0], u[1] + kick * t]),
        ode.ContinuousCallback(lambda t, u, k: np.log(u[0] / floor), terminate=True),
    ]
    solution = ode.solve(lambda t, u, k: -k * u, [u0, 0], (0, 9), k, saveat=[0.1, 1], callbacks=callbacks, **options)
    return np.stack([solution.t_end, solution.u_end[1], solution.u[0, 0], solution.u[1, 1]])


def relaxed_exactly(x):
    u0, k, level, kick, floor = x
    when, end = np.log(u0 / level) / (k - 1), np.log(u0 / floor) / k
    kicked = kick * when * np.exp(-k * (np.stack([end, 1.0]) - when))
    return np.stack([end, kicked[0], u0 * np.exp(-0.1 * k), kicked[1]])


RELAXED = np.array([2.0, 2.5, 1.0, 0.8, 0.1])
PROBLEMS = pytest.mark.parametrize(
    ("solved", "exact", "x"),
    [(dosed, dosed_exactly, DOSED), (relaxed, relaxed_exactly, RELAXED)],
    ids=["preset", "root"],
)


def weighted(f):
    return lambda x: (y := f(x)) @ np.cos(np.arange(len(y)))


def assert_close(found, expected, tolerance=2e-6):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


@BOTH
@PROBLEMS
@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.sampled
def test_jacobians(solved, exact, x, adjoint, mode):
    solved = functools.partial(solved, adjoint=adjoint, **TIGHT)
    assert_close(solved(x), exact(x))
    assert_close(fg.jacobian(solved, mode=mode)(x), fg.jacobian(exact)(x))


@pytest.mark.sampled
@pytest.mark.parametrize("adjoint", [pytest.param(POLICIES[0], marks=pytest.mark.slow), *POLICIES[1:]], ids=str)
def test_checkpoints_change_no_gradient(adjoint):
    plain = INTERPOLATING if isinstance(adjoint, ode.InterpolatingAdjoint) else DISCRETE
    found, expected = (fg.grad(weighted(functools.partial(dosed, adjoint=a, dtmax=0.025))) for a in (adjoint, plain))
    assert_close(found(DOSED), expected(DOSED), 1e-12)


@pytest.mark.sampled
@BOTH_IN_THE_SWEEP
@pytest.mark.parametrize(
    "options", [{"solver": ode.Rodas4(), "rtol": 1e-6}, {"solver": ode.RK4(), "dt0": 0.05}], ids=str
)
def test_other_solvers(adjoint, options):
    found = fg.grad(weighted(functools.partial(dosed, adjoint=adjoint, **options)))(DOSED)
    assert_close(found, fg.grad(weighted(dosed_exactly))(DOSED), 1e-4)


@BOTH_IN_THE_SWEEP
@PROBLEMS
@pytest.mark.sampled
def test_second_derivatives(solved, exact, x, adjoint):
    gradient, direction = fg.grad(weighted(functools.partial(solved, adjoint=adjoint, **TIGHT))), np.sin(x + 1)
    expected = fg.hessian(weighted(exact))(x) @ direction
    assert_close(fg.jvp(gradient, (x,), (direction,))[1], expected, 1e-4)
    assert_close(fg.grad(lambda x: gradient(x) @ direction)(x), expected, 1e-4)


@pytest.mark.sampled
@BOTH
def test_batches_with_their_own_times(adjoint):
    batch = DOSED * np.array([[1.0], [0.9], [1.2]])
    found = fg.grad(lambda xs: np.sum(fg.vmap(weighted(functools.partial(dosed, adjoint=adjoint, **TIGHT)))(xs)))
    assert_close(found(batch), fg.vmap(fg.grad(weighted(dosed_exactly)))(batch))


@pytest.mark.sampled
@BOTH
def test_backwards_in_time_with_complex_values(adjoint):
    def f(z, c, t0, save):
        options = {"saveat": [save, 0], "adjoint": adjoint, "rtol": 1e-10, "atol": 1e-10}
        return ode.solve(lambda t, z, p: c * t * z.conj(), z, (t0, 0), **options).u

    args = (np.array([1 + 1j, 0.5j]), 0.3 - 0.4j, 1.0, 0.5)
    assert_close(fg.vjp(f, *args)[0], f(*args), 1e-10)  # the steps of a derivative are its own
    check_derivatives(lambda *own: fg.vjp(f, *own)[0], args)


@BOTH
def test_stiff_gradient(adjoint):
    def end(p):
        def f(t, u, p):
            return [p[0] * (u[1] - u[0]), -p[1] * u[1]]

        return ode.solve(f, [0, 1], (0, 1), p, solver=ode.Rodas4(), adjoint=adjoint, rtol=1e-4, max_steps=200).u_end[0]

    p = np.array([1e5, 2.0])
    expected = fg.grad(lambda p: p[0] / (p[0] - p[1]) * np.exp(-p[1]))(p)
    np.testing.assert_allclose(fg.grad(end)(p) * p, expected * p, atol=1e-4)


@pytest.mark.sampled
@BOTH
def test_an_event_at_the_start_has_a_derivative(adjoint):
    def end(s):
        dose = ode.PresetTimeCallback([s], lambda t, u, p: u + 1)
        return ode.solve(decay, 5.0, (0, 2), callbacks=[dose], adjoint=adjoint, **TIGHT).u_end

    assert_close(fg.grad(end)(0.0), np.exp(-2))


@pytest.mark.sampled
@BOTH
def test_f_may_jump_at_a_root(adjoint):
    def end(a):
        switch = ode.ContinuousCallback(lambda t, u, a: u - 1)
        options = {"callbacks": [switch], "adjoint": adjoint, **TIGHT}
        return ode.solve(lambda t, u, a: np.where(u < 1, a, 3.0), 0.0, (0, 1), a, **options).u_end

    assert_close(fg.value_and_grad(end)(2.0), [2.5, 0.75])


def switched(a, adjoint):
    turn = ode.ContinuousCallback(lambda t, u, a: u[0] - 1, lambda t, u, a: u * [1, -2])
    options = {"saveat": [0.5, 1, 2], "callbacks": [turn], "adjoint": adjoint}
    return ode.solve(lambda t, u, a: [a * u[1], 0], [0, 1], (0, 2), a, **options).u[:, 0]


def landing_time(x, adjoint):
    floor = ode.ContinuousCallback(lambda t, u, p: u[0], terminate=True)
    return ode.solve(lambda t, u, p: [u[1], -x[1]], [x[0], 0], (0, 10), callbacks=[floor], adjoint=adjoint).t_end


def drained(k, adjoint):
    solution = ode.solve(lambda t, u, k: -k @ np.sqrt(u), [1], (0, 1.9), k, dt0=1.9, adjoint=adjoint, **TIGHT)
    return solution.u_end[0], solution.stats["rejected"]


def after_a_dose(s, adjoint):
    dose = ode.PresetTimeCallback([s], lambda t, u, p: u + 1)
    return ode.solve(decay, 0.0, (0, 2), callbacks=[dose], adjoint=adjoint, **TIGHT).u_end


MODES = pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "jit"])


@pytest.mark.sampled
@MODES
def test_a_slope_that_switches(transform):
    u, slope = transform(lambda a: fg.jvp(lambda a: switched(a, DISCRETE), (a,), (1.0,)))(1.0)
    assert_close(u, [0.5, 1, -1])
    assert_close(slope[::2], [0.5, -4])
    assert min(abs(slope[1] - 1), abs(slope[1] + 2)) < 1e-6


@pytest.mark.parametrize(
    ("transform", "adjoint"), [(lambda f: f, DISCRETE), (lambda f: f, INTERPOLATING), (fg.jit, DISCRETE)]
)
@pytest.mark.sampled
def test_a_fall_and_a_step_that_meets_nan(transform, adjoint):
    def both(x, k):
        return fg.value_and_grad(landing_time)(x, adjoint), fg.value_and_grad(drained, has_aux=True)(k, adjoint)

    (time, by_x), ((level, rejected), by_k) = transform(both)(np.array([8.0, 4.0]), np.ones((1, 1)))
    assert_close([time, *by_x], [2, 0.125, -0.25], 1e-9)
    assert_close([level, by_k[0, 0]], [0.0025, -0.095], 1e-8)
    assert rejected


@MODES
@BOTH
def test_a_dose_at_a_traced_time(transform, adjoint):
    assert_close(transform(fg.value_and_grad(lambda s: after_a_dose(s, adjoint)))(0.5), [0.2231302] * 2, 1e-7)


@BOTH
def test_f_may_have_a_custom_rule(adjoint):
    square = fg.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, g: (2 * x * g,))

    def end(u0, p):
        return ode.solve(lambda t, u, p: -p * square(u), u0, (0, 1), p, solver=ode.Rodas4(), adjoint=adjoint).u_end

    assert_close(fg.grad(end, (0, 1))(1.0, 1.0), [0.25, -0.25], 1e-4)


def test_the_interpolating_adjoint_resolves_a_forcing_that_the_state_never_felt():
    def end(p):
        return ode.solve(lambda t, u, p: p * np.cos(5 * t), 0.0, (0, 4), p, adjoint=INTERPOLATING, rtol=1e-5).u_end

    assert fg.grad(end)(0.0) == pytest.approx(np.sin(20) / 5, rel=1e-4)


def test_a_nan_loss_gives_a_nan_gradient_and_no_error():
    assert np.isnan(fg.grad(lambda u0: np.nan * ode.solve(decay, u0, (0, 10), adjoint=INTERPOLATING).u_end)(1.0))


@pytest.mark.sampled
@pytest.mark.parametrize("adjoint", [DISCRETE, ode.InterpolatingAdjoint(checkpointing=True)], ids=str)
def test_a_neural_ode_with_a_reset_matches_finite_differences(adjoint):
    model = layers.Chain(layers.Dense(4, 16, np.tanh), layers.Dense(16, 16, np.tanh), layers.Dense(16, 4))
    params, state = model.init(0, np.float64)
    rng = np.random.default_rng(0)
    params = fg.ComponentArray(params) + 0.05 * rng.standard_normal(420)

    def reset(t, u, p):
        u[:4] = 0

    def loss(params):
        options = {"saveat": np.arange(366.0), "callbacks": [ode.PresetTimeCallback([274], reset)], "adjoint": adjoint}
        u = ode.solve(
            lambda t, u, p: model(u, p, state)[0], [0, 8, 0, 12], (0, 365), params, rtol=1e-12, atol=1e-12, **options
        ).u
        return np.mean((u - 1) ** 2), u

    run = fg.jit(fg.value_and_grad(loss, has_aux=True))
    (_, u), gradient = run(params)
    assert u.shape == (366, 4)
    assert np.linalg.norm(u[275]) < 0.1 * np.linalg.norm(u[274])
    direction = 1e-6 * rng.standard_normal(420)
    expected = (run(params + direction)[0][0] - run(params - direction)[0][0]) / 2
    assert gradient.data @ direction == pytest.approx(expected, rel=1e-5)
