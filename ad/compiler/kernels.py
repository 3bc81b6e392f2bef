"""A kernel as C: the order of its loops, and the statements inside them."""

import math
from collections.abc import Sequence
from dataclasses import replace

from flatgrad.ad.compiler.program import Buffer, Kernel, Op, View
from flatgrad.ad.compiler.text import Source, braced, c_literal, c_type
from flatgrad.ad.core import layout

_TINY = 3  # an innermost loop up to this length is unrolled, and the one around it gets the vectors
_UNROLLED = 32  # elements up to which the loops that have no whole vectors are all unrolled


def _reduced_axes(ops: Sequence[Op], shape: Sequence[int]) -> list[bool]:
    view = next((op.view for op in ops if op.kind == "reduce"), None)
    return [view is not None and view.strides[axis] == 0 for axis in range(len(shape))]


def is_ordered(op: Op) -> bool:
    """Whether the elements must take their turns: a check reports the first, and a scatter's may collide."""
    return op.kind == "check" or (op.kind == "store" and any(_varies(index) for index in op.args[1:]))


def _varies(op: Op) -> bool:
    seen, stack = {op}, [op]
    while stack:
        op = stack.pop()
        if op.view and any(op.view.strides):
            return True
        stack.extend(set(op.args) - seen)
        seen.update(op.args)
    return False


def _loop_order(kernel: Kernel, ordered: bool) -> list[int]:
    """The axes from the outermost loop inwards. Small strides go inside, and reduced axes stay together."""
    axes = [axis for axis, length in enumerate(kernel.shape) if length > 1]
    if ordered or not axes:
        return axes
    views = [op.view for op in kernel.ops if op.view and op.kind != "reduce"]
    axes.sort(key=lambda axis: -sum(min(abs(view.strides[axis]), 64) for view in views))
    reduced = _reduced_axes(kernel.ops, kernel.shape)
    inner = [axes.pop()] if not reduced[axes[-1]] and kernel.shape[axes[-1]] > _TINY else []
    return sorted(axes, key=reduced.__getitem__) + inner


class Body:
    """A kernel with its axes in loop order and merged where memory allows, and its statements in C.

    The indices are called i0, i1, ... and the pointers a0, a1, ..., one for each buffer in ``pointers``.
    """

    def __init__(self, kernel: Kernel, source: Source) -> None:
        self.ops, self.ordered = kernel.ops, any(map(is_ordered, kernel.ops))
        order = _loop_order(kernel, self.ordered)
        views = {op: op.view for op in kernel.ops if op.view}
        shape: list[int] = []
        kept: list[int] = []
        for axis in order:
            if kept and all(v.strides[kept[-1]] == v.strides[axis] * kernel.shape[axis] for v in views.values()):
                shape[-1], kept[-1] = shape[-1] * kernel.shape[axis], axis
            else:
                shape.append(kernel.shape[axis])
                kept.append(axis)
        self.shape = tuple(shape)
        self.views = {op: view.select(kept)._replace(shape=self.shape) for op, view in views.items()}
        self.reduces = [op for op in self.ops if op.kind == "reduce"]
        self.reduced = _reduced_axes([replace(op, view=self.views[op]) for op in self.reduces], shape)
        self.pointers: dict[Buffer, int] = {}  # the offset that the caller adds, so that kernels can share code
        for view in views.values():
            if view.buffer.literal is None:
                self.pointers.setdefault(view.buffer, view.offset)
        self._pointer_names = {buffer: f"a{i}" for i, buffer in enumerate(self.pointers)}
        self._written = set(kernel.writes)
        self.names = {op: f"t{i}" for i, op in enumerate(self.ops)}
        for op in self.ops:
            if op.args and f"_{c_type(op.args[0].dtype)}(" in op.code:
                source.include_arithmetic(op.args[0].dtype)

    def parameters(self) -> list[str]:
        names = self._pointer_names
        return [f"{'' if b in self._written else 'const '}{c_type(b.dtype)} *restrict {names[b]}" for b in names]

    def place(self, op: Op) -> str:
        """The element that a load, store or reduce accesses."""
        return f"{self._pointer_names[op.view.buffer]}[{self.position(op)}]"

    def position(self, op: Op) -> str:
        view: View = self.views[op]
        terms = [f"i{axis}" if s == 1 else f"i{axis} * {s}" for axis, s in enumerate(view.strides) if s]
        indices = op.args[len(op.args) - len(op.picks) :]
        terms += [f"fg_within({self.names[i]}, {n}) * {s}" for i, (s, n) in zip(indices, op.picks, strict=True)]
        if offset := view.offset - self.pointers[view.buffer]:
            terms.append(str(offset))
        return " + ".join(terms) or "0"

    def depths(self) -> dict[Op, int]:
        """How many loops must surround each op."""
        depths: dict[Op, int] = {}
        for op in self.ops:
            own = [axis + 1 for axis, stride in enumerate(self.views[op].strides) if stride] if op.view else []
            inner = op.kind not in ("load", "apply") or (op.view and op.view.buffer in self._written)
            depths[op] = len(self.shape) if inner else max([0, *own, *(depths[arg] for arg in op.args)])
        return depths

    def statement(self, op: Op, total: str = "") -> str:
        """``total`` is where a reduce accumulates, if not in its own place."""
        args = [self.names[arg] for arg in op.args]
        if op.kind == "check":
            return self._check(op, args)
        if op.kind in ("store", "reduce"):
            target = total or self.place(op)
            return f"{target} = {op.code.format(target, args[0]) if op.code else args[0]};"
        if op.kind == "apply":
            value = op.code.format(*args)
        else:
            value = self.place(op) if op.view.buffer.literal is None else c_literal(op.view.buffer.literal)
        return f"{'flag' if op.dtype == bool else c_type(op.dtype)} {self.names[op]} = {value};"

    def _check(self, op: Op, args: Sequence[str]) -> str:
        position = " + ".join(f"i{axis} * {stride}" for axis, stride in enumerate(layout.contiguous(self.shape)))
        fields = [f"check = {op.detail}", f"position = {position or 0}"]
        for i, value in enumerate(op.args[1:]):
            fields.append(f"values[{i}].{'real' if value.dtype.kind == 'f' else 'integer'} = {args[i + 1]}")
        return f"if (!{args[0]}) {{ {''.join(f'context->report.{field}; ' for field in fields)}return FG_CHECK; }}"


