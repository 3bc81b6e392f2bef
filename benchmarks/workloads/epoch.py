"""An epoch of AdamW steps on a tanh network as one scan, beside a Python loop over compiled steps."""

import numpy as np

from benchmarks.workloads import mlp, training


def _scanned(jit, scan, step, carry, batches):
    def iteration(carry, batch):
        params, opt_state, value = step(*carry, *batch)
        return (params, opt_state), value

    epoch = jit(lambda carry, batches: scan(iteration, carry, batches), donate_argnums=0)

    def call():
        nonlocal carry
        carry, values = epoch(carry, batches)
        return [np.asarray(values)]

    return call


def _flatgrad_parts(sizes):
    import flatgrad as fg

    step, init = training.update(fg, fg.optim, mlp.flatgrad_loss(sizes))
    params = fg.ComponentArray(training.network(sizes))
    return step, (params, init(params))


def with_flatgrad(sizes, batch, steps):
    import flatgrad as fg

    return _scanned(fg.jit, fg.scan, *_flatgrad_parts(sizes), mlp.data(sizes, steps, batch))


def with_python_loop(sizes, batch, steps):
    import flatgrad as fg

    step, carry = _flatgrad_parts(sizes)
    step, batches = fg.jit(step, donate_argnums=(0, 1)), list(zip(*mlp.data(sizes, steps, batch), strict=True))

    def call():
        nonlocal carry
        values = np.empty(steps, np.float32)
        for i, (x, y) in enumerate(batches):
            *carry, values[i] = step(*carry, x, y)
        return [values]

    return call


def with_jax(sizes, batch, steps):
    import jax
    import optax

    step, init = training.update(jax, optax, mlp.loss_in(jax.numpy))
    params, batches = jax.device_put((training.network(sizes), mlp.data(sizes, steps, batch)))
    return _scanned(jax.jit, jax.lax.scan, step, (params, init(params)), batches)
