"""Sparsity detection: which inputs each output of a linear graph depends on. The result is conservative.

This is abstract interpretation: the graph runs on sets of input indices instead of numbers. Values that depend only on
constants, such as indices, are evaluated, and a loop of known length is interpreted iteration by iteration.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from flatgrad.ad.core import Primitive, concrete, is_inexact, untraced
from flatgrad.ad.core.graph import Closure, Graph, Node, Var
from flatgrad.ad.core.shapes import concatenate, reduce_sum
from flatgrad.ad.core.types import Shaped, Value
from flatgrad.ad.primitives import elementwise
from flatgrad.ad.primitives.control.branch import branch
from flatgrad.ad.primitives.control.loop import Sizes, counter, loop
from flatgrad.ad.primitives.control.mapping import mapped
from flatgrad.ad.primitives.convolution import convolution
from flatgrad.ad.primitives.effects import barrier
from flatgrad.ad.primitives.indexing import gather, scatter, update
from flatgrad.ad.primitives.products import matmul
from flatgrad.ad.primitives.solves import lu_solve, triangular_solve
from flatgrad.ad.scipy.sparse.products import product, sampled
from flatgrad.ad.transforms.sparsity.reach import Sets, Unions

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MAX_ITERATIONS = 200_000  # loop iterations that are interpreted individually
_PRODUCTS = (elementwise.multiply, elementwise.strong_multiply)


class AbstractValue(NamedTuple):
    """The abstract value: the inputs that each element depends on (``sets``), the value of a constant (``numbers``), or
    the entries of a tape (``items``). With none of these, the value is unknown but depends on no input."""

    sets: Sets | None = None
    numbers: np.ndarray | None = None
    items: Sequence["AbstractValue"] | None = None
    support: np.ndarray | bool = True  # where it may be non-zero, after a constant mask


UNKNOWN = AbstractValue()


def _sets(known: AbstractValue, like: Shaped) -> Sets:
    return np.zeros(like.shape, np.int64) if known.sets is None else known.sets


def _all_sets(values: Sequence[AbstractValue]) -> list[Sets]:
    own = [known.sets for known in values if known.sets is not None]
    return own + [sets for known in values if known.items for sets in _all_sets(known.items)]


def _nonzero(known: AbstractValue) -> np.ndarray | bool:
    return known.support if known.numbers is None else known.numbers != 0


def _support(node: Node, args: Sequence[AbstractValue]) -> np.ndarray | bool:
    if node.primitive is elementwise.where:
        sides = list(map(_nonzero, args[1:]))
        return sides[0] | sides[1] if args[0].numbers is None else np.where(args[0].numbers, *sides)
    if node.primitive is elementwise.negative:
        return args[0].support
    return _nonzero(args[0]) & _nonzero(args[1]) if node.primitive in _PRODUCTS else True


class _Interpreter:
    def __init__(self, unions: Unions) -> None:
        self.unions = unions
        self.iterations = 0
        self.rules: dict[Primitive, Callable[[Node, Sequence[AbstractValue]], Sets | None]] = {
            reduce_sum: self._sum,
            concatenate: self._move,
            gather: self._gather,
            update: self._update,
            scatter: self._scatter,
            matmul: self._matmul,
            lu_solve: self._solve,
            triangular_solve: self._solve,
            convolution: self._convolution,
            product: self._sparse_product,
            sampled: self._sampled_product,
        }

    def run(self, graph: Graph, args: Sequence[AbstractValue]) -> list[AbstractValue]:
        values = dict(zip(graph.inputs, args, strict=True))
        for node in graph.nodes:
            operands = [values[a] if type(a) is Var else AbstractValue(numbers=a) for a in node.inputs]
            values.update(zip(node.outputs, self._apply(node, operands), strict=True))
        return [values[a] if type(a) is Var else AbstractValue(numbers=a) for a in graph.outputs]

    def _apply(self, node: Node, args: Sequence[AbstractValue]) -> list[AbstractValue]:
        primitive = node.primitive
        if node.graphs:
            nested = {loop: self._loop, branch: self._branch, mapped: self._map}.get(primitive)  # type: ignore[call-overload]
            return nested(node, args) if nested else self.run(node.graphs[0], args)
        if primitive.multiple or not isinstance(node.outputs[0].dtype, np.dtype):
            return self._dense(node.outputs, args)
        if all(a.numbers is not None for a in args):
            return [self._constant(node, args)]
        if not primitive.differentiable or all(a.sets is None for a in args):
            return [AbstractValue(support=_support(node, args))]
        rule = self.rules.get(primitive)
        if primitive.view or primitive is barrier:
            rule = self._move
        elif isinstance(primitive, elementwise.Elementwise):
            rule = self._elementwise
        sets = rule(node, args) if rule else None
        if sets is None:
            return self._dense(node.outputs, args)
        shape = node.outputs[0].shape
        return [AbstractValue(np.asarray(sets) if sets.shape == shape else np.broadcast_to(sets, shape))]

    def _constant(self, node: Node, args: Sequence[AbstractValue]) -> AbstractValue:
        try:
            return AbstractValue(
                numbers=node.primitive(*[a.numbers for a in args if a.numbers is not None], **node.params)
            )
        except (IndexError, ValueError):  # on a path that a check or a branch rules out at run time
            return UNKNOWN

    def _dense(self, outputs: Sequence[Shaped], args: Sequence[AbstractValue]) -> list[AbstractValue]:
        if not (arrays := _all_sets(args)):
            return [UNKNOWN] * len(outputs)
        whole = self.unions.everything(arrays)
        return [
            AbstractValue(np.broadcast_to(whole, out.shape)) if is_inexact(out.dtype) else UNKNOWN for out in outputs
        ]

    def _move(self, node: Node, args: Sequence[AbstractValue]) -> Sets:
        return node.primitive.evaluate(*map(_sets, args, node.inputs), **node.params)

    def _elementwise(self, node: Node, args: Sequence[AbstractValue]) -> Sets:
        if node.primitive is elementwise.where and args[0].numbers is not None:
            return np.where(args[0].numbers, *map(_sets, args[1:], node.inputs[1:]))
        first, *rest = [a.sets for a in args if a.sets is not None]
        for other in rest:
            first = self.unions.union(first, other)
        return first * (_nonzero(args[0]) & _nonzero(args[1])) if node.primitive in _PRODUCTS else first

    def _sum(self, node: Node, args: Sequence[AbstractValue]) -> Sets:
        return self.unions.along(_sets(args[0], node.inputs[0]), node.params["axes"]).reshape(node.outputs[0].shape)

    def _gather(self, node: Node, args: Sequence[AbstractValue]) -> Sets:
        axes, sets = node.params["axes"], _sets(args[0], node.inputs[0])
        indices = [a.numbers if _within(a, sets.shape[axis]) else None for a, axis in zip(args[1:], axes, strict=True)]
        if loose := tuple(axis for axis, index in zip(axes, indices, strict=True) if index is None):
            sets = self.unions.along(sets, loose)
        first = np.zeros(node.inputs[1].shape, np.int64)
        return gather.evaluate(sets, *[first if index is None else index for index in indices], axes=axes)

    def _update(self, node: Node, args: Sequence[AbstractValue]) -> Sets:
        old, new = map(_sets, args, node.inputs)
        if node.params["add"]:
            new = self.unions.union(concrete(update.read(old, (), True, node.params["region"])), new)
        return update.evaluate(old, new, region=node.params["region"], add=False)

    def _scatter(self, node: Node, args: Sequence[AbstractValue]) -> Sets:
        (old, new), axes = map(_sets, args[:2], node.inputs), node.params["axes"]
        indices = [a.numbers if _within(a, old.shape[axis]) else None for a, axis in zip(args[2:], axes, strict=True)]
        if loose := [axis for axis, index in zip(axes, indices, strict=True) if index is None]:
            written = self.unions.new(tuple(1 if i in loose else n for i, n in enumerate(old.shape)))
            first = np.zeros(node.inputs[2].shape, np.int64)
            places = [first if index is None else index for index in indices]
            self.unions.include(gather.evaluate(written, *places, axes=axes), new)
            return self.unions.union(old, written)
        known = [index for index in indices if index is not None]
        if not node.params["add"]:
            return scatter.evaluate(old, new, *known, axes=axes, add=False)
        result = scatter.evaluate(old, self.unions.new(new.shape), *known, axes=axes, add=False)
        sums = gather.evaluate(result, *known, axes=axes)
        self.unions.include(sums, gather.evaluate(old, *known, axes=axes))
        self.unions.include(sums, new)
        return result

    def _rows_times(self, sets: Sets | None, other: AbstractValue, shape: tuple[int, ...]) -> Sets:
        """The dependence sets of ``x @ other``, where ``x`` has these ``sets``."""
        if sets is None:
            return np.zeros(shape, np.int64)
        if other.numbers is None or other.numbers.all():
            return self.unions.along(sets, (sets.ndim - 1,))
        *stack, inner, column = np.nonzero(other.numbers)
        result = self.unions.new(shape)
        self.unions.include(result.mT[*stack, column], sets.mT[*stack, inner])
        return result

    def _matmul(self, node: Node, args: Sequence[AbstractValue]) -> Sets:
        (a, b), (*stack, m, n) = args, node.outputs[0].shape
        a_turned = AbstractValue(numbers=None if a.numbers is None else a.numbers.mT)
        right = self._rows_times(None if b.sets is None else b.sets.mT, a_turned, (*stack, n, m))
        return self.unions.union(self._rows_times(a.sets, b, (*stack, m, n)), right.mT)

    def _solve(self, node: Node, args: Sequence[AbstractValue]) -> Sets | None:
        sets = args[1].sets
        return None if sets is None or args[0].sets is not None else self.unions.along(sets, (sets.ndim - 2,))

    def _convolution(self, node: Node, args: Sequence[AbstractValue]) -> Sets:
        short, long = sorted(map(_sets, args, node.inputs), key=len)
        result = self.unions.new(node.outputs[0].shape)
        for shift, tap in enumerate(short):
            places = np.arange(len(result)) + node.params["start"] - shift
            inside = (places >= 0) & (places < len(long))
            self.unions.include(result[inside], long[places[inside]])
            self.unions.include(result[inside], tap)
        return result

    def _sparse_product(self, node: Node, args: Sequence[AbstractValue]) -> Sets | None:
        if (coordinates := _coordinates(*args[2:])) is None:
            return None
        target, source = coordinates[:: -1 if node.params["transpose"] else 1]
        data, x = map(_sets, args[:2], node.inputs)
        result = self.unions.new(node.outputs[0].shape)
        self.unions.include(result[target], x[source])
        self.unions.include(result[target], data[:, None])
        return result

    def _sampled_product(self, node: Node, args: Sequence[AbstractValue]) -> Sets | None:
        if (coordinates := _coordinates(*args[2:])) is None:
            return None
        u, v = (self.unions.along(sets, (1,))[:, 0] for sets in map(_sets, args[:2], node.inputs))
        return self.unions.union(u[coordinates[0]], v[coordinates[1]])

    def _one_of(self, a: AbstractValue, b: AbstractValue, like: Shaped) -> AbstractValue:
        if a.items is not None or b.items is not None:
            return self._dense([like], [a, b])[0]
        if a.sets is None and b.sets is None:
            return UNKNOWN
        return AbstractValue(self.unions.union(_sets(a, like), _sets(b, like)))

    def _branch(self, node: Node, args: Sequence[AbstractValue]) -> list[AbstractValue]:
        if args[0].numbers is not None:
            return self.run(node.graphs[0 if args[0].numbers else 1], args[1:])
        first, second = (self.run(graph, args[1:]) for graph in node.graphs)
        return list(map(self._one_of, first, second, node.outputs))

    def _map(self, node: Node, args: Sequence[AbstractValue]) -> list[AbstractValue]:
        if not _all_sets(args) or not node.params["size"]:
            return [UNKNOWN] * len(node.outputs)
        count, (graph,) = node.params["constants"], node.graphs
        batch_elements = [
            self.run(graph, [*args[:count], *(_batch_element(stack, i) for stack in args[count:])])
            for i in range(node.params["size"])
        ]
        return [
            self._stacked(column, out)
            for column, out in zip(zip(*batch_elements, strict=True), graph.outputs, strict=True)
        ]

    def _stacked(self, batch_elements: Sequence[AbstractValue], like: Shaped) -> AbstractValue:
        plain = [
            self._one_of(batch_element, UNKNOWN, like) if batch_element.items else batch_element
            for batch_element in batch_elements
        ]
        return (
            AbstractValue(np.stack([_sets(batch_element, like) for batch_element in plain]))
            if _all_sets(plain)
            else UNKNOWN
        )

    def _element(self, tape: AbstractValue, i: int | None, like: Shaped) -> AbstractValue:
        if tape.items is None or i is None:
            return self._dense([like], [tape])[0]
        return tape.items[i] if i < len(tape.items) else UNKNOWN

    def _loop(self, node: Node, args: Sequence[AbstractValue]) -> list[AbstractValue]:
        (graph,), reverse = node.graphs, node.params["reverse"]
        sizes: Sizes = node.params["sizes"]
        limit, go, constants, carry, xs = sizes.operands(args)
        elements, rows = sizes.inputs(graph.inputs)[3], []
        for i in range(0 if limit.numbers is None else int(limit.numbers))[:: -1 if reverse else 1]:
            if go.numbers is None or not go.numbers or self.iterations > _MAX_ITERATIONS:
                break
            self.iterations += 1
            x = [self._element(tape, i, like) for tape, like in zip(xs, elements, strict=True)]
            go, carry, row = sizes.results(self.run(graph, [*constants, AbstractValue(numbers=counter(i)), *carry, *x]))
            rows.append(row)
        stopped = go.numbers is not None and not go.numbers
        if not stopped and (limit.numbers is None or len(rows) < limit.numbers):
            x = [self._element(tape, None, like) for tape, like in zip(xs, elements, strict=True)]
            carry, last = self._any_iterations(graph, sizes, constants, carry, x)
            columns = zip(*rows, last, strict=True)
            outputs = sizes.results(node.outputs)[2]
            return [UNKNOWN, *carry, *(self._dense([y], c)[0] for y, c in zip(outputs, columns, strict=True))]
        rows = rows[::-1] if reverse else rows
        ys = [AbstractValue(items=[row[k] for row in rows]) for k in range(len(node.outputs) - 1 - len(carry))]
        return [AbstractValue(numbers=counter(len(rows))), *carry, *ys]

    def _any_iterations(
        self,
        graph: Graph,
        sizes: Sizes,
        constants: list[AbstractValue],
        start: list[AbstractValue],
        x: list[AbstractValue],
    ) -> tuple[list[AbstractValue], list[AbstractValue]]:
        """Summarise a loop of unknown length: the carry as a fixed point of the body, and the outputs of any
        iteration."""
        variables = sizes.inputs(graph.inputs)[2]
        carry = [AbstractValue(self.unions.new(v.shape)) if is_inexact(v.dtype) else UNKNOWN for v in variables]
        _, following, ys = sizes.results(self.run(graph, [*constants, UNKNOWN, *carry, *x]))
        for own, first, later in zip(carry, start, following, strict=True):
            if own.sets is not None:
                for sets in _all_sets([first, later]):
                    self.unions.include(own.sets, sets)
        return carry, ys


def _within(index: AbstractValue, length: int) -> bool:
    return index.numbers is not None and bool(((index.numbers >= 0) & (index.numbers < length)).all())


def _batch_element(stack: AbstractValue, i: int) -> AbstractValue:
    sets, numbers = (None if part is None else part[i, ...] for part in (stack.sets, stack.numbers))
    return AbstractValue(sets, numbers)


def _coordinates(indices: AbstractValue, indptr: AbstractValue) -> tuple[np.ndarray, np.ndarray] | None:
    if indices.numbers is None or indptr.numbers is None:
        return None
    return np.repeat(np.arange(len(indptr.numbers) - 1), np.diff(indptr.numbers)), indices.numbers


def _captured(value: Value) -> AbstractValue:
    """The abstract value of a captured operand.

    The indices of a sparse argument of jit count as constants too, at the cost of one trace per pattern.
    """
    numbers = value.fixed() if hasattr(value, "fixed") else value
    return AbstractValue(numbers=np.asarray(numbers)) if isinstance(numbers, np.ndarray | np.generic) else UNKNOWN


def pattern_of_linear(closure: Closure, limit: float) -> "csr_array":
    """The sparsity pattern of the first result of ``closure`` with respect to its last argument.

    Both are vectors, and the function is linear in that argument. Raises TooDenseError beyond about ``limit`` entries.
    """
    graph = closure.graph
    (n,), others = graph.inputs[-1].shape, len(graph.inputs) - len(closure.captured) - 1
    unions = Unions(n)
    args = [*map(_captured, closure.captured), *[UNKNOWN] * others, AbstractValue(np.arange(1, n + 1))]
    with untraced(), np.errstate(all="ignore"):
        result = _Interpreter(unions).run(graph, args)[0]
    return unions.to_matrix(_sets(result, graph.outputs[0]), limit)
