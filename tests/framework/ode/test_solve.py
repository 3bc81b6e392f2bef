"""What solve takes and gives, and how it fails."""

from typing import NamedTuple

import numpy as np
import pytest

import flatgrad as fg
from flatgrad import layers, ode

MODES = pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "jit"])


def decay(t, u, p):
    return -u


def blow_up(t, u, p):
    return u**2


def test_only_the_end_is_saved_by_default():
    solution = ode.solve(decay, [1, 2], (0, 1))
    np.testing.assert_array_equal(solution.t, [1.0])
    np.testing.assert_array_equal(solution.u, [solution.u_end])
    np.testing.assert_allclose(solution.u_end, np.array([1, 2]) / np.e, rtol=1e-4)
    assert solution.ok


def test_no_save_times():
    solution = ode.solve(decay, [1, 2], (0, 1), saveat=[])
    assert (solution.t.shape, solution.u.shape) == ((0,), (0, 2))


@pytest.mark.parametrize("transform", [lambda f: f, fg.jit], ids=["plain", "jit"])
def test_a_span_of_no_length(transform):
    rows = transform(lambda t: ode.solve(lambda t, u, p: -2 * u, 3.0, (t, t), saveat=[1, 1]).u)(1.0)
    np.testing.assert_array_equal(rows, [3.0, 3.0])


@pytest.mark.parametrize("solver", [ode.Tsit5(), ode.Rodas4()], ids=str)
def test_float32_stays_float32_and_time_is_float64(solver):
    def f(t, u, p):
        assert (u * t).dtype == np.float32
        return u * (t - 1e9)

    def end(u0):
        solution = ode.solve(f, u0, (1e9, 1e9 + 1), solver=solver)
        assert (solution.u.dtype, solution.u_end.dtype, solution.t.dtype) == (np.float32, np.float32, np.float64)
        return solution.u_end

    assert end(np.float32(1)) == pytest.approx(np.exp(0.5), rel=1e-3)
    slope = fg.grad(end)(np.float32(1))
    assert slope.dtype == np.float32
    assert slope == pytest.approx(np.exp(0.5), rel=1e-3)


def test_component_array_state():
    def f(t, u, p):
        du = np.zeros_like(u)
        du.x, du.v = u.v, -p.stiffness * u.x
        return du

    def kick(t, u, p):
        u.v += 1

    def positions(u0):
        callback = ode.PresetTimeCallback([1], kick)
        return ode.solve(f, u0, (0, 2), fg.ComponentArray(stiffness=1.0), saveat=[1, 2], callbacks=callback).u.x

    u0 = fg.ComponentArray(x=[1.0, 0.0], v=[0.0, 0.0])
    expected = [[np.cos(1), 0], [np.cos(2) + np.sin(1), np.sin(1)]]
    np.testing.assert_allclose(positions(u0), expected, atol=1e-3)
    gradient = fg.grad(lambda u0: positions(u0)[1, 0])(u0)
    np.testing.assert_allclose([gradient.x, gradient.v], [[np.cos(2), 0], [np.sin(2), 0]], atol=1e-3)


def test_f_may_edit_its_argument_and_branch_in_python():
    def f(t, u, p):
        u *= -p if t < 1 else 0
        return u

    u0 = np.ones(1)
    value, slope = fg.value_and_grad(lambda p: ode.solve(f, u0, (0, 2), p, tstops=[1]).u_end[0])(1.0)
    np.testing.assert_allclose([value, slope], [1 / np.e, -1 / np.e], rtol=1e-4)
    assert ode.solve(f, u0, (0, 2), 1.0, tstops=[1]).u_end == pytest.approx(value)
    assert u0 == 1


def test_save_times_may_miss_the_span_by_rounding():
    solution = ode.solve(decay, 1.0, (0, 0.1), saveat=np.linspace(0, 0.1, 3, dtype=np.float32))
    np.testing.assert_allclose(solution.u, np.exp(-solution.t), rtol=1e-6)


def test_blow_up_names_the_time():
    with pytest.raises(ode.SolveError, match=r"test_solve.py:\d+: the solve stopped at t = 0\.9999.*blows up") as info:
        ode.solve(blow_up, 1.0, (0, 2))
    assert info.value.t == pytest.approx(1, abs=1e-3)


