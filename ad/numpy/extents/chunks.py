"""Loops over run-time lengths for a GPU, which needs many elements on each trip.

Wide chunks fill the card, and narrower ones take what is too little for those, so the cost follows the true length.
The lanes that a chunk has to spare repeat its real elements. They therefore read nothing that is out of bounds.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from flatgrad.ad.compiler.kernels.program import SMALL_IN_LOOP
from flatgrad.ad.core import state
from flatgrad.ad.core.batch import Batch, batch_flat
from flatgrad.ad.core.graph import Closure, Graph, Node, stage
from flatgrad.ad.core.shapes import broadcasted, reshaped
from flatgrad.ad.core.types import Shape, Value, Values
from flatgrad.ad.numpy.extents.lengths import as_value, bound, counter_of, has_bound
from flatgrad.ad.numpy.integers import INT64, Integer
from flatgrad.ad.primitives.control.loop import INDEX, TRUE, Trip, run_loop
from flatgrad.ad.primitives.effects import ErrorMaker, Guard, check
from flatgrad.ad.primitives.elementwise import converted, where
from flatgrad.ad.primitives.indexing import scatter

FEWEST = 64  # elements from which chunks pay
_NARROW, _WIDE = 128, 2**22  # elements
_EMPTIEST = 8  # all but a narrow chunk have one real lane in so many, which bounds what a gradient saves in vain


class Chunk(NamedTuple):
    """For each lane, its index on each axis and whether it is real. Those that are come last."""

    indices: Values
    is_real: Value

    def or_else(self, value: Value, spare: Value) -> Value:
        return where(reshaped(self.is_real, (*self.is_real.shape, *[1] * (value.ndim - 1))), value, spare)

    def added(self, whole: Value, value: Value, places: Values) -> Value:
        """``places`` has an index for each of the first axes."""
        return scatter(whole, self.or_else(value, _nothing(value)), *places, axes=_first(places), add=True)

    def written(self, whole: Value, value: Value, places: Values, may_repeat: bool = False) -> Value:
        """Clearing and adding needs no order among the lanes, and nor does its derivative."""
        if may_repeat or value.dtype.char not in "fdFD":
            return scatter(whole, value, *places, axes=_first(places), add=False)
        cleared = scatter(whole, broadcasted(_nothing(value), value.shape), *places, axes=_first(places), add=False)
        return self.added(cleared, value, places)


def _first(places: Values) -> Shape:
    return tuple(range(len(places)))


def _nothing(like: Value) -> Value:
    """Adding it changes not even the sign of a zero."""
    return -like.dtype.type(0) if like.dtype.kind in "fc" else like.dtype.type(0)


@functools.lru_cache(4)
def numbers_below(n: int) -> Value:
    """The same array each time, of which a program then holds one copy."""
    return np.arange(n, dtype=np.int32 if n < 2**31 else INT64)


class ChunkRun(NamedTuple):
    """``trips`` chunks in C order, from the element ``first``."""

    lengths: Values
    first: Value
    trips: Value
    width: int

    def _chunk(self, trip: Value) -> Chunk:
        start, lanes = self.first + trip * self.width, numbers_below(self.width)
        count = converted(np.minimum(math.prod(self.lengths) - start, self.width), lanes.dtype)
        among_real = lanes - (self.width - count)
        rest, indices = start + converted(where(among_real >= 0, among_real, lanes % count), INT64), list[Value]()
        for length in self.lengths[:0:-1]:
            rest, indices = rest // length, [rest % length, *indices]
        return Chunk([rest, *indices], among_real >= 0)

    def loop(
        self, body: Callable[[Chunk, Values, Values], tuple[Values, Values]], carry: Values, xs: Values = ()
    ) -> tuple[Values, Values]:
        """``body(chunk, carry, x)`` gives the carry and what to save. So does this, with sequences for the latter."""

        def trip(i: Value, inner: Values, x: Values) -> Trip:
            new, saved = body(self._chunk(i), inner, x)
            return TRUE, new, saved

        return run_loop(trip, self.trips, carry, xs)[1:]


class Chunked:
    """A function of one index for each of some lengths, recorded so that it takes whole chunks."""

    def __init__(self, f: Callable[..., Values], lengths: Sequence[Integer]) -> None:
        graph, captured = stage(lambda *at: f(*map(counter_of, at, lengths)), [INDEX] * len(lengths))
        self._closure, self._lengths = Closure(_naming_no_lane(graph), captured), lengths
        made = [var for node in graph.walk() if not (node.primitive.view or node.graphs) for var in node.outputs]
        self._size = max(1, *(math.prod(atom.shape) for atom in [*made, *graph.outputs]))

    def __call__(self, chunk: Chunk) -> Values:
        return batch_flat(self._closure, chunk.indices, [True] * len(chunk.indices))[0]

    def runs(self) -> Iterator[ChunkRun]:
        """The members of a ``vmap`` share the card, and get only narrow chunks, as does a length with no bound."""
        lengths = [converted(as_value(n), INT64) for n in self._lengths]
        total, first, narrow = math.prod(lengths), as_value(0), max(_NARROW // self._size, 1)
        most = math.prod(map(bound, self._lengths)) if all(map(has_bound, self._lengths)) else narrow
        widest = min(most, _WIDE // self._size)
        is_alone = not any(type(trace) is Batch for trace in state.traces)
        for width in (widest, widest // _EMPTIEST**2) if is_alone and widest * self._size > SMALL_IN_LOOP else ():
            if width > 2 * narrow:
                trips = (np.maximum(total - first, 0) + (width - 1 - width // _EMPTIEST)) // width
                yield ChunkRun(lengths, first, trips, width)
                first = first + trips * width
        narrow = min(narrow, most)
        yield ChunkRun(lengths, first, (np.maximum(total - first, 0) + (narrow - 1)) // narrow, narrow)

    def fold(self, step: Callable[..., Value], start: Value) -> Value:
        """The carry after ``carry = step(chunk, carry, *self(chunk))`` for every chunk."""
        for run in self.runs():
            (start,), _ = run.loop(lambda chunk, carry, _: ([step(chunk, *carry, *self(chunk))], []), [start])
        return start


def wants_chunks(lengths: Sequence[Integer]) -> bool:
    return state.is_for_gpu and math.prod(bound(n) if has_bound(n) else FEWEST for n in lengths) >= FEWEST


def _without_lane(error: ErrorMaker, member: Shape, *values: object) -> BaseException:
    return error(member[:-1], *values)


def _naming_no_lane(graph: Graph) -> Graph:
    """A failed check names the member of a batch, which a lane is not."""

    def changed(node: Node) -> Node:
        if node.primitive is not check:
            inner = {"graphs": tuple(map(_naming_no_lane, node.graphs))} if node.graphs else {}
            return node._replace(params={**node.params, **inner})
        error: ErrorMaker = node.params["error"]
        if isinstance(error, Guard):
            error = dataclasses.replace(error, error=functools.partial(_without_lane, error.error))
        else:
            error = functools.partial(_without_lane, error)
        return node._replace(params={**node.params, "error": error})

    return Graph(graph.inputs, list(map(changed, graph.nodes)), graph.outputs)
