"""Splits a kernel that reads shifted or padded arrays into an interior without bounds tests, and its edges."""

import dataclasses
import itertools

from flatgrad.ad.compiler.kernels.concatenations import within
from flatgrad.ad.compiler.kernels.program import Box, Kernel, Op


def inside_of(kernel: Kernel) -> Box:
    """The largest box that no edge of a read crosses."""
    boxes = [op.box for op in kernel.ops if op.box]
    ranges = []
    for axis, length in enumerate(kernel.shape):
        edges = sorted({0, length, *(end for box in boxes for end in (box[axis].start, box[axis].stop))})
        ranges.append(max(itertools.starmap(range, itertools.pairwise(edges)), key=len))
    return tuple(ranges)


def restricted(kernel: Kernel, inside: Box) -> Kernel:
    """The kernel on a box. Only the reads whose edges cross that keep their tests."""
    new: dict[Op, Op] = {}
    for op in kernel.ops:
        box = op.box and within(op.box, inside)
        if box and not all(box):
            new[op] = new[op.args[0]]
            continue
        is_whole = box and list(map(len, box)) == list(map(len, inside))
        args = () if is_whole else tuple(new[arg] for arg in op.args)
        new[op] = dataclasses.replace(
            op, args=args, view=op.view and op.view.slice(inside), box=None if is_whole else box
        )
    live = {op for op in new.values() if op.kind == "store"}
    ops = list(dict.fromkeys(new.values()))
    for op in reversed(ops):
        live.update(op.args if op in live else ())
    return Kernel(tuple(map(len, inside)), [op for op in ops if op in live])
