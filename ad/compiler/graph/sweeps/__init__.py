"""Loops over run-time lengths whose iterations are independent, as a mask or ``x[:i]`` makes them.

The tracer says what is to become of the elements, and the target decides the loops: one element in an iteration, which
the CPU's passes put in lanes, or a chunk of elements. As with any loop, that happens before a derivative is taken.
"""

import math
from collections.abc import Sequence

from flatgrad.ad.compiler import target
from flatgrad.ad.compiler.graph.sweeps import chunks
from flatgrad.ad.compiler.graph.sweeps.serial import Assignment, Counter, Length, SerialSweep

__all__ = ["Assignment", "SerialSweep", "planned"]


def planned(lengths: Sequence[Length], bounds: Sequence[int | None], counter: Counter) -> SerialSweep:
    """The sweep that suits the present target. A length may have no bound."""
    most = math.prod(chunks.FEWEST if bound is None else bound for bound in bounds)
    is_wide = target.current().is_gpu and most >= chunks.FEWEST
    return (chunks.ChunkedSweep if is_wide else SerialSweep)(lengths, bounds, counter)
