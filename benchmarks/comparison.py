"""Running a row: first the values, then turns at timing, so that all contestants meet the same machine."""

import contextlib
import sys
import tempfile
import time
from dataclasses import dataclass, field

import numpy as np

from benchmarks import table
from benchmarks.contestant import Contestant, Failure
from benchmarks.rows import Row

CHECKED_CALLS = 3  # a training step's later losses show whether its updates are right
STARTS = 3  # the most rounds of a row that times new processes
SETTLE = 0.1  # seconds for the last contestant's idle threads to stop spinning


@dataclass
class Outcome:
    row: Row
    times: dict = field(default_factory=dict)  # by contestant, one per round
    peaks: dict = field(default_factory=dict)
    failures: dict = field(default_factory=dict)

    @property
    def peer(self):
        """Whom flatgrad is judged against, if both ran."""
        others = [name for name in self.times if name != "flatgrad" and self.row.peer in (None, name)]
        return (
            min(others, key=lambda name: np.median(self.times[name])) if "flatgrad" in self.times and others else None
        )

    def speed_up(self, name):
        """The median, least and greatest ratio of this contestant's time to flatgrad's in the same round."""
        return np.percentile(np.divide(self.times[name], self.times["flatgrad"]), [50, 0, 100])

    @contextlib.contextmanager
    def recording_failure(self, name):
        try:
            yield
        except Failure as failure:
            self.failures[name] = failure
            self.times.pop(name, None)


def require_agreement(results, rtol):
    """The newest contestant's results are those of the first."""
    (first, expected), (_, found) = next(iter(results.items())), next(reversed(results.items()))
    if [a.shape for a in found] != [b.shape for b in expected]:
        raise Failure(f"its results have the shapes {[a.shape for a in found]}, unlike those of {first}")
    for position, (a, b) in enumerate(zip(found, expected, strict=True)):
        error, size = np.max(np.abs(a - b)), np.max(np.abs(b))
        if not error <= np.take(rtol, position, mode="wrap") * size:
            raise Failure(f"result {position} differs from that of {first} by {error:.3g} in {size:.3g}")


def _time_calls(outcome, names, settings):
    row, results, running = outcome.row, {}, {}
    with contextlib.ExitStack() as stack:
        for name in names:
            with outcome.recording_failure(name):
                running[name] = stack.enter_context(Contestant(row.workload, name, row.options, settings.gpu))
                results[name] = [array for _ in range(CHECKED_CALLS) for array in running[name].result()]
                require_agreement(results, row.rtol)
                outcome.times[name] = []
        for _ in range(settings.rounds):
            for name in list(outcome.times):
                with outcome.recording_failure(name):
                    time.sleep(SETTLE)
                    outcome.times[name].append(running[name].time(settings.seconds))
                    outcome.peaks[name] = running[name].peak_memory()


def _time_starts(outcome, names, settings):
    row, results = outcome.row, {}

    def start(name, cache):
        begin = time.perf_counter()
        with Contestant(row.workload, name, row.options, cache=cache) as contestant:
            results.pop(name, None)
            results[name] = contestant.result()
            elapsed, outcome.peaks[name] = time.perf_counter() - begin, contestant.peak_memory()
        require_agreement(results, row.rtol)
        return elapsed

    with tempfile.TemporaryDirectory() as folder:
        cache = folder if row.cache == "warm" else None
        if cache and "flatgrad" in names:
            with outcome.recording_failure("flatgrad"):
                start("flatgrad", cache)
        for name in names * min(settings.rounds, STARTS):
            if name not in outcome.failures:
                with outcome.recording_failure(name):
                    outcome.times.setdefault(name, []).append(start(name, cache))


def _report(outcome):
    label = outcome.row.name
    for name, times in outcome.times.items():
        ratio = goal = ""
        if name != "flatgrad" and "flatgrad" in outcome.times:
            ratio = "{}x ({}-{})".format(*map(table.rounded, outcome.speed_up(name)))
        if name == outcome.peer and outcome.row.goal:
            goal = f"{outcome.row.goal:.2g}x, {'met' if outcome.speed_up(name)[0] >= outcome.row.goal else 'missed'}"
        table.line(label, name, table.duration(np.median(times)), ratio, table.size(outcome.peaks[name]), goal)
        label = ""
    for name, failure in outcome.failures.items():
        table.line(label, name, "failed", "", "", "")
        print(f"{outcome.row.name}, {name}: {failure}", file=sys.stderr)


def compare(rows, settings, only=None):
    """Print a Markdown table of these rows, and give their outcomes."""
    table.header("Workload", "Contestant", "Time", "Time / flatgrad's", "Peak memory", "Goal")
    outcomes = [Outcome(row) for row in rows]
    for outcome in outcomes:
        names = [name for name in outcome.row.contestants if not only or name in only]
        (_time_starts if outcome.row.cache else _time_calls)(outcome, names, settings)
        _report(outcome)
    return outcomes


def report_mean(outcomes):
    ratios = [outcome.speed_up(outcome.peer)[0] for outcome in outcomes if outcome.peer]
    if len(ratios) > 1:
        mean = table.rounded(np.exp(np.mean(np.log(ratios))))
        print(f"\nGeometric mean of {len(ratios)} models and simulations: {mean}x")
