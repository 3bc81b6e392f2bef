"""Arrays that reach a transform inside something else: foreign arrays, objects, and the closures of rules."""

import array
import functools

import numpy as np
import pytest

import flatgrad as fg


class Tensor:
    """Hashable and editable, like PyTorch's."""

    def __init__(self, values):
        self.values = np.array(values, float)

    def __array__(self, dtype=None, copy=None):
        return self.values


class Model:
    def __init__(self, weight):
        self.weight, self.gain, self.steps, self.history = np.array(weight, float), 1.0, 0, []

    @property
    def scaled(self):
        return self.gain * self.weight

    def __call__(self, x):
        return np.sum(self.scaled * x)


def test_a_foreign_array_is_data():
    t, square = Tensor([1, 2]), fg.jit(lambda t: t * t)
    assert square(t).tolist() == [1, 4]
    t.values[0] = 3
    assert square(t).tolist() == [9, 4]
    assert square(array.array("d", [5, 6])).tolist() == [25, 36]
    assert square.compilations == 1
    assert fg.vmap(lambda x, t: x * t)(np.ones(2), t).tolist() == [3, 2]
    assert fg.scan(lambda c, x: (c + x[0] * x[1], None), t, (np.ones(2), t))[0].tolist() == [8, 7]
    assert fg.grad(lambda p: p["a"] * np.sum(p["t"] ** 2))({"a": 1.0, "t": t})["t"].tolist() == [6, 4]
    assert fg.grad(lambda x, t: x * t.values[0])(1.0, t) == 3


def test_jit_notices_edits_to_what_it_reads_in_an_object():
    model, x, apply = Model([1, 2]), np.ones(2), fg.jit(lambda model, x: model(x))
    assert apply(model, x) == apply(model, x) == 3
    model.steps += 1
    model.history.append(x)
    assert (apply(model, x), apply.compilations) == (3, 1)
    model.weight[0] = 5
    assert apply(model, x) == apply(model, x) == 7
    model.weight, model.gain = np.array([0.5, 1.0]), 2.0
    assert apply(model, x) == 3
    assert apply.compilations == 3
    for callable_ in (model.__call__, functools.partial(np.dot, model.weight)):
        before = apply(callable_, x)
        model.weight *= 2
        assert apply(callable_, x) == 2 * before


def test_an_object_is_shared_unless_it_looks_like_batch_elements():
    xs = np.ones((3, 2))
    assert fg.vmap(lambda model, x: model(x))(Model([1, 2]), xs).tolist() == [3, 3, 3]
    assert fg.vmap(lambda model, x: model(x), (None, 0))(Model(xs), xs).tolist() == [6, 6, 6]
    with pytest.raises(fg.TraceError, match=r"args\[0\] is a Model whose arrays have 3 rows"):
        fg.vmap(lambda model, x: model(x))(Model(xs), xs)
    with pytest.raises(fg.TraceError, match=r"xs\[0\] is a Model whose arrays have 3 rows"):
        fg.scan(lambda total, row: (total + row[0](row[1]), None), 0.0, (Model(xs), xs))


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit])
def test_a_rule_sees_its_closure_as_it_was_at_the_call(transform):
    def loss(x):
        weights, lifted, model, total = np.array([2.0, 3.0]), np.ones_like(x), Model([1, 1]), 0.0
        scaled = fg.custom_vjp(lambda x: x * weights * lifted * model.scaled)
        scaled.defvjp(lambda x: (scaled(x), None), lambda _, g: (g * weights * lifted * model.scaled,))
        for _ in range(2):
            total = total + np.sum(scaled(x))
            weights *= 10
            lifted[0] = 2
            model.gain += 1
        return total

    assert transform(fg.grad(loss))(np.ones(2)).tolist() == [2 + 20 * 2 * 2, 3 + 30 * 2]


def test_rules_may_write_to_their_closure():
    stash, seen = np.zeros(()), np.zeros(())
    square = fg.custom_vjp(lambda x: x * x)

    def forward(x):
        stash[...] = x
        return x * x, None

    def backward(_, g):
        seen[...] += g
        return (2 * stash * g,)

    square.defvjp(forward, backward)
    assert fg.grad(lambda x: square(x) + 5 * square(3 * x))(1.0) == 92
    assert (stash, seen) == (3, 6)
