"""A derivative as the limit of those at nearby points.

The point is approached along unrelated directions, with ever shorter steps, and the derivatives on the way are
extrapolated to a step of 0 (Richardson). Long steps come first, because a shortcut usually guards a formula that
cancels near the point. The function's value is extrapolated too, and must arrive at the point's own: otherwise a kink
or a narrow feature lies between, and shorter steps are needed.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad.core import ArrayType, Primitive, concrete, is_inexact, or_zeros, type_of, untraced
from flatgrad.ad.core.dual import jvp_flat
from flatgrad.ad.core.errors import FinalError, TraceError
from flatgrad.ad.core.graph import Closure, Graph, select, spread, stage, within_rule
from flatgrad.ad.core.history import is_differentiated
from flatgrad.ad.core.shapes import broadcasted
from flatgrad.ad.core.tape import vjp_flat
from flatgrad.ad.core.types import Cotangents, Flags, JvpResults, Tangents, Value, Values, VjpResults
from flatgrad.ad.primitives.elementwise import converted, stop_gradient
from flatgrad.ad.primitives.special_points.probe import direction

STEPS = [2.0**-k for k in (*range(4, 12), *range(13, 48, 2))]  # relative to each element of the point
_ORDER = 3  # powers of the step that are removed
_SETTLED = 1e-6  # between two extrapolations, relative to the derivative's size on the way
_EQUAL = 1e-5
_CLEAN = range(8, 13)  # steps that are short enough to show a singularity, and too long for rounding to feign one


class Derivative(NamedTuple):
    """Arrays of derivatives, each with the function's value, which broadcasts to it."""

    values: Values
    parts: Values


def widened(x: Value) -> Value:
    return converted(x, np.result_type(x.dtype, np.float64))


def _joined(arrays: Values, like: Values) -> Value:
    parts = [broadcasted(widened(x), own.shape).reshape(-1) for x, own in zip(arrays, like, strict=True)]
    return np.concatenate(parts)


class _Extrapolation:
    """Neville's scheme on the latest few terms of a sequence. ``change`` is that of the estimate at the last one."""

    def __init__(self) -> None:
        self.row: list[Value] = []
        self.change: Any = np.inf

    def add(self, k: int, term: Value) -> Value:
        row = [term]
        for j, earlier in enumerate(self.row[:_ORDER], 1):
            row.append(row[-1] + (row[-1] - earlier) * (STEPS[k] / (STEPS[k - j] - STEPS[k])))
        self.change = np.abs(concrete(row[-1]) - concrete(self.row[-1])) if len(self.row) > _ORDER else np.inf
        self.row = row
        return row[-1]


class _Approach:
    """The way to the point along one direction. Each element of the derivative gets its own verdict: it ``has_limit``,
    ``is_singular`` if it grows without bound or the function jumps, or ``is_outside`` the function's domain."""

    def __init__(self, at: Callable[[float], tuple[Value, Value]], value: Any, usual: Any, rounding: float) -> None:
        self.limit: Value = np.zeros_like(usual)
        self.size, span, error = np.zeros(usual.shape), np.abs(value), np.full(usual.shape, np.inf)
        self.is_outside, diverges, jumps = (np.ones(usual.shape, bool) for _ in range(3))
        is_done, values, parts, history = ~np.isfinite(value), _Extrapolation(), _Extrapolation(), list[Value]()
        for k, step in enumerate(STEPS):
            (near, part), before = at(step), values.change
            gap, estimate = np.abs(values.add(k, near) - value), parts.add(k, part)
            history = [*history[-2:], numbers := concrete(part)]
            self.is_outside &= ~(is_inside := np.isfinite(near) & np.isfinite(numbers))
            is_early = is_inside & ((k <= _ORDER + 1) | (self.size == 0))
            self.size = np.where(is_early, np.maximum(self.size, np.abs(numbers)), self.size)
            span = np.where(is_early, np.maximum(span, np.abs(near - value)), span)
            has_jumped = gap > 30 * (values.change + rounding * span)
            is_better = ~is_done & np.isfinite(values.change) & (parts.change < error)
            self.limit, error = np.where(is_better, estimate, self.limit), np.where(is_better, parts.change, error)
            error = np.where(has_jumped & ~is_done, np.inf, error)
            self.has_limit = error <= _SETTLED * self.scale()
            is_noise = (values.change <= 1e-9 * span) & (values.change >= before / 2)
            is_done |= self.has_limit & (is_noise | (values.change <= 1e-13 * span))
            if k in _CLEAN:
                diverges &= np.real((history[2] - history[1]) / (history[1] - history[0])) > 0.9
            if k in (_CLEAN[-1], len(STEPS) - 1):
                jumps &= has_jumped
            if is_done.all():
                break
        is_last = k == len(STEPS) - 1
        self.is_singular = ~is_done & is_last & (diverges | jumps)
        self.has_limit &= ~self.is_singular
        # A small power of the step converges too slowly for that, as in (x * x) ** 0.6.
        distances = [np.abs(own - usual) for own in history]
        earlier, last = distances[-2:][0], distances[-1]  # one step is all, where no value is finite
        creeps = (last < 0.9 * earlier) & (last < 0.1 * self.size) & ~self.has_limit & is_last
        self.limit, self.has_limit = np.where(creeps, usual, self.limit), self.has_limit | creeps

    def scale(self) -> Any:
        return np.maximum(self.size, np.abs(concrete(self.limit))) + 1e-4 * self.size.max(initial=0)

    def reaches(self, other: Any) -> Any:
        return self.has_limit & (np.abs(concrete(self.limit) - other) <= _EQUAL * self.scale())


