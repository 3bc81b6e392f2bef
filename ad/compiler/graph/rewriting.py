"""Recording a graph again, with some of its nodes replaced."""

import functools
from collections.abc import Sequence

from flatgrad.ad.core import state
from flatgrad.ad.core.graph import Atom, Graph, Node, Var
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives.control.branch import branch, run_cond
from flatgrad.ad.primitives.control.loop import Iteration, loop, run_loop

Environment = dict[Var, Value]


class UnsuitedError(Exception):
    """A transformation does not apply."""


def values_of(atoms: Sequence[Atom], values: Environment) -> list[Value]:
    return [values[atom] if type(atom) is Var else atom for atom in atoms]


class Rewriter:
    """Re-records a graph unchanged; subclasses override what they rewrite. Loops and branches are recorded afresh, so
    the types of their operands may change."""

    def run(self, graph: Graph, args: Values) -> list[Value]:
        values, outer = dict(zip(graph.inputs, args, strict=True)), state.line
        try:
            for node in graph.nodes:
                values.update(zip(node.outputs, self.visit(graph, node, values), strict=True))
        finally:
            state.line = outer
        return values_of(graph.outputs, values)

    def visit(self, graph: Graph, node: Node, values: Environment) -> Values:
        """Override this for a rule that needs to see the producers of a node's operands."""
        return self.node(node, node.operands(values))

    def node(self, node: Node, args: Values) -> Values:
        if node.primitive is branch:
            return self.branch(node, args)
        if node.primitive is loop:
            return self.loop(node, args)
        return self.apply(node, args)

    @staticmethod
    def apply(node: Node, args: Values) -> Values:
        results = node.primitive(*args, **node.params)
        return results if node.primitive.multiple else [results]

    def branch(self, node: Node, args: Values) -> Values:
        return run_cond(args[0], *(functools.partial(self.run, graph, args[1:]) for graph in node.graphs))

    def loop(self, node: Node, args: Values) -> Values:
        sizes, options = node.params["sizes"], {name: node.params[name] for name in ("reverse", "reversal", "most")}
        p = sizes.operands(args)

        def iteration(i: Value, carry: Values, x: Values) -> Iteration:
            return sizes.results(self.run(node.graphs[0], [*p.constants, i, *carry, *x]))

        return run_loop(iteration, p.limit, p.carry, p.xs, p.go, **options).flat()
