"""Soft dynamic time warping of two series of 400 points, as a double loop."""

import math

import numpy as np


def data(n=400):
    rng = np.random.default_rng(0)
    return np.cumsum(rng.normal(size=n)) * 0.1, np.cumsum(rng.normal(size=n)) * 0.1


def program(x, y):
    n, m, gamma = len(x), len(y), 0.5
    R = np.full((n + 1, m + 1), 1e10)
    R[0, 0] = 0.0
    for i in range(1, n + 1):
        for j in range(1, m + 1):
            a, b, c = R[i - 1, j - 1], R[i - 1, j], R[i, j - 1]
            low = min(a, b, c)
            total = math.exp((low - a) / gamma) + math.exp((low - b) / gamma) + math.exp((low - c) / gamma)
            R[i, j] = (x[i - 1] - y[j - 1]) ** 2 + low - gamma * math.log(total)
    return R[n, m]


def for_jax(jax, jnp):
    def f(x, y):  # by antidiagonals
        n, m, gamma = len(x), len(y), 0.5
        j = np.arange(n + m - 1)[:, None] - np.arange(n)
        cost = jnp.where((j >= 0) & (j < m), (x - y[np.clip(j, 0, m - 1)]) ** 2, 1e10)

        def step(carry, d):
            a, b, c = carry[0][:-1], carry[1][:-1], carry[1][1:]
            low = jax.lax.stop_gradient(jnp.minimum(a, jnp.minimum(b, c)))
            new = (
                d
                + low
                - gamma * jnp.log(jnp.exp((low - a) / gamma) + jnp.exp((low - b) / gamma) + jnp.exp((low - c) / gamma))
            )
            return (carry[1], jnp.concatenate([jnp.full(1, 1e10), new])), None

        far = jnp.full(n + 1, 1e10)
        return jax.lax.scan(step, (far.at[0].set(0), far), cost)[0][1][-1]

    return f
