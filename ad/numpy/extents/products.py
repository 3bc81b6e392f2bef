"""A vector times a matrix whose rows have a run-time length, in the order of the matrix's memory."""

import functools

import numpy as np

from flatgrad.ad.core import ArrayType, zeros
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.numpy.extents.array import RunTimeArray
from flatgrad.ad.numpy.extents.lengths import bound, has_bound, is_traced, over
from flatgrad.ad.numpy.handle import TracedArray
from flatgrad.ad.numpy.integers import Integer
from flatgrad.ad.primitives.elementwise import converted
from flatgrad.ad.primitives.indexing import scatter

_TOGETHER = 8  # rows that are added in one pass over the result


def has_long_rows(matrix: RunTimeArray) -> bool:
    """Whether the rows lie along the memory, and have a run-time length."""
    memory, (down, along) = matrix.memory, matrix.lines
    is_stored = memory is not None and down.axis is not None and along.axis == memory.ndim - 1
    return is_stored and is_traced(along.length) and has_bound(along.length) and bound(along.length) >= 16


def weighted_rows(vector: RunTimeArray, matrix: RunTimeArray) -> RunTimeArray:
    """``vector @ matrix``, whose lengths have been checked."""
    (count, width), dtype = matrix.lengths, np.result_type(vector.dtype, matrix.dtype)
    traced = count + 0 * width  # so that an element is one number
    weight, element = (
        a.with_lines([a.lines[0]._replace(length=traced), *a.lines[1:]]).frozen() for a in (vector, matrix)
    )

    def add(total: Value, first: Integer, groups: Integer, size: int) -> Value:
        def group(at: Values, carry: Values) -> Values:
            rows = [first + at[0] * size + k for k in range(size)]
            weights = [converted(weight(row), dtype) for row in rows]

            def column(j: Values, inner: Values) -> Values:
                terms = [w * converted(element(row, *j), dtype) for w, row in zip(weights, rows, strict=True)]
                return [scatter(inner[0], functools.reduce(np.add, terms), *j, axes=(0,), add=True)]

            return over([width], column, carry)

        return over([groups], group, [total])[0]

    groups = count // _TOGETHER
    total = add(zeros(ArrayType((bound(width),), dtype)), 0, groups, _TOGETHER)
    return RunTimeArray.of(TracedArray(add(total, groups * _TOGETHER, count % _TOGETHER, 1)), [width])
