"""Tiling rules: how each primitive runs on a tile of its operands' rows."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from flatgrad.ad.compiler.graph.simplify import COMBINERS
from flatgrad.ad.core import shapes
from flatgrad.ad.core.graph import Node
from flatgrad.ad.core.types import Params, Shape
from flatgrad.ad.primitives.cost import size
from flatgrad.ad.primitives.elementwise import Elementwise
from flatgrad.ad.primitives.indexing import gather, scatter, slice_, update
from flatgrad.ad.primitives.products import matmul
from flatgrad.ad.primitives.windows import unfold

_SHARED_MATRIX = 2**14  # elements up to which a matrix may be read, or added to, by every tile
_FEWEST_ROWS = 16  # of a tile in a product
# The same limit for tiles with so many rows that they amortise loading the matrix.
_CACHED_MATRIX, _MANY_ROWS = 2**18, 192
_TERMS = 4  # terms per element of a scatter-add from which each tile may have its own partial result
Length = Callable[[int], int]  # from the length of an axis to that of a tile along it


class RowTiles(NamedTuple):
    """``number`` tiles of equal length. With ``only``, just axes of that length are tiled, and some rows are left
    over."""

    number: int
    only: int | None = None

    def fit(self, length: int) -> bool:
        return length == self.only if self.only else length % self.number == 0

    def each(self, length: int) -> int:
        return length // self.number // 16 * 16 if self.only else length // self.number

    def rest(self, length: int) -> int:
        return length - self.number * self.each(length)


class TileAxes(NamedTuple):
    """The tiled axis of each operand of a node, and of its result. None for an operand that all tiles share, and for a
    result that is a partial reduction."""

    operands: Sequence[int | None]
    result: int | None


def along(node: Node, axis: int) -> TileAxes:
    """Tile an elementwise node along this axis of its result."""
    back = axis - len(node.outputs[0].shape)
    return TileAxes(
        [len(a.shape) + back if a.shape[back:][:1] > (1,) and len(a.shape) >= -back else None for a in node.inputs],
        axis,
    )


def tile_axes(node: Node, position: int, axis: int, tiles: RowTiles) -> TileAxes | None:
    """How to tile a node whose operand at ``position`` is tiled along ``axis``. None if it cannot be."""
    if len(node.outputs) != 1:
        return None
    primitive, params, x, (out,) = node.primitive, node.params, node.inputs[position], node.outputs
    if isinstance(primitive, Elementwise) or primitive is shapes.broadcast:
        return along(node, axis + len(out.shape) - len(x.shape))
    if primitive in COMBINERS:
        return TileAxes([axis], None if axis in params["axes"] else axis - sum(a < axis for a in params["axes"]))
    if primitive is shapes.transpose:
        return TileAxes([axis], params["axes"].index(axis))
    if primitive is shapes.reshape:
        before = math.prod(x.shape[:axis])
        fits = (k for k, n in enumerate(out.shape) if math.prod(out.shape[:k]) == before and tiles.fit(n))
        return next((TileAxes([axis], k) for k in fits), None)
    if primitive is slice_ and params["region"][axis] == range(x.shape[axis]):
        return TileAxes([axis], sum(isinstance(part, range) for part in params["region"][:axis]))
    if primitive is unfold and axis != params["axis"]:
        return TileAxes([axis], axis + (axis > params["axis"]))
    if primitive is update:
        region = params["region"]
        kept = [k for k, part in enumerate(region) if isinstance(part, range)]
        own = kept[axis] if position else axis
        return TileAxes([own, kept.index(own)], own) if region[own] == range(out.shape[own]) else None
    if primitive in (gather, scatter):
        return _of_picks(node, axis) if position else None
    if primitive is shapes.concatenate and axis != params["axis"]:
        return TileAxes([axis] * len(node.inputs), axis)
    return _of_product(node, position, axis, tiles) if primitive is matmul else None


def _of_product(node: Node, position: int, axis: int, tiles: RowTiles) -> TileAxes | None:
    (a, b), rank = node.inputs, len(node.outputs[0].shape)
    if axis < rank - 2:
        return TileAxes([axis, axis], axis)
    is_last = axis == rank - 1
    if is_last != bool(position):
        cut, shared = TileAxes([rank - 1, rank - 2], None), node.outputs[0]
    else:
        cut, shared = (TileAxes([None, axis], axis), a) if position else (TileAxes([axis, None], axis), b)
    rows = tiles.each(node.inputs[position].shape[axis])
    is_small = size(shared) <= _SHARED_MATRIX and rows >= _FEWEST_ROWS
    return cut if is_small or (rows >= _MANY_ROWS and size(shared) <= _CACHED_MATRIX) else None


def _of_picks(node: Node, axis: int) -> TileAxes | None:
    if axis >= len(node.inputs[-1].shape):
        return None
    operands = [None, *[axis] * (len(node.inputs) - 1)]
    if node.primitive is gather:
        return TileAxes(operands, axis)
    total, terms = node.inputs[:2]
    is_worth = node.params["add"] and total.dtype.kind == "f" and _TERMS * size(total) <= size(terms)
    return TileAxes(operands, None) if is_worth else None


def shrunk(shape: Shape, axis: int | None, length: Length) -> Shape:
    return tuple(length(n) if k == axis else n for k, n in enumerate(shape))


def tile_params(node: Node, cut: TileAxes, length: Length) -> Params:
    """The node's parameters, for one tile."""
    if "shape" in node.params:
        return {"shape": shrunk(node.params["shape"], cut.result, length)}
    if node.primitive in (slice_, update):
        parts = enumerate(node.params["region"])
        return {**node.params, "region": tuple(range(length(len(p))) if k == cut.operands[0] else p for k, p in parts)}
    return node.params
