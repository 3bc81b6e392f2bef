"""Fit a model of an oral drug to 200 simulated patients, each with their own dose times and blood samples."""

import numpy as np

import flatgrad as fg
from flatgrad import ode

PATIENTS, DOSES, SAMPLES, HOURS = 200, 6, 8, 72
rng = np.random.default_rng(0)

# Arrays are rectangular, so a patient's missing doses are at infinity and missing samples are NaN.
dose_times = 12 * np.arange(DOSES) + rng.uniform(0, 4, (PATIENTS, DOSES))
dose_times[np.arange(DOSES) >= rng.integers(2, DOSES + 1, (PATIENTS, 1))] = np.inf
patients = {
    "weight": rng.uniform(50, 110, PATIENTS),
    "dose_times": dose_times,
    "amounts": rng.choice([100.0, 200.0], (PATIENTS, DOSES)),
    "sample_times": np.sort(rng.uniform(0, HOURS, (PATIENTS, SAMPLES))),
}
taken = rng.random((PATIENTS, SAMPLES)) < 0.8


def kinetics(t, u, rates):
    """Above a threshold the drug halves its own clearance. The solver finds that switch by itself."""
    absorbed = rates["absorption"] * u.gut
    removed = rates["elimination"] * u.blood
    if u.blood > rates["threshold"]:
        removed /= 2
    return fg.ComponentArray(gut=-absorbed, blood=absorbed - removed)


def swallow(t, u, rates, amount):
    u.gut += amount


def concentrations(p, patient):
    """One patient's samples, in mg/L. A dose reaches the gut after a lag, so its time is being fitted too."""
    size = patient["weight"] / 70
    volume = p.volume * size
    elimination = p.clearance * size**0.75 / volume
    rates = {"absorption": p.absorption, "elimination": elimination, "threshold": p.threshold * volume}
    doses = ode.PresetTimeCallback(patient["dose_times"] + p.lag, swallow, values=patient["amounts"])
    empty = fg.ComponentArray(gut=0.0, blood=0.0)
    solution = ode.solve(
        kinetics, empty, (0, HOURS), rates, saveat=patient["sample_times"], callbacks=[doses], rtol=1e-6
    )
    return solution.u.blood / volume


predict = fg.vmap(concentrations, in_axes=(None, 0))
truth = fg.ComponentArray(absorption=1.2, clearance=4.0, volume=35.0, lag=0.5, threshold=3.0)
measured = np.where(taken, fg.jit(predict)(truth, patients) + rng.normal(0, 0.1, taken.shape), np.nan)


def loss(log_p):
    return fg.losses.mse(predict(np.exp(log_p), patients), measured, where=taken)


guess = fg.ComponentArray(absorption=0.5, clearance=2.0, volume=20.0, lag=0.2, threshold=2.0)
result = fg.minimize(loss, np.log(guess))
print(f"{taken.sum()} samples, {result.nfev} gradients, residual {np.sqrt(result.fun):.3f} mg/L (noise: 0.1)")
for name, value in np.exp(result.params).items():
    print(f"  {name:<10} {value:6.2f}  (true: {truth[name]})")
