"""Chooses the maps to vectorise, and replaces each by a map over groups of batch elements, one per SIMD lane."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flatgrad.ad.compiler.graph import chains, divergence, vectorise
from flatgrad.ad.compiler.graph.rewriting import Rewriter, UnsuitedError
from flatgrad.ad.compiler.graph.simd.masking import WIDEST, MaskedInterpreter, is_tape
from flatgrad.ad.compiler.target import CPU, Target
from flatgrad.ad.core import ArrayType, shapes, type_of, zeros
from flatgrad.ad.core.graph import Closure, Graph, Node, Var, stage, variables
from flatgrad.ad.core.shapes import reduce_sum, reshaped, transposed
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives import cost
from flatgrad.ad.primitives.control.branch import branch, run_cond
from flatgrad.ad.primitives.control.loop import TRUE, Iteration, counter, run_loop
from flatgrad.ad.primitives.control.mapping import mapped, run_map
from flatgrad.ad.primitives.effects import check, is_anonymous
from flatgrad.ad.primitives.elementwise import TABLE, Elementwise, accumulate
from flatgrad.ad.primitives.indexing import gather, scatter, slice_
from flatgrad.ad.primitives.products import matmul

_WIDTH = 32  # booleans in an AVX2 vector
_NARROWEST, _GROUPS = 8, 16  # lanes; groups below which they get narrower
_FEWEST_WIDE = 4  # groups from which the width grows to fill a wider vector with booleans
_MINOR = 8  # such arrays do not matter if loops and branches have this many times their work
_TOTALS_APART = 2**18  # elements that the totals of all groups may take before groups share them
_TOTALS_ON_GPU = 2**27
_WORK_PER_TOTAL = 512  # operations that justify one more element of such totals
_MOST_CHUNKS = 32
_SHORT_BRANCH = 1000  # operations


class _MapBody(NamedTuple):
    """A map's graph, with one more input for each of the outputs in ``summed``: the total to which it is added."""

    graph: Graph
    summed: list[int]
    links: chains.Links

    @property
    def totals_size(self) -> int:
        return sum(math.prod(self.graph.outputs[position].shape) for position in self.summed)


def _is_zeros(node: Node) -> bool:
    return node.primitive is shapes.broadcast and type(node.inputs[0]) is not Var and node.inputs[0] == 0


def _with_totals(node: Node, uses: dict[Var, list[tuple[Node | None, int]]]) -> _MapBody:
    """The map's body, in which a result that is only summed over the batch is accumulated into a total instead."""

    def is_summed(var: Var) -> bool:
        readers = [reader for reader, _ in uses[var]]
        sums = all(reader and reader.primitive is reduce_sum and reader.params["axes"][0] == 0 for reader in readers)
        return sums and not is_tape(var) and var.dtype.kind in "fc"

    (graph,), links = node.graphs, chains.Links()
    summed = [position for position, var in enumerate(node.outputs) if is_summed(var)]
    totals = {position: Var(type_of(graph.outputs[position])) for position in summed}
    own, waiting, starts = chains.uses_in(graph), set(summed), {}
    for reader in graph.nodes if summed else ():
        for operand, atom in enumerate(reader.inputs):
            is_zero = atom == 0 if type(atom) is not Var else atom in graph.makers and _is_zeros(graph.makers[atom])
            found: chains.Links = {}
            end = chains.added_to(own, (reader, operand), found) if is_zero else None
            if end in waiting and type_of(atom) == type_of(totals[end]):
                waiting.remove(end)
                links.update(found)
                starts[id(reader), operand] = totals[end]
    nodes = [n._replace(inputs=[starts.get((id(n), k), a) for k, a in enumerate(n.inputs)]) for n in graph.nodes]
    outputs = list(graph.outputs)
    for position in sorted(waiting):
        nodes.append(Node(accumulate, [totals[position], outputs[position]], {}, [Var(type_of(totals[position]))]))
        outputs[position], links[nodes[-1].outputs[0]] = nodes[-1].outputs[0], 0
    return _MapBody(Graph([*graph.inputs, *totals.values()], nodes, outputs), summed, links)


def _suit_lanes(maps: Sequence[Node], bodies: dict[int, _MapBody]) -> bool:
    """Whether the batch is large and its elements' arrays are small. An outer product that feeds a total is exempt."""

    def is_wide(node: Node, totals: chains.Links) -> bool:
        if not isinstance(node.primitive, Elementwise) or node.outputs[0] in totals:
            return False
        return any(cost.size(atom) > WIDEST for atom in node.inputs)

    def has_wide_work(body: _MapBody) -> bool:
        nests = [node for node in body.graph.nodes if node.graphs]
        outer = cost.work(node for node in body.graph.nodes if is_wide(node, body.links))
        inner = (own for node in nests for graph in node.graphs for own in graph.walk())
        return _MINOR * outer > cost.work(nests) or any(is_wide(own, body.links) for own in inner)

    has_wide = any(has_wide_work(bodies[id(node)]) for node in maps)
    flags = [k >= maps[0].params["constants"] for k in range(len(maps[0].inputs))]
    return (
        maps[0].params["size"] >= 2 * _NARROWEST and not has_wide and divergence.suits_lanes(maps[0].graphs[0], flags)
    )


