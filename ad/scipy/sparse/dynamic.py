"""Dynamic sparsity patterns: the patterns of ``jit``'s arguments, as run-time values.

Tracing records each plan that is computed from such a pattern, and makes the plan's index arrays inputs of the graph. A
call with other patterns recomputes the same plans, and reuses the compiled code if every array keeps its size. Code
that reads the indices themselves specialises the trace on them, which is called being ``tied``.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from flatgrad.ad.core import state, tree, type_of
from flatgrad.ad.core.graph import Closure, Graph, Stage, Staged, Var, select
from flatgrad.ad.core.types import Tree
from flatgrad.ad.primitives.effects import HostCall
from flatgrad.ad.scipy.sparse.interop import Layout
from flatgrad.ad.scipy.sparse.pattern import Pattern

Plan = TypeVar("Plan")


def _with_patterns(structure: tree.Structure, change: Callable[[Pattern], Hashable]) -> tree.Structure:
    kind, meta, children = structure
    if type(meta) is Layout:
        return tree.Structure(kind, meta._replace(pattern=change(meta.pattern)), children)  # type: ignore[arg-type]
    return tree.Structure(kind, meta, tuple(_with_patterns(c, change) for c in children)) if children else structure


def _patterns(structure: tree.Structure) -> list[Pattern]:
    found: list[Pattern] = []
    _with_patterns(structure, found.append)
    return found


def _size(pattern: Pattern) -> Hashable:
    return pattern.format, pattern.shape, pattern.nnz


def outline(structure: tree.Structure) -> Hashable:
    """The tree structure with each pattern reduced to its format, shape and nnz."""
    return _with_patterns(structure, _size)


class DynamicPattern(Pattern):
    """A proxy for the ``number``-th pattern of a call. ``known`` is that pattern in the traced call."""

    def __init__(self, ledger: "PlanLedger", known: Pattern, number: int) -> None:
        self.ledger, self.known, self.number = ledger, known, number
        self.format, self.shape, self.nnz, self._hash = known.format, known.shape, known.nnz, hash(known)

    def fixed(self) -> Pattern:
        self.ledger.tied = True
        return self.known

    arrays = property(lambda self: self.fixed().arrays)
    __hash__ = Pattern.__hash__

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        equal = self.known == (other.known if isinstance(other, DynamicPattern) else other)
        self.ledger.tied |= equal
        return equal

    def plan(self, work: Callable[..., Plan], args: tuple[Hashable, ...]) -> Plan:
        return self.ledger.plan(work, args)


class DynamicIndices(Staged):
    """An index array of a plan, as an input of the graph."""

    __slots__ = ("known", "ledger")

    def __init__(self, stage: Stage, ledger: "PlanLedger", known: np.ndarray) -> None:
        super().__init__(stage, Var(type_of(known)))
        self.ledger, self.known = ledger, known
        stage.captured[self.variable] = known

    def fixed(self) -> np.ndarray:
        self.ledger.tied = True
        return self.known


class Planning:
    """The patterns and index arrays that one call's plans produce. Calls with equal ``sizes`` can share code."""

    def __init__(self, given: Sequence[Pattern]) -> None:
        self.patterns: list[Pattern] = []
        self.arrays: list[np.ndarray] = []
        self.sizes: list[Hashable] = []
        self.add(list(given))

    def add(self, plan: Tree) -> None:
        leaves, structure = tree.flatten(plan)
        self.sizes.append(structure)
        for leaf in leaves:
            if isinstance(leaf, Pattern):
                self.patterns += [leaf] * (leaf not in self.patterns)
                self.sizes.append((self.patterns.index(leaf), _size(leaf)))
            else:
                self.arrays.append(np.ascontiguousarray(leaf).view())  # a distinct object, to be found again by its id
                self.sizes.append(type_of(leaf))

    def make(self, work: Callable[..., Plan], args: Sequence[Hashable]) -> Plan:
        plan = work(*[self.patterns[arg.number] if type(arg) is DynamicPattern else arg for arg in args])
        self.add(plan)
        return plan


