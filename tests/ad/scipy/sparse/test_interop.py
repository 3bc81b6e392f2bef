"""SciPy's arrays as arguments, results and leaves, and what is refused."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg
from oracles import assert_same

import flatgrad as fg
from flatgrad import optim, sparse

DENSE = np.array([[1.0, 0, 2], [0, 3, 0], [4, 0, 5]])
X = np.array([1.0, 2.0, 3.0])
modes = pytest.mark.parametrize("mode", [lambda f: f, fg.jit], ids=["plain", "jit"])


def loss(A, x=X):
    return np.sum((A @ x) ** 2)


def test_importing_flatgrad_does_not_import_scipy():
    code = "import sys, flatgrad, flatgrad.sparse; sys.exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("name", ["coo_array", "csr_array", "csc_array"])
def test_plain_values_give_scipy_arrays(name):
    for given in (DENSE, (X, ([0, 1, 2], [2, 1, 0])), (2, 3), sp.eye_array(2), [[1, 0], [0, 2]]):
        found, expected = getattr(sparse, name)(given), getattr(sp, name)(given)
        assert type(found) is type(expected)
        assert_same(found.toarray(), expected.toarray())


@modes
def test_a_gradient_is_sparse_with_the_pattern_of_its_argument(mode):
    matrices = [sp.csr_array(DENSE).asformat(f) for f in ("csr", "csc", "coo", "lil", "dok")]
    gradients = mode(fg.grad(lambda tree: sum(map(loss, tree))))(matrices)
    assert [g.format for g in gradients] == ["csr", "csc", "coo", "csr", "csr"]
    for g in gradients:
        assert sp.issparse(g)
        assert_same(g.toarray(), 2 * np.outer(DENSE @ X, X) * (DENSE != 0))


def test_stored_zeros_and_duplicates_keep_their_places():
    A = sp.csr_array(([0.0, 1.0, 1.0], [2, 0, 0], [0, 3]), shape=(1, 3))
    gradient = fg.grad(loss)(A)
    assert_same((gradient.data, gradient.indices), (np.array([12.0, 4, 4]), np.array([2, 0, 0], np.int32)))
    assert_same(fg.grad(loss)(sp.diags_array([0.0, 1.0, 2.0])).data, np.array([0.0, 8, 36]))
    assert fg.grad(lambda A: A.sum())(sp.diags_array([0.0, 1.0, 2.0])).nnz == 3


def test_one_compilation_and_edits_are_seen():
    A, f = sp.random_array((300, 300), density=0.1, format="csr", rng=0), fg.jit(lambda A, x: A @ x)
    x = np.arange(300.0)
    for B in (A, 2 * A, A.copy()):
        assert_same(f(B, x), B @ x)
    assert f.compilations == 1
    A.indices[1] = A.indices[0]
    assert_same(f(A, x), A @ x)
    assert f.compilations == 1
    A.indices[1] = 300
    with pytest.raises(ValueError, match="column index 300 is out of range"):
        f(A, x)


def test_edits_after_use_reach_neither_a_pullback_nor_another_result():
    A = sp.csr_array(DENSE)
    result, pullback = fg.vjp(lambda x: (A @ x, A * x[0]), X)
    A.indices[:], A.data[:] = 0, 0
    assert_same(pullback((X, None))[0], DENSE.T @ X)
    result[1].data[0] = 0
    assert_same(fg.vjp(lambda x: sp.csr_array(DENSE) * x[0], X)[0].toarray(), DENSE)


def test_a_pattern_lives_as_long_as_the_indices_and_no_longer():
    A = sp.coo_array(([1.0, 2.0], ([6, 0], [1, 4])))
    fg.grad(lambda A: (A.T @ A.tocsr().tocoo()).tocsr()[:].reshape(5, 5).sum())(A)
    pattern = weakref.ref(fg.tree.flatten(A)[1].meta.pattern)
    gc.collect()
    assert pattern() is not None
    del A
    gc.collect()
    assert pattern() is None


def test_flat_vectors_and_optimisers_see_the_stored_values():
    params = {"A": sp.csr_array(DENSE), "x": X}
    flat, restructure = fg.destructure(params)
    assert_same(flat, np.array([1.0, 2, 3, 4, 5, 1, 2, 3]))
    gradient = fg.grad(lambda p: loss(**p))(params)
    assert_same(fg.grad(lambda v: loss(**restructure(v)))(flat), restructure.flatten(gradient))
    optimizer = optim.sgd(0.5)
    updates, _ = optimizer.update(gradient, optimizer.init(params), params)
    assert_same(optim.apply_updates(params, updates)["A"].toarray(), DENSE - 0.5 * gradient["A"].toarray())


def test_stacks_of_values():
    A = sp.csr_array(DENSE)
    stack = fg.vmap(fg.grad(loss), (None, 0))(A, np.eye(3))
    assert_same(stack.data, np.stack([fg.grad(loss)(A, x).data for x in np.eye(3)]))
    assert_same(fg.vmap(lambda B: B.sum())(stack), stack.data.sum(axis=1))
    for mode in ("forward", "reverse"):
        jacobian = fg.jacobian(lambda A: A @ X, mode=mode)(A)
        assert_same(jacobian.data, np.array([[1.0, 3, 0, 0, 0], [0, 0, 2, 0, 0], [0, 0, 0, 1, 3]]))
    with pytest.raises(ValueError, match=r"5 stored values has data of shape \(3, 5\)"):
        stack.toarray()


@modes
def test_a_sparse_carry(mode):
    def f(A):
        return fg.fori_loop(0, 3, lambda _, B: B * A, A).sum()

    assert_same(mode(fg.grad(f))(sp.csr_array(DENSE)).toarray(), 4 * DENSE**3)


def traced(x):
    return sparse.csr_array((x, [0, 2, 1], [0, 2, 3]))


PLAIN = sp.csr_array(DENSE)
REFUSED = [
    (lambda x: traced(x) + traced(x).T, ValueError, r"shapes \(2, 3\) and \(3, 2\)"),
    (lambda x: traced(x) * x[:2], ValueError, r"shape \(2, 3\) elementwise by shape \(2,\)"),
    (lambda x: traced(x) @ x[:2], ValueError, r"shapes \(2, 3\) and \(2,\)"),
    (lambda x: PLAIN @ x[:2], ValueError, r"shapes \(3, 3\) and \(2,\)"),
    (lambda x: traced(x)[2, 0], IndexError, "out of range"),
    (lambda x: sparse.coo_array((x, ([0, 1, 2], [0, 1, 5])), shape=(3, 3)), ValueError, "column index 5"),
    (lambda x: sparse.csc_array((x, [0, -1, 1], [0, 2, 3])), ValueError, "row index -1"),
    (lambda x: sparse.csr_array((x, [0, 1, 1], [0, 4, 3])), ValueError, "indptr must"),
    (lambda x: sparse.coo_array((x, ([0, 1], [0, 1]))), ValueError, r"2 indices, but the data has shape \(3,\)"),
    (lambda x: sparse.coo_array((x, ([0, 1, 2], [0, 1]))), ValueError, "3 row indices but 2 column"),
    (lambda x: sparse.coo_array((x, ([0.5, 1, 2], [0, 1, 2]))), ValueError, "vectors of integers"),
    (lambda x: sparse.diags_array(x, shape=(5, 5)), ValueError, "has 5 entries"),
    (lambda x: traced(x) + 1, NotImplementedError, "dense"),
    (lambda x: traced(x) + x[0] * 0, NotImplementedError, "dense"),
    (lambda x: np.exp(traced(x)), TypeError, "np.exp is not supported"),
    (lambda x: traced(x) > 0, TypeError, "comparison"),
    (lambda x: np.where(x > 0, traced(x), 0), TypeError, "toarray"),
    (lambda x: traced(x).tocoo().__setitem__((0, 0), 1), TypeError, "format coo"),
    (lambda x: PLAIN.multiply(x), TypeError, r"write A \* x"),
    (lambda x: sp.csr_array((x, [0, 2, 1], [0, 2, 3])), TypeError, r"test_interop.py:\d+ .* docs/scipy.md"),
    (lambda x: sp.coo_array((x, ([0, 2, 1], [0, 2, 3]))), TypeError, "docs/scipy.md"),
    (lambda x: scipy.sparse.linalg.spsolve(PLAIN, x), TypeError, "docs/scipy.md"),
    (lambda x: scipy.sparse.linalg.spsolve(PLAIN * x[0], X), TypeError, "docs/scipy.md"),
    (lambda x: scipy.sparse.linalg.aslinearoperator(PLAIN) @ x, TypeError, "docs/scipy.md"),
    (lambda x: fg.jit(lambda i: traced(x)[i, 0], strict=True)(1), TypeError, "pattern is fixed"),
    (
        lambda x: fg.jit(lambda i: sparse.coo_array((X, (i, i))), strict=True)(np.arange(3)),
        TypeError,
        "pattern is fixed",
    ),
    (lambda x: fg.fori_loop(0, 2, lambda _, A: A.T.tocsr(), traced(x)), TypeError, r"csr of shape \(2, 3\)"),
]


@pytest.mark.parametrize(("f", "error", "message"), REFUSED)
def test_refusals(f, error, message):
    with pytest.raises(error, match=message):
        fg.vjp(fg.as_is(f), X)


def test_traced_indices_run_in_python():
    with pytest.warns(fg.FallbackWarning, match="pattern is fixed"):
        assert_same(fg.grad(lambda x: fg.jit(lambda i: traced(x)[i, 0])(0))(X), fg.grad(lambda x: traced(x)[0, 0])(X))
    with pytest.warns(fg.FallbackWarning, match="pattern is fixed"):
        assert_same(fg.jit(lambda i: sparse.coo_array((X, (i, i))))(np.arange(3)).toarray(), np.diag(X))


def test_questions_about_the_type_get_scipys_answers():
    def answers(x):
        matrix = scipy.sparse.csr_matrix(np.eye(3) * x)
        sums = matrix.sum(0)
        found = isinstance(matrix, scipy.sparse.csr_matrix), isinstance(sums, np.matrix), hasattr(sums, "toarray")
        return x.sum() * np.array([*found, getattr(matrix, "mask", None) is None])

    np.testing.assert_array_equal(fg.jvp(answers, (X,), (X,))[0], answers(X))


def test_a_method_that_is_not_traced_sends_jit_back_to_python():
    def largest(x):
        return scipy.sparse.diags_array(x, format="csr").max()

    with pytest.warns(fg.FallbackWarning, match="no attribute 'max'"):
        assert fg.jit(largest)(X) == X.max()
