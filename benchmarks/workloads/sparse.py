"""The value of sum((A @ x)**2) and its gradient with respect to both, in float32. A is square, and its n stored
values lie ten to a row, in random columns."""

import numpy as np

PER_ROW = 10


def _inputs(n):
    """``(data, indices, indptr)`` of the CSR matrix, and ``x``."""
    rng, size = np.random.default_rng(0), n // PER_ROW
    band = size // PER_ROW  # one column from each band keeps a row sorted and free of duplicates
    indices = rng.integers(band, size=(size, PER_ROW), dtype=np.int32) + band * np.arange(PER_ROW, dtype=np.int32)
    indptr = np.arange(0, n + 1, PER_ROW, dtype=np.int32)
    return (rng.standard_normal(n, np.float32), indices.ravel(), indptr), rng.standard_normal(size, np.float32)


def _loss(A, x):
    return ((A @ x) ** 2).sum()


def with_flatgrad(n):
    """As in JAX below, the stored values are the argument, and their gradient is a vector."""
    import flatgrad as fg

    (data, *pattern), x = _inputs(n)

    def loss(data, x):
        return _loss(fg.sparse.csr_array((data, *pattern), shape=(len(x), len(x))), x)

    both = fg.jit(fg.value_and_grad(loss, (0, 1)))

    def call():
        value, grads = both(data, x)
        return [value, *grads]

    return call


def with_scipy_argument(n):
    """flatgrad on SciPy's own array: each call checks its indices, and copies them into the gradient."""
    import scipy.sparse

    import flatgrad as fg

    parts, x = _inputs(n)
    A, both = scipy.sparse.csr_array(parts, shape=(len(x), len(x))), fg.jit(fg.value_and_grad(_loss, (0, 1)))

    def call():
        value, (gA, gx) = both(A, x)
        return [value, gA.data, gx]

    return call


def with_jax(n):
    """BCOO is three times as fast as BCSR here."""
    import jax
    from jax.experimental import sparse

    (data, *pattern), x = jax.device_put(_inputs(n))
    flags = {"shape": (len(x), len(x)), "indices_sorted": True, "unique_indices": True}
    places = sparse.BCSR((data, *pattern), **flags).to_bcoo().indices
    both = jax.jit(jax.value_and_grad(lambda data, x, places: _loss(sparse.BCOO((data, places), **flags), x), (0, 1)))

    def call():
        value, grads = both(data, x, places)
        return [float(value), *map(np.asarray, grads)]

    return call


def with_torch(n):
    import torch

    (data, indices, indptr), x = _inputs(n)
    A = torch.sparse_csr_tensor(*map(torch.tensor, (indptr, indices, data)), (len(x), len(x)), requires_grad=True)
    x = torch.tensor(x[:, None], requires_grad=True)

    def call():
        value = (torch.sparse.mm(A, x) ** 2).sum()  # the gradient of A @ x would be a dense matrix
        gA, gx = torch.autograd.grad(value, (A, x))
        return [value.item(), gA.values().numpy(), gx.numpy()[:, 0]]

    return call
