"""Fit two peaks on a decaying background with SciPy's least_squares and a compiled, exact Jacobian."""

import numpy as np
from scipy.optimize import least_squares

import flatgrad as fg


def spectrum(p, t):
    level, decay = p[:2]
    y = level * np.exp(-decay * t)
    for height, centre, width in p[2:].reshape(-1, 3):
        y += height * np.exp(-(((t - centre) / width) ** 2))
    return y


def residuals(p, t, y):
    return spectrum(p, t) - y


names = ["level", "decay", "height 1", "centre 1", "width 1", "height 2", "centre 2", "width 2"]
truth = np.array([3.0, 0.3, 2.0, 3.5, 0.8, 1.2, 6.0, 1.1])
t = np.linspace(0, 10, 400)
y = spectrum(truth, t) + np.random.default_rng(0).normal(0, 0.05, t.size)

start = np.array([1.0, 0.1, 1.0, 3.0, 1.0, 1.0, 7.0, 1.0])
fit = least_squares(fg.jit(residuals), start, jac=fg.jit(fg.jacobian(residuals)), args=(t, y))

variance = 2 * fit.cost / (t.size - truth.size)
errors = np.sqrt(variance * np.diag(np.linalg.inv(fit.jac.T @ fit.jac)))
print(f"{fit.nfev} residuals and {fit.njev} Jacobians")
for name, value, error, true in zip(names, fit.x, errors, truth, strict=True):
    print(f"{name:9} {value:6.3f} +- {error:.3f}   (true: {true})")
assert np.all(np.abs(fit.x - truth) < 4 * errors)
