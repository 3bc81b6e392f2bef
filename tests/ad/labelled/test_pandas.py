import re
import subprocess
import sys
import types

import numpy as np
import pandas as pd
import pytest
from as_written import recorded
from oracles import assert_same, check_derivatives
from pandas_rows import REFUSED, SPECIALISED, TRACED, df, gaps, other, s, table, y
from ways import falls_back

import flatgrad as fg

W, ELSEWHERE = np.array([0.3, 0.7, 0.45, 1.1]), np.array([1.3, 0.21, 0.93, 0.13])
ROWS = TRACED | SPECIALISED


def assert_alike(found, expected):
    """With labels, names and dtypes."""
    for a, b in zip(fg.tree.leaves(found), fg.tree.leaves(expected), strict=True):
        if isinstance(b, pd.Series):
            pd.testing.assert_series_equal(a, b, rtol=1e-6)
        elif isinstance(b, pd.DataFrame):
            pd.testing.assert_frame_equal(a, b, rtol=1e-6)
        elif isinstance(b, str):
            assert a == b
        else:
            assert not isinstance(a, pd.Series | pd.DataFrame)
            np.testing.assert_allclose(a, b, rtol=1e-6, strict=True)


def total(results):
    """One number that depends on every float64 in them."""
    found = np.float64(0)
    for k, x in enumerate(fg.tree.leaves(results)):
        x = np.asarray(x.select_dtypes("float64") if isinstance(x, pd.DataFrame) else x)
        if x.dtype == np.float64:
            found = found + np.where(np.isnan(x), 0, x).ravel() @ np.cos(np.arange(x.size) + k)
    return found


def slopes(f, w):
    return [(f(w + step) - f(w - step)) / 2e-6 for step in 1e-6 * np.eye(len(w))]


def check_gradient(f):
    def loss(w):
        results = f(w)
        return total(results), results

    gradient, found = fg.grad(loss, has_aux=True)(W)
    assert_alike(found, f(W.copy()))
    np.testing.assert_allclose(gradient, slopes(lambda w: total(f(w)), W), rtol=1e-5, atol=1e-7)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ROWS)
def test_results_and_gradients(name):
    check_gradient(ROWS[name])


@pytest.mark.parametrize("name", TRACED)
def test_no_guard_is_needed(name):
    assert_same(recorded(lambda w: total(TRACED[name](w)))(W), total(TRACED[name](W.copy())), rtol=1e-9)


@pytest.mark.parametrize(
    "name", [name if name in SPECIALISED else pytest.param(name, marks=pytest.mark.slow) for name in ROWS]
)
@pytest.mark.sampled
def test_compiled(name):
    jitted = fg.jit(ROWS[name], strict=True)
    for w in (W, ELSEWHERE):
        assert_alike(jitted(w.copy()), ROWS[name](w.copy()))


@pytest.mark.parametrize("name", REFUSED)
def test_the_rest_is_refused_by_name(name):
    message = rf"pandas_rows.py:\d+ uses \w*{re.escape(name)}.*\.to_numpy\(\)"
    with pytest.raises(fg.TraceError, match=message):
        fg.vjp(REFUSED[name], W)


def test_jit_falls_back_on_the_rest():
    falls_back(lambda w: s(w).ewm(2).mean().sum(), W, match="Series.ewm")


def test_a_handler_does_not_see_a_refusal():
    def f(w):
        try:
            return s(w).rank().sum()
        except Exception:
            return w[0]

    with pytest.raises(fg.TraceError, match=r"Series\.rank"):
        fg.grad(f)(W)


def relaxed(w):
    x = y
    for _ in range(200):
        x = 0.99 * x + w[0] * gaps.fillna(0)
    return x


def grown(w):
    frame = df(w)
    while frame["c"].sum() < 100:
        frame = frame.assign(c=frame["c"] * 1.1 + w[0])
    return frame


def by_position(w):
    found, x = 0.0, pd.Series(np.linspace(0, 1, 300)) * w[0]
    for k in range(len(x)):
        found = found * w[2] + x.iloc[k]
    return found


@pytest.mark.parametrize("f", [relaxed, grown, by_position])
def test_a_loop_is_compiled_once(f):
    check_gradient(f)
    jitted = fg.jit(f, strict=True)
    assert_alike(jitted(W), f(W))
    assert "loop compiled once" in str(jitted.explain(W))


def test_a_branch_chooses_between_tables():
    def f(w):
        x = s(w)
        first = x * 2 if w[0] > 1 else x
        second = x + other if w[0] > 1 else x
        x.iloc[0] = 5.0 if w[1] > 1 else 6.0
        return first, second

    jitted = fg.jit(f, strict=True)
    for w in (W, ELSEWHERE):
        assert_alike(jitted(w), f(w))


def loss(p, data):
    data["predicted"] = p[0] * data["a"] + p[1]
    return ((data["predicted"] - data["b"]) ** 2).mean()


