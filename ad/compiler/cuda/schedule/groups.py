"""Schedules the steps that one thread group runs.

Array elements are distributed over the threads, and every thread computes the scalars redundantly.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flatgrad.ad.compiler.cuda.schedule import grids, reductions
from flatgrad.ad.compiler.cuda.schedule.grids import WARP, floor_power_of_two
from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir.nodes import Body, Expr, Scalar, Statement
from flatgrad.ad.compiler.kernels.buffers import Planner
from flatgrad.ad.compiler.kernels.program import (
    Buffer,
    CallStep,
    Kernel,
    LoopStep,
    MapStep,
    Op,
    ProductStep,
    Step,
    View,
    walk,
)
from flatgrad.ad.compiler.schedule.elements import Elements
from flatgrad.ad.compiler.schedule.steps import Sequencer
from flatgrad.ad.primitives.elementwise import TABLE, add, cast, multiply

_WIDTHS = (1, WARP, 64, 128, 256)
_BUSY = 2**16  # threads that a large GPU runs concurrently
_EXCHANGE = 10  # the cost to a warp, in operations, of passing a step's results through shared memory
_IN_REGISTERS = 64  # elements beyond which a single thread's arrays spill to memory
_USUAL_ITERATIONS, _ROWS_AT_ONCE = 16, 4


def collides(op: Op) -> bool:
    """Whether the op is a scatter-add with possible conflicts, in a dtype that has no atomic addition."""
    return op.kind == "store" and bool(op.operator) and op.is_ordered and op.dtype.itemsize < 4


def is_for_one_thread(step: Step) -> bool:
    """Whether the step must run in one thread: it is a call, or a kernel whose elements must run in order."""
    if not isinstance(step, Kernel):
        return isinstance(step, CallStep)
    return any(op.kind == "check" or op.is_contested or collides(op) for op in step.ops)


def _is_scalar(step: Step) -> bool:
    return isinstance(step, Kernel) and step.size == 1 and all(op.kind != "reduce" for op in step.ops)


def _duration(steps: Sequence[Step], width: int) -> float:
    """The estimated time for a group of ``width`` threads, in operations of one thread."""
    total = 0.0
    for step in steps:
        if step.blocks:
            most = step.most if isinstance(step, LoopStep) else step.size if isinstance(step, MapStep) else 1
            total += min(most or _USUAL_ITERATIONS, 100) * max(_duration(block.steps, width) for block in step.blocks)
        elif _is_scalar(step) or not isinstance(step, Kernel | ProductStep | CallStep):
            total += step.work
        else:
            size = step.size if isinstance(step, Kernel) else step.work
            work = step.work * (3 if isinstance(step, ProductStep) else 1)
            if width == 1:
                # Arrays in registers need no loads or stores, and their elements are pipelined.
                total += work * (3 if size > _IN_REGISTERS else 1 / 4)
            else:
                rounds = size if is_for_one_thread(step) else -(-size // width)
                total += work * rounds / max(size, 1) + _EXCHANGE * (2 if width > WARP else 1)
    return total


def best_width(step: MapStep) -> int:
    """The number of threads per batch element.

    More finish each one sooner, but fewer batch elements then run at once.
    """
    return min(_WIDTHS, key=lambda width: _duration(step.body.steps, width) * max(step.size * width / _BUSY, 1))


@dataclass(frozen=True)
class GroupPlanner(Planner):
    """A local is a scalar that every thread has a copy of. A buffer that only ``some_write`` cannot be one."""

    some_write: frozenset[Buffer] = frozenset()

    @classmethod
    def of(cls, batch_element: MapStep) -> "GroupPlanner":
        steps = (s for s in walk(batch_element.body.steps) if isinstance(s, Kernel | ProductStep | CallStep | MapStep))
        return cls(some_write=frozenset(buffer for step in steps if not _is_scalar(step) for buffer in step.writes))

    def may_be_local(self, buffer: Buffer) -> bool:
        return buffer.size == 1 and buffer not in self.some_write


def _as_kernel(product: ProductStep, width: int) -> Kernel:
    """A product as a reduction kernel.

    If there are enough rows, a thread takes several, and reads the right-hand matrix once for all of them.
    """
    b, (*stack, rows, columns), dtype = product.b, product.c.shape, product.c.dtype
    together = math.gcd(rows, floor_power_of_two(min(product.c.size // width, _ROWS_AT_ONCE)))
    shape = (*stack, rows // together, columns, b.shape[-2])
    ops = [right := Op("load", dtype, view=View(b.buffer, shape, (*b.strides[:-2], 0, *b.strides[:-3:-1]), b.offset))]
    for first in range(together):
        a, c = (
            view.slice([*map(range, stack), range(first, rows, together), range(view.shape[-1])])
            for view in (product.a, product.c)
        )
        left = Op("load", dtype, view=View(a.buffer, shape, (*a.strides[:-1], 0, a.strides[-1]), a.offset))
        term, total = (
            Op("apply", dtype, (left, right), operator=multiply),
            View(c.buffer, shape, (*c.strides, 0), c.offset),
        )
        ops += [left, term, Op("reduce", dtype, (term,), total, operator=add, detail=dtype.type(0))]
    return Kernel(shape, ops)


class GroupSequencer(Sequencer):
    """With a ``width`` of 1 this is a plain ``Sequencer``.

    The statements that it gives still need ``with_barriers``.
    """

    width = 1

    def step(self, step: Step) -> list[Statement]:
        if self.width == 1:
            return super().step(step)
        if isinstance(step, Kernel) and _is_scalar(step):
            return list(map(Elements(step, self.checks, self.pointer).statement, step.ops))
        if isinstance(step, ProductStep):
            return [self._distributed(_as_kernel(step, self.width), step.add)]
        if isinstance(step, Kernel) and not is_for_one_thread(step):
            return [self._distributed(step, False)]
        # Every thread evaluates a check, so that they all fail together.
        is_check = isinstance(step, Kernel) and any(op.kind == "check" for op in step.ops)
        is_alone = (isinstance(step, Kernel) and not is_check) or (isinstance(step, CallStep) and step.routine)
        body = super().step(step)
        return [grids.distributed(Scalar(ir.INT), 1, body, self.width)] if is_alone else body

    def _distributed(self, kernel: Kernel, adds: bool) -> Statement:
        elements, at = Elements(kernel, self.checks, self.pointer), Scalar(ir.INT)
        if elements.reduces:
            return self._reduced(reductions.ReducingKernel(elements), adds)
        body = grids.split(at, elements.counters, elements.shape) + [grids.statement(elements, op) for op in kernel.ops]
        return grids.distributed(at, kernel.size, body, self.width)

    def _reduced(self, reduction: reductions.ReducingKernel, adds: bool) -> Statement:
        """A reduction. With few results, several ``lanes`` share each one: part of a warp, or the whole group."""
        at, result, k = (Scalar(ir.INT) for _ in range(3))
        lanes = floor_power_of_two(min(self.width // reduction.results, reduction.count // 2))
        lanes = lanes if lanes == self.width else min(lanes, WARP)
        totals, starts = reductions.new_totals(reduction.elements.reduces)
        position = _skewed(k, result, reduction.count) if lanes == 1 and _has_conflicts(reduction) else k
        body: Body = [
            ir.Let(result, grids.over(at, lanes)),
            *reduction.at(result),
            *starts,
            grids.distributed(k, reduction.count, reduction.element(position, totals), lanes),
            *reductions.all_reduce(totals, lanes),
            ir.If(grids.below(grids.lane(lanes), 1), reduction.stores(totals, adds)),
        ]
        return grids.distributed(at, reduction.results * lanes, body, self.width)


def _has_conflicts(reduction: reductions.ReducingKernel) -> bool:
    """Whether neighbouring threads would read rows with shared-memory bank conflicts."""
    elements = reduction.elements
    kept = [axis for axis, is_reduced in enumerate(elements.reduced) if not is_reduced]
    strides = [view.strides[kept[-1]] for op, view in elements.views.items() if kept and op.kind == "load"]
    return any(stride and math.gcd(stride, WARP) >= 4 for stride in strides)


def _skewed(k: Expr, result: Expr, count: int) -> Expr:
    """``(k + result) % count``: each result starts at a different element, which avoids bank conflicts."""
    narrow = np.dtype(np.uint32)
    both = ir.Apply(cast, [ir.affine((k, 1), (result, 1))], narrow)
    return ir.Apply(cast, [ir.Apply(TABLE["fmod"], [both, ir.Const(narrow.type(count))], narrow)], ir.INT)
