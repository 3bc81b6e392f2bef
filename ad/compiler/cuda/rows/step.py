"""The step that some kernels become, and how its rows are given to threads."""

from collections.abc import Sequence
from typing import NamedTuple

from flatgrad.ad.compiler.cuda.schedule.grids import MOST_THREADS, WARP, WIDEST, power_up_to
from flatgrad.ad.compiler.kernels.program import Buffer, Kernel, Op, Step, View

_SLOTS, _MOST_SLOTS = 8, 32  # columns for a thread
_WORDS, _MOST_WORDS = 32, 96  # registers that a thread may keep from one phase to the next
_BUSY = MOST_THREADS // 2
_ROWS_IN_CHUNK = 8  # the fewest for which totals by column spare any memory


class Tiling(NamedTuple):
    """A thread group of ``width`` threads takes a tile of a row, with ``slots`` columns for each thread. It goes
    through the rows that are a multiple of ``chunks`` apart."""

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
        """With one tile, if the registers hold ``words`` for each column."""
        width = power_up_to(min(columns // 2, _SLOTS))
        while width < min(WIDEST, columns):
            slots = -(-columns // width)
            if slots <= _SLOTS and slots * words <= _WORDS and rows * width >= _BUSY:
                break
            width *= 2
        slots = -(-columns // width)
        return cls(rows, columns, width, slots, rows) if slots <= _MOST_SLOTS and slots * words <= _MOST_WORDS else None

    @classmethod
    def tiled(cls, rows: int, columns: int, words: int) -> "Tiling | None":
        slots = power_up_to(min(rows * columns // _BUSY, _SLOTS, columns // (2 * WARP), _WORDS // max(words, 1)))
        return cls(rows, columns, WARP, slots, rows) if columns > 2 * WARP and words <= _MOST_WORDS else None

    def in_chunks(self) -> "Tiling":
        chunks = min(self.rows // _ROWS_IN_CHUNK, _BUSY // (self.tiles * self.width))
        return self._replace(chunks=max(chunks, 2))


class RowStep(Step):
    """Each of ``phases`` ends with the totals of its reduces along the row, which later ops may take as arguments.
    Ops that are not ``wide`` run once for a row, at the start of their phase.

    A reduce in ``by_tile`` leaves its total for each row and tile in that buffer. One in ``by_column`` goes down the
    columns instead, and leaves one for each chunk and column.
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
        crowding = 1 + (slots > _SLOTS)  # so many registers leave too few threads to hide their waits
        return rows * self.tiling.tiles * width * (each + shuffles) * crowding
