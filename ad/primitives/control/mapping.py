"""The map primitive: ``map(*constants, *stacks)`` runs its graph on each element of the stacks, independently.

vmap makes one wherever control flow differs between batch elements. Compiled, it runs on threads and in SIMD lanes.
"""

import numpy as np

from flatgrad.ad.core import ArrayType, Primitive, or_zeros, state, zeros
from flatgrad.ad.core.dual import jvp_flat
from flatgrad.ad.core.graph import Graph, HigherOrder, Node, Repeated, flows, hoist, prune, select, spread, with_inputs
from flatgrad.ad.core.shapes import batch_size, sum_to
from flatgrad.ad.core.types import (
    Cotangents,
    Flags,
    FlatFunction,
    JvpResults,
    NestedVjpResults,
    Params,
    Tangents,
    Value,
    Values,
)
from flatgrad.ad.primitives.control.pullback import Pullback


def run_map(f: FlatFunction, stacks: Values, size: int) -> list[Value]:
    closure = Repeated(size).record(f, [ArrayType(stack.shape[1:], stack.dtype) for stack in stacks])
    graph, constants = hoist(closure, lambda primitive: primitive.total)
    return mapped(*constants, *stacks, graphs=(graph,), constants=len(constants), size=size)


def map_primitive(primitive: Primitive, args: Values, batched: Flags, params: Params) -> Value | list[Value]:
    """Batch a primitive that has no rule for these operands."""

    def batch_element(*own: Value) -> Values:
        operands = [a if m is None else m for a, m in zip(args, spread(own, batched), strict=True)]
        result = primitive(*operands, **params)
        return result if primitive.multiple else [result]

    results = run_map(batch_element, select(args, batched), batch_size(args, batched))
    return results if primitive.multiple else results[0]


class Map(HigherOrder):
    name = "map"

    def evaluate(self, *args: np.ndarray, graphs: tuple[Graph], constants: int, size: int) -> list[Value]:
        outer, rows = state.batch_index, []
        try:
            for i in range(size):
                state.batch_index = (*outer, i)
                rows.append(graphs[0](*args[:constants], *[stack[i] for stack in args[constants:]]))
        finally:
            state.batch_index = outer
        if not rows:
            return [zeros(t) for t in self.infer(graphs=graphs, size=size)]
        return [np.stack(column) for column in zip(*rows, strict=True)]

    def infer(self, *types: ArrayType, graphs: tuple[Graph], size: int, **_: object) -> list[ArrayType]:
        return [ArrayType((size, *out.shape), out.dtype) for out in graphs[0].outputs]

    def flows(self, flags: Flags, derivative: bool, graphs: tuple[Graph], **_: object) -> list[bool]:
        return flows(graphs[0], flags, True) if derivative else [True] * len(graphs[0].outputs)

    def prune(self, node: Node, used: Flags) -> Node:
        graph, read = prune(node.graphs[0], used)
        params = {
            **node.params,
            "graphs": (with_inputs(graph, read),),
            "constants": sum(read[: node.params["constants"]]),
        }
        return Node(self, select(node.inputs, read), params, select(node.outputs, used))

    def jvp(self, args: Values, tangents: Tangents, graphs: tuple[Graph], constants: int, size: int) -> JvpResults:
        active = [t is not None for t in tangents]
        moving, n = flows(graphs[0], active, True), len(args) - constants

        def batch_element(*own: Value) -> list[Value]:
            dots = [*tangents[:constants], *spread(own[n:], active[constants:])]
            outs, dots = jvp_flat(graphs[0], [*args[:constants], *own[:n]], dots)
            return [*outs, *map(or_zeros, select(dots, moving), select(outs, moving))]

        results = run_map(batch_element, [*args[constants:], *(t for t in tangents[constants:] if t is not None)], size)
        return results[: len(moving)], spread(results[len(moving) :], moving)

    def vjp(self, args: Values, active: Flags, graphs: tuple[Graph], constants: int, size: int) -> NestedVjpResults:
        moving, stacks, pullbacks = flows(graphs[0], active, True), args[constants:], []

        def forward(*own: Value) -> list[Value]:
            pullbacks.append(Pullback(graphs[0], [*args[:constants], *own], active, moving, [False] * len(args), own))
            return pullbacks[0].outputs + pullbacks[0].saved

        results = run_map(forward, stacks, size)
        outs, saved = results[: len(moving)], results[len(moving) :]

        def pullback(cotangents: Cotangents) -> list[Value | None]:
            a, b = len(saved), len(saved) + len(stacks)
            g = map(or_zeros, select(cotangents, moving), select(outs, moving))
            pulled = run_map(lambda *own: pullbacks[0](own[:a], own[b:], given=own[a:b]), [*saved, *stacks, *g], size)
            return spread(
                [sum_to(part, arg.shape) for part, arg in zip(pulled, select(args, active), strict=True)], active
            )

        return outs, pullback, moving


mapped = Map()
