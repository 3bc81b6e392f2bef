"""A kernel with its axes in loop order, and the statements for one of its elements."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir.nodes import Builtin, Expr, Pointer, Scalar, Statement
from flatgrad.ad.compiler.kernels.program import Box, Buffer, Kernel, Op, View
from flatgrad.ad.core import layout
from flatgrad.ad.core.graph import Node
from flatgrad.ad.primitives.elementwise import TABLE, where

TINY = 3  # an innermost loop up to this length is unrolled, and the one around it gets the vectors


def _reduced_axes(ops: Sequence[Op], rank: int) -> list[bool]:
    view = next((op.view for op in ops if op.kind == "reduce"), None)
    return [view is not None and view.strides[axis] == 0 for axis in range(rank)]


def _loop_order(kernel: Kernel, ordered: bool) -> list[int]:
    """The axes from the outermost loop inwards. Small strides go inside, and reduced axes stay together."""
    axes = [axis for axis, length in enumerate(kernel.shape) if length > 1 or kernel.has_boxes]
    if ordered or not axes:
        return axes
    views = [op.view for op in kernel.ops if op.view and op.kind != "reduce"]
    axes.sort(key=lambda axis: -sum(min(abs(view.strides[axis]), 64) for view in views))
    reduced = _reduced_axes(kernel.ops, len(kernel.shape))
    inner = [axes.pop()] if not reduced[axes[-1]] and kernel.shape[axes[-1]] > TINY else []
    return sorted(axes, key=reduced.__getitem__) + inner


def constant(buffer: Buffer) -> ir.Const:
    return ir.Const(buffer.literal if isinstance(buffer.literal, np.generic) else None)


def combined(op: Op, old: Expr, new: Expr) -> Expr:
    return ir.Apply(op.operator, [old, new], op.dtype) if op.operator else new


class Elements:
    """``counters`` has a loop variable for each axis that remains after contiguous neighbours have been merged.

    By default the kernel becomes a function with ``parameters``, for which ``arguments`` gives the views. With
    ``pointer``, its statements are inlined in the caller and use the caller's pointers.
    """

    def __init__(self, kernel: Kernel, checks: list[Node], pointer: Callable[[Buffer], Pointer] | None = None) -> None:
        self.ops, self.ordered, self.checks = kernel.ops, any(op.is_ordered for op in kernel.ops), checks
        views = {op: op.view for op in kernel.ops if op.view}
        shape: list[int] = []
        self.axes: list[int] = []
        for axis in _loop_order(kernel, self.ordered):
            follows = self.axes and all(
                v.strides[self.axes[-1]] == v.strides[axis] * kernel.shape[axis] for v in views.values()
            )
            if follows and not kernel.has_boxes:
                shape[-1], self.axes[-1] = shape[-1] * kernel.shape[axis], axis
            else:
                shape.append(kernel.shape[axis])
                self.axes.append(axis)
        self.shape, self.counters = tuple(shape), [Scalar(ir.INT) for _ in shape]
        self.views = {op: view.select(self.axes)._replace(shape=self.shape) for op, view in views.items()}
        self.reduces = [op for op in self.ops if op.kind == "reduce"]
        self.reduced = _reduced_axes([dataclasses.replace(op, view=self.views[op]) for op in self.reduces], len(shape))
        self.names = {op: Scalar(ir.type_in_ir(op.dtype)) for op in self.ops if op.kind in ("load", "apply")}
        self.may_fail = any(op.kind == "check" for op in self.ops)
        # The caller adds each buffer's first offset, so that kernels that differ only in those share their code.
        self.offsets: dict[Buffer, int] = {}
        for op, view in views.items():
            if view.buffer.literal is None:
                self.offsets.setdefault(view.buffer, 0 if pointer or op.box else view.offset)
        self.sources: dict[Buffer, Pointer | Scalar] = {}
        for buffer in self.offsets:
            is_number = buffer.size == 1 and buffer not in kernel.writes
            dtype = ir.type_in_ir(buffer.dtype)
            self.sources[buffer] = pointer(buffer) if pointer else Scalar(dtype) if is_number else Pointer(dtype)
        self.written = frozenset(p for b, p in self.sources.items() if b in kernel.writes and isinstance(p, Pointer))

    @property
    def has_free_rows(self) -> bool:
        """Whether the order matters only among the outer axes, as it does in a scatter of whole rows."""
        inner = slice(self.axes[-1], self.axes[-1] + 1) if self.axes else slice(0)
        return not self.may_fail and not any(op.may_conflict(inner) for op in self.ops)

    @property
    def parameters(self) -> list[Pointer | Scalar]:
        return list(self.sources.values())

    def by_address(self) -> "Elements":
        """Pass scalars by pointer too, as a GPU's host cannot read them from device memory."""
        self.sources = {b: s if isinstance(s, Pointer) else Pointer(s.dtype) for b, s in self.sources.items()}
        return self

    def arguments(self, pointer: Callable[[Buffer], Pointer]) -> list[Expr]:
        return [
            ir.Load(pointer(buffer), ir.integer(0))
            if isinstance(source, Scalar)
            else ir.Address(pointer(buffer), ir.integer(self.offsets[buffer]))
            for buffer, source in self.sources.items()
        ]

    def index(self, op: Op) -> Expr:
        view: View = self.views[op]
        terms: list[tuple[Expr, int]] = list(zip(self.counters, view.strides, strict=True))
        for index, (stride, length) in zip(op.args[len(op.args) - len(op.picks) :], op.picks, strict=True):
            terms.append((ir.Apply(Builtin.WITHIN, [self.names[index], ir.integer(length)], ir.INT), stride))
        return ir.affine(*terms, offset=view.offset - self.offsets[view.buffer])

    def pointer(self, op: Op) -> Pointer:
        source = self.sources[op.view.buffer]
        assert isinstance(source, Pointer)
        return source

    def load(self, op: Op) -> Expr:
        if op.view.buffer.literal is not None:
            return constant(op.view.buffer)
        source = self.sources[op.view.buffer]
        return source if isinstance(source, Scalar) else ir.Load(source, self.index(op))

    def store(self, op: Op, value: Expr) -> Statement:
        return ir.Store(self.pointer(op), self.index(op), value, line=op.line)

    def _inside(self, box: Box) -> Expr:
        tests: list[Expr] = []
        for counter, axis, length in zip(self.counters, self.axes, self.shape, strict=True):
            part = box[axis]
            tests += [ir.Apply(TABLE["greater_equal"], [counter, ir.integer(part.start)], ir.BOOL)] * (part.start > 0)
            tests += [ir.Apply(TABLE["less"], [counter, ir.integer(part.stop)], ir.BOOL)] * (part.stop < length)
        return functools.reduce(
            lambda a, b: ir.Apply(TABLE["bitwise_and"], [a, b], ir.BOOL), tests or [ir.Const(np.True_)]
        )

    def statement(self, op: Op) -> Statement:
        """The statement for one op. A reduction accumulates directly in its result's memory."""
        args = [self.names[arg] for arg in op.args]
        if op.kind == "check":
            self.checks.append(op.detail)
            position = ir.affine(*zip(self.counters, layout.contiguous(self.shape), strict=True))
            failure = ir.Fail(len(self.checks) - 1, position, args[1:], line=op.line)
            return ir.If(ir.Apply(TABLE["invert"], args[:1], ir.BOOL), [failure], line=op.line)
        if op.kind in ("store", "reduce"):
            return self.store(op, combined(op, ir.Load(self.pointer(op), self.index(op)), args[0]))
        name = self.names[op]
        value = ir.Apply(op.operator, args, name.dtype) if op.operator else self.load(op)
        value = ir.Apply(where, [self._inside(op.box), value, args[0]], name.dtype) if op.box else value
        return ir.Let(name, value, line=op.line)
