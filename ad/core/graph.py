"""Graphs of primitives: recording one from Python, running one, and the analyses that need no numbers."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from flatgrad.ad.core import recursion
from flatgrad.ad.core.errors import SourceLine, TraceError, here, user_line
from flatgrad.ad.core.locks import cached_property
from flatgrad.ad.core.shapes import broadcast
from flatgrad.ad.core.tracing import ArrayType, Primitive, Trace, Tracer, is_inexact, state, type_of
from flatgrad.ad.core.types import Flags, FlatFunction, Params, Value, Values

UNROLL_WARNING = 10_000  # operations recorded from one function
MAX_NESTING = 128  # C compilers stop at 256 nested blocks
MOST_NODES = 500_000
T = TypeVar("T")


class Var:
    """A value in a graph."""

    __slots__ = ("dtype", "line", "shape")

    def __init__(self, of: ArrayType, line: SourceLine | None = None) -> None:
        (self.shape, self.dtype), self.line = of, line


Atom = Any  # a Var, or a NumPy scalar that stands for itself


class Node(NamedTuple):
    primitive: Primitive
    inputs: Sequence[Atom]
    params: Params
    outputs: Sequence[Var]

    @property
    def graphs(self) -> Sequence["Graph"]:
        return self.params.get("graphs", ())

    @property
    def line(self) -> SourceLine | None:
        return self.outputs[0].line if self.outputs else self.params.get("line")

    @property
    def is_backward(self) -> bool:
        """Whether it belongs to a backward pass."""
        return self.line is not None and self.line.backward

    @property
    def has_effect(self) -> bool:
        return self.primitive.effect or any(graph.has_effect for graph in self.graphs)

    @property
    def may_raise(self) -> bool:
        """Whether it may fail by itself, with no check."""
        if not self.primitive.raises:
            return False
        routine = self.primitive.routine(*map(type_of, self.inputs), **self.params)
        return routine is None or bool(routine.failure)

    def with_graphs(self, change: Callable[["Graph"], "Graph"]) -> "Node":
        """The node with this change made to each of its graphs."""
        return self._replace(params={**self.params, "graphs": tuple(map(change, self.graphs))}) if self.graphs else self

    def operands(self, values: dict[Var, Value]) -> list[Value]:
        """The values of its operands. As a side effect, the next recorded operation gets this node's line."""
        state.line = self.line or state.line
        return [values[atom] if type(atom) is Var else atom for atom in self.inputs]

    def applied(self, values: dict[Var, Value]) -> Values:
        results = self.primitive(*self.operands(values), **self.params)
        return results if self.primitive.multiple else [results]


@dataclass(frozen=True, eq=False)
class Graph:
    """A function in single-assignment form. It has no free variables: constant arrays are inputs."""

    inputs: Sequence[Var]
    nodes: Sequence[Node]
    outputs: Sequence[Atom]

    @cached_property
    def has_effect(self) -> bool:
        return any(node.has_effect for node in self.nodes)

    @cached_property
    def primitives(self) -> set[Primitive]:
        """Those of nested graphs too."""
        nested = (graph.primitives for node in self.nodes for graph in node.graphs)
        return {node.primitive for node in self.nodes}.union(*nested)

    @cached_property
    def makers(self) -> dict[Var, Node]:
        return {var: node for node in self.nodes for var in node.outputs}

    @cached_property
    def _flows(self) -> dict[Hashable, list[bool]]:
        """A cache for ``flows``, which every level of a nest calls on all the graphs inside it."""
        return {}

    @cached_property
    def _last_uses(self) -> list[list[Var]]:
        """For each node, the variables that nothing after it reads."""
        seen = set(variables(self.outputs))
        dying = []
        for node in reversed(self.nodes):
            dying.append([v for v in dict.fromkeys(variables([*node.inputs, *node.outputs])) if v not in seen])
            seen.update(dying[-1])
        return dying[::-1]

    def __call__(self, *args: Value) -> list[Value]:
        """Apply each primitive in turn: on NumPy, or under whichever traces the arguments belong to."""
        outer = state.line
        try:
            return self._apply(args, bool(state.stage or state.nans), outer is not None and outer.backward)
        finally:
            state.line = outer

    def _apply(self, args: Values, keeps_lines: bool, backward: bool) -> list[Value]:
        values = dict(zip(self.inputs, args, strict=True))
        for (primitive, inputs, params, outputs), dying in zip(self.nodes, self._last_uses, strict=True):
            if keeps_lines and outputs and (line := outputs[0].line):
                state.line = line._replace(backward=True) if backward and not line.backward else line
            result = primitive(*[values[a] if type(a) is Var else a for a in inputs], **params)
            if primitive.multiple:
                values.update(zip(outputs, result, strict=True))
            else:
                values[outputs[0]] = result
            for var in dying:
                del values[var]
        return [values[a] if type(a) is Var else a for a in self.outputs]

    def walk(self) -> Iterator[Node]:
        """Every node, those of nested graphs too."""
        for node in self.nodes:
            yield node
            for graph in node.graphs:
                yield from graph.walk()


