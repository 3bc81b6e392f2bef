"""Differentiate and compile third-party packages as installed, and compare with central differences.

It fails if a case is silently wrong, or does worse than outcomes.csv records. See docs/packages.md.
"""

import argparse
import csv
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from drivers import CASES
from measure import MARK

HERE = Path(__file__).parent
OUTCOMES = HERE / "outcomes.csv"
MODES = ("grad", "jit")
RANKS = {"WRONG": 0, "broken": 0, "error": 1, "slow": 1, "fallback": 2, "right": 3}
WALL_LIMIT = 300


def measure(name, cache):
    """The findings of a process of its own. A case is "broken" if its driver fails without flatgrad."""
    settings = {"OMP_NUM_THREADS": "1", "MPLBACKEND": "Agg", "FLATGRAD_CACHE": cache}
    child = subprocess.Popen(
        [sys.executable, HERE / "measure.py", name],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | settings,
        start_new_session=True,
    )
    try:
        output, errors = child.communicate(timeout=WALL_LIMIT)
    except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
        os.killpg(child.pid, signal.SIGKILL)
        if isinstance(stop, KeyboardInterrupt):
            raise
        output, errors = child.communicate()[0], f"over {WALL_LIMIT} s on the clock"
    found = {}
    for line in output.splitlines():
        if line.startswith(MARK):
            found |= json.loads(line.removeprefix(MARK))
    for mode in MODES:
        if mode not in found:
            found[mode] = "slow" if "plain call" in found else "broken"
            found |= {f"{mode} reason": errors.strip().rpartition("\n")[2], f"{mode} traceback": errors}
    return found


def show(name, found, verbose):
    seconds = f"{found['jit seconds']:.1f}" if "jit seconds" in found else "-"
    ratio = f"{found['jit call'] / found['plain call']:.3g}" if "jit call" in found else "-"
    reason = " ".join((found.get("grad reason") or found.get("jit reason", "")).split())
    print(f"{name:20}{found['grad']:9}{found['jit']:9}{seconds:>8}{ratio:>9}  {reason[:120]}", flush=True)
    for mode in MODES:
        if verbose and f"{mode} reason" in found:
            print(f"--- {mode}: {found.get(f'{mode} traceback', found[f'{mode} reason'])}", flush=True)


def summarise(title, outcomes):
    """Count packages by their main use, from the pair of outcomes of each case."""
    pairs = [pair for name, pair in outcomes.items() if "/" not in name]
    grad, jit = ([pair[i] for pair in pairs] for i in range(2))
    print(
        f"{title}, of {len(pairs)} packages: {grad.count('right')} right under grad, "
        f"{jit.count('right') + jit.count('fallback')} under jit, {jit.count('right')} compiled. "
        f"Silently wrong cases: {sum('WRONG' in pair for pair in outcomes.values())}."
    )


def record(recorded, outcomes):
    """A new case also gets its first try, which never changes."""
    for name, (grad, jit) in outcomes.items():
        first = recorded.get(name, {"case": name, "first grad": grad, "first jit": jit})
        recorded[name] = first | {"grad": grad, "jit": jit}
    with OUTCOMES.open("w") as file:
        writer = csv.DictWriter(file, ["case", *MODES, "first grad", "first jit"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(recorded[name] for name in sorted(recorded))


def faults(recorded, outcomes):
    for name, pair in outcomes.items():
        for mode, outcome in zip(MODES, pair, strict=True):
            expected = recorded.get(name, {}).get(mode, "right")
            if RANKS[outcome] == 0:
                yield f"{name} is {outcome} under {mode}"
            elif RANKS[outcome] < RANKS[expected]:
                yield f"{name} under {mode}: expected {expected}, found {outcome}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help="all, if none is named")
    parser.add_argument("-v", "--verbose", action="store_true", help="print warnings and tracebacks in full")
    parser.add_argument("--record", action="store_true", help="expect these outcomes from now on")
    options = parser.parse_args()
    if unknown := set(options.names) - set(CASES):
        parser.error(f"no case {', '.join(sorted(unknown))}; the cases are {', '.join(sorted(CASES))}")
    with OUTCOMES.open() as file:
        recorded = {row["case"]: row for row in csv.DictReader(file)}

    print(f"{'case':20}{'grad':9}{'jit':9}{'first s':>8}{'ratio':>9}  reason")
    outcomes = {}
    with tempfile.TemporaryDirectory() as cache:  # an empty one, so that the times include compiling
        for name in options.names or sorted(CASES):
            found = measure(name, cache)
            show(name, found, options.verbose)
            outcomes[name] = found["grad"], found["jit"]
    if options.record:
        record(recorded, outcomes)
    summarise("Now", outcomes)
    first = {name: (row["first grad"], row["first jit"]) for name, row in recorded.items() if row["first grad"]}
    summarise("At the first try", first)
    return "\n".join(faults(recorded, outcomes)) or 0


if __name__ == "__main__":
    sys.exit(main())
