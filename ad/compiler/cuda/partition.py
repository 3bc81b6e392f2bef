"""Partitions steps into launches: small ones share one thread or thread group, and large ones use the whole grid."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from flatgrad.ad.compiler.cuda.repeats import RepeatStep, repeat
from flatgrad.ad.compiler.cuda.rows.fusion import fuse_row_tiles, fuse_rows
from flatgrad.ad.compiler.cuda.rows.step import RowStep
from flatgrad.ad.compiler.cuda.schedule.groups import collides, is_for_one_thread
from flatgrad.ad.compiler.kernels.program import (
    WORLD,
    Block,
    BranchStep,
    Buffer,
    CallStep,
    Kernel,
    LoopStep,
    MapStep,
    ProductStep,
    Step,
)
from flatgrad.ad.compiler.target import SMALL_IN_LOOP

_SMALL = 32  # elements up to which one thread is as quick as a launch
_GROUP = 32  # the factor by which that limit grows for a thread group
_PER_ELEMENT = 16  # operations that count as one element, in a step that is not a kernel
_MANY = 32  # batch elements from which a map keeps the device busy with one thread each
_MOST_BUFFERS = 400  # per launch, whose arguments are limited to 4 KB
_MOST_HELD = 2**20  # the largest array, in bytes, whose lifetime may be extended to save a launch


class Sequential(MapStep):
    """Steps that one thread or thread group runs. It is a map of size 1, whose errors report no batch index."""

    def __init__(self, body: Block) -> None:
        super().__init__(1, body, [], [])


def is_deferred(call: CallStep) -> bool:
    """Whether a thread can log this call for the host to make after the kernel."""
    return call.node.primitive.effect and not call.results


def _fits(step: Step, alone: float, shared: float) -> bool:
    """Whether the step can run inside one launch, with at most ``alone`` elements of serial work, and ``shared``
    elements of work that a thread group divides."""
    if isinstance(step, RowStep | RepeatStep):
        return False
    elements = alone if is_for_one_thread(step) else shared
    if isinstance(step, Kernel):
        return step.size <= elements
    if isinstance(step, CallStep) and step.routine is None:
        return is_deferred(step) and step.work <= _PER_ELEMENT * elements
    if isinstance(step, ProductStep | CallStep):
        return step.work <= _PER_ELEMENT * elements * (2 if elements > alone else 1)
    if isinstance(step, MapStep):
        alone = shared = alone / step.size
    return all(_fits(inner, alone, shared) for block in step.blocks for inner in block.steps)


@dataclass(frozen=True)
class LaunchPolicy:
    has_groups: bool
    has_rows: bool

    @property
    def _small(self) -> int:
        return _SMALL * (_GROUP if self.has_groups else 1)

    def _is_sequential(self, step: Step) -> bool:
        if isinstance(step, LoopStep | BranchStep):
            return _fits(step, SMALL_IN_LOOP, SMALL_IN_LOOP)
        if isinstance(step, MapStep):
            return step.size == 1 and _fits(step, SMALL_IN_LOOP, SMALL_IN_LOOP)
        if isinstance(step, CallStep):
            return step.routine is not None and _fits(step, SMALL_IN_LOOP, SMALL_IN_LOOP)
        return _fits(step, _SMALL, self._small) or (isinstance(step, Kernel) and any(map(collides, step.ops)))

    def is_one_launch(self, step: Step) -> bool:
        """Whether the step is a map that gives each batch element its own threads.

        Any other map launches the steps of one batch element after another.
        """
        if not isinstance(step, MapStep) or isinstance(step, RepeatStep | Sequential):
            return isinstance(step, Sequential)
        alone = SMALL_IN_LOOP * max(step.size // _MANY, 1)
        shared = SMALL_IN_LOOP * step.size if self.has_groups else alone
        return all(_fits(inner, alone, shared) for inner in step.body.steps)

    def _has_inner_launches(self, step: Step) -> bool:
        """Whether the step contains steps that are separate launches."""
        return bool(step.blocks) and not self._is_sequential(step) and not self.is_one_launch(step)

    def with_repeats(self, block: Block, constants: dict[Buffer, np.ndarray]) -> int | None:
        """Unroll the block's counted loops.

        Returns a bound on its launches, or None if that is only known at run time.
        """
        launches: dict[Step, int] = {}
        for step in filter(self._has_inner_launches, block.steps):
            counts = [self.with_repeats(inner, constants) for inner in step.blocks]
            launches.update({step: counts[0]} if counts[0] is not None else {})
        repeat(block, launches, constants)
        outer = list(filter(self._has_inner_launches, block.steps))
        repeats = [step.size * step.launches for step in outer if isinstance(step, RepeatStep)]
        return len(block.steps) + sum(repeats) if len(repeats) == len(outer) else None

    def apply(self, block: Block) -> None:
        """Wrap each run of small steps in a ``Sequential``, here and in nested blocks of separate launches."""
        if self.has_rows:
            fuse_row_tiles(block, self._is_sequential)
            fuse_rows(block, self._small)
        users, own = Counter(buffer for step in block.steps for buffer in step.buffers), set(block.buffers)
        steps: list[Step] = []
        for sequential, alike in itertools.groupby(_in_few_runs(block.steps, self._is_sequential), self._is_sequential):
            for run in _pieces(list(alike)) if sequential else ():
                if _needs_no_group(run):
                    steps += run
                    continue
                inside = Counter(buffer for step in run for buffer in step.buffers)
                private = [b for b, count in inside.items() if b in own and count == users[b] and b.home is None]
                own.difference_update(private)
                steps.append(Sequential(Block(run, private)))
            for step in () if sequential else alike:
                for inner in step.blocks if self._has_inner_launches(step) else ():
                    self.apply(inner)
                steps.append(step)
        block.steps, block.buffers = steps, [buffer for buffer in block.buffers if buffer in own]


def _in_few_runs(steps: list[Step], is_small: Callable[[Step], bool]) -> list[Step]:
    """Reorder independent steps so that the small ones form few consecutive runs."""
    done, run, after = list[Step](), list[Step](), list[Step]()
    running, passed = Step(), Step()
    for step in steps:
        if not is_small(step):
            after.append(step)
            passed.include(step)
            continue
        if after and (not run or step.conflicts(passed)):
            if running.conflicts(passed) or any(buffer.nbytes > _MOST_HELD for buffer in running.buffers):
                done += run
                run, running = [], Step()
            done += after
            after, passed = [], Step()
        run.append(step)
        running.include(step)
    return [*done, *run, *after]


def _needs_no_group(run: list[Step]) -> bool:
    """Whether a run needs no ``Sequential``: it has only liveness markers, and at most one array operation, which gets
    a launch of its own."""
    real = [step for step in run if type(step) is not Step]
    return len(real) < 2 and all(not s.blocks and not is_for_one_thread(s) and not _fits(s, 0, _SMALL) for s in real)


def _pieces(steps: list[Step]) -> list[list[Step]]:
    """Split a run of steps so that no launch takes more than ``_MOST_BUFFERS`` arguments."""
    pieces: list[list[Step]] = [[]]
    buffers = {WORLD}
    for step in steps:
        if pieces[-1] and len(buffers.union(step.buffers)) > _MOST_BUFFERS:
            pieces.append([])
            buffers.clear()
        buffers.update(step.buffers)
        pieces[-1].append(step)
    return pieces
