"""Each function of ``np.piecewise`` sees only its own elements."""

import numpy as np
import pytest
from as_written import check, graph_of, recorded
from oracles import assert_same, check_derivatives

import flatgrad as fg

pytestmark = pytest.mark.filterwarnings("ignore:invalid value")  # a graph that NumPy runs has no errstate
X = np.array([[-3.0, -1.2, 10.0], [0.5, -2.1, 4.0]])
TABLE = np.arange(4.0)


def iterated(v):
    for _ in range(100):
        v = np.sin(v)
    return v


APART = {
    "ufuncs": lambda v: np.sqrt(-v) * np.where(v < -2, v, 1),
    "constant": lambda v: 2.0,
    "like": lambda v: np.ones_like(v) + np.polyval([1, 2, 3], v),
    "interp": lambda v: np.interp(v, TABLE - 3.5, TABLE**2),
    "series": lambda v: np.sin(v[:, None] * TABLE).sum(1) + np.cos(np.outer(v, TABLE)) @ TABLE,
    "checked index": lambda v: v * fg.asarray(TABLE)[(-v - 0.01).astype(int)],
    "loop": iterated,
    "in place": lambda v: v.__imul__(2),
}
TOGETHER = {
    "mean": lambda v: v - v.mean(),
    "maximum": lambda v: v.max(),
    "running": np.cumsum,
    "reversed": lambda v: v[::-1],
    "first": lambda v: v / v[0],
    "count": lambda v: v / len(v),
    "positions": lambda v: v * np.arange(len(v)),
    "only the count": len,
    "fixed count": lambda v: v * TABLE[:3],
    "an array": TABLE[:3],
}


@pytest.mark.parametrize("name", APART)
def test_a_piece_that_treats_elements_apart_runs_on_the_whole_array(name):
    def f(x):
        return np.piecewise(x, [x < 0], [APART[name], np.log])

    check(f, X)
    assert not any(node.primitive.name == "scatter" for node in graph_of(f, X)[0].graph.walk())


@pytest.mark.sampled
@pytest.mark.parametrize("name", TOGETHER)
def test_any_other_sees_only_its_elements(name):
    def f(x, signs=None):
        return np.piecewise(x, [(x if signs is None else signs) < 0], [TOGETHER[name], np.log])

    assert_same(fg.vjp(f, X)[0], f(X))
    check_derivatives(f, (X,))
    assert_same(recorded(lambda x: f(x, X))(X), f(X))
    if name == "only the count":  # len has no hook when it is itself the piece
        with pytest.raises(fg.TraceError, match="length is traced"):
            recorded(f)(X)
    else:
        check(f, X, batched=name not in ("fixed count", "an array"))
    assert_same(fg.jit(f)(X), f(X))


def test_a_piece_with_no_elements_is_not_run():
    def f(x):
        return np.piecewise(x, [x > 50], [lambda v: fg.asarray(TABLE)[v.astype(int)], np.sin])

    check(f, X)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.piecewise(x, [x[:, 0] < 0], [lambda rows: rows - rows.mean(1, keepdims=True), TABLE[:3]]),
        lambda x: np.piecewise(x[0], x[0] < 0, [np.sin, 1]),
        lambda x: np.piecewise(x[0], [True, False, True], [np.sin, 1]),
        lambda x: np.piecewise(x[0, 0], [x[0, 0] < 0, x[0, 0] < 1], [np.sin, np.cos]),
        lambda x: np.piecewise(x, [x < 0], [lambda v, k: v * k * x[0, 0]], k=3),
    ],
)
def test_forms_of_conditions(f):
    check(f, X)
