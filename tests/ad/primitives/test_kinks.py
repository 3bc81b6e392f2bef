"""Programs that are smooth where one of their steps is not."""

import numpy as np
import pytest
from numpy.linalg import norm
from oracles import check_derivatives

import flatgrad as fg

C = np.array([0.0, 0.0])
ROOTS = {
    "norm": norm,
    "norm of a difference": lambda x: norm(x - C),
    "hypot": lambda x: np.hypot(x[0], x[1]),
    "sqrt": lambda x: np.sqrt(x @ x),
    "power": lambda x: np.sum(x**2) ** 0.5,
    "complex abs": lambda x: abs(x[0] + 1j * x[1]),
    "rows": lambda x: norm(np.stack([x + 1, x]), axis=1)[1],
}
SQUARES = {
    "power": lambda r, x: r(x) ** 2,
    "float power": lambda r, x: np.power(r(x), 2.0),
    "square": lambda r, x: np.square(r(x)),
    "product": lambda r, x: (lambda n: n * n)(r(x)),
    "two calls": lambda r, x: r(x) * r(x),
    "scaled": lambda r, x: (lambda n: 0.5 * n * n * 2)(r(x)),
    "kernel": lambda r, x: -4 * np.exp(-((r(x) / 2) ** 2)),
    "cosine": lambda r, x: -2 * np.cos(r(x)),
}


def hessians(f, x):
    return [
        fg.jacobian(fg.jacobian(f, mode=a), mode=b)(x) for a in ("forward", "reverse") for b in ("forward", "reverse")
    ]


@pytest.mark.sampled
@pytest.mark.parametrize("root", ROOTS)
@pytest.mark.parametrize("square", SQUARES)
def test_square_of_a_root_at_zero(root, square):
    def f(x):
        return SQUARES[square](ROOTS[root], x)

    np.testing.assert_allclose(hessians(f, np.zeros(2)), [2 * np.eye(2)] * 4)
    check_derivatives(f, (np.array([0.3, -0.4]),), 2)


@pytest.mark.sampled
def test_squares_compiled_and_batched():
    functions = [lambda x, r=r, s=s: s(r, x) for r, s in zip([*ROOTS.values(), norm], SQUARES.values(), strict=True)]
    x = np.array([[0.0, 0.0], [0.3, -0.4]])
    found = fg.jit(fg.vmap(lambda x: [fg.hessian(f)(x) for f in functions]))(x)
    np.testing.assert_allclose(found, [[2 * np.eye(2), fg.hessian(f)(x[1])] for f in functions], atol=1e-12)
    np.testing.assert_allclose(fg.hessian(fg.jit(functions[0]))(x[0]), 2 * np.eye(2))


@pytest.mark.sampled
@pytest.mark.parametrize("wrap", [lambda f: f, fg.jit])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.sum(np.abs(x) ** 2),
        lambda x: np.abs(x) @ np.abs(x),
        lambda x: np.trace(np.abs(x)[:, None] * np.abs(x)),
        lambda x: np.sum(np.abs(x)[[2, 0, 1]] ** 2),
        lambda x: 3 * (np.std(x - x[2]) ** 2 + np.mean(x) ** 2),
    ],
)
def test_squares_of_arrays(f, wrap):
    for x in ([0.0, 0, 0], [0.0, 1, 0]):
        np.testing.assert_allclose(wrap(fg.hessian(f))(np.array(x)), 2 * np.eye(3), atol=1e-12)


def test_first_derivatives_and_other_powers():
    assert fg.grad(lambda x: np.sqrt(x) ** 2)(0.0) == fg.grad(lambda x: np.cbrt(x) ** 3)(0.0) == 1
    assert fg.grad(lambda x: np.cos(np.sqrt(x)))(0.0) == -0.5
    assert fg.grad(fg.grad(fg.grad(fg.grad(lambda x: abs(x) ** 4))))(0.0) == 24


def test_different_roots_are_not_taken_for_one():
    for f in (lambda x: abs(x[0]) * abs(x[1]), lambda x: abs(x)[0] * abs(x)[1], lambda x: abs(x) @ abs(x)[::-1]):
        assert not fg.hessian(f)(np.zeros(2)).any()
    assert not fg.grad(lambda x: np.sqrt(x[0]) * np.sqrt(0 * x[0]))(np.zeros(1)).any()
    assert not fg.grad(norm)(np.zeros(2)).any()


@pytest.mark.parametrize("wrap", [lambda f: f, fg.jit])
@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize(
    "clip", [np.clip, lambda x, a, b: np.minimum(b, np.maximum(a, x)), lambda x, a, b: np.maximum(np.minimum(x, b), a)]
)
def test_equal_bounds(clip, mode, wrap):
    def slopes(x, low, high):
        return (
            fg.jacobian(lambda x: clip(x, 2, 2).sum(), mode=mode)(x),
            fg.jacobian(lambda x: clip(x, low, high).sum(), mode=mode)(x),
            *fg.jacobian(lambda x, p: clip(x, p[0], p[0]).sum(), (0, 1), mode=mode)(x, high),
        )

    found = wrap(slopes)(np.array([1.0, 2, 5]), np.array([0.0, 2, 5]), np.array([2.0, 2, 6]))
    assert [g.tolist() for g in found] == [[0, 0, 0], [1, 0, 0.5], [0, 0, 0], [3, 0, 0]]
