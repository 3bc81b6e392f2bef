"""Widens booleans in SIMD code to integers of the floats' width.

A C compiler picks the vectorisation factor from the narrowest type that a loop loads or stores. One byte array makes it
unroll the arithmetic on doubles eight times, or use half-width vectors, and pack every comparison. So small boolean
arrays are stored wide. Large ones stay bytes, and separate kernels widen them around one with much arithmetic.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from flatgrad.ad.compiler.kernels import operations
from flatgrad.ad.compiler.kernels.program import Block, Buffer, Kernel, LoopStep, Op, Program, Step, View, walk
from flatgrad.ad.core import ArrayType
from flatgrad.ad.primitives import cost
from flatgrad.ad.primitives.elementwise import TABLE, cast

_FEWEST, _MOST = 8, 192  # elements of a small array
_WORK_PER_FLAG, _LEAST_WORK = 4, 40  # operations on each element of a long kernel
_BOOL = np.dtype(bool)
_EITHER, _BOTH = TABLE["bitwise_or"], TABLE["bitwise_and"]
_COMBINERS = {TABLE["maximum"]: _EITHER, TABLE["add"]: _EITHER, TABLE["minimum"]: _BOTH, TABLE["multiply"]: _BOTH}


def _small(program: Program, steps: list[Step]) -> set[Buffer]:
    """The small boolean buffers that only kernels and tapes use. One loop reads what another saves, so tapes are
    widened all or none."""
    blocks = [program.body, *(block for step in steps for block in step.blocks)]
    saved = {part.element.buffer for step in steps if isinstance(step, LoopStep) for part in step.xs + step.ys}
    found = {*saved, *(buffer for block in blocks for buffer in block.buffers)}
    found = {buffer for buffer in found if buffer.dtype == _BOOL and _FEWEST <= buffer.size <= _MOST}
    fixed = {own for block in blocks for buffer in block.buffers if buffer.home for own in (buffer, buffer.home)}
    for step in steps:
        fixed.update(part.whole.buffer for part in getattr(step, "parts", ()))
        fixed.update(view.buffer for view in [*getattr(step, "operands", ()), *getattr(step, "results", ())])
        fixed.update(buffer for cycle in getattr(step, "rotations", ()) for buffer in cycle)
        fixed.update(getattr(step, name).buffer for name in ("predicate", "go") if hasattr(step, name))
    return found - fixed - (saved if saved & found & fixed else set())


def _compact(view: View) -> View:
    """The view with its broadcast axes reduced to length 1."""
    return view._replace(shape=tuple(n if stride else 1 for n, stride in zip(view.shape, view.strides, strict=True)))


def _is_in_bytes(op: Op) -> bool:
    is_flag = op.view is not None and op.view.dtype == _BOOL and op.view.buffer.literal is None
    return is_flag and (op.kind == "reduce" or any(op.view.strides))


def _converted(kernel: Kernel) -> list[Op]:
    """The kernel's boolean accesses that are worth a separate conversion kernel."""
    flags = list(filter(_is_in_bytes, kernel.ops))
    if not flags or kernel.size < _FEWEST or any(op.kind == "check" for op in kernel.ops):
        return []
    work = sum(cost.of_operator(op.operator) for op in kernel.ops if op.kind == "apply" and op.dtype.kind == "f")
    is_simple = not any(op.picks or op.box or (op.kind == "store" and op.operator) for op in flags)
    if all(op.kind == "reduce" and op.view.buffer.size == 1 for op in flags):
        return flags if any(op.view and op.view.dtype != _BOOL for op in kernel.ops) else []
    return (
        flags
        if is_simple and work >= max(_LEAST_WORK, _WORK_PER_FLAG * sum(op.kind != "reduce" for op in flags))
        else []
    )


def _widened(kernel: Kernel, wide: Any, buffers: list[Buffer]) -> list[Step]:
    converted, new = set(_converted(kernel)), dict[Op, Op]()
    if not converted and all(op.view is None or op.view.dtype == op.dtype for op in kernel.ops):
        return [kernel]
    before, after, ops = list[Step](), list[Step](), list[Op]()

    def cast_to(dtype: Any, op: Op) -> Op:
        ops.append(Op("apply", dtype, (op,), operator=cast, line=op.line))
        return ops[-1]

    for op in kernel.ops:
        own = replace(op, args=tuple(new[arg] for arg in op.args))
        if op in converted:
            narrow = _compact(op.view)
            buffers.append((copy := View.new(ArrayType(narrow.shape, wide))).buffer)
            own.view = copy.broadcast(kernel.shape)
            if op.kind == "load":
                before.append(operations.apply(cast, [narrow], copy))
            else:
                after.append(operations.apply(cast, [copy], narrow))
        if is_wide := own.view is not None and own.view.dtype != own.dtype:
            own.dtype, own.operator = wide, _COMBINERS.get(op.operator, op.operator)
            own.detail = None if op.detail is None else wide.type(op.detail)
            own.args = (cast_to(wide, own.args[0]), *own.args[1:]) if op.kind != "load" or op.box else own.args
        ops.append(own)
        new[op] = cast_to(_BOOL, own) if is_wide and op.kind == "load" else own
    for step in before + after:
        step.line = kernel.line
    return [*before, Kernel(kernel.shape, ops), *after]


def _widen(block: Block, wide: Any) -> None:
    steps: list[Step] = []
    for step in block.steps:
        for inner in step.blocks:
            _widen(inner, wide)
        steps += _widened(step, wide, block.buffers) if isinstance(step, Kernel) else [step]
    block.steps = steps


def with_wide_flags(program: Program) -> None:
    steps = list(walk(program.body.steps))
    ops = Counter(op.dtype for step in steps if isinstance(step, Kernel) and step.size > 1 for op in step.ops)
    wide = np.dtype(np.int32 if ops[np.dtype(np.float32)] > ops[np.dtype(np.float64)] else np.int64)
    for buffer in _small(program, steps):
        buffer.dtype = wide
    _widen(program.body, wide)
