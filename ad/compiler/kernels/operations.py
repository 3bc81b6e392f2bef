"""The kernel of each primitive that has one, on views."""

import itertools
from collections.abc import Sequence
from typing import Any

from flatgrad.ad.compiler.kernels.concatenations import Concatenation
from flatgrad.ad.compiler.kernels.program import Kernel, Op, View
from flatgrad.ad.core import Shape
from flatgrad.ad.core.graph import Node
from flatgrad.ad.primitives import elementwise
from flatgrad.ad.primitives.elementwise import Elementwise
from flatgrad.ad.primitives.indexing import Region


def same_elements(a: View, b: View) -> bool:
    pairs = zip(a.shape, a.strides, b.strides, strict=True)
    return a.buffer is b.buffer and a.offset == b.offset and all(n == 1 or s == t for n, s, t in pairs)


def has_code(primitive: Elementwise, dtypes: Sequence[Any], **params: Any) -> bool:
    return primitive.code(["x"] * len(dtypes), dtypes, **params) is not None


def _load(view: View, shape: Shape) -> Op:
    return Op("load", view.dtype, view=view.broadcast(shape))


def _store(value: Op, view: View) -> Op:
    return Op("store", view.dtype, (value,), view.broadcast(view.shape))


def _loads(operand: View | Concatenation, shape: Shape) -> list[Op]:
    """The last of these ops has the operand's element."""
    if isinstance(operand, View):
        return [_load(operand, shape)]
    ops = [_load(operand.ground, shape)]
    for box, view in operand.patches:
        ops.append(Op("load", view.dtype, (ops[-1],), view, box=box))
    return ops


def apply(operator: object, operands: Sequence[View | Concatenation], result: View) -> Kernel:
    """With no operator, it copies its one operand."""
    loads = [_loads(operand, result.shape) for operand in operands]
    value = [Op("apply", result.dtype, tuple(some[-1] for some in loads), operator=operator)] if operator else []
    ops = [*itertools.chain(*loads), *value]
    return Kernel(result.shape, [*ops, _store(ops[-1], result)])


def _in_memory_order(source: View, target: View) -> tuple[View, View]:
    """Both with their axes in the source's order, which is how the kernel that made the source walks it."""
    source = source.broadcast(target.shape)
    if any(n > 1 and not stride for n, stride in zip(source.shape, source.strides, strict=True)):
        return source, target
    order = sorted(range(len(target.shape)), key=lambda axis: -abs(source.strides[axis]))
    return source.select(order), target.select(order)


def copy(source: View, target: View) -> Kernel:
    source, target = _in_memory_order(source, target)
    value = _load(source, target.shape)
    return Kernel(target.shape, [value, _store(value, target)])


def copies(source: View | Concatenation, target: View) -> list[Kernel]:
    if isinstance(source, View):
        return [copy(source, target)]
    return [copy(view.slice(box), target.slice(box)) for box, view in source.pieces(target.shape)]


def concatenate(parts: Sequence[View | Concatenation], lengths: Sequence[int], result: View, axis: int) -> list[Kernel]:
    edges = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    regions = [[range(*edge) if i == axis else range(n) for i, n in enumerate(result.shape)] for edge in edges]
    return [own for part, region in zip(parts, regions, strict=True) for own in copies(part, result.slice(region))]


def windows(parts: Sequence[View], result: View, axis: int) -> Kernel | None:
    """A concatenation as one copy, if its parts are one view at even steps, as a convolution's taps are."""
    first, step = parts[0], parts[-1].offset - parts[-2].offset if len(parts) > 1 else 0
    if any(part != first._replace(offset=first.offset + k * step) for k, part in enumerate(parts)):
        return None
    shape = (*first.shape[:axis], len(parts), *first.shape[axis:])
    source = View(first.buffer, shape, (*first.strides[:axis], step, *first.strides[axis:]), first.offset)
    target = result.reshape(shape)
    return apply(None, [source], target) if target else None


def _picked(x: View, indices: Sequence[View], axes: Shape) -> tuple[View, list[Op], tuple[tuple[int, int], ...]]:
    """For a gather or scatter: the view of ``x`` at index 0, the loads of the indices, and their strides and
    lengths."""
    rest = x.select([axis for axis in range(len(x.shape)) if axis not in axes])
    shape, ones = indices[0].shape + rest.shape, (1,) * len(rest.shape)
    loads = [_load(View(i.buffer, i.shape + ones, i.strides + ones, i.offset), shape) for i in indices]
    return rest.broadcast(shape), loads, tuple((x.strides[axis], x.shape[axis]) for axis in axes)


def gather(result: View, x: View, *indices: View, axes: Shape) -> Kernel:
    view, loads, picks = _picked(x, indices, axes)
    value = Op("load", x.dtype, tuple(loads), view, picks)
    return Kernel(result.shape, [*loads, value, _store(value, result)])


def write(target: View, new: View, *indices: View, add: bool, region: Region = (), axes: Shape = ()) -> Kernel:
    """An update of a region, or a scatter along axes."""
    plus = elementwise.add if add else None
    if not indices:
        new, part = _in_memory_order(new, target.slice(region))
        return apply(plus, [part, new], part) if add else copy(new, part)
    view, loads, picks = _picked(target, indices, axes)
    value = _load(new, view.shape)
    return Kernel(view.shape, [*loads, value, Op("store", target.dtype, (value, *loads), view, picks, plus)])


def reduce(combiner: Elementwise, x: View, result: View, axes: Shape) -> list[Kernel] | None:
    if not has_code(combiner, [x.dtype] * 2):
        return None
    start = elementwise.identity(combiner.function, x.dtype)
    if not x.size:
        return [copy(View.of_literal(start), result)]
    kept = result.reshape(tuple(1 if i in axes else n for i, n in enumerate(x.shape)))
    assert kept is not None
    x, kept = _in_memory_order(x, kept.broadcast(x.shape))
    value = _load(x, x.shape)
    return [Kernel(x.shape, [value, Op("reduce", x.dtype, (value,), kept, operator=combiner, detail=start)])]


def check(node: Node, operands: Sequence[View]) -> Kernel:
    shape = operands[0].shape
    loads = [_load(view, shape) for view in operands]
    return Kernel(shape, [*loads, Op("check", operands[0].dtype, tuple(loads), detail=node)])
