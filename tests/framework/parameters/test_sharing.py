"""Arrays that share memory stay tied, or are refused."""

import numpy as np
import pytest
from oracles import assert_same

import flatgrad as fg
from flatgrad import ode, optim

W = np.arange(6.0).reshape(2, 3)
Z = W + 1j
FLAT = fg.ComponentArray(w=W)
VIEWS = {
    "transpose": (W, W.T),
    "row": (W, W[1]),
    "overlap": (W[:, :2], W[:, 1:]),
    "reversed": (W[::-1, ::-1], W.ravel()),
    "the whole": (W, W[:]),
    "imaginary part": (Z, Z.imag),
    "component": (FLAT, FLAT.w),
}
TAKERS = {
    "destructure": fg.destructure,
    "ComponentArray": fg.ComponentArray,
    "fit": lambda p: fg.fit(lambda *_: 0.0, p, optim.sgd(0.1), epochs=0, progress=False),
    "minimize": lambda p: fg.minimize(lambda _: 0.0, p, jit=False),
}
OPTIMISERS = {
    "sgd": optim.sgd(0.1),
    "lbfgs": optim.scale_by_lbfgs(),
    "partition": optim.partition({0: optim.adam(0.1), 1: optim.sgd(0.1)}, {"a": 0, "b": 1}),
    "frozen": optim.selective_transform(optim.adam(0.1), freeze_mask=["b"]),
}


@pytest.mark.parametrize("take", [*TAKERS.values(), *(opt.init for opt in OPTIMISERS.values())])
def test_views_are_refused_by_name_unless_they_lie_apart(take):
    for a, b in VIEWS.values():
        with pytest.raises(ValueError, match=r"\ba\S* and \S*b share memory"):
            take({"a": a, "b": b})
    for a, b in [(W[0], W[1]), (W[:, 0], W[:, 1]), (Z.real, Z.imag), (W, W[:0])]:
        take({"a": a, "b": b})


@pytest.mark.parametrize("name", OPTIMISERS)
def test_an_optimiser_refuses_a_tie_that_it_would_undo(name):
    with pytest.raises(ValueError, match=r"params\.a and params\.b are one array"):
        OPTIMISERS[name].init({"a": W, "b": W})


def test_a_tie_is_refused_under_jit_too_and_kept_in_a_component_array():
    init = fg.jit(optim.adam(0.1).init, strict=True)
    init({"a": W, "b": W.copy()})
    with pytest.raises((ValueError, fg.TraceError), match="are one array"):
        init({"a": W, "b": W})
    assert init(fg.ComponentArray(a=W, b=W))["mu"].size == 6


@pytest.mark.parametrize("name", VIEWS)
def test_views_are_saved_and_loaded_as_views(name, tmp_path):
    saved = dict(zip("ab", VIEWS[name], strict=True)) | {"apart": np.ones(2), "again": VIEWS[name][1]}
    fg.save(tmp_path / "file", saved)
    for like in (None, saved):
        loaded = fg.load(tmp_path / "file", like)
        assert_same(loaded, saved)
        np.asarray(loaded["a"])[...] *= 2
        common = np.isin(saved["b"], np.asarray(saved["a"]).view(float) if name == "imaginary part" else saved["a"])
        assert_same(loaded["b"], np.where(common, 2, 1) * saved["b"])
        assert loaded["again"] is loaded["b"]


def test_a_broadcast_view_loads_read_only(tmp_path):
    fg.save(tmp_path / "file", [W, np.broadcast_to(W[0], (4, 3))])
    whole, rows = fg.load(tmp_path / "file")
    whole[0] = 7
    assert (rows == 7).all() and not rows.flags.writeable


def test_fit_refuses_to_freeze_one_place_of_a_tie():
    with pytest.raises(ValueError, match="a and b are one array, but have the labels False and True"):
        fg.fit(lambda p, *_: p["a"].sum(), {"a": W, "b": W}, OPTIMISERS["frozen"], epochs=1, progress=False)


def test_the_result_of_a_right_hand_side_may_repeat_a_view():
    def f(t, u, p):
        return fg.ComponentArray(a=u.b, b=u.b)

    end = ode.solve(f, fg.ComponentArray(a=np.zeros(2), b=np.ones(2)), (0, 1), rtol=1e-9).u_end
    np.testing.assert_allclose(end.data, np.e - np.array([1, 1, 0, 0]), rtol=1e-5)
