"""A small transformer learns to sort digits. It trains in bfloat16, and generates with a key-value cache."""

import numpy as np
from ml_dtypes import bfloat16
from tqdm import trange

import flatgrad as fg
from flatgrad import layers, losses, optim

LENGTH, SEPARATOR = 10, 10  # a sequence is ten digits, the separator, and the digits in order
WIDTH, STEPS, BATCH = 48, 600, 32


def block():
    attention = layers.MultiHeadAttention(WIDTH, heads=4, causal=True, rotary=True)
    mlp = layers.Dense(WIDTH, 2 * WIDTH, layers.gelu), layers.Dense(2 * WIDTH, WIDTH)
    return layers.Chain(
        attention=layers.SkipConnection(layers.Chain(layers.RMSNorm(WIDTH), attention)),
        mlp=layers.SkipConnection(layers.Chain(layers.RMSNorm(WIDTH), *mlp)),
    )


model = layers.Chain(layers.Embedding(11, WIDTH), block(), block(), layers.RMSNorm(WIDTH), layers.Dense(WIDTH, 10))
rng = np.random.default_rng(0)
params, state = model.init(rng)
params = fg.ComponentArray(params)  # kept in float32, since bfloat16 would round the small updates away

schedule = optim.warmup_cosine_decay_schedule(0.0, 5e-3, warmup_steps=50, decay_steps=STEPS)
opt = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(schedule, weight_decay=0.01, mask="*.weight"))
opt_state = opt.init(params)


def prompt(digits):
    return np.concatenate([digits, np.full((len(digits), 1), SEPARATOR)], axis=1)


def loss(params, digits):
    answer = np.sort(digits, axis=1)
    logits, _ = model(np.concatenate([prompt(digits), answer[:, :-1]], axis=1), params.astype(bfloat16), state)
    return losses.cross_entropy(logits[:, LENGTH:], answer, label_smoothing=0.01)


@fg.jit
def step(params, opt_state, digits):
    value, grads = fg.value_and_grad(loss)(params, digits)
    updates, opt_state = opt.update(grads, opt_state, params)
    return optim.apply_updates(params, updates), opt_state, value


@fg.jit
def generate(params, digits):
    """After the prompt, the model sees one token at a time. The loop is compiled with it."""
    logits, cached = model(prompt(digits), params, layers.with_cache(model, state, len(digits), 2 * LENGTH))
    answer = np.zeros(digits.shape, int)
    answer[:, 0] = logits[:, -1].argmax(axis=-1)
    for t in range(1, LENGTH):
        logits, cached = model(answer[:, t - 1, None], params, cached)
        answer[:, t] = logits[:, -1].argmax(axis=-1)
    return answer


for _ in (bar := trange(STEPS, unit="step")):
    params, opt_state, value = step(params, opt_state, rng.integers(10, size=(BATCH, LENGTH)))
    bar.set_postfix(loss=f"{float(value):.3f}", refresh=False)

digits = rng.integers(10, size=(1000, LENGTH))
answers = generate(params.astype(bfloat16), digits)
for question, answer in zip(digits[:3], answers, strict=False):
    print(question, "->", answer)
print(f"new sequences sorted without a mistake: {np.mean(np.all(answers == np.sort(digits, axis=1), axis=1)):.1%}")
