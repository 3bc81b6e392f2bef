"""custom_vjp and custom_jvp: functions whose derivative rule comes from the user."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType, MethodType
from typing import Any, Generic, ParamSpec, SupportsIndex, TypeVar

import numpy as np

from flatgrad.ad.core import ArrayType, is_concrete, or_zeros, state, type_of, zeros
from flatgrad.ad.core.device import is_traced
from flatgrad.ad.core.dual import transpose_vjp
from flatgrad.ad.core.errors import FinalError, TraceError, user_line
from flatgrad.ad.core.graph import Graph, HigherOrder, Node, select, stage
from flatgrad.ad.core.shapes import batch_size, sum_to, with_batch
from flatgrad.ad.core.signatures import signature_of
from flatgrad.ad.core.tape import vjp_flat
from flatgrad.ad.core.types import (
    Cotangents,
    Flags,
    FlatFunction,
    JvpResults,
    Params,
    Tangents,
    Tree,
    Value,
    Values,
    VjpResults,
)
from flatgrad.ad.numpy.boundary import Flat, by_value, is_array, is_differentiable, require_no_labels, to_value
from flatgrad.ad.primitives.control.batching import batch_flat
from flatgrad.ad.primitives.elementwise import converted
from flatgrad.ad.python import as_written
from flatgrad.ad.python.memory.session import local
from flatgrad.ad.transforms.opaque import record_or_call_back
from flatgrad.ad.transforms.pickling import global_name
from flatgrad.ad.transforms.surroundings import Surroundings
from flatgrad.ad.transforms.transformed import Transformed

P = ParamSpec("P")
T = TypeVar("T")
ForwardPass = tuple[Values, Values, FlatFunction]  # outputs, residuals and the backward pass
ReverseRule = Callable[..., ForwardPass]
Rule = TypeVar("Rule", ReverseRule, FlatFunction)


class ForwardModeError(FinalError):
    """Forward mode reached a function that has only a reverse-mode rule."""


def _closes_over(name: str) -> TraceError:
    return TraceError(
        f"{user_line()}: {name} has a custom rule but closes over a differentiated value, whose derivative the rule "
        "cannot give; pass that value as an argument"
    )


class _Custom(HigherOrder, Generic[Rule]):
    """A call with a custom rule. Operands are ``(*closed, *args)``, where ``closed`` are traced closure values.

    ``graphs`` holds the function's graph. It is empty when a derivative transform meets the call directly: nothing is
    recorded then, and the rule runs as Python on that transform's concrete values.
    """

    def evaluate(self, *args: np.ndarray, graphs: tuple[Graph], **_: object) -> list[Value]:
        return graphs[0](*args)

    def infer(self, *types: ArrayType, graphs: tuple[Graph], **_: object) -> list[ArrayType]:
        return [type_of(out) for out in graphs[0].outputs]

    def flows(self, flags: Flags, derivative: bool, graphs: tuple[Graph], **_: object) -> list[bool]:
        return [True] * len(graphs[0].outputs)

    def prune(self, node: Node, used: Flags) -> Node:
        return node

    def batched_rule(self, rule: Rule, skip: int, batched: Flags, size: int) -> Rule:
        """Vectorise the rule. The batched call has ``skip`` extra leading operands, which the rule does not take."""
        raise NotImplementedError

    def batch(
        self, args: Values, batched: Flags, graphs: tuple[Graph], rule: Rule, closed: int, **rest: object
    ) -> Values:
        graph, constants = stage(lambda *a: batch_flat(graphs[0], a, batched)[0], [type_of(a) for a in args])
        rule = self.batched_rule(rule, len(constants), batched, batch_size(args, batched))
        return self(*constants, *args, graphs=(graph,), rule=rule, closed=closed + len(constants), **rest)


class CustomVjp(_Custom[ReverseRule]):
    """``rule(*operands) -> (outputs, residuals, backward)``; ``backward(*residuals, *cotangents)`` gives a
    cotangent per operand."""

    name = "custom_vjp"

    def vjp(self, args: Values, active: Flags, rule: ReverseRule, closed: int, label: str, **_: object) -> VjpResults:
        if any(active[:closed]):
            raise _closes_over(label)
        outs, residuals, backward = rule(*args)

        def pullback(cotangents: Cotangents) -> Values:
            return backward(*residuals, *map(or_zeros, cotangents, outs))

        return outs, pullback

    def jvp(self, args: Values, tangents: Tangents, **params: object) -> JvpResults:
        if not params["in_rule"]:
            raise ForwardModeError(
                f"{user_line()}: forward mode cannot pass through {params['label']}, which has only a custom_vjp "
                "rule; use reverse mode, or give it a custom_jvp rule instead"
            )
        return transpose_vjp(self, list(args), tangents, params)

    def batched_rule(self, rule: ReverseRule, skip: int, batched: Flags, size: int) -> ReverseRule:
        def stacked(*operands: Value) -> ForwardPass:
            found: list[tuple[int, FlatFunction]] = []

            def forward(*args: Value) -> Values:
                outs, residuals, backward = rule(*args)
                found.append((len(outs), backward))
                return [*outs, *residuals]

            values, flags = batch_flat(forward, operands[skip:], batched, False)
            n, backward = found[0]

            def stacked_backward(*own: Value) -> Values:
                parts = batch_flat(backward, own, flags[n:] + [True] * n, size=size)[0]
                pairs = zip(parts, operands[skip:], strict=True)
                return [zeros(type_of(c)) for c in operands[:skip]] + [sum_to(g, a.shape) for g, a in pairs]

            return (
                [with_batch(v, flag, size) for v, flag in zip(values[:n], flags, strict=False)],
                values[n:],
                stacked_backward,
            )

        return stacked


class CustomJvp(_Custom[FlatFunction]):
    """``rule(*operands, *tangents)`` gives the outputs followed by their tangents. Every operand has a tangent."""

    name = "custom_jvp"

    def jvp(
        self, args: Values, tangents: Tangents, rule: FlatFunction, closed: int, label: str, **_: object
    ) -> JvpResults:
        if any(t is not None for t in tangents[:closed]):
            raise _closes_over(label)
        both = rule(*args, *map(or_zeros, tangents, args))
        return both[: len(both) // 2], both[len(both) // 2 :]

    def vjp(self, args: Values, active: Flags, rule: FlatFunction, closed: int, label: str, **_: object) -> VjpResults:
        if any(active[:closed]):
            raise _closes_over(label)
        both, pullback = vjp_flat(lambda *t: rule(*args, *t), [zeros(type_of(a)) for a in args], active)
        return both[: len(both) // 2], lambda cotangents: pullback([*[None] * len(cotangents), *cotangents])

    def batched_rule(self, rule: FlatFunction, skip: int, batched: Flags, size: int) -> FlatFunction:
        def stacked(*both: Value) -> Values:
            half = len(both) // 2
            return batch_flat(rule, [*both[skip:half], *both[half + skip :]], [*batched, *batched])[0]

        return stacked


custom_vjp_call, custom_jvp_call = CustomVjp(), CustomJvp()


class _Rules(threading.local):
    depth = 0  # the nesting depth of the custom rules that are running


_rules = _Rules()


_WRITTEN = weakref.WeakKeyDictionary[object, dict[str, set[Hashable]]]()  # what each function's rules write


class _RuleCall:
    """One call of a function with a custom rule. It converts between the user's trees and flat lists of values."""

    def __init__(self, function: "_CustomFunction[..., Any]", args: Sequence[Tree]) -> None:
        self.label, self.fun = function.__name__, as_written(function.fun)
        self.fixed = [i in function.nondiff_argnums for i in range(len(args))]
        # Copied: a rule may run after the caller edits them.
        self.nondiff = [by_value(a) for a in select(args, self.fixed)]
        own = tuple(a for a, fixed in zip(args, self.fixed, strict=True) if not fixed)
        require_no_labels(own, "a call with a custom rule")
        self.inputs = Flat(own, lambda leaf: is_array(leaf) or is_differentiable(leaf))
        self.closed: list[Value] = []
        self.outputs: Flat | None = None
        self.surroundings = Surroundings(function._given(), _WRITTEN.setdefault(function, {}))
        if local.reads and local.reads.is_nested:  # the rules run later, so guard what they can read now
            local.reads.look(function._given(), has_hooks=False)
        self.level = 0  # of the derivative transform that meets the call directly

    def arguments(self, values: Values) -> list[Tree]:
        own, nondiff = iter(self.inputs.arguments(values)), iter(self.nondiff)
        return [by_value(next(nondiff)) if fixed else next(own) for fixed in self.fixed]

    def results(self, out: Tree) -> list[Value]:
        """Flatten a result. The result of a rule must match the function's in structure, shapes and kind of dtype."""
        require_no_labels(out, "a result with a custom rule")
        self.outputs = self.outputs or Flat(out)
        leaves = self.outputs.structure.match(out, f"the result of {self.label}")
        values, types = [to_value(leaf) for leaf in select(leaves, self.outputs.traced)], self.outputs.types
        for value, own in zip(values, types, strict=True):
            if value.shape != own.shape or not np.can_cast(value.dtype, own.dtype, "same_kind"):
                raise ValueError(f"the result of {self.label} holds {own}, but that of its rule {type_of(value)}")
        return [converted(value, own.dtype) for value, own in zip(values, types, strict=True)]

    def run(self, f: FlatFunction, closed: Values, values: Values) -> Values:
        """Run a rule. If the call was recorded, ``closed`` replaces the closure values that were captured at that
        time."""
        f = self.surroundings.as_at_the_call(f)
        _rules.depth += 1
        try:
            if not any(is_traced(c) for c in self.closed) and all(map(is_concrete, values)):
                results = f(*values)
            else:
                graph, captured = record_or_call_back(f, [type_of(v) for v in values], "a custom rule")
                now = {id(old): new for old, new in zip(self.closed, closed, strict=True)}
                results = graph(*[now.get(id(c), c) for c in captured], *values)
        finally:
            _rules.depth -= 1
        if self.level and any(is_traced(r) and r.owner.level == self.level for r in results):
            raise _closes_over(self.label)
        return results

    def bind(self, primitive: _Custom[Rule], rule: Rule) -> Any:
        values = self.inputs.values
        top = max((v.owner for v in values if is_traced(v)), key=lambda t: t.level, default=None)
        params = {"rule": rule, "label": self.label, "in_rule": _rules.depth > 0}
        if top is None:
            outs = self.results(self.fun(*self.arguments(values)))
            if any(is_traced(out) for out in outs):  # they come from a closure, and may not be differentiated
                identity = stage(lambda *same: same, [type_of(out) for out in outs]).graph
                outs = custom_jvp_call(*outs, graphs=(identity,), closed=len(outs), **params)
        elif top.concrete and all(t.concrete for t in state.traces if t.level > top.level):
            self.level = top.level
            outs = primitive(*values, graphs=(), closed=0, **params)
        else:
            graph, self.closed = record_or_call_back(
                lambda *v: self.results(self.fun(*self.arguments(v))), self.inputs.types, self.label
            )
            outs = primitive(*self.closed, *values, graphs=(graph,), closed=len(self.closed), **params)
        assert self.outputs is not None
        return self.outputs.rebuild(outs, share=False)


