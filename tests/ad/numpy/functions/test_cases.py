"""Kinds of code that other frameworks have got wrong, with values worked out by hand."""

import numpy as np
import pytest

import flatgrad as fg


def overlapping_write(x):
    y = x.copy()
    y[1:] = y[1:] * y[:-1]
    return y.sum()


def write_through_a_view(x):
    b = np.zeros_like(x)
    v = b[1:]
    v[:] = x[:2] ** 2
    return b @ x


def constant_edited_after_use(x):
    c = np.ones(2)
    s = (c * x).sum()
    c[:] = 7
    return s + (c * x).sum()


CASES = [
    (lambda x: np.einsum("i,i", x, [5.0]), [1.0, 2, 3], 30, [5, 5, 5]),
    (lambda x: x[[2, 0, 2, 2]] @ [1, 2, 3, 4], [1.0, 2, 3], 26, [2, 0, 8]),
    (overlapping_write, [2.0, 3, 4], 20, [4, 6, 3]),
    (write_through_a_view, [1.0, 2, 3], 14, [4, 13, 4]),
    (constant_edited_after_use, [1.0, 2], 24, [8, 8]),
    (lambda x: np.where(x < 1, 3 * x, np.sqrt(x - 1)).sum(), [-2.0, 5], -4, [3, 0.25]),
    (lambda x: (np.linalg.norm(x, axis=1) ** 2).sum(), [[0.0, 0], [3, 4]], 25, [[0, 0], [6, 8]]),
    (lambda x: x.prod(axis=1).sum(), [[2.0, 0, 5], [0, 3, 0]], 0, [[0, 10, 0], [0, 0, 0]]),
    (lambda x: np.max(x[[0, 0, 1]]), [4.0, 1], 4, [1, 0]),
    (np.linalg.norm, [1 + 2j, 2 - 4j], 5, [0.2 + 0.4j, 0.4 - 0.8j]),
    (lambda x: np.array([x[0] * x[1], np.sin(x[0])]).sum(), [0.0, 2], 0, [3, 0]),
    (np.std, [2.0, 2, 2], 0, [0, 0, 0]),
    (np.nanvar, [1.0, np.nan, 3], 1, [-1, 0, 1]),
    (lambda x: np.corrcoef(x, [1, 2, 4])[0, 0], [3.0, 1, 2], 1, [0, 0, 0]),
]


def unchanged(f):
    return f


plain_and_compiled = pytest.mark.parametrize("compile", [unchanged, fg.jit], ids=["plain", "jit"])


@plain_and_compiled
@pytest.mark.filterwarnings("ignore:invalid value encountered in sqrt")
def test_values_and_gradients(compile):
    together = compile(lambda points: [fg.value_and_grad(case[0])(x) for case, x in zip(CASES, points, strict=True)])
    for (_, _, value, gradient), found in zip(CASES, together([np.array(case[1]) for case in CASES]), strict=True):
        np.testing.assert_allclose(found[0], value, rtol=1e-14)
        np.testing.assert_allclose(found[1], gradient, rtol=1e-14, atol=1e-15, equal_nan=False)


@plain_and_compiled
def test_hessians_where_a_residual_is_zero(compile):
    losses = [lambda x: ((x - 1) ** 2).sum(), lambda x: ((np.sqrt(x) - 1) ** 2).sum()]
    np.testing.assert_allclose(compile(lambda x: [fg.hessian(f)(x) for f in losses])(np.ones(1)), [[[2]], [[0.5]]])


@plain_and_compiled
def test_complex_gradient(compile):
    z = np.array([1 + 2j, -3j, 0], np.complex64)
    losses = [lambda z: np.sum(np.abs(z) ** 2), lambda z: np.sum(np.real(z * np.conj(z)))]
    for gradient in compile(lambda z: [fg.grad(f)(z) for f in losses])(z):
        assert gradient.dtype == np.complex64
        np.testing.assert_allclose(gradient, 2 * z, rtol=1e-6)
