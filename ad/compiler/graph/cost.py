"""Roughly how many operations a graph takes."""

import math
from collections.abc import Iterable

from flatgrad.ad.core import is_inexact
from flatgrad.ad.core.graph import Atom, Graph, Node, Var, select
from flatgrad.ad.core.types import Flags
from flatgrad.ad.primitives.control.branch import branch
from flatgrad.ad.primitives.control.loop import loop, settled
from flatgrad.ad.primitives.elementwise import Elementwise
from flatgrad.ad.primitives.indexing import gather, scatter, update
from flatgrad.ad.primitives.products import matmul

IN_VECTORS = 8  # the cost up to which a function has vector code
_PICK = 6  # operations for an element that is read or written by its index
_UNKNOWN = 32  # iterations that are assumed of a loop without a bound


def size(atom: Atom) -> int:
    return math.prod(atom.shape)


def touched(node: Node) -> int:
    """The elements of the largest array that a node goes through."""
    if node.primitive in (scatter, update):
        return size(node.inputs[1])
    if node.graphs:
        return max(map(widest, node.graphs))
    return max(
        map(size, node.outputs if node.primitive is gather or node.primitive.view else [*node.inputs, *node.outputs]),
        default=1,
    )


def widest(graph: Graph) -> int:
    return max(map(touched, graph.nodes), default=1)


def widest_varying(graph: Graph, flags: Flags) -> int:
    """The elements of the largest array that depends on the flagged inputs."""
    reached, found = set(select(graph.inputs, flags)), 1
    for node in graph.nodes:
        if any(marks := [type(atom) is Var and atom in reached for atom in node.inputs]):
            reached.update(node.outputs)
            inner = [widest_varying(side, marks[1:]) for side in node.graphs if node.primitive is branch]
            found = max([found, *inner, *map(size, node.outputs)])
    return found


def _picked(graph: Graph, flags: Flags) -> tuple[int, int]:
    """The elements that are read or written at indices that depend on the flagged inputs, and the arithmetic."""
    reached, picks, arithmetic = set(select(graph.inputs, flags)), 0, 0
    for node in graph.nodes:
        marks = [type(atom) is Var and atom in reached for atom in node.inputs]
        reached.update(node.outputs if any(marks) else ())
        if node.primitive in (loop, branch):
            inner = marks[1:]
            if node.primitive is loop:
                p = node.params["sizes"].operands(marks)
                inner = [*p.constants, False, *settled(node.graphs[0], node.params["sizes"], p, False)[1], *p.xs]
            for own in node.graphs:
                found = _picked(own, inner)
                picks, arithmetic = picks + _repeats(node) * found[0], arithmetic + _repeats(node) * found[1]
        elif node.primitive in (gather, scatter):
            picks += touched(node) * any(marks[1 + (node.primitive is scatter) :])
        elif isinstance(node.primitive, Elementwise) and node.primitive.cost > IN_VECTORS:
            picks += _work(node) * any(marks)
        elif any(marks) and node.outputs and is_inexact(node.outputs[0].dtype):
            arithmetic += _work(node)
    return picks, arithmetic


def suits_lanes(graph: Graph, flags: Flags) -> bool:
    """For a graph whose flagged inputs differ between lanes: whether its arithmetic outweighs the elements that each
    lane must fetch or compute by itself."""
    picks, arithmetic = _picked(graph, flags)
    return _PICK * picks <= arithmetic


def _repeats(node: Node) -> int:
    return (node.params["most"] or _UNKNOWN) if node.primitive is loop else node.params.get("size", 1)


def work(nodes: Iterable[Node]) -> int:
    return sum(map(_work, nodes))


def _work(node: Node) -> int:
    if node.graphs:
        return _repeats(node) * max(work(graph.nodes) for graph in node.graphs)
    if node.primitive is matmul:
        return size(node.outputs[0]) * node.inputs[0].shape[-1]
    if isinstance(node.primitive, Elementwise):
        return touched(node) * node.primitive.cost
    return 0 if node.primitive.view else touched(node)
