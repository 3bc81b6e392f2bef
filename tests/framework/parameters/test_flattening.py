import dataclasses
from typing import NamedTuple

import numpy as np
import pytest
from oracles import assert_same, check_everything

import flatgrad as fg

plain_and_compiled = pytest.mark.parametrize("run", [lambda f: f, fg.jit], ids=["plain", "jit"])


@plain_and_compiled
def test_jacobian_through_a_column_major_vector(run):
    a = np.array([[1.0, 2.0], [3.0, 4.0]])
    v, re = fg.destructure({"a": a, "b": 2.0}, order="F")
    w, both = fg.destructure({"a": a, "b": np.array([5.0, 6.0])}, order="F")

    def power(w):
        return both(w)["a"][0] ** both(w)["b"][0]

    def jacobians(v, w):
        return fg.jacobian(lambda v: re(v)["a"][0])(v), [fg.jacobian(power, mode=m)(w) for m in ("forward", "reverse")]

    row, powers = run(jacobians)(v, w)
    assert v.tolist() == [1, 3, 2, 4]
    assert row.tolist() == [[1, 0, 0, 0], [0, 0, 1, 0]]
    np.testing.assert_allclose(powers, [[[5, 0, 0, 0, 0, 0], [0, 0, 80, 0, 22.1807098, 0]]] * 2)


@plain_and_compiled
def test_a_tied_array_has_one_slot_and_its_gradients_add(run):
    def loss(t):
        return (t["a"] ** 2).sum() + 5 * t["b"].sum()

    def f(t):
        flat, re = fg.destructure(t)
        through_vector = fg.grad(lambda v: loss(re(v)))(flat)
        inside_grad = fg.grad(lambda t: fg.destructure(t)[0].sum() * fg.destructure(t)[0].size)(t)
        return flat, through_vector, re.flatten(fg.grad(loss)(t)), re.flatten(re(flat)), re.flatten(inside_grad)

    w = np.array([1.0, 2.0])
    found = run(f)({"a": w, "u": np.array([9.0]), "b": w})
    assert [x.tolist() for x in found] == [[1, 2, 9], [7, 9, 0], [7, 9, 0], [1, 2, 9], [3, 3, 3]]


def test_jit_tells_tied_arguments_from_equal_ones():
    f, w = fg.jit(lambda t: fg.destructure(t)[0]), np.ones(2)
    assert [f(t).size for t in ([w, w], [w, w.copy()], [w, w])] == [2, 4, 2]


def test_a_repeated_scalar_is_not_a_tie():
    x = np.float64(1.0)
    flat, re = fg.destructure([x, x])
    assert re(flat + np.array([1, 2])) == [2.0, 3.0]


class Pair(NamedTuple):
    left: object
    right: object


@dataclasses.dataclass
class Model:
    weight: object
    activation: object


@plain_and_compiled
def test_round_trip_keeps_dtypes_and_other_leaves(run):
    whole = {
        "pair": Pair(np.float32([1, 2]), np.array([16777217])),
        "mixed": [np.complex64([1 + 2j]), np.float16([3]), np.float32(4), 2.5, None, np.zeros((0, 3), np.float32)],
    }

    def there_and_back(t):
        flat, re = fg.destructure(t)
        return flat, re(flat)

    flat, back = run(there_and_back)(whole)
    assert_same(flat, np.complex64([1, 2, 1 + 2j, 3, 4]))
    assert_same(back, whole, rtol=1e-30, atol=1e-30)


def test_nothing_shares_memory():
    model = Model({"w": np.ones(2), "steps": np.arange(2)}, np.tanh)
    flat, re = fg.destructure(model)
    back = re(flat)
    flat[:] = model.weight["steps"][:] = back.weight["steps"][:] = 7
    assert back.activation is np.tanh
    assert back.weight["w"].tolist() == model.weight["w"].tolist() == [1, 1]
    assert re([0, 0]).weight["steps"].tolist() == [0, 1]


def test_both_directions_under_every_transform():
    def f(t):
        flat, re = fg.destructure(t, order="F")
        back = re(np.sin(flat))
        return back["a"] @ back["z"], flat

    check_everything(f, {"a": np.arange(6.0).reshape(3, 2).T / 7, "z": np.array([0.1j, 0.2, 0.3 + 0.1j])})


def test_bad_input_is_named():
    _, re = fg.destructure({"layer": {"w": np.ones((2, 3))}})
    with pytest.raises(ValueError, match=r"expected a vector of shape \(6,\), found \(5,\)"):
        re(np.ones(5))
    with pytest.raises(TypeError, match="found complex128"):
        re(np.ones(6, complex))
    with pytest.raises(ValueError, match=r"layer.w: expected shape \(2, 3\), found \(3, 2\)"):
        re.flatten({"layer": {"w": np.ones((3, 2))}})
    with pytest.raises(ValueError, match="order"):
        fg.destructure({}, order="K")
    with pytest.raises(TypeError, match="a list is a tree"):
        fg.destructure({"a": [1.0, 2.0]})
    assert fg.destructure({})[0].shape == (0,)
