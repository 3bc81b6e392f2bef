"""The cost model: rough times, in units of one addition. Passes on graphs and on kernels share it."""

import math
from collections.abc import Iterable

from flatgrad.ad.core.graph import Atom, Graph, Node
from flatgrad.ad.primitives.elementwise import Elementwise
from flatgrad.ad.primitives.indexing import gather, scatter, update
from flatgrad.ad.primitives.products import matmul

IN_VECTORS = 8  # an elementwise function that costs no more than this has SIMD code
PICK = 6  # the cost of gathering or scattering one element
_UNKNOWN = 32  # iterations that are assumed of a loop without a bound


def of_operator(operator: object) -> int:
    """The cost for one element. Whatever is not an elementwise function, such as a load or a store, counts as 1."""
    return operator.cost if isinstance(operator, Elementwise) else 1


def size(atom: Atom) -> int:
    return math.prod(atom.shape)


def nbytes(atom: Atom) -> int:
    return size(atom) * atom.dtype.itemsize


def touched(node: Node) -> int:
    """The number of elements in the largest array that a node traverses."""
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


def repeats(node: Node) -> int:
    """How often a loop, a map or a branch runs its graph."""
    return (node.params["most"] or _UNKNOWN) if "most" in node.params else node.params.get("size", 1)


def work(nodes: Iterable[Node]) -> int:
    return sum(map(_work, nodes))


def _work(node: Node) -> int:
    if node.graphs:
        return repeats(node) * max(work(graph.nodes) for graph in node.graphs)
    if node.primitive is matmul:
        return size(node.outputs[0]) * node.inputs[0].shape[-1]
    return 0 if node.primitive.view else touched(node) * of_operator(node.primitive)
