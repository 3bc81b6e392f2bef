"""Steps that a thread group runs together: each array's elements are shared out, and each thread computes
the scalars for itself."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flatgrad.ad.compiler.cuda.schedule import grids, reductions
from flatgrad.ad.compiler.cuda.schedule.grids import WARP, power_up_to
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
_BUSY = 2**16  # threads that a large card runs without making each other wait
_MEETING = 10  # operations that a step's way through shared memory costs a warp
_IN_REGISTERS = 64  # elements past which a lone thread's arrays are in memory
_USUAL_ITERATIONS, _ROWS_AT_ONCE = 16, 4


def collides(op: Op) -> bool:
    """Whether it adds into repeated places of a dtype that has no atomic addition."""
    return op.kind == "store" and bool(op.operator) and op.is_ordered and op.dtype.itemsize < 4


def is_for_one_thread(step: Step) -> bool:
    """Whether its elements must take their turns, or it is not made of elements."""
    if not isinstance(step, Kernel):
        return isinstance(step, CallStep)
    return any(op.kind == "check" or op.is_contested or collides(op) for op in step.ops)


def _is_scalar(step: Step) -> bool:
    return isinstance(step, Kernel) and step.size == 1 and all(op.kind != "reduce" for op in step.ops)


def _duration(steps: Sequence[Step], width: int) -> float:
    """In operations of one thread."""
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
                # In registers there are no loads and stores, and the elements overlap in time.
                total += work * (3 if size > _IN_REGISTERS else 1 / 4)
            else:
                turns = size if is_for_one_thread(step) else -(-size // width)
                total += work * turns / max(size, 1) + _MEETING * (2 if width > WARP else 1)
    return total


def best_width(step: MapStep) -> int:
    """How many threads take a batch element. Many threads finish one sooner, but fewer batch elements then run at
    once."""
    return min(_WIDTHS, key=lambda width: _duration(step.body.steps, width) * max(step.size * width / _BUSY, 1))


@dataclass(frozen=True)
class GroupPlanner(Planner):
    """A local is a scalar of which each thread has a copy, so it is none of those that only ``some_write``."""

    some_write: frozenset[Buffer] = frozenset()

    @classmethod
    def of(cls, batch_element: MapStep) -> "GroupPlanner":
        steps = (s for s in walk(batch_element.body.steps) if isinstance(s, Kernel | ProductStep | CallStep | MapStep))
        return cls(some_write=frozenset(buffer for step in steps if not _is_scalar(step) for buffer in step.writes))

    def may_be_local(self, buffer: Buffer) -> bool:
        return buffer.size == 1 and buffer not in self.some_write


def _as_kernel(product: ProductStep, width: int) -> Kernel:
    """Where there are enough, a thread takes several rows at once, and reads the right matrix once for all of them."""
    b, (*stack, rows, columns), dtype = product.b, product.c.shape, product.c.dtype
    together = math.gcd(rows, power_up_to(min(product.c.size // width, _ROWS_AT_ONCE)))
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
    """With a ``width`` of 1 it is a plain Sequencer. Its statements still need ``passes.barriers``."""

    width = 1

    def step(self, step: Step) -> list[Statement]:
        if self.width == 1:
            return super().step(step)
        if isinstance(step, Kernel) and _is_scalar(step):
            return list(map(Elements(step, self.checks, self.pointer).statement, step.ops))
        if isinstance(step, ProductStep):
            return [self._shared_out(_as_kernel(step, self.width), step.add)]
        if isinstance(step, Kernel) and not is_for_one_thread(step):
            return [self._shared_out(step, False)]
        # All threads make a check, and so fail together.
        is_check = isinstance(step, Kernel) and any(op.kind == "check" for op in step.ops)
        is_alone = (isinstance(step, Kernel) and not is_check) or (isinstance(step, CallStep) and step.routine)
        body = super().step(step)
        return [grids.shared_out(Scalar(ir.INT), 1, body, self.width)] if is_alone else body

    def _shared_out(self, kernel: Kernel, adds: bool) -> Statement:
        elements, at = Elements(kernel, self.checks, self.pointer), Scalar(ir.INT)
        if elements.reduces:
            return self._reduced(reductions.ReducingKernel(elements), adds)
        body = grids.split(at, elements.counters, elements.shape) + [grids.statement(elements, op) for op in kernel.ops]
        return grids.shared_out(at, kernel.size, body, self.width)

    def _reduced(self, reduction: reductions.ReducingKernel, adds: bool) -> Statement:
        """With few results, several ``lanes`` share each: part of a warp, or the whole thread group."""
        at, result, k = (Scalar(ir.INT) for _ in range(3))
        lanes = power_up_to(min(self.width // reduction.results, reduction.count // 2))
        lanes = lanes if lanes == self.width else min(lanes, WARP)
        totals, starts = reductions.new_totals(reduction.elements.reduces)
        position = _skewed(k, result, reduction.count) if lanes == 1 and _has_conflicts(reduction) else k
        body: Body = [
            ir.Let(result, grids.over(at, lanes)),
            *reduction.at(result),
            *starts,
            grids.shared_out(k, reduction.count, reduction.element(position, totals), lanes),
            *reductions.across(totals, lanes),
            ir.If(grids.below(grids.lane(lanes), 1), reduction.stores(totals, adds)),
        ]
        return grids.shared_out(at, reduction.results * lanes, body, self.width)


def _has_conflicts(reduction: reductions.ReducingKernel) -> bool:
    """Whether neighbouring threads would read rows that start in the same few banks of shared memory."""
    elements = reduction.elements
    kept = [axis for axis, is_reduced in enumerate(elements.reduced) if not is_reduced]
    strides = [view.strides[kept[-1]] for op, view in elements.views.items() if kept and op.kind == "load"]
    return any(stride and math.gcd(stride, WARP) >= 4 for stride in strides)


def _skewed(k: Expr, result: Expr, count: int) -> Expr:
    """Each result starts at another element, and wraps round."""
    narrow = np.dtype(np.uint32)
    both = ir.Apply(cast, [ir.affine((k, 1), (result, 1))], narrow)
    return ir.Apply(cast, [ir.Apply(TABLE["fmod"], [both, ir.Const(narrow.type(count))], narrow)], ir.INT)
