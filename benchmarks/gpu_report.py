"""Try flatgrad on this machine's GPU: the tests, the sanitisers and the benchmarks beside JAX, within eight minutes.

It prints one short report and writes it to gpu-report.md. What each part has printed is in gpu-report.log.
"""

import concurrent.futures
import contextlib
import importlib.metadata
import os
import platform
import re
import shutil
import signal
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import table
from benchmarks.comparison import Outcome, require_agreement
from benchmarks.contestant import Contestant, Failure
from benchmarks.rows import GPU_MODELS, GPU_PROGRAMS

ROOT = Path(__file__).parent.parent
CHECKING, ALL = 170, 460  # seconds from the start at which the checks, and then the benchmarks, are cut short
ROUNDS, TURN = 3, 0.15  # how often each contestant is timed, and for how many seconds
_MEMORY_OF_ROW = 16e9  # bytes of the device that the largest row's two contestants may take
_MOST_NAMED = 10  # failed tests
OUT_OF_TIME = "out of time"


class Check(NamedTuple):
    name: str
    verdict: str
    passed: bool
    output: str = ""


def sanitiser():
    """The path of NVIDIA's compute-sanitizer, from pip or from the toolkit."""
    folders = [*map(str, Path(sysconfig.get_path("purelib")).glob("nvidia/*/compute-sanitizer")), os.environ["PATH"]]
    return shutil.which("compute-sanitizer", path=os.pathsep.join([*folders, "/usr/local/cuda/bin"]))


def commands():
    """The sanitisers are slow, so they get the small program of each technique."""
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu and not slow"]
    workers = str(min(max(len(os.sched_getaffinity(0)) - 2, 1), 8))
    found = {"tests": [*pytest, "-n", workers, "--dist", "worksteal", "tests/gpu"]}
    for tool in ("memcheck", "racecheck"):
        command = [sanitiser(), "--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]
        found[tool] = [*command, *pytest, "tests/gpu/test_self_tests.py"] if command[0] else None
    return found


def run_check(name, command, deadline):
    if command is None:
        return Check(name, "not run: compute-sanitizer is not installed", False)
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)
        try:
            status = process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its workers
            process.wait()
        log.seek(0)
        output = log.read()
    totals = re.findall(r"\d+ (?:passed|failed|errors?|hazards?)\b", "\n".join(output.splitlines()[-3:]))
    passed = status == 0 and any("passed" in total for total in totals)  # with no device, all are skipped
    return Check(name, ", ".join([OUT_OF_TIME] * (status is None) + totals) or f"exit status {status}", passed, output)


def run_checks(named, deadline):
    """Side by side, since none of them is timed."""
    with concurrent.futures.ThreadPoolExecutor(len(named)) as pool:
        return list(pool.map(lambda name: run_check(name, named[name], deadline), named))


def _time_row(outcome, running, firsts):
    results = {}
    for name, first in firsts.items():
        with outcome.recording_failure(name):
            results[name] = first.result()
            require_agreement(results, outcome.row)
            running[name].time(TURN)  # flatgrad records its graphs in the first few calls
            outcome.times[name] = []
    for name in list(outcome.times) * ROUNDS:
        with outcome.recording_failure(name):
            if name in outcome.times:
                outcome.times[name].append(running[name].time(TURN))


def _run_wave(outcomes, deadline, gpu):
    """These rows start and compile side by side. Then the device is one contestant's at a time."""
    with contextlib.ExitStack() as stack:
        started = [
            {name: stack.enter_context(Contestant(row.workload, name, row.options, gpu)) for name in row.contestants}
            for row in (outcome.row for outcome in outcomes)
        ]
        everyone = [contestant for running in started for contestant in running.values()]
        timer = threading.Timer(deadline - time.monotonic(), lambda: [own.process.kill() for own in everyone])
        timer.start()
        stack.callback(timer.cancel)
        with concurrent.futures.ThreadPoolExecutor(len(everyone)) as pool:
            firsts = [{name: pool.submit(own.result) for name, own in running.items()} for running in started]
        for row in zip(outcomes, started, firsts, strict=True):
            _time_row(*row)


