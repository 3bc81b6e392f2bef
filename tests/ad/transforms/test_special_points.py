"""Derivatives where code takes a shortcut, or a zero meets an infinite slope. The expected values are closed forms."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import flatgrad as fg
from flatgrad.ad.transforms import special_points

V = np.array([1.0, 2.0, 3.0])
TARGET = np.array([1.2, 1.7, 3.1])
TURNING = 2 * np.cross(V, V - TARGET)


@pytest.fixture(params=[lambda f: f, fg.jit], ids=["plain", "jit"])
def run(request):
    return request.param


@pytest.fixture
def no_reruns(monkeypatch):
    def refuse(*args):
        raise AssertionError("the function ran again")

    monkeypatch.setattr(special_points.SpecialPoints, "_without_side_effects", refuse)
    monkeypatch.setattr(special_points.SpecialPoints, "_branch", refuse)


def rotated(w, length, is_none):
    angle = length(w)
    if is_none(angle):
        return V
    axis = w / angle
    return V * np.cos(angle) + np.cross(axis, V) * np.sin(angle) + axis * (axis @ V) * (1 - np.cos(angle))


def misfit(length=np.linalg.norm, is_none=lambda angle: angle == 0):
    return lambda w: np.sum((rotated(w, length, is_none) - TARGET) ** 2)


def summed_in_a_loop(w):
    total = 0.0
    for k in range(300):
        total += w[k % 3] ** 2 / 100
    return math.sqrt(total)


def log_mean(x):
    return x[0] if x[0] == x[1] else (x[0] - x[1]) / np.log(x[0] / x[1])


def stumpff(x):
    if x[0] > 0:
        return (1 - math.cos(math.sqrt(x[0]))) / x[0]
    elif x[0] < 0:
        return (math.cosh(math.sqrt(-x[0])) - 1) / -x[0]
    return 0.5


def sigmoid(x):
    small = np.exp(-np.abs(x))
    return np.sum(np.where(x >= 0, 1 / (1 + small), small / (1 + small)))


def annuity(x):
    total = 0.0
    for n in range(1, 201):
        total += n if x[0] * n == 0 else (1 - (1 + x[0] / 100) ** -n) / (x[0] / 100)
    return total


def masked(x):
    y = np.ones(3)
    y[x != 0] = np.expm1(x[x != 0]) / x[x != 0]
    return y.sum()


def refuses_negatives(x):
    if x[0] < 0:
        raise ValueError("a negative concentration")
    return 0.0 if x[0] == 0 else math.sin(math.sqrt(x[0])) ** 2


def scanned(x):
    def step(total, k):
        return total + fg.cond(x[0] == 0, lambda: k, lambda: np.expm1(k * x[0]) / x[0]), None

    return fg.scan(step, 0.0, np.arange(4.0))[0]


WORK = np.zeros(20_000)


def in_a_work_array(x):
    WORK[:2] = x
    return np.sum(np.sign(WORK[:2]) * np.log1p(np.abs(WORK[:2])))


def countdown(x):
    total, left = 0.0, x[0]
    while left != 0:
        total, left = total + x[1], left - 1
    return total


inner = fg.jit(lambda x: 1.0 if x == 0 else np.expm1(x) / x)

LIMITS = {
    "a rotation": (misfit(), [0, 0, 0], TURNING),
    "a rotation by a root": (misfit(lambda w: np.sqrt(w @ w), lambda a: not a), [0, 0, 0], TURNING),
    "a rotation by an order": (misfit(lambda w: math.hypot(*w), lambda a: not a > 0), [0, 0, 0], TURNING),
    "a rotation by a threshold": (misfit(is_none=lambda a: a < 1e-12), [0, 0, 0], TURNING),
    "a scaled rotation": (lambda x: misfit(is_none=lambda a: not a / x[3] > 0)(x[:3]), [0, 0, 0, 2], [*TURNING, 0]),
    "a rotation by isclose": (misfit(is_none=lambda a: np.isclose(a, 0)), [0, 0, 0], TURNING),
    "a rotation by a loop": (misfit(summed_in_a_loop), [0, 0, 0], TURNING),
    "a rotation from 1": (lambda x: misfit()(x - 1), [1, 1, 1], TURNING),
    "any": (lambda x: np.sum(np.sin(x)) if np.any(x) else 0.0, [0, 0], [1, 1]),
    "sine": (lambda x: 0.0 if x[0] == 0 else math.sin(x[0]), [0], [1]),
    "sinc": (lambda x: 1.0 if x[0] == 0 else math.sin(x[0]) / x[0], [0], [0]),
    "a cancelling cosine": (lambda x: 0.0 if x[0] == 0 else (1 - np.cos(x[0])) / x[0], [0], [0.5]),
    "a slow turn": (lambda x: 0.0 if x[0] == 0 else 1e6 * (1 - np.cos(x[0] * 1e-3)) / x[0], [0], [0.5]),
    "a slow rate": (lambda x: 1e4 if x[0] == 0 else 1e8 * (np.exp(x[0] * 1e-4) - 1) / x[0], [0], [0.5]),
    "a Langevin function": (lambda x: 0.0 if x[0] == 0 else 1 / np.tanh(x[0] / 100) - 100 / x[0], [0], [1 / 300]),
    "an integer shortcut": (lambda x: 1 if x[0] == 0 else np.expm1(x[0]) / x[0], [0], [0.5]),
    "a relative threshold": (lambda x: 0.0 if abs(x[0] - x[1]) < 1e-9 * x[0] else x[0] - x[1], [2, 2], [1, -1]),
    "a quadratic form": (lambda x: 0.0 if x @ np.diag([1, 2]) @ x < 1e-16 else np.sin(x[0]), [0, 0], [1, 0]),
    "a large work array": (in_a_work_array, [0, 1], [1, 0.5]),
    "a tie of a cosine": (lambda x: 0.0 if np.cos(x[0]) == 1 else np.sin(x[0]), [0], [1]),
    "a logarithmic mean": (log_mean, [2, 2], [0.5, 0.5]),
    "a large one": (log_mean, [3e5, 3e5], [0.5, 0.5]),
    "a small one": (log_mean, [1e-7, 1e-7], [0.5, 0.5]),
    "a narrow feature": (lambda x: 0.0 if x[0] == 0 else 1e-9 * np.tanh(x[0] / 1e-9), [0], [1]),
    "one on a slope": (lambda x: 0.0 if x[0] == 0 else 1e-9 * np.tanh(x[0] / 1e-9) + np.sin(x[0]), [0], [2]),
    "beside a kink": (lambda x: (0.0 if x[0] == 0 else np.sin(x[0])) + abs(x[1] - 1e-3), [0, 0], [1, -1]),
    "three cases": (stumpff, [0], [-1 / 24]),
    "a stable sigmoid": (sigmoid, [0, 0], [0.25, 0.25]),
    "a stable softplus": (lambda x: max(x[0], 0) + math.log1p(math.exp(-abs(x[0]))), [0], [0.5]),
    "a guarded ELU": (lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))).sum(), [0], [1]),
    "max beside a branch": (lambda x: max(x[0], 0) + (0 if x[0] >= 0 else x[0]), [0], [1]),
    "a symmetric logarithm": (lambda x: np.sum(np.sign(x) * np.log1p(np.abs(x))), [0, 1], [1, 0.5]),
    "where": (lambda x: np.where(x == 0, 1, np.expm1(x) / np.where(x == 0, 1, x)).sum(), [0, 1], [0.5, 1]),
    "a mask": (masked, [0, 1, 0], [0.5, 1, 0.5]),
    "in a long loop": (annuity, [0], [-sum(n * (n + 1) / 200 for n in range(201))]),
    "in a scan": (scanned, [0], [7]),
    "in a checkpoint": (fg.checkpoint(log_mean), [2, 2], [0.5, 0.5]),
    "in a jitted function": (lambda x: inner(x[0]) + inner(2 * x[0]), [0], [1.5]),
    "in a batch": (lambda x: fg.vmap(inner)(x).sum(), [0, 1], [0.5, 1]),
    "in an equation": (lambda x: fg.root(lambda y: y**3 + y - (0.0 if x[0] == 0 else np.sin(x[0])), 0.5), [0], [1]),
    "the edge of a root": (lambda x: np.sin(np.sqrt(x[0])) ** 2, [0], [1]),
    "its other edge": (lambda x: np.sin(np.sqrt(1 - x[0])) ** 2, [1], [-1]),
    "an edge that raises": (refuses_negatives, [0], [1]),
    "two roots": (lambda x: np.sqrt(x[0]) * np.sqrt(4 * x[0]), [0], [2]),
    "a power": (lambda x: (x[0] ** 0.25) ** 4, [0], [1]),
    "a cube root": (lambda x: np.cbrt(x[0] ** 3), [0], [1]),
    "an angle": (lambda x: np.arccos(x[0]) ** 2, [1], [-2]),
    "through a logarithm": (lambda x: np.exp(np.log(x[0]) + np.log(x[1])), [0, 3], [3, 0]),
    "a harmonic sum": (lambda x: 1 / (1 / x[0] + 1 / x[1]), [0, 3], [1, 0]),
}

# The function has no derivative, or the chain rule is right.
CONVENTIONS = {
    "a jump": (lambda x: 1.0 if x[0] == 0 else x[0], [0], [0]),
    "a kink": (lambda x: 0.0 if x[0] == 0 else abs(x[0]), [0], [0]),
    "a cone": (lambda x: 0.0 if not np.any(x) else x[0] ** 3 / (x @ x), [0, 0], [0, 0]),
    "an entropy": (lambda x: np.where(x > 0, x * np.log(x), 0).sum() + (x[0] == 0) * 0, [0, 1], [0, 1]),
    "an infinite slope": (lambda x: np.sqrt(x).sum(), [0, 4], [np.inf, 0.25]),
    "a product of roots": (lambda x: np.sqrt(x[0]) * np.sqrt(x[1]), [0, 0], [0, 0]),
    "a slow power": (lambda x: x[0] ** 0.6 * (2 * x[0]) ** 0.6, [0], [0]),
    "a sign": (lambda x: np.sum(np.sign(x) + x), [0, 1], [1, 1]),
    "a count": (lambda x: np.count_nonzero(x) + x @ x, [0, 1], [0, 2]),
    "a countdown": (countdown, [3, 2], [0, 3]),
    "a threshold": (lambda x: 0.0 if abs(x[0]) < 1e-3 else x[0], [0], [0]),
}


@pytest.mark.sampled
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [*LIMITS, *CONVENTIONS])
def test_gradient_at_a_special_point(run, name):
    f, x, expected = (LIMITS | CONVENTIONS)[name]
    value, slope = run(fg.value_and_grad(f))(np.array(x, float))
    assert_allclose(slope, expected, rtol=1e-5, atol=1e-7)
    assert_allclose(value, f(np.array(x, float)), rtol=1e-13)


def pairwise(x):
    r = np.sqrt(np.sum((x[:, None] - x) ** 2, -1))
    return np.sum(np.where(r > 0, 1 / np.where(r == 0, 1, r), 0))


def bucket(x):
    level = 0.0
    for _ in range(300):
        level = max(level + x[0] - np.sqrt(level), 0.0)
        level = level if level == 0 else 0.9 * level
    return level + x[0]


def normalised(x):
    p = np.exp(x) / np.exp(x).sum()
    assert np.isclose(p.sum(), 1)
    return p[0]


def checked(x):
    if x[0] != 0:
        raise ValueError("the first must be 0")
    return x @ x


ALL_AROUND = {
    "a clamp": (lambda x: x[0] if max(x[0], 0.0) == 0 else 5 * x[0], [-1], [1]),
    "a diagonal": (lambda x: pairwise(x.reshape(2, 1)), [0, 2], [0.5, -0.5]),
    "an empty bucket": (bucket, [-1], [1]),
    "an identity": (normalised, [0, 0], [0.25, -0.25]),
    "the place of a maximum": (lambda x: np.sum(x * (x == x.max())), [1, 2], [0, 1]),
    "a mask of pruned weights": (lambda x: (V @ (x * (x != 0)) - 1) ** 2, [0, 1, 0], [0, 4, 0]),
    "a count for the log": (lambda x: (np.mean(x == 0), x @ x)[1], [0, 1], [0, 2]),
    "a check of the input": (checked, [0, 1], [0, 2]),
    "a masked root": (lambda x: np.where(x > 0, np.sqrt(x), 0).sum(), [0, 4], [0, 0.25]),
    "an unused root": (lambda x: np.sqrt(x)[1], [0, 4], [0, 0.25]),
    "one order": (lambda x: x[0] if x[0] > 0 else 0.0, [0], [0]),
    "a norm": (lambda x: np.sqrt(np.sum(x**2)) + np.abs(x).sum(), [0, 0], [0, 0]),
    "max": (lambda x: max(x[0], 0) + 3 * min(x[1], x[2]), [0, 1, 1], [0.5, 1.5, 1.5]),
    "max of three": (lambda x: max(x[0], x[1], x[2], -1), [1, 1, 1], [1 / 3] * 3),
    "max of many": (lambda x: max(x), [1] * 20, [1 / 20] * 20),
    "max by a key": (lambda x: max(x[0], x[1], key=lambda v: v), [1, 1], [1, 0]),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ALL_AROUND)
def test_a_harmless_tie_runs_nothing_again(run, name, no_reruns):
    f, x, expected = ALL_AROUND[name]
    assert_allclose(run(fg.grad(f))(np.array(x, float)), expected, rtol=1e-12)


def exprel(x):
    return np.stack([1.0 + 0 * x[1] if x[0] == 0 else np.expm1(x[0] * x[1]) / (x[0] * x[1]), np.sign(x[0]) + x[1]])


AT = np.array([0.0, 2.0])


def first(x):
    return exprel(x)[0]


WAYS = {
    "jvp": (lambda x: fg.jvp(exprel, (x,), (np.ones(2),))[1], [1, 1]),
    "vjp": (lambda x: fg.vjp(exprel, x)[1](np.array([3.0, 0.0]))[0], [3, 0]),
    "forward": (fg.jacobian(exprel, mode="forward"), [[1, 0], [0, 1]]),
    "reverse": (fg.jacobian(exprel, mode="reverse"), [[1, 0], [0, 1]]),
    "either": (fg.jacobian(exprel), [[1, 0], [0, 1]]),
    "hessian": (fg.hessian(first), [[4 / 3, 0.5], [0.5, 0]]),
    "reverse twice": (fg.grad(lambda x: fg.grad(first)(x)[0]), [4 / 3, 0.5]),
    "by another variable": (lambda x: fg.grad(lambda k: fg.grad(lambda y: k * first(y))(x)[0])(0.0), 1),
    "forwards by another": (lambda x: fg.jvp(lambda k: fg.grad(lambda y: k * first(y))(x)[0], (0.0,), (1.0,))[1], 1),
    "vmap": (lambda x: fg.vmap(fg.grad(first))(np.stack([x, x * 2])), [[1, 0], [2, 0]]),
    "of jit": (fg.grad(fg.jit(first)), [1, 0]),
    "in a scan": (lambda x: fg.scan(lambda y, _: (y + fg.grad(first)(y), None), x, None, 1)[0], [1, 2]),
    "float32": (lambda x: fg.grad(first)(x.astype("f")), [1, 0]),
    "a tree": (lambda x: fg.grad(lambda p: first(np.array([p["a"], p["b"]])))({"a": x[0], "b": x[1]})["a"], 1),
    "complex": (lambda x: fg.grad(lambda z: 0.0 if z == 0 else (np.sin(z) * 1j).real)(x[0] + 0j), -1j),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", WAYS)
def test_each_transform_takes_the_limit(run, name):
    derivative, expected = WAYS[name]
    assert_allclose(run(derivative)(AT), expected, rtol=1e-5, atol=1e-6)


def matern(length):
    return lambda x: (1 + 3**0.5 * (r := length(x))) * np.exp(-(3**0.5) * r)


def norms_far_apart(x):
    first, y = np.linalg.norm(x), x[0]
    for _ in range(40):
        y = y * 1.0
    return first * np.linalg.norm(x) + 0 * y


@pytest.mark.sampled
@pytest.mark.parametrize(
    "f, curvature",
    [
        (matern(lambda x: np.sqrt(np.sum(x * x))), -3),
        (matern(np.linalg.norm), -3),
        (lambda x: (1 + np.sqrt(3 * x @ x)) * np.exp(-np.sqrt(3 * x @ x)), -3),
        (norms_far_apart, 2),
        (lambda x: np.sum(np.maximum(x, 0) ** 2 + np.minimum(x, 0) ** 2), 2),
        (lambda x: np.sum(np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))), 0.25),
    ],
)
def test_second_derivatives_at_the_origin(run, f, curvature):
    assert_allclose(run(fg.hessian(f))(np.zeros(2)), curvature * np.eye(2), atol=1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "f, curvature",
    [
        (lambda x: 0.5 - x * x / 24 if x == 0 else (1 - np.cos(x)) / x**2, -1 / 12),
        (lambda x: 1 / 6 if x == 0 else (x - np.sin(x)) / x**3, -1 / 60),
        (lambda x: 1.0 if x == 0 else 3 * (np.sin(x) - x * np.cos(x)) / x**3, -1 / 5),
    ],
)
def test_second_derivatives_of_formulas_that_cancel(run, f, curvature):
    assert_allclose(run(fg.hessian(f))(0.0), curvature, rtol=1e-5)


def test_many_kinks_beside_a_smooth_part(run):
    rng = np.random.default_rng(0)
    data, w = rng.normal(size=(64, 200)), rng.normal(size=200) * (rng.random(200) < 0.5) / 10
    slope = run(fg.grad(lambda w: np.sum(np.tanh(data @ w) ** 2) + np.sum(np.sign(w) * w)))(w)
    assert_allclose(slope, data.T @ (2 * np.tanh(data @ w) / np.cosh(data @ w) ** 2) + np.sign(w), atol=1e-4)


def test_a_limiter_on_a_flat_state_has_a_slope_in_its_own_direction():
    def energy(u):
        for _ in range(10):
            left = u - np.roll(u, 1)
            right = np.roll(left, -1)
            flux = u + (np.sign(left) + np.sign(right)) * np.minimum(abs(left), abs(right)) / 8
            u = u - (flux - np.roll(flux, 1)) / 2
        return u @ u

    u = np.repeat([0.0, 1.0, 0.0], 30)
    assert_allclose(fg.grad(energy)(u) @ u, 2 * energy(u), rtol=1e-4)  # it is homogeneous of degree 2


def test_float32_keeps_its_dtype(run):
    slope = run(fg.grad(log_mean))(np.float32([0.1, 0.1]))
    assert slope.dtype == np.float32
    assert_allclose(slope, [0.5, 0.5], rtol=1e-6)


@pytest.mark.parametrize("equal", [np.array_equal, np.allclose, lambda a, b: np.linalg.norm(a - b) < 1e-14])
@pytest.mark.filterwarnings("ignore::flatgrad.FallbackWarning")
def test_a_cache_does_not_swallow_the_gradient(run, equal):
    last, x = {}, np.array([0.3, 0.7])

    def f(x):
        if "x" not in last or not equal(last["x"], x):
            last.update(x=x.copy(), y=x[0] ** 2)
        return last["y"]

    f(x)
    gradient = run(fg.grad(f))
    for point in x, x, 2 * x, 2 * x:
        assert_allclose(gradient(point), [2 * point[0], 0], atol=1e-7)
        assert last["x"].tolist() == point.tolist()


def test_effects_happen_once_and_draws_are_the_first_runs(run, capsys):
    rng, reference, seen, counts, state = np.random.default_rng(1), np.random.default_rng(1), [], np.zeros(2), {"n": 0}

    def f(x):
        print("called")
        state["n"] += 1
        counts[0] += 2
        seen.append(x + 1)
        return state["n"] * counts[0] * rng.normal() * (0.0 if x == 0 else np.sin(x))

    gradient = run(fg.grad(f))
    for n in (1, 2, 3):
        assert_allclose(gradient(0.0), 2 * n * n * reference.normal(), rtol=1e-6)
    assert (state["n"], counts[0], seen, rng.normal()) == (3, 6, [1, 1, 1], reference.normal())
    assert capsys.readouterr().out == "called\n" * 3


def test_a_function_that_cannot_run_again_is_refused():
    numbers = iter([1.0, 2.0, 3.0])
    with pytest.raises(fg.TraceError, match=r"test_special_points.py:\d+ finds two numbers exactly equal.*iterator"):
        fg.grad(lambda x: next(numbers) * (0.0 if x == 0 else np.sin(x)))(0.0)
    assert next(numbers) == 2


def test_a_limit_that_does_not_converge_is_refused(run):
    def coarse(x):
        return 0.5 if x == 1 else np.float32(x - 1 - np.log(np.float32(x))) / np.float32(x - 1) ** 2

    with pytest.raises(fg.TraceError, match=r"test_special_points.py:\d+ .*do not converge"):
        run(fg.grad(coarse))(np.float64(1.0))


def test_a_pullback_keeps_to_the_state_of_its_call():
    factor = [2.0]
    pullback = fg.vjp(lambda x: factor[0] * (0.0 if x == 0 else np.sin(x)), 0.0)[1]
    factor[0] = 5.0
    assert_allclose(pullback(1.0), [2])


def test_a_compiled_descent_leaves_a_shortcut():
    def descend(w, slope):
        for _ in range(500):
            w = w - 0.02 * slope(w)
        return w

    compiled = fg.jit(lambda w: descend(w, fg.grad(misfit())), strict=True)
    turned = rotated(compiled(np.zeros(3)), np.linalg.norm, lambda angle: False)
    assert_allclose(turned / np.linalg.norm(V), TARGET / np.linalg.norm(TARGET), atol=1e-6)
    compiled(np.zeros(3))
    assert compiled.compilations == 2


@pytest.mark.parametrize("fit", [fg.minimize, fg.least_squares])
def test_a_fit_leaves_a_shortcut(fit):
    def residuals(w):
        return rotated(w, np.linalg.norm, lambda angle: angle == 0) - TARGET

    w = fit(misfit() if fit is fg.minimize else residuals, np.zeros(3)).params
    assert_allclose(misfit()(w), (np.linalg.norm(V) - np.linalg.norm(TARGET)) ** 2, rtol=1e-3)
