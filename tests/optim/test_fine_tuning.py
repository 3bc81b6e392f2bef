"""Patterns of names, and what freezing a part of a flat vector saves."""

import numpy as np
import pytest
from oracles import assert_same

import flatgrad as fg
from flatgrad import layers, optim, tree
from flatgrad.ad.core.graph import stage
from flatgrad.ad.numpy.boundary import Flat
from flatgrad.ad.numpy.parts import parts_of
from flatgrad.parameters.packing import named_tree

each_container = pytest.mark.parametrize("wrap", [dict, fg.ComponentArray])


def model_like():
    def layer():
        return {"weight": np.ones((2, 2)), "bias": np.ones(2)}

    return {"blocks": [layer() for _ in range(11)], "head": layer(), "head_2": layer(), "bias": np.ones(1)}


def moved(opt, params):
    updates = named_tree(opt.update(params, opt.init(params), params)[0])
    leaves, structure = tree.flatten(updates)
    return {path: float(leaf.flat[0]) for path, leaf in zip(structure.paths(), leaves, strict=True)}


@each_container
@pytest.mark.parametrize(
    ("mask", "count"),
    [
        ("*.bias", 14),
        ("head", 2),
        ("head*", 4),
        ("blocks[1]", 2),
        ("blocks[?].weight", 10),
        (["blocks[*]", "bias"], 23),
    ],
)
def test_patterns_in_masks(mask, count, wrap):
    assert list(moved(optim.freeze(mask), wrap(model_like())).values()).count(0) == count


@each_container
def test_the_first_pattern_that_matches_gives_the_label(wrap):
    rates = {"none": optim.set_to_zero(), "fast": optim.sgd(1.0), "slow": optim.sgd(0.5)}
    found = moved(optim.partition(rates, {"*.bias": "none", "head": "fast", "*": "slow"}), wrap(model_like()))
    assert [found[path] for path in ("head.bias", "head.weight", "head_2.weight", "bias")] == [0, -1, -0.5, 0]
    with pytest.raises(ValueError, match=r"blocks\[0\].weight has the label None"):
        optim.partition(rates, {"*.bias": "none"}).init(wrap(model_like()))
    with pytest.raises(ValueError, match=r"no parameter is named '\*.kernel'"):
        optim.partition(rates, {"*.kernel": "none", "*": "slow"}).init(wrap(model_like()))


@each_container
def test_a_mask_may_be_a_table_of_patterns(wrap):
    found = moved(optim.freeze({"head": False, "*": True}), wrap(model_like()))
    assert [path for path, update in found.items() if update] == ["head.weight", "head.bias"]
    with pytest.raises(TypeError, match=r"mask\['\*.bias'\]: expected one boolean"):
        optim.freeze({"*.bias": [True]}).init(wrap(model_like()))


def test_a_key_with_a_dot_is_still_a_key():
    assert moved(optim.freeze({"a.w": True, "a.w.x": False}), {"a.w": np.ones(1), "a.w.x": np.ones(1)})["a.w.x"] == 1


@each_container
def test_patterns_in_bounds_and_supports(wrap):
    params = wrap(k=2.0, inner={"k": np.full(2, 2.0), "w": 2.0})

    def residuals(p):
        return np.array([p["k"], *p["inner"]["k"], p["inner"]["w"]]) + 1

    def loss(p):
        return np.sum(residuals(p) ** 2)

    lower = {"inner.k": np.array([0.5, 1.0]), "*.k": 0.0}
    for found in (fg.minimize(loss, params, lower=lower), fg.least_squares(residuals, params, bounds=(lower, None))):
        np.testing.assert_allclose(residuals(found.params) - 1, [0, 0.5, 1, -1], atol=1e-5)
    found = fg.minimize(loss, params, support={"*.k": fg.constraints.positive})
    np.testing.assert_allclose(residuals(found.params) - 1, [0, 0, 0, -1], atol=1e-3)
    with pytest.raises(ValueError, match=r"lower: no parameter is named '\*.rate'"):
        fg.minimize(loss, params, lower={"*.rate": 0.0})


def test_patterns_choose_the_weights_to_normalise():
    params, _ = layers.WeightNorm(layers.GRUCell(2, 3), "weight_*").init(0)
    assert list(params) == ["layer", "weight_ih_length", "weight_hh_length"]


MODEL = layers.Chain(layers.Dense(3, 8, np.tanh), layers.Dense(8, 8, np.tanh), layers.Dense(8, 2))
BODY = ["layer_1", "layer_2"]
FREEZING = {
    "selective": optim.selective_transform(optim.adamw(0.1), freeze_mask=BODY),
    "last in a chain": optim.chain(optim.add_decayed_weights(0.1), optim.sgd(0.1), optim.freeze(BODY)),
    "partition": optim.partition({0: optim.set_to_zero(), 1: optim.adam(0.1)}, {"layer_3": 1, "*": 0}),
    "scattered": optim.selective_transform(optim.sgd(0.1), freeze_mask=["layer_1", "layer_2.weight", "layer_3.bias"]),
}


@pytest.mark.parametrize("name", FREEZING)
def test_a_flat_vector_takes_the_products_and_gives_the_step_of_a_dict(name):
    opt, x, params = FREEZING[name], np.linspace(0, 1, 12).reshape(4, 3), MODEL.init(0, np.float64)[0]

    def step(params):
        grads = fg.grad(lambda p: np.sum(MODEL(x, p, {})[0] ** 2))(params)
        return optim.apply_updates(params, opt.update(grads, opt.init(params), params)[0])

    def products(params):
        flat = Flat(params)
        graph = stage(lambda *values: Flat(step(flat.rebuild(values))).values, flat.types, "jit").graph
        return sum(node.primitive.name == "matmul" for node in graph.walk())

    assert products(fg.ComponentArray(params)) == products(params) == 4 + (name == "scattered")
    assert_same(fg.jit(step)(fg.ComponentArray(params)).to_tree(), step(params))


def test_each_part_of_an_edited_vector_is_its_slice():
    def edited(x):
        y = np.concatenate([x[:2], np.zeros(3), 2 * x]) + 1
        y[1:6] = x[:5] ** 2
        y[4] = x[0]
        y[::3] += 1
        y[3:9] += np.sin(x)
        y[7:10] = 5
        return -y.astype(np.float32) + fg.grad(lambda z: z[2] * np.sum(z[1:8][2:4] ** 2))(y)

    x, spans = np.arange(1.0, 7), [(a, b) for a in (0, 1, 2, 4, 7) for b in (3, 4, 5, 8, 11) if a < b]
    assert_same(fg.jit(lambda x: parts_of(edited(x), spans))(x), [edited(x)[a:b] for a, b in spans])
