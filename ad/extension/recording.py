"""Functions whose closed-over arrays are in the open, and pullbacks that are written by hand."""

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
from flatgrad.ad.numpy.boundary import Flat, to_user, to_value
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
    """Whether a graph is being recorded in which a loop is better written out. Each of its iterations calls ``f``,
    and fills a row of this size."""
    if state.stage is None:
        return False
    return unrolling.pays(lambda: stage(lambda: [to_value(f())], []).graph, iterations, size)


def is_known(x: Array) -> bool:
    """Whether Python may branch on ``x``, and what it does then happens at once instead of being recorded."""
    return state.stage is None and is_concrete(to_value(x))


def is_constant(x: Array) -> bool:
    """Whether ``x`` depends on nothing traced, so that no derivative can ever reach it."""
    return not isinstance(to_value(x), Tracer)


def known_numbers(x: Array) -> np.ndarray | None:
    """The numbers in ``x``, unless they exist only when a recording runs, or on a GPU."""
    value = to_value(x)
    numbers = concrete(value) if is_concrete(value) else None
    return numbers if isinstance(numbers, np.ndarray) else None


def selected(array: Array, index: Array | slice | tuple[slice, ...]) -> Array:
    """``array[index]`` as the user's own code would get it: a traced mask or slice gives a run-time length."""
    if not extents.is_run_time(index):
        return array[index]
    return cast(Array, extents.subscript(cast(TracedArray, asarray(array)), index))


def seamless(x: Array) -> Array:
    """``x``, for a search or a comparison across which the caller's result is continuous."""
    return to_user(sorting.seamless(to_value(x)))


def strong_product(a: Array, b: Array) -> Array:
    """``a * b``, which stays zero when a factor is zero, even against NaN or infinity."""
    return to_user(scale(to_value(a), to_value(b)))


class Recorded:
    """A function from arrays like ``examples`` to one array. ``closed`` holds the other arrays that it reads."""

    def __init__(self, f: Callable[..., Array], *examples: Array) -> None:
        graph, captured = stage(lambda *args: [to_value(f(*map(to_user, args)))], Flat(examples).types, "ode.solve")
        self._graph = without_effects(graph)
        self.closed: list[Array] = wrap(captured)

    def pull(self, closed: Sequence[Array], args: Sequence[Array], wanted: Flags, g: Array) -> list[Array]:
        """The cotangents of the wanted ones among ``(*closed, *args)``, given that of the result."""
        values = [to_value(x) for x in (*closed, *args)]
        pulled = vjp_flat(self._graph, values, wanted)[1]([to_value(g)])
        return [to_user(or_zeros(*pair)) for pair in select([*zip(pulled, values, strict=True)], wanted)]


def with_pullback(
    run: Callable[[], Result], operands: Operands, pull: Callable[[Operands, Operands, Result, Result], Operands]
) -> Result:
    """``run()``, whose reverse mode is ``pull(operands, active, result, cotangent)``.

    ``operands`` is a tree of all the arrays that ``pull`` reads or gives a cotangent to. ``active`` is a like tree of
    flags, and ``pull`` gives a like tree in which None is zero. Forward mode differentiates ``run`` itself.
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
