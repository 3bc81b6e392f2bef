"""Vectorises a loop with independent iterations: as array operations, or as a map."""

import copy
import functools
from collections.abc import Sequence

import numpy as np

from flatgrad.ad.compiler import target
from flatgrad.ad.compiler.graph import divergence
from flatgrad.ad.compiler.graph.privatise import SMALL
from flatgrad.ad.compiler.graph.rewriting import Rewriter, UnsuitedError, values_of
from flatgrad.ad.core import Shape, Tracer, shapes, state
from flatgrad.ad.core.errors import TraceError
from flatgrad.ad.core.graph import Graph, Node, select, spread, variables
from flatgrad.ad.core.shapes import broadcasted, with_batch
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives import cost
from flatgrad.ad.primitives.control.batching import Batch, Batched, batch_flat
from flatgrad.ad.primitives.control.branch import branch
from flatgrad.ad.primitives.control.checkpoints import may_run_again
from flatgrad.ad.primitives.control.loop import loop
from flatgrad.ad.primitives.control.mapping import mapped, run_map
from flatgrad.ad.primitives.effects import Guard, HostCall, Miss, check, example_error
from flatgrad.ad.primitives.elementwise import TABLE, Elementwise, where
from flatgrad.ad.primitives.indexing import gather, scatter, slice_, update

_AND, _OR, _NOT = (TABLE[name] for name in ("bitwise_and", "bitwise_or", "invert"))
_MOVES = (gather, scatter, slice_, update, check, shapes.concatenate, shapes.reduce_sum, shapes.copy)
_WORTH_THREADS = 10**7  # operations from which a map is worth threads alone; high, as trip counts are guessed
_RECOMPUTED = 2**25  # operations from which a map's body may be rerun for its adjoint
_SPARSE = 4  # how many times longer than the part that is used a row may be, to be copied whole


def must_keep_order(node: Node) -> bool:
    """Whether a node must keep its order: it has an effect other than a check, or calls code that may depend on
    order."""
    if node.primitive in (branch, loop, mapped):
        return any(must_keep_order(own) for graph in node.graphs for own in graph.nodes)
    is_effect = node.primitive.effect and node.primitive is not check
    return is_effect or bool(node.graphs) or isinstance(node.primitive, HostCall)


def is_selectable(node: Node) -> bool:
    """Whether a branch can be if-converted, running both sides. A zero cotangent masks any NaN from the side not
    taken."""

    def may_run(own: Node) -> bool:
        if own.primitive is branch:
            return is_selectable(own)
        is_quick = isinstance(own.primitive, Elementwise) and own.primitive.cost <= cost.IN_VECTORS
        return is_quick or own.primitive.view or own.primitive in _MOVES

    is_small = all(isinstance(out.dtype, np.dtype) and cost.size(out) <= SMALL for out in node.outputs)
    return is_small and all(may_run(own) for graph in node.graphs for own in graph.nodes)


def is_straight(graph: Graph) -> bool:
    """Whether a graph is straight-line code after if-conversion, so that it can run as array operations."""
    return all(
        is_selectable(node) if node.primitive is branch else not (node.graphs or must_keep_order(node))
        for node in graph.nodes
    )


class Reordered(Rewriter):
    """Rewrites work that runs out of order. A check that fails there may not be the first that Python would fail, so it
    becomes a guard: after a ``miss`` the loop is traced again in its written order."""

    def __init__(self, miss: Miss | None) -> None:
        self.miss = miss

    def node(self, node: Node, args: Values) -> Values:
        if node.primitive is not check:
            return super().node(node, args)
        if (known := _known(args[0])) is not None and known.all():
            return []
        if self.miss is None:
            raise UnsuitedError
        error = example_error(node) or TraceError(f"{state.line} fails a check")
        return check(
            args[0], error=Guard(lambda batch_index: copy.copy(error), self.miss, is_anonymous=True), batch_axes=0
        )


def _known(value: Value) -> np.ndarray | None:
    value = value.batch_elements if type(value) is Batched else value
    return None if isinstance(value, Tracer) else np.asarray(value)