def variables(atoms: Sequence[Atom]) -> list[Var]:
    return [atom for atom in atoms if type(atom) is Var]


def backward_slice(
    nodes: Sequence[Node], atoms: Sequence[Atom], through: Callable[[Node], bool] = lambda node: True
) -> list[Node]:
    """The nodes that the atoms depend on, in order. The search goes on only past those that satisfy ``through``."""
    needed, found = set(variables(atoms)), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(variables(node.inputs) if through(node) else ())
            found.append(node)
    return found[::-1]


def select(items: Sequence[T], flags: Flags) -> list[T]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def spread(items: Sequence[T], flags: Flags) -> list[T | None]:
    """The inverse of ``select``, with None in the other places."""
    remaining = iter(items)
    return [next(remaining) if flag else None for flag in flags]


class HigherOrder(Primitive):
    """A primitive whose ``graphs`` parameter holds nested graphs."""

    multiple = True
    always_staged = True

    def flows(self, *args: Any, **params: Any) -> list[bool]:
        """``(flags, derivative)``: which results depend on the flagged operands; see ``flows``."""
        raise NotImplementedError

    def prune(self, node: Node, used: Flags) -> Node:
        """The node without the results, operands and inner nodes that the used results do not need."""
        raise NotImplementedError


def flows(graph: Graph, flags: Flags, derivative: bool) -> list[bool]:
    """Which outputs depend on the flagged inputs: at all or, with ``derivative``, differentiably."""
    if (key := (*flags, derivative)) in graph._flows:
        return list(graph._flows[key])
    reached = set(select(graph.inputs, flags))
    for primitive, inputs, params, outputs in graph.nodes:
        marks = [type(a) is Var and a in reached for a in inputs]
        if not any(marks) or (derivative and not primitive.differentiable):
            continue
        if isinstance(primitive, HigherOrder):
            outputs = select(outputs, primitive.flows(marks, derivative, **params))
        reached.update(v for v in outputs if not derivative or is_inexact(v.dtype))
    graph._flows[key] = [type(a) is Var and a in reached for a in graph.outputs]
    return list(graph._flows[key])


class _Pruned(list[Node]):
    """A node list that is already pruned for ``results``, with the outer variables that it has to ``read``. Remembering
    this keeps pruning a deep nest from taking quadratic time."""

    __slots__ = ("read", "results")
    read: set[Var]
    results: set[Var]


def prune(graph: Graph, used: Flags | None = None) -> tuple[Graph, list[bool]]:
    """The graph with only the used outputs and what they need, and which of its inputs it reads."""
    outputs = graph.outputs if used is None else select(graph.outputs, used)
    live = set(variables(outputs))
    if type(graph.nodes) is _Pruned and live == graph.nodes.results:
        return Graph(graph.inputs, graph.nodes, outputs), [v in graph.nodes.read for v in graph.inputs]
    nodes = _Pruned()
    nodes.results = set(live)
    for node in reversed(graph.nodes):
        wanted = [v in live for v in node.outputs]
        if any(wanted) or node.has_effect:
            if isinstance(node.primitive, HigherOrder):
                node = node.primitive.prune(node, wanted)
            live.update(variables(node.inputs))
            nodes.append(node)
    nodes.reverse()
    nodes.read = live.difference(out for node in nodes for out in node.outputs)
    return Graph(graph.inputs, nodes, outputs), [v in live for v in graph.inputs]


def with_inputs(graph: Graph, keep: Flags) -> Graph:
    return Graph(select(graph.inputs, keep), graph.nodes, graph.outputs)


def without_effects(graph: Graph) -> Graph:
    """The graph for a second run on the same inputs, whose checks have passed and whose prints are done."""
    if not graph.has_effect:
        return graph
    nodes = [node.with_graphs(without_effects) for node in graph.nodes if not node.primitive.effect]
    return Graph(graph.inputs, nodes, graph.outputs)


def without_identity(graph: Graph, identity: Primitive) -> Graph:
    """The graph with every node of this identity primitive bypassed."""
    if identity not in graph.primitives:
        return graph
    same: dict[Var, Atom] = {}

    def renamed(atoms: Sequence[Atom]) -> list[Atom]:
        return [same.get(x, x) if type(x) is Var else x for x in atoms]

    nodes = []
    for node in graph.nodes:
        if node.primitive is identity:
            same[node.outputs[0]] = renamed(node.inputs)[0]
        else:
            inner = node.with_graphs(lambda own: without_identity(own, identity))
            nodes.append(inner._replace(inputs=renamed(node.inputs)))
    return Graph(graph.inputs, nodes, renamed(graph.outputs))


