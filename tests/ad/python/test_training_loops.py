"""flatgrad's own layers and trees in plain loops and branches."""

import numpy as np
import pytest
from oracles import assert_same

import flatgrad as fg
from flatgrad import layers, optim

X = np.random.default_rng(0).normal(size=(128, 2))
Y = X[:, :1] * X[:, 1:]


class Gain(layers.Layer):
    def __init__(self):
        self.gain = layers.Parameter((2,), layers.ones)

    def forward(self, x, params, state):
        return params["gain"] * x, state


MODEL = layers.Chain(Gain(), layers.Dense(2, 8, np.tanh), layers.BatchNorm(8), layers.Dropout(0.05), layers.Dense(8, 1))
OPTIMIZER = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(optim.cosine_decay_schedule(1e-2, 200)))


def loss(params, state, x, y):
    prediction, state = MODEL(x, params, state)
    return np.mean((prediction - y) ** 2), state


def train(params, state, epochs, rng):
    opt_state, best, best_params, waited, history = OPTIMIZER.init(params), np.inf, params, 0, []
    for epoch in range(epochs):
        order = rng.permutation(len(X))
        for start in range(0, len(X), 16):
            rows = order[start : start + 16]
            (value, state), grads = fg.value_and_grad(loss, has_aux=True)(params, state, X[rows], Y[rows])
            updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
            params = optim.apply_updates(params, updates)
        history.append({"epoch": epoch, "loss": value})
        if epoch % 5 == 0:
            print(f"epoch {epoch}: {value:.4f}")
        if value < best:
            best, best_params, waited = value, params, 0
        else:
            waited += 1
        if waited > 3:
            break
    return best, best_params, state, history


@pytest.mark.sampled
@pytest.mark.parametrize("container", [dict, fg.ComponentArray])
def test_a_training_loop_as_anyone_writes_it(container, capsys):
    params, state = MODEL.init(0, dtype=np.float64)
    expected, printed = train(container(params), state, 30, np.random.default_rng(1)), capsys.readouterr().out
    compiled = fg.jit(train, strict=True)
    assert_same(compiled(container(params), state, 30, np.random.default_rng(1)), expected, rtol=1e-6)
    assert capsys.readouterr().out == printed
    assert "loop unrolled" not in str(compiled.explain(container(params), state, 30, np.random.default_rng(1)))
