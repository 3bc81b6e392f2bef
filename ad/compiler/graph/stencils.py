"""Stencils: finds rolled and padded arrays that need not be materialised, and turns scattering adjoints into
gathers."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from flatgrad.ad.core import ArrayType, Primitive, Shape, shapes
from flatgrad.ad.core.graph import Atom, Graph, Node, Var, variables
from flatgrad.ad.primitives.elementwise import Elementwise, accumulate, add, multiply, negative
from flatgrad.ad.primitives.indexing import Region, slice_, update

SMALLEST = 1024  # elements; for fewer, the edges cost more than a copy
_MOST_OF_IT = 0.85


def is_box(region: Region) -> bool:
    return all(isinstance(part, range) and part.step == 1 and part for part in region)


def is_most_of(region: Region, shape: Shape) -> bool:
    size = math.prod(shape)
    return size >= SMALLEST and is_box(region) and math.prod(map(len, region)) >= _MOST_OF_IT * size  # type: ignore[arg-type]


def never_joined(graph: Graph) -> set[Var]:
    """The concatenations, and slices of them, that can stay lazy: they consist mostly of one part, and are only read
    elementwise or copied into another array."""
    needed, found = set(variables(graph.outputs)), set()
    for node in reversed(graph.nodes):
        out = node.outputs[0] if node.outputs else None
        if out is not None and out not in needed and _may_stay_apart(node):
            found.add(out)
        elif isinstance(node.primitive, Elementwise) and out is not None:
            needed.update(var for var in variables(node.inputs) if var.shape != out.shape)
        elif node.primitive is not shapes.concatenate:
            is_copied = node.primitive is update and not node.params["add"]
            needed.update(variables(node.inputs[:1] if is_copied else node.inputs))
    return found


def _may_stay_apart(node: Node) -> bool:
    if node.primitive is slice_:
        return is_box(node.params["region"])
    if node.primitive is shapes.reshape:
        return node.params["shape"] == (1, *node.inputs[0].shape)
    size = math.prod(node.outputs[0].shape)
    if node.primitive is not shapes.concatenate or size < SMALLEST or node.outputs[0].dtype.kind not in "fi":
        return False
    return max(math.prod(part.shape) for part in node.inputs) >= _MOST_OF_IT * size


def reads_shifted(graph: Graph, write: Node) -> bool:
    """Whether what is written into an array comes, elementwise, from other parts of it, as in a stencil."""
    todo = variables(write.inputs[1:])
    seen: set[Var] = set()
    while todo and len(seen) < 64:
        node = graph.makers.get(todo.pop())
        if node and node.primitive is slice_ and node.inputs[0] is write.inputs[0]:
            if node.params["region"] != write.params["region"]:
                return True
        elif node and isinstance(node.primitive, Elementwise):
            todo += [var for var in variables(node.inputs) if var not in seen]
            seen.update(todo)
    return False


def gather_sums(graph: Graph) -> Graph:
    """Where several shifted parts are added into one array, as in a stencil's adjoint, each element
    fetches its terms instead, so that one kernel makes one pass."""
    uses = Counter([*(var for node in graph.nodes for var in variables(node.inputs)), *variables(graph.outputs)])
    chains: dict[Var, list[Node]] = {}
    for node in graph.nodes:
        is_term = node.primitive is update and node.params["add"] and is_box(node.params["region"])
        if is_term or node.primitive in (add, accumulate):
            totals = [var for var in variables(node.inputs[: 1 if is_term else 2]) if uses[var] == 1 and var in chains]
            chains[node.outputs[0]] = chain = chains.pop(totals[0]) if totals else []
            chain += [node] * is_term
    chosen = {
        node.outputs[0]
        for total, chain in chains.items()
        if total.dtype.kind == "f" and sum(is_most_of(node.params["region"], total.shape) for node in chain) > 1
        for node in chain
        if _is_edge_or_most(node.params["region"], total.shape) and len(chain) <= 32
    }
    nodes = []
    for node in graph.nodes:
        if node.graphs:
            node = node.with_graphs(gather_sums)
        nodes += _padded_sum(graph, node) if node.outputs and node.outputs[0] in chosen else [node]
    return Graph(graph.inputs, nodes, graph.outputs)


def _is_edge_or_most(region: tuple[range, ...], shape: Shape) -> bool:
    slack = 1 - _MOST_OF_IT
    sides = list(zip(region, shape, strict=True))
    return all(len(r) >= _MOST_OF_IT * n or r.stop <= slack * n or r.start >= n - slack * n for r, n in sides)


def _factors(graph: Graph, term: Atom) -> tuple[list[Node], Atom]:
    """Peel negations and finite constant factors off a term. Returns those nodes and their source."""
    node = graph.makers.get(term) if type(term) is Var else None
    if node is None or node.primitive not in (negative, multiply) or len(sources := variables(node.inputs)) != 1:
        return [], term
    if not all(type(a) is Var or (np.isfinite(a) and a != 0) for a in node.inputs):
        return [], term
    earlier, source = _factors(graph, sources[0])
    return [*earlier, node], source


def _padded_sum(graph: Graph, node: Node) -> list[Node]:
    """Rewrite ``total[region] += part`` as a sum with the padded part. Constant factors are applied after the padding,
    so that they need no array. The padding ends up as -0, which changes no sum."""
    (total, part), (out,) = node.inputs, node.outputs
    (factors, part), nodes = _factors(graph, part), list[Node]()
    flips = sum(own.primitive is negative or any(type(a) is not Var and a < 0 for a in own.inputs) for own in factors)
    zero = out.dtype.type(0.0 if flips % 2 else -0.0)

    def made(primitive: Primitive, inputs: Sequence[Atom], shape: Sequence[int], /, **params: object) -> Var:
        var = Var(ArrayType(tuple(shape), out.dtype), out.line)
        nodes.append(Node(primitive, inputs, params, [var]))
        return var

    for axis, (side, length) in enumerate(zip(node.params["region"], out.shape, strict=True)):
        pads = [(*part.shape[:axis], n, *part.shape[axis + 1 :]) for n in (side.start, length - side.stop)]
        before, after = ([made(shapes.broadcast, [zero], s, shape=s)] if s[axis] else [] for s in pads)
        if before or after:
            shape = (*part.shape[:axis], length, *part.shape[axis + 1 :])
            part = made(shapes.concatenate, [*before, part, *after], shape, axis=axis)
    for own in factors:
        part = made(own.primitive, [part if type(a) is Var else a for a in own.inputs], out.shape)
    return [*nodes, Node(add, [total, part], {}, [out])]
