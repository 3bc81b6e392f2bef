"""Fit the Hudson's Bay Company's records of hare and lynx pelts: first with the Lotka-Volterra equations, then with
a small network added to them. Writes lynx_hare.png."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import flatgrad as fg
from flatgrad import layers, ode, optim

table = np.loadtxt(Path(__file__).parent / "data" / "lynx_hare.csv", delimiter=",", skiprows=2)
years, pelts = table[:, 0], table[:, 1:]
network = layers.Chain(layers.Dense(2, 8, np.tanh), layers.Dense(8, 2))


def growth(t, u, p):
    (hare, lynx), (a, b, c, d) = u, np.exp(p.log_rates)
    rates = np.stack([a - b * lynx, d * hare - c])
    if "network" in p:
        rates += 0.1 * network(u / 25 - 1, p.network, {})[0]
    return rates * u


def predict(p, times):
    return ode.solve(growth, np.exp(p.log_start), (years[0], years[-1]), p, saveat=times, rtol=1e-6).u


def loss(p):
    return fg.losses.mse(predict(p, years), pelts)


classic = fg.minimize(loss, fg.ComponentArray(log_rates=np.log([0.5, 0.025, 0.8, 0.025]), log_start=np.log(pelts[0])))
print(f"Lotka-Volterra: mean squared error {classic.fun:.2f}")
print("  a = {:.4f}, b = {:.5f}, c = {:.4f}, d = {:.5f}".format(*np.exp(classic.params.log_rates)))

start = fg.ComponentArray(**classic.params, network=network.init(0, np.float64)[0])
start.network.layer_2.weight = 0  # so training starts from the classic fit
hybrid = fg.fit(
    lambda p, state, batch: loss(p), start, optim.adam(optim.cosine_decay_schedule(3e-3, 2000)), epochs=2000
)
print(f"with a network: mean squared error {hybrid.best_loss:.2f}, on the same 21 years that it was fitted to")

times = np.linspace(years[0], years[-1], 400)
figure, axes = plt.subplots(2, sharex=True, figsize=(8, 6), layout="constrained")
for axis, name, column in zip(axes, ["hare", "lynx"], pelts.T, strict=True):
    axis.plot(years, column, "ko", label="records")
    axis.set(ylabel=f"{name} pelts (thousands)", xticks=years[::4])
for label, params in [("Lotka-Volterra", classic.params), ("with a network", hybrid.best_params)]:
    for axis, curve in zip(axes, predict(params, times).T, strict=True):
        axis.plot(times, curve, label=label)
axes[0].legend()
figure.savefig("lynx_hare.png")
