"""Array of structures to structure of arrays: an array with short axes, such as points in space or a field's
components, is split into one *column* for each element of those axes.

Sums and products along the short axes become straight-line code on columns of one shape, which fuses into one kernel
with its intermediates in registers. The zeros and ones of a constant, such as a Jacobian's basis, fold away.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.compiler.graph.simplify import COMBINERS, Builder
from flatgrad.ad.core import Shape, shapes
from flatgrad.ad.core.graph import Atom, Graph, Node, Var, prune, variables
from flatgrad.ad.primitives.control.loop import loop
from flatgrad.ad.primitives.control.mapping import mapped
from flatgrad.ad.primitives.elementwise import Elementwise, accumulate, add, has_arithmetic, multiply
from flatgrad.ad.primitives.indexing import as_index, gather, slice_, update
from flatgrad.ad.primitives.products import matmul

_TINY, _SHORT = 4, 16  # the longest axis that is split for arithmetic, and for data movement
_FIELD = 1024  # elements of a component, from which short axes are computed on too
_MOST_COLUMNS = 48  # of one array
_MOST_OPERATIONS = 4000  # that one connected component may expand to
_MOVES = (shapes.reshape, shapes.transpose, shapes.broadcast, shapes.concatenate, slice_, update, accumulate)


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length > _SHORT]


def _grid(shape: Shape) -> Shape:
    """The shape of an array of columns, in which the long axes have length 1."""
    return tuple(1 if length > _SHORT else length for length in shape)


def _lengths(shape: Shape) -> Shape:
    return tuple(length for length in shape if length > _SHORT)


def _has_columns(atom: Atom, longest: int) -> bool:
    grid = _grid(atom.shape)
    return 0 < math.prod(grid) <= _MOST_COLUMNS and max(grid, default=1) <= longest and has_arithmetic(atom.dtype)


def _before_long(shape: Shape) -> list[tuple[int, int]]:
    return [(math.prod(shape[:axis]), shape[axis]) for axis in _long_axes(shape)]


def _splits(node: Node, longest: int = _TINY) -> bool:
    """Whether a node can be split: it acts uniformly and independently along its long axes, or reduces over them."""
    primitive, params = node.primitive, node.params
    if len(node.outputs) != 1 or not node.inputs:
        return False
    x, (out,) = node.inputs[0], node.outputs
    atoms = [*node.inputs[primitive is gather :], out]
    if not all(_has_columns(atom, _SHORT if primitive in _MOVES else longest) for atom in atoms):
        return False
    if primitive in COMBINERS:
        return bool(_long_axes(x.shape))
    if not (long := _long_axes(out.shape)):
        return False
    if primitive is gather:
        return long[-1] < len(node.inputs[1].shape)
    if primitive is shapes.reshape:
        return _before_long(x.shape) == _before_long(out.shape)
    if primitive in (slice_, update):
        return all(params["region"][axis] == range(x.shape[axis]) for axis in _long_axes(x.shape))
    if primitive is matmul:
        return 0 < x.shape[-1] <= _TINY and (len(long) == 1 or long[-1] < len(out.shape) - 2)
    return isinstance(primitive, Elementwise) or (primitive in _MOVES and params.get("axis") not in long)


def _mixes(node: Node) -> bool:
    """Whether a node combines columns, which unsplit would stop fusion across it."""
    is_sum = node.primitive in COMBINERS and any(1 < node.inputs[0].shape[a] <= _TINY for a in node.params["axes"])
    return is_sum or node.primitive is matmul


def _fills_a_field(node: Node) -> bool:
    """Whether a node assembles a large array from components that were computed one by one."""
    if node.primitive not in (update, shapes.concatenate) or not (shape := node.outputs[0].shape):
        return False
    is_one = len(node.inputs) == shape[0] if node.primitive is not update else type(node.params["region"][0]) is int
    return is_one and _TINY < shape[0] <= _SHORT and math.prod(_lengths(shape)) == math.prod(shape[1:]) >= _FIELD


def _chosen(graph: Graph, is_reason: Callable[[Node], bool], longest: int) -> set[Var]:
    """The results of the nodes to split: the connected components that contain a node for which ``is_reason``."""
    if not any(map(is_reason, graph.nodes)):
        return set()
    nodes = {node.outputs[0]: node for node in graph.nodes if _splits(node, longest)}
    neighbours: dict[Var, list[Var]] = {var: [] for var in nodes}
    for var, node in nodes.items():
        for source in variables(node.inputs):
            if source in nodes and math.prod(_grid(source.shape)) > 1:
                neighbours[var].append(source)
                neighbours[source].append(var)
    chosen, seen = set[Var](), set[Var]()
    for first in (var for var, node in nodes.items() if is_reason(node) and var not in seen):
        stretch = [first]
        seen.add(first)
        for var in stretch:
            stretch += (new := [other for other in dict.fromkeys(neighbours[var]) if other not in seen])
            seen.update(new)
        if sum(math.prod(_grid(var.shape)) for var in stretch if not nodes[var].primitive.view) <= _MOST_OPERATIONS:
            chosen.update(stretch)
    return chosen


def _shared(node: Node) -> Sequence[Atom]:
    """The operands of a loop, a map or a branch that are the first inputs of its graphs."""
    if node.primitive is loop:
        return node.params["sizes"].operands(node.inputs).constants
    return node.inputs[: node.params["constants"]] if node.primitive is mapped else node.inputs[1:]


def _each(f: Callable[..., Atom], *grids: np.ndarray) -> np.ndarray:
    """``np.frompyfunc`` would turn NumPy's scalars into Python's."""
    grids = np.broadcast_arrays(*grids)
    found = np.empty(grids[0].shape, object)
    for index in np.ndindex(found.shape):
        found[index] = f(*(grid[index] for grid in grids))
    return found


class _Splitter:
    """A column is a scalar, or an atom with only the long axes. An axis along which it is constant may have length
    1."""

    def __init__(self, graph: Graph, constants: dict[Var, Any]) -> None:
        self.graph, self.constants, self.build = graph, constants, Builder(False, math.inf)
        self.wholes: dict[Var, Atom] = {var: var for var in graph.inputs}
        self.grids: dict[Var, np.ndarray] = {}

    def run(self) -> Graph:
        chosen, build = _chosen(self.graph, _mixes, _TINY) | _chosen(self.graph, _fills_a_field, _SHORT), self.build
        for node in self.graph.nodes:
            build.line, params = node.line or build.line, node.params
            if not chosen.isdisjoint(node.outputs):
                self.grids[node.outputs[0]] = self._split(node)
                continue
            if node.primitive.view and variables(node.inputs[:1]) and node.inputs[0] in self.constants:
                self.constants[node.outputs[0]] = node.primitive.evaluate(self.constants[node.inputs[0]], **params)
            if node.graphs:
                given = [self.constants.get(a) if type(a) is Var else None for a in _shared(node)]
                params = node.with_graphs(functools.partial(by_columns, captured=given)).params
            results = build.append(node.primitive, list(map(self._whole, node.inputs)), params)
            self.wholes.update(zip(node.outputs, results, strict=True))
        return Graph(self.graph.inputs, build.nodes, list(map(self._whole, self.graph.outputs)))

    def _whole(self, atom: Atom) -> Atom:
        """The atom reassembled from its columns, each of which is contiguous in it."""
        if type(atom) is Var and atom not in self.wholes:
            build, long = self.build, _long_axes(atom.shape)
            length, short = [atom.shape[a] for a in long], [a for a in range(len(atom.shape)) if a not in long]
            rows = [build(shapes.broadcast, x, shape=(1, *length)) for x in self.grids[atom].flat]
            joined = build(shapes.concatenate, *rows, axis=0) if len(rows) > 1 else rows[0]
            joined = build(shapes.reshape, joined, shape=(*(atom.shape[a] for a in short), *length))
            self.wholes[atom] = build(shapes.transpose, joined, axes=shapes.inverse([*short, *long]))
        return self.wholes[atom] if type(atom) is Var else atom

    def _columns(self, atom: Atom) -> np.ndarray:
        if type(atom) is Var and atom in self.grids:
            return self.grids[atom]
        grid, long = np.empty(_grid(atom.shape), object), _long_axes(atom.shape)
        for index in np.ndindex(grid.shape):
            region = tuple(range(atom.shape[axis]) if axis in long else k for axis, k in enumerate(index))
            if type(atom) is Var and atom in self.constants and not long and self.constants[atom][index] in (-1, 0, 1):
                grid[index] = np.asarray(self.constants[atom])[index]
            else:
                grid[index] = (
                    self.build(slice_, self._whole(atom), region=region)
                    if len(region) > len(long)
                    else self._whole(atom)
                )
        return grid

    def _aligned(self, atom: Atom, shape: Shape) -> np.ndarray:
        """The atom's columns, reshaped to broadcast against those of an array of this shape."""
        own = [axis + len(shape) - len(atom.shape) for axis in _long_axes(atom.shape)]

        def aligned(column: Atom) -> Atom:
            lengths = dict(zip(own, column.shape, strict=False))
            wanted = tuple(lengths.get(axis, 1) for axis in _long_axes(shape))
            return self.build(shapes.reshape, column, shape=wanted) if column.shape else column

        return self._columns(atom) if own == _long_axes(shape) else _each(aligned, self._columns(atom))

    def _split(self, node: Node) -> np.ndarray:
        primitive, params, build = node.primitive, node.params, self.build
        shape = _grid(node.outputs[0].shape)
        if isinstance(primitive, Elementwise) or primitive is shapes.broadcast:
            grids = [self._aligned(atom, node.outputs[0].shape) for atom in node.inputs]
            if primitive is shapes.broadcast:
                return np.broadcast_to(grids[0], shape)
            return _each(functools.partial(build, primitive, **params), *grids)
        if primitive is gather:
            return self._gathered(node).reshape(shape)
        x, *others = grids = list(map(self._columns, node.inputs))
        if primitive in COMBINERS:
            return self._reduced(node, x).reshape(shape)
        if primitive is matmul:
            terms = _each(functools.partial(build, multiply), x[..., None], others[0][..., None, :, :])
            return _each(self._folding(add), *np.moveaxis(terms, -2, 0))
        if primitive in (slice_, update):
            index = (
                *as_index(tuple(range(1) if type(p) is range and len(p) > _SHORT else p for p in params["region"])),
                ...,
            )
            if primitive is slice_:
                return x[index]
            x = x.copy()
            x[index] = (
                _each(functools.partial(build, self._sum(node)), x[index], others[0]) if params["add"] else others[0]
            )
            return x
        if primitive is shapes.concatenate:
            return np.concatenate(grids, params["axis"])
        if primitive is shapes.transpose:
            long = _long_axes(node.inputs[0].shape)
            axes = tuple(long.index(axis) for axis in params["axes"] if axis in long)
            return _each(
                lambda own: build(primitive, own, axes=axes) if own.shape else own, x.transpose(params["axes"])
            )
        return x.reshape(shape)

    def _sum(self, node: Node) -> Elementwise:
        """The addition to use. In a backward pass it is ``accumulate``, which lets zero terms be dropped."""
        is_derivative = node.outputs[0].dtype.kind in "fc" and node.is_backward
        return accumulate if is_derivative else add

    def _folding(self, combiner: Elementwise) -> Callable[..., Atom]:
        return lambda *terms: functools.reduce(functools.partial(self.build, combiner), terms)

    def _reduced(self, node: Node, x: np.ndarray) -> np.ndarray:
        axes, shape, combiner = node.params["axes"], node.inputs[0].shape, COMBINERS[node.primitive]
        terms = np.moveaxis(x, axes, range(len(axes))).reshape(math.prod(x.shape[a] for a in axes), -1)
        found = _each(self._folding(self._sum(node) if combiner is add else combiner), *terms)
        long = tuple(k for k, axis in enumerate(_long_axes(shape)) if axis in axes)
        if long:
            whole = functools.partial(self.build, shapes.broadcast, shape=_lengths(shape))
            return _each(lambda own: self.build(node.primitive, whole(own), axes=long), found)
        if combiner is add and self._sum(node) is add:  # a sum starts from +0
            return _each(lambda own: self.build(add, own, own.dtype.type(0)), found)
        return found

    def _gathered(self, node: Node) -> np.ndarray:
        """Gather each column from a slice of the array. Constant indices go into the slice."""
        x, axes, build = self._whole(node.inputs[0]), node.params["axes"], self.build
        others = [axis for axis in range(len(x.shape)) if axis not in axes]
        indices, found = list(map(self._columns, node.inputs[1:])), list[Atom]()
        for position in np.ndindex(indices[0].shape):
            picks: dict[int, Atom] = {axis: grid[position] for axis, grid in zip(axes, indices, strict=True)}
            known = {a: int(np.clip(i, 0, x.shape[a] - 1)) for a, i in picks.items() if type(i) is not Var}
            moving = [axis for axis in sorted(axes) if axis not in known]
            shape = np.broadcast_shapes(*(picks[axis].shape for axis in moving))
            given = [build(shapes.broadcast, picks[axis], shape=shape) for axis in moving]
            for rest in np.ndindex(*(x.shape[axis] for axis in others)):
                fixed = known | dict(zip(others, rest, strict=True))
                part = build(slice_, x, region=tuple(fixed.get(axis, range(n)) for axis, n in enumerate(x.shape)))
                found.append(build(gather, part, *given, axes=tuple(range(len(moving)))) if moving else part)
        grid = np.empty(len(found), object)
        grid[:] = found
        return grid


def by_columns(graph: Graph, captured: Sequence[Any] = ()) -> Graph:
    """Split a graph whose calls have been inlined. ``captured`` has the values of its first inputs, or None for
    each."""
    if not any((_mixes(node) and _splits(node)) or _fills_a_field(node) for node in graph.walk()):
        return graph
    known = {var: x for var, x in zip(graph.inputs, captured, strict=False) if x is not None}
    return prune(_Splitter(graph, known).run())[0]
