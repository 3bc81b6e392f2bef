"""Each operation against SciPy's own result, and its derivatives against finite differences of that."""

import numpy as np
import pytest
import scipy
import scipy.sparse as sp
from oracles import assert_same, check_batched, check_compiled, check_derivatives

import flatgrad as fg
from flatgrad import sparse

# Unsorted, with a duplicate and an empty row.
ROWS, COLUMNS = np.array([3, 0, 0, 3, 2, 0]), np.array([1, 2, 0, 1, 2, 1])
FIXED = sp.csr_array(np.array([[0, 2.0, 0], [1, 0, 0], [0, 0, 0], [0, -1, 3]]))
FREE = np.array([True, False, True, True])


def build(format, v):
    if format == "coo":
        return sparse.coo_array((v, (ROWS, COLUMNS)), shape=(4, 3))
    major, minor, count = (ROWS, COLUMNS, 4) if format == "csr" else (COLUMNS, ROWS, 3)
    order = np.argsort(major, kind="stable")
    parts = v[order], minor[order], np.searchsorted(major[order], np.arange(count + 1))
    return getattr(sparse, f"{format}_array")(parts, shape=(4, 3))


def in_place(A, x):
    B = A.copy()
    B.data[0] = x[0, 0]
    B *= 3.0
    return B + A


def deduplicated(A, x):
    B = A.copy()
    B.sum_duplicates()
    return (B.data**2).sum()


OPERATIONS = {
    "toarray": lambda A, x: A,
    "formats": lambda A, x: (A.tocoo(), A.tocsr(), A.tocsc(), sparse.csc_array(A), A.asformat(None)),
    "sums": lambda A, x: (A + A, A - FIXED, FIXED - A, FIXED + A, -A, 0 + A, 0 - A),
    "dense sums": lambda A, x: (A + x, x - A, A - x[0], np.ones((4, 3)) + A, FIXED + x, x - FIXED),
    "scalars": lambda A, x: (2 * A, A * x[0, 0], x[0, 1] * A, A / x[0, 0], FIXED * x[0, 0], FIXED / x[0, 0]),
    "elementwise": lambda A, x: (A * A, A.multiply(FIXED), FIXED * A, A * x, x * A, A / x, FIXED * x, x * FIXED),
    "broadcast dense": lambda A, x: (A * x[0], A * x[:, :1], A.tocsr()[[0]] * x, A.tocsr()[:, [1]] * x[0]),
    "broadcast sparse": lambda A, x: [
        (p * q).toarray()
        for B in [A.tocsr()]
        for p, q in [(B, B[[0]]), (B[:, [1]], B), (B[[0]], B[:, [1]]), (B[:, [2]], B[[0]]), (B, B[[0]][:, [1]])]
    ],
    "times dense": lambda A, x: (A @ x[0], A @ x.T, A.dot(x[1]), A @ np.arange(3), A @ [1.0, 2.0, 3.0]),
    "dense times": lambda A, x: (x[:, 0] @ A, x.T @ A, np.ones((2, 4)) @ A),
    "fixed times": lambda A, x: (FIXED @ x[0], FIXED.tocoo().dot(x.T), x.T @ FIXED, FIXED.todia() @ x[0]),
    "times sparse": lambda A, x: (A @ A.T, A.T @ FIXED, FIXED @ A.T),
    "reductions": lambda A, x: (A.sum(), A.sum(0), A.sum(axis=-1), np.sum(A), A.mean(), A.mean(axis=1), A.trace()),
    "diagonals": lambda A, x: (A.diagonal(), A.diagonal(1), A.diagonal(-2), A.diagonal(7)),
    "reshape": lambda A, x: (A.reshape(2, 6), A.reshape((6, 2), order="F")),
    "elements": lambda A, x: [A.tocsr()[i] for i in [(3, 1), (1, 1), (-2, -1), ([0, 1, 3], [2, 2, 1])]],
    "selections": lambda A, x: [A.tocsc()[i] for i in [FREE, np.s_[::-1, 1:], np.s_[:, [2, 0, 2]], np.ix_([3], [1])]],
    "vectors": lambda A, x: [(r, r @ x[0], r @ r, r * x[0], r + r, r.sum()) for r in [A.tocsr()[0].tocsr()]],
    "nonlinear": lambda A, x: (A**2, A.power(3), abs(A), A.tanh(), np.sin(A), A.sqrt()),
    "parts": lambda A, x: (A.conj(), A.real, A.imag, A.astype(complex)),
    "in place": in_place,
    "sum_duplicates": deduplicated,
    "diags": lambda A, x: (
        sparse.diags_array(x[0], format="csr"),
        sparse.diags_array([x[0], x[1, 0], [1.0, 2.0]], offsets=[0, -1, 1], shape=(4, 3), format="csc"),
    ),
    "from dense": lambda A, x: sparse.csr_array(x * FIXED.toarray()),
}


