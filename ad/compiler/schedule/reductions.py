"""A kernel that reduces, as launches across a GPU."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir.nodes import Body, Builtin, Expr, LoopKind, Pointer, Procedure, Scalar, Statement
from flatgrad.ad.compiler.program import Op
from flatgrad.ad.compiler.schedule import grids
from flatgrad.ad.compiler.schedule.elements import Elements, combined
from flatgrad.ad.compiler.schedule.grids import MOST_THREADS, WARP
from flatgrad.ad.compiler.schedule.steps import ZERO, builtin
from flatgrad.ad.primitives.elementwise import TABLE

_SHARED_FROM = 2**18  # elements from which a second launch is cheaper than an idle card
_LEAST_EACH = 8  # elements for a thread


class GridLaunch(NamedTuple):
    function: Procedure
    threads: int


class GridReduction:
    """A group of threads takes each result: one thread if neighbours then read neighbours, and else a warp.

    Where that would leave most of the card idle, ``parts`` groups share a result. Each leaves its total in an array of
    ``partials``, which both stages take as further parameters, and the second stage combines those.
    """

    def __init__(self, elements: Elements) -> None:
        self._elements = elements
        axes = [[axis for axis, flag in enumerate(elements.reduced) if flag == which] for which in (False, True)]
        self._kept, self._reduced = ([elements.shape[axis] for axis in some] for some in axes)
        self._outer, self._inner = ([elements.counters[axis] for axis in some] for some in axes)
        self.results, self._count = math.prod(self._kept), math.prod(self._reduced)
        is_large = self.results * self._count >= _SHARED_FROM
        by_columns = not elements.reduced[-1] and self.results >= (WARP if is_large else 4096)
        self._width = 1 if by_columns or self._count < WARP else WARP
        parts = min(MOST_THREADS // (self.results * self._width), self._count // (_LEAST_EACH * self._width))
        self._length = -(-self._count // parts) if is_large and parts >= 4 else self._count  # of a part
        self.parts = -(-self._count // self._length)
        self.partials = {op: Pointer(op.dtype) for op in elements.reduces if self.parts > 1}

    def stages(self) -> list[GridLaunch]:
        return [self._first(), self._second()] if self.partials else [self._first()]

    def _first(self) -> GridLaunch:
        elements, (at, result, part, j) = self._elements, (Scalar(ir.INT) for _ in range(4))
        totals, k = self._totals(), ir.affine((part, self._length), (j, 1))
        element = grids.split(k, self._inner, self._reduced)
        for op in elements.ops:
            is_reduce = op in totals
            element.append(
                _added(op, totals, elements.names[op.args[0]]) if is_reduce else grids.statement(elements, op)
            )
        if self._count % self._length:
            element = [ir.If(ir.Apply(TABLE["less"], [k, ir.integer(self._count)], ir.BOOL), element)]
        place = ir.affine((result, self.parts), (part, 1))
        stores: Body = [ir.Store(pointer, place, totals[op]) for op, pointer in self.partials.items()]
        body = grids.split(at, [part, result], [self.parts, self.results]) if stores else [ir.Let(part, ZERO)]
        body += grids.split(result if stores else at, self._outer, self._kept)
        body += _together(totals, j, self._length, element, self._width, stores or self._stores(totals))
        return self._stage(at, self.results * self.parts, body, self._width)

    def _second(self) -> GridLaunch:
        at, part, totals = Scalar(ir.INT), Scalar(ir.INT), self._totals()
        place, width = ir.affine((at, self.parts), (part, 1)), WARP if self.parts >= WARP // 2 else 1
        element = [_added(op, totals, ir.Load(pointer, place)) for op, pointer in self.partials.items()]
        body = grids.split(at, self._outer, self._kept)
        body += _together(totals, part, self.parts, element, width, self._stores(totals))
        return self._stage(at, self.results, body, width)

    def _totals(self) -> dict[Op, Scalar]:
        return {op: Scalar(op.dtype, mutable=True) for op in self._elements.reduces}

    def _stores(self, totals: Mapping[Op, Scalar]) -> Body:
        start = [ir.Let(counter, ZERO) for counter in self._inner]
        return [*start, *(self._elements.store(op, total) for op, total in totals.items())]

    def _stage(self, at: Scalar, groups: int, body: Body, width: int) -> GridLaunch:
        function = grids.launch(self._elements, grids.grid(at, groups, body, width), *self.partials.values())
        return GridLaunch(function, groups * width)


def _added(op: Op, totals: Mapping[Op, Scalar], value: Expr) -> Statement:
    return ir.Assign(totals[op], combined(op, totals[op], value))


def _together(
    totals: Mapping[Op, Scalar], k: Scalar, count: int, each: Body, width: int, last: Body
) -> list[Statement]:
    """A group shares out ``count`` turns of ``each``. Its first thread collects the totals, and runs ``last``."""
    body: list[Statement] = [ir.Let(total, ir.Const(op.detail)) for op, total in totals.items()]
    body.append(ir.For(k, ZERO, ir.integer(count), each, LoopKind.BLOCK, width=width))
    for op, total in totals.items():
        for distance in (2**bit for bit in reversed(range(width.bit_length() - 1))):
            body.append(ir.Let(other := Scalar(op.dtype), builtin(Builtin.FROM_LANE, op.dtype, total, distance)))
            body.append(_added(op, totals, other))
    return [*body, ir.If(grids.equals(builtin(Builtin.LANE, ir.INT, width), ZERO), last)]
