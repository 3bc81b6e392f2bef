"""Writing through a view of run-time length."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core.shapes import inverse, reshaped, transposed
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.numpy.extents.array import RunTimeArray
from flatgrad.ad.numpy.extents.lengths import Element, as_value, counter_of, is_traced
from flatgrad.ad.numpy.functions.indexing import Selection
from flatgrad.ad.numpy.handle import fitted
from flatgrad.ad.numpy.integers import Integer
from flatgrad.ad.primitives.control.loop import TRUE, Trip, run_loop


def _sequence(element: Element, lengths: Sequence[Integer], indices: Values) -> Value:
    """Every element, in nested sequences."""
    if not lengths:
        return element(*indices)

    def trip(i: Value, carry: Values, _: Values) -> Trip:
        return TRUE, [], [_sequence(element, lengths[1:], [*indices, counter_of(i, lengths[0])])]

    return run_loop(trip, as_value(lengths[0]), []).ys[0]


def store(target: RunTimeArray, new: object, combine: Callable[[Value, Value], Value] | None = None) -> None:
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
    scalar = getattr(new, "value", new) if element is None else None

    def write(whole: Value, indices: Values, ready: Values) -> Value:
        selection = Selection(whole.shape, tuple(target.locate(indices)), checked=True)
        value: Any = ready[0] if ready else element(*indices) if element else scalar
        adds = combine is np.add and np.result_type(whole, value) == whole.dtype
        if combine and not adds:
            value = combine(reshaped(transposed(selection.get(whole), order), shape), value)
        value = reshaped(fitted(value, shape, whole.dtype), tuple(selection.shape[axis] for axis in order))
        return selection.put(whole, transposed(value, inverse(order)), False, adds)

    def nest(whole: Value, indices: Values, ready: Values) -> Value:
        if len(indices) == len(lengths):
            return write(whole, indices, ready)
        length = lengths[len(indices)]

        def trip(i: Value, carry: Values, x: Values) -> Trip:
            return TRUE, [nest(carry[0], [*indices, counter_of(i, length)], x)], []

        return run_loop(trip, as_value(length), [whole], ready).carry[0]

    if memory.size:
        memory.write(None, nest(memory.value, [], [_sequence(element, lengths, [])] if overlaps and element else []))
