"""The value and gradient of ADBench's Gaussian mixture objective (Srajer, Kukelova and Fitzgibbon, 2018), on random
float64 inputs: 1,000 points, 10 dimensions and 25 components. Its constant terms are left out.

Component k has the weight softmax(alpha)[k], the mean means[k] and the precision Q'Q, where Q has exp(q[k]) on its
diagonal and lower[k] below it. The Wishart prior has gamma = 1 and m = 0."""

import numpy as np

N, D, K = 1000, 10, 25
_rng = np.random.default_rng(0)
POINTS = _rng.standard_normal((N, D))
PARAMS = tuple(0.3 * _rng.standard_normal(shape) for shape in [K, (K, D), (K, D), (K, D * (D - 1) // 2)])
BELOW = np.tri(D, k=-1)
PLACES = np.maximum(BELOW.cumsum().reshape(D, D) - 1, 0).astype(int)


def _objective(xp, logsumexp, constant=lambda array: array):
    below, places, eye = map(constant, (BELOW, PLACES, np.eye(D)))

    def objective(params, x):
        alpha, means, q, lower = params
        Q = lower[:, places] * below + xp.exp(q)[:, None] * eye
        whitened = (x - means[:, None]) @ Q.mT
        terms = (alpha + q.sum(1))[:, None] - 0.5 * (whitened**2).sum(2)
        prior = 0.5 * ((xp.exp(q) ** 2).sum() + (lower**2).sum())
        return logsumexp(terms, 0).sum() - N * logsumexp(alpha, 0) + prior

    return objective


def _repeated(both, params, x):
    def call():
        value, grads = both(params, x)
        return [float(value), *map(np.asarray, grads)]

    return call


def with_flatgrad():
    import flatgrad as fg

    return _repeated(fg.jit(fg.value_and_grad(_objective(np, fg.special.logsumexp))), PARAMS, POINTS)


def with_jax():
    import jax

    jax.config.update("jax_enable_x64", True)
    both = jax.jit(jax.value_and_grad(_objective(jax.numpy, jax.nn.logsumexp)))
    return _repeated(both, *jax.device_put((PARAMS, POINTS)))


def with_torch():
    import torch

    objective = _objective(torch, torch.logsumexp, torch.tensor)

    def both(params, x):
        value = objective(params, x)
        return value.detach(), torch.autograd.grad(value, params)

    return _repeated(both, [torch.tensor(p, requires_grad=True) for p in PARAMS], torch.tensor(POINTS))
