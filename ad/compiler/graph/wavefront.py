"""Wavefront vectorisation: a nest that fills a table from its upper and left neighbours runs by anti-diagonals.

The shorter loop is cut into strips, since half the lanes would idle on the diagonals of a square. A vector has one lane
per iteration of a strip, plus a margin. Lanes outside the table's range hold what the table had before the strip. The
loop over diagonals carries the latest few diagonals.
"""

import functools
from typing import NamedTuple, TypeVar

import numpy as np

from flatgrad.ad.compiler.graph import vectorise
from flatgrad.ad.compiler.graph.dependence import ArrayUse, CountedLoop, LinearForm, counted_loop
from flatgrad.ad.compiler.graph.privatise import OnRows, OwnRow
from flatgrad.ad.compiler.graph.rewriting import Rewriter, UnsuitedError
from flatgrad.ad.core import ArrayType, zeros
from flatgrad.ad.core.graph import Graph, stage, variables
from flatgrad.ad.core.shapes import reshaped, transposed
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives import cost
from flatgrad.ad.primitives.control.batching import batch_flat
from flatgrad.ad.primitives.control.loop import INDEX, TRUE, Iteration, counter, loop, run_loop
from flatgrad.ad.primitives.effects import Miss
from flatgrad.ad.primitives.elementwise import where
from flatgrad.ad.primitives.indexing import gather, scatter, slice_, update

_SHORTEST, _MOST_CELLS = 16, 2**22
_LEAST_WORK = 30  # of a cell
_NARROWEST = 64  # width of a strip
_FARTHEST = 4  # distance to a neighbour
Offset = tuple[int, int]
T = TypeVar("T")


class _Table(NamedTuple):
    """A carried table. Iteration (i, j) writes the element at (i, j) + ``corner``. ``earlier`` maps the id of each node
    that reads another iteration's element to the dependence distance."""

    row: OwnRow
    corner: Offset
    earlier: dict[int, Offset]


def _cell(outer: CountedLoop) -> tuple[CountedLoop, int]:
    """The innermost body of a perfect nest, with the inner counter as its first carry, and the inner trip count."""
    graph = outer.graph
    if not graph.nodes or (inner := graph.nodes[-1]).primitive is not loop:
        raise UnsuitedError
    p, before = inner.params["sizes"].operands(inner.inputs), graph.nodes[:-1]
    read = variables([*p.constants, *(atom for node in before for atom in node.inputs)])
    is_perfect = len(p.carry) == len(outer.carry) and list(map(id, [*p.carry, *graph.outputs])) == list(
        map(id, [*outer.carry, *inner.outputs[1:]])
    )
    if not is_perfect or not set(outer.carry).isdisjoint(read) or (count := counted_loop(inner)) is None:
        raise UnsuitedError

    def cell(i: Value, j: Value, *carry: Value) -> list[Value]:
        constants = Rewriter().run(Graph(graph.inputs, before, p.constants), [*outer.body.captured, i, *carry])
        return [j, *Rewriter().run(inner.graphs[0], [*constants, j, *carry])[1:]]

    return CountedLoop.recorded(outer.count, cell, [counter(0), *outer.start]), count


def _table(cell: CountedLoop, k: int, counts: Offset) -> _Table:
    def offset(access: ArrayUse) -> Offset:
        counters = enumerate((cell.counter, cell.carry[0]))
        parts = [access.place[axis].plus(LinearForm.of(var), -1) for axis, var in counters if axis in access.place]
        if len(parts) != 2 or parts[0].terms or parts[1].terms:
            raise UnsuitedError
        return parts[0].offset, parts[1].offset

    shape, chain = cell.carry[k].shape, cell.chain(k)
    if len(shape) != 2 or chain is None or len(corners := {offset(a) for a in chain.accesses if a.is_write}) != 1:
        raise UnsuitedError
    (corner,) = corners
    back = {id(a.node): (corner[0] - offset(a)[0], corner[1] - offset(a)[1]) for a in chain.accesses}
    earlier = {key: distance for key, distance in back.items() if distance > (0, 0)}
    is_inside = all(0 <= first <= length - count for first, length, count in zip(corner, shape, counts, strict=True))
    if not is_inside or any(sum(own) < 1 or max(map(abs, own)) > _FARTHEST for own in earlier.values()):
        raise UnsuitedError
    own = {key for key, distance in back.items() if distance == (0, 0)}
    return _Table(OwnRow((0, 1), chain.versions, own), corner, earlier)


