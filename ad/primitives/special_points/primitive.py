"""The limit of a derivative as a primitive. It is evaluated on the host, by a program that is compiled on first use."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from flatgrad.ad.core import ArrayType, Primitive, is_inexact, or_zeros, type_of, untraced
from flatgrad.ad.core.dual import jvp_flat
from flatgrad.ad.core.graph import Closure, Graph, select, spread, stage, within_rule
from flatgrad.ad.core.tape import vjp_flat
from flatgrad.ad.core.types import Cotangents, Flags, JvpResults, Tangents, Value, Values, VjpResults
from flatgrad.ad.primitives.elementwise import converted, stop_gradient
from flatgrad.ad.primitives.special_points.limits import Derivative, limit_at


@dataclasses.dataclass(frozen=True, eq=False)
class Nearby:
    """The graph that evaluates a derivative at a nearby point.

    Its inputs are the point, in double precision, and then other operands. Its outputs are the ``values`` and then the
    ``parts`` of a Derivative.
    """

    graph: Graph
    inputs: int  # how many of the graph's inputs are the point
    where: str
    compile: Callable[[Graph], Callable[..., Values]]

    @functools.cached_property
    def run(self) -> Callable[..., Values]:
        return self.compile(self.graph)

    def derived(self, f: Callable[..., Values], args: Values, more: Values) -> list[Value]:
        """The limit of ``f(graph, operands, more)``, a derivative of the graph's parts."""
        count, n = len(self.graph.outputs) // 2, len(args)

        def flat(*own: Value) -> list[Value]:
            parts = f(lambda *a: within_rule(self.graph)(*a)[count:], own[:n], own[n:])
            return [*[np.float64(0)] * len(parts), *parts]  # type: ignore[list-item]

        return limit.of(stage(flat, [*map(type_of, self.graph.inputs), *map(type_of, more)]), self, [*args, *more])


class Limit(Primitive):
    """``limit_at`` as a primitive.

    Its operands are those of the Nearby graph, optionally followed by the chain rule's derivative.
    """

    name = "the limit of a derivative"
    multiple = always_staged = True

    def of(self, closure: Closure, like: Nearby, args: Values, usual: Values = ()) -> list[Value]:
        """Apply the primitive to ``closure``, whose arguments are ``args`` with the point first."""
        graph, count = closure.graph, len(closure.captured)
        graph = Graph([*graph.inputs[count:], *graph.inputs[:count]], graph.nodes, graph.outputs)
        nearby = dataclasses.replace(like, graph=graph)
        return self(*args, *closure.captured, *map(stop_gradient, usual), nearby=nearby)

    def evaluate(self, *args: np.ndarray, nearby: Nearby) -> list[Value]:
        n, end = nearby.inputs, len(nearby.graph.inputs)

        def split(outs: Values) -> Derivative:
            outs = [np.asarray(x)[()] for x in outs]
            return Derivative(outs[: len(outs) // 2], outs[len(outs) // 2 :])

        def derive(point: Values) -> Derivative:
            return split(nearby.run(*point, *args[n:end]))

        with untraced():
            parts = limit_at(derive, args[:n], split(args[end:]) if args[end:] else derive(args[:n]), nearby.where)
        return [converted(x, t.dtype) for x, t in zip(parts, self.infer(nearby=nearby), strict=True)]

    def infer(self, *types: ArrayType, nearby: Nearby) -> list[ArrayType]:
        return list(map(type_of, nearby.graph.outputs[len(nearby.graph.outputs) // 2 :]))

    def jvp(self, args: Values, tangents: Tangents, nearby: Nearby) -> JvpResults:
        own = args[: len(nearby.graph.inputs)]
        moving = [t is not None for t in tangents[: len(own)]]

        def push(f: Callable[..., Values], operands: Values, dots: Values) -> list[Value]:
            outs, pushed = jvp_flat(f, operands, spread(dots, moving))
            return list(map(or_zeros, pushed, outs))

        return self(*args, nearby=nearby), nearby.derived(push, own, select(tangents[: len(own)], moving))  # type: ignore[arg-type]

    def vjp(self, args: Values, active: Flags, nearby: Nearby) -> VjpResults:
        own, outs = args[: len(nearby.graph.inputs)], self(*args, nearby=nearby)
        moving = [flag and is_inexact(x.dtype) for x, flag in zip(own, active, strict=False)]

        def pull(f: Callable[..., Values], operands: Values, g: Values) -> list[Value]:
            return list(map(or_zeros, select(vjp_flat(f, operands, moving)[1](g), moving), select(operands, moving)))

        def pullback(cotangents: Cotangents) -> Sequence[Value | None]:
            pulled = nearby.derived(pull, own, list(map(or_zeros, cotangents, outs)))
            return [*spread(pulled, moving), *[None] * (len(args) - len(own))]

        return outs, pullback


limit = Limit()
