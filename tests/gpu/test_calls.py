"""``jit(f)`` does on CuPy's arrays what ``f`` does on NumPy's, on every call.

Each story takes the array module and a transform, and gives all that a caller can see.
"""

import contextlib
import io
import random
import types

import numpy as np
import pytest
from oracles import assert_same

import flatgrad as fg

X = np.array([0.5, 0.9, 0.3, 0.7])


def outer_values_change(xp, jit):
    model = types.SimpleNamespace(scale=2.0, table=xp.ones(4), layers=[xp.ones(4)])
    f, x = jit(lambda x: model.scale * x * model.table + sum(model.layers)), xp.asarray(X)
    seen = [f(x)]
    for k in range(3):
        model.scale += 1
        model.table[k] = 5
        seen.append(f(x))
        model.table = model.table[::-1] + 1
        model.layers.append(x * k)
        seen.append(f(x))
    return seen


def an_array_of_the_host_changes(xp, jit):
    """A small one and a large one, which ``asarray`` moves."""
    small, large = np.ones(4), np.ones(5000)
    f, x, seen = jit(lambda x: (x * xp.asarray(small)).sum() * xp.asarray(large)), xp.asarray(X), []
    for k in range(4):
        seen.append(f(x))
        small[k], large[k] = 2, 3
    return seen


def python_reads_an_outer_array(xp, jit):
    counts = xp.asarray(np.array([2, 3]))
    f, x, seen = jit(lambda x: x[: int(counts[0])].sum() * float(counts[1]) + len(counts.tolist())), xp.asarray(X), []
    for k in range(3):
        seen.append(f(x))
        counts[0] = k + 1
    return seen


def arguments_are_written(xp, jit):
    def step(u, v):
        v[1:] -= u[:-1]
        u += v
        return u.sum()

    f, u, grid = jit(step), xp.asarray(X.copy()), xp.ones((4, 3))
    return [f(u, grid[:, 1]) for _ in range(3)], u, grid


def an_argument_is_written_and_returned(xp, jit):
    def double(u):
        u *= 2
        return u

    f, u = jit(double), xp.asarray(X.copy())
    return [f(u) is u for _ in range(3)], u


def arguments_overlap(xp, jit):
    def step(u, v):
        u += 1
        return v * u

    f, u = jit(step), xp.asarray(X.copy())
    return f(u[:3], u[:3].copy()), f(u[:3], u[1:]), f(u, u), u


def outer_state_is_written(xp, jit):
    model = types.SimpleNamespace(mean=xp.zeros(4), last=None, calls=0, losses=[])
    sums, on_host = xp.zeros((2, 4)), np.zeros(1)

    def step(x):
        model.mean = 0.9 * model.mean + 0.1 * x
        sums[1] += x
        on_host[0] += 1
        model.last, model.calls = x * 2, model.calls + 1
        model.losses.append(x.sum())
        return x - model.mean

    f, x = jit(step), xp.asarray(X)
    return [f(x + k) for k in range(4)], vars(model), sums, on_host


def writes_come_before_an_error(xp, jit):
    def step(u, i):
        u[0] += 1
        assert u[i] > 0.4, "too small"
        u[1] += 1

    f, u, errors = jit(step), xp.asarray(X.copy()), []
    for i in (3, 2, 3):
        try:
            f(u, i)
        except AssertionError as error:
            errors.append(i * ("too small" in str(error)))
    return u, errors


def draws_are_fresh(xp, jit):
    rng, legacy, pythons = np.random.default_rng(1), np.random.RandomState(2), random.Random(3)
    f = jit(lambda x: x * xp.asarray(rng.normal(size=4)) + legacy.uniform() + pythons.random() + x[rng.integers(4)])
    return [f(xp.asarray(X)) for _ in range(3)], rng.random(), legacy.rand(), pythons.random()


def draws_until_a_condition(xp, jit):
    rng = np.random.default_rng(1)

    def walk(x):
        while x.sum() < 5:
            x = x + rng.uniform()
        return x

    f = jit(walk)
    return [f(xp.asarray(X * k)) for k in range(3)], rng.random()


