"""np.linalg where the table's regular matrices do not reach: singular, repeated, empty and large."""

import contextlib

import numpy as np
import pytest
from numpy import linalg
from oracles import assert_same, check_compiled, check_derivatives

import flatgrad as fg


def draw(*shape, kind=float):
    parts = np.random.default_rng(shape).normal(size=(2, *shape))
    return parts[0] + 1j * parts[1] if kind is complex else parts[0]


def with_spectrum(values, rows=None):
    q = linalg.qr(draw(len(values), len(values))).Q
    return (q if rows is None else linalg.qr(draw(rows, len(values))).Q) * values @ q.T


def traced(f, *args):
    return fg.vjp(f, *args)[0]


@pytest.mark.parametrize("wrap", [lambda f: f, fg.jit], ids=["plain", "jit"])
def test_norms_at_zero_and_of_complex_numbers(wrap):
    def both(x, z):
        return fg.grad(lambda x: (linalg.norm(x, axis=1) ** 2).sum())(x), fg.value_and_grad(linalg.norm)(z)

    found = wrap(both)(np.array([[0.0, 0], [3, 4]]), np.array([1 + 2j, 2 - 4j]))
    assert_same(found, [np.array([[0.0, 0], [6, 8]]), 5.0, np.array([0.2 + 0.4j, 0.4 - 0.8j])])


@pytest.mark.parametrize(
    ("order", "shape"),
    [*((p, (3,)) for p in (None, 1, 3, 0.5, np.inf)), *((p, (2, 3)) for p in ("fro", "nuc", 1, 2, -2, np.inf))],
)
def test_every_norm_has_gradient_zero_at_zero(order, shape):
    assert not fg.grad(linalg.norm)(np.zeros(shape), order).any()


@pytest.mark.parametrize(("f", "message"), [(linalg.inv, "Singular"), (linalg.cholesky, "not positive definite")])
def test_failures_raise_as_in_numpy(f, message):
    for transformed in (fg.jit(f), fg.vmap(f), fg.jacobian(f)):
        with pytest.raises(linalg.LinAlgError, match=message):
            transformed(np.stack([np.eye(2), np.ones((2, 2))]))


@pytest.mark.parametrize("n", [7, 130])
def test_on_either_side_of_the_size_of_the_routines(n):
    def everything(a, b):
        return linalg.solve(a[::-1], b), linalg.slogdet(a[::-1]), linalg.cholesky(a), linalg.det(a[::-1])

    check_compiled(everything, (np.eye(n) + draw(n, n) / n, draw(n, 2)))


@pytest.mark.parametrize("kind", [float, complex])
@pytest.mark.parametrize(("n", "rank"), [(2, 1), (3, 1), (4, 4), (4, 3), (4, 2), (4, 1), (4, 0)])
def test_det_at_singular_matrices(n, rank, kind):
    check_derivatives(linalg.det, (draw(n, rank, kind=kind) @ draw(rank, n),), 3)


def test_det_in_mixed_units():
    a, units = draw(4, 4), 10.0 ** np.array([-30, 0, 10, 20])
    expected = linalg.det(a) * linalg.inv(a).T / units / units[:, None]
    np.testing.assert_allclose(fg.grad(linalg.det)(a * units * units[:, None]), expected, rtol=1e-11)


def test_symmetric_functions_of_repeated_values():
    a = with_spectrum([2.0, 2.0, 3.0])
    for f in (linalg.eigvalsh, linalg.svdvals):
        check_derivatives(lambda a, f=f: np.exp(f(a)).sum(), (a,))
    check_derivatives(lambda a: np.exp(linalg.eigh(a)[0]).sum() + np.exp(linalg.svd(a)[1]).sum(), (a,), forward=False)
    assert_same(fg.grad(lambda a: linalg.eigvalsh(a)[-1])(np.eye(2)), np.eye(2) / 2)


def test_the_vector_of_a_simple_value_beside_repeated_ones():
    a = with_spectrum([2.0, 2.0, 3.0])
    check_derivatives(
        lambda a: [part[..., -1] ** 2 for part in linalg.eigh(a)], (a + 1e-14 * draw(3, 3),), forward=False
    )
    check_derivatives(lambda a: linalg.eigh(a)[1][:, -1] ** 2, (a,), forward=False)
    check_derivatives(lambda a: linalg.svd(a)[2][0] ** 2, (a,), forward=False)


