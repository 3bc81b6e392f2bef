"""Def-use chains that follow an array through its updates, into loops and branches too."""

from collections import defaultdict

from flatgrad.ad.core import shapes, type_of
from flatgrad.ad.core.graph import Atom, Graph, Node, Var, variables
from flatgrad.ad.primitives.control.branch import branch
from flatgrad.ad.primitives.control.loop import loop
from flatgrad.ad.primitives.elementwise import accumulate, add, subtract
from flatgrad.ad.primitives.indexing import scatter, update

Links = dict[Var, int]  # maps a node's result to the position of the operand that it updates
_Use = tuple[Node | None, int]  # an operand of a node, or with None an output of the graph
Uses = dict[Var, list[_Use]]


def uses_in(graph: Graph) -> Uses:
    found: Uses = defaultdict(list)
    for node, atoms in [*((node, node.inputs) for node in graph.nodes), (None, graph.outputs)]:
        for position, atom in enumerate(atoms):
            if type(atom) is Var:
                found[atom].append((node, position))
    return found


def added_to(uses: Uses, use: _Use, links: Links) -> int | None:
    """Follow an accumulator from this use. Returns the output that it reaches if it is only added to on the way, and
    otherwise None."""
    found: Links = {}
    node, position = use
    while node is not None:
        result = _sum_made_by(node, position, found)
        if result is None or len(uses[result]) != 1:
            return None
        found[result] = position
        ((node, position),) = uses[result]
    links.update(found)
    return position


def _sum_made_by(node: Node, position: int, links: Links) -> Var | None:
    def through(graph: Graph, source: int) -> int | None:
        uses = uses_in(graph)
        own = uses[graph.inputs[source]]
        return added_to(uses, own[0], links) if len(own) == 1 else None

    if node.primitive is loop:
        result = position - 1 - node.params["sizes"].constants
        is_carried = 1 <= result <= node.params["sizes"].carry
        return node.outputs[result] if is_carried and through(node.graphs[0], position - 1) == result else None
    if node.primitive is branch and position:
        first, second = (through(graph, position - 1) for graph in node.graphs)
        return node.outputs[first] if first is not None and first == second else None
    if node.primitive in (add, accumulate) or (node.primitive is subtract and not position):
        return node.outputs[0] if node.inputs[position].shape == node.outputs[0].shape else None
    is_term = node.primitive in (update, scatter) and node.params["add"]
    return node.outputs[0] if not position and (is_term or node.primitive is shapes.reshape) else None


def written_into(graph: Graph, atom: Atom, links: Links) -> int | None:
    """The input that this value is an updated version of, if any."""
    while type(atom) is Var and atom in graph.makers:
        node = graph.makers[atom]
        position = overwritten_by(node, node.outputs.index(atom), links)
        if position is None:
            return None
        links[atom], atom = position, node.inputs[position]
    return graph.inputs.index(atom) if variables([atom]) else None


def overwritten_by(node: Node, result: int, links: Links) -> int | None:
    """The operand that this result is an updated version of, if any."""
    if node.primitive in (update, scatter):
        return 0
    if node.primitive is loop and 1 <= result <= node.params["sizes"].carry:
        return 1 + node.params["sizes"].constants + result
    if node.primitive is branch:
        first, second = (written_into(graph, graph.outputs[result], links) for graph in node.graphs)
        if first is not None and first == second and type_of(node.inputs[1 + first]) == type_of(node.outputs[result]):
            return 1 + first
    return None
