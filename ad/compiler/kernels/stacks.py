"""Finds the arrays of which iteration i reads or fills row i, so that the body can work on that row in place."""

from collections import Counter
from typing import NamedTuple

from flatgrad.ad.core.graph import Atom, Graph, Node, Var, variables
from flatgrad.ad.primitives.cost import size
from flatgrad.ad.primitives.indexing import gather, scatter

_LEAST = 256  # bytes of a row. A shorter one is better copied into registers


class RowsOfLoop(NamedTuple):
    """The body, with one more input for each of the constants in ``read``. The carries in ``filled`` have their rows
    for results, and nothing reads what they held before."""

    body: Graph
    read: list[int]
    filled: list[int]


def stacks_of(node: Node) -> RowsOfLoop:
    (graph,), sizes, most = node.graphs, node.params["sizes"], node.params["most"]
    constants, i, carry, _ = sizes.inputs(graph.inputs)

    def is_on_row(own: Node, row: Atom) -> bool:
        is_large = size(row) * row.dtype.itemsize >= _LEAST and most is not None and most <= own.inputs[0].shape[0]
        return own.inputs[-1] is i and own.params["axes"] == (0,) and is_large

    reads = [
        n for n in graph.nodes if n.primitive is gather and is_on_row(n, n.outputs[0]) and n.inputs[0] in set(constants)
    ]
    uses = Counter(variables([*graph.outputs, *(atom for own in graph.nodes for atom in own.inputs)]))
    limit, *going = [*node.inputs[:2], graph.outputs[0]]
    outputs, writes = list(graph.outputs), dict[int, Node]()
    for k, var in enumerate(carry) if not variables([limit, *going]) and all(going) else ():
        own = graph.makers.get(end) if type(end := outputs[1 + k]) is Var else None
        is_write = own and own.primitive is scatter and own.inputs[0] is var and not own.params["add"]
        if own and is_write and is_on_row(own, own.inputs[1]) and uses[var] == uses[end] == 1 and limit == var.shape[0]:
            writes[k], outputs[1 + k] = own, own.inputs[1]
    dropped = set(map(id, [*reads, *writes.values()]))
    nodes = [own for own in graph.nodes if id(own) not in dropped]
    body = Graph([*graph.inputs, *(own.outputs[0] for own in reads)], nodes, outputs)
    return RowsOfLoop(body, [constants.index(own.inputs[0]) for own in reads], list(writes))
