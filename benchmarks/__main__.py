"""Time flatgrad beside its peers, each in a process of its own, after checking that their values agree."""

import argparse
import os
import sys
from pathlib import Path

from benchmarks import charts, growth
from benchmarks.comparison import compare, report_mean, report_programs
from benchmarks.contestant import Settings
from benchmarks.rows import EPOCH, GPU_MODELS, GPU_PROGRAMS, GPU_ROWS, MODELS, PROGRAMS, ROWS, WIDTHS

STUDIES = {
    "scaling": "time and memory at n and 10n: a Python loop, many leaves, a long chain, a sparse product",
    "checkpoints": "peak memory of a loop's gradient under each checkpoint policy",
    "compiling": "compile time against the iteration count",
    "epoch": "a whole epoch as one scan",
    "counts": "the kernels, bytes and registers of the GPU's models; it needs CuPy, but no device",
    "widths": "an AdamW step at layer widths from 8 to 1,024",
}


def _names(rows):
    return " ".join(row.name for row in rows)


def arguments():
    studies = "\n".join(f"  {name:13}{text}" for name, text in STUDIES.items())
    groups = {"rows": ROWS, "models": MODELS, "programs": PROGRAMS}
    listed = "".join(f"{group}: {_names(rows)}\n\n" for group, rows in groups.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"{listed}studies, which run only when named:\n{studies}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", help="groups, studies, or the start of rows' names (default: every group)")
    parser.add_argument("--only", action="append", metavar="CONTESTANT", help="such as flatgrad; may be repeated")
    others = _names([*GPU_ROWS, *GPU_PROGRAMS])
    parser.add_argument("--gpu", action="store_true", help=f"on a CUDA device: the models, and {others}")
    parser.add_argument("--rounds", type=int, default=7, help="turns that each contestant gets (default: 7)")
    parser.add_argument("--seconds", type=float, default=0.3, help="length of a turn (default: 0.3)")
    parser.add_argument("--plot", metavar="FOLDER", help="write performance.svg for rows, widths.svg for widths")
    parser.add_argument(
        "--baseline", type=os.path.abspath, metavar="FOLDER", help="also time the flatgrad package in this folder"
    )
    parser.add_argument("--cpu-time", action="store_true", help="on a busy machine: one core, and a call's CPU time")
    args = parser.parse_args()
    on_gpu = {"rows": GPU_ROWS, "models": GPU_MODELS, "programs": GPU_PROGRAMS}
    groups, studies = (on_gpu, ["widths"]) if args.gpu else (groups, STUDIES)
    rows = [row for group in groups.values() for row in group]
    for name in args.names:
        if name not in [*groups, *studies] and not any(row.name.startswith(name) for row in rows):
            parser.error(f"{name!r} is none of {', '.join([*(row.name for row in rows), *groups, *studies])}")
    known = {name for row in [*rows, EPOCH] for name in row.contestants}
    if not known.issuperset(args.only or ()):
        parser.error(f"--only takes {', '.join(sorted(known))}")
    if args.rounds < 1 or (args.plot and args.only):
        parser.error("--rounds is at least 1, and --plot needs every contestant")
    if args.baseline and not Path(args.baseline, "flatgrad", "__init__.py").exists():
        parser.error(f"{args.baseline} holds no package flatgrad")
    if args.cpu_time and args.gpu:
        parser.error("--cpu-time would not count the device's time")
    named = [row for name in args.names for row in groups.get(name, ())]
    args.rows = [row for row in rows if row in named or row.name.startswith(tuple(args.names) or "")]
    return args


def main():
    args = arguments()
    settings = Settings(args.rounds, args.seconds, args.gpu, args.baseline, args.cpu_time)
    if args.cpu_time:
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        os.environ["OMP_NUM_THREADS"] = "1"  # PyTorch counts the machine's cores, not those that it may use
    tables = [(args.rows, charts.speed_ups)] if args.rows else []
    tables += [([EPOCH], None)] if "epoch" in args.names else []
    tables += [(WIDTHS, charts.widths)] if "widths" in args.names else []
    complete = True
    for rows, draw in tables:
        outcomes = compare(rows, settings, args.only)
        complete &= not any(outcome.failed for outcome in outcomes)
        report_mean([outcome for outcome in outcomes if outcome.row in MODELS + GPU_MODELS])
        report_programs([outcome for outcome in outcomes if outcome.row in PROGRAMS])
        if args.plot and draw:
            draw(outcomes, args.plot)
    for study in (growth.scaling, growth.checkpoints, growth.compiling):
        if study.__name__ in args.names:
            study(settings)
    if "counts" in args.names:
        from benchmarks.counting import counts

        counts()
    return 0 if complete else 1


sys.exit(main())
