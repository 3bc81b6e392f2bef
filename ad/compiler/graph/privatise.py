"""Privatisation: removes false dependences by giving each iteration its own row of an array or its own term of a sum.

Each privatised carry becomes a *sink*: nothing reads it except the writes or additions at the top level of the body.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from flatgrad.ad.compiler.graph import chains
from flatgrad.ad.compiler.graph.dependence import CountedLoop, LinearForm
from flatgrad.ad.compiler.graph.rewriting import Environment, Rewriter, values_of
from flatgrad.ad.core import Shape, type_of, zeros
from flatgrad.ad.core.graph import Atom, Graph, Node, Var
from flatgrad.ad.core.shapes import broadcasted
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives import cost
from flatgrad.ad.primitives.control.loop import counter
from flatgrad.ad.primitives.elementwise import Elementwise, add, multiply, negative, subtract, where
from flatgrad.ad.primitives.indexing import gather, scatter, update

SMALL = 16  # elements up to which any array may be privatised
_WIDEST = 512  # elements of a row that is read at once


def _is_same(graph: Graph, a: Atom, b: Atom, depth: int = 4) -> bool:
    """Whether two indices are known to be equal. A read and a write each count a negative one from the end."""
    if a is b or Var not in (type(a), type(b)):
        return a is b or bool(a == b and a.dtype == b.dtype)
    first, second = _maker(graph, a), _maker(graph, b)
    if not (depth and first and second and isinstance(first.primitive, Elementwise) and a.dtype.kind in "ib"):
        return False
    is_alike = first.primitive is second.primitive and first.params == second.params
    return is_alike and all(_is_same(graph, *pair, depth - 1) for pair in zip(first.inputs, second.inputs, strict=True))


def _maker(graph: Graph, atom: Atom) -> Node | None:
    return graph.makers.get(atom) if type(atom) is Var else None


def _splits(graph: Graph, atom: Atom) -> list[tuple[Atom, Atom, bool]]:
    """The ways to decompose a value into (total, term, whether the term is subtracted)."""
    node = _maker(graph, atom)
    if node is None or node.primitive not in (add, subtract) or atom.dtype.kind not in "fciu":
        return []
    a, b = node.inputs
    found = [(a, b, node.primitive is subtract), *[(b, a, False)] * (node.primitive is add)]
    return [way for way in found if type(way[0]) is Var and way[0].shape == atom.shape]


class WithSums(Rewriter):
    """Recognises reductions: rewrites ``a[i] += v`` and ``s = s + v if c else s`` as plain additions to the carry."""

    def visit(self, graph: Graph, node: Node, values: Environment) -> Values:
        args = node.operands(values)

        def signed(term: Atom, is_negative: bool) -> Value:
            (value,) = values_of([term], values)
            return negative(value) if is_negative else value

        if node.primitive is scatter and not node.params["add"] and not node.inputs[2].shape:
            array, new, *indices = node.inputs
            for total, *term in _splits(graph, new):
                read = _maker(graph, total)
                is_read = read and read.primitive is gather and read.params["axes"] == node.params["axes"]
                if read and is_read and all(map(functools.partial(_is_same, graph), read.inputs, [array, *indices])):
                    added = broadcasted(signed(*term), new.shape)
                    return [scatter(args[0], added, *args[2:], axes=node.params["axes"], add=True)]
        if node.primitive is where and not node.outputs[0].shape:
            first, second = (
                [*_splits(graph, side), (side, -side.dtype.type(0), False)] if side.dtype.kind in "fi" else []
                for side in node.inputs[1:]
            )
            for total, *one in first:
                for other, *two in second:
                    if total is other and type(total) is Var:
                        return [add(values[total], where(args[0], signed(*one), signed(*two)))]
        return self.node(node, args)


class OwnRow(NamedTuple):
    """The row of an array that one iteration owns, and the accesses to that row."""

    axes: Shape  # those on which it has one index
    versions: set[Var]
    own: set[int]  # by the ids of their nodes


Placed = tuple[OwnRow, dict[int, LinearForm]]  # with its indices


def _row(loop: CountedLoop, k: int) -> Placed | None:
    """The row of carry ``k`` that each iteration owns, if every other read is of elements that no earlier iteration
    wrote."""
    if (chain := loop.chain(k)) is None or not (writes := [access for access in chain.accesses if access.is_write]):
        return None
    own = [a for a in chain.accesses if a.is_write or not all(loop.never_sees(a, write) for write in writes)]
    place = {
        axis: form
        for axis, form in sorted(writes[0].place.items())
        if loop.is_fixed(form) and all(access.place.get(axis) == form for access in own)
    }
    shape = loop.carry[k].shape
    moving = [axis for axis, form in place.items() if form.factor(loop.counter)]
    if not moving or not all(shape) or _row_size(loop.carry[k], place) > SMALL + cost.work(loop.graph.nodes):
        return None
    may_stray = any(loop.is_checked(place[a]) and not _is_inside(loop, place[a], shape[a]) for a in moving)
    if may_stray and all(access.is_conditional for access in own):
        return None
    return OwnRow(tuple(place), chain.versions, {id(access.node) for access in own}), place


def _is_inside(loop: CountedLoop, form: LinearForm, length: int) -> bool:
    low, high = loop.span(form)
    return not form.without(loop.counter).terms and low >= 0 and high < length


class OnRows(Rewriter):
    """Rewrites a body to work on its own row in place of each of these arrays. Reads outside the row use the array from
    before the loop, unless ``given`` has their result under the id of their node."""

    def __init__(self, rows: Sequence[tuple[OwnRow, Value]], given: dict[int, Value] | None = None) -> None:
        self.given = given or {}
        self.rows = {var: pair for pair in rows for var in pair[0].versions}

    def node(self, node: Node, args: Values) -> Values:
        if node.graphs or not node.inputs or type(node.inputs[0]) is not Var or node.inputs[0] not in self.rows:
            return super().node(node, args)
        row, start = self.rows[node.inputs[0]]
        if id(node) not in row.own:
            return [self.given[id(node)]] if id(node) in self.given else super().node(node, [start, *args[1:]])
        return [_within(node, args, row.axes)]


def _within(node: Node, args: Values, chosen: Shape) -> Value:
    """Apply a gather or scatter to a row from which the ``chosen`` axes have already been indexed away."""
    first = 1 + (node.primitive is scatter)
    left = [(axis, index) for axis, index in zip(node.params["axes"], args[first:], strict=True) if axis not in chosen]
    if left:
        axes = tuple(axis - sum(own < axis for own in chosen) for axis, _ in left)
        return node.primitive(*args[:first], *(index for _, index in left), **{**node.params, "axes": axes})
    if node.primitive is gather:
        return args[0]
    return add(*args[:2]) if node.params["add"] else args[1]


class _FromRows(Rewriter):
    def __init__(self, rows: dict[int, tuple[Value, Shape]]) -> None:
        self.rows = rows

    def node(self, node: Node, args: Values) -> Values:
        if found := self.rows.get(id(node)):
            return [_within(node, [found[0], *args[1:]], found[1])]
        return super().node(node, args)


def with_early_reads(loop: CountedLoop) -> CountedLoop:
    """Hoist reads of an iteration's own row of a constant out of inner loops and branches, to the start of the
    iteration."""
    wanted: dict[tuple[int, tuple[tuple[int, LinearForm], ...]], list[Node]] = {}
    for k, var in enumerate(loop.graph.inputs[: len(loop.body.captured)]):
        for access in loop.reads(var) if var.shape else ():
            place = {a: form for a, form in sorted(access.place.items()) if _is_inside(loop, form, var.shape[a])}
            is_moving = any(form.terms for form in place.values())
            if (
                access.is_conditional
                and is_moving
                and _row_size(var, place) <= min(_WIDEST, cost.work(loop.graph.nodes))
            ):
                wanted.setdefault((k, tuple(place.items())), []).append(access.node)

    def body(i: Value, *carry: Value) -> list[Value]:
        rows = {}
        for (k, place), nodes in wanted.items():
            axes = tuple(axis for axis, _ in place)
            row = gather(loop.body.captured[k], *(loop.value(form, i) for _, form in place), axes=axes)
            rows.update(dict.fromkeys(map(id, nodes), (row, axes)))
        return _FromRows(rows).run(loop.graph, [*loop.body.captured, i, *carry])

    return CountedLoop.recorded(loop.count, body, loop.start) if wanted else loop


def with_fixed_rows(loop: CountedLoop) -> CountedLoop:
    """Hoist out of the loop a row of a carried array that inner loops read and no iteration writes. The adjoint can
    then read the row again, and need not save each element."""
    rows: dict[int, tuple[Value, Shape]] = {}
    for k, var in enumerate(loop.carry):
        chain, found = loop.chain(k) if len(var.shape) > 1 else None, dict[Hashable, Value]()
        writes = [access for access in chain.accesses if access.is_write] if chain else []
        for read in chain.accesses if chain and writes else ():
            place = {a: f for a, f in sorted(read.place.items()) if loop.is_fixed(f) and not f.factor(loop.counter)}
            is_inner = read.is_conditional and read.node.primitive is gather and 0 < len(place) < len(read.place)
            if not is_inner or _row_size(var, place) > cost.work(loop.graph.nodes):
                continue
            if all(loop.never_sees(read._replace(place=place), write) for write in writes):
                if (key := tuple(place.items())) not in found:
                    indices = [_index(loop, form, counter(0), var.shape[axis]) for axis, form in key]
                    found[key] = gather(loop.start[k], *indices, axes=tuple(place))
                rows[id(read.node)] = found[key], tuple(place)
    body = functools.partial(_FromRows(rows).run, loop.graph)
    return (
        CountedLoop.recorded(loop.count, lambda *own: body([*loop.body.captured, *own]), loop.start) if rows else loop
    )


def _row_size(array: Var, place: dict[int, LinearForm]) -> int:
    return math.prod(length for axis, length in enumerate(array.shape) if axis not in place)


def _sum(loop: CountedLoop, k: int, uses: chains.Uses) -> list[Node] | None:
    """The nodes at the top level that add to a carry, if nothing else reads it."""
    links: chains.Links = {}
    if len(own := uses[loop.carry[k]]) != 1 or loop.carry[k].dtype.kind not in "fciu":
        return None
    if chains.added_to(uses, own[0], links) != k:
        return None
    return [node for node in loop.graph.nodes if not links.keys().isdisjoint(node.outputs)]


def sink(loop: CountedLoop, k: int, uses: chains.Uses) -> list[Node] | None:
    """If carry ``k`` is a sink, the nodes that update it: one write, one addition, several scatter-adds, or none if
    each iteration replaces it. Otherwise None."""
    if not (own := uses[loop.carry[k]]):
        return []
    node, position = own[0]
    if len(own) == 1 and node and node.primitive is scatter and not position and uses[node.outputs[0]] == [(None, k)]:
        return [node]
    found = _sum(loop, k, uses)
    is_one = found and len(found) == 1 and found[0].primitive in (add, subtract)
    return found if is_one or (found and all(node.primitive is scatter for node in found)) else None


def _adds_to_parts(nodes: Sequence[Node]) -> bool:
    return any(node.graphs or node.primitive in (scatter, update) for node in nodes)


def privatised(loop: CountedLoop, with_large_sums: bool) -> CountedLoop:
    """The loop with its induction variables, rows and sums privatised. With ``with_large_sums``, so is a large array to
    which inner loops or branches scatter-add; only a map can afford a copy of it per iteration."""
    uses, carry = chains.uses_in(loop.graph), range(len(loop.carry))
    steps = {k: step for k in carry if (step := loop.step(k)) is not None}
    if steps:
        loop = CountedLoop.recorded(
            loop.count, lambda i, *own: loop.body(i, *_counted(loop, steps, i, own)), loop.start
        )
        uses = chains.uses_in(loop.graph)
    open_ = [k for k in carry if sink(loop, k, uses) is None]
    rows = {k: row for k in open_ if (row := _row(loop, k))}
    sums = [
        k
        for k in open_
        if k not in rows
        and (nodes := _sum(loop, k, uses))
        and (with_large_sums or cost.size(loop.carry[k]) <= SMALL or not _adds_to_parts(nodes))
    ]
    return _with_own(loop, rows, sums, loop.start)


def with_small_rows(loop: CountedLoop) -> CountedLoop:
    """For a serial loop: pass its branches and inner loops only the few elements that they write, not the whole
    array."""
    rows = {}
    for k, var in enumerate(loop.carry):
        if (found := _row(loop, k)) and _row_size(var, found[1]) <= SMALL and (chain := loop.chain(k)):
            rows.update({k: found} if any(a.is_write and a.is_conditional for a in chain.accesses) else {})
    return _with_own(loop, rows, [], None)


def _with_own(loop: CountedLoop, rows: dict[int, Placed], sums: Sequence[int], sources: Values | None) -> CountedLoop:
    """Rewrite the body to work on its own ``rows``, and to start its ``sums`` from zero. It reads ``sources`` if given,
    and otherwise the carry."""

    def body(i: Value, *whole: Value) -> list[Value]:
        own, places, arrays = list(whole), {}, sources or whole
        for k, (row, place) in rows.items():
            places[k] = [_index(loop, form, i, whole[k].shape[axis]) for axis, form in place.items()]
            own[k] = gather(arrays[k], *places[k], axes=row.axes)
        for k in sums:
            own[k] = zeros(type_of(whole[k]))
        new = OnRows([(row, arrays[k]) for k, (row, _) in rows.items()]).run(loop.graph, [*loop.body.captured, i, *own])
        for k, (row, _) in rows.items():
            new[k] = scatter(whole[k], new[k], *places[k], axes=row.axes, add=False)
        return [add(whole[k], value) if k in sums else value for k, value in enumerate(new)]

    return CountedLoop.recorded(loop.count, body, loop.start) if rows or sums else loop


def _counted(loop: CountedLoop, steps: dict[int, int], i: Value, carry: Values) -> list[Value]:
    """The carry with its induction variables computed from the counter."""
    own = list(carry)
    for k, step in steps.items():
        own[k] = add(loop.start[k], multiply(i, np.int64(step))) if step else loop.start[k]
    return own


def _index(loop: CountedLoop, form: LinearForm, i: Value, length: int) -> Value:
    """The index of an iteration's row. An invariant one is clamped, since it may be out of bounds if no iteration uses
    it; the row is then written back unchanged."""
    index = loop.value(form, i)
    return np.clip(index, 0, length - 1) if not form.factor(loop.counter) and loop.is_checked(form) else index
