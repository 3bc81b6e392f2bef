"""The exact likelihood of a stationary series of 1,000 points, by the Durbin-Levinson recursion."""

import math

import numpy as np

from benchmarks.workloads.plain.foreign import enzyme


def data(n=1000):
    rng = np.random.default_rng(0)
    return np.array([1.0, 8.0, 0.3, 0.2]), np.sin(np.arange(n) / 15) + 0.5 * rng.normal(size=n)


def _autocovariance(xp, p, n):
    height, length, memory, noise = p
    lags = xp.arange(n)
    return height * (1 + (lags / length) ** 2) ** -memory + noise * (lags == 0)


def program(p, y):
    n = len(y)
    r, phi, old = _autocovariance(np, p, n), np.zeros(n), np.zeros(n)
    variance = r[0]
    total = math.log(variance) + y[0] ** 2 / variance
    for k in range(1, n):
        residual = r[k]
        for j in range(1, k):
            old[j] = phi[j]
            residual -= phi[j] * r[k - j]
        phi[k] = reflection = residual / variance
        for j in range(1, k):
            phi[j] = old[j] - reflection * old[k - j]
        variance *= 1 - reflection**2
        error = y[k]
        for j in range(1, k + 1):
            error -= phi[j] * y[k - j]
        total += math.log(variance) + error**2 / variance
    return total / 2


def for_jax(jax, jnp):
    def f(p, y):  # the filter is carried in both directions, so that a step shifts it and gathers nothing
        r, unit = _autocovariance(jnp, p, len(y)), jnp.zeros_like(y).at[0].set(1)

        def order(carry, _):
            forward, backward, variance = carry
            backward = jnp.pad(backward[:-1], (1, 0))
            reflection = backward @ r / variance
            forward, backward = forward - reflection * backward, backward - reflection * forward
            variance = variance * (1 - reflection**2)
            return (forward, backward, variance), (backward @ y, variance)

        error, variance = jax.lax.scan(order, (unit, unit, r[0]), length=len(y) - 1)[1]
        error, variance = jnp.append(y[0], error), jnp.append(r[0], variance)
        return jnp.sum(jnp.log(variance) + error**2 / variance) / 2

    return f


SOURCE = """
constexpr int n = LEN(y);
double phi[n] = {}, old[n] = {}, variance = r[0];
total = log(variance) + y[0] * y[0] / variance;
FOR(k, 1, n) {
  double residual = r[k], error = y[k];
  FOR(j, 1, k) old[j] = phi[j], residual -= phi[j] * r[k - j];
  double reflection = phi[k] = residual / variance;
  FOR(j, 1, k) phi[j] = old[j] - reflection * old[k - j];
  variance *= 1 - reflection * reflection;
  FOR(j, 1, k + 1) error -= phi[j] * y[k - j];
  total += log(variance) + error * error / variance;
}
total /= 2;
"""


def for_enzyme(jax, jnp):
    loop = enzyme(jax, "r y", SOURCE)
    return lambda p, y: loop(_autocovariance(jnp, p, len(y)), y)