def limit_at(derive: Callable[[Values], Derivative], point: Values, usual: Derivative, where: str) -> list[Value]:
    """The derivative at a point with a tie. Where the function has none, it is the ``usual`` one of the chain rule."""
    whole = _joined(usual.parts, usual.parts)
    value, numbers = concrete(_joined(usual.values, usual.parts)), concrete(whole)
    rounding = 8 * max(np.finfo(x.dtype).eps for x in [*point, *usual.values])
    point, failures = list(map(widened, point)), list[Exception]()

    def approach(number: int, *signs: int) -> _Approach:
        """The elements of the point take the signs in turn."""
        starts = list(itertools.accumulate((x.size for x in point), initial=0))
        turns = np.resize(signs, starts[-1])
        steps = [
            turns[start : start + x.size].reshape(x.shape) * direction(concrete(x), 2 * start + 7 * number)
            for x, start in zip(point, starts, strict=False)
        ]

        def at(step: float) -> tuple[Value, Value]:
            try:
                near = derive([x + step * own for x, own in zip(point, steps, strict=True)])
                return concrete(_joined(near.values, usual.parts)), _joined(near.parts, usual.parts)
            except (TraceError, MemoryError):
                raise
            except Exception as error:  # the function refuses this point
                failures.append(error)
                return np.full_like(value, np.nan), np.full_like(numbers, np.nan)

        return _Approach(at, value, numbers, rounding)

    with np.errstate(all="ignore"):
        # The usual one may be right only just here. An outer derivative by the whole point finds that out itself.
        is_nested = is_differentiated(whole) or any(map(is_differentiated, usual.values))
        is_nested &= not all(map(is_differentiated, point))
        first = approach(0, 1)
        keeps = ~np.isfinite(value) | first.is_singular | (first.reaches(numbers) & (not is_nested))
        if keeps.all():
            return list(usual.parts)
        second = approach(1, -1)
        if (second.is_outside & ~first.is_outside & ~keeps).any():
            second = _either(second, approach(1, 1))
        if (first.is_outside & ~second.is_outside & ~keeps).any():
            first = _either(first, approach(0, -1))
        both = first.has_limit & second.has_limit
        is_found = both & first.reaches(concrete(second.limit)) & ~keeps
        if is_found.any() and sum(x.size for x in point) > 1:
            third = approach(2, 1, -1)
            is_found &= ~third.has_limit | third.reaches(concrete(first.limit))
        # A tie that only guards an error leaves the function no nearby points.
        is_alone = first.is_outside & second.is_outside & (len(failures) >= 2 * len(STEPS))
        has_none = first.is_singular | second.is_singular | is_alone
        if not (keeps | both | first.reaches(numbers) | second.reaches(numbers)).all() and not has_none.any():
            cause = f"the function raises {failures[-1]!r} there" if failures else "they do not converge"
            raise FinalError(
                f"{where} finds two numbers exactly equal, where the chain rule may not give the derivative. Nor do "
                f"nearby points: {cause}. Start a little away from this point, write the special case as a series, or "
                "give the function a rule with custom_jvp"
            )
        whole = np.where(is_found, (first.limit + second.limit) / 2, whole)
    edges = list(itertools.accumulate((x.size for x in usual.parts), initial=0))
    pieces = zip(usual.parts, edges, edges[1:], strict=False)
    return [converted(whole[start:stop].reshape(x.shape)[()], x.dtype) for x, start, stop in pieces]


def _either(own: _Approach, other: _Approach) -> _Approach:
    """At the edge of the domain, both directions lie on one side."""
    outside = own.is_outside
    for name, held in vars(other).items():
        setattr(own, name, np.where(outside, held, getattr(own, name)))
    return own


@dataclasses.dataclass(frozen=True, eq=False)
class Nearby:
    """A graph from the widened point and other operands to the values and then the parts of a derivative."""

    graph: Graph
    inputs: int  # that make up the point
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
    """``limit_at`` in a graph. The operands are those of the nearby graph, and then perhaps the usual derivative."""

    name = "the limit of a derivative"
    multiple = always_staged = True

    def of(self, closure: Closure, like: Nearby, args: Values, usual: Values = ()) -> list[Value]:
        """``closure`` takes ``args``, of which the point comes first."""
        graph, count = closure.graph, len(closure.captured)
        graph = Graph([*graph.inputs[count:], *graph.inputs[:count]], graph.nodes, graph.outputs)
        nearby = dataclasses.replace(like, graph=graph)
        return self(*args, *closure.captured, *map(stop_gradient, usual), nearby=nearby)

    def evaluate(self, *args: Value, nearby: Nearby) -> list[Value]:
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
