"""Uncompiled gradients of programs with n steps, each of which touches a small part of what is differentiated."""

import numpy as np

import flatgrad as fg


def _repeated(f, x):
    gradient = fg.grad(f)
    return lambda: fg.tree.leaves(gradient(x))


def _parameters(n):
    return {f"leaf_{i}": np.full(100, 1 / (i + 1)) for i in range(n)}


def with_reads(n):
    return _repeated(lambda x: sum(x[i] ** 2 for i in range(n)), np.linspace(0, 1, n))


def with_writes(n):
    def f(x):
        y = np.zeros_like(x)
        for i in range(1, n):
            y[i] = 0.5 * y[i - 1] + x[i]
        return y.sum()

    return _repeated(f, np.linspace(0, 1, n))


def with_leaves(n):
    return _repeated(lambda p: sum(leaf @ leaf for leaf in p.values()), _parameters(n))


def with_views(n):
    params = _parameters(n)
    return _repeated(lambda p: sum(p[name] @ p[name] for name in params), fg.ComponentArray(params))


def with_chain(n):
    def f(x):
        for _ in range(n):
            x = np.sin(x)
        return x.sum()

    return _repeated(f, np.linspace(0, 1, 10))
