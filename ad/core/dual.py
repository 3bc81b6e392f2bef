"""Forward mode: an interpreter that carries a tangent beside each value."""

from typing import Any, TypeGuard

import numpy as np

from flatgrad.ad.core.history import Differentiating, Numbered
from flatgrad.ad.core.tape import no_derivative, vjp_flat
from flatgrad.ad.core.tracing import Primitive, is_inexact, is_weak, type_of, zeros
from flatgrad.ad.core.types import FlatFunction, Params, Value, Values
from flatgrad.ad.core.types import Tangents as Tangents


class Dual(Numbered):
    __slots__ = ("tangent",)

    def __init__(self, trace: Differentiating, primal: Value, tangent: Value) -> None:
        self.owner, self.primal, self.tangent, self.weak = trace, primal, tangent, is_weak(primal)
        self.shape, self.dtype = primal.shape, primal.dtype
        self.slot = trace.slots
        trace.slots += 1


class Forward(Differentiating):
    name = "jvp"

    def owns(self, value: Value) -> TypeGuard[Dual]:
        return type(value) is Dual and value.owner is self

    def pair(self, primal: Value, tangent: Value | None) -> Value:
        return primal if tangent is None or not is_inexact(primal.dtype) else Dual(self, primal, tangent)

    def split(self, values: Values) -> tuple[list[Value], list[Value | None]]:
        primals = [v.primal if self.owns(v) else v for v in values]
        return primals, [v.tangent if self.owns(v) else None for v in values]

    def differentiate(self, primitive: Primitive, args: Values, params: Params) -> Value | list[Value]:
        primals, tangents = self.split(args)
        if not primitive.differentiable:
            return primitive(*primals, **params)
        answer = primitive.jvp(primals, tangents, **params)
        if answer is NotImplemented:
            answer = transpose_vjp(primitive, primals, tangents, params)
        result, tangent = answer
        if primitive.multiple:
            return [self.pair(r, t) for r, t in zip(result, tangent, strict=True)]
        return self.pair(result, tangent)


def jvp_flat(f: FlatFunction, args: Values, tangents: Tangents) -> tuple[list[Value], list[Value | None]]:
    """The results of ``f`` and their tangents; None stands for zero."""
    with Forward() as trace:
        return trace.split(f(*[trace.pair(a, t) for a, t in zip(args, tangents, strict=True)]))


def transpose_vjp(primitive: Primitive, args: list[Value], tangents: Tangents, params: Params) -> Any:
    """Forward mode for a primitive that gives only its pullback, which is linear in the cotangents."""
    if type(primitive).vjp is Primitive.vjp:
        raise no_derivative(primitive)
    call: FlatFunction = primitive if primitive.multiple else lambda *a, **p: [primitive(*a, **p)]
    results, pullback = vjp_flat(lambda *a: call(*a, **params), args, [t is not None for t in tangents])
    active = [is_inexact(r.dtype) for r in results]
    origin = [zeros(type_of(r)) if flag else None for r, flag in zip(results, active, strict=True)]
    with np.errstate(all="ignore"):
        pushed = vjp_flat(lambda *g: pullback(g), origin, active)[1](tangents)
    return (results, pushed) if primitive.multiple else (results[0], pushed[0])