def is_sparse(x):
    return hasattr(x, "nnz")


def densified(operation, format):
    def f(v, x):
        results = fg.tree.leaves(operation(build(format, v), x), is_sparse)
        return [r.toarray() if is_sparse(r) else r for r in results]

    return f


def arguments(dtype=float):
    rng = np.random.default_rng(0)
    numbers = rng.uniform(1, 2, 18) + (1j * rng.uniform(0.1, 0.5, 18) if np.dtype(dtype).kind == "c" else 0)
    return numbers[:6].astype(dtype), numbers[6:].reshape(4, 3).astype(dtype)


@pytest.mark.sampled
@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize(("format", "dtype"), [("coo", float), ("csr", complex), ("csc", float)])
def test_derivatives(name, format, dtype):
    check_derivatives(densified(OPERATIONS[name], format), arguments(dtype), order=2 if format == "csr" else 1)


@pytest.mark.parametrize("name", OPERATIONS)
def test_batched(name):
    check_batched(densified(OPERATIONS[name], "csc"), arguments())


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("format", ["coo", "csr", "csc"])
def test_formats_and_dtypes_are_those_of_scipy(name, format):
    if (name, format) == ("elementwise", "csc") and scipy.__version__.startswith("1.16."):
        pytest.skip("SciPy 1.16 gives the product of two CSC arrays as CSR; we follow the later versions")

    def f(v, x):
        return fg.tree.leaves(OPERATIONS[name](build(format, v), x), is_sparse)

    def described(results):
        return [(type(r) if r.shape else None, r.shape, r.dtype) for r in results]

    assert described(fg.vjp(f, *arguments(np.float32))[0]) == described(f(*arguments(np.float32)))


@pytest.mark.sampled
def test_compiled():
    check_compiled(densified(lambda A, x: [f(A.copy(), x) for f in OPERATIONS.values()], "csr"), arguments())


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_compiled_products(dtype):
    check_compiled(densified(lambda A, x: (A @ x[0], A @ x.T, x[:, 0] @ A, x.T @ A), "csc"), arguments(dtype))


def test_matrix_classes_keep_their_meaning():
    def f(A, x):
        return A * x, x * A, (A * A).toarray(), (A**3).toarray(), A[1].toarray(), A.multiply(A).toarray(), fixed * x

    fixed, x = sp.csr_matrix(FIXED[[0, 1, 3]]), np.array([1.0, 2.0, 4.0])
    assert_same(fg.vjp(f, fixed, x)[0], f(fixed, x))
    assert type(fg.grad(lambda A: (A * x).sum())(fixed)) is sp.csr_matrix


@pytest.mark.parametrize("shape", [(3, 2), (0, 2), (3, 0)])
def test_no_stored_values(shape):
    def f(v, x):
        A = sparse.csr_array((v, ([], [])), shape=shape)
        return (A @ x).sum() + (A.T @ (A + A * A)).sum() + A.diagonal().sum() + A.toarray().sum() + x.sum()

    for g in (fg.grad(f, (0, 1)), fg.jit(fg.grad(f, (0, 1)))):
        assert_same(g(np.zeros(0), np.ones(shape[1])), (np.zeros(0), np.ones(shape[1])))


def test_nothing_becomes_dense():
    n = 200_000  # a dense form would take 320 GB

    def f(d):
        A = sparse.diags_array([d, -d[1:]], offsets=[0, 1], format="csr")
        return (A.T @ A + A * A).tocsr()[1:][:, ::2].diagonal(1).sum() + (A * d).sum() + (A @ d).sum()

    d, direction = np.random.default_rng(0).standard_normal((2, n))
    np.testing.assert_allclose(fg.grad(f)(d) @ direction, (f(d + direction) - f(d - direction)) / 2, rtol=1e-9)
