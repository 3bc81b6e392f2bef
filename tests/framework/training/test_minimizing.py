import numpy as np
import pytest

import flatgrad as fg


def rosenbrock(p):
    return (1 - p["x"]) ** 2 + 10 * np.sum((p["y"] - p["x"] ** 2) ** 2)


@pytest.mark.parametrize(
    "method", ["L-BFGS-B", "BFGS", "SLSQP", "Nelder-Mead", "trust-ncg", "trust-exact", "trust-constr"]
)
def test_methods_reach_the_minimum(method):
    seen, start = [], {"x": -0.5, "y": np.zeros(2), "name": "valley"}
    result = fg.minimize(
        rosenbrock, start, method, tol=1e-9, callback=seen.append, jit=method in ("L-BFGS-B", "trust-ncg")
    )
    assert result.success and (type(result.params["x"]), result.params["name"]) == (float, "valley")
    np.testing.assert_allclose([result.params["x"], *result.params["y"]], 1, atol=1e-3)
    assert rosenbrock(seen[-1]) < rosenbrock(seen[0]) and not start["y"].any()


def test_complex_tied_and_float32_leaves():
    def loss(p):
        return np.sum(abs(p["z"] - (1 + 2j)) ** 2) + np.sum((p["a"] - 1) ** 2 + (p["b"] - 3) ** 2)

    w = np.zeros(1, np.float32)
    result = fg.minimize(loss, {"z": np.zeros(2, complex), "a": w, "b": w})
    assert result.x.size == 5 and result.params["a"] is result.params["b"] and result.params["a"].dtype == np.float32
    np.testing.assert_allclose([*result.params["z"], *result.params["a"]], [1 + 2j, 1 + 2j, 2], atol=1e-3)


def test_bounds_by_name():
    start = fg.ComponentArray(k=0.0, w=np.zeros(2))
    result = fg.minimize(lambda p: np.sum((p - 5) ** 2), start, lower=0, upper={"k": None, "w": [1, 2]}, jit=False)
    np.testing.assert_allclose([result.params.k, *result.params.w], [5, 1, 2], atol=1e-5)


@pytest.mark.parametrize("method", ["L-BFGS-B", "BFGS", "SLSQP", "Nelder-Mead"])
def test_backs_off_from_a_non_finite_trial_point(method):
    trials = []

    def loss(x):
        trials.append(bool(x <= 0))
        return 100 * x - np.log(x)

    result = fg.minimize(loss, 0.5, method, jit=False)
    assert any(trials) and result.success
    assert result.params == pytest.approx(0.01, rel=1e-2)


@pytest.mark.parametrize("wall", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("method", ["L-BFGS-B", "BFGS", "TNC", "SLSQP", "Nelder-Mead", "Powell"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_wall_is_not_a_minimum(method, wall):
    result = fg.minimize(lambda x: np.where(x < 1, (x - 3) ** 2, wall), 0.5, method, jit=False)
    assert not result.success
    assert result.params < 1 and result.fun == pytest.approx((result.params - 3) ** 2)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="not finite at the starting point"):
        fg.minimize(np.log, -1.0, jit=False)
    with pytest.raises(TypeError, match="convert integers to float"):
        fg.minimize(np.square, 1)
    with pytest.raises(ValueError, match="the method one of"):
        fg.minimize(np.square, 1.0, "BFGS", lower=0)
    with pytest.raises(ValueError, match=r"upper.w: expected a number or shape \(2,\)"):
        fg.minimize(np.sum, {"w": np.ones(2)}, upper={"w": np.ones(3)})
    with pytest.raises(ValueError, match=r"l-bfgs-b.*not 'lbfgs'"):
        fg.minimize(np.square, 1.0, "lbfgs")
    with pytest.raises(TypeError, match="the loss must return one number, not a tuple"):
        fg.minimize(lambda x: (x**2, x), 1.0)


def test_scipys_pairs_cannot_be_taken_for_lower_and_upper_bounds():
    with pytest.raises(TypeError, match="bounds"):
        fg.minimize(np.sum, np.ones(2), bounds=[(0, 5), (1, 6)])
    assert fg.minimize(np.sum, np.ones(2), lower=[0, 1], upper=[5, 6], jit=False).params.tolist() == [0, 1]


@pytest.mark.parametrize("method", ["L-BFGS-B", "TNC", "SLSQP", "Nelder-Mead"])
def test_the_callback_can_stop_the_search(method):
    start, answers = {"x": -0.5, "y": np.zeros(2)}, iter([None, False, True])
    result = fg.minimize(rosenbrock, start, method, callback=lambda p: next(answers), jit=False)
    assert (result.nit, result.success) == (3, False)
    assert result.fun == pytest.approx(rosenbrock(result.params)) and result.fun < rosenbrock(start)


def test_an_integer_among_the_parameters_gets_a_warning():
    with pytest.warns(UserWarning, match=r"an integer stays fixed \(params.v\)") as caught:
        result = fg.minimize(lambda p: (p["k"] - p["v"]) ** 2, {"k": 1.0, "v": 20}, jit=False)
    assert caught[0].filename == __file__ and result.params["v"] == 20
    with pytest.warns(UserWarning, match=r"an integer stays fixed \(params.u0\)"):
        fg.minimize(lambda p: np.sum(p.u0 * p.k**2), fg.ComponentArray(u0=np.array([1, 2]), k=1.0), jit=False)


def test_a_list_of_numbers_is_a_vector_as_in_scipy():
    np.testing.assert_allclose(fg.minimize(lambda x: np.sum((2 * x - 1) ** 2), [0, 0], jit=False).params, [0.5, 0.5])


def test_bounds_may_leave_names_out():
    def minimum(lower):
        start = fg.ComponentArray(k=1.0, inner={"a": 1.0, "b": 1.0})
        return fg.minimize(lambda p: np.sum((p + 1) ** 2), start, lower=lower, jit=False).params.data

    np.testing.assert_allclose(minimum({"inner": {"b": 0}}), [-1, -1, 0], atol=1e-5)
    with pytest.raises(ValueError, match=r"lower: expected the keys.*'K'"):
        minimum({"K": 0})


def test_a_tied_array_keeps_the_bounds_of_both_places_and_nan_is_no_bound():
    def loss(p):
        return np.sum((p["a"] + 5) ** 2)

    params = dict.fromkeys("ab", np.ones(2))
    assert fg.minimize(loss, params, lower={"a": np.array([0, -4]), "b": -3}).params["a"].tolist() == [0, -3]
    with pytest.raises(ValueError, match=r"lower\.a is NaN"):
        fg.minimize(loss, params, lower={"a": np.nan})


def test_ctrl_c_carries_the_best_point():
    def interrupt(params):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        fg.minimize(lambda p: (p["x"] - 3) ** 4, {"x": 0.0}, callback=interrupt)
    result = caught.value.result
    assert not result.success and result.fun == pytest.approx((result.params["x"] - 3) ** 4) and result.fun < 81