def test_the_null_vector():
    check_derivatives(lambda a: linalg.svd(a)[2][-1] ** 2, (with_spectrum([2.0, 1.0, 0.0], 5),), forward=False)
    check_derivatives(lambda a: (linalg.svd(a)[2][-1] ** 2, linalg.qr(a.T, "complete")), (draw(2, 3),), 2)


def of_eigenvalues(a, f):
    w, v = linalg.eigh(a)
    return (v * f(w)[..., None, :]) @ v.conj().mT


def of_singular_values(a, f):
    u, s, vh = linalg.svd(a, False)
    return u @ np.diag(f(s)) @ vh


@pytest.mark.parametrize(
    ("f", "a", "message"),
    [
        (lambda a: linalg.eigh(a)[1][:, 0].sum(), with_spectrum([2.0, 2.0, 3.0]), "repeated eigenvalues"),
        (lambda a: np.sum(linalg.eigh(a)[1] ** 4), np.eye(3), "repeated eigenvalues"),
        (lambda a: linalg.eigh(a)[1][0, 0] ** 2, np.diag([0.0, 0.0, 1.0]), "repeated eigenvalues"),
        (lambda a: of_eigenvalues(a, lambda w: w * [1, 2]).sum(), np.zeros((2, 2)), "repeated eigenvalues"),
        (lambda a: of_eigenvalues(a, np.sqrt).sum(), np.diag([0.0, 0.0, 1.0]), "repeated eigenvalues"),
        (lambda a: of_singular_values(a, lambda s: s * [1, 0]).sum(), np.eye(2), "repeated or zero singular"),
        (lambda a: of_singular_values(a, lambda s: s * [1, 0]).sum(), np.zeros((2, 2)), "repeated or zero singular"),
        (lambda a: of_singular_values(a, np.cos).sum(), np.diag([0.0, 1.0]), "repeated or zero singular"),
        (lambda a: of_singular_values(a, np.square)[1, 1] + linalg.svd(a)[0][2, 1], np.eye(3, 2) * [1, 0], "singular"),
        (lambda a: linalg.svd(a)[0].sum(), draw(4, 2), "full_matrices=False"),
        (lambda a: linalg.qr(a, "complete")[0].sum(), draw(4, 2), "mode='reduced'"),
        (lambda a: linalg.qr(a)[0].sum(), np.ones((3, 2)), "dependent"),
        (lambda a: linalg.pinv(a, 0.5).sum(), np.diag([1.0, 0.1]), "rcond cuts off"),
        (lambda a: linalg.eigh(a)[1].imag.sum(), np.diag([1 + 0j, 2]), "phase"),
        (lambda a: linalg.svd(a)[0].imag.sum(), np.diag([1 + 0j, 2]), "phase"),
    ],
)
def test_no_derivative_is_an_error_in_both_modes(f, a, message):
    for mode in ("forward", "reverse"):
        with pytest.raises(linalg.LinAlgError, match=rf"test_linalg.py:\d+: .*{message}"):
            fg.jacobian(f, mode=mode)(a)


def test_compiled_code_makes_the_same_check():
    gradient = fg.jit(fg.grad(lambda a: of_eigenvalues(a, lambda w: w * [1, 2])[0, 1]))
    np.testing.assert_allclose(gradient(np.diag([1.0, 2.0])), [[0, 0], [3, 0]], atol=1e-14)
    with pytest.raises(linalg.LinAlgError, match="repeated eigenvalues"):
        gradient(np.eye(2))


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize("f", [linalg.eigvalsh, linalg.svdvals, lambda a: linalg.eigh(a)[0]])
def test_second_derivatives_of_repeated_values_are_errors(f, mode):
    with pytest.raises(linalg.LinAlgError, match="repeated"):
        fg.jacobian(fg.grad(lambda a: np.sum(f(a) ** 2)), mode=mode)(np.diag([0.0, 0.0, 1.0]))


