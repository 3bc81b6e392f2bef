"""Jumps in f that the user has not declared, and simultaneous events."""

import itertools
import math

import numpy as np
import pytest
from scipy.interpolate import RegularGridInterpolator

import flatgrad as fg
from flatgrad import layers, ode
from flatgrad.ad.extension import record_field

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

MODES = pytest.mark.parametrize(
    "transform", [lambda f: f, pytest.param(fg.jit, marks=pytest.mark.slow)], ids=["plain", "jit"]
)
INTERPOLATING = ode.InterpolatingAdjoint(checkpointing=False)


def infusion(end, **options):
    return ode.solve(lambda t, u, end: np.where(t <= end, 1, 0) - u, 0.0, (0, 2), end, rtol=1e-8, **options).u_end


def slowed(u0, f=lambda t, u, p: np.where(u < 1, 1, 0.25), **options):
    return ode.solve(f, u0, (0, 2), **options).u_end


@pytest.mark.parametrize(
    ("transform", "ways"),
    [(lambda f: f, 3), (fg.jit, 1), pytest.param(fg.jit, 3, marks=pytest.mark.slow)],
    ids=["plain", "jit", "jit, all"],
)
@pytest.mark.parametrize(
    ("f", "x", "expected"), [(infusion, 1.0, 1 / np.e), (slowed, 0.5, 0.25)], ids=["time", "state"]
)
@pytest.mark.sampled
def test_a_switch_that_was_not_declared(transform, ways, f, x, expected):
    def slopes(x):
        each = [fg.grad(f), lambda x: fg.grad(f)(x, adjoint=INTERPOLATING), lambda x: fg.jvp(f, (x,), (1.0,))[1]]
        return [slope(x) for slope in each[:ways]]

    np.testing.assert_allclose(transform(slopes)(x), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "options", [{"solver": ode.Rodas4()}, {"solver": ode.Dop853()}, {"solver": ode.RK4(), "dt0": 0.3}], ids=str
)
def test_every_solver(options):
    np.testing.assert_allclose(fg.value_and_grad(slowed)(0.5, **options), [1.375, 0.25], rtol=1e-9)


def with_if(t, u, p):
    if u > 5:
        return np.exp(-u)
    elif u < 1:
        return 1 + 0 * np.exp(u) * np.sin(u)
    return 0.25


def in_a_loop(t, u, p):
    rate = 1.0
    for k in range(100):
        if u > 1 + k:
            rate -= 0.75
    return rate


def until_the_level(t, u, p):
    rate = 1.0
    for k in range(100):
        if u < 1 + k:
            break
        rate = rate / 4
    return rate


