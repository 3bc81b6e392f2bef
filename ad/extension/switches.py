"""A function of time and state, run with its switches locked. It is then smooth, and goes on past each jump."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from flatgrad.ad.core import Primitive, Tracer, is_inexact, or_zeros, repeated, state
from flatgrad.ad.core.dual import jvp_flat
from flatgrad.ad.core.errors import user_line
from flatgrad.ad.core.graph import Closure, Graph, Node, Stage, Staged, Var, prune
from flatgrad.ad.core.types import Array, Params, Value, Values
from flatgrad.ad.extension.jumps import KINDS, Jump, Sources, find_jumps
from flatgrad.ad.extension.probing import direction
from flatgrad.ad.numpy.boundary import Flat, to_user, to_value
from flatgrad.ad.primitives.control.branch import branch, run_cond
from flatgrad.ad.primitives.elementwise import converted, stop_gradient, where
from flatgrad.ad.primitives.indexing import gather, scatter
from flatgrad.ad.python import record_if_pure

UNREACHED = 0.5  # the mode of a switch in a branch that is not taken. All others are whole numbers
_MODE = np.dtype(np.float64)
_Path = tuple[int, ...]


class Reading(NamedTuple):
    """The function's result, and for each switch the mode that its operands call for, and its residual."""

    result: Array
    modes: Array
    residuals: Array


class _Noting(Stage):
    """Notes the user's line for each node."""

    def __init__(self) -> None:
        super().__init__("ode.solve")
        self.lines: dict[Var, str] = {}

    def process(self, primitive: Primitive, args: Values, params: Params) -> object:
        results = super().process(primitive, args, params)
        self.lines.update(dict.fromkeys(self.nodes[-1].outputs, user_line()))
        return results


def _jumps(closure: Closure) -> list[Jump]:
    traced = [isinstance(value, Tracer) and is_inexact(value.dtype) for value in closure.captured]
    none = [False] * len(traced)
    sources = Sources([*none, True, False], [*none, False, True], [*traced, False, False])
    return list(find_jumps(closure.graph, sources, [True]))


def _has_events(closure: Closure) -> bool:
    return any(jump.is_watched for jump in _jumps(closure))


def find_switches(f: Callable[[Array, Array], Array], t: Array, u: Array) -> "Switches | None":
    """Those of ``f(t, u)``, if it has any and can be recorded. Outside a transform it must also have no effects."""

    def flat(*values: Value) -> Values:
        return [to_value(f(*map(to_user, values)))]

    types = Flat((t, u)).types
    if not state.traces and not ((pure := record_if_pure(flat, types, "ode.solve")) and _has_events(pure)):
        return None
    inputs = list(map(Var, types))
    try:
        with (trace := _Noting()):
            closure = trace.closure(inputs, flat(*(Staged(trace, var) for var in inputs)))
    except Exception:  # the solve itself will meet it again, or will get by without recording
        return None
    jumps = _jumps(closure)
    lines = [trace.lines[closure.graph.nodes[jump.path[0]].outputs[0]] for jump in jumps]
    return Switches(closure, jumps, lines) if jumps else None


