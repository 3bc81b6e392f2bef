"""Programs near the stated limits, and Ctrl-C while one is traced."""

import importlib.util
import math
import sys

import numpy as np
import pytest

import flatgrad as fg
from flatgrad.ad.core import graph, state
from flatgrad.ad.transforms import variants


def loaded(folder, source):
    (folder / "generated.py").write_text(f"import numpy as np\n{source}")
    spec = importlib.util.spec_from_file_location("generated", folder / "generated.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.f


def cases(count):
    lines = (f"    {'elif' if k else 'if'} s < {(k + 1) / count}: s = s + 1e-3 * a * {k + 1}\n" for k in range(count))
    return f"def f(a):\n  s = 0.1 * a\n  for i in range(20):\n{''.join(lines)}  return s\n"


def test_a_sum_of_300_terms(tmp_path):
    assert fg.grad(loaded(tmp_path, "def f(a): return " + " + ".join(["a"] * 300)))(1.0) == 300


@pytest.mark.filterwarnings("ignore::flatgrad.FallbackWarning")
@pytest.mark.parametrize("count", [60, 160])
def test_many_cases_leave_the_recursion_limit_as_it_was(tmp_path, count):
    f, limit = loaded(tmp_path, cases(count)), sys.getrecursionlimit()
    assert fg.jit(fg.grad(f))(1.01) == pytest.approx(f(1.01) / 1.01)
    assert sys.getrecursionlimit() == limit


@pytest.mark.sampled
def test_a_long_loop_at_the_limit_of_nesting_is_not_unrolled(tmp_path):
    f = loaded(tmp_path, cases(130).replace("range(20)", "range(2000)").replace("0.1 * a", "0.1"))
    with pytest.raises(fg.TraceError, match="limit"):
        fg.jit(f, strict=True)(1e-3)


def test_200_early_returns(tmp_path):
    f = loaded(tmp_path, "def f(a):\n" + "".join(f"  if a < {k + 1}: return a * {k}\n" for k in range(200)))
    assert fg.jit(fg.grad(f))(190.5) == 190


def test_a_nest_of_branches_is_pruned_in_linear_work(tmp_path, monkeypatch):
    def work(count):
        calls, prune = [], graph.prune
        (folder := tmp_path / str(count)).mkdir()
        with monkeypatch.context() as patch:
            patch.setattr("flatgrad.ad.primitives.control.branch.prune", lambda *a: calls.append(0) or prune(*a))
            fg.jit(fg.grad(loaded(folder, cases(count)))).source(1.0)
        return len(calls)

    assert work(40) < 2.5 * work(20)


def test_a_loop_that_would_pass_the_limit_is_given_up_early(monkeypatch):
    recorded, process = [], graph.Stage.process
    monkeypatch.setattr(graph.Stage, "process", lambda *args: recorded.append(0) or process(*args))

    def f(x):
        named = {}
        for k in range(300_000):
            named[str(k)] = x = np.sin(x) * 1.01
        return x

    with pytest.raises(fg.TraceError, match="past the limit of 500,000"):
        fg.jit(f, strict=True)(1.0)
    assert len(recorded) < 20_000


@pytest.mark.sampled
def test_ctrl_c_at_any_moment_of_a_trace_changes_nothing():
    log, counts, table = [1.0], {"n": 0}, np.zeros(2)

    def f(x):
        if x > 0:
            log.append(x)
            counts["n"] += 1
            table[0] = x
        else:
            log.extend([0.0, x])
        return x

    def interrupted(at):
        """Interrupt at one of the calls that enter or leave a region, or restore a slot."""
        seen = []

        def profile(frame, event, _):
            if event == "call" and frame.f_code.co_name in ("__enter__", "__exit__", "put", "undo", "restore"):
                seen.append(0)
                if len(seen) == at:
                    raise KeyboardInterrupt

        sys.setprofile(profile)
        try:
            fg.jit(f).source(1.5)
        finally:
            sys.setprofile(None)
        return len(seen)

    interrupted(math.inf)
    for at in range(1, interrupted(math.inf) + 1):
        with pytest.raises(KeyboardInterrupt):
            interrupted(at)
        assert (log, counts, table.tolist(), state.traces, state.stage) == ([1.0], {"n": 0}, [0, 0], [], None), at
    assert fg.jit(f)(1.5) == table[0] == log[1] == 1.5


@pytest.mark.sampled
def test_the_first_paths_through_a_large_nest_are_specialised_and_then_all_are_compiled(monkeypatch):
    def bisecting(x, low=0, high=256):
        if high - low == 1:
            return np.sin(low * x)
        middle = (low + high) // 2
        return bisecting(x, low, middle) if x < middle else bisecting(x, middle, high)

    monkeypatch.setattr(variants, "BUDGET", 50)
    jitted, points = fg.jit(lambda x: bisecting(x), strict=True), np.arange(0.5, 256, 17)
    assert jitted(3.5) == np.sin(10.5) and "specialised" in str(jitted.explain(3.5))
    np.testing.assert_allclose(list(map(jitted, points)), list(map(bisecting, points)))
    count = jitted.compilations
    np.testing.assert_allclose(list(map(jitted, points + 0.1)), list(map(bisecting, points + 0.1)))
    assert jitted.compilations == count < 8  # the number of paths that are specialised at most
    np.testing.assert_allclose(fg.jit(fg.vmap(bisecting), strict=True)(points), list(map(bisecting, points)))
