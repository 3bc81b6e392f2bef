import numpy as np
import pytest
from oracles import assert_same, check_everything
from ways import loops

import flatgrad as fg

A, X = np.arange(6.0).reshape(2, 3) / 4, np.array([0.3, -0.7, 1.1])


def test_axes():
    assert_same(fg.vmap(np.dot, (0, None))(A, X), A @ X)
    assert_same(fg.vmap(np.multiply, [-1, 0], -1)(A, X), A * X)
    assert_same(fg.vmap(lambda a, *, b: a @ b)(A, b=A), np.sum(A * A, 1))
    assert_same(fg.vmap(fg.vmap(np.multiply, (None, 0)), (0, None))(X, X[:2]), np.outer(X, X[:2]))


def test_trees_of_axes():
    def f(p, name):
        return {"y": p["a"] * p["rest"][0] + p["rest"][1], "shared": p["rest"][0], "name": name}

    axes = ({"rest": None, "a": 1}, 0)
    found = fg.vmap(f, axes, {"y": 1, "shared": None, "name": None})({"a": A, "rest": [2.0, 1]}, "text")
    assert found.pop("name") == "text"
    assert_same(found, [2 * A + 1, 2.0])


def test_results_that_do_not_vary_are_repeated_into_new_memory():
    found = fg.vmap(lambda: (X, 1), axis_size=2)()
    assert_same(found, [np.stack([X, X]), np.ones(2, int)])
    found[0][0] = 0
    assert found[0][1].tolist() == X.tolist()


def test_one_array_on_two_axes():
    square = np.arange(4.0).reshape(2, 2)
    assert_same(fg.vmap(np.subtract, (0, 1))(square, square), square - square.T)
    assert_same(fg.vmap(lambda x: (x, x), 0, (0, 1))(A), [A, A.T])


def test_an_empty_batch():
    def f(x):
        return fg.while_loop(lambda y: y.sum() < 9, lambda y: y + 1, x) @ X

    assert fg.vmap(fg.grad(f))(A[:0]).shape == (0, 3)


def test_batch_elements_write_to_their_own_copies():
    def f(i, x, shared):
        x[i] = shared[i]
        shared[i] = -1
        return x + shared

    a, shared = A.copy(), X.copy()
    expected = np.stack([f(i, row.copy(), X.copy()) for i, row in zip([2, 0], A, strict=True)])
    assert_same(fg.vmap(f, (0, 0, None))(np.array([2, 0]), a, shared), expected)
    assert_same([a, shared], [A, X])


def test_gradients_per_batch_element_and_through_the_batch():
    def loss(w, row):
        return np.tanh(w @ row) ** 2

    each = fg.vmap(fg.grad(loss), (None, 0))
    assert_same(each(X, A), np.stack([fg.grad(loss)(X, row) for row in A]))
    assert_same(fg.grad(lambda w: fg.vmap(lambda row: loss(w, row))(A).sum())(X), each(X, A).sum(0))
    check_everything(each, X, A)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fg.vmap(np.add)(A, X), r"args\[1\]: expected 2 batch elements"),
        (lambda: fg.vmap(lambda a, b: a)(A, b=X), r": b: expected 2 batch elements"),
        (lambda: fg.vmap(np.sin, axis_size=5)(X), "expected 5 batch elements"),
        (lambda: fg.vmap(np.add)(X, 1.0), "give None in in_axes"),
        (lambda: fg.vmap(np.sin)([1.0, 2.0]), "a list is a tree"),
        (lambda: fg.vmap(np.sin, None)(X), "axis_size"),
        (lambda: fg.vmap(lambda: 1.0, axis_size=-1)(), "axis_size"),
        (lambda: fg.vmap(np.add, (0,))(X, X), "in_axes has 1 entries for 2 positional arguments"),
        (lambda: fg.vmap(np.sin, (0.5,))(X), "integer or None"),
        (lambda: fg.vmap(np.sin, 0, None)(X), "differs between batch elements"),
        (lambda: fg.vmap(np.sin, 0, 2)(X), "out_axes"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_what_cannot_be_batched_runs_in_a_loop():
    loops(fg.as_is(lambda x: x if x > 0 else -x), X, match="flatgrad.cond")
    loops(lambda x: x[x > 0], np.array([[1.0, -2.0, 3.0], [4.0, 5.0, -6.0]]), match="length is traced")


def test_a_forgotten_entry_of_in_axes_is_named():
    with pytest.raises(ValueError, match=r"as in args\[0\], found shape \(5, 2\); give None in in_axes"):
        fg.vmap(np.dot)(np.ones(2), np.ones((5, 2)))
