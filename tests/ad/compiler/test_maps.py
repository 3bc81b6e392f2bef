"""Members in the lanes of a vector, and rows block by block, give what each gives alone."""

import os

import numpy as np
import pytest
from python_programs import program

import flatgrad as fg
from flatgrad import ode
from flatgrad.ad.compiler.graph.simd import groups

from .inspecting import graph_of, maps, on_numpy

RNG = np.random.default_rng(0)
STARTS, WEIGHTS = RNG.uniform(0.1, 1, (75, 3)), RNG.normal(size=(3, 3)) / 2
PROGRAMS = int(os.environ.get("FLATGRAD_PROGRAMS", 500))


def growing(x, w):
    while np.sum(x) < 9:
        x = 1.2 * x + 0.1 * np.tanh(w @ x) ** 2
    return np.sum(np.sin(x))


def guarded(x, w):
    """The side that is not taken gives NaN."""
    y = np.sqrt(x - 0.1) @ w if x[0] > 0.5 else np.log(0.5 - x[0]) * x
    return np.sum(y * y) if np.isfinite(y).all() else w[0, 0]


def recording(x, w):
    trail, i = np.zeros((40, 3)), 0
    while x[1] < 3 and i < 40:
        if x[0] > 1:
            trail[i] = x @ w
        else:
            trail[39 - i] += x
            for _ in range(int(4 * x[2]) % 3):
                x = x + 0.01 * np.cos(x) * w[i % 3]
        x, i = 1.15 * x, i + 1
    return np.sum(np.sin(trail) * np.arange(40)[:, None]) + trail[i // 2, 1]


def looking_up(x, w):
    total, position = 0.0, x[0]
    while position < 2.9:
        total += w[int(position), int(3 * x[1]) % 3] * position
        position += 0.2 + x[2] / 5
    return total


def solving(x, w):
    while x[0] < 2:
        x = x + np.abs(np.linalg.solve(w + 3 * np.eye(3) * (1 + x[0]), x + 1))
    return np.sum(x**2)


def decaying(x, w):
    solution = ode.solve(lambda t, u, p: np.sin(p[0] * u * t) - u, 4 * x, (0, 3), w, saveat=[1.0, 2.5], rtol=1e-6)
    return np.sum(solution.u**2)


@pytest.mark.parametrize(
    "f", [growing, guarded, recording, looking_up, solving, pytest.param(decaying, marks=pytest.mark.slow)]
)
@pytest.mark.sampled
def test_members_in_lanes(f):
    def loss(xs, w):
        return np.sum(fg.vmap(f, in_axes=(0, None))(xs, w) * np.arange(len(xs)))

    both, alone = fg.value_and_grad(loss, argnums=(0, 1)), fg.jit(fg.value_and_grad(f, argnums=(0, 1)))
    assert max(maps(graph_of(both, STARTS, WEIGHTS))) <= 32  # groups of lanes, not 75 elements
    each = [fg.tree.map(lambda a, k=k: k * a, alone(x, WEIGHTS)) for k, x in enumerate(STARTS)]
    value, (by_starts, by_weights) = fg.jit(both)(STARTS, WEIGHTS)
    np.testing.assert_allclose(value, sum(v for v, _ in each), rtol=1e-9)
    np.testing.assert_allclose(by_starts, [g[0] for _, g in each], rtol=1e-7, atol=1e-9)
    np.testing.assert_allclose(by_weights, sum(g[1] for _, g in each), rtol=1e-7)


def test_second_derivatives_through_lanes():
    def loss(w):
        return np.sum(fg.vmap(lambda x: growing(x, w) if x[0] > 0.4 else x[1] * w[0, 0] ** 3)(STARTS))

    along = fg.grad(lambda w: np.sum(fg.grad(loss)(w) * WEIGHTS))
    slope = fg.jit(fg.grad(loss))
    expected = (slope(WEIGHTS * (1 + 1e-7)) - slope(WEIGHTS * (1 - 1e-7))) / 2e-7
    np.testing.assert_allclose(on_numpy(along, WEIGHTS)[0], expected, rtol=1e-5)


@pytest.mark.parametrize("member", [0, 41, 74])
def test_a_failure_names_its_member_and_idle_lanes_do_not_fail(member):
    def walk(n):
        total = 0.0
        for i in range(n):
            total += WEIGHTS.ravel()[i]
        return total

    lengths, walks = np.arange(75) % 10, fg.jit(fg.vmap(walk))
    np.testing.assert_allclose(walks(lengths), [walk(n) for n in lengths])
    lengths[member] = 10
    with pytest.raises(IndexError, match=f"batch element {member}"):
        walks(lengths)


@pytest.mark.parametrize("members", [40, 1000])
def test_the_gradient_of_a_shared_table_is_not_kept_for_each_member(members):
    table, starts = RNG.normal(size=50_000), RNG.integers(1, 50_000, members)

    def loss(table, starts):
        def path(i):
            total = 0.0
            while i > 0:
                total, i = total + table[i] ** 2, i // 3
            return total

        return np.sum(fg.vmap(path)(starts))

    expected, i = np.zeros_like(table), starts
    while i.any():
        np.add.at(expected, i, 2 * table[i] * (i > 0))
        i = i // 3
    np.testing.assert_allclose(fg.jit(fg.grad(loss))(table, starts), expected)
    sizes = [np.prod(var.shape) for node in graph_of(fg.grad(loss), table, starts).walk() for var in node.outputs]
    assert max(sizes) <= 6 * table.size


def in_lanes_agrees(seed, folder):
    """Whether this random program ran in lanes."""
    (path := folder / f"program_{seed}.py").write_text(program(seed))
    exec(compile(path.read_text(), path, "exec"), scope := {"__name__": path.stem})
    both, rng = fg.value_and_grad(scope["f"]), np.random.default_rng(seed)
    xs, ns, shift = rng.uniform(0.2, 0.9, (5, 4)), np.array([3, 1, 2, 4, 0]), np.zeros(4)

    def loss(xs, shift, ns):
        return np.sum(fg.vmap(lambda x, n: scope["f"](x + shift, n))(xs, ns))

    together = fg.value_and_grad(loss, argnums=(0, 1))
    try:
        values, slopes = zip(*(both(x, int(n)) for x, n in zip(xs, ns, strict=True)), strict=True)
        sizes = maps(graph_of(together, xs, shift, ns))
    except (fg.TraceError, IndexError, ValueError, ZeroDivisionError):  # the programs are made for another n
        return False
    try:
        results = on_numpy(together, xs, shift, ns)
    except fg.TraceError:  # a refusal that waits until its branch is taken
        return False
    for found, expected in zip(results, [sum(values), slopes, sum(slopes)], strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-9, err_msg=f"program {seed}")
    return 3 in sizes


def test_some_random_programs_in_lanes(tmp_path, monkeypatch):
    monkeypatch.setattr(groups, "_WIDTH", 2)
    monkeypatch.setattr(groups, "_NARROWEST", 2)
    assert sum(in_lanes_agrees(seed, tmp_path) for seed in range(8)) >= 2


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_many_random_programs_in_lanes(part, tmp_path, monkeypatch):
    monkeypatch.setattr(groups, "_WIDTH", 2)
    monkeypatch.setattr(groups, "_NARROWEST", 2)
    assert np.mean([in_lanes_agrees(seed, tmp_path) for seed in range(100 + part, 100 + PROGRAMS, 4)]) >= 0.2


def _summed(ys):
    return np.sum((ys - 0.3) ** 2 * np.arange(len(ys)))


def _normalised(ys):
    return np.sum(np.sin(ys / np.mean(ys)))


@pytest.mark.parametrize(("loss", "count", "size"), [(_summed, 1, 19), (_summed, 1, 75), (_normalised, 2, 40)])
def test_a_map_is_fused_with_its_adjoint_if_no_element_needs_another(loss, count, size):
    def batched(xs, w):
        return loss(fg.vmap(growing, in_axes=(0, None))(xs, w))

    def looped(xs, w):
        return loss(np.stack([growing(x, w) for x in xs]))

    both = fg.value_and_grad(batched, argnums=(0, 1))
    assert len(maps(graph_of(both, STARTS[:size], WEIGHTS))) == count
    found, expected = (f(STARTS[:size], WEIGHTS) for f in (fg.jit(both), fg.value_and_grad(looped, (0, 1))))
    fg.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-12), found, expected)


@pytest.mark.parametrize("counts", [False, True])
def test_fusion_takes_no_outer_product_into_a_map(counts):
    def loss(w, xs, edges):
        ys = fg.vmap(growing, in_axes=(0, None))(xs, w)
        return np.sum(ys**2), (ys[:, None] < edges).sum(0) if counts else np.abs(
            ys[:, None] - (xs[:, :1] + edges)
        ).sum()

    xs, edges = np.resize(STARTS, (2000, 3)), np.linspace(-3, 3, 2000)
    assert fg.jit(fg.grad(loss, has_aux=True)).explain(WEIGHTS, xs, edges).memory < 2000**2


def test_lanes_select_no_long_array_on_each_iteration():
    def f(x, n):
        y, s = x, 0.0
        for i in range(1, n):
            s = np.sin(s + y[i])
            if s > 2:
                y = np.zeros_like(x)
        return s

    graph = graph_of(fg.vmap(f), np.ones((64, 2000)), np.arange(64) + 1000)
    assert all(np.prod(node.outputs[0].shape) < 2000 for node in graph.walk() if node.primitive.name == "where")
