"""Dependence analysis: which iterations of a counted loop access the same elements of the arrays that it carries."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from flatgrad.ad.core import Tracer, type_of
from flatgrad.ad.core.graph import Atom, Closure, Graph, Node, Staged, Var, stage, variables
from flatgrad.ad.core.types import FlatFunction, Value, Values
from flatgrad.ad.primitives.control.branch import branch
from flatgrad.ad.primitives.control.loop import INDEX, loop
from flatgrad.ad.primitives.effects import check, is_anonymous
from flatgrad.ad.primitives.elementwise import add, multiply, negative, subtract, where
from flatgrad.ad.primitives.indexing import gather, scatter, slice_

_NEAR_THE_DATA = 4
_LOOK_BACK = 200  # how many nodes before a loop are searched for the definitions of its indices


class LinearForm(NamedTuple):
    """An affine expression: ``offset`` plus integer multiples of unknowns."""

    terms: frozenset[tuple[Hashable, int]]
    offset: int

    @classmethod
    def of(cls, unknown: Hashable) -> "LinearForm":
        return cls(frozenset({(unknown, 1)}), 0)

    def factor(self, unknown: Hashable) -> int:
        return dict(self.terms).get(unknown, 0)

    def plus(self, other: "LinearForm", times: int = 1) -> "LinearForm":
        factors = dict(self.terms)
        for unknown, factor in other.terms:
            factors[unknown] = factors.get(unknown, 0) + times * factor
        return LinearForm(frozenset(term for term in factors.items() if term[1]), self.offset + times * other.offset)

    def without(self, unknown: Hashable) -> "LinearForm":
        return self.plus(LinearForm.of(unknown), -self.factor(unknown))


ZERO = LinearForm(frozenset(), 0)


def _is_integer(atom: Atom) -> bool:
    return not atom.shape and atom.dtype == INDEX.dtype


def _combined(node: Node, forms: Sequence[LinearForm]) -> LinearForm | None:
    if node.primitive in (add, subtract):
        return forms[0].plus(forms[1], 1 if node.primitive is add else -1)
    if node.primitive is negative:
        return ZERO.plus(forms[0], -1)
    if node.primitive is where and type(node.inputs[0]) is not Var:
        return forms[1 if node.inputs[0] else 2]
    if node.primitive is multiply and not (forms[0].terms and forms[1].terms):
        number, other = forms[::-1] if forms[0].terms else forms
        return ZERO.plus(other, number.offset)
    return None


class ArrayUse(NamedTuple):
    """A read or write of part of an array. ``place`` gives the index on each axis that is indexed by a scalar."""

    node: Node
    place: dict[int, LinearForm]
    is_conditional: bool

    @property
    def is_write(self) -> bool:
        return self.node.primitive is scatter


@dataclass
class Versions:
    """Every access of one iteration to a carried array. ``versions`` are its SSA values before and after each write."""

    versions: set[Var]
    accesses: list[ArrayUse]

    @property
    def is_written(self) -> bool:
        return any(access.is_write for access in self.accesses)


def is_plain(node: Node) -> bool:
    """Whether a loop runs forwards, with no tapes and no checkpoint policy."""
    p = node.params["sizes"].operands(node.inputs)
    return not (p.xs or len(node.outputs) > 1 + len(p.carry) or node.params["reverse"] or node.params["reversal"])


def counted_loop(node: Node) -> int | None:
    """The trip count of a plain loop, if it is a constant and the loop has no early exit."""
    limit, *going = [*node.inputs[:2], node.graphs[0].outputs[0]]
    return int(limit) if is_plain(node) and not variables([limit, *going]) and all(going) else None


@dataclass(frozen=True)
class CountedLoop:
    """A loop of at most ``count`` iterations. Its body maps the counter and the carry to the next carry, perhaps
    followed by further results."""

    count: int
    body: Closure
    start: Values

    @classmethod
    def recorded(cls, count: int, body: FlatFunction, start: Values) -> "CountedLoop":
        return cls(count, stage(body, [INDEX, *map(type_of, start)]), start)

    @property
    def graph(self) -> Graph:
        return self.body.graph

    @property
    def counter(self) -> Var:
        return self.graph.inputs[len(self.body.captured)]

    @property
    def carry(self) -> Sequence[Var]:
        return self.graph.inputs[len(self.body.captured) + 1 :]

    @cached_property
    def invariants(self) -> dict[Hashable, Value]:
        """The loop-invariant unknowns of the affine forms found so far, with their values."""
        return {}

    @cached_property
    def _forms(self) -> dict[Var, LinearForm]:
        pairs = zip(self.graph.inputs, self.body.captured, strict=False)
        forms = {var: self._outside(value) for var, value in pairs if _is_integer(var)}
        _find_forms(self.graph, forms)
        return forms

    def _outside(self, value: Value) -> LinearForm:
        if not isinstance(value, Tracer):
            return LinearForm(frozenset(), int(value))
        unknown: Hashable = id(value)
        if type(value) is Staged:
            owner, unknown = value.owner, value.variable
            if unknown in owner.captured:
                return self._outside(owner.captured[value.variable])
            node = next((node for node in owner.nodes[: -_LOOK_BACK - 1 : -1] if unknown in node.outputs), None)
            if node and node.primitive in (add, subtract, multiply, negative):
                operands = [Staged(owner, atom) if type(atom) is Var else atom for atom in node.inputs]
                if (found := _combined(node, list(map(self._outside, operands)))) is not None:
                    return found
        self.invariants[unknown] = value
        return LinearForm.of(unknown)

    def affords(self, elements: int, spare: int) -> bool:
        """Whether temporaries of this many elements per iteration fit in ``spare``, or are comparable to the loop's own
        arrays."""
        return self.count * elements <= max(spare, _NEAR_THE_DATA * max(math.prod(x.shape) for x in self.graph.inputs))

    def form(self, atom: Atom) -> LinearForm:
        return _form(atom, self._forms)

    def is_fixed(self, form: LinearForm) -> bool:
        """Whether an index depends only on the counter and on loop invariants."""
        return all(unknown is self.counter or unknown in self.invariants for unknown, _ in form.terms)

    def is_checked(self, form: LinearForm) -> bool:
        """Whether an index has a bounds check, and so may be out of bounds. One without a check has been proved in
        bounds."""
        checks = [node for node in self.graph.walk() if node.primitive is check]
        return any(is_anonymous(node.params) or form in map(self.form, node.inputs[1:]) for node in checks)

    def value(self, form: LinearForm, i: Value) -> Value:
        """The value in iteration ``i`` of an index that ``is_fixed``."""
        total: Value = np.int64(form.offset)  # type: ignore[assignment]
        known = {**self.invariants, self.counter: i}
        for unknown in (unknown for unknown in known if form.factor(unknown)):
            total = add(total, multiply(known[unknown], np.int64(form.factor(unknown))))
        return total

    def span(self, form: LinearForm) -> tuple[int, int]:
        """The range of an index over all iterations, ignoring its unknowns other than the counter."""
        low, high = sorted((0, form.factor(self.counter) * (self.count - 1)))
        return form.offset + low, form.offset + high

    def step(self, k: int) -> int | None:
        """The step of carry ``k`` if it is an induction variable, and otherwise None."""
        var, out = self.carry[k], self.graph.outputs[k]
        if not _is_integer(var):
            return 0 if out is var else None
        change = self.form(out).plus(LinearForm.of(var), -1)
        return None if change.terms else change.offset

    def chain(self, k: int) -> Versions | None:
        """The accesses to carry ``k``, or None if the body uses it other than by indexed reads and writes."""
        chain = Versions({self.carry[k]}, [])
        ends = self._follow(self.graph, chain, False)
        return chain if ends == [k] else None

    def reads(self, constant: Var) -> list[ArrayUse]:
        """The indexed reads of a loop-invariant array, up to its first use of another kind."""
        self._follow(self.graph, chain := Versions({constant}, []), False)
        return [access for access in chain.accesses if access.node.primitive is gather and not chain.is_written]

    def _follow(self, graph: Graph, chain: Versions, is_conditional: bool) -> list[int] | None:
        """Add the graph's accesses to ``chain``. Returns the outputs that are versions of the array, or None at an
        unknown use."""
        versions = chain.versions
        for node in graph.nodes:
            if not (places := [k for k, atom in enumerate(node.inputs) if type(atom) is Var and atom in versions]):
                continue
            if node.primitive in (gather, scatter, slice_) and places == [0]:
                chain.accesses.append(ArrayUse(node, self._place(node), is_conditional))
                versions.update(node.outputs if node.primitive is scatter else ())
                continue
            if node.primitive is branch:
                versions.update(own.inputs[k - 1] for own in node.graphs for k in places)
                ends, others = (self._follow(own, chain, True) for own in node.graphs)
            elif node.primitive is loop:
                constants = node.params["sizes"].constants
                versions.update(node.graphs[0].inputs[k - 2 + (k - 2 >= constants)] for k in places)
                ends = self._follow(node.graphs[0], chain, True)
                others = [k - 1 - constants for k in places if k - 2 >= constants]
            else:
                return None
            if ends is None or ends != others:
                return None
            versions.update(node.outputs[k] for k in ends)
        return [k for k, atom in enumerate(graph.outputs) if type(atom) is Var and atom in versions]

    def _place(self, node: Node) -> dict[int, LinearForm]:
        if node.primitive is slice_:
            parts = enumerate(node.params["region"])
            return {axis: LinearForm(frozenset(), part) for axis, part in parts if not isinstance(part, range)}
        pairs = zip(node.params["axes"], node.inputs[1 + (node.primitive is scatter) :], strict=True)
        return {axis: self.form(index) for axis, index in pairs if not index.shape}

    def never_sees(self, read: ArrayUse, write: ArrayUse) -> bool:
        """Whether there is no flow dependence from this write to this read, within an iteration or from an earlier
        one."""
        shared = read.place.keys() & write.place.keys()
        return any(self._misses(read.place[axis], write.place[axis]) for axis in shared)

    def _misses(self, read: LinearForm, write: LinearForm) -> bool:
        if not (self.is_fixed(read) and self.is_fixed(write)) or read.plus(write, -1).without(self.counter).terms:
            return False
        (a, b), (c, d), step = self.span(read), self.span(write), write.factor(self.counter)
        if b < c or d < a:
            return True
        later, rest = divmod(read.offset - write.offset, step or 1)
        return step != 0 and step == read.factor(self.counter) and (later > 0 or rest != 0)


def _form(atom: Atom, forms: dict[Var, LinearForm]) -> LinearForm:
    if type(atom) is not Var:
        return LinearForm(frozenset(), int(atom)) if _is_integer(atom) else ZERO
    return forms[atom] if atom in forms else LinearForm.of(atom)


def _find_forms(graph: Graph, forms: dict[Var, LinearForm]) -> None:
    for node in graph.nodes:
        if node.primitive in (branch, loop):
            given = (
                node.inputs[1:] if node.primitive is branch else node.params["sizes"].operands(node.inputs).constants
            )
            for own in node.graphs:
                pairs = zip(own.inputs, given, strict=False)
                forms.update({var: _form(atom, forms) for var, atom in pairs if _is_integer(var)})
                _find_forms(own, forms)
        elif len(node.outputs) == 1 and _is_integer(node.outputs[0]) and node.primitive.total:
            found = _combined(node, [_form(atom, forms) for atom in node.inputs])
            forms.update({} if found is None else {node.outputs[0]: found})
