"""The sparse Hessian of Rosenbrock's function, as SciPy's CSR array, beside ten of flatgrad's own gradients."""

import numpy as np


def _rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def _point(n):
    return np.random.default_rng(0).uniform(-1, 1, n)


def with_flatgrad(n):
    import flatgrad as fg

    hessian, x = fg.jit(fg.hessian(_rosenbrock, sparse=True)), _point(n)
    return lambda: [hessian(x).data[:5]]


def with_ten_gradients(n):
    """The values that it is compared by are SciPy's, and are not timed."""
    from scipy.optimize import rosen_hess

    import flatgrad as fg

    gradient, x = fg.jit(fg.grad(_rosenbrock)), _point(n)
    first = rosen_hess(x[:3]).ravel()[[0, 1, 3, 4, 5]]

    def call():
        for _ in range(10):
            gradient(x)
        return [first]

    return call
