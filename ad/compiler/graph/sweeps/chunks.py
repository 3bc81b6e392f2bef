"""A sweep for a GPU, which needs many elements in each iteration.

Wide chunks fill the card, and narrower ones take what is too little for those, so the cost follows the true length.
The lanes that a chunk has to spare repeat its real elements. They therefore read nothing that is out of bounds.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from flatgrad.ad.compiler.graph.sweeps.serial import (
    INT64,
    ZERO,
    Assignment,
    Element,
    SerialSweep,
    combining,
    reduction_start,
)
from flatgrad.ad.compiler.target import SMALL_IN_LOOP
from flatgrad.ad.core import ArrayType, state, with_weak, zeros
from flatgrad.ad.core.graph import Closure, Graph, Node, stage
from flatgrad.ad.core.shapes import broadcasted, reshaped
from flatgrad.ad.core.types import Shape, Value, Values
from flatgrad.ad.primitives import cost
from flatgrad.ad.primitives.control.batching import Batch, batch_flat
from flatgrad.ad.primitives.control.loop import INDEX, TRUE, Iteration, run_loop
from flatgrad.ad.primitives.effects import ErrorMaker, Guard, check
from flatgrad.ad.primitives.elementwise import converted, stop_gradient, where
from flatgrad.ad.primitives.indexing import scatter
from flatgrad.ad.primitives.scans import RUNNING

FEWEST = 64  # elements from which chunks pay
_NARROW, _WIDE = 128, 2**22  # elements
_EMPTIEST = 8  # a wide chunk has at least one real lane in this many, which bounds wasted residuals


class Chunk(NamedTuple):
    """Each lane's index on each axis, and whether it is real or padding. The real lanes come last."""

    indices: Values
    is_real: Value

    def or_else(self, value: Value, spare: Value) -> Value:
        return where(reshaped(self.is_real, (*self.is_real.shape, *[1] * (value.ndim - 1))), value, spare)

    def added(self, whole: Value, value: Value, places: Values) -> Value:
        """``places`` has an index for each of the first axes."""
        return scatter(whole, self.or_else(value, _nothing(value)), *places, axes=_first(places), add=True)

    def written(self, whole: Value, value: Value, places: Values, may_repeat: bool = False) -> Value:
        """Write a chunk. Where it can, it clears and then adds, which needs no order among lanes, and nor does its
        adjoint."""
        if may_repeat or value.dtype.char not in "fdFD":
            return scatter(whole, value, *places, axes=_first(places), add=False)
        cleared = scatter(whole, broadcasted(_nothing(value), value.shape), *places, axes=_first(places), add=False)
        return self.added(cleared, value, places)


def _first(places: Values) -> Shape:
    return tuple(range(len(places)))


def _nothing(like: Value) -> Value:
    """The additive identity that preserves even the sign of zero."""
    return -like.dtype.type(0) if like.dtype.kind in "fc" else like.dtype.type(0)


@functools.lru_cache(4)
def numbers_below(n: int) -> Value:
    """``arange(n)``, cached so that a program holds only one copy."""
    return np.arange(n, dtype=np.int32 if n < 2**31 else INT64)


class ChunkRun(NamedTuple):
    """``iterations`` chunks in C order, from the element ``first``."""

    lengths: Values
    first: Value
    iterations: Value
    width: int

    def _chunk(self, iteration: Value) -> Chunk:
        start, lanes = self.first + iteration * self.width, numbers_below(self.width)
        count = converted(np.minimum(math.prod(self.lengths) - start, self.width), lanes.dtype)
        among_real = lanes - (self.width - count)
        rest, indices = start + converted(where(among_real >= 0, among_real, lanes % count), INT64), list[Value]()
        for length in self.lengths[:0:-1]:
            rest, indices = rest // length, [rest % length, *indices]
        return Chunk([rest, *indices], among_real >= 0)

    def loop(
        self, body: Callable[[Chunk, Values, Values], tuple[Values, Values]], carry: Values, xs: Values = ()
    ) -> tuple[Values, Values]:
        """``body(chunk, carry, x)`` gives the carry and what to save. So does this, with tapes for the latter."""

        def iteration(i: Value, inner: Values, x: Values) -> Iteration:
            new, saved = body(self._chunk(i), inner, x)
            return TRUE, new, saved

        return run_loop(iteration, self.iterations, carry, xs)[1:]


