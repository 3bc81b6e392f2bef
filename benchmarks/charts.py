"""The figures of docs/performance.md."""

from pathlib import Path

import numpy as np

from benchmarks import table

AHEAD, BEHIND = "#2166ac", "#b2182b"


def _axes(height):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7.5, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _save(axes, ratio_axis, path):
    import matplotlib

    ratio_axis.set_major_formatter("{x:g}x")
    ratio_axis.set_minor_formatter("")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "flatgrad"}):
        axes.figure.savefig(path, metadata={"Date": None, "Creator": None})


def speed_ups(outcomes, folder):
    """A bar per row: the peer's time over flatgrad's, with its range over the rounds."""
    outcomes = [outcome for outcome in outcomes if outcome.peer]
    axes = _axes(1 + 0.3 * len(outcomes))
    for place, outcome in enumerate(outcomes):
        median, low, high = outcome.speed_up(outcome.peer)
        axes.barh(place, median - 1, left=1, color=AHEAD if median >= 1 else BEHIND)
        axes.plot([low, high], [place, place], color="black", linewidth=1)
        label = f"{table.rounded(median)}x"
        axes.annotate(label, (max(high, 1), place), xytext=(4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(outcomes)), [f"{outcome.row.name} / {outcome.peer}" for outcome in outcomes])
    axes.set(xscale="log", xlabel="the peer's time over flatgrad's")
    axes.use_sticky_edges = False
    axes.margins(x=0.12, y=0.02)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    _save(axes, axes.xaxis, Path(folder) / "performance.svg")


def widths(outcomes, folder):
    """A line per peer: its time over flatgrad's, against the width of the hidden layers."""
    axes, sizes = _axes(3.8), np.array([outcome.row.options["sizes"][1] for outcome in outcomes])
    for name, label in [("jax", "JAX"), ("torch", "PyTorch")]:
        ratios = [o.speed_up(name) if {name, "flatgrad"} <= o.times.keys() else [np.nan] * 3 for o in outcomes]
        median, low, high = np.transpose(ratios)
        axes.plot(sizes, median, marker="o", label=label)
        axes.fill_between(sizes, low, high, alpha=0.2)
    axes.set(xscale="log", yscale="log", ylabel="the peer's time over flatgrad's")
    axes.set_xlabel("width w of a tanh network 4-w-w-2; one AdamW step on a batch of 32")
    axes.set_xticks(sizes, map(str, sizes))
    axes.set_xticks([], minor=True)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.legend(frameon=False)
    _save(axes, axes.yaxis, Path(folder) / "widths.svg")
