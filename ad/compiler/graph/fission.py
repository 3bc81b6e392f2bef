"""Loop fission: a parallel part before the recurrence, the recurrence itself, and a parallel part after it."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from flatgrad.ad.compiler.graph import chains, vectorise
from flatgrad.ad.compiler.graph.dependence import CountedLoop
from flatgrad.ad.compiler.graph.privatise import sink
from flatgrad.ad.compiler.graph.rewriting import Rewriter, UnsuitedError
from flatgrad.ad.core import ArrayType, state, zeros
from flatgrad.ad.core.errors import SourceLine
from flatgrad.ad.core.graph import Atom, Graph, Node, Var, backward_slice, prune, variables
from flatgrad.ad.core.shapes import reduce_sum, with_batch
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives import cost
from flatgrad.ad.primitives.control.branch import branch
from flatgrad.ad.primitives.control.loop import TRUE, Iteration, counter, loop, run_loop
from flatgrad.ad.primitives.elementwise import Elementwise
from flatgrad.ad.primitives.indexing import gather, scatter, slice_
from flatgrad.ad.primitives.products import matmul

# Runs a graph for all iterations: (graph, constants, stacked inputs) -> (results, which of them are stacked).
AtOnce = Callable[[Graph, Values, Values], tuple[list[Value], list[bool]]]
_STACKED = 2**22  # elements that the temporaries for all iterations may always have, however small the data
_FILLS_VECTORS = 32  # elements from which one iteration's operation already fills the SIMD lanes


def _may_not_end(node: Node) -> bool:
    return any(own.primitive is loop and own.params["most"] is None for own in Graph([], [node], []).walk())


def gains(node: Node) -> bool:
    """Whether vectorising an operation across iterations pays for the temporaries that it needs."""
    if node.graphs:
        return node.primitive is loop or any(gains(own) for graph in node.graphs for own in graph.nodes)
    if node.primitive is matmul:
        return min(node.outputs[0].shape[-2:]) == 1 < node.inputs[0].shape[-1] < cost.work([node])
    is_slow = isinstance(node.primitive, Elementwise) and node.primitive.cost > 1 and node.primitive.differentiable
    return is_slow and cost.touched(node) < _FILLS_VECTORS


class Fission:
    """``before`` and ``after`` hold the ids of the nodes that leave the recurrence. ``sinks`` holds the carries that
    leave it."""

    def __init__(self, whole: CountedLoop) -> None:
        self.whole, self.graph = whole, whole.graph
        uses = chains.uses_in(self.graph)
        found = {k: nodes for k in range(len(whole.carry)) if (nodes := sink(whole, k, uses)) is not None}
        self.recurrent = [k for k in range(len(whole.carry)) if k not in found]
        self.opaque = list(filter(vectorise.must_keep_order, self.graph.nodes))
        stores = {id(node) for nodes in found.values() for node in nodes}
        self.nodes = [node for node in self.graph.nodes if id(node) not in stores]
        self.is_complete = not self.recurrent and not self.opaque
        self.before, self.after = ({id(node) for node in self.nodes}, set()) if self.is_complete else self._moved()
        moved = {out for node in self.nodes if id(node) in self.after for out in node.outputs}
        early = {out for node in self.nodes if id(node) in self.before for out in node.outputs}

        def leaves(k: int, nodes: list[Node]) -> bool:
            """Whether a sink leaves the recurrence. One that the loop also reads as a constant must, or it would be
            copied."""
            own, is_read = variables(self._terms(k, nodes)), any(x is whole.start[k] for x in whole.body.captured)
            return is_read or not moved.isdisjoint(own) or (bool(own) and early.issuperset(own))

        self.sinks = {k: nodes for k, nodes in found.items() if self.is_complete or leaves(k, nodes)}

    def _descendants(self, roots: Iterable[Node], sources: Iterable[Var] = ()) -> set[int]:
        reached, found = set(sources), set(map(id, roots))
        for node in self.nodes:
            if id(node) in found or not reached.isdisjoint(variables(node.inputs)):
                found.add(id(node))
                reached.update(node.outputs)
        return found

    def _ancestors(self, roots: Sequence[Node], results: Sequence[Atom] = ()) -> set[int]:
        read = [*results, *(atom for node in roots for atom in node.inputs)]
        return set(map(id, [*roots, *backward_slice(self.nodes, read)]))

    def _moved(self) -> tuple[set[int], set[int]]:
        """The nodes that move before the recurrence, and those that move after it.

        An inner loop may rely on a check to terminate, so it stays behind any check that depends on the carry. Such a
        check moves after the recurrence only if all effects do, since those of later iterations would otherwise precede
        it.
        """
        carry, effects = [self.whole.carry[k] for k in self.recurrent], [node for node in self.nodes if node.has_effect]
        dependent = self._descendants(self.opaque, carry)
        if not dependent.isdisjoint(map(id, effects)):
            dependent = self._descendants([*self.opaque, *filter(_may_not_end, self.nodes)], carry)
        heavy, ends = list(filter(gains, self.nodes)), [self.graph.outputs[k] for k in self.recurrent]

        def following(pinned: list[Node]) -> set[int]:
            core = self._ancestors([*self.opaque, *pinned], ends)
            return self._descendants(node for node in heavy if id(node) in dependent - core)

        after, guards = following([]), [node for node in effects if id(node) in dependent]
        if self.opaque or any(map(_may_not_end, self.nodes)) or not after.issuperset(map(id, guards)):
            after = following(guards)
        early = self._descendants(node for node in heavy if id(node) not in dependent) - dependent
        checks = [node for node in effects if (early or after) and id(node) not in dependent]
        return self._ancestors([*(node for node in self.nodes if id(node) in early), *checks]), after

    def _require_memory(self, stacked: Sequence[Atom]) -> None:
        """Give up unless there is memory for these values and for the terms of non-sum sinks, over all iterations."""
        kept = [
            a
            for k, nodes in self.sinks.items()
            if not nodes or nodes[0].primitive is scatter
            for a in self._terms(k, nodes)
        ]
        if not self.whole.affords(sum(map(cost.size, {*stacked, *variables(kept)})), _STACKED):
            raise UnsuitedError

    def _terms(self, k: int, nodes: Sequence[Node]) -> list[Atom]:
        """The values that one iteration contributes to a sink."""
        versions = {self.whole.carry[k], *(node.outputs[0] for node in nodes)}
        atoms = [atom for node in nodes for atom in node.inputs] if nodes else [self.graph.outputs[k]]
        return [atom for atom in atoms if type(atom) is not Var or atom not in versions]

    @property
    def obstacle(self) -> SourceLine | None:
        """The line that carries the dependence between iterations."""
        for k in self.recurrent:
            if line := _last_change(self.graph, self.graph.outputs[k]):
                return line
        return self.opaque[0].line if self.opaque else None

    @property
    def moved(self) -> list[Node]:
        return [node for node in self.nodes if id(node) in self.before or id(node) in self.after]

    def _part(self, given: Sequence[Var], results: Sequence[Atom], effects: Callable[[Node], bool]) -> Graph:
        """The slice of the body that computes ``results`` from the constants, the counter and the ``given`` values."""
        known = set(given)
        nodes = [node for node in self.graph.nodes if not (node.outputs and known.issuperset(node.outputs))]
        needed, kept = set(variables(results)), []
        for node in reversed(nodes):
            if not (needed - known).isdisjoint(node.outputs) or (node.has_effect and effects(node)):
                kept.append(
                    node._replace(
                        outputs=[Var(ArrayType(v.shape, v.dtype), v.line) if v in known else v for v in node.outputs]
                    )
                )
                needed.update(variables(node.inputs))
        return prune(Graph([*self.graph.inputs[: len(self.whole.body.captured) + 1], *given], kept[::-1], results))[0]

    def _crossing(self, makers: set[int], readers: Iterable[Node], results: Sequence[Atom]) -> list[Var]:
        made = {out for node in self.graph.nodes if id(node) in makers for out in node.outputs}
        read = variables([*(atom for node in readers for atom in node.inputs), *results])
        return [var for var in dict.fromkeys(read) if var in made]

    def at_once(self, at_once: AtOnce, numbers: Value) -> list[Value]:
        """The carry after these iterations of a loop that has no recurrence."""
        terms = [atom for k, nodes in self.sinks.items() for atom in self._terms(k, nodes)]
        found = at_once(self._part([], terms, lambda _: True), self.whole.body.captured, [numbers])
        return self._stored(list(self.whole.start), len(numbers), *found)

    def run(self, at_once: AtOnce, inner: Rewriter) -> list[Value]:
        """Run the three parts, and return the final carry. ``inner`` rewrites the recurrence's body."""
        whole, constants, numbers = self.whole, self.whole.body.captured, np.arange(self.whole.count)
        terms = [atom for k, nodes in self.sinks.items() for atom in self._terms(k, nodes)]
        if self.is_complete:
            self._require_memory([])
            return self.at_once(at_once, numbers)
        kept = [k for k in range(len(whole.carry)) if k not in self.sinks]
        carry, ends = [whole.carry[k] for k in kept], [self.graph.outputs[k] for k in kept]
        stores = {id(node) for nodes in self.sinks.values() for node in nodes}
        staying = [node for node in self.graph.nodes if id(node) not in self.before | self.after | stores]
        late = [node for node in self.nodes if id(node) in self.after]
        costly = self._descendants(node for node in self.nodes if id(node) in self.before and gains(node)) & self.before
        early = self._crossing(costly, [*staying, *late], [*ends, *terms])
        dependent = self._descendants([*self.opaque, *(node for node in staying if gains(node))], carry) - self.after
        read = variables([*(atom for node in late for atom in node.inputs), *terms])
        handed = [*self._crossing(dependent, late, terms), *(var for var in carry if var in read)]
        self._require_memory([*early, *handed])
        found, flags = at_once(self._part([], early, lambda node: id(node) in self.before), constants, [numbers])
        stacks = [with_batch(x, flag, whole.count) for x, flag in zip(found, flags, strict=True)]
        moved = self.before | self.after
        body = self._part([*early, *carry], [*ends, *handed], lambda node: id(node) not in moved)

        def iteration(i: Value, own: Values, _: Values) -> Iteration:
            new = inner.run(body, [*constants, i, *(gather(x, i, axes=(0,)) for x in stacks), *own[: len(kept)]])
            rows = zip(own[len(kept) :], new[len(kept) :], strict=True)
            return TRUE, [*new[: len(kept)], *(scatter(x, row, i, axes=(0,), add=False) for x, row in rows)], []

        start = [*(whole.start[k] for k in kept), *(zeros(ArrayType((whole.count, *x.shape), x.dtype)) for x in handed)]
        results = run_loop(iteration, counter(whole.count), start).carry
        last = self._part([*early, *handed], terms, lambda node: id(node) in self.after)
        final = [dict(zip(kept, results, strict=False)).get(k, x) for k, x in enumerate(whole.start)]
        return self._stored(final, whole.count, *at_once(last, constants, [numbers, *stacks, *results[len(kept) :]]))

    def _stored(self, carry: list[Value], count: int, terms: Values, batched: Sequence[bool]) -> list[Value]:
        """The carry, after each sink has taken the terms of all iterations."""
        given, outer = list(zip(terms, batched, strict=True)), state.line
        for k, nodes in self.sinks.items():
            if not nodes:
                x, flag = given.pop(0)
                carry[k] = slice_(x, region=(count - 1, *map(range, x.shape[1:]))) if flag else x
            for node in nodes:
                state.line = node.line or outer
                own, flags = zip(*(given.pop(0) for _ in node.inputs[1:]), strict=True)
                if node.primitive is scatter:
                    carry[k] = vectorise.scattered(node, carry[k], own, flags, count)
                else:
                    carry[k] = node.primitive(carry[k], reduce_sum(with_batch(own[0], flags[0], count), axes=(0,)))
        state.line = outer
        return carry


def _last_change(graph: Graph, atom: Atom) -> SourceLine | None:
    node = graph.makers.get(atom) if type(atom) is Var else None
    if node is None or node.primitive not in (branch, loop):
        return node and node.line
    inner = (
        _last_change(own, own.outputs[node.outputs.index(atom)])
        for own in node.graphs
        if len(own.outputs) == len(node.outputs)
    )
    return next(filter(None, inner), node.line)
