"""Random Python programs give CPython's value and the gradient of finite differences, or a TraceError."""

import collections
import os

import numpy as np
import pytest
from python_programs import program

import flatgrad as fg
from flatgrad.ad.core import type_of
from flatgrad.ad.core.graph import stage
from flatgrad.ad.numpy.boundary import Flat, to_user
from flatgrad.ad.primitives.control.loop import INDEX
from flatgrad.ad.python.control import commits, loops

X, N = np.array([0.31, 0.67, 0.45, 0.83]), 3
DIRECTION = np.array([0.7, -0.4, 0.5, 0.3])
PROGRAMS = int(os.environ.get("FLATGRAD_PROGRAMS", 1000))


def load(seed, folder):
    path = folder / f"program_{seed}.py"
    path.write_text(program(seed))
    exec(compile(path.read_text(), path, "exec"), scope := {"__name__": path.stem})
    return scope["f"]


def slope(f):
    """The derivative along DIRECTION, or None beside a jump or a kink."""
    values = [f(X + h * DIRECTION, N) for h in (-1e-6, 0, 1e-6)]
    left, right = np.diff(values) / 1e-6
    return (left + right) / 2 if abs(left - right) < 1e-3 * (1 + abs(left)) else None


def recorded(f):
    """The graph that jit would compile, run on NumPy."""
    both = fg.value_and_grad(f)
    graph = stage(lambda x, n: Flat(both(to_user(x), to_user(n, weak=True))).values, [type_of(X), INDEX], "jit")
    with np.errstate(all="ignore"):
        return graph(X, np.int64(N))


WAYS = {
    "grad": lambda f: fg.value_and_grad(f)(X, N),
    "recorded": recorded,
    "vmap": lambda f: [r[0] for r in fg.vmap(fg.value_and_grad(f))(np.stack([X, X[::-1]]), np.array([N, 2]))],
    "jit": lambda f: fg.jit(fg.value_and_grad(f))(X, N),
}


def force_compile_once(monkeypatch):
    monkeypatch.setattr(commits, "BUDGET", 0)
    monkeypatch.setattr(loops, "FEW_ITERATIONS", 0)
    monkeypatch.setattr(loops, "LAST_ITERATIONS", 0)


def agrees(seed, way, folder):
    """False if the program is refused."""
    f = load(seed, folder)
    expected, derivative = f(X.copy(), N), slope(f)
    try:
        value, gradient = WAYS[way](f)
    except fg.TraceError:
        if way == "grad":
            raise
        return False
    np.testing.assert_allclose(value, expected, rtol=1e-8, err_msg=f"program {seed}")
    if derivative is not None:
        np.testing.assert_allclose(gradient @ DIRECTION, derivative, rtol=1e-4, atol=1e-5, err_msg=f"program {seed}")
    return True


@pytest.mark.parametrize(
    ("way", "forced", "seeds"),
    [
        ("grad", False, range(60)),
        ("recorded", False, range(60, 85)),
        ("recorded", True, range(100, 115)),
        ("vmap", False, range(140, 155)),
        ("jit", True, range(155, 163)),
    ],
)
@pytest.mark.sampled
def test_some_programs(way, forced, seeds, tmp_path, monkeypatch):
    if forced:
        force_compile_once(monkeypatch)
    assert np.mean([agrees(seed, way, tmp_path) for seed in seeds]) >= 0.6


@pytest.mark.slow
@pytest.mark.parametrize("part", range(20))
def test_many_programs(part, tmp_path, monkeypatch, record_property):
    counts = collections.Counter()
    for seed in range(1000 + part, 1000 + PROGRAMS, 20):
        counts["grad"] += agrees(seed, "grad", tmp_path)
        counts["recorded"] += agrees(seed, "jit" if seed % 11 == 0 else "recorded", tmp_path)
        with monkeypatch.context() as patch:
            force_compile_once(patch)
            counts["forced"] += agrees(seed, "jit" if seed % 11 == 1 else "recorded", tmp_path)
    record_property("agreeing", dict(counts))
    assert min(counts.values()) >= 0.6 * counts["grad"]
