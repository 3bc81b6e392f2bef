import collections
import dataclasses
from typing import NamedTuple

import numpy as np
import pytest

import flatgrad as fg
from flatgrad import tree


class Point(NamedTuple):
    x: object
    y: object


@dataclasses.dataclass(frozen=True, slots=True)
class Positive:
    value: object

    def __post_init__(self):
        assert self.value > 0


class Tagged:
    def __init__(self, tag, *items):
        self.tag, self.items = tag, items


tree.register(Tagged, lambda node: (node.items, node.tag), lambda tag, items: Tagged(tag, *items))

MIXED = {
    "z": [1, (2, None), ()],
    "point": Point(3, Positive(4)),
    "ordered": collections.OrderedDict(b=5, a=6),
    7: collections.defaultdict(list, k=7),
}


def test_leaves_come_in_insertion_order_and_go_back():
    leaves, structure = tree.flatten(MIXED)
    assert leaves == [1, 2, 3, 4, 5, 6, 7]
    assert repr(structure.unflatten(leaves)) == repr(MIXED)
    assert structure.paths() == ["z[0]", "z[1][0]", "point.x", "point.y.value", "ordered.b", "ordered.a", "[7].k"]


def test_structures_are_hashable_and_compare_by_layout():
    trees = [[1, 2], [3.0, "a"], (1, 2), Point(1, 2), [1, None], Tagged("a", 1), Tagged("a", 2), Tagged("b", 1)]
    assert len({tree.flatten(t)[1] for t in trees}) == 6


def test_what_counts_as_a_leaf():
    assert len(tree.leaves(["text", np.zeros(3), {1, 2}, len, Positive, None])) == 5
    assert tree.leaves({"a": [1, 2], "b": None}, lambda node: not isinstance(node, dict)) == [[1, 2], None]


def test_map_matches_by_key_and_stops_at_the_first_trees_leaves():
    assert tree.map(lambda a, b: (a, b), {"p": 1, "q": 2}, {"q": [3], "p": None}) == {"p": (1, None), "q": (2, [3])}


def test_a_gradient_escapes_a_dataclass_validation():
    assert fg.grad(lambda p: -p.value)(Positive(2.0)).value == -1


def test_registered_types_pass_through_transforms():
    gradient = fg.vmap(fg.grad(lambda t: t.items[0] * t.items[1]))(Tagged("a", np.ones(2), np.arange(2.0)))
    assert gradient.tag == "a" and np.array(gradient.items).tolist() == [[0, 1], [1, 1]]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"a": {"b": 1}}, {"a": {"c": 1}}, r"a: expected the keys \['b'\], found \['c'\]"),
        ({"a": [1, 2]}, {"a": [1]}, "a: expected 2 items, found 1"),
        ([[1]], [(1,)], r"\[0\]: expected list, found tuple"),
        ([None], [1], "expected None, found int"),
        (Tagged("a", 1), Tagged("b", 1), "layout a, found b"),
    ],
)
def test_a_mismatch_names_its_place(first, second, message):
    with pytest.raises(ValueError, match=message):
        tree.map(max, first, second)
