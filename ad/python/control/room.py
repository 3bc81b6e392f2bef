"""How large the buffers must be for a list or an array whose length changes in a compiled loop."""

import dataclasses
import math

from flatgrad.ad.numpy.extents.lengths import bound, has_bound
from flatgrad.ad.numpy.integers import Integer
from flatgrad.ad.python.memory.forms import Composite, Form, Listed, Options, Ragged, Same
from flatgrad.ad.python.memory.joining import as_ragged, general, join, widened
from flatgrad.ad.python.memory.lists import row_bytes

UNBOUNDED_ROWS, MOST_BYTES = 2**17, 2**28  # the room where the final length is not known ahead


def lengths(form: Form | None) -> tuple[int, int]:
    """The least and the most items of a list."""
    if type(form) is Listed:
        return form.least, form.most
    return (len(form.parts),) * 2 if type(form) is Composite else (0, 0)


def added_rows(growth: int, trips: Integer | None, size: int, is_steady: bool) -> int:
    """How many rows of this size in bytes a loop may add, at ``growth`` a trip or, unless it is steady, fewer."""
    affordable = max(MOST_BYTES // max(size, 1), 1)
    if trips is None or not has_bound(trips):
        return min(UNBOUNDED_ROWS, affordable) if growth else 0
    return growth * bound(trips) if is_steady else min(growth * bound(trips), affordable)


def of_list(form: Listed, first: Form | None, last: Form | None, room: int) -> Listed:
    """The form at the start of any trip, of a list that enters the loop as ``first`` and left a trip as ``last``."""
    (least, most), (least_after, most_after) = lengths(first), lengths(last)
    buffered = [first, last] if form.is_ring else [first]  # a ring may be longest in the middle of a trip
    capacity = max(room, most, most_after, *(own.capacity for own in buffered if type(own) is Listed))
    return dataclasses.replace(form, capacity=capacity, least=least if least_after >= least else 0, most=most)


def list_room(form: Listed, most: int, growth: tuple[int, int], trips: Integer | None) -> int:
    is_steady = growth[0] == growth[1] and not form.is_ring
    return most + added_rows(max(growth[1], 0), trips, row_bytes(form), is_steady)


def _as_array(form: Form | None) -> Ragged | None:
    if type(form) is Options:
        found = _as_array(form.forms[0])
        for other in form.forms[1:]:
            found = widened(found, _as_array(other))
        return found
    return as_ragged(general(form.value) if type(form) is Same else form) if form else None


def resized(first: Form | None, last: Form | None) -> Ragged | None:
    """One form for an array before and after a trip that changes its length."""
    both = widened(_as_array(first), _as_array(last))
    return both if both and type(first) is not Ragged and sum(both.moves) == 1 else None


def grown(form: Ragged, last: Form | None, trips: Integer | None) -> Form | None:
    """The form of a carried array after another trip, with room for all trips if that one made it longer still."""
    after = _as_array(last)
    if after is None or type(both := join(form, after)) is not Ragged or sum(both.moves) != 1:
        return None
    if (both.sizes, both.moves) == (form.sizes, form.moves):
        return form
    if form.slack or both.moves != form.moves:
        return None
    axis = both.moves.index(True)
    growth, row = both.sizes[axis] - form.sizes[axis], math.prod(both.sizes) // both.sizes[axis]
    size = both.sizes[axis] + added_rows(growth, trips, row * both.dtype.itemsize, False)
    return Ragged((*both.sizes[:axis], size, *both.sizes[axis + 1 :]), both.moves, both.dtype, growth)
