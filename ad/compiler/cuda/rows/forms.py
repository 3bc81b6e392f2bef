"""Normalises a kernel to rows and columns, so that views that give each thread the same element compare equal."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from flatgrad.ad.compiler.kernels.program import Kernel, Op, View
from flatgrad.ad.primitives.elementwise import has_arithmetic

DEEPEST = 4  # a last axis up to this length, such as a point's coordinates, may be unrolled
_NEAR = 8  # the largest stride at which neighbouring threads' reads coalesce

Axes = Sequence[tuple[int, int]]  # lengths and strides


def _merged(view: View) -> Axes:
    axes: list[tuple[int, int]] = []
    for length, stride in zip(view.shape, view.strides, strict=True):
        if length > 1:
            follows = axes and axes[-1][1] == stride * length
            axes.append((axes.pop()[0] * length if follows else length, stride))
    return axes


def _cut(axes: Axes, size: int) -> tuple[Axes, Axes] | None:
    """Split the axes into leading ones and trailing ones that span ``size`` elements. None if that is impossible."""
    outer, inner = list(axes), list[tuple[int, int]]()
    while size > 1:
        length, stride = outer.pop()
        taken = min(length, size)
        if max(length, size) % taken:
            return None
        inner.insert(0, (taken, stride))
        outer += [(length // taken, stride * taken)] * (length > taken)
        size //= taken
    return outer, inner


def halves(view: View, rows: int) -> tuple[Axes, Axes]:
    """Split a normalised view's axes into those of the rows and those of the columns."""
    axes = list(zip(view.shape, view.strides, strict=True))
    count = next(k for k in range(len(axes) + 1) if math.prod(view.shape[:k]) == rows)
    return axes[:count], axes[count:]


def with_axes(view: View, axes: Axes, shift: int = 0) -> View:
    return View(view.buffer, tuple(n for n, _ in axes), tuple(stride for _, stride in axes), view.offset + shift)


def is_constant(axes: Axes) -> bool:
    return not any(stride for _, stride in axes)


def may_overlap(a: Op, b: Op) -> bool:
    """Whether two accesses of one buffer may touch the same element."""
    if a.picks or b.picks:
        return True
    step = math.gcd(*a.view.strides, *b.view.strides) or 1
    return a.extent[0] <= b.extent[1] and b.extent[0] <= a.extent[1] and (a.view.offset - b.view.offset) % step == 0


def is_suited(kernel: Kernel) -> bool:
    """Whether the kernel's elements may be computed in any order, by any thread."""

    def suits(op: Op) -> bool:
        is_scatter = op.kind == "store" and op.picks
        collides = is_scatter and (op.dtype.itemsize < 4 if op.operator else op.is_ordered)
        return has_arithmetic(op.dtype) and not (op.kind == "check" or op.box or collides)

    return all(map(suits, kernel.ops))


def _layers(op: Op, columns: int, depth: int) -> list[View] | None:
    """The op's view for each index of the unrolled last axis.

    A load that is constant along a row has no column axes.
    """
    if not (first := _cut(_merged(op.view), depth)) or not (second := _cut(first[0], columns)):
        return None
    outer, inner = second
    if columns > _NEAR and abs(inner[-1][1]) > _NEAR and op.kind != "reduce":
        return None
    axes = outer if op.kind == "load" and is_constant(inner) else [*outer, *inner]
    shifts = itertools.product(*([k * stride for k in range(length)] for length, stride in first[1]))
    return [with_axes(op.view, axes, sum(shift)) for shift in shifts]


def by_rows(kernel: Kernel, rows: int, columns: int) -> list[Op] | None:
    """The kernel's ops in row form, or None.

    It must have one element, or a few, per row or per (row, column); the few are unrolled.
    """
    columns = columns if kernel.size >= rows * columns else 1
    depth, rest = divmod(kernel.size, rows * columns)
    if rest or depth > DEEPEST or not is_suited(kernel):
        return None
    layers = {op: _layers(op, columns, depth) for op in kernel.ops if op.view}
    if None in layers.values():
        return None
    ops, reduces = list[Op](), dict[View, Op]()
    for k in range(depth):
        new: dict[Op, Op] = {}
        for op in kernel.ops:
            views = layers.get(op)
            made = new[op] = replace(op, args=tuple(new[arg] for arg in op.args), view=views and views[k])
            if op.kind != "reduce":
                ops.append(made)
            elif (same := reduces.setdefault(made.view, made)) is not made:
                ops.append(Op("apply", op.dtype, same.args + made.args, operator=op.operator, line=op.line))
                same.args = (ops[-1],)
    return ops + [replace(op, kind="store", operator=None) if all(op.view.strides) else op for op in reduces.values()]
