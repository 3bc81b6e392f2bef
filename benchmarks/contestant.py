"""One contestant in a process of its own, which makes calls when it is asked to."""

import contextlib
import importlib
import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

COMPARED = 2**20  # elements of a result
NOT_INSTALLED = 69  # an exit status

# With this flag XLA compiles a loop of up to a megabyte as one kernel, which speeds some up and slows others down.
# So a contestant that runs on JAX has two forms, and the name of the one with the flag ends in FLAGGED.
XLA_FLAG = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000"
ON_JAX, FLAGGED = ("jax", "diffrax", "optimistix", "numpyro"), "+"


class Settings(NamedTuple):
    rounds: int
    seconds: float
    gpu: bool = False
    baseline: str | None = None  # a folder that holds another version's package
    cpu_time: bool = False  # in place of the time on the clock


class Failure(Exception):
    """A contestant stopped, or its values are not the others'."""


class Missing(Failure):
    """A peer is not installed."""


def forms(name, gpu):
    return [name, name + FLAGGED] if name in ON_JAX and not gpu else [name]


def _extend(env, key, text, separator):
    env[key] = separator.join(filter(None, [text, env.get(key)]))


class Contestant(contextlib.ExitStack):
    """``with_<name>(**options)`` of a workload. flatgrad compiles into ``cache``, by default an empty folder."""

    def __init__(self, workload, name, options, gpu=False, cache=None, baseline=None):
        super().__init__()
        if name == "cpu":
            name, gpu = "flatgrad", False
        # These two pin OpenBLAS to another processor's kernels, which would slow only some contestants.
        env = {key: text for key, text in os.environ.items() if key not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # pip has given the peers their bytecode, but not a linked checkout
        env["FLATGRAD_CACHE"] = cache or self.enter_context(tempfile.TemporaryDirectory())
        env["JAX_PLATFORMS"] = "cuda" if gpu else "cpu"
        if name == "baseline":
            name = "flatgrad"
            _extend(env, "PYTHONPATH", baseline, os.pathsep)
        if name.endswith(FLAGGED):
            name = name.removesuffix(FLAGGED)
            _extend(env, "XLA_FLAGS", XLA_FLAG, " ")
        if gpu:  # JAX would otherwise take most of the device's memory, and multiply float32 with ten bits
            env |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
        command = [
            sys.executable,
            "-m",
            __spec__.name,
            workload,
            name,
            json.dumps(options | ({"gpu": True} if gpu else {})),
        ]
        self.log = self.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
        self.process = subprocess.Popen(command, bufsize=0, cwd=Path(__file__).parent.parent, env=env, **pipes)
        self.enter_context(self.process)
        self.callback(self.process.kill)
        self.answers = os.fdopen(self.process.stdout.fileno(), "rb", closefd=False)

    def _ask(self, *request):
        try:
            self.process.stdin.write(pickle.dumps(request))
            return pickle.load(self.answers)
        except (EOFError, BrokenPipeError):
            status = self.process.wait()
            self.log.seek(0)
            raise (Missing if status == NOT_INSTALLED else Failure)(
                f"{self.log.read().strip()}\nexit status {status}"
            ) from None

    def result(self):
        """One call's results, as a list of arrays."""
        return self._ask("result")

    def time(self, seconds, cpu_time=False):
        """The mean time of a call, over as many as fill this many seconds, and at least one."""
        return self._ask("time", seconds, cpu_time)

    def peak_memory(self):
        """The most bytes that the process has held in the host's memory, its imports included."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def _mean_time(call, seconds, cpu_time):
    """For a call with a method ``work``, the time for one unit of what that counts."""
    clock = time.process_time if cpu_time else time.perf_counter
    count, start = 0, clock()
    while True:
        call()
        count += 1
        if (elapsed := clock() - start) >= seconds:
            return elapsed / (call.work(count) if hasattr(call, "work") else count)


def _sample(result):
    """A copy on the host; of a large array, evenly spaced elements only."""
    if np.size(result) > COMPARED:
        result = result.ravel()[:: result.size // COMPARED | 1]
    return np.array(result.get() if hasattr(result, "get") else result)


def _serve(workload, name, options):
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints goes to the log
    set_up = getattr(importlib.import_module(f"benchmarks.workloads.{workload}"), f"with_{name}")
    try:
        call = set_up(**json.loads(options))
    except ModuleNotFoundError as error:
        if name == "flatgrad" or "." in str(error.name):  # a package that lacks a part is there, but broken
            raise
        print(error, file=sys.stderr)
        sys.exit(NOT_INSTALLED)
    while sys.stdin.buffer.peek():
        request, *args = pickle.load(sys.stdin.buffer)
        pickle.dump(_mean_time(call, *args) if request == "time" else [_sample(r) for r in call()], answers)
        answers.flush()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