class Binding(NamedTuple):
    """The index arrays that one call appends to the compiled function's arguments, and the structure of its result."""

    indices: list[np.ndarray]
    structure: tree.Structure


class PlanLedger:
    """Records the plans of one trace. A ``tied`` trace is valid only for the patterns that it was traced with."""

    def __init__(self, structure: tree.Structure, tied: bool) -> None:
        self.given, self.tied = _patterns(structure), tied
        self._first = Planning(self.given)
        self._dynamic: dict[int, DynamicPattern] = {}
        self._steps: list[tuple[Callable[..., Tree], tuple[Hashable, ...]]] = []
        self._plans: dict[Hashable, Tree] = {}
        self._read: list[int] = []  # the arrays that the graph reads

    def _as_dynamic(self, pattern: Pattern) -> DynamicPattern:
        number = self._first.patterns.index(pattern)
        return self._dynamic.setdefault(number, DynamicPattern(self, pattern, number))

    def open(self, structure: tree.Structure) -> tree.Structure:
        """The structure of the arguments, with dynamic patterns. Call this inside the trace."""
        if self.tied or not self.given:
            return structure
        assert isinstance(state.stage, Stage)
        self._stage = state.stage
        return _with_patterns(structure, self._as_dynamic)

    def _input(self, array: np.ndarray) -> Staged:
        return DynamicIndices(self._stage, self, array)

    def plan(self, work: Callable[..., Plan], args: tuple[Hashable, ...]) -> Plan:
        """Compute and record a plan. Its arrays become inputs of the graph, and its patterns become dynamic."""
        if (work, args) not in self._plans:
            count = len(self._first.arrays)
            plan = self._first.make(work, args)
            arrays = iter(self._first.arrays[count:])
            self._steps.append((work, args))
            self._plans[work, args] = tree.map(
                lambda leaf: self._as_dynamic(leaf) if isinstance(leaf, Pattern) else self._input(next(arrays)), plan
            )
        return self._plans[work, args]  # type: ignore[return-value]

    def close(self, closure: Closure) -> Closure:
        """The recorded function, with the index arrays as its last inputs."""
        if not self._dynamic:
            return closure
        graph, captured = closure.graph, closure.captured
        # A host call may take a sparse array, which is rebuilt at run time from the traced call's pattern.
        self.tied |= any(isinstance(node.primitive, HostCall) for node in graph.walk())
        numbers = {id(array): number for number, array in enumerate(self._first.arrays)}
        moved = [id(value) in numbers for value in captured]
        kept = [not flag for flag in moved]
        self._read = [numbers[id(value)] for value in select(captured, moved)]
        constants, inputs = graph.inputs[: len(captured)], graph.inputs[len(captured) :]
        inputs = [*select(constants, kept), *inputs, *select(constants, moved)]
        self._plans.clear()
        del self._stage
        return Closure(Graph(inputs, graph.nodes, graph.outputs), select(captured, kept))

    @property
    def indices(self) -> list[np.ndarray]:
        """The index arrays that ``close`` made inputs, with their values in the traced call."""
        return [self._first.arrays[number] for number in self._read]

    def _binding(self, planning: Planning, result: tree.Structure) -> Binding:
        if self._dynamic:
            result = _with_patterns(result, lambda p: planning.patterns[p.number] if type(p) is DynamicPattern else p)
        return Binding([planning.arrays[number] for number in self._read], result)

    def first(self, result: tree.Structure) -> Binding:
        return self._binding(self._first, result)

    def bind(self, arguments: tree.Structure, result: tree.Structure) -> Binding | None:
        """Replay the plans on these arguments' patterns. None if the trace is not valid for them."""
        if not self.given or (given := _patterns(arguments)) == self.given:
            return self.first(result)
        if self.tied:
            return None
        planning = Planning(given)
        for work, args in self._steps:
            if planning.sizes != self._first.sizes[: len(planning.sizes)]:
                return None
            planning.make(work, args)
        return self._binding(planning, result) if planning.sizes == self._first.sizes else None
