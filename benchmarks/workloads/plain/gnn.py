"""Three rounds of message passing: 2,000 nodes, 16,000 edges, width 64, float32."""

import numpy as np

from benchmarks.workloads.plain.networks import weights


def data(nodes=2000):
    rng = np.random.default_rng(0)
    layers = [(weights(rng, 128, 64), weights(rng, 64, 64), weights(rng, 128, 64)) for _ in range(3)]
    return (
        layers,
        rng.normal(size=(nodes, 64)).astype(np.float32),
        rng.integers(nodes, size=8 * nodes),
        rng.integers(nodes, size=8 * nodes),
    )


def program(layers, h, senders, receivers):
    for W1, W2, W3 in layers:
        messages = np.maximum(np.concatenate([h[senders], h[receivers]], axis=1) @ W1, 0) @ W2
        total = np.zeros_like(h)
        np.add.at(total, receivers, messages)
        h = h + np.tanh(np.concatenate([h, total / 8], axis=1) @ W3)
    return np.mean(h**2)


def for_jax(jax, jnp):
    def f(layers, h, senders, receivers):
        for W1, W2, W3 in layers:
            messages = jax.nn.relu(jnp.concatenate([h[senders], h[receivers]], 1) @ W1) @ W2
            h = h + jnp.tanh(jnp.concatenate([h, jax.ops.segment_sum(messages, receivers, len(h)) / 8], 1) @ W3)
        return jnp.mean(h**2)

    return f


def for_torch(torch):
    def f(layers, h, senders, receivers):
        for W1, W2, W3 in layers:
            messages = torch.relu(torch.cat([h.index_select(0, senders), h.index_select(0, receivers)], 1) @ W1) @ W2
            h = h + torch.tanh(torch.cat([h, torch.zeros_like(h).index_add(0, receivers, messages) / 8], 1) @ W3)
        return (h**2).mean()

    return f
