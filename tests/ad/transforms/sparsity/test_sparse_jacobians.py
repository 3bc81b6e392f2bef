"""Sparse Jacobians equal the dense ones, and store little else."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from oracles import check_derivatives

import flatgrad as fg
from flatgrad.ad.scipy.sparse.pattern import pattern_of
from flatgrad.ad.transforms.sparsity.colouring import compression

N = 12
X = np.random.default_rng(0).uniform(0.5, 1.5, N)
BAND = scipy.sparse.diags_array([np.ones(N - 1), np.full(N, -2.0)], offsets=[1, 0]).tocsr()
PLACES = np.array([3, 1, 3, 7, 0, 3])


def added_at(x):
    y = x[:8] ** 2
    np.add.at(y, PLACES, x[6:] ** 3)
    return y


def in_a_loop(x):
    def iteration(i, y):
        y[i] = x[i - 1] * x[i + 1] if i % 2 else np.sin(x[i])
        return y

    return fg.fori_loop(1, N - 1, iteration, np.zeros_like(x))


def until_small(x):
    def iteration(y):
        y[1:4] = y[:3] * y[1:4] ** 0.5
        y[5] = y[5] / 2
        return y

    return fg.while_loop(lambda y: y[5] > 0.02, iteration, x)


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@fg.custom_jvp
def rounded(x):
    return np.round(x)


rounded.defjvp(lambda x, t: (rounded(*x), np.roll(t[0], 1)))

EXACT = {
    "stencil": lambda x: np.diff(x**2, 2) + np.roll(x, 3)[2:],
    "grid": lambda x: np.gradient(x.reshape(3, 4).T ** 2, axis=0).sum(1),
    "indices": lambda x: x[PLACES] * x[:6],
    "add.at": added_at,
    "loop": in_a_loop,
    "gradient of a loop": fg.grad(lambda x: np.sum(in_a_loop(x) ** 2)),
    "while": until_small,
    "dense band": lambda x: BAND.toarray() @ x**2 + x @ np.eye(N, k=3),
    "sparse band": lambda x: BAND @ x**2 + BAND.T @ x,
    "sparse values": fg.grad(lambda x: np.sum((fg.sparse.diags_array(x) @ x[::-1]) ** 2)),
    "blocks": lambda x: np.linalg.solve(x.reshape(3, 2, 2) + np.eye(2), np.ones(2)),
    "convolution": lambda x: np.convolve(x**2, [1.0, 2, 3], "same"),
    "mask": lambda x: np.where(np.arange(N) < 4, x, x[::-1]) * (np.arange(N) % 3),
    "arrow": fg.grad(lambda x: np.sum((x[1:] - x[0]) ** 4)),
    "custom rule": lambda x: rounded(x) + fg.stop_gradient(x.sum()),
    "map": lambda x: fg.vmap(lambda r: fg.cond(r[0] > 1, np.sin, np.cos, r))(x.reshape(4, 3)),
    "checkpoint": fg.checkpoint(lambda x: x[1:] * x[:-1]),
    "constant": lambda x: np.ones(3),
}
WIDER = {
    "branch": lambda x: fg.cond(x[0] > 1, lambda: x[::-1] ** 2, lambda: x**3),
    "sort": lambda x: np.sort(x.reshape(4, 3)),
    "no rule": lambda x: np.cumprod(x) + np.fft.fft(x).real,
    "written where it is largest": lambda x: np.where(np.arange(N) == x.argmax(), x[0], x) * x[x.argmin()],
    "gradient of while": fg.grad(lambda x: np.sum(until_small(x) ** 2)),
}


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize("name", EXACT | WIDER)
def test_against_the_dense_jacobian(name, mode):
    f = (EXACT | WIDER)[name]
    found, expected = fg.jacobian(f, mode=mode, sparse=True)(X), fg.jacobian(f)(X).reshape(-1, N)
    assert isinstance(found, scipy.sparse.csr_array)
    np.testing.assert_allclose(found.toarray(), expected, rtol=1e-12, atol=1e-12)
    assert name in WIDER or found.nnz == np.count_nonzero(expected)


def test_the_pattern_holds_at_every_point():
    hessian = fg.hessian(rosenbrock, sparse=True)
    assert hessian(np.zeros(N)).nnz == 3 * N - 2
    found = fg.jit(hessian)(X)
    np.testing.assert_allclose(found.toarray(), scipy.optimize.rosen_hess(X))
    np.testing.assert_allclose(fg.vmap(lambda x: hessian(x).data)(np.stack([X, X]))[1], found.data)
    check_derivatives(lambda x: hessian(x) @ x, (X,))


def test_few_products_are_needed():
    x = np.linspace(1, 2, 2000)
    for f, products in [(fg.grad(rosenbrock), (3, 0)), (EXACT["arrow"], (2, 1))]:
        right, left, _ = compression(pattern_of(fg.jacobian(f, sparse=True)(x)))
        assert (len(right), len(left)) == products


def test_trees_aux_and_dtypes():
    def f(p, scale):
        return {"y": p["a"] * p["b"][:2] * scale, "n": 3}, p["a"].sum()

    p = {"a": np.array([1, 2], np.float32), "b": np.array([3.0, 4, 5]), "count": 2}
    found, aux = fg.jacobian(f, (0, 1), has_aux=True, sparse=True)(p, 2.0)
    blocks, by_scale = found["y"]
    assert (aux, found["n"], blocks["count"], blocks["a"].dtype) == (3, None, None, np.float32)
    assert blocks["a"].toarray().tolist() == [[6, 0], [0, 8]]
    assert blocks["b"].toarray().tolist() == [[2, 0, 0], [0, 4, 0]]
    assert by_scale.toarray().tolist() == [[3], [8]]
    with pytest.raises(TypeError, match="sparse=True needs real"):
        fg.jacobian(lambda x: 1j * x, sparse=True)(X)


def test_a_reverse_rule_alone_serves():
    f = fg.custom_vjp(lambda x: x[1:] ** 2)
    f.defvjp(lambda x: (f(x), x), lambda x, g: (np.concatenate([[0], 2 * x[1:] * g]),))
    np.testing.assert_allclose(fg.jacobian(f, sparse=True)(X).toarray(), np.diag(2 * X)[1:])


def test_the_pattern_of_an_argument_of_jit():
    jacobian = fg.jit(fg.jacobian(lambda x, a: a @ x, sparse=True))
    for a in (BAND, BAND.T.tocsr()):
        found = jacobian(X, a)
        assert found.nnz == a.nnz and not (found - a).count_nonzero()
