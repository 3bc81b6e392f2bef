"""Extreme scales, indices held as floats, np.matrix results, and patterns that change between calls."""

import numpy as np
import pytest
import scipy.sparse as sp

import flatgrad as fg
from flatgrad import sparse

modes = pytest.mark.parametrize("mode", [lambda f: f, fg.jit], ids=["plain", "jit"])
DENSE = np.array([[1.0, 0, 2], [0, 0, 0], [4, 3, 0]])
X = np.array([1.0, 2.0, 4.0])


@modes
@pytest.mark.parametrize(("outer", "of_a", "of_b"), [(1e-25, 1, 1), (1e25, 1, 1), (1, 1e-30, 1e-30), (1, 1e30, 1e30)])
def test_cg_at_an_extreme_scale(mode, outer, of_a, of_b):
    A, b = sp.csr_array(np.float32([[4, 1], [1, 3]]) * of_a), np.float32([1, 2]) * of_b
    value, gradient = mode(fg.value_and_grad(lambda b, s: s * sparse.cg(A, b)[0].sum()))(b, outer)
    np.testing.assert_allclose(value, outer * 8 / 11, rtol=1e-5)
    np.testing.assert_allclose(gradient, np.array([2, 3]) / 11 * outer / of_a, rtol=1e-5)


@modes
def test_indices_held_as_floats(mode):
    rows, columns = np.array([0.0, 1, 1]), np.array([2.0, 0, 1])
    f = mode(fg.value_and_grad(lambda v: (sparse.csr_array((v, (rows, columns))) @ X).sum()))
    value, gradient = f(X)
    assert (value, gradient.tolist()) == (14, [4, 1, 2])
    with pytest.raises(ValueError, match="vectors of integers"):
        mode(fg.grad(lambda v: sparse.csr_array((v, (rows + 0.5, columns))).sum()))(X)


MATRIX_CODE = [
    lambda A: (A / A.sum(1)).toarray(),
    lambda A: A.multiply(1 / (1 + A.sum(0))).toarray(),
    lambda A: np.asarray(A.sum(axis=1)).ravel() * np.array(A.mean(0)).flatten(),
    lambda A: np.asarray(A.todense() * A.todense().T + np.sqrt(1 + A.sum(0))),
    lambda A: np.asarray((A + DENSE) * (DENSE - A))[0],
    lambda A: np.asarray(A[[0, 2], [2, 1]]) * A.todense()[2].sum(),
    lambda A: np.asarray(A @ A.sum(1)),
]


@modes
@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("cls", [sp.csr_array, sp.csr_matrix])
def test_dense_results_behave_as_in_scipy(mode, cls):
    A = cls(DENSE + np.diag([0, 1.0, 0]))
    direction = A.copy()
    direction.data = np.cos(A.data)

    def every(A):
        return [f(A) for f in MATRIX_CODE]

    values, slopes = mode(lambda A, d: fg.jvp(every, (A,), (d,)))(A, direction)
    for f, value, slope in zip(MATRIX_CODE, values, slopes, strict=True):
        np.testing.assert_allclose(value, f(A), strict=True)
        np.testing.assert_allclose(slope, (f(A + 1e-6 * direction) - f(A - 1e-6 * direction)) / 2e-6, atol=1e-6)


@modes
def test_rows_divided_by_their_sums_with_one_empty(mode):
    gradient = mode(fg.grad(lambda A: ((A / A.sum(1)[:, None]) @ X).sum()))(sp.csr_array(DENSE))
    np.testing.assert_allclose(gradient.data, [-2 / 3, 1 / 3, -3 / 49, 4 / 49])


def test_a_plain_array_times_a_traced_matrix_is_refused():
    with pytest.raises(fg.TraceError, match="a @ m for the matrix product"):
        fg.grad(lambda A: np.multiply(DENSE, A.todense()).sum())(sp.csr_matrix(DENSE))


def shuffled(seed, format):
    """A strong diagonal, and nine more values at random places."""
    rng = np.random.default_rng(seed)
    off = rng.permutation(np.flatnonzero(~np.eye(6, dtype=bool)))[:9]
    dense = 20 * np.eye(6)
    dense.flat[off] = 1
    return sp.csr_array(dense).asformat(format)


@pytest.mark.sampled
@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
def test_a_new_pattern_of_the_same_size_needs_no_new_trace(format):
    def loss(A, x):
        for _ in range(200):
            x = np.tanh(A.T @ x / A.sum(0))
        return sparse.spsolve(A, x + A.diagonal(1).sum()) @ (A * x).toarray()[0] + (A + 2 * A).power(2).sum()

    compiled, x = fg.jit(fg.value_and_grad(loss)), np.arange(6.0)
    for seed in (0, 1, 2, 1, 0, 0):
        A = shuffled(seed, format)
        (value, gradient), expected = compiled(A, x), fg.value_and_grad(loss)(A, x)
        np.testing.assert_allclose(value, loss(A, x))
        np.testing.assert_allclose(gradient.toarray(), expected[1].toarray(), atol=1e-12)
    assert compiled.compilations == 1


def test_code_that_reads_a_pattern_is_traced_for_each():
    def f(A, B):
        return A.indices[1] * A[1:3].toarray(), (A @ B).toarray(), sparse.cg(B @ B.T, np.ones(6), M=A @ A.T)[0]

    for g in (lambda A, B: f(A, B)[0], lambda A, B: (A @ B + B).toarray(), lambda A, B: f(A, B)[2]):
        compiled = fg.jit(g)
        for seeds in [(0, 0), (1, 2), (2, 2)]:
            A, B = (shuffled(seed, "csr") for seed in seeds)
            np.testing.assert_allclose(compiled(A, B), g(A, B), rtol=1e-6)
