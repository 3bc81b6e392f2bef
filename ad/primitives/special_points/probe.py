"""Testing whether a tie is moving, which means that perturbing the inputs breaks it.

The operations that led to the tie are rerun in forward mode, along an arbitrary direction. A tie that holds in a whole
neighbourhood, such as a clamped state or a point's distance to itself, gets the tangent 0. So would a square or a norm
at 0, although it moves, so there the probe substitutes a non-zero tangent if the operand has one.

An infinite slope matters only if its infinite tangent reaches a result. In the probe a mask stops it, but
multiplication by a computed zero does not.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import Primitive, Tracer, is_inexact, type_of
from flatgrad.ad.core.dtypes import finfo
from flatgrad.ad.core.dual import jvp_flat
from flatgrad.ad.core.elementwise import add_values
from flatgrad.ad.core.errors import TraceError
from flatgrad.ad.core.graph import Closure, Graph, HigherOrder, Stage, Var, select, stage, variables, without_effects
from flatgrad.ad.core.history import Step
from flatgrad.ad.core.shapes import broadcasted
from flatgrad.ad.core.types import Flags, JvpResult, Params, Value, Values
from flatgrad.ad.primitives import elementwise as e
from flatgrad.ad.primitives.control.loop import loop
from flatgrad.ad.primitives.effects import HostCall
from flatgrad.ad.primitives.products import matmul
from flatgrad.ad.primitives.special_points.nesting import COUNT, active_inputs, is_transparent

_ROUNDING = 256  # a tangent below this many ulps of its value counts as 0
# An iteration's residual may round to exactly 0 while its tangent is still a few bits behind. So in float64, the test
# that ends a loop allows this many times more, after the first iteration: about 7e-9 in all.
_CONVERGING = 2.0**17
_INEQUALITIES = {"less", "less_equal", "greater", "greater_equal"}
_LOGIC = {"where", "cond", "equal", "not_equal", "invert", "bitwise_and", "bitwise_or"}
_ABSORBING = {"exp", "exp2", "logaddexp", "logaddexp2", "reciprocal", "arctan", "divide", "power", "strong_multiply"}
_FLAT_AT_ZERO = {"square", "absolute", "length_from_square", "cos", "cosh", "power", "hypot"}


def _real(dtype: np.dtype) -> np.dtype:
    return finfo(dtype).dtype


def _movement(a: Value, b: Value, of_a: Value, of_b: Value) -> Value:
    """1 where the operands are equal and their tangents are not. It is not finite if one of those is not."""
    with np.errstate(all="ignore"):
        size, gap = np.abs(a), np.abs(of_a - of_b)
        noise = np.where(np.isfinite(size), size, 0) * (_ROUNDING * finfo(a.dtype).eps)
        return np.where(a == b, np.where(np.isfinite(gap), gap > noise, gap), 0)[()]


def _beyond_rounding(total: Value, part: Value) -> Value:
    return np.where(np.abs(total) < np.abs(part) * (_ROUNDING * finfo(part.dtype).eps), 0, total)[()]


def _product_tangent(a: Value, b: Value, of_a: Value, of_b: Value) -> Value:
    zero, times = a.dtype.type(0), e.strong_multiply.function
    usual, are_zero = times(of_a, b) + times(of_b, a), (a == 0) & (b == 0)
    return np.where(are_zero, _movement(zero, zero, of_a, zero) + _movement(zero, zero, of_b, zero), usual)[()]


def _as_primitive(function: Callable[..., Value], arity: int, **options: Any) -> e.Elementwise:
    """Make a helper a single primitive.

    Written in other primitives, it would make the probe several times the function's size.
    """
    name, operands = function.__name__.lstrip("_"), ", ".join(f"{{{i}}}" for i in range(arity))
    return e.Elementwise(function, name=name, cost=2, scalar="fc", fc=f"fg_{name}_{{t}}({operands})", **options)


movement = _as_primitive(_movement, 4, result=_real)
beyond_rounding, product_tangent = _as_primitive(_beyond_rounding, 2), _as_primitive(_product_tangent, 4)


def _or_zero(tangents: Values, args: Values) -> list[Value]:
    return [x.dtype.type(0) if t is None else t for t, x in zip(tangents, args, strict=True)]


class _Motion(e.Elementwise):
    """Zero, with ``movement`` of its operands as its tangent."""

    def jvp(self, args: Values, tangents: Values, **params: object) -> JvpResult:
        return self(*args), movement(*args, *_or_zero(tangents, args))


class _Cancelled(e.Elementwise):
    """``(total, part) -> total``.

    Its tangent is flushed to 0 where it is only rounding error relative to that of ``part``.
    """

    def jvp(self, args: Values, tangents: Values, **params: object) -> JvpResult:
        total, part = tangents
        return args[0], total if total is None or part is None else beyond_rounding(total, part)


class _ProbedProduct(e.Elementwise):
    """A product whose tangent, where both factors are 0, is non-zero if either factor's is."""

    def jvp(self, args: Values, tangents: Values, **params: object) -> JvpResult:
        return e.multiply(*args), product_tangent(*args, *_or_zero(tangents, args))


