"""One AdamW step on the squared error of a tanh network, in float32."""

import numpy as np

from benchmarks.workloads import training


def data(sizes, *batch):
    return training.noise(*batch, sizes[0]), training.noise(*batch, sizes[-1], seed=1)


def flatgrad_loss(sizes):
    apply = training.flatgrad_network(sizes)
    return lambda params, x, y: np.mean((apply(params, x) - y) ** 2)


def loss_in(xp):
    return lambda params, x, y: xp.mean((training.forward(xp, params, x) - y) ** 2)


def with_flatgrad(sizes, batch, gpu=False):
    return training.flatgrad_training(flatgrad_loss(sizes), training.network(sizes), *data(sizes, batch), gpu=gpu)


def with_jax(sizes, batch, gpu=False):
    import jax.numpy as jnp

    return training.jax_training(loss_in(jnp), training.network(sizes), *data(sizes, batch))


def with_torch(sizes, batch, gpu=False):
    from torch.nn.functional import mse_loss

    model = training.torch_network(sizes)
    return training.torch_training(lambda model, x, y: mse_loss(model(x), y), model, *data(sizes, batch), gpu=gpu)
