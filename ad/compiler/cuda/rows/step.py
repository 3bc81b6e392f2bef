"""The step that row-wise fusion produces, and the assignment of its rows to threads."""

from collections.abc import Sequence
from typing import NamedTuple

from flatgrad.ad.compiler.cuda.schedule.grids import MOST_THREADS, WARP, WIDEST, floor_power_of_two
from flatgrad.ad.compiler.kernels.program import Buffer, Kernel, Op, Step, View

_SLOTS, _MOST_SLOTS = 8, 32  # columns per thread: preferred, and at most
_WORDS, _MOST_WORDS = 32, 96  # 32-bit registers that a thread keeps across phases: preferred, and at most
_BUSY = MOST_THREADS // 2
_ROWS_IN_CHUNK = 8  # the fewest rows for which partial column totals save memory traffic


class Tiling(NamedTuple):
    """A group of ``width`` threads takes one column tile of a row, with ``slots`` columns per thread.

    It visits every ``chunks``-th row.
    """

    rows: int
    columns: int
    width: int
    slots: int
    chunks: int

    @property
    def tiles(self) -> int:
        return -(-self.columns // (self.width * self.slots))

    @property
    def threads(self) -> int:
        return self.chunks * self.tiles * self.width

    @classmethod
    def whole(cls, rows: int, columns: int, words: int) -> "Tiling | None":
        """A tiling with one tile per row, or None if the registers cannot hold ``words`` for each column."""
        width = floor_power_of_two(min(columns // 2, _SLOTS))
        while width < min(WIDEST, columns):
            slots = -(-columns // width)
            if slots <= _SLOTS and slots * words <= _WORDS and rows * width >= _BUSY:
                break
            width *= 2
        slots = -(-columns // width)
        return cls(rows, columns, width, slots, rows) if slots <= _MOST_SLOTS and slots * words <= _MOST_WORDS else None

    @classmethod
    def tiled(cls, rows: int, columns: int, words: int) -> "Tiling | None":
        slots = floor_power_of_two(min(rows * columns // _BUSY, _SLOTS, columns // (2 * WARP), _WORDS // max(words, 1)))
        return cls(rows, columns, WARP, slots, rows) if columns > 2 * WARP and words <= _MOST_WORDS else None

    def in_chunks(self) -> "Tiling":
        chunks = min(self.rows // _ROWS_IN_CHUNK, _BUSY // (self.tiles * self.width))
        return self._replace(chunks=max(chunks, 2))


class RowStep(Step):
    """Fused kernels, as ``phases`` of ops.

    Each phase ends by completing its reductions along the row, whose results later ops may use. ``wide`` ops run for
    every column. The others run once per row, at the start of their phase.

    A reduction in ``by_tile`` writes a partial result per row and tile to that buffer. One in ``by_column`` reduces
    down the columns, and writes a partial result per chunk and column.
    """

    def __init__(
        self,
        tiling: Tiling,
        phases: Sequence[Sequence[Op]],
        wide: set[Op],
        by_tile: dict[Op, Buffer],
        by_column: dict[Op, Buffer],
    ) -> None:
        partials = [View(buffer, (buffer.size,), (1,)) for buffer in [*by_tile.values(), *by_column.values()]]
        super().__init__([], partials)
        self.tiling, self.phases, self.wide, self.by_tile, self.by_column = tiling, phases, wide, by_tile, by_column
        self.ops = [op for phase in phases for op in phase]
        self.include(flat := Kernel((tiling.rows, tiling.columns), self.ops))
        self.line, self.partial_bytes = flat.line, sum(view.buffer.nbytes for view in partials)

    @property
    def work(self) -> int:
        rows, _, width, slots, _ = self.tiling
        each = sum(getattr(op.operator, "cost", 1) * (slots if op in self.wide else 1) for op in self.ops)
        shuffles = 2 * width.bit_length() * sum(op.kind == "reduce" and op not in self.by_column for op in self.ops)
        crowding = 1 + (slots > _SLOTS)  # register pressure lowers occupancy
        return rows * self.tiling.tiles * width * (each + shuffles) * crowding
