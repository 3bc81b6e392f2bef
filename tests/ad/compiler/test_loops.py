"""Plain loops in parallel, split, by diagonals and with checkpoints. The oracles are Python and plain grad."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest
from as_written import loaded
from loop_programs import program

import flatgrad as fg
from flatgrad import ode
from flatgrad.ad.compiler.cpu.runtime import toolchain
from flatgrad.ad.compiler.kernels.program import Kernel, LoopStep, walk
from flatgrad.ad.compiler.pipeline import Compiled
from flatgrad.ad.primitives.control import checkpoints

from .inspecting import graph_of, recorded

RNG = np.random.default_rng(0)
X, POINTS = RNG.uniform(0.1, 1, 100), RNG.normal(size=(70, 3))
PROGRAMS = int(os.environ.get("FLATGRAD_PROGRAMS", 400))


def agrees(f, *args):
    """It gives what ``explain`` says."""
    places = tuple(range(len(args)))
    jitted = fg.jit(fg.value_and_grad(f, places), strict=True)
    value, slopes = jitted(*args)
    np.testing.assert_allclose(value, f(*args), rtol=1e-10)
    for found, expected in zip(slopes, fg.grad(f, places)(*args), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-10)
    return str(jitted.explain(*args))


def upwind(x):
    u = np.zeros((10, len(x)))
    u[0] = x - 0.5
    for t in range(9):
        for i in range(len(x)):
            if i == 0 or i == len(x) - 1:
                u[t + 1, i] = 0.0
            elif u[t, i] > 0:
                u[t + 1, i] = u[t, i] - 0.1 * math.sqrt(u[t, i]) * (u[t, i] - u[t, i - 1])
            else:
                u[t + 1, i] = u[t, i] - 0.1 * u[t, i] * (u[t, i + 1] - u[t, i])
    return np.sum(u**2)


def forces(x):
    total = np.zeros_like(x)
    for i in range(len(x)):
        for j in range(i):
            d = x[j] - x[i]
            if d @ d < 4:
                total[i] += d * np.exp(-(np.linalg.norm(d) ** 1.5)) * np.sin(d)
    return np.sum(total**2)


def red_and_black(x):
    x = x.copy()
    for i in range(1, len(x) - 1, 2):
        x[i] = np.sin(x[i - 1]) * x[i + 1] + x[i]
    return x @ x


def appending(x):
    kept, last = [], 0.0
    for value in x:
        last = np.exp(value)
        kept.append(last * np.sin(value))
    return np.sum(np.array(kept) ** 2) + last


def filtering(x):
    level, total = 1.0, 0.0
    for value in x:
        level = 0.9 * level + math.exp(-value)
        total += math.log(level)
    return total


def warping(x):
    table = np.full((31, 21), 3.0)
    for i in range(1, 31):
        for j in range(1, 21):
            near = math.exp(-table[i - 1, j]) + math.exp(-table[i, j - 1]) + math.exp(-table[i - 1, j - 1])
            table[i, j] = (x[i] - x[50 + j]) ** 2 - math.log(near)
    return np.sum(table**2)


def cumulative(x):
    x = x.copy()
    for i in range(1, len(x)):
        x[i] = x[i] + 0.5 * x[i - 1]
    return x @ x


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("f", "x", "said"),
    [
        (upwind, X, "iterations in parallel"),
        (forces, POINTS, "iterations in parallel"),
        (red_and_black, X, "iterations in parallel"),
        (appending, X, "iterations in parallel"),
        (filtering, X, "but some of its work at once"),
        (warping, X, "by diagonals"),
        (cumulative, X, f"in turn, as test_loops.py:{cumulative.__code__.co_firstlineno + 3} needs the iteration"),
    ],
)
def test_what_becomes_of_a_loop(f, x, said):
    assert said in agrees(f, x)


@pytest.mark.parametrize("shape", [(139, 150), (171, 133)])
def test_a_wavefront_in_strips(shape):
    def f(x, y):
        table = np.sin(np.add.outer(x, y))
        for i in range(2, len(x)):
            for j in range(1, len(y)):
                near = math.exp(-table[i - 2, j]) + math.exp(-table[i, j - 1]) + math.exp(-table[i - 1, j - 1])
                table[i, j] = 0.5 * (x[i] * y[j] + table[i, j] - math.log(near))
        return np.sum(table**2)

    (x, y), (u, v) = ([RNG.normal(size=n) for n in shape] for _ in range(2))
    jitted = fg.jit(fg.value_and_grad(f, (0, 1)), strict=True)
    value, (dx, dy) = jitted(x, y)
    assert "by diagonals" in str(jitted.explain(x, y))
    np.testing.assert_allclose(value, f(x, y), rtol=1e-11)
    slope = (f(x + 1e-6 * u, y + 1e-6 * v) - f(x - 1e-6 * u, y - 1e-6 * v)) / 2e-6
    np.testing.assert_allclose(dx @ u + dy @ v, slope, rtol=1e-6)


@pytest.mark.sampled
@pytest.mark.parametrize("f", [upwind, filtering, warping])
def test_other_transforms_of_such_loops(f):
    batch, direction, slope = np.stack([X, X[::-1]]), np.cos(X), fg.jit(fg.grad(f))
    np.testing.assert_allclose(fg.jit(fg.vmap(f))(batch), list(map(f, batch)), rtol=1e-10)
    second = fg.jit(lambda x: fg.jvp(fg.grad(f), (x,), (direction,))[1])(X)
    np.testing.assert_allclose(second, (slope(X + 1e-7 * direction) - slope(X - 1e-7 * direction)) / 2e-7, 1e-5, 1e-5)


def test_the_jacobian_of_a_map():
    def f(x):
        return forces(x) * x[0]

    np.testing.assert_allclose(fg.jit(fg.jacobian(f))(POINTS), fg.jacobian(f)(POINTS), rtol=1e-8, atol=1e-10)


def test_a_loop_raises_the_error_of_its_first_iteration():
    def f(x, places):
        total = 0.0
        for i in range(len(x)):
            total += math.log(x[i]) * x[places[i]]
        return total

    jitted, places, x = fg.jit(f, strict=True), np.arange(100), X.copy()
    assert jitted(x, places) == pytest.approx(f(x, places)) and "in parallel" in str(jitted.explain(x, places))
    x[70], places[3] = -1, 555
    with pytest.raises(IndexError, match="555"):
        jitted(x, places)
    x[1] = -1
    with pytest.raises(ValueError, match=r"domain|positive"):
        jitted(x, places)


def test_a_later_iteration_that_never_ends_does_not_hide_an_error():
    def f(x):
        out = np.zeros(len(x))
        for i in range(len(x)):
            left, steps = x[i], 0
            while left != 0:
                left, steps = left - 1, steps + 1
            assert steps < 10, "too far"
            out[i] = steps
        return out

    jitted, x = fg.jit(f, strict=True), np.full(400, 5.0)
    assert jitted(x) == pytest.approx(x) and "in parallel" in str(jitted.explain(x))
    x[3], x[5] = 50, np.nan
    with pytest.raises(AssertionError, match="too far"):
        jitted(x)


def test_a_branch_that_never_ends_does_not_hide_an_earlier_error():
    def f(x, left):
        out = np.zeros(len(x))
        for i in range(len(x)):
            total, own = x[i], left
            if total < 0:
                while own > 0:
                    own, total = own - 1, total / 2 + 1
            assert x[i] != 50
            out[i] = total
        return out

    x = np.full(400, 5.0)
    x[3], x[5] = 50, -1
    with pytest.raises(AssertionError):
        fg.jit(f, strict=True)(x, np.float64(np.inf))


def test_a_loop_that_fails_leaves_the_writes_that_python_makes():
    def f(x, out):
        for i in range(len(x)):
            out[i] = math.sqrt(x[i])

    x, outs = np.where(np.arange(100) == 40, -1, X), np.zeros((2, 100))
    for run, out in zip((f, fg.jit(f)), outs, strict=True):
        with pytest.raises(ValueError, match=r"domain|nonnegative"):
            run(x, out)
    np.testing.assert_allclose(outs[1], outs[0])


def eliminate(a):
    a = a.copy()
    for k in range(len(a)):
        for i in range(k + 1, len(a)):
            factor = a[i, k] / a[k, k]
            for j in range(k + 1, len(a)):
                a[i, j] -= factor * a[k, j]
    return np.sum(np.log(np.diag(a)))


def test_a_row_that_is_never_overwritten_is_not_saved_element_by_element():
    a = np.eye(60) * 9 + RNG.uniform(0, 0.1, (60, 60))
    slope = fg.jit(fg.grad(eliminate))
    np.testing.assert_allclose(slope(a), np.linalg.inv(a).T, atol=1e-12)
    assert slope.explain(a).memory < 10 * a.nbytes


def steps_of(f, *args):
    return fg.jit(f)._entry(args, {})[1].variant.compiled.program.body.steps


def run(seed, folder, monkeypatch):
    """One in three goes through C, and the others' graphs run on NumPy."""
    source, args = program(seed)
    f = loaded(source, folder / f"loops_{seed}.py").f
    with monkeypatch.context() as patch:
        if seed % 3:
            patch.setattr(toolchain, "find_compiler", lambda: None)
        value, slopes = fg.jit(fg.value_and_grad(f, (0, 1)), strict=True)(*args)
    np.testing.assert_allclose(value, f(*args), rtol=1e-9, err_msg=source)
    steps = [np.random.default_rng(seed).normal(size=x.shape) for x in args]
    ends = [f(*(x + h * step for x, step in zip(args, steps, strict=True))) for h in (-1e-7, 0, 1e-7)]
    left, right = np.diff(ends) / 1e-7
    if abs(left - right) < 1e-4 * (1 + abs(left)):  # else there is a jump, or rounding
        found = sum(map(np.vdot, slopes, steps))
        np.testing.assert_allclose(found, (left + right) / 2, rtol=1e-4, atol=1e-4, err_msg=source)