def test_compiled_failures_name_the_batch_element_and_the_cause():
    run = fg.jit(fg.vmap(lambda u0, limit: ode.solve(blow_up, u0, (0, 2), max_steps=limit).u_end, (0, None)))
    np.testing.assert_allclose(run(np.array([0.1, 0.25]), 1000), [0.125, 0.5], rtol=1e-3)
    with pytest.raises(ode.SolveError, match=r"t = 0\.9999\d+ \(batch element 1\).*blows up") as info:
        run(np.array([0.1, 1.0]), 1000)
    assert info.value.member == (1,)
    with pytest.raises(ode.SolveError, match=r"batch element 0.*max_steps.*Rodas4"):
        run(np.array([0.1, 0.25]), 1)
    with pytest.raises(ode.SolveError, match=r"t = 0 \(batch element 1.*NaN or infinite"):
        run(np.array([0.1, np.nan]), 1000)


def test_max_steps_is_exact():
    assert ode.solve(decay, 1.0, (0, 1), solver=ode.RK4(), dt0=0.1, max_steps=10).ok
    short = ode.solve(decay, 1.0, (0, 1), solver=ode.RK4(), dt0=0.1, max_steps=9, throw=False)
    assert not short.ok
    assert short.t_end == pytest.approx(0.9)


def test_fixed_steps_fail_when_the_state_overflows():
    with pytest.raises(ode.SolveError, match="smaller dt0"):
        ode.solve(blow_up, 1.0, (0, 2), solver=ode.RK4(), dt0=0.1)


@pytest.mark.parametrize("adjoint", [ode.DiscreteAdjoint(), ode.InterpolatingAdjoint(False)], ids=str)
def test_masked_failures_leave_the_gradient_finite(adjoint):
    def solve_one(u0, a):
        options = {"saveat": [0.5, 2], "rtol": 1e-5, "adjoint": adjoint, "throw": False, "max_steps": 40}
        return ode.solve(lambda t, u, a: a * u @ np.diag(u), u0, (0, 2), a, **options)

    def loss(a):
        solution = fg.vmap(solve_one, (0, None))(np.array([[0.25], [1.0], [np.nan]]), a)
        return np.sum(np.where(solution.ok[:, None], solution.u[:, 1], 0)), solution

    gradient, solution = fg.grad(loss, has_aux=True)(1.0)
    np.testing.assert_array_equal(solution.ok, [True, False, False])
    np.testing.assert_allclose(solution.u[..., 0], [[2 / 7, 0.5], [2, np.nan], [np.nan, np.nan]], rtol=1e-4)
    assert gradient == pytest.approx(0.5, rel=1e-3)


REFUSED = [
    ({"saveat": [0.5, 0.2]}, ValueError, "sorted.*0.2 comes after 0.5"),
    ({"saveat": [0.2, 0.5], "tspan": (1, 0)}, ValueError, "sorted in the direction"),
    ({"saveat": [0.5, 1.5]}, ValueError, r"1.5, which is outside the span \(0.0, 1.0\)"),
    ({"saveat": [np.nan]}, ValueError, "outside the span"),
    ({"saveat": [np.inf]}, ValueError, "outside the span"),
    ({"saveat": [[0.5]]}, ValueError, "saveat: expected a vector"),
    ({"saveat": 0.1}, ValueError, "found one number"),
    ({"tspan": np.linspace(0, 1, 5)}, ValueError, "saveat"),
    ({"tspan": (0, np.nan)}, ValueError, "tspan"),
    ({"tspan": (0, np.inf)}, ValueError, "terminate"),
    ({"tstops": [np.nan]}, ValueError, "NaN"),
    ({"dt0": -0.1}, ValueError, "dt0 must be positive"),
    ({"dtmax": 0}, ValueError, "dtmax must be positive"),
    ({"rtol": -1}, ValueError, "rtol must be zero or positive"),
    ({"rtol": 0, "atol": 0}, ValueError, "both be zero"),
    ({"atol": [1e-3] * 3}, ValueError, r"atol: expected a scalar or the state's shape \(2,\)"),
    ({"solver": ode.RK4()}, ValueError, "dt0"),
    ({"solver": ode.RK4(), "dt0": 0.1, "rtol": 1e-8}, ValueError, "cannot honour rtol"),
    ({"solver": ode.Tsit5}, TypeError, r"ode.Tsit5\(\)"),
    ({"adjoint": "discrete"}, TypeError, "DiscreteAdjoint"),
    ({"callbacks": [decay]}, TypeError, "PresetTimeCallback"),
    ({"u0": {"x": "one"}}, TypeError, "u0.x: expected an array or a ComponentArray"),
    ({"u0": np.ma.array([1.0, 2.0], mask=[0, 1])}, TypeError, "u0 is a masked array"),
    ({"saveat": np.ma.array([0.5])}, TypeError, "saveat is a masked array"),
    ({"u0": []}, ValueError, "at least one component"),
    ({"f": lambda t, u, p: u[0]}, ValueError, r"the result of f: expected the state's shape \(2,\), found \(\)"),
    ({"f": lambda t, u, p: None}, TypeError, "the result of f: expected an array"),
    ({"f": lambda t, u, p: 1j * u}, TypeError, "make u0 complex"),
]


