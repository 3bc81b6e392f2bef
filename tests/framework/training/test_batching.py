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
