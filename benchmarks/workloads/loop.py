"""The gradient of sum(x) after k = 20,000 iterations of x = where(x.sum() > 1, 0.9999 * x, x + 1), in float64. The
iteration count is an argument."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

X, K = np.array([1.0, 2.0, 3.0]), 20_000


def _trip(xp, x):
    return xp.where(x.sum() > 1, 0.9999 * x, x + 1)


def with_flatgrad():
    import flatgrad as fg

    gradient = fg.jit(fg.grad(lambda x, k: fg.fori_loop(0, k, lambda _, x: _trip(np, x), x).sum()))
    return lambda: [gradient(X, K)]


def with_jax():
    """JAX's while_loop has no reverse mode. Its fastest form has a fixed length, and extra iterations that do
    nothing."""
    import jax

    def total(x, k):
        return jax.lax.fori_loop(0, K, lambda i, x: jax.numpy.where(i < k, _trip(jax.numpy, x), x), x).sum()

    jax.config.update("jax_enable_x64", True)
    gradient, (x, k) = jax.jit(jax.grad(total)), jax.device_put((X, K))
    return lambda: [np.asarray(gradient(x, k))]


def with_torch():
    import torch

    def call():
        x = start = torch.tensor(X, requires_grad=True)
        for _ in range(K):
            x = _trip(torch, x)
        return [torch.autograd.grad(x.sum(), start)[0].numpy()]

    return call


def with_c():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), f"{folder}/loop.so"
        flags = ["-O3", "-march=native", "-shared", "-fPIC"]
        subprocess.run([*os.environ.get("CC", "cc").split(), *flags, source, "-o", library], check=True)
        function = ctypes.CDLL(library).loop_gradient
    function.argtypes, gradient = [ctypes.c_void_p, ctypes.c_long, ctypes.c_void_p], np.empty(3)
    arguments = X.ctypes.data, K, gradient.ctypes.data

    def call():
        function(*arguments)
        return [gradient]

    return call
