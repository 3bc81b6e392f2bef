"""``support=`` of fit, minimize and least_squares, against closed forms and SciPy."""

import numpy as np
import pytest
import scipy.optimize
from oracles import assert_same

import flatgrad as fg
from flatgrad import optim
from flatgrad.constraints import interval, ordered, positive, positive_definite, simplex

COUNTS, SCATTER = np.array([2.0, 3.0, 5.0]), np.array([[2.0, 0.6], [0.6, 1.0]])
SUPPORT = {"weights": simplex, "noise": {"cov": positive_definite, "rate": positive}, "cuts": ordered}
TREES = pytest.mark.parametrize("pack", [dict, fg.ComponentArray])


def start(pack=dict):
    return pack(
        {"weights": np.full(3, 1 / 3), "noise": {"cov": np.eye(2), "rate": 1.0}, "cuts": np.arange(2.0), "b": 0.0}
    )


def likelihood(p):
    cov, rate = p["noise"]["cov"], p["noise"]["rate"]
    normal = np.linalg.slogdet(cov)[1] + np.trace(np.linalg.solve(cov, SCATTER))
    others = np.sum((p["cuts"] - np.array([-1, 2])) ** 2) + (p["b"] + 1) ** 2
    return normal - COUNTS @ np.log(p["weights"]) + 20 * rate - np.log(rate) + others


def assert_most_likely(p):
    found = [p["weights"], p["noise"]["cov"], p["noise"]["rate"], p["cuts"], p["b"]]
    for value, expected in zip(found, [COUNTS / 10, SCATTER, 0.05, [-1, 2], -1], strict=True):
        np.testing.assert_allclose(value, expected, rtol=1e-3)


