"""What freezing and half precision do to an AdamW step: ``taskset -c 0 python -m benchmarks.training_steps``."""

import time

import ml_dtypes
import numpy as np

import flatgrad as fg
from benchmarks import table
from flatgrad import layers, optim

ROUNDS = 30


def _block(width):
    attention = layers.MultiHeadAttention(width, 4, causal=True, rotary=True)
    mlp = layers.Chain(
        layers.RMSNorm(width), layers.Dense(width, 4 * width, layers.gelu), layers.Dense(4 * width, width)
    )
    return layers.Chain(
        layers.SkipConnection(layers.Chain(layers.RMSNorm(width), attention)), layers.SkipConnection(mlp)
    )


def models():
    """Each one's name, and its layers with an input."""
    rng = np.random.default_rng(0)
    dense = [layers.Dense(512, 512, layers.relu) for _ in range(6)]
    convolutions = [layers.Conv(n_in, 32, (3, 3), layers.relu) for n_in in (3, 32, 32, 32)]
    lstm, blocks = layers.Recurrence(layers.LSTMCell(16, 64)), [layers.Embedding(64, 128), _block(128), _block(128)]
    for name, body, width, x in [
        ("MLP, 6 layers of 512", dense, 512, rng.normal(size=(256, 512))),
        ("CNN, 4 layers of 32", [*convolutions, layers.GlobalMeanPool()], 32, rng.normal(size=(16, 24, 24, 3))),
        ("LSTM of 64, 50 steps", [lstm], 64, rng.normal(size=(32, 50, 16))),
        ("Transformer, 2 blocks of 128", blocks, 128, rng.integers(64, size=(8, 64))),
    ]:
        yield name, (layers.Chain(*body, head=layers.Dense(width, 10)), x)


def stepper(model, x, optimizer, wrap=fg.ComponentArray, dtype=np.float32, stored=np.float32):
    """A function that takes one step. The parameters are ``stored`` in one dtype and used in another."""
    params, state = model.init(0, stored)
    params, x = wrap(params), x.astype(dtype) if x.dtype.kind == "f" else x
    opt_state = optimizer.init(params)

    def loss(params, x, scale):
        logits, _ = model(x, fg.tree.map(lambda p: p.astype(dtype), params), state)
        return scale * fg.losses.cross_entropy(logits, np.arange(logits.size // 10).reshape(logits.shape[:-1]) % 10)

    @fg.jit(strict=True)
    def step(params, opt_state, x):
        updates, opt_state = optimizer.update(fg.grad(loss)(params, x, optim.loss_scale(opt_state)), opt_state, params)
        return optim.apply_updates(params, updates), opt_state

    def call():
        nonlocal params, opt_state
        params, opt_state = step(params, opt_state, x)

    return call


def best_times(calls):
    """The least CPU time of each. They take turns, so that a busy machine slows them alike."""

    def once(call):
        call()
        start = time.process_time()
        call()
        return time.process_time() - start

    return np.min([list(map(once, calls)) for _ in range(ROUNDS)], axis=0)


def main():
    adamw = optim.adamw(1e-5)
    head = optim.selective_transform(adamw, freeze_mask={"head": False, "*": True})
    table.header("Model", "All layers", "The head, dict", "The head, ComponentArray")
    for name, case in models():
        times = best_times([stepper(*case, adamw), stepper(*case, head, dict), stepper(*case, head)])
        table.line(name, *map(table.duration, times))
    table.header("Model", "float32", "bfloat16", "float16", "Mixed, bfloat16", "Mixed, float16 with loss scaling")
    for name, case in models():
        calls = [stepper(*case, adamw, dtype=t, stored=t) for t in (np.float32, ml_dtypes.bfloat16, np.float16)]
        calls.append(stepper(*case, adamw, dtype=ml_dtypes.bfloat16))
        calls.append(stepper(*case, optim.with_loss_scaling(adamw, 1024), dtype=np.float16))
        single, *halves = best_times(calls)
        table.line(name, table.duration(single), *(f"{own / single:.2f}" for own in halves))


if __name__ == "__main__":
    main()
