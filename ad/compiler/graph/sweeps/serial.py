"""A sweep that takes one element in each iteration."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from flatgrad.ad.core import ArrayType, with_weak, zeros
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives.control.branch import run_cond
from flatgrad.ad.primitives.control.loop import TRUE, Iteration, counter, run_loop
from flatgrad.ad.primitives.elementwise import accumulate, converted, identity, where
from flatgrad.ad.primitives.indexing import gather, scatter

Length: TypeAlias = int | Value
Element = Callable[..., Value]  # from one index for each length
Counter = Callable[[Value, Length], Value]  # tells the tracer that an index lies below a length
Body = Callable[[Values, Values], Values]  # from the indices and the carry
INT64, ZERO = np.dtype(np.int64), counter(0)
_BLOCK, _MANY_BLOCKS = 64, 4  # of a mask
_TOGETHER = 8  # rows that are added in one pass over the result


class Assignment(NamedTuple):
    """An assignment of one element per index, described both as a write and as the operands of a scatter.

    ``write(whole, indices, ready)`` performs it. If ``source`` is given, the right side reads the target too: all its
    elements are computed first, and ``ready`` holds the one for these indices. ``value`` is what is stored, or with
    ``adds`` added, at ``places``, which gives an index for each axis of the target.
    """

    write: Callable[[Value, Values, Values], Value]
    source: Element | None
    value: Element
    places: Callable[..., Values]
    adds: bool
    reads_target: bool
    may_repeat: bool


def reduction_start(element: Element, rank: int, ufunc: np.ufunc, of: ArrayType) -> tuple[Value | None, Value]:
    """The ufunc's identity, if it has one, and the first total."""
    has_identity = ufunc.identity is not None or (ufunc in (np.maximum, np.minimum) and of.dtype.kind != "c")
    blank = identity(ufunc, of.dtype) if has_identity else None
    return blank, element(*[ZERO] * rank) if blank is None else np.full(of.shape, blank)[()]


def combining(ufunc: np.ufunc, dtype: np.dtype) -> Callable[[Value, Value], Value]:
    return accumulate if ufunc is np.add and dtype.kind == "f" else ufunc  # whose terms may be reordered


