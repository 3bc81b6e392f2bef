"""What differs between the iterations of a loop, and whether that leaves SIMD lanes anything to gain."""

from flatgrad.ad.core import is_inexact
from flatgrad.ad.core.graph import Graph, Var, select, variables
from flatgrad.ad.core.types import Flags
from flatgrad.ad.primitives.control.branch import branch
from flatgrad.ad.primitives.control.loop import loop, settled
from flatgrad.ad.primitives.cost import IN_VECTORS, PICK, repeats, size, touched, work
from flatgrad.ad.primitives.elementwise import Elementwise
from flatgrad.ad.primitives.indexing import gather, scatter


def widest_varying(graph: Graph, flags: Flags) -> int:
    """The size of the largest array that depends on the flagged inputs."""
    reached, found = set(select(graph.inputs, flags)), 1
    for node in graph.nodes:
        if any(marks := [type(atom) is Var and atom in reached for atom in node.inputs]):
            reached.update(node.outputs)
            inner = [widest_varying(side, marks[1:]) for side in node.graphs if node.primitive is branch]
            found = max([found, *inner, *map(size, node.outputs)])
    return found


def _picked(graph: Graph, flags: Flags) -> tuple[int, int]:
    """The number of elements that each lane must gather, scatter or compute by itself, and the floating-point work
    that vectorises, comparisons and conversions included."""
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
                picks, arithmetic = picks + repeats(node) * found[0], arithmetic + repeats(node) * found[1]
        elif node.primitive in (gather, scatter):
            picks += touched(node) * any(marks[1 + (node.primitive is scatter) :])
        elif isinstance(node.primitive, Elementwise) and node.primitive.cost > IN_VECTORS:
            picks += work([node]) * any(marks)
        elif any(marks) and any(is_inexact(var.dtype) for var in [*variables(node.inputs), *node.outputs]):
            arithmetic += work([node])
    return picks, arithmetic


def suits_lanes(graph: Graph, flags: Flags) -> bool:
    """Whether a graph whose flagged inputs differ between lanes has enough arithmetic to outweigh its per-lane work."""
    picks, arithmetic = _picked(graph, flags)
    return PICK * picks <= arithmetic
