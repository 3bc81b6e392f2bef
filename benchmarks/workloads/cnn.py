"""One AdamW step of a classifier on 32 images of 28 x 28: twice a 3 x 3 convolution (16, then 32 channels), ReLU
and 2 x 2 max pooling, then a dense layer and the cross-entropy."""

import numpy as np

from benchmarks.workloads import training

IMAGES, LABELS = training.noise(32, 28, 28, 1), np.arange(32) % 10
PARAMS = {"first": training.dense(3, 3, 1, 16), "second": training.dense(3, 3, 16, 32), "last": training.dense(800, 10)}


def with_flatgrad():
    from flatgrad import layers, losses

    model = layers.Chain(
        first=layers.Conv(1, 16, (3, 3), layers.relu),
        first_pool=layers.MaxPool((2, 2)),
        second=layers.Conv(16, 32, (3, 3), layers.relu),
        second_pool=layers.MaxPool((2, 2)),
        flatten=layers.Flatten(),
        last=layers.Dense(800, 10),
    )
    params, state = model.init(0)

    def loss(params, x, y):
        return losses.cross_entropy(model(x, params, state)[0], y)

    return training.flatgrad_training(loss, params | PARAMS, IMAGES, LABELS)


def with_jax():
    import jax
    import optax

    def loss(params, x, y):
        for layer in (params["first"], params["second"]):
            x = jax.lax.conv_general_dilated(x, layer["weight"], (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC"))
            x = jax.nn.relu(x + layer["bias"])
            x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        logits = x.reshape(len(x), -1) @ params["last"]["weight"] + params["last"]["bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    return training.jax_training(loss, PARAMS, IMAGES, LABELS)


def with_torch():
    import torch
    from torch import nn

    modules = []
    for weight, bias in (PARAMS["first"].values(), PARAMS["second"].values()):
        convolution = training.loaded(nn.Conv2d(*weight.shape[2:], 3), weight=weight.transpose(3, 2, 0, 1), bias=bias)
        modules += [convolution, nn.ReLU(), nn.MaxPool2d(2)]
    last = training.loaded(nn.Linear(800, 10), weight=PARAMS["last"]["weight"].T, bias=PARAMS["last"]["bias"])
    model = nn.ModuleList([nn.Sequential(*modules).to(memory_format=torch.channels_last), last])

    def loss(model, x, y):
        features = model[0](x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return nn.functional.cross_entropy(model[1](features.flatten(1)), y)

    return training.torch_training(loss, model, IMAGES, LABELS)
