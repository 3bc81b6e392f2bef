"""Fuses kernels one by one into a ``RowStep``."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from flatgrad.ad.compiler.cuda.rows import forms
from flatgrad.ad.compiler.cuda.rows.step import RowStep, Tiling
from flatgrad.ad.compiler.kernels.program import Buffer, Kernel, Op, Step, View
from flatgrad.ad.core import ArrayType

_MOST_OPS = 400


def _words(ops: set[Op]) -> int:
    return sum(-(-op.dtype.itemsize // 4) for op in ops)


class Joining:
    """A fusion in progress.

    With ``is_whole``, one thread group has a whole row, so a kernel may read the row's reductions from an earlier
    kernel.
    """

    def __init__(self, rows: int, columns: int, is_whole: bool) -> None:
        self.rows, self.columns, self.is_whole = rows, columns, is_whole
        self.kernels: list[Kernel] = []
        self._phases: list[list[Op]] = [[]]
        self._phase_of: dict[Op, int] = {}
        self._wide: set[Op] = set()
        self._held: dict[View, Op] = {}  # the value last stored to each view, for forwarding to loads
        self._accesses: dict[Buffer, list[Op]] = defaultdict(list)
        self._kept: dict[int, set[Op]] = defaultdict(set)  # the per-column values that are live into each phase
        self._unfinished: dict[Op, View] = {}  # reductions that a later kernel finishes, with their results
        self._results: dict[Op, View] = {}  # reductions that finish here, with their results
        self._by_column: set[Op] = set()

    def _tiling(self, kept: dict[int, set[Op]], by_column: set[Op]) -> Tiling | None:
        words = max(map(_words, kept.values()), default=0) + _words(by_column)
        tiling = (Tiling.whole if self.is_whole else Tiling.tiled)(self.rows, self.columns, words)
        return tiling.in_chunks() if tiling and by_column else tiling

    def _as_access(self, op: Op) -> Op | None:
        """The op as a memory access: a reduction that finishes within the thread group counts as a store.

        None for a reduction that is neither along the rows nor down the columns.
        """
        if op.kind != "reduce":
            return op
        outer, inner = forms.halves(op.view, self.rows)
        if not forms.is_constant(inner):
            return op if outer and forms.is_constant(outer) else None
        is_complete = self.is_whole and all(stride for _, stride in outer)
        return replace(op, kind="store", operator=None, view=forms.with_axes(op.view, outer)) if is_complete else op

    def _may_race(self, earlier: Op, later: Op) -> bool:
        """Whether the two accesses may race between threads."""
        if earlier.kind == later.kind == "load" or not forms.may_overlap(earlier, later):
            return False
        if earlier.picks or later.picks or "reduce" in (earlier.kind, later.kind):
            return not all(op.kind == "store" and op.operator for op in (earlier, later))
        return earlier.view != later.view or (later.kind == "store" and later.view.size == self.rows)

    def _phase_for(self, sources: Sequence[Op]) -> int:
        waits = any(op.kind == "reduce" and self._phase_of[op] == len(self._phases) - 1 for op in sources)
        return len(self._phases) - 1 + waits

    def add(self, kernel: Step) -> bool:
        """Fuse a kernel. Returns False, with nothing changed, if it cannot be fused."""
        if not isinstance(kernel, Kernel):
            return False
        ops = forms.by_rows(kernel, self.rows, self.columns)
        if not ops or len(self._phase_of) + len(ops) > _MOST_OPS:
            return False
        accesses, stored = defaultdict[Buffer, list[Op]](list), self._held
        for op in (op for op in ops if op.view and op.view.buffer.literal is None):
            if not (access := self._as_access(op)):
                return False
            before = self._accesses[op.view.buffer] + accesses[op.view.buffer]
            if any(self._may_race(earlier, access) for earlier in before):
                return False
            is_forwarded = op.kind == "load" and not op.picks and op.view in stored
            accesses[op.view.buffer] += [] if is_forwarded else [replace(access)]
        sources = [self._held[op.view] for op in ops if op.kind == "load" and not op.picks and op.view in stored]
        phase = self._phase_for(sources)
        kept = defaultdict(set, {key: set(values) for key, values in self._kept.items()})
        for source in sources:
            if source in self._wide and source.kind != "reduce":
                for later in range(self._phase_of[source] + 1, phase + 1):
                    kept[later].add(source)
        by_column = {op for op in ops if op.kind == "reduce" and not forms.is_constant(self._columns_of(op))}
        if not self._tiling(kept, self._by_column | by_column):
            return False
        self._kept, self._by_column = kept, self._by_column | by_column
        for buffer, own in accesses.items():
            self._accesses[buffer] += own
        self._append(ops, phase)
        self.kernels.append(kernel)
        return True

    def _columns_of(self, op: Op) -> forms.Axes:
        return forms.halves(op.view, self.rows)[1]

    def _append(self, ops: Sequence[Op], phase: int) -> None:
        self._phases += [[]] * (phase == len(self._phases))
        same: dict[Op, Op] = {}
        for op in ops:
            op.args = tuple(same.get(arg, arg) for arg in op.args)
            if op.kind == "load" and not op.picks and op.view in self._held:
                same[op] = self._held[op.view]
                continue
            if (op.view and op.view.size > self.rows) or any(a in self._wide and a.kind != "reduce" for a in op.args):
                self._wide.add(op)
            self._phases[-1].append(op)
            self._phase_of[op] = phase
            if op.kind == "store" and not op.picks:
                self._held[op.view] = op.args[0]
            elif op.kind == "reduce":
                access = self._as_access(op)
                assert access is not None
                if access.kind == "store":
                    self._held[access.view], self._results[op] = op, access.view
                else:
                    self._unfinished[op] = op.view
                op.view = None

    def finished(self, is_needed: Callable[[Buffer], bool]) -> tuple[RowStep, list[Kernel]]:
        """The fused step, and the kernels that finish its reductions.

        Only buffers that satisfy ``is_needed`` are stored.
        """
        tiling = self._tiling(self._kept, self._by_column)
        assert tiling is not None
        phases = [*map(list, self._phases), []]
        for op, view in self._results.items():
            phases[self._phase_of[op] + 1].insert(0, Op("store", op.dtype, (op,), view, line=op.line))
        by_tile, by_column, rest = dict[Op, Buffer](), dict[Op, Buffer](), defaultdict[object, list[Op]](list)
        for op, view in self._unfinished.items():
            if not is_needed(view.buffer):
                continue
            outer, inner = forms.halves(view, self.rows)
            is_down = op in self._by_column
            axes = [(tiling.chunks, 0), *inner] if is_down else [*outer, (tiling.tiles if inner else 1, 0)]
            result = forms.with_axes(view, axes)
            partials = View.new(ArrayType(result.shape, op.dtype))
            (by_column if is_down else by_tile)[op] = partials.buffer
            load = Op("load", op.dtype, view=partials, line=op.line)
            pattern = result.shape, tuple(map(bool, result.strides))
            rest[pattern] += [load, replace(op, args=(load,), view=result)]
        live = {*by_tile, *by_column}
        for op in reversed([op for phase in phases for op in phase]):
            if op in live or (op.kind == "store" and is_needed(op.view.buffer)):
                live.update((op, *op.args))
        phases = [[op for op in phase if op in live] for phase in phases]
        step = RowStep(tiling, phases, self._wide, by_tile, by_column)
        return step, [Kernel(ops[0].view.shape, ops) for ops in rest.values()]
