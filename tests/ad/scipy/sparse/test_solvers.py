import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg
from oracles import assert_same, check_derivatives, check_everything

import flatgrad as fg
from flatgrad import sparse

N = 6
rng = np.random.default_rng(0)
V, B = rng.uniform(0.2, 1, N), rng.standard_normal((N, 2))
modes = pytest.mark.parametrize("mode", [lambda f: f, fg.jit], ids=["plain", "jit"])


def general(v, format="csr"):
    return sparse.diags_array([v + 3, v[1:], 2 * v[2:]], offsets=[0, 1, -2], format=format)


def hermitian(v):
    return sparse.diags_array([abs(v) + 3, v[1:], np.conj(v[1:])], offsets=[0, 1, -1])


def by_cg(v, b, **options):
    return sparse.cg(hermitian(v), b, rtol=1e-14, **options)[0]


@pytest.mark.parametrize("f", [lambda v, b: sparse.spsolve(general(v), b), by_cg], ids=["spsolve", "cg"])
@pytest.mark.parametrize("phase", [1, np.exp(0.5j)], ids=["real", "complex"])
def test_under_every_transform(f, phase):
    check_everything(f, V * phase, B[:, 0] * phase**2)


@pytest.mark.parametrize("format", ["coo", "csc"])
@pytest.mark.parametrize("b", [B, B[:, :1], B[:, 0] * 1j])
def test_shapes_of_the_right_hand_side(format, b):
    check_derivatives(lambda v, b: sparse.spsolve(general(v, format), b, permc_spec="NATURAL"), (V, b))


def test_float32_stays_float32():
    v, b = V.astype(np.float32), B[:, 0].astype(np.float32)
    for solve in (sparse.spsolve, lambda A, b: sparse.cg(A, b)[0]):
        found = fg.value_and_grad(lambda v, solve=solve: solve(hermitian(v), b).sum())(v)
        expected = fg.value_and_grad(lambda v: sparse.spsolve(hermitian(v), b).sum())(V)
        assert_same(found, fg.tree.map(np.float32, expected), rtol=1e-3)


@modes
def test_the_backward_pass_reuses_the_factors(mode, monkeypatch):
    calls, splu = [], scipy.sparse.linalg.splu
    monkeypatch.setattr(scipy.sparse.linalg, "splu", lambda *args: calls.append(1) or splu(*args))
    gradient = mode(fg.grad(lambda v: sparse.spsolve(general(v), B).sum()))
    first = gradient(V)
    assert len(calls) == 1
    assert not np.allclose(gradient(2 * V), first)
    assert len(calls) == 2


@modes
def test_a_loop_that_solves_another_system_each_time(mode):
    def f(solve):
        return lambda v: fg.fori_loop(0, 3, lambda i, x: solve(general(v * (i + 1)), x), B[:, 0]).sum()

    dense = f(lambda A, b: np.linalg.solve(A.toarray(), b))
    direction = B[:, 1] * 1e-6
    slope = (dense(V + direction) - dense(V - direction)) / 2
    np.testing.assert_allclose(mode(fg.grad(f(sparse.spsolve)))(V) @ direction, slope, rtol=1e-6)


@modes
def test_cg_takes_traced_options_which_leave_the_derivative_alone(mode):
    def f(v, rtol):
        A = hermitian(v)
        x, info = sparse.cg(A, B[:, 0], v, rtol=rtol, M=sparse.diags_array(1 / A.diagonal()), callback=seen.append)
        return x.sum(), info

    seen = []
    gradient, info = mode(fg.grad(f, has_aux=True))(V, 1e-13)
    assert info == 0 and 0 < len(seen) <= N + 1
    assert_same(gradient, fg.grad(lambda v: sparse.spsolve(hermitian(v), B[:, 0]).sum())(V), rtol=1e-10)


def test_an_absolute_tolerance_does_not_swallow_a_small_cotangent():
    found = fg.grad(lambda v: 1e-20 * by_cg(v, B[:, 0], atol=1e-12).sum())(V)
    assert_same(found * 1e20, fg.grad(lambda v: by_cg(v, B[:, 0]).sum())(V), rtol=1e-9)


@modes
def test_cg_that_does_not_converge(mode):
    assert mode(lambda v: sparse.cg(hermitian(v), B[:, 0], maxiter=2)[1])(V) == 2
    with pytest.raises(np.linalg.LinAlgError, match=r"test_solvers.py:\d+: cg did not converge in 2 iterations"):
        mode(fg.grad(lambda v: by_cg(v, B[:, 0], maxiter=2).sum()))(V)


@modes
def test_a_singular_system_gives_the_signal_of_scipy(mode):
    f = mode(fg.value_and_grad(lambda d: sparse.spsolve(sparse.diags_array(d), np.ones(2)).sum()))
    for _ in range(2):
        with pytest.warns(scipy.sparse.linalg.MatrixRankWarning):
            value, gradient = f(np.array([1.0, 0.0]))
        assert np.isnan(value) and np.isnan(gradient).all()
    assert f(np.array([1.0, 2.0]))[0] == 1.5


@pytest.mark.parametrize("solve", [sparse.spsolve, sparse.cg])
def test_refusals(solve):
    with pytest.raises(ValueError, match=r"square matrix .* \(6, 6\) and \(5,\)"):
        fg.vjp(lambda v: solve(general(v), np.ones(5)), V)
    with pytest.raises(ValueError, match=r"square matrix .* \(6, 5\) and \(6,\)"):
        fg.vjp(lambda v: solve(general(v)[:, 1:], np.ones(6)), V)
    with pytest.raises(TypeError, match="dense right-hand side"):
        fg.vjp(lambda v: solve(general(v), sp.eye_array(N)), V)
