"""Schedules a kernel or a matrix product as one grid-wide launch."""

import math
from collections.abc import Sequence

import numpy as np

from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir.nodes import Body, Builtin, Expr, LoopKind, Pointer, Procedure, Scalar, Statement, Style
from flatgrad.ad.compiler.kernels.program import Op, ProductStep
from flatgrad.ad.compiler.schedule.elements import Elements
from flatgrad.ad.compiler.schedule.steps import ZERO, builtin
from flatgrad.ad.core import layout
from flatgrad.ad.primitives.elementwise import TABLE, add, cast, maximum, multiply

WARP, _TILE = 32, 16
WIDEST = 512  # threads in a thread group, which leaves each of them 128 registers
MOST_THREADS = 2**18  # about what a large GPU holds at once; beyond it, a thread takes several elements
_U32, _U64 = np.dtype(np.uint32), np.dtype(np.uint64)


def split(flat: Expr, counters: Sequence[Scalar], lengths: Sequence[int]) -> list[Statement]:
    """Unravel a flat index into one counter per axis.

    Division is much faster in 32 bits, so those are used if they fit.
    """
    dtype = _U32 if math.prod(lengths) < 2**31 else _U64
    narrow, result = ir.Apply(cast, [flat], dtype), list[Statement]()
    for axis, (counter, step, length) in enumerate(zip(counters, layout.contiguous(lengths), lengths, strict=True)):
        value = ir.Apply(TABLE["floor_divide"], [narrow, ir.Const(dtype.type(step))], dtype) if step > 1 else narrow
        value = ir.Apply(TABLE["fmod"], [value, ir.Const(dtype.type(length))], dtype) if axis else value
        result.append(ir.Let(counter, ir.Apply(cast, [value], ir.INT)))
    return result


def grid(at: Scalar, size: int, body: Body, width: int = 1) -> Statement:
    return ir.For(at, ZERO, ir.integer(size), body, LoopKind.GRID, width=width)


def distributed(at: Scalar, size: int, body: Body, width: int) -> Statement:
    """A loop whose iterations are distributed over a group of ``width`` threads."""
    return ir.For(at, ZERO, ir.integer(size), body, LoopKind.BLOCK, width=width)


def lane(width: int) -> Expr:
    return builtin(Builtin.LANE, ir.INT, width) if width > 1 else ZERO


def floor_power_of_two(n: int) -> int:
    """The largest power of two that is at most ``n``, or 1."""
    return 1 << max(n.bit_length() - 1, 0)


def over(a: Expr, power: int) -> Expr:
    """``a // power``, for a power of two."""
    return ir.Apply(TABLE["right_shift"], [a, ir.integer(power.bit_length() - 1)], ir.INT) if power > 1 else a


def below(a: Expr, bound: int) -> Expr:
    return ir.Apply(TABLE["less"], [a, ir.integer(bound)], ir.BOOL)


def equals(a: Expr, b: Expr) -> Expr:
    return ir.Apply(TABLE["equal"], [a, b], ir.BOOL)


def statement(elements: Elements, op: Op) -> Statement:
    if op.kind == "store" and op.operator and op.is_ordered:
        return ir.Store(elements.pointer(op), elements.index(op), elements.names[op.args[0]], add, line=op.line)
    return elements.statement(op)


def launch(elements: Elements, body: Statement, *more: Scalar | Pointer) -> Procedure:
    written = elements.written | {pointer for pointer in more if isinstance(pointer, Pointer)}
    return Procedure([*elements.parameters, *more], [body], Style.ENTRY, written, elements.may_fail)


def _across(elements: Elements) -> int | None:
    """The axis along which a transposed array of the kernel is contiguous, if both it and the last axis are long."""
    if elements.may_fail or elements.ordered or len(elements.shape) < 2 or elements.shape[-1] < _TILE:
        return None
    for view in elements.views.values():
        for axis, stride in enumerate(view.strides[:-1]):
            if abs(stride) == 1 and abs(view.strides[-1]) > 1 and elements.shape[axis] >= _TILE:
                return axis
    return None