class _Diagonals:
    def __init__(self, cell: CountedLoop, counts: Offset, miss: Miss | None) -> None:
        self.cell, self.counts, self.miss = cell, counts, miss
        self.tables = [_table(cell, k, counts) for k in range(1, len(cell.carry))]
        self.reads = [(k, key, back) for k, table in enumerate(self.tables) for key, back in table.earlier.items()]
        self.axis = int(counts[1] < counts[0])  # along the vectors
        self.margin = max((abs(back[self.axis]) for _, _, back in self.reads), default=0)
        self.depth = max((sum(back) for _, _, back in self.reads), default=0)
        self.across = counts[1 - self.axis]
        is_one_way = all(back[self.axis] >= 0 for _, _, back in self.reads)
        self.strips = max(counts[self.axis] // max(self.across // 5, _NARROWEST), 1) if is_one_way else 1
        self.length = counts[self.axis] if self.strips == 1 else -(-counts[self.axis] // (8 * self.strips)) * 8

    def _in_order(self, along: T, across: T) -> list[T]:
        return [along, across][:: -1 if self.axis else 1]

    def _before(self, table: Value, k: int, first: Value, d: Value) -> Value:
        """Diagonal ``d`` of the strip that starts at ``first``, as it was before the strip ran."""
        lanes = np.arange(-self.margin, self.length + self.margin)
        places = zip(self._in_order(first + lanes, d - lanes), self.tables[k].corner, table.shape, strict=True)
        return gather(table, *(np.clip(own + corner, 0, length - 1) for own, corner, length in places), axes=(0, 1))

    def _part(self, shift: int = 0) -> tuple[range]:
        return (range(self.margin - shift, self.margin - shift + self.length),)

    def _on_numbers(self, i: Value, j: Value, *elements: Value) -> list[Value]:
        """Run the innermost body on scalars: the cell's own elements, then its neighbours."""
        cell, count = self.cell, len(self.tables)
        given = {key: x for (_, key, _), x in zip(self.reads, elements[count:], strict=True)}
        rows = [(table.row, start) for table, start in zip(self.tables, cell.start[1:], strict=True)]
        return OnRows(rows, given).run(cell.graph, [*cell.body.captured, i, j, *elements[:count]])[1:]

    def _diagonal(self, tables: Values, first: Value, d: Value, carry: Values, _: Values) -> Iteration:
        count, depth, lanes = len(self.tables), self.depth, np.arange(self.length)
        latest = [carry[k * depth : (k + 1) * depth] for k in range(count)]
        old = [self._before(table, k, first, d) for k, table in enumerate(tables)]
        own = [slice_(x, region=self._part()) for x in old]
        elements = own + [slice_(latest[k][sum(b) - 1], region=self._part(b[self.axis])) for k, _, b in self.reads]
        along, across = np.minimum(first + lanes, self.counts[self.axis] - 1), np.clip(d - lanes, 0, self.across - 1)
        is_inside, counters = (along == first + lanes) & (across == d - lanes), self._in_order(along, across)
        graph, captured = stage(self._on_numbers, [INDEX, INDEX, *(ArrayType((), x.dtype) for x in elements)])
        if not vectorise.is_straight(graph):
            raise UnsuitedError

        def masked(mask: Value, *args: Value) -> list[Value]:
            return vectorise.Masked(self.miss, mask).run(graph, [*captured, *args])

        stacks = [is_inside, *counters, *elements]
        new = [
            where(is_inside, a, b)
            for a, b in zip(batch_flat(masked, stacks, [True] * len(stacks))[0], own, strict=True)
        ]
        turned = [
            x for k in range(count) for x in [update(old[k], new[k], region=self._part(), add=False), *latest[k][:-1]]
        ]
        return (
            TRUE,
            turned + [scatter(x, row, d, axes=(0,), add=False) for x, row in zip(carry[-count:], new, strict=True)],
            [],
        )

    def _strip(self, tables: Values, first: Value) -> list[Value]:
        """The new elements of each table."""
        count = self.length + self.across - 1
        carry = [self._before(x, k, first, counter(-1 - d)) for k, x in enumerate(tables) for d in range(self.depth)]
        carry += [zeros(ArrayType((count, self.length), x.dtype)) for x in tables]
        body = functools.partial(self._diagonal, tables, first)
        diagonals = run_loop(body, counter(count), carry).carry[-len(tables) :]
        along, across = np.indices((self.length, self.across), sparse=True)
        return [gather(reshaped(x, (x.size,)), (along + across) * self.length + along, axes=(0,)) for x in diagonals]

    def _region(self, k: int, along: int) -> list[range]:
        lengths = self._in_order(along, self.across)
        return [range(first, first + n) for first, n in zip(self.tables[k].corner, lengths, strict=True)]

    def _stored(self, table: Value, k: int, first: Value, new: Value) -> Value:
        region = self._region(k, self.length)
        if self.strips == 1:
            return update(table, transposed(new, self._in_order(0, 1)), region=tuple(region), add=False)
        rows, axes = first + np.array(region[self.axis]), (self.axis,)
        part = (range(self.length), region[1 - self.axis])
        return scatter(
            table, update(gather(table, rows, axes=axes), new, region=part, add=False), rows, axes=axes, add=False
        )

    def run(self) -> list[Value]:
        def strip(s: Value, tables: Values, _: Values) -> Iteration:
            first = s * counter(self.length)
            return TRUE, [self._stored(tables[k], k, first, x) for k, x in enumerate(self._strip(tables, first))], []

        starts = self.cell.start[1:]
        if self.strips == 1:
            return list(strip(counter(0), starts, [])[1])
        spare = self._in_order((0, self.strips * self.length - self.counts[self.axis]), (0, 0))
        ends = run_loop(strip, counter(self.strips), [np.pad(x, spare) for x in starts]).carry
        return [slice_(x, region=tuple(map(range, start.shape))) for x, start in zip(ends, starts, strict=True)]


def by_diagonals(outer: CountedLoop, miss: Miss | None) -> list[Value]:
    """The carry after the nest."""
    cell, count = _cell(outer)
    is_large = min(outer.count, count) >= _SHORTEST and outer.count * count <= _MOST_CELLS
    if not is_large or cost.work(cell.graph.nodes) < _LEAST_WORK or cost.widest(cell.graph) > 1:
        raise UnsuitedError
    if not (sweep := _Diagonals(cell, (outer.count, count), miss)).reads:
        raise UnsuitedError
    return sweep.run()
