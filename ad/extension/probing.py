"""Error control for the derivative of an adaptive computation.

Step control sees only the state, and steps that suit the state can be far too long for a perturbation of it. So before
a ``probed`` computation is differentiated, forward mode carries one extra tangent through it, the *probe*. It starts in
a fixed pseudo-random direction of the inputs that are being differentiated. Step control reads it with
``measure_probe``, and the derivative is then taken of steps that are short enough for it.

The probe is the same for every tangent and cotangent, so derivatives stay linear in those, and both modes agree.
"""

import functools
from collections.abc import Callable
from typing import NoReturn, TypeVar

import numpy as np

from flatgrad.ad.core import is_inexact, or_zeros, state, type_of
from flatgrad.ad.core.dual import Forward, jvp_flat
from flatgrad.ad.core.errors import TraceError
from flatgrad.ad.core.graph import Closure, Graph, Node, stage, within_rule
from flatgrad.ad.core.tape import Tape, vjp_flat
from flatgrad.ad.core.types import Array, Flags, JvpResults, Tangents, Value, Values, VjpResults
from flatgrad.ad.extension.orders import on_derivative
from flatgrad.ad.extension.rules import CallRules, identity, ruled, with_rules
from flatgrad.ad.numpy.boundary import Flat, to_public, to_value
from flatgrad.ad.primitives.elementwise import stop_gradient

T = TypeVar("T")
Refuse = Callable[[str], NoReturn]


def probed(run: Callable[[bool], T], refuse: Refuse, reverse: bool) -> T:
    """``run(True)``, with a probe under forward mode and, if ``reverse`` is true, under reverse mode too.

    If ``run`` cannot be recorded, the result is ``run(False)``, which must not call ``measure_probe`` or
    ``detach_probe``. A derivative that needs the probe then calls ``refuse`` with the reason.
    """
    outputs: list[Flat] = []

    def flat() -> Values:
        outputs.append(Flat(run(True)))
        return outputs[0].values

    try:
        closure = stage(flat, [], "ode.solve")
    except TraceError as error:
        if not all(trace.concrete for trace in state.traces):
            raise
        reason = str(error)
    else:
        vjp = functools.partial(_vjp, refuse) if reverse else vjp_flat
        return outputs[0].rebuild(with_rules(closure, CallRules(vjp, _jvp)))
    result = run(False)
    if any(isinstance(trace, Forward) or (reverse and isinstance(trace, Tape)) for trace in state.traces):
        return on_derivative(result, functools.partial(refuse, reason))
    return result


def measure_probe(measure: Callable[[T, T], Array], x: T) -> Array:
    """The float64 scalar ``measure(x, probe of x)``, or 0 if there is no probe. The result has no derivative.
    ``measure`` must not close over a traced value."""
    given = Flat(x)

    def rule(graph: Graph, args: Values, tangents: Tangents) -> JvpResults:
        dots = list(map(or_zeros, tangents, args))
        return [stop_gradient(to_value(measure(given.rebuild(args), given.rebuild(dots))))], [None]

    nothing = stage(lambda: [np.zeros(())[()]], [])
    return to_public(with_rules(nothing, CallRules(probe=rule), given.values)[0])


def detach_probe(x: T) -> T:
    """``x``, with ``stop_gradient`` on its probe. Applied to loop carries, it avoids differentiating the probe."""
    given = Flat(x)

    def rule(graph: Graph, args: Values, tangents: Tangents) -> JvpResults:
        return args, [None if tangent is None else stop_gradient(tangent) for tangent in tangents]

    return given.rebuild(identity(given.values, CallRules(probe=rule)))


def unprobed(x: T) -> T:
    """``x``, with a probe of zero."""
    given = Flat(x)
    return given.rebuild(identity(given.values, CallRules(probe=lambda _, args, __: (args, [None] * len(args)))))


def direction(x: Value, seed: int) -> Value:
    """A pseudo-random tangent for ``x``, in which each element has a size of about ``max(abs(x), 1)``."""
    generator = np.random.default_rng(seed)

    def draw() -> Array:
        return generator.uniform(0.5, 1.5, x.shape) * generator.choice([-1, 1], x.shape)

    weights = np.asarray(draw() + 1j * draw() if x.dtype.kind == "c" else draw(), x.dtype)[()]
    size = np.abs(stop_gradient(x))
    return weights * np.where((size > 1) & (size < np.inf), size, 1)


def _with_other_rules(graph: Graph, change: Callable[[CallRules], CallRules]) -> Graph:
    def changed(node: Node) -> Node:
        if not node.graphs:
            return node
        params = {**node.params, "graphs": tuple(_with_other_rules(inner, change) for inner in node.graphs)}
        if node.primitive is ruled:
            params["rules"] = change(params["rules"])
        return node._replace(params=params)

    if not any(node.graphs for node in graph.nodes):
        return graph
    return Graph(graph.inputs, list(map(changed, graph.nodes)), graph.outputs)


def _with_probe_rules(graph: Graph) -> Graph:
    """The graph with each ``probe`` rule installed as the ``jvp`` rule, so that forward mode computes the probe."""
    return _with_other_rules(graph, lambda rules: CallRules(jvp=rules.probe) if rules.probe else rules)


def without_probes(function: Closure) -> Closure:
    """The function with probing off. Its derivative uses the same steps as its value, without error control."""
    graph = _with_other_rules(function.graph, lambda rules: CallRules() if rules.jvp is _jvp else rules)
    return Closure(graph, function.captured)


def _with_probe(graph: Graph, args: Values, active: Flags) -> Closure:
    def run(*values: Value) -> Values:
        moving = [flag and is_inexact(x.dtype) for x, flag in zip(values, active, strict=True)]
        probe = [direction(x, seed) if moving[seed] else None for seed, x in enumerate(values)]
        return jvp_flat(_with_probe_rules(graph), values, probe)[0]

    return stage(run, [type_of(x) for x in args])


def _jvp(graph: Graph, args: Values, tangents: Tangents) -> JvpResults:
    return jvp_flat(_with_probe(graph, args, [tangent is not None for tangent in tangents]), args, tangents)


def _vjp(refuse: Refuse, graph: Graph, args: Values, active: Flags) -> VjpResults:
    try:
        refined = _with_probe(within_rule(graph), args, active)
    except TraceError:
        refuse("it calls a rule that cannot be traced, and so works only in reverse mode")
    return vjp_flat(refined, args, active)
