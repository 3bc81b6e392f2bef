"""Small problems whose values and gradients were worked out by hand."""

import numpy as np
import pytest

import flatgrad as fg
from flatgrad import sparse

PLACES = ([0, 0, 1, 2], [0, 2, 1, 2])
X = np.array([0.5, 2.0, 3.0])
modes = pytest.mark.parametrize("mode", [lambda f: f, fg.jit], ids=["plain", "jit"])


def matrices(x):
    A = sparse.csc_array(([2 * x[1] ** 3, 1 - x[0], 2 + x[2], -1], PLACES))
    B = sparse.csc_array((np.array([2 * x[1], 1 - x[0], 2 + x[2], -1]), PLACES))
    return A, B


def corner(combine):
    def f(x):
        C = combine(*matrices(x))
        return C[0, 0] + C[1, 1]

    return f


def addition(backward):
    add = fg.custom_vjp(lambda A, B: A + B)
    add.defvjp(lambda A, B: (A + B, None), lambda _, g: backward(g))
    return add


def quadratic(x):
    b = np.array([1.0, 2.0, 3.0])
    return b @ matrices(x)[0] @ b


def squares(v):
    C = sparse.coo_array((v, ([0, 0, 1], [1, 1, 0])))
    return C.multiply(C).sum()


def solved(v):
    return sparse.spsolve(sparse.csr_array((v[:3], [0, 1, 1], [0, 2, 3])), v[3:]).sum()


KNOWN = [
    (corner(lambda A, B: A + B), X, 30, [0, 26, 2]),
    (corner(lambda A, B: A @ B), X, 89, [0, 128, 10]),
    (corner(lambda A, B: 2 * A), X, 42, [0, 48, 2]),
    (corner(addition(lambda g: (g, g))), X, 30, [0, 26, 2]),
    (quadratic, X, 28.5, [-3, 24, 4]),
    (squares, np.array([1.0, 2, 4]), 25, [6, 6, 8]),
    (solved, np.array([2.0, 1, 4, 4, 8]), 3, [-0.5, -1, -0.25, 0.5, 0.125]),
    (lambda x: sum(matrices(x)).sum(), np.array([1.0, 0, -2]), -2, [-2, 2, 2]),  # all but one stored value is zero
]


@modes
def test_values_and_gradients(mode):
    found = mode(lambda xs: [fg.value_and_grad(row[0])(x) for row, x in zip(KNOWN, xs, strict=True)])(
        [row[1] for row in KNOWN]
    )
    for (value, gradient), (f, x, expected, slope) in zip(found, KNOWN, strict=True):
        np.testing.assert_allclose([value, f(x)], expected, rtol=1e-14)
        np.testing.assert_allclose(gradient, slope, rtol=1e-14)


def test_check_grads_tells_a_right_rule_from_a_wrong_one():
    A, B = matrices(X)
    fg.check_grads(addition(lambda g: (g, g)), (A, B), order=2)
    with pytest.raises(AssertionError, match=r"args\[1\].data"):
        fg.check_grads(addition(lambda g: (g, 2 * g)), (A, B))


@modes
@pytest.mark.parametrize("backward", [lambda g: (g, g), lambda g: (g.toarray(), g.tocoo())])
def test_a_rule_may_give_gradients_on_another_pattern(mode, backward):
    A, B = matrices(X)[0], sparse.csr_array(([1.0, 0.0], ([2, 0], [0, 0])), shape=(3, 3))
    weights = np.arange(1.0, 10).reshape(3, 3)
    gA, gB = mode(fg.grad(lambda A, B: (addition(backward)(A, B) * weights).sum(), (0, 1)))(A, B)
    np.testing.assert_array_equal(gA.toarray(), [[1, 0, 3], [0, 5, 0], [0, 0, 9]])
    np.testing.assert_array_equal(gB.toarray(), [[1, 0, 0], [0, 0, 0], [7, 0, 0]])
