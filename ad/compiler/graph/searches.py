"""A search loop, as for a nearest neighbour, has the derivative of the one iteration that wins.

In such a loop each carried float is either kept or replaced by a value that is independent of the carry. The loop
records which iteration replaced it last, and that iteration is run once more for the derivative. So there are no
residuals, and no backward loop.
"""

from collections.abc import Callable, Iterator

import numpy as np

from flatgrad.ad.compiler.graph import vectorise
from flatgrad.ad.compiler.graph.dependence import CountedLoop
from flatgrad.ad.compiler.graph.rewriting import Rewriter, UnsuitedError
from flatgrad.ad.core import ArrayType, is_inexact, type_of
from flatgrad.ad.core.graph import Atom, Graph, Node, Var, prune, stage, without_effects
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives.control.branch import branch, run_cond
from flatgrad.ad.primitives.control.loop import INDEX, counter
from flatgrad.ad.primitives.elementwise import stop_gradient, where
from flatgrad.ad.primitives.special_points.probe import with_tangent

_FEWEST, _MOST_CARRIED = 4, 4  # iterations; floats or arrays of them
_FLAG = ArrayType((), np.dtype(bool))
Path = dict[Var, int]  # the side that each choice takes, by its first result


def _sides(graph: Graph, atom: Atom, kept: Atom) -> Iterator[tuple[Graph, Atom, Atom]]:
    """If a select or a branch produces ``atom``, yield for each side its graph, its result, and its name for
    ``kept``."""
    node = graph.makers.get(atom) if type(atom) is Var else None
    if node and node.primitive is where and not node.inputs[0].shape:
        yield from ((graph, own, kept) for own in node.inputs[1:])
    elif node and node.primitive is branch and (at := [k for k, a in enumerate(node.inputs[1:]) if a is kept]):
        yield from ((side, side.outputs[node.outputs.index(atom)], side.inputs[at[0]]) for side in node.graphs)


def _replacements(graph: Graph, atom: Atom, kept: Atom) -> list[Path]:
    if atom is kept:
        return []
    found = [_replacements(*side) for side in _sides(graph, atom, kept)]
    if not found or all(own == [{}] for own in found):
        return [{}]
    return [{graph.makers[atom].outputs[0]: side, **path} for side, paths in enumerate(found) for path in paths]


def _flagged(graph: Graph, atom: Atom, kept: Atom, path: Path) -> Graph:
    """The graph with one more output: whether this path through its branches was taken."""
    node = graph.makers.get(atom) if type(atom) is Var else None
    if node is None or (taken := path.get(node.outputs[0])) is None:
        return Graph(graph.inputs, graph.nodes, [*graph.outputs, np.True_])
    sides, flag = list(_sides(graph, atom, kept)), Var(_FLAG, node.line)
    inner = _flagged(*sides[taken], path)
    if node.primitive is where:
        options = [inner.outputs[-1], np.False_][:: -1 if taken else 1]
        nodes = [*inner.nodes, Node(where, [node.inputs[0], *options], {}, [flag])]
    else:
        other = sides[1 - taken][0]
        graphs = (inner, Graph(other.inputs, other.nodes, [*other.outputs, np.False_]))[:: -1 if taken else 1]
        wider = Node(branch, node.inputs, {"graphs": graphs}, [*node.outputs, flag])
        nodes = [wider if own is node else own for own in graph.nodes]
    return Graph(graph.inputs, nodes, [*graph.outputs, flag])


class _Along(Rewriter):
    def __init__(self, path: Path) -> None:
        self.path = path

    def node(self, node: Node, args: Values) -> Values:
        if (side := self.path.get(node.outputs[0]) if node.outputs else None) is None:
            return super().node(node, args)
        return [args[1 + side]] if node.primitive is where else self.run(node.graphs[side], args[1:])


def _winner(whole: CountedLoop, k: int, path: Path) -> Callable[[Value], Values]:
    """The function from an iteration's index to the value that it would store in carry ``k``."""
    own = Graph(whole.graph.inputs, whole.graph.nodes, whole.graph.outputs[k : k + 1])
    types = [INDEX, *map(type_of, whole.carry)]
    graph, captured = stage(lambda *args: _Along(path).run(own, [*whole.body.captured, *args]), types)
    graph, read = prune(without_effects(graph))
    is_alike = type_of(graph.outputs[0]) == type_of(whole.carry[k])
    if not is_alike or any(read[len(captured) + 1 :]) or any(map(vectorise.must_keep_order, graph.nodes)):
        raise UnsuitedError
    return lambda i: graph(*captured, i, *whole.start)


def searched(whole: CountedLoop, run: Callable[[CountedLoop], Values]) -> Values:
    """The trip count and final carry of a loop, with the search rewrite if it applies. ``run`` runs a loop whose last
    output says whether to continue."""
    floats = [k for k, x in enumerate(whole.carry) if not isinstance(x.dtype, np.dtype) or is_inexact(x.dtype)]
    if whole.count < _FEWEST or not 0 < len(floats) <= _MOST_CARRIED:
        return run(whole)
    graph, count, winners = whole.graph, len(whole.carry), []
    try:
        for k in floats:
            if len(paths := _replacements(graph, graph.outputs[k], whole.carry[k])) != 1 or not paths[0]:
                raise UnsuitedError
            winners.append(_winner(whole, k, paths[0]))
            graph = _flagged(graph, graph.outputs[k], whole.carry[k], paths[0])
    except UnsuitedError:
        return run(whole)

    def body(i: Value, *carry: Value) -> list[Value]:
        outs = graph(*whole.body.captured, i, *carry[:count])
        latest = (where(flag, i, old) for flag, old in zip(outs[count + 1 :], carry[count:], strict=True))
        return [*outs[:count], *latest, outs[count]]

    iterations, *carry = run(CountedLoop.recorded(whole.count, body, [*whole.start, *[counter(-1)] * len(floats)]))
    for k, winner, i in zip(floats, winners, carry[count:], strict=True):
        (again,) = run_cond(i >= 0, lambda: winner(i), lambda: [whole.start[k]])  # noqa: B023
        carry[k] = with_tangent(stop_gradient(carry[k]), again)
    return [iterations, *carry[:count]]
