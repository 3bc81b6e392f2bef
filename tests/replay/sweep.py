"""Replays the calls that NumPy's and SciPy's own tests make, with traced arguments.

Values, shapes, dtypes, errors and derivatives must match, or the call must be refused with a TraceError.
From the folder ``tests``, for example::

    python -m replay.sweep numpy.linalg scipy.linalg --only 'det$'
"""

import argparse
import collections
import multiprocessing
import re
import resource
import signal
import warnings
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from replay import known
from replay.calls import SUITES, Record, recorded, varied
from replay.checks import Outcome, check

WAYS = ("jvp", "first", "jit", "integers")
HARMLESS = ("same", "refused", "skipped", "known")
SECONDS = 20  # of processor time for one call; ten times as many on the clock


class Result(NamedTuple):
    record: Record
    way: str
    outcome: Outcome


def _work(jobs: list[tuple[Record, str]], pipe) -> None:
    warnings.simplefilter("ignore")
    np.seterr(all="ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    for timer in (signal.SIGPROF, signal.SIGALRM):
        signal.signal(timer, signal.SIG_DFL)

    def begin():
        pipe.send(None)
        signal.setitimer(signal.ITIMER_PROF, SECONDS)

    for record, way in jobs:
        signal.setitimer(signal.ITIMER_PROF, SECONDS / 10)
        signal.alarm(10 * SECONDS)
        pipe.send(check(record, way, begin))


def _isolated(jobs: list[tuple[Record, str]]) -> Iterator[Outcome]:
    """The outcome of each job. They run in another process, which a hang or a crash ends."""
    context, done = multiprocessing.get_context("fork"), 0
    while done < len(jobs):
        ours, theirs = context.Pipe(duplex=False)
        batch, has_begun = jobs[done : done + 1000], False
        worker = context.Process(target=_work, args=(batch, theirs), daemon=True)
        worker.start()
        theirs.close()
        try:
            while True:
                message = ours.recv()
                has_begun = message is None
                if message:
                    done += 1
                    yield message
        except EOFError:
            worker.join()
        if worker.exitcode:
            done += 1
            kind = "hang" if -worker.exitcode in (signal.SIGPROF, signal.SIGALRM) else "crash"
            yield Outcome(kind if has_begun else "skipped", f"exit status {worker.exitcode}")


def sweep(records: list[Record], most: int, compiled: int, ways=WAYS, seed: int = 0) -> list[Result]:
    """At most so many calls of each function, of which the first so many are also compiled."""
    counts, jobs = collections.Counter(), []
    for record in varied([r for r in records if not known.UNSPECIFIED.search(r.name)], most, seed):
        counts[record.name] += 1
        jobs += [(record, way) for way in ways if way in WAYS[:2] or counts[record.name] <= compiled]
    results = []
    for (record, way), outcome in zip(jobs, _isolated(jobs), strict=True):
        reason = outcome.kind not in HARMLESS and known.reason(record, way, outcome)
        results.append(Result(record, way, Outcome("known", reason) if reason else outcome))
    return results


def own_calls(suites: list[str]) -> list[Record]:
    """The calls that these suites make to their own package. NumPy's suites also count for each other."""
    homes = {suite: ("numpy.", "operator.") if suite.startswith("numpy") else f"{suite}." for suite in suites}
    return [record for suite in suites for record in recorded(suite) if record.name.startswith(homes[suite])]


def label(record: Record) -> str:
    return f"{zlib.crc32(record.pickled):08x}"


def _shown(record: Record) -> str:
    with np.printoptions(threshold=12, edgeitems=2, precision=4):
        call = record.load()
        owner = [f"self={call.callee!r}"] if call.method and not isinstance(call.callee, np.ufunc) else []
        arguments = [*owner, *map(repr, call.args), *(f"{key}={x!r}" for key, x in call.kwargs.items())]
    return ", ".join(" ".join(text.split())[:100] for text in arguments)


def report(results: list[Result], examples: int = 2, hidden=HARMLESS) -> str:
    """The faults by function, with examples of each kind, and the totals."""
    groups = collections.defaultdict(list)
    for result in results:
        if result.outcome.kind not in hidden:
            groups[result.record.name, result.outcome.kind].append(result)
    lines = []
    for (name, kind), group in groups.items():
        lines.append(f"{name}: {kind} x{len(group)} ({' '.join(sorted({result.way for result in group}))})")
        distinct = {re.sub(r"[-\d.e+]+", "", result.outcome.detail)[:60]: result for result in reversed(group)}
        for record, way, outcome in list(distinct.values())[:examples]:
            lines += [f"  {label(record)} {way} {record.place} ({_shown(record)})", f"    {outcome.detail}"]
    return "\n".join([*lines, str(dict(collections.Counter(result.outcome.kind for result in results)))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", default=[""], help=f"the start of any of {', '.join(SUITES)}")
    parser.add_argument("--only", default="", help="a pattern for the names of the functions")
    parser.add_argument("--call", help="run the call of this label from a report here, and show it in full")
    parser.add_argument("--most", type=int, default=40, help="calls for each function")
    parser.add_argument("--compiled", type=int, default=4, help="how many of those are compiled too")
    parser.add_argument("--ways", nargs="+", default=WAYS, choices=WAYS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--examples", type=int, default=2, help="to show for each function and kind of fault")
    parser.add_argument("--refused", action="store_true", help="also show what is refused")
    options = parser.parse_args()
    records = own_calls([suite for suite in SUITES if suite.startswith(tuple(options.suites))])
    if options.call:
        record = next(record for record in records if label(record) == options.call)
        print(record.name, record.place, record.load(), *(check(record, way) for way in options.ways), sep="\n")
        return
    records = [record for record in records if re.search(options.only, record.name)]
    results = sweep(records, options.most, options.compiled, options.ways, options.seed)
    print(report(results, options.examples, set(HARMLESS) - ({"refused"} if options.refused else set())))


if __name__ == "__main__":
    main()
