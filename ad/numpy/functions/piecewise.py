"""``np.piecewise``, whose functions each see only the elements that their condition selects.

Under a traced condition the number of selected elements is unknown. If a function's graph shows that it treats elements
independently, it runs on all of them and the result is masked. Any other function gets an array of run-time length.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.core import ArrayType, Tracer, concrete, is_concrete, type_of, zeros
from flatgrad.ad.core.dispatch import REGISTRY, implements
from flatgrad.ad.core.graph import Atom, Closure, Node, Var, stage
from flatgrad.ad.core.types import Array, ArrayLike, Value
from flatgrad.ad.numpy.functions.indexing import replaced, taken
from flatgrad.ad.numpy.handle import fitted, unwrap, wrap
from flatgrad.ad.numpy.values import asvalue, truth
from flatgrad.ad.primitives.control.branch import run_cond
from flatgrad.ad.primitives.elementwise import Elementwise

Piece = Callable[[Array], Array]
_PROBES = (1009, 1013)  # unusual lengths, which identify the axis of the elements in a probe's graph
# These primitives treat elements independently, provided that their results still have that axis.
_INDEPENDENT = {
    "reshape",
    "transpose",
    "broadcast",
    "copy",
    "barrier",
    "concatenate",
    "matmul",
    "sum",
    "prod",
    "max",
    "min",
}
_INDEPENDENT |= {"argmax", "argmin"}


@implements(np.piecewise, role="handles")
def piecewise(
    x: ArrayLike, condlist: Any, funclist: Sequence[ArrayLike | Callable[..., Array]], *args: object, **kw: object
) -> Array:
    x = asvalue(unwrap(x))
    is_list = isinstance(condlist, list | tuple) or np.ndim(condlist)
    is_single = not is_list or (x.ndim and not np.ndim(condlist[0]))
    conditions = [truth(unwrap(condition)) for condition in ([condlist] if is_single else condlist)]
    if len(funclist) == len(conditions) + 1:
        conditions.append(~functools.reduce(np.logical_or, conditions))
    if len(funclist) != len(conditions):
        raise ValueError(f"with {len(conditions)} condition(s), that many functions or one more are expected")
    result = zeros(type_of(x))
    for condition, given in zip(conditions, funclist, strict=True):
        if condition.shape != x.shape[: condition.ndim]:
            raise IndexError(f"a condition of shape {condition.shape} does not match an array of shape {x.shape}")
        rows = x.reshape(condition.size, *x.shape[condition.ndim :])
        piece = functools.partial(_call, given, args, kw) if callable(given) else asvalue(unwrap(given))
        result = _with_piece(result.reshape(rows.shape), rows, condition.reshape(-1), piece)
    return wrap(result.reshape(x.shape), always=bool(x.ndim))


def _call(function: Callable[..., Array], args: Sequence[object], kw: dict[str, object], rows: Array) -> Array:
    return function(rows, *args, **kw)


def _applied(piece: Piece, rows: Value) -> Value:
    return asvalue(unwrap(piece(wrap(rows))))


def _with_piece(result: Value, rows: Value, mask: Value, piece: Piece | Value) -> Value:
    """``result[mask] = piece(rows[mask])``."""

    def chosen(new: Value) -> Value:
        return np.where(mask.reshape(-1, *[1] * (rows.ndim - 1)), fitted(new, rows.shape, rows.dtype), result)

    if not callable(piece) and (piece.ndim < rows.ndim or len(piece) == 1):
        return chosen(piece)
    if is_concrete(mask) or not mask.size:
        places = np.flatnonzero(concrete(mask)) if mask.size else np.zeros(0, int)
        if callable(piece) and not places.size:
            return result
        new = _applied(piece, taken(rows, places)) if callable(piece) else piece
        return replaced(result, places, fitted(new, (places.size, *rows.shape[1:]), rows.dtype))
    probe = _probed(piece, rows) if callable(piece) else None
    if probe is None or not callable(piece):
        return REGISTRY["masked piece"].function(result, rows, mask, piece)
    with np.errstate(all="ignore"):
        if not any(node.primitive.effect or node.graphs for node in probe.graph.nodes):
            return chosen(_applied(piece, rows))
        # The function's checks and loops must see only selected elements, so replace the others by a selected one.
        own = taken(rows, np.where(mask, np.arange(mask.size), np.argmax(mask)))
        return run_cond(asvalue(mask.any()), lambda: [chosen(_applied(piece, own))], lambda: [result])[0]


def _probed(piece: Piece, rows: Value) -> Closure | None:
    """The graph of ``piece`` if it treats rows independently and does not depend on their number, and otherwise
    None."""
    outlines = []
    for count in _PROBES:
        try:
            with np.errstate(all="ignore"):
                closure = stage(lambda own: [_applied(piece, own)], [ArrayType((count, *rows.shape[1:]), rows.dtype)])
        except (ValueError, IndexError):  # the function assumes a particular length
            return None
        (out,), nodes = closure.graph.outputs, list(closure.graph.walk())
        is_aligned = count not in out.shape or (out.shape[0], len(out.shape)) == (count, rows.ndim)
        if not is_aligned or not all(_is_independent(node, count) for node in nodes):
            return None
        constants = [value for value in closure.captured if not isinstance(value, Tracer)]
        if any(count in value.shape and np.unique(value).size > 1 for value in constants):
            return None
        outlines.append(
            [(node.primitive, *map(_constant, node.inputs)) for node in nodes]
            + [np.unique(value).tobytes() if count in value.shape else value.tobytes() for value in constants]
            + [_constant(out)]
        )
    return closure if outlines[0] == outlines[1] else None


def _constant(atom: Atom) -> Hashable:
    return None if type(atom) is Var else repr(atom)


def _is_independent(node: Node, count: int) -> bool:
    primitive, first = node.primitive, node.inputs[0].shape if node.inputs else ()
    if node.graphs or primitive.name == "check" or not any(count in atom.shape for atom in node.inputs):
        return True
    if primitive.effect or any(out.shape.count(count) != 1 for out in node.outputs):
        return False
    if primitive.name in ("slice", "update"):
        return all(part == range(n) for part, n in zip(node.params["region"], first, strict=True) if n == count)
    if primitive.name in ("gather", "searchsorted"):  # a look-up in a table that lacks that axis
        return count not in first
    return isinstance(primitive, Elementwise) or primitive.name in _INDEPENDENT
