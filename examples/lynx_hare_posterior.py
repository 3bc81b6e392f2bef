"""The posterior of the Lotka-Volterra model, given the Hudson's Bay Company's records of hare and lynx pelts. Writes
lynx_hare_posterior.png, with a band for the populations and a wider one for a year's record."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import flatgrad as fg
from flatgrad import constraints, ode

table = np.loadtxt(Path(__file__).parent / "data" / "lynx_hare.csv", delimiter=",", skiprows=2)
years, pelts = table[:, 0], table[:, 1:]


def growth(t, u, rates):
    (hare, lynx), (a, b, c, d) = u, rates
    return np.stack([(a - b * lynx) * hare, (d * hare - c) * lynx])


def predict(p, times):
    return ode.solve(growth, p.first, (years[0], years[-1]), p.rates, saveat=times, rtol=1e-6, max_steps=1000).u


def lognormal(x, median, sigma):
    return -np.sum((np.log(x / median) / sigma) ** 2 / 2 + np.log(x * sigma))


def log_density(p):
    prior = lognormal(p.rates, np.array([1, 0.05, 1, 0.05]), 0.5) + lognormal(p.first, 10, 1)
    return prior + lognormal(p.noise, np.exp(-1), 1) + lognormal(pelts, predict(p, years), p.noise)


start = fg.ComponentArray(rates=np.array([0.5, 0.025, 0.8, 0.025]), first=pelts[0], noise=np.full(2, 0.5))
posterior = fg.sample(log_density, start, key=0, support=constraints.positive)
print(posterior)

times = np.linspace(years[0], years[-1], 200)
populations = fg.jit(fg.vmap(fg.vmap(lambda p: predict(p, times))))(posterior.draws)  # chain, draw, time, species
records = np.random.default_rng(0).lognormal(np.log(populations), posterior.draws.noise[:, :, None])

figure, axes = plt.subplots(2, sharex=True, figsize=(8, 6), layout="constrained")
for k, (axis, name) in enumerate(zip(axes, ["hare", "lynx"], strict=True)):
    for label, draws, alpha in [("90% of records", records, 0.2), ("90% for the population", populations, 0.45)]:
        low, high = np.quantile(draws[..., k], [0.05, 0.95], axis=(0, 1))
        axis.fill_between(times, low, high, color="C0", alpha=alpha, linewidth=0, label=label)
    axis.plot(times, np.median(populations[..., k], axis=(0, 1)), "C0", label="median")
    axis.plot(years, pelts[:, k], "ko", label="records")
    axis.set(ylabel=f"{name} pelts (thousands)", xticks=years[::4])
figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
figure.savefig("lynx_hare_posterior.png")
