"""``args=`` and ``constraints=`` of minimize, and the code that it keeps between calls."""

import types

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from scipy.optimize import LinearConstraint, NonlinearConstraint

import flatgrad as fg
from flatgrad.ad.transforms.compiled import Jitted


def distance(p, goal):
    return (p["x"] - goal[0]) ** 2 + np.sum((p["y"] - goal[1:]) ** 2)


def radius(p):
    return p["x"] ** 2 + p["y"] @ p["y"]


def flat(result):
    return [result.params["x"], *result.params["y"]]


START, GOAL = {"x": 0.1, "y": np.array([0.2, 0.3])}, np.array([1.0, 2.0, 2.0])
BALL = {"type": "ineq", "fun": lambda p, most: most - radius(p), "args": (1.0,)}


@pytest.mark.parametrize("method", ["L-BFGS-B", "trust-constr", "COBYLA", "COBYQA"])
@pytest.mark.parametrize("jit", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_nearest_point_of_a_ball(method, jit):
    result = fg.minimize(distance, START, method, args=(GOAL,), constraints=BALL, jit=jit)
    assert result.success
    np.testing.assert_allclose(flat(result), GOAL / 3, atol=1e-3)


@pytest.mark.parametrize("pack", [dict, fg.ComponentArray])
@pytest.mark.parametrize(
    ("constraints", "expected"),
    [
        (NonlinearConstraint(radius, 36, np.inf), 2 * GOAL),
        ({"type": "eq", "fun": lambda p: {"x": p["x"], "y": p["y"][:1] - 1}}, [0, 1, 2]),
        (LinearConstraint([1, 2, 0], 0, 0), [0, 0, 2]),
        ([LinearConstraint(scipy.sparse.eye_array(3), -np.inf, [0, 5, 0]), BALL], [0, 1, 0]),
    ],
)
def test_each_form_of_constraint(pack, constraints, expected):
    result = fg.minimize(distance, pack(START), args=GOAL, constraints=constraints, tol=1e-10, jit=False)
    assert result.success and type(result.params) is pack
    np.testing.assert_allclose(flat(result), expected, atol=1e-5)


def test_hock_and_schittkowski_71_as_scipy_solves_it():
    def loss(x):
        return x[0] * x[3] * np.sum(x[:3]) + x[2]

    both = [{"type": "ineq", "fun": lambda x: np.prod(x) - 25}, {"type": "eq", "fun": lambda x: x @ x - 40}]
    expected = scipy.optimize.minimize(loss, [1, 5, 5, 1], bounds=[(1, 5)] * 4, constraints=both)
    found = fg.minimize(loss, [1, 5, 5, 1], lower=1, upper=5, constraints=both, jit=False)
    assert found.success and found.nfev < expected.nfev / 2
    np.testing.assert_allclose(found.params, expected.x, rtol=1e-5)


def test_a_constraint_sees_the_values_of_a_support():
    options = {"support": {"y": fg.constraints.positive}, "args": GOAL, "jit": False, "tol": 1e-12}
    for constraints, expected in [(BALL, GOAL / 3), (LinearConstraint([0, 1, 1], 1, 1), [1, 0.5, 0.5])]:
        result = fg.minimize(distance, START, constraints=constraints, **options)
        np.testing.assert_allclose(flat(result), expected, atol=1e-5)


def test_backs_off_where_a_constraint_is_not_finite_and_says_if_it_cannot_be_met():
    above = {"type": "ineq", "fun": lambda x: np.log(x) + 3}
    result = fg.minimize(lambda x: (x + 5) ** 2, 4.0, constraints=above, jit=False)
    assert result.success and result.params == pytest.approx(np.exp(-3), rel=1e-4)
    assert not fg.minimize(np.square, 1.0, constraints={"type": "eq", "fun": lambda x: x**2 + 1}, jit=False).success


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"constraints": BALL, "method": "BFGS"}, ValueError, "BFGS takes no constraints"),
        ({"constraints": [BALL, {"type": "geq", "fun": radius}]}, ValueError, r"constraints\[1\]: expected 'type'"),
        ({"constraints": radius}, TypeError, r"constraints\[0\]: expected a dict"),
        ({"constraints": {"type": "ineq", "fun": lambda p: p["x"] >= 1}}, TypeError, "write x - 1 for x >= 1"),
        ({"constraints": {"type": "eq", "fun": lambda p: np.log(-p["x"])}}, ValueError, r"\[0\] is not finite at"),
        ({"constraints": NonlinearConstraint(radius, [0, 0], 1)}, ValueError, "gives 1 values, but has 2 lower"),
        ({"constraints": NonlinearConstraint(radius, 2, 1)}, ValueError, r"constraints\[0\] has a lower limit above"),
        ({"constraints": LinearConstraint([1, 1], 0, 1)}, ValueError, "2 columns, but the parameters have 3 numbers"),
    ],
)
def test_bad_constraints_are_named(options, error, message):
    with pytest.raises(error, match=message):
        fg.minimize(distance, START, args=GOAL, jit=False, **options)


@pytest.fixture
def traces(monkeypatch):
    found, trace = [], Jitted._trace
    monkeypatch.setattr(Jitted, "_trace", lambda self, *args: found.append(self) or trace(self, *args))
    return found


@pytest.mark.parametrize("pack", [dict, pytest.param(fg.ComponentArray, marks=pytest.mark.slow)])
def test_a_second_call_compiles_nothing(pack, traces):
    for size in (1.0, 2.0, 0.5):
        traces.clear()
        start, options = pack({"x": size, "y": np.full(2, size)}), {"support": {"x": fg.constraints.interval(0, 9)}}
        ball = {**BALL, "args": (size**2,)}
        result = fg.minimize(distance, start, args=(GOAL * size,), constraints=ball, tol=1e-10, **options)
        np.testing.assert_allclose(flat(result), GOAL * size / 3, atol=1e-4)
        assert bool(traces) == (size == 1)


def test_kept_code_follows_whatever_has_changed():
    goal, setting, picks = np.array([1.0, 2.0]), types.SimpleNamespace(shift=0.0), np.array([0])

    class Model:
        scale = 1.0

    def check(factor, own_picks):
        params = {"x": 0.0, "picks": own_picks, "model": model}
        with pytest.warns(UserWarning, match="integer"):
            found = fg.minimize(
                lambda p: (p["x"] - factor * p["model"].scale * goal[p["picks"]][0] - setting.shift) ** 2, params
            )
        assert found.params["x"] == pytest.approx(factor * model.scale * goal[own_picks[0]] + setting.shift)

    model = Model()
    check(1.0, picks)
    check(2.0, picks)
    goal += 1
    setting.shift = 5.0
    check(2.0, picks)
    model.scale = 3.0
    check(2.0, picks)
    picks[0] = 1
    check(2.0, picks)
    check(2.0, np.array([0]))
    model.scale = 4.0
    check(2.0, np.array([0]))


def test_the_line_of_a_loss_that_is_not_finite():
    def loss(x):
        y = np.sqrt(x - 2)
        return y + x

    with pytest.raises(ValueError, match=rf"starting point; .*constraints.py:{loss.__code__.co_firstlineno + 1} "):
        fg.minimize(loss, 1.0)
