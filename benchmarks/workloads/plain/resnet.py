"""Two residual blocks with batch norm: 16 images of 16 × 16, 96 channels, float32."""

import numpy as np

from benchmarks.workloads.plain.networks import weights


def data(batch=16, c=96):
    rng = np.random.default_rng(0)
    layers = [(weights(rng, 3, 3, c, c), np.ones(c, np.float32), np.zeros(c, np.float32)) for _ in range(4)]
    return layers, rng.normal(size=(batch, 16, 16, c)).astype(np.float32)


def windows(x, W):
    patches = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), axis=(1, 2))
    return np.einsum("nhwcij,ijco->nhwo", patches, W, optimize=True)


def _network(xp, conv):
    def layer(x, W, gain, bias):
        y = conv(x, W)
        return gain * (y - y.mean(axis=(0, 1, 2))) / xp.sqrt(y.var(axis=(0, 1, 2)) + 1e-5) + bias

    def f(params, x):
        for first, second in (params[:2], params[2:]):
            x = xp.maximum(x + layer(xp.maximum(layer(x, *first), 0), *second), 0)
        return xp.mean(x**2)

    return f


program = _network(np, windows)


def for_jax(jax, jnp):
    layout = "NHWC", "HWIO", "NHWC"
    return _network(jnp, lambda x, W: jax.lax.conv_general_dilated(x, W, (1, 1), "SAME", dimension_numbers=layout))


def for_torch(torch):
    F = torch.nn.functional

    def layer(x, W, gain, bias):
        W = W.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
        return F.batch_norm(F.conv2d(x, W, padding=1), None, None, gain, bias, training=True)

    def f(params, x):
        x = x.permute(0, 3, 1, 2)
        for first, second in (params[:2], params[2:]):
            x = torch.relu(x + layer(torch.relu(layer(x, *first)), *second))
        return (x**2).mean()

    return f
