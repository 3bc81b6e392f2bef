"""No one C compiler is trusted: random programs agree with NumPy however they are built.

FLATGRAD_PROGRAMS sets how many are drawn and FLATGRAD_SEED which. Many go into one library, which keeps it cheap.
"""

import os
import random
import warnings
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from oracles import copied

import flatgrad as fg

from .programs import random_program
from .strided_programs import strided_program
from .test_random_programs import SEED, Trial, assert_close

COUNT, PER_LIBRARY = int(os.environ.get("FLATGRAD_PROGRAMS", "40")), 20


def disagreements(programs, builds, monkeypatch):
    """Every fourth program is differentiated too."""
    trials = [Trial(program, None) for program in programs]
    functions = [trial.traced if i % 4 else trial.reverse for i, trial in enumerate(trials)]
    expected = [t.expected if i % 4 else (t.expected, t.reverse(*copied(t.args))[1]) for i, t in enumerate(trials)]
    for build in builds:
        with monkeypatch.context() as patch:
            for name, value in build.items():
                patch.setenv(name, value)
            together = fg.jit(lambda arguments: [f(*args) for f, args in zip(functions, arguments, strict=True)])
            found = together([copied(trial.args) for trial in trials])  # a program may write to its arguments
        for trial, results, right in zip(trials, found, expected, strict=True):
            try:
                assert_close(results, right, trial.tolerance, f"built with {build}")
            except AssertionError as error:
                yield f"{trial.program}\n# {str(error)[:700]}"


def check(generators, builds, seed, monkeypatch):
    rng = random.Random(f"{SEED} {seed}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        programs = [rng.choice(generators)(rng) for _ in range(PER_LIBRARY)]
        if failures := list(disagreements(programs, builds, monkeypatch)):
            pytest.fail("\n\n".join(failures), pytrace=False)


def test_strided_programs(monkeypatch):
    check([strided_program], [{}], "strided", monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("library", range(-(-COUNT // PER_LIBRARY)))
def test_three_builds(library, monkeypatch):
    zig = Path(pytest.importorskip("ziglang").__file__).with_name("zig")
    builds = [{}, {"FLATGRAD_CFLAGS": "-O0"}, {"CC": f"{zig} cc"}]
    check([strided_program, strided_program, random_program], builds, library, monkeypatch)


def test_a_small_array_with_its_own_transpose():
    def f(x):
        return [(y, y.sum()) for axes in permutations(range(x.ndim)) for y in [x * x.transpose(axes)]]

    def both_ways(arrays):
        return [f(x) for x in arrays], [x + x.T for x in arrays], [x * x.T for x in arrays]

    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in [(3, 3), (4, 4), (5, 5), (2, 2, 2), (3, 3, 3), (2, 2, 2, 2)]]
    assert_close(fg.jit(both_ways)(arrays), both_ways(arrays), 1e-13, "")
    for x in arrays[:3]:
        assert_close(fg.jit(lambda x: x * x.T)(x), x * x.T, 1e-13, "")
