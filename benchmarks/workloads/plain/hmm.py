"""The scaled forward algorithm of a hidden Markov model: 12 Gaussian states, 10,000 steps."""

import numpy as np


def data(steps=10_000):
    rng = np.random.default_rng(0)
    return (rng.normal(size=(12, 12)), np.linspace(-2, 2, 12), np.zeros(12)), rng.normal(size=steps)


def program(params, ys):
    logits, mu, log_sigma = params
    A = np.exp(logits)
    A = A / A.sum(axis=1).reshape(-1, 1)
    sigma = np.exp(log_sigma)
    alpha, total = np.full(len(mu), 1 / len(mu)), 0.0
    for y in ys:
        alpha = (alpha @ A) * np.exp(-0.5 * ((y - mu) / sigma) ** 2) / sigma
        c = alpha.sum()
        alpha = alpha / c
        total += np.log(c)
    return total


def for_jax(jax, jnp):
    def f(params, ys):
        logits, mu, log_sigma = params
        A, sigma = jax.nn.softmax(logits, axis=1), jnp.exp(log_sigma)

        def step(alpha, b):
            alpha = (alpha @ A) * b
            return alpha / alpha.sum(), alpha.sum()

        B = jnp.exp(-0.5 * ((ys[:, None] - mu) / sigma) ** 2) / sigma
        return jnp.log(jax.lax.scan(step, jnp.full(len(mu), 1 / len(mu)), B)[1]).sum()

    return f
