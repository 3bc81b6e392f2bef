"""With default options, a derivative is about as accurate as the tolerances promise, whatever the state does."""

import numpy as np
import pytest
from scipy.linalg import expm

import flatgrad as fg
from flatgrad import layers, ode

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

MODES = pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "jit"])
ADAPTIVE = [ode.Tsit5(), ode.Dop853(), ode.Rodas4()]
DISCRETE = ode.DiscreteAdjoint()


def forced(k, **options):
    return ode.solve(lambda t, u, k: -0.1 * u + k * np.sin(3 * t), 1.0, (0, 10), k, **options).u_end


def linear(rate, end):
    return lambda u0, **options: ode.solve(lambda t, u, p: rate * u, u0, (0, end), **options).u_end


def heat(t, u, p):
    return np.diff(u, 2, prepend=0, append=0)


SMOOTH = np.sin(np.linspace(0, np.pi, 32)[1:-1])
FORCED = (0.1 * np.sin(30) - 3 * np.cos(30) + 3 / np.e) / 9.01
ROWS = {"a rough sensitivity": (forced, 0.0, FORCED), "a mode at rest that grows": (linear(1, 7), 0.0, np.exp(7))}
SIBLINGS = {
    "a mode at rest that decays": (linear(-1, 10), 0.0, np.exp(-10)),
    "next to rest": (linear(-1, 10), 1e-9, np.exp(-10)),
    "a parameter next to zero": (forced, 1e-9, FORCED),
    "rest far from zero": (lambda u0: ode.solve(lambda t, u, p: 1e6 - u, u0, (0, 3)).u_end, 1e6, np.exp(-3)),
    "a parameter at rest": (lambda p: ode.solve(lambda t, u, p: p - u, 1.0, (0, 10), p).u_end, 1.0, 1 - np.exp(-10)),
    "one component": (lambda v: ode.solve(lambda t, u, p: u * [-1, -20], [1, v], (0, 3)).u_end[1], 0.0, 0.0),
    "a mode that the state lacks": (
        lambda a: ode.solve(heat, SMOOTH + a * np.eye(30)[3], (0, 40)).u_end[9],
        0.0,
        expm(40 * heat(0, np.eye(30), None))[9, 3],
    ),
    "after an event": (
        lambda a: linear(1, 8)(0.0, callbacks=ode.PresetTimeCallback([1], lambda t, u, p: u + a)),
        0.0,
        np.exp(7),
    ),
    "float32": (linear(1, 7), np.float32(0), np.exp(7)),
    "periodic checkpoints": (lambda k: forced(k, adjoint=ode.DiscreteAdjoint(fg.Periodic(4))), 0.0, FORCED),
    "binomial checkpoints": (lambda k: forced(k, adjoint=ode.DiscreteAdjoint(fg.Binomial(4))), 0.0, FORCED),
    "inside jit": (fg.jit(forced), 0.0, FORCED),
    "inside a loop": (lambda k: fg.fori_loop(0, 1, lambda i, k: forced(k), k, fg.Periodic(1)), 0.0, FORCED),
    "one batch element": (lambda k: fg.vmap(forced)(k + np.array([1.0, 0.0]))[1], 0.0, FORCED),
}


def plain(f):
    return f


def close_to(expected):
    return pytest.approx(expected, rel=5e-3, abs=3e-6)


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize(
    ("solver", "transform"),
    [
        *((solver, plain) for solver in ADAPTIVE),
        (ADAPTIVE[0], fg.jit),
        *(pytest.param(solver, fg.jit, marks=pytest.mark.slow) for solver in ADAPTIVE[1:]),
    ],
    ids=lambda x: getattr(x, "__name__", type(x).__name__),
)
@pytest.mark.sampled
def test_every_solver_and_every_mode(row, solver, transform):
    f, x, expected = ROWS[row]

    def slopes(x):
        adjoints = [DISCRETE, ode.InterpolatingAdjoint()]
        pushed = fg.jvp(lambda x: f(x, solver=solver), (x,), (1.0,))[1]
        return [pushed, *(fg.grad(f)(x, solver=solver, adjoint=adjoint) for adjoint in adjoints)]

    assert transform(slopes)(x) == [close_to(expected)] * 3


@pytest.mark.sampled
@pytest.mark.parametrize("row", SIBLINGS)
def test_siblings(row):
    f, x, expected = SIBLINGS[row]
    assert fg.grad(f)(x) == close_to(expected)


def test_both_modes_differentiate_the_same_steps():
    assert fg.jvp(forced, (0.0,), (1e-30,))[1] == pytest.approx(1e-30 * fg.grad(forced)(0.0), rel=1e-12, abs=0)