class _WithTangent(e.Elementwise):
    """``(x, y) -> x``, with the tangent of ``x + y``."""

    def jvp(self, args: Values, tangents: Values, **params: object) -> JvpResult:
        return self(*args), add_values(*(t if t is None else broadcasted(t, args[0].shape) for t in tangents))


def _counter(name: str) -> e.Elementwise:
    code = {"f": "{0} == {1} ? ({t})1 : ({t})0", "c": "({0}.re == {1}.re) & ({0}.im == {1}.im)"}
    return e.Elementwise(lambda a, b: np.equal(a, b).astype(_real(a.dtype)), name=name, result=_real, cost=1, **code)


tie, steep = _counter("tie"), _counter("steep")  # 1 where equal: at a comparison, and at an infinite slope
motion = _Motion(lambda a, b: tie.function(a, b) * 0, 1, 1, name="motion", result=_real, fc="0")
cancelled = _Cancelled(lambda total, part: total, 1, None, name="cancelled", fc="{0}")
product = _ProbedProduct(np.multiply, 1, 1, name="probed_product", f="{0} * {1}", c="fg_multiply_{t}({0}, {1})")
with_tangent = _WithTangent(lambda x, y: x, 1, 1, name="with_tangent", fc="{0}")


def arbitrary(x: Value, start: int = 0) -> np.ndarray:
    """Numbers between 0.5 and 1.5 in the shape of ``x``, of which no two are close to a simple ratio."""
    numbers = 0.5 + (np.arange(start + 1, start + 2 * x.size + 1) ** 1.5 * (5**0.5 - 1) / 2) % 1
    numbers = numbers.view(complex) if x.dtype.kind == "c" else numbers[: x.size]
    return numbers.reshape(x.shape).astype(x.dtype)[()]


def direction(x: Value, start: int = 0) -> Value:
    """An arbitrary step of about the size of each element, or of 1 where that is 0."""
    size = np.abs(x)
    return np.where((size > 0) & (size < np.inf), size, 1) * arbitrary(x, start)


def is_opaque(primitive: Primitive, params: Params) -> bool:
    """Whether the primitive has its own derivative rules, as a custom rule or a solver does.

    The probe must not run those.
    """
    has_rules = isinstance(primitive, HigherOrder | HostCall) or "in_rule" in params
    return has_rules and not is_transparent(primitive, params)


def _from_zero(x: Value, dtype: np.dtype) -> Value:
    return e.converted(motion(x, x.dtype.type(0)), dtype)