def test_a_function_that_ignores_a_free_phase():
    def projectors(a):
        v, (u, _, vh) = linalg.eigh(a)[1], linalg.svd(a)
        return np.outer(v[:, 1], v[:, 1].conj()), u @ vh

    check_derivatives(projectors, (np.diag([1 + 0j, 2, 4]),), 2, forward=False)


@pytest.mark.parametrize("shape", [(3, 3), (4, 3), (9, 3), (3, 4), (3, 9), (1, 3)])
def test_complex_singular_vectors_follow_lapack_at_every_shape(shape):
    check_derivatives(lambda a: linalg.svd(a, False), (draw(*shape, kind=complex),))


def test_pinv_and_lstsq_need_no_distinct_values():
    a, b = with_spectrum([1.0, 1.0], 4), draw(4)
    check_derivatives(linalg.pinv, (a,), 2)
    check_derivatives(lambda a, b: linalg.lstsq(a, b)[0], (a, b))
    check_derivatives(lambda a: linalg.lstsq(a[:, [0, 1, 1]], b)[0], (a,))
    assert_same(fg.hessian(lambda a: linalg.lstsq(a, b)[0][0])(a), fg.hessian(lambda a: (linalg.pinv(a) @ b)[0])(a))


@pytest.mark.parametrize("a", [draw(4, 2), draw(2, 4), draw(2, 2), np.outer(draw(4), [1, 0])])
def test_lstsq_gives_what_numpy_gives(a):
    for b in (draw(len(a)), draw(len(a), 3, kind=complex)):
        assert_same(traced(linalg.lstsq, a, b), linalg.lstsq(a, b))


def test_an_ill_conditioned_fit_has_a_small_residual():
    t = np.linspace(0, 1, 50)
    a, b = np.vander(t, 15), np.exp(t)
    assert np.abs(a @ traced(linalg.lstsq, a, b)[0] - b).max() < 1e-13


@pytest.mark.parametrize("shape", [(0, 0), (0, 2, 2)])
@pytest.mark.parametrize("name", "inv det slogdet cholesky qr eigh eigvalsh svd svdvals pinv norm".split())  # noqa: SIM905
def test_empty_matrices(name, shape):
    f, a = getattr(linalg, name), np.zeros(shape)
    value, pullback = fg.vjp(f, a)
    assert_same(value, f(a))
    assert pullback(value)[0].shape == shape


def test_integers_lists_and_mixed_precision():
    def everything(a, b):
        return linalg.solve(a, b), linalg.solve([[2, 0], [1, 1]], b), linalg.matrix_power(a, 3), linalg.norm(a)

    check_compiled(everything, (np.array([[2, 1], [0, 3]]), np.ones(2, np.float32)), differentiable=False)
    assert traced(linalg.cond, np.ones((2, 2)), 1) == np.inf
    assert traced(linalg.slogdet, np.ones((2, 2))).logabsdet == -np.inf


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda a: linalg.inv(a), r"square matrix.*\(2, 3\)"),
        (lambda a: linalg.svd(a[0]), r"a matrix.*\(3,\)"),
        (lambda a: linalg.solve(a[:, :2], a[0]), "right side"),
        (lambda a: linalg.qr(a, "raw"), "modes"),
        (lambda a: linalg.norm(a, 3), "Invalid norm order"),
        (lambda a: linalg.pinv(a, 0.1, rtol=0.1), "both"),
        (lambda a: linalg.eig(a), "square"),
        (lambda a: linalg.det(a[:, :2].astype(np.float16)), "float16"),
    ],
)
def test_bad_input(f, message):
    with pytest.raises((TypeError, ValueError), match=message):
        traced(f, draw(2, 3))


def cleared(s):
    s = s.copy()
    s[1:] = 0
    return s