class Chunked:
    """A function of one index for each of some lengths, recorded so that it takes whole chunks."""

    def __init__(self, f: Callable[..., Values], sweep: SerialSweep) -> None:
        graph, captured = stage(lambda *at: f(*map(sweep.counter, at, sweep.lengths)), [INDEX] * len(sweep.lengths))
        self._closure, self._sweep = Closure(_naming_no_lane(graph), captured), sweep
        made = [var for node in graph.walk() if not (node.primitive.view or node.graphs) for var in node.outputs]
        self._size = max(1, *(cost.size(atom) for atom in [*made, *graph.outputs]))

    def __call__(self, chunk: Chunk) -> Values:
        return batch_flat(self._closure, chunk.indices, [True] * len(chunk.indices))[0]

    def runs(self) -> Iterator[ChunkRun]:
        """The runs of chunks, from wide to narrow. Under ``vmap``, or if a length has no bound, all chunks are
        narrow."""
        lengths = [converted(with_weak(n, False), INT64) for n in self._sweep.lengths]
        total, first, narrow = math.prod(lengths), ZERO, max(_NARROW // self._size, 1)
        bounds = [bound for bound in self._sweep.bounds if bound is not None]
        most = math.prod(bounds) if len(bounds) == len(lengths) else narrow
        widest = min(most, _WIDE // self._size)
        is_alone = not any(type(trace) is Batch for trace in state.traces)
        for width in (widest, widest // _EMPTIEST**2) if is_alone and widest * self._size > SMALL_IN_LOOP else ():
            if width > 2 * narrow:
                iterations = (np.maximum(total - first, 0) + (width - 1 - width // _EMPTIEST)) // width
                yield ChunkRun(lengths, first, iterations, width)
                first = first + iterations * width
        narrow = min(narrow, most)
        yield ChunkRun(lengths, first, (np.maximum(total - first, 0) + (narrow - 1)) // narrow, narrow)

    def fold(self, step: Callable[..., Value], start: Value) -> Value:
        """The carry after ``carry = step(chunk, carry, *self(chunk))`` for every chunk."""
        for run in self.runs():
            (start,), _ = run.loop(lambda chunk, carry, _: ([step(chunk, *carry, *self(chunk))], []), [start])
        return start


class ChunkedSweep(SerialSweep):
    def _filled(self, blank: Value, element: Element) -> Value:
        elements = Chunked(lambda *at: [element(*at)], self)
        return elements.fold(lambda chunk, whole, value: chunk.written(whole, value, chunk.indices), blank)

    def folded(self, element: Element, ufunc: np.ufunc, of: ArrayType) -> Value:
        (blank, start), combine = reduction_start(element, len(self.lengths), ufunc, of), combining(ufunc, of.dtype)

        def step(chunk: Chunk, total: Value, value: Value) -> Value:
            return combine(total, ufunc.reduce(value if blank is None else chunk.or_else(value, blank), 0, of.dtype))

        return Chunked(lambda *at: [element(*at)], self).fold(step, start)

    def stored(self, whole: Value, store: Assignment) -> Value:
        if not whole.ndim:  # which no scatter can index
            return super().stored(whole, store)
        places, values = Chunked(store.places, self), Chunked(lambda *at: [store.value(*at)], self)
        write = Chunk.added if store.adds else functools.partial(Chunk.written, may_repeat=store.may_repeat)

        def step(chunk: Chunk, carry: Values, ready: Values) -> tuple[Values, Values]:
            return [write(chunk, carry[0], (ready or values(chunk))[0], places(chunk))], []

        runs = list(values.runs())
        saved = [run.loop(lambda chunk, *_: ([], values(chunk)), [])[1] if store.reads_target else [] for run in runs]
        for run, ready in zip(runs, saved, strict=True):
            (whole,), _ = run.loop(step, [whole], ready)
        return whole

    def place_of_extreme(self, element: Element, better: np.ufunc, dtype: np.dtype) -> Value:
        extreme = np.maximum if better is np.greater else np.minimum
        best = self.folded(lambda k: stop_gradient(element(k)), extreme, ArrayType((), dtype))

        def place_if_best(k: Value) -> Value:
            own = stop_gradient(element(k))
            return where((own == best) | (own != own), k, np.int64(np.iinfo(INT64).max))

        return self.folded(place_if_best, np.minimum, INDEX)

    def running_sums(self, element: Element, size: int, dtype: np.dtype) -> Value:
        return RUNNING[np.add](self.tabulated(element, [size], ArrayType((), dtype)))

    def weighted_rows(self, weight: Element, element: Element, size: int, dtype: np.dtype) -> Value:
        def column(j: Value) -> Value:
            return self.along(0).folded(lambda i: weight(i) * element(i, j), np.add, ArrayType((), dtype))

        return self.along(1).tabulated(column, [size], ArrayType((), dtype))

    def positions(self, element: Element, mask: Value | None, capacity: int, dtype: np.dtype) -> Values:
        """As for a serial sweep. The false elements' indices follow the true ones', so that no two writes collide."""
        if mask is None:
            sizes = [bound for bound in self.bounds if bound is not None]
            mask = self.tabulated(element, sizes, ArrayType((), np.dtype(bool)))
        chosen, numbers = reshaped(mask, (capacity,)), numbers_below(capacity)
        so_far = RUNNING[np.add](converted(chosen, numbers.dtype))
        ranks = converted(where(chosen, so_far - 1, so_far[-1] + numbers - so_far), INT64)
        flat = scatter(zeros(ArrayType((capacity,), numbers.dtype)), numbers, ranks, axes=(0,), add=True)
        on_axes = (flat // math.prod(mask.shape[axis + 1 :]) % n for axis, n in enumerate(mask.shape))
        buffers = list(on_axes) if mask.ndim > 1 else [flat]
        return [converted(so_far[-1], INT64), *(converted(own, dtype) for own in buffers)]


def _without_lane(error: ErrorMaker, batch_index: Shape, *values: object) -> BaseException:
    return error(batch_index[:-1], *values)


def _naming_no_lane(graph: Graph) -> Graph:
    """The graph with the lane dropped from the batch index that its failed checks report."""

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
