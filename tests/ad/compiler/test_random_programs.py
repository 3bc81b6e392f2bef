"""Random programs give the same answers on plain NumPy, differentiated, batched and compiled.

FLATGRAD_PROGRAMS sets how many are drawn and FLATGRAD_SEED which; ``pytest -s`` prints the count.
"""

import collections
import contextlib
import copy
import os
import random
import warnings

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies
from oracles import copied, difference, inner, random_like

import flatgrad as fg
from flatgrad import tree

from .programs import PLAIN, TRACED, doubled, random_program

COUNT, SEED = int(os.environ.get("FLATGRAD_PROGRAMS", "16")), int(os.environ.get("FLATGRAD_SEED", "0"))
PER_COMPILATION, MOST_SHRUNK = 8, 5


def assert_close(found, expected, tolerance, what):
    found, expected = tree.leaves(found), tree.leaves(expected)
    assert [(a.shape, a.dtype) for a in found] == [(b.shape, b.dtype) for b in expected], what
    scale = max([1, *(np.abs(b).max(initial=0) for b in expected)])
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a * 1, b * 1, rtol=0, atol=tolerance * scale, err_msg=what)


class Trial:
    """A program, with a fixed direction for its inputs and fixed weights for its outputs."""

    def __init__(self, program, extra):
        self.program, self.args, self.extra = program, program.arguments(), extra
        self.plain, self.traced = program.function(PLAIN), program.function(TRACED)
        self.expected = self.plain(*copied(self.args))
        rng = np.random.default_rng(0)
        self.direction, self.weights = tree.map(lambda x: random_like(x, rng), (self.args, self.expected))
        single = any(x.dtype != doubled(x).dtype for x in self.args) or any(s in program.source for s in ("(f4", "(c8"))
        self.tolerance = 5e-4 if single else 1e-10

    def reverse(self, *args):
        value, pullback = fg.vjp(self.traced, *args)
        return value, pullback(self.weights)

    def everything(self, args):
        """The value and gradient, and one more transform."""
        if self.extra == "jvp":
            return self.reverse(*args), fg.jvp(self.traced, args, self.direction)
        if self.extra == "vmap":
            return self.reverse(*args), fg.vmap(self.reverse)(*map(np.stack, zip(args, self.other(args), strict=True)))
        if self.extra == "vjp":
            return self.reverse(*args), fg.vjp(lambda *own: self.reverse(*own)[1], *args)[1](self.direction)
        return self.reverse(*args), self.traced(*map(copy.copy, args))

    @staticmethod
    def other(args):
        """Another member of a batch, whose loops take one iteration less."""
        return (args[0] - 1, *args[1:])

    def check_differences(self):
        """Both modes against finite differences, in double precision. False if a kink lies too close."""
        args, (direction, weights) = self.program.arguments(True), tree.map(doubled, (self.direction, self.weights))
        plain, traced = (self.program.function(library, double=True) for library in (PLAIN, TRACED))
        near, far = (inner(weights, difference(plain, args, direction, step)) for step in (1e-6, 1e-5))
        if not np.isclose(near, far, rtol=1e-7, atol=1e-6):
            return False
        np.testing.assert_allclose(inner(fg.vjp(traced, *args)[1](weights), direction), far, 1e-6, 1e-5, err_msg="vjp")
        np.testing.assert_allclose(inner(weights, fg.jvp(traced, args, direction)[1]), far, 1e-6, 1e-5, err_msg="jvp")
        return True

    def check(self, compiled=None):
        eager = self.everything(copied(self.args))
        assert_close(eager[0][0], self.expected, self.tolerance, "the value under vjp")
        if self.extra == "vmap":
            members = tree.map(lambda *x: np.stack(x), eager[0], self.reverse(*self.other(self.args)))
            assert_close(eager[1], members, self.tolerance, "vmap")
        smooth = self.check_differences()
        compiled = compiled or fg.jit(self.everything)(self.args)
        assert_close(compiled[0][0], self.expected, self.tolerance, "the compiled value")
        assert_close(compiled, eager, self.tolerance, "the compiled derivatives")
        return smooth


def shrunk(trial, error):
    """The report on the smallest program that still fails in the same way."""
    for program in trial.program.smaller():
        try:
            smaller = Trial(program, trial.extra)
        except Exception:  # NumPy does not run it
            continue
        try:
            smaller.check()
        except Exception as found:
            if type(found) is type(error):
                return shrunk(smaller, found)
    return report(trial, error)


def report(trial, error):
    return f"{trial.program}\n# with {trial.extra}: {type(error).__name__}: {str(error)[:700]}"


def run_together(trials, tally, failures):
    results = [None] * len(trials)
    with contextlib.suppress(Exception):  # then each is compiled alone, which finds the one at fault
        together = fg.jit(lambda arguments: [t.everything(args) for t, args in zip(trials, arguments, strict=True)])
        results = together([trial.args for trial in trials])
        tally["shared compilations"] += 1
    for trial, compiled in zip(trials, results, strict=True):
        tally["programs"] += 1
        try:
            tally["compared with finite differences"] += trial.check(compiled)
        except Exception as error:
            failures.append(shrunk(trial, error) if len(failures) < MOST_SHRUNK else report(trial, error))
            print(failures[-1], flush=True)


@pytest.mark.sampled
def test_random_programs():
    tally, failures, batches = collections.Counter(), [], -(-COUNT // PER_COMPILATION)

    @hypothesis.seed(SEED)
    @hypothesis.settings(max_examples=batches, deadline=None, database=None, phases=[hypothesis.Phase.generate])
    @hypothesis.given(strategies.integers(0, 2**64))
    def batch(seed):
        rng = random.Random(f"{SEED} {seed}")
        trials = [Trial(random_program(rng), rng.choice(["jit", "jvp", "vjp", "vmap"])) for _ in range(PER_COMPILATION)]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            run_together(trials, tally, failures)

    batch()
    print(dict(tally))
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)
    assert tally["shared compilations"] * PER_COMPILATION == tally["programs"] >= COUNT
    assert tally["compared with finite differences"] > 0.8 * COUNT
