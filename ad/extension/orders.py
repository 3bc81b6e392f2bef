"""Computations that depend on whether they are differentiated, and to which order."""

import functools
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

from flatgrad.ad.core import or_zeros, state, type_of
from flatgrad.ad.core.dual import jvp_flat
from flatgrad.ad.core.errors import TraceError
from flatgrad.ad.core.graph import Closure, Graph, flows, select, spread, stage, within_rule
from flatgrad.ad.core.history import Differentiating, count_decisions
from flatgrad.ad.core.tape import vjp_flat
from flatgrad.ad.core.types import Cotangents, Flags, FlatFunction, JvpResults, Tangents, Value, Values, VjpResults
from flatgrad.ad.extension.rules import CallRules, identity, ruled
from flatgrad.ad.numpy.boundary import Flat
from flatgrad.ad.primitives.control.batching import batch_flat
from flatgrad.ad.primitives.elementwise import stop_gradient

T = TypeVar("T")
_Reach = Callable[[Flags], list[bool]]
_Derivative = Callable[..., Tangents]


def on_derivative(x: T, act: Callable[[], None]) -> T:
    """Return ``x``, and call ``act``, which may raise, whenever ``x`` is about to be differentiated."""
    if not state.traces:
        return x
    given = Flat(x)
    return given.rebuild(observed(given.values, lambda *_: act()))


def observed(values: Values, act: Callable[[Values, Flags], None], reach: _Reach | None = None) -> list[Value]:
    """The identity on ``values``. Before they are differentiated, it calls ``act(values, active flags)``."""

    def vjp(graph: Graph, args: Values, active: Flags) -> VjpResults:
        act(args, active)
        return args, list

    def jvp(graph: Graph, args: Values, tangents: Tangents) -> JvpResults:
        act(args, [tangent is not None for tangent in tangents])
        return args, tangents

    return identity(values, CallRules(vjp, jvp, reach=reach))


def without_decisions(f: Callable[..., T], refuse: Callable[[], NoReturn]) -> Callable[..., T]:
    """Wrap ``f`` so that it calls ``refuse`` if it has compared or rounded a differentiated value, or used it in
    another operation that has no derivative."""

    def checked(*args: object) -> T:
        before, result = count_decisions(), f(*args)
        return result if count_decisions() == before else refuse()

    return checked


def by_order(runs: Sequence[Callable[[], T]]) -> T:
    """``runs[0]()``, whose first derivative is that of ``runs[1]()``, and all higher ones those of ``runs[2]()``.

    The three give the same result within their accuracy, and may be the same object. The later ones cost more, so they
    run only when needed. Outside a graph the order is the number of running derivative transforms. A graph may be
    differentiated later, so it records all three.
    """
    begun = min(sum(isinstance(trace, Differentiating) for trace in state.traces), len(runs) - 1)
    runs = [runs[max(order, begun)] for order in range(len(runs))]
    if state.stage is None or runs[0] is runs[-1]:
        return runs[0]()
    results: list[Flat] = []

    def flat(run: Callable[[], T]) -> Values:
        results.append(Flat(run()))
        return results[-1].values

    closures: dict[object, Closure | TraceError] = {}
    for run in dict.fromkeys(runs):
        try:
            closures[run] = stage(functools.partial(flat, run), [], "ode.solve")
        except TraceError as error:
            if not closures:
                raise
            closures[run] = error
    recorded = [closure for closure in closures.values() if isinstance(closure, Closure)]
    operands = {id(value): value for closure in recorded for value in closure.captured}
    graphs = {run: _on_all_operands(closure, list(operands)) for run, closure in closures.items()}

    def reach(flags: Flags) -> list[bool]:
        given = dict(zip(operands, flags, strict=True))
        return flows(recorded[-1].graph, [given[id(value)] for value in recorded[-1].captured], True)

    return results[0].rebuild(_bind([graphs[run] for run in runs], list(operands.values()), reach))


def _on_all_operands(closure: Closure | TraceError, operands: Sequence[int]) -> FlatFunction:
    """The closure as a function of all the operands. A recording error is raised only when that function is called."""

    def run(*args: Value) -> Values:
        if isinstance(closure, TraceError):
            raise closure
        given = dict(zip(operands, args, strict=True))
        return closure.graph(*(given[id(value)] for value in closure.captured))

    return run


def _bind(functions: Sequence[FlatFunction], args: Values, reach: _Reach) -> list[Value]:
    """Call ``functions[0]``, with rules that take the derivative of order k from ``functions[k]``."""
    if len(functions) == 1:
        return list(functions[0](*args))
    graph, constants = stage(functions[0], [type_of(x) for x in args])
    skip = len(constants)
    finer = [functools.partial(lambda f, *own: f(*own[skip:]), f) for f in functions[1:]]

    def reach_past(flags: Flags) -> list[bool]:
        return reach(flags[skip:])

    def batch(_: Graph, own: Values, batched: Flags) -> list[Value]:
        each: list[FlatFunction] = [lambda *a, f=f: batch_flat(f, a, batched)[0] for f in (graph, *finer)]
        return _bind(each, own, reach_past)

    rules = CallRules(functools.partial(_vjp, finer), functools.partial(_jvp, finer), reach=reach_past, batch=batch)
    return ruled(*constants, *args, graphs=(graph,), rules=rules)


def _refined(found: Tangents, finer: Sequence[_Derivative], args: Values) -> list[Value | None]:
    """The derivative ``found``, with rules that take its own derivatives from ``finer``, called on ``args``."""
    present = [x is not None for x in found]
    values = [stop_gradient(x) for x in found if x is not None]
    if not finer or not values:
        return list(found)
    count = len(values)

    def filled(f: _Derivative, *own: Value) -> Values:
        return list(map(or_zeros, select(f(*own[count:]), present), own[:count]))

    functions: list[FlatFunction] = [lambda *own: own[:count], *(functools.partial(filled, f) for f in finer)]
    return spread(_bind(functions, [*values, *args], lambda flags: [any(flags)] * count), present)


def _jvp(functions: Sequence[FlatFunction], _: Graph, args: Values, tangents: Tangents) -> JvpResults:
    active, n = [tangent is not None for tangent in tangents], len(args)
    outs, dots = jvp_flat(functions[0], args, tangents)
    finer = [lambda *own, f=f: jvp_flat(f, own[:n], spread(own[n:], active))[1] for f in functions[1:]]
    return outs, _refined(dots, finer, [*args, *(x for x in tangents if x is not None)])


def _vjp(functions: Sequence[FlatFunction], _: Graph, args: Values, active: Flags) -> VjpResults:
    (outs, pull), n = vjp_flat(functions[0], args, active), len(args)

    def pullback(cotangents: Cotangents) -> Cotangents:
        seeded = [g is not None for g in cotangents]

        def again(f: FlatFunction, *own: Value) -> Cotangents:
            graph, constants = stage(f, [type_of(x) for x in args])
            found = vjp_flat(functools.partial(within_rule(graph), *constants), own[:n], active)[1]
            return found(spread(own[n:], seeded))

        finer = [functools.partial(again, f) for f in functions[1:]]
        return _refined(pull(cotangents), finer, [*args, *(g for g in cotangents if g is not None)])

    return outs, pullback