def _progression(index: Value, length: int) -> range | None:
    """The indices of all iterations, if they are known, evenly spaced and within bounds."""
    if isinstance(index, Tracer) or index.ndim != 1 or len(index) < 2 or not (step := int(index[1] - index[0])):
        return None
    found = range(int(index[0]), int(index[0]) + step * len(index), step)
    is_inside = min(found[0], found[-1]) >= 0 and max(found[0], found[-1]) < length
    return found if is_inside and (np.diff(index) == step).all() else None


class _Strip:
    """A strided access: the elements that all iterations index, as a slice of the row that the other indices select."""

    def __init__(self, shape: Shape, axes: Shape, indices: Values, moving: int, along: range) -> None:
        chosen = {axis: index for axis, index in zip(axes, indices, strict=True) if axis != moving}
        self.traced = {axis: index for axis, index in chosen.items() if isinstance(index, Tracer)}
        kept = [axis for axis in range(len(shape)) if axis not in self.traced]
        self.region = tuple(
            along
            if axis == moving
            else int(np.clip(chosen[axis], 0, shape[axis] - 1))
            if axis in chosen
            else range(shape[axis])
            for axis in kept
        )
        first = [axis for axis in kept if axis not in chosen].index(moving)
        self.order = [first, *(k for k in range(len(shape) - len(chosen)) if k != first)]
        part, row = (
            np.prod([len(own) for own in self.region if type(own) is range]),
            np.prod([shape[axis] for axis in kept]),
        )
        self.is_dense = not self.traced or row <= _SPARSE * part

    @classmethod
    def of(cls, shape: Shape, axes: Shape, indices: Values, batched: Sequence[bool]) -> "_Strip | None":
        if sum(batched) != 1 or indices[k := list(batched).index(True)].ndim != 1:
            return None
        along = _progression(indices[k], shape[axes[k]])
        return strip if along and (strip := cls(shape, axes, indices, axes[k], along)).is_dense else None

    def _row(self, x: Value) -> Value:
        return gather(x, *self.traced.values(), axes=tuple(self.traced)) if self.traced else x

    def read(self, x: Value) -> Value:
        return shapes.transposed(slice_(self._row(x), region=self.region), self.order)

    def write(self, x: Value, new: Value, add: bool) -> Value:
        new = shapes.transposed(new, shapes.inverse(self.order))
        row = update(self._row(x), new, region=self.region, add=add)
        return scatter(x, row, *self.traced.values(), axes=tuple(self.traced), add=False) if self.traced else row


def _inside(index: Value, length: int) -> Value:
    return np.clip(index, 0, length - 1)


def scattered(node: Node, x: Value, operands: Values, batched: Sequence[bool], count: int) -> Value:
    """The array after all iterations have made this scatter. The ``batched`` operands are stacked over the
    iterations."""
    (new, *indices), axes = operands, node.params["axes"]
    new = with_batch(new, batched[0], count)
    if strip := _Strip.of(x.shape, axes, indices, batched[1:]):
        return strip.write(x, new, node.params["add"])
    indices = [i if isinstance(i, Tracer) else _inside(i, x.shape[a]) for i, a in zip(indices, axes, strict=True)]
    return scatter(
        x, new, *(with_batch(i, flag, count) for i, flag in zip(indices, batched[1:], strict=True)), **node.params
    )


def _as_strip(node: Node, args: Values) -> Value | None:
    """The batched result of a gather, as a slice, if its indices over all iterations are evenly spaced."""
    trace = next((x.owner for x in args if type(x) is Batched and x.owner is state.traces[-1]), None)
    if node.primitive is not gather or not isinstance(trace, Batch) or trace.owns(args[0]):
        return None
    strip = _Strip.of(args[0].shape, node.params["axes"], *trace.split(args[1:]))
    return Batched(trace, strip.read(args[0])) if strip else None


