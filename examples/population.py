"""Calibrate a stochastic simulator by gradient. It is a plain class, with its own state and its own generator."""

import numpy as np

import flatgrad as fg
from flatgrad import optim


class Ponds:
    """In each pond a population grows towards a capacity, while good and bad years push it about."""

    def __init__(self, count, seed):
        self.rng = np.random.default_rng(seed)
        self.size = np.full(count, 5.0)
        self.year = 0

    def restock(self):
        self.size[:] = 5.0

    def step(self, growth, capacity, noise):
        """One year. It gives the mean and the spread of the logarithm of the sizes."""
        weather = self.rng.normal(0, noise, len(self.size))
        self.size *= np.exp(growth * (1 - self.size / capacity) + weather)
        self.year += 1
        return np.array([np.log(self.size).mean(), np.log(self.size).std()])


truth = {"growth": 0.5, "capacity": 200.0, "noise": 0.15}
region = Ponds(20_000, seed=0)
step = fg.jit(region.step, strict=True)
observed = np.array([step(**truth) for _ in range(20)])
print(f"observed {region.year} years, with {step.compilations} compilation")

model = Ponds(500, seed=1)


def misfit(logs, state, observed):
    rates = {name: np.exp(logs[name]) for name in truth}
    model.restock()
    return np.mean((np.array([model.step(**rates) for _ in observed]) - observed) ** 2)  # in new weather each time


start = {"growth": 0.2, "capacity": 80.0, "noise": 0.4}
logs = {name: np.log(value) for name, value in start.items()}
optimizer = optim.adam(optim.cosine_decay_schedule(0.1, 400))
run = fg.fit(misfit, logs, optimizer, observed, epochs=400, progress=False, strict=True)
found = {name: np.exp(run.params[name]) for name in truth}
for name, value in truth.items():
    print(f"{name:9} {found[name]:8.3f}   true value {value}")
error = max(abs(found[name] / truth[name] - 1) for name in truth)
print(f"simulated {model.year} years; largest error {error:.2%}")
