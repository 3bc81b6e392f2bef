"""How flatgrad's own time and memory grow with the size of a job."""

from typing import NamedTuple

import numpy as np

from benchmarks import table
from benchmarks.contestant import Contestant


class Cost(NamedTuple):
    first: float  # seconds for the first call, which compiles
    time: float
    peak: int


def measure(workload, name, settings, **options):
    with Contestant(workload, name, options) as contestant:
        first = contestant.time(0)
        times = [contestant.time(settings.seconds) for _ in range(min(settings.rounds, 3))]
        return Cost(first, np.median(times), contestant.peak_memory())


def scaling(settings):
    """Memory is the peak above that of the same job at n / 100, which leaves out the imports."""
    table.header("Gradient of", "n", "Time at n", "Time at 10n", "Ratio", "Memory at n", "Memory at 10n")
    for label, workload, name, n in [
        ("n elements read", "long_programs", "reads", 3_000),
        ("n elements written", "long_programs", "writes", 3_000),
        ("n leaves", "long_programs", "leaves", 1_000),
        ("n named views", "long_programs", "views", 1_000),
        ("n operations", "long_programs", "chain", 10_000),
        ("n stored values", "sparse", "flatgrad", 100_000),
        ("n stiff states on a ring", "brusselator", "ring", 2_000),
    ]:
        base, small, large = (measure(workload, name, settings, n=size) for size in (n // 100, n, 10 * n))
        times = table.duration(small.time), table.duration(large.time), table.rounded(large.time / small.time)
        table.line(label, f"{n:,}", *times, table.size(small.peak - base.peak), table.size(large.peak - base.peak))


def checkpoints(settings):
    """Memory is the peak above that of ten steps."""
    table.header("Policy", "Steps", "Time", "Memory")
    for policy in (None, ["Periodic", 10], ["Periodic", 100], ["Binomial", 30]):
        base = measure("long_loop", "flatgrad", settings, steps=10, policy=policy)
        for steps in (10_000, 100_000):
            cost = measure("long_loop", "flatgrad", settings, steps=steps, policy=policy)
            label = "{}({})".format(*policy) if policy else "None"
            table.line(label, f"{steps:,}", table.duration(cost.time), table.size(cost.peak - base.peak))


def compiling(settings):
    """The first call, with an empty cache, less the time of a later one."""
    table.header("Steps", "Compile time", "Run time")
    for steps in (10, 1_000, 100_000):
        cost = measure("long_loop", "flatgrad", settings, steps=steps, width=10)
        table.line(f"{steps:,}", table.duration(cost.first - cost.time), table.duration(cost.time))
