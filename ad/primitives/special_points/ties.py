"""Detecting the ties at which the chain rule may fail.

| Operation | It has a tie where |
|---|---|
| ``==``, ``!=``, a cast to bool, ``sign`` | The operands are equal, or the operand is 0 |
| An inequality between a norm, root or sum of squares and a tiny threshold | The norm, root or sum is 0 |
| Another inequality, ``abs``, ``maximum`` | The operands are equal, and an earlier one chose a different side there |
| A root, ``arccos`` and the like | Its slope is infinite, and its operand is not a sum of squares |
| ``exp``, a division and the like | It makes finite again an infinity from a logarithm or a division |

A single inequality or kink is harmless: if the function is differentiable there, either side gives its derivative.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from flatgrad.ad.core import Primitive, Tracer, is_inexact, state
from flatgrad.ad.core.errors import SourceLine, here
from flatgrad.ad.core.graph import Graph, HigherOrder, Node, Stage, Staged, Var, select
from flatgrad.ad.core.history import Differentiating, Numbered, Origin, Source, Step
from flatgrad.ad.core.types import Flags, Params, Value, Values
from flatgrad.ad.primitives import elementwise as e
from flatgrad.ad.primitives.control.branch import run_cond
from flatgrad.ad.primitives.control.loop import Sizes, loop
from flatgrad.ad.primitives.degenerate import in_any_batch_element
from flatgrad.ad.primitives.effects import HostCall
from flatgrad.ad.primitives.special_points.facts import Facts, Sign, constant
from flatgrad.ad.primitives.special_points.nesting import COUNT, NONE, active_inputs, inputs_from, is_transparent
from flatgrad.ad.primitives.special_points.probe import TieProbe, is_opaque, steep, tie

# A threshold up to this counts as a test for 0. The limit is lower for a square, since nearby points must lie beyond
# the threshold's root.
TINY_THRESHOLD, _TINY_THRESHOLD_OF_SQUARE = 2e-5, 2e-7
# The operations in np.isclose, and how deep they nest.
_COMPARING, _IN_ISCLOSE = {"cast", "broadcast", "copy", "subtract", "absolute"}, 4


class TieSite(NamedTuple):
    """One way in which an operation may have a tie.

    The operand at ``position``, or with ``in_size`` its absolute value, equals ``level``, or the other operand if
    ``level`` is None. ``matters(watch, operands)`` says whether such a tie could make the derivative wrong. With
    ``is_threshold``, the other operand must also be tiny.
    """

    position: int
    level: float | None
    matters: Callable[["TieWatch", Sequence[Source]], bool] = lambda watch, operands: True
    in_size: bool = False
    is_threshold: bool = False
    counter: Primitive = tie


def _are_two_numbers(watch: "TieWatch", operands: Sequence[Source]) -> bool:
    """Whether this compares two distinct finite values, unlike a test for NaN (``x != x``) or for infinity."""
    known = [x for x in map(constant, map(watch.resolve, operands)) if x is not None]
    return watch.number(operands[0]) != watch.number(operands[1]) and all(np.isfinite(x).any() for x in known)


def _is_threshold(position: int, watch: "TieWatch", operands: Sequence[Source]) -> bool:
    limit = constant(watch.resolve(operands[1 - position]))
    origin = watch.origin(watch.resolve(operands[position]))
    is_tolerance = not watch.is_active(operands[1 - position]) or bool(origin and origin.primitive is e.absolute)
    may_be_small = is_tolerance if limit is None else _is_small(limit).any()
    if not may_be_small or not Sign.UNKNOWN < (sign := watch.sign(operands[position])) < Sign.POSITIVE:
        return False
    return limit is None or sign is not Sign.SQUARES or bool((limit <= _TINY_THRESHOLD_OF_SQUARE).any())


def _is_small(limit: Value) -> Value:
    return (limit >= 0) & (limit <= TINY_THRESHOLD)


def _is_second_kink(larger: int | None, watch: "TieWatch", operands: Sequence[Source]) -> bool:
    """Whether an earlier operation resolved the same tie to a different side.

    ``larger`` is the operand that this one treats as larger at a tie, or None if it treats both alike.
    """
    pair = watch.difference(operands[0], operands[1] if len(operands) > 1 else NONE)
    sides = watch.kinks.setdefault(frozenset(pair), set())
    sides.add(None if larger is None else pair[larger])
    return len(sides) > 1


def _is_steep(watch: "TieWatch", operands: Sequence[Source]) -> bool:
    exponent = constant(watch.resolve(operands[1])) if len(operands) > 1 else None
    return (exponent is None or bool(((exponent > 0) & (exponent < 1)).any())) and watch.sign(
        operands[0]
    ) < Sign.SQUARES


def _is_negative_power(watch: "TieWatch", operands: Sequence[Source]) -> bool:
    return (exponent := constant(watch.resolve(operands[1]))) is None or bool((exponent < 0).any())


def _is_pole(names: Sequence[str], watch: "TieWatch", origin: Origin) -> bool:
    name, operands = origin.primitive.name, origin.sources
    if name not in names or (name == "power" and not _is_negative_power(watch, operands)):
        return False
    at_zero = operands[1] if name == "divide" else operands[0]
    return watch.is_active(at_zero) and watch.sign(at_zero) is not Sign.POSITIVE


def _from_infinity(position: int, poles: Sequence[str], only: Callable[..., bool] | None = None) -> TieSite:
    def matters(watch: "TieWatch", operands: Sequence[Source]) -> bool:
        is_pole = functools.partial(_is_pole, poles, watch)
        return (only is None or only(watch, operands)) and watch.may_be_infinite(operands[position], is_pole)

    return TieSite(position, np.inf, matters, in_size=True, counter=steep)


def _order(larger: int) -> list[TieSite]:
    thresholds = [TieSite(k, 0, functools.partial(_is_threshold, k), is_threshold=True) for k in (0, 1)]
    return [*thresholds, TieSite(0, None, functools.partial(_is_second_kink, larger))]


_LOGARITHMS = ("log", "log2", "log10")
_POLES = (*_LOGARITHMS, "divide", "reciprocal", "power")
_SITES = {
    "equal not_equal": [TieSite(0, None, _are_two_numbers)],
    "sign signbit cast": [TieSite(0, 0)],
    "cbrt": [TieSite(0, 0, counter=steep)],
    "copysign": [TieSite(1, 0)],
    "less greater_equal": _order(0),
    "greater less_equal": _order(1),
    "absolute": [TieSite(0, 0, functools.partial(_is_second_kink, None))],
    "maximum minimum shared_extremum": [TieSite(0, None, functools.partial(_is_second_kink, None))],
    "sqrt": [TieSite(0, 0, _is_steep, counter=steep)],
    "power power_below": [TieSite(0, 0, _is_steep, counter=steep), _from_infinity(0, _POLES, _is_negative_power)],
    "arccos arcsin arccosh": [TieSite(0, 1, in_size=True, counter=steep)],
    "exp exp2": [_from_infinity(0, _LOGARITHMS)],
    "logaddexp logaddexp2": [_from_infinity(0, _LOGARITHMS), _from_infinity(1, _LOGARITHMS)],
    "reciprocal arctan": [_from_infinity(0, _POLES)],
    "divide": [_from_infinity(1, _POLES)],
    "strong_multiply": [_from_infinity(0, _POLES), _from_infinity(1, _POLES)],  # in the rule of an inner derivative
}
SITES: dict[Primitive, list[TieSite]] = {e.TABLE[name]: own for names, own in _SITES.items() for name in names.split()}
for _primitive in (*SITES, HigherOrder, HostCall):
    _primitive.may_tie = True  # type: ignore[attr-defined]

# Cached, so that each jitted graph is compiled once.
_of_jitted = weakref.WeakKeyDictionary[Graph, dict[Hashable, Any]]()


def _sites(primitive: Primitive, params: Params) -> Sequence[TieSite]:
    return SITES.get(primitive, ()) if primitive is not e.cast or params["dtype"].kind == "b" else ()


def _compared(site: TieSite, args: Values) -> tuple[Value, Value]:
    x = args[site.position]
    x = e.absolute(x) if site.in_size else x
    if site.is_threshold:
        return x, np.where(_is_small(args[1 - site.position]), x.dtype.type(0), x.dtype.type(np.nan))[()]
    return x, args[1] if site.level is None else x.dtype.type(site.level)


def _is_met(site: TieSite, numbers: Values) -> bool:
    x = cast(np.ndarray, numbers[site.position])
    equal = (abs(x) if site.in_size else x) == (numbers[1] if site.level is None else site.level)
    return bool(np.count_nonzero(equal) if equal.shape else equal)


def _numbers(args: Values) -> Values | None:
    """The concrete values of the operands, or None if any has none."""
    numbers = []
    for x in args:
        while isinstance(x, Numbered):
            x = x.primal
        if isinstance(x, Tracer):
            return None
        numbers.append(x)
    return numbers


def _total(counts: Values) -> Value:
    return functools.reduce(e.add, [e.converted(np.sum(x), COUNT.dtype) for x in counts])


class TieWatch(Facts):
    """Detects the ties in one derivative's trace, including those inside its loops and branches."""

    def __init__(self, trace: Differentiating, inputs: Values) -> None:
        super().__init__()
        self.trace, self.inputs = trace, inputs
        self.kinks: dict[Hashable, set[Hashable]] = {}  # for each tie, the sides chosen so far
        self.lines: dict[tuple[SourceLine, Primitive], None] = {}  # each tie's line and counting primitive
        self._counts: list[Value] = []
        self._noted: set[Hashable] = set()
        self._opaque: dict[int, Value] = {}  # by slot, the results that the probe starts from like inputs
        self._outside: dict[Var, Source] = {}
        self._nodes: dict[Var, Node] = {}
        self._active: set[Var] = set()

    def resolve(self, source: Source) -> Source:
        while type(source) is Var and source in self._outside:
            source = self._outside[source]
        return source

    def origin(self, source: Source) -> Origin | None:
        if type(source) is Var and (node := self._nodes.get(source)):
            return Origin(node.primitive, node.inputs, node.params)
        return self.trace.origin(source)

    def is_active(self, source: Source) -> bool:
        return type(source) is int or (type(source) is Var and source in self._active)

    def _is_untied(self, operands: Sequence[Source], depth: int = _IN_ISCLOSE) -> bool:
        """Whether an operand derives from a value marked ``untied``, whose ties are to be ignored."""
        origins = (self.origin(self.resolve(x)) for x in operands)
        made = [own for own in origins if own and (own.primitive is e.untied or own.primitive.name in _COMPARING)]
        return any(own.primitive is e.untied or (depth and self._is_untied(own.sources, depth - 1)) for own in made)

    def _matters(self, site: TieSite, operands: Sequence[Source], noted: set[Hashable]) -> bool:
        return not self._is_untied(operands) and site.matters(self, operands) and self._is_new(site, operands, noted)

    def _is_new(self, site: TieSite, operands: Sequence[Source], noted: set[Hashable]) -> bool:
        other = self.number(operands[1]) if site.level is None else ("constant", site.level)
        other = (other, self.number(operands[1 - site.position])) if site.is_threshold else other
        key = frozenset([self.number(operands[site.position]), other]), site.in_size, site.counter
        return key not in noted and not noted.add(key)  # type: ignore[func-returns-value]

    def process(self, primitive: Primitive, args: Values, params: Params) -> Value | list[Value]:
        """Apply a primitive that may have a tie."""
        trace = self.trace
        if primitive not in SITES:
            return self._nested(primitive, args, params)
        sites, numbers = _sites(primitive, params), _numbers(args)
        for site in sites if numbers is None else [site for site in sites if _is_met(site, numbers)]:
            if site.level is not None and not trace.owns(args[site.position]):
                continue
            sources = list(map(trace.source, args))
            if self._matters(site, sources, self._noted):
                pair = self._unwatched(site, args)
                lowered = [x.lower() if trace.owns(x) else x for x in pair]
                self._counts.append(COUNT.dtype.type(1) if numbers else site.counter(*lowered))
                trace.steps.append((site.counter, list(map(trace.source, pair)), {}, [-len(self._counts)]))
                self.lines[state.line or here(), site.counter] = None
        return trace.process(primitive, args, params, True)

    def _unwatched(self, site: TieSite, args: Values) -> tuple[Value, Value]:
        self.trace.mending = True
        try:
            return _compared(site, args)
        finally:
            self.trace.mending = False

    def _nested(self, primitive: Primitive, args: Values, params: Params) -> Any:
        trace = self.trace
        if is_opaque(primitive, params):
            outs = trace.process(primitive, args, params, True)
            self._opaque.update((x.slot, x.primal) for x in outs if trace.owns(x))
            return outs
        active, sources = list(map(trace.owns, args)), list(map(trace.source, args))
        if (counted := self._counted(primitive, sources, active, params)) is None:
            return trace.process(primitive, args, params, True)
        extend, params, place = counted
        outs = list(trace.process(primitive, extend(args), params, True))
        self._counts.append(outs.pop(place))
        trace.steps[-1][3][place] = -len(self._counts)
        return outs

    def _counted(
        self, primitive: Primitive, operands: Sequence[Source], active: Flags, params: Params
    ) -> tuple[Callable[[Sequence[Any]], list[Any]], Params, int] | None:
        """Rewrite a higher-order primitive to have an extra result that counts its ties.

        Returns a function that extends its operands, its new parameters and the position of the count, or None if it
        cannot have a tie.
        """
        if not any(active) or not is_transparent(primitive, params):
            return None
        graphs, flags = params["graphs"], active_inputs(primitive, active, params)
        if primitive.name == "jit":
            made = _of_jitted.setdefault(graphs[0], {})
            if tuple(flags) not in made:
                own = TieWatch(self.trace, ())
                made[tuple(flags)] = own._counting(graphs[0], [], flags), own.lines
            found, lines = made[tuple(flags)]
            self.lines.update(lines)
            return found and (list, {**params, "graphs": (found,)}, -1)
        counting = [self._counting(graph, inputs_from(primitive, operands, params), flags) for graph in graphs]
        if not any(counting):
            return None
        graphs = tuple(a or Graph(b.inputs, b.nodes, [*b.outputs, NONE]) for a, b in zip(counting, graphs, strict=True))
        if primitive is not loop:
            return list, {**params, "graphs": graphs}, -1
        (body,), (constants, carry) = graphs, params["sizes"]
        before, after, end = Var(COUNT), Var(COUNT), 1 + constants + carry
        body = Graph(
            [*body.inputs[:end], before, *body.inputs[end:]],
            [*body.nodes, Node(e.add, [before, body.outputs[-1]], {}, [after])],
            [*body.outputs[: 1 + carry], after, *body.outputs[1 + carry : -1]],
        )
        params = {**params, "graphs": (body,), "sizes": Sizes(constants, carry + 1)}
        return lambda own: [*own[: end + 1], NONE, *own[end + 1 :]], params, 1 + carry

    def _counting(self, graph: Graph, outside: Sequence[Source | None], flags: Flags) -> Graph | None:
        """The graph with the count of its ties as a last output, if it can have any."""
        self._outside.update((var, x) for var, x in zip(graph.inputs, outside, strict=False) if x is not None)
        self._nodes.update(graph.makers)
        self._active.update(select(graph.inputs, flags))
        counts, noted, line = list[Value](), set[Hashable](), state.line
        with Stage(None) as stage:
            for node in graph.nodes:
                active, state.line = list(map(self.is_active, node.inputs)), node.line or line
                if any(active):
                    node = self._visit(stage, node, active, counts, noted)
                stage.nodes.append(node)
            total = stage.atom(_total(counts)) if counts else None
        state.line = line
        return Graph(graph.inputs, stage.nodes, [*graph.outputs, total]) if counts else None

    def _visit(self, stage: Stage, node: Node, active: Flags, counts: list[Value], noted: set[Hashable]) -> Node:
        """Record the nodes that count this node's ties, and return the node that replaces it."""
        primitive, inputs, params, outputs = node
        if primitive.differentiable:
            flags = primitive.flows(active, True, **params) if isinstance(primitive, HigherOrder) else None
            self._active.update(x for x in (select(outputs, flags) if flags else outputs) if is_inexact(x.dtype))
        for site in _sites(primitive, params):
            if (site.level is None or active[site.position]) and self._matters(site, inputs, noted):
                counts.append(
                    site.counter(*_compared(site, [Staged(stage, x) if type(x) is Var else x for x in inputs]))
                )
                self.lines[node.line or here(), site.counter] = None
        if (counted := self._counted(primitive, inputs, active, params)) is None:
            return node
        extend, params, place = counted
        operands, outputs = extend(inputs), list(outputs)
        count = Var(primitive.infer(*operands, **params)[place], node.line)
        outputs.insert(place if place >= 0 else len(outputs), count)
        counts.append(Staged(stage, count))
        return Node(primitive, operands, params, outputs)

    def _probe(self, outs: Values) -> TieProbe | None:
        """The probe for the ties found, or None if the trace no longer holds all the steps that lead to them."""
        leaves = {x.slot: x.primal for x in cast("Sequence[Numbered]", self.inputs)} | self._opaque
        has_steep = any(counter is steep for _, counter in self.lines)
        results = [self.trace.source(x) for x in outs if has_steep and self.trace.owns(x)]
        needed, steps = {*range(-len(self._counts), 0), *results}, list[Step]()
        for step in reversed(self.trace.steps):
            if any(slot in needed and slot not in leaves for slot in step[3]):
                steps.append(step)
                needed.difference_update(step[3])
                needed.update(source for source in step[1] if type(source) is int)
        return (
            TieProbe(steps[::-1], {slot: leaves[slot] for slot in sorted(needed)}, results)
            if needed <= leaves.keys()
            else None
        )

    def has_moving_tie(self, outs: Values) -> Value | None:
        """A flag, possibly traced, for whether the trace has hit a moving tie. None if it is known not to have."""
        if not self._counts or (is_tied := known(count := _total(self._counts) != 0)) is False:
            return None
        if (probe := self._probe(outs)) is None:
            return count
        if is_tied:
            moves = probe.moves()
        else:
            (moves,) = run_cond(in_any_batch_element.of(count), probe.recorded(), lambda: [np.False_])  # type: ignore[list-item]
        return None if known(moves) is False else moves


def known(flag: Any) -> bool | None:
    """Whether a flag is set in any batch element, or None if it is staged and so has no value yet."""
    while isinstance(flag, Tracer):
        if type(flag) is Staged:
            return None
        flag = flag.batch_elements if hasattr(flag, "batch_elements") else flag.lower()
    return bool(flag.any())
