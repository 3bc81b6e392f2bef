"""Models and simulations, each written once for flatgrad and JAX.

Each takes a ``Library`` and its sizes, and gives a loss, the arrays that it is differentiated by, and any further
arguments. All are in float32 but the Gaussian process.
"""

import numpy as np

from benchmarks.workloads import training
from benchmarks.workloads.training import noise


def reduce(lib, n):
    return (lambda x: lib.xp.sum(lib.xp.sin(x) ** 2)), noise(n)


def _normalised(xp, x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / xp.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5)


def _softmax(xp, x):
    weights = xp.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def softmax_rows(lib, n):
    return (lambda x: lib.xp.mean(_softmax(lib.xp, _normalised(lib.xp, x)) ** 2)), noise(n, n)


def mlp_mid(lib, n, batch):
    def loss(params, x):
        return lib.xp.mean(training.forward(lib.xp, params, x) ** 2)

    return loss, training.network([n, n, n, n, 10]), noise(batch, n)


def transformer(lib, batch, tokens, width, heads):
    xp, depth = lib.xp, width // heads

    def attention(p, x):
        q, k, v = ((x @ p[name]).reshape(batch, tokens, heads, depth).transpose(0, 2, 1, 3) for name in "qkv")
        mixed = _softmax(xp, q @ k.transpose(0, 1, 3, 2) / depth**0.5) @ v
        return mixed.transpose(0, 2, 1, 3).reshape(x.shape) @ p["o"]

    def loss(blocks, x):
        for p in blocks:
            x = x + attention(p, _normalised(xp, x))
            x = x + xp.maximum(_normalised(xp, x) @ p["up"], 0) @ p["down"]
        return xp.mean(x**2)

    shapes = dict.fromkeys("qkvo", (width, width)) | {"up": (width, 4 * width), "down": (4 * width, width)}
    blocks = [
        {name: training.dense(*shape, seed=10 * block + i)["weight"] for i, (name, shape) in enumerate(shapes.items())}
        for block in range(2)
    ]
    return loss, blocks, noise(batch, tokens, width)


def convnet(lib, batch, channels):
    def loss(layers, x):
        for layer in layers:
            x = lib.xp.tanh(lib.convolve(x, layer))
        return lib.xp.mean(x**2)

    layers = [training.dense(3, 3, inputs, channels, seed=i) for i, inputs in enumerate([3, channels, channels])]
    return loss, layers, noise(batch, 32, 32, 3)


def recurrent(lib, steps, batch, width):
    xp = lib.xp

    def loss(p, xs):
        def cell(h, x):
            gate = 1 / (1 + xp.exp(-(x @ p[0] + h @ p[1])))
            h = gate * h + (1 - gate) * xp.tanh(x @ p[2] + h @ p[3])
            return h, h

        return xp.mean(lib.scan(cell, xp.zeros_like(xs[0]), xs)[1] ** 2)

    return loss, [training.dense(width, width, seed=i)["weight"] for i in range(4)], noise(steps, batch, width)


def wave(lib, n):
    """By the squared speed at each point."""
    xp = lib.xp

    def loss(speed, start):
        def step(_, state):
            before, u = state
            around = xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1)
            return u, 2 * u - before + speed * (around - 4 * u)

        return xp.mean(lib.fori_loop(0, 200, step, (start, start))[1] ** 2)

    return loss, 0.2 + noise(n, n, seed=1, scale=0.01), noise(n, n)


def heat_slices(lib, n):
    """By the conductivity at each point."""

    def loss(k, start):
        def step(_, u):
            laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
            return lib.add_at(u, np.s_[1:-1, 1:-1], k * laplacian)

        return lib.xp.mean(lib.fori_loop(0, 200, step, start.copy()) ** 2)

    return loss, 0.1 + noise(n - 2, n - 2, scale=0.01), noise(n, n)


def spectral(lib, n):
    xp = lib.xp
    squares = np.fft.fftfreq(n)[:, None] ** 2 + np.fft.rfftfreq(n) ** 2

    def loss(start, damping):
        def step(_, u):
            return xp.fft.irfft2(xp.fft.rfft2(xp.tanh(u)) * damping, s=(n, n))

        return xp.mean(lib.fori_loop(0, 50, step, start) ** 2)

    return loss, noise(n, n), np.exp(-squares).astype(np.float32)


def pairs(lib, n):
    def loss(x):
        squares = ((x[:, None] - x[None]) ** 2).sum(-1)
        return lib.xp.mean(1 / lib.xp.sqrt(squares + 0.01))

    return loss, noise(n, 3)


def gaussian_process(lib, n):
    """By the logarithms of the kernel's length, its height and the noise."""
    xp = lib.xp

    def loss(logs, x, y):
        length, height, scatter = xp.exp(logs)
        covariance = height * xp.exp(-0.5 * ((x[:, None] - x) / length) ** 2) + scatter * xp.eye(n)
        lower = xp.linalg.cholesky(covariance)
        white = lib.solve_triangular(lower, y, lower=True)
        return (0.5 * white @ white + xp.log(xp.diagonal(lower)).sum()) / n

    x = np.linspace(0, 10, n)
    return loss, np.log([1.0, 1.0, 0.1]), x, np.sin(x) + noise(n, scale=0.1)


def embedding(lib, rows, pairs):
    def loss(table, left, right):
        return lib.xp.mean((table[left] * table[right]).sum(-1) ** 2)

    return loss, noise(rows, 64), *np.random.default_rng(0).integers(rows, size=(2, pairs), dtype=np.int32)


def _neural_end(lib, params, start):
    return lib.solve(lambda t, u, p: training.forward(lib.xp, p, u), start, params)


def node_batch(lib, batch, n):
    def loss(params, starts):
        return lib.xp.mean(_neural_end(lib, params, starts) ** 2)

    return loss, training.network([8, n, n, 8]), noise(batch, 8)


def node_members(lib, members):
    def loss(params, starts):
        return lib.xp.mean(lib.vmap(lambda start: _neural_end(lib, params, start))(starts) ** 2)

    return loss, training.network([4, 32, 32, 4]), noise(members, 4)


def paths(lib, n):
    """Geometric Brownian motion, by its drift and volatility. The libraries draw different numbers, so only the
    means over the paths agree."""
    xp, dt = lib.xp, 0.01

    def loss(params, key):
        def step(s, key):
            shock = lib.random.normal(key, (n,), dtype=np.float32)
            return s + s * (params[0] * dt + params[1] * dt**0.5 * shock), None

        return xp.mean(lib.scan(step, xp.ones(n, np.float32), lib.random.split(key, 100))[0] ** 2)

    return loss, np.array([0.05, 0.2], np.float32), lib.key(0)
