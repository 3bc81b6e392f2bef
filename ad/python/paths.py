"""Specialisation: where jit cannot compile both sides of a decision, it compiles the path of the present arguments.

The deciding value is found by running the graph recorded so far. A guard in the compiled code checks that a later call
agrees; if not, jit traces that call's path too.
"""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from flatgrad.ad.compiler.pipeline import compile_for, resident
from flatgrad.ad.core import Primitive, Tracer, is_inexact, state, untraced, with_weak
from flatgrad.ad.core.device import Resident
from flatgrad.ad.core.errors import SourceLine, TraceError, here
from flatgrad.ad.core.graph import Closure, Graph, Node, Stage, Staged, Var, prune, variables, without_effects
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.primitives.control.loop import loop
from flatgrad.ad.primitives.control.mapping import mapped
from flatgrad.ad.primitives.effects import Guard, Miss, check, require
from flatgrad.ad.python import arithmetic_errors

MOST_GUARDS = 256  # on one path; with more, no other call is likely to take it
_STEPS_PER_NODE = 50  # up to this many steps for each node, running on NumPy is faster than compiling
MOST_RUNS = 8  # the most evaluations of recorded loops for one path, since each is compiled just for that


class PathTooLongError(TraceError):
    """The path has too many decisions or operations to be worth specialising."""


class _UnknownError(Exception):
    """A value differs from one iteration or batch element to the next, or may never be computed."""


@dataclasses.dataclass(frozen=True)
class OtherPath:
    """The error of a guard on a specialised value. ``what`` is for ``explain``."""

    line: SourceLine
    what: str

    def __call__(self, batch_index: object) -> TraceError:
        return TraceError(
            f"{self.line} depends on traced values in a way that cannot be compiled, and they keep changing"
        )


def only_checked(graph: Graph) -> Graph:
    """The graph without its effects, except the checks that keep its loops finite and its reads in bounds."""
    kept = [node for node in graph.nodes if node.primitive is check or not node.primitive.effect]
    return Graph(graph.inputs, [node.with_graphs(only_checked) for node in kept], graph.outputs)


def _steps(graph: Graph) -> float:
    """An upper bound on the operations that interpreting the graph takes. Infinite if a loop's length is unknown."""
    total = 0.0
    for node in graph.nodes:
        inner = sum(map(_steps, node.graphs))
        if node.primitive is loop:
            is_counted = not variables([node.inputs[0], node.graphs[0].outputs[0]])
            inner = (1 + inner) * max(float(node.inputs[0]), 1) if is_counted else math.inf
        total += 1 + inner * (node.params["size"] if node.primitive is mapped else 1)
    return total


def _free(nodes: Sequence[Node]) -> list[Var]:
    made = {var for node in nodes for var in node.outputs}
    return [var for var in dict.fromkeys(variables([a for node in nodes for a in node.inputs])) if var not in made]


