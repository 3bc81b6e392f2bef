"""A jitted function called inside an uncompiled transform.

The call is a single primitive. Its jvp, vjp and batched forms are each compiled once, when first needed.
"""

import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np

from flatgrad.ad.compiler.pipeline import Compiled
from flatgrad.ad.core import Tracer, or_zeros, state, type_of
from flatgrad.ad.core.device import Resident
from flatgrad.ad.core.dual import jvp_flat
from flatgrad.ad.core.graph import Closure, Graph, flows, select, spread, stage, within_rule, without_effects
from flatgrad.ad.core.tape import vjp_flat
from flatgrad.ad.core.types import (
    Cotangents,
    Flags,
    FlatFunction,
    JvpResults,
    NestedBatchResults,
    NestedVjpResults,
    Tangents,
    Value,
    Values,
)
from flatgrad.ad.primitives.control.batching import batch_flat
from flatgrad.ad.primitives.control.calls import Call
from flatgrad.ad.primitives.control.loop import loop
from flatgrad.ad.primitives.effects import host_call

_cache = weakref.WeakKeyDictionary[Graph, dict[Hashable, Any]]()  # a cache of what is derived from each graph


def _given(derivatives: Tangents) -> tuple[tuple[bool, ...], list[Value]]:
    return tuple(d is not None for d in derivatives), [d for d in derivatives if d is not None]


def _reached(graph: Graph, flags: Flags, derivative: bool) -> list[bool]:
    cache, key = _cache.setdefault(graph, {}), ("flows", tuple(flags), derivative)
    if key not in cache:
        cache[key] = flows(graph, flags, derivative)
    return cache[key]


class CompiledCall(Call):
    """A call of compiled code. Reverse mode saves only the operands, and the compiled pullback recomputes the rest."""

    name = "jit"
    accumulates = False

    def evaluate(self, *args: np.ndarray, graphs: tuple[Graph]) -> list[Value]:
        (graph,) = graphs
        if state.nans:
            return graph(*args)
        cache = _cache.setdefault(graph, {})
        if "code" not in cache:
            # A copy, or the entry would keep its weak key alive.
            clone = Graph(graph.inputs, graph.nodes, graph.outputs)
            plain = all(isinstance(atom.dtype, np.dtype) for atom in [*graph.inputs, *graph.outputs])
            cache["code"] = Compiled(Closure(clone, []), [False] * len(args), {}) if plain else clone
        return [out if out.shape or type(out) is not np.ndarray else out[()] for out in cache["code"](*args)]

    def _derived(self, graph: Graph, key: Hashable, f: FlatFunction, args: Values) -> list[Value]:
        cache, types = _cache.setdefault(graph, {}), tuple(map(type_of, args))
        closure = cache.get((key, types)) or stage(f, types)
        if not any(isinstance(value, Tracer) for value in closure.captured):
            cache[key, types] = closure
        return self(*closure.captured, *args, graphs=(closure.graph,))

    def jvp(self, args: Values, tangents: Tangents, graphs: tuple[Graph]) -> JvpResults:
        (graph,), (active, given), n = graphs, _given(tangents), len(args)
        moving = _reached(graph, active, True)

        def both(*own: Value) -> list[Value]:
            outs, dots = jvp_flat(graph, own[:n], spread(own[n:], active))
            return [*outs, *map(or_zeros, select(dots, moving), select(outs, moving))]

        results = self._derived(graph, ("jvp", active), both, [*args, *given])
        return results[: len(moving)], spread(results[len(moving) :], moving)

    def vjp(self, args: Values, active: Flags, graphs: tuple[Graph]) -> NestedVjpResults:
        (graph,), n = graphs, len(args)

        def pullback(cotangents: Cotangents) -> Cotangents:
            seeded, given = _given(cotangents)

            def again(*own: Value) -> list[Value]:
                g = vjp_flat(within_rule(without_effects(graph)), own[:n], active)[1](spread(own[n:], seeded))
                return list(map(or_zeros, select(g, active), select(args, active)))

            return spread(self._derived(graph, ("vjp", tuple(active), seeded), again, [*args, *given]), active)

        cache = _cache.setdefault(graph, {})
        if "in rule" not in cache:
            cache["in rule"] = None if (inner := within_rule(graph)) is graph else inner
        return self(*args, graphs=(cache["in rule"] or graph,)), pullback, _reached(graph, active, True)

    def batch(self, args: Values, batched: Flags, graphs: tuple[Graph]) -> NestedBatchResults:
        (graph,) = graphs
        varying = _reached(graph, batched, False)

        def batch_elements(*own: Value) -> list[Value]:
            return batch_flat(graph, own, batched, varying)[0]

        return self._derived(graph, ("batch", tuple(batched)), batch_elements, args), varying


compiled_call = CompiledCall()


def _on_gpu(value: Value) -> bool:
    while isinstance(value, Tracer) and type(value) is not Resident:
        value = getattr(value, "batch_elements", None) if not value.owner.concrete else value.lower()  # type: ignore[assignment]
    return type(value) is Resident


class NestedTrace:
    """A recorded function that is interpreted on its first call and compiled on later ones, or at once if it has a
    loop.

    Without a loop, one that calls back to the host stays interpreted, since the compiled pullback would repeat that
    call.
    """

    def __init__(self, closure: Closure) -> None:
        self.closure = closure
        primitives = {node.primitive for node in closure.graph.walk()}
        self._loops, self._calls_host, self._used = loop in primitives, host_call in primitives, False

    def __call__(self, *values: Value) -> list[Value]:
        (graph, captured), repeated, self._used = self.closure, self._used, True
        if self._loops or (repeated and not self._calls_host and not any(map(_on_gpu, [*captured, *values]))):
            return compiled_call(*captured, *values, graphs=(graph,))
        return self.closure(*values)
