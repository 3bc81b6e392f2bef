"""Fit a rational function to measurements of electron mobility, and compare with NIST's certified answer.

data/Thurber.dat is from NIST's Statistical Reference Datasets (R. Thurber, NIST), which are in the public domain.
"""

from pathlib import Path

import numpy as np

import flatgrad as fg

lines = (Path(__file__).parent / "data" / "Thurber.dat").read_text().splitlines()
start, _, certified, certified_errors = np.loadtxt([line.split("=")[1] for line in lines[40:47]]).T
mobility, log_density = np.loadtxt(lines[60:]).T


def model(p, x):
    return np.polyval(p["above"][::-1], x) / (1 + x * np.polyval(p["below"][::-1], x))


def fit_to(measured):
    return fg.least_squares(lambda p: model(p, log_density) - measured, {"above": start[:4], "below": start[4:]})


fit = fit_to(mobility)
values, errors = (np.concatenate([part["above"], part["below"]]) for part in (fit.params, fit.standard_errors))
print(f"{fit.steps} steps; residual sum of squares {2 * fit.cost:.4f}")
for i, row in enumerate(zip(values, errors, certified, certified_errors, strict=True), 1):
    print("b{} = {:12.6f} +- {:9.6f}   certified: {:12.6f} +- {:9.6f}".format(i, *row))
assert np.allclose(values, certified, rtol=1e-6) and np.allclose(errors, certified_errors, rtol=1e-5)

# The fit is differentiable: which measurement does the prediction at x = 0 lean on most?
influence = fg.grad(lambda measured: model(fit_to(measured).params, 0.0))(mobility)
most = np.argmax(np.abs(influence))
print(f"the prediction at 0 moves by {influence[most]:.3f} per unit of the measurement at {log_density[most]}")
