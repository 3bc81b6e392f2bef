"""The parts of ``make gpu-report``, with the CPU in the device's place."""

import os
import subprocess
import sys
import time

import pytest

from benchmarks import gpu_report
from benchmarks.comparison import Outcome
from benchmarks.contestant import Failure
from benchmarks.rows import GPU_MODELS, Row

pytestmark = pytest.mark.cuda


def script(text):
    return [sys.executable, "-c", text]


def test_a_check_passes_only_if_tests_ran_and_nothing_was_found():
    named = {
        "sound": script("print('7 passed in 1s')"),
        "skipped": script("print('7 skipped in 1s')"),
        "found": script("print('7 passed in 1s\\n========= ERROR SUMMARY: 2 errors'); exit(9)"),
        "absent": None,
    }
    checks = gpu_report.run_checks(named, time.monotonic() + 100)
    assert [check.passed for check in checks] == [True, False, False, False]
    assert checks[2].verdict == "7 passed, 2 errors"


def test_what_hangs_is_cut_short():
    (check,) = gpu_report.run_checks({"hangs": script("import signal; signal.pause()")}, time.monotonic() + 0.2)
    assert (check.passed, check.verdict) == (False, "out of time")
    outcomes = gpu_report.run_benchmarks(GPU_MODELS[:2], time.monotonic() + 0.01, 1, gpu=False)
    assert gpu_report.report("", [], outcomes).count("| out of time | out of time |") == 2


@pytest.mark.sampled
def test_rows_are_compared_and_timed():
    row = Row("reduce", "models", {"program": "reduce", "n": 1000}, ("cpu",))
    rows = [row, row._replace(name="broken", options={"program": "absent"}, others=())]
    sound, broken = gpu_report.run_benchmarks(rows, time.monotonic() + 200, 2, gpu=False)
    assert [len(times) for times in sound.times.values()] == [gpu_report.ROUNDS] * 2
    assert "| `broken` | AttributeError: module" in gpu_report.report("", [], [sound, broken])


def test_the_report():
    times = [{"flatgrad": [0.001], "jax": [0.008]}, {"flatgrad": [0.002], "jax": [0.001]}, {"jax": [1.0]}]
    outcomes = [Outcome(row, own) for row, own in zip(GPU_MODELS, times, strict=False)]
    outcomes[2].failures["flatgrad"] = Failure("result 0 differs")
    checks = [gpu_report.Check("tests", "1 failed", False, "FAILED tests/gpu/test_rows.py::test_sums - wrong\n")]
    lines = gpu_report.report("A card.", checks, outcomes).splitlines()
    assert {"| tests | FAILED: 1 failed |", "- tests/gpu/test_rows.py::test_sums - wrong"} <= set(lines)
    assert "| `reduce` | 1.0 ms | 8.0 ms | 8.0x | 2x |" in lines
    assert "| `mlp_mid` | result 0 differs | 1.0 s |  | 1x |" in lines
    assert lines[-1] == "Geometric mean of 2 of the 17 models: 2.0x. The lowest is `softmax_rows`, at 0.50x."


def test_without_a_device_it_says_so():
    command, env = [sys.executable, "-m", "benchmarks.gpu_report"], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, cwd=gpu_report.ROOT, env=env, capture_output=True, text=True)
    assert run.returncode == 1 and "needs an NVIDIA GPU" in run.stderr
