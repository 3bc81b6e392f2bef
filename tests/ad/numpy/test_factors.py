"""flatgrad.linalg, and the LU pair."""

import numpy as np
import pytest
import scipy.linalg
from oracles import assert_same, check_batched, check_compiled, check_derivatives, check_everything

import flatgrad as fg
from flatgrad import linalg
from flatgrad.ad.numpy.factors import lu_factor, lu_solve


def draw(*shape, kind=float):
    parts = np.random.default_rng(shape).normal(size=(2, *shape))
    return parts[0] + 1j * parts[1] if kind is complex else parts[0]


def all_triangular(solve, a, b):
    return [solve(a, b, trans, lower, unit) for trans in "NTC" for lower in (False, True) for unit in (False, True)]


@pytest.mark.parametrize("kind", [float, complex])
@pytest.mark.parametrize("stack", [(), (13,)])
def test_solve_triangular(kind, stack):
    args = draw(*stack, 3, 3, kind=kind) + 5 * np.eye(3), draw(*stack, 3, 2)
    assert_same(all_triangular(linalg.solve_triangular, *args), all_triangular(scipy.linalg.solve_triangular, *args))
    check_derivatives(lambda a, b: all_triangular(linalg.solve_triangular, a, b), args, 2)


def test_solve_triangular_compiled():
    check_compiled(lambda a, b: all_triangular(linalg.solve_triangular, a, b), (draw(3, 3) + 5 * np.eye(3), draw(3)))


def test_the_other_triangle_is_never_read():
    a = np.array([[2.0, np.nan], [1.0, 4.0]])
    value, gradient = fg.value_and_grad(lambda a: linalg.solve_triangular(a, [2, 5], lower=True).sum())(a)
    assert value == 2 and gradient.tolist() == [[-0.375, 0], [-0.25, -0.25]]


@pytest.mark.parametrize("lower", [False, True])
def test_cho_solve(lower):
    c, b = draw(3, 3, kind=complex) + 4 * np.eye(3), draw(3)
    np.fill_diagonal(c, c.diagonal().real)
    assert_same(linalg.cho_solve((c, lower), b), scipy.linalg.cho_solve((c, lower), b))
    check_derivatives(lambda c, b: linalg.cho_solve((c, lower), b), (c, b), 2)
    check_batched(lambda c, b: linalg.cho_solve((c, lower), b), (np.stack([c, c.T]), b))


def test_one_factorisation_serves_many_solves():
    def twice(a, b):
        lu = lu_factor(a)
        return lu_solve(lu, lu_solve(lu, b))

    a, b = draw(4, 4), draw(4)
    assert_same(twice(a, b), np.linalg.solve(a, np.linalg.solve(a, b)))
    assert twice(a.astype("f4"), b.astype("f4")).dtype == np.float32
    check_everything(twice, a + 4 * np.eye(4)[::-1], b)


def test_singular_factors_give_no_error():
    def solve(a):
        return lu_solve(lu_factor(a), np.array([1.0, 2.0]))

    for f in (solve, fg.jit(solve)):
        assert not np.isfinite(f(np.ones((2, 2)))).any()
    assert not np.isfinite(solve(np.ones((20, 2, 2)))).any()


def test_expm_at_any_norm_from_one_compilation():
    compiled, spin = fg.jit(linalg.expm), np.array([[0.0, -1.0], [1.0, 0.0]])
    for t in (0, 1e-9, 1, 50, 1e5):
        rotation = np.cos(t) * np.eye(2) + np.sin(t) * spin
        for f in (compiled, linalg.expm):
            np.testing.assert_allclose(f(t * spin), rotation, atol=1e-15 * (1 + 4 * t), rtol=0)
    assert np.isnan(compiled(np.full((2, 2), np.nan))).all() and np.isnan(linalg.expm(np.full((2, 2), np.inf))).all()


def test_expm_keeps_its_digits_beside_a_large_entry():
    expected = [[np.e, 1e8 * np.sinh(1)], [0, 1 / np.e]]
    np.testing.assert_allclose(linalg.expm([[1, 1e8], [0, -1]]), expected, rtol=1e-14)


@pytest.mark.parametrize("kind", [float, complex])
def test_expm_and_its_derivative_are_scipys(kind):
    a, e = draw(2, 4, 4, kind=kind) * np.array([0.1, 9])[:, None, None], draw(4, 4)
    found = fg.jvp(linalg.expm, (a,), (np.stack([e, e]),))
    for i in range(2):
        assert_same([part[i] for part in found], scipy.linalg.expm_frechet(a[i], e), rtol=1e-11)
    assert linalg.expm(a.astype(np.complex64)).dtype == np.complex64


def test_expm_under_every_transform():
    check_everything(linalg.expm, np.stack([draw(2, 2), [[-1, 20], [-20, 0]]]))
    check_derivatives(linalg.expm, (np.zeros((2, 2)),), 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linalg.expm(np.ones((2, 3))), "square matrix"),
        (lambda: linalg.solve_triangular(np.eye(2), np.ones(3)), r"right side of shape \(3,\)"),
        (lambda: linalg.solve_triangular(np.eye(2), np.ones(2), trans="X"), "trans must be"),
        (lambda: linalg.solve_triangular(np.zeros((2, 2)), np.ones(2)), "Singular"),
        (lambda: linalg.cho_solve(np.eye(2), np.ones(2)), "takes a pair"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