def test_a_network_that_starts_at_zero():
    model = layers.Chain(layers.Dense(2, 8, np.tanh), layers.Dense(8, 1))
    params, state = model.init(0, np.float64)
    params = fg.ComponentArray(params)
    params.layer_2.weight[...] = 0

    def end(params, rtol):
        def f(t, u, params):
            return -0.1 * u + model(np.stack([u[0], np.sin(3 * t)]), params, state)[0]

        return ode.solve(f, [1.0], (0, 10), params, rtol=rtol, atol=rtol * 1e-3).u_end[0]

    gradient = fg.jit(fg.grad(end))
    found, expected = gradient(params, 1e-3).data, gradient(params, 1e-10).data
    assert np.linalg.norm(found - expected) < 5e-3 * np.linalg.norm(expected)


@pytest.mark.slow
@pytest.mark.parametrize("rtol", [1e-3, 1e-4])
def test_a_year_of_a_random_network_in_float32(rtol):
    """The benchmark's problem, for random networks."""
    model = layers.Chain(layers.Dense(4, 16, np.tanh), layers.Dense(16, 16, np.tanh), layers.Dense(16, 4))
    state, days = model.init(0)[1], np.arange(366.0)

    def loss(params, u0, rtol):
        options = {
            "saveat": days,
            "rtol": rtol,
            "callbacks": ode.PresetTimeCallback([274], lambda t, u, p: 0 * u + 0.1),
        }
        return np.mean(ode.solve(lambda t, u, p: model(u, p, state)[0], u0, (0, 365), params, **options).u ** 2)

    gradient, u0, errors = fg.jit(fg.grad(loss)), np.array([0.0, 8, 0, 12]), []
    for seed in range(16):
        params = fg.ComponentArray(model.init(seed)[0])
        found = gradient(params, u0.astype(np.float32), rtol).data
        expected = gradient(fg.tree.map(lambda x: x.astype(float), params), u0, 1e-10).data
        errors.append(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    assert np.median(errors) < rtol
    assert max(errors) < 100 * rtol  # some of them magnify the state's own global error many times


def test_without_the_check_the_steps_are_those_of_the_value():
    unchecked = ode.DiscreteAdjoint(check=False)
    value, slope = fg.value_and_grad(forced)(0.0, adjoint=unchecked)
    assert value == forced(0.0)
    assert slope > 2 * FORCED


def test_an_infinite_sensitivity_does_not_stop_the_solve():
    value, slope = fg.value_and_grad(lambda u0: ode.solve(lambda t, u, p: np.sqrt(u), u0, (0, 1)).u_end)(0.0)
    assert value == 0
    assert not np.isfinite(slope)


@pytest.mark.parametrize("options", [{}, {"solver": ode.RK4(), "dt0": 0.1}], ids=["adaptive", "fixed"])
def test_a_solve_that_cannot_be_recorded_has_a_derivative_only_on_request(options):
    def end(u0, **more):
        return ode.solve(fg.as_is(lambda t, u, p: -u if u > 0 else u), u0, (0, 1), **options, **more).u_end

    with pytest.raises(fg.TraceError, match=r"cannot be recorded.*test_error_control.py.*check=False"):
        fg.grad(end)(1.0)
    assert fg.grad(end)(1.0, adjoint=ode.DiscreteAdjoint(check=False)) == close_to(1 / np.e)


def test_a_forcing_that_cannot_be_recorded():
    def end(u0, **options):
        return ode.solve(fg.as_is(lambda t, u, p: (1 if t < 5 else 2) * -u), u0, (0, 1), **options).u_end

    assert fg.grad(end)(1.0, solver=ode.RK4(), dt0=0.1) == close_to(1 / np.e)
    with pytest.raises(fg.TraceError, match="cannot be recorded"):
        fg.grad(end)(1.0)


def test_a_function_that_counts_its_calls():
    class Model:
        calls = 0

        def __call__(self, t, u, p):
            self.calls += 1
            return u

    assert fg.grad(lambda u0: ode.solve(Model(), u0, (0, 7)).u_end)(0.0) == close_to(np.exp(7))


def test_a_rule_that_works_only_backwards():
    def opaque(x):
        return np.frombuffer(x.tobytes()).copy()

    same = fg.custom_vjp(opaque)
    same.defvjp(lambda x: (opaque(x), None), lambda _, g: (opaque(g),))
    slope = fg.grad(lambda u0: ode.solve(lambda t, u, p: same(u), u0, (0, 7)).u_end[0])(np.zeros(1))
    assert slope == close_to(np.exp(7))


@MODES
def test_dense_output_of_a_very_stiff_problem(transform):
    times = np.linspace(0, 10, 101)

    def rows(u0):
        options = {"solver": ode.Rodas4(), "rtol": 1e-6, "saveat": times}
        return ode.solve(lambda t, u, p: 1e8 * (np.sin(t) - u) + np.cos(t), u0, (0, 10), **options).u

    np.testing.assert_allclose(transform(rows)(0.0), np.sin(times), rtol=0, atol=1e-5)
