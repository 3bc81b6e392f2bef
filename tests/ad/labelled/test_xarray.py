import types

import numpy as np
import pytest
from oracles import assert_same

import flatgrad as fg

xr = pytest.importorskip("xarray")
pytestmark = pytest.mark.oracle

W, ELSEWHERE = np.array([0.3, 0.7, 0.45, 1.1]), np.array([1.3, 0.21, 0.93, 0.13])
gaps = xr.DataArray([1.0, np.nan, 3, 5], {"x": [3, 2, 1, 0]}, "x", name="gaps", attrs={"units": "K"})
y = xr.DataArray([1.0, 2, 3, 4], {"x": [3, 2, 1, 0], "group": ("x", [1, 2, 2, 1])}, "x")
other = xr.DataArray([2.0, 7, 1], {"x": [0, 1, 9]}, "x")
levels = xr.DataArray([0.5, 2], {"z": ["a", "b"]}, "z")


def writes(w):
    first, second = y.copy(), y.copy()
    first[0], first.loc[{"x": 1}] = w[0], w[1]
    second += w
    return first, second


def through_a_dataset(w):
    data = xr.Dataset({"gaps": gaps})
    data["u"], data["v"] = y * w, ("x", w)
    return (data * 2).cumsum("x")["u"], data.v


ROWS = {
    "arithmetic": lambda w: (w * gaps, w[0] - gaps, gaps * w + other, gaps * w * levels),
    "NumPy": lambda w: (np.exp(gaps * w), np.maximum(w, y), np.mean(gaps * w).values, np.where(y * w > 1, y * w, 0)),
    "reductions": lambda w: ((gaps * w * levels).std("x"), (gaps * w).sum().values, (gaps * w).cumsum()),
    "conditions": lambda w: ((gaps * w).where(y * w > 1, 0), xr.where(y > 2, y, w[0]), (gaps * w).fillna(0).clip(1, 2)),
    "labels": lambda w: ((gaps * w).shift(x=1), (gaps * w).reindex(x=[0, 7]), xr.concat([gaps * w, gaps], "k")),
    "windows and groups": lambda w: ((gaps * w).rolling(x=2, min_periods=1).mean(), (y * w).groupby("group").sum()),
    "construction": lambda w: (xr.DataArray(w, dims="x"), y.copy(data=w), xr.full_like(y, w[0])),
    "writes": writes,
    "a Dataset": through_a_dataset,
}


def assert_alike(found, expected):
    for a, b in zip(fg.tree.leaves(found), fg.tree.leaves(expected), strict=True):
        if isinstance(b, xr.DataArray):
            xr.testing.assert_allclose(a, b)
            assert (a.name, a.attrs, a.dtype) == (b.name, b.attrs, b.dtype)
        else:
            np.testing.assert_allclose(a, b)


def total(results):
    return sum(np.nansum(np.asarray(x).ravel() * np.cos(np.arange(x.size) + k)) for k, x in enumerate(results))


def slopes(f, w):
    return [float(f(w + step) - f(w - step)) / 2e-6 for step in 1e-6 * np.eye(len(w))]


@pytest.mark.parametrize("name", ROWS)
def test_results_and_gradients(name):
    f = ROWS[name]
    gradient, found = fg.grad(lambda w: (total(results := f(w)), results), has_aux=True)(W)
    assert_alike(found, f(W))
    np.testing.assert_allclose(gradient, slopes(lambda w: total(f(w)), W), rtol=1e-5, atol=1e-7)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ROWS)
def test_compiled(name):
    jitted = fg.jit(ROWS[name], strict=True)
    for w in (W, ELSEWHERE):
        assert_alike(jitted(w), ROWS[name](w))


def test_changes_to_an_argument_are_seen():
    def loss(w, data):
        return ((data * w - y) ** 2).mean()

    jitted, data = fg.jit(fg.grad(loss), strict=True), gaps.copy()
    changes = [lambda: None, lambda: data.data.put(0, 7), lambda: setattr(data, "values", np.arange(4.0))]
    for change in [*changes, lambda: data.coords.update({"x": [0, 1, 2, 3]})]:
        change()
        np.testing.assert_allclose(jitted(W, data), slopes(lambda w: loss(w, data), W), atol=1e-7)


@pytest.mark.filterwarnings("ignore::flatgrad.FallbackWarning")
@pytest.mark.parametrize("transform", [fg.grad, fg.jit])
def test_outer_objects_are_left_with_plain_numbers(transform):
    model = types.SimpleNamespace(state=y.copy(), data=xr.Dataset())

    def f(w):
        model.state[0] = w[0]
        model.results = model.data["u"] = model.state * w
        return model.results.sum()

    transformed = transform(f)
    for w in (W, ELSEWHERE, W):
        transformed(w)
        expected = np.array([w[0], 2, 3, 4])
        assert_same([x.data for x in (model.state, model.results, model.data["u"])], [expected, *[expected * w] * 2])


def test_derivatives_have_labels():
    assert_alike(fg.grad(lambda x: (x**2).sum())(y), 2 * y)
    assert_alike(fg.jvp(lambda w: y * w, (W,), (np.ones(4),)), (y * W, y))
    assert_same(fg.jacobian(lambda w: y * w)(W), np.diag(y.data))
