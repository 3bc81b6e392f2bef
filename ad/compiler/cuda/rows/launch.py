"""Generates the kernel for a ``RowStep``."""

from collections.abc import Callable, Sequence

from flatgrad.ad.compiler.cuda.rows.forms import halves
from flatgrad.ad.compiler.cuda.rows.step import RowStep
from flatgrad.ad.compiler.cuda.schedule import grids, reductions
from flatgrad.ad.compiler.cuda.schedule.grids import WARP, below, lane
from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir.nodes import Body, Builtin, Expr, LoopKind, Pointer, Procedure, Scalar, Statement, Style
from flatgrad.ad.compiler.kernels.program import Op
from flatgrad.ad.compiler.schedule.elements import combined, constant
from flatgrad.ad.compiler.schedule.steps import ZERO, builtin
from flatgrad.ad.primitives.elementwise import TABLE


class RowLaunch:
    """Builds ``function``, whose parameters are the step's buffers.

    A value that is live across phases gets an array with one element per slot. The loops over slots are unrolled, so
    the array stays in registers.
    """

    def __init__(self, step: RowStep) -> None:
        self._step, self._tiling = step, step.tiling
        self._pointers = {buffer: Pointer(buffer.dtype) for buffer in step.buffers}
        self._row, self._chunk, self._tile, self._slot, self._column = (Scalar(ir.INT) for _ in range(5))
        self._in_bounds: Scalar | None = Scalar(ir.BOOL) if self._is_ragged else None
        self._values: dict[Op, Expr] = {}
        phase_of = {op: k for k, phase in enumerate(step.phases) for op in phase}
        live = (arg for op in step.ops for arg in op.args if phase_of[arg] < phase_of[op] and arg.kind != "reduce")
        self._arrays = {op: Pointer(op.dtype) for op in live if op in step.wide}
        self._down = {op: Pointer(op.dtype) for op in step.by_column}
        written = frozenset(self._pointers[buffer] for buffer in step.writes)
        block = self._tiling.width if self._tiling.width > WARP else None
        self.function = Procedure(list(self._pointers.values()), [self._groups()], Style.ENTRY, written, block=block)

    @property
    def _is_ragged(self) -> bool:
        return self._tiling.columns % (self._tiling.width * self._tiling.slots) > 0

    def _groups(self) -> Statement:
        (rows, columns, width, slots, chunks), group, turn = self._tiling, Scalar(ir.INT), Scalar(ir.INT)
        body = grids.split(group, [self._chunk, self._tile], [chunks, self._tiling.tiles])
        row: list[Statement] = [ir.Alloc(array, slots) for array in self._arrays.values()]
        row += [statement for phase in self._step.phases for statement in self._phase(phase)]
        if not self._down:
            return grids.grid(group, rows * self._tiling.tiles, [*body, ir.Let(self._row, self._chunk), *row], width)
        body += [ir.Alloc(array, slots) for array in self._down.values()]
        body += self._slots([ir.Store(array, self._slot, ir.Const(op.detail)) for op, array in self._down.items()])
        row = [ir.If(below(self._row, rows), row)] if rows % chunks else row
        row.insert(0, ir.Let(self._row, ir.affine((turn, chunks), (self._chunk, 1))))
        body.append(ir.For(turn, ZERO, ir.integer(-(-rows // chunks)), row))
        place = ir.affine((self._chunk, columns), (self._column, 1))
        stores = [
            ir.Store(self._pointers[buffer], place, ir.Load(self._down[op], self._slot))
            for op, buffer in self._step.by_column.items()
        ]
        return grids.grid(group, chunks * self._tiling.tiles, body + self._slots(self._if_in_bounds(stores)), width)

    def _slots(self, body: Body) -> list[Statement]:
        """A loop over a thread's slots. Columns are clamped to the last one, so that loads need no bounds test."""
        _, columns, width, slots, _ = self._tiling
        column = ir.affine(
            (self._tile, width * slots * (self._tiling.tiles > 1)), (self._slot, width), (lane(width), 1)
        )
        start: list[Statement] = [ir.Let(self._column, column)]
        if self._in_bounds:
            last = ir.Apply(TABLE["minimum"], [column, ir.integer(columns - 1)], ir.INT)
            start = [ir.Let(self._in_bounds, below(column, columns)), ir.Let(self._column, last)]
        return [ir.For(self._slot, ZERO, ir.integer(slots), [*start, *body], LoopKind.UNROLLED)] if body else []

    def _if_in_bounds(self, body: Body) -> Body:
        return [ir.If(self._in_bounds, body)] if self._in_bounds else body

    def _if_first(self, body: Body, in_row: bool) -> Body:
        """Run ``body`` in the first thread of the group only or, with ``in_row``, in the first thread of the row."""
        number = ir.affine((lane(self._tiling.width), 1), (self._tile, in_row and self._tiling.tiles > 1))
        return [ir.If(grids.equals(number, ZERO), body)] if body else []

    def _phase(self, ops: Sequence[Op]) -> list[Statement]:
        step = self._step
        wide, along = [op for op in ops if op in step.wide], [op for op in ops if op.kind == "reduce"]
        along = [op for op in along if op not in step.by_column]
        totals, starts = reductions.new_totals([op for op in along if op in step.wide])
        body = self._statements([op for op in ops if op not in step.wide], totals, lambda s: self._if_first(s, True))
        body += [*starts, *self._slots(self._statements(wide, totals, self._if_in_bounds))]
        body += reductions.all_reduce(totals, self._tiling.width)
        self._values.update({op: ir.Load(self._arrays[op], self._slot) for op in wide if op in self._arrays})
        self._values.update(totals)
        place = ir.affine((self._row, self._tiling.tiles), (self._tile, 1))
        stores = [ir.Store(self._pointers[step.by_tile[op]], place, totals[op]) for op in totals if op in step.by_tile]
        return [*body, *self._if_first(stores, False)]

    def _statements(
        self, ops: Sequence[Op], totals: reductions.Totals, guarded: Callable[[Body], Body]
    ) -> list[Statement]:
        body: list[Statement] = []
        for op in ops:
            args = [self._values[arg] for arg in op.args]
            if op.kind == "store":
                index = self._index(op, body)
                body += guarded([ir.Store(self._pointers[op.view.buffer], index, args[0], op.operator, line=op.line)])
            elif op.kind == "reduce":
                body += guarded([self._reduce(op, totals, args[0])])
            else:
                value = ir.Apply(op.operator, args, op.dtype) if op.kind == "apply" else self._load(op, body)
                self._values[op] = name = Scalar(op.dtype)
                body.append(ir.Let(name, value, line=op.line))
                body += [ir.Store(self._arrays[op], self._slot, name)] if op in self._arrays else []
        return body

    def _reduce(self, op: Op, totals: reductions.Totals, value: Expr) -> Statement:
        if op in totals:
            return reductions.added(op, totals, value)
        if op in self._down:
            return ir.Store(self._down[op], self._slot, combined(op, ir.Load(self._down[op], self._slot), value))
        return ir.Store(self._pointers[self._step.by_tile[op]], self._row, value)  # the row has only one term

    def _load(self, op: Op, body: list[Statement]) -> Expr:
        buffer = op.view.buffer
        return ir.Load(self._pointers[buffer], self._index(op, body)) if buffer.literal is None else constant(buffer)

    def _index(self, op: Op, body: list[Statement]) -> Expr:
        """The index that the op accesses. Statements that compute it are appended to ``body``."""
        terms: list[tuple[Expr, int]] = []
        for flat, axes in zip((self._row, self._column), halves(op.view, self._tiling.rows), strict=True):
            counters = [flat] if len(axes) == 1 else [Scalar(ir.INT) for _ in axes]
            body += grids.split(flat, counters, [length for length, _ in axes]) if len(axes) > 1 else []
            terms += [(counter, stride) for counter, (_, stride) in zip(counters, axes, strict=True)]
        for index, (stride, length) in zip(op.args[len(op.args) - len(op.picks) :], op.picks, strict=True):
            terms.append((builtin(Builtin.WITHIN, ir.INT, self._values[index], length), stride))
        return ir.affine(*terms, offset=op.view.offset)
