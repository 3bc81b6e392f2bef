"""Matrices that are filled in entry by entry, against SciPy's value and finite differences."""

import numpy as np
import pytest
import scipy.sparse as sp

import flatgrad as fg

pytestmark = pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning", "ignore:the matrix subclass")
P = np.array([0.7, 0.4, 0.3])


def by_entries(p):
    K = alias = sp.lil_matrix((4, 4))
    K[3, 0] = 2
    for e in range(3):
        K[e, e] += p[e]
        K[e, e + 1] -= p[e] ** 2
    K[1, :] = 0
    K[2:, 1] = p[:2, None]
    return alias.tocsr().toarray()


def by_blocks(p):
    K = sp.lil_array((4, 4))
    for e in range(3):
        K[np.ix_([e, e + 1], [e, e + 1])] += p[e] * np.array([[1.0, -1], [-1, 1]])
    before = K.T
    K *= p[0]
    K += sp.eye_array(4) * p[1]
    u = np.ones(4)
    for _ in range(500):
        u = u - 0.001 * (K @ u) + 0.001 * K[1, 2]
    return (K + before).toarray() * u


def edited(p):
    A = sp.diags([p[0], 2.0, p[1]], [-1, 0, 1], shape=(4, 4), format="csr")
    shared = A.T
    A[0, 1] = p[2] ** 2
    seen = shared.toarray()
    A[3, 0] = p[2]
    A.setdiag(p)
    B = A.tolil()
    B[0] = A[2]
    plain = sp.eye(4, format="csr").copy()
    plain.setdiag(p[0], 1)
    return seen + A.toarray() + B.toarray() ** 2 + plain.toarray()


@pytest.mark.parametrize("mode", [lambda f: f, fg.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("f", [by_entries, by_blocks, edited])
def test_assembly(mode, f):
    direction = np.array([1.0, -2.0, 0.5])
    value, slope = mode(lambda p: fg.jvp(f, (p,), (direction,)))(P)
    np.testing.assert_allclose(value, f(P))
    np.testing.assert_allclose(slope, (f(P + 1e-6 * direction) - f(P - 1e-6 * direction)) / 2e-6, atol=1e-7)


def test_an_array_from_outside_is_left_alone():
    K = sp.lil_array((2, 2))

    def f(x):
        K[0, 0] = x
        return K.sum()

    with pytest.raises(fg.TraceError, match=r"test_assignment.py:\d+ .* that this function has made"):
        fg.grad(f)(1.0)
    assert type(K) is sp.lil_array and K.nnz == 0