class PathStage(Stage):
    """jit's outermost trace. Branches and loops at the ``pinned`` lines run in Python, on specialised conditions."""

    observes = True

    def __init__(self, pinned: Iterable[SourceLine], is_strict: bool, budget: float = math.inf) -> None:
        super().__init__("jit")
        self.budget = budget  # how many more nested branches it records before it specialises the outer ones
        self.pinned, self.is_strict = set(pinned), is_strict
        self.hosted: dict[SourceLine, TraceError] = {}  # the calls that are made on the host, with the reasons
        self.samples: dict[Hashable, Any] = {}  # their results in the present call
        # The lines where compiling lost information, and whether each is a loop.
        self.lossy_lines: dict[SourceLine, bool] = {}
        # The exceptions that are caught around operations that may raise in NumPy.
        self.handlers: set[type[BaseException]] = set()
        self.guards = self._runs = 0
        self._values: dict[Var, Value] = {}
        self._guarded: set[Var] = set()
        # For each stage: how many nodes are indexed, and the node that defines each variable.
        self._places: dict[Stage, tuple[int, dict[Var, int]]] = {}

    def __exit__(self, *details: object) -> None:
        self._values.clear()
        self._places.clear()
        self.samples.clear()
        self.arguments.clear()
        super().__exit__(*details)  # type: ignore[arg-type]

    def observe(self, primitive: Primitive, args: Values, results: Values) -> None:
        if state.catching and not (primitive.total or primitive.effect or primitive.view):
            self.handlers.update(kind for kinds in state.catching for kind in kinds)
        arithmetic_errors.guard(primitive, args, results)

    def pins(self, line: SourceLine) -> bool:
        return line in self.pinned

    def specialise(self, value: Value) -> np.ndarray | None:
        if (value.shape and is_inexact(value.dtype)) or (found := self.peek(value)) is None:
            return None
        if not isinstance(value, Staged) or value.variable not in self._guarded:
            self._guard(with_weak(value, False), found)
        return found

    def _guard(self, value: Value, found: np.ndarray) -> None:
        self.guards += 1
        if self.guards > MOST_GUARDS:
            raise PathTooLongError(
                f"{here()} cannot be compiled for every path, and one path takes more than {MOST_GUARDS} decisions"
            )
        what = f"specialised on {'an array' if found.shape else found.item()}"
        is_same = value == found if np.all(found == found) else value != value
        require(is_same, Guard(OtherPath(here(), what), Miss((), is_other_path=True)))
        if isinstance(value, Staged) and state.stage is self:
            self._guarded.add(value.variable)

    def peek(self, value: Value, may_compile: bool = True) -> np.ndarray | None:
        """Evaluate a value for the present call, or return None. Nothing may rely on the result without a guard."""
        regions = [trace for trace in state.traces if trace.is_speculative]
        if any(not region.is_iteration for region in regions):  # this side of a branch may not be taken
            return None
        may_compile &= not regions
        try:
            with untraced(), np.errstate(all="ignore"):
                found = self._evaluate(value, may_compile)
        # The last four come from failed checks.
        except (_UnknownError, ArithmeticError, LookupError, ValueError, TraceError):
            return None
        return np.asarray(found.lower() if type(found) is Resident else found)[()]

    def _evaluate(self, value: Value, may_compile: bool) -> Value:
        while isinstance(value, Tracer) and value.owner.concrete and type(value) is not Resident:
            value = value.lower()
        if not isinstance(value, Tracer) or type(value) is Resident:
            return with_weak(value, False)
        if not isinstance(value, Staged) or not value.owner.alive:
            raise _UnknownError
        return self._compute(value.owner, value.variable, may_compile)

    def _compute(self, stage: Stage, var: Var, may_compile: bool) -> Value:
        if var in self._values:
            return self._values[var]
        if not (nodes := self._slice(stage, var)):
            if (given := stage.captured.get(var, stage.arguments.get(var))) is None:
                raise _UnknownError
            return self._evaluate(given, may_compile)
        loops = [
            node for node in nodes if any(inner.primitive in (loop, mapped) for inner in Graph([], [node], []).walk())
        ]
        if any(node.primitive.effect for node in nodes) or (loops and (not may_compile or self._runs >= MOST_RUNS)):
            raise _UnknownError
        wanted = [var, *(out for node in loops or nodes for out in node.outputs if isinstance(out.dtype, np.dtype))]
        whole = Graph([], stage.nodes if loops else nodes, list(dict.fromkeys(wanted)))
        graph = prune(only_checked(whole))[0] if loops else without_effects(whole)
        graph = Graph(_free(graph.nodes), graph.nodes, graph.outputs)
        args = [self._compute(stage, free, may_compile) for free in graph.inputs]
        self._runs += bool(loops)
        is_long = bool(loops) and _steps(graph) > _STEPS_PER_NODE * sum(1 for _ in graph.walk())
        results = compile_for(args, Closure(graph, args), [], {})() if is_long else graph(*args)
        self._values.update(zip(graph.outputs, map(_as_value, results), strict=True))
        return self._values[var]

    def _slice(self, stage: Stage, var: Var) -> list[Node]:
        """The backward slice of a variable, without the nodes that have already been evaluated."""
        listed, makers = self._places.get(stage, (0, {}))
        for place in range(listed, len(stage.nodes)):
            makers.update(dict.fromkeys(stage.nodes[place].outputs, place))
        self._places[stage] = len(stage.nodes), makers
        needed, todo = set(), [var]
        while todo:
            if (own := todo.pop()) in makers and own not in self._values and makers[own] not in needed:
                needed.add(makers[own])
                todo += variables(stage.nodes[makers[own]].inputs)
        return [stage.nodes[place] for place in sorted(needed)]

    def to_pin(self) -> set[SourceLine]:
        """The lines to specialise after a failed trace. Branches come before loops, as they cost less."""
        left = [line for line in self.lossy_lines if line not in self.pinned]
        return {line for line in left if not self.lossy_lines[line]} or set(left[-1:])


def _as_value(result: Value) -> Value:
    return (
        result
        if isinstance(result, Tracer | np.generic)
        else result[()]
        if type(result) is np.ndarray
        else resident(result)
    )


def current_path() -> PathStage | None:
    return state.traces[0] if state.traces and type(state.traces[0]) is PathStage else None


def is_pinned(line: SourceLine) -> bool:
    return bool(state.traces) and state.traces[0].pins(line)


def specialised(value: Value) -> np.ndarray | None:
    """The concrete value for the present call, under a guard. None if it cannot be computed."""
    return path.specialise(value) if (path := current_path()) else None


def pin(line: SourceLine, condition: Value) -> np.ndarray | None:
    """``specialised`` for a branch's condition. Every later branch at this line is specialised too."""
    if path := current_path():
        path.pinned.add(line)
    return specialised(condition)


def peek(value: Value) -> np.ndarray | None:
    """The concrete value for the present call, if it is cheap to compute. It is unguarded, so only a hint."""
    return path.peek(value, may_compile=False) if (path := current_path()) else None


def note_lossy(line: SourceLine, is_loop: bool = False) -> None:
    """Record that compiling the branch or loop at this line has lost information that later code may need."""
    if path := current_path():
        path.lossy_lines.pop(line, None)
        path.lossy_lines[line] = is_loop


def specialisations(graph: Graph) -> dict[SourceLine, str]:
    """For ``explain``: what each line of a graph is specialised on."""
    errors = [getattr(node.params["error"], "error", None) for node in graph.walk() if node.primitive is check]
    return {error.line: error.what for error in reversed(errors) if type(error) is OtherPath}


def is_guarded(graph: Graph) -> bool:
    """Whether the graph has a guard, so that running it may end in a miss."""
    return any(node.primitive is check and type(node.params["error"]) is Guard for node in graph.walk())