def cupys_own_draws_are_fresh(xp, jit):
    rng = xp.random.default_rng(1)
    xp.random.seed(2)
    f, g = jit(lambda x: x + rng.standard_normal(4)), jit(lambda x: x * xp.random.rand(4))
    return [own(xp.asarray(X)) for own in (f, g) * 3], rng.random(2), xp.random.rand(2)


def prints_happen_once_a_call(xp, jit):
    def f(x):
        print("largest", float(x.max()))
        return x * 2

    g = jit(f)
    with contextlib.redirect_stdout(io.StringIO()) as out:
        results = [g(xp.asarray(X * k)) for k in range(3)]
    return results, out.getvalue() == "largest 0.0\nlargest 0.9\nlargest 1.8\n"


def paths_are_specialised(xp, jit):
    def depth(x):
        return x if x.sum() < 1 else depth(x / 2)[::-1]

    def f(x):
        x[0] += 0.25
        return depth(x)[: 2 + bool(x[1] > 1)].copy()

    g, arrays = jit(f), [xp.asarray(X * k) for k in (0, 1, 2, 1)]
    return list(map(g, arrays)), arrays


def python_takes_over(xp, jit):
    source = iter(range(100))

    def f(x):
        x[0] += next(source)
        return x * len(str(float(x[0]) + next(source)))

    g, x = jit(f), xp.asarray(X.copy())
    return [g(x) for _ in range(3)], x, next(source)


def a_gradient_in_python(xp, jit):
    source, calls = iter(range(1, 100)), xp.zeros(1)

    def f(x):
        calls[0] += 1
        return (x[x > 0.4] ** 2).sum() * next(source)

    g = jit(fg.grad(f))
    return [g(xp.asarray(X)) for _ in range(3)], calls


COMPILED = [
    outer_values_change,
    an_array_of_the_host_changes,
    arguments_are_written,
    an_argument_is_written_and_returned,
    outer_state_is_written,
    draws_are_fresh,
    draws_until_a_condition,
    paths_are_specialised,
]
ANY_WAY = [
    python_reads_an_outer_array,
    arguments_overlap,
    writes_come_before_an_error,
    prints_happen_once_a_call,
    python_takes_over,
    a_gradient_in_python,
]
may_fall_back = pytest.mark.filterwarnings("ignore::flatgrad.FallbackWarning")


def on_host(seen):
    return fg.tree.map(np.asarray, fg.to_cpu(seen))


@pytest.mark.filterwarnings("error:.*the host")
@pytest.mark.parametrize("story", [*COMPILED, *(pytest.param(story, marks=may_fall_back) for story in ANY_WAY)])
def test_it_is_as_in_python(cupy, story):
    found = story(cupy, fg.jit)
    assert any(isinstance(leaf, cupy.ndarray) for leaf in fg.tree.leaves(found))
    assert_same(on_host(found), on_host(story(np, lambda f: f)))


def test_cupys_generators(cupy):
    with pytest.warns(fg.FallbackWarning, match=r"test_calls.py:\d+ calls"):
        assert_same(*(on_host(cupys_own_draws_are_fresh(cupy, jit)) for jit in (fg.jit, lambda f: f)))


@pytest.mark.cuda
def test_the_real_cupys_effects_are_known_before_they_reach_a_device():
    import cupy

    state, kernel = object.__new__(cupy.random.RandomState), cupy.RawKernel("", "fill")
    effects = [
        lambda: cupy.random.rand(3),
        lambda: cupy.random.seed(0),
        lambda: state.normal(),
        lambda: kernel(1, 1, ()),
    ]
    for effect in [*effects, lambda: cupy.random.default_rng(), lambda: cupy.load("table.npy")]:
        with pytest.raises(fg.TraceError, match="which compiled code cannot do"):
            fg.jit(lambda x, effect=effect: x * effect(), strict=True)(X)


def test_an_outer_array_that_changes_compiles_nothing(cupy):
    table = cupy.ones(4)
    f = fg.jit(lambda x: x * table)
    for k in range(4):
        table = table + k
        assert_same(f(fg.to_gpu(X)).get(), X * table.get())
    assert f.compilations == 1


def test_strict_refuses_the_fallback(cupy):
    source = iter(range(9))
    with pytest.raises(fg.TraceError, match=r"test_calls.py:\d+"):
        fg.jit(lambda x: x * next(source), strict=True)(fg.to_gpu(X))
