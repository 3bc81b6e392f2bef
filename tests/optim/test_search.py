import pickle

import numpy as np
import pytest
import scipy.optimize
from oracles import assert_same

import flatgrad as fg
from flatgrad import layers, optim


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def stepper(loss, opt):
    def step(params, state):
        value, grads = optim.value_and_grad_from_state(loss)(params, state=state)
        updates, state = opt.update(grads, state, params, value=value, grad=grads, value_fn=loss)
        return optim.apply_updates(params, updates), state

    return step


def descend(loss, params, steps, opt=optim.lbfgs(), run=fg.jit):  # noqa: B008
    step, state = run(stepper(loss, opt)), opt.init(params)
    for _ in range(steps):
        params, state = step(params, state)
    return params


def evaluations(loss, starts, target):
    """Ours and SciPy's from all the starts, until the loss is below the target."""
    opt, ours, theirs = optim.lbfgs(), 0, []
    step, both = fg.jit(stepper(loss, opt)), fg.jit(fg.value_and_grad(loss))

    def counted(x):
        theirs.append(both(x))
        return theirs[-1]

    def stop(x):
        if theirs[-1][0] <= target:
            raise StopIteration

    for start in starts:
        params, state, ours = start, opt.init(start), ours + 1
        while state[-1]["value"] > target and ours < 20_000:
            params, state = step(params, state)
            ours += max(state[-1]["num_linesearch_steps"], 1)
        scipy.optimize.minimize(counted, start, jac=True, method="L-BFGS-B", tol=0, callback=stop)
        assert theirs[-1][0] <= target and step.compilations == 1
    return ours, len(theirs)


@pytest.mark.sampled
@pytest.mark.parametrize("n", [2, 100])
def test_as_few_evaluations_as_scipy_on_rosenbrocks_function(n):
    ours, theirs = evaluations(rosenbrock, [np.resize([-1.2, 1], n)], 1e-12)
    assert ours < 1.25 * theirs


def test_as_few_evaluations_as_scipy_on_a_physics_informed_network():
    model = layers.Chain(layers.Dense(1, 12, np.tanh), layers.Dense(12, 12, np.tanh), layers.Dense(12, 1))
    starts = [fg.ComponentArray(model.init(seed, np.float64)[0]) for seed in range(10)]  # one alone varies twofold
    points = np.linspace(0, 1, 32)

    def loss(vector):
        def u(x):
            return x * (1 - x) * model(x[None], starts[0].like(vector), {})[0][0]

        return np.mean((fg.vmap(fg.grad(fg.grad(u)))(points) + 10 * np.sin(2 * np.pi * points)) ** 2)

    ours, theirs = evaluations(loss, [start.data for start in starts], 1e-4)
    assert ours < 1.25 * theirs


@pytest.mark.parametrize("scale", [1e-6, 1, 1e4])
@pytest.mark.parametrize("run", [lambda f: f, fg.jit], ids=["plain", "jit"])
def test_a_step_meets_the_strong_wolfe_conditions(scale, run):
    opt, x = optim.scale_by_zoom_linesearch(30, curv_rtol=0.1), np.array([-1.2, 1.0])
    value, g = fg.value_and_grad(rosenbrock)(x)
    search = run(lambda x: opt.update(-scale * g, opt.init(x), x, value=value, grad=g, value_fn=rosenbrock))
    step, state = search(x)
    after, new = scipy.optimize.rosen(x + step), scipy.optimize.rosen_der(x + step)
    assert after <= value + 1e-4 * g @ step and abs(new @ step) <= 0.1 * abs(g @ step)
    assert_same((state["value"], state["grad"], step), (after, new, -scale * state["learning_rate"] * g), 1e-9)


@pytest.mark.oracle
def test_the_directions_are_those_of_optax():
    import jax
    import optax

    with jax.enable_x64():
        opts, x = [o.lbfgs(0.5, 3, linesearch=None) for o in (optim, optax)], np.linspace(-1, 2, 5)
        states = [opt.init(x) for opt in opts]
        for _ in range(8):
            g = np.sinh(x) * np.arange(1, 6)
            (ours, theirs), states = zip(*(o.update(g, s, x) for o, s in zip(opts, states, strict=True)), strict=True)
            np.testing.assert_allclose(ours, theirs, rtol=1e-10)
            x = x + ours


@pytest.mark.parametrize("run", [lambda f: f, fg.jit], ids=["plain", "jit"])
def test_any_tree_keeps_its_dtypes(run):
    def loss(p):
        return np.sum(abs(p["z"] * p["r"] - 2j) ** 2) + (p["r"] - 2) ** 2 + np.sum((p["w"] - p["n"]) ** 2)

    start = {"z": np.ones(2, complex), "r": 1.0, "w": np.zeros((1, 2), np.float32), "n": 3}
    expected = {"z": np.full(2, 1j), "r": 2.0, "w": np.full((1, 2), 3, np.float32), "n": 3}
    assert_same(descend(loss, start, 30, pickle.loads(pickle.dumps(optim.lbfgs())), run), expected, atol=1e-6)


def test_it_backs_away_from_nan_and_rests_at_a_minimum():
    def loss(x):
        return np.sum(50 * x - np.log(x))

    for dtype, tolerance in [(np.float32, 1e-4), (np.float64, 1e-10)]:
        assert_same(descend(loss, np.array([0.5, 3], dtype), 100), np.full(2, 0.02, dtype), tolerance)


def test_members_of_a_batch_search_on_their_own():
    starts, opt = np.array([[-1.2, 1], [3, 3], [1, 1]]), optim.lbfgs()

    def solve(x):
        return fg.fori_loop(0, 60, lambda i, carry: stepper(rosenbrock, opt)(*carry), (x, opt.init(x)))[0]

    np.testing.assert_allclose(fg.jit(fg.vmap(solve))(starts), 1, rtol=1e-8)


@pytest.mark.parametrize("container", [dict, fg.ComponentArray])
def test_in_fit_and_on_a_part_of_the_parameters(container, tmp_path):
    def loss(p, state, target):
        return rosenbrock(p["x"] - p["shift"] - target)

    opt = optim.selective_transform(optim.lbfgs(), freeze_mask=["shift"])
    for epochs in (5, 60):
        options = {"epochs": epochs, "path": tmp_path / "run", "resume": True, "progress": False}
        run = fg.fit(loss, container(x=np.zeros(2), shift=1.0), opt, 0.5, **options)
    assert run.params["x"] == pytest.approx(2.5) and run.params["shift"] == 1


def test_keywords_reach_the_loss_and_slips_are_named():
    opt = optim.chain(optim.GradientTransformation(lambda p: (), lambda g, s, p: (g, s)), optim.lbfgs())
    extras = {"value": 1.0, "grad": -2.0, "value_fn": lambda x, target: (x - target) ** 2, "target": 1, "other": 0}
    assert opt.update(-2.0, opt.init(0.0), 0.0, **extras)[0] == 1
    with pytest.raises(TypeError, match="value=, grad=, value_fn="):
        opt.update(1.0, opt.init(0.0), 0.0)
    with pytest.raises(ValueError, match="need the parameters"):
        opt.update(1.0, opt.init(0.0))
    with pytest.raises(ValueError, match="one line search, found 0"):
        optim.value_and_grad_from_state(np.sin)(0.0, state=optim.sgd(1).init(0.0))
