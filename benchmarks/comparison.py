"""Running a row: first the values, then turns at timing, so that all contestants meet the same machine."""

import contextlib
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field

import numpy as np

from benchmarks import table
from benchmarks.contestant import FLAGGED, Contestant, Failure, Missing, forms
from benchmarks.rows import Row
from benchmarks.workloads import plain

CHECKED_CALLS = 3  # a training step's later losses show whether its updates are right
STARTS = 3  # the most rounds of a row that times new processes
SETTLE = 0.1  # seconds for the last contestant's idle threads to stop spinning
OURS = ("flatgrad", "baseline")


@dataclass
class Outcome:
    row: Row
    times: dict = field(default_factory=dict)  # by contestant, one per round
    peaks: dict = field(default_factory=dict)
    failures: dict = field(default_factory=dict)
    flagged: set = field(default_factory=set)  # those that were faster with XLA's flag

    @property
    def failed(self):
        return any(not isinstance(failure, Missing) for failure in self.failures.values())

    @property
    def caveat(self):
        """What to add to a ratio that a peer which did not run might have lowered."""
        absent = [name for name in self.failures if self._is_peer(name)]
        return f", without {' and '.join(absent)}" if absent else ""

    def _is_peer(self, name):
        return name not in OURS and self.row.peer in (None, name.removesuffix(FLAGGED))

    def label(self, name):
        return name + FLAGGED * (name in self.flagged)

    def keep_faster_forms(self):
        for form in [name for name in self.times if name.endswith(FLAGGED)]:
            name, times = form.removesuffix(FLAGGED), self.times.pop(form)
            if name not in self.times or np.median(times) < np.median(self.times[name]):
                self.times[name], self.peaks[name] = times, self.peaks[form]
                self.flagged.add(name)
        for name, failure in list(self.failures.items()):
            if name.endswith(FLAGGED) and isinstance(failure, Missing):
                del self.failures[name]

    @property
    def peer(self):
        """Whom flatgrad is judged against, if both ran."""
        others = [name for name in self.times if self._is_peer(name)]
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


def require_agreement(results, row):
    """The newest contestant's results are those of the first."""
    (first, expected), (_, found) = next(iter(results.items())), next(reversed(results.items()))
    if [a.shape for a in found] != [b.shape for b in expected]:
        raise Failure(f"its results have the shapes {[a.shape for a in found]}, unlike those of {first}")
    for position, (a, b) in enumerate(zip(found, expected, strict=True)):
        error, size = (np.linalg.norm(np.ravel(x), row.norm) for x in (a - b, b))
        if not error <= np.take(row.rtol, position, mode="wrap") * size:
            raise Failure(f"result {position} differs from that of {first} by {error:.3g} in {size:.3g}")


def _time_calls(outcome, names, settings):
    row, results, running = outcome.row, {}, {}
    with contextlib.ExitStack() as stack:
        for name in names:
            with outcome.recording_failure(name):
                contestant = Contestant(row.workload, name, row.options, settings.gpu, baseline=settings.baseline)
                running[name] = stack.enter_context(contestant)
                results[name] = [array for _ in range(CHECKED_CALLS) for array in running[name].result()]
                require_agreement(results, row)
                outcome.times[name] = []
        for _ in range(settings.rounds):
            for name in list(outcome.times):
                with outcome.recording_failure(name):
                    time.sleep(SETTLE)
                    outcome.times[name].append(running[name].time(settings.seconds, settings.cpu_time))
                    outcome.peaks[name] = running[name].peak_memory()


def _time_starts(outcome, names, settings):
    row, results = outcome.row, {}

    def start(name, folder):
        cache = f"{folder}/{name}" if row.cache == "warm" else None
        begin = time.perf_counter()
        with Contestant(row.workload, name, row.options, cache=cache, baseline=settings.baseline) as contestant:
            results.pop(name, None)
            results[name] = contestant.result()
            elapsed, outcome.peaks[name] = time.perf_counter() - begin, contestant.peak_memory()
        require_agreement(results, row)
        return elapsed

    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            if row.cache == "warm" and name in OURS:
                with outcome.recording_failure(name):
                    start(name, folder)
        for name in names * min(settings.rounds, STARTS):
            if name not in outcome.failures:
                with outcome.recording_failure(name):
                    outcome.times.setdefault(name, []).append(start(name, folder))


def _ratio(outcome, name):
    text = "{}x ({}-{})".format(*map(table.rounded, outcome.speed_up(name)))
    return text + outcome.caveat * (name == outcome.peer)


def _goal(outcome):
    goal = outcome.row.goal
    return f"{goal:.2g}x, {'met' if outcome.speed_up(outcome.peer)[0] >= goal else 'missed'}" if goal else ""


def _report(outcome):
    label = outcome.row.name
    for name, times in outcome.times.items():
        ratio = _ratio(outcome, name) if name != "flatgrad" and "flatgrad" in outcome.times else ""
        goal, peak = _goal(outcome) if name == outcome.peer else "", table.size(outcome.peaks[name])
        table.line(label, outcome.label(name), table.duration(np.median(times)), ratio, peak, goal)
        label = ""
    for name, failure in outcome.failures.items():
        table.line(label, name, "missing" if isinstance(failure, Missing) else "failed", "", "", "")
        print(f"{outcome.row.name}, {name}: {failure}", file=sys.stderr)


def compare(rows, settings, only=None):
    """Print a Markdown table of these rows, and give their outcomes."""
    table.header("Workload", "Contestant", "Time", "Time / flatgrad's", "Peak memory", "Goal")
    outcomes = [Outcome(row) for row in rows]
    for outcome in outcomes:
        names = [name for name in outcome.row.contestants if not only or name in only]
        names = [form for name in names for form in forms(name, settings.gpu)] + ["baseline"] * bool(settings.baseline)
        (_time_starts if outcome.row.cache else _time_calls)(outcome, names, settings)
        outcome.keep_faster_forms()
        _report(outcome)
    return outcomes


def _mean(outcomes):
    mean = table.rounded(statistics.geometric_mean(outcome.speed_up(outcome.peer)[0] for outcome in outcomes))
    return f"{mean}x" + ", without some peers" * any(outcome.caveat for outcome in outcomes)


def report_mean(outcomes):
    if len(outcomes := [outcome for outcome in outcomes if outcome.peer]) > 1:
        print(f"\nGeometric mean of {len(outcomes)} models and simulations: {_mean(outcomes)}")


def report_programs(outcomes):
    """Print the table of docs/performance.md: a line for each program, beside its fastest peer."""
    if not any(outcome.peer for outcome in outcomes):
        return
    table.header("Program", "What it is", "flatgrad", "Fastest peer", "Its time / flatgrad's", "Goal")
    for outcome in outcomes:
        row, times = outcome.row, outcome.times.get("flatgrad")
        cells = [f"`{row.name}`" + " †" * row.blind, plain.load(row.name).__doc__.rstrip(".")]
        cells.append(table.duration(np.median(times)) if times else "failed")
        if outcome.peer:
            table.line(*cells, outcome.label(outcome.peer), _ratio(outcome, outcome.peer), _goal(outcome))
        else:
            table.line(*cells, "", f"none{outcome.caveat}", "")
    for blind in (False, True):
        if len(group := [outcome for outcome in outcomes if outcome.peer and outcome.row.blind == blind]) > 1:
            table.line(f"Geometric mean of {len(group)}" + " †" * blind, "", "", "", _mean(group), "")