class Masked(Reordered):
    """If-conversion: runs both sides of each branch. Where ``mask`` is false, checks pass and indices are clamped."""

    def __init__(self, miss: Miss | None, mask: Value | None = None) -> None:
        super().__init__(miss)
        self.mask = mask

    def branch(self, node: Node, args: Values) -> Values:
        sides = []
        for graph, is_taken in zip(node.graphs, (args[0], _NOT(args[0])), strict=True):
            mask = is_taken if self.mask is None else _AND(self.mask, is_taken)
            sides.append(Masked(self.miss, mask).run(graph, args[1:]))
        return [a if a is b else where(args[0], a, b) for a, b in zip(*sides, strict=True)]

    def node(self, node: Node, args: Values) -> Values:
        if node.primitive is check and self.mask is not None:
            args = [_OR(args[0], broadcasted(_NOT(self.mask), args[0].shape)), *args[1:]]
        elif node.primitive in (gather, scatter):
            first = 1 + (node.primitive is scatter)
            lengths = [args[0].shape[axis] for axis in node.params["axes"]]
            indices = [
                _inside(index, length) if self.mask is not None or _known(index) is not None else index
                for index, length in zip(args[first:], lengths, strict=True)
            ]
            args = [*args[:first], *indices]
            if (found := _as_strip(node, args)) is not None:
                return [found]
        return super().node(node, args)


def as_arrays(graph: Graph, constants: Values, stacks: Values, miss: Miss | None) -> tuple[list[Value], list[bool]]:
    """Run a graph on each element of the stacks, by array operations. Returns the results and which are stacked."""
    flags = [False] * len(constants) + [True] * len(stacks)
    return batch_flat(lambda *args: Masked(miss).run(graph, args), [*constants, *stacks], flags, False)


def as_selects(graph: Graph, constants: Values, stacks: Values) -> list[Value]:
    """As ``as_arrays`` for a graph without checks, with every result stacked."""
    results, flags = as_arrays(graph, constants, stacks, None)
    return [with_batch(x, flag, len(stacks[0])) for x, flag in zip(results, flags, strict=True)]


def _early(node: Node, args: Values, miss: Miss | None) -> Values | None:
    """The node's batched results if it is better computed outside the map, and otherwise None."""
    is_known = all(_known(x) is not None for x in args)
    is_index = node.primitive.total and node.outputs[0].dtype.kind in "ib"
    is_shared = node.primitive.total and not any(type(x) is Batched for x in args)
    if is_shared or (is_known and (is_index or node.primitive is check)):
        return Reordered(miss).node(node, args)
    return None if (found := _as_strip(node, args)) is None else [found]


def as_map(graph: Graph, constants: Values, stacks: Values, miss: Miss | None) -> tuple[list[Value], list[bool]]:
    """As ``as_arrays``, by a map. Constant indices are computed up front, and strided reads become stacked operands."""
    rest, count, outer = list[Node](), len(stacks[0]), state.line
    with Batch() as trace:
        values = dict(zip(graph.inputs, [*constants, *trace.wrap(stacks, [True] * len(stacks))], strict=True))
        for node in graph.nodes:
            is_ready = values.keys() >= set(variables(node.inputs))
            if is_ready and (found := _early(node, node.operands(values), miss)) is not None:
                values.update(zip(node.outputs, found, strict=True))
            else:
                rest.append(node)
    state.line = outer
    late = [var for var in dict.fromkeys(variables(graph.outputs)) if var not in values]
    given = [var for var in dict.fromkeys(variables([a for node in rest for a in node.inputs])) if var in values]
    body, (whole, batched) = Graph(given, rest, late), trace.split(values_of(given, values))
    work, shared = count * cost.work(rest), sum(x.size for x, flag in zip(whole, batched, strict=True) if not flag)
    if shared > _SPARSE * work:  # the adjoint would traverse all the shared arrays
        raise UnsuitedError
    if not (work >= _WORTH_THREADS or target.current().is_gpu or divergence.suits_lanes(body, batched)):
        raise UnsuitedError

    def run(*own: Value) -> list[Value]:
        args = [x if element is None else element for x, element in zip(whole, spread(own, batched), strict=True)]
        thunk = functools.partial(Reordered(miss).run, body, args)
        return may_run_again.run(thunk) if work >= _RECOMPUTED else thunk()

    results = run_map(run, select(whole, batched) or stacks[:1], count)
    values.update(zip(late, trace.wrap(results, [True] * len(results)), strict=True))
    return trace.split(values_of(graph.outputs, values))
