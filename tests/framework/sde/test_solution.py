"""SDEs against closed forms along the same Brownian path."""

import numpy as np
import pytest
from scipy import stats

import flatgrad as fg
from flatgrad import layers, ode, sde

MODES = pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "jit"])
KEY = fg.random.key(0)
SOLVERS = [sde.EulerMaruyama(), sde.Milstein(), sde.Heun()]


def path(shape=(), tspan=(0, 1), dt=1.0, key=KEY, dtype=float, **options):
    return sde.solve(
        lambda t, u, p: 0 * u, lambda t, u, p: 1.0, np.zeros(shape, dtype), tspan, key=key, dt=dt, **options
    )


def growth(u0, p, **options):
    return sde.solve(lambda t, u, p: p[0] * u, lambda t, u, p: p[1] * u, u0, (0, 1), p, **{"key": KEY, **options})


def growth_exactly(u0, p, w, solver):
    return u0 * np.exp(p[0] - (0 if isinstance(solver, sde.Heun) else p[1] ** 2 / 2) + p[1] * w)


def test_one_key_gives_one_path():
    times, span = [0.5, 0.8, 1.2345, 3], (0.5, 3)
    expected = path(3, span, 0.1, saveat=times).u
    for options in [{"dt": 7.0}, {"dt": 0.37, "solver": sde.Heun()}, {"dt": 0.25, "solver": sde.Milstein()}]:
        np.testing.assert_allclose(path(3, span, saveat=times, **options).u, expected, atol=1e-12)
    np.testing.assert_allclose(path(3, span, saveat=times[2:3]).u, expected[2:3], atol=1e-12)
    np.testing.assert_allclose(fg.jit(lambda dt: path(3, span, dt, saveat=times).u)(0.013), expected, atol=1e-12)
    np.testing.assert_allclose(path(3, span, dtype=np.float32, saveat=times).u, expected, atol=1e-5)
    assert not np.isclose(path(3, span, key=fg.random.key(1)).u_end, expected[-1]).any()


def test_the_path_is_brownian():
    times, n = np.array([0, 0.3, 0.3 + 1e-6, 1.1, 1.5, 4]), 10_000
    steps = np.diff(path(n, (0, 4), 4.0, saveat=times).u, axis=0) / np.sqrt(np.diff(times))[:, None]
    np.testing.assert_allclose(np.cov(steps), np.eye(5), atol=5 * np.sqrt(2 / n))
    assert stats.kstest(steps.ravel(), "norm").pvalue > 1e-4
    assert abs(np.corrcoef(steps[:, 1:].ravel(), steps[:, :-1].ravel())[0, 1]) < 5 / np.sqrt(steps.size)


def test_saves_change_no_step():
    saved = growth(1.0, [0.5, 0.8], dt=0.3, saveat=[0, 0.1, 0.3, 0.95, 1, 1])
    assert saved.u_end == growth(1.0, [0.5, 0.8], dt=0.3).u_end == saved.u[-1]
    assert (saved.u[0], saved.t_end, saved.ok, saved.stats["accepted"]) == (1, 1, True, 4)
    assert growth(1.0, [0.5, 0.8], dt=np.float32(0.01)).stats["accepted"] == 100


@pytest.mark.parametrize(("solver", "strong"), list(zip(SOLVERS, [0.5, 1, 1], strict=True)), ids=str)
def test_strong_and_weak_order(solver, strong):
    n, u0 = 4000, np.ones(4000)
    w, run = path(n).u_end, fg.jit(lambda p, dt: growth(u0, p, dt=dt, solver=solver).u_end)

    def order(p, measure):
        errors = [measure(run(p, dt) - growth_exactly(u0, p, w, solver)) for dt in (1 / 16, 1 / 128)]
        return np.log(errors[0] / errors[1]) / np.log(8)

    assert order(np.array([0.0, 0.5]), lambda error: np.abs(error).mean()) == pytest.approx(strong, abs=0.1)
    assert order(np.array([-1.0 if solver != sde.Heun() else 0.0, 0.5]), np.mean) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("solver", "transform"),
    [*((s, lambda f: f) for s in SOLVERS), pytest.param(SOLVERS[1], fg.jit, marks=pytest.mark.slow)],
)
def test_derivatives_along_the_path(solver, transform):
    def end(x, **options):
        return growth(x[0], x[1:], dt=0.125, solver=solver, saveat=[0.3, 1], **options).u.sum()

    x = np.array([1.5, 0.3, 0.4])
    fg.check_grads(transform(end), (x,), order=1 if transform is fg.jit else 2)
    np.testing.assert_allclose(fg.grad(end)(x, checkpoint=fg.Periodic(3)), fg.grad(end)(x))


