"""A call whose derivative rules are Python functions.

Unlike ``custom_vjp`` it keeps forward mode, sees the values that the function closes over, and is told which
operands are being differentiated.
"""

from collections.abc import Callable, Sequence
from typing import Any

from flatgrad.ad.core import ArrayType, Flags, Value, type_of
from flatgrad.ad.core.dual import Tangents, jvp_flat
from flatgrad.ad.core.graph import Closure, Graph, Node, Var, flows
from flatgrad.ad.core.shapes import add_values
from flatgrad.ad.core.tape import Cotangents
from flatgrad.ad.primitives.control.calls import Call, Values

JvpRule = Callable[[Graph, Values, Tangents], tuple[list[Value], list[Value | None]]]
Pullback = Callable[[Cotangents], Cotangents]
VjpRule = Callable[[Graph, Values, Flags], tuple[list[Value], Pullback]]


class WithRules(Call):
    """The rules know the operands by position, so it is never pruned, and a batch runs it member by member."""

    name = "with_rules"

    def evaluate(self, *args: Any, graphs: tuple[Graph], **rules: Any) -> list[Any]:
        return super().evaluate(*args, graphs=graphs)

    def infer(self, *types: ArrayType, graphs: tuple[Graph], **rules: Any) -> list[ArrayType]:
        return super().infer(*types, graphs=graphs)

    def flows(self, flags: Flags, derivative: bool, graphs: tuple[Graph], **rules: Any) -> list[bool]:
        return flows(graphs[0], flags, True) if derivative else [True] * len(graphs[0].outputs)

    def prune(self, node: Node, used: Flags) -> Node:
        return node

    def batch(self, args: Values, batched: Flags, graphs: tuple[Graph], **rules: Any) -> Any:
        return NotImplemented

    def jvp(self, args: Values, tangents: Tangents, graphs: tuple[Graph], **rules: Any) -> Any:
        return rules["jvp"](graphs[0], args, tangents)

    def vjp(self, args: Values, active: Flags, graphs: tuple[Graph], **rules: Any) -> Any:
        outs, pullback = rules["vjp"](graphs[0], args, active)

        def accumulate(cotangents: Cotangents, sums: Cotangents) -> list[Value | None]:
            parts = zip(sums, pullback(cotangents), active, strict=True)
            return [add_values(total, part) if flag else None for total, part, flag in parts]

        return outs, accumulate, flows(graphs[0], active, True)


_with_rules = WithRules()


def with_rules(
    closure: Closure, args: Values, vjp: VjpRule, jvp: JvpRule = jvp_flat, extra: Sequence[Value] = ()
) -> list[Value]:
    """``closure(*args)``. The rules get the operands ``(*extra, *captured, *args)``."""
    graph = closure.graph
    graph = Graph([*(Var(type_of(value)) for value in extra), *graph.inputs], graph.nodes, graph.outputs)
    return _with_rules(*extra, *closure.captured, *args, graphs=(graph,), vjp=vjp, jvp=jvp)
