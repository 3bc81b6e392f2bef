"""Kepler's equation for many orbits in float64, by Newton's method to 1e-8: the mean square of the solutions, and its
gradient with respect to all the eccentricities."""

import numpy as np


def _orbits(n):
    rng = np.random.default_rng(0)
    return rng.uniform(0, 0.7, n), rng.uniform(0.1, 6.2, n)


def with_flatgrad(n):
    import flatgrad as fg

    def angle(eccentricity, mean):
        return fg.root(lambda e: e - eccentricity * np.sin(e) - mean, mean, rtol=1e-8)

    both, orbits = fg.jit(fg.value_and_grad(lambda *own: np.mean(fg.vmap(angle)(*own) ** 2))), _orbits(n)
    return lambda: both(*orbits)


def with_optimistix(n):
    import jax
    import jax.numpy as jnp
    import optimistix

    jax.config.update("jax_enable_x64", True)

    def angle(eccentricity, mean):
        solver = optimistix.Newton(rtol=1e-8, atol=1e-8)
        return optimistix.root_find(lambda e, p: e - p[0] * jnp.sin(e) - p[1], solver, mean, (eccentricity, mean)).value

    both = jax.jit(jax.value_and_grad(lambda *own: jnp.mean(jax.vmap(angle)(*own) ** 2)))
    orbits = jax.device_put(_orbits(n))
    return lambda: jax.device_get(both(*orbits))
