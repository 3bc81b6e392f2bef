"""Draws against closed forms. The limit is 4.5 standard errors, which chance exceeds once in 150,000 times."""

import _thread
import contextlib
import functools
import math
import sqlite3
import threading
import warnings

import numpy as np
import pytest
import scipy.stats as stats
from oracles import assert_same

import flatgrad as fg
from flatgrad.ad.transforms.compiled import Jitted
from flatgrad.constraints import interval, ordered, positive, positive_definite, simplex
from flatgrad.sampling import running
from flatgrad.sampling.metric import estimated, unit_metric
from flatgrad.sampling.posterior import diagnosed

sample = functools.partial(fg.sample, key=0, progress=False)
slow = pytest.mark.slow


def assert_follows(draws, distribution):
    """The share of the draws below each of five quantiles, for each element of ``(chains, draws, ...)``."""
    levels = np.array([0.02, 0.2, 0.5, 0.8, 0.98])
    below = (distribution.cdf(draws)[..., None] < levels).astype(float)
    sizes = diagnosed(below)[1]
    assert np.all(sizes > draws.shape[0] * draws.shape[1] / 40)
    assert np.max(np.abs(below.mean((0, 1)) - levels) / np.sqrt(levels * (1 - levels) / sizes)) < 4.5


def standard(x):
    return -np.sum(x**2) / 2


ALPHA, SCALE = np.array([2.0, 3.0, 5.0]), np.array([[2.0, 0.6], [0.6, 1.0]])
SUPPORT = {"rate": positive, "share": interval(1, 3), "w": simplex, "cuts": ordered, "cov": positive_definite}


def conjugate(p, alpha):
    cov, share = p["cov"], (p["share"] - 1) / 2
    wishart = 2.5 * np.log(cov[0, 0] * cov[1, 1] - cov[0, 1] ** 2) - np.sum(np.linalg.inv(SCALE) * cov) / 2
    gamma, beta = 2 * np.log(p["rate"]) - 100 * p["rate"], np.log(share) + 4 * np.log1p(-share)
    return gamma + beta + (alpha - 1) @ np.log(p["w"]) + standard(p["cuts"]) + wishart


@pytest.mark.filterwarnings("ignore:. of 20000 draws")
@pytest.mark.parametrize("pack", [fg.ComponentArray, pytest.param(dict, marks=slow)])
def test_each_support_gives_its_closed_form_from_one_trace(pack, monkeypatch):
    traces, trace = [], Jitted._trace
    monkeypatch.setattr(Jitted, "_trace", lambda self, *args: traces.append(self) or trace(self, *args))
    start = pack({"rate": 1.0, "share": 2.0, "w": np.full(3, 1 / 3), "cuts": np.arange(3.0), "cov": np.eye(2)})
    posterior = sample(conjugate, start, ALPHA, support=SUPPORT, draws=5000, target_accept=0.9, strict=True)
    draws = posterior.draws
    assert type(draws) is type(posterior.ess) is type(posterior.r_hat) is pack
    assert draws["cov"].shape == (4, 5000, 2, 2) and posterior.ess["cov"].shape == (2, 2)
    assert_follows(draws["rate"], stats.gamma(3, scale=0.01))
    assert_follows(draws["share"], stats.beta(2, 5, 1, 2))
    assert_follows(draws["w"], stats.beta(ALPHA, 10 - ALPHA))
    assert_follows(stats.norm.cdf(draws["cuts"]), stats.beta([1, 2, 3], [3, 2, 1]))
    for v in np.array([[1, 0], [0, 1], [1, -1]]):
        assert_follows(draws["cov"] @ v @ v / (v @ SCALE @ v), stats.chi2(8))

    line = next(line for line in repr(posterior).splitlines() if line.startswith("w[1]"))
    w = draws["w"][..., 1]
    expected = [w.mean(), w.std(), *np.quantile(w, [0.05, 0.5, 0.95]), posterior.ess["w"][1], posterior.r_hat["w"][1]]
    np.testing.assert_allclose(list(map(float, line.split()[1:])), expected, rtol=1e-3, atol=1e-3)

    other = sample(conjugate, start, ALPHA[::-1].copy(), support=SUPPORT, key=1, chains=2, strict=True)
    assert_follows(other.draws["w"], stats.beta(ALPHA[::-1], 10 - ALPHA[::-1]))
    assert len(traces) == 1


