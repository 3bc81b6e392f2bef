"""What a graph is lowered to: blocks of steps that read and write strided views of buffers."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from flatgrad.ad.core import ArrayType, Routine, Shape, layout
from flatgrad.ad.core.errors import SourceLine
from flatgrad.ad.core.graph import Node
from flatgrad.ad.primitives import cost


@dataclass(eq=False, slots=True)
class Buffer:
    dtype: Any
    size: int
    literal: Any = None  # a constant that is written into the code and has no memory
    home: "Buffer | None" = None  # the result whose memory it uses
    is_batch_element: bool = False  # a row of a stack, with the stack's strides, and so perhaps not contiguous

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


# A token that orders effects: they write it, and steps that may fail or hang read it.
WORLD = Buffer(np.dtype(np.uint8), 1)


class View(NamedTuple):
    buffer: Buffer
    shape: Shape
    strides: Shape  # in elements, like the offset
    offset: int = 0

    @classmethod
    def new(cls, of: ArrayType) -> "View":
        """The whole of a new buffer."""
        return cls(Buffer(of.dtype, of.size), of.shape, layout.contiguous(of.shape))

    @classmethod
    def of_literal(cls, value: np.generic) -> "View":
        return cls(Buffer(value.dtype, 1, literal=value), (), ())

    @property
    def dtype(self) -> Any:
        return self.buffer.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.buffer.literal is None and layout.is_contiguous(self.shape, self.strides)

    @property
    def is_whole(self) -> bool:
        return self.is_contiguous and self.size == self.buffer.size

    @property
    def may_repeat(self) -> bool:
        """Whether two of its elements may be one in memory."""
        reach = 0
        for stride, n in sorted((abs(s), n) for n, s in zip(self.shape, self.strides, strict=True) if n > 1):
            if stride <= reach:
                return True
            reach += stride * (n - 1)
        return False

    @property
    def extent(self) -> tuple[float, float]:
        """The first and the last element of the buffer that it may touch."""
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return self.offset + sum(r for r in reaches if r < 0), self.offset + sum(r for r in reaches if r > 0)

    def broadcast(self, shape: Shape) -> "View":
        return View(self.buffer, shape, layout.broadcast(self.shape, self.strides, shape), self.offset)

    def select(self, axes: Sequence[int]) -> "View":
        """These axes in this order, and the first element along the others."""
        shape, strides = tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes)
        return View(self.buffer, shape, strides, self.offset)

    def unfold(self, axis: int, starts: range, offsets: range) -> "View":
        stride, before, after = self.strides[axis], slice(axis), slice(axis + 1, None)
        shape = (*self.shape[before], len(starts), len(offsets), *self.shape[after])
        strides = (*self.strides[before], stride * starts.step, stride * offsets.step, *self.strides[after])
        return View(self.buffer, shape, strides, self.offset + stride * (starts[0] + offsets[0]))

    def batch_element(self) -> "View":
        """A view of one row of this stack, in a buffer that a map or loop points at each row in turn."""
        buffer = Buffer(self.dtype, math.prod(self.shape[1:]), self.buffer.literal, is_batch_element=True)
        return View(buffer, self.shape[1:], self.strides[1:])

    def reshape(self, shape: Shape) -> "View | None":
        """The same memory in another shape, or None if that takes a copy."""
        strides = layout.reshape(self.shape, self.strides, shape)
        return None if strides is None else View(self.buffer, shape, strides, self.offset)

    def slice(self, region: Sequence[int | range]) -> "View":
        pairs = list(zip(region, self.strides, strict=True))
        offset = sum((part.start if isinstance(part, range) else part) * stride for part, stride in pairs)
        kept = [(len(part), part.step * stride) for part, stride in pairs if isinstance(part, range)]
        return View(self.buffer, tuple(n for n, _ in kept), tuple(s for _, s in kept), self.offset + offset)


Box = tuple[range, ...]  # part of a shape: a range of step 1 on each axis


@dataclass(eq=False, slots=True)
class Op:
    """What a kernel does for one element.

    A load, store or reduce has a ``view`` of the kernel's shape. Its last ``args`` are indices, one for each stride
    and length in ``picks``, that move the access further. A store's or reduce's first is the value. A load with a
    ``box`` reads only there, and elsewhere gives its one argument.
    """

    kind: Literal["load", "apply", "store", "reduce", "check"]
    dtype: Any
    args: tuple["Op", ...] = ()
    view: Any = None
    picks: tuple[tuple[int, int], ...] = ()
    operator: Any = None  # an apply's primitive, or that by which a store or reduce combines old and new
    detail: Any = None  # the start of a reduce, or the node of a check
    box: Box | None = None
    line: SourceLine | None = None

    @property
    def extent(self) -> tuple[float, float]:
        return _EVERYWHERE if self.picks else (self.view.slice(self.box) if self.box else self.view).extent

    @property
    def is_ordered(self) -> bool:
        """Whether the elements must run in order: a check reports the first failure, and a scatter's indices may
        conflict."""
        return self.kind == "check" or self.may_conflict()

    def may_conflict(self, axes: slice = slice(None)) -> bool:
        """Whether this is a scatter in which elements that differ along these axes may go to the same place. They
        certainly do if the index is the same for all of them."""
        if self.kind != "store" or not self.picks:
            return False
        pairs = zip(self.view.shape[axes], self.view.strides[axes], strict=True)
        return any(n > 1 and not stride for n, stride in pairs) or any(index.varies(axes) for index in self.args[1:])

    @property
    def is_contested(self) -> bool:
        """Whether this is a scatter-set whose indices may conflict with different values, so that the last must win."""
        return self.kind == "store" and not self.operator and self.is_ordered and self.args[0].varies()

    def varies(self, axes: slice = slice(None)) -> bool:
        seen, stack = {self}, [self]
        while stack:
            op = stack.pop()
            if op.box or (op.view and any(op.view.strides[axes])):
                return True
            stack.extend(set(op.args) - seen)
            seen.update(op.args)
        return False


def with_views(ops: Iterable[Op], change: Callable[[View], View]) -> list[Op]:
    new: dict[Op, Op] = {}
    for op in ops:
        args, view = tuple(new[arg] for arg in op.args), op.view and change(op.view)
        new[op] = Op(op.kind, op.dtype, args, view, op.picks, op.operator, op.detail, op.box, op.line)
    return list(new.values())


MANY_ITERATIONS = 10_000  # what is assumed of a loop of unknown length
MOST_REPEATED = 5000  # launches of one loop, up to which a GPU records it iteration by iteration
_EVERYWHERE = (-math.inf, math.inf)
Extents = dict[Buffer, tuple[float, float]]


def _widen(extents: Extents, buffer: Buffer, extent: tuple[float, float]) -> None:
    if buffer.literal is None:
        low, high = extents.get(buffer, extent)
        extents[buffer] = (min(low, extent[0]), max(high, extent[1]))


def _meet(a: Extents, b: Extents) -> bool:
    if a.keys().isdisjoint(b.keys()):
        return False
    return any(a[key][0] <= b[key][1] and b[key][0] <= a[key][1] for key in a.keys() & b.keys())


class Step:
    """Something to run, and the memory that it reads and writes."""

    blocks: Sequence["Block"] = ()
    line: SourceLine | None = None

    def __init__(self, reads: Iterable[View] = (), writes: Iterable[View] = ()) -> None:
        self.reads: Extents = {}
        self.writes: Extents = {}
        for extents, views in ((self.reads, reads), (self.writes, writes)):
            for view in views:
                _widen(extents, view.buffer, view.extent)

    def include(self, other: "Step") -> None:
        for own, extents in ((self.reads, other.reads), (self.writes, other.writes)):
            for buffer, extent in extents.items():
                if own.setdefault(buffer, extent) != extent:
                    _widen(own, buffer, extent)

    def enclose(self, blocks: Sequence["Block"], inner: Iterable[View] = ()) -> None:
        """Nest these blocks in this step, and add their reads and writes of outer buffers to its own."""
        self.blocks = blocks
        self.reads[WORLD] = _EVERYWHERE
        for block in blocks:
            for step in block.steps:
                self.include(step)
        for buffer in [*(view.buffer for view in inner), *(b for block in blocks for b in block.buffers)]:
            self.reads.pop(buffer, None)
            self.writes.pop(buffer, None)

    def conflicts(self, other: "Step") -> bool:
        """Whether the order of the two matters."""
        return _meet(self.writes, other.reads) or _meet(self.reads, other.writes) or _meet(self.writes, other.writes)

    @property
    def frees_tapes(self) -> bool:
        """Whether the tapes made inside this loop or map are dead at the end of each iteration."""
        saves = any(isinstance(inner, LoopStep) and inner.ys for block in self.blocks for inner in walk(block.steps))
        return saves and all(isinstance(dtype, np.dtype) for dtype in self.lasting())

    def lasting(self) -> list[Any]:
        """The dtypes of what outlives a run of its block."""
        return [buffer.dtype for buffer in self.writes]

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for buffer in {**self.reads, **self.writes} if buffer is not WORLD]

    @property
    def work(self) -> int:
        """Roughly how many operations it takes."""
        return 1 + sum(step.work for block in self.blocks for step in block.steps)


@dataclass(eq=False)
class Block:
    steps: list[Step] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)  # those that live only while it runs


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    """Every step, those of nested blocks too."""
    for step in steps:
        yield step
        for block in step.blocks:
            yield from walk(block.steps)


class Kernel(Step):
    """Runs its ops, in order, for each element of ``shape``."""

    def __init__(self, shape: Shape, ops: list[Op]) -> None:
        super().__init__()
        self.shape, self.ops, self.size = shape, ops, math.prod(shape)
        for op in ops:
            if op.kind == "check":
                self.writes[WORLD] = _EVERYWHERE
            elif op.view is not None:
                extent = op.extent
                if op.kind == "load" or (op.kind == "store" and op.operator):
                    _widen(self.reads, op.view.buffer, extent)
                if op.kind != "load":
                    _widen(self.writes, op.view.buffer, extent)

    @property
    def work(self) -> int:
        return self.size * sum(cost.of_operator(op.operator) for op in self.ops)

    @property
    def has_boxes(self) -> bool:
        return any(op.box for op in self.ops)

    @property
    def line(self) -> SourceLine | None:
        """The source line that accounts for most of its work."""
        weights: Counter[SourceLine] = Counter()
        for op in self.ops:
            if op.line:
                weights[op.line] += cost.of_operator(op.operator)
        return max(weights, key=weights.__getitem__, default=None)

    @line.setter
    def line(self, line: SourceLine | None) -> None:
        for op in self.ops:
            op.line = op.line or line


class ProductStep(Step):
    """``c = a @ b``, or with ``add`` ``c += a @ b``, for stacks of real matrices."""

    def __init__(self, a: View, b: View, c: View, add: bool = False) -> None:
        super().__init__([a, b, c] if add else [a, b], [c])
        self.a, self.b, self.c, self.add = a, b, c, add

    @property
    def work(self) -> int:
        return self.c.size * self.a.shape[-1]


class CallStep(Step):
    """A node on contiguous arrays, computed by a C routine or, without one, by its primitive on the host."""

    def __init__(self, node: Node, routine: Routine | None, operands: list[View], results: list[View]) -> None:
        super().__init__(operands, results)
        self.node, self.routine, self.operands, self.results = node, routine, operands, results
        (self.writes if node.primitive.effect else self.reads)[WORLD] = _EVERYWHERE

    @property
    def work(self) -> int:
        return max(4 * sum(view.size for view in self.operands + self.results), self.work_on_items)

    @property
    def work_on_items(self) -> int:
        """The operations that threads could share."""
        return self.routine.integers[0] * self.routine.cost_of_item if self.routine and self.routine.cost_of_item else 0


class Part(NamedTuple):
    """The row that a nested block sees, and the outer tape or stack that it is part of."""

    element: View
    whole: View


class LoopStep(Step):
    """Runs ``body`` while ``go``, at most ``limit`` times. ``blank`` holds zeros, for reads past a tape's end.

    ``most`` bounds the limit. After each iteration, each buffer in a cycle of ``rotations`` takes over the memory of
    the next, which spares a copy.
    """

    most: int | None = None
    rotations: Sequence[Sequence[Buffer]] = ()
    parts: Sequence[Part] = ()  # the rows of arrays that the counter picks

    is_counted = False  # whether the body never ends it early

    def __init__(
        self, control: Sequence[View], body: Block, xs: list[Part], ys: list[Part], reverse: bool, blank: View
    ) -> None:
        self.limit, self.go, self.counter, self.iterations = control
        self.body, self.xs, self.ys, self.reverse, self.blank = body, xs, ys, reverse, blank
        reads = [self.limit, self.go, *(x.whole for x in xs), *([blank] if xs else [])]
        super().__init__(reads, [self.counter, self.iterations, *(y.whole for y in ys)])
        self.enclose([body], [part.element for part in xs + ys])

    def add_rows(self, read: list[Part], filled: list[Part]) -> None:
        self.parts = read + filled
        self.include(Step([part.whole for part in read], [part.whole for part in filled]))
        self.enclose([self.body], [part.element for part in [*self.xs, *self.ys, *self.parts]])

    def lasting(self) -> list[Any]:
        elements = {y.whole.buffer: y.whole.dtype.element.dtype for y in self.ys}
        return [elements.get(buffer, buffer.dtype) for buffer in self.writes]

    def record(self) -> tuple[dict[Buffer, int], int]:
        """The offset of each of the ys in one iteration's record on the tape, and the record's size."""
        offsets, size, widest = {}, 0, 1
        for buffer in sorted((y.element.buffer for y in self.ys), key=lambda b: -_alignment(b)):
            offsets[buffer] = size + -size % _alignment(buffer)
            size, widest = offsets[buffer] + buffer.nbytes, max(widest, _alignment(buffer))
        return offsets, max(-(-size // widest), 1) * widest

    @property
    def work(self) -> int:
        known = self.limit.buffer.literal
        return super().work * ((self.most or MANY_ITERATIONS) if known is None else max(int(known), 0))


def _alignment(buffer: Buffer) -> int:
    """A vector that crosses a cache line takes twice as long to store."""
    if buffer.nbytes >= 64 and isinstance(buffer.dtype, np.dtype):
        return 64 if buffer.nbytes >= 256 or buffer.nbytes % 64 == 0 else 32
    return min(buffer.dtype.itemsize & -buffer.dtype.itemsize, 16)


class BranchStep(Step):
    def __init__(self, predicate: View, blocks: Sequence[Block]) -> None:
        super().__init__([predicate])
        self.predicate = predicate
        self.enclose(blocks)


class MapStep(Step):
    """Runs ``body`` for each of ``size`` batch elements, in any order."""

    def __init__(self, size: int, body: Block, operands: list[Part], results: list[Part]) -> None:
        super().__init__([part.whole for part in operands], [part.whole for part in results])
        self.size, self.body, self.parts = size, body, operands + results
        self.enclose([body], [part.element for part in self.parts])

    @property
    def work(self) -> int:
        return self.size * super().work


@dataclass(eq=False)
class Program:
    """A donated input is also the output that replaces it. ``constants`` are the arrays that never change."""

    inputs: list[View]
    outputs: list[View]
    constants: dict[Buffer, Any]
    body: Block

    @property
    def parameters(self) -> list[Buffer]:
        """The buffers whose addresses the caller gives, in order."""
        return list(dict.fromkeys([*(view.buffer for view in self.inputs + self.outputs), *self.constants]))

    @property
    def new_outputs(self) -> list[View]:
        """The outputs that take no input's memory, which the caller allocates."""
        given = {view.buffer for view in self.inputs}
        return [view for view in self.outputs if view.buffer not in given]

    def all_outputs(self, args: Sequence[Any], new: Iterable[Any]) -> list[Any]:
        """What holds each output: a donated one of ``args``, or the next of those made for ``new_outputs``."""
        views = self.inputs + self.new_outputs
        holders = {view.buffer: holder for view, holder in zip(views, [*args, *new], strict=True)}
        return [holders[view.buffer] for view in self.outputs]
