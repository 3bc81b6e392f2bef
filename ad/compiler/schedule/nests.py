"""The loop nest of a kernel for one thread: which loop is vectorised, which are unrolled, and where accumulators
live."""

import math
from collections.abc import Sequence

from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir.nodes import Body, Expr, LoopKind, Pointer, Procedure, Scalar, Statement, Style
from flatgrad.ad.compiler.ir.passes.invariants import hoist_invariants
from flatgrad.ad.compiler.kernels.program import Op
from flatgrad.ad.compiler.schedule.elements import TINY, Elements, combined
from flatgrad.ad.primitives.elementwise import TABLE

_MASKED_FROM, _SHORT_ROW = 512, 24  # elements of a kernel; vectors in a row
_FEW_WORDS = 64  # integers up to which one vector of totals is quicker than several, as in a test of a mask
_UNROLLED = 32  # elements up to which the loops that have no whole vectors are all unrolled


def _meets_own_transpose(elements: Elements) -> bool:
    """Whether it reads an array of doubles in two orders. Unrolled, that gives irregular shuffles, and for some of
    those GCC 12 with AVX-512 picks an instruction that cannot leave its 128-bit lane, which gives wrong numbers."""
    views = [view for op, view in elements.views.items() if op.kind == "load" and view.dtype.itemsize >= 8]
    pairs = ((a.strides, b.strides) for a in views for b in views if a.buffer is b.buffer and all(a.strides))
    return math.prod(elements.shape) > 9 and any(a != b and sorted(a) == sorted(b) for a, b in pairs)


