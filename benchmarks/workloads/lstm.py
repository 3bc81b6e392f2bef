"""One AdamW step on the squared error of an LSTM's last output: 32 sequences of 50 steps, 16 inputs, 64 units."""

import numpy as np

from benchmarks.workloads import training

INPUTS, UNITS = 16, 64
X, Y = training.noise(32, 50, INPUTS), training.noise(32, UNITS, scale=0.1)
CELL = {
    f"{part}_{side}": array
    for side, size in [("ih", INPUTS), ("hh", UNITS)]
    for part, array in training.dense(size, 4 * UNITS, seed=size).items()
}


def with_flatgrad():
    from flatgrad import layers

    model = layers.Recurrence(layers.LSTMCell(INPUTS, UNITS))
    state = model.init(0)[1]

    def loss(params, x, y):
        return np.mean((model(x, params, state)[0] - y) ** 2)

    return training.flatgrad_training(loss, {"cell": CELL}, X, Y)


def with_jax():
    import jax
    import jax.numpy as jnp

    def loss(cell, x, y):
        def step(carry, projected):
            h, c = carry
            i, f, g, o = jnp.split(projected + h @ cell["weight_hh"], 4, axis=1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

        projected = x.swapaxes(0, 1) @ cell["weight_ih"] + (cell["bias_ih"] + cell["bias_hh"])
        (h, _), _ = jax.lax.scan(step, (jnp.zeros_like(y), jnp.zeros_like(y)), projected)
        return jnp.mean((h - y) ** 2)

    return training.jax_training(loss, CELL, X, Y)


def with_torch():
    from torch import nn

    model = nn.LSTM(INPUTS, UNITS, batch_first=True)
    training.loaded(model, **{f"{name}_l0": array.T for name, array in CELL.items()})
    return training.torch_training(lambda model, x, y: nn.functional.mse_loss(model(x)[1][0][0], y), model, X, Y)
