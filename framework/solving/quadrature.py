"""Adaptive quadrature over (0, 1). A derivative is another adaptive integral, with its own error control.

Differentiating under the integral sign fails only at a jump that moves with the parameters, which raises an error.
"""

from typing import NamedTuple

import numpy as np

from flatgrad.ad.core import ArrayType, or_zeros, type_of
from flatgrad.ad.core.dual import jvp_flat
from flatgrad.ad.core.errors import TraceError
from flatgrad.ad.core.graph import (
    Closure,
    Graph,
    HigherOrder,
    Node,
    flows,
    select,
    spread,
    stage,
    variables,
    with_conditions_outside,
)
from flatgrad.ad.core.tape import vjp_flat
from flatgrad.ad.core.types import Cotangents, Flags, JvpResults, NestedVjpResults, Tangents, Value, Values
from flatgrad.ad.primitives.control.batching import batch_flat
from flatgrad.ad.primitives.control.implicit import ConvergenceError, frozen
from flatgrad.ad.primitives.effects import in_batch, require
from flatgrad.ad.primitives.elementwise import stop_gradient
from flatgrad.ad.primitives.indexing import gather, scatter
from flatgrad.solving.linear import quiet
from flatgrad.solving.vectors import count, iterate, joined, largest, parted

POINT = ArrayType((), np.dtype(np.float64))
_EPSILON = float(np.finfo(float).eps)