class _CustomFunction(Generic[P, T]):
    __name__ = "the function"

    def __init__(self, fun: Callable[P, T], nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, fun, updated=())
        self.fun, self.nondiff_argnums = fun, tuple(nondiff_argnums)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        if not state.traces:
            return self.fun(*args, **kwargs)
        try:
            bound = signature_of(self.fun).bind(*args, **kwargs)
        except ValueError:  # a built-in function without a signature
            return self._traced(_RuleCall(self, args)) if not kwargs else self._refuse_keywords(kwargs)
        if isinstance(self.fun, FunctionType | Transformed):
            bound.apply_defaults()
        return self._refuse_keywords(bound.kwargs) if bound.kwargs else self._traced(_RuleCall(self, bound.args))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        if name := global_name(self):
            return name
        return super().__reduce_ex__(protocol)

    def _given(self) -> Sequence[Callable[..., Tree]]:
        raise NotImplementedError

    def _refuse_keywords(self, kwargs: Params) -> T:
        raise TypeError(f"{self.__name__} has a custom rule, so its arguments must be positional: {list(kwargs)}")

    def _traced(self, call: _RuleCall) -> T:
        raise NotImplementedError


class custom_vjp(_CustomFunction[P, T]):
    """Wrap a function so that its reverse-mode derivative comes from a rule that you give with ``defvjp``.

    Use it for a more stable or cheaper gradient, or for code that cannot be traced, such as a call into a C library.
    The function and both parts of its rule may call such code. They may not close over a differentiated value: pass it
    as an argument. Forward mode (``jvp``) cannot pass through the function, but ``hessian`` works if the rule can be
    traced. ``custom_jvp`` serves both modes.

    Args:
        fun: The function, without keyword-only parameters. Outside a transform it is simply called.
        nondiff_argnums: The positions of arguments that are not differentiated, such as options or functions.

    Examples:
        >>> @fg.custom_vjp
        ... def clip_gradient(x):
        ...     return x
        >>> clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (np.clip(g, -1, 1),))
        >>> fg.grad(lambda x: 5 * clip_gradient(x))(2.0)
        np.float64(1.0)
    """

    _rules: tuple[Callable[..., Tree], Callable[..., Tree]] | None = None

    def _given(self) -> Sequence[Callable[..., Tree]]:
        return self._rules or ()

    def defvjp(self, fwd: Callable[..., Tree], bwd: Callable[..., Tree]) -> None:
        """Set the reverse-mode rule.

        Args:
            fwd: ``fwd(*args)`` takes all the function's arguments and returns ``(result, residuals)``. The residuals
                are any tree of values that ``bwd`` needs.
            bwd: ``bwd(*nondiff_args, residuals, cotangent)`` returns a tuple with one gradient for each argument that
                is not in ``nondiff_argnums``. A gradient has the structure and shapes of its argument, and None means
                zero. ``cotangent`` has the structure of the result.
        """
        self._rules = fwd, bwd

    def _traced(self, call: _RuleCall) -> T:
        if self._rules is None:
            raise TypeError(f"{self.__name__} has no rule yet; give it one with .defvjp(fwd, bwd)")
        fwd, bwd = map(as_written, self._rules)

        def rule(*operands: Value) -> ForwardPass:
            k = len(call.closed)
            kept: list[Flat] = []

            def forward(*values: Value) -> Values:
                pair = fwd(*call.arguments(values))
                if not isinstance(pair, tuple | list) or len(pair) != 2:
                    raise TypeError(f"the fwd rule of {call.label} must return a pair (result, residuals)")
                kept[:] = [Flat(pair[1])]
                return call.results(pair[0]) + kept[0].values

            def backward(*values: Value) -> Values:
                assert call.outputs is not None
                cotangent = call.outputs.derivative(values[m:])
                gradients = bwd(*map(by_value, call.nondiff), kept[0].rebuild(values[:m]), cotangent)
                if not isinstance(gradients, tuple | list):
                    raise TypeError(f"the bwd rule of {call.label} must return a tuple with one entry per argument")
                found = call.inputs.conform(tuple(gradients), f"the bwd rule of {call.label}: gradient", True)
                return list(map(or_zeros, found, call.inputs.values))

            both = call.run(forward, operands[:k], operands[k:])
            m = len(kept[0].values)

            def pullback(*own: Value) -> Values:
                return [*(zeros(type_of(c)) for c in own[:k]), *call.run(backward, own[:k], own[k:])]

            return both[: len(both) - m], [*operands[:k], *both[len(both) - m :]], pullback

        return call.bind(custom_vjp_call, rule)


