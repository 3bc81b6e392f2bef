"""One Adam update of many small arrays of uneven shapes."""

from benchmarks.workloads import training


def _update(jit, optim, count):
    params = {f"w{i:04}": training.noise(3 + i % 17, 5 + i % 23, seed=i) for i in range(count)}
    adam = optim.adam(1e-3)
    state = adam.init(params)

    @jit
    def step(params, state, grads):
        updates, state = adam.update(grads, state, params)
        return optim.apply_updates(params, updates), state

    return lambda: [float(step(params, state, params)[0]["w0000"].sum())]


def with_flatgrad(count):
    import flatgrad as fg

    return _update(fg.jit, fg.optim, count)


def with_jax(count):
    import jax
    import optax

    return _update(jax.jit, optax, count)