@pytest.mark.sampled
@pytest.mark.filterwarnings("ignore:flatgrad found no C compiler")
@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(k, marks=pytest.mark.slow) for k in range(12, PROGRAMS))])
def test_random_loops(seed, tmp_path, monkeypatch):
    run(seed, tmp_path, monkeypatch)


ON_THREADS = """
import hashlib, pathlib, sys
import flatgrad as fg
from as_written import loaded
from loop_programs import program
for seed in map(int, sys.argv[2:]):
    source, args = program(seed, 2000)
    both = fg.jit(fg.value_and_grad(loaded(source, pathlib.Path(sys.argv[1], f"loops_{seed}.py")).f, (0, 1)))
    bits = b"".join(leaf.tobytes() for leaf in fg.tree.leaves(both(*args)))
    print(hashlib.sha256(bits).hexdigest(), "threads" in str(both.explain(*args)))
"""


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, PROGRAMS // 4, 20))
def test_the_number_of_threads_changes_no_bit(first, tmp_path):
    def printed(threads):
        settings = {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-c", ON_THREADS, tmp_path, *map(str, range(first, first + 20))]
        return subprocess.check_output(command, env=os.environ | settings, text=True, timeout=1000)

    assert printed(1) == printed(2) == (found := printed(7)) and "True" in found


@pytest.mark.sampled
@pytest.mark.parametrize("first", [100, *(pytest.param(k, marks=pytest.mark.slow) for k in range(110, 200, 10))])
def test_no_iteration_goes_through_a_whole_array(first, tmp_path):
    """So the work of a gradient grows linearly, whatever the nest of branches, exits and writes."""
    for seed in range(first, first + 10):
        source, args = program(seed, 3000)
        if "for _ in" not in source:
            f = loaded(source, tmp_path / f"long_{seed}.py").f
            loops = [step for step in walk(steps_of(fg.grad(f, (0, 1)), *args)) if isinstance(step, LoopStep)]
            long = [loop for loop in loops if (loop.most or math.inf) >= 1400]
            sizes = [step.size for loop in long for step in walk(loop.body.steps) if isinstance(step, Kernel)]
            assert max(sizes, default=0) < 1400, source


def test_explain_reports_a_copy_on_each_iteration():
    def f(x):
        total = 0.0
        for i in range(1, len(x)):
            y = x.copy()
            y[i] = total
            total = total + y[i - 1] * y[int(x[i])]
        return total

    assert "copies 8 kB on each iteration" in str(fg.jit(f).explain(np.ones(1000)))
    assert "copies" not in str(fg.jit(fg.grad(cumulative)).explain(np.ones(1000)))


def counted(a, n):
    u = np.linspace(0, 1, 50)
    for _ in range(2000):
        u = u + 1e-3 * a * np.sin(u)
    return u.sum()


def until(a, n):
    u, t = np.linspace(0, 1, 50), 0
    while t < n and u[-1] < 9:
        u, t = u + 1e-3 * a * np.sin(u), t + 1
    return u.sum()


def solved(a, n):
    return ode.solve(lambda t, u, a: a * np.sin(u + 9 * t), np.linspace(0, 1, 50), (0.0, n / 100), a).u.sum()


@pytest.mark.sampled
@pytest.mark.parametrize(("f", "traces"), [(counted, 1), (until, 2), (solved, 2)])
def test_a_loop_that_would_save_too_much_checkpoints_itself(f, traces, monkeypatch):
    expected = [fg.jit(fg.grad(f))(0.7, n) for n in (20, 2000)]
    monkeypatch.setenv("FLATGRAD_MEMORY_LIMIT", "700000")
    with pytest.raises(MemoryError):
        fg.jit(fg.grad(f))(0.7, 2000)
    monkeypatch.setattr(checkpoints, "BUDGET", 200_000)
    slope = fg.jit(fg.grad(f), strict=True)
    np.testing.assert_allclose([slope(0.7, n) for n in (20, 2000)], expected, rtol=1e-10)
    assert slope.compilations == traces


def test_cheap_iterations_run_again_where_they_would_save_much(monkeypatch):
    pairs = RNG.integers(70, size=(2, 500))

    def f(x):
        for _ in range(30):
            d = x[pairs[0]] - x[pairs[1]]
            x = x.copy()
            np.add.at(x, pairs[0], 0.01 * d / (1 + np.sum(d * d, axis=1))[:, None])
        return np.sum(x**2)

    before = fg.jit(fg.grad(f)).explain(POINTS).memory
    monkeypatch.setattr(checkpoints, "_CACHE", 0)
    agrees(f, POINTS)
    assert fg.jit(fg.grad(f)).explain(POINTS).memory < before / 3


def test_a_nest_of_short_loops_has_one_budget(tmp_path):
    lines = ["import numpy as np", "def f(a):", " s = 0.1"]
    for depth in range(1, 5):
        inside = " " * (depth + 1)
        lines += [f"{inside[1:]}for i in range(4):", f"{inside}s += np.sin(a * s + i)", f"{inside}if s > 1e9: break"]
    f = loaded("\n".join([*lines, " return s"]), tmp_path / "nest.py").f
    assert sum(1 for _ in graph_of(fg.grad(f), 1.0).walk()) < 3000


def test_short_axes_become_columns():
    def f(x):
        return np.sum(np.cross(x, x[:, ::-1] ** 2) * x / np.linalg.norm(x, axis=1, keepdims=True), axis=1)

    np.testing.assert_allclose(fg.jit(f)(POINTS), f(POINTS), atol=1e-13)
    assert not any(op.kind == "reduce" for step in steps_of(f, POINTS) for op in getattr(step, "ops", ()))


def test_a_table_prints_in_turn(capsys):
    def f(x):
        table = np.ones((20, 20))
        for i in range(1, 20):
            for j in range(1, 20):
                table[i, j] = np.exp(-table[i - 1, j]) + np.sin(table[i, j - 1]) * np.cos(x[i]) * np.tanh(x[j])
                print(i, j)
        return table

    f(X)
    expected = capsys.readouterr().out
    fg.jit(f)(X)
    assert capsys.readouterr().out == expected


def test_a_recurrence_does_not_run_past_the_error_of_its_diagnostic():
    def f(x):
        level, total = 1.0, 0.0
        for value in x:
            level -= value
            if level < -20:
                raise RuntimeError
            total += math.log(level + 1)
        return total

    with pytest.raises(ValueError, match=r"domain|positive"):
        fg.jit(f)(X)


def test_a_check_on_the_recurrence_keeps_an_inner_loop_from_running_for_ever():
    def f(x):
        level, total = 0.0, 0.0
        for value in x:
            level = 0.5 * level + value
            if level < 0:
                raise ValueError("negative")
            while value < 1:
                value *= 2
            total += value
        return total

    with pytest.raises(ValueError, match="negative"):
        fg.jit(f)(np.where(np.arange(100) == 50, -9, X))


def forced(x):
    u = x
    for t in range(5000):
        u = 0.99 * u + np.sin(x * np.exp(-1e-3 * t))
    return u


def replaced(x):
    for t in range(5000):
        u = np.sin(x * t)
    return u


def edited(x):
    total = 0.0
    for i in range(len(x)):
        z = x.copy()
        z[i] += 1
        total += z[i] * z[0]
    return total


@pytest.mark.parametrize("f", [forced, replaced, edited])
def test_no_large_array_is_kept_for_every_iteration(f):
    x = np.linspace(0, 1, 4000)
    assert fg.jit(f).explain(x).memory < 100 * x.nbytes


def nearest(x):
    total = 0.0
    for point in x[:40]:
        best, offset = 0.5 * x[0, 0] ** 2, x[1]
        for other in x[40:]:
            if other[0] > -1:
                d = np.exp(other - point)
                if d @ d < best:
                    best, offset = d @ d, np.sin(d)
        total += best * np.sum(offset)
    return total


def first_above(x):
    found = x[0, 0]
    for k in range(len(x)):
        if x[k, 1] > 1.5:
            found = x[k, 2] * x[k - 1, 0]
            break
    return found


def latest_of_equals(x):
    best = -np.inf
    for k in range(len(x)):
        best = np.where(np.round(x[k, 0]) >= np.round(best), x[k, 0], best)
    return best


@pytest.mark.parametrize("f", [nearest, first_above, latest_of_equals])
def test_a_search_saves_nothing_for_its_iterations(f):
    agrees(f, POINTS)
    agrees(f, 0.1 * POINTS)
    steps = walk(Compiled(recorded(fg.grad(f), POINTS), [False], {}).program.body.steps)
    assert not any(isinstance(step, LoopStep) and step.ys and step.most != 40 for step in steps)


def forwards(f):
    return lambda x: fg.jvp(f, (x,), (np.cos(POINTS),))[1]


def backwards(f):
    return lambda x: np.sum(fg.grad(f)(x) * np.cos(POINTS))


def beside_its_tangent(f):
    return lambda x: fg.jvp(f, (x,), (x,))[0]


@pytest.mark.parametrize("inner", [forwards, backwards, beside_its_tangent])
@pytest.mark.parametrize("outer", [forwards, backwards])
def test_the_curvature_of_a_search(outer, inner):
    twice = outer(inner(first_above))
    assert fg.jit(twice)(POINTS) == pytest.approx(twice(POINTS), rel=1e-12) != 0


OFFSETS = np.cumsum([0, 0, 3, 41, 8, 16, 1, 23, 8])


def ragged(x, offsets):
    total, moved, last = 0.0, np.zeros(len(x)), 0.0
    for row in range(len(offsets) - 1):
        rate = 0.5 * total + 0.1
        total = 0.9 * rate
        for j in range(offsets[row], offsets[row + 1]):
            last = math.exp(-rate * x[j]) if x[j] > 0.3 else math.sqrt(x[j - 1])
            total += 0.01 * last
            moved[j] += math.sin(last)
    return total + last + np.sum(moved**2)


def test_a_loop_of_unknown_length_runs_a_vector_at_a_time():
    jitted = fg.jit(fg.value_and_grad(ragged), strict=True)
    for offsets in (OFFSETS, OFFSETS[::-1], OFFSETS // 2):
        value, slope = jitted(X, offsets)
        np.testing.assert_allclose(value, ragged(X, offsets), rtol=1e-12)
        np.testing.assert_allclose(slope, fg.grad(ragged)(X, offsets), rtol=1e-9, atol=1e-13)
    assert "a vector at a time" in str(jitted.explain(X, OFFSETS))
    with pytest.raises(IndexError, match="index 100 is out of bounds"):
        jitted(X, 2 * OFFSETS)


def kepler(e, anomalies):
    total = 0.0
    for mean in anomalies:
        angle, step = mean + e * math.sin(mean), 1.0
        while abs(step) > 1e-10:
            step = (angle - e * math.sin(angle) - mean) / (1 - e * math.cos(angle))
            angle -= step
        total += math.cos(angle)
    return total


def test_a_converged_iteration_is_no_special_point():
    anomalies, jitted = np.linspace(0.1, 6.2, 20_000), fg.jit(fg.grad(kepler))
    slope = (kepler(0.6 + 1e-5, anomalies) - kepler(0.6 - 1e-5, anomalies)) / 2e-5
    np.testing.assert_allclose(jitted(0.6, anomalies), slope, rtol=1e-8)
    assert jitted.compilations == 1


def test_an_iteration_that_starts_at_its_solution_is_one():
    def root(p):
        x = 1.0
        while abs(x**3 - p) > 1e-10:
            x -= (x**3 - p) / (3 * x**2)
        return x

    np.testing.assert_allclose(fg.jit(fg.grad(root))(1.0), 1 / 3, rtol=1e-5)


@pytest.mark.parametrize("n", [64, 300_000])
def test_all_iterations_scatter_to_one_place(n):
    def f(x, k):
        total, last, grid = np.zeros(5), np.zeros(5), np.zeros((3, 5))
        for i in range(len(x)):
            total[k] += math.sin(x[i])
            last[k] = math.cos(x[i])
        np.add.at(grid, (np.arange(3)[:, None], np.broadcast_to(k, (3, len(x)))), np.sin(x))
        return total, last, grid

    x, place = np.random.default_rng(1).uniform(0, 1, n), np.arange(5) == 3
    total, last, grid = fg.jit(f, strict=True)(x, np.array(3))
    np.testing.assert_allclose([total, *grid], [place * np.sin(x).sum()] * 4, rtol=1e-10)
    np.testing.assert_allclose(last, place * np.cos(x[-1]), rtol=1e-14)


def test_a_shortcut_in_a_loop_with_an_exit_is_seen_beside_large_numbers():
    def f(p):
        t, s = p[0], 0.0
        while s < 2.5:
            step = t + p[1] - t
            s += 1.0 if step == 0 else np.expm1(step) / step
            t += p[1]
        return s

    np.testing.assert_allclose(fg.jit(fg.grad(f))(np.array([1.7e9, 0.0])), [0, 1.5], atol=1e-4)
