"""Random NumPy and Python programs give on the GPU what they give uncompiled on the host."""

import os
import random
import traceback

import loop_programs
import numpy as np
import pytest
from as_written import loaded
from oracles import copied
from python_programs import program

import flatgrad as fg

from ..ad.compiler.programs import random_program
from ..ad.compiler.strided_programs import strided_program
from ..ad.compiler.test_random_programs import SEED, Trial, assert_close

X, N = np.array([0.31, 0.67, 0.45, 0.83]), 3
PER_MODULE = 5
PARTS = [
    pytest.param(part, marks=[pytest.mark.slow] * bool(part))
    for part in range(max(int(os.environ.get("FLATGRAD_PROGRAMS", "500")) // 10 // PER_MODULE, 1))
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", PARTS)
def test_numpy_programs(cupy, part):
    rng = random.Random(f"{SEED} gpu {part}")
    trials = [Trial(rng.choice([random_program, strided_program])(rng), None) for _ in range(PER_MODULE)]
    together = fg.jit(lambda arguments: [trial.reverse(*args) for trial, args in zip(trials, arguments, strict=True)])
    for trial, found in zip(trials, fg.to_cpu(together(fg.to_gpu([t.args for t in trials]))), strict=True):
        expected = trial.expected, trial.reverse(*copied(trial.args))[1]
        assert_close(found, expected, trial.tolerance, str(trial.program))


@pytest.mark.sampled
@pytest.mark.parametrize("part", PARTS)
def test_python_programs(cupy, part, tmp_path):
    """A program that jit refuses on the host is skipped."""
    accepted = 0
    for seed in range(part * PER_MODULE, (part + 1) * PER_MODULE):
        f = loaded(program(seed), tmp_path / f"program_{seed}.py").f
        both = fg.jit(fg.value_and_grad(f))
        try:
            value, gradient = fg.to_cpu(both(fg.to_gpu(X), N))
        except fg.TraceError:
            with pytest.raises(fg.TraceError):
                both(X, N)
            continue
        accepted += 1
        np.testing.assert_allclose(value, f(X.copy(), N), rtol=1e-8, err_msg=f"program {seed}")
        np.testing.assert_allclose(gradient, fg.grad(f)(X, N), rtol=1e-7, atol=1e-9, err_msg=f"program {seed}")
    assert accepted


@pytest.mark.sampled
@pytest.mark.parametrize("part", PARTS)
def test_loops_that_are_and_are_not_independent(cupy, part, tmp_path):
    for seed in range(3 * part, 3 * part + 3):
        source, args = loop_programs.program(seed)
        both = fg.jit(fg.value_and_grad(loaded(source, tmp_path / f"loops_{seed}.py").f, (0, 1)), strict=True)
        assert_close(fg.to_cpu(both(*fg.to_gpu(args))), both(*args), 1e-8, source)


def test_independent_iterations_run_on_the_grid(cupy):
    def f(x):
        out = np.zeros(len(x), like=x)
        for i in range(len(x)):
            while out[i] < x[i]:
                out[i] += 0.25
        return out

    x, jitted = np.linspace(0, 3, 5000), fg.jit(f)
    np.testing.assert_allclose(fg.to_cpu(jitted(fg.to_gpu(x))), np.ceil(4 * x) / 4)
    assert "iterations in parallel" in str(jitted.explain(fg.to_gpu(x)))


@pytest.mark.slow
@pytest.mark.parametrize("part", range(len(PARTS)))
def test_python_programs_that_are_written_for_cupy(cupy, part, tmp_path):
    class Both:
        random = np.random

        def __getattr__(self, name):
            return getattr(cupy, name)

    for seed in range(part * PER_MODULE, (part + 1) * PER_MODULE):
        f = loaded(program(seed), tmp_path / f"program_{seed}.py").f
        expected = np.append(*fg.value_and_grad(f)(X, N))
        f.__globals__.update(np=Both(), TABLE=fg.to_gpu(f.__globals__["TABLE"]))
        try:
            found = fg.to_cpu(fg.value_and_grad(f)(fg.to_gpu(X), N))
        except TypeError as error:
            # CuPy's own array takes no list of numbers and device scalars, so this is no program for CuPy.
            if "cupy._core.core._array_default" not in [own.name for own in traceback.extract_tb(error.__traceback__)]:
                raise
            continue
        np.testing.assert_allclose(np.append(*found), expected, rtol=1e-7, atol=1e-9, err_msg=f"program {seed}")
