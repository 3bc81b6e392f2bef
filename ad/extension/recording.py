"""Queries about the running trace, recorded functions with explicit captures, and hand-written pullbacks."""

from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import numpy as np

from flatgrad.ad.compiler.graph import unrolling
from flatgrad.ad.core import Tracer, concrete, is_concrete, or_zeros, state, tree
from flatgrad.ad.core.graph import Graph, select, stage, without_effects
from flatgrad.ad.core.tape import vjp_flat
from flatgrad.ad.core.types import Array, Cotangents, Flags, Values, VjpResults
from flatgrad.ad.extension.rules import CallRules, with_rules
from flatgrad.ad.numpy import extents
from flatgrad.ad.numpy.boundary import Flat, to_public, to_value
from flatgrad.ad.numpy.functions.creation import asarray
from flatgrad.ad.numpy.handle import TracedArray, unwrap, wrap
from flatgrad.ad.primitives import sorting
from flatgrad.ad.primitives.elementwise import scale

Operands = TypeVar("Operands")
Result = TypeVar("Result")


def is_tracing() -> bool:
    """Whether any transform is running."""
    return bool(state.traces)


def is_worth_unrolling(f: Callable[[], Array], iterations: int, size: int) -> bool:
    """Whether a graph is being recorded and unrolling this loop would pay. Each iteration calls ``f`` and fills a row
    of ``size`` elements."""
    if state.stage is None:
        return False
    return unrolling.pays(lambda: stage(lambda: [to_value(f())], []).graph, iterations, size)


def is_known(x: Array) -> bool:
    """Whether ``x`` is concrete and no graph is being recorded, so that Python may branch on it."""
    return state.stage is None and is_concrete(to_value(x))


def is_constant(x: Array) -> bool:
    """Whether ``x`` depends on nothing traced, so that no derivative can ever reach it."""
    return not isinstance(to_value(x), Tracer)


def known_numbers(x: Array) -> np.ndarray | None:
    """``x`` as a NumPy array, or None if it is abstract or on a GPU."""
    value = to_value(x)
    numbers = concrete(value) if is_concrete(value) else None
    return numbers if isinstance(numbers, np.ndarray) else None


def selected(array: Array, index: Array | slice | tuple[slice, ...]) -> Array:
    """``array[index]`` as in the user's code: a traced mask or slice gives a result of dynamic length."""
    if not extents.is_run_time(index):
        return array[index]
    return cast(Array, extents.subscript(cast(TracedArray, asarray(array)), index))


def seamless(x: Array) -> Array:
    """``x``, marked for the jump search: the caller's result is continuous across a search or a comparison of it."""
    return to_public(sorting.seamless(to_value(x)))


def strong_product(a: Array, b: Array) -> Array:
    """``a * b``, which stays zero when a factor is zero, even against NaN or infinity."""
    return to_public(scale(to_value(a), to_value(b)))


class Recorded:
    """A recorded function from arrays like ``examples`` to one array. ``closed`` holds the arrays that it captures."""

    def __init__(self, f: Callable[..., Array], *examples: Array) -> None:
        graph, captured = stage(lambda *args: [to_value(f(*map(to_public, args)))], Flat(examples).types, "ode.solve")
        self._graph = without_effects(graph)
        self.closed: list[Array] = wrap(captured)

    def pull(self, closed: Sequence[Array], args: Sequence[Array], wanted: Flags, g: Array) -> list[Array]:
        """The cotangents of those of ``(*closed, *args)`` that are ``wanted``, given the cotangent ``g`` of the
        result."""
        values = [to_value(x) for x in (*closed, *args)]
        pulled = vjp_flat(self._graph, values, wanted)[1]([to_value(g)])
        return [to_public(or_zeros(*pair)) for pair in select([*zip(pulled, values, strict=True)], wanted)]


def with_pullback(
    run: Callable[[], Result], operands: Operands, pull: Callable[[Operands, Operands, Result, Result], Operands]
) -> Result:
    """``run()``, whose reverse mode is ``pull(operands, active, result, cotangent)``.

    ``operands`` is a tree of all the arrays that ``pull`` reads or returns a cotangent for. ``active`` is a matching
    tree of flags, and ``pull`` returns a matching tree in which None is zero. Forward mode differentiates ``run``
    itself.
    """
    given, outputs = Flat(operands), []
    count = len(given.values)

    def flat() -> Values:
        outputs.append(Flat(run()))
        return outputs[0].values

    def rule(graph: Graph, args: Values, active: Flags) -> VjpResults:
        outs = graph(*args)

        def pullback(cotangents: Cotangents) -> Cotangents:
            own, flags = given.structure.unflatten(wrap(list(args[:count]))), given.structure.unflatten(active[:count])
            result = outputs[0].structure.unflatten(wrap(outs))
            g = outputs[0].structure.unflatten(wrap(list(map(or_zeros, cotangents, outs))))
            found = tree.leaves(pull(own, flags, result, g), lambda leaf: leaf is None)
            return [*unwrap(found), *[None] * (len(args) - count)]

        return outs, pullback

    values = with_rules(stage(flat, [], "ode.solve"), CallRules(vjp=rule), given.values)
    return outputs[0].rebuild(values)