class Nest:
    """The loops of a kernel for one thread. With ``split``, the outermost runs from ``begin`` to ``end``."""

    def __init__(self, body: Body, split: bool = False) -> None:
        self.body, self.split, self.rank = body, split, len(body.shape)
        self.levels: list[list[Op]] = [[] for _ in range(self.rank + 1)]
        for op, depth in body.depths().items():
            self.levels[depth].append(op)
        self.first_reduced = body.reduced.index(True) if body.reduces else None
        self.in_registers = bool(body.reduces) and body.reduced[-1]
        self.lanes = 0  # of separate totals along the innermost axis, which vectorise and round less
        if self.in_registers and not body.ordered and body.shape[-1] >= 16:
            self.lanes = 8 if body.shape[-1] < 128 else 32
        self.vector = self.rank - 1 - (self.rank > 1 and body.shape[-1] <= _TINY)
        if body.ordered or (self.rank and body.reduced[self.vector]):
            self.vector = -1
        self.unrolled = self.vector + 1 if self.vector >= 0 else self.rank  # the first axis that is
        if math.prod(body.shape) <= _UNROLLED and math.prod(body.shape) * len(body.ops) <= 8 * _UNROLLED:
            self.unrolled = 0
            if self.rank and (body.shape[-1] % 4 or self.vector != self.rank - 1):
                self.vector = -1

    def lines(self, axis: int = 0, lane: str = "") -> list[str]:
        """What runs inside ``axis`` loops."""
        body = self.body
        totals = {op: f"{body.names[op]}{lane}" for op in body.reduces} if self.in_registers else {}
        lines = [body.statement(op, totals.get(op, "")) for op in self.levels[axis]]
        if axis == self.rank:
            return lines
        loop = self._by_lanes(axis) if self.lanes and axis == self.rank - 1 else self._loop(axis, self.lines(axis + 1))
        return lines + ([*self._start(), *loop, *self._finish()] if axis == self.first_reduced else loop)

    def _loop(self, axis: int, inner: Sequence[str]) -> list[str]:
        length = self.body.shape[axis]
        begin, end = ("begin", "end") if self.split and not axis else (0, length)
        hint = "FG_SIMD " if axis == self.vector else "FG_UNROLL " if axis >= self.unrolled else ""
        return braced(f"{hint}for (i64 i{axis} = {begin}; i{axis} < {end}; i{axis}++)", inner)

    def _by_lanes(self, axis: int) -> list[str]:
        length, inner = self.body.shape[axis], [f"i64 i{axis} = start + lane;", *self.lines(axis + 1, "[lane]")]
        whole = length - length % self.lanes
        lines = braced(f"for (i64 start = 0; start < {whole}; start += {self.lanes})", _lanes(self.lanes, inner))
        return lines + (braced("", [f"i64 start = {whole};", *_lanes(length - whole, inner)]) if whole < length else [])

    def _start(self) -> list[str]:
        body = self.body
        if not self.in_registers:
            return self._loop(self.rank - 1, [f"{body.place(op)} = {c_literal(op.detail)};" for op in body.reduces])
        if not self.lanes:
            return [f"{c_type(op.dtype)} {body.names[op]} = {c_literal(op.detail)};" for op in body.reduces]
        declared = [f"{c_type(op.dtype)} {body.names[op]}[{self.lanes}];" for op in body.reduces]
        return declared + _lanes(
            self.lanes, [f"{body.names[op]}[lane] = {c_literal(op.detail)};" for op in body.reduces]
        )

    def _finish(self) -> list[str]:
        body, lines = self.body, []
        for halving in range(1, int(math.log2(self.lanes or 1)) + 1):
            half = self.lanes >> halving
            pairs = [(op, f"{body.names[op]}[lane]", f"{body.names[op]}[lane + {half}]") for op in body.reduces]
            lines += _lanes(half, [f"{low} = {op.code.format(low, high)};" for op, low, high in pairs])
        if self.in_registers:
            lines += [f"{body.place(op)} = {body.names[op]}{'[0]' if self.lanes else ''};" for op in body.reduces]
        return lines


def _lanes(count: int, inner: Sequence[str]) -> list[str]:
    return braced(f"{'FG_SIMD ' * (count > 2)}for (i64 lane = 0; lane < {count}; lane++)", inner)
