"""The likelihood of 100,000 returns under a GJR-GARCH model with Student's t errors."""

import math

import numpy as np

from benchmarks.workloads.plain.foreign import enzyme


def data(n=100_000):
    returns = np.random.default_rng(0).standard_t(6, n) * (1 + 0.5 * np.sin(np.arange(n) / 200))
    return np.array([0.02, 0.05, 0.03, 0.04, 0.08, 0.9, 7.0]), returns


def program(p, returns):
    mu, phi, omega, alpha, gamma, beta, nu = p
    constant = math.lgamma((nu + 1) / 2) - math.lgamma(nu / 2) - 0.5 * math.log(math.pi * (nu - 2))
    variance, total = 1.0, 0.0
    for t in range(1, len(returns)):
        shock = returns[t] - mu - phi * returns[t - 1]
        total += constant - 0.5 * math.log(variance) - (nu + 1) / 2 * math.log(1 + shock**2 / (variance * (nu - 2)))
        if shock < 0:
            variance = omega + (alpha + gamma) * shock**2 + beta * variance
        else:
            variance = omega + alpha * shock**2 + beta * variance
    return total


def _constant(jax, nu):
    return jax.lax.lgamma((nu + 1) / 2) - jax.lax.lgamma(nu / 2) - 0.5 * jax.numpy.log(math.pi * (nu - 2))


def for_jax(jax, jnp):
    def f(p, returns):  # the scan holds the recurrence alone
        mu, phi, omega, alpha, gamma, beta, nu = p
        shock = returns[1:] - mu - phi * returns[:-1]
        news = omega + jnp.where(shock < 0, alpha + gamma, alpha) * shock**2
        variance = jax.lax.scan(lambda v, x: (x + beta * v, v), 1.0, news, unroll=4)[1]
        terms = 0.5 * jnp.log(variance) + (nu + 1) / 2 * jnp.log(1 + shock**2 / (variance * (nu - 2)))
        return len(shock) * _constant(jax, nu) - terms.sum()

    return f


SOURCE = """
double mu = p[0], phi = p[1], omega = p[2], alpha = p[3], gamma = p[4], beta = p[5], nu = p[6], variance = 1;
FOR(t, 1, LEN(returns)) {
  double shock = returns[t] - mu - phi * returns[t - 1];
  total -= 0.5 * log(variance) + (nu + 1) / 2 * log(1 + shock * shock / (variance * (nu - 2)));
  variance = omega + (shock < 0 ? alpha + gamma : alpha) * shock * shock + beta * variance;
}
"""


def for_enzyme(jax, _):
    loop = enzyme(jax, "p returns", SOURCE)
    return lambda p, returns: (len(returns) - 1) * _constant(jax, p[6]) + loop(p, returns)
