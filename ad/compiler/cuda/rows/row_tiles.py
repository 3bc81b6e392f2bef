"""Fuses small matrix products and the kernels between them into one map over row tiles.

A narrow network applied to a batch is then one launch, and its activations stay in shared memory.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from flatgrad.ad.compiler.cuda.rows.forms import is_suited
from flatgrad.ad.compiler.kernels.program import Block, Buffer, Kernel, MapStep, Op, Part, ProductStep, Step, View
from flatgrad.ad.core import ArrayType, Shape

_FEWEST, _MOST = 32, 128  # row tiles; a large GPU has a multiprocessor for each
_PRODUCT = 2**17  # multiplications that take one block about as long as a cuBLAS call
_ELEMENTS = 4096  # the corresponding number of elements for a kernel
# The most elements in the matrix that every tile reads, if it is row-major and if it is transposed.
_MATRIX, _TRANSPOSED = 2**15, 2**11
_MOST_STEPS = 40


class _Access(NamedTuple):
    stride: int  # from one row tile to the next
    extent: tuple[float, float]  # in the first row tile
    writes: bool


def _first_tile(view: View, axis: int | None, count: int) -> tuple[View, int]:
    """The view's first tile, and the stride to the next. With no axis, every tile sees the whole view."""
    if axis is None:
        return view, 0
    length = view.shape[axis] // count
    return view._replace(shape=(*view.shape[:axis], length, *view.shape[axis + 1 :])), length * view.strides[axis]


def _axes(product: ProductStep) -> tuple[int | None, int | None, int]:
    """The axes along which a, b and c are tiled: the rows, unless they are few, as in a weighted sum of vectors."""
    return (0, None, 0) if product.c.shape[0] >= _FEWEST else (None, 1, 1)


def _first_axis(kernel: Kernel) -> int:
    return next((axis for axis, length in enumerate(kernel.shape) if length > 1), 0)


def _is_disjoint(accesses: list[_Access]) -> bool:
    """Whether no row tile touches what another writes."""
    if not any(access.writes for access in accesses):
        return True
    low, high = min(access.extent[0] for access in accesses), max(access.extent[1] for access in accesses)
    return len({access.stride for access in accesses}) == 1 and high - low < abs(accesses[0].stride)