def test_a_batch_of_keys_gives_the_gradient_of_a_mean():
    keys = fg.random.split(KEY, 4000)

    def mean(p):
        return fg.vmap(lambda key: growth(1.0, p, key=key, dt=0.02).u_end ** 2)(keys).mean()

    p = np.array([0.1, 0.2])
    np.testing.assert_allclose(fg.jit(fg.grad(mean))(p), np.exp(0.24) * np.array([2, 0.4]), atol=0.2)


@MODES
def test_scalar_and_general_noise(transform):
    mixing = np.array([[1.0, 2.0, 0.5], [0.0, -1.0, 3.0]])

    def ends(mixing):
        def end(diffusion, noise):
            u0, options = {"a": 0.0, "b": np.zeros(1)}, {"key": KEY, "dt": 0.3, "noise": noise}
            return sde.solve(lambda t, u, p: u0, lambda t, u, p: diffusion, u0, (0, 1), **options).u_end

        return end({"a": mixing[0], "b": mixing[1:]}, "general"), end({"a": 2, "b": mixing[1, 2:]}, "scalar")

    w = path(3).u_end
    np.testing.assert_allclose(np.hstack(fg.tree.leaves(transform(ends)(mixing))), [*mixing @ w, 2 * w[0], 3 * w[0]])


@pytest.mark.parametrize("solver", SOLVERS[1:], ids=str)
def test_a_complex_state(solver):
    p, u0 = np.array([0.1j, 0.5j]), np.ones(2, complex)
    expected = growth_exactly(u0, p, path(2).u_end, solver)
    np.testing.assert_allclose(growth(u0, p, dt=0.02, solver=solver).u_end, expected, atol=0.01)


def test_a_path_that_fails():
    def run(u0, **options):
        return sde.solve(lambda t, u, p: 0.0, lambda t, u, p: np.sqrt(u - t), u0, (0, 1), key=KEY, dt=0.1, **options)

    with pytest.raises(ode.SolveError, match=r"NaN or infinite after t = 0.1 \(batch element 1"):
        fg.vmap(run)(np.array([50.0, 0.0]))
    np.testing.assert_array_equal(fg.vmap(lambda u0: run(u0, throw=False).ok)(np.array([50.0, 0.0])), [True, False])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"noise": "full"}, ValueError, "noise: expected"),
        (
            {"noise": "general"},
            ValueError,
            r"the result of diffusion: expected the state's shape \(\) and one more axis",
        ),
        ({"noise": "general", "solver": sde.Milstein()}, ValueError, "Lévy areas"),
        ({"solver": ode.Tsit5()}, TypeError, "EulerMaruyama"),
        ({"tspan": (1, 0)}, ValueError, "forwards in time"),
        ({"dt": 0}, ValueError, "dt must be positive"),
        ({"dt": 1e-12}, ValueError, "more than"),
        ({"key": 0}, TypeError, "expected a key"),
        ({"saveat": [2]}, ValueError, "outside the span"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        path(**options)


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit(strict=True)], ids=["plain", "jit"])
def test_time_has_no_derivative(transform):
    with pytest.raises(fg.TraceError, match=r"test_solution.py:\d+ .* no derivative in time"):
        fg.grad(transform(lambda t: path((), (0, t)).u_end))(1.0)


def noisy(x, drift, diffusion=lambda t, u, p: 1.0, **options):
    return sde.solve(drift, diffusion, x[0], (0, 1), x[1], key=KEY, dt=0.05, **options).u_end