class Switches:
    """The modes of all watched switches make one vector of ``size`` numbers.

    ``places`` maps each line of the user's to a mask of its modes. ``unwatched`` has the lines of the other jumps,
    and ``movable`` those of all jumps that are not at fixed times. ``kinks`` has those where only the slope jumps.
    """

    def __init__(self, closure: Closure, jumps: Sequence[Jump], lines: Sequence[str]) -> None:
        watched = [jump for jump in jumps if jump.is_watched]
        edges = list(itertools.accumulate((jump.size for jump in watched), initial=0))
        self._closure, self._effects = closure, prune(closure.graph, [False])[0]
        self._spans = {jump.path: slice(*span) for jump, span in zip(watched, itertools.pairwise(edges), strict=True)}
        self.size = edges[-1]
        placed = list(zip(jumps, lines, strict=True))
        self.kinks = sorted({line for jump, line in placed if jump.is_kink and jump.may_move})
        self.unwatched = sorted({line for jump, line in placed if not jump.is_watched and not jump.is_kink})
        self.movable = {line for jump, line in placed if jump.may_move and not jump.is_kink}
        self.places: dict[str, Array] = {}
        for jump, line in placed:
            if jump.is_watched:
                self.places.setdefault(line, np.zeros(self.size, bool))[self._spans[jump.path]] = True

    def __call__(self, t: Array, u: Array, modes: Array, held: Array) -> Array:
        """The function, with the ``held`` switches in these modes. Its checks and prints see no locks."""
        self._effects(*self._closure.captured, to_value(t), to_value(u))
        return self.read(t, u, modes, held).result

    def read(self, t: Array, u: Array, modes: Array, held: Array, seen: Array | None = None) -> Reading:
        """With ``seen``, a switch is held only if its operands still call for the mode that was seen."""
        args = [*self._closure.captured, to_value(t), to_value(u)]
        return Reading(*map(to_user, self._read(args, modes, held, seen)))

    def surfaces(self, t: Array, u: Array, rate: Array, modes: Array, held: Array) -> Array:
        """A number for each switch that is at its jump. Equal numbers mean that they jump together, however the state
        and the closed-over values move: it is how much sooner each is reached, after one arbitrary move."""
        args = [stop_gradient(x) if is_inexact(x.dtype) else x for x in [*self._closure.captured, *Flat((t, u)).values]]

        def change(tangents: Sequence[Value | None]) -> Value:
            residuals, dots = jvp_flat(lambda *values: self._read(values, modes, held, None)[2:], args, tangents)
            return or_zeros(dots[0], residuals[0])

        moves = [direction(x, seed) if is_inexact(x.dtype) else None for seed, x in enumerate(args)]
        along = [*[None] * len(self._closure.captured), np.ones(())[()], to_value(rate)]
        return to_user(stop_gradient(change(moves) / change(along)))

    def _read(self, args: Values, modes: Array, held: Array, seen: Array | None) -> list[Value]:
        run = _LockedRun(self._spans, to_value(modes), to_value(held), None if seen is None else to_value(seen))
        result, *found = run.graph(self._closure.graph, args, ())
        return [result, np.concatenate(found[::2]), np.concatenate(found[1::2])]


class _LockedRun(NamedTuple):
    """Runs a graph without its effects. A lock can lead out of bounds, so with the checks gone, indices are clipped."""

    spans: dict[_Path, slice]
    modes: Value
    held: Value
    seen: Value | None

    def graph(self, graph: Graph, args: Values, path: _Path) -> list[Value]:
        """The outputs, followed by the mode and the residual of each switch in the graph."""
        values, found = dict(zip(graph.inputs, args, strict=True)), []
        for position, node in enumerate(graph.nodes):
            operands = [values[atom] if type(atom) is Var else atom for atom in node.inputs]
            results = self._node(node, operands, (*path, position))
            values.update(zip(node.outputs, results, strict=False))
            found += results[len(node.outputs) :]
        return [*(values[atom] if type(atom) is Var else atom for atom in graph.outputs), *found]

    def _node(self, node: Node, operands: list[Value], path: _Path) -> list[Value]:
        primitive = node.primitive
        if primitive.effect:
            return []
        if primitive is branch:
            return self._branch(node, operands, path)
        if primitive in (gather, scatter):
            axes, shape = node.params["axes"], operands[0].shape
            indices = zip(operands[-len(axes) :], axes, strict=True)
            operands[-len(axes) :] = [np.clip(index, 0, shape[axis] - 1) for index, axis in indices]
        result = primitive(*operands, **node.params)
        if path in self.spans:
            return self._switch(node, operands, result, self.spans[path])
        return result if primitive.multiple else [result]

    def _switch(self, node: Node, operands: Values, free: Value, span: slice) -> list[Value]:
        kind = KINDS[node.primitive.name]
        actual = converted(stop_gradient(kind.mode(free, *operands)), _MODE)
        actual = np.broadcast_to(actual, free.shape).reshape(-1)
        held = self.held[span] & (self.modes[span] != UNREACHED)
        if self.seen is not None:
            held = held & (actual == self.seen[span])
        mode = converted(where(held, self.modes[span], actual).reshape(free.shape), free.dtype)
        residual = np.broadcast_to(kind.residual(mode, *operands), free.shape)
        return [kind.result(mode, *operands), actual, converted(residual, _MODE).reshape(-1)]

    def _branch(self, node: Node, operands: Values, path: _Path) -> list[Value]:
        def absent(side: int) -> list[Value]:
            sizes = [span.stop - span.start for at, span in self.spans.items() if at[: len(path) + 1] == (*path, side)]
            return [repeated(np.float64(number), (size,)) for size in sizes for number in (UNREACHED, 0)]

        def first() -> list[Value]:
            return self.graph(node.graphs[0], operands[1:], (*path, 0)) + absent(1)

        def second() -> list[Value]:
            results = self.graph(node.graphs[1], operands[1:], (*path, 1))
            return results[: len(node.outputs)] + absent(0) + results[len(node.outputs) :]

        if not isinstance(operands[0], Tracer):
            return first() if operands[0] else second()
        return run_cond(operands[0], first, second)
