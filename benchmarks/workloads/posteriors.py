"""NUTS in float64: four chains of 1,000 warm-up iterations and 1,000 draws, aiming at an acceptance rate of 0.8. The
time is that for a thousand effective samples of the worst parameter, by the bulk estimate, warm-up included.

``regression`` has a non-centred intercept and slope for each of 85 groups, and 919 observations. ``lynx_hare`` is the
Lotka-Volterra model with log-normal errors, solved to 1e-6. NumPyro gets a dense metric for that, which suits it best.
"""

import itertools
import os
from pathlib import Path

import numpy as np

CHAINS, GROUPS = 4, 85
RATES = np.array([1, 0.05, 1, 0.05])  # the medians of their priors


def _observations():
    rng = np.random.default_rng(0)
    group, x = rng.integers(0, GROUPS, 919), rng.normal(1, 1, 919)
    intercepts, slopes = rng.normal(1.5, 0.5, GROUPS), rng.normal(-0.6, 0.3, GROUPS)
    return group, x, rng.normal(intercepts[group] + slopes[group] * x, 0.7)


def _records():
    table = np.loadtxt(Path(__file__).parents[2] / "examples" / "data" / "lynx_hare.csv", delimiter=",", skiprows=2)
    return table[:, 0] - table[0, 0], table[:, 1:]


def _start(model):
    if model == "regression":
        return {"mean": np.zeros(2), "spread": np.ones(2), "noise": 1.0, "a": np.zeros(GROUPS), "b": np.zeros(GROUPS)}
    return {"rates": np.array([0.5, 0.025, 0.8, 0.025]), "first": _records()[1][0], "noise": np.full(2, 0.5)}


class _Runs:
    """Each call samples with a new seed, and gives the posterior means of all but the groups' own parameters."""

    def __init__(self, model, sample):
        self.names, self.sample, self.seeds, self.runs = list(_start(model)), sample, itertools.count(), []

    def __call__(self):
        draws = self.sample(next(self.seeds))
        self.runs.append({name: np.asarray(draws[name]) for name in self.names})
        return [self.runs[-1][name].mean((0, 1)) for name in self.names[:3]]

    def work(self, calls):
        """Thousands of effective samples in the last calls. The tests hold this estimate to ArviZ's."""
        from flatgrad.sampling.posterior import diagnosed

        sizes = [min(diagnosed(draws)[1].min() for draws in run.values()) for run in self.runs[-calls:]]
        self.runs.clear()
        return float(sum(sizes)) / 1000


def with_flatgrad(model):
    import flatgrad as fg

    def regression(p, group, x, y):
        intercepts, slopes = p["mean"][0] + p["spread"][0] * p["a"], p["mean"][1] + p["spread"][1] * p["b"]
        errors = (y - intercepts[group] - slopes[group] * x) / p["noise"]
        squares = sum(np.sum(z**2) for z in (errors, p["a"], p["b"], p["mean"] / 5, p["spread"], p["noise"]))
        return -squares / 2 - len(y) * np.log(p["noise"])

    def growth(t, u, k):
        return np.stack([(k[0] - k[1] * u[1]) * u[0], (k[3] * u[0] - k[2]) * u[1]])

    def lognormal(x, median, sigma):
        return -np.sum((np.log(x / median) / sigma) ** 2 / 2 + np.log(x * sigma))

    def lynx_hare(p, years, pelts):
        u = fg.ode.solve(growth, p["first"], (0, years[-1]), p["rates"], saveat=years, rtol=1e-6, max_steps=1000).u
        prior = lognormal(p["rates"], RATES, 0.5) + lognormal(p["first"], 10, 1) + lognormal(p["noise"], np.exp(-1), 1)
        return prior + lognormal(pelts, u, p["noise"])

    positive = fg.constraints.positive
    if model == "regression":
        density, data, support = regression, _observations(), {"spread": positive, "noise": positive}
    else:
        density, data, support = lynx_hare, _records(), positive
    options = {"chains": CHAINS, "support": support, "progress": False}
    return _Runs(model, lambda seed: fg.sample(density, _start(model), *data, key=seed, **options).draws)


def with_numpyro(model):
    import jax
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist
    from jax.experimental.ode import odeint
    from numpyro.infer import MCMC, NUTS, init_to_value

    is_parallel = len(os.sched_getaffinity(0)) > 1
    numpyro.enable_x64()
    numpyro.set_host_device_count(CHAINS if is_parallel else 1)

    def regression(group, x, y):
        mean = numpyro.sample("mean", dist.Normal(0, 5).expand([2]))
        spread = numpyro.sample("spread", dist.HalfNormal().expand([2]))
        a, b = (numpyro.sample(name, dist.Normal().expand([GROUPS])) for name in "ab")
        line = (mean[0] + spread[0] * a)[group] + (mean[1] + spread[1] * b)[group] * x
        numpyro.sample("y", dist.Normal(line, numpyro.sample("noise", dist.HalfNormal())), obs=y)

    def growth(u, t, k):
        return jnp.stack([(k[0] - k[1] * u[1]) * u[0], (k[3] * u[0] - k[2]) * u[1]])

    def lynx_hare(years, pelts):
        rates = numpyro.sample("rates", dist.LogNormal(np.log(RATES), 0.5))
        first = numpyro.sample("first", dist.LogNormal(np.log(10), 1).expand([2]))
        noise = numpyro.sample("noise", dist.LogNormal(-1, 1).expand([2]))
        u = odeint(growth, first, years, rates, rtol=1e-6, atol=1e-6, mxstep=1000)
        numpyro.sample("pelts", dist.LogNormal(jnp.log(u), noise), obs=pelts)

    program, data = (regression, _observations()) if model == "regression" else (lynx_hare, _records())

    def chain(key):
        kernel = NUTS(program, dense_mass=model == "lynx_hare", init_strategy=init_to_value(values=_start(model)))
        mcmc = MCMC(kernel, num_warmup=1000, num_samples=1000, progress_bar=False)
        mcmc.run(key, *data)
        return mcmc.get_samples()

    # Compiled as a whole, since MCMC.run would otherwise compile again on each call.
    chains = jax.pmap(chain) if is_parallel else jax.jit(lambda keys: jax.lax.map(chain, keys))
    return _Runs(model, lambda seed: chains(jax.random.split(jax.random.PRNGKey(seed), CHAINS)))


def with_nutpie(model):
    """On PyMC's model, compiled by Numba. PyTensor's own cache is an empty folder, like flatgrad's."""
    os.environ["PYTENSOR_FLAGS"] = f"base_compiledir={os.environ['FLATGRAD_CACHE']}"
    import nutpie
    import pymc

    group, x, y = _observations()
    with pymc.Model() as regression:
        mean, spread = pymc.Normal("mean", 0, 5, shape=2), pymc.HalfNormal("spread", shape=2)
        a, b = (pymc.Normal(name, shape=GROUPS) for name in "ab")
        line = (mean[0] + spread[0] * a)[group] + (mean[1] + spread[1] * b)[group] * x
        pymc.Normal("y", line, pymc.HalfNormal("noise"), observed=y)
    compiled = nutpie.compile_pymc_model(regression)
    options = {"chains": CHAINS, "tune": 1000, "draws": 1000, "save_warmup": False, "progress_bar": False}
    return _Runs(model, lambda seed: nutpie.sample(compiled, seed=seed + 1, **options).posterior)
