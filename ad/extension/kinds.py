"""The table of piecewise-smooth primitives, such as comparisons, ``floor`` and ``abs``.

A node of such a primitive is a *switch*, and its *mode* says which piece applies. Its *residual* is a smooth function
that marks the boundary between pieces, as ``x - y`` does for ``x < y``. A switch that has a residual can be *locked*:
evaluated in a given mode whatever its operands are. For any other, the mode can only be read.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flatgrad.ad.core.graph import Node
from flatgrad.ad.core.shapes import moveaxis
from flatgrad.ad.core.types import Shape, Value, Values
from flatgrad.ad.primitives.elementwise import converted
from flatgrad.ad.primitives.indexing import gather
from flatgrad.ad.primitives.sorting import argsort

_MOST_SORTED = 128  # the longest row whose sort order is locked, with a mode for each pair
# Not differentiable, but no switch.
_WITHOUT_MODE = {"stop_gradient", "lu", "frontal_factors", "product_error", "length"}
_CUT_ALONG_AN_AXIS = {"log", "sqrt", "power", "loggamma", "lambertw"}  # they have a branch cut on the real axis


class SwitchKind(NamedTuple):
    """How to read and lock one primitive. The signatures are ``residual(mode, *operands)``, ``mode(result, *operands)``
    and ``result(mode, *operands)``. ``shape`` maps the shape of the result to that of the mode."""

    residual: Callable[..., Value] | None
    mode: Callable[..., Value] = lambda result, *_: result
    result: Callable[..., Value] = lambda mode, *_: mode
    shape: Callable[[Shape], Shape] = lambda shape: shape
    is_kink: bool = False  # only the slope jumps
    is_usually_continuous: bool = False  # as for the argsort inside a sort, whose result does not jump


def _between_knots(mode: Value, table: Value, x: Value) -> Value:
    """The residual of ``searchsorted``, which vanishes at both ends of the interval that ``mode`` selects."""

    def distance(i: Value) -> Value:
        inside = np.clip(i, 0, table.size - 1)
        knot = gather(table, inside, axes=(0,))
        return np.where((i == inside) & np.isfinite(knot), x - knot, 1)

    return distance(mode - 1) * distance(mode)


def _chosen(mode: Value, x: Value) -> Value:
    return np.sum(np.where(np.arange(x.shape[-1]) == mode[..., None], x, 0), -1)


def _arg_extremum(sign: int) -> SwitchKind:
    """``argmax`` or, with a negative sign, ``argmin``. The residual is the margin over the second best element."""

    def lead(mode: Value, x: Value) -> Value:
        others = np.where(np.arange(x.shape[-1]) == mode[..., None], -np.inf, sign * x)
        return sign * _chosen(mode, x) - np.max(others, -1)

    return SwitchKind(lead, lambda _, x: np.argmax(sign * x, -1), is_usually_continuous=True)


def _side(sign: int) -> SwitchKind:
    def result(mode: Value, x: Value, y: Value) -> Value:
        return np.where(mode == 0, (x + y) / 2, np.where(sign * mode > 0, x, y))

    return SwitchKind(COMPARISON.residual, lambda _, x, y: np.sign(x - y), result, is_kink=True)


def _inversions(_: Value, x: Value) -> Value:
    return (x[..., :, None] > x[..., None, :]) & ~np.tri(x.shape[-1], dtype=bool)


def _order(inversions: Value, x: Value) -> Value:
    return argsort(np.arange(x.shape[-1]) + np.sum(inversions, -1) - np.sum(inversions, -2))


def _unwrapped(is_below: Value, y: Value, x: Value) -> Value:
    is_past_cut = (x < 0) & (np.signbit(y) != is_below)
    return np.arctan2(y, x) + np.where(is_past_cut, np.where(is_below, -2 * np.pi, 2 * np.pi), 0)


COMPARISON, _ROUNDING, _UNLOCKED = SwitchKind(lambda _, x, y: x - y), SwitchKind(lambda _, x: x), SwitchKind(None)
_REMAINDER = SwitchKind(lambda _, x, y: x / y, lambda out, x, y: np.rint((x - out) / y), lambda n, x, y: x - n * y)
_KINDS = {
    **dict.fromkeys(["less", "less_equal", "greater", "greater_equal", "equal", "not_equal"], COMPARISON),
    **dict.fromkeys(["sign", "signbit", "floor", "ceil", "trunc", "rint"], _ROUNDING),
    **dict.fromkeys(["remainder", "fmod"], _REMAINDER),
    "floor_divide": SwitchKind(_REMAINDER.residual),
    "copysign": SwitchKind(lambda _, x, y: y, lambda _, x, y: np.signbit(y), lambda s, x, y: np.abs(x) * (1 - 2 * s)),
    "searchsorted": SwitchKind(_between_knots),
    "arctan2": SwitchKind(lambda _, y, x: y, lambda _, y, x: np.signbit(y), _unwrapped, is_usually_continuous=True),
    "argmax": _arg_extremum(1),
    "argmin": _arg_extremum(-1),
    "argsort": SwitchKind(
        lambda _, x: x[..., :, None] - x[..., None, :],
        _inversions,
        _order,
        lambda shape: (*shape, shape[-1]),
        is_usually_continuous=True,
    ),
    "maximum": _side(1),
    "minimum": _side(-1),
    "absolute": SwitchKind(_ROUNDING.residual, lambda _, x: np.sign(x), lambda sign, x: sign * x, is_kink=True),
    "max": _arg_extremum(1)._replace(result=_chosen, is_kink=True),
    "min": _arg_extremum(-1)._replace(result=_chosen, is_kink=True),
    **dict.fromkeys(["running_maximum", "running_minimum"], SwitchKind(None, lambda out, x: out == x, is_kink=True)),
}


def kind_of(node: Node) -> SwitchKind | None:
    """The node's kind of switch, or None if it is smooth. An unlisted primitive without a derivative is assumed to
    jump."""
    name, operand, result = node.primitive.name, node.inputs[0], node.outputs[0]
    if 0 in result.shape or 0 in operand.shape or name in _WITHOUT_MODE:
        return None
    if name == "cast":
        return _ROUNDING if result.dtype.kind in "iu" else None
    if operand.dtype.kind == "c" and node.primitive.differentiable:
        return SwitchKind(None, lambda _, z, *rest: np.signbit(z.imag)) if name in _CUT_ALONG_AN_AXIS else None
    if name in ("max", "min", "argmax", "argmin", "argsort") and np.prod(_reduced(node)) == 1:
        return None
    if operand.dtype.kind == "c" or (name == "argsort" and operand.shape[-1] > _MOST_SORTED):
        return _UNLOCKED
    return _KINDS.get(name) or (None if node.primitive.differentiable else _UNLOCKED)


def _reduced(node: Node) -> list[int]:
    return [node.inputs[0].shape[axis] for axis in node.params.get("axes", [-1])]


def kind_operands(node: Node, operands: Values) -> Values:
    """The operands in the form that a SwitchKind takes: the axes of a reduction are merged into one last axis."""
    if "axes" not in node.params:
        return operands
    axes = node.params["axes"]
    return [moveaxis(operands[0], axes, range(-len(axes), 0)).reshape(*node.outputs[0].shape, -1)]


def digest(modes: Value) -> Value:
    """A hash of the modes: one float that changes whenever any of them does."""
    numbers = converted(modes, np.dtype(np.float64)).reshape(-1)
    return np.sum((np.where(np.isfinite(numbers), numbers, 0) + 2) * np.sqrt(np.arange(numbers.size) + np.pi))