def test_a_table_as_an_argument():
    def f(p, data):
        return loss(p, data.copy())

    jitted, data = fg.jit(fg.grad(f), strict=True), table.copy()
    for _ in range(3):
        np.testing.assert_allclose(jitted(W, data), slopes(lambda p: f(p, data), W), atol=1e-7)
        data.loc[0, "b"] += 1


def test_the_callers_table_is_left_with_plain_numbers():
    expected, first, second = table.copy(), table.copy(), table.copy()
    slope = slopes(lambda p: loss(p, expected), W)
    loss(W, expected)
    np.testing.assert_allclose(fg.grad(loss)(W, first), slope, atol=1e-7)
    with pytest.warns(fg.FallbackWarning, match="writes to a DataFrame"):
        np.testing.assert_allclose(fg.jit(fg.grad(loss))(W, second), slope, atol=1e-7)
    assert_alike([first, second], [expected] * 2)


@pytest.mark.parametrize("transform", [fg.grad, fg.jit, lambda f: fg.jit(fg.grad(f))])
def test_a_table_that_is_kept(transform):
    model = types.SimpleNamespace()

    def f(w):
        model.results = df(w)
        return model.results["c"].sum()

    transformed = transform(f)
    for w in (W, ELSEWHERE):
        transformed(w)
        assert_alike(model.results, df(w))


def test_a_gradient_has_the_labels_of_its_argument():
    p = pd.Series({"k": 2.0, "m": 3.0}, name="p")
    for transform in (lambda f: f, fg.jit):
        assert_alike(transform(fg.grad(lambda p: p["k"] * p.m**2))(p), pd.Series({"k": 9.0, "m": 12.0}, name="p"))
    assert_alike(fg.grad(lambda frame: (frame["b"] ** 2).sum())(table), table.assign(a=0.0, b=2 * table["b"]))


def test_a_table_as_the_result():
    def f(w):
        return (y * w).cumsum()

    value, tangent = fg.jvp(f, (W,), (np.ones(4),))
    assert_alike([value, tangent], [f(W), y.cumsum()])
    expected = np.tril(np.ones((4, 4))) * y.to_numpy()
    assert_same(fg.jacobian(f)(W), expected)
    assert_same(fg.vjp(f, W)[1](np.ones(4))[0], expected.sum(axis=0))
    assert_same(fg.vjp(f, W)[1](y)[0], y.to_numpy() @ expected)
    assert_alike(fg.jvp(lambda x: x**2, (y,), (gaps.fillna(0),))[1], (2 * y * gaps.fillna(0)).rename("y"))
    assert_same(fg.hessian(lambda x: (x**2).sum())(y), 2 * np.eye(4))
    assert_same(fg.vmap(f)(np.stack([W, ELSEWHERE])), np.stack([f(W), f(ELSEWHERE)]))


def test_second_derivatives():
    check_derivatives(lambda w: df(w).groupby("n")["c"].std().sum() + s(w).rolling(3, 2).var().sum(), (W,), order=2)


def test_a_solver_takes_a_series_for_its_numbers():
    found = fg.least_squares(lambda p: p[0] * y - 3 * y, np.ones(1))
    assert_same(found.params, np.array([3.0]), rtol=1e-8)


def test_a_write_that_a_view_would_miss():
    def f(w):
        x = y.copy()
        view = x.to_numpy()
        x.iloc[0] = w[0]
        return view[0]

    with pytest.raises(fg.TraceError, match=r"shares; write to a \.copy\(\)"):
        fg.grad(f)(W)


def test_code_without_hooks_may_not_mix_them():
    with pytest.raises(fg.TraceError, match="without hooks"):
        fg.grad(fg.as_is(lambda w: pd.Series(w).fillna(0).sum()))(W)


def test_each_call_gets_a_table_of_its_own():
    jitted = fg.jit(lambda w: (y * 2, df(w)), strict=True)
    for _ in range(3):
        assert_alike(found := jitted(W), (y * 2, df(W)))
        found[0].iloc[0] = found[1].iloc[0, 1] = 99.0


def test_stop_gradient_keeps_labels():
    assert_same(fg.grad(lambda w: fg.stop_gradient(s(w)).std() * w[0])(W), np.array([s(W).std(), 0, 0, 0]))


@pytest.mark.parametrize(
    "through",
    [
        lambda x: fg.scan(lambda carry, _: (carry * 2, None), x, None, length=2)[0],
        lambda x: fg.cond(x.sum() > 0, lambda: x, lambda: x * 2),
        fg.custom_vjp(lambda x: x * 2),
    ],
)
def test_what_would_drop_labels_is_refused(through):
    with pytest.raises(fg.TraceError, match="would lose its labels"):
        fg.grad(lambda w: through(s(w)).std())(W)


def test_pandas_is_not_imported_without_need():
    code = "import sys, flatgrad; flatgrad.grad(lambda x: x**2)(1.0); assert 'pandas' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