JUMPS = {
    "sign": (lambda t, u, p: -np.sign(u),),
    "a time": (lambda t, u, p: np.where(t < p, 2.0, 1.0),),
    "interp": (lambda t, u, p: np.interp(t - p, [-5, 0, 0, 5], [0, 0, 1, 1]),),
    "a loop": (lambda t, u, p: fg.fori_loop(0, 3, lambda k, s: s + (t > p + k), 0.0),),
    "argmax": (lambda t, u, p: 1.0 * np.argmax(np.array([u, 0.01 + 9 * t * t])),),
    "the diffusion": (lambda t, u, p: 0.0, lambda t, u, p: 1.0 if u < 0.01 + 9 * t * t else 2.0),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", JUMPS)
def test_a_jump_that_moves_is_an_error(name):
    x = np.array([0.01, 0.33])
    for derivative in (fg.grad, fg.jacobian):
        with pytest.raises(ode.SolveError, match=r"test_solution.py:\d+ makes the drift or the diffusion jump"):
            derivative(noisy)(x, *JUMPS[name])
    assert np.isfinite(fg.grad(noisy)(x, *JUMPS[name], check=False)).all()


@pytest.mark.sampled
def test_a_jump_is_an_error_only_for_what_moves_it():
    def end(u0, when):
        return noisy([u0, when], lambda t, u, p: u * (t < p))

    assert fg.jit(fg.grad(end))(1.0, 0.12) == pytest.approx(1.05**3)
    compiled = fg.jit(end)
    assert np.isfinite(compiled(1.0, 0.12))
    with pytest.raises(ode.SolveError, match=r"near t = 0.15"):
        fg.grad(compiled, 1)(1.0, 0.12)


HARMLESS = {
    "out of reach": lambda t, u, p: np.where(u < 50, -p * u, 0.0),
    "a kink": lambda t, u, p: -p * abs(u),
    "a kink by a branch": lambda t, u, p: np.sin(p * u) if u > 0 else np.expm1(2 * u),
    "sorted": lambda t, u, p: np.sort(np.array([u, p * u, 0.1]))[1],
    "a steep root": lambda t, u, p: np.where(np.exp(u) > 1, p * np.abs(u) ** 0.5, 0),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_switch_at_which_nothing_jumps_is_no_error(name):
    x = np.array([-0.01, 0.33])
    steps = 1e-7 * np.eye(2)
    expected = [(noisy(x + h, HARMLESS[name]) - noisy(x - h, HARMLESS[name])) / 2e-7 for h in steps]
    np.testing.assert_allclose(fg.grad(noisy)(x, HARMLESS[name]), expected, rtol=1e-5)
    np.testing.assert_allclose(fg.grad(noisy)(x.astype(np.float32), HARMLESS[name]), expected, rtol=1e-3)


def test_a_second_derivative_across_a_kink_is_an_error():
    with pytest.raises(ode.SolveError, match="a slope"):
        fg.hessian(noisy)(np.array([0.01, 0.33]), lambda t, u, p: -p * abs(u) - 9)
    found = fg.hessian(noisy)(np.array([50, 0.33]), HARMLESS["a kink"])
    assert found[0, 1] == pytest.approx(-((1 - 0.05 * 0.33) ** 19))


def test_a_neural_sde_is_a_layer():
    layer = sde.NeuralSDE(layers.Dense(2, 2), layers.Chain(layers.BatchNorm(2), layers.Dense(2, 2)), (0, 1), dt=0.25)
    params, state = layer.init(0, np.float64)
    x = np.array([[1.0, 0.0], [0.5, 2.0], [0.0, -1.0]])
    y, moved = layer(x, params, state)
    np.testing.assert_allclose(fg.jit(layer)(x, params, state)[0], y)
    assert not np.isclose(layer(x, params, moved)[0], y).any()
    assert not np.array_equal(*(fg.destructure(own["diffusion"])[0] for own in (state, moved)))
    assert layer(x, params, state, saveat=[0, 1], key=KEY)[0].shape == (2, 3, 2)
    fg.check_grads(lambda params: layer(x, params, state)[0], (fg.ComponentArray(params),), order=1)