@pytest.mark.parametrize("wrap", [lambda f: f, fg.jit])
@pytest.mark.parametrize(
    "leading",
    [
        lambda u, s, vh: s[0] * np.outer(u[:, 0], vh[0]),
        lambda u, s, vh: (u * s)[:, :1] @ vh[:1],
        lambda u, s, vh: u @ np.diag(cleared(s)) @ vh,
        lambda u, s, vh: (u * np.where(s > 0.1, s, 0)) @ vh,
        lambda u, s, vh: (u * (s * [1, 0, 0])) @ vh,
    ],
)
@pytest.mark.sampled
def test_values_that_are_not_read_may_repeat(leading, wrap):
    def both(x):
        w, v = linalg.eigh(np.outer(x, x))
        return np.stack([leading(*linalg.svd(np.outer(x, x))).sum(), leading(v[:, ::-1], w[::-1], v.T[::-1]).sum()])

    np.testing.assert_allclose(wrap(fg.jacobian(both, mode="reverse"))(np.array([1.0, 0, 0])), np.full((2, 3), 2.0))


def projector(a):
    plane = linalg.eigh(a)[1][:, :2]
    return plane @ plane.T


SPIN = linalg.qr(np.sin(np.arange(9.0)).reshape(3, 3) + 1j * np.eye(3)[::-1])[0]
WITHOUT_A_BASIS = {
    "rebuilt": (lambda a: of_eigenvalues(a, lambda w: w), np.diag([0.0, 0.0, 1.0])),
    "square root": (lambda a: of_eigenvalues(a, np.sqrt), with_spectrum([2.0, 2.0, 3.0])),
    "softmax": (lambda a: of_eigenvalues(a, lambda w: np.exp(w) / np.exp(w).sum()), np.eye(4)),
    "complex": (lambda a: of_eigenvalues(a, np.log), (SPIN * [2, 2, 5]) @ SPIN.conj().T),
    "stack": (lambda a: of_eigenvalues(a, np.exp), np.stack([np.diag([1.0, 2]), np.zeros((2, 2))])),
    "projector": (projector, with_spectrum([1.0, 1.0, 3.0])),
    "weights": (lambda a: np.sum(linalg.eigh(a)[1][:, :2] ** 2, 1), np.diag([1.0, 1.0, 3.0])),
    "polar factor": (lambda a: (lambda u, _, vh: u @ vh)(*linalg.svd(a)), np.eye(3)),
    "complex polar factor": (lambda a: (lambda u, _, vh: u @ vh)(*linalg.svd(a)), SPIN),
    "tall": (lambda a: of_singular_values(a, lambda s: s), np.eye(3, 2) * [0, 1]),
    "wide": (lambda a: of_singular_values(a, np.tanh), np.zeros((2, 3))),
    "truncated": (lambda a: of_singular_values(a, lambda s: s * [1, 1, 0]), np.diag([2.0, 2.0, 1.0])),
    "shrunk": (lambda a: of_singular_values(a, lambda s: np.maximum(s - 1, 0)), np.diag([2.0, 2.0, 0.0])),
}


@pytest.mark.parametrize("name", WITHOUT_A_BASIS)
def test_results_that_do_not_depend_on_the_basis(name):
    f, a = WITHOUT_A_BASIS[name]
    check_derivatives(f, (a,), forward=False)


@pytest.mark.sampled
@pytest.mark.parametrize(("name", "dtype"), [("square root", "f8"), ("polar factor", "f4")])
def test_such_results_compiled_and_batched(name, dtype):
    f, a = WITHOUT_A_BASIS[name]
    gradient = fg.grad(lambda a: np.sum(f(a) * np.arange(9, dtype=a.dtype).reshape(3, 3)))
    stack = np.stack([a, a + np.diag([0.1, 0.2, 0.4])])
    expected = [gradient(matrix) for matrix in stack]
    for batched in (fg.vmap(gradient), fg.jit(fg.vmap(gradient)), fg.vmap(fg.jit(gradient))):
        np.testing.assert_allclose(batched(stack.astype(dtype)), expected, atol=1e-8 if dtype == "f8" else 1e-3)
    for mode in ("forward", "reverse"):
        with contextlib.suppress(linalg.LinAlgError):
            assert np.isnan(fg.jacobian(gradient, mode=mode)(a)).any()


def test_a_basis_that_cancels_out_of_sight_is_refused():
    def rebuilt(a):
        return fg.checkpoint(lambda w, v: (v * w) @ v.T)(*linalg.eigh(a))[0, 1]

    with pytest.raises(linalg.LinAlgError, match="repeated"):
        fg.grad(rebuilt)(np.diag([0.0, 0.0, 1.0]))