def _probed(
    apply: Callable[..., Any],
    primitive: Primitive,
    args: Values,
    active: Flags,
    params: Params,
    slack: Value | None = None,
) -> Values:
    """Apply a primitive, with its tangent rule modified for the probe. ``slack`` scales what counts as rounding."""
    if primitive is tie:
        return [apply(motion, *args)]
    if not any(active) or not primitive.differentiable:
        out = apply(primitive, *args, **params)
        return out if primitive.multiple else [out]
    if is_transparent(primitive, params):
        flags = active_inputs(primitive, active, params)
        counter = params["sizes"].constants if primitive is loop else None
        graphs = tuple(_probing(graph, flags, counter) for graph in params["graphs"])
        return apply(primitive, *args, **{**params, "graphs": graphs})
    if is_opaque(primitive, params):  # all its results move if an operand does
        fixed = [e.stop_gradient(x) if _is_float(x) else x for x in args]
        outs = _probed(apply, primitive, fixed, [], params)
        moving = [x for x in select(args, active) if _is_float(x)]
        moves = sum(e.converted(np.sum(motion(x, e.stop_gradient(x))), COUNT.dtype) for x in moving)
        return [x + e.converted(moves, x.dtype) if moving and _is_float(x) else x for x in outs]  # type: ignore[arg-type]
    if primitive is e.denoised:
        return [apply(with_tangent, *args)]
    if primitive is e.multiply and all(active):
        return [apply(product, *args)]
    out = apply(primitive, *args, **params)
    if primitive.name in _FLAT_AT_ZERO:
        bases = select(args, active) if primitive.name == "hypot" else select(args[:1], active[:1])
        is_flat = out == out * out  # 0, or cos at 0
        out = functools.reduce(with_tangent, (np.where(is_flat, _from_zero(x, out.dtype), 0) for x in bases), out)
    elif primitive is matmul and all(active):
        moved, is_zero = ([f(x) for x in args] for f in (lambda x: _from_zero(x, out.dtype), lambda x: x == 0))
        out = with_tangent(out, matmul(moved[0], e.converted(is_zero[1], out.dtype)))
        out = with_tangent(out, matmul(e.converted(is_zero[0], out.dtype), moved[1]))
    elif primitive in (e.add, e.subtract) and all(active):
        out = cancelled(out, args[0] if slack is None or out.dtype.char not in "dD" else args[0] * slack)
    elif primitive is e.strong_multiply and all(active):  # its zero must not stop an infinite tangent
        out = functools.reduce(with_tangent, (e.converted(motion(x, x), out.dtype) for x in args), out)
    if primitive.name in _ABSORBING:
        for x in select(args, active)[primitive is e.divide and all(active) :]:
            out = with_tangent(out, e.converted(motion(size := np.abs(x), size.dtype.type(np.inf)), out.dtype))
    return out if primitive.multiple else [out]


def _is_float(x: Value) -> bool:
    return isinstance(x.dtype, np.dtype) and is_inexact(x.dtype)


def _tested_for_exit(body: Graph) -> set[Var]:
    """The operands of the inequalities that directly decide whether a loop goes on."""
    found, flags = set[Var](), set(variables(body.outputs[:1]))
    for node in reversed(body.nodes):
        if flags.isdisjoint(node.outputs):
            continue
        if node.primitive.name in _INEQUALITIES:
            found.update(variables(node.inputs))
        elif node.primitive.name in _LOGIC:  # an exit is an integer code
            flags.update(var for var in variables(node.inputs) if var.dtype.kind in "bi")
    return found