def _rules() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The nodes on (0, 1) of two Gauss rules, the weights of the finer one, and those of their difference."""
    (x, w), (rough_x, rough_w) = np.polynomial.legendre.leggauss(15), np.polynomial.legendre.leggauss(9)
    return (np.append(x, rough_x) + 1) / 2, np.append(w, 0 * rough_w) / 2, np.append(w, -rough_w) / 2


class Accuracy(NamedTuple):
    """The settings of an integral. A derivative has no known scale, so its ``atol`` is None, and its error is measured
    against the integral of the absolute value of its integrand."""

    rtol: float
    atol: float | None
    intervals: int
    line: str


class _Subdivision(NamedTuple):
    used: Value
    ends: Value  # of each interval
    parts: Value  # on each: the integral, its error, and the integral of the absolute value
    worst: Value
    converged: Value


def _adaptive(f: Closure, floor: Value, accuracy: Accuracy) -> tuple[Value, Value, Value, Value]:
    """Integrate a vector by bisecting the worst interval. Returns the integral, its error, the integral of the absolute
    value, and whether the tolerance was met."""
    nodes, weights, differences = _rules()

    def on_halves(ends: Value) -> Value:
        widths = ends[:, 1:] - ends[:, :1]
        (values,), _ = batch_flat(f, [(ends[:, :1] + widths * nodes).reshape(-1)], [True])
        values = values.reshape(2, len(nodes), -1)
        sums = [
            np.sum(w[:, None] * v, 1) for w, v in [(weights, values), (differences, values), (weights, abs(values))]
        ]
        return widths[:, None] * np.stack([sums[0], abs(sums[1]), sums[2]], 1)

    def split(s: _Subdivision) -> tuple[Value, _Subdivision]:
        start, stop = gather(s.ends, s.worst, axes=(0,))
        halves = np.stack([start, (start + stop) / 2, (start + stop) / 2, stop]).reshape(2, 2)
        places = np.stack([s.worst, s.used])
        ends = scatter(s.ends, halves, places, axes=(0,), add=False)
        parts = scatter(s.parts, on_halves(halves), places, axes=(0,), add=False)
        total, error, size = np.sum(parts, 0)
        if accuracy.atol is None:
            allowed = accuracy.rtol * (size + 1e-4 * largest(size)) + floor
        else:
            allowed = np.maximum(accuracy.atol, accuracy.rtol * abs(total))
        allowed = allowed + 50 * _EPSILON * size + np.finfo(float).tiny
        worst, converged = np.argmax(np.max(parts[:, 1] / allowed, 1), 0), np.all(error <= allowed, 0)
        go = ~converged & np.isfinite(largest(size)) & (s.used + 1 < accuracy.intervals)
        return go, _Subdivision(s.used + 1, ends, parts, worst, converged & np.isfinite(largest(size)))

    ends = np.zeros((accuracy.intervals, 2))
    ends[0, 1] = 1
    parts = np.zeros((accuracy.intervals, 3, *f.graph.outputs[0].shape))
    with np.errstate(all="ignore"):
        end = iterate(split, _Subdivision(count(1), ends, parts, count(0), np.array(False)[()]))
        total, error, size = np.sum(end.parts, 0)
    return total, error, size, end.converged


def _converged(f: Closure, floor: Value, accuracy: Accuracy) -> list[Value]:
    total, error, _, converged = _adaptive(f, floor, accuracy)
    what = "the integral" if accuracy.atol is not None else "the derivative of the integral"

    def failure(batch_index: tuple[int, ...], size: float) -> Exception:
        return ConvergenceError(
            f"{accuracy.line}: {what} did not converge{in_batch(batch_index)}; its error is {size:.3g}. It may "
            "diverge, or need a higher limit or points at its singularities. A singularity at a differentiated limit "
            "needs forward mode"
        )

    require(converged, failure, largest(error))
    return [total, error]


def _has_moving_switch(graph: Graph, active: Flags) -> bool:
    """Whether a discrete operation may depend both on an active parameter and on the variable of integration."""
    moved, along = set(select(graph.inputs[:-1], active)), {graph.inputs[-1]}
    for node in graph.nodes:
        reached = [group for group in (moved, along) if not group.isdisjoint(variables(node.inputs))]
        inside = [node, *(inner for nested in node.graphs for inner in nested.walk())]
        if len(reached) == 2 and any(map(_is_discrete, inside)):
            return True
        for group in reached:
            group.update(node.outputs)
    return False


def _is_discrete(node: Node) -> bool:
    name = node.primitive.name
    if node.primitive.effect or name in ("lu", "stop_gradient", "equal", "not_equal", "isnan", "isinf", "isfinite"):
        return False
    to_integer = name == "cast" and node.outputs[0].dtype.kind in "iu"
    return not node.primitive.differentiable or to_integer or name in ("remainder", "fmod", "copysign", "arctan2")


def _require_no_jump(f: Closure, accuracy: Accuracy) -> None:
    """Raise if ``f`` jumps. Times a weight that is zero at both ends, its derivative integrates to zero unless it
    does."""

    def weighted(t: Value) -> list[Value]:
        return [f(t)[0] * ((t * (1 - t)) ** 2 * np.exp(t))]

    slope = stage(
        lambda t: [or_zeros(jvp_flat(weighted, [t], [POINT.dtype.type(1)])[1][0], f.graph.outputs[0])], [POINT]
    )
    total, _, size, converged = _adaptive(slope, POINT.dtype.type(0), accuracy._replace(rtol=1e-9, atol=None))

    def error(batch_index: tuple[int, ...]) -> Exception:
        return TraceError(
            f"{accuracy.line} differentiates an integrand with a jump, which the parameters or the limits may move"
            f"{in_batch(batch_index)}. Give the position of each jump in points, or split the integral there"
        )

    require(converged & np.all(abs(total) <= 1e-6 * (size + 1e-4 * largest(size))), error)


class Integral(HigherOrder):
    """The primitive ``(floor, *parameters) -> (integral, error)``. Its graph runs the quadrature, and its derivative
    rules use ``integrand``. ``floor`` is an absolute error that a derivative may always have."""

    name = "integral"

    def bind(self, f: Closure, floor: Value, accuracy: Accuracy) -> list[Value]:
        f = with_conditions_outside(f)
        types = [POINT, *map(type_of, f.captured)]
        graph, tables = stage(lambda least, *own: _converged(Closure(f.graph, list(own)), least, accuracy), types)
        integrand = Graph([*graph.inputs[: len(tables) + 1], *f.graph.inputs], f.graph.nodes, f.graph.outputs)
        return self(*tables, floor, *f.captured, graphs=(graph,), integrand=integrand, accuracy=accuracy)

    def evaluate(self, *args: np.ndarray, graphs: tuple[Graph], **_: object) -> list[Value]:
        with np.errstate(all="ignore"):
            return graphs[0](*args)

    def infer(self, *types: ArrayType, graphs: tuple[Graph], **_: object) -> list[ArrayType]:
        return [type_of(out) for out in graphs[0].outputs]

    def flows(self, flags: Flags, derivative: bool, integrand: Graph, **_: object) -> list[bool]:
        return [flows(integrand, [*flags, False], True)[0], False] if derivative else [any(flags)] * 2

    def prune(self, node: Node, used: Flags) -> Node:
        return node

    def _derivative(self, f: Closure, active: Flags, slope: Closure, noise: Value, accuracy: Accuracy) -> Value:
        if _has_moving_switch(f.graph, active):
            _require_no_jump(frozen(f), accuracy)
        return self.bind(slope, 1e3 * _EPSILON * stop_gradient(noise), accuracy._replace(atol=None))[0]

    def jvp(
        self, args: Values, tangents: Tangents, graphs: tuple[Graph], integrand: Graph, accuracy: Accuracy
    ) -> JvpResults:
        results = self(*args, graphs=graphs, integrand=integrand, accuracy=accuracy)
        f, active = quiet(Closure(integrand, list(args))), [t is not None for t in tangents]
        slope = stage(lambda t: [or_zeros(jvp_flat(f.graph, [*args, t], [*tangents, None])[1][0], results[0])], [POINT])
        direction = joined([stop_gradient(t) for t in tangents if t is not None], POINT.dtype)
        noise = largest(stop_gradient(results[0])) * largest(direction)
        return results, [self._derivative(f, active, slope, noise, accuracy), None]

    def vjp(
        self, args: Values, active: Flags, graphs: tuple[Graph], integrand: Graph, accuracy: Accuracy
    ) -> NestedVjpResults:
        results = self(*args, graphs=graphs, integrand=integrand, accuracy=accuracy)
        f, wanted = quiet(Closure(integrand, list(args))), select(args, active)

        def pullback(cotangents: Cotangents) -> Cotangents:
            g = or_zeros(cotangents[0], results[0])

            def slope(t: Value) -> list[Value]:
                parts = vjp_flat(f.graph, [*args, t], [*active, False])[1]([g])
                return [joined(list(map(or_zeros, select(parts[:-1], active), wanted)), POINT.dtype)]

            noise = largest(stop_gradient(results[0])) * largest(stop_gradient(g))
            return spread(parted(self._derivative(f, active, stage(slope, [POINT]), noise, accuracy), wanted), active)

        return results, pullback, [True, False]


integral = Integral()