@pytest.mark.parametrize(("change", "error", "message"), REFUSED, ids=[row[2] for row in REFUSED])
def test_refusals(change, error, message):
    with pytest.raises(error, match=message):
        ode.solve(**{"f": decay, "u0": [1.0, 2.0], "tspan": (0, 1), **change})


def test_traced_save_times_are_checked():
    with pytest.raises(ValueError, match=r"sorted.*batch element 1"):
        fg.vmap(lambda times: ode.solve(decay, 1.0, (0, 1), saveat=times).u)(np.array([[0.1, 0.2], [0.2, 0.1]]))


def test_neural_ode_is_a_layer():
    from scipy.linalg import expm

    node = ode.NeuralODE(layers.Dense(2, 2, use_bias=False), (0, 1), rtol=1e-8, atol=1e-10)
    model = layers.Chain(flow=node, head=layers.Dense(2, 1))
    params, state = model.init(0, np.float64)
    x = np.arange(6.0).reshape(3, 2)
    flowed = x @ expm(params["flow"]["weight"])
    np.testing.assert_allclose(model(x, params, state)[0], flowed @ params["head"]["weight"], rtol=1e-6)
    np.testing.assert_allclose(node(x, params["flow"], {}, saveat=[0, 1])[0], [x, flowed], rtol=1e-6)
    fg.check_grads(lambda params: model(x, params, state)[0], (fg.ComponentArray(params),))
    assert "NeuralODE" in repr(model)
    with pytest.raises(TypeError, match="tolerance"):
        ode.NeuralODE(model, (0, 1), tolerance=1)