def _probing(graph: Graph, flags: Flags, counter: int | None) -> Graph:
    """The graph with the probe's tangent rules. ``counter`` is the position of that input, if it is a loop's body.

    Every node is recorded again, so that none is folded into a constant array. A test for convergence gets its operand
    from a second copy of the nodes, which has more slack and feeds nothing else.
    """
    graph, trace = without_effects(graph), Stage(None)
    tested = set() if counter is None else _tested_for_exit(graph)
    tests = [
        node for node in graph.nodes if node.primitive is tie and not tested.isdisjoint(variables(node.inputs[:1]))
    ]

    def apply(primitive: Primitive, *args: Value, **params: object) -> Any:
        return trace.process(primitive, args, params)

    def run(*inputs: Value) -> list[Value]:
        values, active = dict(zip(graph.inputs, inputs, strict=True)), set(select(graph.inputs, flags))
        loose, slack = dict(values), np.where(inputs[counter] > 0, _CONVERGING, 1.0) if counter is not None else None
        for node in graph.nodes:
            marks = [type(a) is Var and a in active for a in node.inputs]
            source = loose if any(node is test for test in tests) else values
            args = [source[a] if type(a) is Var else a for a in node.inputs]
            outs = _probed(apply, node.primitive, args, marks, node.params)
            values.update(zip(node.outputs, outs, strict=True))
            if tests and any(marks) and not node.graphs:
                args = [loose[a] if type(a) is Var else a for a in node.inputs]
                outs = _probed(apply, node.primitive, args, marks, node.params, slack)
            loose.update(zip(node.outputs, outs, strict=True))
            if any(marks) and node.primitive.differentiable:
                active.update(out for out in node.outputs if is_inexact(out.dtype))
        return [values[a] if type(a) is Var else a for a in graph.outputs]

    return trace.record(run, list(map(type_of, graph.inputs))).graph


@dataclasses.dataclass
class TieProbe:
    """The forward-mode test, on the ``steps`` of a derivative's trace that lead from its ``leaves`` to ties.

    Tie counts are the step results with negative slots. ``results`` are the slots that an infinite tangent must not
    reach.
    """

    steps: Sequence[Step]
    leaves: dict[int, Value]
    results: Sequence[int]

    def __post_init__(self) -> None:
        """Hide the probe from any outer derivative."""
        self.leaves = {slot: e.stop_gradient(x) for slot, x in self.leaves.items()}
        self.steps = [(p, list(map(_fixed, sources)), *rest) for p, sources, *rest in self.steps]  # type: ignore[misc]

    def _counts(self, *leaves: Value) -> list[Value]:
        values = dict(zip(self.leaves, leaves, strict=True))
        last = {s: k for k, step in enumerate(self.steps) for s in step[1] if type(s) is int}
        for k, (primitive, sources, params, slots) in enumerate(self.steps):
            args = [values[s] if type(s) is int else s for s in sources]
            outs = _probed(Primitive.__call__, primitive, args, [type(s) is int for s in sources], params)
            values.update((slot, out) for slot, out in zip(slots, outs, strict=True) if slot is not None)
            for slot in {s for s in sources if type(s) is int and last[s] == k}.difference(self.results):
                del values[slot]
        return [values[slot] for slot in self.results] + [np.sum(x) for slot, x in values.items() if slot < 0]

    def moves(self) -> Value:
        """Whether any tie is moving. If forward mode fails, as at a repeated eigenvalue, assume so."""
        try:
            return self._moves()
        except (np.linalg.LinAlgError, TraceError):
            return np.True_  # type: ignore[return-value]

    def recorded(self) -> Closure:
        """``moves`` as a graph without checks, in which a failure of forward mode gives NaN."""
        graph, captured = stage(lambda: [self.moves()], [])
        return Closure(without_effects(graph), captured)

    def _moves(self) -> Value:
        leaves, steps, start = list(self.leaves.values()), [], 0
        for x in leaves:
            steps.append(direction(x, start))
            start += 2 * x.size
        with np.errstate(all="ignore"):
            moved = jvp_flat(self._counts, leaves, steps)[1]
        count = len(self.results)
        flags: list[Any] = [~np.all(np.isfinite(t)) for t in moved[:count] if t is not None]
        flags += [t != 0 for t in moved[count:] if t is not None]
        return functools.reduce(np.logical_or, flags or [np.False_])


def _fixed(source: Any) -> Any:
    return e.stop_gradient(source) if isinstance(source, Tracer) and _is_float(source) else source