def within_rule(graph: Graph) -> Graph:
    """The graph with its custom_vjp calls marked as lying inside a derivative rule. Forward mode may pass through
    those, since it meets them only when taking a second derivative."""
    if not any("in_rule" in node.params for node in graph.walk()):
        return graph
    nodes = [node.with_graphs(within_rule) for node in graph.nodes]
    nodes = [own._replace(params={**own.params, "in_rule": True}) if "in_rule" in own.params else own for own in nodes]
    return Graph(graph.inputs, nodes, graph.outputs)


class Staged(Tracer):
    __slots__ = ("variable",)
    owner: "Stage"

    def __init__(self, stage: "Stage", var: Var) -> None:
        self.owner, self.variable, self.weak = stage, var, False
        self.shape, self.dtype = var.shape, var.dtype


def _require_shallow(depth: int) -> None:
    if depth > MAX_NESTING:
        raise TraceError(
            f"{user_line()} nests more than {MAX_NESTING} traced branches or loops, which is the limit. Choose among "
            "many cases with np.select or an index into a table, and write a recursion as a loop"
        )


class Stage(Trace):
    """Records primitives in a graph. While it runs it takes every operation on values from outside it too,
    so that the work of a branch stays in the branch; those values become *captured* inputs."""

    concrete = False
    saves = False  # whether a backward pass is being split off it

    def __init__(self, name: str | None) -> None:
        super().__init__()
        self.name = name or "jit"
        self.records_user_code = name is not None
        self.runs_once = self.name in ("jit", "checkpoint", "jacobian")  # per run of the Python code
        self.late_inputs: list[Var] = []
        self.nodes: list[Node] = []
        self.captured: dict[Var, Value] = {}
        self.arguments: dict[Var, Value] = {}  # the values of its inputs in the present call, if known
        self._atoms: dict[int, tuple[Value, Atom]] = {}  # holds the value, so that its id stays its own

    def __enter__(self) -> "Stage":
        if self.records_user_code:
            _require_shallow(sum(isinstance(trace, Stage) and trace.records_user_code for trace in state.traces))
        recursion.raise_limit(len(state.traces))
        self._outer, state.stage = state.stage, self
        return super().__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        state.stage = self._outer
        super().__exit__(kind, error, traceback)

    def atom(self, value: Value) -> Atom:
        if isinstance(value, Staged) and value.owner is self:
            return value.variable
        if isinstance(value, np.generic):
            return value
        if id(value) not in self._atoms:
            self._atoms[id(value)] = (value, self._capture(value))
        return self._atoms[id(value)][1]

    def _capture(self, value: Value) -> Atom:
        if isinstance(value, np.ndarray) and value.size:
            core = value[tuple(slice(None if step else 1) for step in value.strides)]
            if not value.ndim:
                return core
            if core.size < value.size or 0 in value.strides:  # repeats need not be stored
                source = core.flat[0] if core.size == 1 else core.copy()
                return self.process(broadcast, [source], {"shape": value.shape}).variable
        var = Var(type_of(value))
        self.captured[var] = value
        return var

    def process(self, primitive: Primitive, args: Values, params: Params) -> Any:
        params.pop("inplace", None)  # the compiler decides that itself
        inferred = primitive.infer(*map(type_of, args), **params)
        line = state.line or here()
        outputs = [Var(t, line) for t in inferred] if primitive.multiple else [Var(inferred, line)]
        if len(self.nodes) >= MOST_NODES:
            cause = f". {state.unrolling}" if state.unrolling else ""
            raise TraceError(f"{user_line()} takes a function past the limit of {MOST_NODES:,} operations{cause}")
        self.nodes.append(Node(primitive, [self.atom(a) for a in args], params, outputs))
        if len(self.nodes) == UNROLL_WARNING and self.records_user_code:
            cause = state.unrolling or "A loop is unrolled where flatgrad cannot see its source"
            message = f"{user_line()} has recorded {UNROLL_WARNING} operations, which will be slow to compile. {cause}"
            warnings.warn_explicit(message, UserWarning, *here()[:2])
        results = [Staged(self, var) for var in outputs]
        if self.records_user_code and state.line is None:
            next((own for own in state.traces if own.observes), self).observe(primitive, args, results)
        return results if primitive.multiple else results[0]

    def late_input(self, actual: Value) -> Value:
        """Add an input after those that the recording began with."""
        self.late_inputs.append(var := Var(type_of(actual)))
        self.arguments[var] = actual
        return Staged(self, var)

    def record(self, f: FlatFunction, types: Sequence[ArrayType], actual: Values = ()) -> "Closure":
        inputs = [Var(t) for t in types]
        self.arguments.update(zip(inputs, actual, strict=False))
        with self:
            outputs = f(*[Staged(self, var) for var in inputs])
            return self.closure([*inputs, *self.late_inputs], outputs)

    def closure(self, inputs: Sequence[Var], outputs: Values) -> "Closure":
        """The recorded graph, pruned to what the outputs and the effects need."""
        atoms = [self.atom(out) for out in outputs]
        graph, read = prune(Graph([*self.captured, *inputs], self.nodes, atoms))
        needed = read[: len(self.captured)]
        return Closure(with_inputs(graph, needed + [True] * len(inputs)), select(list(self.captured.values()), needed))


