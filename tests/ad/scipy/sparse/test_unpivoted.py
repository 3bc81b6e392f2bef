"""Compiled direct solves, which pivot only where they must, against dense LAPACK."""

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg

import flatgrad as fg
from flatgrad import sparse

rng = np.random.default_rng(0)


def grid(*sizes, wind=0.0):
    total = sp.csr_array((1, 1))
    for n in sizes:
        total = sp.kronsum(total, sp.diags_array([-1 - wind, 2.0, -1 + wind], offsets=[-1, 0, 1], shape=(n, n)))
    return sp.csr_array(total.toarray())


def with_fixed_row(A):
    dense = 1e6 * A.toarray()
    dense[3] = np.eye(len(dense))[3]
    return sp.csr_array(dense)


def scattered(n, share):
    links = rng.standard_normal((n, n)) * (rng.random((n, n)) < share)
    return sp.csr_array(links @ links.T + np.eye(n))


SUITABLE = {
    "line": grid(40),
    "cube": grid(7, 6, 5),
    "negative": -grid(9, 8),
    "wind": grid(7, 6, 5, wind=0.5),
    "gale": grid(13, 11, wind=4.0),
    "indefinite": grid(13, 11) - 0.37 * sp.eye_array(143),
    "fixed row": with_fixed_row(grid(9, 8)),
    "apart": sp.csr_array(sp.block_diag([grid(5, 4), grid(3), [[2.0]]])),
    "wide fronts": scattered(150, 0.08),
    "wide, unsymmetric": sp.csr_array(scattered(150, 0.08) * rng.uniform(0.99, 1, 150)),
    "barely unsymmetric": grid(9, 8, wind=1e-11),
}


@fg.jit
def solution_and_adjoint(A, b):
    x, pullback = fg.vjp(lambda b: sparse.spsolve(A, b), b)
    return x, pullback(b)[0]


def check(A, tolerance):
    b, dense = rng.standard_normal((A.shape[0], 2)).astype(A.dtype), A.toarray().astype(float)
    for found, matrix in zip(solution_and_adjoint(A, b), (dense, dense.T), strict=True):
        assert found.dtype == A.dtype
        bound = abs(matrix) @ abs(found) + abs(b)
        assert np.max(abs(matrix @ found - b) / bound) < tolerance * np.finfo(A.dtype).eps


@pytest.mark.parametrize("name", SUITABLE)
def test_a_suitable_matrix_is_solved_to_rounding_without_pivots(name, monkeypatch):
    monkeypatch.delattr(scipy.sparse.linalg, "splu")
    for scale in (1.0, 1e-100):
        check(SUITABLE[name] * scale, 16)


def test_float32(monkeypatch):
    monkeypatch.delattr(scipy.sparse.linalg, "splu")
    check(grid(7, 6, 5).astype(np.float32), 16)


@pytest.mark.parametrize("pivot", [0.0, 1e-300, 1e-17, 1e-9])
def test_a_small_diagonal_gets_pivots(pivot):
    A = sp.csr_array(rng.uniform(1, 2, (4, 4)) + 3 * np.eye(4)[::-1])
    A.data[::5] = pivot
    check(A, 16)


def test_a_singular_matrix_warns_as_it_does_uncompiled():
    A = grid(5)
    A.data[[0, -1]] = 1
    with pytest.warns(scipy.sparse.linalg.MatrixRankWarning):
        assert np.isnan(fg.jit(sparse.spsolve)(A, np.ones(5))).all()


def test_another_pattern_of_the_same_size():
    order = rng.permutation(72)
    for A in (grid(9, 8), sp.csr_array(grid(9, 8).toarray()[order][:, order])):
        check(A, 100)
