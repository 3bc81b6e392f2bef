"""Which steps one thread runs, and which the host launches across the device."""

import itertools
from collections import Counter

from flatgrad.ad.compiler.program import (
    WORLD,
    Block,
    BranchStep,
    CallStep,
    Kernel,
    LoopStep,
    MapStep,
    ProductStep,
    Step,
)
from flatgrad.ad.compiler.rows.fusion import fuse_rows
from flatgrad.ad.compiler.rows.step import RowStep

_SMALL = 32  # elements up to which one thread is as quick as a launch
_SMALL_IN_LOOP = 4096  # the same where the alternative also returns to the host on every trip
_PER_ELEMENT = 16  # the operations that an element stands for, in a step that is not a kernel
_MANY = 32  # members from which a map keeps the device busy with one thread each
_MOST_BUFFERS = 400  # per launch, whose arguments are limited to 4 KB


class Sequential(MapStep):
    """Steps that one thread runs: a map of one member, whose failure names no member."""

    def __init__(self, body: Block) -> None:
        super().__init__(1, body, [], [])


def is_deferred(call: CallStep) -> bool:
    """Whether a thread can leave this call for the host to make later."""
    return call.node.primitive.effect and not call.results


def _fits(step: Step, elements: float) -> bool:
    """Whether one thread can run this step, and nothing in it is wider than ``elements``."""
    if isinstance(step, Kernel | RowStep):
        return isinstance(step, Kernel) and step.size <= elements
    if isinstance(step, CallStep) and step.routine is None:
        return is_deferred(step) and step.work <= _PER_ELEMENT * elements
    if isinstance(step, ProductStep | CallStep):
        return step.work <= _PER_ELEMENT * elements
    members = step.size if isinstance(step, MapStep) else 1
    return all(_fits(inner, elements / members) for block in step.blocks for inner in block.steps)


def _collides(kernel: Kernel) -> bool:
    """Whether it adds into repeated places of a dtype that has no atomic addition."""
    return any(op.kind == "store" and op.operator and op.is_ordered and op.dtype.itemsize < 4 for op in kernel.ops)


def _is_sequential(step: Step) -> bool:
    if isinstance(step, LoopStep | BranchStep):
        return _fits(step, _SMALL_IN_LOOP)
    if isinstance(step, MapStep):
        return step.size == 1 and _fits(step, _SMALL_IN_LOOP)
    if isinstance(step, CallStep):
        return step.routine is not None and _fits(step, _SMALL_IN_LOOP)
    return _fits(step, _SMALL) or (isinstance(step, Kernel) and _collides(step))


def runs_on_threads(step: MapStep) -> bool:
    """Whether each member gets a thread. Otherwise the host launches one member's steps after another's."""
    elements = _SMALL_IN_LOOP * max(step.size // _MANY, 1)
    return isinstance(step, Sequential) or all(_fits(inner, elements) for inner in step.body.steps)


def partition(block: Block) -> None:
    """Wrap each run of small steps in a Sequential, here and in the blocks that the host steps through."""
    fuse_rows(block, _SMALL)
    users, own = Counter(buffer for step in block.steps for buffer in step.buffers), set(block.buffers)
    steps: list[Step] = []
    for sequential, group in itertools.groupby(block.steps, _is_sequential):
        for run in _pieces(list(group)) if sequential else ():
            inside = Counter(buffer for step in run for buffer in step.buffers)
            private = [b for b, count in inside.items() if b in own and count == users[b] and b.home is None]
            own.difference_update(private)
            steps.append(Sequential(Block(run, private)) if any(type(s) is not Step for s in run) else _joined(run))
        for step in () if sequential else group:
            for inner in () if isinstance(step, MapStep) and runs_on_threads(step) else step.blocks:
                partition(inner)
            steps.append(step)
    block.steps, block.buffers = steps, [buffer for buffer in block.buffers if buffer in own]


def _joined(markers: list[Step]) -> Step:
    """Steps that only say which memory is in use need no launch."""
    for marker in markers[1:]:
        markers[0].include(marker)
    return markers[0]


def _pieces(steps: list[Step]) -> list[list[Step]]:
    pieces: list[list[Step]] = [[]]
    buffers = {WORLD}
    for step in steps:
        if pieces[-1] and len(buffers.union(step.buffers)) > _MOST_BUFFERS:
            pieces.append([])
            buffers.clear()
        buffers.update(step.buffers)
        pieces[-1].append(step)
    return pieces
