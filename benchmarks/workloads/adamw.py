"""One AdamW update of 10 million float32 parameters, in place. Each call reads back the first thousand."""

import numpy as np

from benchmarks.workloads.training import DECAY, RATE, noise

SIZE, READ = 10_000_000, 1000


def _inputs():
    return noise(SIZE, scale=0.01), noise(SIZE, seed=1)


def _repeated(jit, optim, params, grads, to_host):
    optimizer = optim.adamw(RATE, weight_decay=DECAY)
    opt_state = optimizer.init(params)

    def step(params, opt_state, grads):
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optim.apply_updates(params, updates), opt_state

    step = jit(step, donate_argnums=(0, 1))

    def call():
        nonlocal params, opt_state
        params, opt_state = step(params, opt_state, grads)
        return [to_host(params[:READ])]

    return call


def with_flatgrad(gpu=False):
    import flatgrad as fg

    inputs = fg.to_gpu(_inputs()) if gpu else _inputs()
    return _repeated(fg.jit, fg.optim, *inputs, fg.to_cpu if gpu else np.array)


def with_jax(gpu=False):
    import jax
    import optax

    return _repeated(jax.jit, optax, *map(jax.numpy.array, _inputs()), np.asarray)


def with_torch(gpu=False):
    import torch

    params, grads = (torch.as_tensor(array, device="cuda" if gpu else "cpu") for array in _inputs())
    params.grad = grads
    optimizer = torch.optim.AdamW([params], RATE, weight_decay=DECAY, fused=True)

    def call():
        optimizer.step()
        return [params[:READ].cpu().numpy()]

    return call
