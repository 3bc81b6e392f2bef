"""The loop optimiser: decides which transformation each loop of a nest gets.

The first pass goes from the inside outwards, and turns loops with independent iterations into array operations, as long
as the arrays stay about as large as the data. The second goes from the outside inwards, and turns the first independent
loop into a map, which runs in SIMD lanes and on threads. A loop with a recurrence is fissioned, so that only the
recurrence stays serial.
"""

import contextlib
import functools
import sys
from collections.abc import Callable

import numpy as np

from flatgrad.ad.compiler import target
from flatgrad.ad.compiler.graph import divergence, strip_mining, vectorise
from flatgrad.ad.compiler.graph.collapse import collapsed
from flatgrad.ad.compiler.graph.dependence import CountedLoop, counted_loop, is_plain
from flatgrad.ad.compiler.graph.fission import Fission
from flatgrad.ad.compiler.graph.privatise import (
    WithSums,
    privatised,
    with_early_reads,
    with_fixed_rows,
    with_small_rows,
)
from flatgrad.ad.compiler.graph.rewriting import Rewriter, UnsuitedError
from flatgrad.ad.compiler.graph.searches import searched
from flatgrad.ad.compiler.graph.wavefront import by_diagonals
from flatgrad.ad.core import Tracer, state
from flatgrad.ad.core.graph import Closure, Graph, Node, Stage, flows, stage
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives import cost
from flatgrad.ad.primitives.control.batching import Batch
from flatgrad.ad.primitives.control.loop import Iteration, counter, loop, run_loop
from flatgrad.ad.primitives.control.mapping import mapped
from flatgrad.ad.primitives.effects import Miss, attempt
from flatgrad.ad.primitives.elementwise import Elementwise
from flatgrad.ad.primitives.indexing import gather, scatter, slice_, update

FEWEST = 8  # iterations that are worth a vector
SMALLEST_BATCH = 64  # iterations that are worth a map, unless each has much work
_MUCH_WORK = 100_000
_FILLS_GRID = 2**14  # batch elements that keep a GPU busy
_SPARE = 2**21  # elements that a temporary for all iterations may always have, however small the data
_IN_CACHE = 2**15  # elements
_NEAR = 2**17  # elements of arrays that stay in the outer cache
_THREADED = 2**16  # elements from which an operation has threads of its own
# To unroll over fields: iterations, elements in each, nodes in all.
_MOST_FIELDS, _FIELD, _MOST_UNROLLED = 16, 1024, 1000
_GATHER = 4  # the cost of an element that is read or written by its index


def _counted(node: Node, args: Values) -> CountedLoop | None:
    (graph,), p = node.graphs, node.params["sizes"].operands(args)
    if (count := counted_loop(node) or 0) < 2:
        return None
    return CountedLoop.recorded(count, lambda *own: Rewriter().run(graph, [*p.constants, *own])[1:], p.carry)


def _note(node: Node, what: str) -> None:
    if state.loops is not None and node.line:
        state.loops[str(node.line), "order"] = what


def _tried(f: Callable[[], Values]) -> Closure | None:
    try:
        with np.errstate(all="ignore"):
            return stage(f, [])
    except UnsuitedError:
        return None


def _is_regular(graph: Graph) -> bool:
    """Whether arithmetic outweighs gathers and scatters, which gain nothing from vectorisation."""
    picks = [node for node in graph.nodes if node.primitive in (gather, scatter) and node.inputs[-1].shape]
    return _GATHER * cost.work(picks) <= cost.work(
        node for node in graph.nodes if isinstance(node.primitive, Elementwise)
    )


def _as_arrays(
    whole: CountedLoop, miss: Miss | None, spare: int, graph: Graph, constants: Values, stacks: Values
) -> tuple[list[Value], list[bool]]:
    width = divergence.widest_varying(graph, [False] * len(constants) + [True] * len(stacks))
    if whole.count < FEWEST or not vectorise.is_straight(graph) or not whole.affords(width, spare):
        raise UnsuitedError
    return vectorise.as_arrays(graph, constants, stacks, miss)


def _may_fail(node: Node) -> Miss | None:
    state.line = node.line or state.line
    return attempt("in parallel")


def _is_over_fields(node: Node, count: int) -> bool:
    """Whether a loop is short and indexes large rows by its counter, as a loop over a field's components does."""
    (graph,), fixed = node.graphs, node.params["sizes"].constants
    if not 0 < count <= _MOST_FIELDS or count * len(graph.nodes) > _MOST_UNROLLED:
        return False
    picks = [own for own in graph.nodes if own.primitive in (gather, scatter) and not own.inputs[-1].shape]
    picks = [own for own in picks if own.inputs[0].shape[own.params["axes"][0]] <= _MOST_FIELDS]
    large = Graph(graph.inputs, graph.nodes, [own.inputs[-1] for own in picks if cost.touched(own) >= _FIELD])
    is_straight = not any(own.graphs or vectorise.must_keep_order(own) for own in graph.nodes)
    return is_straight and any(flows(large, [k == fixed for k in range(len(graph.inputs))], False))


class _Unrolling(Rewriter):
    def node(self, node: Node, args: Values) -> Values:
        first = 1 + (node.primitive is scatter)
        if node.primitive not in (gather, scatter) or any(isinstance(i, Tracer) or i.ndim for i in args[first:]):
            return super().node(node, args)
        known = dict(zip(node.params["axes"], args[first:], strict=True))
        region = tuple(
            int(np.clip(known[a], 0, n - 1)) if a in known else range(n) for a, n in enumerate(args[0].shape)
        )
        if node.primitive is gather:
            return [slice_(args[0], region=region)]
        return [update(*args[:2], region=region, add=node.params["add"])]


