import dataclasses

import numpy as np
import pytest
from oracles import assert_same

import flatgrad as fg
from flatgrad import optim, tree


@dataclasses.dataclass
class Head:
    weight: np.ndarray
    name: str


def nested():
    return {"blocks": [{"weight": np.ones((2, 2)), "bias": np.ones(2)}], "head": Head(np.ones(3), "a"), "none": None}


def doubled_weights(params):
    return tree.map_with_path(lambda path, x: 2 * x if path.endswith(".weight") else x, params)


@pytest.mark.parametrize("wrap", [dict, fg.ComponentArray, lambda x: {**x, "head": fg.ComponentArray(x["head"])}])
def test_paths_read_the_same_in_every_container(wrap):
    paths = tree.leaves(tree.map_with_path(lambda path, _: path, wrap(nested())))
    assert paths == ["blocks[0].weight", "blocks[0].bias", "head.weight", "head.name"]


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "jit"])
def test_a_flat_vector_stays_one(transform):
    params = fg.ComponentArray(nested())
    found = transform(doubled_weights)(params)
    assert found.axes is params.axes and found.data.tolist() == [2, 2, 2, 2, 1, 1, 2, 2, 2]
    assert_same(transform(fg.grad(lambda p: np.sum(doubled_weights(p).data)))(params), found)
    assert_same(doubled_weights(params.like(np.ones((2, 9)))).data, np.stack([found.data] * 2))


def test_ties_dtypes_scalars_and_further_trees():
    shared = np.ones(2, np.float32)
    params = fg.ComponentArray(first=shared, second=shared, rate=0.5)
    found = tree.map_with_path(lambda path, x, y: 3.0 if path == "rate" else x + y, params, params.to_tree())
    assert_same(found, params.like(np.float32([2, 2, 3])))
    assert tree.map_with_path(lambda _, x: x.astype(np.float16), params).dtype == np.float16
    assert_same(tree.map_with_path(lambda _, x, y: x - y, params.to_tree(), params)["second"], 0 * shared)
    with pytest.raises(ValueError, match="expected the keys"):
        tree.map_with_path(lambda *_: 0, params, {"first": 1})


def test_a_real_component_that_turns_complex_loses_nothing():
    params = fg.ComponentArray(real=np.ones(1), both=np.array([1j]))
    assert_same(tree.map_with_path(lambda _, x: 1j * x, params), {"real": np.array([1j]), "both": np.array([-1 + 0j])})
    assert_same(tree.map_with_path(lambda _, x: 2 * x, params), 2 * params)


def test_a_part_that_shares_an_array_with_an_earlier_one():
    shared = np.array([1.0, 2.0])
    part = fg.ComponentArray(first=shared, rest={"own": np.array([3.0]), "tied": shared}).rest
    assert_same(tree.map_with_path(lambda _, x: -x, part).to_tree(), {"own": np.array([-3.0]), "tied": -shared})


def test_its_booleans_are_a_mask_and_is_leaf_stops_it():
    params = fg.ComponentArray(nested())
    opt = optim.freeze(lambda p: tree.map_with_path(lambda path, _: "bias" in path, p))
    assert opt.update(params, opt.init(params))[0].data.tolist() == [1, 1, 1, 1, 0, 0, 1, 1, 1]
    stopped = tree.map_with_path(lambda path, _: path, nested(), is_leaf=lambda node: isinstance(node, list | Head))
    assert stopped == {"blocks": "blocks", "head": "head", "none": None}
