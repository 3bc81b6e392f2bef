import collections
import pickle
import types

import numpy as np
import pytest

import flatgrad as fg


def test_each_row_comes_once_and_the_order_depends_on_seed_and_epoch():
    def order(seed, epoch):
        found = list(fg.batches({"x": np.arange(10), "y": list(range(0, -10, -1)), "k": 2.0}, 4, seed=seed)(epoch))
        assert [len(batch["x"]) for batch in found] == [4, 4, 2]
        assert all((batch["x"] == -batch["y"]).all() and batch["k"] == 2 for batch in found)
        return np.concatenate([batch["x"] for batch in found]).tolist()

    assert sorted(order(0, 0)) == list(range(10))
    assert order(0, 1) == order(0, 1) and len({tuple(order(*pair)) for pair in [(0, 0), (0, 1), (1, 0)]}) == 3


def test_a_component_array_keeps_its_names():
    states = fg.ComponentArray(x=0.0, v=0.0).like(np.arange(6.0).reshape(3, 2))
    assert [batch.v.tolist() for batch in fg.batches(states, 2, shuffle=False)(0)] == [[1, 3], [5]]


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"data\[1\]: expected 3 rows"):
        fg.batches((np.ones(3), np.ones(4)), 2)
    with pytest.raises(ValueError, match="size must be positive"):
        fg.batches(np.ones(3), 0)
    with pytest.raises(ValueError, match="no array"):
        fg.batches(1.0, 2)
    with pytest.raises(TypeError, match="several arrays go in one tuple"):
        fg.batches(np.ones(3), np.ones(3), 2)
    with pytest.raises(TypeError, match=r"batches\(data, size\)\(epoch\)"):
        list(fg.batches(np.ones(3), 2))


X = np.arange(6.0).reshape(3, 2)


@pytest.mark.parametrize(
    ("data", "first"),
    [
        ((list(X), np.arange(3)), (X[:2], np.arange(2))),
        ((list(X), ["a", "b", "c"]), (X[:2], ["a", "b"])),
        ((X, [None, 1.0, None]), (X[:2], [None, 1.0])),
        ((X, [True, False, True], range(3)), (X[:2], np.array([True, False]), np.arange(2))),
        ((X, [{"y": x} for x in X]), (X[:2], {"y": X[:2]})),
        (([[1], [2, 3], [4]], X), ([np.array([1]), np.array([2, 3])], X[:2])),
        (["a", "b", "c"], ["a", "b"]),
        ([(1.0, 2), (3.0, 4), (5.0, 6)], (np.array([1.0, 3]), np.array([2, 4]))),
        ([X, X[:, 0]], [X[:2], X[:2, 0]]),
        ([X, ["a", "b", "c"]], [X[:2], ["a", "b"]]),
        ((X, [X, X], ("a", "b"), "abc", None), (X[:2], [X[:2], X[:2]], ("a", "b"), "abc", None)),
    ],
)
def test_lists_are_cut_by_example(data, first):
    assert repr(next(fg.batches(data, 2, shuffle=False)(0))) == repr(first)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (list(X), r"np\.stack\(\.\.\.\) if each is an example"),
        ([(x, 1) for x in X], "3 items of one shape"),
        ((X[:2], list(X[:2])), r"data\[1\] is a list of 2 items"),
        ((X, ["a", "b"]), r"data\[1\]: expected 3 items"),
        ((X, ("a", "b", "c")), "a tuple with an item per example"),
        ((X, collections.deque("abc")), "a deque with an item per example"),
        ((X, types.SimpleNamespace(y=X)), "it is no tree"),
    ],
)
def test_data_that_could_be_cut_in_two_ways_is_refused(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fg.batches(data, 2)


def test_batches_pickle():
    data = fg.batches({"x": X, "name": ["a", "b", "c"]}, 2, seed=3)
    assert repr(list(pickle.loads(pickle.dumps(data))(1))) == repr(list(data(1)))