def _in_tiles(elements: Elements, across: int) -> Procedure:
    """A tiled transpose: a block takes 16 by 16 elements and a warp 4 by 8, so both layouts use whole memory
    sectors."""
    at, shape, counters = Scalar(ir.INT), list(elements.shape), list(elements.counters)
    for axis in (across, -1):
        shape[axis], counters[axis] = -(-shape[axis] // _TILE), Scalar(ir.INT)
    down, along, row, column = within = [Scalar(ir.INT) for _ in range(4)]
    body = split(at, [*counters, *within], [*shape, 4, 2, 4, 8])
    body.append(ir.Let(elements.counters[across], ir.affine((counters[across], _TILE), (down, 4), (row, 1))))
    body.append(ir.Let(elements.counters[-1], ir.affine((counters[-1], _TILE), (along, 8), (column, 1))))
    work = [statement(elements, op) for op in elements.ops]
    for axis in (across, -1):
        if (length := elements.shape[axis]) % _TILE:
            work = [ir.If(below(elements.counters[axis], length), work)]
    return launch(elements, grid(at, math.prod(shape) * _TILE**2, body + work))


def each_element(elements: Elements) -> Procedure:
    if (across := _across(elements)) is not None:
        return _in_tiles(elements, across)
    at = Scalar(ir.INT)
    body = split(at, elements.counters, elements.shape) + [statement(elements, op) for op in elements.ops]
    if elements.may_fail:
        one = Procedure([at, *elements.parameters], body, Style.INLINE, elements.written, may_fail=True)
        body = [ir.Invoke(one, [at, *(ir.Address(pointer, ZERO) for pointer in elements.parameters)])]  # type: ignore[arg-type]
    return launch(elements, grid(at, math.prod(elements.shape), body))


def last_wins(elements: Elements, replace: Op) -> Procedure:
    """A scatter in which the last write wins, in three launches: clear the rank of each target, find its last writer by
    an atomic maximum, and let that thread write."""
    at, phase, place, ranks = Scalar(ir.INT), Scalar(ir.INT), Scalar(ir.INT), Pointer(_U64)
    rank = ir.Apply(cast, [at], _U64)
    body = split(at, elements.counters, elements.shape)
    body += [elements.statement(op) for op in elements.ops if op.kind != "store"]
    body.append(ir.Let(place, elements.index(replace)))
    stores = [
        ir.If(equals(ir.Load(ranks, place), rank), [elements.statement(op)])
        if op is replace
        else elements.statement(op)
        for op in elements.ops
        if op.kind == "store"
    ]
    later = ir.If(equals(phase, ir.integer(1)), [ir.Store(ranks, place, rank, maximum)], stores)
    body.append(ir.If(equals(phase, ZERO), [ir.Store(ranks, place, ir.Const(_U64.type(0)))], [later]))
    return launch(elements, grid(at, math.prod(elements.shape), body), ranks, phase)


def product(step: ProductStep) -> Procedure:
    """A matrix product with one thread per element of the result."""
    shape, dtype = step.c.shape, step.c.dtype
    at, p, total = Scalar(ir.INT), Scalar(ir.INT), Scalar(dtype, mutable=True)
    *stack, i, j = counters = [Scalar(ir.INT) for _ in shape]
    a, b, c = (Pointer(dtype) for _ in range(3))
    left, right, place = (
        ir.affine(*zip([*stack, *last], view.strides, strict=True))
        for view, last in ((step.a, (i, p)), (step.b, (p, j)), (step.c, (i, j)))
    )
    term = ir.Apply(multiply, [ir.Load(a, left), ir.Load(b, right)], dtype)
    body = [*split(at, counters, shape), ir.Let(total, ir.Const(dtype.type(0)))]
    body.append(ir.For(p, ZERO, ir.integer(step.a.shape[-1]), [ir.Assign(total, ir.Apply(add, [total, term], dtype))]))
    body.append(ir.Store(c, place, ir.Apply(add, [ir.Load(c, place), total], dtype) if step.add else total))
    return Procedure([a, b, c], [grid(at, step.c.size, body)], Style.ENTRY, frozenset({c}))
