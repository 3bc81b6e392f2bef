"""Calibrate a rainfall-runoff model by gradient. The model is ordinary NumPy, with no flatgrad in it."""

import math

import numpy as np

import flatgrad as fg


class Catchment:
    """Snow melts into the soil, which spills into a chain of reservoirs that feeds the river."""

    def __init__(self, melt_rate, capacity, evaporation, outflow):
        self.melt_rate, self.capacity, self.evaporation, self.outflow = melt_rate, capacity, evaporation, outflow
        self.snow, self.soil, self.reservoirs = 0.0, 40.0, np.zeros(3)
        self.discharge = []

    @property
    def wetness(self):
        return min(self.soil / self.capacity, 1.0)

    def water_from(self, rain, temperature):
        if temperature < 0:
            self.snow += rain
            return 0.0
        melt = min(self.snow, self.melt_rate * temperature)
        self.snow -= melt
        return rain + melt

    def step(self, rain, temperature):
        water = self.water_from(rain, temperature)
        flow = water * self.wetness**2
        self.soil += water - flow - self.evaporation * math.sqrt(self.wetness) * max(temperature, 0) / 10
        assert self.soil > 0, f"the soil has dried out: {self.soil:.2f} mm"
        for k in range(len(self.reservoirs)):
            self.reservoirs[k] += flow
            flow = self.outflow * self.reservoirs[k]
            self.reservoirs[k] -= flow
        self.discharge.append(flow)

    def run(self, rain, temperature):
        for today in zip(rain, temperature, strict=True):
            self.step(*today)
        return np.array(self.discharge)


rng = np.random.default_rng(0)
days = np.arange(3650)
rain = rng.exponential(8, days.size) * (rng.random(days.size) < 0.35)
temperature = 6 - 11 * np.cos(2 * np.pi * days / 365) + rng.normal(0, 3, days.size)
truth = {"melt_rate": 3.0, "capacity": 150.0, "evaporation": 2.0, "outflow": 0.4}
observed = Catchment(**truth).run(rain, temperature) + rng.normal(0, 0.05, days.size)


def misfit(logs):
    model = Catchment(**{name: np.exp(logs[name]) for name in truth})
    return np.mean((model.run(rain, temperature) - observed) ** 2)


start = {"melt_rate": 2.0, "capacity": 220.0, "evaporation": 1.2, "outflow": 0.25}
result = fg.minimize(misfit, {name: np.log(value) for name, value in start.items()})
for name, value in truth.items():
    print(f"{name:12} {np.exp(result.params[name]):8.3f}   true value {value}")
