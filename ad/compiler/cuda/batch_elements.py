"""Schedules a map as one launch, with a thread or a thread group for each batch element."""

import dataclasses
from collections import Counter
from typing import NamedTuple

from flatgrad.ad.compiler.cuda.partition import Sequential
from flatgrad.ad.compiler.cuda.schedule import grids
from flatgrad.ad.compiler.cuda.schedule.barriers import with_barriers
from flatgrad.ad.compiler.cuda.schedule.grids import WARP
from flatgrad.ad.compiler.cuda.schedule.groups import GroupPlanner, GroupSequencer
from flatgrad.ad.compiler.cuda.tapes import Transfer
from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir.nodes import Body, Builtin, Handle, LoopKind, Pointer, Procedure, Scalar, Statement, Style
from flatgrad.ad.compiler.ir.passes import run_passes
from flatgrad.ad.compiler.kernels.buffers import ALIGNMENT, Plan, Planner
from flatgrad.ad.compiler.kernels.program import Buffer, CallStep, LoopStep, MapStep, ProductStep, Step, walk
from flatgrad.ad.compiler.schedule.steps import builtin, runtime

_MOST_ARENAS = 2**30  # bytes, in total, of the arenas of the batch elements that run at once
_STACK = 4096  # bytes of locals per thread, which the driver reserves for every thread that the card can hold
_SHARED = 45 * 2**10  # bytes of shared memory per block; this leaves a little for reductions
_WARPS_IN_BLOCK = 4  # warps that share one copy of the weights


class _ThreadPlanner(Planner):
    """Prefers local variables: the device coalesces a warp's accesses to its locals, but not to its arenas."""

    def may_be_local(self, buffer: Buffer) -> bool:
        return buffer.nbytes <= _STACK // 4


class LaunchConfig(NamedTuple):
    """A map's launch configuration: ``groups`` thread groups of ``width`` threads, each with its own arena."""

    width: int
    groups: int
    plan: Plan

    @classmethod
    def of(cls, step: MapStep, width: int) -> "LaunchConfig":
        plan = (_ThreadPlanner(_STACK) if width == 1 else GroupPlanner.of(step)).plan(step.body)
        most = _MOST_ARENAS // max(plan.size, 1) if width == 1 else min(_MOST_ARENAS // max(plan.size, 1), 2**13)
        return cls(width, max(min(step.size, most), 1), plan)

    @property
    def block(self) -> int | None:
        """The number of threads in a block, or None if any will do."""
        if self.width != WARP:
            return self.width if self.width > 1 else None
        return WARP * (_WARPS_IN_BLOCK if self.groups >= 512 and _WARPS_IN_BLOCK * self.plan.size <= _SHARED else 1)


def _weights(step: MapStep, capacity: int) -> list[Buffer]:
    """The read-only arrays that every batch element reads in a loop, up to ``capacity`` bytes in all.

    Operands of matrix products come first.
    """
    repeated = (inner for loop in walk(step.body.steps) if isinstance(loop, LoopStep) for inner in walk([loop]))
    uses = Counter[Buffer]()
    for inner in repeated:
        uses.update(dict.fromkeys(() if inner.blocks else inner.reads, 100 if isinstance(inner, ProductStep) else 1))
    chosen, stacks = [], {part.whole.buffer for part in step.parts}
    for buffer, _ in uses.most_common():
        is_constant = buffer in step.reads and buffer not in step.writes and buffer not in stacks
        if is_constant and not buffer.is_batch_element and buffer.size > 1 and buffer.nbytes + ALIGNMENT <= capacity:
            chosen.append(buffer)
            capacity -= buffer.nbytes + ALIGNMENT
    return chosen


class BatchSequencer(GroupSequencer):
    """Generates a map's launch. Its parameters are the arenas, followed by the step's buffers."""

    is_interleaved = False

    def batch_elements(self, step: MapStep, config: LaunchConfig, is_interleaved: bool) -> Procedure:
        self.arena, self.width, self.is_interleaved = Pointer(Handle.BYTE), config.width, is_interleaved
        parameters = {buffer: self.new(buffer) for buffer in step.buffers}
        self.plan = Plan(maps={step: config.plan})
        loop = self.map(step, offset=0)
        loop.kind = LoopKind.BATCH if isinstance(step, Sequential) else LoopKind.THREADS
        loop.width, loop.group_size = config.groups, config.width
        start: Body = [runtime(Builtin.INTERLEAVE)] if is_interleaved else []
        start = self._in_shared_memory(step, config, loop, parameters) if config.width > 1 else start
        pointers = [self.arena, *parameters.values()]
        function = Procedure(pointers, [*start, loop], Style.ENTRY, frozenset(pointers), True, config.block)
        function = run_passes(function, has_lanes=False)
        if config.width == 1:
            return function
        body = [*function.body[:-1], *with_barriers(function.body[-1:], config.width)]
        return dataclasses.replace(function, body=body, is_cooperative=True)

    def _in_shared_memory(
        self, step: MapStep, config: LaunchConfig, loop: ir.For, parameters: dict[Buffer, Pointer]
    ) -> list[Statement]:
        """Move the arenas and the weights to shared memory, if they fit. Returns the block's prologue."""
        assert config.block and loop.scratch
        body, arenas = list[Statement](), config.block // config.width * config.plan.size
        if 0 < arenas <= _SHARED:
            body.append(ir.Alloc(shared := Pointer(Handle.BYTE), arenas, shared=True))
            own = ir.affine((builtin(Builtin.THREAD_GROUP, ir.INT, config.width), config.plan.size))
            loop.scratch = ir.Scratch(loop.scratch.pointer, ir.Address(shared, own), 0)
        for buffer in _weights(step, _SHARED - arenas * (arenas <= _SHARED)):
            copy, at = parameters[buffer], Scalar(ir.INT)
            parameters[buffer] = Pointer(copy.dtype)
            fetch = ir.Store(copy, at, ir.Load(parameters[buffer], at))
            body += [
                ir.Alloc(copy, buffer.size, shared=True),
                grids.distributed(at, buffer.size, [fetch], config.block),
            ]
        return [*body, runtime(Builtin.BARRIER, config.block)]

    def step(self, step: Step) -> list[Statement]:
        if not isinstance(step, Transfer):
            return super().step(step)
        places = [self.address(view) for view in (step.element, step.words, step.blank) if view]
        return [runtime(Builtin.COLLECT if step.blank else Builtin.SPREAD, step.element.size, *places)]

    def counted(self, loop: LoopStep, counter: Scalar, limit: Scalar, iteration: Body) -> Body:
        """In a reverse loop, threads with fewer iterations idle at first, so that a warp reads the same tape record."""
        if not (self.is_interleaved and loop.reverse and loop.xs and loop.limit.buffer.literal is None):
            return super().counted(loop, counter, limit, iteration)
        start = Scalar(ir.INT)
        waiting = ir.Let(start, ir.affine((limit, 1), (builtin(Builtin.LARGEST, ir.INT, limit), -1)))
        return [waiting, ir.For(counter, start, limit, [ir.If(grids.below(counter, 0), [], iteration)])]

    def host(self, call: CallStep, number: int) -> Statement:
        parts = [(self.address(view), view.size * view.dtype.itemsize) for view in call.operands]
        return runtime(Builtin.DEFER, number, *(item for part in parts for item in part))
