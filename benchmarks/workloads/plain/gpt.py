"""A GPT of 4 blocks: width 128, 4 heads, 4 × 256 tokens, a vocabulary of 2,048, float32."""

import math

import numpy as np

from benchmarks.workloads.plain.networks import weights


def data(depth=4, tokens=256):
    rng, d = np.random.default_rng(0), 128
    blocks = [
        (
            np.ones(d, np.float32),
            weights(rng, d, 3 * d),
            weights(rng, d, d),
            np.ones(d, np.float32),
            weights(rng, d, 4 * d),
            weights(rng, 4 * d, d),
        )
        for _ in range(depth)
    ]
    return (
        (weights(rng, 2048, d), weights(rng, tokens, d), blocks),
        rng.integers(2048, size=(4, tokens)),
        rng.integers(2048, size=(4, tokens)),
    )


def _network(xp):
    def norm(x):
        return (x - x.mean(-1, keepdims=True)) / xp.sqrt(x.var(-1, keepdims=True) + 1e-5)

    def f(params, tokens, targets):
        table, positions, blocks = params
        x, (B, T) = table[tokens] + positions, tokens.shape
        for g1, Wqkv, Wo, g2, W1, W2 in blocks:
            q, k, v = (a.reshape(B, T, 4, 32).transpose(0, 2, 1, 3) for a in xp.split(g1 * norm(x) @ Wqkv, 3, axis=-1))
            scores = xp.where(xp.tri(T, dtype=bool), q @ k.transpose(0, 1, 3, 2) / math.sqrt(32), -1e9)
            p = xp.exp(scores - scores.max(-1, keepdims=True))
            x = x + (p / p.sum(-1, keepdims=True) @ v).transpose(0, 2, 1, 3).reshape(B, T, -1) @ Wo
            h = g2 * norm(x) @ W1
            x = x + 0.5 * h * (1 + xp.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3))) @ W2
        logits = (norm(x) @ table.T).reshape(B * T, -1)
        logits = logits - logits.max(-1, keepdims=True)
        return xp.mean(xp.log(xp.exp(logits).sum(-1)) - logits[xp.arange(B * T), targets.ravel()])

    return f


program = _network(np)


def for_jax(_, jnp):
    return _network(jnp)


def for_torch(torch):
    F = torch.nn.functional

    def f(params, tokens, targets):
        table, positions, blocks = params
        x, (B, T) = F.embedding(tokens, table) + positions, tokens.shape
        for g1, Wqkv, Wo, g2, W1, W2 in blocks:
            q, k, v = (a.view(B, T, 4, 32).transpose(1, 2) for a in (F.layer_norm(x, (128,), g1) @ Wqkv).chunk(3, -1))
            x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(B, T, -1) @ Wo
            x = x + F.gelu(F.layer_norm(x, (128,), g2) @ W1, approximate="tanh") @ W2
        return F.cross_entropy((F.layer_norm(x, (128,)) @ table.T).view(B * T, -1), targets.ravel())

    return f