class Nest:
    """The bounds of the outermost ``open`` loops are parameters. ``masks`` is the width in bytes of vectors with fast
    masked loads and stores, or 0."""

    def __init__(self, elements: Elements, open: int = 0, masks: int = 0) -> None:
        self.elements, shape = elements, elements.shape
        self.ends = [(Scalar(ir.INT), Scalar(ir.INT)) for _ in range(open)]
        self.rank = len(shape)
        self.first_reduced = elements.reduced.index(True) if True in elements.reduced else None
        self.in_registers = bool(elements.reduces) and elements.reduced[-1]
        self.lanes = 0  # separate accumulators along the innermost axis, which vectorise and round less
        if self.in_registers and not elements.ordered and shape[-1] >= 8:
            has_bytes = any(op.view and op.dtype == ir.BOOL for op in elements.ops)  # it takes more to fill a vector
            wide = min(1 << shape[-1].bit_length() - 1, 64) if has_bytes else 16 if shape[-1] < 128 else 32
            self.lanes = 4 if 8 < shape[-1] < 16 else 8 if shape[-1] < 32 else wide
            if not has_bytes and shape[-1] <= _FEW_WORDS and all(op.dtype == ir.INT for op in elements.reduces):
                self.lanes = min(self.lanes, 8)
        self.vector = self.rank - 1 - (self.rank > 1 and shape[-1] <= TINY)
        is_ordered = elements.ordered and not (self.vector == self.rank - 1 > 0 and elements.has_free_rows)
        if is_ordered or (self.rank and elements.reduced[self.vector]):
            self.vector = -1
        self.unrolled = self.vector + 1 if self.vector >= 0 else self.rank  # the first unrolled axis
        while is_ordered and self.unrolled > 1 and math.prod(shape[self.unrolled - 1 :]) <= _UNROLLED // 2:
            self.unrolled -= 1
        self.masks = masks
        self.masked = masks and self.vector == self.rank - 1 > 0 and math.prod(shape) >= _MASKED_FROM
        is_short = math.prod(shape) <= _UNROLLED and math.prod(shape) * len(elements.ops) <= 8 * _UNROLLED
        if not open and is_short and not _meets_own_transpose(elements):
            self.unrolled = 0
            if self.rank and (shape[-1] % 4 or self.vector != self.rank - 1):
                self.vector = -1
        self.totals = {op: Pointer(op.dtype) for op in elements.reduces if self.in_registers}

    def function(self, style: Style) -> Procedure:
        elements = self.elements
        parameters = [*elements.parameters, *(end for pair in self.ends for end in pair)]
        return hoist_invariants(Procedure(parameters, self.body(), style, elements.written, elements.may_fail))

    def element(self, lane: Expr) -> list[Statement]:
        def statement(op: Op) -> Statement:
            if op not in self.totals:
                return self.elements.statement(op)
            total = combined(op, ir.Load(self.totals[op], lane), self.elements.names[op.args[0]])
            return ir.Store(self.totals[op], lane, total, line=op.line)

        return list(map(statement, self.elements.ops))

    def body(self, axis: int = 0) -> list[Statement]:
        """What runs inside ``axis`` loops."""
        if axis == self.rank:
            return self.element(ir.integer(0))
        loop = self._by_lanes(axis) if self.lanes and axis == self.rank - 1 else self._loop(axis, self.body(axis + 1))
        return [*self._start(), *loop, *self._finish()] if axis == self.first_reduced else loop

    def _loop(self, axis: int, body: Body) -> list[Statement]:
        length = self.elements.shape[axis]
        start, stop = self.ends[axis] if axis < len(self.ends) else (ir.integer(0), ir.integer(length))
        is_unrolled = axis >= max(self.unrolled, len(self.ends))
        kind = LoopKind.LANES if axis == self.vector else LoopKind.UNROLLED if is_unrolled else LoopKind.SERIAL
        counter = self.elements.counters[axis]
        if kind is not LoopKind.LANES or axis < len(self.ends) or not (last := self._masked(length)):
            return [ir.For(counter, start, stop, body, kind, length)]
        guarded = [ir.If(ir.Apply(TABLE["less"], [counter, stop], ir.BOOL), body)]
        whole = [ir.For(counter, start, ir.integer(last.start), body, kind)] if last.start else []
        return [*whole, ir.For(counter, ir.integer(last.start), ir.integer(last.stop), guarded, kind)]

    def _masked(self, length: int) -> range | None:
        """The range of a masked vector for a short row's remainder, whose scalar epilogue would take as long as the
        rest."""
        views = [view for op, view in self.elements.views.items() if view.strides[-1] and not op.picks]
        sizes = {view.dtype.itemsize for view in views}
        is_simple = all(view.strides[-1] == 1 and view.dtype.kind == "f" for view in views) and len(sizes) == 1
        if not self.masked or not is_simple or any(op.picks for op in self.elements.ops):
            return None
        vectors, rest = divmod(length, lanes := self.masks // sizes.pop())
        return range(length - rest, length - rest + lanes) if rest.bit_count() > 1 and vectors < _SHORT_ROW else None

    def _by_lanes(self, axis: int) -> list[Statement]:
        """A reduction loop with one accumulator per lane. If it is open, it must start at 0."""
        counter, stretch, lane = self.elements.counters[axis], Scalar(ir.INT), Scalar(ir.INT)
        whole: Expr = ir.integer(self.elements.shape[axis] // self.lanes)
        rest: int | Expr = self.elements.shape[axis] % self.lanes
        if axis < len(self.ends):
            length, bits = self.ends[axis][1], ir.integer(self.lanes.bit_length() - 1)
            whole = ir.Apply(TABLE["right_shift"], [length, bits], ir.INT)
            rest = ir.affine((length, 1), (whole, -self.lanes))

        def lanes(count: int | Expr, first: Expr) -> Statement:
            body = [ir.Let(counter, ir.affine((first, self.lanes), (lane, 1))), *self.element(lane)]
            return _lanes(lane, count, body) if isinstance(count, int) else ir.For(lane, ir.integer(0), count, body)

        main = ir.For(stretch, ir.integer(0), whole, [lanes(self.lanes, stretch)])
        return [main, *([lanes(rest, whole)] if rest else [])]

    def _start(self) -> list[Statement]:
        elements, lane = self.elements, Scalar(ir.INT)
        if not self.in_registers:
            return self._loop(self.rank - 1, [elements.store(op, ir.Const(op.detail)) for op in elements.reduces])
        starts = [ir.Store(total, lane, ir.Const(op.detail)) for op, total in self.totals.items()]
        return [
            *(ir.Alloc(total, self.lanes or 1) for total in self.totals.values()),
            _lanes(lane, self.lanes or 1, starts),
        ]

    def _finish(self) -> list[Statement]:
        result: list[Statement] = []
        for halving in range(1, int(math.log2(self.lanes or 1)) + 1):
            half, lane = self.lanes >> halving, Scalar(ir.INT)
            pairs = [
                (op, ir.Load(t, lane), ir.Load(t, ir.affine((lane, 1), offset=half))) for op, t in self.totals.items()
            ]
            result.append(_lanes(lane, half, [ir.Store(a.pointer, lane, combined(op, a, b)) for op, a, b in pairs]))
        return result + [self.elements.store(op, ir.Load(total, ir.integer(0))) for op, total in self.totals.items()]


def _lanes(lane: Scalar, count: int, body: Sequence[Statement]) -> Statement:
    return ir.For(lane, ir.integer(0), ir.integer(count), body, LoopKind.LANES if count > 2 else LoopKind.UNROLLED)
