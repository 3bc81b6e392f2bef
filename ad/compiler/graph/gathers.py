"""Rematerialises a large gather for each elementwise consumer, which is cheaper than storing its result."""

import math

from flatgrad.ad.core import type_of
from flatgrad.ad.core.graph import Graph, Node, Var, variables
from flatgrad.ad.primitives.elementwise import Elementwise
from flatgrad.ad.primitives.indexing import gather, scatter, update

_LARGE = 2**19  # bytes
_MOST_READERS = 3


def gathered_again(graph: Graph) -> Graph:
    """Applies only if the table is no larger than the result and is never written, since its lifetime grows."""
    readers: dict[Var, list[Node | None]] = {}
    for node in [*graph.nodes, None]:
        for var in set(variables(node.inputs if node else graph.outputs)):
            readers.setdefault(var, []).append(node)
    edited = {node.inputs[0] for node in graph.nodes if node.primitive in (update, scatter)}

    def is_worth_it(node: Node) -> bool:
        (table, *_), (out,) = node.inputs, node.outputs
        size, own = math.prod(out.shape), readers.get(out, [])
        is_large = size * out.dtype.itemsize >= _LARGE and size >= math.prod(table.shape) and table not in edited
        fuses = all(r and isinstance(r.primitive, Elementwise) and r.outputs[0].shape == out.shape for r in own)
        return is_large and fuses and 1 < len(own) <= _MOST_READERS

    chosen = {node.outputs[0]: node for node in graph.nodes if node.primitive is gather and is_worth_it(node)}
    nodes = []
    for node in graph.nodes:
        if node.graphs:
            node = node.with_graphs(gathered_again)
        again = {var: Var(type_of(var), var.line) for var in variables(node.inputs) if var in chosen}
        nodes += [chosen[var]._replace(outputs=[new]) for var, new in again.items()]
        if not (node.outputs and node.outputs[0] in chosen):
            nodes.append(node._replace(inputs=[again.get(a, a) if type(a) is Var else a for a in node.inputs]))
    return Graph(graph.inputs, nodes, graph.outputs)
