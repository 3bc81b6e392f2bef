"""Evaluates a graph with its switches locked in given modes, which extends the function smoothly past each jump."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from flatgrad.ad.core import Tracer, is_inexact, repeated
from flatgrad.ad.core.graph import Graph, Node, Var
from flatgrad.ad.core.types import Value, Values
from flatgrad.ad.extension.jumps import Jump, Path, equation_of, has_own_rule
from flatgrad.ad.extension.kinds import digest, kind_operands
from flatgrad.ad.primitives.control.branch import branch, run_cond
from flatgrad.ad.primitives.control.implicit import implicit
from flatgrad.ad.primitives.control.loop import Iteration, loop, run_loop
from flatgrad.ad.primitives.control.mapping import mapped, run_map
from flatgrad.ad.primitives.elementwise import converted, stop_gradient, where
from flatgrad.ad.primitives.indexing import gather, scatter

UNREACHED = 0.5  # the mode of a switch in an untaken branch; real modes of lockable switches are integers
_MODE = np.dtype(np.float64)


class HeldModes(NamedTuple):
    """The lock on one switch: the elements that are ``held`` use ``modes``. With ``seen``, an element is held only
    while the mode that its operands give still equals ``seen``."""

    modes: Value
    held: Value
    seen: Value | None

    def part(self, pick: Callable[[Value], Value]) -> "HeldModes":
        return HeldModes(pick(self.modes), pick(self.held), None if self.seen is None else pick(self.seen))


class LockedRun(NamedTuple):
    """An interpreter that applies the locks and skips effects.

    A locked mode can put an index out of bounds, and the checks are skipped, so indices are clipped. Each method
    returns the results, followed by the mode and the residual of each switch inside. ``depth`` counts the enclosing
    loops and maps that have an axis in those modes.
    """

    jumps: Sequence[Jump]
    locks: dict[Path, HeldModes]
    depth: int = 0

    def graph(self, graph: Graph, args: Values, path: Path) -> list[Value]:
        values, found = dict(zip(graph.inputs, args, strict=True)), []
        inside: dict[int, list[Jump]] = {}
        for jump in self._under(path).jumps:
            inside.setdefault(jump.path[len(path)], []).append(jump)
        for position, node in enumerate(graph.nodes):
            operands = [values[atom] if type(atom) is Var else atom for atom in node.inputs]
            results = self._replace(jumps=inside.get(position, []))._node(node, operands, (*path, position))
            values.update(zip(node.outputs, results, strict=False))
            found += results[len(node.outputs) :]
        return [*(values[atom] if type(atom) is Var else atom for atom in graph.outputs), *found]

    def _under(self, path: Path) -> "LockedRun":
        return self._replace(jumps=[jump for jump in self.jumps if jump.path[: len(path)] == path])

    def _unreached(self) -> list[Value]:
        return [repeated(np.float64(x), jump.shape[self.depth :]) for jump in self.jumps for x in (UNREACHED, 0)]

    def _node(self, node: Node, operands: list[Value], path: Path) -> list[Value]:
        primitive = node.primitive
        if primitive.effect:
            return []
        if primitive is branch:
            return self._branch(node, operands, path)
        if self.jumps and node.graphs:
            nested = self._loop if primitive is loop else self._map if primitive is mapped else self._call
            return nested(node, operands, (*path, 0))
        if primitive in (gather, scatter):
            axes, shape = node.params["axes"], operands[0].shape
            indices = zip(operands[-len(axes) :], axes, strict=True)
            operands[-len(axes) :] = [np.clip(index, 0, shape[axis] - 1) for index, axis in indices]
        result = primitive(*operands, **node.params)
        results = result if primitive.multiple else [result]
        return [*self._switch(node, kind_operands(node, operands), results)] if self.jumps else results

    def _switch(self, node: Node, operands: Values, results: Values) -> Values:
        (jump,), free = self.jumps, results[0]
        called, shape = stop_gradient(jump.kind.mode(free, *operands)), jump.kind.shape(free.shape)
        if not jump.is_lockable or jump.kind.residual is None:
            return [*results, digest(called).reshape(1), np.zeros(1)]
        actual, lock = np.broadcast_to(converted(called, _MODE), shape).reshape(-1), self.locks[jump.path]
        held = lock.held & (lock.modes != UNREACHED)
        if lock.seen is not None:
            held = held & (actual == lock.seen)
        mode = converted(where(held, lock.modes, actual).reshape(shape), called.dtype)
        locked = converted(jump.kind.result(mode, *operands), free.dtype)
        residual = converted(np.broadcast_to(jump.kind.residual(mode, *operands), shape), _MODE).reshape(-1)
        return [where(held.reshape(shape), locked, free) if jump.kind.is_kink else locked, actual, residual]

    def _branch(self, node: Node, operands: Values, path: Path) -> list[Value]:
        def first() -> list[Value]:
            return self.graph(node.graphs[0], operands[1:], (*path, 0)) + self._under((*path, 1))._unreached()

        def second() -> list[Value]:
            results = self.graph(node.graphs[1], operands[1:], (*path, 1))
            return results[: len(node.outputs)] + self._under((*path, 0))._unreached() + results[len(node.outputs) :]

        if not isinstance(operands[0], Tracer):
            return first() if operands[0] else second()
        return run_cond(operands[0], first, second)

    def _call(self, node: Node, operands: Values, path: Path) -> list[Value]:
        if not has_own_rule(node):
            return self.graph(node.graphs[0], operands, path)
        graph, constants = equation_of(node) if node.primitive is implicit else (node.graphs[0], [])
        frozen = [stop_gradient(x) if is_inexact(x.dtype) else x for x in operands]
        found = self.graph(graph, [*constants, *frozen], path)[len(graph.outputs) :]
        return [*node.primitive(*operands, **node.params), *found]

    @property
    def _has_rows(self) -> bool:
        """Whether the next loop or map has an axis in the modes. If not, the hashes of its iterations are combined."""
        return len(self.jumps[0].shape) > self.depth + 1

    def _row(self, i: Value) -> "LockedRun":
        if not self._has_rows:
            return self
        paths = [jump.path for jump in self.jumps if jump.is_lockable]
        locks = {path: self.locks[path].part(lambda x: gather(x, i, axes=(0,))) for path in paths}
        return LockedRun(self.jumps, locks, self.depth + 1)

    def _loop(self, node: Node, operands: Values, path: Path) -> list[Value]:
        (graph,), sizes = node.graphs, node.params["sizes"]
        own, count = sizes.operands(operands), sizes.carry

        def joined(i: Value, so_far: Value, new: Value) -> Value:
            if self._has_rows:
                return scatter(so_far, new, i, axes=(0,), add=False)
            return so_far + new * np.log(converted(i, _MODE) + 2)

        def body(i: Value, carry: Values, x: Values) -> Iteration:
            results = self._row(i).graph(graph, [*own.constants, i, *carry[:count], *x], path)
            go, new, y = sizes.results(results[: len(graph.outputs)])
            return go, [*new, *map(functools.partial(joined, i), carry[count:], results[len(graph.outputs) :])], y

        options = {name: node.params[name] for name in ("reverse", "reversal", "most")}
        iterations, carry, ys = run_loop(body, own.limit, [*own.carry, *self._unreached()], own.xs, own.go, **options)
        return [iterations, *carry[:count], *ys, *carry[count:]]

    def _map(self, node: Node, operands: Values, path: Path) -> list[Value]:
        count, size, outputs = node.params["constants"], node.params["size"], len(node.outputs)

        def batch_element(i: Value, *own: Value) -> Values:
            return self._row(i).graph(node.graphs[0], [*operands[:count], *own], path)

        results = run_map(batch_element, [np.arange(size), *operands[count:]], size)
        return results if self._has_rows else [*results[:outputs], *(digest(x).reshape(1) for x in results[outputs:])]