@dataclasses.dataclass(frozen=True, eq=False)
class SerialSweep:
    """Every index below some lengths, in C order."""

    lengths: Sequence[Length]
    bounds: Sequence[int | None]
    counter: Counter

    def along(self, axis: int) -> Self:
        return dataclasses.replace(self, lengths=[self.lengths[axis]], bounds=[self.bounds[axis]])

    def _nest(self, lengths: Sequence[Length], body: Body, carry: Values, outer: Values = ()) -> Values:
        if not lengths:
            return body(outer, carry)

        def iteration(i: Value, inner: Values, _: Values) -> Iteration:
            return TRUE, self._nest(lengths[1:], body, inner, [*outer, self.counter(i, lengths[0])]), []

        return run_loop(iteration, with_weak(lengths[0], False), carry).carry

    def in_turn(self, body: Body, start: Values) -> Values:
        """The carry after ``carry = body(indices, carry)`` at every index. These may depend on each other."""
        return self._nest(self.lengths, body, start)

    def tabulated(self, element: Element, sizes: Sequence[int], of: ArrayType) -> Value:
        """The elements in a buffer whose leading axes have these sizes, and zeros past the lengths."""
        blank = zeros(ArrayType((*sizes, *of.shape), of.dtype))
        return self._filled(blank, element) if blank.size else np.zeros(blank.shape, of.dtype)

    def _filled(self, blank: Value, element: Element) -> Value:
        axes = tuple(range(len(self.lengths)))
        return self.in_turn(lambda at, carry: [scatter(*carry, element(*at), *at, axes=axes, add=False)], [blank])[0]

    def folded(self, element: Element, ufunc: np.ufunc, of: ArrayType) -> Value:
        """The elements reduced to one. A ufunc with no identity must be one that a repeated element does not change."""
        start, combine = reduction_start(element, len(self.lengths), ufunc, of)[1], combining(ufunc, of.dtype)
        return self.in_turn(lambda at, carry: [combine(carry[0], element(*at))], [start])[0]

    def stored(self, whole: Value, store: Assignment) -> Value:
        def tape(source: Element, indices: Values) -> Value:
            if len(indices) == len(self.lengths):
                return source(*indices)
            length = self.lengths[len(indices)]

            def iteration(i: Value, carry: Values, _: Values) -> Iteration:
                return TRUE, [], [tape(source, [*indices, self.counter(i, length)])]

            return run_loop(iteration, with_weak(length, False), []).ys[0]

        def nest(whole: Value, indices: Values, ready: Values) -> Value:
            if len(indices) == len(self.lengths):
                return store.write(whole, indices, ready)
            length = self.lengths[len(indices)]

            def iteration(i: Value, carry: Values, x: Values) -> Iteration:
                return TRUE, [nest(carry[0], [*indices, self.counter(i, length)], x)], []

            return run_loop(iteration, with_weak(length, False), [whole], ready).carry[0]

        return nest(whole, [], [tape(store.source, [])] if store.source else [])

    def place_of_extreme(self, element: Element, better: np.ufunc, dtype: np.dtype) -> Value:
        """As ``argmax`` or ``argmin`` along one length, which is not 0."""

        def body(at: Values, carry: Values) -> Values:
            new, (best, place) = element(*at), carry
            wins = better(new, best) | ((new != new) & (best == best))
            return [where(wins, new, best), where(wins, at[0], place)]

        return self.in_turn(body, [element(ZERO), ZERO])[1]

    def running_sums(self, element: Element, size: int, dtype: np.dtype) -> Value:
        """Along one length, at the start of a buffer of this size."""

        def body(at: Values, carry: Values) -> Values:
            total = carry[0] + element(*at)
            return [total, scatter(carry[1], total, *at, axes=(0,), add=False)]

        return self.in_turn(body, [dtype.type(0), zeros(ArrayType((size,), dtype))])[1]

    def weighted_rows(self, weight: Element, element: Element, size: int, dtype: np.dtype) -> Value:
        """A vector times a matrix whose rows lie along the memory, at the start of a buffer of this size."""
        count, width = self.lengths

        def add(total: Value, first: Length, groups: Length, together: int) -> Value:
            def group(at: Values, carry: Values) -> Values:
                rows = [first + at[0] * together + k for k in range(together)]
                weights = list(map(weight, rows))

                def column(j: Values, inner: Values) -> Values:
                    terms = [w * element(row, *j) for w, row in zip(weights, rows, strict=True)]
                    return [scatter(inner[0], functools.reduce(np.add, terms), *j, axes=(0,), add=True)]

                return self._nest([width], column, carry)

            return self._nest([groups], group, [total])[0]

        groups = count // _TOGETHER
        total = add(zeros(ArrayType((size,), dtype)), 0, groups, _TOGETHER)
        return add(total, groups * _TOGETHER, count % _TOGETHER, 1)

    def positions(self, element: Element, mask: Value | None, capacity: int, dtype: np.dtype) -> Values:
        """How many elements are true, and for each axis a buffer that starts with their indices. ``mask`` has all the
        elements, if they are in an array already."""

        def body(indices: Values, carry: Values) -> Values:
            count, *buffers = carry
            chosen, pairs = converted(element(*indices), INT64), zip(buffers, indices, strict=True)
            written = (scatter(buffer, converted(i, dtype), count, axes=(0,), add=False) for buffer, i in pairs)
            return [count + chosen, *written]

        start = [ZERO, *[zeros(ArrayType((capacity,), dtype))] * len(self.lengths)]
        is_long = mask is not None and mask.shape[-1] >= _MANY_BLOCKS * _BLOCK
        return self._where_any(mask, body, start) if mask is not None and is_long else self.in_turn(body, start)

    def _where_any(self, mask: Value, body: Body, start: Values) -> Values:
        """As ``in_turn``, but skipping the blocks of the mask's last axis that are all false."""
        *outer, length = mask.shape
        blocks, rest = divmod(length, _BLOCK)
        has_any = mask[..., : length - rest].reshape(*outer, blocks, _BLOCK).sum(-1, np.float32) > 0  # quicker than any

        def run(row: Values, first: Length, count: int, carry: Values) -> Values:
            return self._nest([count], lambda k, inner: body([*row, first + k[0]], inner), carry) if count else carry

        def each_row(row: Values, carry: Values) -> Values:
            def block(k: Values, inner: Values) -> Values:
                is_needed = gather(has_any, *row, *k, axes=tuple(range(has_any.ndim)))
                return run_cond(is_needed, lambda: run(row, k[0] * _BLOCK, _BLOCK, inner), lambda: list(inner))

            return run(row, length - rest, rest, self._nest([blocks], block, carry))

        return self._nest(outer, each_row, start)
