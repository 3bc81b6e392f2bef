"""A convolutional network with BatchNorm and Dropout, on the UCI handwritten digits that scikit-learn ships."""

import numpy as np
from sklearn.datasets import load_digits
from tqdm import trange

import flatgrad as fg
from flatgrad import layers, losses, optim

EPOCHS, BATCH = 12, 32

model = layers.Chain(
    layers.Conv(1, 16, (3, 3), padding="same", use_bias=False),
    layers.BatchNorm(16, layers.relu),
    layers.Conv(16, 32, (3, 3), padding="same", use_bias=False),
    layers.BatchNorm(32, layers.relu),
    layers.MaxPool((2, 2)),
    layers.Flatten(),
    layers.Dropout(0.3),
    layers.Dense(4 * 4 * 32, 10),
)
print(model)

rng = np.random.default_rng(0)
digits = load_digits()
images, labels = (digits.images[..., None] / 16).astype(np.float32), digits.target
held_out, train = np.split(rng.permutation(len(labels)), [357])  # leaves 45 full batches

params, state = model.init(rng)
params = fg.ComponentArray(params)
opt = optim.adamw(optim.cosine_decay_schedule(3e-3, EPOCHS * len(train) // BATCH))
opt_state = opt.init(params)


def loss(params, state, x, y):
    logits, state = model(x, params, state)
    return losses.cross_entropy(logits, y), state


@fg.jit
def step(params, state, opt_state, x, y):
    (value, state), grads = fg.value_and_grad(loss, has_aux=True)(params, state, x, y)
    updates, opt_state = opt.update(grads, opt_state, params)
    return optim.apply_updates(params, updates), state, opt_state, value


for _ in (bar := trange(EPOCHS, unit="epoch")):
    for batch in rng.permutation(train).reshape(-1, BATCH):
        params, state, opt_state, value = step(params, state, opt_state, images[batch], labels[batch])
    bar.set_postfix(loss=f"{value:.4f}")

logits, _ = model(images[held_out], params, layers.testmode(state))
print(f"held-out accuracy: {np.mean(logits.argmax(axis=1) == labels[held_out]):.1%}")
