"""Random Python programs give CPython's value under jit, and the gradient of finite differences or a TraceError."""

import collections
import os
import warnings

import numpy as np
import pytest
import python_programs
import wide_programs
from as_written import loaded
from ways import compile_every_loop

import flatgrad as fg
from flatgrad.ad.compiler.cpu.runtime import toolchain

DIRECTION = np.array([0.7, -0.4, 0.5, 0.3])
PROGRAMS = int(os.environ.get("FLATGRAD_PROGRAMS", 1000))
KINDS = {"arithmetic": python_programs, "wide": wide_programs}
pytestmark = pytest.mark.filterwarnings("ignore:flatgrad found no C compiler")


def inputs(seed):
    rng = np.random.default_rng(seed)
    return [(rng.uniform(0.05, 0.95, 4), int(rng.integers(6))) for _ in range(3)]


def check_gradient(both, f, x, n):
    value, gradient = both(x.copy(), n)
    values = [f(x + h * DIRECTION, n) for h in (-1e-6, 0, 1e-6)]
    np.testing.assert_allclose(value, values[1], rtol=1e-8)
    left, right = np.diff(values) / 1e-6
    finer = (f(x + 1e-7 * DIRECTION, n) - f(x - 1e-7 * DIRECTION, n)) / 2e-7
    if np.ptp([left, right, finer]) < 1e-3 * (1 + abs(left)):  # else there is a jump, a kink or a finer ripple
        np.testing.assert_allclose(gradient @ DIRECTION, (left + right) / 2, rtol=1e-4, atol=1e-5 + 1e-7 * abs(value))


def outcome(f, calls):
    """Check every transform, and say whether jit fell back and whether grad refused."""
    jitted = fg.jit(f)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fg.FallbackWarning)
        for x, n in calls:
            np.testing.assert_allclose(jitted(x.copy(), n), f(x.copy(), n), rtol=1e-8)
        counts = collections.Counter(programs=1, fallen=fg.FallbackWarning in [said.category for said in caught])
        try:
            check_gradient(fg.value_and_grad(f), f, *calls[0])
        except fg.TraceError:
            return counts + collections.Counter(refused=1)
        check_gradient(fg.jit(fg.value_and_grad(f)), f, *calls[0])
    return counts


def run(kind, seed, folder, monkeypatch):
    """One in three has every loop compiled once. One in eight goes through C, and the others' graphs run on NumPy."""
    with monkeypatch.context() as patch:
        if seed % 3 == 0:
            compile_every_loop(patch)
        if seed % 8:
            patch.setattr(toolchain, "find_compiler", lambda: None)
        try:
            return outcome(loaded(KINDS[kind].program(seed), folder / f"program_{seed}.py").f, inputs(seed))
        except BaseException as error:
            error.add_note(f"in program {seed}")
            raise


@pytest.mark.sampled
@pytest.mark.parametrize("first", range(0, 40, 10))
def test_programs_of_arithmetic_all_compile(first, tmp_path, monkeypatch):
    for seed in range(first, first + 10):
        assert +run("arithmetic", seed, tmp_path, monkeypatch) == {"programs": 1}


@pytest.mark.sampled
@pytest.mark.parametrize("first", range(0, 80, 20))
def test_most_wide_programs_compile(first, tmp_path, monkeypatch):
    counts = sum((run("wide", seed, tmp_path, monkeypatch) for seed in range(first, first + 20)), collections.Counter())
    assert counts["fallen"] <= 10


@pytest.mark.parametrize("seed", range(140, 150))
def test_programs_in_a_batch(seed, tmp_path):
    f = loaded(python_programs.program(seed), tmp_path / "program.py").f
    xs, ns = map(np.array, zip(*inputs(seed), strict=True))
    with warnings.catch_warnings(action="ignore", category=fg.FallbackWarning):
        values, gradients = fg.vmap(fg.value_and_grad(f))(xs, ns)
    for value, gradient, x, n in zip(values, gradients, xs, ns, strict=True):
        check_gradient(lambda *_, found=(value, gradient): found, f, x, n)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(20))
def test_many_programs(part, tmp_path, monkeypatch, record_property):
    """Four in five are wide ones. ``--junitxml`` keeps the counts."""
    kind, counts = "wide" if part % 5 else "arithmetic", collections.Counter()
    for seed in range(1000 + part * PROGRAMS // 20, 1000 + (part + 1) * PROGRAMS // 20):
        counts += run(kind, seed, tmp_path, monkeypatch)
    record_property(kind, dict(counts))
    assert counts["fallen"] <= 0.4 * counts["programs"]
