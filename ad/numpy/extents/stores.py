"""Writing through a view of run-time length."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from flatgrad.ad.compiler.graph.sweeps import Assignment
from flatgrad.ad.core.shapes import broadcasted, inverse, reshaped, transposed
from flatgrad.ad.core.types import Shape, Value, Values
from flatgrad.ad.numpy.boundary import to_value
from flatgrad.ad.numpy.extents.array import RunTimeArray
from flatgrad.ad.numpy.extents.lengths import is_traced, sweep
from flatgrad.ad.numpy.functions.indexing import Selection
from flatgrad.ad.numpy.handle import fitted
from flatgrad.ad.numpy.integers import INT64
from flatgrad.ad.primitives.elementwise import converted


def _places(target: RunTimeArray, whole: Shape, *indices: Value) -> Values:
    """For each scalar in the subarray at these run-time indices, its index along every axis of the source."""
    shape, static = target.element_type.shape, [dim.axis for dim in target.dims if not is_traced(dim.length)]
    places = [
        np.arange(whole[axis])[at].reshape([-1 if own == axis else 1 for own in static]) if type(at) is slice else at
        for axis, at in enumerate(target.locate(indices))
    ]
    return [broadcasted(converted(to_value(place), INT64), shape) for place in places]


def store(
    target: RunTimeArray, new: object, combine: Callable[[Value, Value], Value] | None = None, may_repeat: bool = False
) -> None:
    """``target[...] = new``, or ``combine(target, new)``. As in NumPy, the right side is read before any write."""
    memory, lengths = target.writable(), target.moving
    operand = None if type(new) in (int, float, complex, bool) else RunTimeArray.of(new)
    while operand is not None and operand.ndim > target.ndim:
        if is_traced(operand.lengths[0]) or operand.lengths[0] != 1:
            raise ValueError(f"could not broadcast an array of {operand.ndim} axes into one of {target.ndim}")
        operand = RunTimeArray.of(operand[0])
    element = operand.aligned(target.lengths) if operand is not None and operand.ndim else None
    overlaps = element is not None and operand is not None and memory.storage in operand.reads
    shape, order = target.element_type.shape, target.static_order()
    scalar: Any = getattr(new, "value", new) if element is None else None
    term = operand.dtype if operand is not None and element else scalar
    adds = combine is np.add and np.result_type(memory.value, term) == memory.dtype

    def write(whole: Value, indices: Values, ready: Values) -> Value:
        selection = Selection(whole.shape, tuple(target.locate(indices)), checked=True)
        value: Any = ready[0] if ready else element(*indices) if element else scalar
        if combine and not adds:
            value = combine(reshaped(transposed(selection.get(whole), order), shape), value)
        value = reshaped(fitted(value, shape, whole.dtype), tuple(selection.shape[axis] for axis in order))
        return selection.put(whole, transposed(value, inverse(order)), False, adds)

    def value_at(*indices: Value) -> Value:
        value: Any = element(*indices) if element else scalar
        return fitted(combine(old(*indices), value) if combine and old else value, shape, memory.dtype)

    if memory.size:
        old = target.frozen() if combine and not adds else None
        places = functools.partial(_places, target, memory.shape)
        parts = Assignment(
            write, element if overlaps else None, value_at, places, adds, overlaps or bool(old), may_repeat
        )
        memory.write(None, sweep(lengths).stored(memory.value, parts))