TABLE, COMPILED = np.array([1, 0.25, 9]), fg.jit(in_a_loop)
SPELLINGS = {
    "elif": with_if,
    "expression": lambda t, u, p: 1.0 if u < 1 and t < 9 else 0.25,
    "sign": lambda t, u, p: 0.625 - 0.375 * np.sign(u - 1),
    "heaviside": lambda t, u, p: 1 - 0.75 * np.heaviside(u - 1, 0.5),
    "copysign": lambda t, u, p: 0.625 + np.copysign(0.375, 1 - u),
    "floor": lambda t, u, p: 1 - 0.75 * np.floor(u),
    "floor division": lambda t, u, p: 1 - 0.75 * (u // 1),
    "remainder": lambda t, u, p: 1 - 0.75 * (u - u % 1),
    "a table": lambda t, u, p: fg.asarray([1, 0.25])[int(u)],
    "a search": lambda t, u, p: fg.asarray([9, 1, 0.25, 9])[np.searchsorted([0, 1, 5], u)],
    "two sides": lambda t, u, p: (u < 1) + 0.25 * (u >= 1),
    "two strict sides": lambda t, u, p: (u < 1) + 0.25 * (u > 1),
    "three sides": lambda t, u, p: 7.0 if u == 1 else 0.25 if u > 1 else 1.0,
    "digitize": lambda t, u, p: TABLE[np.digitize(u, [1, 5])],
    "a step in interp": lambda t, u, p: np.interp(u, [0, 1, 1, 5], [1, 1, 0.25, 0.25]),
    "a step at the first knot": lambda t, u, p: np.interp(u, [1, 1, 5], [1, 0.25, 0.25]),
    "argmax": lambda t, u, p: TABLE[np.argmax(np.array([1, u, 2 * u - 4]))],
    "the nearest": lambda t, u, p: TABLE[np.argmin(np.abs(u - np.array([0, 2, 9])))],
    "argsort": lambda t, u, p: TABLE[np.argsort(np.array([u, 1, 7]))[0]],
    "equal to the largest": lambda t, u, p: 1 - 0.75 * (u == np.max(np.array([u, 1]))),
    "saturated": lambda t, u, p: 1 - 0.75 * (np.clip(u, 0, 1) == 1),
    "active": lambda t, u, p: 1 - 0.75 * np.sign(layers.relu(u - 1)),
    "a quotient": lambda t, u, p: 0.625 - 0.375 * (u - 1) / abs(u - 1),
    "an angle": lambda t, u, p: 0.625 + 0.375 / np.pi * (np.arctan2(1 - u, -1) + np.arctan(1 - u)),
    "a gradient": lambda t, u, p: 1 - 0.75 * fg.grad(lambda x: np.maximum(x, 1))(u),
    "a loop": in_a_loop,
    "a loop with a break": until_the_level,
    "two loops": lambda t, u, p: fg.fori_loop(0, 3, lambda i, s: s + (i == 1) * in_a_loop(t, u, p), 0.0),
    "jit": lambda t, u, p: COMPILED(t, u, p),
    "vmap": lambda t, u, p: fg.vmap(lambda x: fg.cond(x > 0, lambda: in_a_loop(t, x, p), lambda: x))(u * TABLE)[0],
    "checkpoint": fg.checkpoint(with_if),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.sampled
def test_spellings(spelling):
    np.testing.assert_allclose(fg.value_and_grad(slowed)(0.5, f=SPELLINGS[spelling]), [1.375, 0.25], rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["a step in interp", "argsort", "a loop with a break", "vmap"])
def test_spellings_compiled(spelling):
    both = fg.jit(fg.value_and_grad(lambda u0: slowed(u0, SPELLINGS[spelling])))
    np.testing.assert_allclose(both(0.5), [1.375, 0.25], rtol=1e-9)


def test_elements_that_switch_together_keep_their_own_derivatives():
    np.testing.assert_allclose(fg.jacobian(slowed)(np.array([0.5, 0.5, 0.2])), 0.25 * np.eye(3), atol=1e-9)


@pytest.mark.slow
def test_batch_elements_switch_at_their_own_times():
    ends = np.array([0.5, 1.0, 3.0])
    np.testing.assert_allclose(fg.jit(fg.vmap(fg.grad(infusion)))(ends), np.exp(ends - 2) * [1, 1, 0], rtol=1e-5)


@pytest.mark.slow
def test_second_derivatives():
    def solved(x):
        u0, k, level = x
        return slowed(u0, lambda t, u, p: np.where(u > level, -k * u, t - 3 * u), rtol=1e-9, atol=1e-9)

    def exact(x):
        u0, k, level = x
        when = np.log(u0 / level) / k
        return 5 / 9 + (level - when / 3 + 1 / 9) * np.exp(-3 * (2 - when))

    x = np.array([2.0, 1.5, 0.9])
    np.testing.assert_allclose(fg.hessian(solved)(x), fg.hessian(exact)(x), rtol=1e-5, atol=1e-7)


def test_backwards_in_time():
    def start(end):
        return ode.solve(lambda t, u, p: np.where(t < end, 2.0, 0.5), 0.0, (2, 0)).u_end

    np.testing.assert_allclose(fg.value_and_grad(start)(0.7), [-2.05, -1.5])


@MODES
def test_short_pulses_and_fast_square_waves_are_not_stepped_over(transform):
    def f(t, u, p):
        return np.array([(t > 7) & (t < 7.001), t % 3 < 0.01, np.sin(0.8 * np.pi * t) > 0.5], float)

    found = transform(lambda u0: ode.solve(f, u0, (0, 10), dt0=10).u_end)(np.zeros(3))
    np.testing.assert_allclose(found, [0.001, 0.04, 10 / 3], rtol=1e-8)


@pytest.mark.sampled
@pytest.mark.parametrize("root", [np.sqrt, math.sqrt], ids=["numpy", "math"])
def test_a_branch_that_is_undefined_past_its_switch(root):
    def f(t, u, k):
        return [-1.0, k * root(u[0]) if u[0] > 0 else 0.0]

    def end(k):
        return ode.solve(f, [1.0, 0.0], (0, 2), k, rtol=1e-6).u_end[1]

    np.testing.assert_allclose(fg.value_and_grad(end)(3.0), [2, 2 / 3], rtol=1e-4)


def test_a_start_that_grazes_a_continuous_switch():
    def f(t, u, p):
        return [u[1], 1 - np.sinh(np.arcsinh(u[0])) if u[0] > 0 else 1.0]

    found = fg.grad(lambda u0: ode.solve(f, u0, (0, 1), rtol=1e-8).u_end[0])(np.zeros(2))
    np.testing.assert_allclose(found, [np.cos(1), np.sin(1)], rtol=1e-5)


def test_an_effect_moves_the_state_across_a_switch():
    reset = ode.PresetTimeCallback([1], lambda t, u, p: u - 0.5)
    np.testing.assert_allclose(fg.value_and_grad(slowed)(0.5, callbacks=reset), [1.15625, 0.0625])


CONTINUOUS = {
    **{name: getattr(layers, name) for name in ["relu", "leaky_relu", "elu", "gelu", "softplus", "silu", "sigmoid"]},
    "upwind": lambda u: np.where(u > 0, u * np.roll(u, 1), u * np.roll(u, -1)),
    "mask": lambda u: (u > 2) * (u - 2),
    "shrinkage": lambda u: np.sign(u) * np.maximum(np.abs(u) - 1, 0),
    "interpolation": lambda u: np.interp(u, [0, 1], [2, 3]) + np.clip(u, 0, 1) / (1 + np.linalg.norm(u)),
    "squared": lambda u: fg.grad(lambda u: np.sum(u**3))(u) * np.abs(u) ** 2,
    "root": lambda u: np.where(u > 2, np.sqrt(np.where(u > 2, u - 2, 0)), 0),
    "sinc": np.sinc,
    "opted out": lambda u: np.where(fg.stop_gradient(u) > 0, 1.0, u),
}
SMOOTH = ["gelu", "softplus", "silu", "sigmoid", "squared", "sinc", "opted out"]


@pytest.mark.parametrize("name", CONTINUOUS)
def test_where_f_does_not_jump_there_is_no_event(name):
    def find(u):
        field = record_field(lambda t, u: CONTINUOUS[name](u), np.float64(0), u)
        assert field.switches(1) is None
        assert (field.switches(2) is None) == (name in SMOOTH)
        return u.sum()

    fg.grad(find)(np.ones(200))


@MODES
def test_a_mask_on_a_value_from_outside_is_a_switch(transform):
    def end(when):
        return ode.solve(lambda t, u, p: 5 * (t < when) + (u > 9) * (u - 9), 0.0, (0, 2)).u_end

    assert transform(fg.grad(end))(0.7) == pytest.approx(5)


NEAREST = RegularGridInterpolator([[0.0, 1.0, 2.0, 4.0]], [1.0, 2.0, 2.0, 2.0], "nearest")


@pytest.mark.parametrize(
    "f, slope",
    [
        (lambda t, u, p: 1.0 if max(p - u, 0.0) == 0 else 2.0, 0.5),
        (lambda t, u, p: 1.0 if max(t - p, 0) else 0.0, -1),
        (lambda t, u, p: NEAREST(np.array([t * p]))[0], 0.5 / 0.8**2),
    ],
)
def test_a_jump_behind_max_or_in_a_table(f, slope):
    assert fg.grad(lambda p: ode.solve(f, 0.0, (0, 3), p, rtol=1e-8).u_end)(0.8) == pytest.approx(slope)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "f",
    [
        lambda t, u, p: np.arctan(1 / (t - p)),
        lambda t, u, p: np.arctan(np.tan(t * p)),
        lambda t, u, p: np.nan_to_num(np.exp(-((t - p) ** 1.5))),
    ],
)
def test_a_jump_at_a_pole_or_at_the_edge_of_a_domain_is_refused(f):
    with pytest.raises(ode.SolveError, match="jump"):
        fg.grad(lambda p: ode.solve(f, 0.0, (0, 3), p, rtol=1e-6).u_end)(0.8)


THINGS = ["root", "tstop", "preset", "switch", "save", "end"]


def instant(x, things, adjoint):
    """Each thing happens at its own element of x."""
    at = {"save": 1.5, "end": 2.0, **dict(zip(things, x, strict=True))}
    callbacks = []
    if "root" in at:
        callbacks.append(
            ode.ContinuousCallback(lambda t, u, p: u[1] - at["root"], lambda t, u, p: [u[0] + 1 + t, u[1]])
        )
    if "preset" in at:
        callbacks.append(ode.PresetTimeCallback([at["preset"]], lambda t, u, p: [u[0] + 2 * t, u[1]]))

    def f(t, u, p):
        jumps = [weight * (t < at[name]) for name, weight in [("tstop", 3), ("switch", 5)] if name in at]
        return [1 + sum(jumps) - u[0], 1]

    options = {"callbacks": callbacks, "tstops": [at["tstop"]] if "tstop" in at else [], "adjoint": adjoint}
    saveat = [at["save"]] if "save" in things else None
    return ode.solve(f, [0, 0], (0, at["end"]), saveat=saveat, rtol=1e-7, atol=1e-9, **options).u[0, 0]


def instant_exactly(x, things, order):
    """The closed form, if the things happen in this order."""
    at = {"end": 2.0, **dict(zip(things, x, strict=True))}
    seen = "save" if "save" in things else "end"
    t = at[seen]
    u = 1 - np.exp(-t)
    for name in set(things) - {"save", "end"}:
        is_past = seen not in things or order.index(name) < order.index(seen)
        if name in ("root", "preset"):
            u = u + is_past * {"root": 1 + at[name], "preset": 2 * at[name]}[name] * np.exp(at[name] - t)
        else:
            u = u + {"tstop": 3, "switch": 5}[name] * (np.exp((at[name] if is_past else t) - t) - np.exp(-t))
    return u


def pairs(slow):
    cases = itertools.product(itertools.combinations(THINGS, 2), [ode.DiscreteAdjoint(), INTERPOLATING], [False, True])
    for things, adjoint, compiled in cases:
        marks = [slow] if adjoint is INTERPOLATING or (compiled and things != ("root", "preset")) else []
        yield pytest.param(things, adjoint, compiled, marks=marks, id=f"{things} {type(adjoint).__name__} {compiled}")


@pytest.mark.parametrize(("things", "adjoint", "compiled"), list(pairs(pytest.mark.slow)))
@pytest.mark.sampled
def test_two_things_at_one_instant_give_the_derivative_of_one_order(things, adjoint, compiled):
    both, x = fg.value_and_grad(lambda x: instant(x, things, adjoint)), np.ones(2)
    found = np.hstack((fg.jit(both) if compiled else both)(x))
    sides = [np.hstack(fg.value_and_grad(instant_exactly)(x, things, order)) for order in (things, things[::-1])]
    assert any(np.allclose(found, side, atol=1e-5) for side in sides), (found, sides)


@MODES
def test_a_switch_at_a_constant_stop_keeps_its_derivative(transform):
    assert transform(fg.grad(lambda end: infusion(end, tstops=[1.0])))(1.0) == pytest.approx(1 / np.e, rel=1e-5)