class _Vectorising(WithSums):
    def loop(self, node: Node, args: Values) -> Values:
        if not is_plain(node):
            return super().loop(node, args)
        p, most, count = node.params["sizes"].operands(args), node.params["most"], counted_loop(node) or 0

        if _is_over_fields(node, count):
            carry = p.carry
            for i in range(count):
                carry = _Unrolling().run(node.graphs[0], [*p.constants, counter(i), *carry])[1:]
            _note(node, "unrolled, as each iteration has a large part of an array to itself")
            return [counter(count), *carry]

        def body(*own: Value) -> list[Value]:
            go, *carry = self.run(node.graphs[0], [*p.constants, *own])
            return [*carry, go]

        whole = CountedLoop.recorded(count or most or sys.maxsize, body, p.carry)
        if count >= FEWEST and whole.affords(1, _SPARE) and (found := self._as_arrays(node, privatised(whole, False))):
            _note(node, "iterations in parallel")
            return [counter(count), *found()]

        def run(own: CountedLoop) -> Values:
            def iteration(i: Value, carry: Values, _: Values) -> Iteration:
                *new, go = own.body(i, *carry)
                return go, new, []

            state.line = node.line or state.line
            return run_loop(iteration, p.limit, own.start, go=p.go, most=most).flat()

        return searched(with_small_rows(with_fixed_rows(whole)), run)

    def _as_arrays(self, node: Node, whole: CountedLoop) -> Closure | None:
        parts, width = Fission(whole), cost.widest(whole.graph)
        has_short_arrays = 1 < width < FEWEST and whole.count >= SMALLEST_BATCH
        if not parts.is_complete or not vectorise.is_straight(whole.graph) or has_short_arrays:
            return None
        at_once = functools.partial(_as_arrays, whole, _may_fail(node), _SPARE if width == 1 else _IN_CACHE)
        found = _tried(lambda: parts.run(at_once, self))
        return found if found and _is_regular(found.graph) else None


class _Distributing(Rewriter):
    def __init__(self, may_map: bool) -> None:
        self.may_map = may_map

    def loop(self, node: Node, args: Values) -> Values:
        if counted_loop(node) is None and not target.current().is_gpu and strip_mining.may_pay(node):
            found = _tried(lambda: strip_mining.strip_mined(node, args, _may_fail(node)))
            if found and _is_regular(next(own for own in found.graph.nodes if own.primitive is loop).graphs[0]):
                _note(node, "iterations in parallel, a vector at a time")
                return found()
        if (whole := _counted(node, args)) is None or not whole.affords(1, _SPARE):
            _note(node, f"in turn, as its length is {'too great' if whole else 'not known'}")
            return super().loop(node, args)
        if found := _tried(lambda: by_diagonals(whole, _may_fail(node))):
            _note(node, "with its inner loop, by diagonals in parallel")
            return [counter(whole.count), *found()]
        parts = Fission(privatised(whole, True))
        is_map = parts.is_complete and self._maps(parts.whole, parts.whole.graph)
        parts = Fission(with_early_reads(parts.whole) if is_map else privatised(whole, False))
        at_once = functools.partial(self._at_once, parts.whole, _may_fail(node))
        waits = f"in turn, as {parts.obstacle} needs the iteration before"
        is_worth = parts.is_complete or (whole.count >= SMALLEST_BATCH // 2 and parts.moved)
        if is_worth and (found := _tried(lambda: parts.run(at_once, self))):
            _note(node, "iterations in parallel" if parts.is_complete else f"{waits}, but some of its work at once")
            return [counter(whole.count), *found()]
        _note(node, "in turn, which is as quick" if parts.is_complete else waits)
        return super().loop(node, args)

    def _maps(self, whole: CountedLoop, graph: Graph) -> bool:
        is_many = whole.count >= SMALLEST_BATCH or cost.work(graph.nodes) >= _MUCH_WORK
        is_flat = not any(node.primitive is mapped for node in graph.walk())
        width = cost.widest(graph)
        is_simple = vectorise.is_straight(graph) and (width == 1 or (width >= FEWEST and whole.count * width <= _NEAR))
        return self.may_map and is_many and is_flat and not is_simple and width < _THREADED

    def _at_once(
        self, whole: CountedLoop, miss: Miss | None, graph: Graph, constants: Values, stacks: Values
    ) -> tuple[list[Value], list[bool]]:
        if not self._maps(whole, graph):
            return _as_arrays(whole, miss, _SPARE, graph, constants, stacks)
        if target.current().is_gpu and whole.count < _FILLS_GRID:
            with contextlib.suppress(UnsuitedError):
                return collapsed(graph, constants, stacks, miss, self)
        return vectorise.as_map(graph, constants, stacks, miss)


class _Outermost(Stage):
    """Records the outermost loop or branch."""


def optimised(f: Callable[[], Values]) -> Values:
    """Call ``f``, which records loops, and optimise them. Only the outermost loop or branch does so, as it sees the
    whole nest."""
    if state.stage is None or any(trace.is_speculative or type(trace) is _Outermost for trace in state.traces):
        return f()
    closure = _Outermost(None).record(f, [])
    loops = (node for node in closure.graph.walk() if node.primitive is loop)
    if any(node.params["most"] or strip_mining.may_pay(node) for node in loops):
        # No maps under vmap, which makes its own, or in a solver's function, whose branches the solver must see.
        may_map = all(
            trace.runs_once if isinstance(trace, Stage) else type(trace) is not Batch for trace in state.traces
        )
        for rewriter in (_Vectorising(), _Distributing(may_map)):
            closure = stage(functools.partial(rewriter.run, *closure), [])
    return closure()