@TREES
@pytest.mark.parametrize("jit", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_minimize_finds_the_most_likely_values(pack, jit):
    seen = []
    result = fg.minimize(likelihood, start(pack), support=SUPPORT, tol=1e-12, callback=seen.append, jit=jit)
    assert result.success and type(result.params) is type(seen[0]) is pack
    assert_most_likely(result.params)
    assert all(p["weights"].sum() == pytest.approx(1) for p in seen)


@pytest.mark.parametrize("pack", [fg.ComponentArray, pytest.param(dict, marks=pytest.mark.slow)])
def test_fit_finds_them_too(pack):
    run = fg.fit(
        lambda p, state, batch: likelihood(p), start(pack), optim.sgd(0.05), epochs=800, support=SUPPORT, progress=False
    )
    assert type(run.params) is pack and run.free_params["weights"].shape == (2,)
    assert_most_likely(run.params)
    assert_most_likely(run.best_params)


def rate_loss(p, state, x):
    return np.mean(p["k"] * x - np.log(p["k"]))


def train(epochs, **options):
    data, options = fg.batches(np.arange(1.0, 5), 2), {"support": {"k": positive}, "progress": False} | options
    return fg.fit(rate_loss, {"k": np.ones(2)}, optim.adam(0.3), data, epochs=epochs, **options)


def test_a_resumed_run_has_the_same_bits(tmp_path):
    whole, half = train(6), train(3, path=tmp_path / "run")
    for run in (train(6, resume=half), train(6, path=tmp_path / "run", resume=True)):
        assert run.params["k"].tolist() == whole.params["k"].tolist()
    with pytest.raises(ValueError, match="trained with support="):
        train(7, path=tmp_path / "run", resume=True, support=None)


def test_validation_and_a_callback_see_constrained_values():
    def callback(run):
        losses.append(rate_loss(run.params, None, np.ones(2)))
        run.params = {"k": np.full(2, 100.0)}

    losses = []
    run = train(2, validation=np.ones(2), callback=callback)
    np.testing.assert_allclose(run.history["validation_loss"], losses)
    assert losses[0] < 2 and 40 < losses[1] < 100
    with pytest.raises(ValueError, match=r"params\.k must be positive"):
        train(2, callback=lambda run: setattr(run, "params", {"k": np.zeros(2)}))


T = np.linspace(0, 2, 20)
MEASURED = 2 * np.exp(-1.5 * T) + 0.02 * np.sin(9 * T)


def decay(y, pack=dict):
    def misfit(p, y):
        return p["height"] * np.exp(-p["rate"] * T) - y

    support = {"rate": positive, "height": interval(0, 10)}
    return fg.least_squares(misfit, pack({"height": 1.0, "rate": 1}), y, support=support)


@TREES
@pytest.mark.parametrize("run", [lambda f: f, pytest.param(fg.jit, marks=pytest.mark.slow)], ids=["plain", "jit"])
def test_least_squares_gives_the_errors_of_the_constrained_values(pack, run):
    pack = dict if pack is dict else lambda p: fg.ComponentArray({name: float(x) for name, x in p.items()})
    best, cov = scipy.optimize.curve_fit(lambda t, height, rate: height * np.exp(-rate * t), T, MEASURED)
    fit = run(lambda y: decay(y, pack))(MEASURED)
    np.testing.assert_allclose([fit.params["height"], fit.params["rate"]], best, rtol=1e-6)
    np.testing.assert_allclose([fit.standard_errors[k] for k in ("height", "rate")], np.diag(cov) ** 0.5, rtol=1e-4)
    np.testing.assert_allclose(np.hstack(fg.tree.leaves(fit.covariance["height"])), cov[0], rtol=1e-4)


@pytest.mark.slow
def test_least_squares_is_differentiable_with_a_support():
    fg.check_grads(lambda y: (decay(y).params, decay(y).standard_errors), (MEASURED,))


def test_least_squares_on_a_simplex_beside_a_bound():
    def misfit(p):
        return p["w"] - np.array([0.3, 0.4, 0.6]), p["c"] - 2

    options = {"support": {"w": simplex}, "bounds": (None, {"c": 1}), "absolute_sigma": True}
    fit = fg.least_squares(misfit, {"w": [0.2, 0.3, 0.5], "c": 0.0}, **options)
    np.testing.assert_allclose([*fit.params["w"], fit.params["c"]], [0.2, 0.3, 0.5, 1], atol=1e-7)
    np.testing.assert_allclose(fit.covariance["w"]["w"], np.eye(3) - 1 / 3, atol=1e-7)


def test_patterns_subtrees_ties_and_dtypes():
    def loss(p):
        return sum(np.sum((x + 1) ** 2) for x in fg.tree.leaves(p))

    tied = np.ones(2, np.float32)
    params = {"layers": [{"scale": 2.0, "shift": 2.0}, {"scale": 2.0}], "noise": {"a": tied}, "copy": tied}
    p = fg.minimize(loss, params, support={"*.scale": interval(1, 3), "noise": positive}, jit=False).params
    assert_same(p["layers"], [{"scale": 1.0, "shift": -1.0}, {"scale": 1.0}], atol=1e-2)
    assert (
        p["copy"] is p["noise"]["a"] and p["copy"].dtype == np.float32 and np.all((p["copy"] > 0) & (p["copy"] < 0.01))
    )
    assert fg.minimize(lambda x: x - 3 * np.log(x), 1.0, support=positive, jit=False).params == pytest.approx(3, 1e-4)


SOLVERS = {
    "fit": lambda p, support: fg.fit(lambda p, *_: p["b"], p, optim.sgd(0.1), epochs=1, support=support),
    "minimize": lambda p, support: fg.minimize(lambda p: p["b"], p, support=support),
    "least_squares": lambda p, support: fg.least_squares(lambda p: p["b"], p, support=support),
    "sample": lambda p, support: fg.sample(lambda p: p["b"], p, key=0, support=support),
}


@TREES
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("support", "error", "message"),
    [
        ({"b": positive}, ValueError, r"params\.b must be positive and finite, but has the value 0"),
        ({"noise.rate": interval(2, 3)}, ValueError, r"params\.noise\.rate must be strictly inside"),
        ({"cuts": simplex}, ValueError, r"params\.cuts must be positive"),
        ({"weights": positive_definite}, ValueError, r"params\.weights: expected a square matrix"),
        ({"noise": {"rat": positive}}, ValueError, r"'noise\.rat'.*'noise\.rate'"),
        ({"b": "positive"}, TypeError, r"support\.b: expected a constraint"),
        ({"b": interval}, TypeError, r"support\.b: expected a constraint"),
        ({"w*": simplex, "weights": positive}, ValueError, r"params\.weights two constraints"),
    ],
)
def test_bad_input_names_the_leaf(pack, solver, support, error, message):
    with pytest.raises(error, match=message):
        SOLVERS[solver](start(pack), support)


def test_a_bound_broadcasts_to_its_leaf_or_is_named():
    params, lower = {"w": np.full((2, 2), 5.0)}, {"w": np.array([1.0, 2.0])}
    assert fg.minimize(lambda p: np.sum(p["w"]), params, lower=lower, jit=False).params["w"].tolist() == [[1, 2]] * 2
    with pytest.raises(ValueError, match=r"bounds\.w: expected a number or shape \(2, 2\), found \(3,\)"):
        fg.least_squares(lambda p: p["w"], params, bounds=({"w": np.ones(3)}, None))


def test_a_leaf_has_a_support_or_a_bound():
    with pytest.raises(ValueError, match=r"params\.noise\.cov has both a support and a bound"):
        fg.minimize(likelihood, start(), support=SUPPORT, upper={"noise": 3})
    with pytest.raises(TypeError, match="as support="):
        fg.minimize(likelihood, start(), constraints={"weights": simplex})