class Repeated(Stage):
    """Records the body of a loop or a map. ``most`` bounds how often that runs."""

    def __init__(self, most: int | None = None) -> None:
        super().__init__(None)
        self.most = most


@dataclass(frozen=True)
class Closure:
    """A graph, and the values of its first inputs."""

    graph: Graph
    captured: list[Value]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.graph, self.captured))

    def __call__(self, *args: Value) -> list[Value]:
        return self.graph(*self.captured, *args)

    def rewritten(self, f: FlatFunction) -> "Closure":
        """The closure whose graph ``f`` records when given the same inputs."""
        line = state.line
        try:
            new = stage(f, list(map(type_of, self.graph.inputs)))
        finally:
            state.line = line
        return Closure(new.graph, new.captured + self.captured)


def stage(f: FlatFunction, types: Sequence[ArrayType], name: str | None = None) -> Closure:
    """Record ``f`` on arguments of these types. ``name`` is the transform, when ``f`` is the user's code."""
    return Stage(name).record(f, types)


def _repeats(nodes: Sequence[Node]) -> dict[Var, Var]:
    """Common subexpressions: maps each repeated result to its first occurrence."""
    same: dict[Var, Var] = {}
    seen: dict[Hashable, Sequence[Var]] = {}
    for primitive, inputs, params, outputs in nodes:
        operands = [same.get(a, a) if type(a) is Var else (a.dtype, a.tobytes()) for a in inputs]
        first = seen.setdefault((primitive, *operands, *params.items()), outputs)
        same.update(zip(outputs, first, strict=True) if first is not outputs else ())
    return same


def _invariant(closure: Closure, movable: Callable[[Primitive], bool]) -> tuple[list[Node], list[Node], set[Var]]:
    """Split the nodes into the movable ones that read only captured values and the rest. Also returns the variables
    that the former make known."""
    known, early, late = set(closure.graph.inputs[: len(closure.captured)]), [], []
    for node in closure.graph.nodes:
        if movable(node.primitive) and node.primitive is not broadcast and known.issuperset(variables(node.inputs)):
            known.update(node.outputs)
            early.append(node)
        else:
            late.append(node)
    return early, late, known


def hoist(closure: Closure, movable: Callable[[Primitive], bool]) -> Closure:
    """Compute now those movable nodes that read only captured values, and capture their results instead."""
    (graph, captured), (early, late, known) = closure, _invariant(closure, movable)
    if not early:
        return closure
    if same := _repeats(early):  # each would get a cotangent of its own to carry
        late = [node._replace(inputs=[same.get(a, a) if type(a) is Var else a for a in node.inputs]) for node in late]
    read = variables([*(a for node in late for a in node.inputs), *graph.outputs])
    needed = [var for var in dict.fromkeys(read) if var in known]
    with np.errstate(all="ignore"):
        values = Graph(graph.inputs[: len(captured)], early, needed)(*captured)
    return Closure(Graph([*needed, *graph.inputs[len(captured) :]], late, graph.outputs), values)


def with_conditions_outside(function: Closure) -> Closure:
    """Hoist out of a solver's function the comparisons that depend on its parameters alone. Ties are not detected
    inside a solver, so this exposes them to the derivative."""
    graph, captured = function
    early = _invariant(function, lambda primitive: primitive.total)[0]
    conditions = [node.outputs[0] for node in early if node.primitive.may_tie and not node.primitive.differentiable]
    if not conditions:
        return function
    with np.errstate(all="ignore"):
        values = prune(Graph(graph.inputs[: len(captured)], early, conditions))[0](*captured)
    late = [node for node in graph.nodes if set(conditions).isdisjoint(node.outputs)]
    return Closure(prune(Graph([*conditions, *graph.inputs], late, graph.outputs))[0], [*values, *captured])
