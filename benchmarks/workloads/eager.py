"""The gradient of a tanh network's squared error, not compiled."""

import numpy as np

from benchmarks.workloads import mlp, training


def _repeated(gradient, params, x, y):
    def call():
        grads = gradient(params, x, y)
        return [np.asarray(grads[name][part]) for name in params for part in ("weight", "bias")]

    return call


def with_flatgrad(sizes, batch):
    import flatgrad as fg

    return _repeated(fg.grad(mlp.loss_in(np)), training.network(sizes), *mlp.data(sizes, batch))


def with_autograd(sizes, batch):
    import autograd
    import autograd.numpy as anp

    return _repeated(autograd.grad(mlp.loss_in(anp)), training.network(sizes), *mlp.data(sizes, batch))


def with_jax(sizes, batch):
    import jax

    params, data = jax.device_put((training.network(sizes), mlp.data(sizes, batch)))
    return _repeated(jax.grad(mlp.loss_in(jax.numpy)), params, *data)


def with_torch(sizes, batch):
    import torch

    model, (x, y) = training.torch_network(sizes), map(torch.tensor, mlp.data(sizes, batch))
    params = list(model.parameters())
    return lambda: [g.numpy().T for g in torch.autograd.grad(torch.nn.functional.mse_loss(model(x), y), params)]
