import numpy as np
import pytest
from oracles import assert_same, check_everything

import flatgrad as fg

X, A = np.array([0.3, -0.7, 1.1]), np.arange(6.0).reshape(2, 3)
Z = X + 1j * X[::-1]
each_mode = pytest.mark.parametrize("mode", ["auto", "forward", "reverse"])


@each_mode
def test_output_axes_come_first(mode):
    assert_same(fg.jacobian(lambda x: A @ x, mode=mode)(X), A)
    assert_same(fg.jacobian(lambda a: a.T, mode=mode)(A), np.einsum("jk,il->ijkl", np.eye(2), np.eye(3)))
    assert_same(fg.jacobian(lambda t: t * A, mode=mode)(2.0), A)
    assert_same(fg.jacobian(np.sin, mode=mode)(0.0), 1.0)


@each_mode
def test_trees_argnums_and_aux(mode):
    def f(p, n, t):
        return {"y": A @ p["x"] * t**n, "count": np.argmax(p["x"]), "fixed": np.ones(1), "name": "f"}, t + 1

    found, aux = fg.jacobian(f, (0, 2), mode, has_aux=True)({"x": X, "k": 1}, 2, 3.0)
    assert aux == 4 and found["count"] is found["name"] is found["y"][0]["k"] is None
    assert_same(found, [9 * A, 6 * A @ X, np.zeros((1, 3)), np.zeros(1)])


@each_mode
def test_dtypes_and_empty_arrays(mode):
    assert_same(fg.jacobian(lambda x: A @ x, mode=mode)(X.astype("f4")), A.astype("f4"))
    assert fg.jacobian(lambda x: x[:0], mode=mode)(X).shape == (0, 3)
    assert fg.jacobian(lambda x: x.sum() + X, mode=mode)(X[:0]).shape == (3, 0)
    assert fg.jacobian(np.argmax, mode=mode)(X) is None


@each_mode
def test_complex(mode):
    assert_same(fg.jacobian(lambda z: abs(z) ** 2, mode=mode)(Z), np.diag(2 * Z))
    assert_same(fg.jacobian(lambda x: np.exp(1j * x), mode=mode)(X), np.diag(1j * np.exp(1j * X)))
    assert_same(fg.jacobian(lambda z: A @ z**2, mode=mode, holomorphic=True)(Z), 2 * A * Z)
    with pytest.raises(TypeError, match="holomorphic=True"):
        fg.jacobian(np.conj, mode=mode)(Z)
    with pytest.raises(TypeError, match="complex inputs and outputs"):
        fg.jacobian(np.sin, mode=mode, holomorphic=True)(X)


@each_mode
def test_under_other_transforms(mode):
    check_everything(fg.jacobian(lambda x, a: np.outer(np.sin(a @ x), x), mode=mode), X, A / 5, order=1)


@each_mode
def test_one_infinite_entry_stays_in_its_place(mode):
    assert fg.jacobian(np.sqrt, mode=mode)(np.array([0.0, 4.0])).tolist() == [[np.inf, 0], [0, 0.25]]


@each_mode
def test_rows_of_a_component_array_have_no_names(mode):
    layout = fg.ComponentArray(a=np.zeros(2), b=0.0)
    found = fg.jacobian(lambda x: layout.like(2 * x), mode=mode)(X)
    assert type(found) is np.ndarray and found.tolist() == (2 * np.eye(3)).tolist()


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_print_happens_once(mode, capsys):
    def f(x):
        fg.debug.print("at {}", x)
        return x * X

    fg.jacobian(f, mode=mode)(2.0)
    assert capsys.readouterr().out == "at 2.0\n"


def test_auto_takes_the_short_side():
    n = 200_000  # the other basis would take 320 GB
    assert fg.jacobian(lambda t: t * np.ones(n))(1.0).sum() == fg.jacobian(np.sum)(np.ones(n)).sum() == n


def test_auto_passes_through_a_reverse_rule():
    f = fg.custom_vjp(lambda t: t * X)
    f.defvjp(lambda t: (t * X, None), lambda _, g: (g @ X,))
    assert_same([fg.jacobian(f)(2.0), fg.vmap(fg.jacobian(f))(np.ones(1))[0]], [X, X])


def test_hessian():
    found = fg.hessian(lambda p: np.sum(p["x"] ** 2) * p["t"] ** 3)({"x": X, "t": 2.0})
    assert list(found["t"]) == ["x", "t"]
    assert_same(found, [16 * np.eye(3), 24 * X, 24 * X, 12 * X @ X])
    assert fg.hessian(lambda a, b: a * b**2, (0, 1))(2.0, 3.0) == ((0, 6), (6, 4))
    assert fg.hessian(lambda x: A @ x**2)(X).shape == (2, 3, 3)
    assert_same(fg.hessian(lambda z: np.sum(z**3), holomorphic=True)(Z), np.diag(6 * Z))
    assert fg.hessian(lambda x: (x**3, x), has_aux=True)(2.0) == (12, 2)


def test_hessian_where_a_residual_is_zero():
    def both(x):
        return [fg.hessian(lambda x, g=g: ((g(x) - 1) ** 2).sum())(x) for g in (np.positive, np.sqrt)]

    for f in (both, fg.jit(both)):
        assert np.ravel(f(np.ones(1))).tolist() == [2, 0.5]


def test_unknown_mode():
    with pytest.raises(ValueError, match="mode must be"):
        fg.jacobian(np.sin, mode="backward")