def _families(graph: Graph, uses: dict[Var, list[tuple[Node | None, int]]]) -> list[tuple[list[Node], bool]]:
    """Groups of maps connected by tapes, which must be vectorised together, and whether nothing else uses those
    tapes."""
    families: dict[int, list[Node]] = {}
    for node in (node for node in graph.nodes if node.primitive is mapped):
        makers = [graph.makers.get(var) for var in variables(node.inputs) if is_tape(var)]
        joined = {id(other): other for maker in makers for other in families.get(id(maker), ())}
        family = [*joined.values(), node]
        families.update(dict.fromkeys(map(id, family), family))

    def is_closed(node: Node) -> bool:
        stacks = variables(node.inputs[node.params["constants"] :])
        made = all(id(graph.makers.get(var)) in families for var in stacks if is_tape(var))
        readers = [use for var in node.outputs if is_tape(var) for use in uses[var]]
        return made and all(r and r.primitive is mapped and at >= r.params["constants"] for r, at in readers)

    return [(family, all(map(is_closed, family))) for family in {id(f): f for f in families.values()}.values()]


def _grouped(stack: Value, width: int) -> Value:
    """The stack in groups of ``width``, with the lanes last. The final group is padded with the last element."""
    size, groups = stack.shape[0], -(-stack.shape[0] // width)
    if size % width:
        stack = gather(stack, np.minimum(np.arange(groups * width), size - 1), axes=(0,))
    stack = reshaped(stack, (groups, width, *stack.shape[1:]))
    return transposed(stack, [0, *range(2, stack.ndim), 1])


def _ungrouped(groups: Value, like: Var) -> Value:
    stack = transposed(groups, [0, groups.ndim - 1, *range(1, groups.ndim - 1)])
    stack = reshaped(stack, (stack.shape[0] * stack.shape[1], *like.shape[1:]))
    return stack if stack.shape == like.shape else slice_(stack, region=tuple(map(range, like.shape)))


def _budget(target: Target) -> int:
    return _TOTALS_ON_GPU if target.is_gpu else _TOTALS_APART


def _run(node: Node, body: _MapBody, width: int, args: Values, target: Target) -> list[Value]:
    """The map's results. A summed one has a row for each chunk of groups, and a tape one for each group."""
    count, size, graph, summed = (node.params["constants"], node.params["size"], body.graph, body.summed)
    numbers, groups = np.arange(size), -(-size // (width or 1))
    stacks = [_grouped(s, width) if width and not is_tape(s) else s for s in args[count:]]
    stacks.append(np.arange(groups * width).reshape(groups, width) if width else numbers)
    others = [position for position in range(len(graph.outputs)) if position not in summed]
    starts = [type_of(graph.outputs[position]) for position in summed]
    guards = (own for own in graph.walk() if own.primitive is check and is_anonymous(own.params))
    guard = None if target.is_exported else next(guards, None)

    def group(own: Values, totals: Values) -> list[Value]:
        is_real = TABLE["less"](own[-1], counter(size)) if width and size % width else None
        interpreter = MaskedInterpreter(own[-1], body.links, is_real, guard)
        outs = interpreter.run(graph, [*args[:count], *own[:-1], *totals], None)
        for k in others:
            if width and not is_tape(outs[k]):
                outs[k] = interpreter.lanes.widened(outs[k], graph.outputs[k])
        return [outs[k] for k in summed + others]

    affordable = max(_budget(target), cost.work([node]) // _WORK_PER_TOTAL)
    chunks = min(groups, max(affordable // max(body.totals_size, 1), 2))
    if chunks == groups or any(is_tape(graph.outputs[k]) for k in others):
        results = run_map(lambda *own: group(own, list(map(zeros, starts))), stacks, groups)
    else:
        most = chunks if target.is_gpu else min(chunks, _MOST_CHUNKS)
        even = next((n for n in range(most, most // 2, -1) if groups % n == 0), None)
        each = -(-groups // (even or most))
        rows = [
            ArrayType((each, *graph.outputs[k].shape, *[width] * bool(width)), graph.outputs[k].dtype) for k in others
        ]

        def chunk(length: Value, first: Value | None, *own: Value) -> list[Value]:
            def iteration(i: Value, carry: Values, x: Values) -> Iteration:
                at = i if first is None else TABLE["add"](first, i)
                outs = group([gather(s, at, axes=(0,)) for s in own], carry[: len(summed)])
                pairs = zip(carry[len(summed) :], outs[len(summed) :], strict=True)
                return TRUE, outs[: len(summed)] + [scatter(a, b, i, axes=(0,), add=False) for a, b in pairs], []

            return run_loop(iteration, length, list(map(zeros, starts + rows)), most=each).carry

        firsts = np.arange(0, groups, each)
        if even:
            parts = [reshaped(s, (even, each, *s.shape[1:])) for s in stacks]
            results = run_map(functools.partial(chunk, counter(each), None), parts, even)
        else:
            results = run_map(
                lambda *own: chunk(*own, *stacks), [np.minimum(each, groups - firsts), firsts], len(firsts)
            )
        for k in range(len(summed), len(results)):
            flat = reshaped(results[k], (len(firsts) * each, *results[k].shape[2:]))
            results[k] = slice_(flat, region=(range(groups), *map(range, flat.shape[1:])))
    placed = dict(zip(summed + others, results, strict=True))
    return [
        _ungrouped(placed[k], out) if width and k in others and not is_tape(out) else placed[k]
        for k, out in enumerate(node.outputs)
    ]


def _is_a_choice(node: Node) -> bool:
    """Whether this is a map around one short branch, as ``vmap`` makes. As a select it can fuse with its neighbours."""
    if node.primitive is not mapped or node.has_effect or len(own := node.graphs[0].nodes) != 1:
        return False
    return own[0].primitive is branch and vectorise.is_selectable(own[0]) and cost.work(own) <= _SHORT_BRANCH


class _Selecting(Rewriter):
    def node(self, node: Node, args: Values) -> Values:
        if _is_a_choice(node):
            count = node.params["constants"]
            return vectorise.as_selects(node.graphs[0], args[:count], args[count:])
        return super().node(node, args) if any(map(has_maps, node.graphs)) else self.apply(node, args)


def with_selects(closure: Closure) -> Closure:
    if not any(map(_is_a_choice, closure.graph.walk())):
        return closure
    return closure.rewritten(lambda *args: _Selecting().run(closure.graph, args))


def _width(node: Node, target: Target) -> int:
    """The lanes of a group. Many narrow groups diverge less and balance better among threads, but wide ones share the
    cost of control flow, and of loading a matrix."""
    size, widest = node.params["size"], max(target.vector_bytes, _WIDTH)
    if matmul in node.graphs[0].primitives:
        return widest if size >= _FEWEST_WIDE * widest else min(-(-size // (2 * _NARROWEST)) * _NARROWEST, _WIDTH)
    return max([_NARROWEST, *(width for width in (widest, _WIDTH, _WIDTH // 2) if size >= _GROUPS * width)])


def _replaced(graph: Graph, target: Target, *args: Value) -> list[Value]:
    uses = chains.uses_in(graph)
    plans: dict[int, tuple[_MapBody, int]] = {}
    for maps, is_closed in _families(graph, uses):
        bodies = {id(node): _with_totals(node, uses) for node in maps}
        width = _width(maps[0], target)
        if is_closed and not target.is_gpu and _suit_lanes(maps, bodies) and _can_run(maps, bodies, width):
            plans.update({key: (body, width) for key, body in bodies.items()})
            continue
        for node in maps:
            if node.params["size"] * bodies[id(node)].totals_size > _budget(target) and _can_run([node], bodies, 0):
                plans[id(node)] = bodies[id(node)], 0
    values = dict(zip(graph.inputs, args, strict=True))
    for node in graph.nodes:
        operands = node.operands(values)
        if id(node) in plans:
            results = _run(node, *plans[id(node)], operands, target)
        elif node.primitive is not mapped and any(map(has_maps, node.graphs)):
            results = _nested(node, operands, target)
        else:
            results = list(node.applied(values))
        values.update(zip(node.outputs, results, strict=True))
    return [values[atom] if type(atom) is Var else atom for atom in graph.outputs]


def _can_run(maps: Sequence[Node], bodies: dict[int, _MapBody], width: int) -> bool:
    """Whether these maps can be vectorised, found by a speculative trace."""
    made = {var for node in maps for var in node.outputs if is_tape(var)}
    given = list({var for node in maps for var in variables(node.inputs)} - made)

    def run(*args: Value) -> list[Value]:
        values = dict(zip(given, args, strict=True))
        for node in maps:
            operands = node.operands(values)
            results = zip(node.outputs, _run(node, bodies[id(node)], width, operands, CPU), strict=True)
            values.update((var, value) for var, value in results if var in made)
        return []

    try:
        stage(run, list(map(type_of, given)))
    except UnsuitedError:
        return False
    return True


def _nested(node: Node, args: Values, target: Target) -> list[Value]:
    if node.primitive is branch:
        first, second = (functools.partial(_replaced, graph, target, *args[1:]) for graph in node.graphs)
        return run_cond(args[0], first, second)
    sizes, p = node.params["sizes"], node.params["sizes"].operands(args)

    def iteration(i: Value, carry: Values, x: Values) -> Iteration:
        return sizes.results(_replaced(node.graphs[0], target, *p.constants, i, *carry, *x))

    return run_loop(iteration, p.limit, p.carry, p.xs, p.go, node.params["reverse"], most=node.params["most"]).flat()


def has_maps(graph: Graph) -> bool:
    return any(node.primitive is mapped for node in graph.walk())


def regrouped(closure: Closure, target: Target) -> Closure:
    """Vectorise the maps of a closure whose calls have been inlined."""
    return closure.rewritten(functools.partial(_replaced, closure.graph, target))
