"""What the training workloads share: their inputs, and an AdamW step in each library's fastest ordinary form."""

import itertools

import numpy as np

RATE, DECAY = 1e-3, 1e-6


def noise(*shape, seed=0, scale=1.0):
    return scale * np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def dense(*shape, seed=0):
    """The parameters of a layer whose outputs lie along the last axis of its weight."""
    weight = noise(*shape, seed=seed, scale=float(np.prod(shape[:-1])) ** -0.5)
    return {"weight": weight, "bias": noise(shape[-1], seed=seed, scale=0.1)}


def network(sizes, seed=0):
    return {f"layer_{i}": dense(*shape, seed=seed + i) for i, shape in enumerate(itertools.pairwise(sizes), 1)}


def forward(xp, params, x):
    """A tanh network, in any library that spells it as NumPy does."""
    *hidden, last = (params[name] for name in sorted(params, key=lambda name: (len(name), name)))
    for layer in hidden:
        x = xp.tanh(x @ layer["weight"] + layer["bias"])
    return x @ last["weight"] + last["bias"]


def flatgrad_network(sizes):
    """``apply(params, x)``."""
    from flatgrad import layers

    *hidden, last = itertools.pairwise(sizes)
    model = layers.Chain(*[layers.Dense(*shape, np.tanh) for shape in hidden], layers.Dense(*last))
    state = model.init(0)[1]
    return lambda params, x: model(x, params, state)[0]


def torch_network(sizes, seed=0):
    import torch

    modules = []
    for layer in network(sizes, seed).values():
        linear = torch.nn.Linear(*layer["weight"].shape)
        modules += [loaded(linear, weight=layer["weight"].T, bias=layer["bias"]), torch.nn.Tanh()]
    return torch.nn.Sequential(*modules[:-1])


def loaded(module, **arrays):
    import torch

    module.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
    return module


def update(library, optim, loss):
    """``(step, init)`` for flatgrad and its optim, or for JAX and Optax."""
    optimizer = optim.adamw(RATE, weight_decay=DECAY)

    def step(params, opt_state, *data):
        value, grads = library.value_and_grad(loss)(params, *data)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optim.apply_updates(params, updates), opt_state, value

    return step, optimizer.init


def _repeated(step, params, opt_state, data):
    def call():
        nonlocal params, opt_state
        params, opt_state, value = step(params, opt_state, *data)
        return [float(value)]

    return call


def flatgrad_training(loss, params, *data, gpu=False):
    import flatgrad as fg

    step, init = update(fg, fg.optim, loss)
    params = fg.ComponentArray(params)
    if gpu:
        params, data = fg.to_gpu((params, data))
    return _repeated(fg.jit(step, donate_argnums=(0, 1)), params, init(params), data)


def jax_training(loss, params, *data):
    import jax
    import optax

    step, init = update(jax, optax, loss)
    params, data = jax.device_put((params, data))
    return _repeated(jax.jit(step, donate_argnums=(0, 1)), params, init(params), data)


def torch_training(loss, model, *data, gpu=False):
    import torch

    device = "cuda" if gpu else "cpu"
    model, data = model.to(device), [torch.as_tensor(array, device=device) for array in data]
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=DECAY, fused=True)

    def call():
        optimizer.zero_grad()
        value = loss(model, *data)
        value.backward()
        optimizer.step()
        return [value.item()]

    return call
