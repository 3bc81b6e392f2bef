"""Copies a long program's arguments to fixed addresses if they keep moving, as slices of a data set do.

A CUDA graph is valid for one set of addresses, and launching or capturing thousands of kernels takes far longer than
the copies.
"""

import itertools
from collections.abc import Container, Sequence

from flatgrad.ad.compiler.cuda.libraries import aligned, duplicate
from flatgrad.ad.compiler.cuda.repeats import RepeatStep
from flatgrad.ad.compiler.kernels.program import Buffer, Program, Step, View

_FEWEST_LAUNCHES = 100
_BYTES_PER_LAUNCH = 5e6  # bytes that the device copies while the host makes one launch
_MISSES = 8  # graph cache misses to allow while CuPy's memory pool settles


def _launches(steps: Sequence[Step], kernels: Container[Step]) -> int:
    opened = (step for step in steps if step not in kernels)
    inner = ((step, _launches(block.steps, kernels)) for step in opened for block in step.blocks)
    return len(steps) + sum(count * (step.size if isinstance(step, RepeatStep) else 1) for step, count in inner)


class Staging:
    """The staging area. ``size``, in bytes, is 0 until the copies prove necessary."""

    def __init__(self, program: Program, kernels: Container[Step]) -> None:
        self._inputs, self._outputs = program.inputs, program.outputs
        buffers = list(dict.fromkeys(view.buffer for view in program.inputs + program.outputs))
        *starts, self._staged_bytes = itertools.accumulate((aligned(buffer.nbytes) for buffer in buffers), initial=0)
        self._offsets = dict(zip(buffers, starts, strict=True))
        cost = _FEWEST_LAUNCHES + 4 * len(buffers) + self._staged_bytes / _BYTES_PER_LAUNCH
        self._is_worth_it = _launches(program.body.steps, kernels) > cost
        self.size = self._calls = 0

    def consider(self, misses: int) -> None:
        """Decide before each call whether to start staging. ``misses`` counts the graph cache misses so far."""
        self._calls += 1
        if self._is_worth_it and misses > _MISSES + self._calls // 4:
            self.size = self._staged_bytes

    def copied_in(self, addresses: dict[Buffer, int], start: int) -> dict[Buffer, int]:
        """Copy the inputs to the staging area at ``start``, if it is in use. Returns the addresses for the program."""
        if not self.size:
            return addresses
        own = {buffer: start + offset for buffer, offset in self._offsets.items()}
        _copy(self._inputs, own, addresses)
        return addresses | own

    def copy_out(self, addresses: dict[Buffer, int], used: dict[Buffer, int]) -> None:
        _copy(self._outputs if self.size else [], addresses, used)


def _copy(views: Sequence[View], to: dict[Buffer, int], source: dict[Buffer, int]) -> None:
    for view in views:
        duplicate(to[view.buffer], source[view.buffer], view.buffer.nbytes)
