"""Results whose shape or dtype depends on their values: NumPy's under jit, and with all their derivatives."""

import numpy as np
import pytest
from numpy.polynomial import Chebyshev, Polynomial, hermite, legendre
from oracles import assert_same, check_derivatives

import flatgrad as fg

TURN, SHEAR = np.array([[0.0, -1.0], [1.0, 0.0]]), np.array([[2.0, 1.0], [0.0, 3.0]])
GENERAL, DEGENERATE = np.array([1.0, 2.0, 5.0]), np.array([0.0, 2.0, 0.0])


@pytest.mark.parametrize(
    ("f", "one", "other"),
    [
        (lambda a: np.linalg.eigvals(a), SHEAR, TURN),
        (lambda a: np.linalg.eig(a), TURN, SHEAR),
        (lambda a: np.linalg.lstsq(np.vander(a, 2), GENERAL**2)[1], GENERAL, np.ones(3)),
        (lambda x: np.emath.sqrt(x), GENERAL, -GENERAL),
        (lambda p: np.roots(p), GENERAL, DEGENERATE),
        (lambda p: np.polymul(p, p), GENERAL, DEGENERATE),
        (lambda p: np.polydiv(p, [1.0, 0.0, 0.0]), DEGENERATE, GENERAL * [1, 0, 1]),
        (lambda z: np.poly(z), np.array([1j, -1j]), np.array([1j, 2j])),
        (lambda c: legendre.legadd(c, c), GENERAL, DEGENERATE),
        (lambda p: np.poly1d(p).coeffs, GENERAL, DEGENERATE),
    ],
)
def test_jit_follows_the_values(f, one, other):
    compiled = fg.jit(f, strict=True)
    for x in (one, other, 2 * one, 2 * other):
        assert_same(compiled(x), f(x))
        assert_same(fg.jvp(f, (x,), (x,))[0], f(x))
    assert compiled.compilations <= 2


def test_batch_elements_that_may_differ_get_the_general_result():
    assert_same(fg.vmap(np.linalg.eigvals)(np.stack([SHEAR, TURN])), np.array([[2, 3], [1j, -1j]]))


@pytest.mark.parametrize(
    "f",
    [
        lambda c: np.polyval(np.polymul(c, c), 0.3),
        lambda c: np.polyval(np.polydiv(np.append(1, c), [1.0, 0.0, 2.0])[1], 0.3),
        lambda c: hermite.hermval(0.3, hermite.hermmul(c, c)),
        lambda c: (Polynomial(c) * Polynomial([1, 2]) / c[1]).deriv()(0.3),
        lambda c: Chebyshev.fit(np.arange(3), c, 2)(0.3),
        lambda c: (np.poly1d(c) ** 2 / 2)(np.poly1d([1, 1]))(0.3),
        lambda c: np.polyadd(np.poly1d([1, 2]), c)(0.3),
    ],
)
def test_a_coefficient_of_zero_keeps_its_derivative(f):
    check_derivatives(f, (DEGENERATE,))
    assert_same(fg.jit(fg.grad(f), strict=True)(DEGENERATE), fg.grad(f)(DEGENERATE))
