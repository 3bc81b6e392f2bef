"""Program to program: a long kernel reads and writes its truth values as floats, and short ones convert them.

A C compiler fills a vector with the narrowest type that a loop has in memory. One array of bytes makes it repeat all
the arithmetic on doubles eight times over, which takes long to compile and spills the registers.
"""

from dataclasses import replace

import numpy as np

from flatgrad.ad.compiler.kernels import operations
from flatgrad.ad.compiler.kernels.program import Block, Buffer, Kernel, Op, Step, View
from flatgrad.ad.core import ArrayType
from flatgrad.ad.primitives.elementwise import cast

_SHORTEST = 16  # elements
_WORK_PER_FLAG, _LEAST_WORK = 8, 64  # operations on each element
_BOOL, _WIDE = np.dtype(bool), np.dtype(np.float64)


def _is_flag(op: Op) -> bool:
    return op.view is not None and op.dtype == _BOOL and op.view.buffer.literal is None and any(op.view.strides)


def _is_worth_it(kernel: Kernel) -> bool:
    flags = [op for op in kernel.ops if _is_flag(op) or (op.kind == "reduce" and op.dtype == _BOOL)]
    if not flags or kernel.size < _SHORTEST or any(op.kind == "check" for op in kernel.ops):
        return False
    work = sum(getattr(op.operator, "cost", 1) for op in kernel.ops if op.dtype == _WIDE and op.kind == "apply")
    is_simple = not any(op.picks or op.box or (op.kind == "store" and op.operator) for op in flags)
    return is_simple and work >= max(_LEAST_WORK, _WORK_PER_FLAG * len(flags))


def _compact(view: View) -> View:
    """Without the axes along which it repeats."""
    return view._replace(shape=tuple(n if stride else 1 for n, stride in zip(view.shape, view.strides, strict=True)))


def _split(kernel: Kernel, buffers: list[Buffer]) -> list[Step]:
    before, after, ops, new = list[Step](), list[Step](), list[Op](), dict[Op, Op]()
    for op in kernel.ops:
        own = replace(op, args=tuple(new[arg] for arg in op.args))
        if _is_flag(op) or (op.kind == "reduce" and op.dtype == _BOOL):
            narrow = _compact(op.view)
            wide = View.new(ArrayType(narrow.shape, _WIDE))
            buffers.append(wide.buffer)
            view = wide.broadcast(kernel.shape)
            if op.kind == "load":
                before.append(operations.apply(cast, [narrow], wide))
                ops.append(loaded := replace(own, dtype=_WIDE, view=view))
                own = Op("apply", _BOOL, (loaded,), operator=cast, line=op.line)
            else:
                after.append(operations.apply(cast, [wide], narrow))
                ops.append(value := Op("apply", _WIDE, own.args, operator=cast, line=op.line))
                start = None if op.detail is None else _WIDE.type(op.detail)
                own = replace(own, dtype=_WIDE, args=(value,), view=view, detail=start)
        ops.append(new.setdefault(op, own))
    for step in before + after:
        step.line = kernel.line
    return [*before, Kernel(kernel.shape, ops), *after]


def with_wide_flags(block: Block) -> None:
    steps: list[Step] = []
    for step in block.steps:
        for inner in step.blocks:
            with_wide_flags(inner)
        steps += _split(step, block.buffers) if isinstance(step, Kernel) and _is_worth_it(step) else [step]
    block.steps = steps
