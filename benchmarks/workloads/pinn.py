"""One AdamW step on mean((u'' + sin(pi x))**2) at 128 points, for a tanh network 1-32-32-1."""

import numpy as np

from benchmarks.workloads import training

SIZES, POINTS = [1, 32, 32, 1], np.linspace(-1, 1, 128, dtype=np.float32)


def _loss(library, xp, apply):
    def loss(params, x):
        curvature = library.vmap(library.grad(library.grad(lambda x: apply(params, x[None])[0])))(x)
        return xp.mean((curvature + xp.sin(np.pi * x)) ** 2)

    return loss


def with_flatgrad():
    import flatgrad as fg

    loss = _loss(fg, np, training.flatgrad_network(SIZES))
    return training.flatgrad_training(loss, training.network(SIZES), POINTS)


def with_jax():
    import jax

    loss = _loss(jax, jax.numpy, lambda params, x: training.forward(jax.numpy, params, x))
    return training.jax_training(loss, training.network(SIZES), POINTS)


def with_torch():
    import torch

    def loss(model, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x[:, None]).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return torch.mean((curvature + torch.sin(np.pi * x.detach())) ** 2)

    return training.torch_training(loss, training.torch_network(SIZES), POINTS)