@slow
@pytest.mark.parametrize("size", [8, 200])
def test_a_normal_distribution_with_wild_scales_and_a_narrow_direction(size):
    scales = np.logspace(-6, 6, size)

    def log_density(x):
        return standard(z := x / scales - 30) - 50 * np.sum(z) ** 2

    posterior = sample(log_density, np.zeros(size))
    z, variance = posterior.draws / scales - 30, 1 / (1 + 100 * size)
    assert_follows(z, stats.norm(0, np.sqrt(1 - 100 * variance)))
    assert_follows(z.sum(-1), stats.norm(0, np.sqrt(size * variance)))
    assert posterior.divergences == 0 and np.mean(posterior.stats["n_steps"]) < 32 and posterior.ess.min() > 1500


@slow
def test_a_long_run_shows_no_bias():
    """Long steps exercise the weights within a trajectory, and a shallow tree exercises the depth limit."""
    for options in ({"target_accept": 0.6}, {"max_depth": 2}):
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            posterior = sample(lambda x: np.sum(3 * x - np.exp(x)), np.zeros(3), draws=100_000, **options)
        assert_follows(posterior.draws, stats.loggamma(3))
    assert posterior.stats["n_steps"].max() == 3


def simulated(rng):
    p = {"mean": rng.normal(), "spread": rng.lognormal(-1, 0.5), "z": rng.normal(size=4), "w": rng.dirichlet(ALPHA)}
    return p, rng.poisson(rates(p))


def rates(p):
    return 10 * np.outer(np.exp(p["mean"] + p["spread"] * p["z"]), p["w"])


def log_likelihood(p, counts):
    return np.sum(counts * np.log(rates(p)) - rates(p))


@slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_simulation_based_calibration():
    """The rank of the true value among the draws is uniform (Talts et al., 2018), and is not if the prior is wrong."""

    def log_density(p, counts, mistake):
        spread = standard(2 * (np.log(p["spread"]) + 1)) - (1 - mistake) * np.log(p["spread"])
        return (
            standard(p["mean"]) + spread + standard(p["z"]) + (ALPHA - 1) @ np.log(p["w"]) + log_likelihood(p, counts)
        )

    def quantities(p, counts):
        return np.hstack([*fg.tree.leaves(p), log_likelihood(p, counts)])

    def p_values(mistake):
        rng, ranks = np.random.default_rng(0), []
        start = {"mean": 0.0, "spread": 1.0, "z": np.zeros(4), "w": np.full(3, 1 / 3)}
        options = {"support": {"spread": positive, "w": simplex}, "chains": 1, "warmup": 300, "draws": 490}
        for key in range(1000):
            truth, counts = simulated(rng)
            draws = sample(log_density, start, counts, mistake, key=key, **options).draws
            thinned = [quantities({name: x[0, k] for name, x in draws.items()}, counts) for k in range(0, 490, 10)]
            ranks.append(np.sum(np.array(thinned) < quantities(truth, counts), 0))
        return [stats.chisquare(np.bincount(own // 5, minlength=10)).pvalue for own in np.transpose(ranks)]

    assert min(p_values(0.0)) > 1e-3
    assert min(p_values(1.0)) < 1e-6


@slow
def test_a_funnel_diverges_only_in_its_centred_form():
    def centred(p):
        return standard(p["v"] / 3) + standard(p["x"] * np.exp(-p["v"] / 2)) - 4.5 * p["v"]

    start = {"v": 0.0, "x": np.zeros(9)}
    with pytest.warns(RuntimeWarning) as caught:
        posterior = sample(centred, start, draws=5000)
    assert any(f"{posterior.divergences} of 20000 draws ended in a divergence" in str(w.message) for w in caught)
    assert {w.filename for w in caught} == {__file__}
    assert np.median(posterior.draws["v"][posterior.stats["diverging"]]) < -1  # in the neck
    with warnings.catch_warnings(action="error"):
        assert_follows(sample(lambda p: standard(p["v"] / 3) + standard(p["x"]), start).draws["v"], stats.norm(0, 3))


@slow
def test_chains_in_two_modes_give_a_warning():
    with pytest.warns(RuntimeWarning, match=r"not mixed: r_hat of x\[1\] is"):
        sample(lambda p: standard(p["x"][0]) + standard(abs(p["x"][1]) - 30), {"x": np.zeros(2)}, chains=16)


@slow
def test_a_flat_density_gives_a_warning_even_if_the_chains_overflow():
    with pytest.warns(RuntimeWarning, match="draws of x have overflowed"):
        sample(lambda p: 0.0, {"x": np.zeros(2)}, warmup=20_000, max_depth=2)


def with_a_wall(x):
    if x > 1:
        return -np.inf
    return standard(x)


def with_a_blow_up(k):
    """The solution is 1 / (1 - k t), and the last term is 0 for as long as that exists."""
    u = fg.ode.solve(lambda t, u, k: k * u**2, 1.0, (0, 1), k, rtol=1e-8, atol=1e-10, max_steps=500).u_end
    return standard(k) + (1 / u - 1 + k)


@slow
@pytest.mark.parametrize(
    "log_density",
    [
        with_a_wall,
        with_a_blow_up,
        lambda x: standard(x) + 0 * math.log(1 - x),
        lambda x: standard(x) + 0 * np.linalg.cholesky(np.diag([1 - x, 1]))[0, 0],
    ],
    ids=["wall", "ode", "domain", "cholesky"],
)
def test_a_point_without_a_density_is_rejected(log_density):
    with pytest.warns(RuntimeWarning, match="without a density"):
        assert_follows(sample(log_density, 0.0, draws=10_000, strict=True).draws, stats.truncnorm(-np.inf, 1))


@slow
@pytest.mark.parametrize("pack", [dict, fg.ComponentArray])
def test_under_jit_and_vmap(pack):
    def run(rate, key):
        start, options = pack({"k": np.ones(2)}), {"support": positive, "target_accept": 0.95}
        return sample(lambda p, rate: np.sum(4 * np.log(p["k"]) - rate * p["k"]), start, rate, key=key, **options)

    keys, rates = fg.random.split(fg.random.key(0)), np.array([1.0, 50.0])
    found = fg.jit(run, strict=True)(2.0, keys[0])
    assert_follows(found.draws["k"], stats.gamma(5, scale=0.5))
    np.testing.assert_allclose([found.r_hat["k"], found.ess["k"]], diagnosed(found.draws["k"]))
    for draws, rate in zip(fg.jit(fg.vmap(run), strict=True)(rates, keys).draws["k"], rates, strict=True):
        assert_follows(draws, stats.gamma(5, scale=1 / rate))
    with pytest.raises(TypeError, match="draws have no derivative"):
        fg.jit(fg.grad(lambda rate: np.mean(run(rate, keys[0]).draws["k"])))(1.0)


@slow
def test_the_draws_depend_on_the_key_alone(monkeypatch):
    first = sample(standard, np.zeros(3))
    assert len(np.unique(first.draws[:, -1])) == 12
    assert not np.isin(sample(standard, np.zeros(3), key=1).draws, first.draws).any()
    for threads, interval_ in [(1, 1.0), (4, 1e-5)]:
        monkeypatch.setattr(running, "thread_count", lambda threads=threads: threads)
        monkeypatch.setattr(running, "INTERVAL", interval_)
        assert np.array_equal(sample(standard, np.zeros(3), key=fg.random.key(0)).draws, first.draws)


@slow
@pytest.mark.filterwarnings("ignore:the chains have not mixed")
def test_python_runs_the_same_sampler():
    def with_a_database(x):
        sqlite3.connect(":memory:").close()
        return standard(x)

    options = {"warmup": 0, "draws": 30, "chains": 2}
    compiled = sample(standard, np.zeros(2), **options)
    with fg.debug.no_jit():
        assert_same(sample(standard, np.zeros(2), **options).draws, compiled.draws, rtol=1e-7)
    with pytest.warns(fg.FallbackWarning, match="calls connect"):
        assert_same(sample(with_a_database, np.zeros(2), **options).draws, compiled.draws, rtol=1e-7)
    with pytest.raises(fg.TraceError, match="calls connect"):
        sample(with_a_database, np.zeros(2), strict=True, **options)


@slow
def test_other_leaves_and_a_density_from_scipy():
    def log_density(p, y):
        return np.sum(stats.norm.logpdf(y, p["mean"])) - abs(p["z"]) ** 2 + standard(p["pair"][1] - p["pair"][0])

    start = {"mean": np.float32(0), "z": 1j, "pair": [1, 0.0], "name": "text"}
    with pytest.warns(UserWarning, match="integer stays fixed"):
        posterior = sample(log_density, start, [1, 2, 3, 6])
    draws = posterior.draws
    assert draws["mean"].dtype == np.float32 and draws["name"] == "text" and posterior.ess["pair"][0] is None
    assert_follows(draws["mean"], stats.norm(3, 0.5))
    assert_follows(np.stack([draws["z"].real, draws["z"].imag], -1), stats.norm(0, 0.5**0.5))
    assert_follows(draws["pair"][1], stats.norm(1))
    assert "z.imag" in posterior.summary()


@slow
def test_ctrl_c_stops_the_threads(monkeypatch):
    monkeypatch.setattr(running, "thread_count", lambda: 2)
    sample(standard, np.zeros(3))
    before, timer = threading.active_count(), threading.Timer(0.5, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        sample(standard, np.zeros(3), warmup=10**9)
    timer.join()
    assert threading.active_count() <= before


@pytest.mark.oracle
@pytest.mark.filterwarnings("ignore:the chains have not mixed")
def test_arviz_reads_the_result():
    arviz = pytest.importorskip("arviz")
    start = fg.ComponentArray(a=0.0, part={"b": np.zeros((2, 3))})
    with fg.debug.no_jit():
        posterior = sample(lambda p: standard(p.data), start, draws=40, warmup=20, chains=2)
    data = posterior.to_arviz()
    np.testing.assert_array_equal(data.posterior["part.b"], posterior.draws.part.b)
    np.testing.assert_array_equal(data.sample_stats["energy"], posterior.stats["energy"])
    np.testing.assert_allclose(arviz.ess(data)["part.b"], posterior.ess.part.b)
    np.testing.assert_allclose(arviz.rhat(data)["a"], posterior.r_hat.a)


def test_the_summary_resolves_the_spread_and_repr_cuts_a_long_array():
    draws = {"far": 1e6 + np.array([[0, 0.02]]), "tiny": np.array([[1e-9, 3e-9]]), "x": np.zeros((1, 2, 20))}
    ones = fg.tree.map(lambda x: np.ones(x.shape[2:]), draws)
    posterior = fg.Posterior(draws, ones, ones, 0, {"lp": np.zeros((1, 2))})
    rows = [line.split() for line in repr(posterior).splitlines()]
    assert rows[1][:2] == ["far", "1000000.0100"] and rows[2][:3] == ["tiny", "2.00e-09", "1.00e-09"]
    assert "(8 more)" in repr(posterior) and "x[19]" in posterior.summary()


@pytest.mark.parametrize("jit", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize(
    ("log_density", "error", "message"),
    [
        (lambda p: np.log(p["a"] - 2), ValueError, "the log density is nan at the starting point"),
        (lambda p: np.sum(np.sqrt(p["b"])), ValueError, r"gradient of the log density by params\.b is not finite"),
        (lambda p: p["b"], TypeError, "the log density must return one number"),
        (lambda p: with_a_blow_up(2 * p["a"]), fg.ode.SolveError, "the solve stopped"),
    ],
    ids=["value", "gradient", "vector", "solve"],
)
def test_a_bad_start_is_explained(log_density, error, message, jit):
    with contextlib.nullcontext() if jit else fg.debug.no_jit(), pytest.raises(error, match=message):
        sample(log_density, {"a": 1.0, "b": np.zeros(2)}, chains=1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"draws": 1e3}, TypeError, "draws must be an integer"),
        ({"chains": 0}, ValueError, "chains must be at least 1"),
        ({"warmup": -1}, ValueError, "warmup must be at least 0"),
        ({"max_depth": 21}, ValueError, "max_depth must be at most 20"),
        ({"target_accept": 80}, ValueError, "target_accept must lie between 0 and 1"),
        ({"key": 0.5}, TypeError, "a seed is one integer"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        sample(standard, 0.0, **options)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="log_density must be a function"):
        sample({"a": 0.0}, standard)
    with pytest.raises(ValueError, match=r"params\.b is not finite"):
        sample(lambda p: standard(p["a"]), {"a": 0.0, "b": np.array([0, np.nan])})


@pytest.mark.parametrize("rows", [12, 256])
def test_the_metric_finds_a_narrow_direction_among_many(rows):
    """Twelve rows span fewer directions than the metric has."""
    size, rng = 100, np.random.default_rng(0)
    narrow, z = np.full(size, size**-0.5), rng.normal(size=(256, size))
    along = np.outer(z @ narrow, narrow)
    with np.errstate(invalid="ignore"):
        metric = estimated(unit_metric(size), z - 0.95 * along, -z - 19 * along, rows)
    directions = metric.directions[: metric.rank]
    np.testing.assert_allclose(directions @ directions.T, np.eye(metric.rank), atol=1e-9)
    assert abs(directions[0] @ narrow) > 0.8 and metric.factors[0] < 0.5