@pytest.mark.sampled
@MODES
def test_the_state_of_a_neural_ode_moves_in_training(transform):
    node = ode.NeuralODE(layers.Chain(norm=layers.BatchNorm(2), drop=layers.Dropout(0.5)), (0, 0.1))
    params, state = node.init(0)
    x = np.array([[1, 10], [3, 30]], np.float32)
    call = transform(lambda state: node(x, params, state)[1])
    moved, expected = call(state), node.model(x, params, state)[1]
    for found, own in zip(fg.tree.leaves(moved), fg.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(found, own, rtol=1e-6)
    assert not np.array_equal(fg.destructure(moved["norm"])[0], fg.destructure(state["norm"])[0])
    np.testing.assert_array_equal(fg.destructure(call(layers.testmode(moved)))[0], fg.destructure(moved)[0])


@MODES
def test_a_big_endian_start(transform):
    both = fg.value_and_grad(lambda u0: ode.solve(decay, u0, (0, 1)).u_end.sum())
    u0 = np.array([1.0, 2.0], ">f8")
    np.testing.assert_allclose(np.hstack(transform(both)(u0)), np.array([3, 1, 1]) / np.e, rtol=1e-4)
    assert transform(lambda: ode.solve(decay, u0, (0, 1)).u_end)().dtype == np.float64


def test_a_masked_start_is_refused_under_jit_too():
    def f(u0):
        return ode.solve(decay, u0, (0, 1)).u

    u0 = np.ma.array([1.0, 2.0], mask=[0, 1])
    for run in (lambda: fg.jit(f, strict=True)(u0), fg.jit(lambda: f(u0), strict=True)):
        with pytest.raises(TypeError, match=r"[mM]asked"):
            run()
    with pytest.warns(fg.FallbackWarning), pytest.raises(TypeError, match=r"[mM]asked"):
        fg.jit(f)(u0)


@pytest.mark.sampled
@MODES
@pytest.mark.parametrize("solver", [ode.Tsit5(), ode.Rodas4()], ids=str)
def test_f_may_fill_an_array_with_the_time(transform, solver):
    def end(t1):
        return ode.solve(lambda t, u, p: np.full(2, t), np.zeros(2), (0, t1), solver=solver).u_end.sum()

    np.testing.assert_allclose([transform(end)(3.0), transform(fg.grad(end))(3.0)], [9, 6])


class Body(NamedTuple):
    x: float
    v: float


def swing(state, k):
    return [state[1], -k * state[0]]


TREES = {
    "tuple": (
        lambda x, v: (x + np.zeros(2), v + np.zeros(2)),
        lambda t, u, k: tuple(swing(u, k)),
        lambda u: u[0][..., 1],
    ),
    "named": (Body, lambda t, u, k: Body(*swing(u, k)), lambda u: u.x),
    "mixed": (
        lambda x, v: {"x": [x, x], "rest": (np.float32(v), np.ones(3, complex), fg.ComponentArray(w=1.0))},
        lambda t, u, k: {"rest": (-k * u["x"][0], 1j * u["rest"][1], {"w": 0.0}), "x": [u["rest"][0]] * 2},
        lambda u: u["x"][..., 0],
    ),
}


@pytest.mark.parametrize(("name", "transform"), [*((name, lambda f: f) for name in TREES), ("mixed", fg.jit)])
@pytest.mark.sampled
def test_the_state_may_be_any_tree(name, transform):
    make, f, position = TREES[name]

    def rows(x, k):
        solution = ode.solve(f, make(x, 0.0), (0, 2), k, saveat=[1, 2], rtol=1e-6)
        return position(solution.u).sum(), solution.u_end

    (value, end), gradient = transform(fg.value_and_grad(rows, (0, 1), has_aux=True))(1.0, 1.0)
    expected = np.cos(1) + np.cos(2)
    np.testing.assert_allclose([value, *gradient], [expected, expected, -np.sin(1) / 2 - np.sin(2)], atol=1e-5)
    assert type(end) is type(make(1.0, 0.0))
    if name == "mixed":
        assert [leaf.dtype for leaf in fg.tree.leaves(end["rest"])] == [np.float32, np.complex128, np.float64]


@pytest.mark.parametrize("f", [lambda t, u, p: np.stack([u[1], -u[0]]), lambda t, u, p: [[0, 1], [-1, 0]] @ u])
def test_a_tuple_of_like_arrays_is_one_array_for_an_f_that_gives_one(f):
    end = ode.solve(f, (np.ones(3), np.zeros(3)), (0, 1), rtol=1e-8).u_end
    np.testing.assert_allclose(end[:, 0], [np.cos(1), -np.sin(1)], atol=1e-6)


def test_a_tree_has_effects_tolerances_and_errors_by_name():
    def kick(t, u, p):
        u["a"] += 1

    u0, atol = {"a": 0.0, "b": np.ones(2)}, {"a": 1e-9, "b": [1e-3, 1e-6]}
    end = ode.solve(
        lambda t, u, p: {"a": 1, "b": -u["b"]}, u0, (0, 2), atol=atol, callbacks=ode.PresetTimeCallback(1, kick)
    )
    assert end.u_end["a"] == pytest.approx(3)
    with pytest.raises(ValueError, match=r"the result of f.b: expected the state's shape \(2,\), found \(\)"):
        ode.solve(lambda t, u, p: {"a": 1, "b": 1}, u0, (0, 1))
    with pytest.raises(ValueError, match="the result of f: expected the keys"):
        ode.solve(lambda t, u, p: {"a": 1}, u0, (0, 1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"saveat": [0.5, np.inf]}, "to pad a batch, repeat the span's end"),
        ({"saveat": [0.5, 0.0]}, "to pad a batch, repeat the span's end"),
        ({"f": lambda t, u, p: (-u, {})}, r"the result of f looks like a layer's \(y, state\)"),
        ({"f": lambda u, t, p: [-u[0]]}, r"ode.solve calls f\(t, u, p\)"),
        ({"f": lambda t, u: -u}, r"ode.solve calls f\(t, u, p\)"),
        ({"callbacks": ode.PresetTimeCallback([0.5], lambda t, u, p, dose: u + dose)}, "if the callback has values"),
        ({"u0": (0, 1), "tspan": [1.0]}, r"the order is solve\(f, u0, tspan, p\)"),
    ],
)
def test_habits_from_other_libraries_get_advice(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ode.solve(**{"f": lambda t, u, p: -u, "u0": [1.0], "tspan": (0, 1)} | arguments)
