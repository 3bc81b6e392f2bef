"""Chooses buffer capacities for a list or an array whose length changes in a compiled loop."""

import dataclasses
import math

from flatgrad.ad.numpy.extents.lengths import bound, has_bound
from flatgrad.ad.numpy.integers import Integer
from flatgrad.ad.python.memory.abstract import AbstractType, Composite, ConstantType, ListType, Ragged, TaggedUnionType
from flatgrad.ad.python.memory.joining import as_ragged, general, join, widened
from flatgrad.ad.python.memory.lists import row_bytes

UNBOUNDED_ROWS, MOST_BYTES = 2**17, 2**28  # the capacity where the final length is not known ahead


def lengths(aval: AbstractType | None) -> tuple[int, int]:
    """Lower and upper bounds on a list's length."""
    if type(aval) is ListType:
        return aval.least, aval.most
    return (len(aval.parts),) * 2 if type(aval) is Composite else (0, 0)


def added_rows(growth: int, iterations: Integer | None, size: int, is_steady: bool) -> int:
    """The rows of ``size`` bytes to reserve for a loop that adds ``growth`` an iteration, or fewer unless
    ``is_steady``."""
    affordable = max(MOST_BYTES // max(size, 1), 1)
    if iterations is None or not has_bound(iterations):
        return min(UNBOUNDED_ROWS, affordable) if growth else 0
    return growth * bound(iterations) if is_steady else min(growth * bound(iterations), affordable)


def of_list(aval: ListType, first: AbstractType | None, last: AbstractType | None, needed: int) -> ListType:
    """A list's type at the start of any iteration, from its types before the loop (``first``) and after one
    (``last``)."""
    (least, most), (least_after, most_after) = lengths(first), lengths(last)
    buffered = [first, last] if aval.is_ring else [first]  # a ring may be longest in the middle of an iteration
    capacity = max(needed, most, most_after, *(own.capacity for own in buffered if type(own) is ListType))
    return dataclasses.replace(aval, capacity=capacity, least=least if least_after >= least else 0, most=most)


def list_capacity(aval: ListType, most: int, growth: tuple[int, int], iterations: Integer | None) -> int:
    is_steady = growth[0] == growth[1] and not aval.is_ring
    return most + added_rows(max(growth[1], 0), iterations, row_bytes(aval), is_steady)


def _as_array(aval: AbstractType | None) -> Ragged | None:
    if type(aval) is TaggedUnionType:
        found = _as_array(aval.avals[0])
        for other in aval.avals[1:]:
            found = widened(found, _as_array(other))
        return found
    return as_ragged(general(aval.value) if type(aval) is ConstantType else aval) if aval else None


def resized(first: AbstractType | None, last: AbstractType | None) -> Ragged | None:
    """One abstract type for an array before and after an iteration that changes its length."""
    both = widened(_as_array(first), _as_array(last))
    return both if both and type(first) is not Ragged and sum(both.moves) == 1 else None


def grown(aval: Ragged, last: AbstractType | None, iterations: Integer | None) -> AbstractType | None:
    """Widen a carried array's type after another iteration. If it grew again, reserve capacity for all iterations."""
    after = _as_array(last)
    if after is None or type(both := join(aval, after)) is not Ragged or sum(both.moves) != 1:
        return None
    if (both.sizes, both.moves) == (aval.sizes, aval.moves):
        return aval
    if aval.slack or both.moves != aval.moves:
        return None
    axis = both.moves.index(True)
    growth, row = both.sizes[axis] - aval.sizes[axis], math.prod(both.sizes) // both.sizes[axis]
    size = both.sizes[axis] + added_rows(growth, iterations, row * both.dtype.itemsize, False)
    return Ragged((*both.sizes[:axis], size, *both.sizes[axis + 1 :]), both.moves, both.dtype, growth)
