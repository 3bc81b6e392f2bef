"""Time flatgrad beside its peers, each in a process of its own, after checking that their values agree."""

import argparse
import sys

from benchmarks import charts, growth
from benchmarks.comparison import compare, report_mean
from benchmarks.contestant import Settings
from benchmarks.rows import EPOCH, GPU_MODELS, GPU_ROWS, MODELS, ROWS, WIDTHS

STUDIES = {
    "scaling": "time and memory at n and 10n: a Python loop, many leaves, a long chain, a sparse product",
    "checkpoints": "peak memory of a loop's gradient under each checkpoint policy",
    "compiling": "compile time against the trip count",
    "epoch": "a whole epoch as one scan",
    "counts": "the kernels, bytes and registers of the GPU's models; it needs CuPy, but no device",
    "widths": "an AdamW step at layer widths from 8 to 1,024",
}


def _names(rows):
    return " ".join(row.name for row in rows)


def arguments():
    studies = "\n".join(f"  {name:13}{text}" for name, text in STUDIES.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"rows: {_names(ROWS)}\n\nmodels: {_names(MODELS)}\n\nstudies, which run only when named:\n{studies}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", help="studies, 'models', or the start of rows' names (default: every row)")
    parser.add_argument("--only", action="append", metavar="CONTESTANT", help="such as flatgrad; may be repeated")
    parser.add_argument("--gpu", action="store_true", help=f"on a CUDA device: the models, and {_names(GPU_ROWS)}")
    parser.add_argument("--rounds", type=int, default=7, help="turns that each contestant gets (default: 7)")
    parser.add_argument("--seconds", type=float, default=0.3, help="length of a turn (default: 0.3)")
    parser.add_argument("--plot", metavar="FOLDER", help="write performance.svg for rows, widths.svg for widths")
    args = parser.parse_args()
    rows, models, studies = (GPU_ROWS, GPU_MODELS, ["widths"]) if args.gpu else (ROWS, MODELS, STUDIES)
    rows = [*rows, *models]
    if "models" in args.names:
        args.names = [*(name for name in args.names if name != "models"), *(row.name for row in models)]
    for name in args.names:
        if name not in studies and not any(row.name.startswith(name) for row in rows):
            parser.error(f"{name!r} is none of {', '.join([*(row.name for row in rows), *studies])}")
    known = {name for row in [*rows, EPOCH] for name in row.contestants}
    if not known.issuperset(args.only or ()):
        parser.error(f"--only takes {', '.join(sorted(known))}")
    if args.rounds < 1 or (args.plot and args.only):
        parser.error("--rounds is at least 1, and --plot needs every contestant")
    args.rows = [row for row in rows if row.name.startswith(tuple(args.names) or "")]
    return args


def main():
    args = arguments()
    settings = Settings(args.rounds, args.seconds, args.gpu)
    tables = [(args.rows, charts.speed_ups)] if args.rows else []
    tables += [([EPOCH], None)] if "epoch" in args.names else []
    tables += [(WIDTHS, charts.widths)] if "widths" in args.names else []
    complete = True
    for rows, draw in tables:
        outcomes = compare(rows, settings, args.only)
        complete &= not any(outcome.failures for outcome in outcomes)
        report_mean([outcome for outcome in outcomes if outcome.row in MODELS + GPU_MODELS])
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
