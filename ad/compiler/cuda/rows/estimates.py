"""A rough model of a launch's memory traffic and time on a large GPU. It only serves to choose between schedules."""

import math
from collections import Counter
from collections.abc import Iterable

from flatgrad.ad.compiler.kernels.program import Buffer, Op, View

_LAUNCH = 1.3  # microseconds, inside a graph
_BYTES = 2.5e6  # per microsecond
_OPERATIONS = 250  # per microsecond and thread
_BUSY = 2**16  # threads that saturate the GPU


def distinct_bytes(view: View) -> int:
    return math.prod(n for n, stride in zip(view.shape, view.strides, strict=True) if stride) * view.dtype.itemsize


def traffic(ops: Iterable[Op]) -> int:
    """The bytes that the ops read and write, assuming that repeated reads hit the cache."""
    moved = Counter[tuple[Buffer, bool]]()
    for op in ops:
        if op.view and op.view.buffer.literal is None:
            own = op.view.size * op.dtype.itemsize if op.picks else distinct_bytes(op.view)
            moved[op.view.buffer, op.kind == "load"] += own
    return sum(min(nbytes, buffer.nbytes) for (buffer, _), nbytes in moved.items())


def microseconds(nbytes: int, work: int, threads: int) -> float:
    return _LAUNCH + max(nbytes / _BYTES, work / (_OPERATIONS * min(threads, _BUSY)))