class RowTiling:
    def __init__(self, first: ProductStep) -> None:
        length = first.c.shape[-2:][_axes(first)[2]]
        self.count = next(count for count in range(_MOST, 0, -1) if length % count == 0)
        self.steps: list[Kernel | ProductStep] = []
        self._accesses: dict[Buffer, list[_Access]] = defaultdict(list)
        self._unfinished: set[Buffer] = set()  # reductions across the tiles

    def _suits(self, step: Kernel | ProductStep) -> bool:
        if isinstance(step, Kernel):
            is_plain = is_suited(step) and not any(op.picks and op.kind == "store" for op in step.ops)
            is_even = step.size > 1 and step.shape[_first_axis(step)] % self.count == 0
            return is_plain and is_even and step.size <= _ELEMENTS * self.count
        axes = _axes(step)
        shared = step.b if axes[1] is None else step.a
        is_small = step.work <= _PRODUCT * self.count and shared.size <= _MATRIX
        is_in_order = step.b.strides[-1] == 1 or step.b.size <= _TRANSPOSED
        return len(step.c.shape) == 2 and step.c.shape[axes[2]] % self.count == 0 and is_small and is_in_order

    def _touched(self, step: Kernel | ProductStep) -> Iterator[tuple[Buffer, _Access]]:
        if isinstance(step, ProductStep):
            for k, (view, axis) in enumerate(zip((step.a, step.b, step.c), _axes(step), strict=True)):
                tile, stride = _first_tile(view, axis, self.count)
                yield view.buffer, _Access(stride, tile.extent, k == 2)
            return
        for op in (op for op in step.ops if op.view and op.view.buffer.literal is None):
            tile, stride = _first_tile(op.view, _first_axis(step), self.count)
            yield tile.buffer, _Access(stride, replace(op, view=tile).extent, op.kind != "load")

    def add(self, step: Step) -> bool:
        """Fuse a step. Returns False, with nothing changed, if it cannot be fused."""
        if not isinstance(step, Kernel | ProductStep) or self.count < _FEWEST or len(self.steps) == _MOST_STEPS:
            return False
        if not self._suits(step) or not self._unfinished.isdisjoint(step.buffers):
            return False
        new, totals = defaultdict[Buffer, list[_Access]](list), set()
        for buffer, access in self._touched(step):
            new[buffer].append(access)
            totals.update([buffer] if access.writes and not access.stride else [])
        for buffer, own in new.items():
            every = self._accesses[buffer] + own
            if not (len(every) == 1 if buffer in totals else _is_disjoint(every)):
                return False
        for buffer in new.keys() - totals:
            self._accesses[buffer] += new[buffer]
        self._unfinished |= totals
        self.steps.append(step)
        return True

    def finished(self, is_private: Callable[[Buffer], bool]) -> tuple[MapStep, list[Kernel], list[Buffer]]:
        """The map, the kernels that finish its reductions, and the buffers of partial results between the two."""
        body, rest, partials = Block(), defaultdict[Shape, list[Op]](list), list[Buffer]()
        elements, parts = dict[tuple[Buffer, int], Buffer](), (list[Part](), list[Part]())

        def element(buffer: Buffer, stride: int, writes: bool) -> Buffer:
            is_inside = all(0 <= low <= high < stride for _, (low, high), _ in self._accesses[buffer])
            if writes and is_inside and is_private(buffer):
                body.buffers.append(Buffer(buffer.dtype, stride))
                return body.buffers[-1]
            own = Buffer(buffer.dtype, buffer.size, is_batch_element=True)
            whole = View(buffer, (self.count, 1), (stride, 1))
            parts[writes].append(Part(View(own, (1,), (1,)), whole))
            return own

        def moved(view: View, axis: int | None) -> View:
            tile, stride = _first_tile(view, axis, self.count)
            if stride and (key := (view.buffer, stride)) not in elements:
                elements[key] = element(*key, any(access.writes for access in self._accesses[view.buffer]))
            return tile._replace(buffer=elements[view.buffer, stride]) if stride else tile

        def partial(op: Op, axis: int) -> View:
            tile = _first_tile(op.view, axis, self.count)[0]
            kept = tuple(n if stride else 1 for n, stride in zip(tile.shape, tile.strides, strict=True))
            stack = View.new(ArrayType((self.count, *kept), op.dtype))
            load, total = Op("load", op.dtype, view=stack), tile._replace(shape=kept).broadcast(stack.shape)
            rest[stack.shape] += [load, replace(op, args=(load,), view=total)]
            partials.append(stack.buffer)
            parts[1].append(Part(own := stack.batch_element(), stack))
            return own.broadcast(tile.shape)

        for step in self.steps:
            if isinstance(step, ProductStep):
                a, b, c = map(moved, (step.a, step.b, step.c), _axes(step))
                body.steps.append(ProductStep(a, b, c, step.add))
                body.steps[-1].line = step.line
                continue
            axis, new = _first_axis(step), dict[Op, Op]()
            for op in step.ops:
                is_total = op.kind == "reduce" and not op.view.strides[axis]
                view = op.view and (partial(op, axis) if is_total else moved(op.view, axis))
                new[op] = replace(op, args=tuple(new[arg] for arg in op.args), view=view)
            shape = (*step.shape[:axis], step.shape[axis] // self.count, *step.shape[axis + 1 :])
            body.steps.append(Kernel(shape, list(new.values())))
        whole = MapStep(self.count, body, *parts)
        whole.line = self.steps[0].line
        for step in self.steps:  # the parts give each tile's start, but not its extent
            for own, extents in ((whole.reads, step.reads), (whole.writes, step.writes)):
                own.update({buffer: (-math.inf, math.inf) for buffer in extents if buffer in whole.buffers})
        return whole, [Kernel(shape, ops) for shape, ops in rest.items()], partials