def run_benchmarks(rows, deadline, at_once, gpu=True):
    outcomes = [Outcome(row) for row in rows]
    for first in range(0, len(rows), at_once):
        wave = outcomes[first : first + at_once]
        if time.monotonic() < deadline:
            _run_wave(wave, deadline, gpu)
        for outcome in wave if time.monotonic() >= deadline else ():
            outcome.failures = {name: Failure(OUT_OF_TIME) for name in outcome.row.contestants if not outcome.peer}
    return outcomes


def _cell(outcome, name):
    if name in outcome.failures:
        lines = [line for line in str(outcome.failures[name]).splitlines() if line.strip()]
        return lines[max(len(lines) - 2, 0)][:100]  # the last is the exit status
    return table.duration(np.median(outcome.times[name]))


def report(machine, checks, outcomes):
    lines = ["# flatgrad on a GPU", "", machine, "", "| Check | Result |", "|---|---|"]
    lines += [f"| {check.name} | {'' if check.passed else 'FAILED: '}{check.verdict} |" for check in checks]
    failed = [line for check in checks for line in re.findall(r"^(?:FAILED|ERROR) (.{1,160})", check.output, re.M)]
    lines += ["", *(f"- {line}" for line in failed[:_MOST_NAMED]), *[""] * bool(failed)]
    lines += ["| Workload | flatgrad | JAX | JAX's time / flatgrad's | Goal |", "|---|---|---|---|---|"]
    ratios = {outcome.row.name: outcome.speed_up(outcome.peer)[0] for outcome in outcomes if outcome.peer}
    for outcome in outcomes:
        row, times = outcome.row, [_cell(outcome, name) for name in outcome.row.contestants]
        ratio = f"{table.rounded(ratios[row.name])}x" if outcome.peer else ""
        lines.append("| " + " | ".join([f"`{row.name}`", *times, ratio, f"{row.goal}x" if row.goal else ""]) + " |")
    if models := {row.name: ratios[row.name] for row in GPU_MODELS if row.name in ratios}:
        mean, worst = statistics.geometric_mean(models.values()), min(models, key=models.get)
        lines += ["", f"Geometric mean of {len(models)} of the {len(GPU_MODELS)} models: {table.rounded(mean)}x."]
        lines[-1] += f" The lowest is `{worst}`, at {table.rounded(models[worst])}x."
    return "\n".join(lines) + "\n"


def _machine(runtime):
    """A description, and the device's memory in bytes."""
    card, driver = runtime.getDeviceProperties(0), runtime.driverGetVersion()
    wanted = re.compile(r"(flatgrad|cupy.*|jax|numpy)$", re.I)
    packages = {f"{own.name} {own.version}" for own in importlib.metadata.distributions() if wanted.match(own.name)}
    text = f"{card['name'].decode()}, {card['totalGlobalMem'] / 1e9:.0f} GB, a driver for CUDA {driver // 1000}."
    text += f"{driver % 1000 // 10}. Python {platform.python_version()}, {', '.join(sorted(packages))}."
    return text, card["totalGlobalMem"]


def main():
    import flatgrad as fg

    start = time.monotonic()
    try:
        fg.to_gpu([])
    except RuntimeError as error:
        return str(error)
    machine, memory = _machine(sys.modules["cupy"].cuda.runtime)
    print(f"{machine}\nThe tests and the sanitisers take up to {CHECKING} s.", flush=True)
    checks = run_checks(commands(), start + CHECKING)
    print(f"The benchmarks take up to {start + ALL - time.monotonic():.0f} s.\n", flush=True)
    at_once = max(min(int(memory / _MEMORY_OF_ROW), len(os.sched_getaffinity(0)) // 2), 1)
    outcomes = run_benchmarks([*GPU_MODELS, *GPU_PROGRAMS], start + ALL, at_once)
    logs = {check.name: check.output for check in checks}
    logs |= {f"{own.row.name}, {name}": failure for own in outcomes for name, failure in own.failures.items()}
    Path("gpu-report.log").write_text("".join(f"==== {name}\n{text}\n" for name, text in logs.items()))
    Path("gpu-report.md").write_text(text := report(machine, checks, outcomes))
    print(text)
    return int(not all(check.passed for check in checks) or any(outcome.failures for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
