"""Lazy concatenations: rolled and padded arrays that elementwise kernels read piecewise, without materialising them."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from flatgrad.ad.compiler.kernels.program import Box, View
from flatgrad.ad.core import Shape

_MOST_PATCHES = 9


class Concatenation(NamedTuple):
    """An array that equals a patch's view inside that patch's box, and ``ground`` elsewhere. Each view has the whole
    shape, but is read only within its box."""

    ground: View
    patches: Sequence[tuple[Box, View]]

    def slice(self, region: Box) -> "Concatenation":
        cut = [(within(box, region), view.slice(region)) for box, view in self.patches]
        return Concatenation(self.ground, [(box, view) for box, view in cut if all(box)])

    def as_row(self) -> "Concatenation":
        """With a leading axis of length 1."""
        rows = [((range(1), *box), view.broadcast((1, *view.shape))) for box, view in self.patches]
        return Concatenation(self.ground, rows)

    def pieces(self, shape: Shape) -> list[tuple[Box, View]]:
        """The (box, source) copies that materialise it, in order."""
        whole = tuple(map(range, shape))
        return [*([] if self.covers(whole) else [(whole, self.ground.broadcast(shape))]), *self.patches]

    def covers(self, whole: Box) -> bool:
        """Whether the patches are known to cover the whole array."""
        boxes = [box for box, _ in self.patches]
        is_disjoint = not any(all(within(a, b)) for a, b in itertools.combinations(boxes, 2))
        return is_disjoint and sum(map(_size, boxes)) == _size(whole)


def within(box: Box, region: Box) -> Box:
    """The part of a box that lies in a region, counted from the region's corner."""
    pairs = zip(box, region, strict=True)
    return tuple(range(max(a.start, b.start) - b.start, min(a.stop, b.stop) - b.start) for a, b in pairs)


def joined(
    parts: Sequence[View | Concatenation], lengths: Sequence[int], axis: int, shape: Shape
) -> Concatenation | None:
    """The lazy concatenation of these parts, or None if it would have too many patches."""
    grounds = [part.ground if isinstance(part, Concatenation) else part for part in parts]
    ground = next((view.select([]) for view in grounds if view.buffer.literal is not None), None)
    patches: list[tuple[Box, View]] = []
    for part, own, start, length in zip(
        parts, grounds, itertools.accumulate(lengths, initial=0), lengths, strict=False
    ):
        whole = tuple(range(length if k == axis else n) for k, n in enumerate(shape))
        is_ground = ground is not None and _same_literal(own, ground)
        pieces = [] if is_ground or (isinstance(part, Concatenation) and part.covers(whole)) else [(whole, own)]
        for box, view in pieces + (list(part.patches) if isinstance(part, Concatenation) else []):
            moved = tuple(range(r.start + start, r.stop + start) if k == axis else r for k, r in enumerate(box))
            view = view.broadcast(tuple(map(len, whole)))
            patches += [
                (moved, View(view.buffer, shape, view.strides, view.offset - start * view.strides[axis]))
            ] * all(moved)
    if len(patches) > _MOST_PATCHES:
        return None
    return Concatenation(ground or View.of_literal(grounds[0].dtype.type(0)), patches)


def _size(box: Box) -> int:
    return math.prod(len(side) for side in box)


def _same_literal(a: View, b: View) -> bool:
    return a.buffer.literal is not None and a.buffer.literal.tobytes() == b.buffer.literal.tobytes()


def around(inside: Box, shape: Shape) -> list[Box]:
    """Boxes that cover the shape outside ``inside``."""
    slabs = [
        (*inside[:axis], side, *map(range, shape[axis + 1 :]))
        for axis, part in enumerate(inside)
        for side in (range(part.start), range(part.stop, shape[axis]))
    ]
    return [slab for slab in slabs if all(slab)]
