"""Classify handwritten digits with one compiled training step on a flat parameter vector.

Data: "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from the UCI Machine Learning
Repository, as scikit-learn ships it: 1,797 images of 8 by 8 pixels.
"""

import numpy as np
from sklearn.datasets import load_digits
from tqdm import trange

import flatgrad as fg
from flatgrad import layers, optim

EPOCHS, BATCH, HELD_OUT = 40, 32, 357

images, labels = load_digits(return_X_y=True)
images = (images / 16).astype(np.float32)
held_out, train = np.split(np.random.default_rng(0).permutation(len(images)), [HELD_OUT])
batches = fg.batches((images[train], labels[train]), BATCH)

model = layers.Chain(layers.Dense(64, 64, layers.relu), layers.Dense(64, 10))
params, state = model.init(0)
params = fg.ComponentArray(params)
opt = optim.adamw(optim.cosine_decay_schedule(1e-2, EPOCHS * len(train) // BATCH), weight_decay=1e-2)
opt_state = opt.init(params)


def loss(params, x, y):
    logits, _ = model(x, params, state)
    return fg.losses.cross_entropy(logits, y)


@fg.jit
def step(params, opt_state, x, y):
    value, grads = fg.value_and_grad(loss)(params, x, y)
    updates, opt_state = opt.update(grads, opt_state, params)
    return optim.apply_updates(params, updates), opt_state, value


for epoch in (bar := trange(EPOCHS, unit="epoch")):
    for x, y in batches(epoch):
        params, opt_state, value = step(params, opt_state, x, y)
    bar.set_postfix(loss=f"{value:.4f}", refresh=False)

logits, _ = model(images[held_out], params, state)
print(f"{params.size} parameters; held-out accuracy: {np.mean(logits.argmax(axis=1) == labels[held_out]):.1%}")