class custom_jvp(_CustomFunction[P, T]):
    """Wrap a function so that its derivative, in both modes, comes from a rule that you give with ``defjvp``.

    The rule is a Jacobian-vector product. Reverse mode transposes it, and higher derivatives differentiate it. The
    function and the rule may not close over a differentiated value: pass it as an argument.

    Args:
        fun: The function, without keyword-only parameters. Outside a transform it is simply called.
        nondiff_argnums: The positions of arguments that are not differentiated, such as options or functions.

    Examples:
        >>> @fg.custom_jvp
        ... def quantise(x):
        ...     return np.round(x)
        >>> @quantise.defjvp
        ... def straight_through(primals, tangents):
        ...     return quantise(*primals), tangents[0]
        >>> fg.grad(lambda x: quantise(x) ** 2)(2.2)
        np.float64(4.0)
    """

    _rule: Callable[..., Tree] | None = None

    def _given(self) -> Sequence[Callable[..., Tree]]:
        return [self._rule] if self._rule else []

    def defjvp(self, jvp: Callable[..., Tree]) -> Callable[..., Tree]:
        """Set the derivative rule. This method can be used as a decorator.

        Args:
            jvp: ``jvp(*nondiff_args, primals, tangents)`` returns ``(result, tangent)``. ``primals`` and ``tangents``
                are tuples with one entry for each argument that is not in ``nondiff_argnums``. The returned tangent
                must be linear in ``tangents``.

        Returns:
            ``jvp`` itself.
        """
        self._rule = jvp
        return jvp

    def _traced(self, call: _RuleCall) -> T:
        jvp = self._rule
        if jvp is None:
            raise TypeError(f"{self.__name__} has no rule yet; give it one with .defjvp(rule)")
        n = len(call.inputs.values)

        def both(*values: Value) -> Values:
            pair = as_written(jvp)(
                *map(by_value, call.nondiff), call.inputs.arguments(values[:n]), call.inputs.derivative(values[n:])
            )
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"the jvp rule of {call.label} must return a pair (result, tangent)")
            outs = call.results(pair[0])
            assert call.outputs is not None
            return [
                *outs,
                *map(or_zeros, call.outputs.conform(pair[1], f"the jvp rule of {call.label}: tangent"), outs),
            ]

        def rule(*operands: Value) -> Values:
            k = len(call.closed)
            return call.run(both, operands[:k], [*operands[k : k + n], *operands[2 * k + n :]])

        return call.bind(custom_jvp_call, rule)
