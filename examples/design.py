"""Shape a radiating fin so that a fixed amount of metal sheds the most heat.

The temperature along the fin solves a nonlinear system. The objective calls fg.root for it, which finds that the
Jacobian is tridiagonal, and the gradient costs one more sparse solve.
"""

import numpy as np

import flatgrad as fg

CELLS, RADIATION = 200, 2.0  # lengths are in those of the fin, and temperatures in that of its base
x = (np.arange(CELLS) + 0.5) / CELLS


def thickness(shape):
    """A positive profile with a mean of one."""
    profile = np.exp(np.interp(x, np.linspace(0, 1, len(shape)), shape))
    return profile / profile.mean()


def imbalance(temperature, width):
    """The heat that each cell gains by conduction, less what it radiates."""
    conductance = CELLS * np.concatenate([2 * width[:1], (width[:-1] + width[1:]) / 2])
    inflow = -conductance * np.diff(temperature, prepend=1.0)
    return inflow - np.append(inflow[1:], 0) - RADIATION * temperature**4 / CELLS


def heat(shape):
    temperature = fg.root(imbalance, np.ones(CELLS), thickness(shape))
    return RADIATION * np.mean(temperature**4)


uniform = np.zeros(9)
best = fg.minimize(lambda shape: -heat(shape) + 1e-5 * np.sum(np.diff(shape) ** 2), uniform).params
print("thickness from base to tip:", thickness(best)[::22].round(2))
print(f"heat shed: {heat(uniform):.4f} if uniform, {heat(best):.4f} if shaped")
print(f"gain: {100 * (heat(best) / heat(uniform) - 1):.1f}%")
