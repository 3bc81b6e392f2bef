"""Paths of a double well with multiplicative noise, each with a key of its own, by 100 Euler-Maruyama steps in
float32: the mean square of their ends, and its gradient by three parameters. Both libraries sample a Brownian path
that does not depend on the steps. Their paths differ, so their results agree only to the sampling error."""

import numpy as np

DT, U0, PARAMETERS = 0.01, np.float32(0.5), np.array([1.0, 0.8, 0.3], np.float32)


def drift(t, u, p):
    return p[0] * u - p[1] * u**3


def diffusion(t, u, p):
    return p[2] * (1 + 0.1 * u * u)


def with_flatgrad(paths, gpu=False):
    import flatgrad as fg

    def loss(p, keys):
        ends = fg.vmap(lambda key: fg.sde.solve(drift, diffusion, U0, (0, 1), p, key=key, dt=DT).u_end)(keys)
        return np.mean(ends**2)

    both, arguments = fg.jit(fg.value_and_grad(loss)), (PARAMETERS, fg.random.split(fg.random.key(0), paths))
    arguments = fg.to_gpu(arguments) if gpu else arguments
    return lambda: fg.to_cpu(both(*arguments)) if gpu else both(*arguments)


def with_diffrax(paths, gpu=False):
    """The tree is as shallow as these steps allow. With a checkpoint per step, the adjoint computes nothing twice."""
    import diffrax
    import jax
    import jax.numpy as jnp

    def end(p, key):
        path = diffrax.VirtualBrownianTree(0, 1, tol=DT / 2, shape=(), key=key)
        terms = diffrax.MultiTerm(diffrax.ODETerm(drift), diffrax.ControlTerm(diffusion, path))
        options = {"adjoint": diffrax.RecursiveCheckpointAdjoint(checkpoints=101), "max_steps": 101}
        return diffrax.diffeqsolve(terms, diffrax.Euler(), 0, 1, DT, U0, p, **options).ys[0]

    both = jax.jit(jax.value_and_grad(lambda p, keys: jnp.mean(jax.vmap(end, (None, 0))(p, keys) ** 2)))
    arguments = jax.device_put(PARAMETERS), jax.random.split(jax.random.key(0), paths)
    return lambda: jax.device_get(both(*arguments))
