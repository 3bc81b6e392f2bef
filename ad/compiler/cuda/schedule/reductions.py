"""Reductions on a GPU: across the threads of a group, and as grid-wide launches."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from flatgrad.ad.compiler.cuda.schedule import grids
from flatgrad.ad.compiler.cuda.schedule.grids import MOST_THREADS, WARP, below, floor_power_of_two, lane
from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir.nodes import Body, Builtin, Expr, Handle, LoopKind, Pointer, Procedure, Scalar, Statement
from flatgrad.ad.compiler.kernels.program import Op
from flatgrad.ad.compiler.schedule.elements import Elements, combined
from flatgrad.ad.compiler.schedule.steps import ZERO, builtin, runtime

_LONG = 32  # elements per thread beyond which a second launch beats an underused GPU
_LEAST_EACH = 4  # the fewest elements per thread
_SECTOR = 8  # adjacent elements that fill a memory sector
_SHARED_BYTES = 1024  # bytes of shared memory for the totals that are combined at once

Totals = Mapping[Op, Scalar]


def new_totals(reduces: list[Op]) -> tuple[Totals, list[Statement]]:
    """An accumulator for each reduction, and the statements that initialise them."""
    totals = {op: Scalar(op.dtype, mutable=True) for op in reduces}
    return totals, [ir.Let(total, ir.Const(op.detail)) for op, total in totals.items()]


def added(op: Op, totals: Totals, value: Expr) -> Statement:
    return ir.Assign(totals[op], combined(op, totals[op], value))


def all_reduce(totals: Totals, width: int, apart: int = 1) -> list[Statement]:
    """An all-reduce: each thread gets the total over the lanes of its group that are a multiple of ``apart`` away."""
    body: list[Statement] = []
    in_warp = min(width, WARP)
    for op, total in totals.items():
        for bit in reversed(range(apart.bit_length() - 1, in_warp.bit_length() - 1)):
            other = Scalar(op.dtype)
            body.append(ir.Let(other, builtin(Builtin.FROM_LANE, op.dtype, total, 2**bit, in_warp)))
            body.append(added(op, totals, other))
    each = width // WARP * apart * max((op.dtype.itemsize for op in totals), default=1)
    ops, at_once = list(totals) if width > WARP else [], max(_SHARED_BYTES // max(each, 1), 1)
    for first in range(0, len(ops), at_once):
        body += _across_warps({op: totals[op] for op in ops[first : first + at_once]}, width, apart, each)
    return body


def _across_warps(totals: Totals, width: int, apart: int, nbytes: int) -> list[Statement]:
    """Combine the totals of a group's warps, through ``nbytes`` of shared memory for each total."""
    slots, warp, size = {op: Pointer(op.dtype) for op in totals}, Scalar(ir.INT), max(nbytes, _SHARED_BYTES)
    own = ir.affine((builtin(Builtin.THREAD_GROUP, ir.INT, WARP), apart), (lane(apart), 1))
    body: list[Statement] = [
        ir.Point(slot, builtin(Builtin.SHARED_MEMORY, Handle.BYTE, size, k * nbytes))
        for k, slot in enumerate(slots.values())
    ]
    body.append(ir.If(below(lane(WARP), apart), [ir.Store(slot, own, totals[op]) for op, slot in slots.items()]))
    body.append(runtime(Builtin.BARRIER, width))
    body += [ir.Assign(totals[op], ir.Load(slot, lane(apart))) for op, slot in slots.items()]
    each = [added(op, totals, ir.Load(slot, ir.affine((warp, apart), (lane(apart), 1)))) for op, slot in slots.items()]
    body.append(ir.For(warp, ir.integer(1), ir.integer(width // WARP), each, LoopKind.UNROLLED))
    return [*body, runtime(Builtin.BARRIER, width)]


class ReducingKernel:
    """A kernel with ``results`` outputs, each a reduction of ``count`` elements."""

    def __init__(self, elements: Elements) -> None:
        self.elements = elements
        axes = [[axis for axis, flag in enumerate(elements.reduced) if flag == which] for which in (False, True)]
        self._kept, self._reduced = ([elements.shape[axis] for axis in some] for some in axes)
        self._outer, self._inner = ([elements.counters[axis] for axis in some] for some in axes)
        self.results, self.count = math.prod(self._kept), math.prod(self._reduced)

    def at(self, result: Expr) -> list[Statement]:
        return grids.split(result, self._outer, self._kept)

    def element(self, k: Expr, totals: Totals) -> list[Statement]:
        return grids.split(k, self._inner, self._reduced) + [
            added(op, totals, self.elements.names[op.args[0]]) if op in totals else grids.statement(self.elements, op)
            for op in self.elements.ops
        ]

    def stores(self, totals: Totals, adds: bool = False) -> Body:
        """Store the totals. With ``adds``, combine each with the value already there."""
        elements, body = self.elements, list[Statement](ir.Let(counter, ZERO) for counter in self._inner)
        for op, total in totals.items():
            old = ir.Load(elements.pointer(op), elements.index(op))
            body.append(elements.store(op, combined(op, old, total) if adds else total))
        return body


class GridLaunch(NamedTuple):
    function: Procedure
    threads: int


class _GroupShape(NamedTuple):
    """A thread group computes ``apart`` adjacent results, with ``lanes`` threads for each."""

    lanes: int
    apart: int

    @classmethod
    def of(cls, results: int, count: int, by_columns: bool, widest: int) -> "_GroupShape":
        apart = 1 if not by_columns else WARP if results >= 1024 else floor_power_of_two(min(2 * results - 1, _SECTOR))
        least = 1 if by_columns else floor_power_of_two(min(count // 2, WARP))
        lanes = max(floor_power_of_two(min(count // _LEAST_EACH, MOST_THREADS // results, widest // apart)), least)
        return cls(lanes, apart if lanes > 1 else 1)


class GridReduction(ReducingKernel):
    """A grid-wide reduction with coalesced reads.

    Neighbouring threads share a result if its elements are contiguous, and otherwise take one result each. If most of
    the GPU would be idle, ``parts`` thread groups share a result. Each writes its total to an array in ``partials``,
    which both stages take as extra parameters, and a second stage combines them.
    """

    def __init__(self, elements: Elements, widest: int) -> None:
        super().__init__(elements)
        self._widest = widest
        self._shape = _GroupShape.of(self.results, self.count, not elements.reduced[-1], widest)
        lanes = self._shape.lanes
        parts = min(MOST_THREADS // (self.results * lanes), self.count // (_LEAST_EACH * lanes))
        is_shared = self.count > _LONG * lanes and parts >= 4
        self._length = -(-self.count // (parts * lanes)) * lanes if is_shared else self.count  # elements per part
        self.parts = -(-self.count // self._length)
        self.partials = {op: Pointer(op.dtype) for op in elements.reduces if self.parts > 1}

    def stages(self) -> list[GridLaunch]:
        result, part, k = Scalar(ir.INT), Scalar(ir.INT), Scalar(ir.INT)

        def element(totals: Totals) -> Body:
            position = ir.affine((part, self._length), (k, 1))
            body = self.element(position, totals)
            return [ir.If(below(position, self.count), body)] if self.count % self._length else body

        def leave(totals: Totals) -> Body:
            place = ir.affine((result, self.parts), (part, 1))
            return [ir.Store(pointer, place, totals[op]) for op, pointer in self.partials.items()]

        def collect(totals: Totals) -> Body:
            place = ir.affine((result, self.parts), (k, 1))
            return [added(op, totals, ir.Load(pointer, place)) for op, pointer in self.partials.items()]

        names = result, part, k
        if not self.partials:
            return [self._stage(self._shape, names, 1, self.count, element, self.stores)]
        second = _GroupShape.of(self.results, self.parts, False, self._widest)
        return [
            self._stage(self._shape, names, self.parts, self._length, element, leave),
            self._stage(second, names, 1, self.parts, collect, self.stores),
        ]

    def _stage(
        self,
        shape: _GroupShape,
        names: tuple[Scalar, Scalar, Scalar],
        parts: int,
        count: int,
        each: Callable[[Totals], Body],
        last: Callable[[Totals], Body],
    ) -> GridLaunch:
        (result, part, k), (lanes, apart), at, tile, turn = names, shape, *(Scalar(ir.INT) for _ in range(3))
        tiles, width = -(-self.results // apart), lanes * apart
        totals, starts = new_totals(self.elements.reduces)

        def if_wanted(body: Body) -> Body:
            return [ir.If(below(result, self.results), body)] if self.results % apart else body

        body = grids.split(at, [part, tile], [parts, tiles])
        body += [ir.Let(result, ir.affine((tile, apart), (lane(apart), 1))), *self.at(result), *starts]
        turns = [ir.Let(k, grids.over(turn, apart)), *each(totals)]
        body += if_wanted([grids.distributed(turn, count * apart, turns, width)])
        body += [*all_reduce(totals, width, apart), *if_wanted([ir.If(below(lane(width), apart), last(totals))])]
        function = grids.launch(self.elements, grids.grid(at, parts * tiles, body, width), *self.partials.values())
        function.block = width if width > WARP else None
        return GridLaunch(function, parts * tiles * width)
