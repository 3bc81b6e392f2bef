"""Sweeps: loops over lengths that are known only at run time, as a mask or ``x[:i]`` gives, with independent
iterations.

The tracer describes the work per element, and the target chooses the loops: one element per iteration, which the CPU's
passes vectorise, or a chunk per iteration on a GPU. As with any loop, this happens before derivatives are taken.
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
