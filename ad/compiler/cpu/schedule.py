"""The CPU's schedule: one function for the whole program, which shares large steps out to threads."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from flatgrad.ad.compiler.cpu import stencils
from flatgrad.ad.compiler.cpu.sharing import outside_maps, split_large_steps
from flatgrad.ad.compiler.ir import nodes as ir
from flatgrad.ad.compiler.ir.nodes import Builtin, Handle, LoopKind, Pointer, Procedure, Scalar, Statement, Style
from flatgrad.ad.compiler.kernels import operations
from flatgrad.ad.compiler.kernels.buffers import Planner
from flatgrad.ad.compiler.kernels.concatenations import around
from flatgrad.ad.compiler.kernels.program import (
    WORLD,
    Buffer,
    CallStep,
    Kernel,
    LoopStep,
    MapStep,
    ProductStep,
    Program,
    Step,
    View,
    walk,
    with_views,
)
from flatgrad.ad.compiler.render import products
from flatgrad.ad.compiler.schedule.elements import TINY, Elements
from flatgrad.ad.compiler.schedule.nests import Nest
from flatgrad.ad.compiler.schedule.steps import ZERO, Sequencer, builtin, runtime
from flatgrad.ad.core import ArrayType
from flatgrad.ad.core.scoping import setting
from flatgrad.ad.primitives.elementwise import TABLE

THREADS_FROM = 400_000  # operations from which a step is worth sharing out
_LEAST_BESIDE = 2**13  # elements from which a kernel is shared out because its neighbours are
_SCANNED = 256  # elements from which a check first tests, in SIMD, whether any element fails
_MASKED_ROW = 128  # elements up to which the ends of a row are masked, and not left to the code for edges
_PREFETCHED, _AHEAD = 1024, 4096  # bytes of a residual, and how far ahead it is fetched
_CHUNKS = 32  # per kernel
_OWN_CODE = 64  # kernels outside loops, up to which each is specialised on its length


def _interleaved(kernel: Kernel) -> Kernel:
    """Interleave a few segments of a scatter-add's terms. With sorted indices, each addition would otherwise wait for
    the previous one's store."""
    writes = [op for op in kernel.ops if op.kind not in ("load", "apply")]
    length, *rest = kernel.shape or (1,)
    ways = next((n for n in (4, 3, 5, 2) if length % n == 0), 1)
    if length < _SCANNED or math.prod(rest) > TINY or ways == 1 or not all(op.picks and op.operator for op in writes):
        return kernel
    shape = (length // ways, ways, *rest)

    def change(view: View) -> View:
        return view._replace(shape=shape, strides=(view.strides[0], view.strides[0] * shape[0], *view.strides[1:]))

    return Kernel(shape, with_views(kernel.ops, change))


def _of_integers(name: str, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return ir.Apply(TABLE[name], [a, b], ir.INT)


def _row_of(chunks: ir.For, ahead: int, rows: int) -> ir.Expr:
    """The first row of a chunk, or of the next with ``ahead``, when the chunks share ``rows`` evenly."""
    return _of_integers("floor_divide", ir.affine((chunks.counter, rows), offset=ahead * rows), chunks.stop)


def _on_threads(steps: Sequence[Step]) -> set[Step]:
    """The kernels and maps that are worth threads: those with much work, and the large kernels that exchange an array
    with one of these. On one thread they would move that array between the cores' caches, which takes longer than
    their arithmetic."""
    large = [step for step in steps if isinstance(step, Kernel) and step.size >= _LEAST_BESIDE]
    users: dict[Buffer, list[Step]] = {}
    for kernel in large:
        for buffer in kernel.buffers:
            users.setdefault(buffer, []).append(kernel)
    written = {buffer for step in steps for buffer in step.writes if buffer.size >= _LEAST_BESIDE}
    found: set[Step] = {step for step in steps if isinstance(step, Kernel | MapStep) and step.work >= THREADS_FROM}
    todo = list(found)
    while todo:
        for buffer in written.intersection(todo.pop().buffers):
            todo += (new := set(users.pop(buffer, ())) - found)
            found |= new
    return found


class CpuSchedule(Sequencer):
    """``main`` is the program before any pass. ``blas`` has the products that are left to BLAS."""

    is_outlined = True

    def __init__(self, program: Program, vector_bytes: int) -> None:
        super().__init__()
        self.masks = vector_bytes if vector_bytes >= 64 else 0
        found = [step for step in outside_maps(program.body.steps) if isinstance(step, ProductStep)]
        self.blas: set[Step] = set()
        self._threaded: set[Step] = set()
        if any(products.wants_blas(step, products.BLAS_FROM) for step in found):
            # Its threads spin while idle, and would starve ours.
            self.blas.update(step for step in found if products.wants_blas(step, products.BLAS_TOO))
        else:
            split_large_steps(program.body)
            self._threaded = _on_threads(list(outside_maps(program.body.steps)))
        self._is_large = sum(isinstance(s, Kernel) and s.size > 1 for s in program.body.steps) > _OWN_CODE
        self._outermost = set(program.body.steps)
        plan, arena = Planner().plan(program.body), Pointer(Handle.BYTE)
        self.arena_size = plan.size
        body: list[Statement] = [
            ir.Point(self.new(buffer), builtin(Builtin.ARGUMENT, Handle.BYTE, number))
            for number, buffer in enumerate(program.parameters)
        ]
        body += self.task(program.body, plan, arena, False)
        self.main = Procedure([arena], body, Style.ENTRY, frozenset({arena}), may_fail=True)

    def kernel(self, kernel: Kernel) -> list[Statement]:
        is_threaded = kernel in self._threaded and WORLD not in kernel.writes
        if kernel.ops[-1].kind == "check" and kernel.size >= _SCANNED:
            return self._if_any_fails(kernel)
        if not kernel.has_boxes:
            return self._plain(_interleaved(kernel), is_threaded)
        inside, elements = stencils.inside_of(kernel), Elements(kernel, self.checks)
        if self.masks and len(kernel.shape) > 1 and kernel.shape[-1] <= _MASKED_ROW:
            inside = (*inside[:-1], range(kernel.shape[-1]))
        edges = Nest(elements, len(elements.shape)).function(Style.KERNEL)
        body = self._plain(stencils.restricted(kernel, inside), is_threaded)
        shared = next((loop for loop in body if isinstance(loop, ir.For) and loop.kind is LoopKind.THREADS), None)
        calls: list[Statement] = []
        for box in around(inside, kernel.shape):
            ends: list[ir.Expr] = [ir.integer(n) for axis in elements.axes for n in (box[axis].start, box[axis].stop)]
            if shared:  # each thread takes the edges of the rows that are in its cache
                first, last = (_row_of(shared, step, elements.shape[0]) for step in (0, 1))
                ends[:2] = _of_integers("maximum", ends[0], first), _of_integers("minimum", ends[1], last)
            calls.append(ir.Invoke(edges, [*elements.arguments(self.pointer), *ends]))
        return [dataclasses.replace(shared, body=[*shared.body, *calls])] if shared else body + calls

    def _if_any_fails(self, kernel: Kernel) -> list[Statement]:
        """Run a check's scalar search for the first failure only if a vectorised scan finds one."""
        ok, passes = kernel.ops[-1].args[0].view, View.new(ArrayType((), np.dtype(bool)))
        scan = (operations.reduce(TABLE["minimum"], ok, passes, tuple(range(len(ok.shape)))) or [])[0]
        allocation, fails = (
            ir.Alloc(self.new(passes.buffer), 1),
            ir.Apply(TABLE["invert"], [self.scalar(passes)], ir.BOOL),
        )
        return [allocation, *super().kernel(scan), ir.If(fails, super().kernel(kernel))]

    def _plain(self, kernel: Kernel, is_threaded: bool) -> list[Statement]:
        if kernel.size < 64 or not is_threaded:
            shared = self._is_large and kernel in self._outermost and self._of_any_length(kernel)
            return shared or super().kernel(kernel)
        elements = Elements(kernel, self.checks)
        if elements.ordered or not elements.shape or elements.reduced[0]:
            return super().kernel(kernel)
        length = elements.shape[0]
        size = -(-length // _CHUNKS)
        size += -size % 64 if len(elements.shape) == 1 else 0
        chunk = Scalar(ir.INT)
        end = _of_integers("minimum", ir.affine((chunk, size), offset=size), ir.integer(length))
        arguments = [*elements.arguments(self.pointer), ir.affine((chunk, size)), end]
        call = ir.Invoke(Nest(elements, 1, self.masks).function(Style.KERNEL), arguments, line=kernel.line)
        return [ir.For(chunk, ZERO, ir.integer(-(-length // size)), [call], LoopKind.THREADS)]

    def _of_any_length(self, kernel: Kernel) -> list[Statement]:
        """Kernels that differ only in their length, as those of many leaves or of an unrolled loop do, share code."""
        elements = Elements(kernel, self.checks)
        if len(elements.shape) != 1 or elements.may_fail:
            return []
        arguments = [*elements.arguments(self.pointer), ZERO, ir.integer(kernel.size)]
        return [ir.Invoke(Nest(elements, 1).function(Style.KERNEL), arguments)]

    def prefetch(self, loop: LoopStep, element: View, tape: Scalar) -> list[Statement]:
        """A backward pass reads each record of a tape upwards, but the records downwards. The hardware's prefetcher
        does not follow that, unless they are very short or very long."""
        size, record = element.buffer.nbytes, sum(x.element.buffer.nbytes for x in loop.xs)
        if not loop.reverse or not 64 <= size <= _PREFETCHED:
            return []
        return [runtime(Builtin.PREFETCH, self.address(element), tape, -max(_AHEAD // record, 1), size)]

    def product_kind(self, product: ProductStep) -> str:
        return "blas" if product in self.blas else "product"

    def map(self, step: MapStep, offset: int | None = None) -> ir.For:
        sizes = [inner.size for inner in walk(step.body.steps) if isinstance(inner, Kernel)]
        with setting(self, "is_in_lanes", is_in_lanes := 2 * sum(size >= 16 for size in sizes) > len(sizes)):
            loop = super().map(step, offset)
        loop.has_vectors = is_in_lanes
        calls_host = any(isinstance(inner, CallStep) and inner.routine is None for inner in walk([step]))
        if step in self._threaded and not calls_host:
            loop.kind = LoopKind.THREADS
        return loop

    def host(self, call: CallStep, number: int) -> Statement:
        return runtime(Builtin.HOST, number, *map(self.address, call.operands + call.results))
