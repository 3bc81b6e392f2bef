"""Derivatives of programs that are smooth at a point where one of their operations is not.

A square root has no derivative at 0 but its square has one, which the chain rule cannot find. So a derivative's trace
tracks each root through scaling and rearrangement. Where a root is multiplied by itself, the zeros of the result are
recomputed from the radicand. Likewise, a minimum of a maximum is made constant where the two bounds are equal.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flatgrad.ad.core import Primitive, Tracer, concrete, is_concrete, with_weak
from flatgrad.ad.core.history import Differentiating, Numbered, Source
from flatgrad.ad.core.shapes import broadcasted, reshaped
from flatgrad.ad.core.types import Params, Value, Values
from flatgrad.ad.primitives import elementwise as e
from flatgrad.ad.primitives.indexing import gather
from flatgrad.ad.primitives.products import matmul

_MAX_STEPS = 8  # operations after which a root is no longer tracked, so that a loop retains nothing

Thunk = Callable[[], Value]


class Root(NamedTuple):
    """A value known to equal ``factor() * radicand() ** (1 / degree)``.

    ``places()`` gives the position of each element in the original root, which the trace knows as ``source``. All three
    are computed lazily, and broadcast to the value's shape.
    """

    source: Source
    degree: int
    radicand: Thunk
    factor: Thunk
    places: Thunk
    steps: int = 0
    moved: bool = False


def _squared(x: Value) -> Value:
    return e.real(x) ** 2 + e.imag(x) ** 2 if x.dtype.kind == "c" else x**2


# For each kind of root, its degree and a function for its radicand.
_ROOTS: dict[Primitive, tuple[int, Callable[..., Value]]] = {
    e.sqrt: (2, lambda x: x),
    e.length: (2, lambda x: x),
    e.absolute: (2, _squared),
    e.TABLE["hypot"]: (2, lambda x, y: x**2 + y**2),
    e.TABLE["cbrt"]: (3, lambda x: x),
}
# Even functions as series in the square of their operand, which are exact up to the sixth derivative.
_EVEN: dict[Primitive, Callable[[Value], Value]] = {
    e.TABLE["cos"]: lambda q: 1 - q / 2 * (1 - q / 12 * (1 - q / 30)),
    e.TABLE["cosh"]: lambda q: 1 + q / 2 * (1 + q / 12 * (1 + q / 30)),
}
_OPPOSITE: dict[Primitive, Primitive] = {e.maximum: e.minimum, e.minimum: e.maximum}


def _number(x: Value) -> float | None:
    return None if isinstance(x, Tracer) or x.shape or x.dtype.kind == "c" else float(x)


def _new_root(trace: Differentiating, primitive: Primitive, args: Values, out: Value) -> Root | None:
    if primitive is e.power and _number(args[1]) == 0.5:
        primitive, args = e.sqrt, args[:1]
    if primitive not in _ROOTS:
        return None
    (degree, under), shape, one = _ROOTS[primitive], out.shape, out.dtype.type(1)

    def places() -> Value:
        return np.arange(math.prod(shape)).reshape(shape)[()]

    return Root(trace.source(out), degree, lambda: under(*args), lambda: one, places)


def _propagated(primitive: Primitive, args: Values, params: Params, root: Root, position: int) -> Root | None:
    """The Root of the result, if it is still a multiple of the root in operand ``position``, and otherwise None."""
    shape, others, factor = args[position].shape, [*args[:position], *args[position + 1 :]], root.factor
    root = root._replace(steps=root.steps + 1)
    if primitive in (e.multiply, e.negative) or (primitive is e.divide and position == 0):
        return root._replace(factor=lambda: primitive(factor(), *others))
    if not primitive.view and primitive is not gather:
        return None

    def moved(part: Thunk) -> Thunk:
        return lambda: primitive(broadcasted(part(), shape), *others, **params)

    return root._replace(radicand=moved(root.radicand), factor=moved(factor), places=moved(root.places), moved=True)


def _at(where: Value, smooth: Thunk, out: Value) -> Value:
    """``out``, replaced by ``smooth()`` where ``where`` is true."""
    if is_concrete(where) and not concrete(where).any():
        return out
    return e.where(where, smooth(), out)


def _product(a: Value, b: Value, first: Root, second: Root, out: Value) -> Value:
    meet = (a == 0) & (b == 0)
    if first.moved or second.moved:
        meet = meet & (first.places() == second.places())
    return _at(meet, lambda: first.factor() * second.factor() * first.radicand(), out)


def _inner_product(a: Value, b: Value, first: Root, second: Root, out: Value) -> Value:
    """``_product`` for a row times a column."""

    def row(part: Thunk) -> Thunk:
        return lambda: reshaped(broadcasted(part(), b.shape), a.shape)

    second = second._replace(factor=row(second.factor), places=row(second.places), moved=True)
    b_row = reshaped(b, a.shape)
    plain = a * b_row
    mended = _product(a, b_row, first, second, plain)
    return (
        out
        if mended is plain
        else _at(np.any(a == 0, -1, keepdims=True), lambda: np.sum(mended, -1, keepdims=True), out)
    )


def _power(x: Value, root: Root, exponent: float | None, out: Value) -> Value:
    if not exponent or exponent < 0 or exponent % root.degree:
        return out
    n = int(exponent)
    return _at(x == 0, lambda: root.factor() ** n * root.radicand() ** (n // root.degree), out)


def _past_roots(trace: Differentiating, primitive: Primitive, args: Values, params: Params, out: Numbered) -> Value:
    roots: list[Root | None] = [getattr(a, "root", None) if trace.owns(a) else None for a in args]
    first, second = roots[0], roots[-1]
    if first and primitive in (e.square, e.power) and (primitive is e.square or _number(args[1]) != 0.5):
        return _power(args[0], first, 2 if primitive is e.square else _number(args[1]), out)
    if first and first.degree == 2 and primitive in _EVEN:
        return _at(args[0] == 0, lambda: _EVEN[primitive](first.factor() ** 2 * first.radicand()), out)
    if first and second and primitive in (e.multiply, matmul) and first.degree == 2:
        if primitive is e.multiply and trace.same(first.source, second.source):
            return _product(args[0], args[1], first, second, out)
        if primitive is matmul and out.shape[-2:] == (1, 1) and trace.same(first.source, second.source):
            return _inner_product(args[0], args[1], first, second, out)
    found = _new_root(trace, primitive, args, out)
    for position, root in enumerate(roots):
        if root and not found and root.steps < _MAX_STEPS:
            found = _propagated(primitive, args, params, root, position)
    if found:
        out.root, trace.mend = found, mend
    return out


def _between_equal_bounds(trace: Differentiating, primitive: Primitive, args: Values, out: Value) -> Value:
    """Where ``low == high``, give ``minimum(maximum(x, low), high)`` the derivative of the bound, even if ``x`` equals
    it too."""
    for inner, bound in (args, args[::-1]):
        origin = trace.origin(trace.source(inner))
        if origin is None or origin.primitive is not _OPPOSITE[primitive]:
            continue
        for other in origin.sources:
            if trace.owns(bound) and trace.same(other, trace.source(bound)):
                return _at(out == bound, lambda bound=bound: bound, out)  # type: ignore[misc]
            if not trace.owns(bound) and not isinstance(other, int):
                equal = other == bound
                if isinstance(equal, Tracer) or equal.any():
                    return _at(equal, lambda: e.stop_gradient(out), out)
    return out


def mend(trace: Differentiating, primitive: Primitive, args: Values, params: Params, out: Numbered) -> Value:
    """Return ``out``, the result of a primitive, or an equal value whose derivative is right at a kink."""
    if not primitive.mend and not any(hasattr(a, "root") for a in args):
        return out
    trace.mending, args = True, [with_weak(a, False) for a in args]
    try:
        with np.errstate(all="ignore"):
            if primitive in _OPPOSITE:
                return _between_equal_bounds(trace, primitive, args, out)
            return _past_roots(trace, primitive, args, params, out)
    finally:
        trace.mending = False


for _primitive in (*_ROOTS, *_OPPOSITE, e.power):
    _primitive.mend = mend
